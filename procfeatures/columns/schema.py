"""From what the rows turned out to be, and the user's options, to features; and fitting arrays to those features."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
from datasets import ClassLabel, Features, List

from procfeatures.columns import shapes
from procfeatures.columns.arrays import add_axis, arrow_type, convert, to_arrow
from procfeatures.columns.compact import compact_feature, could_pack, is_compact, pack
from procfeatures.columns.dtypes import NUMBERS, always_fits, held_as
from procfeatures.columns.marks import PADDED, leaves, map_leaves, mark_features, read_dtype, role_of
from procfeatures.columns.shapes import Axis, Spec, describe, feature_of, loosen, spec_of
from procfeatures.columns.views import tensor_leaf, viewer
from procfeatures.errors import Misfit, ProcFeaturesError


@dataclass(frozen=True)
class Layout:
    """What some rows turned out to be. The join of all rows' layouts decides the features."""

    #: For each output, its spec, starting with the processor's leading axis.
    outputs: Mapping[str, Spec] = field(default_factory=dict)
    #: Source columns that were passed through, and those that were consumed or removed.
    kept: frozenset[str] = frozenset()
    dropped: frozenset[str] = frozenset()
    #: Outputs that did not fit compact storage.
    whole: frozenset[str] = frozenset()

    def join(self, other: "Layout") -> "Layout":
        outputs = dict(self.outputs)
        for name, spec in other.outputs.items():
            outputs[name] = _join(name, outputs.get(name), spec)
        return Layout(outputs, self.kept | other.kept, self.dropped | other.dropped, self.whole | other.whole)

    def to_json(self) -> Any:
        return json.loads(json.dumps([self.outputs, sorted(self.kept), sorted(self.dropped), sorted(self.whole)]))

    @classmethod
    def from_json(cls, data: Any) -> "Layout":
        return cls({name: shapes.from_json(spec) for name, spec in data[0].items()}, *map(frozenset, data[1:]))


def _join(name: str, before: Spec, now: Spec) -> Spec:
    try:
        return shapes.join(before, now)
    except Misfit:
        raise Misfit(
            f"column {name!r} is {describe(row_spec(now))} here, and {describe(row_spec(before))} in other rows. "
            "Give every row the same number of axes and the same kind of value"
        ) from None


def has_batch_axis(spec: Spec) -> bool:
    return not isinstance(spec, Axis) or spec.length == 1


def row_spec(spec: Spec) -> Spec:
    """An output's spec less the batch axis. A leading axis that is not 1 for every row is not the batch's."""
    return spec.item if isinstance(spec, Axis) and spec.length == 1 else spec


@dataclass(frozen=True)
class Policy:
    """The options that decide how columns are stored and read."""

    source: Features
    dtypes: Mapping[str, str]
    casts: Mapping[str, str | None]
    compact: bool
    #: A guess at the processor's normalisation, for `compact.pack`.
    formula: np.ndarray | None = None
    #: Whether an output called `labels` is text that the tokenizer padded.
    pads_labels: bool = False

    def stored(self, path: str, spec: Spec) -> Spec:
        """An output's spec in the dtypes that it is stored in."""
        if isinstance(spec, Axis):
            return spec._replace(item=self.stored(path, spec.item))
        if isinstance(spec, dict):
            return {name: self.stored(f"{path}.{name}", item) for name, item in spec.items()}
        return self.dtypes.get(path) or role_of(path, spec)[1] if spec in NUMBERS else spec

    def features(self, layout: Layout) -> Features:
        kept = {name: f for name, f in self.source.items() if name in layout.kept and name not in layout.dropped}
        features = map_leaves(kept, self._restored)
        specs = {
            name: row_spec(_join(name, spec, Axis(1, spec_of(features[name]))) if name in features else spec)
            for name, spec in layout.outputs.items()
        }
        made = {name: feature_of(spec) for name, spec in specs.items()}
        if self.pads_labels and isinstance(made.get("labels"), List):
            made["labels"] = map_leaves(made["labels"], lambda _, leaf: replace(leaf, id=PADDED))
        features = mark_features(Features({**features, **made}), self.casts)
        for name, spec in specs.items():
            if self.compact and name not in layout.whole and could_pack(spec):
                features[name] = compact_feature(spec, read_dtype(tensor_leaf(features[name])))
        return features

    def _restored(self, path: str, leaf: Any) -> Any:
        if path not in self.dtypes:
            return leaf
        if isinstance(leaf, ClassLabel):
            raise ProcFeaturesError(f"dtypes= names {path!r}, a ClassLabel, which is always int64. Use casts= instead.")
        return replace(leaf, dtype=self.dtypes[path])


