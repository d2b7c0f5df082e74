"""`Listing`: shows a collection as a list of names, so that one trial serves all the ways to keep a list of classes."""

from __future__ import annotations

import copy
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import is_dataclass
from itertools import islice
from numbers import Integral
from types import SimpleNamespace
from typing import Any

import numpy as np
import pandas as pd
import torch

from procfeatures.transform.state.stand_ins import Entry, hashable, stand_in_for

_ARRAYS = (np.ndarray, torch.Tensor, pd.Index)
_CONTAINERS = (list, tuple, set, frozenset, dict, OrderedDict)
_MOST_FIELDS = 16


class Listing:
    """A collection whose records each have a name, and perhaps a number that rises by one from record to record.

    A record is a name alone, a dict, a tuple or an object. Those of a dict are its pairs, so the name may be the key,
    as in `label2id`, or the value, as in `id2label`. `get` gives the collection, and `put` gives it other records.
    """

    def __init__(self, get: Callable[[], object], put: Callable[[list], None]) -> None:
        self.get = get
        self._put = put
        rows = list(map(_fields, records_in(get())))
        columns = {field: [row.get(field) for row in rows] for field in islice(rows[-1], _MOST_FIELDS)}
        numbers = [field for field, values in columns.items() if _rise_by_one(values)]
        names = [field for field, values in columns.items() if _are_names(values)]
        #: The field that has the name, or None. It is one that does not rise by one, if there is a choice.
        self.name = min(names, key=numbers.__contains__, default=None)
        #: The fields that number the records.
        self.numbers = [field for field in numbers if field != self.name]

    def __len__(self) -> int:
        return len(records_in(self.get()))

    def entries(self) -> list[Entry]:
        collection = self.get()
        is_in_array = isinstance(collection, _ARRAYS)
        return [Entry(_fields(record).get(self.name), record, is_in_array) for record in records_in(collection)]

    def added_since(self, earlier: Iterable[object]) -> list[Entry]:
        """The entries that the `earlier` records lack. There are none if one of those is gone."""
        old = {hashable(_fields(record).get(self.name)) for record in earlier}
        entries = self.entries()
        has_kept_all = self.name is not None and old <= set(map(hashable, entries))
        return [entry for entry in entries if hashable(entry) not in old] if has_kept_all else []

    def fill(self, entries: Iterable[Entry]) -> None:
        """The records after an extra entry get higher numbers, as if it had come before them."""
        records: list[object] = []
        last: dict = {}
        for entry in entries:
            own = _fields(entry.record)
            changed = {} if own.get(self.name) is entry.name else {self.name: entry.name}
            for field in self.numbers:
                if isinstance(own.get(field), Integral) and isinstance(last.get(field), Integral):
                    changed |= {field: last[field] + 1} if own[field] <= last[field] else {}
            records.append(_with_fields(entry.record, changed) if changed else entry.record)
            last = {**own, **changed}
        self._put(records)


def has_grown(old: Any, new: Any) -> bool:
    """Whether a variable was given a longer collection, as in `names = names + new`."""
    return _can_be_rebuilt(old) and _can_be_rebuilt(new) and len(old) < len(new)


def records_in(collection: object) -> list:
    if isinstance(collection, dict):
        return list(collection.items())
    if isinstance(collection, _ARRAYS):
        return collection.tolist() if collection.ndim == 1 else []
    return list(collection) if isinstance(collection, _CONTAINERS) else []


def rebuilt(like: Any, records: list) -> object:
    """A collection of the type of `like`. That is `like` itself if it has these records."""
    if list(map(_marks, records)) == list(map(_marks, records_in(like))):
        return like
    if isinstance(like, np.ndarray):
        return np.array(records, dtype=object if like.dtype == object else None)
    if isinstance(like, torch.Tensor):
        return torch.tensor(records, device=like.device)
    return pd.Index(records) if isinstance(like, pd.Index) else type(like)(records)


def _can_be_rebuilt(value: object) -> bool:
    if isinstance(value, torch.Tensor):
        return value.ndim == 1 and value.dtype == torch.int64 and value.layout == torch.strided and not value.is_meta
    if type(value) in (np.ndarray, pd.Index):
        return value.ndim == 1 and value.dtype.kind in "iUO"  # type: ignore[attr-defined]
    return type(value) in _CONTAINERS


def _marks(record: object) -> list[object]:
    return list(map(hashable, _fields(record).values()))


def _fields(record: object) -> Mapping:
    if type(record) is dict:
        return record
    if isinstance(record, (tuple, list)):
        return dict(enumerate(record))
    return vars(record) if _has_attributes(record) else {"": record}


def _has_attributes(record: object) -> bool:
    return type(record) is SimpleNamespace or (is_dataclass(type(record)) and hasattr(record, "__dict__"))


def _with_fields(record: object, changed: Mapping) -> object:
    fields = {**_fields(record), **changed}
    if type(record) is dict:
        return fields
    if isinstance(record, tuple):
        return tuple.__new__(type(record), fields.values())  # This also makes a named tuple.
    if isinstance(record, list):
        return list(fields.values())
    if not _has_attributes(record):
        return fields[""]
    copied = copy.copy(record)
    vars(copied).update(changed)
    return copied


def _rise_by_one(values: list) -> bool:
    are_whole = all(isinstance(value, Integral) and not isinstance(value, bool) for value in values)
    return are_whole and all(int(value) - int(values[0]) == place for place, value in enumerate(values))


def _are_names(values: list) -> bool:
    return stand_in_for(values[-1]) is not None and len(set(map(hashable, values))) == len(values)
