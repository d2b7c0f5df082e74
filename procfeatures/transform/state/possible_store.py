"""`PossibleStore`: limits the trials of a function that may keep records where we cannot put them back.

An entry may be a slot in such a store. A function that we sent to another slot would leave a record there, which the
slot's owner would later read. So we choose no slot ourselves if the function may read records. We have it make an entry
again, only on a sign of wrong rows, and leave taken the slots that it then gives out.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from numbers import Integral
from types import FrameType

import numpy as np

from procfeatures.hashing.opened_files import Opened
from procfeatures.transform.state.entry_places import place_reaches_outputs
from procfeatures.transform.state.growth import Growth
from procfeatures.transform.state.hidden_keys import HiddenKeys
from procfeatures.transform.state.listing import Listing
from procfeatures.transform.state.own_memory import any_is_newer, holds_a_library_s_store
from procfeatures.transform.state.plain_data import cells_of, counts_entries, leaves
from procfeatures.transform.state.profiling import profiled
from procfeatures.transform.state.rerun import Outcome, Rerun
from procfeatures.transform.state.shown_classes import ShownClasses
from procfeatures.transform.state.spare_rows import SpareRows
from procfeatures.transform.state.stand_ins import hashable


@dataclass
class PossibleStore:
    rerun: Rerun
    growth: Growth
    usual: Outcome
    #: The files that the function opens for a batch whose entries it has.
    usual_files: Opened
    shown: ShownClasses

    def suspects(self, number: int) -> bool:
        """Whether the new entry of this container looks like the number of a class, or like a row's own id."""
        holder = self.growth.state.holders[number]
        names = self._names(number)
        name = hashable(self.growth.last_key(number))
        if name not in names:  # The function has dropped it.
            return False
        if isinstance(holder, Listing) and holder.is_outdated:
            return False
        if not isinstance(holder, dict):
            is_a_set = isinstance(holder.get() if isinstance(holder, Listing) else holder, (set, frozenset))
            places = range(len(names)) if is_a_set else [names.index(name)]
            is_shown = any(self.shown.has_a_new_class(place, len(names)) for place in places)
            if not is_shown or (isinstance(holder, Listing) and not self._takes_a_stand_in(number, holder)):
                return False
            return self._is_an_index(number) or self._place_reaches_outputs(number)
        parts = list(leaves(holder[self.growth.last_key(number)]))
        numbers = {int(part) for part in parts if isinstance(part, Integral) and int(part) <= len(names) + 1}
        if any(self.shown.has_a_new_class(each, len(names)) for each in numbers):
            return True
        cells = cells_of(self.rerun.table) - {name}
        are_cells = all(hashable(part) in cells and not counts_entries(part, holder) for part in parts)
        return bool(parts) and are_cells and not self.indexes(beside=number)

    def indexes(self, beside: int) -> list[int]:
        """The other collections in which the batch may have given out slots."""
        others = self.growth.state.distinct([beside, *self.growth.to_try()])[1:]
        listings = [number for number in self.growth.listed if number != beside and number not in others]
        return list(filter(self._is_an_index, [*others, *listings]))

    @cached_property
    def may_read_records(self) -> bool:
        """False for a function that only writes its files, such as a log, and keeps all else in arrays and lists."""
        reads_its_own_files = any_is_newer(self.usual_files.read, than=self.rerun.code.given_at)
        return reads_its_own_files or holds_a_library_s_store(self.rerun.code)

    def _takes_a_stand_in(self, number: int, listing: Listing) -> bool:
        """With one, an array has the dtype `object`. The function must not fail on that after it has filled a slot."""
        if not isinstance(listing.get(), np.ndarray):
            return True
        hidden = HiddenKeys(self.growth.state, number, others=[])
        hidden.add_stand_ins(self.growth.last_key(number), len(listing), count=1)
        outcome = self.rerun()
        hidden.take_back()
        return not outcome.has_failed

    def _place_reaches_outputs(self, number: int) -> bool:
        if self.may_read_records:
            return False
        spare_rows = SpareRows(self.rerun.code.function, len(self._names(number)))
        reaches = place_reaches_outputs(self.rerun, self.growth, number, self.usual)
        spare_rows.put_back()
        return reaches

    def _is_an_index(self, number: int) -> bool:
        """Whether the collection numbers its entries, or the function asks for an entry's place in it."""
        holder = self.growth.state.holders[number]
        if isinstance(holder, dict):
            values = list(holder.values())[-2:]
            pairs = zip(leaves(values[0]), leaves(values[-1]), strict=False)
            return any(isinstance(old, Integral) and isinstance(new, Integral) and new - old == 1 for old, new in pairs)
        if isinstance(holder, Listing) and holder.numbers:
            return True
        names = set(self._names(number))
        return any(len(each) == len(names) and set(map(hashable, each)) == names for each in self._searched)

    @cached_property
    def _searched(self) -> list[list | tuple]:
        """The sequences whose method `index` the function calls. We see none while a profiler runs."""
        found: dict[int, list | tuple] = {}

        def note(frame: FrameType, event: str, called: object) -> None:
            if event == "c_call" and getattr(called, "__name__", None) == "index":
                owner = getattr(called, "__self__", None)
                if isinstance(owner, (list, tuple)):
                    found[id(owner)] = owner

        with profiled(note):
            self.rerun()
        return list(found.values())

    def _names(self, number: int) -> list[object]:
        return list(map(hashable, self.growth.state.keys(number)))
