"""The loss mask: which answers of a conversation carry loss, and which tokens their spans of text cover."""

import re
from collections.abc import Collection, Sequence
from functools import lru_cache

import numpy as np

from procfeatures.chat.messages import Message, is_blocks
from procfeatures.columns.features import LISTS, is_leaf, plain_name
from procfeatures.compat.hf_dataset import Feature
from procfeatures.errors import BadInput
from procfeatures.modalities.ignored import or_ignore
from procfeatures.processor import Processor

#: Start and stop offsets in a text, as in a slice.
Span = tuple[int, int]

#: The input that a column of flags is given as, so that it is refused.
LOSS_FLAGS = "loss_flags"

_MEDIA_TOKEN = re.compile(r"\w*(image|video|audio|vision|boi|eoi|boa|eoa)\w*_token")
# The keys that turn an answer's loss on or off, each with the value that means "on".
_FLAGS = {**dict.fromkeys(("weight", "loss", "loss_weight", "train", "training", "trainable"), True), "masked": False}
# A name looks like a flag if it has the word "loss", or one of the first words and no others but the second.
_FLAG_WORD = re.compile(r"(weight|train|mask|learn|supervis|ignore|skip|exclude)[a-z]*")
_OTHER_WORD = re.compile(r"do|is|use|should|no|on|in|for|from|this|step|turn|message|sample|detail|flag|tokens?|label")
_WORDS = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_FLAG_VALUES = {
    **dict.fromkeys(("0", "0.0", "false", "no", "off"), False),
    **dict.fromkeys(("1", "1.0", "true", "yes", "on"), True),
}


@lru_cache(maxsize=1024)
def _looks_like_a_flag(name: str) -> bool:
    words = [word.lower() for word in _WORDS.findall(name)]
    others = [word for word in words if not _FLAG_WORD.fullmatch(word)]
    return "loss" in words or (others != words and all(map(_OTHER_WORD.fullmatch, others)))


def is_column_of_flags(name: str, feature: Feature) -> bool:
    """Whether a column beside a conversation seems to say which of its messages carry loss."""
    return _looks_like_a_flag(name) and isinstance(feature, LISTS) and is_leaf(feature.feature)


def answers_with_loss(messages: list[Message], labels: str, completion_start: int | None) -> list[int]:
    """The indices of the answers to learn. Without `completion_start`, the completion is the last of them."""
    answers = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    wanted = [index for index in answers if _carries_loss(messages[index], index)]
    if labels == "all" and wanted != answers:
        index = min(set(answers) - set(wanted))
        key = next(key for key in messages[index] if plain_name(key) in _FLAGS)
        raise BadInput(
            f'{key!r} takes the loss off message {index}, and labels="all" puts loss on every token. Pass '
            f'labels="assistant", {or_ignore(key)}',
            blames_option=True,
        )
    if labels != "completion":
        return wanted
    return wanted[-1:] if completion_start is None else [index for index in wanted if index >= completion_start]


def _carries_loss(message: Message, index: int) -> bool:
    """Read an answer's flags. One that we cannot apply is refused, since it may mark a wrong answer."""
    blocks = message["content"] if is_blocks(message.get("content")) else []
    carries = True
    for part in (message, *blocks):
        for key, value in part.items():
            if not _looks_like_a_flag(key):
                continue
            is_on = _FLAG_VALUES.get(str(value).lower())
            means_on = _FLAGS.get(plain_name(key))
            if means_on is None and is_on is None and isinstance(value, str):
                continue  # Such text is metadata, like the name of a training set.
            if means_on is None or is_on is None or (part is not message and is_on != means_on):
                raise BadInput(
                    f"message {index} has {key!r}: {value!r:.40}, which looks like a loss flag but cannot be applied. "
                    f'Give each answer a "weight" of 0 or 1, {or_ignore(key if part is message else "content." + key)}',
                    blames_option=True,
                )
            carries &= is_on == means_on
    return carries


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
            for start in (first, inner[0]):
                if kept := _overlap(haystack[cursor:], _as_text(text_ids[start:last])):
                    result[len(ids) - kept :] = flags[start : start + kept]
                    break
            break
    return result


def _overlap(text: str, run: str) -> int:
    """The length of the longest start of `run` that `text` ends with."""
    return next((size for size in range(min(len(run), len(text)), 0, -1) if text.endswith(run[:size])), 0)


def _as_text(ids: np.ndarray) -> str:
    """Encode each token as one character, so that `str.find` can search for a run of tokens."""
    return "".join(map(chr, ids.tolist()))
