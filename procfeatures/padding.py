"""Padding and joining arrays, with one copy."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from .compact import Packed


def round_up(length: int, multiple: int | None) -> int:
    return -(-length // multiple) * multiple if multiple else length


def pad_and_join(
    arrays: Sequence[Any],
    axis: int,
    fill: Any,
    left: bool,
    dtype: Any = None,
    at_least: Mapping[int, int] | None = None,
) -> np.ndarray:
    """Concatenate along `axis`, padding every other axis to its longest, or to the length in `at_least`."""
    shapes = np.array([array.shape for array in arrays])
    shape = shapes.max(axis=0)
    for padded, length in (at_least or {}).items():
        shape[padded] = max(shape[padded], length)
    shapes[:, axis] = shape[axis]
    uneven = (shapes != shape).any(axis=1).tolist()
    shape[axis] = sum(array.shape[axis] for array in arrays)
    out, start = np.empty(shape, dtype or arrays[0].dtype), 0
    for array, needs_fill in zip(arrays, uneven, strict=True):
        place = out[(slice(None),) * axis + (slice(start, start + array.shape[axis]),)]
        start += array.shape[axis]
        if needs_fill:
            place[...] = fill
            ends = zip(array.shape, place.shape, strict=True)
            place = place[tuple(slice(full - own, None) if left else slice(own) for own, full in ends)]
        if isinstance(array, Packed):
            array.unpack(place)
        else:
            place[...] = array
    return out


def pad_vectors(rows: Sequence[np.ndarray], lengths: np.ndarray, width: int, fill: int, left: bool, dtype: Any) -> Any:
    """`pad_and_join` for many short vectors, without a Python step for each."""
    out = np.full((len(rows), width), fill, dtype)
    columns = np.arange(width)
    out[columns >= width - lengths[:, None] if left else columns < lengths[:, None]] = np.concatenate(rows)
    return out
