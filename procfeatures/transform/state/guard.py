"""`StateGuard`: refuses a function whose outputs depend on earlier batches.

The workers of a lazy dataset or a stream never meet, so each has to tell from its own batches whether another would
have given other outputs. It does so by processing a batch again when that batch has changed the function's state.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import nullcontext

import pyarrow as pa

from procfeatures.compat.global_state import has_peers, is_main_thread, keep_random_state, world_size
from procfeatures.errors import ProcFeaturesError
from procfeatures.sources import Split
from procfeatures.transform.base import Outputs
from procfeatures.transform.state.earlier_entries import earlier_entries_reach_outputs
from procfeatures.transform.state.held_state import HeldState, Places, Snapshot
from procfeatures.transform.state.processor_settings import ProcessorSettings, Settings
from procfeatures.transform.state.repeat import Repeat
from procfeatures.transform.state.rerun import Call, Rerun
from procfeatures.transform.state.row_order import can_go_back
from procfeatures.transform.state.trials import changes_reach_outputs, first_batches_reach_outputs
from procfeatures.transform.user_code import REMEMBERS, UserCode

# Passing a check takes up to ten batches. A counter changes on every call, so most changes must go unchecked.
_CHECKED_CHANGES = frozenset({1, 100, 10_000, 1_000_000})
# In each holder, changes to this many sets of places are counted apart, so that a counter hides no other variable.
_MOST_KINDS = 4

_TRUSTS_A_SETTING = (
    "The function sets the processor's {name} only in some calls, and remembers in a variable of its own that it has. "
    "Each run, pass and thread has its own copy of the processor, so later rows would be made without that setting. "
    "Set it before map_with_processor, or in every call, or test the processor's own attribute."
)


class Remembers(ProcFeaturesError):
    """The function failed a check."""


class StateGuard:
    """Watches the state of a function, and of the processor and its parts that one thread passes to it."""

    def __init__(self, code: UserCode, processors: Sequence[object]) -> None:
        self._code = code
        self._attributes = list(map(vars, processors))
        self._settings = ProcessorSettings(processors)
        self._state: HeldState | None = None
        #: The identities of the function's own holders, once a call has changed any holder.
        self._own: set[Hashable] | None = None
        #: For each holder: how often each set of its places has changed.
        self._counts: dict[int, Counter[Places]] = {}
        self._previous: pa.Table | None = None
        self._refusal: str | None = None

    def run(self, call: Call, table: pa.Table, place: tuple[Split, int] | None) -> Outputs:
        """Process a batch, and check it if it changes the state. Once a check has failed, every call raises.

        The probe and a stored run give the batch's `place`, which is noted in the function's effects. Their first call
        is free to set the state up, since they process that batch again when they end. Ranks may each begin with
        another batch, so theirs is checked.
        """
        turns = self._code.turns()
        with turns.shared():
            state = self._watch() if self._state is None else self._state
            # What changes between reads, such as a size that the training loop raises, is not the function's doing.
            if place is None and state.changes():
                self._previous = None
            try:
                outputs = call(table)
            finally:
                changes = state.changes()
                own = self._own_changes(state, changes)
                has_added = bool(own) and self._code.history.note(state, own)
                if place is not None:
                    self._code.effects.add_changes(changes, *place)
        self._code.added_entries.note(state, changes, len(table))
        batches = self._code.first_batches.including(table) if has_added else []
        if self._refusal is None and (settings := self._settings.to_try(state, changes, own)):
            self._refusal = self._try_settings(call, table, state, settings)
        is_setting_up = place is not None and self._state is None and world_size() == 1
        is_free = is_setting_up or self._refusal is not None
        if not is_free and self._fails_a_check(Rerun(call, self._code, table), outputs, state, changes, batches):
            self._refusal = REMEMBERS
        if self._refusal is not None:
            raise Remembers(self._refusal)
        if self._state is None:
            # A first call may have made more containers. It also had no batch before it, so the counts start again.
            self._state = self._watch() if changes else state
            self._own = None
            self._counts.clear()
        self._previous = table
        return outputs

    def misses_a_change(self, run: Callable[[], object], digest: Callable[[], str]) -> bool:
        """Whether `run` changes the `digest` of the function through something that is not watched."""
        state = self._state or self._watch()
        first = digest()
        before = state.contents(range(len(state.holders)))
        run()
        after = state.contents(before)
        state.put(before)
        try:
            return digest() != first
        finally:
            state.put(after)

    def _watch(self) -> HeldState:
        self._code.tables.note(self._code.function)
        # A tokenizer notes which warnings it has given. That affects no output, so it needs no batches to be repeated.
        warnings = [attributes.get("deprecation_warnings") for attributes in self._attributes]
        return HeldState([self._code.function, *self._attributes], unwatched=warnings)

    def _own_changes(self, state: HeldState, changes: Mapping[int, Snapshot]) -> dict[int, Snapshot]:
        """The changes to the function's own state, without those to the processor."""
        if not changes:
            return {}
        if self._own is None:
            own = HeldState([self._code.function], unwatched=[])
            self._own = set(map(own.identity, range(len(own.holders))))
        return {number: before for number, before in changes.items() if state.identity(number) in self._own}

    def _try_settings(self, call: Call, table: pa.Table, state: HeldState, settings: Settings) -> str | None:
        """Every thread may do this, since it edits only the thread's own processor."""
        random_state = keep_random_state(self._code.captured.generators) if is_main_thread() else nullcontext()
        with self._code.turns().alone(), random_state:
            name = self._settings.first_not_set_again(call, table, state, settings)
        return None if name is None else _TRUSTS_A_SETTING.format(name=name.lstrip("_"))

    def _fails_a_check(
        self, rerun: Rerun, outputs: Outputs, state: HeldState, changes: Mapping[int, Snapshot], batches: list[pa.Table]
    ) -> bool:
        """`batches` are those that have added to the state so far, if this is one of the first few."""
        entries = self._code.added_entries
        may_have_hit = entries.is_due(state, changes, len(rerun.table))
        has_new_change = self._is_due(state, changes)
        may_reorder = sum(map(len, batches)) > 1 and can_go_back(self._code, state)
        if not (may_have_hit or has_new_change or may_reorder) or not _may_check():
            return False
        # Giving a variable its old value would undo what the main thread changes meanwhile.
        previous = self._previous if is_main_thread() else None
        with self._code.turns().alone(), keep_random_state(self._code.captured.generators):
            repeat = Repeat(rerun, outputs, state, changes)
            self._code.history.note_counters(state, repeat.moving)
            remembers = has_new_change and changes_reach_outputs(repeat, previous)
            if may_reorder and not remembers:
                remembers = first_batches_reach_outputs(repeat, batches)
            if may_have_hit and not remembers:
                with entries.timing_a_check():
                    remembers = earlier_entries_reach_outputs(repeat)
            entries.note(state, state.changes(), len(rerun.table))
        return remembers

    def _is_due(self, state: HeldState, changes: Mapping[int, Snapshot]) -> bool:
        is_due = False
        for number, before in changes.items():
            counts = self._counts.setdefault(number, Counter())
            places = state.replaced_places(number, before)
            if places not in counts and len(counts) >= _MOST_KINDS:
                places = ()
            counts[places] += 1
            is_due |= counts[places] in _CHECKED_CHANGES
        return is_due


def _may_check() -> bool:
    """Whether this thread checks. A check edits the state, which a training loop in the main thread may be using.

    The threads of one process share one state, and so agree with each other. We therefore check in another thread only
    if there are other processes to disagree with: a `DataLoader`'s workers, or ranks.
    """
    return is_main_thread() or has_peers()
