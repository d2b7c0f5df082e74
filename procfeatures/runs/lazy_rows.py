"""Lazy rows that go from the processor to the caller without passing through Arrow."""

from __future__ import annotations

import threading
from bisect import bisect_right
from collections.abc import Mapping
from dataclasses import replace
from itertools import accumulate
from weakref import WeakKeyDictionary

import numpy as np
import pyarrow as pa
import torch

from procfeatures.columns.read_dtypes import read_dtype
from procfeatures.columns.schema import has_batch_axis, row_spec
from procfeatures.columns.shapes import unwrap
from procfeatures.columns.views import tensor_leaf
from procfeatures.compat import hf_dataset
from procfeatures.compat.hf_stream import Row
from procfeatures.read.base import Format
from procfeatures.read.table import TableReader
from procfeatures.sources import arrow_rows
from procfeatures.transform.base import Transform, length_of
from procfeatures.transform.pipeline import Pipeline


class DirectRows:
    """Returns a processor's tensors directly, for a pipeline that processes each row alone and needs no cast."""

    def __init__(self, pipeline: Pipeline) -> None:
        self.pipeline = pipeline
        schema = pipeline.schema
        source = arrow_rows(pipeline.source)
        self._order = hf_dataset.indices(source)
        self._batches = [batch for batch in source.data.table.to_batches() if len(batch)]
        self._starts = [0, *accumulate(map(len, self._batches))]
        kept = [name for name in schema.features if name not in schema.outputs]
        self._kept = TableReader(source.data.table, schema.features, Format("torch", kept), self._order)
        #: For each output: the dtype that it is read in, its rank, and whether it comes with a batch axis.
        self._expected = {}
        for name, spec in schema.outputs.items():
            leaf = tensor_leaf(schema.features[name])
            dtype = None if leaf is None else getattr(torch, read_dtype(leaf))
            self._expected[name.removeprefix(schema.prefix)] = (
                dtype,
                len(unwrap(row_spec(spec))[0]),
                has_batch_axis(spec),
            )
        transform = pipeline.transform
        takes_one = (transform.row_wise and not transform.vectorised) or transform.batch_size == 1
        self._step = transform.batch_size
        #: Whether this shortcut applies. It becomes False once a row's outputs do not match `_expected`.
        self.works = takes_one and not schema.dtypes and all(dtype for dtype, _, _ in self._expected.values())

    def rows(self, positions: np.ndarray) -> list[Row]:
        """The rows, under the pipeline's column names. The list stops before a row that needs the full conversion."""
        if not self.works:
            return []
        # Do the cheap steps for all rows first. Done between images, they would find nothing in the CPU's cache.
        rows = self._kept.rows(positions.tolist())
        spans = [slice(start, start + self._step) for start in range(0, len(positions), self._step)]
        for span, table in zip(spans, [self._table(positions[span]) for span in spans], strict=True):
            if (made := self._made(table, positions[span])) is None:
                self.works = False
                return rows[: span.start]
            for row, own in zip(rows[span], made, strict=True):
                row.update(own)
        return rows

    def _table(self, positions: np.ndarray) -> pa.Table:
        pieces = []
        table_rows = positions if self._order is None else self._order[positions]
        for at in table_rows.tolist():
            number = bisect_right(self._starts, at) - 1
            pieces.append(self._batches[number].slice(at - self._starts[number], 1))
        return pa.Table.from_batches(pieces)

    def _made(self, table: pa.Table, positions: np.ndarray) -> list[dict[str, torch.Tensor]] | None:
        outputs = for_this_thread(self.pipeline).outputs(table, positions)
        if outputs.columns or outputs.origins is not None:
            return None
        rows = [row for row in map(self._tensors, outputs.rows) if row is not None]
        return rows if len(rows) == len(outputs.rows) == len(positions) else None

    def _tensors(self, output: Mapping[str, object]) -> dict[str, torch.Tensor] | None:
        if output.keys() != self._expected.keys():
            return None
        row = {}
        for name, (dtype, rank, is_batch) in self._expected.items():
            value = output[name]
            if is_batch:
                value = value[0] if length_of(value) == 1 else None  # type: ignore[index]
            if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
                value = torch.from_numpy(value.copy())
            if type(value) is not torch.Tensor or value.dtype != dtype or value.ndim != rank or not value.is_cpu:
                return None
            value = value.detach()
            if not self.pipeline.transform.row_wise:  # A user's function may keep a reference to what it returns.
                value = value.clone(memory_format=torch.contiguous_format)
            row[self.pipeline.schema.prefix + name] = value
        return row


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
