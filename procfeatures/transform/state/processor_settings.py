"""`ProcessorSettings`: finds a function that sets the processor up once, and then trusts its own note of that.

Each run, each pass over a stream and each thread has its own copy of the processor, but they share the function's
variables. The function would take a copy for set up when it is not.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress

import pyarrow as pa

from procfeatures.compat.memos import Memo
from procfeatures.hashing.repeats import repeats
from procfeatures.transform.state.held_state import HeldState, Snapshot, Variable
from procfeatures.transform.state.plain_data import are_equal_data, has_risen, leaves, length_gained
from procfeatures.transform.state.rerun import Call

_MOST_ROWS = 1000

#: The old and the new value of some of the processor's attributes.
Settings = dict[Variable, tuple[object, object]]


class ProcessorSettings:
    def __init__(self, processors: Sequence[object]) -> None:
        self._processors = processors
        self._tried: set[object] = set()

    def to_try(self, state: HeldState, changes: Mapping[int, Snapshot], own: Mapping[int, Snapshot]) -> Settings:
        """The settings among a call's `changes`, if it may have noted them in the function's `own` holders."""
        if not own or len(own) == len(changes):
            return {}
        settings = _settings_among(state, {number: changes[number] for number in changes.keys() - own.keys()})
        new = {name: values for name, values in settings.items() if name[1] not in self._tried}
        if not new or _only_fills_a_memo(state, own):
            return {}
        self._tried.update(key for _, key in new)
        return {} if self._notes_the_processor(state, own) else new

    def first_not_set_again(self, call: Call, table: pa.Table, state: HeldState, settings: Settings) -> str | None:
        """The name of a setting that the function leaves alone when it gets the old value."""
        if name := _left_alone(call, table, state, settings):
            return name
        # In a batch with several languages, the function switches again. So we look for one row that switches.
        for at in range(min(len(table), _MOST_ROWS) if len(table) > 1 else 0):
            row = table.slice(at, 1)
            state.changes()
            if not _succeeds(call, row):
                break
            changes = state.changes()
            switched = {name: values for name, values in _settings_among(state, changes).items() if name in settings}
            if switched:
                own = {number: changes[number] for number in changes.keys() - {number for number, _ in switched}}
                return _left_alone(call, row, state, switched) if own else None
        return None

    def _notes_the_processor(self, state: HeldState, own: Mapping[int, Snapshot]) -> bool:
        """A function that notes which processor it has set up can tell a copy from it."""
        ids = set(map(id, self._processors))
        items = [item for items in state.contents(own).values() for item in items]
        return any(id(leaf) in ids or (type(leaf) is int and leaf in ids) for item in items for leaf in leaves(item))


def _settings_among(state: HeldState, changes: Mapping[int, Snapshot]) -> Settings:
    return {name: values for name, values in state.replaced_since(changes).items() if not are_equal_data(*values)}


def _only_fills_a_memo(state: HeldState, own: Mapping[int, Snapshot]) -> bool:
    """A function with a memo need not set the processor for a row that it has seen."""
    replaced = (state.new_attributes(own) | state.replaced_since(own)).values()
    if not all(has_risen(old, new) or length_gained(old, new) for old, new in replaced):
        return False
    grown = [state.holders[number] for number, (size, _) in own.items() if state.size(number) > size]
    return any(map(_is_a_memo, grown))


def _is_a_memo(holder: object) -> bool:
    if isinstance(holder, dict):
        return not isinstance(next(reversed(holder.values())), (bool, type(None)))
    return isinstance(holder, Memo)


def _left_alone(call: Call, table: pa.Table, state: HeldState, settings: Settings) -> str | None:
    """A function may choose its settings at random, so it gets many chances to change each."""
    left = {name: old for name, (old, _) in settings.items()}
    state.assign(left)
    try:
        for _ in repeats():
            if not _succeeds(call, table):
                return None
            left = {name: value for name, value in state.values(left).items() if value is left[name]}
            if not left:
                return None
        return str(next(iter(left))[1])
    finally:
        state.assign({name: settings[name][1] for name, value in state.values(left).items() if value is left[name]})


def _succeeds(call: Call, table: pa.Table) -> bool:
    with suppress(Exception):
        call(table)
        return True
    return False
