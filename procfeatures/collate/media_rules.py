"""The rule by which one output is batched, worked out from its values for single rows and for a batch."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Any, Literal

import numpy as np

from procfeatures.columns.padding import Fill, pad_and_join
from procfeatures.compat.tensors import to_numpy

MaskOf = tuple[str, tuple[int, ...], str]


@dataclass(frozen=True)
class Rule:
    """How the processor's outputs for single rows, leading axis included, become its output for a batch."""

    rank: int
    #: "join" pads and concatenates, "list" gives a list, and "shared" is one value for all rows. Or "unknown".
    kind: Literal["join", "list", "shared", "unknown"] = "join"
    axis: int = 0
    fill: Fill = 0
    left: bool = False
    #: The axes that differ in length from row to row. Those of audio are padded to `pad_to_multiple_of`.
    varying: tuple[int, ...] = ()
    is_audio: bool = False
    #: Whether a row without this output gets a blank entry in the batch. Otherwise it gets no entry.
    blanks: bool = False
    #: For a list: whether its items are plain Python values.
    plain: bool = False
    #: For a mask that marks where another output was padded: that output, the axes it covers, and its own dtype.
    mask_of: MaskOf | None = None


def is_mask(name: str) -> bool:
    return name.endswith(("mask", "masks"))


def rule_for(name: str, singles: list, batch: Any, default: Rule) -> Rule:
    present = [single for single in singles if single is not None]
    if isinstance(present[0], (list, tuple)):
        return _list_rule(present, batch, default, blanks=batch is not None and len(batch) > sum(map(len, present)))
    arrays = [to_numpy(single) for single in present]
    rule = replace(default, rank=arrays[0].ndim)
    if not rule.rank:
        return replace(rule, kind="shared")
    if any(array.ndim != rule.rank for array in arrays):
        return replace(rule, kind="unknown")
    rule = replace(rule, varying=tuple(a for a in range(1, rule.rank) if len({x.shape[a] for x in arrays}) > 1))
    if batch is None:
        return rule
    if not hasattr(batch, "shape") or batch.ndim != rule.rank:
        return replace(rule, kind="unknown")
    batch = to_numpy(batch)
    if len(present) < len(singles) and len(batch) > sum(map(len, arrays)):
        blank = np.zeros((1, *arrays[0].shape[1:]), arrays[0].dtype)
        arrays = [blank if s is None else to_numpy(s) for s in singles]
        rule = replace(rule, blanks=True)
    for axis in range(rule.rank):
        joined = pad_and_join(arrays, axis, rule.fill, rule.left)
        if joined.shape != batch.shape:
            continue
        padded = ~pad_and_join([np.ones(array.shape, bool) for array in arrays], axis, False, rule.left)
        unchanged = np.array_equal(joined[~padded], batch[~padded])
        # An extractor that normalises after padding leaves a constant there too, but one that depends on the audio.
        fill = _fill(batch, padded, rule.varying) if unchanged or not rule.is_audio else None
        rule = replace(rule, axis=axis, fill=rule.fill if fill is None else fill)
        # If batching changes values, use the rows' own values and pad them. That would be wrong for counts and indices.
        return rule if unchanged or batch.dtype.kind not in "iu" or is_mask(name) else replace(rule, kind="unknown")
    # Audio may have one spectrogram frame more or less in a batch than alone.
    return rule if rule.is_audio and len(batch) == sum(map(len, arrays)) else replace(rule, kind="unknown")


def _fill(batch: np.ndarray, padded: np.ndarray, varying: tuple[int, ...]) -> Fill | None:
    """What the processor pads with: one value, or one for each channel. None if it is neither."""
    values = batch[padded]
    if values.size and (values == values[0]).all():
        return values[0].item()
    channel = batch.ndim - 3
    if not values.size or channel < 1 or channel in varying:
        return None
    fills = [
        _fill(batch.take([c], channel), padded.take([c], channel), (channel,)) for c in range(batch.shape[channel])
    ]
    return None if None in fills else np.array(fills, batch.dtype).reshape(-1, 1, 1)


def _list_rule(singles: list, batch: Any, default: Rule, blanks: bool) -> Rule:
    items = [item for single in singles for item in single]
    if not items or not hasattr(items[0], "shape"):
        depth = 1
        first = items[0] if items else None
        while isinstance(first, (list, tuple)) and first:
            depth += 1
            first = first[0]
        same = batch is None or blanks or list(batch) == items
        return replace(default, rank=depth, kind="list" if same and not blanks else "unknown", plain=True)
    rule = replace(default, rank=items[0].ndim + 1, kind="list")
    if batch is None or len(batch) != len(items):
        return rule if batch is None else replace(rule, kind="unknown")
    pairs = [(to_numpy(item), to_numpy(padded)) for item, padded in zip(items, batch, strict=True)]
    grown = tuple(a + 1 for a in range(rule.rank - 1) if any(x.shape[a] != y.shape[a] for x, y in pairs))
    corners = [y.flat[-1].item() for x, y in pairs if x.shape != y.shape and y.size]
    return replace(rule, varying=grown, fill=corners[0] if corners else 0)


def mask_of(mask: np.ndarray, outputs: list[dict[str, Any]], rules: Mapping[str, Rule]) -> MaskOf | None:
    for name, rule in rules.items():
        if rule.kind != "join" or is_mask(name) or any(name not in output for output in outputs):
            continue
        for axes in combinations(range(1, rule.rank), mask.ndim - 1):
            shapes = [[output[name].shape[axis] for axis in (0, *axes)] for output in outputs]
            if np.array_equal(pad_and_join([np.ones(shape, bool) for shape in shapes], 0, False, rule.left), mask):
                return name, axes, mask.dtype.name
    return None
