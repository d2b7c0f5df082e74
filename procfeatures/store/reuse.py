"""Sparing the processor the rows that it has seen: each row's inputs are hashed, and looked up in earlier results."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch
import xxhash

from procfeatures.columns.arrays import arrow_type, convert
from procfeatures.columns.fitting import fit
from procfeatures.columns.schema import Schema, row_spec
from procfeatures.columns.shapes import Axis, Spec, feature_of, loosen, tensor_spec
from procfeatures.columns.views import viewer
from procfeatures.compat.state import random_position
from procfeatures.errors import BadRows, Mismatch
from procfeatures.hashing.digest import digest
from procfeatures.hashing.equality import same_bits
from procfeatures.hashing.files import content, stamp
from procfeatures.hashing.opened import Opened
from procfeatures.store import loans
from procfeatures.store.donors import Donor, Donors, Form, Found
from procfeatures.store.files import Files, Named
from procfeatures.transform.base import COLUMN_NAMES, Outputs, Record, Transform, single_row_outputs
from procfeatures.transform.pipeline import Chunk, Pipeline

# So many of the rows that a worker finds in one entry are processed all the same, and compared.
_FIRST_CHECKED, _THEN_EVERY = 2, 250


class StaleRows(Mismatch):
    """A row in the entry whose folder is the one argument is not what the call makes now."""


class Offer(NamedTuple):
    found: Found
    #: The name of the link to its file.
    lender: str


class Reuse:
    """It stands between a pipeline and its transform, and gives each row a `Record`."""

    def __init__(self, donors: Donors, files: Files, schema: Schema) -> None:
        self.donors, self.files, self.schema = donors, files, schema
        self._columns = {name: digest([name, feature]) for name, feature in schema.source.to_dict().items()}
        self._columns[COLUMN_NAMES] = digest(list(schema.source))
        self._hits: Counter[Path] = Counter()
        self._latest: tuple[Form | None, str] = None, ""
        self._due: set[str] = set()
        self._links: dict[tuple[Donor, Schema], str | None] = {}

    def offers(self, pipeline: Pipeline, table: pa.Table, schema: Schema, folder: Path) -> list[Offer | None]:
        """For each row, where a shard of `schema` in `folder` can borrow it. The others are copied or processed."""
        if not self.donors:
            return []
        keys = _Keys(table, self._columns, pipeline.transform, self.files.named(table))
        offers: list[Offer | None] = [None] * len(table)
        for row in range(len(table)):
            found = self._find(keys, row)
            if found is None or not _widens_nothing(found.form, pipeline, schema):
                continue
            if (found.donor, schema) not in self._links:
                fits = loans.has_large_rows(found.donor.shard) and found.donor.is_stored_as(schema)
                self._links[found.donor, schema] = loans.link(found.donor.shard.path, folder) if fits else None
            if (name := self._links[found.donor, schema]) is not None and not self._is_due(found):
                offers[row] = Offer(found, name)
        return offers

    def __call__(self, transform: Transform, table: pa.Table) -> Outputs:
        keys = _Keys(table, self._columns, transform, self.files.named(table))
        earlier = {row: found for row in range(len(table)) if self.donors and (found := self._find(keys, row))}
        copied = {row: rows for row, found in earlier.items() if (rows := _copy(found))}
        fresh = [row for row in range(len(table)) if row not in copied or self._is_due(earlier[row])]
        if fresh:
            outputs, can_copy = _process(transform, table, fresh)
            if not can_copy:
                for row in set(fresh) & set(copied):  # Those outputs could be copied, so they were others.
                    raise StaleRows(earlier[row].donor.shard.path.parent)
                return outputs
            made = dict(zip(fresh, [outputs.rows] if len(fresh) == 1 else [[row] for row in outputs.rows], strict=True))
        else:
            outputs, made = _outputs(earlier[0].form), {}
        for row in made.keys() & copied.keys():
            if not same_bits(*([self._as_stored(each) for each in rows[row]] for rows in (made, copied))):
                raise StaleRows(earlier[row].donor.shard.path.parent)
        groups = [made[row] if row in made else copied[row] for row in range(len(table))]
        about = sorted(outputs.used), sorted(outputs.read), sorted(outputs.returned), outputs.origins is not None
        files = {path: content(path) for path in outputs.opened.read}
        records = [
            Record(keys.of(row, about[0]), self._as_json(Form(*about, files, list(map(_specs, rows)))), len(rows))
            for row, rows in enumerate(groups)
        ]
        return replace(outputs, rows=[row for rows in groups for row in rows], records=records)

    def _as_json(self, form: Form) -> str:
        """Most rows have the form of the one before."""
        known, text = self._latest
        if form != known:
            self._latest = form, (text := json.dumps(form))
        return text

    def _find(self, keys: _Keys, row: int) -> Found | None:
        for used in self.donors.used:
            found = self.donors.find(keys.of(row, used)) if set(used) <= self._columns.keys() else None
            if found and all(content(path) == known for path, known in found.form.files.items()):
                return found
        return None

    def _is_due(self, found: Found) -> bool:
        folder = found.donor.shard.path.parent
        self._hits[folder] += 1
        if self._hits[folder] <= _FIRST_CHECKED or self._hits[folder] % _THEN_EVERY == 0:
            self._due.add(found.record.key)  # It is asked for again, on its way from `offers` to the processor.
        return found.record.key in self._due

    def _as_stored(self, row: Mapping[str, object]) -> dict[str, object]:
        """`dtypes=` may have rounded what was stored."""
        found: dict[str, object] = {}
        for name, value in row.items():
            array, spec = single_row_outputs(name, [value])
            stored = self.schema.stored(self.schema.prefix + name, spec)
            feature = loosen(feature_of(row_spec(stored)))
            found[name] = spec, viewer(convert(array, arrow_type(feature), name), feature)(0)
        return found


def borrowed(table: pa.Table, offers: Sequence[Offer], schema: Schema) -> Chunk:
    """These source rows, with their own values in the columns that pass through, and null for every output."""
    kept = {name: table[name] for name in schema.features if name not in schema.outputs}
    opened = Opened({path: stamp(path) for found, _ in offers for path in found.form.files})
    records, lent = [found.record for found, _ in offers], [(lender, found.first) for found, lender in offers]
    return Chunk(*fit(kept, schema, len(table), schema), len(table), (), opened, records, lent=lent)


def _widens_nothing(form: Form, pipeline: Pipeline, schema: Schema) -> bool:
    """Whether a row makes one row, with the outputs of `schema` and no column dropped that it keeps."""
    if len(form.specs) != 1 or form.has_origins:
        return False
    names = {schema.prefix + name for name in form.specs[0]}
    dropped = pipeline.dropped(Outputs({}, read=set(form.read), returned=set(form.returned)))
    return names == schema.outputs.keys() and dropped - names <= schema.dropped


class _Keys:
    """Hashes of some columns of each row of a table. An input's file counts by its content, and not by its name."""

    def __init__(self, table: pa.Table, columns: Mapping[str, str], transform: Transform, named: list[Named]) -> None:
        self._table, self._columns, self._inputs = table, columns, transform.inputs
        self._cells: dict[str, list] = {}
        self._keys: dict[tuple, str] = {}
        self._named: dict[tuple[int, str], list[Named]] = {}
        for each in named:
            self._named.setdefault((each.row, each.column), []).append(each)

    def of(self, row: int, used: Sequence[str]) -> str:
        if (row, *used) not in self._keys:
            hash = xxhash.xxh3_128()
            for name in used:
                files = self._named.get((row, name), [])
                contents = [content(each.path) for each in files]
                is_input = name in self._inputs.modalities
                names = {each.name: found for each, found in zip(files, contents, strict=True) if is_input}
                hash.update(f"{self._columns[name]}{contents}".encode())
                _feed(hash, None if name == COLUMN_NAMES else self._cell(name, row), names, is_input)
            self._keys[(row, *used)] = hash.hexdigest()
        return self._keys[(row, *used)]

    def _cell(self, name: str, row: int) -> object:
        if name not in self._cells:
            feature, chunks = self._inputs.features[name], self._table[name].chunks
            self._cells[name] = [cell for chunk in chunks for cell in map(viewer(chunk, feature), range(len(chunk)))]
        return self._cells[name][row]


