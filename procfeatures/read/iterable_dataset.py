"""The `IterableDataset` subclass that yields each column in its read dtype.

Its last stage yields finished tensors, and datasets applies no format after that. So the rows stay right in a plain
`IterableDataset` too, which is what `split_dataset_by_node` and `interleave_datasets` return.
"""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from functools import partial, wraps
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from datasets import Dataset, Features, IterableDataset

from procfeatures.columns.read_dtypes import with_read_dtypes_if_changed
from procfeatures.compat import hf_dataset, hf_stream
from procfeatures.compat.hf_dataset import no_rows
from procfeatures.compat.hf_stream import Row, TableFunction
from procfeatures.compat.tensors import Array
from procfeatures.read import map_filter, trl
from procfeatures.read.base import Format
from procfeatures.read.collator_guard import check_collator
from procfeatures.read.table import TableReader
from procfeatures.sources import features_of, map_stream

_ROWS_PER_TABLE = 32

# The methods of `IterableDataset` that take no user function, and so can run on the tables behind the rows.
WRAPPED_METHODS = (
    *("shuffle", "skip", "take", "repeat", "shard", "reshard", "batch", "decode", "cast", "cast_column"),
    *("remove_columns", "select_columns"),
)


class ProcessedStream(IterableDataset):
    """An `IterableDataset` that keeps stored dtypes, unless a column has another read dtype."""

    #: (position in the stream, reason) for each row that `on_error="skip"` has left out so far in this process.
    skipped: Sequence[tuple[int, str]] = ()
    _form: Format

    @classmethod
    def wrap(cls, tables: IterableDataset, form: Format, skipped: Sequence[tuple[int, str]] = ()) -> "ProcessedStream":
        """The rows of a stream in Arrow format."""
        hooks = hf_stream.RowHooks(partial(_row_reader, tables.features, form), check_collator)
        stream = hf_stream.rows_of(tables, hooks, cls)
        stream._form = form
        stream.skipped = skipped
        return stream

    def with_format(self, type: str | None = None) -> IterableDataset:
        type = hf_dataset.format_name(type)
        tables = hf_stream.tables_of(self)
        return self.wrap(tables, Format(type), self.skipped) if type in ("torch", "numpy") else tables.with_format(type)

    def iter(self, batch_size: int, drop_last_batch: bool = False) -> Iterator[Row]:
        rows = iter(self)
        while (batch := list(islice(rows, batch_size))) and not (drop_last_batch and len(batch) < batch_size):
            yield {name: _stack_or_list([row[name] for row in batch], self._form.type) for name in batch[0]}

    def map(self, function: Callable | None = None, *args: Any, **kwargs: Any) -> IterableDataset:
        """As `IterableDataset.map`. The function sees read dtypes, and its results are yielded as they are."""
        if trl.wants_lists(function, self.features or ()):
            return self.with_format(None).map(function, *args, **kwargs)
        result = super().map(function, *args, **kwargs)
        return self._adopt(result) if result.features else result

    def filter(
        self,
        function: Callable | None = None,
        with_indices: bool = False,
        input_columns: str | list[str] | None = None,
        batched: bool = False,
        batch_size: int | None = 1000,
        fn_kwargs: dict | None = None,
    ) -> "ProcessedStream":
        """As `IterableDataset.filter`. The function sees read dtypes."""
        if function is None:
            return self
        columns = [input_columns] if isinstance(input_columns, str) else input_columns
        keep = map_filter.Filter(function, self.features, self._form, batched, with_indices, False, columns).runner()
        change = partial(_filtered, keep if fn_kwargs is None else partial(keep, **fn_kwargs))
        return self._reshaped(self.features, change, batch_size if batched and batch_size else _ROWS_PER_TABLE)

    def rename_column(self, original_column_name: str, new_column_name: str) -> "ProcessedStream":
        return self.rename_columns({original_column_name: new_column_name})

    def rename_columns(self, column_mapping: dict[str, str]) -> "ProcessedStream":
        template = Dataset(no_rows(self.features.arrow_schema)).rename_columns(column_mapping)
        return self._reshaped(template.features, partial(_renamed, column_mapping))

    def add_column(self, name: str, column: list | np.ndarray) -> "ProcessedStream":
        added = Dataset.from_dict({name: column})
        return self._reshaped(Features({**self.features, **added.features}), partial(_extended, added.data.table))

    def _reshaped(self, features: Features, change: TableFunction, rows: int = _ROWS_PER_TABLE) -> "ProcessedStream":
        """Apply `change` to each table. This replaces the methods of `IterableDataset` that cannot work on tables."""
        return self._adopt(map_stream(self, self.features, rows, features, partial(_without_setup, change)))

    def _adopt(self, tables: IterableDataset) -> "ProcessedStream":
        """Wrap a stream of tables in this class and format. New columns get their read dtypes."""
        return format_stream(
            tables, with_read_dtypes_if_changed(features_of(tables), self.features), self._form, self.skipped
        )


def _filtered(keep: Callable, table: pa.Table, position: int) -> pa.Table:
    mask = keep(table, list(range(position, position + len(table))))
    return table.filter(pa.array(asyncio.run(mask) if asyncio.iscoroutine(mask) else mask))


def _renamed(mapping: dict[str, str], table: pa.Table, position: int) -> pa.Table:
    return table.rename_columns([mapping.get(name, name) for name in table.column_names])


def _extended(added: pa.Table, table: pa.Table, position: int) -> pa.Table:
    return table.append_column(added.field(0), added.column(0).slice(position, len(table)))


def _wrapped(name: str) -> Callable[..., ProcessedStream]:
    @wraps(getattr(IterableDataset, name))
    def method(self: ProcessedStream, *args: object, **kwargs: object) -> ProcessedStream:
        return self._adopt(getattr(hf_stream.tables_of(self), name)(*args, **kwargs))

    return method


for _name in WRAPPED_METHODS:
    if hasattr(IterableDataset, _name):
        setattr(ProcessedStream, _name, _wrapped(_name))


def format_stream(
    stream: IterableDataset, features: Features, form: Format, skipped: Sequence[tuple[int, str]] = ()
) -> ProcessedStream:
    """Wrap any stream with `features`, which may differ from its own only in read dtypes."""
    tables = map_stream(stream, features, _ROWS_PER_TABLE, features, partial(_without_setup, _unchanged))
    return ProcessedStream.wrap(tables, form, skipped)


def _without_setup(function: TableFunction) -> TableFunction:
    """A `start` for `map_stream`, for a function that needs no setting up before each pass."""
    return function


def _unchanged(table: pa.Table, position: int) -> pa.Table:
    return table


def _row_reader(features: Features, form: Format, table: pa.Table) -> Callable[[int], Row]:
    return TableReader(table, features, form).row


def _stack_or_list(values: list, type: str) -> Array | list:
    """One column of some rows, as `Dataset.iter` gives it: stacked if the rows have one shape."""
    if len({getattr(value, "shape", None) for value in values}) == 1 and hasattr(values[0], "shape"):
        return torch.stack(values) if type == "torch" else np.stack(values)
    return values if type == "torch" else np.fromiter(values, object, len(values))
