"""Segmentation maps, which have a class for each pixel, and instance masks."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import PIL.Image
import torch
from datasets import Image
from numpy.typing import DTypeLike

from procfeatures.columns.features import is_string
from procfeatures.columns.padding import check_arrays, pad_and_join
from procfeatures.columns.roles import IGNORED, LABELS
from procfeatures.columns.shapes import rank_of
from procfeatures.columns.vectors import Vectors
from procfeatures.columns.views import tensor_leaf
from procfeatures.compat.hf_dataset import Feature
from procfeatures.compat.hf_stream import Row
from procfeatures.compat.tensors import to_numpy
from procfeatures.errors import BadInput, ProcFeaturesError, SchemaError, is_row_fault
from procfeatures.modalities.base import ColumnMapping, Modality, ReadOptions
from procfeatures.modalities.image import ROTATED, PreparedImage, size_of, upright_image
from procfeatures.modalities.image_geometry import ImageGeometry
from procfeatures.processor import Processor
from procfeatures.targets.base import BatchImages, Findings, Overlay, Search, Size, Target, TargetSettings, largest
from procfeatures.targets.ignore_index import USUAL_IGNORE_INDEX, index_reduces_labels, lacks_index, no_class
from procfeatures.targets.mask_kinds import as_classes

_ROWS_TO_TRY = 4


class SegmentationMaps(Target):
    arguments = ("segmentation_maps", "trimaps")
    names = (
        *("segmentation_maps", "segmentation_map", "segmentation_mask", "segmentation", "annotation"),
        *("mask", "masks", "mask_path", "label", "labels"),
    )

    def detect(self, mapping: ColumnMapping, search: Search) -> ColumnMapping:
        is_wanted = "images" in mapping and "segmentation_maps" in search.processor.arguments()
        if not is_wanted or search.options.inputs is not None:
            return mapping
        found = [name for name in self.names if _may_be_a_map(name, search.features.get(name))]
        if not found or found[0] in mapping["images"]:
            return mapping
        _check_is_not_depth(found[0], mapping["images"][0], search)
        return {"images": mapping["images"], "segmentation_maps": (found[0],), **mapping}

    def loader(self, processor: Processor, reading: ReadOptions) -> Modality:
        return MapLoader(processor, reading)

    def validate(self, row: Row, extras: Row, mapping: ColumnMapping, reading: ReadOptions) -> None:
        if "images" not in row or isinstance(row["images"], list):
            return
        for argument in self.arguments:
            if argument in row and not isinstance(row[argument], list):
                check_size(row["images"], row[argument], mapping[argument][0])

    def add_outputs(self, outputs: Row, row: Row, geometry: ImageGeometry) -> None:
        if "segmentation_maps" in row and "labels" in outputs and geometry.blends_classes:
            nearest = geometry.processor.with_options("images", resample=PIL.Image.Resampling.NEAREST)
            inputs = {name: row[name] for name in ("images", "segmentation_maps")}
            outputs["labels"] = nearest({name: _as_list(value) for name, value in inputs.items()})["labels"]
        # Drop the object that is made of 255 by a processor that `augment_options` cannot give an ignore index.
        if "class_labels" in outputs and lacks_index(geometry.processor) and index_reduces_labels(geometry.processor):
            is_object = outputs["class_labels"][0] != USUAL_IGNORE_INDEX
            outputs.update({name: [outputs[name][0][is_object]] for name in ("class_labels", "mask_labels")})

    def augment_options(self, processor: Processor) -> dict[str, object]:
        """Without an ignore index, Mask2Former's processor would make an object of the corners of a rotation."""
        needs_one = lacks_index(processor) and not index_reduces_labels(processor)
        return {"ignore_index": USUAL_IGNORE_INDEX} if needs_one else {}

    def to_tv_tensors(self, row: Row, size: Size, processor: Processor) -> dict[str, torch.Tensor]:
        from procfeatures.targets.tv_types import class_map_type

        mask = np.array(row[self._argument_in(row)])
        fill = no_class(processor) if "segmentation_maps" in row else 0
        fits_a_byte = mask.dtype in (bool, np.uint8) and 0 <= fill <= 255
        return {"mask": class_map_type(fill)(mask.astype(np.uint8 if fits_a_byte else np.int32))}

    def from_tv_tensors(self, result: Mapping[str, Any], row: Row, size: Size) -> Row:
        if result["mask"].shape != size:
            raise SchemaError(f"augment= returned a mask of {tuple(result['mask'].shape)} for an image of {size}")
        return {self._argument_in(row): np.ascontiguousarray(result["mask"])}

    def owns(self, name: str, feature: Feature, has_images: bool, has_tokens: bool) -> bool:
        leaf = tensor_leaf(feature)
        is_integer_grid = leaf is not None and "float" not in leaf.dtype and rank_of(feature) == 2
        return name in LABELS and is_integer_grid and has_images and not has_tokens

    def collate(
        self, name: str, rows: Sequence, dtype: np.dtype, images: BatchImages, settings: TargetSettings
    ) -> np.ndarray:
        check_arrays(name, rows)
        size = _padded_size(name, rows, images.sizes)
        maps = pad_masks([row[None] for row in rows], size, settings.ignore_index, np.int64)
        if images.sizes and size == images.padded_size:
            # Padding that was stored with the row has no class either.
            for labels, mask in zip(maps, images.pixel_masks, strict=False):
                labels[: mask.shape[0], : mask.shape[1]][mask == 0] = settings.ignore_index
        return maps

    def check(self, path: str, values: Vectors, settings: TargetSettings, findings: Findings) -> None:
        findings.add_classes(path, values, settings.ignore_index)

    def overlay(self, name: str, row: Row, size: Size, settings: TargetSettings) -> Overlay:
        classes = to_numpy(row[name])
        shown = [number for number in np.unique(classes).tolist() if number not in (IGNORED, settings.ignore_index)]
        return Overlay(regions=[(number, classes == number) for number in shown])

    def _argument_in(self, row: Row) -> str:
        return next(argument for argument in self.arguments if argument in row)


