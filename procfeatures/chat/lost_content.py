"""Renders a conversation, and refuses it if the template leaves out any of its content."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from procfeatures.chat.content_search import search_places
from procfeatures.chat.messages import CONTENT_KEY, REASONING, TEXT_BESIDE_CALLS, Message, is_blocks, text_of
from procfeatures.chat.template import PROMPTED, UNPROMPTED, Conversation, Template, sentinel
from procfeatures.chat.tool_calls import call_forms, names_in_tool, with_function, wrapped_tool
from procfeatures.columns.features import plain_name
from procfeatures.errors import BadInput, cause
from procfeatures.modalities import size_limits
from procfeatures.modalities.ignored import or_ignore

_READ_KEYS = {"role", "content", "tool_calls", "name", "reasoning_content", REASONING, "thinking"}
_READ_BLOCKS = {"text", "image", "audio", "video", "thinking"}
_SENTINELS = re.compile(sentinel(r"(\d+)"))
_MOST_OUTLINES = 4096
_WORD = re.compile(r"\w+")
# A template may parse a tool's JSON, and print its escaped characters as they are.
_ESCAPES = re.compile(r"\\(u[0-9a-fA-F]{4}|.)")


class _Piece(NamedTuple):
    #: The index of its message.
    message: int
    description: str
    #: The name under which `ignore=` removes it.
    name: str


def render_whole(
    template: Template, conversation: Conversation, answers: Sequence[int] = (), history: int = 0
) -> Conversation:
    """The conversation with its text. Raise `BadInput` if the model would not see some part of it.

    Each of `answers` will be trained after its own prompt, so a part may be only in that. The answers before `history`
    may lose what the template shows only while they are the last.
    """
    conversation = replace(conversation, messages=template.adapt_content(conversation.messages))
    tools: Any = conversation.variables.get("tools")
    if tools and (wrapped := list(map(wrapped_tool, tools))) != tools:
        with suppress(Exception):  # Some templates take a tool's schema only inside OpenAI's wrapper.
            return _render_checked(template, conversation, answers, history)
        conversation = replace(conversation, variables={**conversation.variables, "tools": wrapped})
    return _render_checked(template, conversation, answers, history)


def _render_checked(
    template: Template, conversation: Conversation, answers: Sequence[int], history: int
) -> Conversation:
    messages = conversation.messages
    if any(_may_be_dropped(template, message, index) for index, message in enumerate(messages)):
        conversation = _render_with_calls(template, conversation, answers, history)
    else:
        conversation = replace(conversation, text=template.render(messages, conversation.variables))
    size_limits.check_text(len(conversation.text))
    _check_texts(conversation)
    _check_variables(template, conversation)
    _check_unknown_parts(template, conversation)
    return conversation


def shows(text: str, piece: str) -> bool:
    """Whether `text` has all of `piece`. A template may trim or escape it, but not leave out a word."""
    return piece.strip() in text or all(word in text for word in set(_WORD.findall(_ESCAPES.sub(" ", piece))))


def check_reasoning_shown(text: str, reasoning: Mapping[int, str], start: int) -> None:
    for index, thought in reasoning.items():
        if index >= start and not shows(text, thought):
            raise BadInput(
                f"the chat template leaves out the reasoning of message {index}. To learn each answer with its "
                f'reasoning, pass labels="assistant", {or_ignore(REASONING)}',
                blames_option=True,
            )


def _lost(what: str, name: str) -> BadInput:
    return BadInput(
        f"the chat template leaves out {what}, so the model would not see it. Use one that takes it, {or_ignore(name)}",
        blames_option=True,
    )


def _check_texts(conversation: Conversation) -> None:
    """Check the texts themselves, which a template may cut at a tag, or read only the first block of."""
    position = 0
    for index, message in enumerate(conversation.messages):
        if message["role"] not in ("user", "assistant", "tool") or "tool_calls" in message:
            continue
        for piece in conversation.texts(index):
            found = conversation.text.find(piece.strip(), position)
            position = max(position, found)
            if found < 0 and not shows(conversation.text, piece):
                raise BadInput(f"the chat template leaves out some of the text of message {index}: {piece!r:.80}")


def _check_variables(template: Template, conversation: Conversation) -> None:
    variables = conversation.variables
    for name in ("tools", "documents"):
        given: Any = variables.get(name, template.processor.chat_kwargs.get(name))
        if not given:
            continue
        outline = name, conversation.messages[0]["role"]
        names = [each for tool in given for each in names_in_tool(tool)] if name == "tools" else []
        missing = [each for each in names if not shows(conversation.text, each)]
        if outline in template.whole_outlines and names and not missing:
            continue
        if template.attempt(conversation.messages, {**variables, name: None}) == conversation.text:
            raise BadInput(
                f"the chat template ignores {name}, so the model would not see them. Use a template that takes them, "
                "or leave them out: name their column in ignore=",
                blames_option=True,
            )
        if missing:
            raise BadInput(
                f"the chat template leaves out {missing[0]!r} of the tools. Give each tool a name, and its parameters "
                'as a JSON schema with "properties", or name their column in ignore='
            )
        template.whole_outlines.add(outline)


def _check_unknown_parts(template: Template, conversation: Conversation) -> None:
    """Check each other kind of block, and each other key that holds content, by rendering without it."""
    parts: dict[str, str] = {}
    for index, message in enumerate(conversation.messages):
        for key in message.keys() - _READ_KEYS:
            if message[key] and isinstance(message[key], (str, list, dict)) and CONTENT_KEY.fullmatch(plain_name(key)):
                parts.setdefault(key, f"{key!r} of message {index}")
        for kind in {block["type"] for block in _blocks(message)} - _READ_BLOCKS:
            parts.setdefault(kind, f"a block of type {kind!r} in message {index}")
    for name, description in sorted(parts.items()):
        without = [_without(message, name) for message in conversation.messages]
        if template.attempt(without, conversation.variables) == conversation.text:
            raise _lost(description, name)


def _blocks(message: Message) -> list[dict]:
    return message["content"] if is_blocks(message.get("content")) else []


def _without(message: Message, name: str) -> Message:
    kept = {key: value for key, value in message.items() if key != name}
    blocks = _blocks(message)
    return {**kept, "content": [block for block in blocks if block["type"] != name]} if blocks else kept


def _may_be_dropped(template: Template, message: Message, index: int) -> bool:
    if message["role"] == "system" and index == 0:
        return not template.renders_system
    return "tool_calls" in message or message["role"] not in ("user", "assistant")


def _render_with_calls(
    template: Template, conversation: Conversation, answers: Sequence[int], history: int
) -> Conversation:
    """Render with the first form of tool calls and results of which the template drops nothing."""
    failure = None
    lost = None
    for messages, structures in call_forms(conversation.messages):
        try:
            text = template.render(messages, conversation.variables)
        except Exception as error:
            failure = error if failure is None else failure
            continue
        formed = replace(conversation, messages=messages, text=text)
        lost = _first_lost(template, formed, answers, history)
        has_python_repr = any(isinstance(each, dict) and each and repr(each) in text for each in structures)
        if lost is None and not has_python_repr:
            return formed
    if lost is not None:
        raise _lost(lost.description, lost.name)
    reason = "it prints them as Python objects" if failure is None else cause(failure)
    raise BadInput(f"the chat template fails on these messages: {reason}")


def _first_lost(template: Template, conversation: Conversation, answers: Sequence[int], history: int) -> _Piece | None:
    """The first tool call or message that the template leaves out. None if it renders them all."""
    # Neither test is enough alone: a template may act on more than the outline, and a text may be found by chance.
    outline = _outline(conversation)
    if outline in template.whole_outlines and search_places(conversation) is not None:
        return None
    tagged, pieces = _with_sentinels(template, conversation.messages)
    missing = dict(enumerate(pieces))

    def render(messages: list[Message], options: Mapping[str, object]) -> bool:
        text = template.attempt(messages, {**conversation.variables, **options})
        for number in _SENTINELS.findall(text or ""):
            missing.pop(int(number), None)
        return text is not None

    if not render(tagged, {}):
        return None
    if not missing and len(template.whole_outlines) < _MOST_OUTLINES:
        template.whole_outlines.add(outline)
    for number, piece in reversed(list(missing.items())):
        later = next((index for index in answers if index > piece.message), None)
        if number not in missing:
            continue
        if tagged[piece.message]["role"] == "assistant" and piece.message < history:
            render(tagged[: piece.message + 1], UNPROMPTED)
        elif tagged[piece.message]["role"] != "assistant" and later is not None:
            render(tagged[:later], PROMPTED)
        if number in missing:
            return next((each for each in missing.values() if each.name == piece.name), piece)
    return None


def _outline(conversation: Conversation) -> tuple:
    """The kinds of message in a conversation, each with the kind that follows it and whether a question comes later."""
    steps: set[tuple] = set()
    following: tuple = ()
    question_follows = False
    answer_follows = False
    for message in reversed(conversation.messages):
        calls = [type(call.get("function", call).get("arguments")) for call in message.get("tool_calls", ())]
        content = message.get("content")
        kind = message["role"], *message, type(content), bool(content), *calls
        steps.add((kind, following, question_follows, answer_follows))
        following = kind
        question_follows |= message["role"] == "user"
        answer_follows |= message["role"] == "assistant" and not calls
    settings = [(name, value if isinstance(value, bool) else None) for name, value in conversation.variables.items()]
    return frozenset(steps), *settings


def _with_sentinels(template: Template, messages: list[Message]) -> tuple[list[Message], list[_Piece]]:
    """The messages with a numbered sentinel in place of each piece that may be dropped, and those pieces."""
    tagged: list[Message] = []
    pieces: list[_Piece] = []

    def replaced(value: object, piece: _Piece, as_json: bool = False) -> object:
        pieces.append(piece)
        return _in_form_of(value, sentinel(len(pieces) - 1), as_json)

    for index, message in enumerate(messages):
        message = dict(message)
        role = message["role"]
        if "tool_calls" in message:
            if text_of(message).strip():
                piece = _Piece(index, f"the text beside the tool call in message {index}", TEXT_BESIDE_CALLS)
                message["content"] = replaced(message["content"], piece)
            calls = []
            for call in message["tool_calls"]:
                piece = _Piece(index, f"a tool call in message {index}", "tool_calls")
                arguments = replaced(call.get("function", call).get("arguments"), piece, as_json=True)
                calls.append(with_function(call, arguments=arguments))
            message["tool_calls"] = calls
        elif _may_be_dropped(template, message, index):
            piece = _Piece(index, f"message {index}, whose role is {role!r}", role)
            message["content"] = replaced(message["content"], piece)
        tagged.append(message)
    return tagged, pieces


def _in_form_of(value: object, text: str, as_json: bool) -> object:
    """A value of the same form as `value` that contains `text`."""
    if isinstance(value, str):
        return json.dumps({"a": text}) if as_json else text
    if isinstance(value, list):
        return [{"type": "text", "text": text} if is_blocks(value) else {"a": text}]
    return {"a": text} if as_json or isinstance(value, dict) else text
