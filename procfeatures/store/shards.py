"""Shards: a range of source rows, written to one file whose name ends in its checksum, so that it never changes.

A file is an Arrow stream, the rows' records as JSON, a JSON trailer, the trailer's length and a magic word. Arrow stops
reading before the records. The outputs of a row that is borrowed from another file are null in this one.
"""

from __future__ import annotations

import io
import json
import os
import struct
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import pyarrow as pa
import xxhash

from procfeatures.columns.arrays import arrow_type
from procfeatures.columns.fitting import fit
from procfeatures.columns.schema import Schema
from procfeatures.columns.shapes import loosen
from procfeatures.compat.mapped_files import MappedFile, Patch, Patchwork
from procfeatures.errors import ProcFeaturesError
from procfeatures.hashing.files import checksum
from procfeatures.transform.pipeline import CHUNK_BYTES, Chunk, Skip

_FOOTER = struct.Struct("<Q12s")
_MAGIC = b"procfeatures"
_PIECE_BYTES = 256 << 10  # It is still in the CPU's cache when it is written, and needs no huge page.


@dataclass
class Trailer:
    generation: str
    start: int
    stop: int
    #: What its rows turned out to be, from `Schema.to_json`.
    seen: list = field(default_factory=list)
    skipped: list[Skip] = field(default_factory=list)
    #: For the files that its rows name: the sum of their stamps and that of their `content_at`, before they were read.
    stamp: int = 0
    content: int = 0
    #: The stamp and content of each other file that a function read.
    opened: dict[str, tuple[int, int]] = field(default_factory=dict)
    #: The files that a function wrote, which are none of its inputs, and whether it drew random numbers.
    written: list[str] = field(default_factory=list)
    has_drawn: bool = False
    #: How many source rows each chunk took and how many it made. Empty if every row made one, or was skipped.
    counts: list[tuple[int, int]] = field(default_factory=list)
    #: For each run of borrowed rows: its first row here, the lender's name, its first row there, and its length.
    loans: list[tuple[int, str, int, int]] = field(default_factory=list)
    #: When it was written, and where in the file its records start and stop.
    time: int = 0
    records: tuple[int, int] = (0, 0)


@dataclass
class Records:
    """For each row that can be copied: its key, the first of its rows in the shard, and the index of its form."""

    keys: list[str] = field(default_factory=list)
    firsts: list[int] = field(default_factory=list)
    kinds: list[int] = field(default_factory=list)
    forms: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Shard:
    path: Path
    about: Trailer

    @classmethod
    def read(cls, path: Path) -> Shard | None:
        """None unless the file ends as a shard does."""
        try:
            with open(path, "rb") as file:
                end = file.seek(-_FOOTER.size, os.SEEK_END)
                length, magic = _FOOTER.unpack(file.read())
                if magic != _MAGIC or length > end:
                    return None
                file.seek(end - length)
                return cls(path, Trailer(**json.loads(file.read(length))))
        except (OSError, ValueError, TypeError):
            return None

    @property
    def start(self) -> int:
        return self.about.start

    @property
    def stop(self) -> int:
        return self.about.stop

    def records(self) -> Records:
        with open(self.path, "rb") as file:
            file.seek(self.about.records[0])
            return Records(**json.loads(file.read(self.about.records[1] - self.about.records[0])))

    @property
    def lenders(self) -> list[Path]:
        return [self.path.with_name(name) for name in dict.fromkeys(loan[1] for loan in self.about.loans)]

    @property
    def own_rows(self) -> int:
        """How many rows have their outputs in this file."""
        about = self.about
        rows = sum(made for _, made in about.counts) if about.counts else self.stop - self.start - len(about.skipped)
        return rows - sum(count for *_, count in about.loans)

    def patchwork(self, open_file: Callable[[str], MappedFile]) -> Patchwork:
        lenders = {path.name: open_file(str(path)) for path in self.lenders}
        patches = [Patch(at, lenders[name], first, count) for at, name, first, count in self.about.loans]
        return Patchwork(open_file(str(self.path)), list(self.about.seen[0]), patches)

    def table(self) -> pa.Table:
        return self.patchwork(MappedFile).table()

    def fits(self, schema: Schema) -> bool:
        """Whether the file can be read as `schema` by relabelling alone."""
        own = schema.from_json(self.about.seen).features
        return all(
            name in own and (own[name] == feature or arrow_type(loosen(own[name])) == arrow_type(loosen(feature)))
            for name, feature in schema.features.items()
        )

    def rewrite(self, schema: Schema, name: str | None = None) -> Shard:
        """A new file of the same rows as `schema`, made without calling the processor. It borrows nothing."""
        own = schema.from_json(self.about.seen)
        with ShardWriter(self.path.parent, self.about.generation, self.start, schema) as writer:
            for batch in self.table().to_batches():
                arrays = dict(zip(batch.schema.names, batch.columns, strict=True))
                writer.add(Chunk(*fit(arrays, own, len(batch), schema), 0))
            writer.about, writer.records = replace(self.about, loans=[]), self.records()
            shard = Shard.read(writer.finish(name))
        assert shard is not None
        return shard


