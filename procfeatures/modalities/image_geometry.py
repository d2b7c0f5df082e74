"""Finds out how a processor resizes, crops and pads images, by calling it on made-up ones."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property
from typing import NamedTuple

import numpy as np
import PIL.Image

from procfeatures.compat.global_state import keep_random_state
from procfeatures.compat.tensors import to_numpy
from procfeatures.errors import SchemaError, is_row_fault
from procfeatures.modalities.image import BAND_OPTIONS
from procfeatures.processor import Processor

#: Height and width.
Size = tuple[int, ...]

_TEST_SIZES = (300, 420), (500, 260)
_FRAMES = 4
# Not black and white, where the overshoot of resampling would be clipped.
_DARK = 64
_LIGHT = 192
_MEASURING_ERROR = 2  # pixels


class Placement(NamedTuple):
    """Where an image lies in the processor's pixel values. After a crop, it reaches beyond their `canvas`."""

    top: int
    left: int
    height: int
    width: int
    canvas: Size


class ImageGeometry:
    """What one processor does to the size of an image, or of a video's frames."""

    def __init__(self, processor: Processor, kind: str = "images") -> None:
        self.processor = processor
        self.kind = kind
        self._placements: dict[Size, Placement] = {}

    @cached_property
    def final_size(self) -> Size | None:
        """The size to which every image is brought. None if that depends on the image."""
        sizes = set(map(self.output_size, _TEST_SIZES))
        return sizes.pop() if len(sizes) == 1 else None

    @cached_property
    def blends_classes(self) -> bool:
        """Whether the processor interpolates a segmentation map like an image, as DPT's does, and invents classes."""
        classes = np.where(np.indices(_TEST_SIZES[0]).sum(axis=0) % 14 < 7, _DARK, _LIGHT).astype(np.uint8)
        image = PIL.Image.fromarray(classes)
        options = self.processor.kwargs[self.kind]
        with keep_random_state():
            outputs = self.processor.parts[self.kind]([image.convert("RGB")], segmentation_maps=[image], **options)
        return len(np.unique(to_numpy(outputs["labels"][0]))) > 3  # Padding may add a third value.

    def output_size(self, size: Size) -> Size | None:
        """None if the outputs are not laid out as an image."""
        pixels = self.pixel_values(np.full(size, _DARK, np.uint8))
        return None if pixels is None or pixels.ndim < 4 else pixels.shape[-2:]

    def placement(self, size: Size, outputs: Mapping[str, object]) -> Placement:
        """The placement of an image of this size, for which the processor gave `outputs`."""
        if "pixel_mask" in outputs:  # Such a processor only resizes, and pads at the bottom and the right.
            mask = to_numpy(outputs["pixel_mask"])[0]
            return Placement(0, 0, int(np.count_nonzero(mask[:, 0])), int(np.count_nonzero(mask[0])), mask.shape)
        if size not in self._placements:
            self._placements[size] = self._measure(size)
        return self._placements[size]

    def pixel_values(self, grey: np.ndarray) -> np.ndarray | None:
        """The processor's output for an image that has these uint8 values in each channel. None if it fails."""
        options = dict(self.processor.kwargs[self.kind])
        channels = np.size(self.processor.setting(self.kind, "image_mean"))
        image: object = PIL.Image.fromarray(grey).convert("RGB")
        if np.shape(self.processor.setting(self.kind, "image_mean")) not in ((), (3,)):
            image = np.stack([grey] * channels)
            options |= BAND_OPTIONS
        if self.kind == "videos":
            image = [image] * _FRAMES
            options["do_sample_frames"] = False
        try:
            with keep_random_state():
                outputs = self.processor.parts[self.kind]([image], **options, return_tensors="pt")
        except Exception as error:
            if not is_row_fault(error):
                raise
            return None
        return next((to_numpy(value) for name, value in outputs.items() if name.startswith("pixel_values")), None)

    def _measure(self, size: Size) -> Placement:
        """Find where a square in the middle of the image ends up. A centre crop keeps it whole."""
        side = max(min(size) // 2, 1)
        corner = [(length - side) // 2 for length in size]
        plain = np.full(size, _DARK, np.uint8)
        marked = plain.copy()
        marked[corner[0] : corner[0] + side, corner[1] : corner[1] + side] = _LIGHT
        before = self.pixel_values(plain)
        after = self.pixel_values(marked)
        if before is None or after is None or after.ndim != 4 or len(after) != 1:
            raise SchemaError(f"{self.processor.name} does not return one image, so no target can be laid on it")
        square = after[0, 0].astype(np.float64) - before[0, 0]
        top, height = _extent(square.sum(axis=1), corner[0], side, size[0])
        left, width = _extent(square.sum(axis=0), corner[1], side, size[1])
        return Placement(top, left, height, width, square.shape)


def _extent(profile: np.ndarray, start: int, side: int, length: int) -> tuple[int, int]:
    """The image's first pixel and its length along one axis, from the square's brightness along that axis."""
    centre = np.average(np.arange(len(profile)) + 0.5, weights=profile)
    scale = profile.sum() / profile[int(centre)] / side
    first = centre - (start + side / 2) * scale
    last = first + length * scale
    if abs(first) < _MEASURING_ERROR and abs(last - len(profile)) < _MEASURING_ERROR:
        return 0, len(profile)
    return round(first), round(last) - round(first)
