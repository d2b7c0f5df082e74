"""`StateTrials`: whether the change that one batch made to a function's state can reach the function's outputs."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple, Protocol

import pyarrow as pa

from procfeatures.compat.global_state import is_main_thread, next_draws, seed_all
from procfeatures.hashing import state_changes
from procfeatures.hashing.equality import same_bits
from procfeatures.hashing.function_state import Contents, HeldState, Snapshot
from procfeatures.hashing.held_arrays import HeldArrays
from procfeatures.hashing.held_files import before_overwriting, kept_open
from procfeatures.hashing.objects import digest_table
from procfeatures.hashing.repeats import repeats
from procfeatures.transform.base import Outputs
from procfeatures.transform.user_code import UserCode

# 0 is left out, because a function may take it for its first call and start a file again.
_OTHER_COUNTS = (1, 1_000_003)

#: Changes a batch before the function gets it.
Edit = Callable[[MutableMapping], None]


class Call(Protocol):
    def __call__(self, table: pa.Table, edit: Edit | None = None) -> Outputs: ...


class WriteBlocked(Exception):
    """A trial could not finish, because the function writes to an array that was made read-only for it."""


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
        self,
        call: Call,
        code: UserCode,
        table: pa.Table,
        state: HeldState,
        changes: Mapping[int, Snapshot],
        copies_large_arrays: bool,
    ) -> None:
        self._call = call
        self._code = code
        self._table = table
        self._state = state
        self._changes = changes
        self._after = state.contents(changes)
        self._arrays = HeldArrays(state.reachable(), copies_large_arrays)
        #: The files that these trials have made, or that the function also overwrites from its real state.
        self._scratch_files: set[str] = set()

    def remembers(self, previous: pa.Table | None) -> bool:
        """Memos, counters and logs pass every trial. `previous` is the batch that came just before, if it is known."""
        usual = self._real_outcome(self._table)
        again = self._state.contents(self._changes)
        # A running count, or a cap on the rows of each class.
        others = [state_changes.with_counts_at(count, self._state, self._after, again) for count in _OTHER_COUNTS]
        if any(self._differs_from(usual, contents) for contents in others if contents):
            return True
        # Numbering, as with `ids.setdefault(name, len(ids))`, or a set of seen texts.
        sizes = {number: size for number, (size, _) in self._changes.items()}
        stand_ins = state_changes.with_stand_ins(self._state, sizes, self._after)
        if stand_ins and self._differs_from(usual, stand_ins, must_grow=True):
            return True
        # A dict of first occurrences, as with `seen.setdefault(text, row_id) != row_id`. Given ids that equal nothing
        # else, the function takes each row for a duplicate of itself, unless it has to add the row's entry again.
        for name in state_changes.columns_kept(self._table, self._state, sizes, self._after) if stand_ins else ():
            edit = partial(_with_stand_in_cells, name)
            if self._differs_from(self._with({}, edit=edit), stand_ins, must_grow=True, edit=edit):
                return True
        # Anything else that each call moves on, such as a buffer of left-over tokens.
        if _differing(usual, self._real_outcome(self._table)) and _always_differs(self._twice):
            return True
        # A running maximum, or a setting that a rare row leaves behind.
        return previous is not None and self._changes_earlier_outputs(previous)

    def depends_on_entries(self, first_sizes: Mapping[int, int]) -> bool:
        """Whether the outputs change without the entries that some dicts have gained since they had these sizes.

        They do if the keys leave out something that the values depend on, as with `first.setdefault(text, row_id)`.
        """
        after = self._state.contents(first_sizes)
        sizes = {at: size for at, size in first_sizes.items() if state_changes.are_small_and_exact(after[at], size)}
        stand_ins = state_changes.with_stand_ins(self._state, sizes, after)
        return bool(stand_ins) and self._differs_from(self._real_outcome(self._table), stand_ins, must_grow=True)

    def _differs_from(
        self, usual: _Outcome, contents: Contents, must_grow: bool = False, edit: Edit | None = None
    ) -> bool:
        other = partial(self._with, contents, must_grow, edit)
        return bool(_differing(usual, other())) and _always_differs(lambda: (self._with({}, edit=edit), other()))

    def _with(self, contents: Contents, must_grow: bool = False, edit: Edit | None = None) -> _Outcome:
        with self._undoing(self._after | contents):
            outcome = self._outcome(self._table, edit)
            # A function that fills a table only once does not add its entries again, and then lacks them.
            lacks_entries = must_grow and not state_changes.have_all_grown(self._state, contents)
        return _Outcome({}) if lacks_entries else outcome

    def _twice(self) -> tuple[_Outcome, _Outcome]:
        with self._undoing(self._after):
            return self._outcome(self._table), self._outcome(self._table)

    def _changes_earlier_outputs(self, previous: pa.Table) -> bool:
        before = state_changes.earlier_contents(self._state, self._changes, self._after)
        if before is None:
            return False
        # We do not know what the arrays held before the batch, and a container may be an index into them.
        if self._arrays.may_change and not state_changes.are_variables(self._state, before, self._after):
            return False

        def around_the_batch() -> tuple[_Outcome, _Outcome]:
            with self._undoing(before, from_first_values=False):
                without = self._outcome(previous)
                self._outcome(self._table)
                return without, self._outcome(previous)

        # What we cannot put back, such as a model's adapter, must be as the batch before left it, and in the end as
        # this batch leaves it.
        self._real_outcome(previous)
        try:
            return _always_differs(around_the_batch)
        finally:
            self._real_outcome(self._table)

    @contextmanager
    def _undoing(self, contents: Contents, from_first_values: bool = True) -> Iterator[None]:
        """Put `contents` in their holders, and leave the holders, arrays and files as they were."""
        with (
            self._arrays.unchanged(from_first_values),
            self._state.holding(contents),
            kept_open(self._state.reachable()),
            before_overwriting(self._check_is_scratch),
        ):
            yield

    def _check_is_scratch(self, path: str) -> None:
        if path not in self._scratch_files and os.path.isfile(path):
            raise PermissionError(f"procfeatures is trying the function from another state, which must spare {path}")
        self._scratch_files.add(path)

    def _real_outcome(self, table: pa.Table) -> _Outcome:
        """Call the function from its real state. Nothing that it does is undone."""
        with before_overwriting(self._scratch_files.add):
            return self._outcome(table)

    def _outcome(self, table: pa.Table, edit: Edit | None = None) -> _Outcome:
        seed_all(0)
        self._code.seed(0)
        try:
            columns = self._call(table, edit).encoded().columns
        except Exception as error:
            if self._arrays.has_blocked(error):
                raise WriteBlocked from error
            return _Outcome({})
        digests = {name: digest_table(pa.table([array], [name])) for name, (array, _) in columns.items()}
        return _Outcome(digests, None if is_main_thread() else next_draws())


def _with_stand_in_cells(name: str, batch: MutableMapping) -> None:
    batch[name] = list(map(state_changes.stand_in, batch[name]))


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
