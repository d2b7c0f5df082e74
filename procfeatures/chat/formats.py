"""`ChatFormat`: the layouts of columns in which conversations are stored, and how each becomes messages."""

from __future__ import annotations

from collections.abc import Collection
from typing import ClassVar, NamedTuple

from datasets import Features

from procfeatures.chat.columns import ChatColumns
from procfeatures.chat.media import ChatModality
from procfeatures.chat.messages import REASONING, Message, parsed, read_messages, text_of
from procfeatures.chat.template import Template
from procfeatures.columns.features import is_string
from procfeatures.columns.roles import is_labels
from procfeatures.compat.hf_dataset import Feature
from procfeatures.compat.hf_stream import Row
from procfeatures.errors import BadInput
from procfeatures.modalities.base import ColumnMapping
from procfeatures.modalities.registry import MEDIA
from procfeatures.modalities.text import is_metadata

#: One candidate column mapping: a column for each input.
Choice = dict[str, str]

#: The inputs that may go with a conversation in any format.
COMPANIONS = ("system", "tools", "documents", "chat_template_kwargs")
#: The two answers of a preference pair.
SIDES = ("chosen", "rejected")

_QUESTIONS = ("instruction", "question", "query", "problem", "prompt", "input")
_ANSWERS = ("output", "response", "answer", "solution", "completion")
# The usual names of each side. The last that a dataset has is read.
_SIDE_NAMES = {
    side: [*(f"{word}_{answer}" for word in (other, side) for answer in _ANSWERS), side]
    for side, other in zip(SIDES, ("preferred", "non_preferred"), strict=True)
}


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


class Preferences(ChatFormat):
    """Two answers to one prompt. `chat/preferences.py` splits such a row into two of `PromptCompletion`."""

    columns = SIDES
    optional_columns = ("prompt", "instruction", "input", "history")
    message_columns = (*SIDES, "prompt")

    def matches(self, found: ChatColumns) -> list[Choice]:
        sides = {side: name for side, names in _SIDE_NAMES.items() for name in names if found.holds_text(name)}
        if len(sides) < len(SIDES):
            return []
        # A column of whole conversations beside the pairs is the data for supervised training.
        has_whole = any(not found.ends_with_question(each["messages"]) for each in Messages().matches(found))
        if has_whole and found.labels != "completion":
            return []
        prompts = [name for name in found.conversations if name not in (*sides.values(), "history")]
        prompts = [name for name in prompts if found.ends_with_question(name)]
        prompts += [name for name in _QUESTIONS if found.holds_text(name)]
        if not prompts:
            return [sides]
        # A question is a turn of a conversation, as it is beside one answer. A prompt is the start of a text.
        is_question = prompts[0] != "prompt" and prompts[0] not in found.conversations and found.template.sources
        return [{"instruction" if is_question else "prompt": prompts[0], **sides}]

    def uses_template(self, mapping: ColumnMapping, features: Features) -> bool:
        """Strings are concatenated without a chat template, unless the row has something that only it can place."""
        texts = [mapping[name][0] for name in self.message_columns if name in mapping]
        has_more = not mapping.keys().isdisjoint((*COMPANIONS, *MEDIA, "instruction", "input", "history"))
        return has_more or not all(is_string(features.get(column)) for column in texts)


class Messages(ChatFormat):
    """One column of whole conversations, under one of the usual names."""

    columns = ("messages",)
    message_columns = columns
    is_fallback = True

    def matches(self, found: ChatColumns) -> list[Choice]:
        return [{"messages": name} for name in ChatModality.names if name in found.features]

    def to_messages(self, row: Row, template: Template) -> Dialogue:
        return Dialogue(row["messages"])


class MessagesUnderAnyName(Messages):
    def matches(self, found: ChatColumns) -> list[Choice]:
        has_newer_turn = any(is_string(found.features.get(name)) for name in _QUESTIONS)
        return [{"messages": name} for name in found.conversations if name != "history" or not has_newer_turn]


class PromptCompletion(ChatFormat):
    """A prompt and a completion, each a string or a list of messages."""

    columns = ("prompt", "completion")
    optional_columns = ("history", REASONING)
    message_columns = columns

    def matches(self, found: ChatColumns) -> list[Choice]:
        if all(name in found.features for name in self.columns):
            has_messages = any(name in found.conversations for name in self.columns)
            return [{name: name for name in self.columns}] if found.labels or has_messages else []
        if not found.labels or Preferences().matches(found):
            return []
        # Conversations that stop at a question have their answers in another column.
        prompts = [name for name in found.conversations if name != "history" and found.ends_with_question(name)]
        answers = [name for name in _ANSWERS if found.holds_text(name)]
        if answers:
            return [{"prompt": prompt, "completion": answer} for prompt in prompts for answer in answers]
        others = [name for name in found.features if is_string(found.features[name]) and not is_metadata(name)]
        others = [name for name in others if name not in (*_QUESTIONS, *COMPANIONS)]
        if not others or found.labels != "completion":
            return []
        pairs = [{"prompt": prompt, "completion": answer} for prompt in prompts for answer in others]
        return [*pairs, *({"messages": prompt} for prompt in prompts)]

    def to_messages(self, row: Row, template: Template) -> Dialogue:
        prompt = [*read_history(row["history"]), *as_messages(row["prompt"], "user")]
        prompt, completion = without_repeat(prompt, as_messages(row["completion"], "assistant"))
        return Dialogue(_with_reasoning([*prompt, *completion], row[REASONING]), len(completion))

    def uses_template(self, mapping: ColumnMapping, features: Features) -> bool:
        """If both are strings, they are concatenated without a chat template."""
        return not all(is_string(features.get(mapping[name][0])) for name in self.columns)


