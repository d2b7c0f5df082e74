"""`AddedEntries`: what a function has added to its containers, and which batches to try without a memo's entries."""

import time
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

from procfeatures.transform.state.held_state import HeldState, Snapshot

# A hit that follows a miss may be a rare duplicate, so this many runs of hits are checked before we thin them out.
_FIRST_RUNS = 32
# Checks may take this long, and then this share of the time that has passed.
_FREE_SECONDS = 1.0
_SHARE_OF_TIME = 0.02


@dataclass
class _Grown:
    entries: dict | list | deque
    #: Its size after the last batch that may have loaded a table into it, and after the latest batch.
    first_size: int
    size: int


class AddedEntries:
    """One process has one for each function, so that a run also knows the entries that the probe has added."""

    def __init__(self) -> None:
        self._grown: dict[int, _Grown] = {}
        #: The ids of the dicts in which a trial has seen the function make an entry again, and in the same way.
        self._memos: set[int] = set()
        self._hits_in_a_row = 0
        self._runs = 0
        self._started = time.monotonic()
        self._seconds_in_checks = 0.0

    def note(self, state: HeldState, changes: Mapping[int, Snapshot], rows: int) -> None:
        for number, (before, _) in changes.items():
            holder = state.holders[number]
            size = state.size(number)
            if isinstance(holder, (dict, list, deque)) and size > before:
                grown = self._grown.setdefault(id(holder), _Grown(holder, size, size))
                # Many entries that come with a note elsewhere are a table. So may those that other code has added.
                if grown.size != before or (len(changes) > 1 and size - before > rows):
                    grown.first_size = size
                grown.size = size

    def note_memo(self, holder: object, is_memo: bool) -> None:
        if is_memo and isinstance(holder, dict):
            self._memos.add(id(holder))
        else:
            self._memos.discard(id(holder))

    def is_due(self, state: HeldState, changes: Mapping[int, Snapshot], rows: int) -> bool:
        """Whether to try this batch without the memos' entries. It is a hit unless each has gained one for each row."""
        if not self._memos:
            return False
        gained = {id(state.holders[number]): state.size(number) - before for number, (before, _) in changes.items()}
        is_hit = any(gained.get(memo) != rows for memo in self._memos)
        self._hits_in_a_row = self._hits_in_a_row + 1 if is_hit else 0
        self._runs += self._hits_in_a_row == 1
        is_due = _is_power_of_two(self._hits_in_a_row) and (self._runs <= _FIRST_RUNS or _is_power_of_two(self._runs))
        return is_due and self._seconds_in_checks < _FREE_SECONDS + _SHARE_OF_TIME * (time.monotonic() - self._started)

    @contextmanager
    def timing_a_check(self) -> Iterator[None]:
        began = time.monotonic()
        yield
        self._seconds_in_checks += time.monotonic() - began

    def memos(self, state: HeldState) -> list[int]:
        return [number for number, holder in enumerate(state.holders) if id(holder) in self._memos]

    def keys(self, state: HeldState) -> dict[int, list]:
        """For each container, by its number among the holders: the keys that the function has added, but no table's."""
        found = enumerate(self._grown.get(id(holder)) for holder in state.holders)
        return {number: list(grown.entries)[grown.first_size : grown.size] for number, grown in found if grown}


def _is_power_of_two(number: int) -> bool:
    return number.bit_count() == 1
