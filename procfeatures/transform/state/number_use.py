"""Finds what a function does with a new entry's number, without having it make the entry again.

The number may be a place in a store that only grows, such as a file, a database or a model's embeddings. Making the
entry again would add a record there that we cannot take back, and every later entry would then read the wrong one.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from enum import Enum, auto
from itertools import islice, pairwise
from numbers import Integral
from operator import setitem

from procfeatures.transform.state.held_state import HeldState
from procfeatures.transform.state.hidden_keys import HiddenKeys
from procfeatures.transform.state.listing import MOST_FIELDS, fields_of, with_fields
from procfeatures.transform.state.rerun import FAILED, Outcome, Rerun
from procfeatures.transform.state.stand_ins import hashable, stand_in_for
from procfeatures.transform.state.watched_number import WatchedNumber

# A field of a dict's values numbers them if it has risen over this many of the last.
_LAST_VALUES = 8


class Use(Enum):
    #: The entry has no number.
    UNKNOWN = auto()
    #: The outputs do not depend on the number.
    NONE = auto()
    #: The number says where in a store the entry's data are.
    PLACE = auto()
    #: The outputs may hold the number itself.
    VALUE = auto()


class NumberTrial:
    """Gives the last entry of a container other numbers. `added` has the keys that a batch added to each container."""

    def __init__(self, rerun: Rerun, state: HeldState, number: int, added: Mapping[int, list]) -> None:
        self._rerun = rerun
        self._state = state
        self._number = number
        self._holder = state.holders[number]
        self._added = added
        self._key = added[number][-1]
        #: Whether another list had to grow for a higher number.
        self._is_place_in_a_list = False

    def use(self, usual: Outcome) -> Use:
        if stand_in_for(self._key) is None:
            return Use.UNKNOWN
        use = self._in_a_dict(self._holder, usual) if isinstance(self._holder, dict) else self._in_a_list(usual)
        return Use.PLACE if use is Use.NONE and self._is_place_in_a_list else use

    def _in_a_list(self, usual: Outcome) -> Use:
        """The number is the entry's position. A set and a listing count as lists."""
        following = self._moved_past_the_end(1)
        if following.has_failed:
            return Use.PLACE
        if not _differ(following, usual):
            return Use.NONE
        # All places past the end of a store are equally empty.
        return Use.VALUE if _differ(following, self._moved_past_the_end(2)) else Use.PLACE

    def _in_a_dict(self, holder: dict, usual: Outcome) -> Use:
        """Only higher numbers are tried, since the function may write to a place, and the lower ones are in use."""
        steps = _steps(holder) if self._key in holder else {}
        numbers = {field: value for field, value in fields_of(holder.get(self._key)).items() if field in steps}
        if not numbers:
            return Use.UNKNOWN

        def raised_by(places: int) -> Outcome:
            return self._with_fields(holder, {at: numbers[at] + places * steps[at] for at in numbers}, places)

        following = raised_by(1)
        if following.has_failed:
            return Use.PLACE
        has_effect = _differ(following, usual)
        if has_effect and _differ(following, raised_by(2)):
            return Use.VALUE
        watched = {field: WatchedNumber(value) for field, value in numbers.items()}
        self._with_fields(holder, watched, 0)
        if any(number.was_found_equal for number in watched.values()):
            return Use.VALUE  # It is a row's id, say, by which the function tells that row from its duplicates.
        if has_effect:
            return Use.PLACE
        if not any(number.was_examined for number in watched.values()):
            return Use.NONE
        # The function may have filled the next place, as in `if slot == len(store): store.append(...)`, so we take it.
        if not self._is_place_in_a_list and counts_entries(holder.get(self._key), holder):
            holder[stand_in_for(self._key)] = holder[self._key] + 1
        return Use.PLACE

    def _with_fields(self, holder: dict, fields: Mapping[object, object], places: int) -> Outcome:
        if self._key not in holder:  # The function has dropped it in an earlier call.
            return FAILED
        value = holder[self._key]
        return self._outcome(lambda _: setitem(holder, self._key, with_fields(value, fields)), value, places)

    def _moved_past_the_end(self, places: int) -> Outcome:
        names = list(map(hashable, self._state.keys(self._number)))
        if hashable(self._key) not in names:
            return self._rerun()
        later = names[::-1].index(hashable(self._key))
        at = len(names) - 1 - later
        count = places if isinstance(self._holder, set) else later + places
        return self._outcome(lambda hidden: hidden.add_stand_ins(self._key, at, count), at, places)

    def _outcome(self, edit: Callable[[HiddenKeys], None], value: object, places: int) -> Outcome:
        """The outcome after `edit`, which moves the number `value` up by some `places`."""
        others = self._state.distinct([self._number, *self._added])[1:]
        lists = [other for number in others if isinstance(other := self._state.holders[number], list)]
        items = sum(map(len, lists))
        for may_extend in (False, True):
            hidden = HiddenKeys(self._state, self._number, self._added)
            try:
                edit(hidden)
                for number in others if may_extend else ():
                    _extend(self._state.holders[number], self._added[number], value, places)
                outcome = self._rerun()
                self._is_place_in_a_list |= sum(map(len, lists)) > items
            finally:
                hidden.take_back()
            if not (outcome.has_failed and others):
                break
        return outcome


def _extend(other: object, added: list, value: object, places: int) -> None:
    """Give more places to a container that grew with the one on trial, such as the counts of numbered classes."""
    if isinstance(other, list) and added:
        other.extend(other[-1:] * places)
    elif isinstance(other, dict) and isinstance(value, int) and value in added and value in other:
        other.update({value + more: other[value] for more in range(1, places + 1)})


def _differ(first: Outcome, second: Outcome) -> bool:
    return first.has_failed != second.has_failed or bool(first.differences(second))


def _steps(holder: dict) -> dict[object, int]:
    """For each field of the values that numbers them: its last step. A value that is a number has one field."""
    records = list(map(fields_of, islice(reversed(holder.values()), _LAST_VALUES)))
    steps = {}
    for field in islice(records[0], MOST_FIELDS):
        column = [record.get(field) for record in records]
        numbers = [int(each) for each in column if isinstance(each, Integral) and not isinstance(each, bool)]
        if len(numbers) == len(column) and all(later > earlier for later, earlier in pairwise(numbers)):
            steps[field] = numbers[0] - numbers[1] if len(numbers) > 1 else 1
    return steps


def counts_entries(value: object, holder: dict) -> bool:
    return isinstance(value, Integral) and abs(int(value) - len(holder)) <= 1
