"""transformers' processor for timm models takes no options. Its steps are a list of torchvision transforms."""

import copy
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from procfeatures.compat.hf_processor import batch_feature
from procfeatures.compat.tensors import as_tensor


def is_timm(part: object) -> bool:
    return hasattr(part, "val_transforms")


def without_steps(part: Any, resizing: bool, normalising: bool) -> object:
    """A copy of the processor that leaves out these steps, and that takes floats as they are."""
    steps = part.val_transforms.transforms
    to_tensor = next(at for at, step in enumerate(steps) if type(step).__name__.endswith("ToTensor"))
    copied = copy.copy(part)
    before = [] if resizing else steps[:to_tensor]
    after = [] if normalising else steps[to_tensor + 1 :]
    copied.preprocess = partial(_preprocess, [*before, _scaled, *after])
    return copied


def _scaled(pixels: torch.Tensor) -> torch.Tensor:
    return pixels.contiguous().div(255) if pixels.dtype == torch.uint8 else pixels


def _preprocess(steps: Sequence[Callable], images: list, return_tensors: str) -> object:
    results = []
    for image in images[0] if isinstance(images[0], list) else images:
        pixels = as_tensor(image)
        for step in steps:
            pixels = step(pixels)
        results.append(pixels)
    return batch_feature({"pixel_values": torch.stack(results)})
