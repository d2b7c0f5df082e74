"""Finds out whether a dataset's masks hold only 0 and 255, so that 255 is an object and not the ignore index."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa
from datasets import Dataset, Features

from procfeatures.errors import ProcFeaturesError, SchemaError, is_row_fault
from procfeatures.modalities.base import MaskValues
from procfeatures.sources import Source, arrow_rows, spread, tables_in
from procfeatures.targets.mask_kinds import judge
from procfeatures.targets.masks import MapLoader

_ROWS = 2000
_STREAM_ROWS = 256


def sampled_mask_values(splits: Iterable[tuple[Source, Features]], column: str, loader: MapLoader) -> MaskValues:
    try:
        return judge(
            mask
            for source, features in splits
            if column in features
            for table in _tables(source, features)
            for mask in _masks(table[column], features[column], loader)
        )
    except SchemaError as error:
        raise ProcFeaturesError(f"Column {column!r}: {error}.") from None


def _tables(source: Source, features: Features) -> Iterator[pa.Table]:
    if isinstance(source, Dataset):
        rows = arrow_rows(source)
        chosen = spread(len(rows), _ROWS).tolist() if len(rows) else []
        np.random.default_rng(0).shuffle(rest := chosen[1:])  # A search that ends early still covers the dataset.
        return (rows[row : row + 1] for row in (*chosen[:1], *rest))
    return (table for table, _ in islice(tables_in(source, features, 1), _STREAM_ROWS))


def _masks(cells: pa.ChunkedArray, feature: Any, loader: MapLoader) -> list[np.ndarray]:
    is_many = loader.is_many(feature)
    try:
        (cell,) = loader.cells(cells, feature)
        masks = [loader.load(each, feature.feature) for each in cell] if is_many else [loader.load(cell, feature)]  # type: ignore[attr-defined]
    except Exception as error:
        if not is_row_fault(error):
            raise
        return []  # It is a bad row, which is reported when it is processed.
    return list(map(np.asarray, masks))
