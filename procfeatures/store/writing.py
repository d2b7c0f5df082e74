"""The work that an engine runs: processing ranges of rows into shards."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch
from datasets import Dataset

from procfeatures.columns.schema import Schema
from procfeatures.compat.state import under_autocasts
from procfeatures.engines import base as engines
from procfeatures.hashing.files import content_at, stamp
from procfeatures.sources import spread
from procfeatures.store.files import Files
from procfeatures.store.reuse import Reuse, borrowed
from procfeatures.store.shards import ShardWriter
from procfeatures.transform.pipeline import Chunk, Pipeline

_ROWS_CHECKED = 16
_UNKNOWN = -1  # the content of a file that changed while it was being read


@dataclass(frozen=True)
class Writing:
    pipeline: Pipeline
    #: The pipeline's source, read as Arrow tables.
    rows: Dataset
    files: Files
    folder: Path
    generation: str
    #: The caller's, which belong to its thread.
    autocasts: Mapping[str, torch.dtype]
    #: What the pipeline's calls go through, if anything.
    reuse: Reuse | None = None

    def write(self, start: int, stop: int, carry_on: Callable[[int], bool]) -> None:
        with ShardWriter(self.folder, self.generation, start, self.pipeline.schema) as writer:
            for chunk, stamps in self._chunks(start, stop, writer):
                if chunk.schema is not writer.schema and chunk.schema.features != writer.schema.features:
                    writer.commit()
                named = [_state(path, before) for path, before in stamps if path not in chunk.opened.written]
                opened = {path: _state(path, before) for path, before in chunk.opened.read.items()}
                is_settled = all(found != _UNKNOWN for _, found in (*named, *opened.values()))
                writer.add(chunk if is_settled else replace(chunk, records=()), named, opened)
                if time.monotonic() - writer.began > engines.COMMIT_SECONDS:
                    writer.commit()
                if not carry_on(writer.about.stop - start):
                    break
            writer.commit()

    def attempt(self, start: int, stop: int) -> None:
        with under_autocasts(self.autocasts):
            self.pipeline.attempt(self.rows[start:stop], np.arange(start, stop))

    def for_another_thread(self) -> Writing:
        # A tokenizer keeps each call's settings on itself, so threads cannot share one.
        if self.pipeline.transform.processor.tokenizer is None:
            return self
        return replace(self, pipeline=self.pipeline.private())

    def source_files(self) -> list[str]:
        starts = spread(len(self.rows), _ROWS_CHECKED).tolist()
        media = filter(os.path.exists, (path for row in starts for path in self.files.scan(self.rows, row, row + 1)))
        return [*{file["filename"] for file in self.rows.cache_files}, *media]

    def _chunks(self, start: int, stop: int, writer: ShardWriter) -> Iterator[tuple[Chunk, list[tuple[str, int]]]]:
        """Each chunk of a range, and the files that its rows name, with their stamps from before they were read."""
        for first in range(start, stop, self.pipeline.batch_size):
            last, done = min(first + self.pipeline.batch_size, stop), 0
            try:
                table = self.rows[first:last]
                named = [(each.row, each.path, stamp(each.path)) for each in self.files.named(table)]
                with under_autocasts(self.autocasts):
                    for chunk in self._batch(table, np.arange(first, last), writer.schema):
                        yield chunk, [(path, before) for row, path, before in named if 0 <= row - done < chunk.consumed]
                        done += chunk.consumed
            except (Exception, KeyboardInterrupt):
                writer.commit()  # A bad row or Ctrl-C loses none of the rows before it.
                raise

    def _batch(self, table: pa.Table, positions: np.ndarray, schema: Schema) -> Iterator[Chunk]:
        """Runs of borrowed rows, and between them runs that go through the pipeline."""
        offers = [] if self.reuse is None else self.reuse.offers(self.pipeline, table, schema, self.folder)
        if not any(offers):
            yield from self.pipeline.run(table, positions, schema)
            return
        planned, start = schema, 0
        for is_offered, group in groupby(offers, bool):
            run = list(group)
            span = slice(start, start := start + len(run))
            # Once a row has widened the schema, what is offered no longer has its types.
            if is_offered and schema is planned:
                yield borrowed(table[span], list(filter(None, run)), schema)
                continue
            for chunk in self.pipeline.run(table[span], positions[span], schema):
                schema = chunk.schema
                yield chunk


def _state(path: str, before: int) -> tuple[int, int]:
    found = content_at(path)
    return before, found if stamp(path) == before else _UNKNOWN
