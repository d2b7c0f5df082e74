"""Turning the views of one column into torch tensors or NumPy arrays that the caller owns, in their read dtypes."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from datasets import Features, Value

from procfeatures.columns.compact import CompactRow, expanded_feature
from procfeatures.columns.dtypes import always_fits, checked_cast, held_as
from procfeatures.columns.features import LISTS, Leaf, innermost
from procfeatures.columns.read_dtypes import read_dtype
from procfeatures.columns.shapes import spec_of, unwrap
from procfeatures.columns.views import UniformRows, View, Viewer, has_numbers, python_viewer, stack, tensor_leaf, viewer
from procfeatures.compat import hf_dataset
from procfeatures.compat.hf_dataset import Feature
from procfeatures.compat.tensors import Array
from procfeatures.read.base import Format


class Numbers:
    """Converts the views of one numeric leaf to tensors or arrays in its read dtype."""

    def __init__(self, path: str, leaf: Leaf, form: Format) -> None:
        self.path = path
        self.read_as = read_dtype(leaf)
        self.dtype = np.dtype(held_as(self.read_as))
        self.checked = not always_fits(leaf.dtype, self.read_as)
        self.wrap = _wrapper(form, self.read_as)
        self.direct = form.copy and not self.checked

    def one(self, view: View | list | None) -> Array | list | None:
        if self.direct and type(view) is np.ndarray:
            return self.wrap(view.astype(self.dtype))
        if self.direct and isinstance(view, np.generic):
            return self.wrap(np.array(view, self.dtype))
        if view is None:
            return None
        if isinstance(view, list):
            return [self.one(item) for item in view]
        view = view.expand() if isinstance(view, CompactRow) else view
        if self.checked:
            return self.wrap(checked_cast(np.asarray(view), self.read_as, self.path))
        return self.wrap(np.asarray(view, self.dtype))

    def stacked(self, views: list) -> Array | None:
        """The rows as one tensor, or None if they do not form one."""
        shapes = {getattr(view, "shape", None) for view in views}
        if len(shapes) != 1 or None in shapes:
            return None
        if self.checked:
            views = [view.expand() if isinstance(view, CompactRow) else view for view in views]
            return self.wrap(checked_cast(stack(views, views[0].dtype), self.read_as, self.path))
        return self.wrap(stack(views, self.dtype))


def _wrapper(form: Format, dtype: str) -> Callable[[np.ndarray], Array]:
    if form.type == "numpy":
        return lambda array: (np.asarray(array, **form.kwargs) if form.kwargs else array)[()]
    kwargs = {"dtype": torch.bfloat16, **form.kwargs} if dtype == "bfloat16" else form.kwargs
    return partial(torch.tensor, **kwargs) if kwargs else torch.from_numpy


def _converter(path: str, feature: Feature, form: Format) -> Callable[[Any], object]:
    """A function from the view of a row to the caller's copy of it."""
    if (leaf := _leaf(feature)) is not None:
        return Numbers(path, leaf, form).one
    if not has_numbers(feature):
        return _unchanged
    if isinstance(feature, dict):
        fields = {name: _converter(f"{path}.{name}", item, form) for name, item in feature.items()}
        return lambda view: None if view is None else {name: own(view[name]) for name, own in fields.items()}
    assert isinstance(feature, LISTS)
    own = _converter(path, feature.feature, form)
    return lambda view: None if view is None else [own(item) for item in view]


def _unchanged(view: object) -> object:
    return view


def _needs_no_decoding(feature: Feature) -> bool:
    """Whether a feature needs no decoding, so that its values can be returned as Python objects.

    datasets' torch format would return such a feature's text unchanged, and fail on its dates.
    """
    feature = innermost(feature)
    return all(map(_needs_no_decoding, feature.values())) if isinstance(feature, dict) else isinstance(feature, Value)


def _leaf(feature: Feature) -> Leaf | None:
    return tensor_leaf(expanded_feature(feature))


class ColumnReader:
    """Reads one column. `type` is None for a column that the format leaves as Python objects."""

    def __init__(self, name: str, feature: Feature, form: Format, type: str | None) -> None:
        self.name = name
        self.feature = feature
        self.type = type
        self.is_numeric = type is not None and has_numbers(feature)
        self.kwargs = form.kwargs if type else {}
        self.is_writable = form.is_writable
        self.own = _converter(name, feature, form) if self.is_numeric else _unchanged
        leaf = _leaf(feature) if self.is_numeric else None
        self.numbers = None if leaf is None else Numbers(name, leaf, form)

    def resolve(self, array: pa.Array) -> tuple[Viewer, Callable[[Any], object]]:
        """Two functions: one views a row of `array`, and the other converts that view to what the caller gets."""
        if not self.is_numeric:
            return self._non_numeric_viewer(array, self.feature), self.own
        view = viewer(array, self.feature, self._non_numeric_viewer, self.is_writable)
        numbers = self.numbers
        if self.is_writable and numbers and isinstance(view, UniformRows) and view(0).dtype == numbers.dtype:
            return view, numbers.wrap  # The view needs neither a copy nor a cast.
        return view, self.own

    def _non_numeric_viewer(self, array: pa.Array, feature: Feature) -> Viewer:
        if self.type != "numpy" and _needs_no_decoding(feature):
            return python_viewer(array, feature)
        formatter = hf_dataset.formatter(self.type, Features({"_": feature}), self.kwargs)
        return lambda row: formatter.format_row(pa.table({"_": array.slice(row, 1)}))["_"]

    def non_numeric_batch(self, array: pa.ChunkedArray) -> object:
        if self.type != "numpy" and _needs_no_decoding(self.feature):
            return array.to_pylist()
        formatter = hf_dataset.formatter(self.type, Features({"_": self.feature}), self.kwargs)
        return formatter.format_batch(pa.table({"_": array}))["_"]

    def batch(self, views: list) -> Array | list:
        if self.numbers and not views:
            shape = unwrap(spec_of(expanded_feature(self.feature)))[0]
            lengths = [0 if length is None else length for length in shape]
            return self.numbers.wrap(np.empty((0, *lengths), self.numbers.dtype))
        if self.numbers and (stacked := self.numbers.stacked(views)) is not None:
            return stacked
        rows = [self.own(view) for view in views]
        return np.fromiter(rows, object, len(rows)) if self.type == "numpy" else rows
