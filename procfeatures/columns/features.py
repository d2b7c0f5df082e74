"""Helpers for datasets' features: looking inside lists, and visiting the leaves that hold numbers."""

import copy
import re
import unicodedata
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any, TypeAlias, TypeGuard, TypeVar

from datasets import Array2D, Array3D, Array4D, Array5D, ClassLabel, Features, LargeList, List, Value

from procfeatures.columns.dtypes import NUMBERS
from procfeatures.compat.hf_dataset import Feature

ARRAYS = (Array2D, Array3D, Array4D, Array5D)
LISTS = (List, LargeList)
#: A feature that directly holds numbers.
Leaf: TypeAlias = Value | ClassLabel | Array2D | Array3D | Array4D | Array5D
#: All of a dataset's features, or one of them.
Tree = TypeVar("Tree", Features, Feature)


def is_leaf(feature: object) -> TypeGuard[Leaf]:
    """Whether a feature directly holds numbers."""
    return isinstance(feature, (Value, ClassLabel, *ARRAYS)) and feature.dtype in NUMBERS


def is_string(feature: object) -> bool:
    return isinstance(feature, Value) and "string" in feature.dtype


@lru_cache(maxsize=4096)
def plain_name(name: str) -> str:
    """A column's or a field's name without what spreadsheets add: " System Prompt" becomes "system_prompt"."""
    text = unicodedata.normalize("NFKC", name).replace("\ufeff", "").replace("\u200b", "")
    return re.sub(r"[\s-]+", "_", text.strip().lower())


def innermost(feature: Feature) -> Feature:
    """What a feature holds under any depth of lists."""
    while isinstance(feature, LISTS):
        feature = feature.feature
    return feature


def leaves(feature: Feature, path: str = "") -> Iterator[tuple[str, Leaf]]:
    """The numeric leaves of a feature, each with its dotted path, such as "labels.boxes"."""
    if isinstance(feature, dict):
        for name, field in feature.items():
            yield from leaves(field, f"{path}.{name}" if path else name)
    elif isinstance(feature, LISTS):
        yield from leaves(feature.feature, path)
    elif is_leaf(feature):
        yield path, feature


def map_leaves(feature: Any, change: Callable[[str, Leaf], Feature], path: str = "") -> Any:
    """A copy of a feature in which each numeric leaf is replaced by `change(path, leaf)`."""
    if isinstance(feature, dict):
        fields = {name: map_leaves(item, change, f"{path}.{name}" if path else name) for name, item in feature.items()}
        return type(feature)(fields)
    if isinstance(feature, LISTS):
        feature = copy.copy(feature)
        feature.feature = map_leaves(feature.feature, change, path)
        return feature
    return change(path, feature) if is_leaf(feature) else feature
