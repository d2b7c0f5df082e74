"""`HiddenKeys`: hides entries from a function, so that it makes them again as if other keys had come first."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from contextlib import suppress
from itertools import compress

import numpy as np

from procfeatures.transform.state.held_state import HeldState, are_same
from procfeatures.transform.state.rerun import Rerun


class StandIn:
    """A string, number or tuple that equals nothing else. It sorts just before the value that it stands for."""

    __hash__ = object.__hash__

    def __eq__(self, other: object) -> bool:
        return self is other

    def __ne__(self, other: object) -> bool:
        return self is not other

    def __lt__(self, other: object) -> bool:
        return self <= other  # type: ignore[operator]

    def __reduce__(self) -> tuple[type, tuple]:
        """A function may save its cache with `pickle`. It then saves the plain value."""
        base = type(self).__bases__[1]
        return base, base.__getnewargs__(self)  # type: ignore[attr-defined]


_TYPES: dict[type, type] = {base: type(base.__name__, (StandIn, base), {}) for base in (str, bytes, int, float, tuple)}


def stand_in_for(key: object) -> StandIn | None:
    """None for a key of another type, or one that cannot be hashed."""
    plain = key.item() if isinstance(key, np.generic) else key
    with suppress(KeyError, TypeError):
        hash(plain)
        return _TYPES[type(plain)](plain)
    return None


class HiddenKeys:
    """Puts stand-ins in the place of keys. `added` has the keys that the function has added to each container."""

    def __init__(self, state: HeldState, added: Mapping[int, list]) -> None:
        self._state = state
        self._added = added
        #: What the containers had at first.
        self.real = state.contents(added)
        #: The keys of `real`, or the stand-ins that first took their places.
        self._places = {number: state.keys(number) for number in added}
        self._has_hidden = False

    def hide(self, number: int, keys: Iterable[object]) -> None:
        """Hide these keys in one container, and in those that have gained the same keys, such as a cache's queue."""
        stand_ins = {key: stand_in for key in keys if (stand_in := stand_in_for(key)) is not None}
        own = set(map(id, self._added[number]))
        is_dict = isinstance(self._state.holders[number], dict)
        for other, items in self._state.contents(self._added).items():
            present, values = self._state.keys_and_values(other, items)
            if other == number or (is_dict and set(map(id, self._added[other])) == own):
                present = [_looked_up(key, stand_ins) for key in present]
                self._state.put({other: present + values})
                if not self._has_hidden:
                    self._places[other] = present
        self._has_hidden = True

    def has_lost_entries(self, number: int) -> bool:
        """Whether the function has dropped an entry of any container, or made one of this dict's a second time."""
        _, real = self._state.keys_and_values(number, self.real[number])
        _, present = self._state.keys_and_values(number, self._state.contents([number])[number])
        return not are_same(real, present[: len(real)]) or not all(all(self._are_left(at)) for at in self._places)

    def take_back(self) -> None:
        """Give the containers their real entries, but none that the function has dropped, perhaps with its file."""
        for number in self._places:
            are_left = self._are_left(number)
            self._state.put({number: list(compress(self.real[number], are_left * 2))})

    def _are_left(self, number: int) -> list[bool]:
        present = set(map(id, self._state.keys(number)))
        return [id(key) in present for key in self._places[number]]


def save_again(rerun: Rerun, state: HeldState, number: int, key: object, added: Mapping[int, list]) -> None:
    """Have the function make one entry again among its real ones, since it may save its cache after each new entry."""
    cache = state.holders[number]
    if isinstance(cache, dict) and key in cache:
        real = HiddenKeys(state, added)
        value = cache.pop(key)
        rerun()
        cache.pop(key, None)
        cache[key] = value
        real.take_back()


def _looked_up(key: object, stand_ins: Mapping[object, StandIn]) -> object:
    with suppress(TypeError):  # A list may hold values that cannot be hashed.
        return stand_ins.get(key, key)
    return key
