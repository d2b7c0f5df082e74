"""`HeldTables`: tells the models, arrays and data frames that a function only reads from those that it fills."""

from __future__ import annotations

from contextlib import suppress

import numpy as np
import pandas as pd
import torch

from procfeatures.hashing.objects import Unhashable, digest
from procfeatures.transform.state.held_state import reachable

# Each is hashed again for every check, so those that do not fit in this total count as filled.
_MOST_BYTES = 1 << 29


class HeldTables:
    def __init__(self) -> None:
        #: By id: each table, which keeps its id from being reused, and the hash that it had when it was first seen.
        self._first: dict[int, tuple[object, str]] = {}
        self._bytes = 0

    def note(self, function: object) -> None:
        for value in reachable([function]):
            size = _bytes_of(value)
            if size is not None and id(value) not in self._first and self._bytes + size <= _MOST_BYTES:
                self._bytes += size
                with suppress(Unhashable):
                    self._first[id(value)] = value, _digest(value)

    def is_unchanged(self, value: object) -> bool:
        with suppress(Unhashable):
            return id(value) in self._first and self._first[id(value)][1] == _digest(value)
        return False


def _bytes_of(value: object) -> int | None:
    """None for anything but a table."""
    if isinstance(value, (pd.DataFrame, pd.Series)):
        return int(np.sum(value.memory_usage()))
    if isinstance(value, torch.nn.Module):
        return sum(_bytes_of(each) or 0 for each in value.state_dict().values())
    if isinstance(value, torch.Tensor):
        return value.numel() * value.element_size()
    return value.nbytes if isinstance(value, np.ndarray) else None


def _digest(table: object) -> str:
    return digest(list(table.state_dict().values()) if isinstance(table, torch.nn.Module) else table)
