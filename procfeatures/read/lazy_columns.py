"""The row or batch that a `map` or `filter` function gets. Each column is converted when it is first read."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

import pyarrow as pa
from datasets import Features

from procfeatures.read.base import Format
from procfeatures.read.table import TableReader

_UNREAD = object()


class ColumnReaders(dict[str, TableReader]):
    """A reader for each column of a table, made on first use."""

    def __init__(self, table: pa.Table, features: Features, form: Format) -> None:
        self._table = table
        self._features = features
        self._form = form
        self._unread = dict.fromkeys(table.column_names, _UNREAD)

    def __missing__(self, name: str) -> TableReader:
        self[name] = TableReader(self._table.select([name]), self._features, self._form)
        return self[name]

    def value(self, name: str, row: int | None) -> object:
        """A new copy of one row of a column, or of the whole column if `row` is None."""
        return (self[name].read(slice(None)) if row is None else self[name].row(row))[name]

    def lazily(self, row: int | None) -> LazyColumns:
        return LazyColumns(self._unread.copy(), self.value, row)


class LazyColumns(MutableMapping[str, Any]):
    __slots__ = ("_read", "_row", "_values")

    def __init__(self, values: dict[str, Any], read: Callable[[str, int | None], object], row: int | None) -> None:
        self._values = values
        self._read = read
        self._row = row

    def is_unread(self, name: str) -> bool:
        return self._values.get(name) is _UNREAD

    def __getitem__(self, name: str) -> Any:
        value = self._values[name]
        if value is _UNREAD:
            value = self._read(name, self._row)
            self._values[name] = value
        return value

    def __setitem__(self, name: str, value: object) -> None:
        self._values[name] = value

    def __delitem__(self, name: str) -> None:
        del self._values[name]

    def __contains__(self, name: object) -> bool:
        return name in self._values

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def copy(self) -> LazyColumns:
        return LazyColumns(self._values.copy(), self._read, self._row)

    __copy__ = copy

    def __or__(self, other: Mapping[str, object]) -> LazyColumns:
        return self.copy().__ior__(other)

    def __ior__(self, other: Mapping[str, object]) -> LazyColumns:
        self.update(other)
        return self

    def __ror__(self, other: Mapping[str, object]) -> dict[str, object]:
        return {**other, **self}

    def __reduce__(self) -> tuple[type, tuple]:
        return dict, (dict(self),)

    def __repr__(self) -> str:
        return repr(dict(self))
