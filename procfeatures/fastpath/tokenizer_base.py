"""What the fast paths for tokenizers share: their input, their output, and checking one row of a batch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import chain
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pyarrow as pa

from procfeatures.columns.arrays import to_arrow
from procfeatures.columns.shapes import Axis, Spec
from procfeatures.columns.token_columns import TokenColumns
from procfeatures.compat import hf_processor
from procfeatures.fastpath.base import FastPath, Sample, State
from procfeatures.processor import Processor

if TYPE_CHECKING:
    from tokenizers import Encoding

Columns = dict[str, tuple[pa.Array, Spec]]

#: In `Tokenized.word_starts`, a token that does not start a word.
NO_WORD = -1

# The outputs of a Rust tokenizer that are an integer for each token.
_VECTORS = ("input_ids", "token_type_ids", "attention_mask")
_VECTOR = pa.list_(pa.int64())


class TextBatch(NamedTuple):
    #: A list of values for each argument of the tokenizer.
    arguments: Mapping[str, list]
    needs_offsets: bool = False
    needs_word_starts: bool = False


class Tokenized(NamedTuple):
    """A tokenizer's outputs. The arrays are None unless asked for, and line up with the flattened `input_ids`."""

    made: Columns | TokenColumns
    #: Each token's start and stop in its text, in characters. Special tokens and padding have (0, 0).
    offsets: np.ndarray | None = None
    #: For each token, the index of the word that it starts, or `NO_WORD`. The second text of a pair has no words.
    word_starts: np.ndarray | None = None

    @property
    def columns(self) -> Columns:
        """The outputs in Arrow, in a new dict."""
        return dict(self.made.in_arrow if isinstance(self.made, TokenColumns) else self.made)


class TokenizerPath(FastPath[TextBatch, Tokenized, State]):
    def reference(self, processor: Processor, value: TextBatch) -> Tokenized:
        return call_tokenizer(processor, value)

    def sample(self, value: TextBatch, output: Tokenized) -> Sample[TextBatch, Tokenized]:
        texts = value.arguments["text"]
        if len(texts) == 1:
            return Sample(value, output, len(texts[0]), len(texts[0]))
        # The batch's middle token id picks the row, so that no pattern in the row order can hide a mismatch.
        ids = output.columns["input_ids"][0]
        row = ids.values[len(ids.values) // 2].as_py() % len(texts) if len(ids.values) else 0
        arguments = {name: values[row : row + 1] for name, values in value.arguments.items()}
        columns = {name: (array[row : row + 1], spec) for name, (array, spec) in output.columns.items()}
        tokens = slice(*ids.offsets[row : row + 2].to_pylist())
        arrays = [None if array is None else array[tokens] for array in output[1:]]
        one_row = value._replace(arguments=arguments)
        return Sample(one_row, Tokenized(columns, *arrays), sum(map(len, texts)), len(texts[row]))

    def are_equal(self, found: Tokenized, expected: Tokenized) -> bool:
        return _as_lists(found) == _as_lists(expected)


def call_tokenizer(processor: Processor, batch: TextBatch) -> Tokenized:
    """The reference call."""
    encoded: Any = processor(batch.arguments, tensors=None)
    columns = {name: _column(name, rows, encoded.encodings is not None) for name, rows in encoded.items()}
    return with_positions(columns, encoded.encodings, batch)


def _column(name: str, rows: list, is_from_rust: bool) -> tuple[pa.Array, Spec]:
    """Knowing an output's type saves most of the time for one short text."""
    if not (is_from_rust and name in _VECTORS and any(rows) and all(type(row) is list for row in rows)):
        return to_arrow(rows)
    lengths = set(map(len, rows))
    return pa.array(rows, _VECTOR), Axis(min(lengths) if len(lengths) == 1 else None, "int64")


def with_positions(
    columns: Columns | TokenColumns, encodings: Sequence[Encoding] | None, batch: TextBatch
) -> Tokenized:
    """Add the offsets and word starts that the batch asks for. A tokenizer written in Python has no `encodings`."""
    if encodings is None:
        return Tokenized(columns)
    offsets = offsets_in(encodings) if batch.needs_offsets else None
    word_starts = None
    if batch.needs_word_starts:
        word_starts = np.fromiter(chain.from_iterable(map(_word_starts, encodings)), np.int64)
    return Tokenized(columns, offsets, word_starts)


def offsets_in(encodings: Sequence[Encoding]) -> np.ndarray:
    pairs = chain.from_iterable(encoding.offsets for encoding in encodings)
    return np.fromiter(chain.from_iterable(pairs), np.int64).reshape(-1, 2)


def _word_starts(encoding: Encoding) -> list[int]:
    starts = []
    previous = None
    for word, text, (start, _) in zip(encoding.word_ids, encoding.sequence_ids, encoding.offsets, strict=True):
        word = word if text == 0 else None
        is_cut = previous is None and bool(word) and start > 0  # A window may start within a word.
        starts.append(NO_WORD if word is None or word == previous or is_cut else word)
        previous = word
    return starts


def only_calls_rust(processor: Processor) -> bool:
    """Whether the tokenizer's call does nothing to a text except hand it to the Rust tokenizer."""
    sanitizes = processor.kwargs["text"].get("sanitize_control_tokens")
    return hf_processor.encodes_plainly(processor.original) and not sanitizes


def warn_if_too_long(processor: Processor, lengths: np.ndarray) -> None:
    options = processor.kwargs["text"]
    longest = range(lengths.max())
    hf_processor.warn_if_too_long(processor.original, longest, options.get("max_length"), options.get("verbose", True))


def _as_lists(output: Tokenized) -> list[object]:
    columns = {name: array.to_pylist() for name, (array, _) in output.columns.items()}
    return [columns, *(None if array is None else array.tolist() for array in output[1:])]
