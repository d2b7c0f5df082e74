"""`AddedEntries`: what a function has added to its dicts and lists, and which batches to try without those entries."""

import math
import time
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

from procfeatures.hashing.function_state import HeldState, Snapshot

# A hit that follows a miss may be a rare duplicate, so this many of those are checked before we thin them out.
_FIRST_CHECKED = 32
# Checks may take this long, and then this share of the time that has passed.
_FREE_SECONDS = 1.0
_SHARE_OF_TIME = 0.02


@dataclass
class _Grown:
    entries: dict | list | set | deque
    #: Its size before the function's first entry, and after the function's latest call.
    first_size: int
    size: int
    #: A container that only one call has added to holds settings or a table, and is left alone.
    has_grown_again: bool = False


class AddedEntries:
    """One process has one for each function, so that a run also knows the entries that the probe has added.

    A batch is a hit if it may have found an earlier entry in one of the dicts: it did not add exactly one for each row.
    """

    def __init__(self) -> None:
        self._by_id: dict[int, _Grown] = {}
        self._only_adds = True
        self._hits = 0
        self._hits_after_a_miss = 0
        self._was_hit = False
        self._started = time.monotonic()
        self._seconds_in_checks = 0.0

    def note(self, state: HeldState, changes: Mapping[int, Snapshot], rows: int) -> bool:
        """Note what a batch has changed, and say whether to process it again without the earlier entries."""
        was_hit = self._was_hit
        self._was_hit = self._only_adds and self._is_hit(state, changes, rows)
        if not self._was_hit:
            return False
        self._hits += 1
        is_due = self._hits > 1 and _is_power_of_two(self._hits)
        if not was_hit:
            self._hits_after_a_miss += 1
            is_due |= self._hits_after_a_miss <= _FIRST_CHECKED or _is_power_of_two(self._hits_after_a_miss)
        return is_due and self._seconds_in_checks < _FREE_SECONDS + _SHARE_OF_TIME * (time.monotonic() - self._started)

    @contextmanager
    def timing_a_check(self) -> Iterator[None]:
        began = time.monotonic()
        yield
        self._seconds_in_checks += time.monotonic() - began

    def first_sizes(self, state: HeldState) -> dict[int, int]:
        """For each growing container, by its number among the holders: its size before the function's first entry."""
        found = enumerate(self._by_id.get(id(holder)) for holder in state.holders)
        return {number: grown.first_size for number, grown in found if grown and grown.has_grown_again}

    def _is_hit(self, state: HeldState, changes: Mapping[int, Snapshot], rows: int) -> bool:
        new = {}
        for number, (size, _) in changes.items():
            holder = state.holders[number]
            # A variable may describe something that we cannot put back, such as the position in a video, which a trial
            # would move on. And many entries that come with a note elsewhere are a table, which a trial would lack.
            most = size + rows if len(changes) > 1 else math.inf
            if not (isinstance(holder, (dict, list, set, deque)) and size < len(holder) <= most):
                self._only_adds = False
                return False
            new[id(holder)] = _Grown(holder, size, len(holder))
        is_hit = False
        for key, grown in list(self._by_id.items()):
            if (new[key].first_size if key in new else len(grown.entries)) != grown.size:
                self._by_id.pop(key, None)  # Other code has changed it, so we cannot tell whose the entries are.
                continue
            added = len(grown.entries) - grown.size
            grown.has_grown_again |= added > 0
            grown.size = len(grown.entries)
            is_hit |= isinstance(grown.entries, dict) and grown.has_grown_again and added != rows
        for key in new.keys() - self._by_id.keys():
            grown = self._by_id[key] = new[key]
            if grown.size - grown.first_size > rows:  # So many first entries may be a table too.
                grown.first_size = grown.size
        return is_hit


def _is_power_of_two(number: int) -> bool:
    return number.bit_count() == 1
