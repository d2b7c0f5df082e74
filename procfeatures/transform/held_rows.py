"""Holding the outputs of a function's calls on single rows, so that they can be converted to Arrow together."""

from __future__ import annotations

import copy
from collections.abc import Hashable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch

from procfeatures.transform.base import Outputs

_SCALARS = frozenset({type(None), bool, int, float, str, bytes})


class HeldRow(NamedTuple):
    #: A copy of the outputs, since the function may write to the same buffer on its next call.
    outputs: Outputs
    #: The names and types of the values. Rows of one kind give the same features together as one by one.
    kind: Hashable


class _Unusual(Exception):
    """A value of a type that we do not copy."""


def held(outputs: Outputs) -> HeldRow | None:
    """None unless the outputs are one row of numbers, text and arrays."""
    if len(outputs.rows) != 1 or outputs.columns or outputs.origins is not None:
        return None
    try:
        row, kind = _copy_and_kind(outputs.rows[0])
    except (_Unusual, RecursionError):
        return None
    return HeldRow(replace(outputs, rows=[row]), (kind, frozenset(outputs.read), frozenset(outputs.returned)))


def with_copied_rows(outputs: Outputs) -> Outputs:
    """Outputs that the function's later calls cannot change, even if it writes to the same buffer again."""
    return replace(outputs, rows=[{name: _copy_of(value) for name, value in row.items()} for row in outputs.rows])


def joined(rows: list[HeldRow]) -> Outputs:
    return replace(rows[0].outputs, rows=[row.outputs.rows[0] for row in rows])


def _copy_of(value: object) -> object:
    with suppress(_Unusual, RecursionError):
        return _copy_and_kind(value)[0]
    with suppress(Exception):
        return copy.deepcopy(value)
    return value


def _copy_and_kind(value: Any) -> tuple[Any, Hashable]:
    if type(value) is torch.Tensor:
        return value.detach().clone(), (value.dtype, value.ndim, 0 in value.shape)
    if isinstance(value, (np.ndarray, np.generic)) and value.dtype.kind in "biuf":
        return value.copy(), (value.dtype, value.ndim, 0 in value.shape)
    if type(value) in _SCALARS:
        return value, type(value).__name__
    if isinstance(value, Mapping):
        fields = {name: _copy_and_kind(field) for name, field in value.items()}
        kinds = tuple((name, kind) for name, (_, kind) in fields.items())
        return {name: copied for name, (copied, _) in fields.items()}, kinds
    if not isinstance(value, (list, tuple)):
        raise _Unusual
    if (types := frozenset(map(type, value))) <= _SCALARS:
        return list(value), types
    items = list(map(_copy_and_kind, value))
    return [copied for copied, _ in items], frozenset(kind for _, kind in items)
