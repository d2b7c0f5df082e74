"""Boxes and their classes, for detection."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from datasets import Features, Value

from procfeatures.columns.vectors import Vectors
from procfeatures.compat import hf_processor
from procfeatures.compat.hf_dataset import Feature
from procfeatures.compat.hf_stream import Row
from procfeatures.compat.tensors import to_numpy
from procfeatures.errors import ProcFeaturesError, SchemaError, cannot_collate
from procfeatures.modalities.base import ColumnMapping, Modality, ReadOptions
from procfeatures.modalities.image import size_of
from procfeatures.processor import Processor
from procfeatures.targets.base import BatchImages, Findings, Overlay, Search, Size, Target, TargetSettings
from procfeatures.targets.keypoints import visible_points
from procfeatures.targets.masks import instance_regions, pad_masks
from procfeatures.targets.objects import ObjectsLoader, check_stated_size, fit_to_image, image_number, objects_in


class Boxes(Target):
    """The processor takes COCO's annotations, and gives a dict of `boxes`, `class_labels` and more."""

    arguments = ("annotations",)

    def detect(self, mapping: ColumnMapping, search: Search) -> ColumnMapping:
        if not search.options.box_format:
            return mapping
        if "annotations" not in search.processor.arguments() or "images" not in mapping:
            raise ProcFeaturesError(
                f"box_format= is for detectors, and {search.processor.name} would take no boxes here."
            )
        if "annotations" in mapping:
            return mapping
        found = ["objects"] if "objects" in search.features else _columns_with_boxes(search.features)
        if not found:
            raise ProcFeaturesError(
                f'box_format= needs a column of {{"bbox", "category"}}, and the columns are {list(search.features)}. '
                'Group the boxes and their classes, as in dataset.map(lambda row: {"objects": {"bbox": row[...], '
                '"category": row[...]}}).'
            )
        if len(found) > 1:
            raise ProcFeaturesError(
                f'box_format= needs one column of {{"bbox", "category"}}, and the columns are {list(search.features)}. '
                'Name it, as in inputs={"images": "image", "annotations": "objects"}.'
            )
        return {**mapping, "annotations": (found[0],)}

    def loader(self, processor: Processor, reading: ReadOptions) -> Modality | None:
        return ObjectsLoader(processor, reading) if reading.box_format else None

    def extra_columns(self, features: Features) -> list[str]:
        """The id, width and height of the image that the boxes were drawn on."""
        dtypes = {name: feature.dtype for name, feature in features.items() if isinstance(feature, Value)}
        sides = [name for name in ("width", "height") if dtypes.get(name, "").startswith(("int", "uint", "float"))]
        return ["image_id", *sides] if "image_id" in dtypes else sides

    def validate(self, row: Row, extras: Row, mapping: ColumnMapping, reading: ReadOptions) -> None:
        if "images" not in row or isinstance(row["images"], list):
            return
        (column,) = mapping["annotations"]
        size = size_of(row["images"])
        annotations = row["annotations"]
        check_stated_size(size, extras, reading.box_format, column)
        if reading.box_format:
            fit_to_image(annotations["annotations"], size, reading.box_format, column)
            annotations["image_id"] = extras.get("image_id")
        if isinstance(annotations, dict) and "image_id" in annotations:
            annotations["image_id"] = image_number(annotations["image_id"])

    def notes(self, mapping: ColumnMapping, features: Features, processor: Processor) -> list[str]:
        if "annotations" in mapping or "images" not in mapping:
            return []
        fix = "Pass box_format= to use them." if "annotations" in processor.arguments() else "It is no detector."
        return [f"The boxes in {name!r} are unused by this call. {fix}" for name in _columns_with_boxes(features)]

    def to_tv_tensors(self, row: Row, size: Size, processor: Processor) -> dict[str, torch.Tensor]:
        from torchvision import tv_tensors

        objects = objects_in(row)
        boxes = torch.tensor([each["bbox"] for each in objects], dtype=torch.float32).reshape(-1, 4)
        boxes[:, 2:] += boxes[:, :2]
        labels = range(len(objects)) if _are_numbered(objects) else [each["category_id"] for each in objects]
        return {
            "boxes": tv_tensors.BoundingBoxes(boxes, format="XYXY", canvas_size=size),
            "labels": torch.tensor(labels, dtype=torch.int64),
        }

    def from_tv_tensors(self, result: Mapping[str, Any], row: Row, size: Size) -> Row:
        from torchvision.ops import box_convert

        boxes = result["boxes"]
        labels = result["labels"].tolist()
        if len(boxes) != len(labels):
            raise SchemaError(f"augment= returned {len(boxes)} boxes and {len(labels)} labels")
        if tuple(getattr(boxes, "canvas_size", size)) != size:
            raise SchemaError(
                "augment= changed the image's size and not its boxes. Use transforms of torchvision.transforms.v2"
            )
        objects = objects_in(row)
        if _are_numbered(objects):
            if not set(labels) <= set(range(len(objects))):
                raise SchemaError("augment= changed the labels, which number the objects of a row with keypoints")
            objects = [objects[number] for number in labels]
            labels = [each["category_id"] for each in objects]
        box_format = boxes.format.value.lower() if hasattr(boxes, "format") else "xyxy"
        moved = box_convert(torch.as_tensor(boxes).as_subclass(torch.Tensor), box_format, "xywh").tolist()
        found = [
            {"bbox": box, "category_id": label, "area": box[2] * box[3]}
            for box, label in zip(moved, labels, strict=True)
        ]
        # An object's area may be less than its box's. Keep that ratio if the boxes can still be matched one to one.
        if len(found) == len(objects):
            for each, before in zip(found, objects, strict=True):
                box_area = before["bbox"][2] * before["bbox"][3]
                if "area" in before and box_area:
                    each["area"] *= before["area"] / box_area
        return {"annotations": {**row["annotations"], "annotations": found}}

    def owns(self, name: str, feature: Feature, has_images: bool, has_tokens: bool) -> bool:
        return isinstance(feature, dict)

    def collate(
        self, name: str, rows: Sequence, dtype: np.dtype, images: BatchImages, settings: TargetSettings
    ) -> list[Row]:
        """Return a new dict of tensors for each row."""
        for number, row in enumerate(rows):
            if row is None:
                raise cannot_collate(name, f"is None in row {number} of this batch")
        labels = [{key: _tensor(key, value) for key, value in row.items() if value is not None} for row in rows]
        if images.sizes and all("class_labels" in label for label in labels):
            for number, label in enumerate(labels):
                stored = images.sizes[number]
                unpadded = _unpadded_size(images.pixel_masks[number]) if images.pixel_masks else stored
                if "masks" in label:
                    label["masks"] = torch.from_numpy(pad_masks([to_numpy(label["masks"])], images.padded_size, 0))
                reference = unpadded if settings.box_reference == "image" else images.padded_size
                if reference != stored:
                    _rescale(label, stored, reference, settings)
        return labels

    def check(self, path: str, values: Vectors, settings: TargetSettings, findings: Findings) -> None:
        are_fractions = settings.has_model or not _keeps_boxes_in_pixels(settings)
        if path.endswith(".boxes") and are_fractions and (values.lengths == 4).all():
            centres, sizes = np.hsplit(values.values.reshape(-1, 4), 2)
            outside = ((np.abs(centres - 0.5) + sizes / 2 > 0.501) | (sizes <= 0)).any(axis=1)
            fix = "A box is its centre and size, as fractions of the image."
            findings.add_problem(path, values.rows[outside], "boxes that are empty or outside the image", fix)

    def overlay(self, name: str, row: Row, size: Size, settings: TargetSettings) -> Overlay:
        objects = row[name]
        overlay = Overlay()
        if objects.get("boxes") is not None:
            boxes = to_numpy(objects["boxes"]).reshape(-1, 4)
            if (boxes > 1.5).any():  # These are corners in pixels, as do_convert_annotations=False leaves them.
                corners = boxes / (size[::-1] * 2)
            else:
                corners = np.hstack([boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, :2] + boxes[:, 2:] / 2])
            overlay.boxes += zip(to_numpy(objects["class_labels"]).tolist(), corners, strict=True)
        if objects.get("keypoints") is not None:
            overlay.points += visible_points(objects["keypoints"], size)
        if objects.get("masks") is not None:
            overlay.regions += instance_regions(objects.get("class_labels"), objects["masks"])
        return overlay


