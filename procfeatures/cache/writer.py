"""The work that an engine runs: processing ranges of rows into shards."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from datasets import Dataset

from procfeatures.cache.function_files import Dependencies
from procfeatures.cache.row_reuse import ROW_KEY, RowIndex, hash_cells
from procfeatures.cache.shards import ShardWriter
from procfeatures.cache.source_files import Files
from procfeatures.columns.schema import Schema
from procfeatures.compat.library_settings import LibrarySettings
from procfeatures.engines import base as engines
from procfeatures.hashing.files import content_at, stamp
from procfeatures.hashing.opened_files import Opened
from procfeatures.sources import spread
from procfeatures.transform.pipeline import Chunk, Pipeline

_ROWS_CHECKED = 16


class _NamedFile(NamedTuple):
    """A file that a row of a batch names, as it was before the row was processed."""

    row: int
    path: str
    stamp: int
    content: int


@dataclass(frozen=True)
class ShardJob:
    pipeline: Pipeline
    #: The pipeline's source, read as Arrow tables.
    rows: Dataset
    files: Files
    folder: Path
    generation: str
    settings: LibrarySettings
    #: Set for a `function=` whose result may be reused.
    dependencies: Dependencies | None = None
    #: Whether to record each row's key, so that a later call can reuse the rows.
    keeps_keys: bool = False
    #: Earlier shards that rows may be copied from.
    earlier: RowIndex | None = None

    def write(self, start: int, stop: int, carry_on: Callable[[int], bool]) -> None:
        with ShardWriter(self.folder, self.generation, start, self.pipeline.schema) as writer:
            for chunk, named, keys in self._chunks(start, stop, writer):
                if chunk.schema is not writer.schema and chunk.schema.features != writer.schema.features:
                    self._commit(writer)
                # If a file changed while it was being read, we cannot tell which content the outputs came from.
                if any(stamp(each.path) != each.stamp for each in named):
                    keys["files"] = 0
                else:
                    writer.info.content += sum(each.content for each in named)
                writer.info.stamp += sum(each.stamp for each in named)
                writer.add(chunk, keys.tobytes())
                if time.monotonic() - writer.began > engines.COMMIT_SECONDS:
                    self._commit(writer)
                if not carry_on(writer.info.stop - start):
                    break
            self._commit(writer)

    def attempt(self, start: int, stop: int) -> None:
        with self.settings.applied():
            self.pipeline.attempt(self.rows[start:stop], np.arange(start, stop))

    def for_another_thread(self) -> ShardJob:
        # A tokenizer keeps each call's settings on itself, so threads cannot share one.
        if self.pipeline.transform.processor.tokenizer is None:
            return self
        return replace(self, pipeline=self.pipeline.private())

    def source_files(self) -> list[str]:
        starts = spread(len(self.rows), _ROWS_CHECKED).tolist()
        media = filter(os.path.exists, (path for row in starts for path in self.files.scan(self.rows, row, row + 1)))
        return [*{file["filename"] for file in self.rows.cache_files}, *media]

    def _commit(self, writer: ShardWriter) -> None:
        """Commit a shard, and record in it the function's effects since the previous one."""
        effects = self.pipeline.transform.code.effects
        info = writer.info
        if info.stop > info.start:
            info.changes = list(effects.changes.pop(self.pipeline.split, {}).items())
            if self.dependencies is not None:
                info.opened = {p: n for p, n in effects.opened.read.items() if not self.dependencies.covers(p)}
                info.written = sorted(effects.opened.written)
            effects.opened = Opened()
        writer.commit()

    def _chunks(
        self, start: int, stop: int, writer: ShardWriter
    ) -> Iterator[tuple[Chunk, list[_NamedFile], np.ndarray]]:
        """Each chunk of a range, with the files that its rows name and with their keys."""
        for first in range(start, stop, self.pipeline.batch_size):
            last = min(first + self.pipeline.batch_size, stop)
            try:
                table = self.rows[first:last]
                named = self._named(table)
                keys = self._keys(table, named)
                done = 0
                with self.settings.applied():
                    for chunk in self._batch(table, np.arange(first, last), keys, writer.schema):
                        own = range(done, done + chunk.consumed)
                        yield chunk, [each for each in named if each.row in own], keys[own.start : own.stop]
                        done = own.stop
            except (Exception, KeyboardInterrupt):
                self._commit(writer)  # A bad row or Ctrl-C loses none of the rows before it.
                raise

    def _named(self, table: pa.Table) -> list[_NamedFile]:
        if self.pipeline.transform.code.function is not None:  # A function's files are tracked for the whole result.
            return []
        return [_NamedFile(row, path, stamp(path), content_at(path)) for row, path in self.files.named(table)]

    def _keys(self, table: pa.Table, named: list[_NamedFile]) -> np.ndarray:
        if not self.keeps_keys:
            return np.zeros(0, ROW_KEY)
        keys = np.zeros(len(table), ROW_KEY)
        keys["cells"] = hash_cells(table, self.pipeline.transform.inputs)
        np.add.at(keys["files"], [each.row for each in named], np.array([each.content for each in named], np.uint64))
        return keys

    def _batch(self, table: pa.Table, positions: np.ndarray, keys: np.ndarray, schema: Schema) -> Iterator[Chunk]:
        """The chunks of one batch. Rows that an earlier shard has are copied, and the rest go through the pipeline."""
        if self.earlier is None:
            yield from self.pipeline.run(table, positions, schema)
            return
        start = 0
        places = self.earlier.find(keys["cells"], keys["files"])
        for seen, group in groupby(places, lambda place: place and place[0].shard.info.seen):
            run = list(group)
            span = slice(start, start + len(run))
            start = span.stop
            copied = self.earlier.copy(table[span], list(filter(None, run)), schema) if seen else None
            chunks = [copied] if copied else self.pipeline.run(table[span], positions[span], schema)
            for chunk in chunks:
                schema = chunk.schema
                yield chunk
