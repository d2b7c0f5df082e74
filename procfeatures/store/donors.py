"""Finished rows of earlier results with the same recipe, found by a hash of their inputs."""

from __future__ import annotations

import json
from bisect import bisect_right
from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch
from datasets import Features

from procfeatures.columns import shapes
from procfeatures.columns.compact import CompactRow
from procfeatures.columns.dtypes import NUMBERS, held_as
from procfeatures.columns.schema import Schema, has_batch_axis
from procfeatures.columns.shapes import Axis, Spec, unwrap
from procfeatures.columns.views import Viewer, viewer
from procfeatures.compat.mapped_files import MappedFile
from procfeatures.store.shards import Shard
from procfeatures.transform.base import Record


class Form(NamedTuple):
    """All about one input row's `Outputs` but their values."""

    used: list[str]
    read: list[str]
    returned: list[str]
    has_origins: bool
    #: The content of each file that was read for it.
    files: dict[str, int]
    #: For each output row, the spec of each output.
    specs: list[dict[str, Spec]]


class Found(NamedTuple):
    donor: Donor
    form: Form
    first: int
    #: What another shard would record for it.
    record: Record


class Donor:
    """One shard. It is opened when a row is first wanted."""

    def __init__(self, shard: Shard, forms: list[str], settings: Schema) -> None:
        self.shard, self.forms, self.schema = shard, forms, settings.from_json(shard.about.seen)
        self._parsed: dict[int, Form] = {}
        self._viewers: dict[tuple[int, str], Viewer] = {}

    def __reduce__(self) -> tuple[type, tuple]:
        return Donor, (self.shard, self.forms, self.schema)

    def form(self, kind: int) -> Form:
        if kind not in self._parsed:
            form = Form(*json.loads(self.forms[kind]))
            specs = [{name: shapes.from_json(spec) for name, spec in row.items()} for row in form.specs]
            self._parsed[kind] = form._replace(specs=specs)
        return self._parsed[kind]

    @cached_property
    def _opened(self) -> tuple[Features, list[pa.RecordBatch], list[int]]:
        table = MappedFile(str(self.shard.path)).table
        batches = table.to_batches()
        return Features.from_arrow_schema(table.schema), batches, [0, *accumulate(map(len, batches))]

    def is_stored_as(self, schema: Schema) -> bool:
        """Whether its outputs could stand in a shard of `schema` as they lie, and would widen nothing."""
        own, (features, (batch, *_), _) = self.schema, self._opened
        if (own.outputs, own.whole, own.narrowed) != (schema.outputs, schema.whole, schema.narrowed):
            return False
        # Equal features may have their fields in another order.
        return all(
            features[name] == schema.features[name] and batch[name].type == schema.arrow.field(name).type
            for name in schema.outputs
        )

    def output(self, row: int, name: str, spec: Spec) -> object:
        """A value as it was before it was stored, when it had `spec`."""
        (features, batches, starts), viewers = self._opened, self._viewers
        at, name = bisect_right(starts, row) - 1, self.schema.prefix + name
        if (at, name) not in viewers:
            viewers[at, name] = viewer(batches[at][name], features[name])
        value = viewers[at, name](row - starts[at])
        if value is None:
            return None
        if has_batch_axis(self.schema.outputs[name]) and isinstance(spec, Axis):
            return [_restored(value, spec.item)]
        return _restored(value, spec)


class Donors:
    """Where several shards have a row, the first of them gives it."""

    def __init__(self, shards: Sequence[Shard], settings: Schema) -> None:
        self._donors: list[Donor] = []
        keys, places, used = [np.empty(0, "S32")], [np.empty((0, 3), np.int64)], set()
        for shard in shards:
            records = shard.records()
            if records.keys:
                is_own = np.ones(records.firsts[-1] + 1, bool)
                for at, _, _, count in shard.about.loans:  # Those are found in the file that lends them.
                    is_own[at : at + count] = False
                place = np.column_stack(np.broadcast_arrays(len(self._donors), records.kinds, records.firsts))
                keys.append(np.array(records.keys, "S32")[is_own[records.firsts]])
                places.append(place[is_own[records.firsts]])
                used |= {tuple(json.loads(form)[0]) for form in records.forms}
                self._donors.append(Donor(shard, list(records.forms), settings))
        self._keys, first = np.unique(np.concatenate(keys), return_index=True)
        self._places = np.concatenate(places)[first]
        #: The sets of columns of which keys were made.
        self.used: list[tuple[str, ...]] = sorted(used)

    def find(self, key: str) -> Found | None:
        at = int(self._keys.searchsorted(key.encode()))
        if at == len(self._keys) or self._keys[at] != key.encode():
            return None
        number, kind, first = self._places[at].tolist()
        donor = self._donors[number]
        form = donor.form(kind)
        return Found(donor, form, first, Record(key, donor.forms[kind], len(form.specs)))

    def __bool__(self) -> bool:
        return bool(self._donors)


def _restored(value: Any, spec: Spec) -> object:
    """A shard's columns may be wider than one row needs, in their dtypes and their fields."""
    if value is None or spec is None:
        return None
    if isinstance(spec, dict):
        return {name: _restored(value[name], field) for name, field in spec.items()}
    shape, item, holes = unwrap(spec)
    if isinstance(item, str) and item in NUMBERS and None not in shape and not holes:
        array = np.asarray(value.expand() if isinstance(value, CompactRow) else value, held_as(item)).reshape(shape)  # type: ignore[arg-type]
        return torch.tensor(array).bfloat16() if item == "bfloat16" else array
    return [_restored(each, spec.item) for each in value] if isinstance(spec, Axis) else value
