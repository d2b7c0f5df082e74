"""`Growth`: the entries that a batch has added to a function's state."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from itertools import chain, islice

from procfeatures.transform.state.grown_collections import GrownByAssignment, grown_in_place
from procfeatures.transform.state.held_state import HeldState, Snapshot

# A batch that adds to more containers than this is filling a table, such as one with a list of boxes for each image.
_MOST_CONTAINERS = 8


@dataclass(frozen=True)
class Growth:
    #: The state, with a listing as a further holder for each collection that needs one.
    state: HeldState
    #: The new keys of each container. One that the batch has taken from has none.
    added: dict[int, list]
    #: The new entries of each listing.
    listed: dict[int, list]
    #: The new keys of each dict of counts, which is not among `added` because every call changes it.
    counted: dict[int, list]
    #: The holders as they were before the batch.
    before: Mapping[int, Snapshot]

    def to_try(self) -> list[int]:
        """A cache that is full is left out, since it would drop an entry for each one that it makes again."""
        grown = [number for number, keys in self.added.items() if keys]
        containers = [number for number in grown if self.state.keeps_its_keys(number, self.before[number][1])]
        return containers[:_MOST_CONTAINERS] + list(self.listed)

    def for_a_trial_of(self, number: int) -> dict[int, list]:
        """The new keys of each holder that the trial must put back."""
        return self.added | {number: self.listed[number]} if number in self.listed else self.added

    def last_key(self, number: int) -> object:
        return self.for_a_trial_of(number)[number][-1]


def growth_of(
    state: HeldState, changes: Mapping[int, Snapshot], moving: Collection[int], assigned: GrownByAssignment
) -> Growth:
    """`moving` are the holders that changed again when the batch was repeated."""
    before = {number: snapshot for number, snapshot in changes.items() if number not in moving}
    shrunk: dict[int, list] = {number: [] for number, (size, _) in before.items() if state.size(number) < size}
    grown = dict(islice(chain(assigned, grown_in_place(state, before)), _MOST_CONTAINERS))
    listed = dict(enumerate(grown.values(), len(state.holders)))
    new_keys = state.added_keys({number: changes[number] for number in moving})
    counted = {number: keys for number, keys in new_keys.items() if _has_counts(state.holders[number], keys)}
    return Growth(state.extended(grown), shrunk | state.added_keys(before), listed, counted, before)


def _has_counts(holder: object, keys: list) -> bool:
    return isinstance(holder, dict) and all(isinstance(holder[key], int) for key in keys)
