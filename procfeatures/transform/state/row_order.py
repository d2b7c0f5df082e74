"""The trial that takes a function back to its first state, and gives it a few rows in two orders.

It needs no idea of how the function keeps its entries or shows them in the outputs. It does need two rows that add
entries, and a state that we can take back whole.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice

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
_MOST_SEARCHED = 3000
_MOST_ENTRIES = 5000
# The trial hashes all that the function holds, to be sure that it has the first state.
_MOST_SECONDS_TO_HASH = 1.0


def can_go_back(code: UserCode, state: HeldState) -> bool:
    """Whether the function has added only a little plain data. It must not load a model or a large table again."""
    first = code.history.first_snapshots(state)
    if code.seconds_to_inspect > _MOST_SECONDS_TO_HASH or code.history.gains.total() > _MOST_ENTRIES:
        return False
    if code.effects.opened.written or any(size and not items for size, items in first.values()):
        return False
    old = {id(item) for _, items in first.values() for item in items}
    return all(id(item) in old or is_plain(item) for items in state.contents(first).values() for item in items)


def order_reaches_outputs(rerun: Rerun, state: HeldState, memory: OwnMemory, batches: Sequence[pa.Table]) -> bool:
    """Whether a row of these batches comes out differently after the others than when it is the first."""
    code = rerun.code

    def after(earlier: Iterable[Rerun], row: Rerun) -> Outcome:
        with memory.put_back(leaves_switches=True):
            for each in earlier:
                each()
            return row()

    def pair(chosen: Sequence[Rerun], row: Rerun) -> tuple[Outcome, Outcome]:
        """The row has been seen before in both, so that making its entries draws no random numbers in either."""
        return after([row], row), after(chosen, row)

    with memory.put_back(leaves_switches=True):
        state.put({number: items for number, (_, items) in code.history.first_snapshots(state).items()})
        if captured_by(code.function).digest != code.captured.digest:
            return False
        rows = (replace(rerun, table=table.slice(at, 1)) for table in batches for at in range(len(table)))
        with memory.put_back(leaves_switches=True):
            chosen = _rows_that_add_entries(code, islice(rows, _MOST_SEARCHED))
        return len(chosen) > 1 and any(always_differ(partial(pair, chosen, row)) for row in chosen)


def _rows_that_add_entries(code: UserCode, rows: Iterable[Rerun]) -> list[Rerun]:
    """The first few for each holder, so that a memo of words hides no list of classes."""
    state = HeldState([code.function], unwatched=[])
    lacking = code.history.gains.copy()
    counts: Counter[Hashable] = Counter()
    chosen = []
    for row in rows:
        if row().has_failed:
            return []
        gains = gains_since(state, state.changes())
        if any(counts[holder] < _ROWS_PER_HOLDER for holder in gains):
            chosen.append(row)
        counts.update(gains.keys())
        lacking -= gains
        if len(chosen) == _MOST_CHOSEN or all(counts[holder] >= _ROWS_PER_HOLDER for holder in lacking):
            break
    return chosen
