"""`StateGuard`: refuses a function whose outputs depend on earlier batches.

Each worker tries a few of the batches that have changed the function's state, to tell whether it would have given other
outputs after other rows. Workers on one machine also compare their outputs for those batches.
"""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping
from contextlib import nullcontext
from functools import partial
from typing import NamedTuple

import pyarrow as pa
import torch.utils.data

from procfeatures.compat.global_state import is_main_thread, keep_random_state, world_size
from procfeatures.errors import ProcFeaturesError
from procfeatures.sources import Split
from procfeatures.transform.base import Outputs
from procfeatures.transform.held_rows import with_copied_rows
from procfeatures.transform.state.earlier_entries import earlier_entries_reach_outputs
from procfeatures.transform.state.held_state import HeldState, Places, Snapshot, Variable
from procfeatures.transform.state.noted_settings import are_not_set_again, noted_settings
from procfeatures.transform.state.other_workers import OtherWorkers
from procfeatures.transform.state.possible_indexes import entries_gained, may_be_an_index
from procfeatures.transform.state.posts import Spans
from procfeatures.transform.state.repeat import Repeat
from procfeatures.transform.state.rerun import Call, Rerun
from procfeatures.transform.state.row_order import can_go_back
from procfeatures.transform.state.trials import changes_reach_outputs, first_batches_reach_outputs
from procfeatures.transform.state.unwatched_state import SmallStores
from procfeatures.transform.user_code import REMEMBERS, TRUSTS_ITS_SET_UP, WORKERS_DISAGREE, UserCode

# Passing a check takes up to ten batches. A counter changes on every call, so most changes must go unchecked.
_CHECKED_CHANGES = frozenset({1, 100, 10_000, 1_000_000})
# In each holder, changes to this many sets of places are counted apart, so that a counter hides no other variable.
_MOST_KINDS = 4
# Later changes of one kind say nothing new about what a variable is for, and are too many to look into.
_NOTED_CHANGES = 32


class Remembers(ProcFeaturesError):
    """The function failed a check."""


class _Due(NamedTuple):
    """The reasons to check a batch."""

    #: The batches that have added to the state so far, if this is one of the first few.
    first_batches: list[pa.Table]
    has_new_change: bool = False
    #: Whether it may have found entries in a memo.
    may_have_hit: bool = False
    #: The settings of the processor that it has changed and noted, and that have not been tried yet.
    settings: frozenset[Variable] = frozenset()


