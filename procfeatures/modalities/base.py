"""The `Modality` base class, which text, images, audio and video each implement, and the options for reading."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

import pyarrow as pa
from datasets import ClassLabel, Features, Value

from procfeatures.columns.features import LISTS, innermost
from procfeatures.columns.views import tensor_leaf, viewer
from procfeatures.compat.hf_dataset import Feature
from procfeatures.fastpath.registry import FastPaths
from procfeatures.modalities.files import FileReader
from procfeatures.modalities.ignored import Ignored
from procfeatures.processor import Processor

#: The columns for each argument of the processor. Several columns give a row several images or audio clips.
ColumnMapping = dict[str, tuple[str, ...]]
#: What the sampled segmentation maps hold: classes, of which 255 is the ignore index; only 0 and 255; or no proof.
MaskValues = Literal["classes", "binary", "unknown"]


@dataclass(frozen=True)
class ReadOptions:
    """How the columns of one split are read."""

    files: FileReader = field(default_factory=FileReader)
    box_format: str | None = None
    ignored: Ignored = field(default_factory=Ignored)
    #: Whether values go to `function=` or `augment=` before the processor. A function gets its texts unchecked.
    for_function: bool = False
    for_augment: bool = False
    mask_values: MaskValues = "classes"
    fast_paths: FastPaths = field(default_factory=FastPaths)


class Modality:
    """Recognises the columns of one kind of input, and puts their values in the form that the processor expects."""

    #: The usual names of such a column.
    names: ClassVar[tuple[str, ...]] = ()
    #: A column with this feature type is of this kind, whatever its name.
    feature_type: ClassVar[type | tuple[()]] = ()
    #: Whether the strings in such a column name files.
    reads_files = True

    def __init__(self, processor: Processor, reading: ReadOptions) -> None:
        self.processor = processor
        self.reading = reading
        self.files = reading.files

    @classmethod
    def holds(cls, feature: Feature) -> bool:
        return isinstance(innermost(feature), cls.feature_type)

    def check(self, column: str, feature: Feature) -> None:
        """Refuse a column of which no row could be used."""

    def is_many(self, feature: Feature) -> bool:
        """Whether each row of such a column is a list of inputs."""
        return isinstance(feature, LISTS) and tensor_leaf(feature) is None

    def load(self, value: Any, feature: Feature | None) -> object:
        """Convert one value from `cells`, which is never None, to the form that the processor expects."""
        raise NotImplementedError

    def load_quickly(self, value: Any, feature: Feature | None) -> object:
        """Like `load`, when only the processor sees the result. It may be in any form that gives the same outputs."""
        return self.load(value, feature)

    def cells(self, column: pa.ChunkedArray, feature: Feature) -> Iterator[object]:
        """A column's values, undecoded, with numbers as read-only arrays."""
        for chunk in column.chunks:
            if isinstance(feature, self.feature_type):
                yield from chunk.to_pylist()
            else:
                yield from map(viewer(chunk, feature), range(len(chunk)))

    def samples(self) -> list:
        """Made-up inputs of different sizes, from which `Collator` learns how the processor forms a batch."""
        return []


def decoded(column: pa.ChunkedArray, feature: Feature) -> list:
    """A column's values as an unformatted `Dataset` gives them."""
    if isinstance(innermost(feature), (Value, ClassLabel)):
        return column.to_pylist()
    return Features({"_": feature}).decode_column(column.to_pylist(), "_")
