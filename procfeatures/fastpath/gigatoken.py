"""Tokenizing with gigatoken, the `fast` extra, for as long as it gives the tokenizer's own ids."""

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


# The outputs beside the ids, and the one value that each has for a single text without padding.
_CONSTANTS = {"attention_mask": 1, "token_type_ids": 0}


class GigatokenPath(TokenizerPath["_Encoder"]):
    name = "gigatoken"
    is_thread_safe = True

    def takes(self, value: TextBatch) -> bool:
        return set(value.arguments) == {"text"} and not value.needs_offsets

    def prepare(self, processor: Processor) -> _Encoder | None:
        return _matching_encoder(processor) if only_calls_rust(processor) else None

    def run(self, encoder: _Encoder, processor: Processor, value: TextBatch) -> Tokenized:
        ids, lengths = encoder.encode(processor.original, value.arguments["text"])
        warn_if_too_long(processor, lengths)
        values = {}
        for name in encoder.names:
            values[name] = ids if name == "input_ids" else np.full(len(ids), _CONSTANTS[name], np.int8)
        return Tokenized(token_columns(values, lengths), [])


@dataclass(frozen=True)
class _Encoder:
    backend: gigatoken.Tokenizer
    names: tuple[str, ...]
    #: The special tokens around every text, and how many others are kept, and whether those at its end.
    before: Sequence[int]
    after: Sequence[int]
    room: int | None
    keeps_end: bool
    fallback: FallbackFilter

    def encode(self, tokenizer: Tokenizer, texts: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        """All ids end to end, and how many each text has."""
        import awkward

        rows = self.uncut(tokenizer, texts)
        if self.room is not None:
            rows = rows[:, -self.room :] if self.keeps_end else rows[:, : self.room]
        ids = np.asarray(awkward.flatten(rows)).view(np.int32)
        lengths = np.asarray(awkward.num(rows))
        if not self.before and not self.after:
            return ids, lengths
        ends = lengths.cumsum()
        affixes = [*self.before, *self.after]
        places = np.column_stack([ends - lengths] * len(self.before) + [ends] * len(self.after))
        return np.insert(ids, places.ravel(), np.tile(affixes, len(texts))), lengths + len(affixes)

    def uncut(self, tokenizer: Tokenizer, texts: Sequence[str]) -> awkward.Array:
        """The ids of each text, without special tokens around them."""
        import awkward

        def compare(trials: list[str]) -> list[bool]:
            return list(map(operator.eq, self.backend.encode_batch_list(trials), _bare(tokenizer, trials)))

        rows = self.backend.encode_batch(list(texts))
        if fallback_rows := self.fallback.rows(texts, compare):
            own = awkward.values_astype(
                awkward.Array(_bare(tokenizer, [texts[row] for row in fallback_rows])), np.uint32
            )
            order = np.arange(len(texts))
            order[fallback_rows] = len(texts) + np.arange(len(fallback_rows))
            rows = awkward.concatenate([rows, own])[order]
        return rows


def _bare(tokenizer: Tokenizer, texts: list[str]) -> list[list[int]]:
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
        cut = backend.truncation
        before, after = special_token_affixes(tokenizer) if options.get("add_special_tokens", True) else ([], [])
        room = None if cut is None else cut["max_length"] - len(before) - len(after)
        keeps_end = cut is not None and cut["direction"] == "left"
        quick = gigatoken.Tokenizer.from_json(backend.to_str())
        encoder = _Encoder(quick, tuple(expected), before, after, room, keeps_end, FallbackFilter(backend))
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
