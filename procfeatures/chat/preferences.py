"""Splits a preference pair into its two sides. What the two share is the prompt."""

import re
from itertools import takewhile

from procfeatures.chat.formats import SIDES, Dialogue, as_messages, join_input, read_history, without_repeat
from procfeatures.chat.messages import REASONING, Message, text_of
from procfeatures.compat.hf_stream import Row

_WITHIN_A_WORD = re.compile(r"[^\W\u3040-\u9fff]{2}")
_LAST_WORD = re.compile(r"\s*[^\W\u3040-\u9fff]*\Z")


def split_texts(row: Row) -> list[dict[str, str]]:
    """A `prompt` and a `completion` for each side of a pair of strings."""
    sides = [row[side] for side in SIDES]
    prompt = row["prompt"]
    if not prompt:
        # The prompt ends before the word in which the sides differ, so that no token lies across the boundary.
        shared = "".join(first for first, _ in takewhile(lambda pair: pair[0] == pair[1], zip(*sides, strict=False)))
        tail = shared[-200:]
        prompt = shared[: len(shared) - len(tail)] + _LAST_WORD.sub("", tail, count=1)
    if all(_starts_with_words(text, prompt) for text in sides):
        sides = [text.removeprefix(prompt) for text in sides]
    return [{"prompt": prompt, "completion": text} for text in sides]


def split_messages(row: Row) -> list[Dialogue]:
    """The conversation of each side of a pair."""
    question = row["prompt"] or row["instruction"]
    question = question if isinstance(question, list) else join_input(question, row["input"])
    prompt = [*read_history(row["history"]), *as_messages(question or [], "user")]
    sides: list[list[Message]] = []
    for side in SIDES:
        own_prompt, completion = without_repeat(prompt, as_messages(row[side], "assistant"))
        sides.append([*own_prompt, *completion])
    # Each side keeps its last answer, even if the two are the same.
    most = min(map(_last_answer, sides))
    shared = next((at for at in range(most) if _content(sides[0][at]) != _content(sides[1][at])), most)
    return [Dialogue(messages, len(messages) - shared) for messages in sides]


def _starts_with_words(text: str, start: str) -> bool:
    return text.startswith(start) and not (start and _WITHIN_A_WORD.fullmatch(text[len(start) - 1 : len(start) + 1]))


def _content(message: Message) -> tuple:
    """A message without its metadata, such as the ids of the message and of its calls."""
    calls = [call.get("function", call) for call in message.get("tool_calls", ())]
    return message["role"], text_of(message) or message.get("content"), message.get(REASONING), calls


def _last_answer(messages: list[Message]) -> int:
    return max((at for at, message in enumerate(messages) if message["role"] == "assistant"), default=0)
