"""Reads a column of objects as COCO's annotations, and fits their boxes to the image."""

from __future__ import annotations

import json
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash
from datasets import Image

from procfeatures.columns.features import LISTS, innermost, is_leaf
from procfeatures.compat.hf_dataset import Feature
from procfeatures.compat.hf_stream import Row
from procfeatures.errors import BadInput, ProcFeaturesError
from procfeatures.modalities.base import Modality
from procfeatures.modalities.image import ROTATED

#: The names under which an object may have a mask. The loader renames it to the first.
MASK_FIELDS = ("segmentation", "segmentations", "mask", "masks", "polygon", "polygons", "rle")
_CLASSES = (
    "category",
    "category_id",
    "categories",
    "label",
    "labels",
    "class_id",
    "class_ids",
    "class",
    "classes",
    "cls",
)
# How far a box may run over the edge: this share of the image or this many pixels, whichever is more. A box that goes
# further is more likely in another format.
_SLACK = 0.05
_SLACK_PIXELS = 10
_ROUNDING = 2  # pixels
LARGEST_FRACTION = 1.5
_LARGEST_ID = 2**53  # JSON and floats hold smaller integers exactly.


class ObjectsLoader(Modality):
    """Loads a column of {"bbox": [...], "category": [...]}, or of lists with one such dict for each object."""

    reads_files = False

    @classmethod
    def holds(cls, feature: Feature) -> bool:
        fields = innermost(feature)
        return isinstance(fields, dict) and "bbox" in fields and not fields.keys().isdisjoint(_CLASSES)

    def check(self, column: str, feature: Feature) -> None:
        if not self.holds(feature):
            raise ProcFeaturesError(f'Column {column!r} should hold {{"bbox", "category"}}, but holds {feature}.')
        fields: Any = innermost(feature)
        classes = innermost(fields[next(name for name in _CLASSES if name in fields)])
        is_numeric = is_leaf(classes) and ("int" in classes.dtype or "float" in classes.dtype)
        if getattr(classes, "dtype", None) != "null" and not is_numeric:
            raise ProcFeaturesError(
                f"Column {column!r} should number its categories, but they are {classes}. Cast them to "
                "ClassLabel(names=...)."
            )
        has_images = any(isinstance(innermost(field), Image) for field in fields.values())
        self.reads_files = has_images or has_field(feature, "path", ())

    def is_many(self, feature: Feature) -> bool:
        return False

    def cells(self, column: pa.ChunkedArray, feature: Feature) -> Iterator[object]:
        return iter(column.to_pylist())

    def load(self, value: Any, feature: Feature | None) -> dict[str, Any]:
        objects = value if isinstance(feature, LISTS) else _one_dict_each(value)
        return {"image_id": 0, "annotations": [self._annotation(each) for each in objects]}

    def _annotation(self, found: dict[str, Any] | None) -> dict[str, object]:
        found = {name: value for name, value in (found or {}).items() if value is not None}
        category = next((found[name] for name in _CLASSES if name in found), None)
        box = np.array(found.get("bbox", ()), np.float64)
        if category is None or category < 0 or category % 1 or box.shape != (4,) or not np.isfinite(box).all():
            raise BadInput(f"expected four numbers and a class for each object, found {found!r:.120}")
        corner = box[:2]
        size = box[2:]
        if self.reading.box_format == "xyxy":
            size = size - corner
        elif self.reading.box_format in ("cxcywh", "yolo"):
            corner = corner - size / 2
        if (size < 0).any():
            raise BadInput(
                f"the box {box.tolist()} cannot be {self.reading.box_format}: its size is negative. Check box_format=",
                blames_option=True,
            )
        given: dict[str, object] = {
            name: found[name] for name in ("area", "id", "iscrowd", "keypoints") if name in found
        }
        if masks := [found[name] for name in MASK_FIELDS if name in found]:
            given[MASK_FIELDS[0]] = masks[0]
        return {"bbox": [*corner.tolist(), *size.tolist()], "category_id": int(category), **given}


def _one_dict_each(fields: Mapping[str, object]) -> list[dict]:
    """Turn a dict of lists into a list of dicts. A field may itself be a dict of lists, as an RLE is."""
    nested = {name: _one_dict_each(items) for name, items in fields.items() if isinstance(items, dict)}
    lists = {name: items for name, items in fields.items() if isinstance(items, list)}
    lists |= {name: items for name, items in nested.items() if items}
    if len(set(map(len, lists.values()))) > 1:
        raise BadInput(f"expected as many of each field, found { {name: len(each) for name, each in lists.items()} }")
    return [dict(zip(lists, each, strict=True)) for each in zip(*lists.values(), strict=True)]


