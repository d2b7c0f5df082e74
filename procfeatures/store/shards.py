"""Shards: a range of source rows, written to one file and committed by rename.

A file is an Arrow stream, then a JSON trailer, the trailer's length and a magic word. Arrow stops reading before the
trailer. A file that does not end in the magic word was cut short, and counts for nothing.
"""

import json
import os
import struct
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from datasets import Dataset

from procfeatures.columns.arrays import arrow_type
from procfeatures.columns.schema import Layout, Target
from procfeatures.columns.shapes import loosen
from procfeatures.errors import ProcFeaturesError
from procfeatures.store.files import Files, stamp
from procfeatures.transform.pipeline import Chunk, Step

_FOOTER = struct.Struct("<Q12s")
_MAGIC = b"procfeatures"
CHUNK_BYTES = 8 << 20
#: A worker commits what it has this often, which bounds what a kill can lose.
COMMIT_SECONDS = 30.0


@dataclass(frozen=True)
class Shard:
    path: Path
    start: int
    stop: int
    layout: Layout
    skipped: tuple[tuple[int, str], ...]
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
        return cls(path, start, stop, Layout.from_json(trailer["layout"]), skipped, trailer["stamp"])

    def fits(self, target: Target) -> bool:
        """Whether the file can be read as `target` by relabelling alone."""
        own = Target(target.policy, self.layout).features
        return all(
            name in own and (own[name] == feature or arrow_type(loosen(own[name])) == arrow_type(loosen(feature)))
            for name, feature in target.features.items()
        )

    def rewrite(self, target: Target, path: Path) -> "Shard":
        """Write the same rows as `target`, without calling the processor."""
        with _Writer(path.parent, self.start, target) as writer, pa.memory_map(str(self.path)) as file:
            for batch in pa.ipc.open_stream(file):
                arrays = dict(zip(batch.schema.names, batch.columns, strict=True))
                writer.add(Chunk(*target.fit(arrays, self.layout, len(batch)), 0))
            writer.add(Chunk(None, writer.target, self.stop - self.start, self.skipped), self.stamp)
            writer.commit(path)
        return replace(self, path=path, layout=writer.target.layout)


@dataclass(frozen=True)
class Job:
    """All that a worker needs. `source` reads as Arrow tables, and `target` is the probe's guess."""

    source: Dataset
    step: Step
    target: Target
    batch_size: int
    folder: Path
    files: Files

    def write(self, start: int, stop: int, carry_on: Callable[[int], bool] = lambda rows: True) -> None:
        """Write shards for a range of rows. `carry_on(rows done)` is asked after each batch."""
        with _Writer(self.folder, start, self.target) as writer:
            for chunk, files in self._chunks(start, stop, writer):
                if chunk.target is not writer.target and chunk.target.features != writer.target.features:
                    writer.commit()
                writer.add(chunk, files)
                if time.monotonic() - writer.began > COMMIT_SECONDS:
                    writer.commit()
                if not carry_on(writer.stop - start):
                    break
            writer.commit()

    def _chunks(self, start: int, stop: int, writer: "_Writer") -> Iterator[tuple[Chunk, int]]:
        for first in range(start, stop, self.batch_size):
            last = min(first + self.batch_size, stop)
            try:
                table = self.source[first:last]
                stamps = {path: stamp(path) for path in self.files.paths(table)}
                for chunk in self.step.run(table, np.arange(first, last), writer.target):
                    yield chunk, sum(stamps[path] for path in self.files.paths(table[: chunk.consumed]))
                    table = table[chunk.consumed :]
            except (Exception, KeyboardInterrupt):
                writer.commit()  # A bad row or Ctrl-C loses none of the rows before it.
                raise


class _Writer:
    """Writes consecutive chunks of one schema to a temporary file, until `commit` makes a shard of them."""

    def __init__(self, folder: Path, start: int, target: Target) -> None:
        self.folder, self.target, self.stop = folder, target, start
        self._reset()

    def _reset(self) -> None:
        self.start, self.began = self.stop, time.monotonic()
        self._temporary = self.folder / f"{uuid.uuid4().hex}.partial"
        self._file: Any = None
        self._stream: Any = None
        self._pending: list[pa.Table] = []
        self._pending_bytes = self._stamp = 0
        self._skipped: list[tuple[int, str]] = []

    def __enter__(self) -> "_Writer":
        return self

    def __exit__(self, *_: Any) -> None:
        if self._file is not None:
            with suppress(OSError):
                self._file.close()
            self._temporary.unlink(missing_ok=True)

    def add(self, chunk: Chunk, stamp: int = 0) -> None:
        self.target, self.stop = chunk.target, self.stop + chunk.consumed
        self._skipped += chunk.skipped
        self._stamp += stamp
        if chunk.table:
            size = chunk.table.nbytes
            if self._pending and self._pending_bytes + size > CHUNK_BYTES:
                self._write(self._flush)
            self._pending.append(chunk.table)
            self._pending_bytes += size

    def commit(self, path: Path | None = None) -> None:
        if self.stop > self.start:
            self._write(lambda: self._finish(path or self.folder / f"rows-{self.start:012}-{self.stop:012}.arrow"))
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
            self._stream = pa.ipc.new_stream(self._file, self.target.schema)
        if self._pending:
            table = pa.concat_tables(self._pending).select(self.target.schema.names)
            self._stream.write_table(table.combine_chunks())
        self._pending, self._pending_bytes = [], 0

    def _finish(self, path: Path) -> None:
        self._flush()
        self._stream.close()
        record = {"rows": [self.start, self.stop], "bytes": self._file.tell(), "stamp": self._stamp}
        trailer = json.dumps({**record, "layout": self.target.layout.to_json(), "skipped": self._skipped})
        self._file.write(trailer.encode() + _FOOTER.pack(len(trailer), _MAGIC))
        self._file.close()
        os.replace(self._temporary, path)
