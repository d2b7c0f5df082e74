"""What the transform of `augment=` has done to an image, so that the processor does not do it again."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from enum import Enum
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch

from procfeatures.compat import hf_processor, timm_processor
from procfeatures.errors import SchemaError, logger
from procfeatures.modalities.image_geometry import ImageGeometry, Size
from procfeatures.processor import Processor

_RESIZING = ("do_resize", "do_center_crop")
_RESCALING = ("do_rescale",)
# The last three are ViViT's and EfficientNet's own ways to shift and scale the values.
_NORMALISING = ("do_normalize", "offset", "rescale_offset", "include_top")
_SQUARES = 8  # along each side of the test image
_TOLERANCE = 0.1  # of the distance from black to white


class Scale(Enum):
    """The scale of an image's values."""

    BYTES = "from 0 to 255"
    UNIT = "from 0 to 1"
    NORMALISED = "normalised"


class Done(NamedTuple):
    has_final_size: bool = False
    scale: Scale = Scale.BYTES


class RemainingSteps:
    """Learns about one transform and one processor on the first rows. All threads share one instance."""

    def __init__(self, processor: Processor, kind: str) -> None:
        self.processor = processor
        self.kind = kind
        self._geometry = ImageGeometry(processor, kind)
        #: The scale of the transform's floats. None until it has returned some.
        self._scale: Scale | None = None
        self._mismatch: str | None = None
        #: The first size that the transform returned and was not given.
        self._new_size: Size | None = None

    def __deepcopy__(self, memo: dict) -> RemainingSteps:
        return self

    def finish(
        self, pixels: torch.Tensor, given: torch.Tensor, trials: Callable[[torch.Tensor], Sequence[torch.Tensor]]
    ) -> tuple[torch.Tensor, Done]:
        """The transform's `pixels` as the processor is to get them, and which of its steps they have had.

        `trials` gives several of the transform's results for another image in place of `given`.
        """
        size = tuple(pixels.shape[-2:])
        if self._new_size is None and size != given.shape[-2:]:
            self._new_size = size
        has_final_size = size == self._geometry.final_size and self._changes_final_size
        if not pixels.is_floating_point():
            return pixels, Done(has_final_size)
        has_final_size |= size == self._geometry.final_size and self._resizes_with_pillow
        if self._scale is None:
            self._scale = self._find_scale(given, trials)
        if self._scale is Scale.NORMALISED:
            if self._resizes_with_pillow and not has_final_size:
                raise SchemaError(
                    f"augment= normalises images of {_text(size)}, and {self.processor.name} would resize them with "
                    "Pillow, which takes no such values. End the transform at the final size, or leave out normalising"
                )
            return pixels.float(), Done(has_final_size, Scale.NORMALISED)
        if given.is_floating_point():  # The processor's options already suit such values.
            return pixels, Done(has_final_size)
        if self._scale is Scale.UNIT and self._rescales_to_unit:
            return pixels.float(), Done(has_final_size, Scale.UNIT)
        in_bytes = pixels * 255 if self._scale is Scale.UNIT else pixels
        return in_bytes.round().clamp(0, 255).to(torch.uint8), Done(has_final_size)

    def processor_for(self, processor: Processor, done: Done) -> Processor:
        """`processor` without the steps that are done."""
        part = processor.parts[self.kind]
        is_normalised = done.scale is Scale.NORMALISED
        if timm_processor.is_timm(part):
            copied = copy.copy(processor)
            copied.original = timm_processor.without_steps(part, done.has_final_size, is_normalised)
            copied.parts = {self.kind: copied.original}
            return copied
        names = [
            *(_RESIZING if done.has_final_size else ()),
            *(_RESCALING if done.scale is not Scale.BYTES else ()),
            *(_NORMALISING if is_normalised else ()),
        ]
        accepted = processor.accepted(self.kind)
        return processor.with_options(self.kind, **{name: False for name in names if name in accepted})

    def notes(self) -> list[str]:
        notes = []
        size = self._new_size
        if size is not None and size == self._geometry.final_size:
            notes.append(f"augment= gives images of {_text(size)}, which are not resized or cropped again.")
        elif size is not None and (final := self._geometry.output_size(size)) not in (None, size):
            notes.append(f"augment= gives images such as {_text(size)}, which the processor makes {_text(final)}.")
        if self._scale in (Scale.UNIT, Scale.NORMALISED):
            notes.append(f"augment= gives floats that are {self._scale.value}, so the processor skips that step.")
        return notes if self._mismatch is None else [*notes, self._mismatch]

    @cached_property
    def _changes_final_size(self) -> bool:
        """Whether the processor would change an image that has the final size, and can be told not to."""
        assert self._geometry.final_size is not None
        image = _chessboard(self._geometry.final_size) * np.uint8(255)
        skipping = ImageGeometry(self.processor_for(self.processor, Done(has_final_size=True)), self.kind)
        usual = self._geometry.pixel_values(image)
        skipped = skipping.pixel_values(image)
        if usual is None or skipped is None:
            return False
        return usual.shape == skipped.shape and not np.array_equal(usual, skipped)

    @property
    def _resizes_with_pillow(self) -> bool:
        """Such a processor rounds floats to bytes even if the size stays the same."""
        is_pillow = hf_processor.image_backend(self.processor.parts[self.kind]) == "pil"
        return is_pillow and self.kind == "images" and bool(self.processor.setting(self.kind, "do_resize"))

    @property
    def _rescales_to_unit(self) -> bool:
        def setting(name: str) -> object:
            return self.processor.setting(self.kind, name)

        if timm_processor.is_timm(self.processor.parts[self.kind]) or not setting("do_rescale"):
            return True
        return setting("rescale_factor") == 1 / 255 and not setting("offset") and not setting("rescale_offset")

    def _find_scale(self, given: torch.Tensor, trials: Callable[[torch.Tensor], Sequence[torch.Tensor]]) -> Scale:
        """See what black and white become. A real image would not show it: a dark one is below 1 on any scale."""
        board = _chessboard(tuple(given.shape[-2:]))
        image = torch.from_numpy(board).expand(given.shape[-3:]).to(given.dtype)
        results = trials(image.clone() if given.is_floating_point() else image * 255)
        levels = np.array([_black_and_white(each.float().numpy()) for each in results if each.is_floating_point()])
        black, white = np.median(levels, axis=0) if len(levels) else (0, 1)
        if black > -0.3 and white > 16:
            return Scale.BYTES
        if black > -0.3 and white < 1.5:
            return Scale.UNIT
        usual = None if given.is_floating_point() else self._geometry.pixel_values(board * np.uint8(255))
        if usual is not None:
            self._compare_normalising((levels[:, 0].min(), levels[:, 1].max()), _black_and_white(usual))
        return Scale.NORMALISED

    def _compare_normalising(self, found: Sequence[float], usual: Sequence[float]) -> None:
        if np.abs(np.subtract(found, usual)).max() > _TOLERANCE * np.ptp(usual):
            self._mismatch = (
                f"augment= normalises pixels to about {found[0]:.1f} to {found[1]:.1f}, and the processor, which "
                f"prepares the other splits, to {usual[0]:.1f} to {usual[1]:.1f}. Give both the same mean and std."
            )
            logger.warning(self._mismatch)


def _chessboard(size: Size) -> np.ndarray:
    rows, columns = (np.arange(length) * _SQUARES // length for length in size)
    return ((rows[:, None] + columns) % 2).astype(np.uint8)


def _black_and_white(pixels: np.ndarray) -> Sequence[float]:
    """Not the extremes, which noise and erased patches would set."""
    return np.quantile(pixels[..., ::3, ::3], [0.1, 0.9]).tolist()


def _text(size: Size | None) -> str:
    return "x".join(map(str, reversed(size or ())))
