"""The first half of an augmented run: every input is decoded and checked once."""

from __future__ import annotations

import pyarrow as pa

from procfeatures.columns.features import LISTS
from procfeatures.columns.shapes import Axis
from procfeatures.modalities import decoded
from procfeatures.modalities.registry import MEDIA
from procfeatures.transform.base import Outputs
from procfeatures.transform.processor_call import ProcessorCall


class DecodeCall(ProcessorCall):
    """Replaces image, audio and video files with their decoded values. If `keeps` is False, it only finds bad rows."""

    def __init__(self, call: ProcessorCall, keeps: bool) -> None:
        vars(self).update(vars(call), augmenter=None)
        self.keeps = keeps

    def __call__(self, table: pa.Table) -> Outputs:
        if not self.keeps:
            self.inputs.each_row(table, len)
            return Outputs({"is_good": (pa.repeat(True, len(table)), Axis(1, "bool"))}, read=set(table.column_names))
        outputs = Outputs({})
        values = self.inputs.values(table)
        self.inputs.arguments_of(values)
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

    def _is_decoded(self, argument: str) -> bool:
        """Whether an argument is stored decoded: all media are, and so are targets that are read from files."""
        if not any(argument in target.arguments for target in self.inputs.targets):
            return argument in MEDIA
        loader = self.inputs.modalities.get(self.inputs.mapping[argument][0])
        return loader is not None and loader.reads_files

    def cache_key(self) -> list[object]:
        return ["decoded", self.keeps, *super().cache_key()]

    def ignored_inputs(self, table: pa.Table) -> set[str]:
        return set()
