"""`ReasoningForm`: how a chat template takes an answer's reasoning, found by rendering made-up answers."""

from __future__ import annotations

import re
from collections.abc import Mapping
from functools import cached_property
from typing import NamedTuple

from procfeatures.chat.messages import REASONING, Message, is_blocks, text_of, texts_of
from procfeatures.chat.template import PROMPTED, UNPROMPTED, Template, sentinel
from procfeatures.chat.tool_calls import call_forms, sample_call
from procfeatures.errors import BadInput
from procfeatures.modalities.ignored import or_ignore

_OPEN = "<think>"
_CLOSE = "</think>"
# The forms: a key of the message, a block of its content, or tags in its text.
_KEYS = ("reasoning_content", "thinking", REASONING)
_BLOCK = "block"
_INLINE = "inline"
# The variables with which templates turn thinking on.
_SWITCHES = ("enable_thinking", "thinking")
_THOUGHT = sentinel("thought")
_FIRST_TAG = re.compile(r"\s*<[^<>\s]+>")


class _Tags(NamedTuple):
    """The text that a model writes before and after its reasoning."""

    open: str
    close: str


class _Findings(NamedTuple):
    #: The form in which the template is given reasoning. None if it deletes it in every form, or has none.
    form: str | None
    #: Whether the template writes the reasoning of a last answer of text, and of one that calls tools.
    in_text: bool = False
    in_calls: bool = False
    #: None if the model has no reasoning, or if the template always writes the tags itself.
    tags: _Tags | None = None