class InstanceMasks(Target):
    """`mask_labels`, which processors such as Mask2Former's make of a segmentation map."""

    def owns(self, name: str, feature: Feature, has_images: bool, has_tokens: bool) -> bool:
        return name == "mask_labels" and has_images and tensor_leaf(feature) is not None

    def collate(
        self, name: str, rows: Sequence, dtype: np.dtype, images: BatchImages, settings: TargetSettings
    ) -> list[torch.Tensor]:
        check_arrays(name, rows)
        size = _padded_size(name, rows, images.sizes)
        batch = []
        for row in rows:
            masks = pad_masks([row], size, 0, dtype)
            if settings.ignore_index > 1:
                masks[masks == settings.ignore_index] = 0  # Under `pad_size`, the processor pads masks with this value.
            batch.append(torch.from_numpy(masks))
        return batch

    def overlay(self, name: str, row: Row, size: Size, settings: TargetSettings) -> Overlay:
        return Overlay(regions=instance_regions(row.get("class_labels"), row[name]))


def instance_regions(classes: object, masks: Any) -> list[tuple[int, np.ndarray]]:
    """Each object's class and mask. Without classes, the objects are numbered."""
    numbers = range(len(masks)) if classes is None else to_numpy(classes).tolist()
    return list(zip(numbers, to_numpy(masks) == 1, strict=True))


def pad_masks(stacks: Sequence[np.ndarray], size: Size, fill: int, dtype: DTypeLike | None = None) -> np.ndarray:
    """Join stacks of masks, each padded to `size`."""
    stacks = [stack if stack.size else np.empty((0, *size), stack.dtype) for stack in stacks]
    return pad_and_join(stacks, 0, fill, False, dtype, {1: size[0], 2: size[1]})


class MapLoader(Modality):
    """Loads a segmentation map. It is rotated upright, and its values are not changed."""

    feature_type = Image

    def load(self, value: object, feature: Feature | None) -> PreparedImage:
        if isinstance(value, list):
            raise BadInput("expected a map, found lists of unequal length or with None in them")
        image = value.copy() if isinstance(value, np.ndarray) else upright_image(value, self.files)
        if isinstance(image, PIL.Image.Image) and (mode := getattr(feature, "mode", None)):
            image = _black_and_white(image) if mode == "1" else image.convert(mode)
        array = np.asarray(image)
        if array.dtype.kind == "f" and (array != np.round(array)).any():
            raise BadInput(
                f"expected a class for each pixel, found fractions such as {array[array != np.round(array)][0]:.4g}, "
                'which the processor would round. Name a depth map as in inputs={"images": ..., "depth_maps": ...}'
            )
        # torch has no arithmetic on these dtypes.
        if array.dtype.kind == "b" or (array.dtype.kind == "u" and array.itemsize > 1):
            image = array = array.astype(np.uint8 if array.dtype.kind == "b" else np.int32)
        classes = image if array.ndim == 2 else one_channel(array)
        sampled = self.reading.mask_values
        return classes if sampled == "classes" else as_classes(np.asarray(classes), sampled)


