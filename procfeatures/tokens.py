"""Collating token columns as the tokenizer's own batch call would, with -100 in the padding of labels."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from .errors import ProcFeaturesError
from .padding import join, pad_vectors, round_up

IGNORED = -100
# A model that has this token puts it before the labels itself.
_DECODER_START = "<|startoftranscript|>"


class Tokens:
    def __init__(self, tokenizer: Any, multiple: int | None) -> None:
        self.tokenizer, self.multiple = tokenizer, multiple
        self.start = tokenizer.get_added_vocab().get(_DECODER_START)

    def collate(self, columns: Mapping[str, tuple[Sequence[Any], Any]], add_mask: bool) -> dict[str, np.ndarray]:
        """The token columns among `columns`, each of which is its rows and their dtype, padded."""
        tokenizer, batch = self.tokenizer, {}
        left, has_ids = tokenizer.padding_side == "left", "input_ids" in columns
        id_lengths = _lengths(columns["input_ids"][0]) if has_ids else None
        for name, (rows, dtype) in columns.items():
            lengths = id_lengths if name == "input_ids" else _lengths(rows)
            if lengths is None:
                continue
            aligned = id_lengths is not None and np.array_equal(lengths, id_lengths)
            is_labels = name.endswith("labels") and rows[0].ndim == 1 and np.dtype(dtype).kind == "i"
            if not (is_labels or name.endswith("input_ids") or _fill(name, tokenizer) is not None):
                continue
            if not (aligned or is_labels or name.endswith("input_ids") or _owner(name) in columns):
                continue
            if is_labels and not has_ids and self.start is not None:
                rows = [row[1:] if len(row) and row[0] == self.start else row for row in rows]
                lengths = np.fromiter(map(len, rows), np.int64, len(rows))
            longest, shortest = int(lengths.max()), int(lengths.min())
            # Labels of one length that do not follow the tokens may be a fixed vector, which must stay as it is.
            fixed = is_labels and not aligned and longest == shortest
            width = longest if fixed else round_up(longest, self.multiple)
            fill = (
                IGNORED
                if is_labels
                else self._pad_id(name, width > shortest)
                if name.endswith("input_ids")
                else _fill(name, tokenizer)
            )
            if rows[0].ndim == 1:
                batch[name] = pad_vectors(rows, lengths, width, fill, left, dtype)
            else:
                batch[name] = join([row[None] for row in rows], 0, fill, left, dtype, {1: width})
            if is_labels:
                self._ignore_stored_padding(batch[name], lengths, has_ids)
            if name == "input_ids" and add_mask and width > shortest and rows[0].ndim == 1:
                ones = [np.ones(len(row), np.int64) for row in rows]
                batch["attention_mask"] = pad_vectors(ones, lengths, width, 0, left, np.int64)
        return batch

    def _pad_id(self, name: str, needed: bool) -> int:
        pad = self.tokenizer.pad_token_id
        if pad is None and needed:
            raise ProcFeaturesError(
                f"Column {name!r} needs padding, but the tokenizer has no pad token. Give it one, as in "
                "tokenizer.pad_token = tokenizer.eos_token."
            )
        return pad or 0

    def _ignore_stored_padding(self, labels: np.ndarray, lengths: np.ndarray, has_ids: bool) -> None:
        """Labels made with padding="max_length" end in pad tokens, on which no model should be trained.

        Beside `input_ids`, labels may be classes, so there a run of pad ids counts only after an end token.
        """
        pad, end = self.tokenizer.pad_token_id, self.tokenizer.eos_token_id
        if pad is None or not labels.size or self.tokenizer.padding_side == "left" or (has_ids and end is None):
            return
        for number in np.flatnonzero(labels[np.arange(len(labels)), lengths - 1] == pad):
            row = labels[number, : lengths[number]]
            real = np.flatnonzero(row != pad)
            stop = real[-1] + 1 if real.size else 0
            stop += pad == end
            if not has_ids or (stop and row[stop - 1] == end and row.min() >= 0):
                row[stop:] = IGNORED


def _lengths(rows: Sequence[Any]) -> np.ndarray | None:
    try:
        return np.fromiter(map(len, rows), np.int64, len(rows)) if isinstance(rows[0], np.ndarray) else None
    except TypeError:
        return None  # scalars, or a null row


def _owner(name: str) -> str:
    """The ids that a mask belongs to: "decoder_input_ids" for "decoder_attention_mask"."""
    prefix, found, _ = name.rpartition("_attention_mask")
    return f"{prefix}_input_ids" if found else ""


def _fill(name: str, tokenizer: Any) -> Any:
    """The padding of a column that runs alongside the ids. None if the name does not say."""
    if name == "special_tokens_mask":
        return 1
    if name == "token_type_ids":
        return tokenizer.pad_token_type_id
    if name == "bbox":
        return getattr(tokenizer, "pad_token_box", 0)
    return 0 if name.endswith(("mask", "masks", "token_type_ids")) or name == "position_ids" else None