class QuestionAnswer(ChatFormat):
    """A question and its answer as two strings, as in Alpaca. `history` holds the earlier turns."""

    columns = ("instruction", "output")
    optional_columns = ("input", "history", REASONING)
    is_fallback = True

    def matches(self, found: ChatColumns) -> list[Choice]:
        question = next((name for name in _QUESTIONS if is_string(found.features.get(name))), None)
        answers = [name for name in _ANSWERS if is_string(found.features.get(name))]
        if question == "instruction" and "output" in answers:
            answers = ["output"]
        if question is None or not (found.labels or found.template.sources):
            return []
        if found.template.sources:
            return [{"instruction": question, "output": answer} for answer in answers]
        return [{"prompt": question, "completion": answer} for answer in answers]

    def to_messages(self, row: Row, template: Template) -> Dialogue:
        messages = [*Question().to_messages(row, template).messages, *as_messages(row["output"], "assistant")]
        return Dialogue(_with_reasoning(messages, row[REASONING]))


class Question(ChatFormat):
    """A question whose answer is to be generated."""

    columns = ("instruction",)
    optional_columns = ("input", "history")
    is_fallback = True

    def matches(self, found: ChatColumns) -> list[Choice]:
        """With a class to predict, the question is a text to classify. A "prompt" is a plain text, too."""
        if found.labels or not found.template.sources or any(map(is_labels, found.features)):
            return []
        names = [name for name in _QUESTIONS if name != "prompt" and is_string(found.features.get(name))]
        return [{"instruction": name} for name in names[:1]]

    def to_messages(self, row: Row, template: Template) -> Dialogue:
        question = as_messages(join_input(row["instruction"], row["input"]), "user")
        return Dialogue([*read_history(row["history"]), *question])


FORMATS: tuple[ChatFormat, ...] = (
    Preferences(),
    PromptCompletion(),
    Messages(),
    MessagesUnderAnyName(),
    QuestionAnswer(),
    Question(),
)

#: The inputs that any of the formats requires.
REQUIRED = tuple(dict.fromkeys(name for each in FORMATS for name in each.columns))
#: The optional inputs of any of the formats.
OPTIONAL = tuple(dict.fromkeys(name for each in FORMATS for name in each.optional_columns if name not in REQUIRED))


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


def as_messages(value: str | list[Message], role: str) -> list[Message]:
    return [{"role": role, "content": value}] if isinstance(value, str) else value


def join_input(question: str | None, more: str | list[str] | None) -> str:
    return "\n\n".join(part for part in (question, *(more if isinstance(more, list) else [more])) if part)


def read_history(value: object) -> list[Message]:
    """Earlier turns, which are stored as messages or as pairs of a question and its answer."""
    turns = parsed(value, "history", "history") or []
    if turns and isinstance(turns[0], dict):
        return read_messages(turns)
    if not all(isinstance(turn, list) and len(turn) == 2 for turn in turns):
        raise BadInput(f"expected the history as messages or as [question, answer] pairs, found {turns!r:.80}")
    roles = "user", "assistant"
    return [{"role": role, "content": text} for turn in turns for role, text in zip(roles, turn, strict=True)]


def without_repeat(prompt: list[Message], completion: list[Message]) -> tuple[list[Message], list[Message]]:
    """Preference data often repeats the prompt, or its question, in the completion. Keep only the completion's."""
    system = [message for message in prompt[:1] if message["role"] == "system"]
    wanted = list(map(_gist, prompt[len(system) :]))
    found = list(map(_gist, completion))
    starts = [at for at in range(len(found) - len(wanted)) if found[at : at + len(wanted)] == wanted]
    if not wanted or not starts:
        return prompt, completion
    stop = starts[0] + len(wanted)
    missing = [message for message in system if _gist(message) not in found]
    return [*missing, *completion[:stop]], completion[stop:]


def _gist(message: Message) -> tuple[str, str]:
    return message["role"], text_of(message).strip()


def _with_reasoning(messages: list[Message], reasoning: str | None) -> list[Message]:
    """Give a column of reasoning to the last answer, unless that has it already."""
    last = messages[-1]
    if not reasoning or reasoning.strip() in text_of(last) + last.get(REASONING, ""):
        return messages
    return [*messages[:-1], {**last, REASONING: join_input(reasoning, last.get(REASONING))}]
