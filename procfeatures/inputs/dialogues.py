"""Which columns hold a dialogue, and which go with it to the chat template."""

from collections.abc import Collection
from dataclasses import dataclass

from datasets import Features

from procfeatures.columns.marks import is_string
from procfeatures.errors import ProcFeaturesError
from procfeatures.inputs.chat import Chat
from procfeatures.inputs.template import Template

#: The inputs of which a dialogue is made, and those that may go with them.
REQUIRED = ("messages", "prompt", "completion", "instruction", "output")
OPTIONAL = ("input", "history", "system", "tools", "documents", "chat_template_kwargs")
_FORMS = ({"messages"}, {"prompt", "completion"}, {"instruction", "output"})


def is_dialogue(arguments: Collection[str]) -> bool:
    return not set(REQUIRED).isdisjoint(arguments)


@dataclass(frozen=True)
class Dialogues:
    features: Features
    template: Template
    #: The columns that hold lists of messages.
    conversations: Collection[str]
    #: The option `labels=`.
    labels: str | None

    @property
    def arguments(self) -> set[str]:
        return {*REQUIRED, *OPTIONAL, *self.template.variables}

    def named(self) -> list[dict[str, str]]:
        """The wirings that a column's name alone suggests."""
        return [self._with_companions({"messages": name}) for name in Chat.names if name in self.features]

    def choices(self) -> list[dict[str, str]]:
        """Every wiring that would make a dialogue of these columns."""
        found, pair = self.named(), {"prompt", "completion"}
        if not found and all(self._is_text(name) for name in ("chosen", "rejected")):
            raise _preferences("prompt" in self.features)
        if pair <= self.features.keys() and (self.labels or not pair.isdisjoint(self.conversations)):
            found.append(self._with_companions({name: name for name in sorted(pair, reverse=True)}))
        if not found:
            found = [self._with_companions({"messages": name}) for name in self.conversations]
        answers = [name for name in ("output", "response") if is_string(self.features.get(name))]
        if not found and "instruction" in self.features and answers and (self.labels or self.template.sources):
            extras = {"input": "input" if "input" in self.features else "context", "history": "history"}
            extras = {argument: name for argument, name in extras.items() if name in self.features}
            found = [self._with_companions({"instruction": "instruction", **extras, "output": answers[0]})]
        return found

    def check(self, arguments: Collection[str]) -> None:
        given = set(REQUIRED) & set(arguments)
        if given and (given not in _FORMS or "text" in arguments):
            raise ProcFeaturesError(
                f"inputs= has {sorted(arguments)}. A dialogue is messages, or prompt and completion, or instruction "
                "and output, and has no other text."
            )
        if "instruction" not in given and (stray := {"input", "history"} & set(arguments) - self.template.variables):
            raise ProcFeaturesError(f"The input {min(stray)!r} goes only with instruction and output.")

    def _is_text(self, name: str) -> bool:
        return name in self.conversations or is_string(self.features.get(name))

    def _with_companions(self, wiring: dict[str, str]) -> dict[str, str]:
        columns = list(wiring.values())
        if "prompt" in wiring and set(columns).isdisjoint(self.conversations):
            return wiring  # plain text
        names = ["tools", "chat_template_kwargs"]
        if is_string(self.features.get("system")):
            names.append("system")
        names += [name for name in self.features if name not in columns and self.template.takes_from_a_column(name)]
        return {**wiring, **{name: name for name in names if name in self.features and name not in (*REQUIRED, "text")}}


def _preferences(has_prompt: bool) -> ProcFeaturesError:
    inputs = '{"prompt": "prompt", "completion": side}' if has_prompt else "side"
    return ProcFeaturesError(
        "The columns 'chosen' and 'rejected' hold two texts in each row, and one call reads one. Name it in inputs=. "
        'For both, loop over side in ("chosen", "rejected"):\n'
        f'    ds = map_with_processor(ds, processor, inputs={inputs}, prefix=side + "_", remove_columns=[])'
    )
