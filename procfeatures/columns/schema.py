"""`Schema`, the features that fit all rows seen so far, and `fit`, which converts outputs to a table of a schema.

Both follow the user's `dtypes=`, `casts=` and `compact=`.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
from datasets import ClassLabel, Features, List

from procfeatures.columns import shapes
from procfeatures.columns.arrays import Column, add_axis, arrow_type, convert, to_arrow
from procfeatures.columns.compact import coded_feature, compacted, could_code, is_compact
from procfeatures.columns.dtypes import NUMBERS, always_fits, held_as
from procfeatures.columns.features import Leaf, innermost, leaves, map_leaves
from procfeatures.columns.read_dtypes import PADDED, read_dtype, with_read_dtypes
from procfeatures.columns.roles import dtypes_of, media_in
from procfeatures.columns.shapes import Axis, Spec, describe, feature_of, loosen, spec_of
from procfeatures.columns.trimmed import could_trim, padding_bytes, trimmed_feature
from procfeatures.columns.views import viewer
from procfeatures.compat.hf_dataset import Feature
from procfeatures.errors import ProcFeaturesError, SchemaError


@dataclass(frozen=True, eq=False)
class Schema:
    """The features of a result. It starts blank and widens as rows are seen, in whatever order they come."""

    # Settings that are known before any row is seen.
    source: Features
    dtypes: Mapping[str, str] = field(default_factory=dict)
    casts: Mapping[str, str | None] = field(default_factory=dict)
    compact: bool = False
    #: A guess at the processor's normalisation, for `to_coded`.
    formula: np.ndarray | None = None
    #: Whether an output called `labels` is text that the tokenizer padded.
    pads_labels: bool = False
    #: A prefix on the name of every output. It is ignored when a column's role is looked up.
    prefix: str = ""
    #: Further prefixes that an output may have after that one, such as "chosen_". They are ignored too.
    sides: tuple[str, ...] = ()

    # What has been learned from the rows.
    #: For each output, its spec, starting with the processor's leading axis.
    outputs: Mapping[str, Spec] = field(default_factory=dict)
    #: Source columns that were passed through, and those that were consumed or removed.
    kept: frozenset[str] = frozenset()
    dropped: frozenset[str] = frozenset()
    #: Outputs that did not fit compact storage, and are stored in full.
    whole: frozenset[str] = frozenset()
    #: Maps and masks that compact storage narrows, and the dtype that each was made in.
    narrowed: Mapping[str, str] = field(default_factory=dict)
    #: Outputs of floats that compact storage trims, because a row of them is padded.
    padded: frozenset[str] = frozenset()

    def blank(self) -> "Schema":
        """This schema before it saw any rows."""
        return self.from_json([{}, [], [], [], {}, []])

    def widened(self, other: "Schema") -> "Schema":
        """A schema that also fits the rows that `other` has seen. Returns `self` if it already fits them."""
        outputs = dict(self.outputs)
        for name, spec in other.outputs.items():
            outputs[name] = _join(name, outputs.get(name), spec)
        kept = self.kept | other.kept
        dropped = self.dropped | other.dropped
        whole = self.whole | other.whole
        narrowed = dict(self.narrowed)
        for name, dtype in other.narrowed.items():
            narrowed[name] = str(shapes.join(dtype, self.narrowed.get(name)))
        padded = self.padded | other.padded
        before = (self.outputs, self.kept, self.dropped, self.whole, self.narrowed, self.padded)
        if (outputs, kept, dropped, whole, narrowed, padded) == before:
            return self
        return replace(self, outputs=outputs, kept=kept, dropped=dropped, whole=whole, narrowed=narrowed, padded=padded)

    def with_padding_of(self, arrays: Mapping[str, Column]) -> "Schema":
        """This schema, which describes `arrays`, with the outputs among them that have a padded row."""
        padded = (name for name in self.trimmable if padding_in(name, arrays[name], self.outputs[name]))
        return replace(self, padded=frozenset(padded))

    @property
    def trimmable(self) -> list[str]:
        """Beside token ids only media are trimmed. Other floats may have a value for each token, which `pack` joins."""
        has_tokens = "input_ids" in map(self.unprefixed, {*self.outputs, *self.kept})
        names = [name for name in self.outputs if name not in self.narrowed]
        return [name for name in names if not has_tokens or media_in([self.unprefixed(name)])]

    def to_json(self) -> list[object]:
        """What has been learned from the rows, in a form that `json.dumps` takes."""
        names = map(sorted, (self.kept, self.dropped, self.whole))
        return [dict(self.outputs), *names, dict(self.narrowed), sorted(self.padded)]

    def from_json(self, data: list[Any]) -> "Schema":
        """A schema with this one's settings, and with what `to_json` recorded in place of what this one learned."""
        outputs = {name: shapes.from_json(spec) for name, spec in data[0].items()}
        kept, dropped, whole = map(frozenset, data[1:4])
        padded = frozenset(data[5])
        return replace(self, outputs=outputs, kept=kept, dropped=dropped, whole=whole, narrowed=data[4], padded=padded)

    def unprefixed(self, path: str) -> str:
        """An output's name as the processor gave it."""
        path = path.removeprefix(self.prefix)
        return next((path.removeprefix(side) for side in self.sides if path.startswith(side)), path)

    def stored(self, path: str, spec: Spec) -> Spec:
        """An output's spec in the dtypes that it is stored in."""
        if isinstance(spec, Axis):
            return spec._replace(item=self.stored(path, spec.item))
        if isinstance(spec, dict):
            return {name: self.stored(f"{path}.{name}", item) for name, item in spec.items()}
        if spec is None or spec not in NUMBERS:
            return spec
        return self.dtypes.get(path, dtypes_of(self.unprefixed(path), spec).stored)

    @cached_property
    def features(self) -> Features:
        kept = {name: f for name, f in self.source.items() if name in self.kept and name not in self.dropped}
        features = map_leaves(kept, self._with_dtype)
        specs = {}
        for name, spec in self.outputs.items():
            if name in features:  # a column that a function returned untouched for some rows
                spec = _join(name, spec, Axis(1, spec_of(features[name])))
            specs[name] = row_spec(spec)
        made = {name: feature_of(spec) for name, spec in specs.items()}
        if self.pads_labels and isinstance(made.get("labels"), List):
            made["labels"] = map_leaves(made["labels"], lambda _, leaf: replace(leaf, id=PADDED))
        by_role = {path: dtypes_of(self.unprefixed(path), leaf.dtype).read for path, leaf in leaves(made)}
        as_made = {name: dtypes_of(name, dtype).read for name, dtype in self.narrowed.items()}
        casts = {**(by_role if self.prefix or self.sides else {}), **as_made, **self.casts}
        features = with_read_dtypes(Features({**features, **made}), casts)
        for name, spec in specs.items():
            if self.compact and name not in self.whole and could_code(spec):
                features[name] = coded_feature(spec, read_dtype(innermost(features[name])))
            elif name in self.padded and could_trim(spec):
                features[name] = trimmed_feature(spec, read_dtype(innermost(features[name])))
        return features

    @cached_property
    def arrow(self) -> pa.Schema:
        return self.features.arrow_schema

    def _with_dtype(self, path: str, leaf: Leaf) -> Leaf:
        if path not in self.dtypes:
            return leaf
        if isinstance(leaf, ClassLabel):
            raise ProcFeaturesError(f"dtypes= names {path!r}, a ClassLabel, which is always int64. Use casts= instead.")
        return replace(leaf, dtype=self.dtypes[path])


