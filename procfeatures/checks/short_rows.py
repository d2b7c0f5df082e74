"""Chooses a few rows of different lengths to run a model on, and shortens those of a language model."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from procfeatures.collate.collator import Collator
from procfeatures.collate.model_info import ModelInfo
from procfeatures.columns.packs import is_by_document, pack_of, rows_in, unmarked
from procfeatures.columns.roles import IGNORED, Group, RoleKind, media_in
from procfeatures.compat.hf_stream import Row
from procfeatures.compat.tensors import to_numpy

_ROWS = 3
_MOST_TOKENS = 128  # A language model's logits for whole rows would take gigabytes.
_PER_TOKEN = (RoleKind.IDS, RoleKind.ATTENTION, RoleKind.POSITIONS, RoleKind.PER_TOKEN, RoleKind.NEXT_TOKENS)


def short_rows(rows: Mapping[int, Row], collator: Collator, group: Group, model: ModelInfo) -> dict[int, Row]:
    """The shortest rows of different lengths."""
    by_length: dict[int, int] = {}
    for index, row in rows.items():
        by_length.setdefault(_length(row.get(group.ids)), index)
    chosen = {by_length[length]: rows[by_length[length]] for length in sorted(by_length)[:_ROWS]}
    kinds = {role.kind for role in collator.roles.values()}
    is_causal = model.continues_prompts or RoleKind.NEXT_TOKENS in kinds
    if not is_causal or RoleKind.TOKEN_LABELS in kinds:
        return chosen
    return {at: _shortened(row, collator, group, _MOST_TOKENS + 8 * n) for n, (at, row) in enumerate(chosen.items())}


def _length(ids: object) -> int:
    """The width of a row's ids. For multiple choice, that of the longest choice."""
    if isinstance(ids, list) and ids and np.ndim(ids[0]):
        return max(map(len, ids))
    return 0 if ids is None else to_numpy(ids).shape[-1]


def _shortened(row: Row, collator: Collator, group: Group, length: int) -> Row:
    """Truncate the columns of `group` to `length` tokens, unless some of the tokens stand for media."""
    if by_document := [name for name, value in row.items() if is_by_document(value)]:
        # Two of the pack's rows, of which one has media if any has.
        rows = sorted(rows_in(row), key=lambda each: len(each["input_ids"]))
        with_media = next((each for each in rows if any(each[name] is not None for name in media_in(each))), rows[0])
        return pack_of([with_media, rows[0]], by_document)
    if any(row[name] is not None for name in media_in(row)) or _length(row.get(group.ids)) <= length:
        return row
    kinds = {name: collator.roles[name].kind for name in row if collator.roles[name].group == group}
    mask = row.get(group.column("attention_mask"))
    start = 0 if mask is None else int(to_numpy(mask).argmax())  # after any padding on the left
    cut = {name: to_numpy(row[name])[..., start : start + length] for name in kinds if kinds[name] in _PER_TOKEN}
    for name, kind in kinds.items():
        if kind is RoleKind.DOCUMENTS:
            ends = np.minimum(np.cumsum(to_numpy(row[name])), length)
            cut[name] = np.trim_zeros(np.diff(ends, prepend=0))
        elif kind is RoleKind.NEXT_TOKENS and (cut[name][1:] == IGNORED).all():
            cut[name] = unmarked(cut[group.ids])  # Only the prompt is left, and a loss needs labels.
    return {**row, **cut}
