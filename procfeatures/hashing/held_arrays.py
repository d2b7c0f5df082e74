"""Keeping the arrays that a function holds unchanged while it is tried. They are too costly to watch on each call.

Small arrays are copied and put back. Large ones are mostly tables that are only read, so they are made read-only
instead. So is shared memory, where putting values back would undo the writes of other processes.
"""

from __future__ import annotations

import ctypes
import mmap
import re
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from procfeatures.compat.tensors import Array
from procfeatures.hashing.equality import same_bits

_MOST_COPIED_BYTES = 16 << 20
# Arrays are copied and compared in blocks of about this size, so that a write to one row copies little more.
_BLOCK_BYTES = 4 << 20
# NumPy, OpenCV, Cython and Numba each word it differently.
_REFUSED_WRITE = re.compile("read-?only|write?able")
_IN_PLACE = re.compile(r"[a-z].*_|__(setitem|ior|iand|ixor|ilshift|irshift|ipow|imod|ifloordiv|idiv)__")


class HeldArrays:
    """The arrays and tensors among `values` that a function might fill. A model's parameters are not among them."""

    def __init__(self, values: Iterable[object], copies_large: bool) -> None:
        self._read_only: list[Array] = []
        self._blocks: list[Array] = []
        total = 0
        for array in sorted(_writable_arrays(values), key=lambda array: array.nbytes):
            total += array.nbytes
            is_large = total > _MOST_COPIED_BYTES and not copies_large
            if (is_large or _is_shared(array)) and _can_be_read_only(array):
                self._read_only.append(array)
            else:
                self._blocks += _blocks_of(array)
        self._first_values = list(map(_copy, self._blocks))

    @property
    def may_change(self) -> bool:
        """Whether a batch may have written to some array."""
        return bool(self._blocks or self._read_only)

    def has_blocked(self, error: Exception) -> bool:
        """Whether `error` came from a write to an array that we have made read-only."""
        return bool(self._read_only and _REFUSED_WRITE.search(str(error)))

    @contextmanager
    def unchanged(self, from_first_values: bool) -> Iterator[None]:
        """A context that leaves the arrays as it found them. It may start from the values that they had at first."""
        pairs = zip(self._blocks, self._first_values, strict=True)
        current = [first if same_bits(block, first) else _copy(block) for block, first in pairs]
        if from_first_values:
            self._put(self._first_values)
        try:
            with _read_only(self._read_only) if self._read_only else nullcontext():
                yield
        finally:
            self._put(current)

    def _put(self, values: list[Any]) -> None:
        with torch.inference_mode():
            for block, value in zip(self._blocks, values, strict=True):
                if not same_bits(block, value):
                    block[...] = value


def _writable_arrays(values: Iterable[object]) -> Iterator[Array]:
    for value in values:
        if isinstance(value, np.ndarray) and value.flags.writeable:
            yield value
        if type(value) is torch.Tensor and _is_ordinary(value):
            yield value


def _is_ordinary(tensor: torch.Tensor) -> bool:
    is_quantized = tensor.is_quantized or (tensor.is_floating_point() and tensor.itemsize == 1)
    return tensor.layout == torch.strided and not tensor.is_meta and not is_quantized


def _is_shared(memory: object) -> bool:
    """Whether an array's values are in shared memory or a mapped file."""
    if isinstance(memory, np.ndarray):
        return _is_shared(memory.base)
    if isinstance(memory, memoryview):
        return _is_shared(memory.obj)
    if isinstance(memory, torch.Tensor):
        return memory.is_cpu and memory.is_shared()
    return isinstance(memory, (mmap.mmap, ctypes.Array))


def _can_be_read_only(array: Array) -> bool:
    """NumPy cannot make an array writable again if it does not know its owner, as after `Tensor.numpy()`."""
    if isinstance(array, np.ndarray):
        try:
            array.flags.writeable = True
        except ValueError:
            return False
    return True


def _blocks_of(array: Array) -> list[Array]:
    if array.nbytes <= _BLOCK_BYTES:
        return [array]
    step = max(1, len(array) * _BLOCK_BYTES // array.nbytes)
    return [array[start : start + step] for start in range(0, len(array), step)]


def _copy(array: Array) -> Array:
    return array.copy() if isinstance(array, np.ndarray) else array.detach().clone()


@contextmanager
def _read_only(arrays: list[Array]) -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        # A view can be made writable again only after its base, and the stack unwinds in reverse.
        views_first = sorted(arrays, key=lambda array: not isinstance(getattr(array, "base", None), np.ndarray))
        for array in views_first:
            if isinstance(array, np.ndarray):
                array.setflags(write=False)
                stack.callback(array.setflags, write=True)
        if tensors := [array for array in arrays if isinstance(array, torch.Tensor)]:
            stack.enter_context(_ReadOnlyTensors(tensors))
        yield


class _ReadOnlyTensors(TorchFunctionMode):
    """Makes writes to some tensors and their views fail in this thread. Torch has no flag for that."""

    def __init__(self, tensors: list[torch.Tensor]) -> None:
        super().__init__()
        self._addresses = {tensor.untyped_storage().data_ptr() for tensor in tensors}

    def __torch_function__(self, func: Callable, types: object, args: tuple = (), kwargs: dict | None = None) -> object:
        kwargs = kwargs or {}
        is_first_held = bool(args) and self._is_held(args[0])
        is_in_place = _IN_PLACE.fullmatch(getattr(func, "__name__", "")) or kwargs.get("inplace")
        if (is_first_held and is_in_place) or self._is_held(kwargs.get("out")):
            raise ValueError("the tensor is read-only")
        result = func(*args, **kwargs)
        if is_first_held and isinstance(result, np.ndarray) and not result.flags.owndata:
            result.setflags(write=False)
        return result

    def _is_held(self, value: object) -> bool:
        is_ordinary = type(value) is torch.Tensor and _is_ordinary(value)
        return is_ordinary and value.untyped_storage().data_ptr() in self._addresses  # type: ignore[attr-defined]
