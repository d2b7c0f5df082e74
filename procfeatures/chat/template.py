"""Wraps a chat template: renders messages, and finds which variables and forms of content it takes."""

from __future__ import annotations

import re
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from procfeatures.chat.messages import Message, is_blocks, texts_of
from procfeatures.chat.switches import Switches
from procfeatures.compat import hf_processor
from procfeatures.errors import BadInput, ProcFeaturesError
from procfeatures.modalities.ignored import or_ignore
from procfeatures.processor import Processor

# Only letters and digits, so that no template escapes it. Real text is unlikely to contain it.
_SENTINEL = "zq7Xv{}k"
# Names that transformers fills in itself.
_SUPPLIED = re.compile(r"messages|add_generation_prompt|raise_exception|strftime_now|\w+_tokens?")

#: The variables that ask for a generation prompt, and those that ask for none, whatever `processor_kwargs` says.
PROMPTED = {"add_generation_prompt": True, "continue_final_message": False}
UNPROMPTED = {**PROMPTED, "add_generation_prompt": False}


def sentinel(label: object) -> str:
    return _SENTINEL.format(label)


@dataclass(frozen=True)
class Conversation:
    """One row, in the form that its template takes."""

    messages: list[Message]
    #: The other arguments of the template, such as `tools`.
    variables: Mapping[str, object]
    text: str = ""
    #: The reasoning of each answer that has any, by its index in `messages`.
    reasoning: Mapping[int, str] = field(default_factory=dict)

    def texts(self, index: int) -> list[str]:
        """The texts of a message, without any reasoning at their start."""
        texts = texts_of(self.messages[index])
        return [text.rpartition("</think>")[2] for text in texts] if index in self.reasoning else texts


class Template:
    def __init__(self, processor: Processor) -> None:
        self.processor = processor
        #: The outlines of conversations of which the template was seen to leave nothing out. See `lost_content.py`.
        self.whole_outlines: set[Hashable] = set()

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

    @cached_property
    def switches(self) -> Switches:
        return Switches(self.sources)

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

    def prompt(self, messages: list[Message], variables: Mapping[str, object]) -> str:
        """The text from which a model generates the next answer."""
        return self.render(messages, {**variables, **PROMPTED})

    def attempt(self, messages: list[Message], variables: Mapping[str, object]) -> str | None:
        """The text, or None if the template raises."""
        try:
            return self.render(messages, variables)
        except Exception:
            return None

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
    def renders_system(self) -> bool:
        """Whether a system message is rendered both in a prompt and in a whole conversation."""
        roles = {"system": sentinel(0), "user": "a", "assistant": "b"}
        messages = self.adapt_content([{"role": role, "content": text} for role, text in roles.items()])
        return all(sentinel(0) in str(self.attempt(each, {})) for each in (messages[:2], messages))

    def _renders_as_text(self, content: object) -> bool:
        """Whether the template renders content of this form as its text, and not as a printed list or dict."""
        for roles in (("user", "assistant"), ("user",)):
            text = self.attempt([{"role": role, "content": content} for role in roles], {})
            if text is not None:
                return sentinel(0) in text and f"{sentinel(0)}'" not in text and f'{sentinel(0)}"}}' not in text
        return False


def _content(message: Message, as_blocks: bool, takes_blocks: bool) -> Message:
    content = message.get("content")
    if isinstance(content, str) and as_blocks:
        return {"content": [{"type": "text", "text": content}]}
    if takes_blocks or not isinstance(content, list) or not is_blocks(content):
        return {}
    if others := [block["type"] for block in content if block["type"] != "text"]:
        raise BadInput(
            f"the chat template takes only text, and a message has a block of type {others[0]!r}. Convert it, "
            f"{or_ignore(others[0])}",
            blames_option=True,
        )
    return {"content": "".join(block["text"] for block in content)}
