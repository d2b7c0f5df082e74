"""The fast path that tokenizes with gigatoken (the `fast` extra), as long as its ids match the tokenizer's."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from typing import TYPE_CHECKING

import numpy as np

from procfeatures.compat import hf_processor
from procfeatures.compat.hf_processor import Tokenizer
from procfeatures.fastpath.edge_case_texts import edge_case_texts
from procfeatures.fastpath.gigatoken_fallback import FallbackFilter
from procfeatures.fastpath.tokenizer_base import (
    TextBatch,
    Tokenized,
    TokenizerPath,
    only_calls_rust,
    token_columns,
    warn_if_too_long,
)
from procfeatures.processor import Processor, special_token_affixes

if TYPE_CHECKING:
    import awkward
    import gigatoken


# The outputs other than the ids. Each has one constant value for a single text without padding.
_CONSTANTS = {"attention_mask": 1, "token_type_ids": 0}


class GigatokenPath(TokenizerPath["_Encoder"]):
    name = "gigatoken"
    is_thread_safe = True

    def takes(self, value: TextBatch) -> bool:
        return set(value.arguments) == {"text"} and not value.needs_offsets and not value.needs_word_starts

    def prepare(self, processor: Processor) -> _Encoder | None:
        return _matching_encoder(processor) if only_calls_rust(processor) else None

    def run(self, encoder: _Encoder, processor: Processor, value: TextBatch) -> Tokenized:
        ids, lengths = encoder.encode(processor.original, value.arguments["text"])
        warn_if_too_long(processor, lengths)
        values = {}
        for name in encoder.names:
            values[name] = ids if name == "input_ids" else np.full(len(ids), _CONSTANTS[name], np.int8)
        return Tokenized(token_columns(values, lengths))


@dataclass(frozen=True)
class _Encoder:
    backend: gigatoken.Tokenizer
    names: tuple[str, ...]
    #: The special tokens before and after every text.
    before: Sequence[int]
    after: Sequence[int]
    #: How many other tokens truncation keeps (None for all), and whether it keeps the last ones instead of the first.
    max_tokens: int | None
    keeps_end: bool
    fallback: FallbackFilter

    def encode(self, tokenizer: Tokenizer, texts: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        """The ids of all texts concatenated, and the number of ids of each text."""
        import awkward

        rows = self.encode_whole(tokenizer, texts)
        if self.max_tokens is not None:
            rows = rows[:, -self.max_tokens :] if self.keeps_end else rows[:, : self.max_tokens]
        ids = np.asarray(awkward.flatten(rows)).view(np.int32)
        lengths = np.asarray(awkward.num(rows))
        if not self.before and not self.after:
            return ids, lengths
        ends = lengths.cumsum()
        affixes = [*self.before, *self.after]
        places = np.column_stack([ends - lengths] * len(self.before) + [ends] * len(self.after))
        return np.insert(ids, places.ravel(), np.tile(affixes, len(texts))), lengths + len(affixes)

    def encode_whole(self, tokenizer: Tokenizer, texts: Sequence[str]) -> awkward.Array:
        """The ids of each text, without truncation or special tokens."""
        import awkward

        def compare(trials: list[str]) -> list[bool]:
            return list(map(operator.eq, self.backend.encode_batch_list(trials), _reference_ids(tokenizer, trials)))

        rows = self.backend.encode_batch(list(texts))
        if fallback_rows := self.fallback.rows(texts, compare):
            own = awkward.values_astype(
                awkward.Array(_reference_ids(tokenizer, [texts[row] for row in fallback_rows])), np.uint32
            )
            order = np.arange(len(texts))
            order[fallback_rows] = len(texts) + np.arange(len(fallback_rows))
            rows = awkward.concatenate([rows, own])[order]
        return rows


def _reference_ids(tokenizer: Tokenizer, texts: list[str]) -> list[list[int]]:
    return tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]


def _matching_encoder(processor: Processor) -> _Encoder | None:
    """None unless gigatoken gives the tokenizer's own outputs for all of the edge cases."""
    tokenizer = processor.original
    options = processor.kwargs["text"]
    backend = hf_processor.rust_tokenizer(tokenizer)
    if backend is None or type(backend.model).__name__ != "BPE" or hf_processor.drops_merges(tokenizer):
        return None
    if find_spec("gigatoken") is None or options.get("padding") or options.get("is_split_into_words"):
        return None
    if options.get("split_special_tokens", getattr(tokenizer, "split_special_tokens", False)):
        return None
    import gigatoken

    texts = edge_case_texts(tokenizer.get_added_vocab())
    try:
        # This call also leaves its truncation set on the Rust tokenizer.
        expected = processor.with_options("text", verbose=False)({"text": texts}, tensors=None)
        truncation = backend.truncation
        before, after = special_token_affixes(tokenizer) if options.get("add_special_tokens", True) else ([], [])
        max_tokens = None if truncation is None else truncation["max_length"] - len(before) - len(after)
        keeps_end = truncation is not None and truncation["direction"] == "left"
        fast_backend = gigatoken.Tokenizer.from_json(backend.to_str())
        encoder = _Encoder(fast_backend, tuple(expected), before, after, max_tokens, keeps_end, FallbackFilter(backend))
        if not _matches(*encoder.encode(tokenizer, texts), expected):
            return None
        # Truncation hid most tokens from the comparison above, so compare the whole texts too.
        if truncation and encoder.encode_whole(tokenizer, texts).to_list() != _reference_ids(tokenizer, texts):
            return None
    except Exception:  # gigatoken does not support this tokenizer.
        return None
    return encoder


def _matches(ids: np.ndarray, lengths: np.ndarray, expected: Mapping[str, list]) -> bool:
    found = {name: [[value] * length for length in lengths] for name, value in _CONSTANTS.items()}
    found["input_ids"] = [row.tolist() for row in np.split(ids, lengths.cumsum()[:-1])]
    return all(found.get(name) == rows for name, rows in expected.items())
