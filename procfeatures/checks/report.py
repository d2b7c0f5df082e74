"""The `Report` that `check` returns, and the counters of faulty rows and of values that go into it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from html import escape

import numpy as np

_ROWS_NAMED = 5
_CLASSES_NAMED = 8


@dataclass(frozen=True, repr=False)
class Report:
    """What `check` found. Print it."""

    lines: list[str]
    #: A sentence for each thing that will break or spoil training.
    problems: list[str]

    def __repr__(self) -> str:
        verdict = ["Problems:", *(f"- {problem}" for problem in self.problems)] if self.problems else ["No problems."]
        return "\n".join([*self.lines, *verdict])

    def _repr_html_(self) -> str:
        return f'<pre style="white-space:pre-wrap">{escape(repr(self))}</pre>'


@dataclass
class Faults:
    """For each fault, how many rows have it, and the indices of the first few."""

    counts: Counter[tuple[str, str, str]] = field(default_factory=Counter)
    firsts: dict[tuple[str, str, str], np.ndarray] = field(default_factory=dict)

    def add(self, column: str, rows: np.ndarray, what: str, fix: str) -> None:
        """Record a fault in some rows. `what` completes the sentence "Column 'x' has ..."."""
        if rows.size:
            key = (column, what, fix)
            rows = np.unique(rows)
            self.counts[key] += len(rows)
            self.firsts[key] = np.union1d(self.firsts.get(key, rows[:0]), rows[:_ROWS_NAMED])[:_ROWS_NAMED]

    def unusual(self) -> Faults:
        """These faults without each column's most common one, which is taken to be normal.

        "None" counts as normal only if the column has no other entry.
        """
        rest = Faults(self.counts.copy(), self.firsts)
        for column in {column for column, _, _ in self.counts}:
            own = [key for key in self.counts if key[0] == column]
            del rest.counts[max(own, key=lambda key: (key[1] != "None", self.counts[key]))]
        return rest

    def sentences(self) -> list[str]:
        return [
            f"Column {column!r} has {what} in {rows_text(self.firsts[column, what, fix].tolist(), count)}. {fix}"
            for (column, what, fix), count in self.counts.items()
        ]


def single_value(column: str, value: object) -> str:
    return (
        f"Column {column!r} has only the label {value!r} in the rows that were read, so there is nothing to tell "
        "apart. Check how the labels were made. If the rows are sorted by label, shuffle before you split or stream."
    )


def rows_text(first: Sequence[int], count: int) -> str:
    more = f" and {count - len(first):,} more" if count > len(first) else ""
    return f"{'row' if count == 1 else 'rows'} {', '.join(map(str, first))}{more}"


class Tally(Counter[int]):
    """How often each integer was seen. Its memory does not grow with the number of rows."""

    def add(self, values: np.ndarray) -> None:
        if values.size and 0 <= values.min() <= values.max() < 1 << 20:
            counts = np.bincount(values.astype(np.int64, copy=False))
            found = np.flatnonzero(counts)
            self.update(dict(zip(found.tolist(), counts[found].tolist(), strict=True)))
        else:
            found, counts = np.unique(values, return_counts=True)
            self.update(dict(zip(found.tolist(), counts.tolist(), strict=True)))

    def as_lengths(self, unit: str) -> str:
        lengths = sorted(self)
        shares = np.cumsum([self[length] for length in lengths]) / self.total()
        at = {percent: lengths[int(np.searchsorted(shares, percent / 100 - 1e-9))] for percent in (50, 90, 99)}
        return f"{lengths[0]:,} to {lengths[-1]:,} {unit} (median {at[50]:,}, 90% {at[90]:,}, 99% {at[99]:,})"

    def as_classes(self, names: Sequence[str]) -> str:
        def described(number: int, count: int) -> str:
            return f"{names[number] if 0 <= number < len(names) else number} {count / self.total():.1%}"

        ranked = [described(*pair) for pair in self.most_common()]
        if len(ranked) > _CLASSES_NAMED:
            ranked = [*ranked[: _CLASSES_NAMED - 1], "...", ranked[-1]]
        return f"{len(self)} {'class' if len(self) == 1 else 'classes'}: {', '.join(ranked)}"
