"""The `Reader` interface, the `Format` that a reader returns rows in, and the parsing of row indices."""

import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from procfeatures.compat.hf_stream import Row

#: An index that selects rows of a `Dataset`.
RowKey = int | np.integer | slice | Iterable[int]


@dataclass(frozen=True)
class Format:
    """How to read. The fields mean what they mean in `Dataset.set_format`; `copy=False` hands out views."""

    type: str = "torch"
    columns: Sequence[str] | None = None
    output_all_columns: bool = False
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    copy: bool = True

    @property
    def is_writable(self) -> bool:
        """torch has no read-only tensors, so its views need a private table."""
        return not self.copy and self.type == "torch"

    def converts(self, name: str) -> bool:
        return self.columns is None or name in self.columns

    def includes(self, name: str) -> bool:
        return self.output_all_columns or self.converts(name)


class Reader(Protocol):
    """Reads a dataset's rows in one format. A stored dataset has a `TableReader`, and a lazy one processes them."""

    def row(self, index: int) -> Row: ...

    def rows(self, keys: Iterable[int]) -> list[Row]:
        """Several rows, each as a dict of its own."""

    def read(self, key: RowKey) -> Row:
        """One row for an integer, and otherwise several as a batch of columns."""

    def only(self, name: str) -> "Reader":
        """A reader of one column, which need not be among the format's columns."""


def positions_of(key: Any, size: int) -> int | np.ndarray:
    """A row number or an array of them, none negative, from anything that indexes a `Dataset`."""
    if isinstance(key, slice):
        return np.arange(*key.indices(size))
    many = isinstance(key, Iterable) and getattr(key, "ndim", 1) > 0
    if not many:
        positions = np.asarray(operator.index(key))
    elif isinstance(key, np.ndarray):
        positions = key
    else:
        positions = np.asarray(list(key))
    if isinstance(key, bool) or positions.ndim > 1 or (positions.size and positions.dtype.kind not in "iu"):
        raise TypeError(f"A dataset is indexed by a column name, an integer, a slice or integers, not by {key!r}.")
    positions = positions.astype(np.int64)
    if positions.size and not 0 <= positions.min() <= positions.max() < size:
        outside = (positions >= size) | (positions < -size)
        if outside.any():
            raise IndexError(f"Invalid key: {positions[outside].flat[0]} is out of bounds for size {size}")
        positions = positions % size
    return positions if many else int(positions)
