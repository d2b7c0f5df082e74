"""From stretches of a text to the tokens that carry loss."""

import re
from collections.abc import Collection, Sequence

import numpy as np

from procfeatures.errors import BadInput
from procfeatures.processor import Processor

#: Characters of a text, from the first to the one after the last.
Span = tuple[int, int]

_MEDIA_TOKEN = re.compile(r"\w*(image|video|audio|vision|boi|eoi|boa|eoa)\w*_token")


def overlapping(offsets: np.ndarray, spans: Sequence[Span]) -> np.ndarray:
    """Which tokens have a character in a span. One that straddles a bound can only be generated whole, so it counts."""
    spans = sorted((start, stop) for start, stop in spans if start < stop)
    if not spans or not len(offsets):
        return np.zeros(len(offsets), bool)
    starts, stops = np.transpose(spans)
    next_span = np.minimum(np.searchsorted(stops, offsets[:, 0], "right"), len(spans) - 1)
    return (offsets[:, 1] > starts[next_span]) & (offsets[:, 0] < stops[next_span])


def placeholders(processor: Processor) -> list[str]:
    """The tokens that stand for images, clips and videos, or that frame them."""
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


def carried_over(
    flags: np.ndarray, plain: np.ndarray, gaps: np.ndarray, ids: np.ndarray, may_be_cut: bool
) -> np.ndarray:
    """The `flags` of a text's `plain` tokens, for the `ids` that a processor made of that text.

    Those are the same tokens, except that each run of `gaps` has become any number of others, special tokens may have
    been added, and the end may have been cut off.
    """
    result = np.zeros(len(ids), bool)
    cursor = 0
    haystack = _as_text(ids)
    edges = np.flatnonzero(np.diff(np.concatenate([[True], gaps, [True]]))).reshape(-1, 2)
    for first, last in edges.tolist():
        # A token beside a gap may have merged with what fills that.
        inner = first + (first > 0), last - (last < len(plain))
        for start, stop in ((first, last), (inner[0], last), (first, inner[1]), inner):
            if (at := haystack.find(_as_text(plain[start:stop]), cursor)) >= 0:
                cursor = at + max(stop - start, 0)
                result[at:cursor] = flags[start:stop]
                break
        else:
            if not may_be_cut:
                raise BadInput("the processor's tokens are not those of the rendered text, so no loss can be placed")
            run = _as_text(plain[inner[0] : last])
            rest = haystack[cursor:]
            kept = next((size for size in range(min(len(run), len(rest)), 0, -1) if rest.endswith(run[:size])), 0)
            result[len(ids) - kept :] = flags[inner[0] : inner[0] + kept]
            break
    return result


def _as_text(ids: np.ndarray) -> str:
    """One character for each token, so that searching is the string's job."""
    return "".join(map(chr, ids.tolist()))
