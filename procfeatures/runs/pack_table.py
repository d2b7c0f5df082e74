"""Turns one window of rows into the columns of its packs."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from procfeatures.columns.arrays import storage
from procfeatures.columns.roles import DOCUMENT_LENGTHS, IGNORED, LABELS
from procfeatures.runs.best_fit import best_fit, layout_of
from procfeatures.runs.shared_prefixes import shared_layout


@dataclass(frozen=True)
class Packs:
    columns: dict[str, pa.Array]
    #: For each document of the packs, in order, the row that it came from.
    sources: np.ndarray


def pack_table(table: pa.Table, columns: Sequence[str], capacity: int, share_prefixes: bool = False) -> Packs:
    """The packs of some rows, whose `columns` have a value for each token. A row that is too long is split."""
    values = {name: _flat(table[name]) for name in table.column_names}
    lengths = pc.list_value_length(_lists(table["input_ids"])).to_numpy().astype(np.int64)
    if "attention_mask" in values and not (real := values["attention_mask"].to_numpy(False) != 0).all():
        lengths = np.diff(np.concatenate([[0], np.cumsum(real)])[np.concatenate([[0], np.cumsum(lengths)])])
        values = {name: array.filter(real) for name, array in values.items()}
    row_starts = np.cumsum(lengths) - lengths
    if "position_ids" in values:  # The rows may be packs already, whose documents are then packed one by one.
        inner_starts = np.flatnonzero(values["position_ids"].to_numpy() == 0)
        lengths = np.diff(np.union1d(row_starts, inner_starts), append=lengths.sum())
    starts, sizes = _pieces(lengths, capacity)
    if share_prefixes and len(sizes):
        labels = next(name for name in LABELS if name in columns)
        compared = ["input_ids", *(name for name in columns if name not in ("input_ids", labels))]
        arrays = {name: _as_numbers(values[name]) for name in (*compared, labels)}
        layout = shared_layout([arrays[name] for name in compared], arrays[labels], starts, sizes, capacity)
    else:
        layout = layout_of(best_fit(sizes, capacity), np.arange(len(sizes)))
    shared = np.zeros(len(sizes), np.int64) if layout.shared is None else layout.shared
    starts = starts[layout.order] + shared
    sizes = sizes[layout.order] - shared

    piece_bounds = np.concatenate([[0], np.cumsum(sizes)])
    bounds = piece_bounds[np.concatenate([[0], np.cumsum(layout.per_pack)])]
    firsts = piece_bounds[:-1]
    shifts = np.repeat((starts - firsts).astype(np.int32), sizes)
    taken = np.arange(piece_bounds[-1], dtype=np.int32) + shifts

    packed = {name: values[name].take(taken) for name in columns}
    for name in packed.keys() & set(LABELS):
        own = packed[name].to_numpy(zero_copy_only=False, writable=True)
        own = own.astype(np.int64) if own.dtype.kind in "bu" else own
        own[firsts] = IGNORED  # Otherwise the previous document would have to predict this one's first token.
        packed[name] = pa.array(own)
    if share_prefixes:
        ids = packed["input_ids"].to_numpy().astype(np.int64)
        ids[bounds[:-1]] = ~ids[bounds[:-1]]
        packed["input_ids"] = pa.array(ids)
    roots = (firsts - shared).astype(np.int32)
    packed["position_ids"] = pa.array(np.arange(len(taken), dtype=np.int32) - np.repeat(roots, sizes))
    lists = {name: pa.ListArray.from_arrays(pa.array(bounds, pa.int32()), array) for name, array in packed.items()}
    document_bounds = pa.array(np.searchsorted(firsts, bounds), pa.int32())
    lists[DOCUMENT_LENGTHS] = pa.ListArray.from_arrays(document_bounds, pa.array(sizes, pa.int32()))
    return Packs(lists, np.searchsorted(row_starts, taken[firsts], "right") - 1)


def _lists(column: pa.ChunkedArray) -> pa.Array:
    return storage(column.combine_chunks())


def _flat(column: pa.ChunkedArray) -> pa.Array:
    return _lists(column).flatten()


def _as_numbers(values: pa.Array) -> np.ndarray:
    """A value for each token, or a vector for each."""
    array = values.to_numpy(zero_copy_only=False)
    return np.stack(array) if array.dtype == object else array


def _pieces(lengths: np.ndarray, capacity: int) -> tuple[np.ndarray, np.ndarray]:
    """Cut concatenated rows into pieces of at most `capacity` tokens, and return each piece's start and length.

    An empty row gives no piece.
    """
    counts = -(-lengths // capacity)
    within = (np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)) * capacity
    starts = np.repeat(np.cumsum(lengths) - lengths, counts) + within
    return starts, np.minimum(np.repeat(lengths, counts) - within, capacity)
