"""Reading rows and batches of an Arrow table as torch tensors or NumPy arrays, in their read dtypes."""

from __future__ import annotations

import operator
from bisect import bisect_right
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import accumulate

import numpy as np
import pyarrow as pa
from datasets import Features

from procfeatures.columns.views import IntegerVectors, Joined, UniformRows, Viewer
from procfeatures.compat.hf_stream import Row
from procfeatures.errors import ProcFeaturesError, SchemaError
from procfeatures.read.base import Format, RowKey, positions_of
from procfeatures.read.column import ColumnReader

#: A column's name, a function that views one of its rows, and one that converts the view to the caller's copy.
_Resolved = tuple[str, Viewer, Callable[[object], object]]

# The kinds of chunk that `Gatherer` tells apart. A chunk of one-byte vectors that hold a single value throughout, as
# masks often do, has that value as its kind. So these codes lie outside the range of a byte.
_UNSEEN = 1000
_VECTORS = 1001
_NUMBERS = 1002
_OTHER = 1003


class TableReader:
    """Reads a table, through an optional mapping from row numbers to the table's rows."""

    def __init__(self, table: pa.Table, features: Features, form: Format, indices: np.ndarray | None = None) -> None:
        names = list(filter(form.includes, table.column_names))
        self.columns = {n: ColumnReader(n, features[n], form, form.type if form.converts(n) else None) for n in names}
        self._form = form
        self._features = features
        self._table = table
        self._order = indices
        self._mapping = None if indices is None else indices.data
        self._size = table.num_rows if indices is None else len(indices)
        self._chunks = [chunk for chunk in table.select(names).to_batches() if len(chunk)]
        self._starts = [0, *accumulate(map(len, self._chunks))]
        self._edges = np.array(self._starts)
        self._resolved = _Chunks(self._chunks, list(self.columns.values()))

    @cached_property
    def _gatherers(self) -> dict[str, Gatherer]:
        numeric = [(number, name) for number, (name, column) in enumerate(self.columns.items()) if column.is_numeric]
        return {name: Gatherer(partial(self._resolved.viewer, number), self._starts) for number, name in numeric}

    def only(self, name: str) -> TableReader:
        form = replace(self._form, output_all_columns=True)
        return TableReader(self._table.select([name]), self._features, form, self._order)

    def read(self, key: RowKey) -> Row:
        positions = positions_of(key, self._size)
        return self.row(positions) if isinstance(positions, int) else self.batch(positions)

    def row(self, index: int) -> Row:
        if not 0 <= index < self._size:
            return self.read(index)
        at = index if self._mapping is None else self._mapping[index]
        chunk = bisect_right(self._starts, at) - 1
        at -= self._starts[chunk]
        row = {}
        try:
            for name, view, own in self._resolved[chunk]:
                row[name] = own(view(at))
        except SchemaError as error:
            raise ProcFeaturesError(f"Row {index}: {error}") from None
        return row

    def rows(self, keys: Iterable[int]) -> list[Row]:
        return [self.row(operator.index(key)) for key in keys]

    def batch(self, positions: np.ndarray) -> Row:
        views = self.views(positions)
        batch = {}
        for name, column in self.columns.items():
            if not column.is_numeric:
                batch[name] = column.non_numeric_batch(self._arrow_rows(name, positions))
                continue
            try:
                batch[name] = column.batch(list(views[name]))
            except SchemaError:
                self.rows(positions)  # Reading row by row raises an error that names the row.
                raise
        return batch

    def views(self, key: RowKey) -> dict[str, Sequence | np.ndarray]:
        """Some rows of each numeric column, in their stored dtype. The caller must not modify them."""
        chunks, at = self._locate(np.atleast_1d(positions_of(key, self._size)))
        return {name: gather(chunks, at) for name, gather in self._gatherers.items()}

    def _arrow_rows(self, name: str, positions: np.ndarray) -> pa.ChunkedArray:
        chunks, rows = self._locate(positions)
        if len(rows) > 1 and (np.diff(rows) == 1).all():
            return self._table[name].slice(rows[0], len(rows))
        places = zip(chunks.tolist(), (rows - self._edges[chunks]).tolist(), strict=True)
        pieces = [self._chunks[chunk].column(name).slice(at, 1) for chunk, at in places]
        return pa.chunked_array(pieces, self._table.schema.field(name).type)

    def _locate(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The chunk of each row, and the row's number in the table."""
        at = positions if self._order is None else self._order[positions]
        return self._edges.searchsorted(at, "right") - 1, at


class _Chunks(dict[int, list[_Resolved]]):
    """The columns of each chunk, whose buffers are resolved when the chunk is first read."""

    def __init__(self, chunks: list[pa.RecordBatch], columns: list[ColumnReader]) -> None:
        self.chunks = chunks
        self.columns = columns

    def viewer(self, column: int, chunk: int) -> Viewer:
        return self[chunk][column][1]

    def __missing__(self, chunk: int) -> list[_Resolved]:
        pairs = zip(self.columns, self.chunks[chunk].columns, strict=True)
        self[chunk] = resolved = [(column.name, *column.resolve(array)) for column, array in pairs]
        return resolved


class Gatherer:
    """Gathers the views of many rows of one column. It indexes a chunk's rows when the chunk is first read."""

    def __init__(self, viewer_of: Callable[[int], Viewer], edges: Sequence[int]) -> None:
        self._viewer_of = viewer_of
        self._edges = edges
        self._kinds = np.full(len(edges) - 1, _UNSEEN)
        self._memories = np.empty(len(edges) - 1, object)
        self._bounds = np.empty((0, 2), np.int32)
        self._numbers = np.empty(0)
        self._dtype = np.dtype(np.int64)

    def __call__(self, chunks: np.ndarray, at: np.ndarray) -> Sequence | np.ndarray:
        """The views of the table's rows `at`, which lie in `chunks`. Vectors of integers come as one `Joined`."""
        kinds = set(self._kinds[chunks].tolist())
        if _UNSEEN in kinds:
            for chunk in set(chunks[self._kinds[chunks] == _UNSEEN].tolist()):
                self._kinds[chunk] = self._index_chunk(chunk)
            kinds = set(self._kinds[chunks].tolist())
        if kinds == {_NUMBERS}:
            return self._numbers[at]
        if not kinds or max(kinds) > _VECTORS:
            pairs = zip(chunks.tolist(), at.tolist(), strict=True)
            return [self._viewer_of(chunk)(row - self._edges[chunk]) for chunk, row in pairs]
        starts, stops = self._bounds.take(at, axis=0).T
        lengths = (stops - starts).tolist()
        if len(kinds) == 1 and _VECTORS not in kinds:
            return Joined(np.ndarray(sum(lengths), self._dtype, self._dtype.type(min(kinds)), strides=0), lengths)
        places = zip(self._memories[chunks].tolist(), starts.tolist(), stops.tolist(), strict=True)
        joined = b"".join([memory[start:stop] for memory, start, stop in places])
        return Joined(np.frombuffer(joined, self._dtype), lengths)

    def _index_chunk(self, chunk: int) -> int:
        """Record where the rows of a chunk lie, and return the chunk's kind."""
        view = self._viewer_of(chunk)
        own = slice(self._edges[chunk], self._edges[chunk + 1])
        if isinstance(view, UniformRows) and view.rows.ndim == 1 and not view.rows.flags.writeable:
            if not len(self._numbers):
                self._numbers = np.empty(self._edges[-1], view.rows.dtype)
            self._numbers[own] = view.rows
            return _NUMBERS
        if not isinstance(view, IntegerVectors) or view.bounds[-1] > np.iinfo(np.int32).max:
            return _OTHER
        if not len(self._bounds):
            self._bounds = np.empty((self._edges[-1], 2), np.int32)
            self._dtype = view.values.dtype
        self._bounds[own, 0] = view.bounds[:-1]
        self._bounds[own, 1] = view.bounds[1:]
        self._memories[chunk : chunk + 1].fill(view.values.data)
        values = view.values[view.bounds[0] : view.bounds[-1]]
        may_be_mask = values.itemsize == 1 and values.size and not values.flags.writeable
        return int(values[0]) if may_be_mask and values.min() == values.max() else _VECTORS
