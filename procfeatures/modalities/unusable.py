"""A column of content that the call cannot give to the model, such as images beside the text of a tokenizer."""

from collections.abc import Iterator

import pyarrow as pa

from procfeatures.compat.hf_dataset import Feature
from procfeatures.errors import BadInput
from procfeatures.modalities.base import Modality, ReadOptions
from procfeatures.modalities.ignored import or_ignore
from procfeatures.processor import Processor


class UnusableModality(Modality):
    """Refuses each row that has anything in the column. `advice` says why, and what would make it usable."""

    reads_files = False

    def __init__(self, processor: Processor, reading: ReadOptions, column: str, advice: str) -> None:
        super().__init__(processor, reading)
        self.column = column
        self.advice = advice

    def cells(self, column: pa.ChunkedArray, feature: Feature) -> Iterator[object]:
        return (cell or [] for cell in column.to_pylist())

    def is_many(self, feature: Feature) -> bool:
        return False

    def load(self, value: object, feature: Feature | None) -> list:
        if isinstance(value, (list, str)) and value in ([], "[]", ""):
            return []
        raise BadInput(f"it cannot be used: {self.advice}, {or_ignore(self.column)}", blames_option=True)
