"""Calls an albumentations transform, which takes keywords and NumPy arrays, as if it were one of torchvision's."""

from __future__ import annotations

import random
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from procfeatures.errors import SchemaError

# For each of albumentations' box formats: torchvision's name for it, and whether it is in fractions of the image.
_BOX_FORMATS = {
    "coco": ("xywh", False),
    "pascal_voc": ("xyxy", False),
    "yolo": ("cxcywh", True),
    "albumentations": ("xyxy", True),
}
_MAPS = ("mask", "depth", "masks")
_OF_EACH_OBJECT = ("labels", "masks")
_INSIDE = 0.25  # a value that no transform fills new pixels with


def is_albumentations(transform: object) -> bool:
    return hasattr(transform, "available_keys")


class Albumentations:
    def __init__(self, transform: Any) -> None:
        self.transform = transform

    def __call__(self, given: torch.Tensor | Mapping[str, torch.Tensor]) -> object:
        if isinstance(given, torch.Tensor):
            return self._on_sample({"image": given})["image"]
        return self._on_sample(given)

    def _on_sample(self, sample: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        size = sample["image"].shape[1:]
        given: dict[str, object] = {"image": np.ascontiguousarray(sample["image"].permute(1, 2, 0))}
        maps = {name: sample[name].reshape(-1, *size) for name in _MAPS if name in sample}
        if maps:  # The first map shows which pixels of the result come from the image.
            given["masks"] = torch.cat([torch.full((1, *size), _INSIDE), *maps.values()]).numpy()
        if "boxes" in sample:
            given |= self._give_boxes(sample["boxes"], sample["labels"], size)
        if "keypoints" in sample:
            given |= self._give_points(sample["keypoints"])

        seed = int(torch.randint(2**62, ()))  # Its own generators would ignore `set_seed`, and repeat in each worker.
        self.transform.set_random_state(np.random.default_rng(seed), random.Random(seed))
        made = self.transform(**given)
        image = made["image"]
        if not isinstance(image, torch.Tensor):
            image = torch.from_numpy(np.atleast_3d(image).copy()).permute(2, 0, 1)
        result = {**sample, "image": image}
        if maps:
            inside, *moved = _floats(made["masks"]).split([1, *map(len, maps.values())])
            for name, stack in zip(maps, moved, strict=True):
                filled = stack.where(inside == _INSIDE, getattr(sample[name], "fill", 0)).to(sample[name].dtype)
                result[name] = filled[0] if sample[name].ndim == 2 else filled
        if "keypoints" in sample:
            result["keypoints"] = _take_points(made["keypoints"], sample["keypoints"].shape)
        if "boxes" in sample:
            result["boxes"], kept = self._take_boxes(made["bboxes"], image.shape[1:])
            result |= {name: result[name][kept] for name in _OF_EACH_OBJECT if name in result}
        return result

    def _settings(self, target: str, option: str) -> Any:
        processor = getattr(self.transform, "processors", {}).get(target)
        if processor is None:
            raise SchemaError(f"augment= would leave the {target} behind. Give albumentations' Compose {option}")
        return processor.params

    def _box_settings(self) -> Any:
        return self._settings("bboxes", 'bbox_params=BboxParams("pascal_voc")')

    def _give_boxes(self, boxes: torch.Tensor, labels: torch.Tensor, size: torch.Size) -> dict[str, object]:
        """Each box gets its index as a fifth number, which tells afterwards which objects are left."""
        from torchvision.ops import box_convert, clip_boxes_to_image

        settings = self._box_settings()
        name, are_fractions = _BOX_FORMATS[settings.format]
        corners = clip_boxes_to_image(boxes.as_subclass(torch.Tensor).double(), size)
        (kept,) = (corners[:, 2:] > corners[:, :2]).all(dim=1).nonzero(as_tuple=True)
        converted = box_convert(corners[kept], "xyxy", name) / _box_unit(size, are_fractions)
        fields = dict.fromkeys(settings.label_fields or (), labels[kept].tolist())
        return {"bboxes": torch.column_stack([converted, kept]).numpy(), **fields}

    def _take_boxes(self, made: object, size: torch.Size) -> tuple[torch.Tensor, torch.Tensor]:
        from torchvision.ops import box_convert

        name, are_fractions = _BOX_FORMATS[self._box_settings().format]
        numbered = _floats(made).reshape(-1, 5)
        return box_convert(numbered[:, :4] * _box_unit(size, are_fractions), name, "xyxy"), numbered[:, 4].long()

    def _give_points(self, points: torch.Tensor) -> dict[str, object]:
        """Only visible points are given, each with its index as a third number."""
        option = 'keypoint_params=KeypointParams("xy")'
        settings = self._settings("keypoints", option)
        if settings.format != "xy":
            raise SchemaError(f"augment= is given keypoints as x and y. Give albumentations' Compose {option}")
        flat = points.as_subclass(torch.Tensor).reshape(-1, 2)
        (visible,) = flat[:, 0].isfinite().nonzero(as_tuple=True)
        fields = dict.fromkeys(settings.label_fields or (), visible.tolist())
        return {"keypoints": torch.column_stack([flat[visible].clamp(min=0), visible]).numpy(), **fields}


def _take_points(made: object, shape: torch.Size) -> torch.Tensor:
    numbered = _floats(made).reshape(-1, 3)
    points = torch.full(shape, torch.nan)
    points.view(-1, 2)[numbered[:, 2].long()] = numbered[:, :2]
    return points


def _box_unit(size: torch.Size, are_fractions: bool) -> torch.Tensor:
    return torch.tensor([size[1], size[0]] * 2) if are_fractions else torch.ones(4)


def _floats(values: object) -> torch.Tensor:
    return torch.from_numpy(np.asarray(values).astype(np.float32))
