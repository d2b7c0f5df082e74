"""Telling small, plain values from those that are costly or stand for something else, such as a model or a file."""

import math
import types
from collections.abc import Iterator
from itertools import islice
from numbers import Integral, Number
from pathlib import PurePath

import numpy as np
import pyarrow as pa
import torch

from procfeatures.hashing import code
from procfeatures.hashing.equality import same_bits

_SCALARS = (type(None), str, bytes, Number, np.generic, PurePath)
_COLLECTIONS = (list, tuple, set, frozenset, dict)
_MOST_LEVELS = 3
_MOST_NUMBERS = 4096
# In half precision, a model's result for a row moves by up to this much with the other rows of its batch.
_RELATIVE_ROUNDING = 0.02
_ABSOLUTE_ROUNDING = 0.1
# A float above this is a time or an id, and not a model's result.
_LARGEST_RESULT = 1e6


def is_plain(value: object) -> bool:
    """Whether this is a few strings, numbers or small arrays, which may be in containers or records."""
    found = list(islice(leaves(value), _MOST_NUMBERS + 1))
    return len(found) <= _MOST_NUMBERS and all(isinstance(leaf, _SCALARS) for leaf in found)


def are_alike(first: object, second: object) -> bool:
    """Whether two plain values are equal apart from rounding."""
    firsts = list(leaves(first))
    seconds = list(leaves(second))
    return len(firsts) == len(seconds) and all(map(_are_alike_leaves, firsts, seconds))


def have_other_values(first: pa.Array, second: pa.Array) -> bool:
    """Whether two columns have one shape, and differ by more than rounding. Floats that are all whole may be ids."""
    if len(first) != len(second) or not len(first):
        return False
    if isinstance(first, pa.StructArray) and isinstance(second, pa.StructArray):
        names = {field.name for field in first.type} & {field.name for field in second.type}
        return any(have_other_values(first.field(name), second.field(name)) for name in names)
    if isinstance(first, pa.ListArray) and isinstance(second, pa.ListArray):
        has_same_lengths = first.value_lengths().equals(second.value_lengths())
        return has_same_lengths and have_other_values(first.flatten(), second.flatten())
    firsts = first.to_numpy(zero_copy_only=False)
    seconds = second.to_numpy(zero_copy_only=False)
    if not {firsts.dtype.kind, seconds.dtype.kind} <= set("biuf"):
        return not first.equals(second)
    if _are_whole(firsts) and _are_whole(seconds):
        return not np.array_equal(firsts, seconds, equal_nan=True)
    return not np.allclose(firsts, seconds, rtol=_RELATIVE_ROUNDING, atol=_ABSOLUTE_ROUNDING, equal_nan=True)


def are_equal_data(first: object, second: object) -> bool:
    if type(first) is not type(second) or not (is_plain(first) and is_plain(second)):
        return False
    return same_bits(list(leaves(first)), list(leaves(second)))


def has_risen(old: object, new: object) -> bool:
    return isinstance(old, (int, float)) and isinstance(new, (int, float)) and type(new) is not bool and old < new


def length_gained(old: object, new: object) -> int:
    """How much was added to a variable's value, as in `names = names + new`. It is 0 for any other change."""
    if isinstance(old, str) and isinstance(new, str):
        return len(new) - len(old) if new.startswith(old) else 0
    if isinstance(old, (np.ndarray, torch.Tensor)) and isinstance(new, (np.ndarray, torch.Tensor)):
        return max(0, len(new) - len(old)) if old.ndim and new.ndim else 0
    if isinstance(old, _COLLECTIONS) and isinstance(new, _COLLECTIONS):
        return max(0, len(new) - len(old))
    return 0


def is_empty(value: object) -> bool:
    """Whether this is what a `defaultdict` gives for a key that it lacks, such as 0 or []."""
    return not any(leaves(value))


def counts_entries(value: object, holder: dict) -> bool:
    return isinstance(value, Integral) and abs(int(value) - len(holder)) <= 1


def cells_of(table: pa.Table) -> set[object]:
    """The strings and whole numbers in a batch."""
    checks = (pa.types.is_integer, pa.types.is_string, pa.types.is_large_string)
    columns = [column for column in table.columns if any(check(column.type) for check in checks)]
    return {cell for column in columns for cell in column.drop_null().to_pylist()}


def _are_whole(numbers: np.ndarray) -> bool:
    return numbers.dtype.kind != "f" or np.array_equal(numbers, numbers.round(), equal_nan=True)


def _are_alike_leaves(first: object, second: object) -> bool:
    if isinstance(first, (float, np.floating)) and isinstance(second, (float, np.floating)):
        relative = _RELATIVE_ROUNDING if abs(float(first)) < _LARGEST_RESULT else 0.0
        if math.isclose(first, second, rel_tol=relative, abs_tol=_ABSOLUTE_ROUNDING):
            return True
    return same_bits(first, second)


def leaves(value: object, levels: int = _MOST_LEVELS) -> Iterator[object]:
    parts = _parts(value) if levels else None
    if parts is None:
        yield value
    else:
        for part in parts:
            yield from leaves(part, levels - 1)


def is_dense(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and not (tensor.is_meta or tensor.is_nested or tensor.is_quantized)


def _parts(value: object) -> Iterator[object] | None:
    """What a container, a small array or a record of the user's holds. None for anything else."""
    if isinstance(value, _SCALARS):
        return None
    if isinstance(value, (list, tuple, set, dict)):
        # This is a copy, since another thread may be adding to the container.
        return iter(list(islice(value.values() if isinstance(value, dict) else value, _MOST_NUMBERS + 1)))
    if isinstance(value, np.ndarray) or (isinstance(value, torch.Tensor) and is_dense(value)):
        return iter(value.reshape(-1).tolist()) if math.prod(value.shape) <= _MOST_NUMBERS else None
    if isinstance(value, types.SimpleNamespace) or code.is_user_code(type(value)):
        return _parts(getattr(value, "__dict__", {}))
    return None
