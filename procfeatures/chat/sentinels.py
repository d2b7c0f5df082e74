"""Locates each message's content in a rendered conversation, by rendering it again with sentinel strings added."""

import re
from collections.abc import Collection
from dataclasses import dataclass

from procfeatures.chat.messages import Message, is_blocks
from procfeatures.chat.template import Conversation, Template, sentinel

_SENTINEL = re.compile(sentinel(r"(\d+)([se])"))


@dataclass(frozen=True)
class Places:
    """Where each message's content starts and ends, by the message's index. Those not located are missing."""

    starts: dict[int, int]
    ends: dict[int, int]


def end_sentinel(index: int) -> str:
    return sentinel(f"{index}e")


def places(template: Template, conversation: Conversation) -> Places:
    """Locate the messages' contents.

    A template may act on how a message starts or ends, so a sentinel counts only if the text is otherwise unchanged.
    """
    all_indices = range(len(conversation.messages))
    found = _try_sentinels(template, conversation, all_indices)
    if found is None:
        usable = _usable_indices(template, conversation, all_indices)
        found = _try_sentinels(template, conversation, usable)
    return Places({}, {}) if found is None else found


def with_sentinels(message: Message, index: int) -> Message:
    """Add sentinels around the content. An answer gets only the last, as templates split it where reasoning ends."""
    is_answer = message["role"] == "assistant"
    content = message.get("content")
    start = "" if is_answer else sentinel(f"{index}s")
    end = end_sentinel(index)
    if isinstance(content, str):
        return message if is_answer and not content.strip() else {**message, "content": _wrapped(content, start, end)}
    if not isinstance(content, list) or not is_blocks(content):
        return {**message, "content": _in_first_string(content, start, end)} if content and not is_answer else message
    blocks = list(content)
    texts = [at for at, block in enumerate(blocks) if isinstance(block, dict) and block.get("text", "").strip()]
    if not texts:
        return message if is_answer else {**message, "content": [*blocks, {"type": "text", "text": start + end}]}
    for at, sentinels in ((texts[0], (start, "")), (texts[-1], ("", end))):
        blocks[at] = {**blocks[at], "text": _wrapped(blocks[at]["text"], *sentinels)}
    return {**message, "content": blocks}


def _in_first_string(result: object, start: str, end: str) -> object:
    """Add sentinels to the first string of a structured tool result.

    What the template writes after them is found by rendering.
    """
    if isinstance(result, dict) and result:
        first = next(iter(result))
        return {key + start + end if key == first else key: value for key, value in result.items()}
    if isinstance(result, list) and result:
        return [_in_first_string(result[0], start, end), *result[1:]]
    return _wrapped(result, start, end) if isinstance(result, str) else result


def _wrapped(text: str, start: str, end: str) -> str:
    """Put the sentinels inside any leading and trailing whitespace, which a template may trim."""
    first = len(text) - len(text.lstrip())
    last = max(len(text.rstrip()), len(text) - len(text.lstrip()))
    return text[:first] + start + text[first:last] + end + text[last:]


def _usable_indices(template: Template, conversation: Conversation, indices: range) -> list[int]:
    """Find by bisection the `indices` that can take sentinels, given that not all of them can."""
    if len(indices) <= 1:
        return []
    found: list[int] = []
    for half in (indices[: len(indices) // 2], indices[len(indices) // 2 :]):
        found += half if _try_sentinels(template, conversation, half) else _usable_indices(template, conversation, half)
    return found


def _try_sentinels(template: Template, conversation: Conversation, indices: Collection[int]) -> Places | None:
    chosen = set(indices)
    messages = [
        with_sentinels(each, index) if index in chosen else each for index, each in enumerate(conversation.messages)
    ]
    text = template.attempt(messages, conversation.variables)
    if text is None or _SENTINEL.sub("", text) != conversation.text:
        return None
    found = Places({}, {})
    removed = 0
    for match in _SENTINEL.finditer(text):
        if match[2] == "s":
            found.starts.setdefault(int(match[1]), match.start() - removed)
        else:
            found.ends[int(match[1])] = match.start() - removed
        removed += len(match[0])
    return found
