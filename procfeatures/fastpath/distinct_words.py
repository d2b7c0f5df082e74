"""The fast path that gives the tokenizer each distinct word once, and joins the words' ids.

It is exact for lists of words, which any Rust tokenizer encodes one by one. A text is split at its spaces only if
no step of the tokenizer looks across a space, which is known from the kinds of its steps and not from trials.
"""

from __future__ import annotations

import json
import re
from array import array
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain, filterfalse
from typing import TYPE_CHECKING, Any

import numpy as np
import regex

from procfeatures.fastpath.text_encoder import EncoderPath
from procfeatures.fastpath.token_layout import Tokens
from procfeatures.fastpath.tokenizer_base import NO_WORD, TextBatch

if TYPE_CHECKING:
    import tokenizers

# Normalisers that treat the two sides of a space separately. "Precompiled" is SentencePiece's.
_NORMALIZERS = {"BertNormalizer", "NFC", "NFD", "NFKC", "NFKD", "Lowercase", "StripAccents", "Precompiled"}
# Pre-tokenizers that split at whitespace and drop it.
_SPLITTERS = {"BertPreTokenizer", "Whitespace", "WhitespaceSplit"}
# SentencePiece's normaliser maps whole graphemes, and these characters form one with a space next to them. Unassigned
# characters count, because the tokenizer may know a later Unicode.
_JOINED_SPACE = regex.compile(
    r" (?:(?=[\p{M}\p{GCB=Extend}\p{GCB=SpacingMark}\p{GCB=ZWJ}\p{Cn}])|(?<=[\p{GCB=Prepend}\p{Cn}] ))"
)

_ID_BYTES = 4
# Bounds on the total length of the words that are remembered. Past the first, a batch of mostly new words is not split.
_WARM_CHARACTERS = 100_000
_MOST_CHARACTERS = 2_000_000
_TEXTS_AT_ONCE = 256  # With thousands of encodings in memory at once, each word takes about a quarter longer.
_WORDS_AT_ONCE = 64
_FEWEST_JOINED = 8
_SEPARATORS = "§¶€£"
_CHARACTERS_PER_TOKEN = 7  # a generous guess, for reading only the start of a text that will be truncated


class DistinctWordsPath(EncoderPath):
    name = "The tokenizing of each distinct word once"

    def takes(self, value: TextBatch) -> bool:
        return super().takes(value) and not value.needs_offsets

    def make_encoder(self, backend: tokenizers.Tokenizer) -> _Encoder:
        return _Encoder(backend)


