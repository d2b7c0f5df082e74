"""One collator for everything that `map_with_processor` makes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from procfeatures.collate.batching import learn_rules
from procfeatures.collate.detection import collate_dicts
from procfeatures.collate.padding import pad_and_join, round_up
from procfeatures.collate.rules import Rule, is_mask
from procfeatures.collate.tokens import Tokens
from procfeatures.columns.compact import CompactRow, expanded
from procfeatures.columns.marks import PADDED, id_of, innermost, is_string, leaves, role_of
from procfeatures.columns.views import Joined, has_numbers, stack
from procfeatures.compat.hf_dataset import Feature
from procfeatures.compat.hf_processor import HFProcessor
from procfeatures.compat.tensors import to_numpy
from procfeatures.errors import ProcFeaturesError
from procfeatures.inputs.parts import parts_of
from procfeatures.options import check_count
from procfeatures.sources import Data, features_of, splits_of
from procfeatures.transform.base import ORIGINS

# Numeric columns that describe a row, and that no model takes.
_BOOKKEEPING = ("offset_mapping", ORIGINS, "length", "id", "idx", "video_metadata", "text_replacement_offsets")
_RENAMED = {"label": "labels", "label_ids": "labels"}


@dataclass
class Cells:
    """One column of a batch: an array, a list, a dict or None for each row, and the dtype to hand over."""

    rows: Sequence
    dtype: Any = None
    bfloat16: bool = False

    @classmethod
    def of(cls, values: Sequence) -> Cells:
        first = next((value for value in values if value is not None), None)
        if first is None or isinstance(first, Mapping):
            return cls(values)
        bfloat16 = getattr(first, "dtype", None) is torch.bfloat16
        if set(map(type, values)) == {torch.Tensor} and (ranks := set(map(torch.Tensor.dim, values))) in ({0}, {1}):
            # Converting each of many small tensors costs more than joining them first.
            joined = to_numpy(torch.cat(list(values)) if 1 in ranks else torch.stack(list(values)))
            joined_rows = Joined(joined, list(map(torch.Tensor.numel, values))) if 1 in ranks else list(joined)
            return cls(joined_rows, joined.dtype, bfloat16)
        rows = [None if value is None else _array(value) for value in values]
        dtypes = {row.dtype for row in rows if isinstance(row, np.ndarray)}
        return cls(rows, np.result_type(*dtypes) if dtypes else None, bfloat16)


class Collator:
    """Turns rows into a batch as the processor's own batch call would: by stacking, padding or concatenating.

    Labels are padded with -100, `label` is renamed `labels`, and columns that no model takes are left out.

    Args:
        dataset: The processed dataset, or a dict of them.
        processor: The processor that made it. With None, rows are only stacked.
        pad_to_multiple_of: Pad tokens and audio to a multiple of this length.
    """

    def __init__(self, dataset: Data, processor: HFProcessor | None, *, pad_to_multiple_of: int | None = None) -> None:
        check_count("pad_to_multiple_of", pad_to_multiple_of)
        self._features = {
            n: f for split in splits_of(dataset).values() for n, f in expanded(features_of(split)).items()
        }
        self._left_out = {n for n, f in self._features.items() if n in _BOOKKEEPING or not _is_numeric(f)}
        self._parts = {} if processor is None else parts_of(processor)
        self._tokens = None
        if processor is not None and "text" in self._parts:
            padded = {path for path, leaf in leaves(self._features) if id_of(leaf).startswith(PADDED)}
            self._tokens = Tokens(processor, pad_to_multiple_of, padded, "attention_mask" not in self._features)
        self._rules = {} if processor is None else learn_rules(processor, self._features)
        self._multiple = pad_to_multiple_of

    def __call__(self, rows: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        if not len(rows):
            raise ProcFeaturesError("Cannot collate a batch without rows.")
        names = [name for name, value in rows[0].items() if self.takes(name) and not isinstance(value, str)]
        return self.collate({name: Cells.of([row[name] for row in rows]) for name in names})

    def takes(self, name: str) -> bool:
        return name not in self._left_out

    def collate(self, columns: Mapping[str, Cells]) -> dict[str, Any]:
        tokens = {
            name: (cells.rows, cells.dtype) for name, cells in columns.items() if self._may_be_text(name, columns)
        }
        arrays: dict[str, Any] = self._tokens.collate(tokens) if self._tokens else {}
        for name, cells in columns.items():
            if name not in arrays and (value := self._column(name, cells, columns)) is not None:
                arrays[name] = value
        arrays.update(self._missing_masks(columns, arrays))
        batch = {}
        for name, value in arrays.items():
            if isinstance(value, np.ndarray):
                is_target = role_of(name, "int64")[0] == "target" and value.dtype.kind == "f"
                value = torch.from_numpy(value.astype(np.float32, copy=False) if is_target else value)
                value = value.bfloat16() if name in columns and columns[name].bfloat16 and not is_target else value
            batch[_RENAMED[name] if name in _RENAMED and "labels" not in arrays else name] = value
        return batch

    def _may_be_text(self, name: str, columns: Mapping[str, Cells]) -> bool:
        """Extractors have an `attention_mask` too, and image processors have `labels`."""
        if name == "attention_mask" and "input_ids" in columns:
            return True
        return name not in self._rules or (name == "labels" and getattr(columns[name].rows[0], "ndim", 0) == 1)

    def _column(self, name: str, cells: Cells, columns: Mapping[str, Cells]) -> Any:
        present = [row for row in cells.rows if row is not None]
        rule = self._rules[name] if name in self._rules else self._borrowed_rule(name, columns)
        if not present:
            return None
        if len(present) < len(cells.rows) and rule is None:
            raise _refusal(name, f"is None in row {[r is None for r in cells.rows].index(True)} of this batch")
        if isinstance(present[0], Mapping):
            pictures = columns["pixel_values"].rows if "pixel_values" in columns and "images" in self._parts else None
            return collate_dicts(present, pictures, self._parts.get("images"))
        if not all(issubclass(kind, (np.ndarray, np.generic, CompactRow)) for kind in set(map(type, present))):
            raise _refusal(name, "holds lists of unequal length or with None in them")
        if rule and rule.kind == "shared":
            if any(row != present[0] for row in present):
                raise _refusal(name, "is one value for a whole batch, and these rows disagree")
            return np.array(present[0], cells.dtype)
        rank = len(present[0].shape)
        if rule and rule.rank - rank in (0, 1):
            return self._by_rule(name, cells, rule, rule.rank > rank)
        shapes = {row.shape for row in present}
        if len(shapes) > 1:
            advice = "the processor does not say how to pad it" if self._parts else "no processor was given to pad it"
            raise _refusal(name, f"has the shapes {sorted(shapes)[:3]} in this batch, and {advice}")
        return stack(present, cells.dtype)

    def _borrowed_rule(self, name: str, columns: Mapping[str, Cells]) -> Rule | None:
        """A multimodal processor may rename its part's mask. That is concatenated if what it covers is."""
        lengths = [getattr(row, "shape", ())[:1] for row in columns[name].rows] if is_mask(name) else None
        for owner, rule in self._rules.items() if lengths else ():
            rows = columns[owner].rows if owner in columns and rule.kind == "join" else []
            if lengths == [row.shape[:1] if len(getattr(row, "shape", ())) == rule.rank else () for row in rows]:
                rank = max(getattr(row, "ndim", 0) for row in columns[name].rows)
                return Rule(rank, left=rule.left, blanks=rule.blanks) if rank else None
        return None

    def _by_rule(self, name: str, cells: Cells, rule: Rule, lacks_axis: bool) -> Any:
        if rule.kind == "unknown":
            raise _refusal(name, "is batched by the processor in a way that cannot be rebuilt from single rows")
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
        return {axis: round_up(max(row.shape[axis] for row in rows), self._multiple) for axis in axes}

    def _missing_masks(self, columns: Mapping[str, Cells], arrays: Mapping[str, Any]) -> dict[str, np.ndarray]:
        """Masks that the processor adds to a padded batch, and that the stored rows do not have."""
        masks = {}
        for name, rule in self._rules.items():
            if rule.mask_of and name not in self._features and name not in arrays and rule.mask_of[0] in arrays:
                owner, axes, made_as = rule.mask_of
                dtype = role_of(name, made_as)[2]
                padded = arrays[owner].shape
                shapes = [(1, *row.shape)[-len(padded) :] for row in columns[owner].rows if row is not None]
                if rule.kind == "unknown" or any(shape[1:] != padded[1:] for shape in shapes):
                    ones = [np.ones([shape[axis] for axis in (0, *axes)], dtype) for shape in shapes]
                    masks[name] = pad_and_join(
                        ones, 0, 0, rule.left, dtype, {n + 1: padded[a] for n, a in enumerate(axes)}
                    )
        return masks


def _is_numeric(feature: Feature) -> bool:
    """Whether a feature holds numbers and no text, as DETR's labels do and SQuAD's answers do not."""
    fields = innermost(feature)
    parts = fields.values() if isinstance(fields, dict) else ()
    return has_numbers(feature) and not any(is_string(innermost(part)) for part in parts)


def _array(value: Any) -> Any:
    """A row as an array. Lists that form none stay lists."""
    try:
        array = to_numpy(value)
    except ValueError:
        return value
    return value if array.dtype == object else array


def _with_axis(row: Any) -> Any:
    return row._replace(codes=row.codes[None]) if isinstance(row, CompactRow) else np.asarray(row)[None]


def _refusal(name: str, problem: str) -> ProcFeaturesError:
    return ProcFeaturesError(
        f"Cannot collate column {name!r}: it {problem}. If the model does not need it, drop it with "
        f"remove_columns({name!r}); otherwise give it one shape in a function=, or collate it yourself."
    )
