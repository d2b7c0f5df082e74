"""`StateGuard`: refuses a function whose outputs depend on earlier batches.

The workers of a lazy dataset or a stream never meet, so each has to tell from its own batches whether another would
have given other outputs. It does so by processing a batch again when that batch has changed the function's state.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial

import pyarrow as pa
import torch.distributed
import torch.utils.data

from procfeatures.compat.global_state import is_main_thread, keep_random_state
from procfeatures.errors import ProcFeaturesError
from procfeatures.hashing.function_state import HeldState, Snapshot
from procfeatures.sources import Split
from procfeatures.transform.base import Outputs
from procfeatures.transform.state_trials import Call, StateTrials, WriteBlocked
from procfeatures.transform.user_code import REMEMBERS, UserCode

# Passing a check takes about ten batches. A counter changes on every call, so most changes must go unchecked.
_CHECKED_CHANGES = frozenset({1, 100, 10_000, 1_000_000})
# In each holder, changes to this many sets of places are counted apart, so that a counter hides no other variable.
_MOST_KINDS = 4
# Of the batches that seem to find an earlier batch's entry in a dict, these are processed again without that entry.
_CHECKED_HITS = frozenset(2**power for power in range(1, 32))

_WRITES_SHARED_MEMORY = (
    "The function changes its own variables and also writes to shared memory or a mapped file. We cannot undo such a "
    "write, so we cannot test whether the function's outputs depend on earlier batches. Keep all of its state, such as "
    "counts and which rows are done, in the shared arrays, or return the values as columns."
)


class FailedCheck(ProcFeaturesError):
    """The function remembers earlier batches, or cannot be tested for that."""


class StateGuard:
    """Watches the state of a function, and of the processor and its parts that one thread passes to it."""

    def __init__(self, code: UserCode, processors: Iterable[object]) -> None:
        self._code = code
        self._attributes = list(map(vars, processors))
        self._state: HeldState | None = None
        #: For each holder: how often each set of its places has changed.
        self._counts: dict[int, Counter[tuple[int, ...]]] = {}
        self._previous: pa.Table | None = None
        self._refusal: str | None = None

    def run(self, call: Call, table: pa.Table, place: tuple[Split, int] | None) -> Outputs:
        """Process a batch, and check it if it changes the state. Once a check has failed, every call raises.

        The probe and a stored run give the batch's `place`, which is noted in the function's effects. Their first call
        is free to set the state up, since they process that batch again when they end.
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
                if place is not None:
                    self._code.effects.add_changes(changes, *place)
        is_setting_up = place is not None and self._state is None
        if not (is_setting_up or self._refusal):
            trials = partial(StateTrials, call, self._code, table, state, changes)
            dicts = self._code.grown_dicts
            is_hit = dicts.note(state, changes, len(table))
            if changes and _may_check() and self._is_due(state, changes):
                # Going back to the batch before would undo what the main thread changes meanwhile.
                previous = self._previous if is_main_thread() else None
                self._check(state, lambda copies: trials(copies).remembers(previous))
            if is_hit and dicts.hits in _CHECKED_HITS and _may_check() and not self._refusal:
                self._check(state, lambda copies: trials(copies).depends_on_entries(dicts.first_sizes(state)))
        if self._refusal:
            raise FailedCheck(self._refusal)
        if self._state is None:
            # A first call may have made more containers. It also had no batch before it, so the counts start again.
            self._state = self._watch() if changes else state
            self._counts.clear()
        self._previous = table
        return outputs

    def undoing(self) -> AbstractContextManager[None]:
        """A context at whose end the watched state is put back."""
        return nullcontext() if self._state is None else self._state.holding({})

    def _watch(self) -> HeldState:
        # A tokenizer notes which warnings it has given. That affects no output, so it needs no batches to be repeated.
        warnings = [attributes.get("deprecation_warnings") for attributes in self._attributes]
        return HeldState([self._code.function, *self._attributes], unwatched=warnings)

    def _check(self, state: HeldState, remembers: Callable[[bool], bool]) -> None:
        """Run some trials. Large arrays are copied for them only if the function turns out to write to one."""
        with self._code.turns().alone(), keep_random_state(self._code.captured.generators):
            for copies_large_arrays in (False, True):
                with suppress(WriteBlocked):
                    self._refusal = REMEMBERS if remembers(copies_large_arrays) else None
                    break
            else:
                self._refusal = _WRITES_SHARED_MEMORY
            state.changes()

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
    if is_main_thread() or torch.utils.data.get_worker_info() is not None:
        return True
    return torch.distributed.is_available() and torch.distributed.is_initialized()
