"""The base of the fast paths that get each text's ids from a faster encoder, and lay out the rows themselves."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain, product
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np

from procfeatures.columns.token_columns import TokenColumns
from procfeatures.compat import hf_processor
from procfeatures.compat.tokenizer_copies import bare_backend
from procfeatures.fastpath.edge_case_texts import edge_case_texts
from procfeatures.fastpath.token_layout import OUTPUTS, Layout, Tokens
from procfeatures.fastpath.tokenizer_base import (
    NO_WORD,
    TextBatch,
    Tokenized,
    TokenizerPath,
    only_calls_rust,
    warn_if_too_long,
)
from procfeatures.processor import Processor

if TYPE_CHECKING:
    import tokenizers

# A layout is tested on texts of these numbers of words, truncated to an odd and to an even number of tokens.
_TRIAL_LENGTHS = (0, 1, 2, 3, 4, 5, 6, 7, 11, 12)
_TRIAL_ROOMS = (5, 6)
_TRIAL_WORDS = "abcdefghijkl"


class Encoder(Protocol):
    def encode(self, texts: Sequence[Any], batch: TextBatch, enough: int | None = None) -> Tokens | None:
        """The tokens of `texts`, with the positions that `batch` asks for. None if it cannot give those.

        Only the first `enough` tokens of each text are needed.
        """


class _Call(NamedTuple):
    """What the tokenizer does under one set of options."""

    names: list[str]
    layout: Layout


@dataclass
class _State:
    encoder: Encoder
    #: A copy of the Rust tokenizer that neither truncates nor pads.
    backend: tokenizers.Tokenizer
    #: For each set of options and arguments. None where the layout is not the tokenizer's.
    calls: dict[str, _Call | None] = field(default_factory=dict)


class EncoderPath(TokenizerPath[_State]):
    is_thread_safe = True

    def make_encoder(self, backend: tokenizers.Tokenizer) -> Encoder | None:
        """An encoder that gives the ids of `backend`, or None if this path does not suit it."""
        raise NotImplementedError

    def takes(self, value: TextBatch) -> bool:
        return value.arguments.keys() in ({"text"}, {"text", "text_pair"})

    def prepare(self, processor: Processor) -> _State | None:
        tokenizer = processor.original
        if not only_calls_rust(processor) or hf_processor.drops_merges(tokenizer):
            return None
        try:
            backend = bare_backend(tokenizer)
            if _call_of(processor, backend, ["text"]) is None:
                return None
            encoder = self.make_encoder(backend)
            if encoder is None or not _gives_the_same_ids(encoder, backend, _takes_words(processor)):
                return None
        except Exception:  # The encoder does not support this tokenizer, or a step of it is written in Python.
            return None
        return _State(encoder, backend)

    def run(self, state: _State, processor: Processor, value: TextBatch) -> Tokenized | None:
        key = repr([processor.kwargs["text"], len(value.arguments)])
        if key not in state.calls:
            state.calls[key] = self._tested_call(state, processor, value)
        call = state.calls[key]
        return None if call is None else _tokenized(state.encoder, call, processor, value)

    def _tested_call(self, state: _State, processor: Processor, value: TextBatch) -> _Call | None:
        """The call's layout, if that gives the tokenizer's rows for every way in which lengths can compare."""
        arguments = sorted(value.arguments)
        quiet = processor.with_options("text", verbose=False)
        try:
            call = _call_of(quiet, state.backend, arguments)
            if call is None:
                return None
            trials = [quiet]
            if call.layout.truncation is not None:
                lengths = [call.layout.special_tokens + room for room in _TRIAL_ROOMS]
                trials = [quiet.with_options("text", max_length=each, pad_to_multiple_of=None) for each in lengths]
            return call if all(self._passes(state, trial, arguments) for trial in trials) else None
        except Exception:
            return None  # The reference call will report a problem with the options.

    def _passes(self, state: _State, processor: Processor, arguments: list[str]) -> bool:
        call = _call_of(processor, state.backend, arguments)
        texts = [_trial_text(processor, count) for count in _TRIAL_LENGTHS]
        columns = list(zip(*product(texts, repeat=len(arguments)), strict=True))
        tokens = [state.encoder.encode(column, TextBatch({})) for column in columns]
        if call is None or None in tokens:
            return False
        rows = np.flatnonzero(call.layout.kept([each.lengths for each in tokens if each])[0] >= 0)
        batch = TextBatch({name: [each[row] for row in rows] for name, each in zip(arguments, columns, strict=True)})
        found = _tokenized(state.encoder, call, processor, batch)
        return found is not None and self.are_equal(found, self.reference(processor, batch))


def _takes_words(processor: Processor) -> bool:
    return bool(processor.kwargs["text"].get("is_split_into_words"))


def _trial_text(processor: Processor, words: int) -> str | list[str]:
    return list(_TRIAL_WORDS[:words]) if _takes_words(processor) else " ".join(_TRIAL_WORDS[:words])


def _gives_the_same_ids(encoder: Encoder, backend: tokenizers.Tokenizer, as_words: bool) -> bool:
    texts = edge_case_texts(token.content for token in backend.get_added_tokens_decoder().values())
    rows = [text.split(" ") for text in texts] if as_words else texts
    found = encoder.encode(rows, TextBatch({}))
    if found is None:
        return False
    expected = [
        each.ids for each in backend.encode_batch_fast(rows, is_pretokenized=as_words, add_special_tokens=False)
    ]
    return found.lengths.tolist() == list(map(len, expected)) and found.ids.tolist() == list(chain(*expected))


def _call_of(processor: Processor, backend: tokenizers.Tokenizer, arguments: list[str]) -> _Call | None:
    """None for options that `Layout` does not follow."""
    text = _trial_text(processor, 1)
    # This call leaves its settings on the processor's own Rust tokenizer.
    names = list(processor({name: [text] for name in arguments}, tensors=None))
    used: Any = hf_processor.rust_tokenizer(processor.original)
    example = backend.encode(
        text,
        text if "text_pair" in arguments else None,
        is_pretokenized=_takes_words(processor),
        add_special_tokens=processor.kwargs["text"].get("add_special_tokens", True),
    )
    layout = Layout.of(example, used.truncation, used.padding)
    if used.encode_special_tokens or not OUTPUTS.issuperset(names):
        return None
    if used.truncation and (used.truncation["stride"] or used.truncation["max_length"] <= layout.special_tokens):
        return None
    return None if used.padding and used.padding["length"] is None else _Call(names, layout)


def _tokenized(encoder: Encoder, call: _Call, processor: Processor, batch: TextBatch) -> Tokenized | None:
    layout = call.layout
    is_pair = "text_pair" in batch.arguments
    if batch.needs_word_starts and (is_pair or layout.keeps_end or batch.needs_offsets):
        return None
    # How a pair is truncated depends on the full lengths of both texts.
    enough = None if is_pair or layout.keeps_end else layout.room
    texts = []
    for name in sorted(batch.arguments):
        if (tokens := encoder.encode(batch.arguments[name], batch, enough)) is None:
            return None
        texts.append(tokens)
    made = layout.rows(texts, call.names, NO_WORD if batch.needs_word_starts else 0)
    if made is None:
        return None
    values, rows = made
    warn_if_too_long(processor, rows.lengths)
    columns = TokenColumns(values, rows.lengths.tolist())
    return Tokenized(columns, None, rows.positions) if batch.needs_word_starts else Tokenized(columns, rows.positions)
