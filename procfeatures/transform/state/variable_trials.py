"""Trials that give a function's variables other values."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial

from procfeatures.hashing.equality import same_bits
from procfeatures.transform.state.held_state import Contents, HeldState, Variable
from procfeatures.transform.state.listing import has_grown
from procfeatures.transform.state.plain_data import cells_of, is_plain
from procfeatures.transform.state.rerun import Outcome, Rerun, always_differ

# This is added to a counter. It is a prime, so that it also changes what a count leaves when it is divided.
_MANY = 1_000_003


def moves_on(rerun: Rerun, state: HeldState, usual: Outcome, earlier: Contents) -> bool:
    """Whether what every call changes reaches the outputs, as a running count, a cap or a buffer of tokens does.

    `earlier` is what the holders that the call for `usual` changed had before it.
    """
    changed = state.replaced(earlier)
    counts = {name: new for name, (old, new) in changed.items() if type(old) is type(new) is int and old < new}
    others = {name: new for name, (_, new) in changed.items() if name not in counts and is_plain(new)}
    buffers = state.contents(number for number in earlier if isinstance(state.holders[number], (list, deque)))

    def rerun_with(later: Mapping[Variable, int]) -> Outcome:
        with _counting_from(state, later):
            return rerun()

    def twice_from_the_start(later: Mapping[Variable, int]) -> tuple[Outcome, Outcome]:
        state.put(buffers)
        state.assign(others)
        with _counting_from(state, counts):
            return rerun(), rerun_with(later)

    # Only counts of the batch's own values, such as its classes, are raised. Another may name files or pace requests.
    cells = cells_of(rerun.table) if counts else set()
    high = {name: count + _MANY for name, count in counts.items() if name[1] in cells}
    have_all_risen = all(name in counts for name in changed if name[1] in cells)
    for later in [high, {}] if high and have_all_risen else [{}]:
        if usual.differences(rerun_with(later)) and always_differ(partial(twice_from_the_start, later)):
            return True
    return False


def changes_earlier_outputs(
    previous: Rerun, state: HeldState, changes: Mapping[Variable, tuple[object, object]]
) -> bool:
    """Whether the batch before comes out differently for the variables that this one has changed.

    It does with a running maximum, or a setting that a rare row leaves behind. `changes` has the old and new values.
    """
    # A variable that changes together with a model or a file may say which one that is.
    if not changes or not all(is_plain(old) and is_plain(new) for old, new in changes.values()):
        return False
    # A longer list of names may go with a longer list of their values.
    if any(has_grown(old, new) for old, new in changes.values()):
        return False

    def unmoved() -> dict[Variable, object]:
        present = state.values(changes)
        return {name: changes[name][0] for name, value in present.items() if same_bits(value, changes[name][1])}

    # A variable that the batch's own repeat has moved is a counter. One that the batch before moves is set as each
    # batch needs.
    if not unmoved():
        return False
    previous()
    lasting = unmoved()

    def with_old_values() -> Outcome:
        new = state.values(lasting)
        state.assign(lasting)
        try:
            return previous()
        finally:
            state.assign(new)

    return bool(lasting) and always_differ(lambda: (with_old_values(), previous()))


@contextmanager
def _counting_from(state: HeldState, counts: Mapping[Variable, int]) -> Iterator[None]:
    """Set some counters. Afterwards, each has its real value plus what the function has added, unless it was reset."""
    real = state.values(counts)
    state.assign(counts)
    try:
        yield
    finally:
        for name, value in state.values(counts).items():
            before = real[name]
            if isinstance(value, int) and isinstance(before, int) and value >= counts[name]:
                state.assign({name: before + value - counts[name]})
