"""`SpareRows`: the rows of a function's tables that lie just past its entries, which a trial may fill."""

from __future__ import annotations

from contextlib import AbstractContextManager

import numpy as np
import torch

from procfeatures.hashing.equality import same_bits
from procfeatures.hashing.opened_files import Opened, files_opened
from procfeatures.transform.state.held_state import reachable
from procfeatures.transform.state.plain_data import is_dense
from procfeatures.transform.state.rerun import Rerun

# A trial makes an entry twice more, and the slots may start at 1.
_ROWS = 3


class SpareRows:
    def __init__(self, rerun: Rerun, entries: int) -> None:
        held = list(reachable([rerun.code.function]))
        self._holds_a_connection = any(hasattr(type(each), "close") for each in held)
        self._usual = Opened()
        self._in_the_trial = Opened()
        with files_opened(self._usual):
            rerun()
        tables = list(filter(_is_a_table, held))
        rows = slice(entries, entries + _ROWS)
        arrays = [each[rows] for each in tables if isinstance(each, np.ndarray)]
        tensors = [each.detach()[rows] for each in tables if isinstance(each, torch.Tensor)]
        self._arrays = [(view, view.copy()) for view in arrays]
        self._tensors = [(view, view.clone()) for view in tensors]

    def noting_files(self) -> AbstractContextManager[None]:
        return files_opened(self._in_the_trial)

    def put_back(self) -> bool:
        """If the trial has filled rows and no other store, empty them and return True. The table may need them."""
        if self._holds_a_connection or self._in_the_trial.written - self._usual.written:
            return False
        arrays = [pair for pair in self._arrays if not same_bits(*pair)]
        tensors = [pair for pair in self._tensors if not same_bits(*pair)]
        for array, copy in arrays:
            array[...] = copy
        with torch.inference_mode():  # Only here may a tensor that was made in this mode be changed.
            for tensor, clone in tensors:
                tensor.copy_(clone)
        return bool(arrays or tensors)


def _is_a_table(value: object) -> bool:
    if isinstance(value, torch.Tensor):
        return is_dense(value) and value.ndim > 0
    return isinstance(value, np.ndarray) and value.ndim > 0
