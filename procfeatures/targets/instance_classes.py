"""The class of each instance, for a segmentation map that numbers instances and not classes."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from procfeatures.compat.hf_dataset import Feature
from procfeatures.compat.hf_stream import Row
from procfeatures.errors import BadInput, ProcFeaturesError
from procfeatures.modalities.base import ColumnMapping, Modality, ReadOptions
from procfeatures.processor import Processor
from procfeatures.targets.base import Search, Target
from procfeatures.targets.ignore_index import no_class
from procfeatures.targets.objects import from_json

INSTANCE_CLASSES = "instance_id_to_semantic_id"
_INSTANCE_FIELDS = ("id", "instance_id", "key")
_CLASS_FIELDS = ("category_id", "semantic_id", "label_id", "class_id", "category", "label", "value")


class InstanceClasses(Target):
    arguments = (INSTANCE_CLASSES,)
    lies_on_image = False

    def detect(self, mapping: ColumnMapping, search: Search) -> ColumnMapping:
        found = [name for name in (INSTANCE_CLASSES, "segments_info") if name in search.features]
        if "segmentation_maps" not in mapping:
            return {argument: columns for argument, columns in mapping.items() if argument != INSTANCE_CLASSES}
        if not found or INSTANCE_CLASSES in mapping or search.options.function is not None:
            return mapping
        if INSTANCE_CLASSES not in search.processor.arguments():
            raise ProcFeaturesError(
                f"Column {found[0]!r} says that the masks number instances, and {search.processor.name} would take "
                f'those numbers for classes. Turn them into classes first. If they are, pass ignore="{found[0]}".'
            )
        return {**mapping, INSTANCE_CLASSES: (found[0],)}

    def loader(self, processor: Processor, reading: ReadOptions) -> Modality:
        return _TableLoader(processor, reading)

    def validate(self, row: Row, extras: Row, mapping: ColumnMapping, reading: ReadOptions) -> None:
        classes = row[INSTANCE_CLASSES]
        missing = set(np.unique(row["segmentation_maps"]).tolist()) - {*classes, classes.no_class}
        if missing:
            advice = " If 0 is the background, give the processor ignore_index=0" if 0 in missing else ""
            raise BadInput(
                f"expected a class for each instance of the mask, found none for {sorted(missing)[:8]}.{advice}",
                mapping[INSTANCE_CLASSES][0],
            )


class _Classes(dict[int, int]):
    #: The mask's value for pixels without an instance.
    no_class: int


class _TableLoader(Modality):
    """Loads a dict, JSON text, or a list of pairs, of {"id", "category_id"} dicts or of one class for each number."""

    reads_files = False

    def is_many(self, feature: Feature) -> bool:
        return False

    def cells(self, column: pa.ChunkedArray, feature: Feature) -> Iterator[object]:
        return iter(column.to_pylist())

    def load(self, value: Any, feature: Feature | None) -> _Classes:
        try:
            pairs = _pairs(from_json(value))
            classes = _Classes({int(instance): int(label) for instance, label in pairs if label is not None})
        except (TypeError, ValueError, StopIteration):
            raise BadInput(
                f'expected a class for each instance, as in {{"1": 12, "2": 12}}, found {value!r:.80}'
            ) from None
        classes.no_class = no_class(self.processor)
        return classes


def _pairs(table: Any) -> list:
    if isinstance(table, dict):
        has_lists = any(isinstance(each, list) for each in table.values())
        return list(zip(*_pair(table), strict=True)) if has_lists else list(table.items())
    if all(isinstance(each, int) for each in table):
        return list(enumerate(table))
    return [_pair(each) if isinstance(each, dict) else each for each in table]


def _pair(fields: dict) -> list:
    return [next(fields[name] for name in names if name in fields) for names in (_INSTANCE_FIELDS, _CLASS_FIELDS)]
