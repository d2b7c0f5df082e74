"""The features that fit the rows so far, under the user's `dtypes=`, `casts=` and `compact=`."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
from datasets import ClassLabel, Features, List

from procfeatures.columns import shapes
from procfeatures.columns.compact import compact_feature, could_compact
from procfeatures.columns.dtypes import NUMBERS
from procfeatures.columns.marks import PADDED, Leaf, leaves, map_leaves, mark_features, read_dtype
from procfeatures.columns.roles import dtypes_of
from procfeatures.columns.shapes import Axis, Spec, describe, feature_of, spec_of
from procfeatures.errors import Misfit, ProcFeaturesError


@dataclass(frozen=True, eq=False)
class Schema:
    """It starts blank and widens as rows are seen. The order in which they are seen makes no difference."""

    # What is settled before any row is seen.
    source: Features
    dtypes: Mapping[str, str] = field(default_factory=dict)
    casts: Mapping[str, str | None] = field(default_factory=dict)
    compact: bool = False
    #: A guess at the processor's normalisation, for `to_compact`.
    formula: np.ndarray | None = None
    #: Whether an output called `labels` is text that the tokenizer padded.
    pads_labels: bool = False
    #: What stands before the name of every output, and is no part of its role.
    prefix: str = ""

    # What the rows turned out to be.
    #: For each output, its spec, starting with the processor's leading axis.
    outputs: Mapping[str, Spec] = field(default_factory=dict)
    #: Source columns that were passed through, and those that were consumed or removed.
    kept: frozenset[str] = frozenset()
    dropped: frozenset[str] = frozenset()
    #: Outputs that did not fit compact storage.
    whole: frozenset[str] = frozenset()
    #: Maps and masks that compact storage narrows, and the dtype that each was made in.
    narrowed: Mapping[str, str] = field(default_factory=dict)

    def blank(self) -> "Schema":
        """This schema before it saw any rows."""
        return replace(self, outputs={}, kept=frozenset(), dropped=frozenset(), whole=frozenset(), narrowed={})

    def widened(self, other: "Schema") -> "Schema":
        """A schema that also fits the rows that `other` has seen. It is this very object if that already does."""
        outputs = dict(self.outputs)
        for name, spec in other.outputs.items():
            outputs[name] = _join(name, outputs.get(name), spec)
        kept, dropped, whole = self.kept | other.kept, self.dropped | other.dropped, self.whole | other.whole
        narrowed = {
            **self.narrowed,
            **{n: str(shapes.join(d, self.narrowed.get(n))) for n, d in other.narrowed.items()},
        }
        if (outputs, kept, dropped, whole, narrowed) == (
            self.outputs,
            self.kept,
            self.dropped,
            self.whole,
            self.narrowed,
        ):
            return self
        return replace(self, outputs=outputs, kept=kept, dropped=dropped, whole=whole, narrowed=narrowed)

    def to_json(self) -> list[object]:
        """What the rows turned out to be, for `json.dumps`."""
        return [dict(self.outputs), sorted(self.kept), sorted(self.dropped), sorted(self.whole), dict(self.narrowed)]

    def from_json(self, data: list[Any]) -> "Schema":
        """These settings, with the rows that `to_json` recorded in place of those seen so far."""
        outputs = {name: shapes.from_json(spec) for name, spec in data[0].items()}
        kept, dropped, whole = map(frozenset, data[1:4])
        return replace(self, outputs=outputs, kept=kept, dropped=dropped, whole=whole, narrowed=data[4])

    def stored(self, path: str, spec: Spec) -> Spec:
        """An output's spec in the dtypes that it is stored in."""
        if isinstance(spec, Axis):
            return spec._replace(item=self.stored(path, spec.item))
        if isinstance(spec, dict):
            return {name: self.stored(f"{path}.{name}", item) for name, item in spec.items()}
        if spec is None or spec not in NUMBERS:
            return spec
        return self.dtypes.get(path, dtypes_of(path.removeprefix(self.prefix), spec).stored)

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
        by_role = {path: dtypes_of(path.removeprefix(self.prefix), leaf.dtype).read for path, leaf in leaves(made)}
        as_made = {name: dtypes_of(name, dtype).read for name, dtype in self.narrowed.items()}
        casts = {**(by_role if self.prefix else {}), **as_made, **self.casts}
        features = mark_features(Features({**features, **made}), casts)
        for name, spec in specs.items():
            if self.compact and name not in self.whole and could_compact(spec):
                ((_, leaf),) = leaves(features[name])
                features[name] = compact_feature(spec, read_dtype(leaf))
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
    """An output's spec less the batch axis. A leading axis that is not 1 for every row is not the batch's."""
    return spec.item if isinstance(spec, Axis) and spec.length == 1 else spec


def _join(name: str, before: Spec, now: Spec) -> Spec:
    try:
        return shapes.join(before, now)
    except Misfit:
        raise Misfit(
            f"column {name!r} is {describe(row_spec(now))} here, and {describe(row_spec(before))} in other rows. "
            "Give every row the same number of axes and the same kind of value"
        ) from None
