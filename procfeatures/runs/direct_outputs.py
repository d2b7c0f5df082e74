"""Makes rows of tensors from a transform's outputs, without fitting them to an Arrow table."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import torch

from procfeatures.columns.arrays import as_int64
from procfeatures.columns.read_dtypes import read_dtype
from procfeatures.columns.schema import Schema, has_batch_axis
from procfeatures.columns.shapes import rank_of
from procfeatures.columns.views import Joined, tensor_leaf
from procfeatures.compat.hf_dataset import Feature
from procfeatures.compat.hf_stream import Row
from procfeatures.transform.base import Outputs, length_of


class _Array(NamedTuple):
    """A planned array. Its dtype is None if the feature is something else."""

    dtype: torch.dtype | None
    rank: int


#: An array, or a dict of them such as a detector's labels.
_Planned = _Array | dict[str, _Array]

# A column of tokens in `DirectOutputs._expected`, and the types that it may be made in.
_TOKENS = _Array(torch.int64, 1), True
_INTEGER_LISTS = tuple(map(pa.list_, (pa.int8(), pa.int32(), pa.int64())))  # Arrow types are slow to hash.


class DirectOutputs:
    """It works as long as each output is an array of the planned dtype and rank."""

    def __init__(self, schema: Schema, row_wise: bool) -> None:
        self._prefix = schema.prefix
        self._row_wise = row_wise
        #: For each output: what it is planned as, and whether it comes with a batch axis.
        self._expected: dict[str, tuple[_Planned, bool]] = {}
        arrays: list[_Array] = []
        for name, spec in schema.outputs.items():
            planned = _planned(schema.features[name])
            self._expected[name.removeprefix(schema.prefix)] = planned, has_batch_axis(spec)
            arrays += planned.values() if isinstance(planned, dict) else [planned]
        self._are_all_tokens = all(each == _TOKENS for each in self._expected.values())
        self.is_possible = not schema.dtypes and not schema.compact and all(array.dtype for array in arrays)

    def rows(self, outputs: Outputs, count: int) -> list[Row] | None:
        """One row for each of `count` source rows, or None if the outputs need the full conversion."""
        if outputs.origins is not None or (outputs.columns and outputs.rows):
            return None
        rows = list(map(self._tensors, outputs.rows)) if outputs.rows else self._vectors(outputs)
        return [row for row in rows if row] if len(rows) == count and all(rows) else None

    def token_arrays(self, outputs: Outputs) -> dict[str, Joined] | None:
        """The columns of a batch of tokens, or None if the outputs hold anything else."""
        if outputs.origins is not None or outputs.rows or not self._are_all_tokens:
            return None
        arrays = {}
        if outputs.tokens is not None:
            arrays = {name: Joined(values, outputs.tokens.lengths) for name, values in outputs.tokens.values.items()}
        for name, (array, _) in outputs.columns.items():
            if array.type not in _INTEGER_LISTS or array.null_count or (items := array.values).null_count:
                return None
            bounds = array.offsets.to_pylist()
            lengths = [stop - start for start, stop in pairwise(bounds)]
            arrays[name] = Joined(items.to_numpy()[bounds[0] : bounds[-1]], lengths)
        if arrays.keys() != self._expected.keys():
            return None
        return {self._prefix + name: rows for name, rows in arrays.items()}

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
        for name, (planned, is_batch) in self._expected.items():
            value = output[name]
            if is_batch:
                value = value[0] if length_of(value) == 1 else None  # type: ignore[index]
            made = self._fields(value, planned) if isinstance(planned, dict) else self._tensor(value, planned)
            if made is None:
                return None
            row[self._prefix + name] = made
        return row

    def _fields(self, value: object, planned: dict[str, _Array]) -> Row | None:
        if not isinstance(value, Mapping) or value.keys() != planned.keys():
            return None
        fields = {name: self._tensor(value[name], array) for name, array in planned.items()}
        return None if any(field is None for field in fields.values()) else fields

    def _tensor(self, value: object, planned: _Array) -> torch.Tensor | None:
        if type(value) is list and (integers := as_int64(value)) is not None:
            tensor = torch.from_numpy(integers)
        elif isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
            tensor = torch.from_numpy(np.array(value, order="C"))
        elif type(value) is not torch.Tensor or not value.is_cpu:
            return None
        elif self._row_wise:
            tensor = value.detach()
        else:  # A user's function may keep a reference to what it returns.
            tensor = value.detach().clone(memory_format=torch.contiguous_format)
        return tensor if (tensor.dtype, tensor.ndim) == planned else None


def _planned(feature: Feature) -> _Planned:
    return {name: _array(field) for name, field in feature.items()} if isinstance(feature, dict) else _array(feature)


def _array(feature: Feature) -> _Array:
    leaf = tensor_leaf(feature)
    return _Array(None if leaf is None else getattr(torch, read_dtype(leaf)), rank_of(feature))
