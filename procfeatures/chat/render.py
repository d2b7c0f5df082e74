"""Renders the columns of one row to the texts that a language model reads, with the spans that carry loss."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from datasets import Features

from procfeatures.chat import preferences
from procfeatures.chat.answers import AnswerSplitter
from procfeatures.chat.control_tokens import ControlTokens
from procfeatures.chat.find_columns import CHECKED
from procfeatures.chat.formats import (
    COMPANIONS,
    OPTIONAL,
    SIDES,
    Dialogue,
    Question,
    format_of,
    is_dialogue,
    uses_template,
)
from procfeatures.chat.loss_mask import LOSS_FLAGS, Span, answers_with_loss
from procfeatures.chat.lost_content import check_reasoning_shown, render_whole, shows
from procfeatures.chat.media import place_media
from procfeatures.chat.messages import REASONING, TEXT_BESIDE_CALLS, Message, parsed, read_tools, text_of
from procfeatures.chat.sentinels import places
from procfeatures.chat.template import PROMPTED, UNPROMPTED, Conversation, Template
from procfeatures.chat.template_probe import common_length
from procfeatures.chat.tool_calls import calls_in_answer
from procfeatures.errors import BadInput, ProcFeaturesError
from procfeatures.modalities.base import ColumnMapping
from procfeatures.modalities.ignored import or_ignore
from procfeatures.processor import Processor, special_token_affixes

_MESSAGES_AS_JSON = re.compile(r'\s*\[\s*\{\s*"(role|content)"\s*:.*"(role|content)"\s*:.*\]\s*$', re.DOTALL)
# The keys of messages, blocks and tool calls that only describe them.
_NOT_TEXT = ("role", "from", "type", "id", "cache_control")


@dataclass(frozen=True)
class RenderedText:
    text: str
    #: The spans that carry loss. None if the whole text does, or if no labels are wanted.
    spans: list[Span] | None
    #: The conversation behind the text, which may differ from the template's own text for it. A plain text has None
    #: here, and the row's other inputs in `others`.
    conversation: Conversation | None = None
    others: dict[str, object] = field(default_factory=dict)
    #: The control tokens that `sanitize_control_tokens` encodes as text.
    sanitized: list[Span] = field(default_factory=list)


class Renderer:
    """Turns a row into texts. `is_rendered` says that plain texts already have their special tokens."""

    def __init__(
        self,
        template: Template,
        mapping: ColumnMapping,
        features: Features,
        labels: str | None,
        is_rendered: bool,
        ignored: Collection[str],
    ) -> None:
        processor = template.processor
        self.template = template
        self.labels = labels
        self.is_rendered = is_rendered
        self.is_chat = uses_template(mapping, features)
        self._format = format_of(mapping)
        self._ignored = ignored
        (self._system,) = mapping.get("system", ("system",))
        self._tools = mapping.get("tools", ("tools",))[0]
        self._checked = {argument: column for argument, (column, *_) in mapping.items() if argument.startswith(CHECKED)}
        self.splitter = AnswerSplitter(template)
        self._control_tokens = ControlTokens(template)
        tokenizer: Any = processor.tokenizer
        before, after = special_token_affixes(tokenizer)
        self._affixes = [("".join(tokenizer.convert_ids_to_tokens(ids))) for ids in (before, after)]
        self._eos: str | None = None
        #: Whether the tokenizer's own call ends a text with the EOS token.
        self.tokenizer_ends_text = False
        if self.is_chat:
            self.template.check_exists(next(iter(mapping.values()))[0])
        elif labels or is_dialogue(mapping):
            self._eos = _eos(processor)
            adds = processor.kwargs["text"].get("add_special_tokens", True) and not is_rendered
            self.tokenizer_ends_text = adds and after[-1:] == [tokenizer.eos_token_id]

    def __call__(self, row: dict[str, Any]) -> list[RenderedText]:
        """One text, or several for a conversation whose answers cannot all be learnt from one."""
        checked = {column: row.pop(argument) for argument, column in self._checked.items()}
        if not self.is_chat:
            return _having(checked, [self._render_text(row)])
        assert self._format is not None
        own = self._pop_own(row)
        # A question whose answer is blank is a prompt, unless there is something to learn.
        is_unanswered = not self.labels and own.get("output") == "" and not own.get(REASONING)
        dialogue = (Question() if is_unanswered else self._format).to_messages(own, self.template)
        return _having(checked, self._render_dialogue(dialogue, row))

    def pair(self, row: dict[str, Any]) -> list[RenderedText]:
        """The texts of the two sides of a preference pair."""
        checked = {column: row.pop(argument) for argument, column in self._checked.items()}
        own = self._pop_own(row)
        if not self.is_chat:
            return _having(checked, [self._render_text({**row, **side}) for side in preferences.split_texts(own)])
        sides = [self._render_dialogue(dialogue, dict(row)) for dialogue in preferences.split_messages(own)]
        if any(len(texts) > 1 for texts in sides):
            raise BadInput(
                "the two sides differ in several answers, and the chat template rewrites earlier answers, so one text "
                "cannot hold a side. Keep only the first answer in which they differ"
            )
        return _having(checked, [text for (text,) in sides])

    def generation_prompt(self, text: RenderedText) -> str:
        """What the template wrote after the last message of a prompt. Empty if the text is not a prompt."""
        conversation = text.conversation
        if conversation is None or self.labels or not self._setting(conversation.variables, "add_generation_prompt"):
            return ""
        end = places(self.template, conversation).ends.get(len(conversation.messages) - 1)
        if end is None:
            end = common_length(
                self.template.render(conversation.messages, {**conversation.variables, **UNPROMPTED}), text.text
            )
        return text.text[end:]

    def before_last_question(self, text: RenderedText) -> str:
        """The text of a prompt up to its last message, if it has earlier answers."""
        conversation = text.conversation
        if conversation is None or all(message["role"] != "assistant" for message in conversation.messages):
            return ""
        return text.text[: places(self.template, conversation).starts.get(len(conversation.messages) - 1, 0)]

    def _pop_own(self, row: dict[str, Any]) -> dict[str, Any]:
        assert self._format is not None
        own = {name: row.pop(name, None) for name in (*self._format.columns, *self._format.optional_columns)}
        tools = read_tools(row.get("tools"), self._tools) if self.is_chat and "messages" not in own else None
        for name in ("output", "completion", *SIDES):
            if tools and isinstance(own.get(name), str) and (calls := calls_in_answer(own[name], tools)):
                own[name] = [{"role": "assistant", "content": "", "tool_calls": calls}]
        return own

    def _setting(self, variables: Mapping[str, object], name: str) -> object:
        return variables.get(name, self.template.processor.chat_kwargs.get(name))

    def _render_text(self, row: dict[str, Any]) -> RenderedText:
        for name in (*COMPANIONS, *OPTIONAL, LOSS_FLAGS):
            row.pop(name, None)  # `Inputs` has checked that they are empty.
        prompt = row.pop("prompt", "")
        if _MESSAGES_AS_JSON.match(prompt):
            raise BadInput(
                "expected a text or messages, found messages as JSON text. Parse them with Dataset.map first"
            )
        text = prompt + (row.pop("text") if "text" in row else row.pop("completion"))
        if self.is_rendered:
            start = "" if text.startswith(self._affixes[0]) else self._affixes[0]
            end = "" if text.rstrip().endswith(self._affixes[1]) else self._affixes[1]
            prompt = start + prompt
            text = start + text + end
        if self._eos is not None:
            text = self._with_one_eos(text, self._eos)
        return RenderedText(text, [(len(prompt), len(text))] if self.labels not in (None, "all") else None, others=row)

    def _with_one_eos(self, text: str, eos: str) -> str:
        while text.rstrip().endswith(eos):
            text = text.rstrip().removesuffix(eos)
        return text if self.tokenizer_ends_text else text + eos

    def _render_dialogue(self, dialogue: Dialogue, row: dict[str, Any]) -> list[RenderedText]:
        messages = self._with_system(dialogue.messages, row.pop("system", None))
        if TEXT_BESIDE_CALLS in self._ignored:
            messages = [{**each, "content": ""} if "tool_calls" in each else each for each in messages]
        messages, reasoning = self.splitter.form.apply(messages, keep=REASONING not in self._ignored)
        messages = self.template.adapt_content(messages)
        place_media(messages, row)
        self._control_tokens.check(messages)
        variables = self._variables(row)
        start = None if dialogue.completion_length is None else len(messages) - dialogue.completion_length
        is_answered = messages[-1]["role"] == "assistant"
        if not self.labels and not is_answered and all(self._setting(variables, name) is None for name in PROMPTED):
            variables["add_generation_prompt"] = True

        answers = answers_with_loss(messages, self.labels, start) if self.labels else []
        # The template may rewrite the messages before `history`, as it will in generation. The rest must be whole.
        if self.labels in ("assistant", "completion") or not (self.labels or is_answered):
            history = len(messages)
        else:
            history = start or 0
            answers = answers[-1:] if is_answered else []
        if any(index in answers or index >= history for index in reasoning):
            variables = self.splitter.form.switched_on(variables)
        conversation = render_whole(self.template, Conversation(messages, variables, "", reasoning), answers, history)
        if self.labels in ("assistant", "completion"):
            examples = self.splitter.split(conversation, answers)
            spans = self._control_tokens.sanitized_spans
            return [
                RenderedText(each.text, each.spans, each.conversation, {}, spans(each.conversation))
                for each in examples
            ]
        text = self.splitter.ending_as_generated(conversation) if answers else conversation.text
        check_reasoning_shown(text, reasoning, history)
        return [RenderedText(text, None, conversation)]

    def _with_system(self, messages: list[Message], stored: object) -> list[Message]:
        system = "\n\n".join(_texts_in(stored))
        if not system.strip():
            return messages
        if messages[0]["role"] != "system":
            return [{"role": "system", "content": system}, *messages]
        if system.strip() not in text_of(messages[0]):
            raise BadInput(
                f"the row has a system prompt, and its conversation starts with another. Keep one, "
                f"{or_ignore(self._system)}"
            )
        return messages

    def _variables(self, row: dict[str, Any]) -> dict[str, object]:
        row.pop(LOSS_FLAGS, None)
        own = parsed(row.pop("chat_template_kwargs", None), "chat_template_kwargs") or {}
        for name, value in own.items():
            if name in self.template.variables or name == "tools":
                row[name] = value
            elif value:
                raise BadInput(
                    f"chat_template_kwargs has {name!r}, which the chat template would ignore. Use a template that "
                    f"takes it, {or_ignore('chat_template_kwargs')}",
                    blames_option=True,
                )
        if "tools" in row:
            row["tools"] = read_tools(row["tools"], self._tools)
        if "documents" in row:
            row["documents"] = parsed(row["documents"], "documents")
        return {name: value for name, value in row.items() if value is not None}


def _texts_in(value: object) -> Iterator[str]:
    """The texts in a string, a number, blocks or messages."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from () if key in _NOT_TEXT else _texts_in(item)
    elif isinstance(value, list):
        for item in value:
            yield from _texts_in(item)
    elif value is not None:
        yield str(value)


def _having(checked: Mapping[str, object], texts: list[RenderedText]) -> list[RenderedText]:
    """Check that the texts have the content of the columns that no format has a place for."""
    for column, value in checked.items():
        for piece in _texts_in(value):
            if not any(shows(each.text, piece) for each in texts):
                raise BadInput(
                    f"it seems to be a part of the conversation, which lacks {piece!r:.60}. Put it into the "
                    f"messages or the prompt, {or_ignore(column)}",
                    column,
                    blames_option=True,
                )
    return texts


def _eos(processor: Processor) -> str:
    eos = getattr(processor.tokenizer, "eos_token", None)
    if eos is None:
        raise ProcFeaturesError(
            f"A language model's text ends in the EOS token, and {processor.name} has none. Set tokenizer.eos_token, "
            "or make the labels in a function=."
        )
    if processor.kwargs["text"].get(
        "split_special_tokens", getattr(processor.tokenizer, "split_special_tokens", False)
    ):
        raise ProcFeaturesError("split_special_tokens would split the EOS token that ends each text. Turn it off.")
    return eos
