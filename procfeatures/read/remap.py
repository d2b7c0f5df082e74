"""Running a user's function under stock `map` and `filter`, so that it sees true dtypes and changes only what it sets.

Stock `map` runs in Arrow format. The adapters here read each batch for the function and store what it returns.
"""

import asyncio
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from datasets import ClassLabel, Dataset, Features

from procfeatures.columns.arrays import Unstorable, arrow_type, convert, spec_in, to_arrow
from procfeatures.columns.compact import is_compact, pack
from procfeatures.columns.dtypes import to_numpy
from procfeatures.columns.marks import ARRAYS, leaves, map_leaves, read_dtype
from procfeatures.columns.shapes import feature_of, join, loosen, spec_of, unwrap
from procfeatures.columns.views import has_numbers, tensor_leaf
from procfeatures.errors import Misfit, ProcFeaturesError
from procfeatures.read.reader import Format, Reader


@dataclass
class _Adapter:
    function: Callable[..., Any]
    features: Features
    form: Format
    batched: bool
    with_indices: bool
    with_rank: bool
    input_columns: Sequence[str] | None

    def runner(self) -> Callable[..., Any]:
        """What to hand to stock, with `batched`, `with_indices` and, where it has one, `with_rank` on."""
        return self._run_async if inspect.iscoroutinefunction(self.function) else self._run

    def _run(self, table: pa.Table, indices: list[int], rank: int | None = None, /, **kwargs: Any) -> Any:
        before, calls = self._calls(table, indices, rank)
        return self._finish(table, before, [self.function(*call, **kwargs) for call in calls])

    async def _run_async(self, table: pa.Table, indices: list[int], rank: int | None = None, /, **kwargs: Any) -> Any:
        before, calls = self._calls(table, indices, rank)
        return self._finish(table, before, await asyncio.gather(*(self.function(*call, **kwargs) for call in calls)))

    def _calls(self, table: pa.Table, indices: list[int], rank: int | None) -> tuple[Any, list[list[Any]]]:
        reader = Reader(table, self.features, Format(self.form.type, self.input_columns, kwargs=self.form.kwargs))
        rows = [reader.read(slice(None))] if self.batched else [reader.row(row) for row in range(len(table))]
        calls = [
            [
                *([row] if self.input_columns is None else [row[name] for name in self.input_columns]),
                *[index] * self.with_indices,
                *[rank] * self.with_rank,
            ]
            for row, index in zip(rows, [indices] if self.batched else indices, strict=True)
        ]
        return self._remember(rows), calls

    def _remember(self, rows: list[Any]) -> Any:
        return None

    def _finish(self, table: pa.Table, before: Any, results: list[Any]) -> Any:
        raise NotImplementedError


class Filter(_Adapter):
    def _finish(self, table: pa.Table, before: Any, results: list[Any]) -> Any:
        return [bool(keep) for keep in (results[0] if self.batched else results)]


@dataclass
class Map(_Adapter):
    remove_columns: Sequence[str]

    def _remember(self, rows: list[Any]) -> Any:
        return _snapshot(rows)

    def _finish(self, table: pa.Table, before: Any, results: list[Any]) -> Any:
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
            if name in before[0] and _same(values, [row[name] for row in before]):
                columns[name] = table[name], self.features[name]
            else:
                columns[name] = encode(name, list(values[0]) if self.batched else values, self.features.get(name))
        schema = Features({name: feature for name, (_, feature) in columns.items()}).arrow_schema
        return pa.Table.from_arrays([array for array, _ in columns.values()], schema=schema)


def encode(name: str, values: list[Any], old: Any) -> tuple[Any, Any]:
    """A column and its feature. Values of the dtype that the old column was read in are stored as it was."""
    if is_compact(old):
        rows = [to_numpy(value) for value in values]
        if all(row.dtype == old["table"].dtype and row.ndim == len(unwrap(spec_of(old["codes"]))[0]) for row in rows):
            packed = [pack(row, None) for row in rows]
            if None not in packed:
                return convert(to_arrow([row and row._asdict() for row in packed])[0], arrow_type(old), name), old
    try:
        array, spec = to_arrow(values)
    except Unstorable:
        other = Dataset.from_dict({name: values})  # pictures and the like
        return other.data.column(0), other.features[name]
    except Misfit as error:
        raise ProcFeaturesError(f"Column {name!r} cannot be stored: {error}.") from None
    feature = loosen(feature_of(spec))
    if old is not None and (spec is None or _as_read(old) == _as_read(feature)):
        feature = old
    return convert(array, arrow_type(feature), name), feature


def tighten(dataset: Dataset, old: Features) -> Features:
    """Features under which every column has the shape it declares, and new tensor columns declare theirs."""

    def fit(feature: Any, found: Any, is_new: bool) -> Any:
        if isinstance(feature, dict) and isinstance(found, dict):
            return {name: fit(field, found.get(name), is_new) for name, field in feature.items()}
        leaf = tensor_leaf(feature)
        if leaf is None or len(unwrap(spec_of(feature))[0]) < 2:
            return feature
        if isinstance(feature, ARRAYS):
            found = join(found, spec_of(feature)) if _covers(found, feature) else found
        elif not is_new or isinstance(leaf, ClassLabel) or unwrap(found)[1] is None:
            return feature
        return map_leaves(feature_of(found), lambda _, new: replace(new, id=leaf.id))

    features = dataset.features
    for name, feature in features.items():
        is_new = feature != old.get(name)
        if has_numbers(feature) and (is_new or any(isinstance(leaf, ARRAYS) for _, leaf in leaves(feature))):
            features[name] = fit(feature, spec_in(dataset.data.column(name)), is_new)
    return features


def _covers(found: Any, feature: Any) -> bool:
    """Whether to keep a declared shape: the values fit it, or are too few to tell their dtype."""
    declared = spec_of(feature)
    return join(found, declared) == declared or unwrap(found)[1] is None


def _as_read(feature: Any) -> Any:
    """The nesting of a feature and the dtypes it is read in, without lengths."""
    if isinstance(feature, dict):
        return {name: _as_read(field) for name, field in feature.items()}
    leaf = tensor_leaf(feature)
    return feature if leaf is None else (len(unwrap(spec_of(feature))[0]), read_dtype(leaf))


def _snapshot(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _snapshot(item) for name, item in value.items()}
    if isinstance(value, list) or (isinstance(value, np.ndarray) and value.dtype == object):
        return [_snapshot(item) for item in value]
    if isinstance(value, torch.Tensor):
        return value.clone()
    return value.copy() if isinstance(value, np.ndarray) else value


def _same(value: Any, snapshot: Any) -> bool:
    if isinstance(snapshot, dict):
        keys = snapshot.keys()
        return isinstance(value, dict) and value.keys() == keys and all(_same(value[k], snapshot[k]) for k in keys)
    if isinstance(snapshot, list):
        return (
            isinstance(value, (list, np.ndarray)) and len(value) == len(snapshot) and all(map(_same, value, snapshot))
        )
    if type(value) is not type(snapshot):
        return False
    if isinstance(value, (np.ndarray, np.generic, torch.Tensor)):
        alike = (value.dtype, value.shape) == (snapshot.dtype, snapshot.shape)
        return alike and to_numpy(value).tobytes() == to_numpy(snapshot).tobytes()
    return value is snapshot or value == snapshot
