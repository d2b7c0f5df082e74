"""Reads a split's numbers as flat arrays: whole stored columns straight from Arrow, or sampled rows."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from datasets import Dataset

from procfeatures.collate.cells import Cells
from procfeatures.columns.arrays import is_list, list_lengths, storage
from procfeatures.columns.compact import CompactRow
from procfeatures.columns.packs import entries_of, is_by_document
from procfeatures.columns.vectors import Vectors
from procfeatures.compat import hf_dataset
from procfeatures.compat.hf_dataset import Feature
from procfeatures.compat.hf_stream import Row

_ROWS_AT_ONCE = 4096


@dataclass(frozen=True)
class ScanChunk:
    """Some rows of a split."""

    rows: np.ndarray
    #: By the path of a numeric leaf, such as "labels.boxes".
    vectors: Mapping[str, Vectors]
    #: For each column, the length of each row's first axis. It is 1 for a scalar or a dict, and -1 for None.
    lengths: Mapping[str, np.ndarray]


def scan(dataset: Dataset, columns: Collection[str], paths: Collection[str]) -> Iterator[ScanChunk]:
    """Scan every row. The values under `paths` are read, and of the other `columns` only the lengths."""
    for rows, batch, chosen in _batches(dataset, list(columns)):
        vectors = {path: _flatten(_field(batch, path, chosen), rows) for path in paths}
        lengths = {name: _lengths(batch[name]) for name in columns}
        yield ScanChunk(rows, vectors, lengths if chosen is None else {name: lengths[name][chosen] for name in lengths})


def chunk_of(rows: Mapping[int, Row], features: Mapping[str, Feature], paths: Collection[str]) -> ScanChunk:
    """A chunk of rows that were already read."""
    vectors = {}
    lengths = {}
    for path in paths:
        name, _, field = path.partition(".")
        values = [row.get(name) for row in rows.values()]
        if any(map(is_by_document, values)):
            vectors[path] = _joined(
                [(at, array) for at, row in rows.items() for array in _arrays(entries_of([row[name]]))]
            )
            continue
        if field:
            values = [None if value is None else value.get(field) for value in values]
        cells = Cells.of(values, None if field else features.get(name)).rows
        arrays = [(index, array) for index, cell in zip(rows, cells, strict=True) for array in _arrays(cell)]
        vectors[path] = _joined(arrays)
        lengths[name] = np.array([_length(cell) for cell in cells], np.int64)
    return ScanChunk(np.array(list(rows), np.int64), vectors, lengths)


def _batches(dataset: Dataset, columns: list[str]) -> Iterator[tuple[np.ndarray, pa.RecordBatch, np.ndarray | None]]:
    """Yield row indices, the stored batch that has those rows, and their positions in it (None for all of it)."""
    indices = hf_dataset.indices(dataset)
    start = 0
    order = np.argsort([] if indices is None else indices, kind="stable")
    stored = order if indices is None else indices[order]
    for batch in dataset.data.table.select(columns).to_batches(_ROWS_AT_ONCE):
        stop = start + len(batch)
        first, last = np.searchsorted(stored, [start, stop])
        if indices is None:
            yield np.arange(start, stop), batch, None
        elif first < last:
            yield order[first:last], batch, stored[first:last] - start
        start = stop


def _field(batch: pa.RecordBatch, path: str, chosen: np.ndarray | None) -> pa.Array:
    name, _, field = path.partition(".")
    array = storage(pc.struct_field(batch[name], field) if field else batch[name])
    return array if chosen is None else array.take(chosen)


def _flatten(array: pa.Array, rows: np.ndarray) -> Vectors:
    lengths = None
    while lengths is None or is_list(array.type):
        rows = rows if lengths is None else np.repeat(rows, lengths)
        if array.null_count:
            rows = rows[array.is_valid().to_numpy(zero_copy_only=False)]
            array = array.drop_null()
        if is_list(array.type):
            lengths = pc.list_value_length(array).to_numpy().astype(np.int64)
            array = storage(array.flatten())
        else:
            lengths = np.ones(len(array), np.int64)
    return Vectors(array.to_numpy(zero_copy_only=False), lengths, rows)  # A None among the values becomes NaN.


def _lengths(array: pa.Array) -> np.ndarray:
    array = storage(array)
    if pa.types.is_struct(array.type) and array.type.get_field_index("codes") >= 0:
        array = storage(pc.struct_field(array, "codes"))
    elif pa.types.is_struct(array.type) and array.type.get_field_index("full_shape") >= 0:
        return pc.list_element(pc.struct_field(array, "full_shape"), 0).fill_null(-1).to_numpy()
    if is_list(array.type):
        return list_lengths(array)
    return np.where(array.is_valid().to_numpy(zero_copy_only=False), 1, -1)


def _arrays(cell: object) -> Iterator[np.ndarray]:
    if isinstance(cell, list):
        for item in cell:
            yield from _arrays(Cells.of([item]).rows[0])
    elif cell is not None:
        yield cell.expand() if isinstance(cell, CompactRow) else np.atleast_1d(np.asarray(cell))


def _joined(arrays: list[tuple[int, np.ndarray]]) -> Vectors:
    counts = [int(np.prod(array.shape[:-1])) for _, array in arrays]
    return Vectors(
        np.concatenate([array.ravel() for _, array in arrays]) if arrays else np.empty(0, np.int64),
        np.repeat(np.array([array.shape[-1] for _, array in arrays], np.int64), counts),
        np.repeat(np.array([index for index, _ in arrays], np.int64), counts),
    )


def _length(cell: object) -> int:
    if cell is None:
        return -1
    return len(cell) if isinstance(cell, list) else (*getattr(cell, "shape", ()), 1)[0]
