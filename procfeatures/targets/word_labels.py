"""Labels for words, put on the first token of each."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain

import numpy as np
import pyarrow as pa

from procfeatures.columns.arrays import list_lengths, nest
from procfeatures.columns.dtypes import INTEGERS
from procfeatures.columns.features import LISTS, is_leaf
from procfeatures.columns.roles import IGNORED, LABELS, ORIGINS
from procfeatures.columns.token_columns import TokenColumns
from procfeatures.compat import hf_processor
from procfeatures.compat.hf_dataset import Feature
from procfeatures.compat.hf_stream import Row
from procfeatures.errors import BadInput, ProcFeaturesError
from procfeatures.fastpath.tokenizer_base import NO_WORD, Columns, Tokenized
from procfeatures.modalities.base import ColumnMapping, ReadOptions
from procfeatures.modalities.text import takes_words
from procfeatures.targets.base import Search, Target

WORD_LABELS = "word_labels"


class WordLabels(Target):
    """A class for each word. These become ordinary token labels, so batching needs no special step."""

    arguments = (WORD_LABELS,)
    is_found_per_split = True  # The labels of a test split may be placeholders.
    lies_on_image = False

    def detect(self, mapping: ColumnMapping, search: Search) -> ColumnMapping:
        processor = search.processor
        features = search.features
        has_words = "text" in mapping and mapping["text"][0] in features and takes_words(processor)
        can_align = WORD_LABELS in processor.arguments() or (
            processor.is_tokenizer and hf_processor.rust_tokenizer(processor.original) is not None
        )
        if WORD_LABELS not in mapping and has_words and "text_target" not in mapping:
            words = mapping.get("text_pair" if "boxes" in mapping else "text", mapping["text"])[0]
            names = [name for name in (WORD_LABELS, *LABELS) if _holds_classes(features.get(name))]
            found = [name for name in names if name == WORD_LABELS or _one_for_each_word(name, words, search)]
            if found:
                mapping = {**mapping, WORD_LABELS: (found[0],)}
        if WORD_LABELS not in mapping:
            return mapping
        (column,) = mapping[WORD_LABELS]
        if column in features and not _holds_classes(features[column]):
            raise ProcFeaturesError(
                f"Column {column!r} should hold a class number for each word, but holds {features[column]}. Cast it to "
                "List(ClassLabel(names=...))."
            )
        if not has_words and WORD_LABELS not in processor.arguments():
            raise ProcFeaturesError(
                f"Column {column!r} has labels for words, so the text must be lists of words. Pass "
                'processor_kwargs={"is_split_into_words": True}.'
            )
        if not can_align:
            raise ProcFeaturesError(
                f"Column {column!r} has labels for words, and {processor.name} does not say which word a token is "
                "from. Use a fast tokenizer, or align them in a function=."
            )
        return mapping

    def validate(self, row: Row, extras: Row, mapping: ColumnMapping, reading: ReadOptions) -> None:
        words = row["text_pair"] if "boxes" in row and "text_pair" in row else row.get("text")
        labels = row[WORD_LABELS]
        if words is not None and (len(words) != len(labels) or None in labels):
            found = "a None among them" if None in labels else str(len(labels))
            raise BadInput(
                f"expected a label for each of the {len(words)} words, found {found}", mapping[WORD_LABELS][0]
            )


def with_word_labels(tokenized: Tokenized, labels: Sequence[Sequence[int]]) -> Columns | TokenColumns:
    """The tokenizer's columns, and `labels` with each word's label on its first token."""
    columns = tokenized.made
    words = tokenized.word_starts
    assert words is not None
    if isinstance(columns, TokenColumns):
        aligned = _aligned(labels, words, np.arange(len(labels)).repeat(columns.lengths))
        return TokenColumns({**columns.values, "labels": aligned}, columns.lengths)
    ids, spec = columns["input_ids"]
    lengths = list_lengths(ids)
    origins = columns[ORIGINS][0].to_numpy() if ORIGINS in columns else np.arange(len(labels))
    aligned = _aligned(labels, words, origins.repeat(lengths))
    return {**columns, "labels": (nest(pa.array(aligned), lengths), spec)}


def _aligned(labels: Sequence[Sequence[int]], words: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """A label for each token. `words` says which word a token starts, and `rows` which row of `labels` it is from."""
    firsts = np.cumsum([0, *map(len, labels)])  # where each row's labels start among those of all rows
    is_start = words != NO_WORD
    aligned = np.full(len(words), IGNORED, np.int64)
    aligned[is_start] = np.fromiter(chain.from_iterable(labels), np.int64)[(firsts[rows] + words)[is_start]]
    return aligned


def _holds_classes(feature: Feature | None) -> bool:
    return isinstance(feature, LISTS) and is_leaf(feature.feature) and feature.feature.dtype in INTEGERS


def _one_for_each_word(name: str, words: str, search: Search) -> bool:
    """Whether a column has one label per word, and not per class or token. A few mismatched rows are tolerated."""
    rows = search.sample([name, words])
    counts = [(len(row[name]), len(row[words])) for row in rows if row[name] is not None and row[words] is not None]
    matching = [labels for labels, words in counts if labels == words]
    is_fixed = len({labels for labels, _ in counts}) == 1
    return bool(matching) and (len(matching) == len(counts) or (not is_fixed and 2 * len(matching) >= len(counts)))
