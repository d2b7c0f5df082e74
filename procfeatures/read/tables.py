"""Reading rows and batches of an Arrow table as torch tensors or NumPy arrays, in their true dtypes."""

import operator
from bisect import bisect_right
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import accumulate

import numpy as np
import pyarrow as pa
from datasets import Features

from procfeatures.columns.views import Viewer
from procfeatures.compat.hf_stream import Row
from procfeatures.errors import Misfit, ProcFeaturesError
from procfeatures.read.column import ColumnReader
from procfeatures.read.gathering import Gatherer
from procfeatures.read.reader import Format, Key, positions_of

#: A column's name, a function that views one of its rows, and one that makes the caller's copy of that.
_Resolved = tuple[str, Viewer, Callable[[object], object]]


class TableReader:
    """Reads a table, through an optional mapping from row numbers to the table's rows."""

    def __init__(self, table: pa.Table, features: Features, form: Format, indices: np.ndarray | None = None) -> None:
        names = list(filter(form.includes, table.column_names))
        self.columns = {n: ColumnReader(n, features[n], form, form.type if form.converts(n) else None) for n in names}
        self._form, self._features, self._table, self._order = form, features, table, indices
        self._mapping = None if indices is None else indices.data
        self._size = table.num_rows if indices is None else len(indices)
        self._chunks = [chunk for chunk in table.select(names).to_batches() if len(chunk)]
        self._starts = [0, *accumulate(map(len, self._chunks))]
        self._edges = np.array(self._starts)
        self._resolved = _Chunks(self._chunks, list(self.columns.values()))

    @cached_property
    def _gatherers(self) -> dict[str, Gatherer]:
        numeric = [(number, name) for number, (name, column) in enumerate(self.columns.items()) if column.ours]
        return {name: Gatherer(partial(self._resolved.viewer, number), self._starts) for number, name in numeric}

    def only(self, name: str) -> "TableReader":
        form = replace(self._form, output_all_columns=True)
        return TableReader(self._table.select([name]), self._features, form, self._order)

    def read(self, key: Key) -> Row:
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
        except Misfit as error:
            raise ProcFeaturesError(f"Row {index}: {error}") from None
        return row

    def rows(self, keys: Iterable[int]) -> list[Row]:
        return [self.row(operator.index(key)) for key in keys]

    def batch(self, positions: np.ndarray) -> Row:
        views, batch = self.views(positions), {}
        for number, (name, column) in enumerate(self.columns.items()):
            if not column.ours:
                chunks, rows = self._locate(positions)
                places = zip(chunks.tolist(), (rows - self._edges[chunks]).tolist(), strict=True)
                pieces = [self._chunks[chunk].column(number).slice(at, 1) for chunk, at in places]
                batch[name] = column.stock_batch(pa.chunked_array(pieces, self._table.schema.field(name).type))
                continue
            try:
                batch[name] = column.batch(list(views[name]))
            except Misfit:
                self.rows(positions)  # names the row
                raise
        return batch

    def views(self, key: Key) -> dict[str, Sequence | np.ndarray]:
        """For each column that holds numbers, some rows in their stored dtype. They are not the caller's to change."""
        chunks, at = self._locate(np.atleast_1d(positions_of(key, self._size)))
        return {name: gather(chunks, at) for name, gather in self._gatherers.items()}

    def _locate(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The chunk of each row, and the row's number in the table."""
        at = positions if self._order is None else self._order[positions]
        return self._edges.searchsorted(at, "right") - 1, at


class _Chunks(dict[int, list[_Resolved]]):
    """The columns of each chunk, whose buffers are resolved when the chunk is first read."""

    def __init__(self, chunks: list[pa.RecordBatch], columns: list[ColumnReader]) -> None:
        self.chunks, self.columns = chunks, columns

    def viewer(self, column: int, chunk: int) -> Viewer:
        return self[chunk][column][1]

    def __missing__(self, chunk: int) -> list[_Resolved]:
        pairs = zip(self.columns, self.chunks[chunk].columns, strict=True)
        self[chunk] = resolved = [(column.name, *column.resolve(array)) for column, array in pairs]
        return resolved