def objects_in(row: Row) -> list[Row]:
    """The objects of a row, without the crowds, which processors drop."""
    return [each for each in row["annotations"]["annotations"] if not each.get("iscrowd")]


def has_field(feature: Feature, name: str, ignored: Collection[str], path: str = "") -> bool:
    """Whether a feature has a field of this name, at any depth, apart from the dotted paths in `ignored`."""
    fields = innermost(feature)
    if not isinstance(fields, dict):
        return False
    visible = [key for key in fields if path + key not in ignored]
    return name in visible or any(has_field(fields[key], name, ignored, f"{path}{key}.") for key in visible)


def from_json(value: object) -> Any:
    """A field that mixes forms, such as polygons and RLE, is stored as JSON text."""
    return json.loads(value) if isinstance(value, str) and value.startswith(("[", "{")) else value


def in_pixels(points: np.ndarray, size: tuple[int, int], box_format: str | None) -> np.ndarray:
    """Points that go with YOLO's boxes are fractions too. `size` is the image's width and height."""
    return points * size if box_format == "yolo" and (points <= LARGEST_FRACTION).all() else points


def fit_to_image(objects: list[Row], size: tuple[int, int], box_format: str, column: str) -> None:
    """Put the boxes in pixels, clip them to the image and give each an area. `size` is its width and height."""
    boxes = np.reshape([each["bbox"] for each in objects], (-1, 2, 2))
    are_fractions = bool(len(boxes)) and boxes.sum(axis=1).max() <= LARGEST_FRACTION
    if box_format == "yolo":
        if len(boxes) and not are_fractions:
            reason = 'expected boxes in fractions of the image, found pixels. Pass box_format="cxcywh" for those'
            raise BadInput(reason, column, blames_option=True)
        boxes = boxes * size
    elif are_fractions and boxes.any() and min(size) > 4 * LARGEST_FRACTION:
        raise BadInput(
            'expected boxes in pixels, found only fractions. For YOLO\'s centres and sizes, pass box_format="yolo". '
            "Multiply others by the image's size",
            column,
            blames_option=True,
        )
    for each, (corner, extent) in zip(objects, boxes, strict=True):
        corner, extent = _clipped(corner, extent, size, box_format, column)
        each["bbox"] = [*corner.tolist(), *extent.tolist()]
        if box_format == "yolo" or "area" not in each:
            each["area"] = float(extent.prod())


def _clipped(
    corner: np.ndarray, extent: np.ndarray, size: tuple[int, int], box_format: str, column: str
) -> tuple[np.ndarray, np.ndarray]:
    end = corner + extent
    over = np.maximum(-corner, end - size)
    inside = np.minimum(end, size) - np.maximum(corner, 0)
    is_mostly_outside = (over > _ROUNDING).any() and 2 * inside.prod() < extent.prod()
    is_far_over = (over > np.maximum(_SLACK * np.array(size), _SLACK_PIXELS)).any()
    if is_mostly_outside or is_far_over or (corner >= size).any() or (end <= 0).any():
        raise BadInput(
            f"read as {box_format}, a box runs from {tuple(corner.tolist())} to {tuple(end.tolist())}, outside its "
            f"image of {size[0]}x{size[1]}. Check box_format=, and whether the image was rotated or resized after "
            "labelling",
            column,
            blames_option=True,
        )
    return np.maximum(corner, 0), np.where(over > 0, inside, extent)


def check_stated_size(size: tuple[int, int], row: Mapping[str, Any], box_format: str | None, column: str) -> None:
    """Check the image against the columns `width` and `height`, which give its size when the boxes were drawn."""
    stated = (row.get("width"), row.get("height"))
    is_rotated = stated == size[::-1]
    if None not in stated and stated != size and (is_rotated or box_format != "yolo"):
        fix = ROTATED if is_rotated else "Scale the boxes to the image, and correct those columns"
        raise BadInput(
            f"the columns width and height say {stated[0]}x{stated[1]}, and the image is {size[0]}x{size[1]}. {fix}",
            column,
        )


def image_number(image_id: object) -> int:
    """An image's id as the integer that processors need: its digits, or else a hash of it."""
    if image_id is None or isinstance(image_id, (int, float)):
        return int(image_id or 0)
    text = str(image_id)
    if text.isdecimal() and int(text) < _LARGEST_ID:
        return int(text)
    return xxhash.xxh3_64_intdigest(text.encode()) % _LARGEST_ID
