"""Running a user's function under `map` and `filter`, so that it sees read dtypes and changes only what it sets.

`Dataset.map` runs in Arrow format. The adapters here convert each batch for the function and store what it returns.
"""

import asyncio
import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from datasets import ClassLabel, Dataset, Features

from procfeatures.columns.arrays import Column, Unstorable, arrow_type, convert, spec_in, to_arrow
from procfeatures.columns.compact import is_compact, to_compact
from procfeatures.columns.features import ARRAYS, leaves, map_leaves
from procfeatures.columns.read_dtypes import read_dtype
from procfeatures.columns.shapes import Spec, feature_of, join, loosen, spec_of, unwrap
from procfeatures.columns.views import has_numbers, tensor_leaf
from procfeatures.compat import hf_dataset
from procfeatures.compat.global_state import one_torch_thread
from procfeatures.compat.hf_dataset import Feature
from procfeatures.compat.hf_stream import Row
from procfeatures.compat.tensors import to_numpy
from procfeatures.errors import ProcFeaturesError, SchemaError
from procfeatures.hashing.equality import same_bits
from procfeatures.read.base import Format
from procfeatures.read.table import TableReader


def _safe_after_a_fork() -> AbstractContextManager[None]:
    """Use one torch thread in a worker. A fork lacks torch's threads, and would wait for them on a large tensor."""
    return one_torch_thread() if hf_dataset.is_map_worker() else nullcontext()


@dataclass
class Adapter:
    function: Callable
    features: Features
    form: Format
    batched: bool
    with_indices: bool
    with_rank: bool
    input_columns: Sequence[str] | None
    remove_columns: Sequence[str] = ()

    def runner(self) -> Callable:
        """The function to pass to datasets, with `batched`, `with_indices` and (if there is one) `with_rank` on."""
        return self._run_async if inspect.iscoroutinefunction(self.function) else self._run

    def _run(self, table: pa.Table, indices: list[int], rank: int | None = None, /, **kwargs: object) -> object:
        with _safe_after_a_fork():
            before, calls = self._calls(table, indices, rank)
            return self._finish(table, before, [self.function(*call, **kwargs) for call in calls])

    async def _run_async(
        self, table: pa.Table, indices: list[int], rank: int | None = None, /, **kwargs: object
    ) -> object:
        if hf_dataset.is_map_worker():
            torch.set_num_threads(1)  # Async calls overlap, so none of them can safely restore the setting.
        before, calls = self._calls(table, indices, rank)
        return self._finish(table, before, await asyncio.gather(*(self.function(*call, **kwargs) for call in calls)))

    def _calls(self, table: pa.Table, indices: list[int], rank: int | None) -> tuple[list[Row], list[list[object]]]:
        reader = TableReader(table, self.features, Format(self.form.type, self.input_columns, kwargs=self.form.kwargs))
        rows = [reader.read(slice(None))] if self.batched else [reader.row(row) for row in range(len(table))]
        row_indices = [indices] if self.batched else indices
        calls = []
        for row, index in zip(rows, row_indices, strict=True):
            call: list[object] = [row] if self.input_columns is None else [row[name] for name in self.input_columns]
            if self.with_indices:
                call.append(index)
            if self.with_rank:
                call.append(rank)
            calls.append(call)
        return self._remember(rows), calls

    def _remember(self, rows: list[Row]) -> list[Row]:
        return []

    def _finish(self, table: pa.Table, before: list[Row], results: list) -> object:
        raise NotImplementedError


class Filter(Adapter):
    def _finish(self, table: pa.Table, before: list[Row], results: list) -> object:
        flags = results[0] if self.batched else results
        return [bool(keep) for keep in flags]