def has_batch_axis(spec: Spec) -> bool:
    return not isinstance(spec, Axis) or spec.length == 1


def row_spec(spec: Spec) -> Spec:
    """An output's spec without its batch axis. A leading axis is the batch axis only if it is 1 for every row."""
    return spec.item if isinstance(spec, Axis) and spec.length == 1 else spec


def _join(name: str, before: Spec, now: Spec) -> Spec:
    try:
        return shapes.join(before, now)
    except SchemaError:
        raise SchemaError(
            f"column {name!r} is {describe(row_spec(now))} here, and {describe(row_spec(before))} in other rows. "
            "Give every row the same number of axes and the same kind of value"
        ) from None


class _TooManyValues(Exception):
    """A row cannot be stored compactly. The argument is the name of its column."""


def fit(arrays: Mapping[str, Column], own: Schema, rows: int, schema: Schema) -> tuple[pa.Table, Schema]:
    """Convert `arrays`, which the schema `own` describes, to a table of `schema`, widening that if necessary."""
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
        array = _output(name, array, own, schema)
    array = convert(array, schema.arrow.field(name).type, name)
    if any(path.partition(".")[0] == name for path in schema.casts) and not is_compact(feature):
        convert(array, arrow_type(map_leaves(feature, _as_read)), name)  # so that reading cannot fail later
    return array


def _output(name: str, array: Column, own: Schema, schema: Schema) -> pa.Array:
    """An output with the axes that the schema gives it, and compact if the schema says so."""
    if isinstance(array, pa.ChunkedArray):
        array = array.combine_chunks()
    spec = own.outputs.get(name)
    lacks_axis = has_batch_axis(spec) and not has_batch_axis(schema.outputs[name])
    wants_compact = is_compact(schema.features[name])
    if pa.types.is_struct(array.type) and could_trim(row_spec(spec)):  # read back from a compact shard
        if wants_compact and not lacks_axis and own.features[name].keys() == schema.features[name].keys():
            return array
        view = viewer(array, own.features[name])
        array = to_arrow([None if row is None else row.expand() for row in map(view, range(len(array)))])[0]
    if lacks_axis:
        array = add_axis(array)
    return _compacted(name, array, schema) if wants_compact else array


def _compacted(name: str, array: pa.Array, schema: Schema) -> pa.Array:
    rows: list[dict | None] = []
    for row in _rows(name, array, schema.outputs[name]):
        if row is None:
            rows.append(None)
        elif compact := compacted(row, schema.features[name], schema.formula):
            rows.append(vars(compact))
        else:
            raise _TooManyValues(name)
    return to_arrow(rows)[0]


def padding_in(name: str, array: Column, spec: Spec) -> int:
    """How many bytes trimming would save in the padded rows of an output."""
    if not could_trim(row_spec(spec)):
        return 0
    chunks = array.chunks if isinstance(array, pa.ChunkedArray) else [array]
    return sum(padding_bytes(row) for chunk in chunks for row in _rows(name, chunk, spec))


def _rows(name: str, array: pa.Array, spec: Spec) -> Iterator[Any]:
    """A view of each row of an output of floats, in the dtype of `spec`."""
    floats = feature_of(row_spec(spec))
    return map(viewer(convert(array, arrow_type(loosen(floats)), name), floats), range(len(array)))


def _as_read(_: str, leaf: Leaf) -> Feature:
    if always_fits(leaf.dtype, read_dtype(leaf)):
        return leaf
    dtype = held_as(read_dtype(leaf))
    return feature_of(dtype) if isinstance(leaf, ClassLabel) else replace(leaf, dtype=dtype)