class _Encoder:
    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        self._backend = backend
        normalizers = {step["type"] for step in _steps(backend.normalizer)}
        self._splits = normalizers <= _NORMALIZERS and _drops_spaces(backend)
        self._maps_graphemes = "Precompiled" in normalizers
        # These added tokens remove the whitespace next to them before it is normalised.
        added = backend.get_added_tokens_decoder().values()
        stripping = [re.escape(each.content) for each in added if (each.lstrip or each.rstrip) and not each.normalized]
        self._stripping = re.compile("|".join(stripping)) if stripping else None
        marks = zip(_SEPARATORS, self._ids(list(_SEPARATORS)), strict=True) if self._splits else ()
        #: A mark that is one token, and the bytes of its id. Words that are joined by it can be encoded in one call.
        self._separator = next(((mark, ids) for mark, ids in marks if len(ids) == _ID_BYTES), None)
        #: The ids of each word, as the bytes of an int32 array.
        self._known: dict[str, bytes] = {}
        self._characters = 0

    def encode(self, texts: Sequence[Any], batch: TextBatch, enough: int | None = None) -> Tokens | None:
        if not isinstance(texts[0], str):
            return self._encode_words(texts, batch.needs_word_starts)
        if not self._splits:
            return None
        rows = self._encode_texts(texts, None if enough is None else enough * _CHARACTERS_PER_TOKEN)
        if enough is not None:
            short = [at for at, row in enumerate(rows) if len(row) < enough * _ID_BYTES]
            short = [at for at in short if len(texts[at]) > enough * _CHARACTERS_PER_TOKEN]
            for at, row in zip(short, self._encode_texts([texts[at] for at in short], None), strict=True):
                rows[at] = row
        return Tokens(*_concatenated(rows))

    def _encode_words(self, rows: Sequence[list[str]], needs_word_starts: bool) -> Tokens | None:
        known = self._current()
        self._learn(_new_words(rows, known), known)
        ids, sizes = _concatenated(list(map(known.__getitem__, chain.from_iterable(rows))))
        counts = np.fromiter(map(len, rows), np.int64, len(rows))
        firsts = counts.cumsum() - counts
        edges = np.concatenate([[0], sizes.cumsum()])
        lengths = edges[firsts + counts] - edges[firsts]
        if not needs_word_starts:
            return Tokens(ids, lengths)
        if not sizes[firsts[counts > 0]].all():
            return None  # After an empty first word, only offsets tell whether the next token starts a word.
        starts = np.full(len(ids), NO_WORD)
        starts[edges[:-1][sizes > 0]] = (np.arange(len(sizes)) - firsts.repeat(counts))[sizes > 0]
        return Tokens(ids, lengths, starts)

    def _encode_texts(self, texts: Sequence[str], characters: int | None) -> list[bytes]:
        """The ids of each text, or of its words up to the first space after that many `characters`."""
        rows = [self._words(text, characters) for text in texts]
        known = self._current()
        new = _new_words(rows, known)
        if self._characters > _WARM_CHARACTERS and 2 * len(new) > sum(map(len, rows)):
            return self._ids(list(map(" ".join, rows)))
        self._learn(new, known)
        return [b"".join(map(known.__getitem__, row)) for row in rows]

    def _words(self, text: str, characters: int | None) -> list[str]:
        end = -1 if characters is None else text.find(" ", characters)
        start = text if end < 0 else text[:end]
        return start.split(" ") if self._can_split(text, len(start)) else [text]

    def _can_split(self, text: str, end: int) -> bool:
        """Whether the spaces before `end` separate pieces that the tokenizer encodes independently."""
        if self._stripping is not None and self._stripping.search(text):
            return False
        return not self._maps_graphemes or text.isascii() or not _JOINED_SPACE.search(text, 0, end + 2)

    def _current(self) -> dict[str, bytes]:
        """The known words. A full dict is replaced and not cleared, because another thread may be reading it."""
        if self._characters > _MOST_CHARACTERS:
            self._known = {}
            self._characters = 0
        return self._known

    def _learn(self, words: list[str], known: dict[str, bytes]) -> None:
        known.update(zip(words, self._ids_of_words(words), strict=True))
        self._characters += sum(map(len, words))

    def _ids_of_words(self, words: list[str]) -> list[bytes]:
        """A text costs the tokenizer as much as several words do, so it gets the words joined by the separator."""
        if self._separator is None or len(words) < _FEWEST_JOINED:
            return self._ids(words)
        mark, mark_ids = self._separator
        groups = [words[start : start + _WORDS_AT_ONCE] for start in range(0, len(words), _WORDS_AT_ONCE)]
        texts = [f" {mark} ".join(group) for group in groups]
        ids = []
        for group, text, joined in zip(groups, texts, self._ids(texts), strict=True):
            pieces = joined.split(mark_ids)
            # A word may hold the mark too, and the mark's bytes may turn up across two other ids.
            is_aligned = len(pieces) == len(group) and not any(len(piece) % _ID_BYTES for piece in pieces)
            ids += pieces if is_aligned and self._can_split(text, len(text)) else self._ids(group)
        return ids

    def _ids(self, texts: list[str]) -> list[bytes]:
        ids = []
        for start in range(0, len(texts), _TEXTS_AT_ONCE):
            encodings = self._backend.encode_batch_fast(texts[start : start + _TEXTS_AT_ONCE], add_special_tokens=False)
            ids += [array("i", encoding.ids).tobytes() for encoding in encodings]
        return ids


def _new_words(rows: Iterable[list[str]], known: Mapping[str, bytes]) -> list[str]:
    return list(set(filterfalse(known.__contains__, chain.from_iterable(rows))))


def _concatenated(pieces: Sequence[bytes]) -> tuple[np.ndarray, np.ndarray]:
    """The ids in all pieces, and the number in each."""
    sizes = np.fromiter(map(len, pieces), np.int64, len(pieces)) // _ID_BYTES
    return np.frombuffer(b"".join(pieces), np.int32), sizes


def _drops_spaces(backend: tokenizers.Tokenizer) -> bool:
    """Whether the tokenizer splits a text at its spaces, and then treats each piece the same wherever it is."""
    steps = _steps(backend.pre_tokenizer)
    if not steps or steps[0]["type"] not in _SPLITTERS:
        return False
    if any(step["type"] != "Metaspace" or step["prepend_scheme"] == "first" for step in steps[1:]):
        return False
    normalize = str if backend.normalizer is None else backend.normalizer.normalize_str
    added = [token.content for token in backend.get_added_tokens_decoder().values()]
    return normalize(" ") == " " and not any(" " in token or " " in normalize(token) for token in added)


def _steps(component: Any) -> list[dict[str, Any]]:
    """The settings of each step of a normaliser or a pre-tokenizer."""
    if component is None:
        return []
    state = json.loads(component.__getstate__())
    return state.get("normalizers", state.get("pretokenizers", [state]))
