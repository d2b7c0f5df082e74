"""Wraps a chat template: finds which message forms it accepts, and checks that it drops no message or tool."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product

from procfeatures.chat.messages import Message, is_blocks
from procfeatures.compat import hf_processor
from procfeatures.errors import BadInput, ProcFeaturesError, cause
from procfeatures.modalities import size_limits
from procfeatures.processor import Processor

# Only letters and digits, so that no template escapes it. Real text is unlikely to contain it.
_SENTINEL = "zq7Xv{}k"
# Names that transformers fills in itself.
_SUPPLIED = re.compile(r"messages|add_generation_prompt|raise_exception|strftime_now|\w+_tokens?")


def sentinel(label: object) -> str:
    return _SENTINEL.format(label)


@dataclass(frozen=True)
class Conversation:
    """One row, in the form that its template takes."""

    messages: list[Message]
    #: The other arguments of the template, such as `tools`.
    variables: Mapping[str, object]
    text: str = ""


class Template:
    def __init__(self, processor: Processor) -> None:
        self.processor = processor

    @cached_property
    def sources(self) -> list[str]:
        """The Jinja source of each template, if there is any. A tokenizer may have several, such as one for tools."""
        own = getattr(self.processor.original, "chat_template", None)
        given = self.processor.chat_kwargs.get("chat_template")
        if isinstance(own, dict):
            return list(own.values()) if given is None else [own.get(given, given)]
        return [str(source) for source in (given, own) if source][:1]

    @cached_property
    def variables(self) -> frozenset[str]:
        """The variables that the template reads and that transformers does not fill in."""
        names = {name for source in self.sources for name in hf_processor.template_variables(source)}
        return frozenset(name for name in names if not _SUPPLIED.fullmatch(name))

    def check_exists(self, column: str) -> None:
        if not self.sources:
            raise ProcFeaturesError(
                f"Column {column!r} holds conversations, but {self.processor.name} has no chat template. Use the "
                'checkpoint of a chat model, or pass processor_kwargs={"chat_template": ...}.'
            )
        if not self.processor.multimodal and self.processor.kwargs["text"].get("add_special_tokens"):
            raise ProcFeaturesError("The chat template adds the special tokens. Remove add_special_tokens.")

    def takes_from_a_column(self, name: str) -> bool:
        """Whether a column of this name should be passed to the template.

        A variable that the template also assigns may be only a local one, so it counts only if it changes the text.
        """
        if name not in self.variables:
            return False
        if not any(re.search(rf"\b(set|for)\s+{re.escape(name)}\b", source) for source in self.sources):
            return True
        messages = self.adapt_content([{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}])
        texts = {self.attempt(messages, given) for given in ({}, {name: sentinel(0)}, {name: False})}
        return len(texts - {None}) > 1

    def render(self, messages: list[Message], variables: Mapping[str, object]) -> str:
        options = {**self.processor.chat_kwargs, **variables, "return_assistant_tokens_mask": False}
        options.pop("sanitize_control_tokens", None)  # It affects only tokenization.
        return self.processor.original.apply_chat_template([messages], **options, tokenize=False)[0]

    def attempt(self, messages: list[Message], variables: Mapping[str, object]) -> str | None:
        """The text, or None if the template raises."""
        try:
            return self.render(messages, variables)
        except Exception:
            return None

    def prepare(self, messages: list[Message], variables: Mapping[str, object]) -> Conversation:
        """Render a row. Raise `BadInput` if the template would drop its tools, a tool call or a message."""
        conversation = Conversation(self.adapt_content(messages), variables)
        if any(self._may_be_dropped(message, index) for index, message in enumerate(messages)):
            conversation = self._render_with_calls(conversation)
        else:
            conversation = replace(conversation, text=self.render(conversation.messages, variables))
        size_limits.check_text(len(conversation.text))
        for name in ("tools", "documents"):
            if (
                variables.get(name, self.processor.chat_kwargs.get(name))
                and self.attempt(conversation.messages, {**variables, name: None}) == conversation.text
            ):
                raise BadInput(
                    f"the chat template ignores {name}, so the model would not see them. Use a template that takes "
                    "them, or leave them out of inputs= and processor_kwargs",
                    blames_option=True,
                )
        return conversation

    def adapt_content(self, messages: list[Message]) -> list[Message]:
        """Convert each content to the form that the template accepts: a string, or a list of blocks."""
        as_blocks = self._takes_blocks and (self.processor.multimodal or not self._takes_strings)
        return [{**message, **_content(message, as_blocks, self._takes_blocks)} for message in messages]

    @cached_property
    def _takes_strings(self) -> bool:
        return self._renders_as_text(sentinel(0))

    @cached_property
    def _takes_blocks(self) -> bool:
        return self._renders_as_text([{"type": "text", "text": sentinel(0)}]) or (
            self.processor.multimodal and not self._takes_strings
        )

    @cached_property
    def _renders_system(self) -> bool:
        messages = [{"role": "system", "content": sentinel(0)}, {"role": "user", "content": "a"}]
        return sentinel(0) in str(self.attempt(self.adapt_content(messages), {}))

    def _may_be_dropped(self, message: Message, index: int) -> bool:
        if message["role"] == "system" and index == 0:
            return not self._renders_system
        return "tool_calls" in message or message["role"] not in ("user", "assistant")

    def _renders_as_text(self, content: object) -> bool:
        """Whether the template renders content of this form as its text, and not as a printed list or dict."""
        for roles in (("user", "assistant"), ("user",)):
            text = self.attempt([{"role": role, "content": content} for role in roles], {})
            if text is not None:
                return sentinel(0) in text and f"{sentinel(0)}'" not in text and f'{sentinel(0)}"}}' not in text
        return False

    def _render_with_calls(self, conversation: Conversation) -> Conversation:
        """Render with the first form of tool calls and results of which the template drops nothing."""
        failure = None
        lost = None
        for messages, structures in _call_forms(conversation.messages):
            try:
                text = self.render(messages, conversation.variables)
            except Exception as error:
                failure = error if failure is None else failure
                continue
            lost = self._first_lost(messages, conversation.variables)
            has_python_repr = any(isinstance(each, dict) and each and repr(each) in text for each in structures)
            if lost is None and not has_python_repr:
                return replace(conversation, messages=messages, text=text)
        if failure is not None and lost is None:
            raise BadInput(f"the chat template fails on these messages: {cause(failure)}")
        raise BadInput(
            f"the chat template leaves out {lost}, so the model would not see it. Use one that takes it",
            blames_option=True,
        )

    def _first_lost(self, messages: list[Message], variables: Mapping[str, object]) -> str | None:
        """Describe the first tool call or message that the template leaves out. None if it renders them all."""
        tagged: list[Message] = []
        wanted: list[str] = []
        for index, message in enumerate(messages):
            calls = []
            for call in message.get("tool_calls", ()):
                arguments = _in_form_of(
                    call.get("function", call).get("arguments"), sentinel(len(wanted)), as_json=True
                )
                calls.append(_with_function(call, name=sentinel(len(wanted)), arguments=arguments))
                wanted.append(f"a tool call in message {index}")
            if calls:
                message = {**message, "tool_calls": calls}
            elif self._may_be_dropped(message, index):
                message = {**message, "content": _in_form_of(message["content"], sentinel(len(wanted)))}
                wanted.append(f"message {index}, whose role is {message['role']!r}")
            tagged.append(message)
        text = self.attempt(tagged, variables)
        return next((what for at, what in enumerate(wanted) if text is not None and sentinel(at) not in text), None)


def _in_form_of(value: object, text: str, as_json: bool = False) -> object:
    """A value of the same form as `value` that contains `text`."""
    if isinstance(value, str):
        return json.dumps({"a": text}) if as_json else text
    if isinstance(value, list):
        return [{"type": "text", "text": text} if is_blocks(value) else {"a": text}]
    return {"a": text} if as_json or isinstance(value, dict) else text


def _content(message: Message, as_blocks: bool, takes_blocks: bool) -> Message:
    content = message.get("content")
    if isinstance(content, str) and as_blocks:
        return {"content": [{"type": "text", "text": content}]}
    if takes_blocks or not isinstance(content, list) or not is_blocks(content):
        return {}
    if others := [block["type"] for block in content if block["type"] != "text"]:
        raise BadInput(
            f"the chat template takes only text, and a message has a block of type {others[0]!r}", blames_option=True
        )
    return {"content": "".join(block["text"] for block in content)}


def _call_forms(messages: list[Message]) -> Iterator[tuple[list[Message], list[object]]]:
    """Yield the messages in each form that a template might expect.

    Tool arguments and results are tried as structures and as JSON text. Absent content is tried unchanged, empty and as
    None. Each form comes with its structures, which must not appear in the text as Python's `repr`.
    """
    is_structure = [
        not isinstance(m.get("content"), (str, type(None))) and not is_blocks(m["content"]) for m in messages
    ]
    empties: list[Message] = [{}, {"content": ""}, {"content": None}]
    for as_text, results_as_text, empty in product((False, True), sorted({False, any(is_structure)}), empties):
        formed: list[Message] = []
        structures: list[object] = []
        for message, is_result in zip(messages, is_structure, strict=True):
            if "tool_calls" in message:
                calls = [_with_arguments(call, as_text, structures) for call in message["tool_calls"]]
                message = {**message, "tool_calls": calls, **({} if message.get("content") else empty)}
            elif is_result and results_as_text:
                message = {**message, "content": json.dumps(message["content"], ensure_ascii=False)}
            elif is_result:
                structures += message["content"] if isinstance(message["content"], list) else [message["content"]]
            formed.append(message)
        yield formed, structures


def _with_arguments(call: Message, as_text: bool, reparsed: list[object]) -> Message:
    arguments = call.get("function", call).get("arguments")
    if as_text and isinstance(arguments, dict):
        return _with_function(call, arguments=json.dumps(arguments, ensure_ascii=False))
    if as_text or not isinstance(arguments, str):
        return call
    try:
        reparsed.append(json.loads(arguments) if arguments.strip() else {})
    except ValueError:
        return call  # Some tools take plain text, such as code.
    return _with_function(call, arguments=reparsed[-1])


def _with_function(call: Message, **fields: object) -> Message:
    return {**call, "function": {**call["function"], **fields}} if "function" in call else {**call, **fields}
