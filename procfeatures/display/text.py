"""Decodes token ids to text for `show`, recording which tokens carry loss."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import groupby
from typing import Any

import numpy as np

from procfeatures.columns.roles import IGNORED
from procfeatures.display.page import Passage, Piece
from procfeatures.modalities.ctc_text import is_ctc_tokenizer

_MOST_REPEATS = 3
_LONGEST_CHARACTER = 4  # in tokens of one byte each


def passage(
    name: str, tokenizer: Any, ids: np.ndarray, labels: np.ndarray | None = None, positions: np.ndarray | None = None
) -> Passage:
    """Decode one sequence. `labels` are a copy of the ids, or a class for each token.

    A new document starts wherever `positions` decrease.
    """
    starts = set() if positions is None else set((np.flatnonzero(np.diff(positions) < 0) + 1).tolist())
    has_loss = np.zeros(len(ids), bool) if labels is None else labels != IGNORED
    are_classes = labels is not None and bool((labels != ids)[has_loss].any())
    pieces = []
    for first, last, text in _texts(tokenizer, ids.tolist()):
        remark = f"{labels[first]:g}" if labels is not None and are_classes and has_loss[first] else ""
        pieces.append(Piece(text, bool(has_loss[first:last].any()), remark, first in starts))
    caption = f"{name}: {len(ids):,} tokens"
    if starts:
        caption += f" in {len(starts) + 1} documents"
    if labels is not None:
        caption += f", {has_loss.sum():,} with loss"
    return Passage(caption, _without_repeats(pieces))


def _texts(tokenizer: Any, ids: list[int]) -> list[tuple[int, int, str]]:
    """Split the ids into (start, stop, text). A token's text, such as its leading space, depends on the one before."""
    found = []
    context = 0
    first = 0
    for last in range(1, len(ids) + 1):
        before = _decode(tokenizer, ids[context:first])
        whole = _decode(tokenizer, ids[context:last])
        if whole.endswith("\ufffd") and last - first < _LONGEST_CHARACTER and last < len(ids):
            continue
        text = whole[len(before) :] if whole.startswith(before) else _decode(tokenizer, ids[first:last])
        found.append((first, last, text))
        context = first
        first = last
    return found


def _decode(tokenizer: Any, ids: list[int]) -> str:
    if min(ids, default=0) < 0:
        return "".join(f"<{id}>" if id < 0 else _decode(tokenizer, [id]) for id in ids)
    if is_ctc_tokenizer(tokenizer):  # A CTC tokenizer's `decode` would merge double letters.
        letters = tokenizer.convert_ids_to_tokens(ids)
        return "".join(" " if letter == tokenizer.word_delimiter_token else letter for letter in letters)
    return tokenizer.decode(ids, clean_up_tokenization_spaces=False)


def _without_repeats(pieces: Sequence[Piece]) -> list[Piece]:
    """Collapse long runs of one token, such as padding and placeholders, into one piece with a count."""
    kept: list[Piece] = []
    for piece, group in groupby(pieces):
        count = len(list(group))
        if count > _MOST_REPEATS and not piece.remark and not piece.starts_document:
            kept.append(Piece(piece.text, piece.has_loss, f"x{count}"))
        else:
            kept += [piece] * count
    return kept
