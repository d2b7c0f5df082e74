"""Many rows of one column at once, from any of its chunks, with as few Python steps for each row as can be."""

from collections.abc import Callable, Sequence

import numpy as np

from procfeatures.columns.views import Block, IntegerVectors, Joined, Viewer

# What a chunk holds, unless it is vectors of one value throughout, as masks are. That value then stands for it.
_UNSEEN, _VECTORS, _NUMBERS, _OTHER = 1000, 1001, 1002, 1003


class Gatherer:
    """It notes where each row of a chunk lies when that chunk is first read."""

    def __init__(self, viewer_of: Callable[[int], Viewer], edges: Sequence[int]) -> None:
        self._viewer_of, self._edges = viewer_of, edges
        self._kinds = np.full(len(edges) - 1, _UNSEEN)
        self._memories = np.empty(len(edges) - 1, object)
        self._bounds = np.empty((0, 2), np.int32)
        self._numbers = np.empty(0)
        self._dtype = np.dtype(np.int64)

    def __call__(self, chunks: np.ndarray, at: np.ndarray) -> Sequence | np.ndarray:
        """`at` are rows of the table, and `chunks` those that they lie in. Tokens come `Joined`."""
        kinds = set(self._kinds[chunks].tolist())
        if _UNSEEN in kinds:
            for chunk in set(chunks[self._kinds[chunks] == _UNSEEN].tolist()):
                self._kinds[chunk] = self._note(chunk)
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
        return Joined(
            np.frombuffer(b"".join([memory[start:stop] for memory, start, stop in places]), self._dtype), lengths
        )

    def _note(self, chunk: int) -> int:
        view, own = self._viewer_of(chunk), slice(self._edges[chunk], self._edges[chunk + 1])
        if isinstance(view, Block) and view.rows.ndim == 1 and not view.rows.flags.writeable:
            if not len(self._numbers):
                self._numbers = np.empty(self._edges[-1], view.rows.dtype)
            self._numbers[own] = view.rows
            return _NUMBERS
        if not isinstance(view, IntegerVectors) or view.bounds[-1] > np.iinfo(np.int32).max:
            return _OTHER
        if not len(self._bounds):
            self._bounds, self._dtype = np.empty((self._edges[-1], 2), np.int32), view.values.dtype
        self._bounds[own, 0], self._bounds[own, 1] = view.bounds[:-1], view.bounds[1:]
        self._memories[chunk : chunk + 1].fill(view.values.data)
        values = view.values[view.bounds[0] : view.bounds[-1]]
        may_be_mask = values.itemsize == 1 and values.size and not values.flags.writeable
        return int(values[0]) if may_be_mask and values.min() == values.max() else _VECTORS
