"""The private and undocumented names of `datasets.IterableDataset` that we use. A test pins each one.

A stream is a chain of stages. Ours pass Arrow tables along, and the last one turns them into rows.
"""

import copy
from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from typing import Any, NamedTuple, TypeVar

import pyarrow as pa
from datasets import Features, IterableDataset
from datasets.iterable_dataset import FormattingConfig, RebatchedArrowExamplesIterable, _BaseExamplesIterable
from datasets.table import cast_table_to_features

from procfeatures.compat.hf_stages import GeneratorSource, generators_before, is_split_without_a_seed

S = TypeVar("S", bound=IterableDataset)
ExampleKey = int | str
Row = dict[str, Any]
#: Makes a table of Python rows.
Encode = Callable[[list[Mapping[str, object]]], pa.Table]
#: Makes a table of a table and the position of its first row.
TableFunction = Callable[[pa.Table, int], pa.Table]
#: Given a table, returns a function from a row number to that row.
RowReader = Callable[[pa.Table], Callable[[int], Row]]


class Hooks(NamedTuple):
    """What a stage that maps tables calls."""

    #: Returns the function to apply to the tables during one pass over the stream.
    start: Callable[[], TableFunction]
    #: Called at the end of a pass, with the user's generators that the stream reads from.
    finish: Callable[[list[GeneratorSource]], None]
    #: Called if this stream, or one derived from it, has an unseeded order and is split between ranks.
    refuse_split: Callable[[], None]
    #: If given, batches are collected until this returns True, and the function then gets them as one table.
    are_enough: Callable[[list[pa.Table]], bool] | None
    #: If given, called before each pass. Unlike `start`, it is not called again as a pass opens more shards.
    prepare: Callable[[], None] | None


class RowHooks(NamedTuple):
    """What the stage that yields rows calls."""

    read: RowReader
    #: Called before each pass, in the thread that iterates. `interleave_datasets` then reads rows in other threads.
    check: Callable[[], None]


class _Stage(_BaseExamplesIterable):
    """A stage that delegates sharding and shuffling to the previous stage. Each subclass defines its `apply`."""

    is_typed = True

    def __init__(self, ex_iterable: Any, features: Features | None, apply: Any) -> None:
        super().__init__()
        self.ex_iterable = ex_iterable
        self._features = features
        self.apply = apply

    @property
    def features(self) -> Features | None:
        return self._features

    @property
    def num_shards(self) -> int:
        return self.ex_iterable.num_shards

    def _over(self, ex_iterable: _BaseExamplesIterable) -> "_Stage":
        return type(self)(ex_iterable, self._features, self.apply)

    def shuffle_data_sources(self, *args: object, **kwargs: object) -> "_Stage":
        return self._over(self.ex_iterable.shuffle_data_sources(*args, **kwargs))

    def shard_data_sources(self, *args: object, **kwargs: object) -> "_Stage":
        return self._over(self.ex_iterable.shard_data_sources(*args, **kwargs))

    def reshard_data_sources(self) -> "_Stage":
        return self._over(self.ex_iterable.reshard_data_sources())


class _Tables(_Stage):
    """A stage that yields tables."""

    @property
    def iter_arrow(self) -> Callable[[], Iterator[tuple[ExampleKey, pa.Table]]]:
        return self._iter_arrow

    def _iter_arrow(self) -> Iterator[tuple[ExampleKey, pa.Table]]:
        raise NotImplementedError

    def __iter__(self) -> Iterator[tuple[ExampleKey, Row]]:
        for key, table in RebatchedArrowExamplesIterable(self, 1).iter_arrow():
            yield key, table.to_pylist()[0]


class _Encoded(_Tables):
    """Turns a stage's Python rows into tables. `apply` is a pair: the rows per table, and an `Encode`."""

    def _init_state_dict(self) -> dict:
        self._state_dict = state = self.ex_iterable._init_state_dict()
        return state

    def _iter_arrow(self) -> Iterator[tuple[ExampleKey, pa.Table]]:
        examples = iter(self.ex_iterable)
        batch_size, encode = self.apply
        while rows := list(islice(examples, batch_size)):
            yield rows[0][0], encode([row for _, row in rows])


