"""`ChatColumns`: what the features and a few rows of a dataset say about its conversations."""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from datasets import Audio, Features, Image, Video

from procfeatures.chat.messages import holds_messages, is_conversation, is_json, read_messages
from procfeatures.chat.template import Template
from procfeatures.columns.features import LISTS, innermost, is_string
from procfeatures.compat.hf_stream import Row
from procfeatures.errors import BadInput


@dataclass(frozen=True)
class ChatColumns:
    features: Features
    template: Template
    #: The option `labels=`.
    labels: str | None
    #: Gives some columns of a few rows, undecoded.
    sample: Callable[[list[str]], list[Row]]

    @cached_property
    def conversations(self) -> list[str]:
        """The columns that hold messages, apart from a system prompt that is stored as one."""
        return [
            name
            for name, feature in self.features.items()
            if name != "system"
            if holds_messages(feature) or (is_json(feature) and any(map(is_conversation, self.values(name))))
        ]

    def holds_text(self, name: str) -> bool:
        return name in self.conversations or is_string(self.features.get(name))

    def ends_with_question(self, name: str) -> bool:
        """Whether no sampled conversation in a column ends with an answer."""
        for value in self.values(name):
            try:
                if read_messages(value)[-1]["role"] == "assistant":
                    return False
            except BadInput:
                continue
        return True

    def values(self, name: str) -> list[Any]:
        """A column's sampled values, with any JSON text parsed."""
        feature = self.features[name]
        if isinstance(innermost(feature), (Image, Audio, Video)):
            return []
        values = [from_json(row[name]) for row in self.sample([name]) if row[name] is not None]
        return [list(map(from_json, value)) for value in values] if isinstance(feature, LISTS) else values


def from_json(value: object) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value
