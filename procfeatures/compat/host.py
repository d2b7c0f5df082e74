"""Every use of a private or undocumented name of datasets and transformers. tests/test_host.py pins each one."""

import copy
import inspect
import typing
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import islice
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
from datasets import Dataset, Features, IterableDataset
from datasets.formatting import get_format_type_from_alias, get_formatter
from datasets.formatting.formatting import LazyDict
from datasets.iterable_dataset import FormattingConfig, RebatchedArrowExamplesIterable, _BaseExamplesIterable
from datasets.table import ConcatenationTable, MemoryMappedTable, cast_table_to_features, concat_tables
from datasets.utils import tqdm as progress_bar
from datasets.utils.file_utils import xopen

__all__ = ["progress_bar", "xopen"]

T = TypeVar("T")
Encode = Callable[[list[Any]], pa.Table]

# Datasets


def format_name(type: str | None) -> str | None:
    """The full name of a format: "torch" for "pt", and so on."""
    return get_format_type_from_alias(type)


def formatter(type: str | None, features: Features, kwargs: Mapping[str, Any]) -> Any:
    return get_formatter(type, features=features, **kwargs)


def format_columns(dataset: Dataset) -> list[str] | None:
    """The columns that the format was limited to. `Dataset.format` cannot tell "all" from a list of all."""
    return dataset._format_columns


def fingerprint(dataset: Dataset) -> str:
    return dataset._fingerprint


def indices(dataset: Dataset) -> np.ndarray | None:
    """For a shuffled or selected dataset, the table's row behind each row."""
    return None if dataset._indices is None else dataset._indices.column(0).to_numpy().astype(np.int64)


def as_class(dataset: Dataset, cls: type[T], **settings: Any) -> T:
    """A twin of `dataset` that shares its data and fingerprint, as another class and with another `type` of format."""
    twin: Any = object.__new__(cls)
    shallow = copy.copy(dataset)
    twin.__setstate__(shallow.__dict__)
    if "type" in settings:
        twin._format_type, twin._format_kwargs = settings["type"], {}
    if "columns" in settings:
        twin._format_columns = settings["columns"]
    return twin


def relabel(dataset: Dataset, features: Features, fingerprint: str) -> Dataset:
    """The same rows, unformatted, under features with the same physical layout. Nothing is copied."""
    info = dataset.info.copy()
    info.features = features
    table = dataset.data.cast(features.arrow_schema)
    return Dataset(table, info=info, split=dataset.split, indices_table=dataset._indices, fingerprint=fingerprint)


def open_files(paths: Iterable[str], schema: pa.Schema) -> Any:
    """Arrow stream files as one memory-mapped table of `schema`, which pickles by path."""
    tables = [MemoryMappedTable.from_file(path) for path in paths]
    tables = [table if table.schema == schema else table.select(schema.names).cast(schema) for table in tables]
    return concat_tables(tables) if tables else schema.empty_table()


def blocks(dataset: Dataset) -> Iterator[str | pa.Table]:
    """The pieces of a dataset's table: a path for each file, and a table for each piece in memory."""
    data = dataset.data
    for block in [block for row in data.blocks for block in row] if isinstance(data, ConcatenationTable) else [data]:
        yield block.path if isinstance(block, MemoryMappedTable) else block.table


def table_behind(batch: Any) -> pa.Table | None:
    """The rows that `Dataset.map` handed to a function, if they have not been converted to Python objects."""
    return batch.pa_table if isinstance(batch, LazyDict) else batch if isinstance(batch, pa.Table) else None


# Streams


class _Wrapper(_BaseExamplesIterable):
    """A stage of a stream that leaves sharding and shuffling to the stage before it."""

    is_typed = True

    def __init__(self, ex_iterable: Any, features: Features, apply: Any) -> None:
        super().__init__()
        self.ex_iterable, self._features, self.apply = ex_iterable, features, apply

    @property
    def features(self) -> Features:
        return self._features

    @property
    def num_shards(self) -> int:
        return self.ex_iterable.num_shards

    def _over(self, ex_iterable: Any) -> Any:
        return type(self)(ex_iterable, self._features, self.apply)

    def shuffle_data_sources(self, *args: Any, **kwargs: Any) -> Any:
        return self._over(self.ex_iterable.shuffle_data_sources(*args, **kwargs))

    def shard_data_sources(self, *args: Any, **kwargs: Any) -> Any:
        return self._over(self.ex_iterable.shard_data_sources(*args, **kwargs))

    def reshard_data_sources(self) -> Any:
        return self._over(self.ex_iterable.reshard_data_sources())


