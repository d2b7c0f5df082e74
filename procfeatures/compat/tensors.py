"""Small helpers for torch tensors, and conversions between tensors, NumPy arrays and PIL images."""

from contextlib import AbstractContextManager

import numpy as np
import PIL.ExifTags
import PIL.Image
import PIL.ImageOps
import torch

#: The type in which a read returns one numeric value or array.
Array = np.ndarray | torch.Tensor


def to_numpy(value: object) -> np.ndarray:
    """A tensor, array or number as an array, sharing memory where it can. NumPy has no bfloat16, so that is widened."""
    if isinstance(value, torch.Tensor):
        return (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
    return np.asarray(value)


def as_plain_tensors() -> AbstractContextManager[object]:
    """A context in which torch's functions treat instances of a `Tensor` subclass as plain tensors."""
    return torch._C.DisableTorchFunctionSubclass()


def as_tensor(image: object) -> torch.Tensor:
    """A prepared image as a (channels, height, width) tensor. A PIL image stays channels-last in memory."""
    if isinstance(image, PIL.Image.Image):
        return torch.from_numpy(np.atleast_3d(np.array(image))).permute(2, 0, 1)
    return torch.as_tensor(image)
