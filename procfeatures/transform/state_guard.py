"""`StateGuard`: refuses a function whose outputs depend on earlier batches.

The workers of a lazy dataset or a stream never meet, so each has to tell from its own batches whether another would
have given other outputs. It does so by processing a batch again when that batch has changed the function's state.
"""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import pyarrow as pa
import torch.distributed
import torch.utils.data

from procfeatures.compat.global_state import keep_random_state, next_draws, seed_all
from procfeatures.hashing.equality import same_bits
from procfeatures.hashing.function_state import Contents, HeldState, Snapshot
from procfeatures.hashing.objects import digest_table
from procfeatures.hashing.state_changes import earlier_contents, with_stand_ins
from procfeatures.sources import Split
from procfeatures.transform.base import Outputs
from procfeatures.transform.user_code import UserCode

# A check processes the batch up to four more times. A counter changes on every call, so most changes must go unchecked.
_CHECKED_CHANGES = frozenset({1, 100, 10_000, 1_000_000})
_EARLIER_ROWS = 8

Call = Callable[[pa.Table], Outputs]


class _Outcome(NamedTuple):
    #: A hash of each output column. It is empty if the call failed, which proves nothing.
    digests: dict[str, str]
    #: Where the global random generators ended, if another thread may have drawn from them.
    draws: object


class StateGuard:
    """Watches the state of a function, and of the processor and its parts that one thread passes to it."""

    def __init__(self, code: UserCode, processors: Iterable[object]) -> None:
        self._code = code
        self._attributes = list(map(vars, processors))
        self._state: HeldState | None = None
        self._counts: Counter[int] = Counter()
        self._previous: pa.Table | None = None
        self._has_refused = False

    def run(self, call: Call, table: pa.Table, place: tuple[Split, int] | None) -> Outputs | None:
        """Process a batch, and check it if it changes the state. Once a check has failed, the result is None.

        The probe and a stored run give the batch's `place`, which is noted in the function's effects. Their first call
        is free to set the state up, since they process that batch again when they end.
        """
        turns = self._code.turns()
        with turns.shared():
            state = self._watch() if self._state is None else self._state
            state.changes()  # What changes between calls, such as a size that the training loop raises, is fine.
            try:
                outputs = call(table)
            finally:
                changes = state.changes()
                if place is not None:
                    self._code.effects.add_changes(changes, *place)
        is_setting_up = place is not None and self._state is None
        if changes and not is_setting_up and _may_check() and self._is_due(changes):
            with turns.alone(), keep_random_state(self._code.captured.generators):
                self._has_refused |= self._remembers(call, table, state, changes)
        if self._state is None:
            # A first call may have made more containers. It also had no batch before it, so the counts start again.
            self._state = self._watch() if changes else state
            self._counts.clear()
        self._previous = table
        return None if self._has_refused else outputs

    def _watch(self) -> HeldState:
        # A tokenizer notes which warnings it has given. That affects no output, so it needs no batches to be repeated.
        warnings = [attributes.get("deprecation_warnings") for attributes in self._attributes]
        return HeldState([self._code.function, *self._attributes], unwatched=warnings)

    def _is_due(self, changed: Iterable[int]) -> bool:
        self._counts.update(iter(changed))
        return any(self._counts[number] in _CHECKED_CHANGES for number in changed)

    def _remembers(self, call: Call, table: pa.Table, state: HeldState, changes: Mapping[int, Snapshot]) -> bool:
        """Try three ways in which the change could reach the outputs. Memos, counters and logs pass them all."""

        def outcome(rows: pa.Table) -> _Outcome:
            return self._outcome(call, rows)

        # The same batch comes out differently the second time, as under a running count.
        after = state.contents(changes)
        first = outcome(table)
        second = outcome(table)
        if _differing(first, second):
            with state.holding(after):
                if _repeats((first, second), (outcome(table), outcome(table))):
                    return True

        # The entries that it added come out differently after other entries, as under `ids.setdefault(name, len(ids))`.
        if others := with_stand_ins(state, changes, after):
            with state.holding(after | others):
                third = outcome(table)
                if _have_grown(state, others) and _differing(first, third) - _differing(first, second):
                    return True

        # The batch before it comes out differently now, as under a running maximum. Going back would undo what another
        # thread changes meanwhile, such as the training loop, so only the main thread does it.
        before = earlier_contents(state, changes, after)
        if before is None or self._previous is None or not _is_main_thread():
            return False
        earlier = self._previous.slice(0, _EARLIER_ROWS)
        outcome(earlier)  # What we cannot put back, such as an open file, is now as that batch needs it.

        def around_the_batch() -> tuple[_Outcome, _Outcome]:
            with state.holding(before):
                without = outcome(earlier)
                outcome(table)
                return without, outcome(earlier)

        pair = around_the_batch()
        return bool(_differing(*pair)) and _repeats(pair, around_the_batch())

    def _outcome(self, call: Call, table: pa.Table) -> _Outcome:
        seed_all(0)
        self._code.seed(0)
        try:
            columns = call(table).encoded().columns
        except Exception:
            return _Outcome({}, None)
        digests = {name: digest_table(pa.table([array], [name])) for name, (array, _) in columns.items()}
        return _Outcome(digests, None if _is_main_thread() else next_draws())


def _differing(first: _Outcome, second: _Outcome) -> set[str]:
    if not same_bits(first.draws, second.draws):
        return set()
    return {name for name, digest in first.digests.items() if second.digests.get(name, digest) != digest}


def _repeats(pair: tuple[_Outcome, _Outcome], again: tuple[_Outcome, _Outcome]) -> bool:
    """Whether a column differed in the same way twice. One that reads the clock, say, never does."""
    return bool(_differing(*pair) & _differing(*again) - _differing(pair[0], again[0]) - _differing(pair[1], again[1]))


def _have_grown(state: HeldState, given: Contents) -> bool:
    """Whether the function added its entries again. It does not if it fills a table only while that is empty."""
    return all(len(items) > len(given[number]) for number, items in state.contents(given).items())


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _may_check() -> bool:
    """A check disturbs a training loop that runs beside it. Threads share one state, so one process can do without."""
    if _is_main_thread() or torch.utils.data.get_worker_info() is not None:
        return True
    return torch.distributed.is_available() and torch.distributed.is_initialized()
