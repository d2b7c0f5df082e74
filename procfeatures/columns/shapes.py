"""Specs: what is known of a column's shape and dtype, how two of them widen, and the feature that results.

A spec remembers more than a feature can (the length of a list, or which axes of a nested list vary), so joining the
specs of any grouping of the rows, in any order, ends in the same feature.
"""

from typing import Any, NamedTuple, TypeAlias

import numpy as np
from datasets import ClassLabel, List, Value

from procfeatures.columns.dtypes import NUMBERS, held_as
from procfeatures.columns.features import ARRAYS, LISTS, Leaf, Tree, map_leaves
from procfeatures.columns.read_dtypes import with_read_dtype
from procfeatures.compat.hf_dataset import Feature
from procfeatures.errors import SchemaError


class Axis(NamedTuple):
    """A sequence of items. `length` is None where it varies, and `holes` says that some items are null."""

    length: int | None
    item: "Spec"
    holes: bool = False


# None where no value has been seen, a dtype name for a scalar, and a dict for a struct.
Spec: TypeAlias = "str | Axis | dict[str, Spec] | None"


#: How deeply a value may nest. Arrow's files allow 64 levels, and NumPy 1 allows 32 axes.
MOST_LEVELS = 30


def depth_of(spec: Spec) -> int:
    if isinstance(spec, dict):
        return 1 + max(map(depth_of, spec.values()), default=0)
    return 1 + depth_of(spec.item) if isinstance(spec, Axis) else 0


def tensor_spec(shape: tuple[int | None, ...], item: Spec) -> Spec:
    for length in reversed(shape):
        item = Axis(length, item)
    return item


def unwrap(spec: Spec) -> tuple[tuple[int | None, ...], Spec, bool]:
    """The shape of the outer axes, what they hold, and whether any has holes."""
    shape = []
    holes = False
    while isinstance(spec, Axis):
        shape.append(spec.length)
        holes |= spec.holes
        spec = spec.item
    return tuple(shape), spec, holes


def join(a: Spec, b: Spec) -> Spec:
    """The narrowest spec that both fit."""
    if a is None:
        return b
    if b is None or a == b:
        return a
    if isinstance(a, Axis) and isinstance(b, Axis):
        # An empty vector must not affect the other's dtype or axes: `torch.tensor([])` is float32 only by default.
        is_a_empty = a.length == 0 and not isinstance(a.item, Axis)
        is_b_empty = b.length == 0 and not isinstance(b.item, Axis)
        if is_a_empty == is_b_empty:
            item = join(a.item, b.item)
        elif is_a_empty:
            item = b.item
        else:
            item = a.item
        return Axis(a.length if a.length == b.length else None, item, a.holes or b.holes)
    if isinstance(a, dict) and isinstance(b, dict):
        return {name: join(a.get(name), b.get(name)) for name in {**a, **b}}
    if isinstance(a, str) and isinstance(b, str):
        if a in NUMBERS and b in NUMBERS:
            return np.promote_types(held_as(a), held_as(b)).name
        if {a, b} == {"string", "large_string"}:
            return "large_string"
    raise SchemaError("rows differ in their number of axes or in their kind of value")


def feature_of(spec: Spec) -> Feature:
    """The datasets feature for a spec."""
    if isinstance(spec, dict):
        return {name: feature_of(field) for name, field in spec.items()}
    if not isinstance(spec, Axis):
        return with_read_dtype(Value(held_as(spec)), spec) if spec else Value("null")
    shape, item, holes = unwrap(spec)
    if isinstance(item, str) and item in NUMBERS and 2 <= len(shape) <= 5 and None not in shape[1:] and not holes:
        return with_read_dtype(ARRAYS[len(shape) - 2](shape, held_as(item)), item)
    feature = feature_of(item)
    for _ in shape:
        feature = List(feature)
    return feature


def spec_of(feature: Feature) -> Spec:
    """The spec that a feature declares for its values."""
    if isinstance(feature, dict):
        return {name: spec_of(field) for name, field in feature.items()}
    if isinstance(feature, LISTS):
        length = getattr(feature, "length", -1)
        return Axis(length if length >= 0 else None, spec_of(feature.feature))
    if isinstance(feature, ARRAYS):
        return tensor_spec(feature.shape, feature.dtype)
    if isinstance(feature, (Value, ClassLabel)):
        return None if feature.dtype == "null" else feature.dtype
    return type(feature).__name__


def rank_of(feature: Feature) -> int:
    return len(unwrap(spec_of(feature))[0])


def loosen(feature: Tree) -> Tree:
    """The same feature with every `ArrayND` as nested lists, which promise no shape."""

    def nested(_: str, leaf: Leaf) -> Feature:
        if not isinstance(leaf, ARRAYS):
            return leaf
        result: Feature = Value(leaf.dtype, id=leaf.id)
        for _ in leaf.shape:
            result = List(result)
        return result

    return map_leaves(feature, nested)


def describe(spec: Spec) -> str:
    """A spec in words, such as "(3, ?, ?) float32"."""
    shape, item, _ = unwrap(spec)
    if isinstance(item, dict):
        item = "{" + ", ".join(f"{name}: {describe(field)}" for name, field in item.items()) + "}"
    elif item is None:
        item = "nothing"
    return f"{shape_text(shape)} {item}" if shape else str(item)


def shape_text(shape: tuple[int | None, ...]) -> str:
    return str(shape).replace("None", "?")


def from_json(data: Any) -> Spec:
    """A spec that went through `json.dumps`, which writes an `Axis` as a list."""
    if isinstance(data, list):
        return Axis(data[0], from_json(data[1]), data[2])
    return {name: from_json(field) for name, field in data.items()} if isinstance(data, dict) else data
