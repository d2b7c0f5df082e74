"""Sparing a plain call the rows that an earlier result has: whole shards are linked, and other rows are copied."""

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
from procfeatures.cache.shards import Shard, is_whole
from procfeatures.columns.arrays import trimmed
from procfeatures.columns.schema import Schema, fit
from procfeatures.columns.views import viewer
from procfeatures.hashing.objects import digest_table
from procfeatures.sources import spread
from procfeatures.transform.arguments import Inputs
from procfeatures.transform.pipeline import Chunk, Pipeline

# A call looks into so many entries, and into none that has so many times its own rows. So its cost is its own size's.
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
    """Those that were made by the same call on any source, the most recently used first."""
    found = [Entry(folder, manifest) for folder in root.glob(f"*-{recipe}") if (manifest := Manifest.read(folder))]
    return sorted(found, key=lambda entry: version_of(entry.folder / NAME).rpartition("-")[2], reverse=True)


def likeliest(entries: Sequence[Entry], own: Manifest) -> list[Entry]:
    """The few that are worth looking into. Those that start with the same row come first."""
    fitting = [entry for entry in entries if entry.manifest.rows <= _MOST_TIMES_LARGER * own.rows]
    return sorted(fitting, key=lambda entry: entry.manifest.first_row != own.first_row)[:_MOST_ENTRIES]


class CachedShard:
    """A shard of an earlier result. It holds no lease: if it is pruned meanwhile, its rows are processed."""

    def __init__(self, shard: Shard, manifest: Manifest, planned: Schema) -> None:
        self.shard = shard
        self.manifest = manifest
        self.keys = np.frombuffer(bytes.fromhex(shard.about.keys), ROW_KEY)
        #: Its outputs, beside the columns that this call passes through.
        self.schema = replace(planned.from_json(shard.about.seen), kept=planned.kept, dropped=planned.dropped)
        #: Which of its source rows it has outputs for.
        self.good = np.setdiff1d(np.arange(len(self.keys)), [row - shard.start for row, _ in shard.about.skipped])

    def __reduce__(self) -> tuple[type, tuple]:
        return CachedShard, (self.shard, self.manifest, self.schema)

    @cached_property
    def table(self) -> pa.Table | None:
        """None if the file is damaged or gone."""
        try:
            is_sound = self.manifest.vouches_for(self.shard.path) or is_whole(self.shard.path)
            return self.shard.table() if is_sound else None
        except OSError:
            return None

    def holds(self, rows: Dataset, start: int, cells: np.ndarray) -> bool:
        """Whether the source has this shard's rows from `start` on, with the same columns beside their inputs."""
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
    """Where in some earlier shards each row is. It can be pickled."""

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
        """These source rows with the outputs at `places`, in shards of one schema. None if they must be processed."""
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
    """What earlier results have of one source."""

    #: The shards that can be linked, with their rows numbered as in this source.
    whole: list[Shard]
    #: For copying other rows. None if processing them is about as quick.
    rows: RowIndex | None


NOTHING = Reusable([], None)


def find_reusable(
    shards: Sequence[CachedShard],
    rows: Dataset,
    pipeline: Pipeline,
    seconds: float,
    is_current: Callable[[Shard], bool],
) -> Reusable:
    """`seconds` is the time that `pipeline` takes for a row, and `is_current` checks the files behind a shard."""
    inputs = pipeline.transform.inputs
    shards = [each for each in shards if len(each.good)]
    if not shards:
        return NOTHING
    sample = hash_cells(rows[spread(len(rows), _SAMPLED_ROWS).tolist()], inputs)
    if not any(RowIndex(shards).find(sample)):
        return NOTHING
    starts = range(0, len(rows), _HASHED_AT_ONCE)
    cells = np.concatenate([hash_cells(rows[start : start + _HASHED_AT_ONCE], inputs) for start in starts])
    # Checking that a file is whole means reading it, which a few of its rows do not pay for.
    ascending = np.sort(cells)
    shards = [each for each in shards if each.manifest.vouches_for(each.shard.path) or _share(each, ascending) > 0.25]
    if not shards:
        return NOTHING
    index = RowIndex(shards)
    copying_pays = _seconds_to_read(list(filter(None, index.find(sample)))[:_TIMED_ROWS]) < seconds / 2
    unchanged = [
        (each, moved)
        for each, moved in _unchanged(shards, rows, cells)
        if (pipeline.skip or not moved.about.skipped) and is_current(moved)
    ]
    return Reusable(_without_needless_width(unchanged, pipeline.schema), index if copying_pays else None)


def _unchanged(shards: Sequence[CachedShard], rows: Dataset, cells: np.ndarray) -> Iterator[tuple[CachedShard, Shard]]:
    """Shards that do not overlap. Each is tried once, where its first row first occurs."""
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


def _without_needless_width(found: list[tuple[CachedShard, Shard]], planned: Schema) -> list[Shard]:
    """A shard may have been widened for any row of its result. Unless all of those remain, it must not be wider."""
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


def _share(shard: CachedShard, ascending: np.ndarray) -> float:
    at = np.minimum(ascending.searchsorted(shard.keys["cells"]), len(ascending) - 1)
    return float(np.mean(ascending[at] == shard.keys["cells"]))


def _seconds_to_read(places: Sequence[tuple[CachedShard, int]]) -> float:
    tables = [shard.table.slice(row, 1) for shard, row in places if shard.table is not None]
    started = time.perf_counter()
    for table in tables:
        digest_table(table)
    return (time.perf_counter() - started) / len(tables) if tables else float("inf")


def _digest(column: pa.ChunkedArray) -> str:
    """Arrow's own comparison takes -0.0 for 0.0, and no NaN for another."""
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
        for item in value.items() if isinstance(value, dict) else value:
            _feed(hash, item)
    else:
        hash.update(ascii(value).encode() + b",")
