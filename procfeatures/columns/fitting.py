"""Making a table of arrays and a schema, which is widened as far as they need."""

from collections.abc import Mapping
from dataclasses import replace

import pyarrow as pa
from datasets import ClassLabel

from procfeatures.columns.arrays import Column, add_axis, arrow_type, convert, to_arrow
from procfeatures.columns.compact import compact_feature, could_compact, is_compact, to_compact
from procfeatures.columns.dtypes import always_fits, held_as
from procfeatures.columns.marks import Leaf, map_leaves, read_dtype
from procfeatures.columns.schema import Schema, has_batch_axis, row_spec
from procfeatures.columns.shapes import Spec, feature_of, loosen
from procfeatures.columns.views import viewer
from procfeatures.compat.hf_dataset import Feature


class _TooManyValues(Exception):
    """The column that it names has a row that cannot be stored compactly."""


def fit(arrays: Mapping[str, Column], own: Schema, rows: int, schema: Schema) -> tuple[pa.Table, Schema]:
    """`arrays`, which `own` describes, as a table of `schema` or of a wider one."""
    schema = schema.widened(own)
    while True:
        try:
            columns = [_column(name, arrays.get(name, pa.nulls(rows)), own, schema) for name in schema.arrow.names]
            return pa.Table.from_arrays(columns, schema=schema.arrow), schema
        except _TooManyValues as error:
            schema = replace(schema, whole=schema.whole | set(error.args))


def _column(name: str, array: Column, own: Schema, schema: Schema) -> Column:
    feature = schema.features[name]
    if name in schema.outputs and not pa.types.is_null(array.type):
        array = _output(name, array, own.outputs.get(name), schema)
    array = convert(array, schema.arrow.field(name).type, name)
    if any(path.partition(".")[0] == name for path in schema.casts) and not is_compact(feature):
        convert(array, arrow_type(map_leaves(feature, _as_read)), name)  # so that reading cannot fail later
    return array


def _output(name: str, array: Column, spec: Spec, schema: Schema) -> pa.Array:
    """An output with the axes that the schema gives it, and compact if the schema says so."""
    if isinstance(array, pa.ChunkedArray):
        array = array.combine_chunks()
    lacks_axis = has_batch_axis(spec) and not has_batch_axis(schema.outputs[name])
    wants_compact = is_compact(schema.features[name])
    if pa.types.is_struct(array.type) and could_compact(row_spec(spec)):  # read back from a compact shard
        if wants_compact and not lacks_axis:
            return array
        view = viewer(array, compact_feature(row_spec(spec), "float32"))
        array = to_arrow([None if row is None else row.expand() for row in map(view, range(len(array)))])[0]
    if lacks_axis:
        array = add_axis(array)
    return _compacted(name, array, schema) if wants_compact else array


def _compacted(name: str, array: pa.Array, schema: Schema) -> pa.Array:
    floats = feature_of(row_spec(schema.outputs[name]))
    view = viewer(convert(array, arrow_type(loosen(floats)), name), floats)
    rows: list[dict | None] = []
    for row in map(view, range(len(array))):
        if row is None:
            rows.append(None)
        elif compact := to_compact(row, schema.formula):
            rows.append(compact._asdict())
        else:
            raise _TooManyValues(name)
    return to_arrow(rows)[0]


def _as_read(_: str, leaf: Leaf) -> Feature:
    if always_fits(leaf.dtype, read_dtype(leaf)):
        return leaf
    dtype = held_as(read_dtype(leaf))
    return feature_of(dtype) if isinstance(leaf, ClassLabel) else replace(leaf, dtype=dtype)
