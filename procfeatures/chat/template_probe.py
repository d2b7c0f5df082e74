"""What a chat template writes around an assistant's turn, learnt by rendering made-up conversations."""

from __future__ import annotations

import re
from collections.abc import Mapping
from functools import cached_property
from typing import NamedTuple

from procfeatures.chat.lost_content import render_whole
from procfeatures.chat.messages import Message
from procfeatures.chat.template import PROMPTED, UNPROMPTED, Conversation, Template, sentinel
from procfeatures.chat.tool_calls import SAMPLE_RESULT, sample_call
from procfeatures.errors import BadInput

# Template text is compared in these pieces, so that "<think>" and "</think>" have nothing in common.
_PIECE = re.compile(r"<[^<>\s]+>|\[/?\w+\]|\w+|.", re.DOTALL)
_TAG = re.compile(r"<[^<>\s]+>")
_ENDS_IN_TAG = re.compile(r"(<[^<>\s]+>|\[/?\w+\])$")
_ANSWER = sentinel("answer")


def common_length(pattern: str, text: str, start: int = 0) -> int:
    """The length of the prefix that `pattern` shares with `text[start:]`, in characters, without splitting a piece."""
    if text.startswith(pattern, start):
        return len(pattern)
    return next(
        piece.start() for piece in _PIECE.finditer(pattern) if not text.startswith(piece[0], start + piece.start())
    )


class TurnPrefix(NamedTuple):
    """The template's text between a message's content and the assistant turn that follows it."""

    text: str
    #: How many characters of `text` close the previous message.
    closing: int
    #: How many characters of `text` must match to show that an assistant turn follows.
    needed: int


class TemplateProbe:
    """Probes one template with one setting of its variables."""

    def __init__(self, template: Template, variables: Mapping[str, object]) -> None:
        self.template = template
        self.variables = variables
        #: For each role, the prefix that was last found after one of its messages.
        self.last_prefixes: dict[str, TurnPrefix] = {}

    def prefix(self, context: list[Message], anchor: str) -> TurnPrefix:
        closing, prompt = (self._text_after(anchor, context, prompted) for prompted in (False, True))
        if prompt == closing:  # There is no generation prompt, so use the text that comes before an answer.
            answered = self._text_after(anchor, [*context, *self._message("assistant", _ANSWER)])
            closed = common_length(closing.rstrip(), answered)
            return TurnPrefix(answered.partition(_ANSWER)[0], closed, closed)
        return TurnPrefix(prompt, common_length(closing, prompt), min(common_length(closing, prompt) + 1, len(prompt)))

    @cached_property
    def prefix_after_user(self) -> TurnPrefix:
        return self.prefix(self._message("user", sentinel(0)), sentinel(0))

    @cached_property
    def header(self) -> str:
        """What every turn of the assistant starts with. It may be empty."""
        prefix, closing, _ = self.prefix_after_user
        between = self._text_after(sentinel(0), self._turns(4))
        return prefix[closing : common_length(prefix, between)].strip()

    @cached_property
    def endings(self) -> tuple[str, ...]:
        """The texts with which the model ends a turn: in the middle, at the end, and after calling a tool."""
        middle = self._text_after(sentinel(1), self._turns(4)).partition(sentinel(2))[0]
        last = self._before_next_turn(self._text_after(sentinel(1), self._turns(2)))
        common = last[: common_length(last, middle)].strip()
        # If the two have nothing in common, use the first tag of each. GLM has no end tag, and writes the next role's.
        endings = [common] if common else [_first_tag(middle), _first_tag(last)]
        endings.append(self._after_calls)
        return tuple(dict.fromkeys(filter(None, endings)))

    @cached_property
    def closes_last_turn(self) -> bool:
        """Whether the template writes anything after the last answer."""
        return bool(self._before_next_turn(self._text_after(sentinel(1), self._turns(2))).strip())

    def missing_stop(self, answer: str, has_calls: bool) -> str:
        """The token that stops generation, if the text of a last answer does not end with one."""
        eos = getattr(self.template.processor.tokenizer, "eos_token", None) or ""
        if answer.rstrip().endswith((*self._stops, eos) if eos else self._stops):
            return ""
        if self.closes_last_turn:
            return eos
        # GLM stops when it writes the tag of the next role.
        return (has_calls and self._after_calls) or next(iter(self._stops), eos)

    @cached_property
    def _stops(self) -> tuple[str, ...]:
        return tuple(ending for ending in self.endings if _ENDS_IN_TAG.search(ending))

    @cached_property
    def _after_calls(self) -> str:
        call = [*self._message("user", "a"), {"role": "assistant", "content": "", "tool_calls": [sample_call(_ANSWER)]}]
        try:
            texts = [
                render_whole(self.template, Conversation(each, self._options(False))).text
                for each in (call, [*call, SAMPLE_RESULT])
            ]
        except Exception:  # The template does not support tool calls.
            return ""
        last, middle = (text.partition(_ANSWER)[2] for text in texts)
        last = self._before_next_turn(last)
        common = common_length(last, middle)
        if not self.closes_last_turn:
            return _first_tag(middle[common:])
        return next(reversed(_TAG.findall(last[:common])), "")

    def _before_next_turn(self, text: str) -> str:
        """Remove the generation prompt that some templates always append. It starts with the first turn's tag."""
        whole = self._render(self._turns(2), False).removeprefix(
            str(getattr(self.template.processor.tokenizer, "bos_token", ""))
        )
        opener = _first_tag(whole)
        return text.partition(opener)[0] if opener and not text.lstrip().startswith(opener) else text

    def _turns(self, count: int) -> list[Message]:
        roles = "user", "assistant"
        return [message for number in range(count) for message in self._message(roles[number % 2], sentinel(number))]

    def _message(self, role: str, text: str) -> list[Message]:
        return self.template.adapt_content([{"role": role, "content": text}])

    def _options(self, prompted: bool) -> dict[str, object]:
        return {**self.variables, **(PROMPTED if prompted else UNPROMPTED)}

    def _render(self, messages: list[Message], prompted: bool) -> str:
        return self.template.render(messages, self._options(prompted))

    def _text_after(self, anchor: str, messages: list[Message], prompted: bool = False) -> str:
        _, found, rest = self._render(messages, prompted).rpartition(anchor)
        if not found:
            raise BadInput("the chat template leaves out or rewrites a message, so its turns cannot be found")
        return rest


def _first_tag(text: str) -> str:
    match = _TAG.match(text.lstrip())
    return match[0] if match else ""
