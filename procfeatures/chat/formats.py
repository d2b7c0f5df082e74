"""`ChatFormat`: the layouts of columns in which conversations are stored, and how each becomes messages."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from datasets import Features

from procfeatures.chat.media import ChatModality
from procfeatures.chat.messages import Message
from procfeatures.chat.template import Template
from procfeatures.columns.features import is_string
from procfeatures.compat.hf_dataset import Feature
from procfeatures.compat.hf_stream import Row
from procfeatures.errors import ProcFeaturesError
from procfeatures.modalities.base import ColumnMapping

#: One candidate column mapping: a column for each input.
Choice = dict[str, str]


class Dialogue(NamedTuple):
    messages: list[Message]
    #: How many messages at the end are the completion. None if the format does not say.
    completion_length: int | None = None


class ChatFormat:
    """A subclass defines `columns`, `matches` and `to_messages`, and is listed in `FORMATS`."""

    #: The keys of `inputs=` that this format requires, and the optional ones.
    columns: ClassVar[tuple[str, ...]]
    optional_columns: ClassVar[tuple[str, ...]] = ()
    #: The keys that may hold lists of messages. The others hold text.
    message_columns: ClassVar[tuple[str, ...]] = ()
    #: Whether this format is tried only if no earlier one matches.
    is_fallback: ClassVar[bool] = False

    def matches(self, found: ChatColumns) -> list[Choice]:
        """Each way in which a dataset's columns have this format."""
        raise NotImplementedError

    def to_messages(self, row: Row, template: Template) -> Dialogue:
        """`row` has a value for each of the format's columns. An optional one may be None."""
        raise NotImplementedError

    def uses_template(self, mapping: ColumnMapping, features: Features) -> bool:
        return True


class Messages(ChatFormat):
    """One column of whole conversations, under one of the usual names."""

    columns = ("messages",)
    message_columns = columns

    def matches(self, found: ChatColumns) -> list[Choice]:
        return [{"messages": name} for name in ChatModality.names if name in found.features]

    def to_messages(self, row: Row, template: Template) -> Dialogue:
        return Dialogue(row["messages"])


class MessagesUnderAnyName(Messages):
    is_fallback = True

    def matches(self, found: ChatColumns) -> list[Choice]:
        return [{"messages": name} for name in found.conversations]


class PromptCompletion(ChatFormat):
    """A prompt and a completion, each a string or a list of messages."""

    columns = ("prompt", "completion")
    message_columns = columns

    def matches(self, found: ChatColumns) -> list[Choice]:
        has_both = all(name in found.features for name in self.columns)
        has_messages = any(name in found.conversations for name in self.columns)
        return [{name: name for name in self.columns}] if has_both and (found.labels or has_messages) else []

    def to_messages(self, row: Row, template: Template) -> Dialogue:
        prompt = template.adapt_content(_as_messages(row["prompt"], "user"))
        completion = _as_messages(row["completion"], "assistant")
        if completion[: len(prompt)] == prompt:  # Preference data often repeats the prompt.
            completion = completion[len(prompt) :]
        return Dialogue([*prompt, *completion], len(completion))

    def uses_template(self, mapping: ColumnMapping, features: Features) -> bool:
        """If both are strings, they are concatenated without a chat template."""
        return not all(is_string(features.get(mapping[name][0])) for name in self.columns)


class Alpaca(ChatFormat):
    """An instruction and its output. The optional `history` holds earlier pairs of a question and its answer."""

    columns = ("instruction", "output")
    optional_columns = ("input", "history")
    is_fallback = True

    def matches(self, found: ChatColumns) -> list[Choice]:
        features = found.features
        answers = [name for name in ("output", "response") if is_string(features.get(name))]
        if "instruction" not in features or not answers or not (found.labels or found.template.sources):
            return []
        extras = {"input": "input" if "input" in features else "context", "history": "history"}
        extras = {argument: name for argument, name in extras.items() if name in features}
        return [{"instruction": "instruction", **extras, "output": answers[0]}]

    def to_messages(self, row: Row, template: Template) -> Dialogue:
        question = "\n\n".join(part for part in (row["instruction"], row["input"]) if part)
        messages = []
        for asked, answer in [*(row["history"] or ()), (question, row["output"])]:
            messages += [{"role": "user", "content": asked}, {"role": "assistant", "content": answer}]
        return Dialogue(messages)


