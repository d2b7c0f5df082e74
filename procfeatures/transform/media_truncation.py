"""Refuses a row whose truncation would cut the placeholder tokens of an image, an audio clip or a video."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from procfeatures.errors import BadInput, is_row_fault
from procfeatures.processor import Processor, placeholder_ids


def may_be_cut(processor: Processor, tokens: int) -> bool:
    return _truncates(processor) and tokens >= _limit(processor)


def call_with_whole_media(processor: Processor, batch: Mapping[str, list]) -> dict[str, Any]:
    """Call the processor on one row, and raise `BadInput` if truncation cuts its placeholder tokens.

    Some processors fail with an obscure error on such a row, and others leave it for the model to fail on.
    """
    if not processor.multimodal or not _truncates(processor):
        return dict(processor(batch))
    whole = processor.with_options("text", truncation=False, max_length=None, padding=False)
    try:
        output = dict(processor(batch))
    except Exception as error:
        if is_row_fault(error) and (tokens := _length(whole, batch)) > _limit(processor):
            raise _too_long(processor, tokens) from error
        raise
    is_full = (
        "input_ids" in output and len(output["input_ids"]) == 1 and np.all(np.asarray(output.get("attention_mask", 1)))
    )
    ids = placeholder_ids(processor.original)
    if ids and is_full and may_be_cut(processor, len(output["input_ids"][0])):
        uncut = whole(batch)["input_ids"]
        if np.isin(uncut, ids).sum() != np.isin(output["input_ids"], ids).sum():
            raise _too_long(processor, len(uncut[0]))
    return output


def _truncates(processor: Processor) -> bool:
    options = processor.kwargs.get("text", {})
    return bool(options.get("truncation", "max_length" in options and not options.get("padding")))


def _limit(processor: Processor) -> int:
    given = processor.kwargs["text"].get("max_length")
    return processor.parts["text"].model_max_length if given is None else given


def _length(processor: Processor, batch: Mapping[str, list]) -> int:
    """The number of tokens in the row, or 0 if the processor fails on it for another reason."""
    try:
        return len(processor(batch)["input_ids"][0])
    except Exception:
        return 0


def _too_long(processor: Processor, tokens: int) -> BadInput:
    return BadInput(
        f"max_length={_limit(processor)} cuts tokens that stand for its images, audio or videos, of {tokens:,} in all. "
        "Raise max_length, or have the processor make fewer tokens of each"
    )
