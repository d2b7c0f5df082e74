"""Building Arrow arrays from a processor's outputs, and changing their type without losing a value."""

import dataclasses
import struct
from collections.abc import Mapping, Sequence
from functools import lru_cache, reduce
from operator import countOf
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from datasets import Features, Value

from procfeatures.columns.dtypes import checked_cast, held_as
from procfeatures.columns.shapes import Axis, Spec, join, spec_of, tensor_spec
from procfeatures.compat.hf_dataset import Feature
from procfeatures.compat.tensors import to_numpy
from procfeatures.errors import SchemaError

Column: TypeAlias = pa.Array | pa.ChunkedArray

MAX_VALUES = 2**31 - 1  # Arrow's list offsets are int32.

_ARRAYS = (np.ndarray, torch.Tensor)
# Arrow takes ten times as long over a list of numbers if it has to infer their type.
_ARROW_TYPES = {frozenset({int}): pa.int64(), frozenset({float}): pa.float64()}
_NUMBERS = (bool, int, float, np.number, np.bool_)


class Unstorable(SchemaError):
    """Values of a kind that none of datasets' features can hold."""


def storage(array: pa.Array) -> pa.Array:
    return array.storage if isinstance(array, pa.ExtensionArray) else array


def is_list(kind: pa.DataType) -> bool:
    return isinstance(kind, (pa.ListType, pa.LargeListType, pa.FixedSizeListType))


def arrow_type(feature: Feature) -> pa.DataType:
    return Features({"_": feature}).type[0].type


def nest(
    items: pa.Array, lengths: Sequence[int] | np.ndarray, missing: Sequence[bool] | np.ndarray | None = None
) -> pa.Array:
    """Group `items` into lists of the given lengths. Lists flagged in `missing` are null."""
    offsets = np.zeros(len(lengths) + 1, np.int32)
    _check_size(len(items))
    np.cumsum(lengths, out=offsets[1:])
    mask = pa.array(missing) if missing is not None and np.any(missing) else None
    return pa.ListArray.from_arrays(offsets, items, mask=mask)


def add_axis(array: pa.Array) -> pa.Array:
    """Give every row that is not null a leading axis of length one."""
    array = storage(array)
    missing = _missing(array)
    return nest(array.drop_null(), ~missing, missing)


def as_int64(values: Sequence[object]) -> np.ndarray | None:
    """None unless there are values, and all are Python integers that fit. Token ids come in such lists."""
    if not len(values) or type(values[0]) is not int or countOf(map(type, values), int) != len(values):
        return None
    array = np.empty(len(values), np.int64)
    try:
        struct.pack_into(f"{len(values)}q", array.data, 0, *values)  # NumPy and Arrow take three times as long.
    except struct.error:
        return None
    return array


def to_arrow(values: Sequence[Any]) -> tuple[pa.Array, Spec]:
    """One value per row as an array of plain nested lists and structs, and the narrowest spec that fits."""
    if (integers := as_int64(values)) is not None:
        return pa.array(integers), "int64"
    kinds = set(map(type, values)) - {type(None)}
    if not kinds:
        return pa.nulls(len(values)), None
    if not any(issubclass(kind, (*_ARRAYS, np.generic, list, tuple, Mapping)) for kind in kinds):
        if not all(map(dataclasses.is_dataclass, kinds)):
            return _from_scalars(values, kinds)
        return to_arrow([None if value is None else vars(value) for value in values])
    missing = [value is None for value in values]
    if all(issubclass(kind, Mapping) for kind in kinds):
        return _from_dicts(values, missing)
    if all(issubclass(kind, (*_ARRAYS, *_NUMBERS)) for kind in kinds):
        present = [value for value in values if value is not None]
        if all(getattr(getattr(value, "dtype", None), "kind", "f") in "biuf" for value in present):
            return _from_tensors(present, missing)
    if all(issubclass(kind, str) for kind in kinds):
        return _from_scalars(values, kinds)
    if not all(value is None or isinstance(value, (list, tuple)) or getattr(value, "ndim", 0) for value in values):
        raise Unstorable(f"found a mix of {_names(kinds)}")
    lengths = [0 if value is None else len(value) for value in values]
    flat: list[object] = []
    for value in values:
        flat.extend(() if value is None else value)
    items, spec = to_arrow(flat)
    seen = {length for length, absent in zip(lengths, missing, strict=True) if not absent}
    return nest(items, lengths, missing), Axis(seen.pop() if len(seen) == 1 else None, spec, items.null_count > 0)


def spec_in(array: Column) -> Spec:
    """The narrowest spec that fits an array's values, whatever its type declares."""
    if isinstance(array, pa.ChunkedArray):
        return reduce(join, map(spec_in, array.chunks), None)
    array = storage(array)
    if array.null_count == len(array):
        return None
    if is_list(array.type):
        low, high = pc.min_max(pc.list_value_length(array)).as_py().values()
        items = array.flatten()
        return Axis(low if low == high else None, spec_in(items), items.null_count > 0)
    if pa.types.is_struct(array.type):
        return {field.name: spec_in(item) for field, item in zip(array.type, array.flatten(), strict=True)}
    return _scalar_spec(array.type)


