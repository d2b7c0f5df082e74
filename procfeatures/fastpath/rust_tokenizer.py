"""Calling the Rust tokenizer directly, which skips most of the Python lists that transformers builds."""

from __future__ import annotations

from itertools import chain
from typing import TYPE_CHECKING

import numpy as np

from procfeatures.columns.token_columns import TokenColumns
from procfeatures.compat import hf_processor
from procfeatures.fastpath.tokenizer_base import (
    TextBatch,
    Tokenized,
    TokenizerPath,
    only_calls_rust,
    warn_if_too_long,
    with_positions,
)
from procfeatures.processor import Processor

if TYPE_CHECKING:
    import tokenizers

_FEWEST_ROWS = 8  # The first row of each batch is tokenized twice.
# The outputs that are an attribute of the Rust tokenizer's `Encoding`.
_FIELDS = {
    "input_ids": "ids",
    "token_type_ids": "type_ids",
    "attention_mask": "attention_mask",
    "special_tokens_mask": "special_tokens_mask",
}


class RustTokenizerPath(TokenizerPath["tokenizers.Tokenizer"]):
    name = "The direct call of the Rust tokenizer"

    def takes(self, value: TextBatch) -> bool:
        is_text_or_pair = set(value.arguments) in ({"text"}, {"text", "text_pair"})
        return is_text_or_pair and len(value.arguments["text"]) >= _FEWEST_ROWS

    def prepare(self, processor: Processor) -> tokenizers.Tokenizer | None:
        return hf_processor.rust_tokenizer(processor.original) if only_calls_rust(processor) else None

    def run(self, backend: tokenizers.Tokenizer, processor: Processor, value: TextBatch) -> Tokenized | None:
        arguments = value.arguments
        # This call gives the output names, and leaves its truncation and padding set on the Rust tokenizer.
        names = list(processor({name: values[:1] for name, values in arguments.items()}, tensors=None))
        if not set(names) <= set(_FIELDS):
            return None
        options = processor.kwargs["text"]
        has_pairs = "text_pair" in arguments
        needs_positions = value.needs_offsets or value.needs_word_starts
        encode = backend.encode_batch if needs_positions else backend.encode_batch_fast
        encodings = encode(
            list(zip(arguments["text"], arguments["text_pair"], strict=True)) if has_pairs else arguments["text"],
            add_special_tokens=options.get("add_special_tokens", True),
            is_pretokenized=options.get("is_split_into_words", False),
        )
        lengths = np.fromiter(map(len, encodings), np.int64, len(encodings))
        warn_if_too_long(processor, lengths)
        total = int(lengths.sum())
        # All unpaired texts use the same template, so the longest shows whether any token type is non-zero.
        has_types = has_pairs or backend.padding or any(encodings[int(lengths.argmax())].type_ids)
        values = {}
        for name in names:
            if name == "attention_mask" and not backend.padding:
                values[name] = np.ones(total, np.int64)
            elif name == "token_type_ids" and not has_types:
                values[name] = np.zeros(total, np.int64)
            else:
                rows = (getattr(encoding, _FIELDS[name]) for encoding in encodings)
                values[name] = np.fromiter(chain.from_iterable(rows), np.int64, total)
        return with_positions(TokenColumns(values, lengths.tolist()), encodings, value)
