"""Detecting changes to the variables and containers that a user's function holds, and undoing them temporarily."""

from __future__ import annotations

import operator
import types
from argparse import Namespace
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import islice

from procfeatures.compat.memos import Memo
from procfeatures.hashing import code

#: A mutable container of state. A module's or an object's variables are a dict, and a closure's variable is a cell.
#: Of a function under `functools.cache`, only the number of results can be watched.
Holder = dict | list | set | deque | types.CellType | Memo

# These limits bound the cost of the check after every batch. For a container with more than `_MOST_ITEMS` items, only
# the length is watched.
_MOST_HOLDERS = 500
_MOST_ITEMS = 500
_MOST_VISITS = 20_000


class HeldState:
    """Watches the mutable containers that can be reached from `roots`, except `unwatched`."""

    def __init__(self, *roots: object, unwatched: object = None) -> None:
        self._holders = [holder for holder in islice(_holders_in(roots), _MOST_HOLDERS) if holder is not unwatched]
        self._first = list(map(_items, self._holders))
        self._latest = list(map(_snapshot, self._holders))

    def changes(self) -> list[int]:
        """The index of each holder that has changed since the previous call."""
        before = self._latest
        self._latest = list(map(_snapshot, self._holders))
        pairs = enumerate(zip(before, self._latest, strict=True))
        return [number for number, (old, new) in pairs if old[0] != new[0] or not _are_same(old[1], new[1])]

    @contextmanager
    def rewound(self) -> Iterator[None]:
        """Inside the block, the holders contain what they did when this object was created."""
        current = list(map(_items, self._holders))
        self._put(self._first)
        try:
            yield
        finally:
            self._put(current)

    def _put(self, contents: list[list]) -> None:
        for holder, items in zip(self._holders, contents, strict=True):
            if not _are_same(_items(holder), items):
                _fill(holder, items)
        self.changes()


def _holders_in(roots: Iterable[object]) -> Iterator[Holder]:
    """The holders that can be reached from `roots`, breadth first."""
    waiting = deque(roots)
    seen: dict[int, object] = {}  # Keeping the objects alive stops their ids from being reused.
    while waiting and len(seen) < _MOST_VISITS:
        value = waiting.popleft()
        if id(value) in seen:
            continue
        seen[id(value)] = value
        if isinstance(value, Holder) and not _is_memo_of_a_library(value):
            yield value
        # We follow only the globals that a function names, but it may assign to any global, so we watch them all.
        if (variables := _module_variables(value)) is not None and id(variables) not in seen:
            seen[id(variables)] = variables
            yield variables
        waiting += (part for part in _parts(value) if not isinstance(part, (str, int, float, bytes)))


def _is_memo_of_a_library(value: object) -> bool:
    if not isinstance(value, Memo):
        return False
    return not (isinstance(value.__wrapped__, types.FunctionType) and code.is_user_code(value.__wrapped__))


def _module_variables(value: object) -> dict | None:
    if isinstance(value, types.FunctionType) and code.is_user_code(value):
        return value.__globals__
    return vars(value) if isinstance(value, types.ModuleType) and not code.is_installed(value) else None


def _parts(value: object) -> Iterable[object]:
    """What a value holds. A library's objects, such as loggers and sessions, are not looked into."""
    if isinstance(value, (dict, types.MappingProxyType)):
        return list(islice(value.values(), _MOST_ITEMS))
    if isinstance(value, (list, tuple, deque)):
        return list(islice(value, _MOST_ITEMS))
    if isinstance(value, types.FunctionType):
        return [value.__closure__, *code.function_parts(value)]
    if isinstance(value, (types.MethodType, types.BuiltinMethodType)):
        return [value.__self__, getattr(value, "__func__", None)]
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, (staticmethod, classmethod)) or hasattr(type(value), "cache_clear"):
        return [value.__wrapped__]  # type: ignore[attr-defined]
    if isinstance(value, type):
        return [vars(value), value.__bases__] if code.is_user_code(value) else []
    if isinstance(value, (types.SimpleNamespace, Namespace)) or code.is_user_code(type(value)):
        return [getattr(value, "__dict__", None), type(value)]
    return []


def _snapshot(holder: Holder) -> tuple[int, list]:
    """A cheap snapshot of a holder: its size, and its items unless there are too many."""
    if isinstance(holder, Memo):
        return holder.cache_info().currsize, []
    size = 1 if isinstance(holder, types.CellType) else len(holder)
    return size, _items(holder) if size <= _MOST_ITEMS else []


def _items(holder: Holder) -> list:
    if isinstance(holder, dict):
        return [*holder.keys(), *holder.values()]
    if isinstance(holder, Memo):
        return [None] * holder.cache_info().currsize
    if not isinstance(holder, types.CellType):
        return list(holder)
    with suppress(ValueError):  # The variable is not assigned yet.
        return [holder.cell_contents]
    return []


def _fill(holder: Holder, items: list) -> None:
    """The inverse of `_items`."""
    if isinstance(holder, dict):
        wanted = dict(zip(items[: len(items) // 2], items[len(items) // 2 :], strict=True))
        for key in holder.keys() - wanted.keys():
            del holder[key]
        for key, value in wanted.items():
            holder[key] = value
    elif isinstance(holder, Memo):
        holder.cache_clear()  # Its results cannot be put back, and are made again when they are needed.
    elif isinstance(holder, set):
        holder.clear()
        holder.update(items)
    elif not isinstance(holder, types.CellType):
        holder.clear()
        holder.extend(items)
    elif items:
        holder.cell_contents = items[0]


def _are_same(first: list, second: list) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))
