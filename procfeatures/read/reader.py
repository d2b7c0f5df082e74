"""Reading rows and batches of an Arrow table as torch tensors or NumPy arrays, in their true dtypes."""

import operator
from bisect import bisect_right
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from datasets import Features, Value

from procfeatures.columns.compact import Packed, is_compact
from procfeatures.columns.dtypes import always_fits, checked_cast, held_as
from procfeatures.columns.marks import innermost, read_dtype
from procfeatures.columns.shapes import spec_of, unwrap
from procfeatures.columns.views import Viewer, gather, has_numbers, python_viewer, tensor_leaf, viewer
from procfeatures.compat import host
from procfeatures.errors import Misfit, ProcFeaturesError


@dataclass(frozen=True)
class Format:
    """How to read. The fields mean what they mean in `Dataset.set_format`; `copy=False` hands out views."""

    type: str = "torch"
    columns: Sequence[str] | None = None
    output_all_columns: bool = False
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    copy: bool = True


def stack(views: Sequence[Any], dtype: Any) -> np.ndarray:
    """Rows of one shape as one new array, with one copy."""
    shape = views[0].shape
    if isinstance(views[0], Packed):
        out = np.empty((len(views), *shape), dtype)
        for view, target in zip(views, out, strict=True):
            view.unpack(target)
        return out
    if not shape:
        return np.array(views, dtype)
    return np.concatenate(views, dtype=dtype, casting="unsafe").reshape(len(views), *shape)


class Numbers:
    """Turns the views of one numeric leaf into what the caller owns."""

    def __init__(self, path: str, leaf: Any, form: Format) -> None:
        self.path, self.read_as = path, read_dtype(leaf)
        self.dtype = np.dtype(held_as(self.read_as))
        self.checked = not always_fits(leaf.dtype, self.read_as)
        self.wrap = _wrapper(form, self.read_as)
        self.direct = form.copy and not self.checked

    def one(self, view: Any) -> Any:
        if self.direct and type(view) is np.ndarray:
            return self.wrap(view.astype(self.dtype))
        if self.direct and isinstance(view, np.generic):
            return self.wrap(np.array(view, self.dtype))
        if view is None or isinstance(view, list):
            return view and [self.one(item) for item in view]
        view = view.unpack() if isinstance(view, Packed) else view
        if self.checked:
            return self.wrap(checked_cast(np.asarray(view), self.read_as, self.path))
        return self.wrap(np.asarray(view, self.dtype))

    def stacked(self, views: list[Any]) -> Any:
        """The rows as one tensor, or None if they do not form one."""
        shapes = {getattr(view, "shape", None) for view in views}
        if len(shapes) != 1 or None in shapes:
            return None
        if self.checked:
            views = [view.unpack() if isinstance(view, Packed) else view for view in views]
            return self.wrap(checked_cast(stack(views, views[0].dtype), self.read_as, self.path))
        return self.wrap(stack(views, self.dtype))


def _wrapper(form: Format, dtype: str) -> Callable[[np.ndarray], Any]:
    if form.type == "numpy":
        return lambda array: (np.asarray(array, **form.kwargs) if form.kwargs else array)[()]
    kwargs = {"dtype": torch.bfloat16, **form.kwargs} if dtype == "bfloat16" else form.kwargs
    return partial(torch.tensor, **kwargs) if kwargs else torch.from_numpy


def _owner(path: str, feature: Any, form: Format) -> Callable[[Any], Any]:
    """A function from the view of a row to the caller's copy of it."""
    if (leaf := _leaf(feature)) is not None:
        return Numbers(path, leaf, form).one
    if not has_numbers(feature):
        return lambda view: view
    if isinstance(feature, dict):
        fields = {name: _owner(f"{path}.{name}", item, form) for name, item in feature.items()}
        return lambda view: view and {name: own(view[name]) for name, own in fields.items()}
    own = _owner(path, feature.feature, form)
    return lambda view: view and [own(item) for item in view]


def _is_plain(feature: Any) -> bool:
    """Whether a feature needs no decoding. Stock's torch format gives its text as it is, and fails on its dates."""
    feature = innermost(feature)
    return all(map(_is_plain, feature.values())) if isinstance(feature, dict) else isinstance(feature, Value)


def _leaf(feature: Any) -> Any:
    return feature["table"] if is_compact(feature) else tensor_leaf(feature)


class ColumnReader:
    """Reads one column. `type` is None for a column that the format leaves as Python objects."""

    def __init__(self, name: str, feature: Any, form: Format, type: str | None) -> None:
        self.name, self.feature, self.type = name, feature, type
        self.ours = type is not None and has_numbers(feature)
        self.kwargs = form.kwargs if type else {}
        self.own = _owner(name, feature if self.ours else None, form)
        leaf = _leaf(feature) if self.ours else None
        self.numbers = None if leaf is None else Numbers(name, leaf, form)

    def viewer(self, array: pa.Array) -> Viewer:
        return viewer(array, self.feature, self._stock) if self.ours else self._stock(array, self.feature)

    def _stock(self, array: pa.Array, feature: Any) -> Viewer:
        if self.type != "numpy" and _is_plain(feature):
            return python_viewer(array, feature)
        formatter = host.formatter(self.type, Features({"_": feature}), self.kwargs)
        return lambda row: formatter.format_row(pa.table({"_": array.slice(row, 1)}))["_"]

    def stock_batch(self, array: pa.ChunkedArray) -> Any:
        if self.type != "numpy" and _is_plain(self.feature):
            return array.to_pylist()
        formatter = host.formatter(self.type, Features({"_": self.feature}), self.kwargs)
        return formatter.format_batch(pa.table({"_": array}))["_"]

    def batch(self, views: list[Any]) -> Any:
        if self.numbers and not views:
            shape = unwrap(spec_of(self.feature["codes"] if is_compact(self.feature) else self.feature))[0]
            return self.numbers.wrap(np.empty((0, *(length or 0 for length in shape)), self.numbers.dtype))
        if self.numbers and (stacked := self.numbers.stacked(views)) is not None:
            return stacked
        rows = [self.own(view) for view in views]
        return np.fromiter(rows, object, len(rows)) if self.type == "numpy" else rows


