"""Finds out whether a dataset's masks hold only 0 and 255, so that 255 is an object and not the ignore index."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import islice

import numpy as np
import pyarrow as pa
from datasets import Dataset, Features

from procfeatures.errors import is_row_fault
from procfeatures.sources import Source, arrow_rows, spread, tables_in
from procfeatures.targets.masks import MapLoader

_ROWS = 2000
_STREAM_ROWS = 256


def are_binary(splits: Iterable[tuple[Source, Features]], column: str, loader: MapLoader) -> bool:
    """The search ends at the first mask with another value, which in most datasets is the first of all."""
    for source, features in splits:
        if column not in features:
            continue
        for table in _tables(source, features):
            if _has_other_values(table[column], features, column, loader):
                return False
    return True


def _tables(source: Source, features: Features) -> Iterator[pa.Table]:
    if isinstance(source, Dataset):
        rows = arrow_rows(source)
        chosen = spread(len(rows), _ROWS).tolist() if len(rows) else []
        return (rows[row : row + 1] for row in chosen)
    return (table for table, _ in islice(tables_in(source, features, 1), _STREAM_ROWS))


def _has_other_values(cells: pa.ChunkedArray, features: Features, column: str, loader: MapLoader) -> bool:
    feature = features[column]
    is_many = loader.is_many(feature)
    try:
        (cell,) = loader.cells(cells, feature)
        masks = [loader.load(each, feature.feature) for each in cell] if is_many else [loader.load(cell, feature)]  # type: ignore[attr-defined]
    except Exception as error:
        if not is_row_fault(error):
            raise
        return False  # It is a bad row, which is reported when it is processed.
    return any(((mask != 0) & (mask != 255)).any() for mask in map(np.asarray, masks))
