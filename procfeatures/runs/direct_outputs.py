"""Makes rows of tensors from a transform's outputs, without fitting them to an Arrow table."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import pairwise

import numpy as np
import pyarrow as pa
import torch

from procfeatures.columns.read_dtypes import read_dtype
from procfeatures.columns.schema import Schema, has_batch_axis, row_spec
from procfeatures.columns.shapes import unwrap
from procfeatures.columns.views import Joined, tensor_leaf
from procfeatures.compat.hf_stream import Row
from procfeatures.transform.base import Outputs, length_of

# A column of tokens in `DirectOutputs._expected`, and the types that it may be made in.
_TOKENS = torch.int64, 1, True
_INTEGER_LISTS = frozenset(map(pa.list_, (pa.int8(), pa.int32(), pa.int64())))


class DirectOutputs:
    """It works as long as each output is an array of the planned dtype and rank."""

    def __init__(self, schema: Schema, row_wise: bool) -> None:
        self._prefix = schema.prefix
        self._row_wise = row_wise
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
        self.is_possible = not schema.dtypes and all(dtype for dtype, _, _ in self._expected.values())

    def rows(self, outputs: Outputs, count: int) -> list[Row] | None:
        """One row for each of `count` source rows, or None if the outputs need the full conversion."""
        if outputs.origins is not None or (outputs.columns and outputs.rows):
            return None
        rows = self._vectors(outputs) if outputs.columns else list(map(self._tensors, outputs.rows))
        return [row for row in rows if row] if len(rows) == count and all(rows) else None

    def token_arrays(self, outputs: Outputs) -> dict[str, Joined] | None:
        """The columns of a batch of tokens, or None if the outputs hold anything else."""
        if outputs.origins is not None or outputs.rows or outputs.columns.keys() != self._expected.keys():
            return None
        arrays = {}
        for name, (array, _) in outputs.columns.items():
            if self._expected[name] != _TOKENS or array.type not in _INTEGER_LISTS or array.null_count:
                return None
            items = array.values
            if items.null_count:
                return None
            bounds = array.offsets.to_pylist()
            lengths = [stop - start for start, stop in pairwise(bounds)]
            arrays[self._prefix + name] = Joined(items.to_numpy()[bounds[0] : bounds[-1]], lengths)
        return arrays

    def _vectors(self, outputs: Outputs) -> list[Row | None]:
        arrays = self.token_arrays(outputs)
        if arrays is None or len(set(map(len, arrays.values()))) > 1:
            return []
        columns = [[torch.from_numpy(row.astype(np.int64)) for row in rows] for rows in arrays.values()]
        return [dict(zip(arrays, row, strict=True)) for row in zip(*columns, strict=True)]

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
            if not self._row_wise:  # A user's function may keep a reference to what it returns.
                value = value.clone(memory_format=torch.contiguous_format)
            row[self._prefix + name] = value
        return row
