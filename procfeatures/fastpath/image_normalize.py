"""Converts uint8 images to normalised floats in three tensor operations, if that matches the processor exactly."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from procfeatures.hashing.equality import same_bits

Step = Callable[[torch.Tensor], torch.Tensor]


class Normaliser:
    """Replaces a processor's `rescale_and_normalize`, which validates and converts its options on every call.

    Every call must have the same options, and uint8 RGB images.
    """

    def __init__(self, reference: Callable[..., torch.Tensor]) -> None:
        self._reference = reference
        self._step: Step | None = None
        self._is_built = False

    def __call__(self, images: torch.Tensor, *args: object, **options: object) -> torch.Tensor:
        if not self._is_built:
            self._step = _build_step(self._reference, args, options)
            self._is_built = True
        if self._step is not None:
            return self._step(images)
        return self._reference(images.contiguous(), *args, **options)  # The reference call uses this memory layout.


def _build_step(reference: Callable[..., torch.Tensor], args: tuple, options: dict[str, Any]) -> Step | None:
    """Build the faster step. None unless it matches `reference` on all 256 values in every channel."""
    names = ("do_rescale", "rescale_factor", "do_normalize", "image_mean", "image_std")
    every_byte = torch.arange(256, dtype=torch.uint8).repeat(3).reshape(1, 3, 16, 16)
    try:
        given = dict(zip(names, args, strict=False)) | options
        shift, scale = (
            torch.tensor(given[name]).reshape(-1, 1, 1) * (1 / given["rescale_factor"]) for name in names[3:]
        )
        step = partial(_shift_and_scale, shift, scale)
        return step if same_bits(step(every_byte), reference(every_byte, *args, **options)) else None
    except (KeyError, TypeError, ValueError, RuntimeError):
        return None


def _shift_and_scale(shift: torch.Tensor, scale: torch.Tensor, images: torch.Tensor) -> torch.Tensor:
    return images.to(torch.float32, memory_format=torch.contiguous_format).sub_(shift).div_(scale)
