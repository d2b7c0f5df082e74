"""Running a user's function under `map` and `filter`, so that it sees read dtypes and changes only what it sets.

`Dataset.map` runs in Arrow format. The adapters here convert each batch for the function and store what it returns.
"""

import asyncio
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np
import pyarrow as pa
import torch
from datasets import ClassLabel, Dataset, Features

from procfeatures.columns.arrays import Column, Unstorable, arrow_type, convert, spec_in, to_arrow
from procfeatures.columns.compact import compacted, expanded_feature, is_compact
from procfeatures.columns.features import ARRAYS, leaves, map_leaves
from procfeatures.columns.read_dtypes import read_dtype
from procfeatures.columns.shapes import Spec, feature_of, join, loosen, spec_of, unwrap
from procfeatures.columns.views import has_numbers, tensor_leaf
from procfeatures.compat import hf_dataset
from procfeatures.compat.global_state import one_torch_thread
from procfeatures.compat.hf_dataset import Feature
from procfeatures.compat.tensors import to_numpy
from procfeatures.errors import ProcFeaturesError, SchemaError
from procfeatures.hashing.equality import same_bits
from procfeatures.read.base import Format
from procfeatures.read.lazy_columns import ColumnReaders, LazyColumns


def _safe_after_a_fork() -> AbstractContextManager[None]:
    """Use one torch thread in a worker. A fork lacks torch's threads, and would wait for them on a large tensor."""
    return one_torch_thread() if hf_dataset.is_map_worker() else nullcontext()


def _own(result: object) -> object:
    """A function may return the same dict each time, and results are read only after a batch of calls."""
    return dict(result) if type(result) is not LazyColumns and isinstance(result, Mapping) else result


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
            readers = ColumnReaders(table, self.features, Format(self.form.type, kwargs=self.form.kwargs))
            calls = self._calls(readers, indices, rank)
            return self._finish(table, readers, [_own(self.function(*call, **kwargs)) for call in calls])

    async def _run_async(
        self, table: pa.Table, indices: list[int], rank: int | None = None, /, **kwargs: object
    ) -> object:
        if hf_dataset.is_map_worker():
            torch.set_num_threads(1)  # Async calls overlap, so none of them can safely restore the setting.
        readers = ColumnReaders(table, self.features, Format(self.form.type, kwargs=self.form.kwargs))
        calls = self._calls(readers, indices, rank)

        async def result_of(call: list[object]) -> object:
            return _own(await self.function(*call, **kwargs))

        return self._finish(table, readers, await asyncio.gather(*map(result_of, calls)))

    def _calls(self, readers: ColumnReaders, indices: list[int], rank: int | None) -> Iterator[list[object]]:
        """The arguments of each call of the function."""
        for row, index in [(None, indices)] if self.batched else enumerate(indices):
            call: list[object]
            if self.input_columns is None:
                call = [readers.lazily(row)]
            else:
                call = [readers.value(name, row) for name in self.input_columns]
            if self.with_indices:
                call.append(index)
            if self.with_rank:
                call.append(rank)
            yield call

    def _finish(self, table: pa.Table, readers: ColumnReaders, results: list) -> object:
        raise NotImplementedError


class Filter(Adapter):
    def _finish(self, table: pa.Table, readers: ColumnReaders, results: list) -> object:
        flags = results[0] if self.batched else results
        if isinstance(flags, (torch.Tensor, np.ndarray)) and flags.ndim == 1:
            flags = flags.tolist()
        return list(map(bool, flags))


class Map(Adapter):
    def _finish(self, table: pa.Table, readers: ColumnReaders, results: list) -> object:
        if all(result is None for result in results):
            return None
        if isinstance(results[0], pa.Table):
            return pa.concat_tables(results)
        if not all(issubclass(kind, Mapping) for kind in set(map(type, results))):
            raise TypeError(f"The function given to map must return a dict, not {type(results[0]).__name__}.")
        kept = [name for name in table.column_names if name not in self.remove_columns]
        columns = {name: (table[name], self.features[name]) for name in kept}
        # As in `Dataset.map`, remove_columns applies to a row that is handed back, but not to a new dict.
        is_handed_back = set(map(type, results)) == {LazyColumns}
        for name in dict.fromkeys(chain.from_iterable(results)):
            if is_handed_back and (name in self.remove_columns or all(each.is_unread(name) for each in results)):
                continue
            values = self._changed(name, readers, results)
            if values is None:
                columns[name] = table[name], self.features[name]
            else:
                columns[name] = encode(name, values, self.features.get(name))
        schema = Features({name: feature for name, (_, feature) in columns.items()}).arrow_schema
        return pa.Table.from_arrays([array for array, _ in columns.values()], schema=schema)

    def _changed(self, name: str, readers: ColumnReaders, results: list) -> list | None:
        """The value that the function gave each row in one column. None if they are those that it was given."""
        rows = [None] if self.batched else range(len(results))
        pairs = list(zip(results, rows, strict=True))
        if name not in self.features or (self.input_columns is not None and name not in self.input_columns):
            values = [result.get(name) for result in results]
        elif all(name not in result or same_bits(result[name], readers.value(name, row)) for result, row in pairs):
            return None
        else:
            values = [result[name] if name in result else readers.value(name, row) for result, row in pairs]
        return list(values[0]) if self.batched else values


def encode(name: str, values: list, old: Feature | None) -> tuple[Column, Feature]:
    """Values as a column and its feature. If they have the old column's read dtype, they keep its feature."""
    if is_compact(old):
        rows = [to_numpy(value) for value in values]
        shape, dtype, _ = unwrap(spec_of(expanded_feature(old)))
        if all(row.dtype == dtype and row.ndim == len(shape) for row in rows):
            compact = [vars(each) for row in rows if (each := compacted(row, old))]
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
