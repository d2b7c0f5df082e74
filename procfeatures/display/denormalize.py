"""Turns processed pixel values back into images. The processor's colour mapping is found from solid-colour images."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
import PIL.Image

from procfeatures.compat.global_state import keep_random_state
from procfeatures.compat.tensors import to_numpy

_SIDE = 112
_FRAMES = 4
_OVERSHOOT = 40  # Resizing in floats rings a little.


class NotAnImage(Exception):
    """Raised with the reason why pixel values cannot be turned back into an image."""


class Denormalizer:
    """Undoes the normalisation and patching of one image or video processor."""

    def __init__(self, part: Any, kind: str) -> None:
        self.part = part
        self.is_video = kind == "videos"
        self.grid_name = "video_grid_thw" if self.is_video else "image_grid_thw"

    def images(self, pixels: np.ndarray, grid: np.ndarray | None) -> list[PIL.Image.Image]:
        frames = self._frames(pixels, grid)
        if grid is not None and not self._knows_patches:
            raise NotAnImage("the order of its patches is unknown")
        low, high, order = self._colours
        images = []
        for frame in frames:
            if len(frame) != len(low):
                raise NotAnImage(f"it has {len(frame)} channels, and this processor makes {len(low)}")
            values = (frame.astype(np.float32) - low) / (high - low) * 255
            if not (np.abs(values - 127.5) <= 127.5 + _OVERSHOOT).all():
                raise NotAnImage("its values are not those that this processor makes of colours")
            rounded = np.clip(values[order].round(), 0, 255).astype(np.uint8)
            images.append(PIL.Image.fromarray(np.moveaxis(rounded, 0, 2)))
        return images

    def _frames(self, pixels: np.ndarray, grid: np.ndarray | None) -> list[np.ndarray]:
        """Split pixel values into images or video frames, each as (channels, height, width)."""
        if grid is not None:
            return self._from_patches(pixels, grid.reshape(-1, 3))
        if pixels.ndim < 3 or pixels.shape[-3] not in (1, 3):
            raise NotAnImage("it is not laid out as channels, height and width")
        return list(pixels.reshape(-1, *pixels.shape[-3:]))

    def _from_patches(self, pixels: np.ndarray, grid: np.ndarray) -> list[np.ndarray]:
        """Reassemble images from patches that are ordered as Qwen's processors order them."""
        side = getattr(self.part, "patch_size", None)
        merged = getattr(self.part, "merge_size", 1)
        if not isinstance(side, int) or pixels.size % (3 * side * side * grid.prod(1).sum()):
            raise NotAnImage("the order of its patches is unknown")
        frames: list[np.ndarray] = []
        parts = np.split(pixels.reshape(grid.prod(1).sum(), -1), grid.prod(1).cumsum()[:-1])
        for patches, (times, rows, columns) in zip(parts, grid, strict=True):
            blocks = patches.reshape(times, rows // merged, columns // merged, merged, merged, 3, -1, side, side)
            own = blocks.transpose(0, 6, 5, 1, 3, 7, 2, 4, 8).reshape(-1, 3, rows * side, columns * side)
            frames += list(own if self.is_video else own[:1])  # An image is repeated to fill a patch in time.
        return frames

    @cached_property
    def _colours(self) -> tuple[np.ndarray, np.ndarray, list[int]]:
        """What black and white become in each channel, and the channels of red, green and blue."""
        black, white, red = (self._processed(colour) for colour in ((0, 0, 0), (255, 255, 255), (255, 0, 0)))
        inside = (black != white).all(axis=0)  # This leaves out any padding.
        if not inside.any():
            raise NotAnImage("this processor does not map each colour to one value")
        low, high, reddest = (np.median(frame[:, inside], axis=1) for frame in (black, white, red))
        is_flipped = ((reddest - low) / (high - low)).argmax() == 2
        order = [2, 1, 0] if is_flipped else [0, 1, 2]
        return low[:, None, None], high[:, None, None], order if len(low) == 3 else [0, 0, 0]

    @cached_property
    def _knows_patches(self) -> bool:
        """Whether `_from_patches` has the right order, tested on an image that brightens to the right and downwards."""
        ramp = np.arange(_SIDE, dtype=np.uint8)
        frame = self._processed((ramp[:, None] + ramp)[..., None]).astype(np.float32)
        slack = np.ptp(frame[0]) / 100
        return all((np.diff(frame, axis=axis) >= -slack).all() for axis in (1, 2))

    def _processed(self, colours: tuple[int, int, int] | np.ndarray) -> np.ndarray:
        image = PIL.Image.fromarray(np.broadcast_to(np.array(colours, np.uint8), (_SIDE, _SIDE, 3)).copy())
        if np.shape(getattr(self.part, "image_mean", 0)) == (1,):
            image = image.convert("L")
        try:
            with keep_random_state():
                output = self._call(image)
            pixels = next(to_numpy(value) for name, value in output.items() if name.startswith("pixel_values"))
        except Exception as error:
            raise NotAnImage("this processor cannot be tried on a test image") from error
        return self._frames(pixels, to_numpy(output[self.grid_name]) if self.grid_name in output else None)[0]

    def _call(self, image: PIL.Image.Image) -> Mapping[str, object]:
        if self.is_video:
            return self.part([np.stack([np.asarray(image)] * _FRAMES)], do_sample_frames=False, return_tensors="pt")
        return self.part([image], return_tensors="pt")
