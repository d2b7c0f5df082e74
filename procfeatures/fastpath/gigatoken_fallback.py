"""Finds the texts that gigatoken may tokenize differently, so that they go to the original tokenizer instead."""

from __future__ import annotations

import re
import sys
import unicodedata
from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from tokenizers import AddedToken, Tokenizer

_UNTRIED, _SAME, _DIFFERENT = range(3)
_MOST_PAIRS = 100_000

#: Says for each text whether gigatoken and the tokenizer give it the same ids.
Comparison = Callable[[list[str]], list[bool]]


class FallbackFilter:
    def __init__(self, backend: Tokenizer) -> None:
        tokens = _risky_tokens(backend.get_added_tokens_decoder().values())
        self._tokens = re.compile("|".join(map(re.escape, tokens))) if tokens else None
        # The two libraries use different Unicode versions, so only texts that are already normalised are safe.
        self._forms: list[Any] = re.findall("NFK?[CD]", str(backend.normalizer))
        self._verdicts = np.full(sys.maxunicode + 1, _UNTRIED, np.int8)

    def rows(self, texts: Sequence[str], compare: Comparison) -> list[int]:
        """The indices of the texts that must go to the original tokenizer."""
        non_ascii = [row for row, text in enumerate(texts) if not text.isascii()]
        found = {row for row in non_ascii for form in self._forms if not unicodedata.is_normalized(form, texts[row])}
        if differing := self._differing_characters("".join(texts[row] for row in non_ascii), compare):
            found |= {row for row in non_ascii if not differing.isdisjoint(texts[row])}
        if self._tokens is not None:
            found |= {row for row, text in enumerate(texts) if self._tokens.search(text)}
        return sorted(found)

    def _differing_characters(self, text: str, compare: Comparison) -> set[str]:
        """The characters in `text` on which the two libraries disagree, such as on whether one is a letter.

        Each character is tested the first time it occurs.
        """
        points = np.frombuffer(text.encode("utf-32-le"), np.uint32)
        points = points[points > 127]
        new = np.unique(points[self._verdicts[points] == _UNTRIED]).tolist()
        chars = list(map(chr, new))
        trials = compare([f"{char}'s {char}1 a{char}{char} .{char}A" for char in chars]) if new else []
        for point, char, is_same in zip(new, chars, trials, strict=True):
            is_unassigned = bool(self._forms) and unicodedata.category(char) == "Cn"  # Python's Unicode tables lack it.
            self._verdicts[point] = _SAME if is_same and not is_unassigned else _DIFFERENT
        return set(map(chr, np.unique(points[self._verdicts[points] == _DIFFERENT]).tolist()))


def _risky_tokens(tokens: Collection[AddedToken]) -> list[str]:
    """The added tokens that gigatoken may match differently.

    A tokenizer matches the tokens that are not normalised first, while gigatoken matches all of them at once.
    """
    first, later = ([token.content for token in tokens if token.normalized == flag] for flag in (False, True))
    found = [token.content for token in tokens if token.lstrip or token.rstrip or token.single_word]
    if len(first) * len(later) > _MOST_PAIRS:
        return found + first
    return found + [token for token in first if any(_overlap(token, other) for other in later)]


def _overlap(one: str, other: str) -> bool:
    sizes = range(1, min(len(one), len(other)))
    return one in other or other in one or any(one[-n:] == other[:n] or other[-n:] == one[:n] for n in sizes)
