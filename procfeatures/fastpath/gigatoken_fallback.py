"""The texts on which gigatoken and a tokenizer may differ, and which the tokenizer therefore gets itself."""

from __future__ import annotations

import re
import sys
import unicodedata
from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from tokenizers import AddedToken, Tokenizer

_UNTRIED, _ALIKE, _UNLIKE = range(3)
_MOST_PAIRS = 100_000

#: For each of some texts, whether both give it the same ids.
Comparison = Callable[[list[str]], list[bool]]


class FallbackFilter:
    def __init__(self, backend: Tokenizer) -> None:
        tokens = _delicate(backend.get_added_tokens_decoder().values())
        self._tokens = re.compile("|".join(map(re.escape, tokens))) if tokens else None
        # The two libraries know different versions of Unicode. A text that is in normal form is so under all.
        self._forms: list[Any] = re.findall("NFK?[CD]", str(backend.normalizer))
        self._verdicts = np.full(sys.maxunicode + 1, _UNTRIED, np.int8)

    def rows(self, texts: Sequence[str], compare: Comparison) -> list[int]:
        foreign = [row for row, text in enumerate(texts) if not text.isascii()]
        found = {row for row in foreign for form in self._forms if not unicodedata.is_normalized(form, texts[row])}
        if unlike := self._unlike("".join(texts[row] for row in foreign), compare):
            found |= {row for row in foreign if not unlike.isdisjoint(texts[row])}
        if self._tokens is not None:
            found |= {row for row, text in enumerate(texts) if self._tokens.search(text)}
        return sorted(found)

    def _unlike(self, text: str, compare: Comparison) -> set[str]:
        """Each character is tried when it first occurs. One library may take for a letter what the other does not."""
        points = np.frombuffer(text.encode("utf-32-le"), np.uint32)
        points = points[points > 127]
        new = np.unique(points[self._verdicts[points] == _UNTRIED]).tolist()
        chars = list(map(chr, new))
        trials = compare([f"{char}'s {char}1 a{char}{char} .{char}A" for char in chars]) if new else []
        for point, char, is_alike in zip(new, chars, trials, strict=True):
            has_no_form = bool(self._forms) and unicodedata.category(char) == "Cn"  # It is too new for Python.
            self._verdicts[point] = _ALIKE if is_alike and not has_no_form else _UNLIKE
        return set(map(chr, np.unique(points[self._verdicts[points] == _UNLIKE]).tolist()))


def _delicate(tokens: Collection[AddedToken]) -> list[str]:
    """A tokenizer looks for the tokens that are not normalised first, and gigatoken for all at once."""
    first, later = ([token.content for token in tokens if token.normalized == flag] for flag in (False, True))
    found = [token.content for token in tokens if token.lstrip or token.rstrip or token.single_word]
    if len(first) * len(later) > _MOST_PAIRS:
        return found + first
    return found + [token for token in first if any(_overlap(token, other) for other in later)]


def _overlap(one: str, other: str) -> bool:
    sizes = range(1, min(len(one), len(other)))
    return one in other or other in one or any(one[-n:] == other[:n] or other[-n:] == one[:n] for n in sizes)
