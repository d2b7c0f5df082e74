"""Other contents for the containers that a batch has changed, to try the function on."""

from __future__ import annotations

import math
import operator
import types
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import islice
from numbers import Integral, Number
from pathlib import PurePath

import numpy as np
import torch

from procfeatures.compat.memos import Memo
from procfeatures.hashing import code
from procfeatures.hashing.function_state import (
    MOST_ITEMS,
    Contents,
    HeldState,
    Holder,
    Snapshot,
    are_same,
    keys_and_values,
)

_SCALARS = (type(None), str, bytes, Number, np.generic, PurePath)
_EXACT = (type(None), str, bytes, Integral, PurePath)
_HIGH_COUNT = 1_000_003
_SAMPLED = 16
# A batch that changes more lists than this is filling a table, such as one with the boxes of each image.
_MOST_LISTS = 16
_MOST_LEVELS = 3
_MOST_NUMBERS = 4096

#: Indices into the items of some holders.
Places = dict[int, list[int]]


def earlier_contents(state: HeldState, changes: Mapping[int, Snapshot], counters: Places) -> Contents:
    """What the holders contained before the batch. Nothing if that is unknown, or if the batch loaded something.

    Counters do not go back, since the function may have named files by them.
    """
    after = state.contents(changes)
    before = {}
    for number, (size, items) in changes.items():
        if size > MOST_ITEMS or isinstance(state.holders[number], Memo):
            return {}
        known = set(map(id, items))
        if not _are_light(item for item in after[number] if id(item) not in known):
            return {}
        before[number] = list(items)
        if _has_same_places(state.holders[number], items, after[number]):
            for at in counters.get(number, ()):
                before[number][at] = after[number][at]
    return {number: items for number, items in before.items() if not are_same(items, after[number])}


def are_variables(state: HeldState, before: Contents) -> bool:
    """Whether the changes only gave variables, or the keys of a dict, other values."""
    after = state.contents(before)
    return all(_has_same_places(state.holders[number], items, after[number]) for number, items in before.items())


def _has_same_places(holder: Holder, first: list, second: list) -> bool:
    """In a list, or a dict whose keys have changed, one place may hold different entries of a cache."""
    if isinstance(holder, (list, deque, set)) or len(first) != len(second):
        return False
    return not isinstance(holder, dict) or all(map(operator.is_, keys_and_values(first)[0], second))


def counters_in(state: HeldState, once: Contents, twice: Contents) -> Places:
    """For each holder, the places of its counters. A counter is a number that the same batch has raised again."""
    counters = {}
    for number, items in twice.items():
        if _has_same_places(state.holders[number], once[number], items):
            counters[number] = [
                at for at, pair in enumerate(zip(once[number], items, strict=True)) if _has_risen(*pair)
            ]
    return {number: places for number, places in counters.items() if places}


def with_high_counts(state: HeldState, counters: Places) -> Contents:
    """Low counts are not tried, since the function may have named files by them. The probe has seen those."""
    contents = state.contents(counters)
    for number, places in counters.items():
        for at in places:
            contents[number][at] = _HIGH_COUNT
    return contents


def with_new_handles(state: HeldState, earlier: Contents, is_handle: Callable[[object], bool]) -> Contents:
    """What to keep of a call that has dropped a handle, such as the reader of the current video. Otherwise nothing.

    The old handle may be closed now. We therefore keep the new one, and the variables that say what it is for.
    Counters still go back, together with the containers whose entries they may count.
    """
    kept: Contents = {}
    has_dropped = False
    for number, items in state.contents(earlier).items():
        if len(items) > MOST_ITEMS or are_same(earlier[number], items):
            continue
        dropped = {id(item) for item in earlier[number] if is_handle(item)} - set(map(id, items))
        has_dropped |= bool(dropped)
        if _has_same_places(state.holders[number], earlier[number], items):
            pairs = zip(earlier[number], items, strict=True)
            kept[number] = [old if _has_risen(old, new) else new for old, new in pairs]
        elif dropped:
            kept[number] = items
    return kept if has_dropped else {}


def _has_risen(old: object, new: object) -> bool:
    return type(old) is int and type(new) is int and new > old