def convert(array: Column, kind: pa.DataType, path: str) -> Column:
    """`array` as type `kind`, which must have the same nesting. Numbers are checked; absent values become null."""
    if array.type == kind:
        return array
    if isinstance(array, pa.ChunkedArray):
        return pa.chunked_array([convert(chunk, kind, path) for chunk in array.chunks], kind)
    if isinstance(kind, pa.BaseExtensionType):
        return kind.wrap_array(convert(storage(array), kind.storage_type, path))
    if isinstance(array, pa.ExtensionArray):
        return convert(array.storage, kind, path)
    if pa.types.is_null(array.type) or not len(array):
        return pa.nulls(len(array), kind)
    if is_list(kind):
        lengths = pc.list_value_length(array).fill_null(0).to_numpy()
        return nest(convert(array.flatten(), kind.value_type, path), lengths, _missing(array)).cast(kind)
    if pa.types.is_struct(kind):
        fields = dict(zip((field.name for field in array.type), array.flatten(), strict=True))
        if unknown := fields.keys() - {field.name for field in kind}:
            raise SchemaError(f"{path!r} has no place for {sorted(unknown)}")
        children = [convert(fields.get(f.name, pa.nulls(len(array))), f.type, f"{path}.{f.name}") for f in kind]
        return pa.StructArray.from_arrays(children, fields=list(kind), mask=array.is_null())
    if not _is_number(kind):
        return array.cast(kind)
    if not _is_number(array.type):
        raise SchemaError(f"{path!r} holds {array.type} where {kind} is expected")
    values = array.to_numpy(zero_copy_only=False)
    missing = None
    if array.null_count:
        missing = _missing(array)
        values = np.zeros(len(array), array.type.to_pandas_dtype())
        values[~missing] = array.drop_null().to_numpy(zero_copy_only=False)
    return pa.array(checked_cast(values, np.dtype(kind.to_pandas_dtype()).name, path), mask=missing)


def _from_scalars(values: Sequence[object], kinds: set[type]) -> tuple[pa.Array, Spec]:
    try:
        array = pa.array(values, _ARROW_TYPES.get(frozenset(kinds)))
    except (pa.ArrowException, OverflowError, UnicodeError) as error:
        raise Unstorable(f"found {_names(kinds)} ({error})") from error
    return array, _scalar_spec(array.type)


def _from_dicts(values: Sequence[Mapping | None], missing: list[bool]) -> tuple[pa.Array, Spec]:
    names = list(dict.fromkeys(name for value in values if value is not None for name in value))
    if not names:
        return pa.nulls(len(values)), None
    if not all(isinstance(name, str) for name in names):
        raise Unstorable(f"found a dict whose keys are not all strings: {names[:5]}")
    fields = {name: to_arrow([None if value is None else value.get(name) for value in values]) for name in names}
    array = pa.StructArray.from_arrays([array for array, _ in fields.values()], names, mask=pa.array(missing))
    return array, {name: spec for name, (_, spec) in fields.items()}


def _from_tensors(present: list[object], missing: list[bool]) -> tuple[pa.Array, Spec]:
    rows = [to_numpy(value) for value in present]
    # An empty vector takes its axes from the other rows: `np.array([])` may stand for "no boxes", of shape (0, 4).
    template = next((row for row in rows if row.shape != (0,)), rows[0])
    rows = [template[:0] if row.shape == (0,) and template.ndim else row for row in rows]
    if any(row.ndim != template.ndim for row in rows):
        raise SchemaError(f"rows differ in their number of axes: {sorted({row.shape for row in rows})[:4]}")
    _check_size(sum(row.size for row in rows))
    values = np.concatenate(rows, axis=None)
    if values.dtype.kind == "c":
        raise Unstorable("found complex numbers")
    is_bfloat16 = all(getattr(value, "dtype", None) is torch.bfloat16 for value in present)
    shapes = np.array([row.shape for row in rows], np.int64)
    array = pa.array(values)
    for axis in reversed(range(template.ndim)):
        array = nest(array, np.repeat(shapes[:, axis], shapes[:, :axis].prod(axis=1)))
    if any(missing):
        array = array.take(pa.array(np.cumsum(np.logical_not(missing)) - 1, mask=np.array(missing)))
    shape = tuple(int(sizes[0]) if (sizes == sizes[0]).all() else None for sizes in shapes.T)
    return array, tensor_spec(shape, "bfloat16" if is_bfloat16 else values.dtype.name)


@lru_cache(maxsize=64)
def _scalar_spec(kind: pa.DataType) -> Spec:
    feature = Features.from_arrow_schema(pa.schema({"_": kind}))["_"]
    if not isinstance(feature, Value) or Value(held_as(feature.dtype))() != kind:
        raise Unstorable(f"found values of Arrow type {kind}")
    return spec_of(feature)


def _check_size(count: int) -> None:
    if count > MAX_VALUES:
        raise SchemaError(
            f"{count:,} values are more than the {MAX_VALUES:,} that Arrow holds in one piece. Make the processor's "
            "output smaller, or lower batch_size if a function returned several rows."
        )


def _is_number(kind: pa.DataType) -> bool:
    return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind))


def _missing(array: pa.Array) -> np.ndarray:
    return array.is_null().to_numpy(zero_copy_only=False)


def _names(kinds: set[type]) -> str:
    return " and ".join(sorted(kind.__name__ for kind in kinds))


def list_lengths(column: pa.Array | pa.ChunkedArray) -> np.ndarray:
    """The length of each list, or -1 for None. Only the offsets are read."""
    chunks = column.chunks if isinstance(column, pa.ChunkedArray) else [column]
    lengths = [pc.list_value_length(storage(chunk)).fill_null(-1).to_numpy() for chunk in chunks]
    return np.concatenate([np.empty(0, np.int32), *lengths])


def trimmed(column: pa.ChunkedArray) -> pa.Array:
    """A copy that holds only these rows. Given a slice, Arrow may also write the bytes of the rows around it."""
    if "_view" in str(column.type):  # Arrow's copies of view types still share the original buffers.
        return pa.array(column.to_pylist(), column.type)
    return pa.concat_arrays(column.chunks)
