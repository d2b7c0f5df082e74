"""`SpareRows`: the rows of a function's tables that lie just past its entries, which a trial may fill."""

from __future__ import annotations

import copy
from typing import Any

import numpy as np
import torch

from procfeatures.hashing.equality import same_bits
from procfeatures.transform.state.held_state import are_same, reachable
from procfeatures.transform.state.plain_data import is_dense

# A trial makes an entry twice more, and the slots may start at 1.
_ROWS = 3


class SpareRows:
    """A table is an array, a tensor or a list that the function holds, with more rows than it has `entries`."""

    def __init__(self, function: object, entries: int) -> None:
        held: list[Any] = list(reachable([function]))
        self._entries = entries
        self._rows = slice(entries, entries + _ROWS)
        tables = [each.detach() if isinstance(each, torch.Tensor) else each for each in held if _is_a_table(each)]
        self._copies = [(table, _copy_of(table[self._rows])) for table in tables if len(table) > entries]

    def put_back(self) -> bool:
        """Empty the rows that have been filled, and return whether there were any."""
        filled = [(table, rows) for table, rows in self._copies if not _are_equal(table[self._rows][: len(rows)], rows)]
        with torch.inference_mode():  # Only here may a tensor that was made in this mode be changed.
            for table, rows in filled:
                table[self._entries : self._entries + len(rows)] = rows
        return bool(filled)


def _is_a_table(value: object) -> bool:
    if isinstance(value, torch.Tensor):
        return not torch.nn.parameter.is_lazy(value) and is_dense(value) and value.ndim > 0
    return isinstance(value, list) or (isinstance(value, np.ndarray) and value.ndim > 0)


def _copy_of(rows: Any) -> Any:
    return rows.clone() if isinstance(rows, torch.Tensor) else copy.copy(rows)


def _are_equal(first: Any, second: Any) -> bool:
    return are_same(first, second) if isinstance(first, list) else same_bits(first, second)
