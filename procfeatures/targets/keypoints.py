"""Keypoints: x, y and COCO's visibility, which is 0 for a point that is not labelled."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from datasets import Features

from procfeatures.columns.features import LISTS, innermost
from procfeatures.columns.padding import check_arrays, pad_and_join
from procfeatures.columns.shapes import rank_of
from procfeatures.columns.views import tensor_leaf
from procfeatures.compat.hf_dataset import Feature
from procfeatures.compat.hf_stream import Row
from procfeatures.compat.tensors import to_numpy
from procfeatures.errors import BadInput, SchemaError
from procfeatures.modalities.base import ColumnMapping, Modality, ReadOptions
from procfeatures.modalities.image import image_size
from procfeatures.modalities.image_geometry import ImageGeometry, Size
from procfeatures.processor import Processor
from procfeatures.targets.base import BatchImages, Overlay, Search, Target, TargetSettings
from procfeatures.targets.objects import LARGEST_FRACTION, has_field, in_pixels, objects_in

_NAME = "keypoints"
_VISIBLE = 2


class ObjectKeypoints(Target):
    """The keypoints of each box. The processor passes them on, but does not resize them with the image."""

    def is_used(self, mapping: ColumnMapping, features: Features, processor: Processor, reading: ReadOptions) -> bool:
        if "annotations" not in mapping or "images" not in mapping:
            return False
        (column,) = mapping["annotations"]
        return has_field(features.get(column), _NAME, reading.ignored.inside(column))

    def validate(self, row: Row, extras: Row, mapping: ColumnMapping, reading: ReadOptions) -> None:
        objects = objects_in(row)
        try:
            points = _of_objects([each.get(_NAME) for each in objects])
            points[..., :2] = in_pixels(points[..., :2], image_size(row["images"])[::-1], reading.box_format)
            if reading.box_format != "yolo":
                _check_are_pixels(points)
        except BadInput as error:
            (column,) = mapping["annotations"]
            raise BadInput(f'{error}. Or go without them, with ignore="{column}.{_NAME}"', column) from None
        for each, own in zip(objects, points, strict=True):
            each[_NAME] = own.ravel().tolist()

    def add_outputs(self, outputs: Row, row: Row, geometry: ImageGeometry) -> None:
        (labels,) = outputs["labels"]
        points = to_numpy(labels.get(_NAME, ())).reshape(-1, 3)
        labels[_NAME] = _placed(points, row, outputs, geometry)

    def to_tv_tensors(self, row: Row, size: Size, processor: Processor) -> dict[str, torch.Tensor]:
        return _to_tv_tensors(_of_objects([each[_NAME] for each in objects_in(row)]), size)

    def from_tv_tensors(self, result: Mapping[str, Any], row: Row, size: Size) -> Row:
        objects = objects_in(row)
        points = _from_tv_tensors(result, size)
        numbers = result["labels"].tolist()
        if len(points) != len(objects):  # Some objects were removed.
            if len(points) <= max(numbers, default=-1):
                raise SchemaError(f"augment= returned {len(objects)} boxes and the keypoints of {len(points)}")
            points = points[numbers]
        found = [{**each, _NAME: own.ravel().tolist()} for each, own in zip(objects, points, strict=True)]
        return {"annotations": {**row["annotations"], "annotations": found}}


class Keypoints(Target):
    """A column of keypoints without boxes. It becomes the output `keypoints`."""

    arguments = (_NAME,)
    goes_to_processor = False

    def detect(self, mapping: ColumnMapping, search: Search) -> ColumnMapping:
        """Without `augment=`, such a column is passed through unless `inputs=` names it."""
        if search.options.augment is None or "images" not in mapping or _NAME in mapping:
            return mapping
        taken = {column for columns in mapping.values() for column in columns}
        found = [name for name, feature in search.features.items() if name not in taken and _holds(name, feature)]
        return {**mapping, _NAME: (found[0],)} if len(found) == 1 else mapping

    def loader(self, processor: Processor, reading: ReadOptions) -> Modality:
        return _PointsLoader(processor, reading)

    def validate(self, row: Row, extras: Row, mapping: ColumnMapping, reading: ReadOptions) -> None:
        _check_are_pixels(row[_NAME], mapping[_NAME][0])

    def add_outputs(self, outputs: Row, row: Row, geometry: ImageGeometry) -> None:
        outputs[_NAME] = _placed(row[_NAME], row, outputs, geometry)[None]

    def to_tv_tensors(self, row: Row, size: Size, processor: Processor) -> dict[str, torch.Tensor]:
        return _to_tv_tensors(row[_NAME], size)

    def from_tv_tensors(self, result: Mapping[str, Any], row: Row, size: Size) -> Row:
        return {_NAME: _from_tv_tensors(result, size)}

    def owns(self, name: str, feature: Feature, has_images: bool, has_tokens: bool) -> bool:
        return name == _NAME and has_images and tensor_leaf(feature) is not None and rank_of(feature) in (2, 3)

    def collate(
        self, name: str, rows: Sequence, dtype: np.dtype, images: BatchImages, settings: TargetSettings
    ) -> np.ndarray:
        """Rows with fewer objects or points are padded with invisible ones."""
        check_arrays(name, rows)
        return pad_and_join([row[None] for row in rows], 0, 0, False, dtype)

    def overlay(self, name: str, row: Row, size: Size, settings: TargetSettings) -> Overlay:
        return Overlay(points=visible_points(row[name], size))


def visible_points(points: object, size: Size) -> list[np.ndarray]:
    """The x and y of each visible point, as fractions of an image of this size."""
    array = to_numpy(points)
    triples = array.reshape(-1, 3) if array.shape[-1] == 3 else ()
    return [point[:2] / size[::-1] for point in triples if point[2]]


class _PointsLoader(Modality):
    """Loads the points of one object as (points, 3), and those of a list of objects as (objects, points, 3)."""

    reads_files = False

    def is_many(self, feature: Feature) -> bool:
        return False

    def cells(self, column: pa.ChunkedArray, feature: Feature) -> Iterator[object]:
        return iter(column.to_pylist())

    def load(self, value: Any, feature: Feature | None) -> np.ndarray:
        if isinstance(feature, dict):
            value = value[_NAME] or []
            return _of_objects(value) if rank_of(feature[_NAME]) > 1 else _of_one_object(value)
        if isinstance(feature, LISTS) and isinstance(feature.feature, dict):
            return _of_objects([each[_NAME] for each in value])
        has_objects = rank_of(feature) == 3 or (rank_of(feature) == 2 and len(value) > 0 and len(value[0]) > 3)
        return _of_objects(value) if has_objects else _of_one_object(value)


def _holds(name: str, feature: Feature) -> bool:
    fields = innermost(feature)
    if isinstance(fields, dict):
        return _NAME in fields
    return name in (_NAME, "landmarks") and tensor_leaf(feature) is not None and rank_of(feature) > 0


def _of_one_object(given: Any) -> np.ndarray:
    points = np.array(given if given is not None else (), np.float32)
    if points.ndim == 1 and not len(points) % 3:
        points = points.reshape(-1, 3)
    if points.ndim == 2 and points.shape[1] == 2:
        points = np.column_stack([points, np.full(len(points), _VISIBLE, np.float32)])
    if points.ndim != 2 or points.shape[1] != 3 or not np.isin(np.nan_to_num(points[:, 2]), range(_VISIBLE + 1)).all():
        raise BadInput(
            f"expected keypoints as [x, y, visibility, ...] or [[x, y], ...], with a visibility of 0, 1 or 2, found "
            f"{given!r:.80}. Group flat x and y in pairs, and leave out any z or confidence"
        )
    points[~np.isfinite(points).all(axis=1) | (points[:, 2] <= 0)] = 0
    return points


def _check_are_pixels(points: np.ndarray, column: str | None = None) -> None:
    places = points[..., :2]
    if (places > 0).any() and places.max() <= LARGEST_FRACTION:
        reason = "expected keypoints in pixels, found only fractions. Multiply them by the image's size"
        raise BadInput(reason, column)


def _of_objects(given: Sequence) -> np.ndarray:
    """An object with fewer points than the others, or none, gets invisible ones."""
    objects = list(map(_of_one_object, given))
    points = np.zeros((len(objects), max(map(len, objects), default=0), 3), np.float32)
    for own, found in zip(points, objects, strict=True):
        own[: len(found)] = found
    return points


def _to_tv_tensors(points: np.ndarray, size: Size) -> dict[str, torch.Tensor]:
    from procfeatures.targets.tv_types import Points

    places = np.where(points[..., 2:] > 0, points[..., :2], np.float32(np.nan))
    return {_NAME: Points(places, canvas_size=size), "visibility": torch.tensor(points[..., 2])}


def _from_tv_tensors(result: Mapping[str, Any], size: Size) -> np.ndarray:
    places = result[_NAME]
    if tuple(getattr(places, "canvas_size", size)) != size:
        raise SchemaError("augment= changed the image's size and not its keypoints")
    if places.shape[:-1] != result["visibility"].shape:
        raise SchemaError(
            "augment= removed keypoints. Points that leave the image become invisible by themselves, so leave out "
            "SanitizeKeyPoints"
        )
    visibility = to_numpy(result["visibility"])[..., None]
    # A point that has a place is visible, even if the transform swapped the points and not their visibility.
    return _hidden_outside(np.concatenate([to_numpy(places), np.where(visibility, visibility, _VISIBLE)], -1), size)


def _placed(points: np.ndarray, row: Row, outputs: Row, geometry: ImageGeometry) -> torch.Tensor:
    """Move points from the row's image to the processor's pixel values."""
    height, width = image_size(row["images"])
    place = geometry.placement((height, width), outputs)
    moved = points * (place.width / width, place.height / height, 1) + (place.left, place.top, 0)
    return torch.from_numpy(_hidden_outside(moved, place.canvas))


def _hidden_outside(points: np.ndarray, size: Size) -> np.ndarray:
    """Set the points that are invisible, or outside an image of this size, to zeros."""
    places = points[..., :2]
    is_visible = ((places > -1) & (places < size[::-1]) & (points[..., 2:] > 0)).all(axis=-1, keepdims=True)
    return np.where(is_visible, points.clip(min=0), 0).astype(np.float32)
