"""The small values in shared memory that a function holds. A training loop may change them while its workers run."""

from __future__ import annotations

import ctypes
from contextlib import suppress
from multiprocessing.sharedctypes import SynchronizedBase

import numpy as np
import torch

from procfeatures.hashing.objects import digest
from procfeatures.transform.state.held_state import reachable
from procfeatures.transform.state.own_memory import own_array

# A larger value is more likely a cache that the function fills than a setting.
_MOST_BYTES = 64


def shared_digests(function: object) -> list[str]:
    """A hash of each, in an order that is the same in all workers."""
    arrays = map(_shared_array, reachable([function]))
    return [digest(array) for array in arrays if array is not None and array.nbytes <= _MOST_BYTES]


def _shared_array(value: object) -> np.ndarray | torch.Tensor | None:
    if isinstance(value, SynchronizedBase):
        value = value.get_obj()
    with suppress(TypeError, ValueError):  # It is not one of the `ctypes` that `multiprocessing` shares.
        return np.frombuffer(value, np.uint8, ctypes.sizeof(value))  # type: ignore[call-overload, arg-type]
    if type(value) is torch.Tensor and value.is_cpu and value.layout == torch.strided:
        return value if value.is_shared() else None
    is_numeric = isinstance(value, np.ndarray) and not value.dtype.hasobject
    return np.asarray(value) if is_numeric and own_array(value) is None else None