class Reader:
    """Reads a table, through an optional mapping from row numbers to the table's rows."""

    def __init__(self, table: pa.Table, features: Features, form: Format, indices: np.ndarray | None = None) -> None:
        chosen = [name for name in table.column_names if form.columns is None or name in form.columns]
        names = table.column_names if form.output_all_columns else chosen
        self.columns = {n: ColumnReader(n, features[n], form, form.type if n in chosen else None) for n in names}
        self._form, self._features, self._table, self._order = form, features, table, indices
        self._mapping = None if indices is None else indices.data
        self._size = table.num_rows if indices is None else len(indices)
        self._chunks = [chunk for chunk in table.select(names).to_batches() if len(chunk)]
        self._starts = [0, *accumulate(map(len, self._chunks))]
        self._edges = np.array(self._starts)
        # For each chunk that has been read: the name, viewer and owner of each column.
        self._resolved: list[Any] = [None] * len(self._chunks)

    def only(self, name: str) -> "Reader":
        """A reader of one column, which need not be among the format's columns."""
        chosen = self._form.columns
        form = Format(self._form.type, chosen, True, self._form.kwargs, self._form.copy)
        return Reader(self._table.select([name]), self._features, form, self._order)

    def read(self, key: Any) -> dict[str, Any]:
        positions = positions_of(key, self._size)
        return self.row(positions) if isinstance(positions, int) else self.batch(positions)

    def row(self, index: int) -> dict[str, Any]:
        if not 0 <= index < self._size:
            return self.read(index)
        at = index if self._mapping is None else self._mapping[index]
        chunk = bisect_right(self._starts, at) - 1
        at -= self._starts[chunk]
        row = {}
        try:
            for name, view, own in self._resolved[chunk] or self._resolve(chunk):
                row[name] = own(view(at))
        except Misfit as error:
            raise ProcFeaturesError(f"Row {index}: {error}") from None
        return row

    def rows(self, keys: Iterable[int]) -> list[dict[str, Any]]:
        return [self.row(operator.index(key)) for key in keys]

    def batch(self, positions: np.ndarray) -> dict[str, Any]:
        views, batch = self.views(positions), {}
        for number, (name, column) in enumerate(self.columns.items()):
            if not column.ours:
                places = zip(*self._locate(positions), strict=True)
                pieces = [self._chunks[chunk].column(number).slice(at, 1) for chunk, at in places]
                batch[name] = column.stock_batch(pa.chunked_array(pieces, self._table.schema.field(name).type))
                continue
            try:
                batch[name] = column.batch(list(views[name]))
            except Misfit:
                self.rows(positions)  # names the row
                raise
        return batch

    def views(self, key: Any) -> dict[str, Sequence[Any]]:
        """For each column that holds numbers, some rows in their stored dtype. They are not the caller's to change."""
        chunks, rows = self._locate(np.atleast_1d(positions_of(key, self._size)))
        resolved = [self._resolved[chunk] or self._resolve(chunk) for chunk in chunks]
        return {
            name: gather([each[number][1] for each in resolved], rows)
            for number, (name, column) in enumerate(self.columns.items())
            if column.ours
        }

    def _locate(self, positions: np.ndarray) -> tuple[list[int], list[int]]:
        """The chunk of each row, and the row's number in it."""
        at = positions if self._order is None else self._order[positions]
        chunks = self._edges.searchsorted(at, "right") - 1
        return chunks.tolist(), (at - self._edges[chunks]).tolist()

    def _resolve(self, chunk: int) -> list[tuple[str, Viewer, Any]]:
        arrays = self._chunks[chunk].columns
        resolved = [(c.name, c.viewer(array), c.own) for c, array in zip(self.columns.values(), arrays, strict=True)]
        self._resolved[chunk] = resolved
        return resolved


def positions_of(key: Any, size: int) -> int | np.ndarray:
    """A row number or an array of them, none negative, from anything that indexes a `Dataset`."""
    if isinstance(key, slice):
        return np.arange(*key.indices(size))
    many = isinstance(key, Iterable) and getattr(key, "ndim", 1) > 0
    positions = np.asarray((key if isinstance(key, np.ndarray) else list(key)) if many else operator.index(key))
    if isinstance(key, bool) or positions.ndim > 1 or (positions.size and positions.dtype.kind not in "iu"):
        raise TypeError(f"A dataset is indexed by a column name, an integer, a slice or integers, not by {key!r}.")
    positions = positions.astype(np.int64)
    if positions.size and not 0 <= positions.min() <= positions.max() < size:
        outside = (positions >= size) | (positions < -size)
        if outside.any():
            raise IndexError(f"Invalid key: {positions[outside].flat[0]} is out of bounds for size {size}")
        positions = positions % size
    return positions if many else int(positions)
