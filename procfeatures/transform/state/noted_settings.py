"""Finds a function that notes a setting of the processor in a variable of its own, and then trusts that note.

Each run, each pass over a stream and each thread has its own copy of the processor, but they share the function's
variables. The probe finds most such functions by their outputs. This trial is for those that a rare row or a memo
hides.
"""

from __future__ import annotations

from collections.abc import Mapping

import pyarrow as pa

from procfeatures.transform.state.held_state import HeldState, Snapshot, Variable
from procfeatures.transform.state.plain_data import are_equal_data
from procfeatures.transform.state.rerun import Call

# A function may choose a setting at random, and so may leave it as it is in a few calls.
_CHANCES = 30

#: The old and the new value of some of the processor's attributes.
Settings = dict[Variable, tuple[object, object]]


def noted_settings(state: HeldState, changes: Mapping[int, Snapshot], own: Mapping[int, Snapshot]) -> Settings:
    """The settings among a call's `changes` whose new value it has also put in a variable of its `own` holders."""
    if len(own) == len(changes):
        return {}
    notes = [new for old, new in state.assigned_since(own).values() if not are_equal_data(old, new)]
    settings = state.replaced_since({number: changes[number] for number in changes.keys() - own.keys()})
    changed = {name: (old, new) for name, (old, new) in settings.items() if not are_equal_data(old, new)}
    return {
        name: (old, new) for name, (old, new) in changed.items() if any(are_equal_data(new, note) for note in notes)
    }


def are_not_set_again(call: Call, table: pa.Table, state: HeldState, settings: Settings) -> bool:
    """Whether the function leaves any of the settings alone when it has its old value."""
    left = {name: old for name, (old, _) in settings.items()}
    state.assign(left)
    try:
        for _ in range(_CHANCES):
            call(table)
            left = {name: value for name, value in state.values(left).items() if value is left[name]}
            if not left:
                break
    except Exception:
        return False
    finally:
        state.assign({name: settings[name][1] for name, value in state.values(left).items() if value is left[name]})
    return bool(left)
