"""Finds the collections that a batch has made longer, where a new entry's place may be the number of a class."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from procfeatures.transform.state.held_state import HeldState, Snapshot, Variable
from procfeatures.transform.state.listing import Listing, has_grown, marks_of, rebuilt, records_in
from procfeatures.transform.state.stand_ins import Entry

# A longer collection is a cache or a table.
_MOST_RECORDS = 5_000

#: A listing, and the entries that the batch has added to it.
Grown = tuple[Listing, list[Entry]]


def grown_in_place(state: HeldState, changes: Mapping[int, Snapshot]) -> Iterator[Grown]:
    """The dicts and lists for which the trial of their last key is not enough."""
    for number, (size, items) in changes.items():
        holder = state.holders[number]
        if not isinstance(holder, (dict, list)) or not size < len(holder) <= _MOST_RECORDS:
            continue
        listing = _of_holder(state, number)
        if isinstance(holder, dict):
            added = listing.added_since(records_in(holder)[:size])
            is_tried = listing.names_are_keys and bool(listing.numbers)
        else:
            added = listing.added_since(items or holder[:size])
            is_tried = bool(added) and added[-1].name is holder[-1]
        if added and not is_tried and state.keeps_its_keys(number, items):
            yield listing, added


class GrownByAssignment:
    """The variables that a batch has given longer collections. `replaced` has their old and new values.

    Make this before the batch is processed again, and iterate over it afterwards.
    """

    def __init__(self, state: HeldState, replaced: Mapping[Variable, tuple[Any, Any]]) -> None:
        self._state = state
        self._replaced = replaced
        grown = {name: new for name, (old, new) in replaced.items() if has_grown(old, new)}
        self._marks = {name: marks_of(new) for name, new in grown.items() if len(new) <= _MOST_RECORDS}

    def __iter__(self) -> Iterator[Grown]:
        for name, present in self._state.values(self._marks).items():
            if marks_of(present) != self._marks[name]:
                continue  # It has changed again, so it is a log or holds counts.
            listing = _of_variable(self._state, name)
            if added := listing.added_since(records_in(self._replaced[name][0])):
                yield listing, added


def _of_holder(state: HeldState, number: int) -> Listing:
    holder = state.holders[number]

    def put(records: list) -> None:
        if isinstance(holder, dict):
            records = [key for key, _ in records] + [value for _, value in records]
        state.put({number: records})

    return Listing(lambda: holder, put)


def _of_variable(state: HeldState, name: Variable) -> Listing:
    def get() -> object:
        return state.values([name]).get(name)

    real = get()

    def put(records: list) -> None:
        # If the function has given the variable something else, such as None, that stays.
        if isinstance(get(), type(real)):
            state.assign({name: rebuilt(real, records)})

    return Listing(get, put)