def _feed(hash: xxhash.xxh3_128, value: object, names: Mapping[str, int], is_input: bool) -> None:
    if is_input and isinstance(value, dict) and value.keys() == {"bytes", "path"} and value["bytes"]:
        value = value["bytes"]
    if isinstance(value, bytes):
        hash.update(b"%d:" % len(value))
        hash.update(value)
    elif isinstance(value, np.ndarray):
        hash.update(f"{value.dtype}{value.shape}".encode())
        hash.update(value.tobytes())
    elif isinstance(value, (dict, list, tuple)):
        hash.update(b"%d(" % len(value))
        for item in value.values() if isinstance(value, dict) else value:
            _feed(hash, item, names, is_input)
    else:
        hash.update(ascii(names.get(value, value) if isinstance(value, str) else value).encode() + b",")


def _process(transform: Transform, table: pa.Table, rows: list[int]) -> tuple[Outputs, bool]:
    """The outputs of some rows, and whether another run would get the same for each of them wherever it stands."""
    before = None if transform.row_wise else random_position()
    try:
        outputs = transform(
            table if len(rows) == len(table) else pa.concat_tables([table.slice(row, 1) for row in rows])
        )
    except BadRows as error:
        raise BadRows({rows[at]: fault for at, fault in error.faults.items()}) from error.__cause__
    has_drawn = before is not None and not same_bits(before, random_position())
    has_origins = outputs.origins is not None and (
        outputs.origins.shape != (len(outputs.rows),) or outputs.origins.any()
    )
    return outputs, bool(outputs.rows) and not (outputs.columns or has_drawn or has_origins)


def _copy(found: Found) -> list[Mapping[str, object]] | None:
    """None if the values do not come back as they were."""
    rows: list[Mapping[str, object]] = [
        {name: found.donor.output(found.first + number, name, spec) for name, spec in specs.items()}
        for number, specs in enumerate(found.form.specs)
    ]
    return rows if list(map(_specs, rows)) == found.form.specs else None


def _outputs(form: Form) -> Outputs:
    origins = np.zeros(len(form.specs), np.int64) if form.has_origins else None
    opened = {path: stamp(path) for path in form.files}
    return Outputs({}, origins, set(form.read), set(form.returned), form.used, Opened(opened))


def _specs(row: Mapping[str, object]) -> dict[str, Spec]:
    return {name: _spec(name, value) for name, value in row.items()}


def _spec(name: str, value: object) -> Spec:
    """What `single_row_outputs` finds, without its copy where the value is one tensor."""
    inner: Any = value[0] if isinstance(value, list) and len(value) == 1 else value
    is_numbers = isinstance(inner, torch.Tensor) or (isinstance(inner, np.ndarray) and inner.dtype.kind in "biuf")
    if not is_numbers or not inner.ndim or 0 in inner.shape:
        return single_row_outputs(name, [value])[1]
    spec = _tensor_spec(inner.shape, inner.dtype)
    return spec if inner is value else Axis(1, spec)


@lru_cache(256)
def _tensor_spec(shape: tuple[int, ...], dtype: np.dtype | torch.dtype) -> Spec:
    return tensor_spec(shape, str(dtype).removeprefix("torch."))