FORMATS: tuple[ChatFormat, ...] = (Messages(), PromptCompletion(), MessagesUnderAnyName(), Alpaca())

#: The inputs that any of the formats requires.
REQUIRED = tuple(dict.fromkeys(name for each in FORMATS for name in each.columns))
#: The inputs that may go with a conversation in any format.
COMPANIONS = ("system", "tools", "documents", "chat_template_kwargs")


def format_of(arguments: Collection[str]) -> ChatFormat | None:
    return next((each for each in FORMATS if all(name in arguments for name in each.columns)), None)


def is_dialogue(arguments: Collection[str]) -> bool:
    return not set(REQUIRED).isdisjoint(arguments)


def uses_template(mapping: ColumnMapping, features: Features) -> bool:
    found = format_of(mapping)
    return found is not None and found.uses_template(mapping, features)


def takes_messages(argument: str, feature: Feature) -> bool:
    """Whether a column that is given as this input is read as lists of messages."""
    may_take = any(argument in each.message_columns for each in FORMATS)
    return argument == "messages" or (may_take and ChatModality.holds(feature))


@dataclass(frozen=True)
class ChatColumns:
    """Finds and validates the columns of a dataset that make up a conversation."""

    features: Features
    template: Template
    #: The columns that hold lists of messages.
    conversations: Collection[str]
    #: The option `labels=`.
    labels: str | None

    @property
    def arguments(self) -> set[str]:
        """Every key that `inputs=` may have for a conversation."""
        optional = [name for each in FORMATS for name in each.optional_columns]
        return {*REQUIRED, *optional, *COMPANIONS, *self.template.variables}

    def by_name(self) -> list[Choice]:
        """The choices that a column's name alone suggests."""
        return list(map(self._with_companions, Messages().matches(self)))

    def choices(self) -> list[Choice]:
        """Every way of making a conversation of these columns."""
        if not self.by_name() and all(self._is_text(name) for name in ("chosen", "rejected")):
            raise _preference_pairs_error("prompt" in self.features)
        found: list[Choice] = []
        for each in FORMATS:
            if not (found and each.is_fallback):
                found += each.matches(self)
        return list(map(self._with_companions, found))

    def check(self, arguments: Collection[str]) -> None:
        """Refuse an `inputs=` that mixes formats, or has half of one."""
        chosen = format_of(arguments)
        given = set(REQUIRED) & set(arguments)
        if given and (chosen is None or given != set(chosen.columns) or "text" in arguments):
            forms = ", or ".join(dict.fromkeys(" and ".join(each.columns) for each in FORMATS))
            raise ProcFeaturesError(f"inputs= has {sorted(arguments)}. A dialogue is {forms}, and has no other text.")
        for each in FORMATS:
            stray = set(each.optional_columns) & set(arguments) - self.template.variables
            if stray and each is not chosen:
                raise ProcFeaturesError(f"The input {min(stray)!r} goes only with {' and '.join(each.columns)}.")

    def _is_text(self, name: str) -> bool:
        return name in self.conversations or is_string(self.features.get(name))

    def _with_companions(self, choice: Choice) -> Choice:
        if not uses_template({argument: (column,) for argument, column in choice.items()}, self.features):
            return choice
        names = ["tools", "chat_template_kwargs"]
        if is_string(self.features.get("system")):
            names.append("system")
        others = [name for name in self.features if name not in choice.values()]
        names += filter(self.template.takes_from_a_column, others)
        companions = [name for name in names if name in self.features and name not in (*REQUIRED, "text")]
        return {**choice, **{name: name for name in companions}}


def _as_messages(value: str | list[Message], role: str) -> list[Message]:
    return [{"role": role, "content": value}] if isinstance(value, str) else value


def _preference_pairs_error(has_prompt: bool) -> ProcFeaturesError:
    inputs = '{"prompt": "prompt", "completion": side}' if has_prompt else "side"
    return ProcFeaturesError(
        "The columns 'chosen' and 'rejected' hold two texts in each row, and one call reads one. Name it in inputs=. "
        'For both, loop over side in ("chosen", "rejected"):\n'
        f'    ds = map_with_processor(ds, processor, inputs={inputs}, prefix=side + "_", remove_columns=[])'
    )
