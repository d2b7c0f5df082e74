"""`ChangeHistory`: tells a function's counters and growing collections from its switches.

A switch is a variable that may say how something else is set, such as which language a model has been given. If we gave
it an earlier value, the function would trust that and make wrong rows.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Mapping

from procfeatures.transform.state.held_state import Contents, HeldState, Snapshot
from procfeatures.transform.state.plain_data import are_equal_data, has_risen, length_gained

#: A variable, under the identity of its holder, which is the same for every `HeldState`.
Name = tuple[Hashable, object]


class ChangeHistory:
    """One process has one for each function."""

    def __init__(self) -> None:
        #: By identity: each holder that a call has changed, and what it had before the first such call.
        self._first: dict[Hashable, tuple[object, Snapshot]] = {}
        #: By identity: how many entries each holder has gained, counting those of the collections in its variables.
        self.gains: Counter[Hashable] = Counter()
        self._changed: set[Name] = set()
        #: How far each number has risen in all. It may count calls or entries, or be the id of a language.
        self._rises: dict[Name, float] = {}
        self._counters: set[Name] = set()
        #: The strings that were empty, and have been given a value but not yet a longer one.
        self._first_words: set[Name] = set()
        self._has_switched = False

    def note(self, state: HeldState, changes: Mapping[int, Snapshot]) -> bool:
        """Record what a call has changed in the function's own holders. Return whether it has added anything."""
        if self._has_switched:
            return False
        for number, before in changes.items():
            self._first.setdefault(state.identity(number), (state.holders[number], before))
            # A container of one item, as in `current[0] = language`, serves as a variable.
            self._has_switched |= state.has_replaced_its_only_item(number, before)
        gains = gains_since(state, changes)
        self.gains.update(gains)
        for (number, key), (old, new) in (state.new_attributes(changes) | state.replaced_since(changes)).items():
            name = state.identity(number), key
            if has_risen(old, new):
                if self._has_variables(state, number):
                    self._rises[name] = self._rises.get(name, 0) + new - old  # type: ignore[operator]
            elif are_equal_data(old, new):
                continue
            elif not length_gained(old, new):
                self._has_switched = True
            elif isinstance(old, str):
                self._first_words = self._first_words - {name} if old else self._first_words | {name}
            self._changed.add(name)
        return bool(gains)

    def note_counters(self, state: HeldState, moving: Contents) -> None:
        """A number that rises again when a batch is repeated is a counter. `moving` is the state before that repeat."""
        risen = (variable for variable, values in state.replaced(moving).items() if has_risen(*values))
        self._counters.update((state.identity(number), key) for number, key in risen)

    def has_a_switch(self) -> bool:
        """A number that rises in step with a collection is no switch. It counts the entries."""
        if self._has_switched or self._first_words:
            return True
        gains = set(self.gains.values())
        return any(name not in self._counters and rise not in gains for name, rise in self._rises.items())

    def is_untouched(self, state: HeldState, number: int, key: object) -> bool:
        """Whether this is a variable that every call so far has left as it found it, as a switch may do by chance."""
        return self._has_variables(state, number) and (state.identity(number), key) not in self._changed

    def first_snapshots(self, state: HeldState) -> dict[int, Snapshot]:
        """The holders that have changed, as they were before the first call."""
        found = enumerate(self._first.get(state.identity(number)) for number in range(len(state.holders)))
        return {number: first[1] for number, first in found if first is not None}

    def _has_variables(self, state: HeldState, number: int) -> bool:
        """The keys of a dict that grows are data, such as the classes that it counts."""
        is_a_dict = isinstance(state.holders[number], dict) and not state.has_attributes(number)
        return not (is_a_dict and self.gains[state.identity(number)])


def gains_since(state: HeldState, changes: Mapping[int, Snapshot]) -> Counter[Hashable]:
    """How many entries each holder has gained, by its identity. Those that have gained none are left out."""
    gains: Counter[Hashable] = Counter()
    for number, (size, _) in changes.items():
        if not state.has_attributes(number):
            gains[state.identity(number)] = state.size(number) - size
    for (number, _), (old, new) in state.replaced_since(changes).items():
        gains[state.identity(number)] += length_gained(old, new)
    return +gains
