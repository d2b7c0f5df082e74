"""`ChangeHistory`: tells a function's counters and growing collections from its switches.

A switch is a variable that may say how something else is set, such as which language a model has been given. If we gave
it an earlier value, the function would trust that and make wrong rows.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Hashable, Mapping

from procfeatures.transform.state.held_state import Contents, HeldState, Snapshot, Variable
from procfeatures.transform.state.plain_data import are_equal_data, has_risen, length_gained

#: A variable, under the identity of its holder, which is the same for every `HeldState`.
Name = tuple[Hashable, object]


class ChangeHistory:
    """One process has one for each function. `constants` are the strings that the function holds or spells out."""

    def __init__(self, constants: Collection[str]) -> None:
        self._constants = constants
        #: By identity: each holder that a call has changed, and what it had before the first such call.
        self._first: dict[Hashable, tuple[object, Snapshot]] = {}
        #: By identity: how many entries each holder has gained, counting those of the collections in its variables.
        self.gains: Counter[Hashable] = Counter()
        #: The containers that have dropped or overwritten an entry, as a full cache does.
        self._with_losses: set[Hashable] = set()
        #: How far each number has risen in all. It may count calls or entries, or be the id of a language.
        self._rises: dict[Name, float] = {}
        self._counters: set[Name] = set()
        self._lengthened: set[Name] = set()
        #: The strings that were empty and now have one value, as both a language code and a list of names do at first.
        self._first_words: set[Name] = set()
        self._switches: set[Name] = set()

    def note(self, state: HeldState, changes: Mapping[int, Snapshot]) -> bool:
        """Record what a call has changed in the function's own holders. Return whether it has added anything."""
        for number, before in changes.items():
            self._first.setdefault(state.identity(number), (state.holders[number], before))
            if state.has_lost_items(number, before):
                self._with_losses.add(state.identity(number))
        assigned = state.assigned_since(changes)
        for variable, (old, new) in assigned.items():
            if self.is_named(state, variable):
                self._note_variable(_name_of(state, variable), old, new)
            elif not (has_risen(old, new) or length_gained(old, new) or are_equal_data(old, new)):
                self._with_losses.add(state.identity(variable[0]))
        gains = gains_since(state, changes, assigned)
        self.gains.update(gains)
        return bool(gains)

    def note_counters(self, state: HeldState, moving: Contents) -> None:
        """A number that rises again when a batch is repeated is a counter. `moving` is the state before that repeat."""
        risen = (variable for variable, values in state.replaced(moving).items() if has_risen(*values))
        self._counters.update(_name_of(state, variable) for variable in risen)

    def has_switched(self) -> bool:
        return bool(self._switches or self._first_words)

    def has_seen_a_change(self) -> bool:
        return bool(self._first)

    def keeps_simple_accounts(self) -> bool:
        """False if a container has lost entries, or a number that has only risen counts neither calls nor entries."""
        gains = set(self.gains.values())
        rises = ((name, rise) for name, rise in self._rises.items() if name not in self._switches)
        return not self._with_losses and all(name in self._counters or rise in gains for name, rise in rises)

    def may_be_a_switch(self, state: HeldState, variable: Variable) -> bool:
        """One that no call has been seen to change may be, since each batch may have ended on the same language."""
        name = _name_of(state, variable)
        has_grown = name in self._rises or name in self._lengthened
        return self.is_named(state, variable) and (name in self._switches or not has_grown)

    def may_have_moved_a_switch(self, state: HeldState, changes: Mapping[int, Snapshot]) -> bool:
        """A number that has risen is taken for a counter, unless the function is known to have a switch."""
        assigned = state.assigned_since(changes).items()
        moved = (variable for variable, values in assigned if self.has_switched() or not has_risen(*values))
        return any(self.may_be_a_switch(state, variable) for variable in moved)

    def has_only_grown(self, state: HeldState, number: int) -> bool:
        """Whether calls have changed this holder, and have taken nothing from it."""
        return state.identity(number) in self._first and state.identity(number) not in self._with_losses

    def first_snapshots(self, state: HeldState) -> dict[int, Snapshot]:
        """The holders that have changed, as they were before the first call."""
        found = enumerate(self._first.get(state.identity(number)) for number in range(len(state.holders)))
        return {number: first[1] for number, first in found if first is not None}

    def _note_variable(self, name: Name, old: object, new: object) -> None:
        if has_risen(old, new):
            self._rises[name] = self._rises.get(name, 0) + new - old  # type: ignore[operator]
        elif isinstance(old, str) and not old:
            self._first_words.add(name)
        elif length_gained(old, new):
            self._lengthened.add(name)
            self._first_words.discard(name)
        elif name not in self._switches and not are_equal_data(old, new):
            self._switches.add(name)

    def is_named(self, state: HeldState, variable: Variable) -> bool:
        """Whether the function's code has this variable's name. Other keys of a dict are data, such as classes."""
        number, key = variable
        return not isinstance(state.holders[number], dict) or state.has_attributes(number) or key in self._constants


def gains_since(
    state: HeldState, changes: Mapping[int, Snapshot], assigned: Mapping[Variable, tuple[object, object]]
) -> Counter[Hashable]:
    """How many entries each holder has gained, by its identity. Those that have gained none are left out.

    `assigned` has the old and the new value of each variable among the `changes`.
    """
    gains: Counter[Hashable] = Counter()
    for number, (size, _) in changes.items():
        if not state.has_attributes(number):
            gains[state.identity(number)] = state.size(number) - size
    for (number, _), (old, new) in assigned.items():
        gains[state.identity(number)] += length_gained(old, new)
    return +gains


def _name_of(state: HeldState, variable: Variable) -> Name:
    number, key = variable
    return state.identity(number), key
