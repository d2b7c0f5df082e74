"""Where torch and NumPy differ."""

from contextlib import AbstractContextManager

import numpy as np
import torch

#: What a read hands to the caller for one numeric leaf.
Array = np.ndarray | torch.Tensor


def to_numpy(value: object) -> np.ndarray:
    """A tensor, array or number as an array, sharing memory where it can. NumPy has no bfloat16, so that is widened."""
    if isinstance(value, torch.Tensor):
        return (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
    return np.asarray(value)


def owned(tensor: torch.Tensor) -> torch.Tensor:
    """An ordinary, contiguous tensor whose memory nothing else sees: `tensor` itself if it is one already."""
    storage, count_uses = tensor.untyped_storage(), getattr(torch._C, "_storage_Use_Count", None)
    # Only memory that torch allocated is resizable. Its two uses are `tensor` and `storage`.
    is_alone = count_uses is not None and storage.resizable() and count_uses(storage._cdata) == 2
    if is_alone and tensor.is_contiguous() and tensor.nbytes == storage.nbytes() and not tensor.is_inference():
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def as_plain_tensors() -> AbstractContextManager[object]:
    """Within it, torch's functions treat instances of a subclass as plain tensors."""
    return torch._C.DisableTorchFunctionSubclass()
