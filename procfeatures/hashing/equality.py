"""Bit equality. Unlike `==`, it tells 0.0 from -0.0 and float32 from float64, and a NaN equals itself."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
import PIL.Image
import pyarrow as pa
import torch

from procfeatures.compat.tensors import to_numpy
from procfeatures.hashing.objects import digest_table


def same_bits(first: Any, second: Any) -> bool:
    """Whether two values, which may be nested, are equal in structure, type, shape and every bit."""
    if isinstance(first, Mapping) and isinstance(second, Mapping):
        return first.keys() == second.keys() and all(same_bits(first[name], second[name]) for name in first)
    if _is_list(first) and _is_list(second):
        return len(first) == len(second) and all(map(same_bits, first, second))
    if type(first) is not type(second):
        return False
    if isinstance(first, (np.ndarray, np.generic, torch.Tensor)):
        alike = (first.dtype, first.shape) == (second.dtype, second.shape)
        return alike and to_numpy(first).tobytes() == to_numpy(second).tobytes()
    if isinstance(first, PIL.Image.Image):
        return (first.mode, first.size, first.tobytes()) == (second.mode, second.size, second.tobytes())
    if isinstance(first, pa.Table):
        return digest_table(first) == digest_table(second)
    if isinstance(first, float):
        return first.hex() == second.hex()
    if dataclasses.is_dataclass(first) and hasattr(first, "__dict__"):
        return same_bits(vars(first), vars(second))
    return first is second or bool(first == second)


def _is_list(value: object) -> bool:
    return isinstance(value, (list, tuple)) or (isinstance(value, np.ndarray) and value.dtype == object)
