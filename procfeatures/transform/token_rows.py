"""`TokenRows`: the token ids of some rows as flat arrays, from a tokenizer's columns or a processor's output."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from procfeatures.columns.arrays import list_lengths
from procfeatures.fastpath.tokenizer_base import Columns


@dataclass(frozen=True)
class TokenRows:
    ids: np.ndarray
    #: Which tokens are not padding.
    real: np.ndarray
    lengths: np.ndarray

    @classmethod
    def of_columns(cls, columns: Columns) -> TokenRows:
        def flat(name: str) -> np.ndarray:
            return columns[name][0].flatten().to_numpy(zero_copy_only=False)

        ids = flat("input_ids")
        real = flat("attention_mask") != 0 if "attention_mask" in columns else np.ones(len(ids), bool)
        return cls(ids, real, list_lengths(columns["input_ids"][0]))

    @classmethod
    def of_output(cls, output: Mapping[str, Any]) -> TokenRows:
        """The first row of a processor's output."""
        ids = np.asarray(output["input_ids"][0], np.int64)
        real = np.asarray(output["attention_mask"][0]) != 0 if "attention_mask" in output else np.ones(len(ids), bool)
        return cls(ids, real, np.array([len(ids)]))

    @cached_property
    def starts(self) -> np.ndarray:
        """Where each row starts, and where the last ends."""
        return np.concatenate([[0], np.cumsum(self.lengths)])

    @cached_property
    def real_lengths(self) -> np.ndarray:
        return self.count(self.real)

    def count(self, mask: np.ndarray) -> np.ndarray:
        """How many tokens of each row a mask has."""
        return np.diff(np.searchsorted(np.flatnonzero(mask), self.starts))

    def ends(self) -> tuple[np.ndarray, np.ndarray]:
        """The positions of the first and the last real token of each row that has any."""
        positions = np.flatnonzero(self.real)
        bounds = np.searchsorted(positions, self.starts)
        has_any = bounds[1:] > bounds[:-1]
        return positions[bounds[:-1][has_any]], positions[bounds[1:][has_any] - 1]

    def real_positions(self, row: int) -> np.ndarray:
        return self.starts[row] + np.flatnonzero(self.real[self.starts[row] : self.starts[row + 1]])
