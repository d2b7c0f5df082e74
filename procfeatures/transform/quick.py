"""Tokenizing with gigatoken, the `fast` extra, for as long as it gives the tokenizer's own ids."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from procfeatures.columns.arrays import nest
from procfeatures.columns.shapes import Axis, Spec
from procfeatures.compat import hf_processor
from procfeatures.compat.hf_processor import Tokenizer
from procfeatures.inputs.processor import Processor
from procfeatures.inputs.text import frame_of
from procfeatures.inputs.trust import Trust
from procfeatures.transform.doubts import Doubts
from procfeatures.transform.hostile import hostile_texts

if TYPE_CHECKING:
    import awkward
    import gigatoken

Columns = dict[str, tuple[pa.Array, Spec]]

# The outputs beside the ids, and the one value that each has for a single text without padding.
_CONSTANTS = {"attention_mask": 1, "token_type_ids": 0}


class QuickTokenizer:
    """For one tokenizer under one set of options."""

    def __init__(self, is_worthwhile: bool) -> None:
        self.trust = Trust("gigatoken")
        self._is_worthwhile, self._is_known = is_worthwhile, False
        self._encoder: _Encoder | None = None

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_encoder": None, "_is_known": False}  # Another process learns for itself.

    def __deepcopy__(self, memo: dict) -> QuickTokenizer:
        return self  # It keeps no settings, so threads can share it.

    @property
    def is_in_use(self) -> bool:
        return self._encoder is not None and self.trust.holds

    def __call__(self, processor: Processor, texts: Sequence[str]) -> Columns | None:
        """None if the tokenizer has to do it."""
        if not self._is_known:
            self._encoder, self._is_known = _learn(processor) if self._is_worthwhile else None, True
        if self._encoder is None or not self.trust.holds:
            return None
        ids, lengths = self._encoder.encode(processor.original, texts)
        row = int(ids[: len(ids) // 2 + 1][-1:].sum()) % len(texts)  # one that nothing in the data's order decides
        if self.trust.is_due(sum(map(len, texts)), len(texts[row])):
            start = lengths[:row].sum()
            if processor({"text": [texts[row]]}, tensors=None)["input_ids"] != [ids[start:][: lengths[row]].tolist()]:
                self.trust.lose()
                return None
        options = processor.kwargs["text"]
        longest = range(lengths.max())
        hf_processor.warn_if_too_long(
            processor.original, longest, options.get("max_length"), options.get("verbose", True)
        )
        spec = Axis(int(lengths[0]) if (lengths == lengths[0]).all() else None, "int64")
        values = {
            name: ids if name == "input_ids" else np.full(len(ids), _CONSTANTS[name], np.int8)
            for name in self._encoder.names
        }
        return {name: (nest(pa.array(each), lengths), spec) for name, each in values.items()}


@dataclass(frozen=True)
class _Encoder:
    backend: gigatoken.Tokenizer
    names: tuple[str, ...]
    #: The special tokens around every text, and how many others are kept, and whether those at its end.
    before: Sequence[int]
    after: Sequence[int]
    room: int | None
    keeps_end: bool
    doubts: Doubts

    def encode(self, tokenizer: Tokenizer, texts: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        """All ids end to end, and how many each text has."""
        import awkward

        rows = self.uncut(tokenizer, texts)
        if self.room is not None:
            rows = rows[:, -self.room :] if self.keeps_end else rows[:, : self.room]
        ids, lengths = np.asarray(awkward.flatten(rows)).view(np.int32), np.asarray(awkward.num(rows))
        if not self.before and not self.after:
            return ids, lengths
        ends, frame = lengths.cumsum(), [*self.before, *self.after]
        places = np.column_stack([ends - lengths] * len(self.before) + [ends] * len(self.after))
        return np.insert(ids, places.ravel(), np.tile(frame, len(texts))), lengths + len(frame)

    def uncut(self, tokenizer: Tokenizer, texts: Sequence[str]) -> awkward.Array:
        """The ids of each text, without special tokens around them."""
        import awkward

        def compare(trials: list[str]) -> list[bool]:
            return list(map(operator.eq, self.backend.encode_batch_list(trials), _bare(tokenizer, trials)))

        rows = self.backend.encode_batch(list(texts))
        if doubted := self.doubts.rows(texts, compare):
            own = awkward.values_astype(awkward.Array(_bare(tokenizer, [texts[row] for row in doubted])), np.uint32)
            order = np.arange(len(texts))
            order[doubted] = len(texts) + np.arange(len(doubted))
            rows = awkward.concatenate([rows, own])[order]
        return rows


def _bare(tokenizer: Tokenizer, texts: list[str]) -> list[list[int]]:
    return tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]


def _learn(processor: Processor) -> _Encoder | None:
    tokenizer, options = processor.original, processor.kwargs["text"]
    backend = hf_processor.rust_tokenizer(tokenizer)
    if backend is None or type(backend.model).__name__ != "BPE" or hf_processor.drops_merges(tokenizer):
        return None
    if find_spec("gigatoken") is None or options.get("padding") or options.get("is_split_into_words"):
        return None
    if options.get("split_special_tokens", getattr(tokenizer, "split_special_tokens", False)):
        return None
    import gigatoken

    texts = hostile_texts(tokenizer.get_added_vocab())
    try:
        # This call also leaves its truncation set on the Rust tokenizer.
        expected = processor.with_options("text", verbose=False)({"text": texts}, tensors=None)
        cut = backend.truncation
        before, after = frame_of(tokenizer) if options.get("add_special_tokens", True) else ([], [])
        room = None if cut is None else cut["max_length"] - len(before) - len(after)
        keeps_end = cut is not None and cut["direction"] == "left"
        quick = gigatoken.Tokenizer.from_json(backend.to_str())
        encoder = _Encoder(quick, tuple(expected), before, after, room, keeps_end, Doubts(backend))
        if not _gives(*encoder.encode(tokenizer, texts), expected):
            return None
        if cut and encoder.uncut(tokenizer, texts).to_list() != _bare(tokenizer, texts):  # Truncation hides most.
            return None
    except Exception:  # It does not take this tokenizer.
        return None
    return encoder


def _gives(ids: np.ndarray, lengths: np.ndarray, expected: Mapping[str, list]) -> bool:
    found = {name: [[value] * length for length in lengths] for name, value in _CONSTANTS.items()}
    found["input_ids"] = [row.tolist() for row in np.split(ids, lengths.cumsum()[:-1])]
    return all(found.get(name) == rows for name, rows in expected.items())
