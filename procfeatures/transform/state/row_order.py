"""The trial that takes a function back to its first state, and gives it a few rows in two orders.

It needs no idea of how the function keeps its entries or shows them in the outputs. It does need two rows that add
entries, and a state that we can take back whole.
"""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import pyarrow as pa

from procfeatures.hashing.objects import captured_by
from procfeatures.transform.state.change_history import gains_since
from procfeatures.transform.state.held_state import HeldState
from procfeatures.transform.state.own_memory import OwnMemory
from procfeatures.transform.state.plain_data import is_plain
from procfeatures.transform.state.rerun import Outcome, Rerun, always_differ
from procfeatures.transform.user_code import UserCode

_ROWS_PER_HOLDER = 3
_MOST_CHOSEN = 12
_FEWEST_SEARCHED = 16
_SECONDS_TO_SEARCH = 0.1
_MOST_ENTRIES = 5000
# A row that adds more entries has loaded a table.
_MOST_FOR_A_ROW = 200


def can_go_back(code: UserCode, state: HeldState) -> bool:
    """Whether the function has added only a little plain data. It must not load a model or a large table again."""
    first = code.history.first_snapshots(state)
    if code.history.has_switched() or code.is_slow_to_inspect:
        return False
    if code.history.gains.total() > _MOST_ENTRIES:
        return False
    if code.effects.opened.written or any(size and not items for size, items in first.values()):
        return False
    old = {id(item) for _, items in first.values() for item in items}
    return all(id(item) in old or is_plain(item) for items in state.contents(first).values() for item in items)


def order_reaches_outputs(rerun: Rerun, state: HeldState, memory: OwnMemory, batches: Sequence[pa.Table]) -> bool:
    """Whether a row of these batches comes out differently after the others than when it is the first."""
    code = rerun.code
    with memory.put_back() as undo:
        undo.is_whole = True
        state.put({number: items for number, (_, items) in code.history.first_snapshots(state).items()})
        if captured_by(code.function).digest != code.captured.digest:
            return False
        with memory.put_back():
            chosen = _rows_that_add_entries(code, _rows_in_turn(rerun, batches))
        matters = len(chosen) > 1 and _order_matters(memory, chosen)
        # This leaves whatever the function sets outside its memory as the real batches left it.
        for table in batches:
            replace(rerun, table=table)()
    return matters


def _order_matters(memory: OwnMemory, rows: Sequence[Rerun]) -> bool:
    def after_each_other(some: Sequence[Rerun]) -> list[Outcome]:
        """The outcomes of a second round, in which no random numbers are drawn to make an entry."""
        with memory.put_back():
            for row in some:
                row()
            return [row() for row in some]

    def pair(at: int) -> tuple[Outcome, Outcome]:
        return after_each_other([rows[at]])[0], after_each_other(rows)[at]

    for at, together in enumerate(after_each_other(rows)):
        (alone,) = after_each_other([rows[at]])
        if alone.differences(together) and always_differ(partial(pair, at)):
            return True
    return False


def _rows_in_turn(rerun: Rerun, batches: Sequence[pa.Table]) -> Iterator[Rerun]:
    """The first row of each batch, then the second, and so on for a limited time. In sorted data, few are needed."""
    deadline = time.monotonic() + _SECONDS_TO_SEARCH
    for at in range(max(map(len, batches))):
        yield from (replace(rerun, table=table.slice(at, 1)) for table in batches if at < len(table))
        if at >= _FEWEST_SEARCHED and time.monotonic() > deadline:
            return


def _rows_that_add_entries(code: UserCode, rows: Iterable[Rerun]) -> list[Rerun]:
    """The first few for each holder, so that a memo of words hides no list of classes."""
    state = HeldState([code.function], unwatched=[])
    lacking = code.history.gains.copy()
    counts: Counter[Hashable] = Counter()
    chosen = []
    for row in rows:
        if row().has_failed:
            return []
        changes = state.changes()
        gains = gains_since(state, changes, state.assigned_since(changes))
        if gains.total() > _MOST_FOR_A_ROW:
            return []
        if any(counts[holder] < _ROWS_PER_HOLDER for holder in gains):
            chosen.append(row)
        counts.update(gains.keys())
        lacking -= gains
        if len(chosen) == _MOST_CHOSEN or all(counts[holder] >= _ROWS_PER_HOLDER for holder in lacking):
            break
    return chosen