class _Tables(_Wrapper):
    """A stage that yields tables."""

    @property
    def iter_arrow(self) -> Any:
        return self._iter_arrow

    def __iter__(self) -> Iterator[tuple[Any, dict[str, Any]]]:
        for key, table in RebatchedArrowExamplesIterable(self, 1).iter_arrow():
            yield key, table.to_pylist()[0]


class _Encoded(_Tables):
    """Tables from a stage that yields Python objects. `apply` is the rows in each, and a function that encodes them."""

    def _init_state_dict(self) -> Any:
        self._state_dict = self.ex_iterable._init_state_dict()
        return self._state_dict

    def _iter_arrow(self) -> Iterator[tuple[Any, pa.Table]]:
        examples, (batch_size, encode) = iter(self.ex_iterable), self.apply
        while rows := list(islice(examples, batch_size)):
            yield rows[0][0], encode([row for _, row in rows])


class _Mapped(_Tables):
    """`apply()` gives a function of a table and its first row's position, which returns a table."""

    def _init_state_dict(self) -> Any:
        self._state_dict = {"source": self.ex_iterable._init_state_dict(), "position": 0}
        return self._state_dict

    def _iter_arrow(self) -> Iterator[tuple[Any, pa.Table]]:
        state, function = self._state_dict or {"position": 0}, self.apply()
        for key, table in self.ex_iterable.iter_arrow():
            result = function(table, state["position"])
            state["position"] += len(table)
            yield key, result


class _Rows(_Wrapper):
    """The rows of a stage's tables. `apply(table)` gives a function from a row number to that row.

    It offers no tables itself, so later stock stages pass its rows on untouched.
    """

    def _init_state_dict(self) -> Any:
        self._state_dict = {"source": self.ex_iterable._init_state_dict(), "before": None, "taken": 0}
        return self._state_dict

    def __iter__(self) -> Iterator[tuple[Any, dict[str, Any]]]:
        state: Any = self._state_dict or self._init_state_dict()
        if state["before"]:
            self.ex_iterable.load_state_dict(state["before"])
        state["before"] = self.ex_iterable.state_dict()
        for key, table in self.ex_iterable.iter_arrow():
            read = self.apply(table)
            for row in range(state["taken"], len(table)):
                state["taken"] = row + 1
                yield f"{key}_{row}", read(row)
            state["before"], state["taken"] = self.ex_iterable.state_dict(), 0


def _restage(stream: IterableDataset, stage: Any, format: str | None, cls: type[Any] = IterableDataset) -> Any:
    info = stream.info.copy()
    info.features = stage.features
    formatting = FormattingConfig(format) if format else None
    return cls(stage, info, stream.split, formatting, copy.deepcopy(stream._distributed), stream._token_per_repo_id)


def _batched(stream: IterableDataset, batch_size: int, encode: Encode) -> Any:
    stage = stream._ex_iterable
    stage = stage.ex_iterable if isinstance(stage, _Rows) else stage
    if stage.iter_arrow:
        return RebatchedArrowExamplesIterable(stage, batch_size)
    return _Encoded(stage, stream.features, (batch_size, encode))


def tables_in(stream: IterableDataset, batch_size: int, encode: Encode) -> Iterator[pa.Table]:
    """A stream's rows as tables, before any cast that is pending. `encode` makes a table of Python rows."""
    stage = _batched(stream, batch_size, encode)
    stage._init_state_dict()
    return (table for _, table in stage.iter_arrow())


def map_tables(stream: IterableDataset, batch_size: int, encode: Encode, features: Features, start: Any) -> Any:
    """A stream in Arrow format. Each pass calls `start()` for a function of a table and its first row's position."""
    return _restage(stream, _Mapped(_batched(stream, batch_size, encode), features, start), "arrow")