def with_stand_ins(state: HeldState, sizes: Mapping[int, int], after: Contents) -> Contents:
    """The containers that have grown from `sizes`, as if they had gained other keys. The function must add its own."""
    contents: Contents = {}
    has_few_lists = sum(isinstance(state.holders[number], list) for number in sizes) <= _MOST_LISTS
    for number, size in sizes.items():
        holder = state.holders[number]
        items = after[number]
        if isinstance(holder, set) and len(items) > size:
            known = state.first_members[number]
            contents[number] = [item if item in known else _stand_in(item) for item in items]
        elif isinstance(holder, (list, deque)) and len(items) > size and has_few_lists and _are_light(items[size:]):
            contents[number] = [*items[:size], *map(_stand_in, items[size:])]
        elif isinstance(holder, dict):
            keys, values = keys_and_values(items)
            if len(keys) > size and _are_light(_sample(values[size:])):
                contents[number] = [*keys[:size], *map(_stand_in, keys[size:]), *values]
    return {number: items for number, items in contents.items() if any(isinstance(each, _StandIn) for each in items)}


def have_all_grown(state: HeldState, earlier: Contents, fewest: Mapping[int, int]) -> bool:
    """Whether these holders have gained `fewest` items, or any. Reading a `defaultdict` adds a key, but no value."""
    for number, items in state.contents(earlier).items():
        places = 2 if isinstance(state.holders[number], dict) else 1  # for a key and its value
        if len(items) - len(earlier[number]) < places * max(1, fewest.get(number, 0)):
            return False
        if isinstance(state.holders[number], defaultdict):
            added = keys_and_values(items)[1][len(earlier[number]) // 2 :]
            if all(isinstance(value, (int, float, str, list, set, dict)) and not value for value in added):
                return False
    return True


def are_small_and_exact(items: list, size: int) -> bool:
    """Whether each value that a dict has gained since `size` is a few names or whole numbers.

    A table is not worth loading again, and a model's floats differ a little from batch to batch.
    """
    for value in _sample(keys_and_values(items)[1][size:]):
        leaves = list(islice(_leaves([value]), _MOST_NUMBERS + 1))
        if len(leaves) > _MOST_NUMBERS or not all(isinstance(leaf, _EXACT) for leaf in leaves):
            return False
    return True


def _sample(values: list) -> list:
    """Some of a dict's values. They are usually alike, and a large memo holds millions of numbers."""
    return values[:: len(values) // _SAMPLED + 1]


def _leaves(values: Iterable[object], levels: int = _MOST_LEVELS) -> Iterator[object]:
    for value in values:
        parts = _parts_of_data(value) if levels > 0 else None
        yield from [value] if parts is None else _leaves(parts, levels - 1)


def _parts_of_data(value: object) -> Iterable[object] | None:
    """What a container or a record of the user's holds. None for anything else."""
    if isinstance(value, _SCALARS):
        return None
    if isinstance(value, (list, tuple, set)):
        return value
    if isinstance(value, dict):
        return value.values()
    is_record = isinstance(value, types.SimpleNamespace) or code.is_user_code(type(value))
    return getattr(value, "__dict__", {}).values() if is_record else None


def _are_light(values: Iterable[object]) -> bool:
    """Whether these are only data. Anything else, such as a model or an open file, is not made a second time."""
    for leaf in _leaves(values):
        is_small_array = isinstance(leaf, (np.ndarray, torch.Tensor)) and math.prod(leaf.shape) <= _MOST_NUMBERS
        if not (is_small_array or isinstance(leaf, _SCALARS)):
            return False
    return True


class _StandIn:
    """A string, number or tuple that equals nothing else. It sorts just before the value that it stands for."""

    __hash__ = object.__hash__

    def __eq__(self, other: object) -> bool:
        return self is other

    def __ne__(self, other: object) -> bool:
        return self is not other

    def __reduce__(self) -> tuple[type, tuple]:
        """A function may save its cache with `pickle`. It then saves the plain value."""
        base = type(self).__bases__[1]
        return base, base.__getnewargs__(self)  # type: ignore[attr-defined]

    def __lt__(self, other: object) -> bool:
        return self <= other  # type: ignore[operator]


_STAND_INS: dict[type, type] = {
    base: type(base.__name__, (_StandIn, base), {}) for base in (str, bytes, int, float, tuple)
}


def _stand_in(value: object) -> object:
    """A value of another type stays as it is."""
    plain = value.item() if isinstance(value, np.generic) else value
    return _STAND_INS[type(plain)](plain) if type(plain) in _STAND_INS else value
