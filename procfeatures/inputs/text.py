"""Text: checking columns of strings, and tokenizing whole batches."""

from collections.abc import Iterator, Mapping
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

from procfeatures.columns.arrays import nest, to_arrow
from procfeatures.columns.marks import LISTS, innermost
from procfeatures.columns.shapes import Axis, Spec
from procfeatures.compat import host
from procfeatures.errors import BadInput, ProcFeaturesError
from procfeatures.inputs.modality import Modality, is_string
from procfeatures.inputs.processor import Wrapped, parameters

# The usual names of one text or a pair, and the arguments that they go to.
USUAL = (
    *({"text": name} for name in ("text", "sentence", "content", "document", "review", "tokens", "words")),
    *({"text": name} for name in ("transcription", "transcript", "caption")),
    {"text": "sentence1", "text_pair": "sentence2"},
    {"text": "premise", "text_pair": "hypothesis"},
    {"text": "question1", "text_pair": "question2"},
    {"text": "question", "text_pair": "sentence"},
    {"text": "question", "text_pair": "context"},
    {"text": "question", "text_pair": "passage"},
    {"text": "text1", "text_pair": "text2"},
    {"text": "text_a", "text_pair": "text_b"},
)

_WORTH_CHECKING = 8  # The fast path tokenizes a batch's first row twice.

# The outputs that are an attribute of the Rust tokenizer's `Encoding`.
_FIELDS = {
    "input_ids": "ids",
    "token_type_ids": "type_ids",
    "attention_mask": "attention_mask",
    "special_tokens_mask": "special_tokens_mask",
}


class Text(Modality):
    reads_files = False

    @property
    def takes_words(self) -> bool:
        """Whether a row is a list of words, as it is for tokenizers that take a box for each."""
        split = self.wrapped.options["text"].get("is_split_into_words")
        return bool(split) or "boxes" in parameters(self.wrapped.parts["text"].__call__)

    def check(self, column: str, feature: Any) -> None:
        if not is_string(innermost(feature)):
            raise ProcFeaturesError(
                f"Column {column!r} is given as text but holds {feature}. Name a column of strings"
                + (", after dataset.flatten() has made one of each field." if isinstance(feature, dict) else ".")
            )
        if isinstance(feature, LISTS) and not self.takes_words:
            raise ProcFeaturesError(
                f"Column {column!r} holds lists of strings, which a tokenizer would take for pairs. If they are words, "
                'pass processor_kwargs={"is_split_into_words": True}. Otherwise join or pick them in a function=.'
            )
        if is_string(feature) and self.wrapped.options["text"].get("is_split_into_words"):
            raise ProcFeaturesError(
                f"is_split_into_words=True needs lists of words, but column {column!r} holds strings. Remove it."
            )

    def is_many(self, feature: Any) -> bool:
        return False

    def load(self, value: Any, feature: Any) -> Any:
        if isinstance(value, list) and None in value:
            raise BadInput(f"expected words, found None at position {value.index(None)}")
        return value

    def cells(self, column: pa.ChunkedArray, feature: Any) -> Iterator[Any]:
        return iter(column.to_pylist())


def tokenize(wrapped: Wrapped, arguments: Mapping[str, list[Any]]) -> dict[str, tuple[pa.Array, Spec]]:
    """A tokenizer's outputs for a batch. Nothing pads to the longest row, so no row depends on another."""
    options = wrapped.options["text"]
    if (
        host.encodes_plainly(wrapped.processor)
        and len(arguments.get("text", ())) >= _WORTH_CHECKING
        and set(arguments) in ({"text"}, {"text", "text_pair"})
        and not options.get("sanitize_control_tokens")
        and (columns := _tokenize_in_rust(wrapped, arguments))
    ):
        return columns
    return {name: to_arrow(values) for name, values in wrapped(arguments, tensors=None).items()}


def _tokenize_in_rust(wrapped: Wrapped, arguments: Mapping[str, list[Any]]) -> dict[str, tuple[pa.Array, Spec]] | None:
    """Skips the offsets and most of the Python lists. Returns None unless it matches the tokenizer's own call."""
    options, tokenizer = wrapped.options["text"], wrapped.processor
    # This call also leaves its truncation and padding set on the Rust tokenizer.
    first = wrapped({name: values[:1] for name, values in arguments.items()}, tensors=None)
    if not set(first) <= set(_FIELDS):
        return None
    backend, pairs = host.rust_tokenizer(tokenizer), "text_pair" in arguments
    encodings = backend.encode_batch_fast(
        list(zip(arguments["text"], arguments["text_pair"], strict=True)) if pairs else arguments["text"],
        add_special_tokens=options.get("add_special_tokens", True),
        is_pretokenized=options.get("is_split_into_words", False),
    )
    lengths = np.fromiter(map(len, encodings), np.int64, len(encodings))
    total, longest = int(lengths.sum()), int(lengths.argmax())
    host.warn_if_too_long(tokenizer, encodings[longest].ids, options)
    spec = Axis(int(lengths[0]) if (lengths == lengths[0]).all() else None, "int64")
    columns = {}
    for name, (expected,) in first.items():
        if name == "attention_mask" and not backend.padding:
            values = np.ones(total, np.int64)
        elif name == "token_type_ids" and not (pairs or backend.padding or any(encodings[longest].type_ids)):
            values = np.zeros(total, np.int64)  # Every single text goes through one template.
        else:
            values = np.fromiter(chain.from_iterable(getattr(e, _FIELDS[name]) for e in encodings), np.int64, total)
        if values[: lengths[0]].tolist() != expected:
            return None
        columns[name] = nest(pa.array(values), lengths), spec
    return dict(columns)