def _columns_with_boxes(features: Features) -> list[str]:
    return [name for name, feature in features.items() if ObjectsLoader.holds(feature)]


def _are_numbered(objects: list[Row]) -> bool:
    """Whether the transform gets each object's index as its label.

    torchvision removes an object's box, label and mask together, but not its keypoints. The index finds those again.
    """
    return any("keypoints" in each for each in objects)


def _keeps_boxes_in_pixels(settings: TargetSettings) -> bool:
    """Whether the processor leaves boxes in pixels, and does not turn them into fractions."""
    return getattr(settings.image_processor, "do_convert_annotations", True) is False


def _rescale(label: Row, stored: Size, reference: Size, settings: TargetSettings) -> None:
    """Turn boxes that are fractions of the `stored` size into fractions of `reference`."""
    label["size"] = torch.tensor(reference)
    boxes = label.get("boxes")
    if not isinstance(boxes, torch.Tensor) or _keeps_boxes_in_pixels(settings) or not (boxes <= 1).all():
        return
    # Each back end rounds the ratio in its own way.
    is_pil = settings.image_processor is not None and hf_processor.image_backend(settings.image_processor) == "pil"
    ratios = [stored[1] / reference[1], stored[0] / reference[0]] * 2
    scaled = boxes * torch.tensor(ratios, dtype=torch.float64 if is_pil else torch.float32)
    label["boxes"] = scaled.to(boxes.dtype)


def _unpadded_size(mask: np.ndarray) -> Size:
    return int(np.count_nonzero(mask[:, 0])), int(np.count_nonzero(mask[0]))


def _tensor(key: str, value: object) -> object:
    if isinstance(value, torch.Tensor):
        return value.clone()
    try:
        tensor = torch.tensor(value if isinstance(value, list) else np.asarray(value))
    except (TypeError, ValueError):
        return value  # uneven lists, or a dict
    if key == "boxes" and not tensor.numel():  # An empty list has neither a shape nor a dtype.
        return tensor.reshape(0, 4)
    return tensor.long() if key == "class_labels" else tensor
