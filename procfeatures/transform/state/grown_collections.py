"""Finds the collections that a batch has made longer, where a new entry's place may be the number of a class."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from procfeatures.transform.state.held_state import HeldState, Snapshot, Variable
from procfeatures.transform.state.listing import Listing, has_grown, rebuilt, records_in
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
            is_tried = listing.name == 0 and bool(listing.numbers)
        else:
            added = listing.added_since(items or holder[:size])
            is_tried = bool(added) and added[-1].name is holder[-1]
        if added and not is_tried and state.keeps_its_keys(number, items):
            yield listing, added


def grown_by_assignment(state: HeldState, replaced: Mapping[Variable, tuple[object, object]]) -> Iterator[Grown]:
    """`replaced` has the old and new values of variables. One that has grown again since then is a log."""
    for name, present in state.values(replaced).items():
        old, new = replaced[name]
        if has_grown(old, present) and len(records_in(present)) == len(records_in(new)) <= _MOST_RECORDS:
            listing = _of_variable(state, name)
            if added := listing.added_since(records_in(old)):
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
