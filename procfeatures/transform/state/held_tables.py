"""`HeldTables`: tells the models, arrays and data frames that a function only reads from those that it fills."""

from __future__ import annotations

from contextlib import suppress

import numpy as np
import pandas as pd
import torch

from procfeatures.hashing.objects import Unhashable, digest
from procfeatures.transform.state.held_state import Container, is_looked_into, reachable

# Each is hashed again for every check, so those that do not fit in this total count as filled.
_MOST_BYTES = 1 << 27
# A cell that holds a Python object takes about as long to hash as this many bytes of numbers.
_BYTES_PER_OBJECT = 1000


class HeldTables:
    def __init__(self) -> None:
        #: By id: each table, which keeps its id from being reused, and its hash. A table that has changed has none.
        self._tables: dict[int, tuple[object, str | None]] = {}
        self._bytes = 0

    def note(self, function: object) -> None:
        held = list(reachable([function]))
        if not any(isinstance(value, Container) for value in held):
            return
        for value in held:
            size = None if is_looked_into(value) or id(value) in self._tables else _bytes_of(value)
            if size is not None and self._bytes + size <= _MOST_BYTES:
                self._bytes += size
                self._tables[id(value)] = value, _digest(value)

    def forget_the_changed(self) -> None:
        for table, first in list(self._tables.values()):
            if first is not None and _digest(table) != first:
                self._tables[id(table)] = table, None

    def is_unchanged(self, value: object) -> bool:
        """As of the last call of `forget_the_changed`."""
        return id(value) in self._tables and self._tables[id(value)][1] is not None


def tensors_of(model: torch.nn.Module) -> list[torch.Tensor]:
    """Unlike `state_dict`, this runs no hooks. A lazy module has no values before its first call."""
    return [each for each in (*model.parameters(), *model.buffers()) if not torch.nn.parameter.is_lazy(each)]


def _bytes_of(value: object) -> int | None:
    """None for anything but a table."""
    if isinstance(value, (pd.DataFrame, pd.Series)):
        objects = len(value) * list(pd.DataFrame(value).dtypes).count(np.dtype(object))
        return int(np.sum(value.memory_usage())) + objects * _BYTES_PER_OBJECT
    if isinstance(value, torch.nn.Module):
        return sum(each.numel() * each.element_size() for each in tensors_of(value))
    if isinstance(value, torch.Tensor) and not torch.nn.parameter.is_lazy(value):
        return value.numel() * value.element_size()
    return value.nbytes if isinstance(value, np.ndarray) else None


def _digest(table: object) -> str | None:
    with suppress(Unhashable):
        return digest(tensors_of(table) if isinstance(table, torch.nn.Module) else table)
    return None
