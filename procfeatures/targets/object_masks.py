"""A mask for each box, from polygons, COCO's run-length encoding (RLE), arrays or images."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import PIL.Image
import torch
from datasets import Features

from procfeatures.compat.hf_stream import Row
from procfeatures.errors import BadInput, SchemaError
from procfeatures.modalities.base import ColumnMapping, ReadOptions
from procfeatures.modalities.image import size_of, upright_image
from procfeatures.modalities.image_geometry import ImageGeometry, Size
from procfeatures.processor import Processor
from procfeatures.targets.base import Target
from procfeatures.targets.masks import one_channel
from procfeatures.targets.objects import MASK_FIELDS, from_json, has_field, in_pixels, objects_in

_OPTION = "return_segmentation_masks"
_FIELD = MASK_FIELDS[0]


class ObjectMasks(Target):
    """The processor takes a list of polygons or of uncompressed RLEs for each object, and gives `masks`."""

    def is_used(self, mapping: ColumnMapping, features: Features, processor: Processor, reading: ReadOptions) -> bool:
        if "annotations" not in mapping or "images" not in mapping or not processor.setting("images", _OPTION):
            return False
        return not has_field(features.get(mapping["annotations"][0]), "segments_info", ())  # COCO's panoptic form

    def validate(self, row: Row, extras: Row, mapping: ColumnMapping, reading: ReadOptions) -> None:
        # The processor would drop the boxes of crowds and keep their masks.
        row["annotations"]["annotations"] = objects_in(row)
        try:
            for each in objects_in(row):
                each[_FIELD] = _for_the_processor(from_json(each.get(_FIELD)), size_of(row["images"]), reading)
        except BadInput as error:
            raise BadInput(str(error), mapping["annotations"][0]) from None

    def image_options(self, row: Row) -> dict[str, object]:
        """The processor fails to resize the masks of a row in which no box is left."""
        size = size_of(row["images"])
        boxes = np.reshape([each["bbox"] for each in objects_in(row)], (-1, 2, 2)).astype(np.float32)
        corners = boxes.cumsum(axis=1).clip(0, size)
        return {} if (corners[:, 1] > corners[:, 0]).all(axis=1).any() else {_OPTION: False}

    def add_outputs(self, outputs: Row, row: Row, geometry: ImageGeometry) -> None:
        (labels,) = outputs["labels"]
        if not len(labels["boxes"]):
            labels["masks"] = torch.zeros((0, *outputs["pixel_values"].shape[-2:]))
        if "masks" not in labels:
            raise SchemaError(f"{geometry.processor.name} makes no masks. Remove {_OPTION}")
        labels["masks"] = labels["masks"].bool()  # The processor's own are uint8 if it does not resize.

    def notes(self, mapping: ColumnMapping, features: Features, processor: Processor) -> list[str]:
        if "annotations" not in mapping or _OPTION not in processor.arguments() or processor.setting("images", _OPTION):
            return []
        has_masks = any(has_field(features[mapping["annotations"][0]], name, ()) for name in MASK_FIELDS)
        return [f'For a mask of each object, pass processor_kwargs={{"{_OPTION}": True}}.'] if has_masks else []

    def to_tv_tensors(self, row: Row, size: Size, processor: Processor) -> dict[str, torch.Tensor]:
        from procfeatures.targets.tv_types import class_map_type

        masks = np.array([_drawn(each[_FIELD], size) for each in objects_in(row)], np.uint8)
        return {"masks": class_map_type(0)(masks.reshape(-1, *size))}

    def from_tv_tensors(self, result: Mapping[str, Any], row: Row, size: Size) -> Row:
        masks = result["masks"]
        objects = objects_in(row)
        if masks.shape != (len(objects), *size):
            raise SchemaError(f"augment= returned masks of {tuple(masks.shape)} for {len(objects)} boxes on {size}")
        found = [
            {**each, _FIELD: [_run_lengths(mask)], "area": float(mask.sum())}
            for each, mask in zip(objects, np.asarray(masks) != 0, strict=True)
        ]
        return {"annotations": {**row["annotations"], "annotations": found}}


def _for_the_processor(given: Any, size: tuple[int, int], reading: ReadOptions) -> list:
    """`size` is the image's width and height."""
    if isinstance(given, list) and len(given) == 1 and isinstance(given[0], dict):
        (given,) = given
    if isinstance(given, dict) and given.get("counts") is not None:
        return [_checked_rle(given, size)]
    if isinstance(given, (dict, bytes, PIL.Image.Image)):
        mask = np.asarray(upright_image(given, reading.files))
        return [_checked_rle(_run_lengths((mask if mask.ndim == 2 else one_channel(mask)) != 0), size)]
    if not isinstance(given, (list, np.ndarray)) or not len(given):
        raise BadInput(f'expected polygons, an RLE or a mask in the "{_FIELD}" of each object, found {given!r:.80}')
    if len(given) == size[1] and np.shape(given[0]) == (size[0],):
        return [_run_lengths(np.array(given) != 0)]
    is_one_polygon = np.shape(given[0]) in ((), (2,))
    polygons = [np.ravel(each).astype(np.float64) for each in ([given] if is_one_polygon else given)]
    if any(len(each) % 2 or not np.isfinite(each).all() for each in polygons) or max(map(len, polygons)) < 6:
        raise BadInput(f"expected polygons of three or more (x, y) points, or a mask of the image, found {given!r:.80}")
    points = [in_pixels(each.reshape(-1, 2), size, reading.box_format) for each in polygons if len(each) >= 6]
    everything = np.concatenate(points)
    if everything.max() <= 1 or (np.abs(everything) > 2 * np.array(size)).any():
        raise BadInput(
            f"expected polygons in pixels, or a mask, of an image of {size[0]}x{size[1]}, found {given!r:.80}"
        )
    return [each.ravel().tolist() for each in points]


def _checked_rle(rle: Mapping[str, Any], size: tuple[int, int]) -> dict[str, list]:
    from pycocotools import mask as coco

    shape = list(size[::-1])
    if list(rle.get("size") or shape) != shape:
        raise BadInput(f"expected masks of the image's {size[0]}x{size[1]}, found {rle['size'][1]}x{rle['size'][0]}")
    counts = rle["counts"]
    if isinstance(counts, (str, bytes)):  # The processor cannot read this compressed form.
        return _run_lengths(coco.decode({"size": shape, "counts": counts}))
    if sum(counts) != size[0] * size[1] or min(counts) < 0:
        raise BadInput(f"expected an RLE of the image's {size[0] * size[1]:,} pixels, found one of {sum(counts):,}")
    return {"size": shape, "counts": counts}


def _run_lengths(mask: np.ndarray) -> dict[str, list]:
    """The lengths of the runs of 0 and 1 down the columns, starting with 0."""
    changes = np.flatnonzero(np.diff(mask.ravel("F"), prepend=False))
    return {"size": list(mask.shape), "counts": np.diff([0, *changes, mask.size]).tolist()}


def _drawn(segmentation: list, size: Size) -> np.ndarray:
    from pycocotools import mask as coco

    return coco.decode(coco.merge(coco.frPyObjects(segmentation, *size)))
