"""`OwnMemory`: all of a function's state, if it keeps nothing where we could not put it back.

A trial has the function make an entry again. If the entry is a place in a store, such as a file, a database or a large
array, the function then fills another place. Later entries would read that record instead of their own.
"""

from __future__ import annotations

import logging
import os
import re
import types
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from enum import Enum
from numbers import Number
from pathlib import PurePath

import numpy as np
import pyarrow as pa
import torch
import torch.utils.data
from datasets import Dataset

from procfeatures.compat.global_state import RandomGenerator, is_main_thread
from procfeatures.compat.memos import Memo, results_of
from procfeatures.hashing.equality import same_bits
from procfeatures.hashing.opened_files import Opened, files_opened
from procfeatures.transform.state.held_state import HeldState, Variable, is_looked_into, reachable
from procfeatures.transform.state.held_tables import tensors_of
from procfeatures.transform.user_code import UserCode

# Nothing can be stored in these and read back.
_CONSTANTS = (type(None), Number, np.generic, np.dtype, torch.dtype, torch.device, range, frozenset, Enum, PurePath)
_ARROW_DATA = (Dataset, pa.Table, pa.Array, pa.ChunkedArray)
_TOOLS = (types.ModuleType, types.CodeType, re.Pattern, logging.Logger, np.random.Generator, RandomGenerator)
# Small arrays are always copied. Larger ones are copied if the function changes them, up to a total.
_SMALL_BYTES = 1 << 20
_MOST_BYTES = 1 << 26
_MOST_PATHS = 10_000
# A file's time may be this many seconds behind our clock, as on a network drive.
_CLOCK_SLACK = 60


@dataclass
class Undo:
    #: Whether switches are put back too. They must be if they may keep track of slots or of a cache's size.
    is_whole: bool = False


class OwnMemory:
    def __init__(self, code: UserCode, arrays: list[np.ndarray]) -> None:
        self._code = code
        self._arrays = arrays

    @contextmanager
    def put_back(self) -> Iterator[Undo]:
        """Undo what the function changes inside this block.

        If it moves a switch, that stays, and so do the arrays and tables that it may have filled to go with it.
        """
        state = HeldState([self._code.function], unwatched=[])
        contents = state.contents(range(len(state.holders)))
        copies = [array.copy() for array in self._arrays]
        undo = Undo()
        try:
            yield undo
        finally:
            switches, tables = ({}, set()) if undo.is_whole else self._switched(state)
            state.put({number: items for number, items in contents.items() if number not in tables})
            state.assign(switches)
            for array, copy in zip(self._arrays, copies, strict=True):
                # A tensor does not know that its memory is read-only, so we write only what has changed.
                if not (switches or tables or same_bits(array, copy)):
                    array[...] = copy

    def _switched(self, state: HeldState) -> tuple[dict[Variable, object], set[int]]:
        """The values of the switches that have moved, and the holders that have changed but do not just grow."""
        history = self._code.history
        changes = state.changes()
        assigned = state.assigned_since(changes)
        switches = {name: new for name, (_, new) in assigned.items() if history.may_be_a_switch(state, name)}
        tables = {number for number in changes if not history.has_only_grown(state, number)}
        if switches:  # A dict whose values were overwritten may have been filled again to go with a switch.
            tables |= {number for number, key in assigned if not history.is_named(state, (number, key))}
        return switches, tables


def own_memory(code: UserCode, opened: Opened) -> OwnMemory | None:
    """None if the function may have a store, or if we might undo what a training loop changes meanwhile."""
    if not is_main_thread() and torch.utils.data.get_worker_info() is None:
        return None
    if _uses_new_files(code, opened):
        return None
    arrays = []
    room = _MOST_BYTES
    for value in reachable([code.function]):
        array = own_array(value)
        if array is not None and array.nbytes <= _SMALL_BYTES:
            arrays.append(array)
        elif _may_be_filled(code, value):
            if array is None or array.nbytes > room:
                return None
            arrays.append(array)
            room -= array.nbytes
    return OwnMemory(code, arrays)


def holds_a_library_s_store(code: UserCode) -> bool:
    """Whether the function holds a connection, or another object that it may fill, apart from arrays and tensors."""
    others = (value for value in reachable([code.function]) if not isinstance(value, (np.ndarray, torch.Tensor)))
    return any(_may_be_filled(code, value) for value in others)


def held_paths(code: UserCode) -> set[str]:
    """A path that does not exist may be a template for the files of its folder."""
    with files_opened():  # The function does not depend on this listing.
        nearby = set(os.listdir())
    held = [string for string in code.captured.strings if os.sep in string or string in nearby]
    if len(held) > _MOST_PATHS:
        return set(held)
    return {path if os.path.exists(path) else os.path.dirname(path) for path in held}


def any_is_newer(paths: Iterable[str], than: float) -> bool:
    return any(os.path.exists(path) and os.path.getmtime(path) > than for path in paths)


def own_array(value: object) -> np.ndarray | None:
    """An array or tensor that no other process can see."""
    if type(value) is torch.Tensor:
        with suppress(TypeError, RuntimeError):  # It is sparse, is on a GPU, or has a gradient.
            return None if value.is_shared() else value.numpy()
    if type(value) is np.ndarray:
        owner = value if value.base is None else value.base
        return value if type(owner) is np.ndarray and owner.flags.owndata else None
    return None


def _may_be_filled(code: UserCode, value: object) -> bool:
    return may_be_a_store(value) and not code.tables.is_unchanged(value)


def may_be_a_store(value: object) -> bool:
    if isinstance(value, Memo):
        return results_of(value) is None
    if is_looked_into(value) or isinstance(value, (*_CONSTANTS, *_ARROW_DATA, *_TOOLS)):
        return False
    if isinstance(value, torch.nn.Module):
        return bool(tensors_of(value))
    # A library's object that is called, such as a tokenizer or a transform, is a tool. A connection has to be closed.
    is_code = callable(value) or hasattr(type(value), "__get__")
    return not is_code or hasattr(type(value), "close")


def _uses_new_files(code: UserCode, opened: Opened) -> bool:
    """Whether the function writes files, or reads or holds the path of any that have changed since we were given it."""
    held = held_paths(code)
    if opened.written or len(held) > _MOST_PATHS:
        return True
    return any_is_newer({*opened.read, *held}, than=code.given_at - _CLOCK_SLACK)