class _DoesNotPack(Exception):
    pass


@dataclass(frozen=True)
class Target:
    """A layout with the features and Arrow schema that follow from it."""

    policy: Policy
    layout: Layout = field(default_factory=Layout)

    @cached_property
    def features(self) -> Features:
        return self.policy.features(self.layout)

    @cached_property
    def schema(self) -> pa.Schema:
        return self.features.arrow_schema

    def widened(self, layout: Layout) -> "Target":
        joined = self.layout.join(layout)
        return self if joined == self.layout else Target(self.policy, joined)

    def fit(self, arrays: Mapping[str, Any], layout: Layout, rows: int) -> tuple[pa.Table, "Target"]:
        """Arrays laid out as `layout`, as a table of this target, which is first widened as far as they need."""
        target = self.widened(layout)
        while True:
            try:
                columns = [target._column(f, arrays.get(f.name, pa.nulls(rows)), layout) for f in target.schema]
                return pa.Table.from_arrays(columns, schema=target.schema), target
            except _DoesNotPack as error:
                target = target.widened(Layout(whole=frozenset(error.args)))

    def _column(self, column: pa.Field, array: Any, layout: Layout) -> Any:
        name, feature = column.name, self.features[column.name]
        if name in self.layout.outputs and not pa.types.is_null(array.type):
            array = array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array
            own = layout.outputs.get(name)
            lift = has_batch_axis(own) and not has_batch_axis(self.layout.outputs[name])
            packed = pa.types.is_struct(array.type) and could_pack(row_spec(own))
            if packed and (lift or not is_compact(feature)):
                rows = _rows(array, compact_feature(row_spec(own), "float32"))
                array, packed = to_arrow([row and row.unpack() for row in rows])[0], False
            array = add_axis(array) if lift else array
            if is_compact(feature) and not packed:
                array = self._pack(name, array)
        array = convert(array, column.type, name)
        if any(path.partition(".")[0] == name for path in self.policy.casts) and not is_compact(feature):
            convert(array, arrow_type(map_leaves(feature, _as_read)), name)  # so that reading cannot fail later
        return array

    def _pack(self, name: str, array: pa.Array) -> pa.Array:
        floats = feature_of(row_spec(self.layout.outputs[name]))
        rows = []
        for row in _rows(convert(array, arrow_type(loosen(floats)), name), floats):
            packed = None if row is None else pack(row, self.policy.formula)
            if row is not None and packed is None:
                raise _DoesNotPack(name)
            rows.append(packed and packed._asdict())
        return to_arrow(rows)[0]


def _rows(array: pa.Array, feature: Any) -> list[Any]:
    return list(map(viewer(array, feature), range(len(array))))


def _as_read(_: str, leaf: Any) -> Any:
    if always_fits(leaf.dtype, read_dtype(leaf)):
        return leaf
    return (
        feature_of(held_as(read_dtype(leaf)))
        if isinstance(leaf, ClassLabel)
        else replace(leaf, dtype=held_as(read_dtype(leaf)))
    )


def casts_in(features: Mapping[str, Any]) -> dict[str, str]:
    return {path: read_dtype(leaf) for path, leaf in leaves(features) if read_dtype(leaf) != leaf.dtype}
