"""Lazy rows that go from the processor to the caller without passing through Arrow."""

from __future__ import annotations

import threading
from bisect import bisect_right
from dataclasses import replace
from itertools import accumulate
from weakref import WeakKeyDictionary

import numpy as np
import pyarrow as pa

from procfeatures.compat import hf_dataset
from procfeatures.compat.hf_stream import Row
from procfeatures.read.base import Format
from procfeatures.read.table import TableReader
from procfeatures.runs.direct_outputs import DirectOutputs
from procfeatures.sources import arrow_rows
from procfeatures.transform.base import Transform
from procfeatures.transform.pipeline import Pipeline


class DirectRows:
    """Makes tensors of a transform's outputs directly, as long as each is an array of the planned dtype and rank."""

    def __init__(self, pipeline: Pipeline) -> None:
        self.pipeline = pipeline
        schema = pipeline.schema
        source = arrow_rows(pipeline.source)
        self._order = hf_dataset.indices(source)
        self._batches = [batch for batch in source.data.table.to_batches() if len(batch)]
        self._starts = [0, *accumulate(map(len, self._batches))]
        kept = [name for name in schema.features if name not in schema.outputs]
        #: Reads the columns that are passed through.
        self.kept = TableReader(source.data.table, schema.features, Format("torch", kept), self._order)
        self._direct = DirectOutputs(schema, pipeline.transform.row_wise)
        self._thread = threading.local()
        self._step = pipeline.transform.batch_size
        #: Whether this shortcut applies. It becomes False once a row's outputs need the full conversion.
        self.works = self._direct.is_possible

    def outputs(self, positions: list[int]) -> list[Row]:
        """The rows' outputs, under the pipeline's names. The list stops before a row that needs the full conversion."""
        rows: list[Row] = []
        if not self.works:
            return rows
        batches = [positions[start : start + self._step] for start in range(0, len(positions), self._step)]
        # Do the cheap step for all rows first. Done between images, it would find nothing in the CPU's cache.
        for batch, table in zip(batches, list(map(self._table, batches)), strict=True):
            if (made := self._made(table, batch)) is None:
                self.works = False
                break
            rows += made
        return rows

    def _table(self, positions: list[int]) -> pa.Table:
        pieces = []
        for position in positions:
            at = position if self._order is None else self._order.item(position)
            number = bisect_right(self._starts, at) - 1
            pieces.append(self._batches[number].slice(at - self._starts[number], 1))
        return pa.Table.from_batches(pieces)

    def _made(self, table: pa.Table, positions: list[int]) -> list[Row] | None:
        if not hasattr(self._thread, "pipeline"):
            self._thread.pipeline = for_this_thread(self.pipeline)
        return self._direct.rows(self._thread.pipeline.outputs(table, np.array(positions)), len(positions))


class _ThreadCopies(threading.local):
    def __init__(self) -> None:
        self.copies: WeakKeyDictionary[Transform, Transform] = WeakKeyDictionary()


_THREAD_COPIES = _ThreadCopies()


def for_this_thread(pipeline: Pipeline) -> Pipeline:
    """The pipeline with this thread's copy of its transform.

    A call leaves settings on a processor, such as a tokenizer's truncation, so threads cannot share one. Reads only
    call the copies and never the original, so the original is never copied in the middle of a call.
    """
    transform = pipeline.transform
    if transform not in _THREAD_COPIES.copies:
        _THREAD_COPIES.copies[transform] = transform.private()
    return replace(pipeline, transform=_THREAD_COPIES.copies[transform])
