"""The trials of a batch that has changed a function's state."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from itertools import islice

import pyarrow as pa

from procfeatures.transform.state.held_state import HeldState, Snapshot, Variable, are_same
from procfeatures.transform.state.new_entry import NewEntry
from procfeatures.transform.state.rerun import Outcome, Rerun, always_differ
from procfeatures.transform.state.variable_trials import changes_earlier_outputs, has_risen, moves_on

# A batch that adds to more containers than this is filling a table, such as one with a list of boxes for each image.
_MOST_CONTAINERS = 8


def changes_reach_outputs(
    rerun: Rerun, state: HeldState, changes: Mapping[int, Snapshot], previous: pa.Table | None
) -> bool:
    """Whether what a batch has just changed can reach the outputs. Memos, counters and logs pass.

    `changes` are the holders as they were before the batch, and `previous` is the batch before, if it is known.
    """
    after = state.contents(changes)
    replaced = state.replaced({number: items for number, (_, items) in changes.items()})
    usual = rerun()
    if usual.has_failed:
        return False
    moving = {
        number: after[number] for number, now in state.contents(after).items() if not are_same(after[number], now)
    }
    if moving and moves_on(rerun, state, usual, moving):
        return True
    settled = {number: before for number, before in changes.items() if number not in moving}
    present = state.values(replaced)
    totals = {name: new for name, (old, new) in replaced.items() if has_risen(old, new) and present.get(name) is new}
    if _new_entries_reach(rerun, state, usual, settled, totals):
        return True
    return previous is not None and changes_earlier_outputs(replace(rerun, table=previous), state, replaced)


def _new_entries_reach(
    rerun: Rerun, state: HeldState, usual: Outcome, changes: Mapping[int, Snapshot], totals: Mapping[Variable, object]
) -> bool:
    """`totals` are the numbers that have risen with the new entries, such as the bytes in a cache."""
    added = state.added_keys(changes)
    if not added:
        return False
    shrunk: dict[int, list] = {number: [] for number, (size, _) in changes.items() if state.size(number) < size}
    has_one_dict = sum(isinstance(state.holders[number], dict) for number in added) == 1
    has_made_again = False
    for number in islice(added, _MOST_CONTAINERS):
        entry = NewEntry(rerun, state, number, shrunk | added)
        # A cache that is full would drop an entry for each one that it makes again.
        if not (state.keeps_its_keys(number, changes[number][1]) and entry.may_reach(usual)):
            continue
        has_made_again = True
        if entry.depends_on_others(usual):
            return True
        risen = {name: totals[name] for name, now in state.values(totals).items() if has_risen(totals[name], now)}
        # With a second dict, a total may be the end of a file in which that one has offsets.
        if entry.is_memo and has_one_dict and not entry.has_lost_entries:
            state.assign(risen)
        rerun.code.added_entries.note_memo(state.holders[number], entry.is_memo and not risen)
    last = rerun()  # The function may save its containers on every call, so the last call gets the real ones.
    # If the outputs have changed for good, making an entry again has changed something else that they depend on.
    return has_made_again and bool(usual.differences(last)) and always_differ(lambda: (rerun(), usual))
