"""`StateTrials`: whether the change that one batch made to a function's state can reach the function's outputs."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import pyarrow as pa

from procfeatures.compat.global_state import is_main_thread, next_draws, seed_all
from procfeatures.hashing import state_changes
from procfeatures.hashing.equality import same_bits
from procfeatures.hashing.function_state import Contents, HeldState, Snapshot
from procfeatures.hashing.held_arrays import HeldArrays
from procfeatures.hashing.held_files import HeldFiles, StopTrial
from procfeatures.hashing.held_lists import HeldLists
from procfeatures.hashing.objects import digest_table
from procfeatures.hashing.repeats import repeats
from procfeatures.transform.base import Outputs
from procfeatures.transform.user_code import UserCode

Call = Callable[[pa.Table], Outputs]


class _Outcome(NamedTuple):
    #: A hash of each output column. It is empty if the call failed, which proves nothing.
    digests: dict[str, str]
    #: Where the global random generators ended, if another thread may have drawn from them.
    draws: object = None


#: Makes two outcomes of one batch, which differ only if the function remembers or cannot be seeded.
_Trial = Callable[[], tuple[_Outcome, _Outcome]]


class StateTrials:
    """Processes `table` again from other states, right after the function has processed it. Every call is undone."""

    def __init__(self, call: Call, code: UserCode, table: pa.Table, state: HeldState) -> None:
        self._call = call
        self._code = code
        self._table = table
        self._state = state
        self._held = list(state.reachable())
        self._arrays = HeldArrays(self._held, code.large_arrays)
        self._files = HeldFiles(self._held)
        self._lists = HeldLists(self._held)
        #: The ids of the lists that the function appends to as a matter of course.
        self._logs: set[int] = set()

    def remembers(self, changes: Mapping[int, Snapshot], previous: pa.Table | None) -> bool:
        """Whether the batch's changes can reach the outputs. Memos, counters and logs pass every trial.

        `changes` are the holders as they were before the batch, and `previous` is the batch before, if it is known.
        """
        after = self._state.contents(changes)
        with self._undoing({}):
            usual = self._outcome(self._table)
            again = self._state.contents(changes)
            self._logs |= self._lists.grown()
            repeated = self._outcome(self._table)
        # A running count, or a cap on the rows of each class.
        counters = state_changes.counters_in(self._state, after, again)
        if counters and self._differs_from(usual, partial(self._with_high_counts, counters)):
            return True
        # Numbering, as with `ids.setdefault(name, len(ids))`, or a set of seen texts.
        sizes = {number: size for number, (size, _) in changes.items()}
        stand_ins = state_changes.with_stand_ins(self._state, sizes, after)
        # The same batch must add about as much again. If it adds much less, it had loaded a table.
        fewest = {number: (self._state.size(number) - sizes[number]) // 2 for number in stand_ins}
        if stand_ins and self._differs_from(usual, partial(self._with_stand_ins, stand_ins, fewest)):
            return True
        # Anything else that each call moves on, such as a buffer of left-over tokens.
        if _differing(usual, repeated) and _always_differs(self._twice):
            return True
        # A running maximum, or a setting that a rare row leaves behind.
        before = state_changes.earlier_contents(self._state, changes, counters)
        return previous is not None and bool(before) and self._changes_earlier_outputs(previous, before)

    def depends_on_entries(self, first_sizes: Mapping[int, int]) -> bool:
        """Whether the outputs change without the entries that some dicts have gained since they had these sizes.

        They do if the keys leave out something that the values depend on, as when finding duplicates with
        `seen.setdefault(text, row_id) != row_id`.
        """
        after = self._state.contents(first_sizes)
        dicts = {at: size for at, size in first_sizes.items() if isinstance(self._state.holders[at], dict)}
        sizes = {at: size for at, size in dicts.items() if state_changes.are_small_and_exact(after[at], size)}
        stand_ins = state_changes.with_stand_ins(self._state, sizes, after)
        self._logs = {id(self._state.holders[at]) for at in first_sizes}
        return bool(stand_ins) and self._differs_from(self._usual(), partial(self._with_stand_ins, stand_ins, {}))

    def _differs_from(self, usual: _Outcome, other: Callable[[], _Outcome]) -> bool:
        differs = bool(_differing(usual, other()))
        if self._files.has_written:
            self._usual()  # A file that the function saves on every call must end with its real state.
        if not differs:
            return False
        if _always_differs(lambda: (self._usual(), other())):
            return True
        # If the usual outputs have changed for good, the trial has reached some state that we cannot put back.
        return _always_differs(lambda: (self._usual(), usual))

    def _usual(self) -> _Outcome:
        with self._undoing({}):
            outcome = self._outcome(self._table)
            self._logs |= self._lists.grown()
        return outcome

    def _with_high_counts(self, counters: state_changes.Places) -> _Outcome:
        with self._undoing(state_changes.with_high_counts(self._state, counters)):
            return self._outcome(self._table)

    def _with_stand_ins(self, stand_ins: Contents, fewest: Mapping[int, int]) -> _Outcome:
        with self._undoing(stand_ins):
            outcome = self._outcome(self._table)
            # A function that fills a table only once does not add its entries again, and then lacks them.
            lacks_entries = not state_changes.have_all_grown(self._state, stand_ins, fewest)
            # One that notes which files it has loaded now loads them again, and then has their entries twice.
            loads_again = self._lists.grown() - self._logs - {id(self._state.holders[at]) for at in stand_ins}
        return _Outcome({}) if lacks_entries or loads_again else outcome

    def _twice(self) -> tuple[_Outcome, _Outcome]:
        with self._undoing({}):
            return self._outcome(self._table), self._outcome(self._table)

    def _changes_earlier_outputs(self, previous: pa.Table, before: Contents) -> bool:
        # We do not know what the arrays held before the batch, and a container may be an index into them.
        if self._arrays.may_change and not state_changes.are_variables(self._state, before):
            return False

        def around_the_batch() -> tuple[_Outcome, _Outcome]:
            with arrays.unchanged(), self._state.holding(before), self._files.protected(is_real_state=False):
                without = self._outcome(previous)
                self._outcome(self._table)
                return without, self._outcome(previous)

        # What `before` leaves out, such as a model's adapter, must be as the batch before left it, and in the end as
        # this batch leaves it.
        with self._undoing({}) as current:
            self._outcome(previous)
            arrays = HeldArrays(self._held, self._code.large_arrays)
            has_closed_a_handle = state_changes.with_new_handles(self._state, current, self._files.may_be_closed)
            differs = not has_closed_a_handle and _always_differs(around_the_batch)
            self._outcome(self._table)
        return differs

    @contextmanager
    def _undoing(self, contents: Contents) -> Iterator[Contents]:
        """Put `contents` in their holders, and leave the holders, arrays and files as they were.

        This yields what the holders had.
        """
        with (
            self._arrays.unchanged(),
            self._lists.unchanged(),
            self._state.holding(contents) as current,
            self._files.protected(is_real_state=not contents),
        ):
            yield current
            current |= state_changes.with_new_handles(self._state, current, self._files.may_be_closed)

    def _outcome(self, table: pa.Table) -> _Outcome:
        seed_all(0)
        self._code.seed(0)
        try:
            columns = self._call(table).encoded().columns
        except (Exception, StopTrial):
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
