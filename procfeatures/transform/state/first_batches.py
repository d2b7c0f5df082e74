"""`FirstBatches`: the first few batches that have added to a function's state."""

import pyarrow as pa

# Two entries show whether the second depends on the first. A call before them may have loaded a table.
_BATCHES = 3


class FirstBatches:
    """One process has one for each function, so that a run also has the probe's batches."""

    def __init__(self) -> None:
        self._tables: list[pa.Table] = []
        self._has_ended = False

    def including(self, table: pa.Table) -> list[pa.Table]:
        """Add a batch, and return them all. After the first few, there are none."""
        if self._has_ended:
            return []
        tables = [*self._tables, table]
        self._has_ended = len(tables) >= _BATCHES
        self._tables = [] if self._has_ended else tables
        return tables
