"""Lazy rows that go from the processor to the caller without passing through Arrow."""

from __future__ import annotations

import threading
from bisect import bisect_right
from collections.abc import Mapping
from dataclasses import replace
from itertools import accumulate, pairwise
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
from procfeatures.fastpath.tokenizer_base import Columns
from procfeatures.read.base import Format
from procfeatures.read.table import TableReader
from procfeatures.sources import arrow_rows
from procfeatures.transform.base import Transform, length_of
from procfeatures.transform.pipeline import Pipeline

# A column of tokens in `DirectRows._expected`, and the types that it may be made in.
_TOKENS = torch.int64, 1, True
_INTEGER_LISTS = frozenset(map(pa.list_, (pa.int8(), pa.int32(), pa.int64())))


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
        self._thread = threading.local()
        self._step = pipeline.transform.batch_size
        #: Whether this shortcut applies. It becomes False once a row's outputs do not match `_expected`.
        self.works = not schema.dtypes and all(dtype for dtype, _, _ in self._expected.values())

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
        outputs = self._thread.pipeline.outputs(table, np.array(positions))
        if outputs.origins is not None or (outputs.columns and outputs.rows):
            return None
        rows = self._vectors(outputs.columns) if outputs.columns else list(map(self._tensors, outputs.rows))
        return [row for row in rows if row] if len(rows) == len(positions) and all(rows) else None

    def _vectors(self, columns: Columns) -> list[Row | None]:
        """The rows of a batch of tokens. The list is empty if a column holds anything else."""
        if columns.keys() != self._expected.keys():
            return []
        made = {}
        for name, (array, _) in columns.items():
            if self._expected[name] != _TOKENS or array.type not in _INTEGER_LISTS or array.null_count:
                return []
            items = array.values
            if items.null_count:
                return []
            values = items.to_numpy()
            bounds = pairwise(array.offsets.to_numpy().tolist())
            made[self.pipeline.schema.prefix + name] = [
                torch.from_numpy(values[start:stop].astype(np.int64)) for start, stop in bounds
            ]
        if len(set(map(len, made.values()))) > 1:
            return []
        return [dict(zip(made, row, strict=True)) for row in zip(*made.values(), strict=True)]

    def _tensors(self, output: Mapping[str, object]) -> Row | None:
        if output.keys() != self._expected.keys():
            return None
        row = {}
        for name, (dtype, rank, is_batch) in self._expected.items():
            value = output[name]
            if is_batch:
                value = value[0] if length_of(value) == 1 else None  # type: ignore[index]
            if type(value) is list and set(map(type, value)) == {int}:
                value = np.array(value)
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
