"""`NewEntry`: tries whether a new entry depends on the entries before it, as the number of a class does."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import nullcontext

from procfeatures.transform.state.held_state import HeldState
from procfeatures.transform.state.hidden_keys import HiddenKeys
from procfeatures.transform.state.listing import Listing
from procfeatures.transform.state.plain_data import are_alike, counts_entries, is_empty, is_plain
from procfeatures.transform.state.possible_store import PossibleStore
from procfeatures.transform.state.rerun import Outcome, Rerun, always_differ
from procfeatures.transform.state.stand_ins import hashable, stand_in_for
from procfeatures.transform.state.taken_slots import TakenSlots

_MISSING = object()


class NewEntry:
    """The last entry that a batch has added to one container. `added` has the keys that it has added to each.

    A container that the batch has taken from, such as a list of free places, is in `added` with no keys.
    """

    def __init__(self, rerun: Rerun, state: HeldState, number: int, added: Mapping[int, list]) -> None:
        self._rerun = rerun
        self._state = state
        self._number = number
        self.holder = state.holders[number]
        self._added = added
        self._key = added[number][-1]
        self._hidden = HiddenKeys(state, number, added)
        #: The outcome of each call that has made the entry again.
        self._outcomes: list[Outcome] = []
        #: Whether the function makes the entry when it lacks it, and in the same way whatever else the dict holds.
        self.is_memo = False
        #: Whether its keys are also in a collection that only this trial can hide them in, and put back.
        self.needs_a_listing = self._hidden.includes_a_listing

    def may_reach(self) -> bool:
        """Whether the outputs may hold the entry's value. If it only notes a load, that must not be repeated."""
        if stand_in_for(self._key) is None or self._value() is _MISSING:
            return False
        if not isinstance(self.holder, dict):
            return True
        value = self._value()
        if value is None or isinstance(value, bool) or not is_plain(value):
            return False
        # A load adds more entries elsewhere than to its note, but so does a memo of words beside a few classes.
        has_most = len(self._added[self._number]) == max(map(len, self._added.values()))
        return has_most or counts_entries(value, self.holder)

    def depends_on_others(self, usual: Outcome, store: PossibleStore | None) -> bool:
        """Whether the entry gets another value each time that it is made again, and the outputs change with it."""
        slots = None if store is None else TakenSlots(store, self._number, self._hidden.real)
        first = self._value()
        second = self._made_again(slots, seed=0)
        if second is _MISSING:
            is_half_made = self._value() is not _MISSING
            self._hidden.take_back()
            if is_half_made:
                self._save_again()
            return False
        is_same = are_alike(first, second)
        if not is_same:
            after_one = self._state.contents(self._hidden.real)
            third = self._made_again(slots, seed=1)
            if third is _MISSING:  # There may be room for only one more, as in a one-hot vector.
                self._state.put(after_one)
            # A table that is loaded only once now lacks the entry, which then gets the same default each time.
            if not are_alike(second, third):
                return self._other_value_reaches_outputs(usual, slots) and not self._has_read_empty_slots()
        if slots is not None and slots.are_elsewhere:
            self._end_with_slots(slots)
        else:
            self.is_memo = is_same or not is_empty(second)
            self._hidden.take_back()
            self._save_again()
        return False

    def _other_value_reaches_outputs(self, usual: Outcome, slots: TakenSlots | None) -> bool:
        if self._hidden.has_lost_entries():
            return False  # A full cache has given the place of another entry to this one, so there is no way back.
        altered = self._state.contents(self._hidden.real)

        def pair() -> tuple[Outcome, Outcome]:
            self._state.put(self._hidden.real)
            with_real_value = self._rerun()
            self._state.put(altered)
            return with_real_value, self._rerun()

        differs = bool(usual.differences(self._rerun())) and always_differ(pair)
        if slots is None or differs:
            self._state.put(self._hidden.real)
            self._save_again()
        else:
            self._end_with_slots(slots)
        return differs

    def _has_read_empty_slots(self) -> bool:
        """A place in a list may only say where the entry's data are. All places past the last are equally empty."""
        second, third = self._outcomes
        return not isinstance(self.holder, dict) and not third.has_failed and not second.differences(third)

    def _end_with_slots(self, slots: TakenSlots) -> None:
        """Slots of a store that cannot be given back stay taken, so that no later entry gets them."""
        if slots.give_back():
            self._state.put(self._hidden.real)
        elif self._hidden.includes_keys_of_a_dict:  # In a list, the stand-ins serve as copies of the real name.
            # The function may have saved its index with the stand-ins, and may save it only for a new entry.
            must_save_again = slots.has_saved_files()
            if must_save_again:
                self._hidden.hide([self._key])
            self._hidden.rename_stand_ins()
            if must_save_again:
                with slots.watching():
                    self._rerun()

    def _save_again(self) -> None:
        if isinstance(self.holder, dict) and self._key in self.holder:
            HiddenKeys(self._state, self._number, self._added).make_again(self._rerun, self._key)

    def _made_again(self, slots: TakenSlots | None, seed: int) -> object:
        """The entry's new value. If the call fails, the entry may be half made, and counts as missing."""
        self._hidden.hide([self._key])
        with nullcontext() if slots is None else slots.watching():
            outcome = self._rerun(seed)
        self._outcomes.append(outcome)
        return _MISSING if outcome.has_failed else self._value()

    def _value(self) -> object:
        """A dict's value for the key. In a list it is the key's place, and in a set the number of members."""
        if isinstance(self.holder, dict):
            return self.holder.get(self._key, _MISSING)
        keys = self._state.keys(self._number)
        wanted = {hashable(self._key)}
        place = next((at for at in reversed(range(len(keys))) if hashable(keys[at]) in wanted), _MISSING)
        collection = self.holder.get() if isinstance(self.holder, Listing) else self.holder
        return len(keys) if isinstance(collection, (set, frozenset)) and place is not _MISSING else place
