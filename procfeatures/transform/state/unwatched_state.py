"""Signs that a function changes state which `HeldState` does not watch: arrays and the objects of libraries."""

from __future__ import annotations

from contextlib import suppress
from itertools import islice

import pandas as pd
import xxhash

from procfeatures.hashing.objects import captured_by
from procfeatures.transform.state.held_state import reachable
from procfeatures.transform.state.own_memory import may_be_a_store, own_array
from procfeatures.transform.user_code import UserCode

# These limits bound the cost for every call.
_MOST_STORES = 8
_MOST_BYTES = 1 << 16


class SmallStores:
    """The small arrays, data frames and SQLite connections of a function, whose changes are quick to see."""

    def __init__(self, function: object) -> None:
        self._stores = list(islice(filter(_is_quick_to_mark, reachable([function])), _MOST_STORES))
        self._marks = list(map(_mark_of, self._stores))
        self._are_changing = False

    def have_changed(self) -> bool:
        """Whether they have changed since this was last asked."""
        before = self._marks
        self._marks = list(map(_mark_of, self._stores))
        return self._marks != before

    def have_begun_to_change(self) -> bool:
        """Ask after each call. One that always changes is a log, or has so many classes that any call shows them."""
        were_changing = self._are_changing
        self._are_changing = self.have_changed()
        return self._are_changing and not were_changing


def may_have_changed_a_store(code: UserCode) -> bool:
    """Whether the function holds an array or a library's object, and is not known to be as before its first call."""
    if not any(map(may_be_a_store, reachable([code.function]))):
        return False
    if code.captured.fault is not None or code.is_slow_to_inspect:
        return True
    return captured_by(code.function).digest != code.captured.digest


def _is_quick_to_mark(value: object) -> bool:
    array = own_array(value)
    if array is None:
        return isinstance(value, (pd.DataFrame, pd.Series)) or _is_a_database(value)
    return array.nbytes <= _MOST_BYTES


def _is_a_database(value: object) -> bool:
    """We do not import `sqlite3`, which some builds of Python lack."""
    return any((cls.__module__, cls.__name__) == ("sqlite3", "Connection") for cls in type(value).__mro__)


def _mark_of(store: object) -> int | None:
    """A number that changes when the store is filled."""
    if isinstance(store, (pd.DataFrame, pd.Series)):
        return len(store)
    if _is_a_database(store):
        with suppress(Exception):  # It may be closed.
            return store.total_changes  # type: ignore[attr-defined]
        return None
    array = own_array(store)
    return None if array is None else xxhash.xxh3_64_intdigest(array.tobytes())
