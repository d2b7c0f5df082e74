"""The trials of a batch that has changed a function's state."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import pyarrow as pa

from procfeatures.transform.state.entry_places import other_names_reach_outputs, place_reaches_outputs
from procfeatures.transform.state.first_occurrences import changed_by_state, keys_reach_outputs
from procfeatures.transform.state.growth import Growth, growth_of
from procfeatures.transform.state.new_entry import NewEntry
from procfeatures.transform.state.own_memory import own_memory
from procfeatures.transform.state.possible_store import PossibleStore
from procfeatures.transform.state.repeat import Repeat
from procfeatures.transform.state.rerun import always_differ
from procfeatures.transform.state.row_order import order_reaches_outputs
from procfeatures.transform.state.shown_classes import ShownClasses
from procfeatures.transform.state.variable_trials import changes_earlier_outputs, moves_on


def changes_reach_outputs(repeat: Repeat, previous: pa.Table | None) -> bool:
    """Whether what a batch has just changed can reach the outputs. Memos, counters and logs pass.

    `previous` is the batch before, if it is known.
    """
    rerun = repeat.rerun
    state = repeat.state
    usual = repeat.usual
    if usual.has_failed:
        return False
    if repeat.moving and moves_on(rerun, state, usual, repeat.moving):
        return True
    growth = growth_of(state, repeat.changes, repeat.moving, repeat.assigned)
    if growth.to_try() or growth.counted:
        rerun.code.tables.forget_the_changed()
        memory = own_memory(repeat.rerun.code, repeat.files)
        if memory is None:
            store = PossibleStore(rerun, growth, usual, repeat.files, ShownClasses(rerun, repeat.outputs, previous))
            if _new_entries_reach(repeat, growth, store, made_again=[]):
                return True
        else:
            with memory.put_back() as undo:
                undo.is_whole = True
                made_again: list[NewEntry] = []
                if _new_entries_reach(repeat, growth, None, made_again):
                    return True
                if any(other_names_reach_outputs(rerun, growth, number, usual) for number in growth.to_try()):
                    return True
                has_only_memos = 0 < sum(entry.is_memo for entry in made_again) == len(growth.to_try())
                undo.is_whole = not (has_only_memos and rerun.code.history.keeps_simple_accounts())
    return previous is not None and changes_earlier_outputs(replace(rerun, table=previous), state, repeat.replaced)


def first_batches_reach_outputs(repeat: Repeat, batches: Sequence[pa.Table]) -> bool:
    """Whether the order of the rows matters in the first batches that have added to the state."""
    state = repeat.state
    if repeat.rerun.code.history.gains.keys() <= set(map(state.identity, repeat.logs)):
        return False
    repeat.rerun.code.tables.forget_the_changed()
    memory = own_memory(repeat.rerun.code, repeat.files)
    return memory is not None and order_reaches_outputs(repeat.rerun, state, memory, batches)


def _new_entries_reach(repeat: Repeat, growth: Growth, store: PossibleStore | None, made_again: list[NewEntry]) -> bool:
    """The entries that the function has to make again are added to `made_again`."""
    rerun = repeat.rerun
    usual = repeat.usual
    # Whatever their values are, the function may ask whether these have a key.
    markers = {number: growth.for_a_trial_of(number) | {number: keys} for number, keys in growth.counted.items()}
    for number in growth.to_try():
        markers[number] = growth.for_a_trial_of(number)
        holder = growth.state.holders[number]
        if store is not None:
            is_worth_a_trial = store.suspects(number)
        else:
            is_worth_a_trial = isinstance(holder, dict) or place_reaches_outputs(rerun, growth, number, usual)
        if not is_worth_a_trial:
            continue
        entry = NewEntry(rerun, growth.state, number, markers[number])
        if not entry.may_reach():
            continue
        made_again.append(entry)
        if entry.depends_on_others(usual, store):
            return True
    # Where any entry is a slot, a memo may decide when one is given out, and so must keep its earlier entries.
    are_all_memos = all(entry.is_memo for entry in made_again)
    for entry in made_again:
        rerun.code.added_entries.note_memo(entry.holder, are_all_memos and not entry.needs_a_listing)
    has_made_again = bool(made_again)
    if markers and changed_by_state(rerun, repeat.first, usual):
        has_made_again = True
        if any(keys_reach_outputs(rerun, growth.state, number, added) for number, added in markers.items()):
            return True
    last = rerun()  # The function may save its containers on every call, so the last call gets the real ones.
    # If the outputs have changed for good, making an entry again has changed something else that they depend on.
    return has_made_again and bool(usual.differences(last)) and always_differ(lambda: (rerun(), usual))
