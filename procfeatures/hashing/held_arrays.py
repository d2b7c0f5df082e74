"""Keeping the arrays that a function holds unchanged while it is tried. They are too costly to watch on each call."""

from __future__ import annotations

import ctypes
import mmap
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch

from procfeatures.compat.tensors import Array
from procfeatures.hashing.equality import same_bits
from procfeatures.hashing.objects import digest_array

# Arrays are copied and compared in blocks of about this size. Larger ones are copied only if they have been written to.
_BLOCK_BYTES = 1 << 20


class LargeArrays:
    """Tells the large tables that a function only reads from the arrays that it fills, by their first hashes."""

    def __init__(self) -> None:
        #: By id: the array, which is kept so that its id is not reused, and the hashes of its blocks.
        self._first: dict[int, tuple[Array, list[str]]] = {}

    def note(self, values: Iterable[object]) -> None:
        arrays = [array for array in _private_arrays(values) if array.nbytes > _BLOCK_BYTES]
        self._first = {id(array): self._first.get(id(array)) or (array, _digests(array)) for array in arrays}

    def is_table(self, array: Array) -> bool:
        first = self._first.get(id(array))
        return first is not None and first[1] == _digests(array)


class HeldArrays:
    """The arrays and tensors among `values` that a function might fill. A model's parameters are not among them."""

    def __init__(self, values: list[object], large: LargeArrays) -> None:
        arrays = [array for array in _private_arrays(values) if not large.is_table(array)]
        large.note(values)
        self._blocks = [block for array in arrays for block in _blocks_of(array)]
        self._values: list[Any] = list(map(_copy, self._blocks))
        mapped = [each for each in values if isinstance(each, np.memmap) and _is_shared(each)]
        self._mapped = [each for each in mapped if each.flags.writeable]

    @property
    def may_change(self) -> bool:
        """Whether a batch may have written to some array."""
        return bool(self._blocks or self._mapped)

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        """A context at whose end the arrays have the values that they had when this object was made."""
        with ExitStack() as stack:
            stack.callback(self._put_back)
            # A mapped file may be too large to copy, so it is made read-only. A view can be made writable again only
            # after its base, and the stack unwinds in reverse.
            for array in sorted(self._mapped, key=lambda array: isinstance(array.base, mmap.mmap)):
                array.setflags(write=False)
                stack.callback(array.setflags, write=True)
            yield

    def _put_back(self) -> None:
        with torch.inference_mode():
            for block, value in zip(self._blocks, self._values, strict=True):
                if not same_bits(block, value):
                    block[...] = value


def _private_arrays(values: Iterable[object]) -> Iterator[Array]:
    """Shared memory is left out, because putting its values back would undo the writes of other processes."""
    for value in values:
        if isinstance(value, np.ndarray) and value.flags.writeable and not _is_shared(value):
            yield value
        if type(value) is torch.Tensor and _is_ordinary(value) and not _is_shared(value):
            yield value


def _is_ordinary(tensor: torch.Tensor) -> bool:
    is_quantized = tensor.is_quantized or (tensor.is_floating_point() and tensor.itemsize == 1)
    return tensor.layout == torch.strided and not tensor.is_meta and not is_quantized


def _is_shared(memory: object) -> bool:
    if isinstance(memory, np.ndarray):
        return _is_shared(memory.base)
    if isinstance(memory, memoryview):
        return _is_shared(memory.obj)
    if isinstance(memory, torch.Tensor):
        return memory.is_cpu and memory.is_shared()
    return isinstance(memory, (mmap.mmap, ctypes.Array))


def _blocks_of(array: Array) -> list[Array]:
    if array.nbytes <= _BLOCK_BYTES or not array.ndim:
        return [array]
    step = max(1, len(array) * _BLOCK_BYTES // array.nbytes)
    return [array[start : start + step] for start in range(0, len(array), step)]


def _digests(array: Array) -> list[str]:
    return list(map(digest_array, _blocks_of(array)))


def _copy(array: Array) -> Array:
    """A cache that is made beforehand is mostly zeros at first, and those take no memory here."""
    if type(array) is np.ndarray and array.dtype.kind in "biuf" and not array.ravel().view(np.uint8).any():
        return np.broadcast_to(np.zeros((), array.dtype), array.shape)
    return array.copy() if isinstance(array, np.ndarray) else array.detach().clone()
