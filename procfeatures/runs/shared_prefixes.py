"""Arranges rows into packs in which the rows that start alike hold those tokens only once.

Rows are sorted by their tokens, which is the depth-first order of their prefix tree. Each row then shares its start
with the row before it in its pack.
"""

from collections.abc import Sequence

import numpy as np

from procfeatures.columns.roles import IGNORED
from procfeatures.runs.best_fit import Layout, best_fit, layout_of

# How many of the rows that follow are searched for one that fills a pack's last room.
_LOOKAHEAD = 256
# Below this share of the tokens, sharing is not worth packs that are less full than those of best fit.
_LEAST_SAVING = 0.01


class _SortedRows:
    """Rows in the order of their tokens. Row `n` has `sizes[n]` values from `starts[n]` in each of `columns`."""

    def __init__(
        self, columns: Sequence[np.ndarray], labels: np.ndarray, starts: np.ndarray, sizes: np.ndarray
    ) -> None:
        self.columns = columns
        text = columns[0].tobytes()
        width = columns[0].itemsize
        spans = zip((starts * width).tolist(), ((starts + sizes) * width).tolist(), strict=True)
        keys = [text[start:stop] for start, stop in spans]
        self.order = np.array(sorted(range(len(keys)), key=keys.__getitem__), np.int64)
        # The token that predicts a row's first label stays the row's own, so the model's shift of labels holds.
        labelled = np.append(np.flatnonzero(labels != IGNORED), len(labels))
        first_labels = np.minimum(labelled[np.searchsorted(labelled, starts + 1)] - starts, sizes)
        self.starts = starts[self.order]
        self.sizes = sizes[self.order]
        #: The most tokens that each row may share.
        self.limits = (first_labels - 1)[self.order]

    def common_lengths(self, rows: np.ndarray) -> np.ndarray:
        """How many tokens each of these rows starts with that the one before it in `rows` starts with too."""
        found = np.zeros(len(rows), np.int64)
        most = np.minimum(self.sizes[rows], self.sizes[np.roll(rows, 1)])
        starts = self.starts[rows]
        equal = np.arange(1, len(rows))
        width = 4
        while len(equal):  # Compare ever longer stretches, of ever fewer rows.
            places = found[equal, None] + np.arange(width)
            same = places < most[equal, None]
            places *= same
            own = starts[equal, None] + places
            previous = starts[equal - 1, None] + places
            for column in self.columns:
                same &= (column[own] == column[previous]).reshape(*same.shape, -1).all(2)
            goes_on = same.all(1)
            found[equal] += np.where(goes_on, width, same.argmin(1))
            equal = equal[goes_on]
            width = min(2 * width, 256)
        return found


def shared_layout(
    columns: Sequence[np.ndarray], labels: np.ndarray, starts: np.ndarray, sizes: np.ndarray, capacity: int
) -> Layout:
    """Rows share the tokens at which all `columns` agree. The first column is the ids."""
    rows = _SortedRows(columns, labels, starts, sizes)
    common = rows.common_lengths(np.arange(len(sizes)))
    packs = best_fit(rows.sizes, capacity)
    if np.minimum(common, rows.limits).sum() > _LEAST_SAVING * sizes.sum():
        packs = min(packs, _fill_in_order(rows, common, capacity), key=np.max)
    layout = layout_of(packs, rows.order)
    shared = np.minimum(rows.common_lengths(layout.order), rows.limits[layout.order])
    shared[np.cumsum(layout.per_pack) - layout.per_pack] = 0
    return Layout(rows.order[layout.order], layout.per_pack, shared)


def _fill_in_order(rows: _SortedRows, common: np.ndarray, capacity: int) -> np.ndarray:
    """Each row's pack. A pack takes the next rows while they fit, and then the later ones that fill it best."""
    packs = np.full(len(common), -1)
    first = 0
    number = 0
    while first < len(packs):
        room = capacity - rows.sizes[first]
        packs[first] = number
        last = first
        while room and (taken := _next_rows(rows, common, packs, last, room)) is not None:
            chosen, cost = taken
            packs[chosen] = number
            room -= cost
            last = chosen[-1]
        number += 1
        while first < len(packs) and packs[first] >= 0:
            first += 1
    return packs


def _next_rows(
    rows: _SortedRows, common: np.ndarray, packs: np.ndarray, last: int, room: int
) -> tuple[np.ndarray, int] | None:
    """The rows to add after the row `last`, and how many tokens they add. None if no row nearby fits."""
    ahead = slice(last + 1, last + 1 + _LOOKAHEAD)
    free = np.flatnonzero(packs[ahead] < 0)
    if not len(free):
        return None
    # In sorted rows, two have as much in common as the least alike neighbours between them.
    with_previous = np.minimum.reduceat(common[ahead][: free[-1] + 1], np.append(0, free[:-1] + 1))
    free += last + 1
    sizes = rows.sizes[free]
    limits = rows.limits[free]
    totals = np.cumsum(sizes - np.minimum(with_previous, limits))
    if count := int(np.searchsorted(totals, room, "right")):
        return free[:count], totals[count - 1]
    costs = sizes - np.minimum(np.minimum.accumulate(with_previous), limits)
    costs[costs > room] = 0
    best = int(costs.argmax())
    return (free[best : best + 1], costs[best]) if costs[best] else None