def _black_and_white(image: PIL.Image.Image) -> np.ndarray:
    """Pillow's conversion would dither the greys of a JPEG file, and make a mask of 0 and 1 empty."""
    grey = np.asarray(image.convert("L"))
    return grey > (0 if grey.max() == 1 else 127)


def one_channel(array: np.ndarray) -> np.ndarray:
    """A grey map may have been saved in colour, or with an opaque alpha channel."""
    if array.ndim == 3 and array.shape[0] == 1:
        return array[0]
    if array.ndim != 3 or array.shape[2] > 4:
        raise BadInput(f"expected a map of shape (height, width), found {array.shape}")
    if array.shape[2] in (2, 4) and np.ptp(array[..., -1]):
        raise BadInput("expected a class number for each pixel, found transparency. Turn it into classes first")
    colours = array[..., : 3 if array.shape[2] > 2 else 1]
    if (colours != colours[..., :1]).any():
        colour = colours[(colours != colours[..., :1]).any(axis=2)][0]
        raise BadInput(
            f"expected a class number for each pixel, found colours such as {tuple(colour.tolist())}. Turn each colour "
            "into its class first"
        )
    return np.ascontiguousarray(array[..., 0])


def check_size(image: object, mask: object, column: str) -> None:
    size = size_of(image)
    own = size_of(mask)
    if own != size:
        fix = ROTATED if own == size[::-1] else "Resize it to match, without mixing its classes"
        raise BadInput(f"expected a map of the image's {size[0]}x{size[1]}, found {own[0]}x{own[1]}. {fix}", column)


def _as_list(value: object) -> list:
    return value if isinstance(value, list) else [value]


def _check_is_not_depth(column: str, images: str, search: Search) -> None:
    """A processor such as DPT's serves both tasks, and depth is often stored as 16-bit integers."""
    if not hasattr(search.processor.parts["images"], "post_process_depth_estimation"):
        return
    for row in search.sample([column])[:_ROWS_TO_TRY]:
        try:
            highest = np.asarray(MapLoader(search.processor, ReadOptions(search.files)).load(row[column], None)).max()
        except Exception as error:
            if not is_row_fault(error):
                raise
            continue  # It is a bad row, which is reported when it is processed.
        if highest > 255:
            depth, classes = ({"images": images, name: column} for name in ("depth_maps", "segmentation_maps"))
            raise ProcFeaturesError(
                f"Column {column!r} has values up to {highest}, which may be depths or classes. Pass inputs={depth} "
                f"or inputs={classes}."
            )


def _may_be_a_map(name: str, feature: Feature | None) -> bool:
    """Strings under a name such as "label" are more likely classes than paths."""
    is_path = is_string(feature) and not name.startswith(("label", "annotation"))
    return MapLoader.holds(feature) or is_path


def _padded_size(name: str, rows: Sequence[np.ndarray], sizes: list[Size] | None) -> Size:
    """The size to pad maps to, so that each still lines up with its padded image, even at another resolution."""
    if sizes is None:
        return largest([row.shape[-2:] for row in rows])
    pairs = zip(rows, sizes, strict=True)
    wanted = [np.multiply(row.shape[-2:], largest(sizes)) / size for row, size in pairs if row.size]
    if not wanted:
        return largest(sizes)
    largest_map = largest([row.shape[-2:] for row in rows if row.size])
    scales = np.max([np.divide(largest(sizes), size) for size in sizes], axis=0)
    if len(set(sizes)) == 1:
        scales *= 0  # Images of one size need maps of one size.
    if (np.ptp(wanted, axis=0) > scales).any():  # more than rounding explains
        raise ProcFeaturesError(
            f"Cannot collate column {name!r}: it has the sizes {[row.shape[-2:] for row in rows][:4]} beside images "
            f"of {sizes[:4]}, so no padding keeps each on its image. Resize them with their images, by passing "
            "them to the processor as segmentation_maps."
        )
    return largest([largest_map, tuple(np.round(np.median(wanted, axis=0)).astype(int))])
