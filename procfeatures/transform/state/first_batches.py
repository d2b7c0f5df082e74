"""`FirstBatches`: the first few batches that have added to a function's state."""

import pyarrow as pa

# Two entries show whether the second depends on the first. A call before them may have loaded a table.
_BATCHES = 3
# A slower call may have loaded or downloaded something, which a trial must not have it do again.
_MOST_SECONDS = 0.25


class FirstBatches:
    """One process has one for each function, so that a run also has the probe's batches."""

    def __init__(self) -> None:
        self._tables: list[pa.Table] = []
        self._has_ended = False

    def add(self, table: pa.Table, seconds: float) -> list[pa.Table]:
        """Return the batches to try, which include this one. After the first few, or a slow one, there are none."""
        tables = [] if self._has_ended or seconds > _MOST_SECONDS else [*self._tables, table]
        self._has_ended = len(tables) in (0, _BATCHES)
        self._tables = [] if self._has_ended else tables
        return tables
