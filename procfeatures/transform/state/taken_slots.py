"""`TakenSlots`: the slots of a store that a function fills while a trial has it make an entry again."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager

from procfeatures.hashing.files import stamp
from procfeatures.hashing.opened_files import Opened, files_opened
from procfeatures.transform.state.held_state import Contents
from procfeatures.transform.state.own_memory import held_paths
from procfeatures.transform.state.plain_data import are_alike, is_plain
from procfeatures.transform.state.possible_store import PossibleStore
from procfeatures.transform.state.spare_rows import SpareRows
from procfeatures.transform.state.stand_ins import hashable, unused_key_like


class TakenSlots:
    """`number` is the container on trial. `real` has the contents of those in which the trial may hide its key."""

    def __init__(self, store: PossibleStore, number: int, real: Contents) -> None:
        self._state = store.growth.state
        self._key = hashable(store.growth.last_key(number))
        self._indexes = store.indexes(beside=number)
        self._others = [at for at in real if at != number]
        self._real_indexes = self._state.contents(self._indexes)
        self._store = store
        self._in_the_trial = Opened()
        paths = map(os.path.abspath, held_paths(store.rerun.code))
        self._stamps = {path: stamp(path) for path in paths if path not in store.usual_files.written}
        self._spare_rows = SpareRows(store.rerun.code.function, len(self._state.keys(number)))
        #: Whether another collection has given out a slot.
        self.are_elsewhere = False
        self._sizes = {at: len(self._state.keys(at)) for at in self._others}
        self._real_values = self._values_of_the_key()

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Enter this after the key is hidden, for the call that makes it again."""
        before = self._state.contents(self._indexes)
        with files_opened(self._in_the_trial):
            yield
        for at, items in before.items():
            holder = self._state.holders[at]
            keys, slots = self._state.keys_and_values(at, items)
            if not isinstance(holder, dict):
                self.are_elsewhere |= len(self._state.keys(at)) > len(keys)
                continue
            # A dict with keys of its own has no stand-in, and so writes a new slot over an old one.
            for key, slot in zip(keys, slots, strict=True):
                if holder.get(key, slot) is not slot and not are_alike(holder[key], slot):
                    holder[unused_key_like(key)] = slot
                    self.are_elsewhere = True
        for at, value in self._values_of_the_key().items():
            was_made_again = len(self._state.keys(at)) > self._sizes[at]
            self.are_elsewhere |= was_made_again and not are_alike(value, self._real_values.get(at, value))

    def has_saved_files(self) -> bool:
        """Whether the trial has written files that a usual call does not. Native code shows only in the stamps."""
        has_new_stamps = any(stamp(path) != first for path, first in self._stamps.items())
        return has_new_stamps or not self._in_the_trial.written <= self._store.usual_files.written

    def give_back(self) -> bool:
        """Free the slots if they are only rows of a table, which may have none to spare. Return whether they were."""
        if self._store.may_read_records or self.has_saved_files() or not self._spare_rows.put_back():
            return False
        self._state.put(self._real_indexes)
        return True

    def _values_of_the_key(self) -> dict[int, object]:
        holders = {at: self._state.holders[at] for at in self._others}
        found = {at: each[self._key] for at, each in holders.items() if isinstance(each, dict) and self._key in each}
        return {at: value for at, value in found.items() if is_plain(value)}
