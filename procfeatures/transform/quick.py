"""Tokenizing with gigatoken, the `fast` extra, for as long as it gives the tokenizer's own ids."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from procfeatures.columns.arrays import nest
from procfeatures.columns.shapes import Axis, Spec
from procfeatures.compat import hf_processor
from procfeatures.inputs.processor import Processor
from procfeatures.inputs.text import frame_of
from procfeatures.inputs.trust import Trust
from procfeatures.transform.hostile import hostile_texts

if TYPE_CHECKING:
    import gigatoken

Columns = dict[str, tuple[pa.Array, Spec]]

# The outputs beside the ids, and the one value that each has for a single text without padding.
_CONSTANTS = {"attention_mask": 1, "token_type_ids": 0}
_UNTRIED, _ALIKE, _UNLIKE = range(3)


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
        if not self._knows_characters(processor, self._encoder, texts):
            return None
        ids, lengths = self._encoder.encode(texts)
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

    def _knows_characters(self, processor: Processor, encoder: _Encoder, texts: Sequence[str]) -> bool:
        """Each character is tried when it first occurs. The two libraries may know different versions of Unicode."""
        foreign = "".join(text for text in texts if not text.isascii())
        points = np.frombuffer(foreign.encode("utf-32-le"), np.uint32)
        points = points[points > 127]
        if new := np.unique(points[encoder.verdicts[points] == _UNTRIED]).tolist():
            trials = [f"{char}'s {char}1 a{char}\u0301{char} .{char}A" for char in map(chr, new)]
            expected = processor.original(trials, add_special_tokens=False, verbose=False)["input_ids"]
            found = encoder.backend.encode_batch_list(trials)
            encoder.verdicts[new] = [_ALIKE if a == b else _UNLIKE for a, b in zip(found, expected, strict=True)]
        return bool((encoder.verdicts[points] == _ALIKE).all())


@dataclass(frozen=True)
class _Encoder:
    backend: gigatoken.Tokenizer
    names: tuple[str, ...]
    #: The special tokens around every text, and how many others are kept, and whether those at its end.
    before: Sequence[int]
    after: Sequence[int]
    room: int | None
    keeps_end: bool
    #: For each code point.
    verdicts: np.ndarray = field(default_factory=lambda: np.full(sys.maxunicode + 1, _UNTRIED, np.int8))

    def encode(self, texts: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        """All ids end to end, and how many each text has."""
        import awkward

        rows = self.backend.encode_batch(list(texts))
        if self.room is not None:
            rows = rows[:, -self.room :] if self.keeps_end else rows[:, : self.room]
        ids, lengths = np.asarray(awkward.flatten(rows)).view(np.int32), np.asarray(awkward.num(rows))
        if not self.before and not self.after:
            return ids, lengths
        ends, frame = lengths.cumsum(), [*self.before, *self.after]
        places = np.column_stack([ends - lengths] * len(self.before) + [ends] * len(self.after))
        return np.insert(ids, places.ravel(), np.tile(frame, len(texts))), lengths + len(frame)


def _learn(processor: Processor) -> _Encoder | None:
    tokenizer, options = processor.original, processor.kwargs["text"]
    backend = hf_processor.rust_tokenizer(tokenizer)
    if backend is None or type(backend.model).__name__ != "BPE" or hf_processor.drops_merges(tokenizer):
        return None
    if find_spec("gigatoken") is None or options.get("padding") or options.get("is_split_into_words"):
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
        encoder = _Encoder(
            gigatoken.Tokenizer.from_json(backend.to_str()), tuple(expected), before, after, room, keeps_end
        )
        # Truncation would hide most of a long text.
        uncut = tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"] if cut else None
        is_right = _gives(encoder, texts, expected) and uncut in (None, encoder.backend.encode_batch_list(texts))
    except Exception:  # It does not take this tokenizer.
        return None
    return encoder if is_right else None


def _gives(encoder: _Encoder, texts: Sequence[str], expected: Mapping[str, list]) -> bool:
    ids, lengths = encoder.encode(texts)
    found = {name: [[value] * length for length in lengths] for name, value in _CONSTANTS.items()}
    found["input_ids"] = [row.tolist() for row in np.split(ids, lengths.cumsum()[:-1])]
    return all(found.get(name) == rows for name, rows in expected.items())