class StateGuard:
    """Watches the state of a function, and of the processor and its parts that one thread passes to it."""

    def __init__(self, code: UserCode, processors: Iterable[object], other_workers: OtherWorkers | None) -> None:
        self._code = code
        self._other_workers = other_workers
        self._attributes = list(map(vars, processors))
        self._stores = SmallStores(None)
        self._tried_settings: set[Variable] = set()
        self._state: HeldState | None = None
        #: The identities of the function's own holders, once a call has changed any holder.
        self._own: set[Hashable] | None = None
        #: For each holder: how often each set of its places has changed.
        self._counts: dict[int, Counter[Places]] = {}
        #: The lists that grow again when a batch is repeated.
        self._logs: set[int] = set()
        self._previous: pa.Table | None = None
        self._refusal: str | None = None
        self.has_seen_the_processor_change = False

    def run(self, call: Call, table: pa.Table, place: tuple[Split, int] | None) -> Outputs:
        """Process a batch, and check it if it changes the state. Once a check has failed, every call raises.

        The probe and a stored run give the batch's `place`, which is noted in the function's effects. Their first call
        is free to set the state up, since they process that batch again when they end. Ranks may each begin with
        another batch, so the order of its rows must not matter to them.
        """
        others = self._other_workers
        if others is not None and (place is not None or not others.are_compared()):
            others = None
        with self._code.turns().shared():
            state = self._watch() if self._state is None else self._state
            # What changes between calls, such as a size that the training loop raises, is not this batch's doing.
            was_changed = bool(state.changes())
            if was_changed:
                self._previous = None
            # Outside the main thread, the change may be that of another thread of a shuffled stream.
            if others is not None and (self._stores.have_changed() or was_changed) and is_main_thread():
                others.note_outside_change()
            started = time.monotonic()
            try:
                outputs = call(table)
            except Exception:
                self._note(state, self._changes(state, place))
                raise
            seconds = time.monotonic() - started
            changes = self._changes(state, place)
        gained = {} if others is None else entries_gained(state, self._own_among(state, changes))
        indexes = {number for number in gained if may_be_an_index(state, number, changes[number])}
        has_filled_a_store = others is not None and self._stores.have_begun_to_change()
        due = self._record(table, state, changes, seconds, is_free=place is not None and self._state is None)
        if any(due) and self._refusal is None:
            outputs = with_copied_rows(outputs)
            self._try(Rerun(call, self._code, table), outputs, state, changes, due)
        if others is not None:
            spans = others.count_a_call(len(table), gained, indexes - self._logs, has_filled_a_store)
            if spans and self._refusal is None:
                outputs = outputs if any(due) else with_copied_rows(outputs)
                self._compare(others, Rerun(call, self._code, table), state, spans)
            if spans or any(due):
                self._stores.have_changed()  # What the checks have changed is not the training loop's doing.
        if self._refusal is not None:
            raise Remembers(self._refusal)
        if self._state is None:
            # A first call may have made more containers. It also had no batch before it, so the counts start again.
            self._state = self._watch() if changes else state
            self._own = None
            self._counts.clear()
            self._logs.clear()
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
        if self._other_workers is not None:
            self._stores = SmallStores(self._code.function)
        # A tokenizer notes which warnings it has given. That affects no output, so it needs no batches to be repeated.
        warnings = [attributes.get("deprecation_warnings") for attributes in self._attributes]
        return HeldState([self._code.function, *self._attributes], unwatched=warnings)

    def _changes(self, state: HeldState, place: tuple[Split, int] | None) -> dict[int, Snapshot]:
        changes = state.changes()
        if place is not None:
            self._code.effects.add_changes(changes, *place)
        return changes

    def _record(
        self, table: pa.Table, state: HeldState, changes: Mapping[int, Snapshot], seconds: float, is_free: bool
    ) -> _Due:
        """Record the changes of a call, and return the reasons to try its batch. See `run` for which are free."""
        self._code.added_entries.note(state, changes, len(table))
        counts = self._count(state, changes)
        has_new_change = not _CHECKED_CHANGES.isdisjoint(counts)
        batches = []
        settings: set[Variable] = set()
        if has_new_change or any(count <= _NOTED_CHANGES for count in counts):
            own, has_added = self._note(state, changes)
            batches = self._code.first_batches.add(table, seconds) if has_added else []
            if own and self._state is not None:
                settings = noted_settings(state, changes, own) - self._tried_settings
        if is_free:
            return _Due(batches if world_size() > 1 else [])
        may_have_hit = self._code.added_entries.is_due(state, changes, len(table))
        return _Due(batches, has_new_change, may_have_hit, frozenset(settings))

    def _note(self, state: HeldState, changes: Mapping[int, Snapshot]) -> tuple[dict[int, Snapshot], bool]:
        """Record the changes to the function's own holders. Return those, and whether they have added anything."""
        if not changes:
            return {}, False
        own = self._own_among(state, changes)
        self.has_seen_the_processor_change |= len(own) < len(changes)
        return own, self._code.history.note(state, own)

    def _own_among(self, state: HeldState, changes: Mapping[int, Snapshot]) -> dict[int, Snapshot]:
        if not changes:
            return {}
        if self._own is None:
            held = HeldState([self._code.function], unwatched=[])
            self._own = set(map(held.identity, range(len(held.holders))))
        return {number: before for number, before in changes.items() if state.identity(number) in self._own}

    def _try(
        self, rerun: Rerun, outputs: Outputs, state: HeldState, changes: Mapping[int, Snapshot], due: _Due
    ) -> None:
        if due.settings and self._trusts_a_note(partial(rerun.call, rerun.table), state, changes, due.settings):
            self._refusal = TRUSTS_ITS_SET_UP
        elif _may_check() and self._fails_a_check(rerun, outputs, state, changes, due):
            self._refusal = REMEMBERS

    def _compare(self, others: OtherWorkers, rerun: Rerun, state: HeldState, spans: Spans) -> None:
        with self._code.turns().alone(), keep_random_state(self._code.captured.generators):
            column = others.differing_column(rerun, spans)
            # The other workers' batches have left their entries here too.
            changes = state.changes()
            self._code.added_entries.note(state, changes, len(rerun.table))
            own, _ = self._note(state, changes)
            others.count(entries_gained(state, own))
        if column is not None:
            self._refusal = WORKERS_DISAGREE.format(column)

    def _trusts_a_note(
        self,
        call: Callable[[], object],
        state: HeldState,
        changes: Mapping[int, Snapshot],
        settings: frozenset[Variable],
    ) -> bool:
        """Any thread may try this, since it edits only the thread's own processor."""
        self._tried_settings |= settings
        own = self._own_among(state, changes)
        before = {at: items for at, (size, items) in changes.items() if at not in own and (items or not size)}
        random_state = keep_random_state(self._code.captured.generators) if is_main_thread() else nullcontext()
        with self._code.turns().alone(), random_state:
            return are_not_set_again(call, state, before, settings)

    def _fails_a_check(
        self, rerun: Rerun, outputs: Outputs, state: HeldState, changes: Mapping[int, Snapshot], due: _Due
    ) -> bool:
        entries = self._code.added_entries
        # Giving a variable its old value would undo what the main thread changes meanwhile.
        previous = self._previous if is_main_thread() else None
        with self._code.turns().alone(), keep_random_state(self._code.captured.generators):
            may_reorder = sum(map(len, due.first_batches)) > 1 and can_go_back(self._code, state)
            if not (may_reorder or due.has_new_change or due.may_have_hit):
                return False
            repeat = Repeat(rerun, outputs, state, changes)
            self._code.history.note_counters(state, repeat.moving)
            self._logs |= repeat.logs
            remembers = due.has_new_change and changes_reach_outputs(repeat, previous)
            # The next trials make many entries again, after which we must tell each counter from a switch.
            is_safe = self._code.history.keeps_simple_accounts()
            if may_reorder and is_safe and not remembers:
                remembers = first_batches_reach_outputs(repeat, due.first_batches)
            if due.may_have_hit and is_safe and not remembers:
                with entries.timing_a_check():
                    remembers = earlier_entries_reach_outputs(repeat)
            entries.note(state, state.changes(), len(rerun.table))
        return remembers

    def _count(self, state: HeldState, changes: Mapping[int, Snapshot]) -> list[int]:
        """For each holder that has changed: how often it has changed in this way."""
        found = []
        for number, before in changes.items():
            counts = self._counts.setdefault(number, Counter())
            places = state.replaced_places(number, before)
            if places not in counts and len(counts) >= _MOST_KINDS:
                places = ()
            counts[places] += 1
            found.append(counts[places])
        return found


def _may_check() -> bool:
    """Whether this thread checks. A check edits the state, which a training loop in the main thread may be using.

    The threads of one process share one state, and so agree with each other. We therefore check in another thread only
    if there are other processes to disagree with: a `DataLoader`'s workers, or ranks.
    """
    return is_main_thread() or torch.utils.data.get_worker_info() is not None or world_size() > 1
