"""The fast path that tokenizes with gigatoken (the `fast` extra), as long as its ids match the tokenizer's."""

from __future__ import annotations

import json
from collections.abc import Sequence
from functools import cached_property
from importlib.util import find_spec
from typing import TYPE_CHECKING

import numpy as np

from procfeatures.fastpath.edge_case_texts import edge_case_texts
from procfeatures.fastpath.gigatoken_fallback import FallbackFilter
from procfeatures.fastpath.text_encoder import EncoderPath
from procfeatures.fastpath.token_layout import Tokens
from procfeatures.fastpath.tokenizer_base import TextBatch, offsets_in

if TYPE_CHECKING:
    import tokenizers

_VOCAB = '"vocab":{'  # how the vocabulary starts in a tokenizer's JSON


class GigatokenPath(EncoderPath):
    name = "gigatoken"

    def takes(self, value: TextBatch) -> bool:
        return super().takes(value) and isinstance(value.arguments["text"][0], str)

    def make_encoder(self, backend: tokenizers.Tokenizer) -> _Encoder | None:
        return _Encoder(backend) if type(backend.model).__name__ == "BPE" and find_spec("gigatoken") else None


class _Encoder:
    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        import gigatoken

        self._backend = backend
        # gigatoken needs a token for every byte. Those that the vocabulary lacks, as SmolLM2's does, get ids of their
        # own, and a text that has one goes to the tokenizer.
        self._first_unknown = backend.get_vocab_size(with_added_tokens=False) + len(backend.get_added_tokens_decoder())
        missing = enumerate(_missing_bytes(backend), self._first_unknown)
        entries = "".join(f"{json.dumps(token)}:{id}," for id, token in missing)
        self._lacks_bytes = bool(entries)
        self._fast = gigatoken.Tokenizer.from_json(backend.to_str().replace(_VOCAB, _VOCAB + entries, 1)).backend
        self._fallback = FallbackFilter(backend)

    def encode(self, texts: Sequence[str], batch: TextBatch, enough: int | None = None) -> Tokens | None:
        if batch.needs_offsets and not self._has_offsets:
            return None
        return self._encode(texts, batch.needs_offsets)

    def _encode(self, texts: Sequence[str], needs_offsets: bool) -> Tokens:
        rows = list(map(self._fast.encode, texts))
        fallback_rows = self._fallback.rows(texts, self._compare)
        if self._lacks_bytes and np.concatenate(rows).max(initial=0) >= self._first_unknown:
            fallback_rows += [at for at, row in enumerate(rows) if row.max(initial=0) >= self._first_unknown]
        own = {}
        if fallback_rows:
            encodings = self._backend.encode_batch([texts[row] for row in fallback_rows], add_special_tokens=False)
            own = dict(zip(fallback_rows, encodings, strict=True))
        for row, encoding in own.items():
            rows[row] = np.array(encoding.ids, np.uint32)
        ids = np.concatenate(rows).view(np.int32)
        lengths = np.fromiter(map(len, rows), np.int64, len(rows))
        if not needs_offsets:
            return Tokens(ids, lengths)
        offsets = self._offsets(ids, lengths)
        ends = lengths.cumsum()
        for row, encoding in own.items():
            offsets[ends[row] - lengths[row] : ends[row]] = offsets_in([encoding])
        return Tokens(ids, lengths, offsets)

    def _compare(self, texts: list[str]) -> list[bool]:
        expected = self._backend.encode_batch_fast(texts, add_special_tokens=False)
        return [self._fast.encode(text).tolist() == each.ids for text, each in zip(texts, expected, strict=True)]

    def _offsets(self, ids: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        """The tokens of byte-level BPE spell their text, so a running sum of their sizes gives their offsets."""
        started, touched = self._characters
        totals = np.zeros(len(ids) + 1, np.int64)
        np.cumsum(started.take(ids), out=totals[1:])
        offsets = np.empty((len(ids), 2), np.int64)
        offsets[:, 1] = totals[1:] - totals[lengths.cumsum() - lengths].repeat(lengths)
        offsets[:, 0] = offsets[:, 1] - touched.take(ids)
        return offsets

    @cached_property
    def _characters(self) -> tuple[np.ndarray, np.ndarray]:
        """For each token: how many characters start in it, and how many it holds any byte of."""
        vocabulary = self._fast.vocab
        tokens = [vocabulary.get(id) or b"\0" for id in range(self._fast.vocab_size)]
        firsts = np.cumsum([0, *map(len, tokens)])[:-1]
        continues = np.frombuffer(b"".join(tokens), np.uint8) >> 6 == 0b10  # UTF-8 marks later bytes like this.
        started = np.add.reduceat(~continues, firsts, dtype=np.int64)
        return started, started + continues[firsts]

    @cached_property
    def _has_offsets(self) -> bool:
        """Whether `_offsets` holds. It does not if the tokenizer adds a space, or trims spaces from its offsets."""
        texts = edge_case_texts(token.content for token in self._backend.get_added_tokens_decoder().values())
        expected = offsets_in(self._backend.encode_batch(texts, add_special_tokens=False))
        found = self._encode(texts, needs_offsets=True).positions
        return found is not None and np.array_equal(found, expected)


def _missing_bytes(backend: tokenizers.Tokenizer) -> list[str]:
    """The single-byte tokens that a byte-level vocabulary lacks."""
    from tokenizers.pre_tokenizers import ByteLevel

    is_byte_level = "ByteLevel" in str(backend.pre_tokenizer)
    return [token for token in ByteLevel.alphabet() if is_byte_level and backend.model.token_to_id(token) is None]
