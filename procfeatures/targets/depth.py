"""Depth maps, which have a float for each pixel. 0 means unknown, and depth models put no loss on it."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from datasets import Features, Image

from procfeatures.columns.features import is_string
from procfeatures.columns.padding import check_arrays
from procfeatures.columns.roles import LABELS
from procfeatures.columns.shapes import rank_of
from procfeatures.columns.views import tensor_leaf
from procfeatures.compat.hf_dataset import Feature
from procfeatures.compat.hf_stream import Row
from procfeatures.compat.tensors import to_numpy
from procfeatures.errors import BadInput, SchemaError, cannot_collate
from procfeatures.modalities.base import ColumnMapping, Modality, ReadOptions
from procfeatures.modalities.file_kinds import names_files
from procfeatures.modalities.ignored import or_ignore
from procfeatures.modalities.image import image_size, upright_image
from procfeatures.modalities.image_geometry import ImageGeometry, Size
from procfeatures.processor import Processor
from procfeatures.targets.base import BatchImages, Overlay, Search, Target, TargetSettings
from procfeatures.targets.masks import check_size, one_channel, pad_masks

_ARGUMENT = "depth_maps"
_BESIDE_OTHER_LABELS = "depth"
# A name such as "depth_mask" is that of a map which goes with the depth.
_NAME = re.compile(r"(?!.*(mask|valid|conf))(.*_)?(depths?|depthmaps?|disparity)(_|$)", re.IGNORECASE)


class DepthMaps(Target):
    """The map is resized and cropped as the processor does its image, and becomes `labels`."""

    arguments = (_ARGUMENT,)
    names = ("depth", "depths", "depth_map", "depth_maps", "depth_image", "depth_path", "disparity")
    goes_to_processor = False

    def detect(self, mapping: ColumnMapping, search: Search) -> ColumnMapping:
        """Without `augment=`, a depth map is passed through unless `inputs=` names it."""
        if search.options.augment is None or "images" not in mapping or _ARGUMENT in mapping:
            return mapping
        taken = {column for columns in mapping.values() for column in columns}
        free = [name for name in search.features if name not in taken]
        found = [name for name in free if _holds_depth(name, search)]
        has_other_labels = any(name in LABELS for name in free if name not in found)
        if len(found) != 1 or has_other_labels or search.processor.multimodal:
            return mapping
        return {**mapping, _ARGUMENT: (found[0],)}

    def loader(self, processor: Processor, reading: ReadOptions) -> Modality:
        return _DepthLoader(processor, reading)

    def validate(self, row: Row, extras: Row, mapping: ColumnMapping, reading: ReadOptions) -> None:
        if isinstance(row["images"], list):
            column = mapping[_ARGUMENT][0]
            raise SchemaError(
                f"the depth map in {column!r} lies on one image, and the row has several. Read one image, prepare the "
                f"row in function=, {or_ignore(column)}"
            )
        check_size(row["images"], row[_ARGUMENT], mapping[_ARGUMENT][0])

    def add_outputs(self, outputs: Row, row: Row, geometry: ImageGeometry) -> None:
        from torchvision.transforms.v2 import functional

        from procfeatures.targets.tv_types import DepthMap

        place = geometry.placement(image_size(row["images"]), outputs)
        depth = DepthMap(row[_ARGUMENT])
        if depth.shape != (place.height, place.width):
            depth = functional.resize(depth, [place.height, place.width])
        depth = functional.crop(depth, -place.top, -place.left, *place.canvas)
        name = "labels" if outputs.keys().isdisjoint(["labels", "mask_labels"]) else _BESIDE_OTHER_LABELS
        outputs[name] = depth.as_subclass(torch.Tensor).contiguous()[None]

    def notes(self, mapping: ColumnMapping, features: Features, processor: Processor) -> list[str]:
        taken = {column for columns in mapping.values() for column in columns}
        found = [name for name in features if name not in taken and _NAME.match(name) and _is_a_map(features[name])]
        if "images" not in mapping or _ARGUMENT in mapping or not found:
            return []
        inputs = {"images": mapping["images"][0], _ARGUMENT: found[0]}
        return [f"To make labels of the depth maps, pass inputs={inputs}."]

    def to_tv_tensors(self, row: Row, size: Size, processor: Processor) -> dict[str, torch.Tensor]:
        from procfeatures.targets.tv_types import DepthMap

        return {"depth": DepthMap(row[_ARGUMENT])}

    def from_tv_tensors(self, result: Mapping[str, Any], row: Row, size: Size) -> Row:
        depth = result["depth"]
        if depth.shape != size or not depth.is_floating_point():
            raise SchemaError(
                f"augment= must return a depth map of floats for its image of {size}, and returned {depth.dtype} of "
                f"{tuple(depth.shape)}"
            )
        return {_ARGUMENT: np.ascontiguousarray(depth, np.float32)}

    def owns(self, name: str, feature: Feature, has_images: bool, has_tokens: bool) -> bool:
        return name in (*LABELS, _BESIDE_OTHER_LABELS) and _is_float_grid(feature) and has_images and not has_tokens

    def collate(
        self, name: str, rows: Sequence, dtype: np.dtype, images: BatchImages, settings: TargetSettings
    ) -> np.ndarray:
        check_arrays(name, rows)
        shapes = [row.shape for row in rows]
        if shapes != images.sizes and len(set(shapes)) > 1:
            raise cannot_collate(name, f"has the shapes {shapes[:3]} in this batch, which are not those of the images")
        size = images.padded_size if shapes == images.sizes else shapes[0]
        return pad_masks([row[None] for row in rows], size, 0, np.float32)

    def overlay(self, name: str, row: Row, size: Size, settings: TargetSettings) -> Overlay:
        return Overlay(depth=to_numpy(row[name]) if row[name].shape == size else None)


class _DepthLoader(Modality):
    feature_type = Image

    def load(self, value: object, feature: Feature | None) -> np.ndarray:
        if isinstance(value, list):
            raise BadInput("expected a depth map, found lists of unequal length or with None in them")
        array = value if isinstance(value, np.ndarray) else np.asarray(upright_image(value, self.files))
        array = np.nan_to_num(array.astype(np.float32), posinf=0, neginf=0)
        try:
            return array if array.ndim == 2 else one_channel(array)
        except BadInput:
            raise BadInput(f"expected one depth for each pixel, found an array of {array.shape}") from None


def _is_float_grid(feature: Feature) -> bool:
    leaf = tensor_leaf(feature)
    return leaf is not None and "float" in leaf.dtype and rank_of(feature) == 2


def _is_a_map(feature: Feature) -> bool:
    return isinstance(feature, Image) or (tensor_leaf(feature) is not None and rank_of(feature) in (2, 3))


def _holds_depth(name: str, search: Search) -> bool:
    """Whether a column is named for depth, or holds the labels and is a map of floats."""
    feature = search.features[name]
    if _NAME.match(name):
        has_paths = is_string(feature) and names_files([row[name] for row in search.sample([name])], "images")
        return has_paths or _is_a_map(feature)
    if name not in (*LABELS, "annotation", "target") or not isinstance(feature, Image):
        return name in LABELS and _is_float_grid(feature)
    first = next((row[name] for row in search.sample([name]) if row[name]), None)
    return first is not None and upright_image(first, search.files).mode == "F"
