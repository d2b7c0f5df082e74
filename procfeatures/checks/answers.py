"""Finds answers that lack their end token, from which a model would learn never to stop."""

from __future__ import annotations

from collections.abc import Collection

import numpy as np

from procfeatures.checks.report import Faults
from procfeatures.columns.vectors import Vectors

_WHAT = "an answer without its end token"
_FIX = "Truncation may have cut it off, and the model would learn not to stop. Raise max_length, or remove those rows."


class AnswerEnds:
    """Accumulates one column of labels. An answer is open if its last token carries loss and is no special token."""

    def __init__(self, column: str, end_tokens: Collection[int]) -> None:
        self.column = column
        self.end_tokens = np.array(sorted(end_tokens), np.int64)
        self._open = Faults()
        self._has_closed = False
        # The length of the longest open answer's text, and how many are that long.
        self._longest = 0
        self._at_longest = 0

    def add_conversations(
        self, ids: Vectors, counted: np.ndarray, real: np.ndarray | None, positions: np.ndarray
    ) -> None:
        """Add rows or packs in which answers follow prompts. `counted` flags the tokens that carry loss."""
        kept = slice(None) if real is None else real
        rows = np.repeat(ids.rows, ids.lengths)[kept]
        positions = positions[kept]
        counted = counted[kept]
        if not rows.size:
            return
        is_first = (np.diff(positions, prepend=-2) != 1) | (np.diff(rows, prepend=-1) != 0)
        firsts = np.flatnonzero(is_first)
        lengths = np.diff(firsts, append=len(rows))
        lasts = firsts + lengths - 1
        is_word = ~np.isin(ids.values[kept], self.end_tokens)
        # Plain text has loss on all but its first token and those that stand for media. A shared prefix is a prompt.
        follows_prefix = (positions[firsts] > 0) & (rows[firsts] == rows[firsts - 1]) & (firsts > 0)
        has_prompt = np.logical_or.reduceat(is_word & ~counted & ~is_first, firsts) | follows_prefix
        is_answer = has_prompt & np.logical_or.reduceat(counted, firsts)
        self._add(rows[firsts][is_answer], lengths[is_answer], (counted & is_word)[lasts][is_answer])

    def add_targets(self, labels: Vectors, lengths: np.ndarray) -> None:
        """Add target texts, of a tokenizer that ends every text with one of the end tokens."""
        is_open = labels.count(np.isin(labels.values, self.end_tokens)) == 0
        self._add(labels.rows[lengths > 0], lengths[lengths > 0], is_open[lengths > 0])

    def problems(self) -> list[str]:
        """If no answer has an end token, the data may be meant so. Several that share the longest length were cut."""
        return self._open.sentences() if self._has_closed or self._at_longest > 1 else []

    def _add(self, rows: np.ndarray, lengths: np.ndarray, is_open: np.ndarray) -> None:
        self._has_closed |= not is_open.all()
        self._open.add(self.column, rows[is_open], _WHAT, _FIX)
        longest = int(lengths[is_open].max(initial=0))
        if longest > self._longest:
            self._longest = longest
            self._at_longest = 0
        self._at_longest += int(np.count_nonzero(lengths[is_open] == self._longest))
