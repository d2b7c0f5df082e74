"""Shards: the outputs for a range of source rows, in one immutable file whose name ends in its checksum.

The file is an ordinary Arrow stream, with the result's rows and nothing else. A JSON file of the same name says where
the rows came from. The JSON file is written last, so a shard is complete once that exists.
"""

from __future__ import annotations

import io
import json
import os
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TypeVar

import pyarrow as pa
import xxhash

from procfeatures.cache.manifest import temporary_in, write_json
from procfeatures.cache.paths import checksum_in, info_path
from procfeatures.columns.arrays import arrow_type, trimmed
from procfeatures.columns.schema import Schema, fit
from procfeatures.columns.shapes import loosen
from procfeatures.compat.mapped_files import map_file
from procfeatures.errors import ProcFeaturesError
from procfeatures.transform.pipeline import CHUNK_BYTES, Chunk, Skip

T = TypeVar("T")

# A piece of this size is still in the CPU's cache when it is written after being hashed, and needs no huge page.
_PIECE_BYTES = 256 << 10


@dataclass
class ShardInfo:
    """The contents of a shard's JSON file."""

    generation: str
    start: int
    stop: int
    #: The schema that was learned from its rows, from `Schema.to_json`.
    seen: list = field(default_factory=list)
    skipped: list[Skip] = field(default_factory=list)
    #: For each chunk, the numbers of source rows and of output rows. Empty if every row made one, or was skipped.
    counts: list[tuple[int, int]] = field(default_factory=list)
    has_drawn: bool = False
    time: int = 0

    # Only for a default call.
    #: The sums of `stamp` and of `content_at` over the files that its rows name, taken before the files were read.
    stamp: int = 0
    content: int = 0
    #: The `ROW_KEY` of each source row, in hex. Empty if its rows are never reused.
    keys: str = ""

    # Only for a `function=`: its `Effects` since the worker's previous shard.
    opened: dict[str, int] = field(default_factory=dict)
    written: list[str] = field(default_factory=list)
    changes: list[tuple[int, list[int]]] = field(default_factory=list)


@dataclass(frozen=True)
class Shard:
    path: Path
    info: ShardInfo

    @classmethod
    def read(cls, path: Path) -> Shard | None:
        """Read a shard's JSON file. None if that is missing or invalid."""
        try:
            return cls(path, ShardInfo(**json.loads(info_path(path).read_bytes())))
        except (OSError, ValueError, TypeError):
            return None

    @property
    def start(self) -> int:
        return self.info.start

    @property
    def stop(self) -> int:
        return self.info.stop

    def table(self) -> pa.Table:
        return map_file(self.path)

    def fits(self, schema: Schema) -> bool:
        """Whether the file can be read as `schema` by relabelling alone, and has no other column."""
        own = schema.from_json(self.info.seen).features
        return own.keys() == schema.features.keys() and all(
            own[name] == feature or arrow_type(loosen(own[name])) == arrow_type(loosen(feature))
            for name, feature in schema.features.items()
        )

    def rewrite(self, schema: Schema, name: str | None = None) -> Shard:
        """A new file of the same rows as `schema`, made without calling the processor."""
        own = schema.from_json(self.info.seen)
        with ShardWriter(self.path.parent, self.info.generation, self.start, schema) as writer:
            for batch in self.table().to_batches():
                arrays = dict(zip(batch.schema.names, batch.columns, strict=True))
                writer.add(Chunk(*fit(arrays, own, len(batch), schema), 0))
            writer.info = replace(self.info)
            return writer.finish(name)

    def moved_to(self, start: int) -> Shard:
        """The same shard, with its rows renumbered to begin at row `start` of another source."""
        shift = start - self.start
        skipped = [(row + shift, reason) for row, reason in self.info.skipped]
        return Shard(self.path, replace(self.info, start=start, stop=self.stop + shift, skipped=skipped))

    def linked(self, folder: Path, generation: str) -> Shard:
        """The same file in another entry, through a hard link."""
        path = folder / f"{_name(self.info)}-{checksum_in(self.path)}.arrow"
        os.link(self.path, path)
        return _committed(path, replace(self.info, generation=generation))


