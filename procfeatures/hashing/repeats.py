"""Repeating a trial, to tell a real difference from the draws of a generator that we cannot seed."""

import time
from collections.abc import Callable, Iterator

from procfeatures.hashing.equality import same_bits

_FEWEST = 3
_MOST = 200
_SECONDS = 2.0


def repeats() -> Iterator[int]:
    """Count as many rounds as fit in a few seconds. A quick trial has few rows, so it needs more to rule out luck."""
    deadline = time.monotonic() + _SECONDS
    for number in range(_MOST):
        if number >= _FEWEST and time.monotonic() > deadline:
            return
        yield number


def always_gives(make: Callable[[], object], value: object) -> bool:
    return all(same_bits(value, make()) for _ in repeats())
