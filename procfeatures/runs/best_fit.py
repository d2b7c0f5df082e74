"""Packing rows of tokens with the best-fit-decreasing algorithm."""

from bisect import bisect_left, insort
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from procfeatures.columns.arrays import storage
from procfeatures.columns.roles import DOCUMENT_LENGTHS, IGNORED, LABELS


def best_fit(lengths: np.ndarray, capacity: int) -> np.ndarray:
    """The index of each item's pack. The longest items go first, each into the fullest pack that has room.

    Items of equal length, and packs with equal room, are handled together. So the number of Python steps does not grow
    with the number of items.
    """
    order = np.argsort(-lengths, kind="stable")
    packs = np.empty(len(lengths), np.int64)
    opened = 0
    rooms: list[int] = []
    with_room: dict[int, np.ndarray] = {}

    def shelve(ids: np.ndarray, room: int) -> None:
        if room and len(ids):
            if room not in with_room:
                insort(rooms, room)
            with_room[room] = np.concatenate([with_room[room], ids]) if room in with_room else ids

    same_lengths = np.split(order, np.flatnonzero(np.diff(lengths[order])) + 1) if len(order) else []
    for items in same_lengths:
        length = int(lengths[items[0]])
        while len(items):
            if (at := bisect_left(rooms, length)) < len(rooms):
                room = rooms.pop(at)
                ids = with_room.pop(room)
            else:
                room = capacity
                needed = -(-len(items) // (capacity // length))  # rounded up
                ids = np.arange(opened, opened + needed)
                opened += len(ids)
            per_pack = room // length
            placed = items[: per_pack * len(ids)]
            items = items[per_pack * len(ids) :]
            packs[placed] = ids[np.arange(len(placed)) // per_pack]
            full, rest = divmod(len(placed), per_pack)
            used = full + 1 if rest else full
            shelve(ids[:full], room - per_pack * length)
            shelve(ids[full:used], room - rest * length)
            shelve(ids[used:], room)
    return packs


def pack_table(table: pa.Table, columns: Sequence[str], capacity: int) -> dict[str, pa.Array]:
    """The packs of some rows, whose `columns` have a value for each token. A row that is too long is split."""
    values = {name: _flat(table[name]) for name in table.column_names}
    lengths = pc.list_value_length(_lists(table["input_ids"])).to_numpy().astype(np.int64)
    if "attention_mask" in values and not (real := values["attention_mask"].to_numpy(False) != 0).all():
        lengths = np.diff(np.concatenate([[0], np.cumsum(real)])[np.concatenate([[0], np.cumsum(lengths)])])
        values = {name: array.filter(real) for name, array in values.items()}
    starts, sizes = _pieces(lengths, capacity)
    order, per_pack = _arranged(best_fit(sizes, capacity))
    starts = starts[order]
    sizes = sizes[order]

    piece_bounds = np.concatenate([[0], np.cumsum(sizes)])
    bounds = pa.array(piece_bounds[np.concatenate([[0], np.cumsum(per_pack)])], pa.int32())
    shifts = np.repeat((starts - piece_bounds[:-1]).astype(np.int32), sizes)
    taken = np.arange(piece_bounds[-1], dtype=np.int32) + shifts
    firsts = piece_bounds[:-1]
    if "position_ids" in values:  # The rows may be packs already.
        firsts = np.union1d(firsts, np.flatnonzero(values["position_ids"].to_numpy()[taken] == 0))
    documents = np.diff(firsts, append=len(taken))

    packed = {name: values[name].take(taken) for name in columns}
    for name in packed.keys() & set(LABELS):
        labels = packed[name].to_numpy(zero_copy_only=False, writable=True)
        labels = labels.astype(np.int64) if labels.dtype.kind in "bu" else labels
        labels[firsts] = IGNORED  # Otherwise the previous document would have to predict this one's first token.
        packed[name] = pa.array(labels)
    packed["position_ids"] = pa.array(
        np.arange(len(taken), dtype=np.int32) - np.repeat(firsts.astype(np.int32), documents)
    )
    arrays = {name: pa.ListArray.from_arrays(bounds, array) for name, array in packed.items()}
    document_bounds = pa.array(np.searchsorted(firsts, bounds.to_numpy()), pa.int32())
    return {**arrays, DOCUMENT_LENGTHS: pa.ListArray.from_arrays(document_bounds, pa.array(documents, pa.int32()))}


def _lists(column: pa.ChunkedArray) -> pa.Array:
    return storage(column.combine_chunks())


def _flat(column: pa.ChunkedArray) -> pa.Array:
    return _lists(column).flatten()


def _pieces(lengths: np.ndarray, capacity: int) -> tuple[np.ndarray, np.ndarray]:
    """Cut concatenated rows into pieces of at most `capacity` tokens, and return each piece's start and length.

    An empty row gives no piece.
    """
    counts = -(-lengths // capacity)
    within = (np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)) * capacity
    starts = np.repeat(np.cumsum(lengths) - lengths, counts) + within
    return starts, np.minimum(np.repeat(lengths, counts) - within, capacity)


def _arranged(packs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The order of the pieces, and how many each pack has. Packs come in the order of their first rows."""
    _, firsts, inverse = np.unique(packs, return_index=True, return_inverse=True)
    keys = firsts[inverse]
    return np.argsort(keys, kind="stable"), np.unique(keys, return_counts=True)[1]
