"""Shards: a range of source rows, written to one file and committed by rename.

A file is an Arrow stream, then a JSON trailer, the trailer's length and a magic word. Arrow stops reading before the
trailer. A file that does not end in the magic word was cut short, and counts for nothing.
"""

import json
import os
import struct
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import pyarrow as pa

from procfeatures.columns.arrays import arrow_type
from procfeatures.columns.fitting import fit
from procfeatures.columns.schema import Schema
from procfeatures.columns.shapes import loosen
from procfeatures.errors import ProcFeaturesError
from procfeatures.transform.pipeline import CHUNK_BYTES, Chunk, Skip

_FOOTER = struct.Struct("<Q12s")
_MAGIC = b"procfeatures"


@dataclass(frozen=True)
class Shard:
    path: Path
    start: int
    stop: int
    #: What its rows turned out to be, from `Schema.to_json`.
    seen: list
    skipped: tuple[Skip, ...]
    #: The state of the files behind its rows, just before they were read.
    stamp: int

    @classmethod
    def read(cls, path: Path) -> "Shard | None":
        """None unless the file is whole."""
        try:
            with open(path, "rb") as file:
                end = file.seek(-_FOOTER.size, os.SEEK_END)
                length, magic = _FOOTER.unpack(file.read())
                if magic != _MAGIC or length > end:
                    return None
                file.seek(end - length)
                trailer = json.loads(file.read(length))
        except (FileNotFoundError, ValueError):
            return None
        except OSError:
            if path.stat().st_size < _FOOTER.size:
                return None
            raise
        if trailer["bytes"] != end - length:
            return None
        skipped = tuple((row, reason) for row, reason in trailer["skipped"])
        start, stop = trailer["rows"]
        return cls(path, start, stop, trailer["seen"], skipped, trailer["stamp"])

    def fits(self, schema: Schema) -> bool:
        """Whether the file can be read as `schema` by relabelling alone."""
        own = schema.from_json(self.seen).features
        return all(
            name in own and (own[name] == feature or arrow_type(loosen(own[name])) == arrow_type(loosen(feature)))
            for name, feature in schema.features.items()
        )

    def rewrite(self, schema: Schema, path: Path) -> "Shard":
        """Write the same rows as `schema`, without calling the processor."""
        own = schema.from_json(self.seen)
        with ShardWriter(path.parent, self.start, schema) as writer, pa.memory_map(str(self.path)) as file:
            for batch in pa.ipc.open_stream(file):
                arrays = dict(zip(batch.schema.names, batch.columns, strict=True))
                writer.add(Chunk(*fit(arrays, own, len(batch), schema), 0))
            writer.add(Chunk(None, writer.schema, self.stop - self.start, self.skipped), self.stamp)
            writer.commit(path)
        return replace(self, path=path, seen=json.loads(json.dumps(writer.schema.to_json())))


class ShardWriter:
    """Writes consecutive chunks of one schema to a temporary file, until `commit` makes a shard of them."""

    def __init__(self, folder: Path, start: int, schema: Schema) -> None:
        self.folder, self.schema, self.stop = folder, schema, start
        self._reset()

    def _reset(self) -> None:
        self.start, self.began = self.stop, time.monotonic()
        self._temporary = self.folder / f"{uuid.uuid4().hex}.partial"
        self._file: pa.OSFile = None
        self._stream: pa.RecordBatchStreamWriter = None
        self._pending: list[pa.Table] = []
        self._pending_bytes = self._stamp = 0
        self._skipped: list[Skip] = []

    def __enter__(self) -> "ShardWriter":
        return self

    def __exit__(self, *_: object) -> None:
        if self._file is not None:
            with suppress(OSError):
                self._file.close()
            self._temporary.unlink(missing_ok=True)

    def add(self, chunk: Chunk, stamp: int = 0) -> None:
        self.schema, self.stop = chunk.schema, self.stop + chunk.consumed
        self._skipped += chunk.skipped
        self._stamp += stamp
        if chunk.table:
            size = chunk.table.nbytes
            if self._pending and self._pending_bytes + size > CHUNK_BYTES:
                self._write(self._flush)
            self._pending.append(chunk.table)
            self._pending_bytes += size

    def commit(self, path: Path | None = None) -> None:
        if path is None:
            path = self.folder / f"rows-{self.start:012}-{self.stop:012}.arrow"
        if self.stop > self.start:
            self._write(lambda: self._finish(path))
        self._reset()

    def _write(self, action: Callable[[], None]) -> None:
        try:
            action()
        except OSError as error:
            raise ProcFeaturesError(
                f"Could not write rows {self.start} to {self.stop - 1} in {self.folder}: {error}. Finished shards are "
                "kept: free some space or mend the disk, and make the same call again to resume."
            ) from error

    def _flush(self) -> None:
        if self._file is None:
            self._file = pa.OSFile(str(self._temporary), "wb")
            self._stream = pa.ipc.new_stream(self._file, self.schema.arrow)
        if self._pending:
            table = pa.concat_tables(self._pending).select(self.schema.arrow.names)
            self._stream.write_table(table.combine_chunks())
        self._pending, self._pending_bytes = [], 0

    def _finish(self, path: Path) -> None:
        self._flush()
        self._stream.close()
        record = {"rows": [self.start, self.stop], "bytes": self._file.tell(), "stamp": self._stamp}
        trailer = json.dumps({**record, "seen": self.schema.to_json(), "skipped": self._skipped})
        self._file.write(trailer.encode() + _FOOTER.pack(len(trailer), _MAGIC))
        self._file.close()
        os.replace(self._temporary, path)
