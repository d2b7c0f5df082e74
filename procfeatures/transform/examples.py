"""`Examples`: rows of Python values, which a transform reads as it reads an Arrow table."""

from __future__ import annotations

import json
import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import torch
from datasets import Features, Json

from procfeatures.chat.messages import is_conversation
from procfeatures.compat import hf_stream
from procfeatures.compat.hf_stream import Row
from procfeatures.compat.tensors import to_numpy
from procfeatures.sources import encode_rows

# A dict with one of these keys holds a file or audio samples.
_MEDIA_KEYS = ("array", "bytes", "path")


@dataclass(frozen=True)
class Examples:
    rows: Sequence[Row]

    def __len__(self) -> int:
        return len(self.rows)

    def cells(self, column: str, is_media: bool) -> list:
        values = [row.get(column) for row in self.rows]
        return list(map(_as_media, values)) if is_media else values

    def table(self, columns: Collection[str], has_structs: bool) -> pa.Table:
        """The same rows as a dataset would hold them.

        Without `has_structs`, dicts are held as JSON, because messages and tools differ too much to share a struct.
        """
        parts = [self._column(name, has_structs) for name in columns]
        features = Features({name: feature for part in parts for name, feature in _features(part).items()})
        if not parts:
            return pa.table({"": pa.nulls(len(self))}).select([])
        return pa.Table.from_arrays([part.column(0) for part in parts], schema=features.arrow_schema)

    def _column(self, name: str, has_structs: bool) -> pa.Table:
        values = [_without_paths(row.get(name)) for row in self.rows]
        if any(map(is_conversation, values)) or (not has_structs and any(map(_holds_dicts, values))):
            schema = Features({name: Json()}).arrow_schema
            texts = [None if value is None else json.dumps(value, default=str) for value in values]
            return pa.Table.from_arrays([pa.array(texts).cast(schema.field(0).type)], schema=schema)
        return encode_rows(None, [{name: value} for value in values])


def kind_of(value: object, bos: str | None) -> object:
    """All that is looked at in a value when its column's use is inferred."""
    if isinstance(value, str):
        return bool(bos) and value.startswith(str(bos)), value[:1] if value[:1] in "[{" else str
    if isinstance(value, list):
        return (list, kind_of(value[-1], bos)) if value else list
    if isinstance(value, Mapping):
        return frozenset(value), str(value.get("role", value.get("from")))
    if isinstance(value, (np.ndarray, torch.Tensor)):
        return value.dtype, value.ndim
    return type(value)


def _features(table: pa.Table) -> Features:
    return Features.from_arrow_schema(table.schema)


def _holds_dicts(value: object) -> bool:
    first = value[0] if isinstance(value, list) and value else value
    return isinstance(first, Mapping) and first.keys().isdisjoint(_MEDIA_KEYS)


def _without_paths(value: object) -> object:
    if isinstance(value, list) and value and isinstance(value[0], os.PathLike):
        return list(map(_without_paths, value))
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _as_media(value: object) -> object:
    """A value in the form that an Arrow column gives: numbers as an array, and a decoder as its file."""
    if isinstance(value, torch.Tensor):
        return to_numpy(value)
    if isinstance(value, Mapping):
        return {key: _as_media(item) for key, item in value.items()}
    if not isinstance(value, list):
        return hf_stream.file_behind(value) or _without_paths(value)
    first: object = value
    while isinstance(first, list) and first:
        first = first[0]
    return np.array(value) if isinstance(first, (int, float)) else list(map(_as_media, value))
