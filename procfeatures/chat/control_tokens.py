"""Control tokens inside messages. In a user's or a tool's text they would forge a turn, unless they are sanitized."""

from __future__ import annotations

import re
from functools import cached_property
from typing import Any

from procfeatures.chat.loss_mask import Span, placeholders
from procfeatures.chat.messages import Message
from procfeatures.chat.template import Conversation, Template
from procfeatures.errors import BadInput
from procfeatures.processor import Processor

_MARK = "\ue000"  # a character for private use


def sanitizes(processor: Processor) -> bool:
    options = {**processor.chat_kwargs, **processor.kwargs["text"]}
    return bool(options.get("sanitize_control_tokens", getattr(processor.tokenizer, "sanitize_control_tokens", False)))


class ControlTokens:
    def __init__(self, template: Template) -> None:
        self.template = template
        self._are_sanitized = sanitizes(template.processor)

    def check(self, messages: list[Message]) -> None:
        """Refuse a user's or a tool's text that would be read as the start or the end of a turn."""
        if self._are_sanitized:
            return
        for index, message in enumerate(messages):
            if message["role"] in ("user", "tool") and (found := self._turn_tags.search(str(message.get("content")))):
                raise BadInput(
                    f"message {index}, whose role is {message['role']!r}, holds the control token {found[0]!r}, which "
                    'would forge a turn. Pass processor_kwargs={"sanitize_control_tokens": True} to encode it as text, '
                    "which needs transformers 5, or remove it"
                )

    def sanitized_spans(self, conversation: Conversation) -> list[Span]:
        """Where the conversation's text has control tokens that came from the row, and so are encoded as text."""
        if not self._are_sanitized or not self._all.search(str([conversation.messages, conversation.variables])):
            return []
        marked = self.template.attempt(self._marked(conversation.messages), self._marked(conversation.variables))
        if marked is None or len(marked) != len(conversation.text):
            return []
        return [match.span() for match in self._all.finditer(conversation.text) if marked[match.start()] == _MARK]

    def _marked(self, value: Any) -> Any:
        """A copy in which the first character of each control token is replaced."""
        if isinstance(value, str):
            return self._all.sub(lambda match: _MARK + match[0][1:], value)
        if isinstance(value, dict):
            return {name: self._marked(item) for name, item in value.items()}
        return [self._marked(item) for item in value] if isinstance(value, list) else value

    @cached_property
    def _added(self) -> dict[str, bool]:
        """The tokens that were added to the vocabulary, and whether each is special."""
        tokenizer: Any = self.template.processor.tokenizer
        return {each.content: each.special for each in tokenizer.added_tokens_decoder.values() if each.content.strip()}

    @cached_property
    def _all(self) -> re.Pattern[str]:
        source = "".join(self.template.sources)
        return _any_of([token for token, is_special in self._added.items() if is_special or token in source])

    @cached_property
    def _turn_tags(self) -> re.Pattern[str]:
        """The template's special tokens, and whichever others it writes around a plain question and answer."""
        turns = [{"role": role, "content": "a"} for role in ("user", "assistant", "user")]
        plain = self.template.attempt(self.template.adapt_content(turns), {}) or ""
        source = "".join(self.template.sources)
        tags = {
            token for token, is_special in self._added.items() if token in plain or (is_special and token in source)
        }
        # Users write about reasoning tags, and Qwen's templates take a tool's result as a user's text in its tags.
        tags -= {token for token in tags if "think" in token or "tool_response" in token}
        return _any_of(list(tags - set(placeholders(self.template.processor))))


def _any_of(tokens: list[str]) -> re.Pattern[str]:
    longest_first = sorted(tokens, key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) if tokens else "(?!)")
