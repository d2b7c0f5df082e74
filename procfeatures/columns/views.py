"""Zero-copy NumPy views of an Arrow array's rows. Buffers are looked up once, so reading a row is only slicing."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from itertools import accumulate, pairwise
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa

from procfeatures.columns.arrays import is_list, storage
from procfeatures.columns.compact import CompactRow, compact_row, is_compact
from procfeatures.columns.features import LISTS, Leaf, innermost, is_leaf, leaves
from procfeatures.columns.shapes import spec_of, unwrap
from procfeatures.compat.hf_dataset import Feature

#: One row of numbers in its stored dtype. The caller must not modify it.
View: TypeAlias = np.ndarray | np.generic | CompactRow
#: A function from a row number to a `View`, None, or a list or dict of those.
Viewer = Callable[[int], Any]
OtherViewer = Callable[[pa.Array, Feature], Viewer]


class Joined(Sequence[np.ndarray]):
    """Many short vectors, concatenated. Handling them as one array saves a Python step for each."""

    def __init__(self, values: np.ndarray, lengths: list[int]) -> None:
        self.values = values
        self.lengths = lengths

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, row: Any) -> Any:
        start = sum(self.lengths[:row])
        return self.values[start : start + self.lengths[row]]

    def __iter__(self) -> Iterator[np.ndarray]:
        return (self.values[start:stop] for start, stop in pairwise(accumulate(self.lengths, initial=0)))


class UniformRows(partial):
    """The viewer of rows that have one shape and no nulls. It is a `partial`, so a call adds no Python frame."""

    rows: np.ndarray

    @classmethod
    def of(cls, rows: np.ndarray, as_arrays: bool) -> "UniformRows":
        """With `as_arrays`, a row that is a single number comes as a 0-d view and not as a NumPy scalar."""
        block = cls(lambda row: rows[row, ...]) if as_arrays and rows.ndim == 1 else cls(rows.__getitem__)
        block.rows = rows
        return block


class IntegerVectors:
    """The viewer of a column of tokens. `Gatherer` reads its buffers directly."""

    __slots__ = ("bounds", "values")

    def __init__(self, values: np.ndarray, bounds: memoryview) -> None:
        self.values = values
        self.bounds = bounds

    def __call__(self, row: int) -> np.ndarray:
        return self.values[self.bounds[row] : self.bounds[row + 1]]


def stack(views: Sequence[Any], dtype: np.dtype) -> np.ndarray:
    """Stack rows of one shape into a new array, copying the data only once."""
    shape = views[0].shape
    if isinstance(views[0], CompactRow):
        out = np.empty((len(views), *shape), dtype)
        for view, place in zip(views, out, strict=True):
            view.expand(place)
        return out
    if not shape:
        return np.array(views, dtype)
    return np.concatenate(views, dtype=dtype, casting="unsafe").reshape(len(views), *shape)


def tensor_leaf(feature: Feature) -> Leaf | None:
    """The leaf of a feature that is numbers under any depth of lists, or None for any other feature."""
    feature = innermost(feature)
    return feature if is_leaf(feature) else None


def has_numbers(feature: Feature) -> bool:
    return next(leaves(feature), None) is not None


def python_viewer(array: pa.Array, feature: Feature) -> Viewer:
    return lambda row: array[row].as_py()


def viewer(array: pa.Array, feature: Feature, other: OtherViewer = python_viewer, writable: bool = False) -> Viewer:
    """A function from a row number to that row.

    Numbers come as read-only arrays, a struct as a dict, a compact row as a `CompactRow` and a null as None. Lists that
    do not form an array, being jagged or holding nulls, come as lists. `other` reads whatever holds no numbers.
    Pass `writable` only for an array in private memory. Its numbers, even scalars, then come as writable arrays.
    """
    if not has_numbers(feature):
        return other(array, feature)
    array = storage(array)
    view: Viewer
    if tensor_leaf(feature) is not None:
        view = _tensors(array, unwrap(spec_of(feature))[0], writable)
    elif isinstance(feature, dict):
        fields = {name: viewer(array.field(name), field, other, writable) for name, field in feature.items()}
        make: Callable[[dict], object] = compact_row if is_compact(feature) else dict

        def view(row: int) -> object:
            return make({name: field(row) for name, field in fields.items()})
    else:
        assert isinstance(feature, LISTS)
        view = _lists(array, lambda: viewer(array.values, feature.feature, other, writable))
    return _or_none(array, view)


def _or_none(array: pa.Array, view: Viewer) -> Viewer:
    if not array.null_count:
        return view
    missing = array.is_null().to_numpy(zero_copy_only=False)
    return lambda row: None if missing[row] else view(row)


def _lists(array: pa.Array, items: Callable[[], Viewer]) -> Viewer:
    offsets = _offsets(array)
    items = cache(items)
    return lambda row: list(map(items(), range(offsets[row], offsets[row + 1])))


def _tensors(array: pa.Array, declared: tuple[int | None, ...], writable: bool) -> Viewer:
    """A viewer of nested lists of numbers.

    Shapes come from the offsets. The declared shape only supplies the axes below an empty one.
    """
    rows = len(array)
    bounds = np.arange(rows + 1)  # where each row starts in the level that the loop has reached
    shapes = np.empty((rows, len(declared)), np.int64)
    irregular = np.zeros(rows, bool)
    level = array
    for axis, length in enumerate(declared):
        offsets = _offsets(level)
        counts = np.diff(bounds)
        starts = offsets[bounds].astype(np.int64)
        shapes[:, axis] = np.where(counts, np.diff(starts) // np.maximum(counts, 1), 0 if length is None else length)
        if axis:
            lengths = np.diff(offsets[bounds[0] : bounds[-1] + 1])
            if lengths.size and lengths.min() != lengths.max():
                irregular |= _rows_with(lengths != np.repeat(shapes[:, axis], counts), bounds)
        bounds = starts
        level = storage(level.values)
        if level.null_count:
            irregular |= _rows_with(level[bounds[0] : bounds[-1]].is_null().to_numpy(zero_copy_only=False), bounds)

    values = _Bits(level) if pa.types.is_boolean(level.type) else _values(level)
    if writable and isinstance(values, np.ndarray) and values.size:
        values = np.asarray(_Writable(values))
    if rows and isinstance(values, np.ndarray) and not irregular.any() and (shapes == shapes[0]).all():
        block = values[bounds[0] : bounds[-1]].reshape(rows, *shapes[0])
        return UniformRows.of(block, writable)
    at = bounds.data  # indexing a memoryview gives Python ints, which slice faster than NumPy's

    def vector(row: int) -> np.ndarray:
        return values[at[row] : at[row + 1]]

    def tensor(row: int) -> np.ndarray:
        return values[at[row] : at[row + 1]].reshape(shapes[row])

    view = vector if len(declared) == 1 else tensor
    if not irregular.any():
        if view is vector and isinstance(values, np.ndarray) and values.dtype.kind in "iu":
            return IntegerVectors(values, at)
        return view
    as_list = _lists(array, lambda: _or_none(array.values, _tensors(storage(array.values), declared[1:], writable)))
    return lambda row: as_list(row) if irregular[row] else view(row)


def _rows_with(flags: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    """Which rows contain a flagged item."""
    return np.diff(np.searchsorted(np.flatnonzero(flags), bounds - bounds[0])) > 0


def _offsets(array: pa.Array) -> np.ndarray:
    assert is_list(array.type)
    if pa.types.is_fixed_size_list(array.type):
        return (np.arange(len(array) + 1) + array.offset) * array.type.list_size
    return array.offsets.to_numpy() if len(array) else np.zeros(1, np.int32)


def _data(array: pa.Array) -> pa.Buffer | bytes:
    buffer = array.buffers()[1]
    return b"" if buffer is None else buffer


def _values(array: pa.Array) -> np.ndarray:
    dtype = np.dtype(array.type.to_pandas_dtype())
    values = np.frombuffer(_data(array), dtype, array.offset + len(array))[array.offset :]
    values.flags.writeable = False
    return values


class _Writable:
    """Exposes an array's memory as writable. Arrow flags every buffer that it has read as immutable."""

    def __init__(self, values: np.ndarray) -> None:
        self.values = values
        self.__array_interface__ = {**values.__array_interface__, "data": (values.ctypes.data, False)}


class _Bits:
    """Arrow packs booleans eight to a byte. They are unpacked a slice at a time, so that memory stays flat."""

    def __init__(self, array: pa.Array) -> None:
        self.bytes = np.frombuffer(_data(array), np.uint8)
        self.offset = array.offset

    def __getitem__(self, span: slice) -> np.ndarray:
        start = span.start + self.offset
        stop = span.stop + self.offset
        bits = np.unpackbits(self.bytes[start // 8 : (stop + 7) // 8], bitorder="little")
        return bits[start % 8 : start % 8 + stop - start].view(bool)
