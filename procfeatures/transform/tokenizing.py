"""Tokenizing whole batches of text."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import chain
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from procfeatures.columns.arrays import nest, to_arrow
from procfeatures.columns.shapes import Axis
from procfeatures.compat import hf_processor
from procfeatures.inputs.processor import Processor
from procfeatures.transform.quick import Columns, QuickTokenizer
from procfeatures.transform.words import WORD_LABELS, aligned

if TYPE_CHECKING:
    from tokenizers import Encoding

_WORTH_CHECKING = 8  # The fast path tokenizes a batch's first row twice.

# The outputs that are an attribute of the Rust tokenizer's `Encoding`.
_FIELDS = {
    "input_ids": "ids",
    "token_type_ids": "type_ids",
    "attention_mask": "attention_mask",
    "special_tokens_mask": "special_tokens_mask",
}


def tokenize(processor: Processor, arguments: Mapping[str, list], quick: QuickTokenizer) -> Columns:
    """A tokenizer's outputs for a batch. Nothing pads to the longest row, so no row depends on another."""
    if _is_plain(processor) and set(arguments) == {"text"} and (columns := quick(processor, arguments["text"])):
        return columns
    if set(arguments) in ({"text"}, {"text", "text_pair"}) and (found := _in_rust(processor, arguments, False)):
        return found[0]
    if WORD_LABELS in arguments and WORD_LABELS not in processor.arguments():
        encoded = processor({name: arguments[name] for name in arguments if name != WORD_LABELS}, tensors=None)
        outputs = {**encoded, "labels": aligned(encoded, arguments[WORD_LABELS])}
    else:
        outputs = dict(processor(arguments, tensors=None))
    return as_columns(outputs)


def tokenize_with_offsets(processor: Processor, texts: list[str]) -> tuple[Columns, list[Encoding]]:
    if found := _in_rust(processor, {"text": texts}, True):
        return found
    encoded: Any = processor({"text": texts}, tensors=None)
    return as_columns(encoded), encoded.encodings


def as_columns(outputs: Mapping[str, list]) -> Columns:
    return {name: to_arrow(values) for name, values in outputs.items()}


def _is_plain(processor: Processor) -> bool:
    return hf_processor.encodes_plainly(processor.original) and not processor.kwargs["text"].get(
        "sanitize_control_tokens"
    )


def _in_rust(
    processor: Processor, arguments: Mapping[str, list], with_offsets: bool
) -> tuple[Columns, list[Encoding]] | None:
    """Skips most of the Python lists. Returns None unless it matches the tokenizer's own call."""
    if len(arguments["text"]) < _WORTH_CHECKING or not _is_plain(processor):
        return None
    kwargs, tokenizer = processor.kwargs["text"], processor.original
    # This call also leaves its truncation and padding set on the Rust tokenizer.
    first = processor({name: values[:1] for name, values in arguments.items()}, tensors=None)
    backend, pairs = hf_processor.rust_tokenizer(tokenizer), "text_pair" in arguments
    if backend is None or not set(first) <= set(_FIELDS):
        return None
    encode = backend.encode_batch if with_offsets else backend.encode_batch_fast
    encodings = encode(
        list(zip(arguments["text"], arguments["text_pair"], strict=True)) if pairs else arguments["text"],
        add_special_tokens=kwargs.get("add_special_tokens", True),
        is_pretokenized=kwargs.get("is_split_into_words", False),
    )
    lengths = np.fromiter(map(len, encodings), np.int64, len(encodings))
    total, longest = int(lengths.sum()), encodings[int(lengths.argmax())]
    hf_processor.warn_if_too_long(tokenizer, longest.ids, kwargs.get("max_length"), kwargs.get("verbose", True))
    spec = Axis(int(lengths[0]) if (lengths == lengths[0]).all() else None, "int64")
    columns: Columns = {}
    for name, (expected,) in first.items():
        if name == "attention_mask" and not backend.padding:
            values = np.ones(total, np.int64)
        elif name == "token_type_ids" and not (pairs or backend.padding or any(longest.type_ids)):
            values = np.zeros(total, np.int64)  # Every single text goes through one template.
        else:
            values = np.fromiter(chain.from_iterable(getattr(e, _FIELDS[name]) for e in encodings), np.int64, total)
        if values[: lengths[0]].tolist() != expected:
            return None
        columns[name] = nest(pa.array(values), lengths), spec
    return columns, encodings