class ReasoningForm:
    def __init__(self, template: Template) -> None:
        self.template = template

    def apply(self, messages: list[Message], keep: bool = True) -> tuple[list[Message], dict[int, str]]:
        """The messages with their reasoning in the template's form, and that reasoning by the index of its message."""
        formed = list(messages)
        reasoning = {}
        for index, message in enumerate(messages):
            if message["role"] != "assistant":
                continue
            texts = texts_of(message)
            has_tags = bool(texts) and (_CLOSE in texts[0] or texts[0].lstrip().startswith(_OPEN))
            if REASONING not in message and not has_tags:
                continue
            formed[index], thought = self._formed(message, index, keep)
            if thought:
                reasoning[index] = thought
        return formed, reasoning

    def switched_on(self, variables: Mapping[str, object]) -> dict[str, object]:
        """The variables of a conversation that has reasoning to learn."""
        given = {**self.template.processor.chat_kwargs, **variables}
        for name in _SWITCHES:
            if given.get(name) is False and name in self.template.variables:
                raise BadInput(
                    f"an answer has reasoning, and with {name}=False the model generates none. Remove that setting, "
                    f"{or_ignore(REASONING)}",
                    blames_option=True,
                )
        return {**{name: True for name in self.switches if given.get(name) is None}, **variables}

    @cached_property
    def switches(self) -> list[str]:
        """The variables that must be true for the model to think, where it does not by default."""
        names = [name for name in _SWITCHES if name in self.template.variables]
        return [name for name in names if self._prompt({name: True}) != self._prompt({})]

    def as_generated(self, prompt: str, answer: str, thought: str, has_calls: bool) -> str:
        """What the model generates after a prompt, given the template's text for the answer.

        It has the reasoning even if the template deletes that, and closes any reasoning that the prompt has opened.
        """
        found = self._findings
        if found.tags is None:
            return answer
        opening, closing = (tag.strip() for tag in found.tags)
        is_open = prompt.rstrip().endswith(opening)
        if is_open and answer.lstrip().startswith(opening):
            answer = answer.lstrip().removeprefix(opening)
        if thought and not (found.in_calls if has_calls else found.in_text):
            start = "" if is_open else found.tags.open
            return start + thought + ("" if answer.lstrip().startswith(closing) else found.tags.close) + answer
        return found.tags.close + answer if is_open and closing not in answer else answer

    def _formed(self, message: Message, index: int, keep: bool) -> tuple[Message, str]:
        found = self._findings
        bare = {key: value for key, value in message.items() if key != REASONING}
        stored = message.get(REASONING, "")
        is_taken = found.form is not None or found.tags is not None
        if keep and not is_taken:
            if stored.strip():
                raise BadInput(
                    f"the chat template has no place for the reasoning of message {index}, so the model would not see "
                    f"it. Use a reasoning model's template, write it into the content, {or_ignore(REASONING)}",
                    blames_option=True,
                )
            return bare, ""  # To this template, tags are ordinary text.
        without_tags, inline = self._split_inline(bare, index)
        thought = "\n\n".join(dict.fromkeys(filter(None, (stored.strip("\n"), inline))))
        if keep and found.form == _INLINE and not stored.strip() and text_of(bare).lstrip().startswith(_OPEN):
            return bare, thought
        if not keep or not thought.strip():
            return without_tags, ""
        return self._in_form(without_tags, thought, found.form), thought

    def _split_inline(self, message: Message, index: int) -> tuple[Message, str]:
        """An answer without the reasoning in tags at its start, and that reasoning."""
        text = next(iter(texts_of(message)), "")
        before, close, after = text.partition(_CLOSE)
        has_open = before.lstrip().startswith(_OPEN)
        if has_open and not close:
            raise BadInput(f"message {index} opens {_OPEN} and never closes it, so it has no answer")
        # A model whose prompt opens the tag writes only the closing one.
        if not has_open and not (close and self._mentions_tags and _OPEN not in before):
            return message, ""
        return _with_first_text(message, after.lstrip("\n")), before.lstrip().removeprefix(_OPEN).strip("\n")

    def _in_form(self, message: Message, thought: str, form: str | None) -> Message:
        if form is None:
            return message
        if form in _KEYS:
            return {**message, form: thought}
        if form == _INLINE:
            tags = self._think_tags
            return _with_first_text(message, tags.open + thought + tags.close + next(iter(texts_of(message)), ""))
        content = message.get("content") or ""
        blocks = content if is_blocks(content) else [{"type": "text", "text": content}]
        return {**message, "content": [{"type": "thinking", "thinking": thought}, *blocks]}

    @cached_property
    def _findings(self) -> _Findings:
        tags = self._think_tags if self._mentions_tags else None
        for form in (*_KEYS, _BLOCK, *([_INLINE] if tags else [])):
            in_text = self._answer_with(form, has_calls=False)
            in_calls = self._answer_with(form, has_calls=True)
            if _THOUGHT in in_text:
                return _Findings(form, True, _THOUGHT in in_calls, tags)
            if _THOUGHT in in_calls and form != _INLINE:
                # Early Gemma 4 templates write reasoning only before a call, which shows the model's tags.
                before, _, after = in_calls.removeprefix(self._prompt(self._on)).partition(_THOUGHT)
                close = _FIRST_TAG.match(after)
                return _Findings(form, False, True, None if close is None else _Tags(before, close[0]))
        return _Findings(None, tags=tags)

    @cached_property
    def _mentions_tags(self) -> bool:
        return any(_OPEN in source or _CLOSE in source for source in self.template.sources)

    @cached_property
    def _think_tags(self) -> _Tags:
        is_tight = self._prompt(self._on).endswith(_OPEN)
        return _Tags(_OPEN, _CLOSE) if is_tight else _Tags(f"{_OPEN}\n", f"\n{_CLOSE}\n\n")

    @property
    def _on(self) -> dict[str, object]:
        return dict.fromkeys(self.switches, True)

    def _question(self) -> list[Message]:
        return self.template.adapt_content([{"role": "user", "content": "a"}])

    def _prompt(self, variables: Mapping[str, object]) -> str:
        return self.template.attempt(self._question(), {**variables, **PROMPTED}) or ""

    def _answer_with(self, form: str, has_calls: bool) -> str:
        """A rendered question, and an answer with reasoning in this form. Empty if the template cannot take it."""
        answer = {"content": "", "tool_calls": [sample_call("a")]} if has_calls else {"content": "b"}
        try:
            answers = self.template.adapt_content([self._in_form({"role": "assistant", **answer}, _THOUGHT, form)])
        except BadInput:
            return ""
        forms = (messages for messages, _ in call_forms([*self._question(), *answers]))
        text = next(filter(None, (self.template.attempt(each, {**self._on, **UNPROMPTED}) for each in forms)), "")
        is_printed_as_data = re.search(f"{_THOUGHT}['\"]", text)
        return "" if is_printed_as_data else text


def _with_first_text(message: Message, text: str) -> Message:
    content = message.get("content")
    if not isinstance(content, list):
        return {**message, "content": text}
    at = next((at for at, block in enumerate(content) if block["type"] == "text"), None)
    if at is None:
        return {**message, "content": [{"type": "text", "text": text}, *content]}
    return {**message, "content": [*content[:at], {**content[at], "text": text}, *content[at + 1 :]]}
