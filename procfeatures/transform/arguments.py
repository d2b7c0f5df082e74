"""`Inputs`: reads a split's columns, and converts them to the processor's arguments."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

import pyarrow as pa
from datasets import Features

from procfeatures.chat import formats
from procfeatures.chat.find_columns import CHECKED
from procfeatures.chat.loss_mask import LOSS_FLAGS
from procfeatures.chat.media import ChatModality, without_nulls
from procfeatures.chat.template import Template
from procfeatures.columns.features import is_string
from procfeatures.compat.hf_dataset import Feature
from procfeatures.errors import BadInput, BadRows, ProcFeaturesError, cause, for_each_row, is_row_fault
from procfeatures.modalities import segments
from procfeatures.modalities.audio import AudioModality
from procfeatures.modalities.base import ColumnMapping, Modality, ReadOptions, decoded
from procfeatures.modalities.ctc_text import CTCTextModality, is_ctc_tokenizer
from procfeatures.modalities.decoded import DecodedModality, is_decoded
from procfeatures.modalities.ignored import without_fields
from procfeatures.modalities.registry import MEDIA
from procfeatures.modalities.text import TextModality
from procfeatures.modalities.unusable import UnusableModality
from procfeatures.modalities.video import VideoModality, holds_video
from procfeatures.processor import TEXT_ARGUMENTS, Processor
from procfeatures.targets.registry import TARGETS
from procfeatures.transform.examples import Examples

R = TypeVar("R")

#: Inputs that may be absent from a row, or make no difference to it.
OPTIONAL = ("video_metadata",)


class Inputs:
    """The input columns of one split."""

    def __init__(self, features: Features, processor: Processor, mapping: ColumnMapping, reading: ReadOptions) -> None:
        self.features = features
        self.processor = processor
        #: The columns that say which part of a recording a row means. The processor does not get them.
        self.segment_columns = {name: mapping[name][0] for name in segments.ARGUMENTS if name in mapping}
        if mapping.keys().isdisjoint(["audio", "videos"]) and not processor.takes_frames:
            self.segment_columns = {}  # They are variables of a chat template.
        self.mapping = {name: columns for name, columns in mapping.items() if name not in self.segment_columns}
        self.reading = reading
        self.template = Template(processor)
        self.media = {kind: MEDIA[kind](processor, reading) for kind in MEDIA if kind in processor.parts}
        self.targets = [target for target in TARGETS if target.is_used(mapping, features, processor, reading)]
        #: Whether a row may have no media. If the text has a placeholder for each image, audio clip or video, the
        #: processor itself notices a missing one.
        self.may_lack_media = (
            processor.multimodal
            and ("text" in mapping or formats.is_dialogue(mapping))
            and any(getattr(processor.original, f"{name}_token", None) for name in ("image", "audio", "video"))
        )
        self.modalities: dict[str, Modality] = {}
        for argument, columns in mapping.items():
            for column in columns:
                if column not in features:
                    raise ProcFeaturesError(
                        f"There is no column {column!r} for the input {argument!r}. The columns are {list(features)}."
                    )
                if (modality := self._modality(argument, column)) is not None:
                    modality.check(column, features[column])
                    self.modalities[column] = modality
        extras = [name for target in self.targets for name in target.extra_columns(features)]
        self._extras = [name for name in extras if name not in reading.ignored.columns]

    def _modality(self, argument: str, column: str) -> Modality | None:
        feature = self.features[column]
        if (advice := self._why_unusable(argument)) is not None:
            return UnusableModality(self.processor, self.reading, column, advice)
        if is_decoded(feature):
            return DecodedModality(self.processor, self.reading)
        if formats.takes_messages(argument, feature):
            return ChatModality(self.processor, self.reading, self.media, self.template, column)
        if argument in (*TEXT_ARGUMENTS, *formats.REQUIRED) and not self.reading.for_function:
            modality = CTCTextModality if is_ctc_tokenizer(self.processor.tokenizer) else TextModality
            return modality(self.processor, self.reading)
        for target in self.targets:
            if argument in target.arguments:
                return target.loader(self.processor, self.reading)
        if argument == "images" and holds_video(feature, self.processor) and not self.reading.for_function:
            return VideoModality(self.processor, self.reading, "images")
        return self.media.get(argument.removesuffix("_target"))

    def _why_unusable(self, argument: str) -> str | None:
        """Why a part of a conversation cannot reach the model, and what to do. None if it can."""
        if not formats.is_dialogue(self.mapping):
            return None
        if argument in MEDIA and argument not in self.media:
            return f"{self.processor.name} takes no {argument}. Use the processor of a model that does"
        if argument == LOSS_FLAGS:
            return 'it looks like loss flags, which are read only from messages. Give each answer a "weight" of 0 or 1'
        is_plain = not formats.uses_template(self.mapping, self.features)
        if is_plain and argument in (*formats.COMPANIONS, *formats.OPTIONAL):
            return "a prompt and a completion that are strings are joined without a chat template. Make them messages"
        return None

    @property
    def columns(self) -> list[str]:
        return [column for columns in self.mapping.values() for column in columns]

    @property
    def consumed(self) -> set[str]:
        """A string id stays, because the outputs hold only a number made of it."""
        numbers = [name for name in self._extras if self.reading.box_format and not is_string(self.features[name])]
        return {*self.columns, *numbers} - self.checked

    @property
    def checked(self) -> set[str]:
        """The columns that only repeat a part of the conversation. They stay in the result."""
        return {columns[0] for argument, columns in self.mapping.items() if argument.startswith(CHECKED)}

    @property
    def used(self) -> list[str]:
        """Each column that the arguments are made of."""
        return list(dict.fromkeys([*self.columns, *self._extras, *self.segment_columns.values()]))

    @property
    def recordings(self) -> list[str]:
        """The columns of audio and videos."""
        return [name for name, each in self.modalities.items() if isinstance(each, (AudioModality, VideoModality))]

    @property
    def draws_clips(self) -> bool:
        """Whether each read takes a random clip of a video."""
        videos = [each for each in self.modalities.values() if isinstance(each, VideoModality)]
        return self.reading.for_augment and any(each.sampler.takes_clips for each in videos)

    def read(self, table: pa.Table, column: str, quickly: bool = False) -> list:
        """Read one column, and convert it if it is an input. A row of several images or audio clips is a list."""
        cells = self._cells(table, column)
        return for_each_row(self._loader(column, quickly), cells, column) if column in self.modalities else cells

    def values(self, table: pa.Table) -> dict[str, list]:
        return {column: self.read(table, column, quickly=True) for column in self.used}

    def each_row(self, table: pa.Table, function: Callable[[dict[str, object]], R]) -> list[R]:
        """Call `function` on each row's arguments. Rows are decoded one at a time, which bounds the memory."""
        loaders = {column: self._loader(column, True) for column in self.used}

        def one(cells: tuple[object, ...]) -> R:
            pairs = zip(loaders.items(), cells, strict=True)
            values = {column: for_each_row(load, [cell], column) for (column, load), cell in pairs}
            return function({name: value for name, (value,) in self.arguments_of(values).items()})

        return for_each_row(one, zip(*(self._cells(table, column) for column in loaders), strict=True))

    def _cells(self, table: pa.Table | Examples, column: str) -> list:
        feature = self.features[column]
        modality = self.modalities.get(column)
        try:
            if isinstance(table, Examples):
                cells = table.cells(column, is_media=not isinstance(modality, (type(None), TextModality, ChatModality)))
            elif modality is None:
                cells = decoded(table[column], feature)
            else:
                cells = list(modality.cells(table[column], feature))
            cells = without_fields(cells, self.reading.ignored.inside(column))
            if self.segment_columns and column in self.recordings:
                given = {name: self._cells(table, name) for name in self.segment_columns.values()}
                are_lists = self.modalities[column].is_many(feature)
                return segments.with_segments(cells, self.segment_columns, given, are_lists)
            return cells
        except Exception as error:
            if not is_row_fault(error):
                raise
            raise BadInput(cause(error), column) from error

    def _loader(self, column: str, quickly: bool) -> Callable[[object], object]:
        if (modality := self.modalities.get(column)) is None:
            return lambda cell: cell
        return partial(self._load, modality, modality.load_quickly if quickly else modality.load, self.features[column])

    def arguments(self, table: pa.Table) -> dict[str, list]:
        """For each argument of the processor, its value for each row."""
        return self.arguments_of(self.values(table))

    def arguments_of(self, values: Mapping[str, list]) -> dict[str, list]:
        arguments = {}
        for argument, columns in self.mapping.items():
            own = [values[column] for column in columns]
            if self._is_optional(argument):
                own = [[without_nulls(value, self.features[name]) for value in values[name]] for name in columns]
            elif argument not in MEDIA and (nulls := [at for at, value in enumerate(own[0]) if value is None]):
                raise BadRows(dict.fromkeys(nulls, BadInput("expected a value, found None", columns[0])))
            arguments[argument] = own[0] if len(own) == 1 else [_flat(row) for row in zip(*own, strict=True)]
        if self.targets:
            for_each_row(partial(self._validate, arguments, values), range(len(values[self.columns[0]])))
        return arguments

    def _validate(self, arguments: Mapping[str, list], values: Mapping[str, list], number: int) -> None:
        row = {argument: each[number] for argument, each in arguments.items()}
        extras = {name: values[name][number] for name in self._extras}
        for target in self.targets:
            target.validate(row, extras, self.mapping, self.reading)

    def _is_optional(self, argument: str) -> bool:
        is_for_template = formats.is_dialogue(self.mapping) and argument not in (*formats.REQUIRED, *MEDIA)
        return is_for_template or argument in OPTIONAL

    def _load(self, modality: Modality, load: Callable[[object, Feature], object], feature: Any, cell: Any) -> object:
        many = modality.is_many(feature)
        if cell is None and (many or (self.may_lack_media and modality in self.media.values())):
            return []
        if cell is None or (many and any(item is None for item in cell)):
            raise BadInput("expected a value, found None")
        return [load(item, feature.feature) for item in cell] if many else load(cell, feature)


def _flat(values: Sequence[object]) -> list[object]:
    return [item for value in values for item in (value if isinstance(value, list) else [value])]
