"""Turning an image's bytes into normalised floats in three steps, where that gives the processor's own bits."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from procfeatures.hashing.equality import same_bits

Step = Callable[[torch.Tensor], torch.Tensor]


class Normaliser:
    """It stands in for a processor's `rescale_and_normalize`, which checks and converts its options on every call.

    Every call must have the same options, and RGB images in bytes.
    """

    def __init__(self, plain: Callable[..., torch.Tensor]) -> None:
        self._plain = plain
        self._step: Step | None = None
        self._is_known = False

    def __call__(self, images: torch.Tensor, *args: object, **options: object) -> torch.Tensor:
        if not self._is_known:
            self._step = _learn(self._plain, args, options)
            self._is_known = True
        if self._step is not None:
            return self._step(images)
        return self._plain(images.contiguous(), *args, **options)  # The plain call has this layout.


def _learn(plain: Callable[..., torch.Tensor], args: tuple, options: dict[str, Any]) -> Step | None:
    """The step is compared on every byte in every channel."""
    names = ("do_rescale", "rescale_factor", "do_normalize", "image_mean", "image_std")
    every_byte = torch.arange(256, dtype=torch.uint8).repeat(3).reshape(1, 3, 16, 16)
    try:
        given = dict(zip(names, args, strict=False)) | options
        shift, scale = (
            torch.tensor(given[name]).reshape(-1, 1, 1) * (1 / given["rescale_factor"]) for name in names[3:]
        )
        step = partial(_shift_and_scale, shift, scale)
        return step if same_bits(step(every_byte), plain(every_byte, *args, **options)) else None
    except (KeyError, TypeError, ValueError, RuntimeError):
        return None


def _shift_and_scale(shift: torch.Tensor, scale: torch.Tensor, images: torch.Tensor) -> torch.Tensor:
    return images.to(torch.float32, memory_format=torch.contiguous_format).sub_(shift).div_(scale)
