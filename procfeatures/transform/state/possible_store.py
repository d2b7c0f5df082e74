"""`PossibleStore`: chooses the entries to try in a function that may keep records where we cannot put them back.

An entry may be a slot in such a store. If a trial sent the function to a free slot and was then taken back, a later
entry would read the trial's record. So we first exchange the new entry with the one before it, which touches no free
slot, and go on only if a column of classes follows that exchange.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from numbers import Integral

from procfeatures.transform.state.entry_places import place_reaches_outputs
from procfeatures.transform.state.growth import Growth
from procfeatures.transform.state.listing import Listing
from procfeatures.transform.state.plain_data import cells_of, counts_entries, leaves
from procfeatures.transform.state.rerun import Outcome, Rerun
from procfeatures.transform.state.shown_classes import ShownClasses, has_become_the_class_before, numbers_of
from procfeatures.transform.state.stand_ins import disguised, hashable


class OutOfStep(Exception):
    """A trial has had an effect that can be neither taken back nor kept, so the function's rows may now be wrong."""


@dataclass
class PossibleStore:
    rerun: Rerun
    growth: Growth
    usual: Outcome
    shown: ShownClasses

    def suspects(self, number: int) -> bool:
        """Whether the new entry of this container looks like the number of a class, or like a row's own id."""
        if self._holds_a_cell(number):
            return True
        entries = len(self.growth.state.keys(number))
        sightings = [each for value in self._numbers(number) for each in self.shown.sightings(value, entries)]
        if not sightings or entries == 1:  # A first entry has none to be exchanged with.
            return bool(sightings)
        usual = numbers_of(self.rerun.outputs)
        with self._exchanged(number) as exchanged:
            found = numbers_of(self.rerun.outputs)
            keeps_its_order = self._names(number) == exchanged
        if not keeps_its_order:  # It is a set or is sorted on every call, so its places are no slots.
            return not self._is_a_dict(number) and place_reaches_outputs(self.rerun, self.growth, number, self.usual)
        known = [(field, value) for field, value in sightings if field in usual and field in found]
        return any(has_become_the_class_before(value, usual[field], found[field]) for field, value in known)

    def lists_of_slots(self, beside: int) -> list[int]:
        """The other collections in which the place of the new entry affects the outputs."""
        found = []
        for number in self.growth.to_try():
            if number != beside and not self._is_a_dict(number) and self._place(number):
                with self._exchanged(number):
                    outcome = self.rerun()
                if outcome.has_failed or outcome.differences(self.usual):
                    found.append(number)
        return found

    def _holds_a_cell(self, number: int) -> bool:
        """Whether it is like `seen.setdefault(text, row_id)`. Making it again must not add to other collections."""
        state = self.growth.state
        holder = state.holders[number]
        if not isinstance(holder, dict) or len(state.distinct(self.growth.to_try())) > 1:
            return False
        key = self.growth.last_key(number)
        parts = list(leaves(holder.get(key)))
        cells = cells_of(self.rerun.table) - {key}
        return bool(parts) and all(hashable(part) in cells and not counts_entries(part, holder) for part in parts)

    def _numbers(self, number: int) -> set[int]:
        """What may be the new entry's class: its place, or in a dict a value that is one more than the entry before."""
        place = self._place(number)
        holder = self.growth.state.holders[number]
        if not isinstance(holder, dict):
            is_a_set = isinstance(holder.get() if isinstance(holder, Listing) else holder, (set, frozenset))
            return (set(range(len(self._names(number)))) if is_a_set else {place}) - {0}
        values = list(holder.values())
        if len(values) == 1:
            return set(_whole_numbers(values[0])) - {0}
        pairs = zip(_whole_numbers(values[place - 1]), _whole_numbers(values[place]), strict=False) if place else ()
        return {new for old, new in pairs if new == old + 1}

    @contextmanager
    def _exchanged(self, number: int) -> Iterator[list[object]]:
        """Exchange the places or the numbers of the new entry and the one before it. This yields their new order."""
        state = self.growth.state
        holder = state.holders[number]
        real = state.contents([number])
        keys, values = state.keys_and_values(number, list(real[number]))
        place = self._place(number)
        earlier = keys[place - 1]
        new = keys[place]
        if isinstance(holder, Listing) and holder.numbers:
            keys[place - 1] = disguised(earlier, new.name)
            keys[place] = disguised(new, earlier.name)
        else:
            keys[place - 1] = new
            keys[place] = earlier
        state.put({number: keys + values})
        yield list(map(hashable, keys))
        if len(state.keys(number)) != len(keys):
            raise OutOfStep
        state.put(real)

    def _is_a_dict(self, number: int) -> bool:
        return isinstance(self.growth.state.holders[number], dict)

    def _names(self, number: int) -> list[object]:
        return list(map(hashable, self.growth.state.keys(number)))

    def _place(self, number: int) -> int:
        """The new entry's place, or 0 if the function has dropped it."""
        names = self._names(number)
        name = hashable(self.growth.last_key(number))
        return names.index(name) if name in names else 0


def _whole_numbers(value: object) -> list[int]:
    return [int(leaf) for leaf in leaves(value) if isinstance(leaf, Integral)]
