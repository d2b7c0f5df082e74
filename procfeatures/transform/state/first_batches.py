"""`FirstBatches`: the first few batches that have added to a function's state."""

import pyarrow as pa

# Two entries show whether the second depends on the first. A call before them may have loaded a table.
_BATCHES = 3
# A slower call may have loaded or downloaded something, which a trial must not have it do again.
_MOST_SECONDS = 0.25


class FirstBatches:
    """One process has one for each function, so that a run also has the probe's batches."""

    def __init__(self) -> None:
        #: None once no more batches are wanted.
        self._tables: list[pa.Table] | None = []

    def add(self, table: pa.Table, seconds: float) -> list[pa.Table]:
        """Return the batches to try, which include this one. After the first few, or a slow one, there are none."""
        earlier = self._tables
        if earlier is None or seconds > _MOST_SECONDS:
            self._tables = None
            return []
        tables = [*earlier, table]
        self._tables = tables if len(tables) < _BATCHES else None
        return tables
