"""Taking back what a trial appends to a function's lists, of which it may hold too many to watch on each call."""

import gc
import operator
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import compress

_LEVELS = 2
_MOST_ITEMS = 2_000_000


class HeldLists:
    """The lists among `values` and up to two levels inside them, such as one list of boxes for each image."""

    def __init__(self, values: Iterable[object]) -> None:
        level = found = _containers(values)
        for _ in range(_LEVELS):
            if sum(map(len, level)) <= _MOST_ITEMS:
                # The collector lists the items many times faster than a loop, and does not track numbers or strings.
                level = _containers(filter(gc.is_tracked, gc.get_referents(*level)))
                found = found + level
        self._lists = [each for each in found if isinstance(each, list)]
        self._lengths = list(map(len, self._lists))

    def grown(self) -> set[int]:
        """The ids of the lists that have become longer."""
        return {id(items) for items, _ in self._longer()}

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        try:
            yield
        finally:
            for items, length in self._longer():
                del items[length:]

    def _longer(self) -> list[tuple[list, int]]:
        is_longer = map(operator.gt, map(len, self._lists), self._lengths)
        return list(compress(zip(self._lists, self._lengths, strict=True), is_longer))


def _containers(values: Iterable[object]) -> list[dict | list | tuple]:
    return [value for value in values if isinstance(value, (dict, list, tuple))]
