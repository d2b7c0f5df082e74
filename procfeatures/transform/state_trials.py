"""`StateTrials`: whether the change that one batch made to a function's state can reach the function's outputs."""

from __future__ import annotations

import io
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import pyarrow as pa

from procfeatures.compat.global_state import is_main_thread, next_draws, seed_all
from procfeatures.hashing.equality import same_bits
from procfeatures.hashing.function_state import Contents, HeldState, Snapshot
from procfeatures.hashing.held_arrays import copies_of, holding_values, writable_arrays
from procfeatures.hashing.objects import digest_table
from procfeatures.hashing.repeats import repeats
from procfeatures.hashing.state_changes import are_variables, earlier_contents, with_counts_at, with_stand_ins
from procfeatures.transform.base import Outputs
from procfeatures.transform.user_code import UserCode

# 0 is left out, because a function may take it for its first call and start a file again.
_OTHER_COUNTS = (1, 1_000_003)
_MOST_ARRAY_BYTES = 64 << 20

Call = Callable[[pa.Table], Outputs]


class _Outcome(NamedTuple):
    #: A hash of each output column. It is empty if the call failed, which proves nothing.
    digests: dict[str, str]
    #: Where the global random generators ended, if another thread may have drawn from them.
    draws: object = None


#: Makes two outcomes of one batch, which differ only if the function remembers or cannot be seeded.
_Trial = Callable[[], tuple[_Outcome, _Outcome]]


class StateTrials:
    """Processes `table` again from other states. `changes` are what it has just changed, as that was before."""

    def __init__(
        self, call: Call, code: UserCode, table: pa.Table, state: HeldState, changes: Mapping[int, Snapshot]
    ) -> None:
        self._call = call
        self._code = code
        self._table = table
        self._state = state
        self._changes = changes
        self._after = state.contents(changes)
        held = list(state.reachable())
        self._arrays = writable_arrays(held)
        self._can_copy_arrays = sum(array.nbytes for array in self._arrays) <= _MOST_ARRAY_BYTES
        self._values_after = copies_of(self._arrays) if self._can_copy_arrays else []
        self._writes_a_file = any(isinstance(each, io.IOBase) and not each.closed and each.writable() for each in held)

    def remembers(self, previous: pa.Table | None) -> bool:
        """Memos, counters and logs pass every trial. `previous` is the batch that came just before, if it is known."""
        if not self._can_copy_arrays:
            return False  # A trial might overwrite a part of them, and a copy would take too much memory.
        usual = self._outcome(self._table)
        again = self._state.contents(self._changes)
        # From other numbers, a function might close its file to start the next one. We could not undo that.
        counts = () if self._writes_a_file else _OTHER_COUNTS
        others = [with_counts_at(count, self._state, self._after, again) for count in counts]
        # A running count, or a cap on the rows of each class.
        if any(self._differs_from(usual, partial(self._with, contents)) for contents in others if contents):
            return True
        # Numbering, as with `ids.setdefault(name, len(ids))`, or a set of seen texts.
        stand_ins = with_stand_ins(self._state, self._changes, self._after)
        if stand_ins and self._differs_from(usual, partial(self._with, stand_ins, must_grow=True)):
            return True
        # Anything else that each call moves on, such as a buffer of left-over tokens.
        if _differing(usual, self._outcome(self._table)) and _always_differs(self._twice):
            return True
        # A running maximum, or a setting that a rare row leaves behind.
        return previous is not None and not self._writes_a_file and self._changes_earlier_outputs(previous)

    def _differs_from(self, usual: _Outcome, other: Callable[[], _Outcome]) -> bool:
        return bool(_differing(usual, other())) and _always_differs(lambda: (self._with({}), other()))

    def _with(self, contents: Contents, must_grow: bool = False) -> _Outcome:
        with self._as_after(contents):
            outcome = self._outcome(self._table)
            sizes = {number: len(items) for number, items in self._state.contents(contents).items()}
        # A function that fills a table only while that is empty does not add its entries again, and then lacks them.
        has_grown = all(sizes[number] > len(items) for number, items in contents.items())
        return outcome if has_grown or not must_grow else _Outcome({})

    def _twice(self) -> tuple[_Outcome, _Outcome]:
        with self._as_after({}):
            return self._outcome(self._table), self._outcome(self._table)

    def _changes_earlier_outputs(self, previous: pa.Table) -> bool:
        before = earlier_contents(self._state, self._changes, self._after)
        # We do not know what the arrays held before the batch, and a container may be an index into them.
        if before is None or (self._arrays and not are_variables(self._state, before, self._after)):
            return False

        def around_the_batch() -> tuple[_Outcome, _Outcome]:
            with holding_values(self._arrays, copies_of(self._arrays)), self._state.holding(before):
                without = self._outcome(previous)
                self._outcome(self._table)
                return without, self._outcome(previous)

        # What we cannot put back, such as a model's adapter, must be as the batch before left it, and in the end as
        # this batch leaves it.
        self._outcome(previous)
        differs = _always_differs(around_the_batch)
        self._outcome(self._table)
        return differs

    @contextmanager
    def _as_after(self, contents: Contents) -> Iterator[None]:
        """The state that the batch left, with `contents` in some holders."""
        with holding_values(self._arrays, self._values_after), self._state.holding(self._after | contents):
            yield

    def _outcome(self, table: pa.Table) -> _Outcome:
        seed_all(0)
        self._code.seed(0)
        try:
            columns = self._call(table).encoded().columns
        except Exception:
            return _Outcome({})
        digests = {name: digest_table(pa.table([array], [name])) for name, (array, _) in columns.items()}
        return _Outcome(digests, None if is_main_thread() else next_draws())


def _differing(first: _Outcome, second: _Outcome) -> set[str]:
    """The columns that are known to differ. None are if another thread has drawn from the generators meanwhile."""
    if not same_bits(first.draws, second.draws):
        return set()
    return {name for name, digest in first.digests.items() if second.digests.get(name, digest) != digest}


def _always_differs(trial: _Trial) -> bool:
    """Whether in every round, some column has one value in the first outcome and not in the second."""
    usual, other = trial()
    columns = _differing(usual, other)
    for _ in repeats():
        if not columns:
            break
        first, second = trial()
        columns &= _differing(first, second)
        columns -= _differing(usual, first)
    return bool(columns)
