"""Reusing rows of earlier results in a default call: whole shards are hard-linked, and other rows are copied."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import xxhash
from datasets import Dataset

from procfeatures.cache.manifest import NAME, Manifest, version_of
from procfeatures.cache.paths import is_intact
from procfeatures.cache.shards import Shard
from procfeatures.columns.arrays import trimmed
from procfeatures.columns.schema import Schema, fit
from procfeatures.columns.views import viewer
from procfeatures.hashing.objects import digest_table
from procfeatures.sources import spread
from procfeatures.transform.arguments import Inputs
from procfeatures.transform.pipeline import Chunk, Pipeline

# A call searches at most `_MOST_ENTRIES` entries, and none with more than `_MOST_TIMES_LARGER` times its own rows. So
# the cost of the search stays proportional to the size of the call.
_MOST_ENTRIES = 4
_MOST_TIMES_LARGER = 100
_SAMPLED_ROWS = 64
_TIMED_ROWS = 8
_HASHED_AT_ONCE = 1000

#: A hash of a row's input cells, and the sum of the `content_at` of the files that they name.
ROW_KEY = np.dtype([("cells", "S16"), ("files", "<u8")])


class Entry(NamedTuple):
    folder: Path
    manifest: Manifest


def entries_of(root: Path, recipe: str) -> list[Entry]:
    """The entries that were made by the same call on any source, the most recently used first."""
    found = [Entry(folder, manifest) for folder in root.glob(f"*-{recipe}") if (manifest := Manifest.read(folder))]
    return sorted(found, key=lambda entry: version_of(entry.folder / NAME).rpartition("-")[2], reverse=True)


def best_candidates(entries: Sequence[Entry], own: Manifest) -> list[Entry]:
    """The few entries that are worth searching. Those that start with the same row as `own` come first."""
    fitting = [entry for entry in entries if entry.manifest.rows <= _MOST_TIMES_LARGER * own.rows]
    return sorted(fitting, key=lambda entry: entry.manifest.first_row != own.first_row)[:_MOST_ENTRIES]


class CachedShard:
    """A shard of an earlier result. It holds no lease: if it is pruned meanwhile, its rows are processed."""

    def __init__(self, shard: Shard, manifest: Manifest, planned: Schema) -> None:
        self.shard = shard
        self.manifest = manifest
        self.keys = np.frombuffer(bytes.fromhex(shard.info.keys), ROW_KEY)
        #: The schema of the shard's outputs, together with the columns that the current call passes through.
        self.schema = replace(planned.from_json(shard.info.seen), kept=planned.kept, dropped=planned.dropped)
        #: The source rows that were not skipped, counted from the start of the shard.
        self.good = np.setdiff1d(np.arange(len(self.keys)), [row - shard.start for row, _ in shard.info.skipped])

    def __reduce__(self) -> tuple[type, tuple]:
        return CachedShard, (self.shard, self.manifest, self.schema)

    @cached_property
    def table(self) -> pa.Table | None:
        """None if the file is damaged or gone."""
        try:
            is_usable = self.manifest.is_known_intact(self.shard.path) or is_intact(self.shard.path)
            return self.shard.table() if is_usable else None
        except OSError:
            return None

    def holds(self, rows: Dataset, start: int, cells: np.ndarray) -> bool:
        """Whether the source's rows from `start` on match this shard, in their inputs and passed-through columns."""
        stop = start + len(self.keys)
        if not np.array_equal(cells[start:stop], self.keys["cells"]) or self.table is None:
            return False
        if not self.table.schema.equals(self.schema.arrow, check_metadata=True):
            return False
        kept = [name for name in self.schema.features if name not in self.schema.outputs]
        if not kept or not len(self.good):
            return True
        own = rows.select_columns(kept)[start:stop]
        if len(self.good) < len(own):
            own = pa.concat_tables([own.slice(row, 1) for row in self.good.tolist()])
        passing = replace(self.schema, outputs={})
        own, _ = fit({name: own[name] for name in kept}, passing, len(own), passing)
        return all(_digest(own[name]) == _digest(self.table[name]) for name in kept)


class RowIndex:
    """A picklable index from a row's key to its place in the earlier shards."""

    def __init__(self, shards: Sequence[CachedShard]) -> None:
        self.shards = shards
        keys = np.concatenate([each.keys[each.good] for each in shards])
        numbers = np.repeat(np.arange(len(shards)), [len(each.good) for each in shards])
        rows = np.concatenate([np.arange(len(each.good)) for each in shards])
        self._cells, first = np.unique(keys["cells"], return_index=True)
        self._files = keys["files"][first]
        self._places = np.column_stack([numbers, rows])[first]

    def find(self, cells: np.ndarray, files: np.ndarray | None = None) -> list[tuple[CachedShard, int] | None]:
        """For each row, a shard that has it and its row there. Without `files`, their content is not compared."""
        at = np.minimum(self._cells.searchsorted(cells), len(self._cells) - 1)
        is_found = self._cells[at] == cells
        if files is not None:
            is_found &= self._files[at] == files
        pairs = zip(is_found.tolist(), self._places[at].tolist(), strict=True)
        return [(self.shards[number], row) if found else None for found, (number, row) in pairs]

    def copy(self, table: pa.Table, places: Sequence[tuple[CachedShard, int]], schema: Schema) -> Chunk | None:
        """These source rows with the cached outputs at `places`. None if they must be processed instead.

        The shards in `places` must all have the same schema.
        """
        earlier = places[0][0].schema
        # An earlier result may be wider than these rows need, and a fresh run would then have other features.
        if not _is_within(earlier, schema):
            return None
        pieces = [shard.table.slice(row, 1) for shard, row in places if shard.table is not None]
        if len(pieces) < len(places):
            return None
        arrays = {name: table[name] for name in table.column_names}
        for name in earlier.outputs:
            arrays[name] = pa.chunked_array([chunk for piece in pieces for chunk in piece[name].chunks])
        return Chunk(*fit(arrays, earlier, len(table), schema), len(table))


