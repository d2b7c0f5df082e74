"""What the fast paths for tokenizers share: their input, their output, and checking one row of a batch."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pyarrow as pa

from procfeatures.columns.arrays import nest, to_arrow
from procfeatures.columns.shapes import Axis, Spec
from procfeatures.compat import hf_processor
from procfeatures.fastpath.base import FastPath, Sample, State
from procfeatures.processor import Processor

if TYPE_CHECKING:
    from tokenizers import Encoding

Columns = dict[str, tuple[pa.Array, Spec]]


class TextBatch(NamedTuple):
    #: A list of values for each argument of the tokenizer.
    arguments: Mapping[str, list]
    needs_offsets: bool = False


class Tokenized(NamedTuple):
    columns: Columns
    #: One for each row, with the tokens' offsets. The list may be empty unless `needs_offsets` was set.
    encodings: list[Encoding]


class TokenizerPath(FastPath[TextBatch, Tokenized, State]):
    def reference(self, processor: Processor, value: TextBatch) -> Tokenized:
        return call_tokenizer(processor, value)

    def sample(self, value: TextBatch, output: Tokenized) -> Sample[TextBatch, Tokenized]:
        texts = value.arguments["text"]
        # The batch's middle token id picks the row, so that no pattern in the row order can hide a mismatch.
        ids = output.columns["input_ids"][0].values
        row = ids[len(ids) // 2].as_py() % len(texts) if len(ids) else 0
        arguments = {name: values[row : row + 1] for name, values in value.arguments.items()}
        columns = {name: (array[row : row + 1], spec) for name, (array, spec) in output.columns.items()}
        return Sample(TextBatch(arguments), Tokenized(columns, []), sum(map(len, texts)), len(texts[row]))

    def are_equal(self, found: Tokenized, expected: Tokenized) -> bool:
        return _as_lists(found.columns) == _as_lists(expected.columns)


def call_tokenizer(processor: Processor, batch: TextBatch) -> Tokenized:
    """The reference call."""
    encoded: Any = processor(batch.arguments, tensors=None)
    return Tokenized(as_columns(encoded), encoded.encodings if batch.needs_offsets else [])


def as_columns(outputs: Mapping[str, list]) -> Columns:
    return {name: to_arrow(values) for name, values in outputs.items()}


def token_columns(values: Mapping[str, np.ndarray], lengths: np.ndarray) -> Columns:
    """Build list columns from each output's concatenated values and the length of each row."""
    is_even = (lengths == lengths[0]).all()
    spec = Axis(int(lengths[0]) if is_even else None, "int64")
    return {name: (nest(pa.array(each), lengths), spec) for name, each in values.items()}


def only_calls_rust(processor: Processor) -> bool:
    """Whether the tokenizer's call does nothing to a text except hand it to the Rust tokenizer."""
    sanitizes = processor.kwargs["text"].get("sanitize_control_tokens")
    return hf_processor.encodes_plainly(processor.original) and not sanitizes


def warn_if_too_long(processor: Processor, lengths: np.ndarray) -> None:
    options = processor.kwargs["text"]
    longest = range(lengths.max())
    hf_processor.warn_if_too_long(processor.original, longest, options.get("max_length"), options.get("verbose", True))


def _as_lists(columns: Columns) -> dict[str, list]:
    return {name: array.to_pylist() for name, (array, _) in columns.items()}
