"""Fits transcripts to the alphabet of a character-level CTC tokenizer."""

from __future__ import annotations

import re
import unicodedata
from typing import Any

from procfeatures.compat.hf_dataset import Feature
from procfeatures.errors import BadInput
from procfeatures.modalities.base import ReadOptions
from procfeatures.modalities.text import TextModality
from procfeatures.processor import Processor

# Unicode counts these as punctuation, but they are spoken.
_SPOKEN = "%&@#§‰"
_APOSTROPHES = "\u2019\u02bc"
_BETWEEN_WORDS = re.compile(r"[,;:!?…()]|\.\.+")
# A tag such as [noise] or <laugh> describes a sound. Its letters are not spoken. Stars may also stress spoken words.
_TAG = re.compile(r"\[[^\[\]]*\]|<[^<>\s]+>|\{[^{}]*\}|(?<![\w*])\*+\w[^*]*\*+(?!\w)")
_QUOTED = re.compile(r"\u2018(.*?)\u2019(?!\w)")


def is_ctc_tokenizer(tokenizer: object) -> bool:
    return hasattr(type(tokenizer), "word_delimiter_token") and not hasattr(tokenizer, "do_phonemize")


class CTCTextModality(TextModality):
    def __init__(self, processor: Processor, reading: ReadOptions) -> None:
        super().__init__(processor, reading)
        tokenizer: Any = processor.tokenizer
        tokens = list(tokenizer.get_vocab())
        self.alphabet = {token for token in tokens if len(token) == 1} | {" "}
        has_upper, has_lower = (any(map(test, self.alphabet)) for test in (str.isupper, str.islower))
        #: The one case that the alphabet has, if it has only one.
        self.case = {(True, False): "upper", (False, True): "lower"}.get((has_upper, has_lower))
        longer = sorted((token for token in tokens if len(token) > 1), key=len, reverse=True)
        self._long_tokens = re.compile(f"({'|'.join(map(re.escape, longer))})" if longer else "($^)")
        delimiter = str(tokenizer.word_delimiter_token)
        self._delimiter = delimiter if delimiter in tokens else None
        self._tag_tokens = {token.lower(): token for token in longer if _TAG.fullmatch(token)}

    @property
    def note(self) -> str:
        cased = f"are put in {self.case} case, and " if self.case else ""
        return f"Transcripts {cased}lose the punctuation and tags, such as [noise], that the alphabet lacks."

    def load(self, value: str | list, feature: Feature | None) -> str | list:
        if not isinstance(value := super().load(value, feature), str):
            return value
        parts = self._long_tokens.split(_TAG.sub(self._replace_tag, value))  # Tokens such as "<unk>" stay as they are.
        parts[::2] = map(self._fit_to_alphabet, parts[::2])
        text = "".join(parts)
        return self._keep_boundaries(text if text == value else " ".join(text.split()))

    def _keep_boundaries(self, text: str) -> str:
        """Write out the word delimiters of a text with a token such as "<unk>", which swallows the spaces around it."""
        if self._delimiter is None or not self._long_tokens.search(text):
            return text
        return self._delimiter.join(text.split())

    def _fit_to_alphabet(self, text: str) -> str:
        if not set(text) <= self.alphabet:
            text = getattr(text, self.case)() if self.case else text
        if not set(text) <= self.alphabet:
            if "\u2018" not in self.alphabet:
                text = _QUOTED.sub(r"\1", text)
            text = "".join(
                map(
                    self._replace_character,
                    _BETWEEN_WORDS.sub(self._replace_separator, unicodedata.normalize("NFC", text)),
                )
            )
        if missing := sorted(set(text) - self.alphabet):
            raise BadInput(
                f"the tokenizer's alphabet lacks {missing}, which would be learnt as unknown. Spell them with its "
                "letters, or add them to its vocabulary"
            )
        return text

    def _replace_tag(self, match: re.Match[str]) -> str:
        """Keep a tag that the vocabulary has, in any case, or whose brackets it has. Remove any other."""
        tag = match[0]
        if self._long_tokens.fullmatch(tag):
            return tag
        if tag.lower() in self._tag_tokens or tag[0] in self.alphabet:
            return self._tag_tokens.get(tag.lower(), tag)
        if tag.startswith("*"):
            raise BadInput(
                f"found {tag!r:.60}, which may describe a sound or stress spoken words. Write a sound in square "
                "brackets, and spoken words without stars"
            )
        return " "

    def _replace_separator(self, separator: re.Match[str]) -> str:
        return separator[0] if set(separator[0]) <= self.alphabet else " "

    def _replace_character(self, letter: str) -> str:
        category = unicodedata.category(letter)
        if letter in self.alphabet or letter in _SPOKEN:
            return letter
        if letter in _APOSTROPHES and "'" in self.alphabet:
            return "'"
        if letter.isspace() or category == "Pd" or letter == "/":  # These stand between words.
            return " "
        return "" if category.startswith("P") else letter