class Reusable(NamedTuple):
    """The parts of earlier results that one source can reuse."""

    #: The shards that can be linked, with their rows numbered as in this source.
    whole: list[Shard]
    #: The index for copying the other rows. None if processing them is about as quick.
    rows: RowIndex | None


NOTHING = Reusable([], None)


def find_reusable(
    shards: Sequence[CachedShard],
    rows: Dataset,
    pipeline: Pipeline,
    seconds: float,
    is_current: Callable[[Shard], bool],
) -> Reusable:
    """Find the shards and rows that can be reused for `rows`.

    `seconds` is the time that `pipeline` takes for a row, and `is_current` checks the files behind a shard.
    """
    inputs = pipeline.transform.inputs
    shards = [each for each in shards if len(each.good)]
    if not shards:
        return NOTHING
    sample = hash_cells(rows[spread(len(rows), _SAMPLED_ROWS).tolist()], inputs)
    if not any(RowIndex(shards).find(sample)):
        return NOTHING
    starts = range(0, len(rows), _HASHED_AT_ONCE)
    cells = np.concatenate([hash_cells(rows[start : start + _HASHED_AT_ONCE], inputs) for start in starts])
    # Verifying a file's checksum means reading all of it, which is not worth doing for a few of its rows.
    ascending = np.sort(cells)
    shards = [
        each
        for each in shards
        if each.manifest.is_known_intact(each.shard.path) or _fraction_present(each, ascending) > 0.25
    ]
    if not shards:
        return NOTHING
    index = RowIndex(shards)
    copying_pays = _seconds_to_read(list(filter(None, index.find(sample)))[:_TIMED_ROWS]) < seconds / 2
    unchanged = [
        (each, moved)
        for each, moved in _unchanged(shards, rows, cells)
        if (pipeline.skip or not moved.info.skipped) and is_current(moved)
    ]
    return Reusable(_drop_too_wide(unchanged, pipeline.schema), index if copying_pays else None)


def _unchanged(shards: Sequence[CachedShard], rows: Dataset, cells: np.ndarray) -> Iterator[tuple[CachedShard, Shard]]:
    """The shards whose rows occur unchanged in the source, without overlaps, each also renumbered for the source.

    Each shard is tried once, at the first place where its first row occurs.
    """
    untried: dict[bytes, list[CachedShard]] = {}
    for each in sorted(shards, key=lambda each: each.shard.start):
        untried.setdefault(each.keys["cells"][0], []).append(each)
    covered = 0
    for start in np.flatnonzero(np.isin(cells, list(untried))).tolist():
        while start >= covered and untried[cells[start]]:
            each = untried[cells[start]].pop(0)
            if each.holds(rows, start, cells):
                covered = start + len(each.keys)
                yield each, each.shard.moved_to(start)


def _drop_too_wide(found: list[tuple[CachedShard, Shard]], planned: Schema) -> list[Shard]:
    """Drop the shards whose schema may be wider than a fresh run would make it.

    Any row of an earlier result may have widened its schema. So a shard that is wider than `planned` is kept only if
    all rows of its result are still in the source.
    """
    remaining: Counter[str] = Counter()
    for each, _ in found:
        remaining[each.manifest.generation] += len(each.keys)
    return [
        moved
        for each, moved in found
        if remaining[each.manifest.generation] == each.manifest.rows or _is_within(each.schema, planned)
    ]


def _is_within(earlier: Schema, schema: Schema) -> bool:
    return earlier.outputs.keys() == schema.outputs.keys() and schema.widened(earlier) is schema


def _fraction_present(shard: CachedShard, ascending: np.ndarray) -> float:
    """The fraction of a shard's rows whose hashes are among the sorted hashes `ascending`."""
    at = np.minimum(ascending.searchsorted(shard.keys["cells"]), len(ascending) - 1)
    return float(np.mean(ascending[at] == shard.keys["cells"]))


def _seconds_to_read(places: Sequence[tuple[CachedShard, int]]) -> float:
    tables = [shard.table.slice(row, 1) for shard, row in places if shard.table is not None]
    started = time.perf_counter()
    for table in tables:
        digest_table(table)
    return (time.perf_counter() - started) / len(tables) if tables else float("inf")


def _digest(column: pa.ChunkedArray) -> str:
    """A hash for comparing columns. Arrow's own comparison equates -0.0 with 0.0, and never equates two NaNs."""
    return digest_table(pa.table({"": trimmed(column)}))


def hash_cells(table: pa.Table, inputs: Inputs) -> np.ndarray:
    hashes = [xxhash.xxh3_128() for _ in range(len(table))]
    for name in inputs.used:
        chunks = table[name].chunks
        cells = (cell for chunk in chunks for cell in map(viewer(chunk, inputs.features[name]), range(len(chunk))))
        for hash, cell in zip(hashes, cells, strict=True):
            _feed(hash, cell)
    return np.array([hash.digest() for hash in hashes], ROW_KEY["cells"])


def _feed(hash: xxhash.xxh3_128, value: object) -> None:
    if isinstance(value, bytes):
        hash.update(b"%d:" % len(value))
        hash.update(value)
    elif isinstance(value, np.ndarray):
        hash.update(f"{value.dtype}{value.shape}".encode())
        hash.update(value.tobytes())
    elif isinstance(value, (dict, list, tuple)):
        hash.update(b"%d(" % len(value))
        items = value.items() if isinstance(value, dict) else value
        for item in items:
            _feed(hash, item)
    else:
        hash.update(ascii(value).encode() + b",")
