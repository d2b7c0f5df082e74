"""Turns character spans of a text into a mask of the tokens that carry loss."""

import re
from collections.abc import Collection, Sequence

import numpy as np

from procfeatures.errors import BadInput
from procfeatures.processor import Processor

#: Start and stop offsets in a text, as in a slice.
Span = tuple[int, int]

_MEDIA_TOKEN = re.compile(r"\w*(image|video|audio|vision|boi|eoi|boa|eoa)\w*_token")


def overlapping(offsets: np.ndarray, spans: Sequence[Span]) -> np.ndarray:
    """Which tokens overlap a span. A token that crosses a span's edge counts, as it can only be generated whole."""
    spans = sorted((start, stop) for start, stop in spans if start < stop)
    if not spans or not len(offsets):
        return np.zeros(len(offsets), bool)
    starts, stops = np.transpose(spans)
    next_span = np.minimum(np.searchsorted(stops, offsets[:, 0], "right"), len(spans) - 1)
    return (offsets[:, 1] > starts[next_span]) & (offsets[:, 0] < stops[next_span])


def placeholders(processor: Processor) -> list[str]:
    """The tokens that stand for images, audio and videos, or that go before and after them."""
    if not processor.multimodal:
        return []
    names = [name for name in dir(processor.original) if _MEDIA_TOKEN.fullmatch(name)]
    values = [getattr(processor.original, name, None) for name in names]
    tokens = {getattr(value, "content", value) for value in values}
    return sorted(
        (token for token in tokens if isinstance(token, str) and token), key=lambda token: (-len(token), token)
    )


def placeholder_spans(text: str, tokens: Collection[str]) -> list[Span]:
    return [match.span() for match in re.finditer("|".join(map(re.escape, tokens)), text)] if tokens else []


def transfer_mask(
    flags: np.ndarray, text_ids: np.ndarray, gaps: np.ndarray, ids: np.ndarray, may_be_cut: bool
) -> np.ndarray:
    """Transfer `flags` from the tokenizer's `text_ids` to the `ids` that a multimodal processor made of the same text.

    The two are the same tokens, except that each run of placeholders (`gaps`) has become any number of other tokens,
    special tokens may have been added, and the end may have been truncated.
    """
    result = np.zeros(len(ids), bool)
    cursor = 0
    haystack = _as_text(ids)
    edges = np.flatnonzero(np.diff(np.concatenate([[True], gaps, [True]]))).reshape(-1, 2)
    for first, last in edges.tolist():
        # A token next to a placeholder may have merged with the text that replaced the placeholder.
        inner = first + (first > 0), last - (last < len(text_ids))
        for start, stop in ((first, last), (inner[0], last), (first, inner[1]), inner):
            if (at := haystack.find(_as_text(text_ids[start:stop]), cursor)) >= 0:
                cursor = at + max(stop - start, 0)
                result[at:cursor] = flags[start:stop]
                break
        else:
            if not may_be_cut:
                raise BadInput("the processor's tokens are not those of the rendered text, so no loss can be placed")
            run = _as_text(text_ids[inner[0] : last])
            rest = haystack[cursor:]
            kept = next((size for size in range(min(len(run), len(rest)), 0, -1) if rest.endswith(run[:size])), 0)
            result[len(ids) - kept :] = flags[inner[0] : inner[0] + kept]
            break
    return result


def _as_text(ids: np.ndarray) -> str:
    """Encode each token as one character, so that `str.find` can search for a run of tokens."""
    return "".join(map(chr, ids.tolist()))