def cast_table(table: pa.Table, features: Features) -> pa.Table:
    """The cast that a stream makes of its tables."""
    for name in features.keys() - set(table.column_names):
        table = table.append_column(name, pa.nulls(len(table)))
    return cast_table_to_features(table, features)


def file_behind(decoder: Any) -> dict[str, Any] | None:
    """The {"bytes", "path"} that an `Audio` or `Video` feature decoded."""
    return getattr(decoder, "_hf_encoded", None)


def rows_of(tables: IterableDataset, read: Callable[[pa.Table], Callable[[int], Any]], cls: type[T]) -> T:
    """An unformatted stream of the rows of `tables`, as `read(table)(row)` gives them."""
    return _restage(tables, _Rows(tables._ex_iterable, tables.features, read), None, cls)


def tables_of(rows: IterableDataset) -> IterableDataset:
    """The inverse of `rows_of`."""
    return _restage(rows, rows._ex_iterable.ex_iterable, "arrow")


# Processors


def rust_tokenizer(tokenizer: Any) -> Any:
    """The `tokenizers.Tokenizer` behind a tokenizer, or None."""
    return getattr(tokenizer, "__dict__", {}).get("_tokenizer")


def encodes_plainly(tokenizer: Any) -> bool:
    """Whether calling a tokenizer does nothing to a text except hand it to the Rust tokenizer."""
    cls = type(tokenizer)
    hooks = ("__call__", "_encode_plus", "_batch_encode_plus", "_convert_encoding", "_call_one")
    return rust_tokenizer(tokenizer) is not None and all(
        getattr(cls, hook).__module__.startswith("transformers.tokenization_utils")
        for hook in hooks
        if hasattr(cls, hook)
    )


def warn_if_too_long(tokenizer: Any, ids: list[int], options: Mapping[str, Any]) -> None:
    """The warning that a tokenizer's own call gives, once, for a text longer than its model takes."""
    tokenizer._eventual_warn_about_too_long_sequence(ids, options.get("max_length"), options.get("verbose", True))


def lasting_state(tokenizer: Any) -> dict[str, Any]:
    """A tokenizer's attributes, less those that calling it changes and those that its Rust tokenizer repeats."""
    state = {name: value for name, value in vars(tokenizer).items() if name not in ("deprecation_warnings", "cache")}
    if hasattr(backend := rust_tokenizer(tokenizer), "to_str"):
        # What comes before "added_tokens" is the padding and truncation of the latest call.
        settings, _, lasting = backend.to_str().partition('"added_tokens"')
        state.update(_tokenizer=lasting or settings, _vocab=None, _merges=None)
    return state


def declared_options(processor: Any) -> tuple[bool, dict[str, Any]]:
    """Whether a multimodal processor routes `text_kwargs` and the like itself, and the options it declares."""
    # It does if its call uses `_merge_kwargs`, or goes on to the base class's call, which does.
    if not {"_merge_kwargs", "__call__"} & set(inspect.unwrap(type(processor).__call__).__code__.co_names):
        return False, {}
    last = list(inspect.signature(processor.__call__).parameters.values())[-1]
    declared: dict[str, Any] = {}
    for options in (*typing.get_args(last.annotation), getattr(processor, "valid_processor_kwargs", None)):
        declared.update(getattr(options, "__annotations__", {}))
    return True, declared


def part_options(part: Any) -> set[str]:
    """The options that an image or video processor declares."""
    return set(getattr(getattr(part, "valid_kwargs", None), "__annotations__", ()))


def image_backend(part: Any) -> str | None:
    """The library that an image processor computes with: "torchvision" or "pil"."""
    return getattr(part, "backend", "torchvision" if type(part).__name__.endswith("Fast") else "pil")


def chat_options(processor: Any, options: Mapping[str, Any]) -> dict[str, Any]:
    """Options for the processor's own call, in the form in which `apply_chat_template` passes them on."""
    parameters = inspect.signature(processor.apply_chat_template).parameters
    holder = next((name for name in ("processor_kwargs", "tokenizer_kwargs") if name in parameters), None)
    if holder is None:
        return dict(options)
    direct = {name: value for name, value in options.items() if name in parameters}
    return {**direct, holder: {name: value for name, value in options.items() if name not in direct}}
