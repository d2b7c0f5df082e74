"""`with_transform` on a dataset that reads as tensors: the transform gets tensors too."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
from datasets import Features

from procfeatures.columns.shapes import loosen
from procfeatures.columns.views import has_numbers
from procfeatures.compat.hf_stream import Row
from procfeatures.read.base import Format, Reader, RowKey
from procfeatures.read.table import TableReader


@dataclass(frozen=True)
class TypedTransform:
    """Wraps the user's transform for datasets' own code, such as `map`, and converts its lists to tensors first."""

    transform: Callable[[Any], Any]
    features: Features
    type: str

    def __call__(self, batch: Mapping[str, list]) -> object:
        numeric = Features({name: self.features[name] for name in batch if has_numbers(self.features.get(name))})
        table = pa.Table.from_pydict({name: batch[name] for name in numeric}, loosen(numeric).arrow_schema)
        typed = TableReader(table, numeric, Format(self.type)).read(slice(None)) if numeric else {}
        return self.transform({**batch, **typed})


@dataclass(frozen=True)
class TransformedReader:
    """Applies a transform on read. `inner` reads the columns that it gets, and `others` those that bypass it."""

    transform: Callable[[Any], Any]
    inner: Reader
    others: Reader | None = None

    def row(self, index: int) -> Row:
        return self.read(index)

    def rows(self, keys: Iterable[int]) -> list[Row]:
        keys = list(keys)
        batch = self.read(keys)
        return [{name: values[at] for name, values in batch.items()} for at in range(len(keys))]

    def read(self, key: RowKey) -> Row:
        if isinstance(key, (int, np.integer)):
            return self.rows([int(key)])[0]
        batch = {**self.transform(self.inner.read(key))}
        if self.others is not None:
            batch.update(self.others.read(key))
        return batch

    def only(self, name: str) -> TransformedReader:
        return replace(self, inner=self.inner.only(name), others=None)
