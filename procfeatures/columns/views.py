"""Zero-copy NumPy views of the rows of one Arrow array. Buffers are resolved once; a row is then arithmetic."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from procfeatures.columns.arrays import is_list, storage
from procfeatures.columns.compact import Packed, is_compact
from procfeatures.columns.marks import innermost, is_leaf, leaves
from procfeatures.columns.shapes import spec_of, unwrap

Viewer = Callable[[int], Any]
OtherViewer = Callable[[pa.Array, Any], Viewer]


class Joined(Sequence[np.ndarray]):
    """Many short vectors end to end. Handling them as one array saves a Python step for each."""

    def __init__(self, values: np.ndarray, lengths: list[int]) -> None:
        self.values, self.lengths = values, lengths

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, row: Any) -> Any:
        start = sum(self.lengths[:row])
        return self.values[start : start + self.lengths[row]]

    def __iter__(self) -> Iterator[np.ndarray]:
        return (self.values[start:stop] for start, stop in pairwise(accumulate(self.lengths, initial=0)))


def gather(viewers: Sequence[Viewer], rows: Sequence[int]) -> Sequence[Any]:
    """`viewer(row)` for each pair. Uneven vectors of integers, which is what tokens are, come `Joined`."""
    try:
        buffers = [view.integers for view in viewers]  # type: ignore[attr-defined]
        dtype = buffers[0][0].obj.dtype
    except (AttributeError, IndexError):
        return [view(row) for view, row in zip(viewers, rows, strict=True)]
    pieces = [values[at[row] : at[row + 1]] for (values, at), row in zip(buffers, rows, strict=True)]
    return Joined(np.frombuffer(b"".join(pieces), dtype), list(map(len, pieces)))


def tensor_leaf(feature: Any) -> Any:
    """The leaf of a feature that is numbers under any depth of lists, or None for any other feature."""
    feature = innermost(feature)
    return feature if is_leaf(feature) else None


def has_numbers(feature: Any) -> bool:
    return next(leaves(feature), None) is not None


def python_viewer(array: pa.Array, feature: Any) -> Viewer:
    return lambda row: array[row].as_py()


def viewer(array: pa.Array, feature: Any, other: OtherViewer = python_viewer) -> Viewer:
    """A function from a row number to that row.

    Numbers come as read-only arrays, a struct as a dict, a compact row as a `Packed` and a null as None. Lists that do
    not form an array, being jagged or holding nulls, come as lists. `other` reads whatever holds no numbers.
    """
    if not has_numbers(feature):
        return other(array, feature)
    array = storage(array)
    view: Viewer
    if tensor_leaf(feature) is not None:
        view = _tensors(array, unwrap(spec_of(feature))[0])
    elif isinstance(feature, dict):
        fields = {name: viewer(array.field(name), field, other) for name, field in feature.items()}
        make = Packed if is_compact(feature) else dict

        def view(row: int) -> Any:
            return make(**{name: field(row) for name, field in fields.items()})
    else:
        view = _lists(array, lambda: viewer(array.values, feature.feature, other))
    return _or_none(array, view)


def _or_none(array: pa.Array, view: Viewer) -> Viewer:
    if not array.null_count:
        return view
    missing = array.is_null().to_numpy(zero_copy_only=False)
    return lambda row: None if missing[row] else view(row)


def _lists(array: pa.Array, items: Callable[[], Viewer]) -> Viewer:
    offsets, items = _offsets(array), cache(items)
    return lambda row: list(map(items(), range(offsets[row], offsets[row + 1])))


def _tensors(array: pa.Array, declared: tuple[int | None, ...]) -> Viewer:
    """Shapes come from the offsets. The declared shape only supplies the axes below an empty one."""
    rows = len(array)
    bounds = np.arange(rows + 1)  # where each row starts in the level that the loop has reached
    shapes = np.empty((rows, len(declared)), np.int64)
    irregular = np.zeros(rows, bool)
    level = array
    for axis, length in enumerate(declared):
        offsets, counts = _offsets(level), np.diff(bounds)
        starts = offsets[bounds].astype(np.int64)
        shapes[:, axis] = np.where(counts, np.diff(starts) // np.maximum(counts, 1), length or 0)
        if axis:
            lengths = np.diff(offsets[bounds[0] : bounds[-1] + 1])
            if lengths.size and lengths.min() != lengths.max():
                irregular |= _rows_with(lengths != np.repeat(shapes[:, axis], counts), bounds)
        bounds, level = starts, storage(level.values)
        if level.null_count:
            irregular |= _rows_with(level[bounds[0] : bounds[-1]].is_null().to_numpy(zero_copy_only=False), bounds)

    values: Any = _Bits(level) if pa.types.is_boolean(level.type) else _values(level)
    if rows and isinstance(values, np.ndarray) and not irregular.any() and (shapes == shapes[0]).all():
        return values[bounds[0] : bounds[-1]].reshape(rows, *shapes[0]).__getitem__
    at = bounds.data  # indexing a memoryview gives Python ints, which slice faster than NumPy's

    def vector(row: int) -> np.ndarray:
        return values[at[row] : at[row + 1]]

    def tensor(row: int) -> np.ndarray:
        return values[at[row] : at[row + 1]].reshape(shapes[row])

    view = vector if len(declared) == 1 else tensor
    if not irregular.any():
        if view is vector and pa.types.is_integer(level.type):
            view.integers = values.data, at  # type: ignore[attr-defined]  # for `gather`
        return view
    as_list = _lists(array, lambda: _or_none(array.values, _tensors(storage(array.values), declared[1:])))
    return lambda row: as_list(row) if irregular[row] else view(row)


def _rows_with(flags: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    """Which rows own a flagged item."""
    return np.diff(np.searchsorted(np.flatnonzero(flags), bounds - bounds[0])) > 0


def _offsets(array: pa.Array) -> np.ndarray:
    assert is_list(array.type)
    if pa.types.is_fixed_size_list(array.type):
        return (np.arange(len(array) + 1) + array.offset) * array.type.list_size
    return array.offsets.to_numpy() if len(array) else np.zeros(1, np.int32)


def _values(array: pa.Array) -> np.ndarray:
    dtype = np.dtype(array.type.to_pandas_dtype())
    values = np.frombuffer(array.buffers()[1] or b"", dtype, array.offset + len(array))[array.offset :]
    values.flags.writeable = False
    return values


class _Bits:
    """Arrow packs booleans eight to a byte. They are unpacked a slice at a time, so that memory stays flat."""

    def __init__(self, array: pa.Array) -> None:
        self.bytes, self.offset = np.frombuffer(array.buffers()[1] or b"", np.uint8), array.offset

    def __getitem__(self, span: slice) -> np.ndarray:
        start, stop = span.start + self.offset, span.stop + self.offset
        bits = np.unpackbits(self.bytes[start // 8 : (stop + 7) // 8], bitorder="little")
        return bits[start % 8 : start % 8 + stop - start].view(bool)
