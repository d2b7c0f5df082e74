"""Collating token columns as the tokenizer's own batch call would, with -100 in the padding of labels."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from procfeatures.collate.padding import Padding
from procfeatures.columns.views import Joined
from procfeatures.compat.hf_processor import HFProcessor, Tokenizer
from procfeatures.compat.tensors import to_numpy
from procfeatures.errors import ProcFeaturesError
from procfeatures.inputs.parts import parts_of

IGNORED = -100
# A model that has this token puts it before the labels itself.
_DECODER_START = "<|startoftranscript|>"

# For each column, its rows and the dtype to hand them over in.
Columns = Mapping[str, tuple[Sequence, Any]]


class Tokens:
    """`padded` names the labels that the tokenizer padded, and `add_mask` says that the rows have no mask."""

    def __init__(self, processor: HFProcessor, multiple: int | None, padded: set[str], add_mask: bool) -> None:
        self.tokenizer = tokenizer = parts_of(processor)["text"]
        self.processor, self.multiple, self.padded = processor, multiple, padded
        self.add_mask = add_mask and "attention_mask" in tokenizer.model_input_names
        self.start = tokenizer.get_added_vocab().get(_DECODER_START)

    def collate(self, columns: Columns) -> dict[str, np.ndarray]:
        """The token columns among `columns`, padded."""
        if "input_ids" in columns and _has_choices(columns["input_ids"][0][0]):
            return self._collate_choices(columns)
        id_lengths = _lengths(columns["input_ids"][0]) if "input_ids" in columns else None
        id_padding = self._padding(id_lengths, self.multiple) if id_lengths else None
        batch = {}
        for name, (rows, dtype) in columns.items():
            lengths = id_lengths if name == "input_ids" else _lengths(rows)
            if not lengths:
                continue
            shared = id_padding if lengths == id_lengths else None
            if name.endswith(("labels", "label_ids")) and rows[0].ndim == 1 and np.dtype(dtype).kind == "i":
                batch[name] = self._labels(name, rows, dtype, shared, decoder_only=id_lengths is None)
            elif (array := self._beside(name, columns, lengths, shared)) is not None:
                batch[name] = array
        if self.add_mask and id_padding and id_padding.is_needed:
            batch["attention_mask"] = id_padding.places.astype(np.int64)
        return batch

    def _padding(self, lengths: Sequence[int], multiple: int | None) -> Padding:
        return Padding(lengths, multiple, self.tokenizer.padding_side == "left")

    def _labels(
        self, name: str, rows: Sequence, dtype: np.dtype, shared: Padding | None, decoder_only: bool
    ) -> np.ndarray:
        if shared is None or name in self.padded:
            rows = [self._as_labels(row, name, decoder_only) for row in rows]
        if shared is not None:
            return shared.apply(rows, IGNORED, dtype)
        lengths = list(map(len, rows))
        # Labels of one length that do not follow the tokens may be a fixed vector, which must stay as it is.
        return self._padding(lengths, self.multiple if len(set(lengths)) > 1 else None).apply(rows, IGNORED, dtype)

    def _beside(self, name: str, columns: Columns, lengths: list[int], shared: Padding | None) -> np.ndarray | None:
        """Ids, or a column that runs alongside some. None for any other column."""
        rows, dtype = columns[name]
        padding = self._padding(lengths, self.multiple) if shared is None else shared
        if name.endswith("input_ids"):
            return padding.apply(rows, self._pad_id(name) if padding.is_needed else 0, dtype)
        fill = _fill(name, self.tokenizer)
        if fill is None or not (shared or columns.keys() & _owners(name)):
            return None
        return padding.apply(rows, fill, dtype)

    def _collate_choices(self, columns: Columns) -> dict[str, np.ndarray]:
        """Rows of several sequences each, as in multiple choice, are padded as one batch of all the sequences."""
        counts = {len(row) for row in columns["input_ids"][0]}
        if len(counts) > 1:
            raise ProcFeaturesError(
                f"Cannot collate column 'input_ids': its rows hold {sorted(counts)} sequences. Give each as many."
            )
        flat = {
            name: ([to_numpy(sequence) for row in rows for sequence in row], np.int64 if dtype is None else dtype)
            for name, (rows, dtype) in columns.items()
            if all(_has_choices(row) and len(row) in counts for row in rows)
        }
        size = len(columns["input_ids"][0])
        return {name: array.reshape(size, -1, *array.shape[1:]) for name, array in self.collate(flat).items()}

    def _as_labels(self, row: np.ndarray, name: str, decoder_only: bool) -> np.ndarray:
        if name in self.padded:
            pads = row == self.tokenizer.pad_token_id
            if self.tokenizer.pad_token_id == self.tokenizer.eos_token_id:
                pads[1:] &= pads[:-1]  # The first after the text is its end token.
            row = np.where(pads, np.int64(IGNORED), row)
        return row[1:] if decoder_only and len(row) and row[0] == self.start else row

    def _pad_id(self, name: str) -> int:
        # InstructBLIP's qformer_input_ids come from its qformer_tokenizer.
        pad = vars(self.processor).get(name.replace("input_ids", "tokenizer"), self.tokenizer).pad_token_id
        if pad is None:
            raise ProcFeaturesError(
                f"Column {name!r} needs padding, but the tokenizer has no pad token. Give it one, as in "
                "tokenizer.pad_token = tokenizer.eos_token."
            )
        return int(pad)


def _has_choices(row: object) -> bool:
    if isinstance(row, list):
        return bool(row) and all(isinstance(item, list) or getattr(item, "ndim", 0) == 1 for item in row)
    return getattr(row, "ndim", 0) == 2


def _lengths(rows: Sequence) -> list[int] | None:
    if isinstance(rows, Joined):
        return rows.lengths
    try:
        return list(map(len, rows)) if isinstance(rows[0], np.ndarray) else None
    except TypeError:
        return None  # scalars, or a null row


def _owners(name: str) -> set[str]:
    """The ids that a mask may belong to: "qformer_input_ids" for "qformer_attention_mask"."""
    prefix, found, _ = name.rpartition("_attention_mask")
    return {f"{prefix}_input_ids", *["labels"] * (prefix == "decoder")} if found else set()


def _fill(name: str, tokenizer: Tokenizer) -> Any:
    """The padding of a column that runs alongside the ids. None if the name does not say."""
    if name == "special_tokens_mask":
        return 1
    if name == "token_type_ids":
        return tokenizer.pad_token_type_id
    if name == "bbox":
        return getattr(tokenizer, "pad_token_box", 0)
    return 0 if name.endswith(("mask", "masks", "token_type_ids")) or name == "position_ids" else None
