"""The option `ignore=`: which columns and fields it names, and removing those fields from a value."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from procfeatures.columns.features import plain_name


@dataclass(frozen=True)
class Ignored:
    columns: tuple[str, ...] = ()
    #: For each column, the dotted paths inside it, as plain names.
    fields: dict[str, tuple[str, ...]] = field(default_factory=dict)

    @classmethod
    def parse(cls, entries: Collection[str], columns: Collection[str]) -> Ignored:
        """An entry is a column, a field of one as in "messages.name", or a field of any column as in "name"."""
        fields: dict[str, tuple[str, ...]] = {}
        for entry in sorted(set(entries) - set(columns)):
            owners = [column for column in columns if entry.startswith(f"{column}.")]
            for column in owners or columns:
                path = plain_name(entry.removeprefix(f"{column}."))
                fields[column] = (*fields.get(column, ()), path)
        return cls(tuple(column for column in columns if column in entries), fields)

    def inside(self, *columns: str) -> frozenset[str]:
        return frozenset(path for column in columns for path in self.fields.get(column, ()))


def without_fields(value: Any, paths: Collection[str]) -> Any:
    """A copy of a value without the fields at these paths. A path passes through lists."""
    if paths and isinstance(value, list):
        return [without_fields(item, paths) for item in value]
    if not paths or not isinstance(value, dict):
        return value
    kept = {}
    for key, item in value.items():
        name = plain_name(key)
        if name not in paths:
            inner = [path.removeprefix(f"{name}.") for path in paths if path.startswith(f"{name}.")]
            kept[key] = without_fields(item, inner)
    return kept


def or_ignore(name: str) -> str:
    """The end of an error about a part of a row that cannot be used."""
    return f'or pass ignore=["{name}"] to go without it'