class _Mapped(_Tables):
    """Applies a function to each table of the previous stage. `apply` is a `Hooks`."""

    def _init_state_dict(self) -> dict:
        # datasets calls this whenever a stream with this stage is made, and before each pass.
        if is_split_without_a_seed():
            self.apply.refuse_split()
        if self.apply.prepare is not None:
            self.apply.prepare()
        self._state_dict = {"source": self.ex_iterable._init_state_dict(), "position": 0}
        return self._state_dict

    def _iter_arrow(self) -> Iterator[tuple[ExampleKey, pa.Table]]:
        state = self._state_dict if isinstance(self._state_dict, dict) else {"position": 0}
        function = self.apply.start()
        for key, table in _joined(self.ex_iterable.iter_arrow(), self.apply.are_enough):
            result = function(table, state["position"])
            state["position"] += len(table)
            yield key, result
        self.apply.finish(list(generators_before(self)))


def _joined(
    batches: Iterator[tuple[ExampleKey, pa.Table]], are_enough: Callable[[list[pa.Table]], bool] | None
) -> Iterator[tuple[ExampleKey, pa.Table]]:
    for key, first in batches:
        tables = [first]
        while are_enough is not None and not are_enough(tables) and (batch := next(batches, None)):
            tables.append(batch[1])
        yield key, pa.concat_tables(tables, promote_options="permissive") if len(tables) > 1 else first


class _Rows(_Stage):
    """The rows of a stage's tables. `apply` is a `RowHooks`.

    It has no `iter_arrow`, so any later stage of datasets' own passes its rows on untouched.
    """

    def _init_state_dict(self) -> dict:
        self.apply.check()
        self._state_dict = {"source": self.ex_iterable._init_state_dict(), "before": None, "taken": 0}
        return self._state_dict

    def __iter__(self) -> Iterator[tuple[ExampleKey, Row]]:
        state = self._state_dict if isinstance(self._state_dict, dict) else self._init_state_dict()
        if state["before"]:
            self.ex_iterable.load_state_dict(state["before"])
        state["before"] = self.ex_iterable.state_dict()
        for key, table in self.ex_iterable.iter_arrow():
            read = self.apply.read(table)
            for row in range(state["taken"], len(table)):
                state["taken"] = row + 1
                yield f"{key}_{row}", read(row)
            state["before"] = self.ex_iterable.state_dict()
            state["taken"] = 0


def _restage(stream: IterableDataset, stage: _BaseExamplesIterable, format: str | None, cls: type[S]) -> S:
    info = stream.info.copy()
    info.features = stage.features
    formatting = FormattingConfig(format) if format else None
    return cls(stage, info, stream.split, formatting, copy.deepcopy(stream._distributed), stream._token_per_repo_id)


def _batched(stream: IterableDataset, batch_size: int, encode: Encode) -> RebatchedArrowExamplesIterable | _Encoded:
    stage = stream._ex_iterable
    if isinstance(stage, _Rows):
        stage = stage.ex_iterable
    if stage.iter_arrow:
        return RebatchedArrowExamplesIterable(stage, batch_size)
    return _Encoded(stage, stream.features, (batch_size, encode))


def tables_in(stream: IterableDataset, batch_size: int, encode: Encode) -> Iterator[pa.Table]:
    """A stream's rows as tables, before any cast that is pending."""
    stage = _batched(stream, batch_size, encode)
    stage._init_state_dict()
    return (table for _, table in stage.iter_arrow())


def map_tables(
    stream: IterableDataset, batch_size: int, encode: Encode, features: Features, hooks: Hooks
) -> IterableDataset:
    """A stream in Arrow format. Each pass calls `hooks.start()` for the function to apply."""
    stage = _Mapped(_batched(stream, batch_size, encode), features, hooks)
    return _restage(stream, stage, "arrow", IterableDataset)


def cast_table(table: pa.Table, features: Features) -> pa.Table:
    """Cast a table as an `IterableDataset` does: missing columns become nulls."""
    for name in features.keys() - set(table.column_names):
        table = table.append_column(name, pa.nulls(len(table)))
    return cast_table_to_features(table, features)


def file_behind(decoder: object) -> dict[str, bytes | str | None] | None:
    """The {"bytes", "path"} that an `Audio` or `Video` feature decoded."""
    return getattr(decoder, "_hf_encoded", None)


def rows_of(tables: IterableDataset, hooks: RowHooks, cls: type[S]) -> S:
    """An unformatted stream of the rows of `tables`, as `hooks.read(table)(row)` gives them."""
    return _restage(tables, _Rows(tables._ex_iterable, tables.features, hooks), None, cls)


def tables_of(rows: IterableDataset) -> IterableDataset:
    """The inverse of `rows_of`."""
    stage: Any = rows._ex_iterable
    return _restage(rows, stage.ex_iterable, "arrow", IterableDataset)
