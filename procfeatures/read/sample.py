"""A few rows of any dataset, as a `DataLoader` would get them."""

from collections.abc import Collection

from datasets import Dataset, IterableDataset

from procfeatures.compat.global_state import keep_random_state
from procfeatures.compat.hf_stream import Row
from procfeatures.read.base import Format
from procfeatures.read.table import TableReader
from procfeatures.sources import Source, arrow_rows, spread
from procfeatures.stream_restarts import check_starts_over


def is_stored(source: Source) -> bool:
    """Whether a split's rows are those of its Arrow table, and are not made as they are read."""
    return isinstance(source, Dataset) and not getattr(source, "is_lazy", False) and not has_transform(source)


def has_transform(source: Source) -> bool:
    return isinstance(source, Dataset) and source.format["type"] == "custom"


def sample_rows(source: Source, count: int, columns: Collection[str] | None = None) -> dict[int, Row]:
    """Up to `count` rows by their index: from across a dataset, or from the start of a stream."""
    if isinstance(source, IterableDataset):
        check_starts_over(source)
        with keep_random_state():
            return {index: _only(row, columns) for index, row in enumerate(source.take(count))}
    return rows_at(source, spread(len(source), count).tolist(), columns)


def rows_at(source: Dataset, chosen: list[int], columns: Collection[str] | None) -> dict[int, Row]:
    if not is_stored(source):
        with keep_random_state():
            return {index: _only(source[index], columns) for index in chosen}
    if not chosen:
        return {}
    names = [name for name in source.column_names if columns is None or name in columns]
    reader = TableReader(arrow_rows(source)[chosen], source.features, Format("torch", names))
    return dict(zip(chosen, reader.rows(range(len(chosen))), strict=True))


def _only(row: Row, columns: Collection[str] | None) -> Row:
    return row if columns is None else {name: value for name, value in row.items() if name in columns}
