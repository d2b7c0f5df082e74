"""The problems of classes that have names: strings in a label column, and the names of a `ClassLabel`."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import pyarrow.compute as pc
from datasets import ClassLabel

from procfeatures.checks.report import single_value
from procfeatures.collate.class_names import class_numbers
from procfeatures.collate.model_info import ModelInfo
from procfeatures.columns.arrays import is_list
from procfeatures.columns.features import innermost
from procfeatures.columns.roles import LABELS
from procfeatures.compat.hf_dataset import Feature
from procfeatures.compat.hf_stream import Row
from procfeatures.errors import ProcFeaturesError
from procfeatures.read.sample import is_stored
from procfeatures.sources import Source, arrow_rows


def string_problems(column: str, source: Source, rows: Mapping[int, Row], model: ModelInfo | None) -> list[str]:
    """A stored column is read whole. Of any other, only the sampled `rows` are."""
    if is_stored(source):
        values = arrow_rows(source).select_columns(column)[:][column]
        names = set(pc.unique(pc.list_flatten(values) if is_list(values.type) else values).to_pylist())
    else:
        names = {name for row in rows.values() for name in np.ravel(row[column]).tolist()}
    try:
        class_numbers(column, names - {None}, model)
    except ProcFeaturesError as error:
        return [str(error)]
    if None in names:
        return [f"Column {column!r} is None in some rows. Fix or remove those rows."]
    return [single_value(column, *names)] if len(names) == 1 < len(rows) else []


def numbering_problems(features: Mapping[str, Feature], model: ModelInfo | None) -> list[str]:
    """A model that knows the classes by other numbers would unlearn them, and would name its predictions wrongly."""
    numbers = {} if model is None else model.class_numbers
    for column in LABELS:
        leaf = innermost(features.get(column))
        if isinstance(leaf, ClassLabel) and leaf.num_classes > 2 and model is not None and model.regresses:
            return [
                f"Column {column!r} has {leaf.num_classes} classes, and the model has one output, so it would regress "
                f"on their numbers. Load it with num_labels={leaf.num_classes}, or cast the column to floats."
            ]
        if not isinstance(leaf, ClassLabel) or not set(leaf.names) <= set(numbers):
            continue
        for number, name in enumerate(leaf.names):
            if numbers[name] != number:
                return [
                    f"Column {column!r} numbers the class {name!r} {number}, and the model {numbers[name]}. Call "
                    f"align_labels_with_mapping(model.config.label2id, {column!r}) on every split."
                ]
    return []
