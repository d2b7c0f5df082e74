"""Text columns: their usual names, and checks of their features and values."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from procfeatures.columns.features import LISTS, innermost, is_string
from procfeatures.compat.global_state import keep_tokenizer_settings
from procfeatures.compat.hf_dataset import Feature
from procfeatures.errors import BadInput, ProcFeaturesError
from procfeatures.modalities import size_limits
from procfeatures.modalities.base import Modality
from procfeatures.processor import Processor, parameters

# The usual names of one text or a pair, and the arguments that they go to.
USUAL = (
    *({"text": name} for name in ("text", "sentence", "content", "document", "review", "tokens", "words")),
    *({"text": name} for name in ("transcription", "transcript", "caption")),
    {"text": "sentence1", "text_pair": "sentence2"},
    {"text": "premise", "text_pair": "hypothesis"},
    {"text": "question1", "text_pair": "question2"},
    {"text": "question", "text_pair": "sentence"},
    *(
        {"text": first, "text_pair": second}
        for first in ("question", "query")
        for second in ("context", "passage", "document")
    ),
    {"text": "text1", "text_pair": "text2"},
    {"text": "text_a", "text_pair": "text_b"},
)

# A column with one of these words in its name describes the row or its label, and is not text for the model.
_METADATA = re.compile(
    r"(^|_)(id|source|origin|url|path|file|date|time|timestamp|author|user|name|license|split|meta|metadata|"
    r"label|class|category|topic|notes?|explanation|rationale|reason|raw|original)(_|$)"
)
_WORD = re.compile(r"[\u3040-\u9fff]{2}|(?<!\S)[^\W\d_]+(?=[\s,.?!]*(?:\s|$))")
_SHORTEST_PROSE = 3  # words


def is_metadata(name: str) -> bool:
    return _METADATA.search(name) is not None


def adds_prose(values: list[str | None], texts: list[str | list | None]) -> bool:
    """Whether most values are phrases of several words that are not in the text of their row."""
    pairs = [(value, text) for value, text in zip(values, texts, strict=True) if value and isinstance(text, str)]
    new = [value for value, text in pairs if value.strip() not in text and text.strip() not in value]
    return 2 * sum(len(_WORD.findall(value[:200])) >= _SHORTEST_PROSE for value in new) > len(pairs)


class TextModality(Modality):
    reads_files = False

    def check(self, column: str, feature: Feature) -> None:
        if not is_string(innermost(feature)):
            raise ProcFeaturesError(
                f"Column {column!r} is given as text but holds {feature}. Name a column of strings"
                + (", after dataset.flatten() has made one of each field." if isinstance(feature, dict) else ".")
            )
        if isinstance(feature, LISTS) and not takes_words(self.processor):
            raise ProcFeaturesError(
                f"Column {column!r} holds lists of strings, which a tokenizer would take for pairs. If they are words, "
                'pass processor_kwargs={"is_split_into_words": True}. Otherwise join or pick them in a function=.'
            )
        if isinstance(feature, LISTS) and _joins_words(self.processor):
            raise ProcFeaturesError(
                f"Column {column!r} holds words, which {self.processor.name} would join without spaces, as in "
                '"Rainfell". Load the tokenizer with from_pretrained(..., add_prefix_space=True).'
            )
        if is_string(feature) and self.processor.kwargs["text"].get("is_split_into_words"):
            raise ProcFeaturesError(
                f"is_split_into_words=True needs lists of words, but column {column!r} holds strings. Remove it."
            )

    def is_many(self, feature: Feature) -> bool:
        return False

    def load(self, value: str | list, feature: Feature | None) -> str | list:
        if isinstance(value, list) and not all(value) and None in value:  # `all` is much quicker than the search.
            raise BadInput(f"expected words, found None at position {value.index(None)}")
        size_limits.check_text(len(value) if isinstance(value, str) else sum(map(len, value)))
        return value

    def cells(self, column: pa.ChunkedArray, feature: Feature) -> Iterator[object]:
        return iter(column.to_pylist())


def takes_words(processor: Processor) -> bool:
    """Whether a row is a list of words: under `is_split_into_words`, or for a tokenizer that takes a box per word."""
    split = processor.kwargs["text"].get("is_split_into_words")
    return bool(split) or "boxes" in parameters(processor.parts["text"].__call__)


def _joins_words(processor: Processor) -> bool:
    """Whether split words lose the space that the tokenizer keeps in a sentence, as with byte-level BPE."""
    tokenizer: Any = processor.tokenizer
    if not processor.kwargs["text"].get("is_split_into_words"):
        return False
    with keep_tokenizer_settings(tokenizer):
        try:
            words = tokenizer(["Rain", "fell"], is_split_into_words=True, add_special_tokens=False)["input_ids"]
        except AssertionError:  # Older versions of transformers refuse this themselves.
            return True
        sentence = tokenizer("Rain fell", add_special_tokens=False)["input_ids"]
    return " " in tokenizer.decode(sentence).strip() and " " not in tokenizer.decode(words).strip()
