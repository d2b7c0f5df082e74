"""Where torch and NumPy differ."""

from contextlib import AbstractContextManager

import numpy as np
import PIL.ExifTags
import PIL.Image
import PIL.ImageOps
import torch

#: What a read hands to the caller for one numeric leaf.
Array = np.ndarray | torch.Tensor


def to_numpy(value: object) -> np.ndarray:
    """A tensor, array or number as an array, sharing memory where it can. NumPy has no bfloat16, so that is widened."""
    if isinstance(value, torch.Tensor):
        return (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
    return np.asarray(value)


def as_plain_tensors() -> AbstractContextManager[object]:
    """Within it, torch's functions treat instances of a subclass as plain tensors."""
    return torch._C.DisableTorchFunctionSubclass()


def as_tensor(image: object) -> torch.Tensor:
    """A prepared image as (channels, height, width). That of a PIL image has the channels last in memory."""
    if isinstance(image, PIL.Image.Image):
        return torch.from_numpy(np.atleast_3d(np.array(image))).permute(2, 0, 1)
    return torch.as_tensor(image)
