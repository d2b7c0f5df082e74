"""Real text that does not repeat, taken from what is installed, and the datasets that the short suite makes of it."""

import gettext
import random
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

_PACKAGES = ("sklearn", "scipy", "pandas", "numpy", "torch", "transformers")
_CATALOGUES = Path("/usr/share/locale")
_PASSAGE_CHARACTERS = (100, 700)


def english(rows: int) -> list[str]:
    """Passages of sentences from the docstrings of installed packages."""
    return list(islice(_passages(_english_sentences(), " "), rows))


def translated(language: str, rows: int) -> list[str]:
    """Passages of the system's translated messages. There may be fewer than `rows`, or none."""
    return list(islice(_passages(_messages(language), "" if language.startswith("zh") else " "), rows))


def pairs(rows: int) -> dict[str, list]:
    texts = english(2 * rows)
    return {"sentence1": texts[::2], "sentence2": texts[1::2]}


def completions(rows: int) -> dict[str, list]:
    texts = english(2 * rows)
    return {"prompt": texts[::2], "completion": [f" {text}" for text in texts[1::2]]}


def tagged_words(rows: int) -> dict[str, list]:
    words = [text.split() for text in english(rows)]
    return {"tokens": words, "ner_tags": [[len(word) % 9 for word in row] for row in words]}


def long_texts(rows: int) -> dict[str, list]:
    texts = english(10 * rows)
    return {"text": [" ".join(texts[row::rows]) for row in range(rows)]}


def short_chats(rows: int) -> dict[str, list]:
    texts = iter(english(4 * rows))
    roles = [("user", "assistant") * (1 + row % 2) for row in range(rows)]
    return {"messages": [[{"role": role, "content": next(texts)} for role in each] for each in roles]}


def agent_chats(rows: int) -> dict[str, list]:
    """A request, 29 tool calls with their results, and an answer: 60 turns."""
    texts = iter(english(60 * rows))

    def chat() -> list[dict[str, Any]]:
        messages: list[dict[str, Any]] = [{"role": "user", "content": next(texts)}]
        for _ in range(29):
            call = {"type": "function", "function": {"name": "search", "arguments": {"query": next(texts)[:60]}}}
            messages.append({"role": "assistant", "content": "", "tool_calls": [call]})
            messages.append({"role": "tool", "content": next(texts)})
        return [*messages, {"role": "assistant", "content": next(texts)}]

    return {"messages": [chat() for _ in range(rows)]}


def _passages(sentences: list[str], separator: str) -> Iterator[str]:
    """Each sentence is used once."""
    choose = random.Random(0)
    passage = ""
    length = choose.randint(*_PASSAGE_CHARACTERS)
    for sentence in sentences:
        passage += separator + sentence if passage else sentence
        if len(passage) >= length:
            yield passage
            passage = ""
            length = choose.randint(*_PASSAGE_CHARACTERS)


@cache
def _english_sentences() -> list[str]:
    sentences: dict[str, None] = {}
    for package in _PACKAGES:
        for path in sorted((Path(np.__file__).parents[1] / package).rglob("*.py")):
            for docstring in path.read_text("utf-8", errors="replace").split('"""')[1::2]:
                sentences.update(dict.fromkeys(filter(_is_prose, " ".join(docstring.split()).split(". "))))
    return [f"{sentence}." for sentence in sentences]


def _is_prose(sentence: str) -> bool:
    if "<|" in sentence:  # It may quote a chat template's control token, which a user's message must not hold.
        return False
    return 30 < len(sentence) < 400 and sum(map(str.isalpha, sentence)) > 0.7 * len(sentence)


@cache
def _messages(language: str) -> list[str]:
    messages: dict[str, None] = {}
    for path in sorted((_CATALOGUES / language).rglob("*.mo")):
        with suppress(OSError, ValueError, IndexError), path.open("rb") as file:
            catalogue = vars(gettext.GNUTranslations(file))["_catalog"]
            messages.update({" ".join(text.split()): None for text in catalogue.values() if not text.isascii()})
    return list(messages)
