"""Classes by name: numbering them as the model does, and refusing splits that number them differently."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from datasets import ClassLabel

from procfeatures.collate.model_info import ModelInfo
from procfeatures.columns.features import innermost
from procfeatures.columns.roles import is_labels
from procfeatures.errors import ProcFeaturesError, cannot_collate
from procfeatures.sources import Source, Split


def numbered(column: str, rows: Sequence, model: ModelInfo | None) -> np.ndarray:
    """The class of each row. If rows list their classes, a 0 or 1 for every class."""
    if any(row is None for row in rows):
        raise cannot_collate(column, "is None in some rows of this batch")
    named = [np.asarray(row).tolist() for row in rows]
    is_multi_label = isinstance(named[0], list)
    numbers = class_numbers(column, [name for row in named for name in row] if is_multi_label else named, model)
    if not is_multi_label:
        return np.array([numbers[name] for name in named], np.int64)
    hot = np.zeros((len(named), max(numbers.values()) + 1), np.float32)
    for at, row in enumerate(named):
        hot[at, [numbers[name] for name in row]] = 1
    return hot


def class_numbers(column: str, names: Iterable[str], model: ModelInfo | None) -> dict[str, int]:
    """The model's number for each class. Raises unless it has one for each of `names`."""
    fix = "number them alike in all splits, by casting the column to one ClassLabel(names=[...])"
    if model is None or model.task != "classes":
        give = "Pass model= to use its label2id, or " if model is None else "Before mapping, "
        raise ProcFeaturesError(
            f"Column {column!r} holds the names of classes, and a model takes numbers. {give}{fix}."
        )
    numbers = model.class_numbers
    if unknown := sorted(set(names) - set(numbers)):
        raise ProcFeaturesError(
            f"Column {column!r} has the class {unknown[0]!r}, and the model's label2id has {list(numbers)[:8]}. Load "
            f"the model with id2label= and label2id= for your classes, or {fix}."
        )
    return numbers


def check_same_classes(splits: Mapping[Split, Source]) -> None:
    """Refuse splits in which a class has another number, or a number means another class."""
    seen: dict[str, tuple[Split, list[str]]] = {}
    for split, source in splits.items():
        for column, feature in (source.features or {}).items():
            leaf = innermost(feature)
            if not (isinstance(leaf, ClassLabel) and is_labels(column)):
                continue
            other, names = seen.setdefault(column, (split, leaf.names))
            pairs = enumerate(zip(names, leaf.names, strict=False))
            number = next((number for number, (theirs, own) in pairs if theirs != own), None)
            if number is not None:
                raise ProcFeaturesError(
                    f"Class {number} of column {column!r} is {names[number]!r} in split {other!r}, and "
                    f"{leaf.names[number]!r} in split {split!r}. Number all splits alike: cast the names to one "
                    f"ClassLabel(names=[...]), or call align_labels_with_mapping(label2id, {column!r})."
                )
            if len(leaf.names) > len(names):
                seen[column] = split, leaf.names
