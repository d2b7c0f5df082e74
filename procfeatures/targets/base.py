"""`Target`: labels for parts of an input, such as boxes on an image, from the source column to the batch."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, Protocol

import numpy as np
import torch
from datasets import Features

from procfeatures.columns.vectors import Vectors
from procfeatures.compat.hf_dataset import Feature
from procfeatures.compat.hf_processor import SubProcessor
from procfeatures.compat.hf_stream import Row
from procfeatures.modalities.base import ColumnMapping, Modality, ReadOptions
from procfeatures.modalities.files import FileReader
from procfeatures.modalities.image_geometry import ImageGeometry, Size
from procfeatures.options import Options
from procfeatures.processor import Processor

#: What a model's boxes are fractions of: the image itself, or the padded canvas that it lies on.
BoxReference = Literal["image", "canvas"]


@dataclass(frozen=True)
class Search:
    """What a target may look at to find its column."""

    features: Features
    processor: Processor
    options: Options
    #: Gives some columns of a few rows of the split, undecoded.
    sample: Callable[[list[str]], list[Row]]

    @property
    def files(self) -> FileReader:
        return FileReader(self.options.storage_options or {})


@dataclass(frozen=True)
class TargetSettings:
    """What the image processor and the model expect of targets."""

    image_processor: SubProcessor | None
    box_reference: BoxReference
    #: The class that carries no loss in a segmentation map.
    ignore_index: int
    has_model: bool


@dataclass(frozen=True)
class BatchImages:
    """The images of a batch, before they are padded to one size."""

    #: None if the rows have no images, or no image processor was given.
    sizes: list[Size] | None
    #: For each image, a mask that is 0 on the padding stored with it. Empty if the rows have no such masks.
    pixel_masks: list[np.ndarray]

    @property
    def padded_size(self) -> Size:
        assert self.sizes is not None
        return largest(self.sizes)


@dataclass
class Overlay:
    """What `show` draws on an image."""

    #: A class, and two corners as fractions of the image.
    boxes: list[tuple[int, np.ndarray]] = field(default_factory=list)
    #: A class, and a boolean mask that covers the whole image at any resolution.
    regions: list[tuple[int, np.ndarray]] = field(default_factory=list)
    #: Points, each as x and y in fractions of the image.
    points: list[np.ndarray] = field(default_factory=list)
    depth: np.ndarray | None = None


class Findings(Protocol):
    """Where `Target.check` reports."""

    def add_problem(self, path: str, rows: np.ndarray, what: str, fix: str) -> None:
        """Report a problem in some rows. `what` completes the sentence "Column 'x' has ..."."""

    def add_classes(self, path: str, labels: Vectors, ignored: int) -> None:
        """Count the classes. Report classes that the model does not have, and rows without any class."""


class Target:
    """One kind of target.

    A subclass defines the steps that apply to it, holds no state, and is listed in `registry.py`.
    """

    #: The processor's arguments that take this target. A column named after one of them is always read.
    arguments: ClassVar[tuple[str, ...]] = ()
    #: The usual names of its source column. Such a column is not taken for the image.
    names: ClassVar[tuple[str, ...]] = ()
    #: Whether `detect` runs on each split. Otherwise the first split decides.
    is_found_per_split: ClassVar[bool] = False
    #: Whether it moves with its image under `augment=`.
    lies_on_image: ClassVar[bool] = True
    #: False if no processor takes `arguments`. They are then keys of `inputs=` all the same, and go to `add_outputs`.
    goes_to_processor: ClassVar[bool] = True

    # Mapping. A `row` has one prepared value for each of the processor's arguments.

    def detect(self, mapping: ColumnMapping, search: Search) -> ColumnMapping:
        """`mapping` with this target's column added, if the dataset has one."""
        return mapping

    def is_used(self, mapping: ColumnMapping, features: Features, processor: Processor, reading: ReadOptions) -> bool:
        """Whether the rows of a split have this target."""
        return not mapping.keys().isdisjoint(self.arguments)

    def loader(self, processor: Processor, reading: ReadOptions) -> Modality | None:
        """The `Modality` that converts the column's values for the processor. None passes them on unchanged."""
        return None

    def extra_columns(self, features: Features) -> list[str]:
        """Other columns that `validate` reads."""
        return []

    def validate(self, row: Row, extras: Row, mapping: ColumnMapping, reading: ReadOptions) -> None:
        """Raise `BadInput` if the target does not fit the rest of its row. It may complete the row from `extras`."""

    def image_options(self, row: Row) -> dict[str, object]:
        """Options that the image processor needs for this row."""
        return {}

    def add_outputs(self, outputs: Row, row: Row, geometry: ImageGeometry) -> None:
        """Add to the processor's outputs for one row, or correct them."""

    def notes(self, mapping: ColumnMapping, features: Features, processor: Processor) -> list[str]:
        """Lines about this target for the printed plan."""
        return []

    # Augmenting.

    def augment_options(self, processor: Processor) -> dict[str, object]:
        """Options that the image processor needs for what `from_tv_tensors` returns."""
        return {}

    def to_tv_tensors(self, row: Row, size: Size, processor: Processor) -> dict[str, torch.Tensor]:
        """The tensors that the `augment=` transform gets along with an image of this size."""
        raise NotImplementedError

    def from_tv_tensors(self, result: Mapping[str, Any], row: Row, size: Size) -> Row:
        """The processor's arguments for this target, from the transform's result, whose image has this size.

        `row` already has what the targets before this one in `TARGETS` have returned.
        """
        raise NotImplementedError

    # Batches, `check` and `show`. Here `name` is a column of the processor's outputs.

    def owns(self, name: str, feature: Feature, has_images: bool, has_tokens: bool) -> bool:
        """Whether a numeric column of a processed dataset holds this target."""
        return False

    def collate(
        self, name: str, rows: Sequence, dtype: np.dtype, images: BatchImages, settings: TargetSettings
    ) -> object:
        """The column's value in a batch. It must cover the same pixels after the images are padded."""
        raise NotImplementedError

    def check(self, path: str, values: Vectors, settings: TargetSettings, findings: Findings) -> None:
        """Report on the values under `path`, which is the column or one of its fields."""

    def overlay(self, name: str, row: Row, size: Size, settings: TargetSettings) -> Overlay:
        """What to draw on the row's image, which has this size."""
        return Overlay()


def largest(sizes: Sequence[Size]) -> Size:
    return tuple(np.max(sizes, axis=0).tolist())
