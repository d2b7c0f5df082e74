"""Reading columns in the form that the processor expects."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

import pyarrow as pa
from datasets import Features, Value

from procfeatures.compat.hf_dataset import Feature
from procfeatures.errors import BadInput, BadRows, ProcFeaturesError, cause, for_each_row, is_row_fault
from procfeatures.inputs import agreement, dialogues
from procfeatures.inputs.access import Access
from procfeatures.inputs.audio import Audio
from procfeatures.inputs.chat import Chat, without_nulls
from procfeatures.inputs.decoded import Decoded, is_decoded
from procfeatures.inputs.maps import Maps
from procfeatures.inputs.modality import Modality, decoded
from procfeatures.inputs.objects import Objects, check_boxes
from procfeatures.inputs.processor import TEXT_ARGUMENTS, Processor
from procfeatures.inputs.template import Template
from procfeatures.inputs.text import Text
from procfeatures.inputs.transcripts import Transcripts, spells
from procfeatures.inputs.video import Videos
from procfeatures.inputs.wiring import MAPS, MEDIA, Wiring

R = TypeVar("R")

#: Inputs that may be absent from a row, or make no difference to it.
OPTIONAL = ("video_metadata",)
# Columns that say which picture some boxes were drawn on.
_BESIDE_BOXES = ("image_id", "width", "height")


@dataclass(frozen=True)
class Reading:
    """How the columns are read."""

    access: Access = field(default_factory=Access)
    box_format: str | None = None
    #: What the values go to before the processor. A function gets its texts as they are, whatever they hold.
    for_function: bool = False
    for_augment: bool = False
    #: Whether there is enough to read for a fast path that takes a moment to set up.
    is_large: bool = False


class Inputs:
    """The input columns of one split."""

    def __init__(self, features: Features, processor: Processor, wiring: Wiring, reading: Reading) -> None:
        self.features, self.processor, self.wiring, self.reading = features, processor, wiring, reading
        self.template = Template(processor)
        self.media = {kind: MEDIA[kind](processor, reading.access) for kind in MEDIA if kind in processor.parts}
        for medium in self.media.values():
            if isinstance(medium, Audio):
                medium.goes_straight_in = not (reading.for_function or reading.for_augment)
            elif isinstance(medium, Videos):
                medium.decodes, medium.for_function = reading.for_augment, reading.for_function
        #: With a placeholder in the text for each picture or clip, the processor itself notices a missing one.
        self.may_lack_media = (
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
                if (modality := self._modality(argument, features[column])) is not None:
                    modality.check(column, features[column])
                    self.modalities[column] = modality
        self._beside = [name for name in _BESIDE_BOXES if "annotations" in wiring and _fits(name, features.get(name))]

    def _modality(self, argument: str, feature: Feature) -> Modality | None:
        processor, access = self.processor, self.reading.access
        if is_decoded(feature):
            return Decoded(processor, access)
        if argument == "messages" or (argument in ("prompt", "completion") and Chat.holds(feature)):
            return Chat(processor, access, self.media, self.template)
        if argument in (*TEXT_ARGUMENTS, *dialogues.REQUIRED) and not self.reading.for_function:
            return Transcripts(processor, access) if spells(processor.tokenizer) else Text(processor, access)
        if argument == "annotations" and self.reading.box_format:
            return Objects(processor, access, self.reading.box_format)
        return Maps(processor, access) if argument in MAPS else self.media.get(argument.removesuffix("_target"))

    @property
    def columns(self) -> list[str]:
        return [column for columns in self.wiring.values() for column in columns]

    @property
    def consumed(self) -> set[str]:
        return {*self.columns, *(self._beside if self.reading.box_format else ())}

    @property
    def used(self) -> list[str]:
        """Each column that the arguments are made of."""
        return list(dict.fromkeys([*self.columns, *self._beside]))

    def read(self, table: pa.Table, column: str, quickly: bool = False) -> list:
        """One column, prepared if it is an input. A row of several pictures or clips is a list."""
        cells = self._cells(table, column)
        return for_each_row(self._loader(column, quickly), cells, column) if column in self.modalities else cells

    def values(self, table: pa.Table) -> dict[str, list]:
        return {column: self.read(table, column, quickly=True) for column in self.used}

    def each_row(self, table: pa.Table, function: Callable[[dict[str, object]], R]) -> list[R]:
        """`function` of each row's arguments. A row is decoded only when its turn comes, which bounds the memory."""
        loaders = {column: self._loader(column, True) for column in self.used}

        def one(cells: tuple[object, ...]) -> R:
            pairs = zip(loaders.items(), cells, strict=True)
            values = {column: for_each_row(load, [cell], column) for (column, load), cell in pairs}
            return function({name: value for name, (value,) in self.arguments_of(values).items()})

        return for_each_row(one, zip(*(self._cells(table, column) for column in loaders), strict=True))

    def _cells(self, table: pa.Table, column: str) -> list:
        feature, modality = self.features[column], self.modalities.get(column)
        try:
            return decoded(table[column], feature) if modality is None else list(modality.cells(table[column], feature))
        except Exception as error:
            if not is_row_fault(error):
                raise
            raise BadInput(cause(error), column) from error

    def _loader(self, column: str, quickly: bool) -> Callable[[object], object]:
        if (modality := self.modalities.get(column)) is None:
            return lambda cell: cell
        # A chat template takes videos only in the forms that `load` gives.
        quickly &= not (isinstance(modality, Videos) and dialogues.is_dialogue(self.wiring))
        return partial(self._load, modality, modality.load_quickly if quickly else modality.load, self.features[column])

    def arguments(self, table: pa.Table) -> dict[str, list]:
        """For each argument of the processor, its value for each row."""
        return self.arguments_of(self.values(table))

    def arguments_of(self, values: Mapping[str, list]) -> dict[str, list]:
        arguments = {}
        for argument, columns in self.wiring.items():
            first = values[columns[0]]
            if self._is_optional(argument):
                first = [without_nulls(value, self.features[columns[0]]) for value in first]
            elif argument not in MEDIA and (nulls := [at for at, value in enumerate(first) if value is None]):
                raise BadRows(dict.fromkeys(nulls, BadInput("expected a value, found None", columns[0])))
            rows = zip(*(values[column] for column in columns), strict=True)
            arguments[argument] = first if len(columns) == 1 else [_flat(row) for row in rows]
        for number, picture in enumerate(arguments.get("images", ())):
            if not isinstance(picture, list):
                self._check_labels(picture, arguments, number, {name: values[name][number] for name in self._beside})
        return arguments

    def _check_labels(self, picture: object, arguments: dict[str, list], number: int, beside: dict[str, Any]) -> None:
        for argument in MAPS:
            if argument in arguments and not isinstance(arguments[argument][number], list):
                agreement.check_map(picture, arguments[argument][number], self.wiring[argument][0])
        if "annotations" not in arguments:
            return
        (column,), annotation = self.wiring["annotations"], arguments["annotations"][number]
        agreement.check_stated_size(picture, beside, column)
        if self.reading.box_format:
            check_boxes(annotation, agreement.size_of(picture), self.reading.box_format, column)
            annotation["image_id"] = 0 if beside.get("image_id") is None else beside["image_id"]

    def _is_optional(self, argument: str) -> bool:
        is_for_template = dialogues.is_dialogue(self.wiring) and argument not in (*dialogues.REQUIRED, *MEDIA)
        return is_for_template or argument in OPTIONAL

    def _load(self, modality: Modality, load: Callable[[object, Feature], object], feature: Any, cell: Any) -> object:
        many = modality.is_many(feature)
        if cell is None and (many or (self.may_lack_media and modality in self.media.values())):
            return []
        if cell is None or (many and any(item is None for item in cell)):
            raise BadInput("expected a value, found None")
        return [load(item, feature.feature) for item in cell] if many else load(cell, feature)


def _fits(name: str, feature: Feature | None) -> bool:
    return isinstance(feature, Value) and ("int" in feature.dtype or (name != "image_id" and "float" in feature.dtype))


def _flat(values: Sequence[object]) -> list[object]:
    return [item for value in values for item in (value if isinstance(value, list) else [value])]
