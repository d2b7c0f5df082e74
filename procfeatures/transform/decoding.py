"""The first half of an augmented run: every input is decoded and checked once."""

from __future__ import annotations

import pyarrow as pa

from procfeatures.columns.marks import LISTS
from procfeatures.columns.shapes import Axis
from procfeatures.inputs import decoded
from procfeatures.inputs.wiring import MAPS, MEDIA
from procfeatures.transform.base import Outputs
from procfeatures.transform.call import ProcessorCall


class DecodeCall(ProcessorCall):
    """It puts decoded pictures, clips and videos in place of their files. Without `keeps`, it only finds bad rows."""

    def __init__(self, call: ProcessorCall, keeps: bool) -> None:
        vars(self).update(vars(call), augmenter=None)
        self.keeps = keeps

    def __call__(self, table: pa.Table) -> Outputs:
        if not self.keeps:
            self.inputs.each_row(table, len)
            return Outputs({"is_good": (pa.repeat(True, len(table)), Axis(1, "bool"))}, read=set(table.column_names))
        outputs, values = Outputs({}), self.inputs.values(table)
        self.inputs.arguments_of(values)
        for argument, columns in self.inputs.wiring.items():
            for column in columns if argument in (*MEDIA, *MAPS) else ():
                feature, rows = self.inputs.features[column], values[column]
                many = isinstance(feature, LISTS) and self.inputs.modalities[column].is_many(feature)
                if self.inputs.may_lack_media and not many:
                    rows, many = [row if isinstance(row, list) else [row] for row in rows], True
                array, spec = decoded.encode(rows, argument, many)
                outputs.columns[column] = array, Axis(1, spec)
                outputs.read.add(column)
        return outputs

    def cache_key(self) -> list[object]:
        return ["decoded", self.keeps, *super().cache_key()]

    def ignored(self, table: pa.Table) -> set[str]:
        return set()
