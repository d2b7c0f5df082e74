"""Padding and concatenating arrays, copying the data only once."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import DTypeLike

from procfeatures.columns.compact import CompactRow
from procfeatures.columns.views import Joined
from procfeatures.errors import cannot_collate

#: The value to pad with: a single one, or one for each channel.
Fill = float | np.ndarray


def check_arrays(name: str, rows: Sequence) -> None:
    for number, row in enumerate(rows):
        if row is None:
            raise cannot_collate(name, f"is None in row {number} of this batch")
        if not isinstance(row, (np.ndarray, np.generic, CompactRow)):
            raise cannot_collate(name, "holds lists of unequal length or with None in them")


def round_up(length: int, multiple: int | None) -> int:
    return -(-length // multiple) * multiple if multiple else length


def pad_and_join(
    arrays: Sequence[np.ndarray | CompactRow],
    axis: int,
    fill: Fill,
    left: bool,
    dtype: DTypeLike | None = None,
    at_least: Mapping[int, int] | None = None,
) -> np.ndarray:
    """Concatenate along `axis`, padding every other axis to its longest, or to the length in `at_least`."""
    shapes = np.array([array.shape for array in arrays])
    shape = shapes.max(axis=0)
    if at_least:
        for padded, length in at_least.items():
            shape[padded] = max(shape[padded], length)
    shapes[:, axis] = shape[axis]
    uneven = (shapes != shape).any(axis=1).tolist()
    shape[axis] = sum(array.shape[axis] for array in arrays)
    out = np.empty(shape, arrays[0].dtype if dtype is None else dtype)
    start = 0
    for array, needs_fill in zip(arrays, uneven, strict=True):
        place = out[(slice(None),) * axis + (slice(start, start + array.shape[axis]),)]
        start += array.shape[axis]
        if needs_fill:
            place[...] = fill
            ends = zip(array.shape, place.shape, strict=True)
            place = place[tuple(slice(full - own, None) if left else slice(own) for own, full in ends)]
        if isinstance(array, CompactRow):
            array.expand(place)
        else:
            place[...] = array
    return out


class Padding:
    """Pads many short vectors without a Python step for each. Columns with the same lengths share one instance."""

    def __init__(self, lengths: list[int], multiple: int | None, left: bool) -> None:
        self.lengths = lengths
        self.width = round_up(max(lengths), multiple)
        self.left = left
        self.is_needed = self.width > min(lengths)
        columns = np.arange(self.width, dtype=np.int32)
        #: A mask of the padded batch that is True for real values and False for padding.
        self.places = (columns[::-1] if left else columns) < np.array(lengths, np.int32)[:, None]

    def apply(self, rows: Sequence[np.ndarray], fill: Fill, dtype: DTypeLike) -> np.ndarray:
        if not isinstance(rows, Joined) and rows[0].ndim > 1:
            return self._apply_to_arrays(rows, fill, dtype)
        values = rows.values if isinstance(rows, Joined) else np.concatenate(rows)
        if values.strides == (0,) and values.size and fill == 0 and (value := values.item(0)) in (0, 1):
            return self.places.astype(dtype) if value else np.zeros(self.places.shape, dtype)
        # Padding with zeros is quicker in the narrow dtype that masks are stored in.
        out = np.zeros(self.places.shape, values.dtype) if fill == 0 else np.full(self.places.shape, fill, dtype)
        out[self.places] = values.astype(out.dtype, copy=False)
        return out.astype(dtype, copy=False)

    def _apply_to_arrays(self, rows: Sequence[np.ndarray], fill: Fill, dtype: DTypeLike) -> np.ndarray:
        """Only the first axis follows `left`. The others, such as Mllama's images, are padded at their end."""
        values = pad_and_join(rows, 0, fill, False, dtype)
        out = np.full((*self.places.shape, *values.shape[1:]), fill, dtype)
        out[self.places] = values
        return out