class Map(Adapter):
    def _remember(self, rows: list[Row]) -> list[Row]:
        return _snapshot(rows)

    def _finish(self, table: pa.Table, before: list[Row], results: list) -> object:
        if all(result is None for result in results):
            return None
        if isinstance(results[0], pa.Table):
            return pa.concat_tables(results)
        if not all(isinstance(result, Mapping) for result in results):
            raise TypeError(f"The function given to map must return a dict, not {type(results[0]).__name__}.")
        kept = [name for name in table.column_names if name not in self.remove_columns]
        columns = {name: (table[name], self.features[name]) for name in kept}
        for name in dict.fromkeys(name for result in results for name in result):
            values = [result.get(name, row.get(name)) for result, row in zip(results, before, strict=True)]
            if name in before[0] and same_bits(values, [row[name] for row in before]):
                columns[name] = table[name], self.features[name]
            else:
                columns[name] = encode(name, list(values[0]) if self.batched else values, self.features.get(name))
        schema = Features({name: feature for name, (_, feature) in columns.items()}).arrow_schema
        return pa.Table.from_arrays([array for array, _ in columns.values()], schema=schema)


def encode(name: str, values: list, old: Feature | None) -> tuple[Column, Feature]:
    """Values as a column and its feature. If they have the old column's read dtype, they keep its feature."""
    if is_compact(old):
        rows = [to_numpy(value) for value in values]
        if all(row.dtype == old["table"].dtype and row.ndim == len(unwrap(spec_of(old["codes"]))[0]) for row in rows):
            compact = [each._asdict() for row in rows if (each := to_compact(row, None))]
            if len(compact) == len(rows):
                return convert(to_arrow(compact)[0], arrow_type(old), name), old
    try:
        array, spec = to_arrow(values)
    except Unstorable:
        other = Dataset.from_dict({name: values})  # images and the like
        return other.data.column(0), other.features[name]
    except SchemaError as error:
        raise ProcFeaturesError(f"Column {name!r} cannot be stored: {error}.") from None
    feature = loosen(feature_of(spec))
    if old is not None and (spec is None or _as_read(old) == _as_read(feature)):
        feature = old
    return convert(array, arrow_type(feature), name), feature


def with_actual_shapes(dataset: Dataset, old: Features) -> Features:
    """The dataset's features, with array shapes that match the data.

    A declared shape that no longer holds is corrected, and a new column of tensors gets a declared shape.
    """

    def fit(feature: Feature, found: Spec, is_new: bool) -> Feature:
        if isinstance(feature, dict) and isinstance(found, dict):
            return {name: fit(field, found.get(name), is_new) for name, field in feature.items()}
        leaf = tensor_leaf(feature)
        if leaf is None or len(unwrap(spec_of(feature))[0]) < 2:
            return feature
        if isinstance(feature, ARRAYS):
            if _covers(found, feature):
                found = join(found, spec_of(feature))
        elif not is_new or isinstance(leaf, ClassLabel) or unwrap(found)[1] is None:
            return feature
        return map_leaves(feature_of(found), lambda _, new: replace(new, id=leaf.id))

    features = dataset.features
    for name, feature in features.items():
        is_new = feature != old.get(name)
        if has_numbers(feature) and (is_new or any(isinstance(leaf, ARRAYS) for _, leaf in leaves(feature))):
            features[name] = fit(feature, spec_in(dataset.data.column(name)), is_new)
    return features


def _covers(found: Spec, feature: Feature) -> bool:
    """Whether to keep a declared shape: the values fit it, or are too few to tell their dtype."""
    declared = spec_of(feature)
    return join(found, declared) == declared or unwrap(found)[1] is None


def _as_read(feature: Feature) -> object:
    """The nesting of a feature and the dtypes it is read in, without lengths."""
    if isinstance(feature, dict):
        return {name: _as_read(field) for name, field in feature.items()}
    leaf = tensor_leaf(feature)
    return feature if leaf is None else (len(unwrap(spec_of(feature))[0]), read_dtype(leaf))


def _snapshot(value: object) -> Any:
    if isinstance(value, dict):
        return {name: _snapshot(item) for name, item in value.items()}
    if isinstance(value, list) or (isinstance(value, np.ndarray) and value.dtype == object):
        return [_snapshot(item) for item in value]
    if isinstance(value, torch.Tensor):
        return value.clone()
    return value.copy() if isinstance(value, np.ndarray) else value
