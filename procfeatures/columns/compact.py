"""Compact storage, which is lossless: pixels in one byte each, padded floats trimmed, and masks in a narrower dtype.

Pixels are stored as a code for each value, and a 256-entry lookup table for each channel. `trimmed.py` has the rest.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeGuard, get_args

import numpy as np
import pyarrow as pa
from datasets import Array2D, Features

from procfeatures.columns.arrays import is_list, storage
from procfeatures.columns.features import map_leaves
from procfeatures.columns.read_dtypes import with_read_dtype
from procfeatures.columns.roles import is_labels
from procfeatures.columns.shapes import Axis, Spec, feature_of, spec_of, tensor_spec, unwrap
from procfeatures.columns.trimmed import TrimmedRow, is_trimmed, to_trimmed
from procfeatures.compat.hf_dataset import Feature
from procfeatures.hashing.equality import same_bits

# The id of the `formula` field, which identifies a coded column. It is part of the stored format.
_TAG = "procfeatures-compact-1"

# Each dtype holds all values of the one before it, so rows widen to the same dtype in any order.
_NARROW_INTEGERS = ("uint8", "int16", "int32")


@dataclass(frozen=True, eq=False)
class CodedRow:
    """One row. The channels are the third axis from the end, and `table[channel, code]` is a value.

    `formula[channel]` is a (shift, scale) for which `(code - shift) / scale` gives that table bit for bit in float32,
    or NaN where none is known. Computing it is three times faster than looking values up.
    """

    codes: np.ndarray
    table: np.ndarray
    formula: np.ndarray

    @property
    def shape(self) -> tuple[int, ...]:
        return self.codes.shape

    @property
    def dtype(self) -> np.dtype:
        return self.table.dtype

    def expand(self, out: np.ndarray | None = None) -> np.ndarray:
        out = np.empty(self.shape, self.table.dtype) if out is None else out
        if out.dtype == np.float32 and not np.isnan(self.formula[0, 0]):
            # One channel at a time fits in the CPU's cache.
            for channel, (shift, scale) in enumerate(self.formula.tolist()):
                plane = out[..., channel, :, :]
                np.copyto(plane, self.codes[..., channel, :, :])
                plane -= shift
                plane /= scale
            return out
        for channel, table in enumerate(self.table.astype(out.dtype, copy=False)):
            np.take(table, self.codes[..., channel, :, :], out=out[..., channel, :, :], mode="wrap")
        return out

    def with_axis(self) -> "CodedRow":
        return replace(self, codes=self.codes[None])


#: One row of a compact column. It has a `shape` and a `dtype`, and `expand` gives its floats.
CompactRow = CodedRow | TrimmedRow


def could_code(spec: Spec) -> bool:
    """Whether a column looks like images: floats with up to four channels before the last two axes."""
    shape, dtype, holes = unwrap(spec)
    return dtype in ("float16", "float32") and len(shape) >= 3 and shape[-3] in (1, 2, 3, 4) and not holes


def coded_feature(spec: Spec, read_as: str) -> dict[str, Feature]:
    shape, dtype, _ = unwrap(spec)
    return {
        "codes": feature_of(tensor_spec(shape, "uint8")),
        "table": with_read_dtype(Array2D((shape[-3], 256), str(dtype)), read_as),
        "formula": Array2D((shape[-3], 2), "float32", id=_TAG),
    }


def is_coded(feature: object) -> TypeGuard[dict]:
    return isinstance(feature, dict) and getattr(feature.get("formula"), "id", None) == _TAG


def is_compact(feature: object) -> TypeGuard[dict]:
    return is_coded(feature) or is_trimmed(feature)


def float_field(compact: Mapping[str, object]) -> str:
    """The field of a compact column that has its dtype and read dtype."""
    return "table" if "table" in compact else "values"


def is_compact_row(value: object) -> TypeGuard[Mapping]:
    """Whether a value is a compact row as datasets itself reads it."""
    return isinstance(value, Mapping) and any(
        value.keys() == kind.__annotations__.keys() for kind in get_args(CompactRow)
    )


def compact_row(fields: Mapping[str, Any]) -> CompactRow:
    return CodedRow(**fields) if "table" in fields else TrimmedRow(**fields)


def compacted(row: np.ndarray, compact: dict, formula: np.ndarray | None = None) -> CompactRow | None:
    """A row for a column with the feature `compact`. None if it does not fit."""
    return to_coded(row, formula) if is_coded(compact) else to_trimmed(row)


def expanded(features: Features) -> Features:
    """The features as a reader sees them, in which a compact column is the floats it stands for."""
    return Features({name: expanded_feature(feature) for name, feature in features.items()})


def expanded_feature(feature: Feature) -> Feature:
    if is_trimmed(feature):
        return feature["values"]
    if not is_coded(feature):
        return feature
    shape = unwrap(spec_of(feature["codes"]))[0]
    table = feature["table"]
    return map_leaves(feature_of(tensor_spec(shape, table.dtype)), lambda _, leaf: replace(leaf, id=table.id))


def to_coded(row: np.ndarray, formula: np.ndarray | None) -> CodedRow | None:
    """`row` as codes that give it back bit for bit, or None if a channel has more than 256 values."""
    channels = row.shape[-3]
    with np.errstate(all="ignore"):
        if formula is not None and len(formula) == channels and row.dtype == np.float32:
            shift = formula[:, :1]
            scale = formula[:, 1:]
            codes = (row * scale[..., None] + (shift[..., None] + np.float32(0.5))).astype(np.uint8)
            compact = CodedRow(codes, (np.arange(256, dtype=np.float32) - shift) / scale, formula)
            if same_bits(compact.expand(), row):
                return compact
        no_formula = np.full((channels, 2), np.nan, np.float32)
        compact = CodedRow(np.empty(row.shape, np.uint8), np.zeros((channels, 256), row.dtype), no_formula)
        for channel in range(channels):
            plane = _tabulate(row[..., channel, :, :], compact.table[channel])
            if plane is None:
                return None
            compact.codes[..., channel, :, :] = plane
    return compact


def _tabulate(plane: np.ndarray, table: np.ndarray) -> np.ndarray | None:
    """Fill `table` and return the codes. Evenly spaced values need no sorting, so that is tried first."""
    if plane.size:
        low = np.float32(plane.min())
        high = np.float32(plane.max())
        codes = ((plane - low) * (255 / (high - low)) + np.float32(0.5)).astype(np.uint8).astype(np.intp)
        table[codes] = plane
        if same_bits(table[codes], plane):
            return codes
    bits = plane.view(f"u{plane.itemsize}")
    values = np.unique(bits)
    if len(values) > 256:
        return None
    table[: len(values)] = values.view(plane.dtype)
    return np.searchsorted(values, bits)


def narrowest(name: str, array: pa.Array, spec: Spec) -> str | None:
    """The narrowest lossless dtype for a map or a mask, which may be the one it has. None for any other output."""
    shape, dtype, holes = unwrap(spec)
    is_map = "mask" in name or name.endswith("maps") or is_labels(name)
    if not is_map or holes or len(shape) < 3 or dtype not in ("int16", "int32", "int64", "float32"):
        return None
    while is_list(storage(array).type):
        array = storage(array).flatten()
    values = array.to_numpy(zero_copy_only=False)
    if dtype == "float32":
        with np.errstate(invalid="ignore"):
            return "uint8" if values.astype(np.uint8).astype(np.float32).tobytes() == values.tobytes() else "float32"
    low = values.min(initial=0)
    high = values.max(initial=0)
    return next(
        (each for each in _NARROW_INTEGERS if np.iinfo(each).min <= low and high <= np.iinfo(each).max), "int64"
    )


def with_dtype(spec: Spec, dtype: str) -> Spec:
    return spec._replace(item=with_dtype(spec.item, dtype)) if isinstance(spec, Axis) else dtype
