"""A numeric column of many rows as one flat array, for checking all of its values at once."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Vectors:
    """The innermost lists of a column, concatenated. A scalar counts as a list of one."""

    values: np.ndarray
    #: The length of each list, and the row that it belongs to. A row may have several lists, or none.
    lengths: np.ndarray
    rows: np.ndarray

    def count(self, flags: np.ndarray) -> np.ndarray:
        """How many values of each list are flagged."""
        counts = np.zeros(len(self.lengths), np.int64)
        filled = self.lengths > 0
        if flags.size:
            counts[filled] = np.add.reduceat(flags, self.starts[filled], dtype=np.int64)
        return counts

    def rows_with(self, flags: np.ndarray) -> np.ndarray:
        return self.rows[self.count(flags) > 0] if flags.any() else self.rows[:0]

    @property
    def starts(self) -> np.ndarray:
        return np.cumsum(self.lengths) - self.lengths
