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

from procfeatures.hashing import code
from procfeatures.transform.state.stand_ins import Entry, StandIn, hashable, stand_in_for

_CONTAINERS = (list, tuple, set, frozenset, dict, OrderedDict)
_MOST_FIELDS = 16
# A dict's records are pairs, and this field of them is the key.
_KEY = 0


class Listing:
    """A collection whose records each have a name, and perhaps a number that rises by one from record to record.

    A record is a name alone, a dict, a tuple or an object. Those of a dict are its pairs, so the name may be the key,
    as in `label2id`, or the value, as in `id2label`. `get` gives the collection, and `put` gives it other records.
    """

    def __init__(self, get: Callable[[], object], put: Callable[[list], None]) -> None:
        self.get = get
        self._put = put
        rows = list(map(fields_of, records_in(get())))
        self._length = len(rows)
        columns = {field: [row.get(field) for row in rows] for field in islice(rows[-1], _MOST_FIELDS)}
        numbers = [field for field, values in columns.items() if _rise_by_one(values)]
        names = [field for field, values in columns.items() if _are_names(values)]
        #: The field that has the name, or None. It is one that does not rise by one, if there is a choice.
        self.name = min(names, key=numbers.__contains__, default=None)
        #: The fields that number the records.
        self.numbers = [field for field in numbers if field != self.name]

    def __len__(self) -> int:
        return len(records_in(self.get()))

    @property
    def is_outdated(self) -> bool:
        """Whether another trial has left entries in the collection, so that its numbers may no longer rise by one."""
        return len(self) != self._length

    @property
    def names_are_keys(self) -> bool:
        return isinstance(self.get(), dict) and self.name == _KEY

    def entries(self) -> list[Entry]:
        return [Entry(fields_of(record).get(self.name), record) for record in records_in(self.get())]

    def added_since(self, earlier: Iterable[object]) -> list[Entry]:
        """The entries that the `earlier` records lack. There are none if one of those is gone."""
        old = {hashable(fields_of(record).get(self.name)) for record in earlier}
        entries = self.entries()
        has_kept_all = self.name is not None and old <= set(map(hashable, entries))
        return [entry for entry in entries if hashable(entry) not in old] if has_kept_all else []

    def fill(self, entries: Iterable[Entry]) -> None:
        """The records after an extra entry get higher numbers, as if it had come before them."""
        records: list[object] = []
        last: dict = {}
        for entry in entries:
            own = fields_of(entry.record)
            changed = {} if own.get(self.name) is entry.name else {self.name: entry.name}
            for field in self.numbers:
                if isinstance(own.get(field), Integral) and isinstance(last.get(field), Integral):
                    changed |= {field: last[field] + 1} if own[field] <= last[field] else {}
            records.append(with_fields(entry.record, changed) if changed else entry.record)
            last = {**own, **changed}
        self._put(records)


def has_grown(old: Any, new: Any) -> bool:
    """Whether a variable was given a longer collection, as in `names = names + new`."""
    return _is_collection(old) and _is_collection(new) and len(old) < len(new)


def records_in(collection: object) -> list:
    if isinstance(collection, dict):
        return list(collection.items())
    if isinstance(collection, np.ndarray):
        return collection.tolist() if collection.ndim == 1 else []
    return list(collection) if isinstance(collection, _CONTAINERS) else []


def marks_of(collection: object) -> list[list[object]]:
    """A value that is equal for collections with the same records."""
    return [list(map(hashable, fields_of(record).values())) for record in records_in(collection)]


def rebuilt(like: Any, records: list) -> object:
    """A collection of the type of `like`. That is `like` itself if it has these records."""
    if marks_of(records) == marks_of(like):
        return like
    if not isinstance(like, np.ndarray):
        return type(like)(records)
    has_stand_ins = any(isinstance(record, StandIn) for record in records)
    return np.array(records, object if has_stand_ins else like.dtype)


def _is_collection(value: object) -> bool:
    if type(value) is np.ndarray:
        return value.ndim == 1 and value.dtype.kind in "iUO"
    return type(value) in _CONTAINERS


def fields_of(record: object) -> Mapping:
    if type(record) is dict:
        return record
    if isinstance(record, (tuple, list)):
        return dict(enumerate(record))
    return vars(record) if _has_attributes(record) else {"": record}


def _has_attributes(record: object) -> bool:
    """A copy of an object with `__del__` might close or remove what the object holds."""
    kind = type(record)
    is_record = kind is SimpleNamespace or is_dataclass(kind) or code.is_user_code(kind)
    return hasattr(record, "__dict__") and is_record and not (isinstance(record, StandIn) or hasattr(kind, "__del__"))


def with_fields(record: object, changed: Mapping) -> object:
    fields = {**fields_of(record), **changed}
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
