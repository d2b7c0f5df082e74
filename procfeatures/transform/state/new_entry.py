"""`NewEntry`: tries whether a new entry depends on the entries before it, as the number of a class does."""

from __future__ import annotations

from collections.abc import ItemsView, Mapping
from contextlib import nullcontext

from procfeatures.transform.state.held_state import Contents, HeldState
from procfeatures.transform.state.hidden_keys import HiddenKeys
from procfeatures.transform.state.listing import Listing
from procfeatures.transform.state.plain_data import are_alike, counts_entries, is_empty, is_plain
from procfeatures.transform.state.possible_store import PossibleStore
from procfeatures.transform.state.rerun import Outcome, Rerun, always_differ
from procfeatures.transform.state.spare_rows import SpareRows
from procfeatures.transform.state.stand_ins import hashable, stand_in_for, unused_key_like

_MISSING = object()


class NewEntry:
    """The last entry that a batch has added to one container. `added` has the keys that it has added to each.

    A container that the batch has taken from, such as a list of free places, is in `added` with no keys.
    """

    def __init__(self, rerun: Rerun, state: HeldState, number: int, added: Mapping[int, list]) -> None:
        self._rerun = rerun
        self._state = state
        self._number = number
        self._holder = state.holders[number]
        self._added = added
        self._key = added[number][-1]
        self._hidden = HiddenKeys(state, number, added)
        #: Whether the function makes the entry when it lacks it, and in the same way whatever else the dict holds.
        self.is_memo = False
        #: Whether its keys are also in a collection that only this trial can hide them in, and put back.
        self.needs_a_listing = self._hidden.includes_a_listing

    def may_reach(self) -> bool:
        """Whether the outputs may hold the entry's value. If it only notes a load, that must not be repeated."""
        if stand_in_for(self._key) is None or self._value() is _MISSING:
            return False
        if not isinstance(self._holder, dict):
            return True
        value = self._value()
        if value is None or isinstance(value, bool) or not is_plain(value):
            return False
        # A load adds more entries elsewhere than to its note, but so does a memo of words beside a few classes.
        has_most = len(self._added[self._number]) == max(map(len, self._added.values()))
        return has_most or counts_entries(value, self._holder)

    def depends_on_others(self, usual: Outcome, store: PossibleStore | None) -> bool:
        """Whether the entry gets another value each time that it is made again, and the outputs change with it."""
        indexes = self._state.contents([] if store is None else store.indexes(beside=self._number))
        spare_rows = None if store is None else SpareRows(self._rerun, len(self._state.keys(self._number)))
        first = self._value()
        with nullcontext() if spare_rows is None else spare_rows.noting_files():
            second = self._made_again(seed=0)
        if second is _MISSING:
            is_half_made = self._value() is not _MISSING
            self._hidden.take_back()
            if is_half_made:
                self._save_again()
            return False
        is_same = are_alike(first, second)
        if not is_same:
            after_one = self._state.contents(self._hidden.real)
            third = self._made_again(seed=1)
            if third is _MISSING:  # There may be room for only one more, as in a one-hot vector.
                self._state.put(after_one)
            # A table that is loaded only once now lacks the entry, which then gets the same default each time.
            if not are_alike(second, third):
                return self._other_value_reaches_outputs(usual, spare_rows)
        if spare_rows is not None and self._has_taken_another_slot(indexes) and not spare_rows.put_back():
            self._keep_slots(indexes)
        else:
            self.is_memo = is_same or not is_empty(second)
            self._hidden.take_back()
            self._save_again()
        return False

    def _other_value_reaches_outputs(self, usual: Outcome, spare_rows: SpareRows | None) -> bool:
        """Only a function that may have a store has `spare_rows`."""
        if self._hidden.has_lost_entries():
            return False  # A full cache has given the place of another entry to this one, so there is no way back.
        altered = self._state.contents(self._hidden.real)

        def pair() -> tuple[Outcome, Outcome]:
            self._state.put(self._hidden.real)
            with_real_value = self._rerun()
            self._state.put(altered)
            return with_real_value, self._rerun()

        differs = bool(usual.differences(self._rerun())) and always_differ(pair)
        if spare_rows is not None and not (spare_rows.put_back() or differs):
            self._hidden.keep_stand_ins()  # The function has given out more slots, which no later entry must get.
        else:
            self._state.put(self._hidden.real)
            self._save_again()
        return differs

    def _has_taken_another_slot(self, indexes: Contents) -> bool:
        """Whether making the entry again has changed one of these collections, or the key's value in another dict."""
        for at, items in self._hidden.real.items():
            holder = self._state.holders[at]
            if at != self._number and isinstance(holder, dict):
                old = dict(zip(*self._state.keys_and_values(at, items), strict=True)).get(self._key, _MISSING)
                new = holder.get(self._key, old)
                if len(holder) > len(items) // 2 and is_plain(old) and is_plain(new) and not are_alike(old, new):
                    return True
        return any(list(map(hashable, items)) != list(map(hashable, indexes[at])) for at, items in self._now(indexes))

    def _keep_slots(self, indexes: Contents) -> None:
        """A dict that has other keys has no stand-in, so it gets an entry for the slot that it has replaced."""
        self._hidden.keep_stand_ins()
        for at, items in self._now(indexes):
            holder = self._state.holders[at]
            if isinstance(holder, dict) and len(items) == len(indexes[at]):
                for key, old in zip(*self._state.keys_and_values(at, indexes[at]), strict=True):
                    if holder.get(key, old) is not old:
                        holder[unused_key_like(key)] = old

    def _now(self, earlier: Contents) -> ItemsView[int, list]:
        return self._state.contents(earlier).items()

    def _save_again(self) -> None:
        if isinstance(self._holder, dict) and self._key in self._holder:
            HiddenKeys(self._state, self._number, self._added).make_again(self._rerun, self._key)

    def _made_again(self, seed: int) -> object:
        """The entry's new value. If the call fails, the entry may be half made, and counts as missing."""
        self._hidden.hide([self._key])
        return _MISSING if self._rerun(seed).has_failed else self._value()

    def _value(self) -> object:
        """A dict's value for the key. In a list it is the key's place, and in a set the number of members."""
        if isinstance(self._holder, dict):
            return self._holder.get(self._key, _MISSING)
        keys = self._state.keys(self._number)
        wanted = {hashable(self._key)}
        place = next((at for at in reversed(range(len(keys))) if hashable(keys[at]) in wanted), _MISSING)
        collection = self._holder.get() if isinstance(self._holder, Listing) else self._holder
        return len(keys) if isinstance(collection, (set, frozenset)) and place is not _MISSING else place
