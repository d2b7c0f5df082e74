"""The trials of a batch that has changed a function's state."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from itertools import chain, islice

import pyarrow as pa

from procfeatures.transform.base import Outputs
from procfeatures.transform.state.entry_places import place_reaches_outputs
from procfeatures.transform.state.first_occurrences import changed_by_state, keys_reach_outputs
from procfeatures.transform.state.grown_collections import GrownByAssignment, grown_in_place
from procfeatures.transform.state.held_state import HeldState, Snapshot, are_same
from procfeatures.transform.state.new_entry import NewEntry
from procfeatures.transform.state.own_memory import own_memory
from procfeatures.transform.state.rerun import Outcome, Rerun, always_differ, outcome_of
from procfeatures.transform.state.variable_trials import changes_earlier_outputs, moves_on
from procfeatures.transform.state.visible_entries import VisibleEntries

# A batch that adds to more containers than this is filling a table, such as one with a list of boxes for each image.
_MOST_CONTAINERS = 8


@dataclass(frozen=True)
class _Growth:
    """What a batch has added to a function's state."""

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


def changes_reach_outputs(
    rerun: Rerun, outputs: Outputs, state: HeldState, changes: Mapping[int, Snapshot], previous: pa.Table | None
) -> bool:
    """Whether what a batch has just changed can reach the outputs. Memos, counters and logs pass.

    `outputs` are the batch's own, and `changes` are the holders as they were before it. `previous` is the batch before,
    if it is known.
    """
    after = state.contents(changes)
    replaced = state.replaced({number: items for number, (_, items) in changes.items()})
    assigned = GrownByAssignment(state, replaced)
    first = outcome_of(lambda: outputs)
    usual = rerun()
    if usual.has_failed:
        return False
    moving = {
        number: after[number] for number, now in state.contents(after).items() if not are_same(after[number], now)
    }
    if moving and moves_on(rerun, state, usual, moving):
        return True
    growth = _growth(state, changes, moving, assigned)
    if growth.to_try() or growth.counted:
        memory = own_memory(rerun)
        if memory is None:
            visible = VisibleEntries(rerun, outputs, previous)
            shown = [at for at in growth.to_try() if visible.shows(growth.state, at, growth.for_a_trial_of(at)[at][-1])]
            if _new_entries_reach(rerun, growth, first, usual, only=shown):
                return True
        else:
            with memory.put_back():
                if _new_entries_reach(rerun, growth, first, usual):
                    return True
    return previous is not None and changes_earlier_outputs(replace(rerun, table=previous), state, replaced)


def _growth(
    state: HeldState, changes: Mapping[int, Snapshot], moving: Collection[int], assigned: GrownByAssignment
) -> _Growth:
    """`moving` are the holders that changed again when the batch was repeated."""
    before = {number: snapshot for number, snapshot in changes.items() if number not in moving}
    shrunk: dict[int, list] = {number: [] for number, (size, _) in before.items() if state.size(number) < size}
    grown = dict(islice(chain(assigned, grown_in_place(state, before)), _MOST_CONTAINERS))
    listed = dict(enumerate(grown.values(), len(state.holders)))
    new_keys = state.added_keys({number: changes[number] for number in moving})
    counted = {number: keys for number, keys in new_keys.items() if _has_counts(state.holders[number], keys)}
    return _Growth(state.extended(grown), shrunk | state.added_keys(before), listed, counted, before)


def _has_counts(holder: object, keys: list) -> bool:
    return isinstance(holder, dict) and all(isinstance(holder[key], int) for key in keys)


def _new_entries_reach(
    rerun: Rerun, growth: _Growth, first: Outcome, usual: Outcome, only: Collection[int] | None = None
) -> bool:
    """`first` is the outcome of the call that made the entries, and `usual` that of a call that found them.

    For a function that may have a store, `only` are the containers whose entries look like a cause of wrong rows.
    """
    has_made_again = False
    # Whatever their values are, the function may ask whether these have a key.
    markers = {number: growth.for_a_trial_of(number) | {number: keys} for number, keys in growth.counted.items()}
    for number in growth.to_try():
        markers[number] = growth.for_a_trial_of(number)
        if only is not None and number not in only:
            continue
        is_a_dict = isinstance(growth.state.holders[number], dict)
        if not (is_a_dict or place_reaches_outputs(rerun, growth.state, number, markers[number], usual)):
            continue
        entry = NewEntry(rerun, growth.state, number, markers[number])
        if not entry.may_reach():
            continue
        has_made_again = True
        if entry.depends_on_others(usual, may_have_a_store=only is not None):
            return True
        rerun.code.added_entries.note_memo(growth.state.holders[number], entry.is_memo and not entry.needs_a_listing)
    if markers and changed_by_state(rerun, first, usual):
        has_made_again = True
        if any(keys_reach_outputs(rerun, growth.state, number, added) for number, added in markers.items()):
            return True
    last = rerun()  # The function may save its containers on every call, so the last call gets the real ones.
    # If the outputs have changed for good, making an entry again has changed something else that they depend on.
    return has_made_again and bool(usual.differences(last)) and always_differ(lambda: (rerun(), usual))