def _name(info: ShardInfo) -> str:
    """A unique name for a shard, which says which rows it has."""
    return f"rows-{info.start:012}-{info.stop:012}-{uuid.uuid4().hex[:8]}"


def _committed(path: Path, info: ShardInfo) -> Shard:
    info = replace(info, time=time.time_ns())
    write_json(info_path(path), vars(info))
    return Shard(path, info)


class ShardWriter:
    """Writes consecutive chunks of one schema to a temporary file, until `commit` makes a shard of them."""

    def __init__(self, folder: Path, generation: str, start: int, schema: Schema) -> None:
        self.folder = folder
        self.schema = schema
        self._reset(generation, start)

    def _reset(self, generation: str, start: int) -> None:
        self.info = ShardInfo(generation, start, start)
        self.began = time.monotonic()
        self._temporary = temporary_in(self.folder)
        self._file: _ChecksumFile | None = None
        self._stream: pa.RecordBatchStreamWriter = None
        self._pending: list[pa.Table] = []
        self._pending_bytes = 0
        self._keys: list[bytes] = []
        self._is_one_for_one = True

    def __enter__(self) -> ShardWriter:
        return self

    def __exit__(self, *_: object) -> None:
        if self._file is not None:
            with suppress(OSError):
                self._file.close()
            self._temporary.unlink(missing_ok=True)

    def add(self, chunk: Chunk, keys: bytes = b"") -> None:
        info = self.info
        made = len(chunk.table) if chunk.table else 0
        if chunk.table:
            size = chunk.table.nbytes
            if self._pending and self._pending_bytes + size > CHUNK_BYTES:
                self._write(self._flush)
            self._pending.append(chunk.table)
            self._pending_bytes += size
        self.schema = chunk.schema
        info.stop += chunk.consumed
        info.skipped += chunk.skipped
        info.has_drawn |= chunk.has_drawn
        info.counts.append((chunk.consumed, made))
        self._keys.append(keys)
        self._is_one_for_one &= made == chunk.consumed - len(chunk.skipped) and not chunk.is_regrouped

    def commit(self) -> None:
        if self._is_one_for_one:
            self.info.counts = []
            self.info.keys = b"".join(self._keys).hex()
        if self.info.stop > self.info.start:
            self.finish(None)
        self._reset(self.info.generation, self.info.stop)

    def finish(self, name: str | None) -> Shard:
        """Close the file and give it its final name, which by default says which rows it has."""

        def close() -> Shard:
            self._flush()
            self._stream.close()
            assert self._file is not None
            self._file.close()
            stem = _name(self.info) if name is None else name
            path = self.folder / f"{stem}-{self._file.sum.hexdigest()}.arrow"
            os.replace(self._temporary, path)
            return _committed(path, replace(self.info, seen=self.schema.to_json()))

        return self._write(close)

    def _write(self, action: Callable[[], T]) -> T:
        try:
            return action()
        except OSError as error:
            raise ProcFeaturesError(
                f"Could not write rows from {self.info.start} on in {self.folder}: {error}. Finished shards are "
                "kept: free some space or fix the disk, and make the same call again to resume."
            ) from error

    def _flush(self) -> None:
        schema = self.schema.arrow
        if self._file is None:
            self._file = _ChecksumFile(self._temporary)
            self._stream = pa.ipc.new_stream(self._file, schema)
        if self._pending:
            table = pa.concat_tables(self._pending)
            columns = [table[name] if name in self.schema.outputs else trimmed(table[name]) for name in schema.names]
            self._stream.write_table(pa.Table.from_arrays(columns, schema=schema).combine_chunks())
        self._pending = []
        self._pending_bytes = 0


class _ChecksumFile(io.BufferedWriter):
    """A file that computes the checksum of what is written to it."""

    def __init__(self, path: Path) -> None:
        super().__init__(io.FileIO(path, "w"))
        self.sum = xxhash.xxh3_128()

    def write(self, data: bytes) -> int:  # type: ignore[override]
        whole = memoryview(data).cast("B")
        for start in range(0, len(whole), _PIECE_BYTES):
            piece = whole[start : start + _PIECE_BYTES]
            self.sum.update(piece)
            super().write(piece)
        return len(whole)
