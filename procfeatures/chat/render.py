"""Renders the columns of one row to the text that a language model reads, with the spans that carry loss."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import Any

from datasets import Features

from procfeatures.chat.assistant_spans import TurnFinder
from procfeatures.chat.formats import COMPANIONS, format_of, is_dialogue, uses_template
from procfeatures.chat.loss_mask import Span
from procfeatures.chat.media import place_media
from procfeatures.chat.messages import Message, parsed, read_tools
from procfeatures.chat.template import Conversation, Template
from procfeatures.errors import BadInput, ProcFeaturesError
from procfeatures.modalities.base import ColumnMapping
from procfeatures.processor import Processor, special_token_affixes

_MESSAGES_AS_JSON = re.compile(r'\s*\[\s*\{\s*"(role|content)"\s*:.*"(role|content)"\s*:.*\]\s*$', re.DOTALL)


@dataclass(frozen=True)
class RenderedText:
    text: str
    #: The spans that carry loss. None if the whole text does, or if no labels are wanted.
    spans: list[Span] | None
    #: The conversation that was rendered. A plain text has None here, and the row's other inputs in `others`.
    conversation: Conversation | None = None
    others: dict[str, object] = field(default_factory=dict)


class Renderer:
    """Turns a row into a `RenderedText`. `is_rendered` says that plain texts already have their special tokens."""

    def __init__(
        self, template: Template, mapping: ColumnMapping, features: Features, labels: str | None, is_rendered: bool
    ) -> None:
        processor = template.processor
        self.template = template
        self.labels = labels
        self.is_rendered = is_rendered
        self.is_chat = uses_template(mapping, features)
        self._format = format_of(mapping)
        self._turns = TurnFinder(self.template)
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
            if stray := mapping.keys() & set(COMPANIONS):
                raise ProcFeaturesError(f"The input {min(stray)!r} goes only with messages, and these are plain texts.")

    def __call__(self, row: dict[str, Any]) -> RenderedText:
        return self._render_conversation(row) if self.is_chat else self._render_text(row)

    def _render_text(self, row: dict[str, Any]) -> RenderedText:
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

    def _render_conversation(self, row: dict[str, Any]) -> RenderedText:
        messages, completion_start = self._messages(row)
        place_media(messages, row)
        conversation = self.template.prepare(messages, self._variables(row))
        if self.labels in (None, "all"):
            return RenderedText(conversation.text, None, conversation)
        # In OpenAI's format, a weight of 0 excludes an answer from the loss.
        turns = [turn for turn in self._turns(conversation) if messages[turn.message].get("weight") != 0]
        if self.labels == "completion":
            first = max((turn.message for turn in turns), default=0) if completion_start is None else completion_start
            turns = [turn for turn in turns if turn.message >= first]
        return RenderedText(conversation.text, [(turn.start, turn.stop) for turn in turns], conversation)

    def _messages(self, row: dict[str, Any]) -> tuple[list[Message], int | None]:
        """Pop the messages from `row`. Also return the index at which its completion starts, if it has one."""
        assert self._format is not None
        own = {name: row.pop(name, None) for name in (*self._format.columns, *self._format.optional_columns)}
        messages, completion_length = self._format.to_messages(own, self.template)
        system = row.pop("system", None)
        if system and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": system}, *messages]
        start = None if completion_length is None else len(messages) - completion_length
        return self.template.adapt_content(messages), start

    def _variables(self, row: dict[str, Any]) -> dict[str, object]:
        own = parsed(row.pop("chat_template_kwargs", None), "chat_template_kwargs") or {}
        for name, value in own.items():
            if name in self.template.variables or name == "tools":
                row[name] = value
            elif value:
                raise BadInput(
                    f"chat_template_kwargs has {name!r}, which the chat template would ignore. Use a template that "
                    "takes it, or leave that column out of inputs=",
                    blames_option=True,
                )
        if "tools" in row:
            row["tools"] = read_tools(row["tools"])
        if "documents" in row:
            row["documents"] = parsed(row["documents"], "documents")
        return {name: value for name, value in row.items() if value is not None}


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
