"""Packing rows of tokens with the best-fit-decreasing algorithm."""

from bisect import bisect_left, insort
from typing import NamedTuple

import numpy as np


class Layout(NamedTuple):
    #: The items in the order in which they are stored, and how many of them each pack has.
    order: np.ndarray
    per_pack: np.ndarray
    #: In that order, how many tokens each item shares with the one before it.
    shared: np.ndarray | None = None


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


def layout_of(packs: np.ndarray, ranks: np.ndarray) -> Layout:
    """The items of a pack keep their order. Packs come in the order of their first items' `ranks`."""
    _, firsts, inverse = np.unique(packs, return_index=True, return_inverse=True)
    keys = ranks[firsts][inverse]
    return Layout(np.argsort(keys, kind="stable"), np.unique(keys, return_counts=True)[1])
