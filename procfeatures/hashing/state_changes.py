"""Other contents for the containers that a batch has changed, to try the function on."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Mapping
from numbers import Number
from pathlib import PurePath

import numpy as np

from procfeatures.compat.memos import Memo
from procfeatures.hashing.function_state import MOST_ITEMS, Contents, HeldState, Snapshot

_SCALARS = (type(None), str, bytes, Number, np.generic, PurePath)


def earlier_contents(state: HeldState, changes: Mapping[int, Snapshot], after: Contents) -> Contents | None:
    """What the holders contained before the batch. None if that is unknown, or if the batch loaded something."""
    for number, (size, items) in changes.items():
        holder = state.holders[number]
        if size > MOST_ITEMS or isinstance(holder, Memo):
            return None
        known = set(map(id, items))
        if not _are_plain(item for item in after[number] if id(item) not in known):
            return None
    return {number: items for number, (_, items) in changes.items()}


def with_stand_ins(state: HeldState, changes: Mapping[int, Snapshot], after: Contents) -> Contents:
    """The containers that the batch added to, as if it had added other keys. The function must add its own again."""
    contents: Contents = {}
    for number, (size, _) in changes.items():
        holder = state.holders[number]
        items = after[number]
        if isinstance(holder, Memo):
            contents[number] = []
        elif isinstance(holder, set) and len(items) > size:
            known = set(state.first[number])
            contents[number] = [item if item in known else _stand_in(item) for item in items]
        elif isinstance(holder, (list, deque)) and len(items) > size and _are_plain(items[size:]):
            contents[number] = [*items[:size], *map(_stand_in, items[size:])]
        elif isinstance(holder, dict):
            keys = items[: len(items) // 2]
            values = items[len(keys) :]
            if len(keys) > size and _are_plain(values[size:]):
                contents[number] = [*keys[:size], *map(_stand_in, keys[size:]), *values]
    return contents


def _are_plain(values: Iterable[object]) -> bool:
    """Whether these are scalars, or containers of them. Anything else, such as a model, is not made a second time."""
    for value in values:
        members = value.values() if isinstance(value, dict) else value
        if not isinstance(value, (dict, list, tuple, set)):
            members = [value]
        if not all(isinstance(member, _SCALARS) for member in members):  # type: ignore[attr-defined]
            return False
    return True


def _stand_in(value: object) -> object:
    """An object that equals nothing else. It is like `value` where it can be, so that sorting and summing work."""
    return _UNEQUAL[type(value)](value) if type(value) in _UNEQUAL else object()


class _Unequal:
    __hash__ = object.__hash__

    def __eq__(self, other: object) -> bool:
        return self is other

    def __ne__(self, other: object) -> bool:
        return self is not other


# A stand-in sorts just before the value that it stands for.
_UNEQUAL: dict[type, type] = {
    base: type(base.__name__, (_Unequal, base), {"__lt__": base.__le__}) for base in (str, bytes, int, float, tuple)
}
