"""`ChatColumns`: finds the columns of a dataset that make up a conversation, and those that go with it."""

from __future__ import annotations

import json
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from datasets import Audio, Features, Image, Video

from procfeatures.chat.formats import COMPANIONS, FORMATS, OPTIONAL, REQUIRED, ChatFormat, Choice, Messages, format_of
from procfeatures.chat.loss_mask import LOSS_FLAGS, is_column_of_flags
from procfeatures.chat.messages import REASONING, holds_messages, is_conversation, is_json, read_messages
from procfeatures.chat.template import Template
from procfeatures.columns.features import LISTS, innermost, is_string
from procfeatures.compat.hf_stream import Row
from procfeatures.errors import BadInput, ProcFeaturesError
from procfeatures.modalities.base import ColumnMapping

# The usual names of the columns of strings that go with a conversation, by the input that each is.
_NAMES = {
    "system": ("system", "system_prompt", "system_message", "system_instruction", "sys_prompt"),
    "input": ("input", "context"),
    REASONING: ("reasoning", "reasoning_content", "thinking", "thought", "chain_of_thought", "cot"),
}


@dataclass(frozen=True)
class ChatColumns:
    features: Features
    template: Template
    #: The option `labels=`.
    labels: str | None
    #: Gives some columns of a few rows, undecoded.
    sample: Callable[[list[str]], list[Row]]

    @property
    def arguments(self) -> set[str]:
        """Every key that `inputs=` may have for a conversation."""
        return {*REQUIRED, *OPTIONAL, *COMPANIONS, *self.template.variables}

    @cached_property
    def conversations(self) -> list[str]:
        """The columns that hold messages."""
        return [
            name
            for name, feature in self.features.items()
            if holds_messages(feature) or (is_json(feature) and any(map(is_conversation, self._values(name))))
        ]

    def holds_text(self, name: str) -> bool:
        return name in self.conversations or is_string(self.features.get(name))

    def ends_with_question(self, name: str) -> bool:
        """Whether no sampled conversation in a column ends with an answer."""
        for value in self._values(name):
            try:
                if read_messages(value)[-1]["role"] == "assistant":
                    return False
            except BadInput:
                continue
        return True

    def by_name(self) -> list[Choice]:
        """The choices if a column has a usual name for conversations, and otherwise none."""
        return self.choices() if Messages().matches(self) else []

    def choices(self) -> list[Choice]:
        """Every way of making a conversation of these columns."""
        found: list[Choice] = []
        for each in FORMATS:
            if not (found and each.is_fallback):
                found += each.matches(self)
        # Whole conversations may be the same data as a prompt and a completion beside them, or other data.
        if any("completion" in choice for choice in found):
            taken = {name for choice in found for name in choice.values()}
            found += [choice for choice in Messages().matches(self) if choice["messages"] not in taken]
        return found

    def check(self, arguments: Collection[str]) -> None:
        """Refuse an `inputs=` that mixes formats, or has half of one."""
        chosen = format_of(arguments)
        own = set() if chosen is None else {*chosen.columns, *chosen.optional_columns}
        given = set(REQUIRED) & set(arguments)
        if given and (given - own or "text" in arguments):
            forms = ", or ".join(dict.fromkeys(" and ".join(each.columns) for each in FORMATS))
            raise ProcFeaturesError(f"inputs= has {sorted(arguments)}. A dialogue is {forms}, and has no other text.")
        if stray := set(OPTIONAL) & set(arguments) - own - self.template.variables:
            name = min(stray)
            takers = [" and ".join(each.columns) for each in FORMATS if name in each.optional_columns]
            raise ProcFeaturesError(f"The input {name!r} goes only with {', or '.join(takers)}.")

    def with_companions(self, mapping: ColumnMapping) -> ColumnMapping:
        """Add the other columns that are part of the conversation, such as its tools and its system prompt."""
        chosen = format_of(mapping)
        assert chosen is not None
        taken = {name for columns in mapping.values() for name in columns}
        free = [name for name in self.features if name not in taken]
        found = self._companions(chosen, free)
        if chosen.uses_template({**found, **mapping}, self.features):
            variables = filter(self.template.takes_from_a_column, free)
            found.update({name: (name,) for name in variables if name not in (*REQUIRED, "text", *found)})
        return {**mapping, **{argument: columns for argument, columns in found.items() if argument not in mapping}}

    def _companions(self, chosen: ChatFormat, free: list[str]) -> ColumnMapping:
        found: ColumnMapping = {name: (name,) for name in ("history", "chat_template_kwargs") if name in free}
        for argument, names in _NAMES.items():
            if columns := [name for name in names if name in free and is_string(self.features[name])]:
                found[argument] = (columns[0],)
        tools = tuple(name for name in free if name == "tools" or self._holds_tools(name))
        flags = tuple(name for name in free if self.labels and is_column_of_flags(name, self.features[name]))
        found.update({"tools": tools, LOSS_FLAGS: flags})
        wanted = (*COMPANIONS, *chosen.optional_columns, LOSS_FLAGS)
        return {name: columns for name, columns in found.items() if columns and name in wanted}

    def _holds_tools(self, name: str) -> bool:
        """Whether a column holds the schemas of tools. If its sampled rows are empty, its name decides."""
        item = innermost(self.features[name])
        if not (is_string(item) or is_json(item) or isinstance(item, dict)):
            return False
        values = [value for value in self._values(name) if value]
        return all(map(_is_tools, values)) if values else name == "functions"

    def _values(self, name: str) -> list[Any]:
        """A column's sampled values, with any JSON text parsed."""
        feature = self.features[name]
        if isinstance(innermost(feature), (Image, Audio, Video)):
            return []
        values = [_from_json(row[name]) for row in self.sample([name]) if row[name] is not None]
        return [list(map(_from_json, value)) for value in values] if isinstance(feature, LISTS) else values


def _from_json(value: object) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def _is_tools(value: object) -> bool:
    """A schema has a description or typed parameters, which tells it from a call of the tool."""
    for tool in value if isinstance(value, list) else [value]:
        function = (tool.get("function") or tool) if isinstance(tool, dict) else None
        if not isinstance(function, dict) or "name" not in function:
            return False
        parameters = _from_json(function.get("parameters") or function.get("input_schema"))
        is_typed = isinstance(parameters, dict) and "properties" in parameters
        if not is_typed and not {"description", "parameters"} <= function.keys():
            return False
    return True
