"""Batching the outputs for images, audio and video by the processor's rules, and stacking all other numbers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from procfeatures.collate.cells import Cells
from procfeatures.collate.media_rules import Rule, is_mask
from procfeatures.collate.model_info import ModelInfo
from procfeatures.columns.compact import CompactRow
from procfeatures.columns.padding import check_arrays, pad_and_join, round_up
from procfeatures.columns.roles import dtypes_of
from procfeatures.columns.views import stack
from procfeatures.errors import ProcFeaturesError, cannot_collate


@dataclass(frozen=True)
class Media:
    rules: Mapping[str, Rule]
    has_processor: bool
    multiple: int | None
    model: ModelInfo | None

    def collate(self, name: str, columns: Mapping[str, Cells]) -> object:
        cells = columns[name]
        rule = self.rules[name] if name in self.rules else self._renamed_mask_rule(name, columns)
        if rule is None:
            return self.stack(name, cells, cells.dtype)
        present = [row for row in cells.rows if row is not None]
        check_arrays(name, present)
        if rule.kind == "shared":
            if any(row != present[0] for row in present):
                raise cannot_collate(name, "is one value for a whole batch, and these rows disagree")
            return np.array(present[0], cells.dtype)
        rank = len(present[0].shape)
        if rule.rank - rank in (0, 1):
            return self._by_rule(name, cells, rule, rule.rank > rank)
        return self.stack(name, Cells(present), cells.dtype)

    def check_frame_labels(self, name: str, cells: Cells) -> None:
        """Refuse to pad the one-hot labels of a model that classifies each frame of audio."""
        if self.model is not None and self.model.task == "per frame" and len(set(cells.lengths(name))) > 1:
            raise ProcFeaturesError(
                f"Column {name!r} has another number of frames in each row, and {self.model.name} cannot leave padded "
                "frames out of its loss. Cut the audio to one length. For a loss of your own, store one class for "
                "each frame, which is padded with -100."
            )

    def may_pad(self, name: str) -> bool:
        return name in self.rules or (bool(self.rules) and is_mask(name))

    def stack(self, name: str, cells: Cells, dtype: np.dtype) -> np.ndarray:
        if isinstance(cells.rows, np.ndarray):
            return cells.rows.astype(dtype)
        rows = list(cells.rows)
        check_arrays(name, rows)
        shapes = {row.shape for row in rows}
        if len(shapes) > 1:
            why = (
                "the processor does not say how to pad it" if self.has_processor else "no processor was given to pad it"
            )
            raise cannot_collate(name, f"has the shapes {sorted(shapes)[:3]} in this batch, and {why}")
        return stack(rows, dtype)

    def _renamed_mask_rule(self, name: str, columns: Mapping[str, Cells]) -> Rule | None:
        """The rule for a mask that a multimodal processor renamed. It is concatenated if the output it covers is."""
        if not is_mask(name):
            return None
        lengths = [getattr(row, "shape", ())[:1] for row in columns[name].rows]
        if not lengths:
            return None
        for owner, rule in self.rules.items():
            rows = columns[owner].rows if owner in columns and rule.kind == "join" else []
            if lengths == [row.shape[:1] if len(getattr(row, "shape", ())) == rule.rank else () for row in rows]:
                rank = max(getattr(row, "ndim", 0) for row in columns[name].rows)
                return Rule(rank, left=rule.left, blanks=rule.blanks) if rank else None
        return None

    def _by_rule(self, name: str, cells: Cells, rule: Rule, lacks_axis: bool) -> object:
        if rule.kind == "unknown":
            raise cannot_collate(name, "is batched by the processor in a way that cannot be rebuilt from single rows")
        rows = [row if row is None or not lacks_axis else _with_axis(row) for row in cells.rows]
        present = [row for row in rows if row is not None]
        if rule.kind == "list":
            items = [item for row in present for item in (row.expand() if isinstance(row, CompactRow) else row)]
            if rule.plain:
                return [item.tolist() for item in items]
            widths = {axis: max(item.shape[axis - 1] for item in items) for axis in rule.varying}
            return [
                torch.from_numpy(pad_and_join([item[None]], 0, rule.fill, False, cells.dtype, widths)[0, ...])
                for item in items
            ]
        if rule.blanks:
            rows = [np.zeros((1, *[0] * (rule.rank - 1))) if row is None else row for row in rows]
        rows = [row for row in rows if row is not None]
        return pad_and_join(rows, rule.axis, rule.fill, rule.left, cells.dtype, self._widths(rule, rows))

    def _widths(self, rule: Rule, rows: Sequence) -> dict[int, int]:
        axes = rule.varying if rule.is_audio else ()
        return {axis: round_up(max(row.shape[axis] for row in rows), self.multiple) for axis in axes}

    def missing_masks(self, columns: Mapping[str, Cells], batch: Mapping[str, Any]) -> dict[str, np.ndarray]:
        """Masks that the processor adds to a padded batch, and that the rows do not have."""
        masks = {}
        for name, rule in self.rules.items():
            if not rule.mask_of or name in batch or rule.mask_of[0] not in columns:
                continue
            if (
                self.model
                and self.model.takes(rule.mask_of[0])
                and not (self.model.takes(name) or self.model.takes_any)
            ):
                continue
            owner, axes, made_as = rule.mask_of
            dtype = dtypes_of(name, made_as).read
            padded = batch[owner].shape
            shapes = [(1, *row.shape)[-len(padded) :] for row in columns[owner].rows if row is not None]
            if rule.kind == "unknown" or any(shape[1:] != padded[1:] for shape in shapes):
                ones = [np.ones([shape[axis] for axis in (0, *axes)], dtype) for shape in shapes]
                widths = {number + 1: padded[axis] for number, axis in enumerate(axes)}
                masks[name] = pad_and_join(ones, 0, 0, rule.left, dtype, widths)
        return masks


def _with_axis(row: Any) -> Any:
    return row.with_axis() if isinstance(row, CompactRow) else np.asarray(row)[None]
