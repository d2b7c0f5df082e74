"""Saving and putting back the values of the arrays that a function holds. They are too costly to watch on each call."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from procfeatures.compat.tensors import Array
from procfeatures.hashing.equality import same_bits


def writable_arrays(values: Iterable[object]) -> list[Array]:
    """The arrays and tensors that a function might fill. A model's parameters are not among them."""
    arrays: list[Array] = []
    for value in values:
        if isinstance(value, np.ndarray) and value.flags.writeable:
            arrays.append(value)
        if type(value) is torch.Tensor and _is_ordinary(value):
            arrays.append(value)
    return arrays


def _is_ordinary(tensor: torch.Tensor) -> bool:
    is_quantized = tensor.is_quantized or (tensor.is_floating_point() and tensor.itemsize == 1)
    return tensor.layout == torch.strided and not tensor.is_meta and not is_quantized


def copies_of(arrays: list[Array]) -> list[Array]:
    return [array.copy() if isinstance(array, np.ndarray) else array.detach().clone() for array in arrays]


@contextmanager
def holding_values(arrays: list[Array], values: list[Array]) -> Iterator[None]:
    """Put `values` in the arrays, and put the present values back when the block ends."""
    current = copies_of(arrays)
    _put(arrays, values)
    try:
        yield
    finally:
        _put(arrays, current)


def _put(arrays: list[Any], values: list[Array]) -> None:
    with torch.inference_mode():
        for array, value in zip(arrays, values, strict=True):
            if not same_bits(array, value):
                array[...] = value
