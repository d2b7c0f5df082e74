"""Finds the parts of the source rows that make no difference to the outputs, by changing each and looking."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from datasets import Audio, Image, Video

from procfeatures.chat.messages import role_of
from procfeatures.columns.features import innermost
from procfeatures.columns.roles import TOKEN_INDICES, is_labels
from procfeatures.compat.global_state import keep_random_state
from procfeatures.errors import ProcFeaturesError
from procfeatures.hashing.equality import same_bits
from procfeatures.planning.probe import sample
from procfeatures.sources import sampled_table
from procfeatures.transform.pipeline import Pipeline

# Deeper fields, such as those of a tool's schema, are judged together.
_DEEPEST = 3
# A field is unused if it makes no difference in this many rows, or in all the sampled rows that have it.
_ROWS_PER_FIELD = 3


class _Field(NamedTuple):
    #: The column, and the keys inside it.
    path: tuple[str, ...]
    #: The role of the messages that hold the field, if it is in messages.
    role: str | None = None


def unused_parts(pipeline: Pipeline) -> list[str]:
    """The unused columns and fields of one split, such as "source" and "messages.timestamp"."""
    pipeline = replace(pipeline, seed=0, fixed=False)
    transform = pipeline.transform
    with keep_random_state(transform.code.captured.generators):
        if transform.code.function is None:
            used = set(transform.inputs.used) - transform.inputs.checked
            fields = _FieldSearch(pipeline).unused()
        else:
            used = _read_by_function(pipeline)
            fields = []
    kept = pipeline.schema.features
    labels = {name for name in kept if is_labels(name) or name in TOKEN_INDICES}
    return [*(name for name in pipeline.schema.source if name not in used | labels), *fields]


def _read_by_function(pipeline: Pipeline) -> set[str]:
    for table, positions in sample(pipeline, brief=True)[0]:
        try:
            outputs = pipeline.outputs(table, positions)
        except ProcFeaturesError:
            continue  # The batch has a bad row, which the call skips.
        return outputs.read | outputs.returned
    return set(pipeline.schema.dropped)


class _FieldSearch:
    def __init__(self, pipeline: Pipeline) -> None:
        self.pipeline = replace(pipeline, skip=False)
        features = pipeline.schema.source
        self.table = sampled_table(pipeline.source, features)
        inputs = pipeline.transform.inputs
        used = [name for name in inputs.used if name not in inputs.checked]
        columns = [name for name in used if not isinstance(innermost(features[name]), (Image, Audio, Video))]
        self.rows = self.table.select(columns).to_pylist()
        #: For each field, the sampled rows that have a value in it.
        self.holders: dict[_Field, list[int]] = defaultdict(list)
        for number, row in enumerate(self.rows):
            found = (field for name, cell in row.items() for field in _fields(cell, _Field((name,))))
            for field in dict.fromkeys(found):
                self.holders[field].append(number)
        self._unchanged: dict[int, object] = {}

    def unused(self) -> list[str]:
        """A field that only some roles do not use is named with the role, as in "messages.user.weight"."""
        idle: list[_Field] = []
        for field in sorted(self.holders, key=lambda field: len(field.path)):
            is_covered = any(_Field(field.path[:size], field.role) in idle for size in range(1, len(field.path)))
            if not is_covered and self._is_unused(field):
                idle.append(field)
        busy = {field.path for field in self.holders if field not in idle}
        names = []
        for (column, *keys), role in idle:
            needs_role = role is not None and (column, *keys) in busy
            names.append(".".join([column, role, *keys] if needs_role else [column, *keys]))  # type: ignore[list-item]
        return list(dict.fromkeys(names))

    def _is_unused(self, field: _Field) -> bool:
        column = field.path[0]
        tried = 0
        for number in self.holders[field]:
            if number not in self._unchanged:
                self._unchanged[number] = self._outputs(self.table[number : number + 1])
            if self._unchanged[number] is None:
                continue
            cell = _changed(self.rows[number][column], _Field((column,)), field)
            if not same_bits(self._outputs(self._with_cell(number, column, cell)), self._unchanged[number]):
                return False
            tried += 1
            if tried == _ROWS_PER_FIELD:
                break
        return tried > 0

    def _with_cell(self, number: int, column: str, cell: object) -> pa.Table:
        at = self.table.schema.get_field_index(column)
        field = self.table.schema.field(at)
        array = pa.array([cell], _storage_type(field.type)).cast(field.type)
        return self.table[number : number + 1].set_column(at, field, array)

    def _outputs(self, table: pa.Table) -> list[pa.Table] | None:
        """The output columns for one row, or None if it is a bad row."""
        try:
            chunks = list(self.pipeline.run(table, np.arange(1), self.pipeline.schema))
        except ProcFeaturesError:
            return None
        return [chunk.table.select(list(chunk.schema.outputs)) for chunk in chunks if chunk.table]


def _fields(value: Any, at: _Field) -> Iterator[_Field]:
    """Each field inside `value` that has a value, with the fields that it lies in."""
    value = _structure_in(value) or value
    if isinstance(value, list):
        for item in value:
            yield from _fields(item, at)
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from _fields(item, _inside(at, value, key))
    elif isinstance(value, (str, int, float)) and value != "":
        yield from (_Field(at.path[:size], at.role) for size in range(2, len(at.path) + 1))


def _changed(value: Any, at: _Field, target: _Field) -> Any:
    """A copy of `value` in which everything under `target` is different."""
    if structure := _structure_in(value):
        changed = _changed(structure, at, target)
        return value if changed == structure else json.dumps(changed, ensure_ascii=False)
    if isinstance(value, list):
        return [_changed(item, at, target) for item in value]
    if isinstance(value, dict):
        return {key: _changed(item, _inside(at, value, key), target) for key, item in value.items()}
    if at.path[: len(target.path)] != target.path or at.role != target.role:
        return value
    if isinstance(value, str):
        return f"x {value} x"  # Truncation may cut either end.
    return type(value)(not value) if isinstance(value, (int, float)) else value


def _inside(at: _Field, parent: dict, key: str) -> _Field:
    role = role_of(parent) if len(at.path) == 1 else at.role
    return _Field((*at.path, key)[: _DEEPEST + 1], role)


def _structure_in(value: object) -> dict | list | None:
    """The dict or list that a string holds as JSON text."""
    if not isinstance(value, str) or not value.lstrip().startswith(("{", "[")):
        return None
    try:
        return json.loads(value)
    except ValueError:
        return None


def _storage_type(kind: pa.DataType) -> pa.DataType:
    """The type without extension types, from which Arrow cannot build nested arrays."""
    if isinstance(kind, pa.BaseExtensionType):
        return _storage_type(kind.storage_type)
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(_storage_type(field.type)) for field in kind])
    is_list = pa.types.is_list(kind) or pa.types.is_large_list(kind)
    return pa.list_(_storage_type(kind.value_type)) if is_list else kind
