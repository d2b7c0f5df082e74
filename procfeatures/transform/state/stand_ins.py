"""Keys that take the place of a function's own keys during a trial."""

from __future__ import annotations

import uuid
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np


class StandIn:
    """A key that equals nothing else. It sorts just before the value that it stands for."""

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
        return base, (base(self),)


_KEYS = (str, bytes, int, float, tuple, frozenset, type(Path()))
_TYPES: dict[type, type] = {base: type(base.__name__, (StandIn, base), {}) for base in _KEYS}


@dataclass(frozen=True)
class Entry:
    """One item of a `Listing`: a name, and the record that it is part of."""

    name: object
    record: object


def stand_in_for(key: object) -> StandIn | None:
    """None for a key of another type, or one that cannot be hashed."""
    name = key.name if isinstance(key, Entry) else key
    plain = name.item() if isinstance(name, np.generic) else name
    with suppress(KeyError, TypeError):
        hash(plain)
        return _TYPES[type(plain)](plain)
    return None


def unused_key_like(key: object) -> object:
    """A key of the same kind that no row has, since the function may sort its keys or take them apart."""
    unique = uuid.uuid4()
    if isinstance(key, (int, float)):
        return -1 - unique.int % 2**31
    if isinstance(key, tuple) and key:
        return tuple(map(unused_key_like, key))
    text = f"unused {unique.hex}"
    if isinstance(key, bytes):
        return text.encode()
    return Path(text) if isinstance(key, Path) else text


def disguised(key: object, stand_in: object) -> object:
    """What to put in a container in place of `key`."""
    return replace(key, name=stand_in) if isinstance(key, Entry) else stand_in


def hashable(key: object) -> object:
    """A list may hold values that cannot be hashed or compared, such as arrays. Those go by their identity."""
    if type(key) is str:  # the usual case, of which there may be millions
        return key
    if isinstance(key, Entry):
        return hashable(key.name)
    if isinstance(key, (StandIn, np.generic, *_KEYS)):
        with suppress(TypeError):
            hash(key)
            return key
    return type(key), id(key)
