"""Compact storage of padded floats, such as Whisper's 30 seconds of frames: the part that differs, and the constant."""

from dataclasses import dataclass
from typing import TypeGuard

import numpy as np
from datasets import List, Value
from numpy.typing import DTypeLike

from procfeatures.columns.features import map_leaves
from procfeatures.columns.read_dtypes import with_read_dtype
from procfeatures.columns.shapes import Spec, feature_of, tensor_spec, unwrap
from procfeatures.compat.hf_dataset import Feature

# The id of the `fill` field, which identifies a trimmed column. It is part of the stored format.
_TAG = "procfeatures-compact-2"

# A row counts as padded if trimming saves at least this share of its values, and this many.
_LEAST_SHARE = 0.25
_FEWEST_VALUES = 1024


@dataclass(frozen=True, eq=False)
class TrimmedRow:
    """One row of `full_shape`. It starts with `values` on every axis, and holds `fill` everywhere else.

    Any floats may be trimmed, such as a weight for each label, so it can also be padded like an array.
    """

    values: np.ndarray
    fill: np.ndarray | np.generic
    full_shape: np.ndarray

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.full_shape.tolist())

    @property
    def dtype(self) -> np.dtype:
        return self.values.dtype

    @property
    def ndim(self) -> int:
        return self.values.ndim

    def __len__(self) -> int:
        return self.shape[0]

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return self.expand(np.empty(self.shape, self.dtype if dtype is None else dtype))

    def expand(self, out: np.ndarray | None = None) -> np.ndarray:
        out = np.empty(self.shape, self.dtype) if out is None else out
        out[...] = self.fill
        out[tuple(map(slice, self.values.shape))] = self.values
        return out

    def with_axis(self) -> "TrimmedRow":
        return TrimmedRow(self.values[None], self.fill, np.insert(self.full_shape, 0, 1))


def could_trim(spec: Spec) -> bool:
    shape, dtype, holes = unwrap(spec)
    return dtype in ("float16", "float32", "float64") and bool(shape) and not holes


def trimmed_feature(spec: Spec, read_as: str) -> dict[str, Feature]:
    shape, dtype, _ = unwrap(spec)
    values = Value(str(dtype))
    nested = feature_of(tensor_spec((None,) * len(shape), dtype))
    return {
        "values": map_leaves(nested, lambda *_: with_read_dtype(values, read_as)),
        "fill": Value(str(dtype), id=_TAG),
        "full_shape": List(Value("int32")),
    }


def is_trimmed(feature: object) -> TypeGuard[dict]:
    return isinstance(feature, dict) and getattr(feature.get("fill"), "id", None) == _TAG


def to_trimmed(row: np.ndarray) -> TrimmedRow:
    """`row` without the slices at the end of each axis that hold only the bits of its last value."""
    shape = np.array(row.shape, np.int32)
    if not row.size:
        return TrimmedRow(row, row.dtype.type(0), shape)
    last = (-1,) * row.ndim
    bits = row.view(f"u{row.itemsize}")
    fill = bits[last]
    for axis in reversed(range(row.ndim)):
        if (bits.take(-1, axis) == fill).all():
            others = tuple(other for other in range(row.ndim) if other != axis)
            differing = np.flatnonzero((bits != fill).any(axis=others))
            bits = bits[(slice(None),) * axis + (slice(differing.max(initial=0) + 1),)]
    return TrimmedRow(row[tuple(map(slice, bits.shape))], row[last], shape)


def padding_bytes(row: object) -> int:
    """What trimming a row would save. 0 if that is too little to be worth it, or if the row is not an array."""
    if not isinstance(row, np.ndarray) or row.size < _FEWEST_VALUES:
        return 0
    saved = row.size - to_trimmed(row).values.size
    return saved * row.itemsize if saved >= max(_FEWEST_VALUES, _LEAST_SHARE * row.size) else 0
