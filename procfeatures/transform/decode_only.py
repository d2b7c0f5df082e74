"""The first half of an augmented run: every input is decoded and checked once."""

from __future__ import annotations

from typing import Any

import pyarrow as pa
from datasets import Image

from procfeatures.columns.features import LISTS
from procfeatures.columns.shapes import Axis
from procfeatures.compat.hf_stream import Row
from procfeatures.modalities import decoded
from procfeatures.modalities.audio import AudioModality
from procfeatures.modalities.registry import MEDIA
from procfeatures.transform.augment import DRAWS_WHEN_MAPPING
from procfeatures.transform.base import Outputs
from procfeatures.transform.processor_call import ProcessorCall

#: The output that says whether a row's audio is too long for the processor, unless the transform shortens it.
IS_LONG = "is long for the processor"


class DecodeCall(ProcessorCall):
    """Replaces image, audio and video files with their decoded values. If `keeps` is False, it only finds bad rows."""

    def __init__(self, call: ProcessorCall, keeps: bool) -> None:
        vars(self).update(vars(call), augmenter=None)
        self.keeps = keeps

    def __call__(self, table: pa.Table) -> Outputs:
        if not self.keeps:
            are_long = self.inputs.each_row(table, lambda row: self._is_long(row.get("audio")))
            return Outputs({IS_LONG: (pa.array(are_long), Axis(1, "bool"))}, read=set(table.column_names))
        values = self.inputs.values(table)
        clips = self.inputs.arguments_of(values).get("audio", [None] * len(table))
        outputs = Outputs({IS_LONG: (pa.array(map(self._is_long, clips)), Axis(1, "bool"))})
        for argument, columns in self.inputs.mapping.items():
            if not self._is_decoded(argument):
                continue
            for column in columns:
                feature = self.inputs.features[column]
                rows = values[column]
                many = isinstance(feature, LISTS) and self.inputs.modalities[column].is_many(feature)
                if self.inputs.may_lack_media and not many:
                    rows = [row if isinstance(row, list) else [row] for row in rows]
                    many = True
                array, spec = decoded.encode(rows, argument, many)
                outputs.columns[column] = array, Axis(1, spec)
                outputs.read.add(column)
        return outputs

    def _is_long(self, audio: Any) -> bool:
        modality = self.inputs.media.get("audio")
        if audio is None or not isinstance(modality, AudioModality):
            return False
        return any(modality.is_cut(clip.shape[-1]) for clip in (audio if isinstance(audio, list) else [audio]))

    def _is_decoded(self, argument: str) -> bool:
        """Whether an argument is stored decoded: all media are, and so are the targets that are images."""
        if not any(argument in target.arguments for target in self.inputs.targets):
            return argument in MEDIA
        loader = self.inputs.modalities.get(self.inputs.mapping[argument][0])
        return loader is not None and loader.feature_type is Image

    def cache_key(self) -> list[object]:
        return ["decoded", self.keeps, *super().cache_key()]

    def ignored_inputs(self, table: pa.Table) -> set[str]:
        return set()


class LongAudioCall(ProcessorCall):
    """Finds the rows whose audio is still too long for the processor after the transform. It has no real outputs."""

    def __init__(self, call: ProcessorCall) -> None:
        vars(self).update(vars(call))

    def __call__(self, table: pa.Table) -> Outputs:
        self.inputs.each_row(table, self._check)
        return Outputs({IS_LONG: (pa.repeat(False, len(table)), Axis(1, "bool"))}, read=set(table.column_names))

    def _check(self, row: Row) -> None:
        assert self.augmenter is not None
        audio = row["audio"]
        self.augmenter.audio(audio if isinstance(audio, list) else [audio], DRAWS_WHEN_MAPPING)
