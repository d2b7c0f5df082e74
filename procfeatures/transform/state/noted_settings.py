"""Finds a function that notes a setting of the processor in a variable of its own, and then trusts that note.

Each run, each pass over a stream and each thread has its own copy of the processor, but they share the function's
variables. The probe finds most such functions. This trial is for those that a rare row or a memo hides.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping

from procfeatures.transform.state.change_history import gains_since
from procfeatures.transform.state.held_state import Contents, HeldState, Snapshot, Variable
from procfeatures.transform.state.plain_data import are_equal_data

# A function may choose a setting at random, and so may leave it as it is in a few calls.
_CHANCES = 30


def noted_settings(state: HeldState, changes: Mapping[int, Snapshot], own: Mapping[int, Snapshot]) -> set[Variable]:
    """The settings among a call's `changes` that it has noted in its `own` holders, by their value or with a flag."""
    if len(own) == len(changes):
        return set()
    assigned = state.assigned_since(own)
    notes = _new_values(assigned).values()
    settings = _new_values(state.replaced_since({number: changes[number] for number in changes.keys() - own.keys()}))
    # A call that has made entries in a memo need not set anything when it is repeated.
    if any(note is True for note in notes) and not gains_since(state, own, assigned):
        return set(settings)
    # Two flags are often equal by chance.
    values = {name: value for name, value in settings.items() if not isinstance(value, (bool, type(None)))}
    return {name for name, value in values.items() if any(are_equal_data(value, note) for note in notes)}


def are_not_set_again(
    call: Callable[[], object], state: HeldState, before: Contents, settings: Collection[Variable]
) -> bool:
    """Whether the function leaves any of the settings alone when the processor is as it was `before`."""
    real = state.contents(before)
    state.put(before)
    left = state.values(settings)
    try:
        for _ in range(_CHANCES):
            call()
            left = {name: value for name, value in state.values(left).items() if value is left[name]}
            if not left:
                break
    except Exception:
        return False
    finally:
        state.put(real)
    return bool(left)


def _new_values(assigned: Mapping[Variable, tuple[object, object]]) -> dict[Variable, object]:
    return {name: new for name, (old, new) in assigned.items() if not are_equal_data(old, new)}
