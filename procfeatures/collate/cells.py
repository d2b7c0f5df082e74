"""`Cells`: the values of one column for the rows of a batch, before they are padded or stacked."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from datasets import Value

from procfeatures.columns.compact import CompactRow, compact_row, expanded_feature, is_compact, is_compact_row
from procfeatures.columns.dtypes import held_as
from procfeatures.columns.features import innermost
from procfeatures.columns.padding import check_arrays
from procfeatures.columns.read_dtypes import read_dtype
from procfeatures.columns.views import Joined, tensor_leaf
from procfeatures.compat.hf_dataset import Feature
from procfeatures.compat.tensors import to_numpy


@dataclass
class Cells:
    """An array, a list, a dict or None for each row, and the dtype to hand them over in."""

    #: A column of scalars may be one array instead.
    rows: Any
    dtype: Any = None
    bfloat16: bool = False

    @classmethod
    def of(cls, values: Sequence, feature: Feature | None = None) -> Cells:
        """Build from values in any format.

        datasets' own `Dataset` does not apply read dtypes or expand compact columns, so `feature` is needed for those.
        """
        first = next((value for value in values if value is not None), None)
        if is_compact_row(first):
            floats = innermost(expanded_feature(feature)) if is_compact(feature) else Value("float32")
            rows = [None if value is None else _compact_row(value, floats.dtype) for value in values]
            return cls(rows)._read_as(read_dtype(floats))
        if first is None or isinstance(first, Mapping):
            return cls(values)
        cells = cls._of_numbers(values, first)
        leaf = tensor_leaf(feature)
        if leaf is None or cells.dtype is None or cells.bfloat16:
            return cells
        has_no_dtype = not hasattr(first, "dtype") and cells.dtype.kind == np.dtype(leaf.dtype).kind == "f"
        if has_no_dtype or cells.dtype == leaf.dtype:
            return cells._read_as(read_dtype(leaf))
        return cells

    @classmethod
    def _of_numbers(cls, values: Sequence, first: object) -> Cells:
        bfloat16 = getattr(first, "dtype", None) is torch.bfloat16
        if set(map(type, values)) == {torch.Tensor} and (ranks := set(map(torch.Tensor.dim, values))) in ({0}, {1}):
            # Converting each of many small tensors costs more than joining them first.
            joined = to_numpy(torch.cat(list(values)) if 1 in ranks else torch.stack(list(values)))
            joined_rows = Joined(joined, list(map(torch.Tensor.numel, values))) if 1 in ranks else list(joined)
            return cls(joined_rows, joined.dtype, bfloat16)
        rows = [None if value is None else _array(value) for value in values]
        arrays = [row for row in rows if isinstance(row, np.ndarray)]
        # NumPy gives an empty list a float dtype, so empty rows do not count.
        dtypes = {row.dtype for row in arrays if row.size or not any(other.size for other in arrays)}
        return cls(rows, np.result_type(*dtypes) if dtypes else None, bfloat16)

    def _read_as(self, dtype: str) -> Cells:
        return replace(self, dtype=np.dtype(held_as(dtype)), bfloat16=dtype == "bfloat16")

    @property
    def absent(self) -> bool:
        """Whether every row is None, as the labels of a test split may be."""
        return not isinstance(self.rows, (Joined, np.ndarray)) and all(row is None for row in self.rows)

    def lengths(self, name: str) -> list[int]:
        """The length of each row of a column that is to be padded."""
        if isinstance(self.rows, Joined):
            return self.rows.lengths
        check_arrays(name, self.rows)
        return list(map(len, self.rows))


def _array(value: object) -> object:
    """Convert a row to an array. Ragged lists stay lists."""
    try:
        array = to_numpy(value)
    except ValueError:
        return value
    return value if array.dtype == object else array


def _compact_row(fields: Mapping[str, object], dtype: str) -> CompactRow:
    dtypes = {"codes": "uint8", "formula": "float32", "full_shape": "int32"}
    return compact_row({name: to_numpy(fields[name]).astype(dtypes.get(name, dtype), copy=False) for name in fields})
