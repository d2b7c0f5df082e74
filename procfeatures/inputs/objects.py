"""Boxes and their classes, turned into the annotations that detection processors take."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from procfeatures.columns.marks import LISTS, innermost, is_leaf
from procfeatures.compat.hf_dataset import Feature
from procfeatures.errors import BadInput, ProcFeaturesError
from procfeatures.inputs.access import Access
from procfeatures.inputs.modality import Modality
from procfeatures.inputs.processor import Processor

_CLASSES = ("category", "category_id", "categories", "label")
_SLACK = 0.01  # Labelling tools round, and let a box run a little over the edge.


class Objects(Modality):
    """A column of {"bbox": [...], "category": [...]}, or of lists with one such dict for each object."""

    reads_files = False

    def __init__(self, processor: Processor, access: Access, box_format: str) -> None:
        super().__init__(processor, access)
        self.box_format = box_format

    @classmethod
    def holds(cls, feature: Feature) -> bool:
        fields = innermost(feature)
        return isinstance(fields, dict) and "bbox" in fields and not fields.keys().isdisjoint(_CLASSES)

    def check(self, column: str, feature: Feature) -> None:
        if not self.holds(feature):
            raise ProcFeaturesError(f'Column {column!r} should hold {{"bbox", "category"}}, but holds {feature}.')
        fields: Any = innermost(feature)
        classes = innermost(fields[next(name for name in _CLASSES if name in fields)])
        if getattr(classes, "dtype", None) != "null" and not (is_leaf(classes) and "int" in classes.dtype):
            raise ProcFeaturesError(
                f"Column {column!r} should number its categories, but they are {classes}. Cast them to "
                "ClassLabel(names=...)."
            )

    def is_many(self, feature: Feature) -> bool:
        return False

    def cells(self, column: pa.ChunkedArray, feature: Feature) -> Iterator[object]:
        return iter(column.to_pylist())

    def load(self, value: Any, feature: Feature | None) -> dict[str, Any]:
        if not isinstance(feature, LISTS):
            fields = {name: items for name, items in value.items() if isinstance(items, list)}
            if len(set(map(len, fields.values()))) > 1:
                raise BadInput(f"expected as many of each field, found { {n: len(v) for n, v in fields.items()} }")
            value = [dict(zip(fields, each, strict=True)) for each in zip(*fields.values(), strict=True)]
        return {"image_id": 0, "annotations": [self._annotation(each) for each in value]}

    def _annotation(self, found: dict[str, Any] | None) -> dict[str, object]:
        found = {name: value for name, value in found.items() if value is not None} if found else {}
        category = next((found[name] for name in _CLASSES if name in found), None)
        box = np.array(found.get("bbox", ()), np.float64)
        if category is None or category < 0 or box.shape != (4,) or not np.isfinite(box).all():
            raise BadInput(f"expected four numbers and a class for each object, found {found!r:.120}")
        corner, size = box[:2], box[2:]
        if self.box_format == "xyxy":
            size = size - corner
        elif self.box_format == "cxcywh":
            corner = corner - size / 2
        if (size < 0).any():
            raise BadInput(
                f"the box {box.tolist()} cannot be {self.box_format}: its size is negative. Check box_format="
            )
        given: dict[str, object] = {name: found[name] for name in ("area", "id", "iscrowd") if name in found}
        return {
            "bbox": [*corner.tolist(), *size.tolist()],
            "category_id": category,
            "area": float(size.prod()),
            **given,
        }


def check_boxes(annotation: dict[str, Any], size: tuple[int, int], box_format: str, column: str) -> None:
    """`size` is the picture's width and height."""
    boxes = np.reshape([each["bbox"] for each in annotation["annotations"]], (-1, 4))
    corners, ends = boxes[:, :2], boxes[:, :2] + boxes[:, 2:]
    if len(boxes) and 0 < ends.max() <= 1.5 < min(size) / 4:
        raise BadInput("expected boxes in pixels, found only fractions. Multiply them by the picture's size", column)
    slack = np.maximum(_SLACK * np.array(size), 2)
    outside = ((corners < -slack) | (ends > size + slack) | (corners >= size) | (ends <= 0)).any(axis=1)
    for corner, end in zip(corners[outside].tolist(), ends[outside].tolist(), strict=True):
        raise BadInput(
            f"read as {box_format}, a box runs from {tuple(corner)} to {tuple(end)}, outside its picture of "
            f"{size[0]}x{size[1]}. Check box_format=, and whether the picture was rotated or resized after labelling",
            column,
        )