def checksum_in(path: Path) -> str:
    return path.stem.rpartition("-")[2]


def is_whole(path: Path) -> bool:
    try:
        return checksum_in(path) == checksum(path)
    except OSError:
        return False


class ShardWriter:
    """Writes consecutive chunks of one schema to a temporary file, until `commit` makes a shard of them."""

    def __init__(self, folder: Path, generation: str, start: int, schema: Schema) -> None:
        self.folder, self.schema = folder, schema
        self._reset(generation, start)

    def _reset(self, generation: str, start: int) -> None:
        self.about, self.records, self.began = Trailer(generation, start, start), Records(), time.monotonic()
        self._temporary = self.folder / f"{uuid.uuid4().hex}.partial"
        self._file: _SummingFile | None = None
        self._stream: pa.RecordBatchStreamWriter = None
        self._pending: list[pa.Table] = []
        self._pending_bytes = self._made = 0
        self._is_one_for_one = True

    def __enter__(self) -> ShardWriter:
        return self

    def __exit__(self, *_: object) -> None:
        if self._file is not None:
            with suppress(OSError):
                self._file.close()
            self._temporary.unlink(missing_ok=True)

    def add(
        self, chunk: Chunk, named: Sequence[tuple[int, int]] = (), opened: Mapping[str, tuple[int, int]] | None = None
    ) -> None:
        """`named` and `opened` have the stamp and content of the files behind it."""
        about, records, made = self.about, self.records, len(chunk.table) if chunk.table else 0
        if chunk.table:
            size = chunk.table.nbytes
            if self._pending and self._pending_bytes + size > CHUNK_BYTES:
                self._write(self._flush)
            self._pending.append(chunk.table)
            self._pending_bytes += size
        self.schema, about.stop = chunk.schema, about.stop + chunk.consumed
        about.skipped += chunk.skipped
        about.stamp += sum(stamp for stamp, _ in named)
        about.content += sum(content for _, content in named)
        for path, state in opened.items() if opened else ():
            about.opened.setdefault(path, state)
        about.written += chunk.opened.written
        about.has_drawn |= chunk.has_drawn
        about.counts.append((chunk.consumed, made))
        self._is_one_for_one &= made == chunk.consumed - len(chunk.skipped) and not chunk.is_regrouped
        first, self._made = self._made, self._made + made
        for row, place in enumerate(chunk.lent, first):
            self._note_loan(row, *place)
        for record in chunk.records:
            records.keys.append(record.key)
            records.firsts.append(first)
            records.kinds.append(records.forms.setdefault(record.form, len(records.forms)))
            first += record.made

    def _note_loan(self, row: int, lender: str, there: int) -> None:
        loans = self.about.loans
        if loans:
            at, name, first, count = loans[-1]
            if (at + count, name, first + count) == (row, lender, there):
                loans[-1] = at, name, first, count + 1
                return
        loans.append((row, lender, there, 1))

    def commit(self) -> None:
        self.about.written = sorted(set(self.about.written))
        if self._is_one_for_one:
            self.about.counts = []
        if self.about.stop > self.about.start:
            self.finish(None)
        self._reset(self.about.generation, self.about.stop)

    def finish(self, name: str | None) -> Path:
        """Give the file its name, which by default says which rows it has."""
        self._write(self._close)
        assert self._file is not None
        name = f"rows-{self.about.start:012}-{self.about.stop:012}" if name is None else name
        path = self.folder / f"{name}-{self._file.sum.hexdigest()}.arrow"
        self._write(lambda: os.replace(self._temporary, path))
        return path

    def _write(self, action: Callable[[], None]) -> None:
        try:
            action()
        except OSError as error:
            raise ProcFeaturesError(
                f"Could not write rows from {self.about.start} on in {self.folder}: {error}. Finished shards are "
                "kept: free some space or mend the disk, and make the same call again to resume."
            ) from error

    def _flush(self) -> None:
        if self._file is None:
            self._file = _SummingFile(self._temporary)
            self._stream = pa.ipc.new_stream(self._file, self.schema.arrow)
        if self._pending:
            table = pa.concat_tables(self._pending).select(self.schema.arrow.names)
            self._stream.write_table(table.combine_chunks())
        self._pending, self._pending_bytes = [], 0

    def _close(self) -> None:
        self._flush()
        self._stream.close()
        assert self._file is not None
        start = self._file.tell()
        self._file.write(json.dumps(vars(self.records)).encode())
        about = replace(self.about, seen=self.schema.to_json(), time=time.time_ns(), records=(start, self._file.tell()))
        trailer = json.dumps(vars(about)).encode()
        self._file.write(trailer + _FOOTER.pack(len(trailer), _MAGIC))
        self._file.close()


class _SummingFile(io.BufferedWriter):
    def __init__(self, path: Path) -> None:
        super().__init__(io.FileIO(path, "w"))
        self.sum = xxhash.xxh3_128()

    def write(self, data: bytes) -> int:  # type: ignore[override]
        whole = memoryview(data).cast("B")
        for start in range(0, len(whole), _PIECE_BYTES):
            self.sum.update(piece := whole[start : start + _PIECE_BYTES])
            super().write(piece)
        return len(whole)
