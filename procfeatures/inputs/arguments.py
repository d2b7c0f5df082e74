"""Reading columns in the form that the processor expects."""

from collections.abc import Callable, Sequence
from typing import Any

import pyarrow as pa
from datasets import Features

from procfeatures.compat.hf_dataset import Feature
from procfeatures.errors import BadInput, ProcFeaturesError, cause, is_row_fault
from procfeatures.inputs import dialogues
from procfeatures.inputs.chat import Chat, without_nulls
from procfeatures.inputs.images import Maps
from procfeatures.inputs.modality import Modality, decoded
from procfeatures.inputs.processor import TEXT_ARGUMENTS, Processor
from procfeatures.inputs.template import Template
from procfeatures.inputs.text import Text
from procfeatures.inputs.wiring import MAPS, MEDIA, Wiring

#: Inputs that may be absent from a row, or make no difference to it.
OPTIONAL = ("video_metadata",)


class Inputs:
    """The input columns of one split. Without `check_text`, text columns are read as they are, whatever they hold."""

    def __init__(self, features: Features, processor: Processor, wiring: Wiring, check_text: bool = True) -> None:
        self.features, self.wiring = features, wiring
        self.template = Template(processor)
        self.media = {kind: MEDIA[kind](processor) for kind in MEDIA if kind in processor.parts}
        # With a placeholder in the text for each picture or clip, the processor itself notices a missing one.
        self._placeholders = (
            processor.multimodal
            and ("text" in wiring or dialogues.is_dialogue(wiring))
            and any(getattr(processor.original, f"{name}_token", None) for name in ("image", "audio", "video"))
        )
        self.modalities: dict[str, Modality] = {}
        for argument, columns in wiring.items():
            for column in columns:
                if column not in features:
                    raise ProcFeaturesError(
                        f"There is no column {column!r} for the input {argument!r}. The columns are {list(features)}."
                    )
                if (modality := self._modality(argument, features[column], processor, check_text)) is not None:
                    modality.check(column, features[column])
                    self.modalities[column] = modality

    def _modality(self, argument: str, feature: Feature, processor: Processor, check_text: bool) -> Modality | None:
        if argument == "messages" or (argument in ("prompt", "completion") and Chat.holds(feature)):
            return Chat(processor, self.media, self.template)
        if argument in (*TEXT_ARGUMENTS, *dialogues.REQUIRED):
            return Text(processor) if check_text else None
        return Maps(processor) if argument in MAPS else self.media.get(argument.removesuffix("_target"))

    @property
    def columns(self) -> list[str]:
        return [column for columns in self.wiring.values() for column in columns]

    def read(self, table: pa.Table, column: str, quickly: bool = False) -> list:
        """One column, prepared if it is an input. A row of several pictures or clips is a list."""
        feature, modality = self.features[column], self.modalities.get(column)
        try:
            if modality is None:
                return decoded(table[column], feature)
            load = modality.load_quickly if quickly else modality.load
            return [self._load(modality, load, cell, feature) for cell in modality.cells(table[column], feature)]
        except Exception as error:
            if not is_row_fault(error):
                raise
            raise BadInput(cause(error), column) from error

    def arguments(self, table: pa.Table) -> dict[str, list]:
        """For each argument of the processor, its value for each row."""
        arguments = {}
        for argument, columns in self.wiring.items():
            values = [self.read(table, column, quickly=True) for column in columns]
            if self._is_optional(argument):
                values = [[without_nulls(value, self.features[columns[0]]) for value in values[0]]]
            elif argument not in MEDIA and any(value is None for value in values[0]):
                raise BadInput("expected a value, found None", columns[0])
            rows = zip(*values, strict=True)
            arguments[argument] = values[0] if len(values) == 1 else [_flat(row) for row in rows]
        return arguments

    def _is_optional(self, argument: str) -> bool:
        is_for_template = dialogues.is_dialogue(self.wiring) and argument not in (*dialogues.REQUIRED, *MEDIA)
        return is_for_template or argument in OPTIONAL

    def _load(self, modality: Modality, load: Callable[[object, Feature], object], cell: Any, feature: Any) -> object:
        many = modality.is_many(feature)
        if cell is None and (many or (self._placeholders and modality in self.media.values())):
            return []
        if cell is None or (many and any(item is None for item in cell)):
            raise BadInput("expected a value, found None")
        return [load(item, feature.feature) for item in cell] if many else load(cell, feature)


def _flat(values: Sequence[object]) -> list[object]:
    return [item for value in values for item in (value if isinstance(value, list) else [value])]
