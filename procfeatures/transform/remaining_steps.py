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
_MEASURED_SIDE = 256  # pixels
_LEAST_CONTRAST = 0.1  # between black and white, on any scale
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
        size = tuple(given.shape[-2:])

        def results(pattern: np.ndarray) -> list[np.ndarray | None]:
            image = torch.from_numpy(pattern).expand(given.shape[-3:]).to(given.dtype)
            made = trials(image.clone() if given.is_floating_point() else image * 255)
            return [_thinned(each) if each.is_floating_point() else None for each in made]

        # A transform that scales each image by its own values makes all plain images alike, but not chessboards.
        for pattern in (np.zeros(size, np.uint8), _chessboard(size)):
            found = map(_black_and_white, results(pattern), results(1 - pattern))
            if levels := [each for each in found if each is not None]:
                break
        else:
            raise SchemaError(
                "augment= returns floats, and gives the same for a black and a white image, so their scale cannot be "
                "told. End the transform with uint8 pixels, and leave rescaling and normalising to the processor"
            )
        blacks, whites = np.transpose(levels)
        black = np.median(blacks)
        white = np.median(whites)
        # A random change of brightness may take black a little below 0, but not in every draw.
        is_centred = black < -0.3 * (white - black) or blacks.max() < -0.05 * (white - black)
        if not is_centred and white > 16:
            return Scale.BYTES
        if not is_centred and white < 1.5:
            return Scale.UNIT
        if not given.is_floating_point():
            usual = _black_and_white(*(self._geometry.pixel_values(np.full(size, grey, np.uint8)) for grey in (0, 255)))
            if usual is not None:
                self._compare_normalising((blacks.min(), whites.max()), usual)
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


def _thinned(pixels: torch.Tensor) -> np.ndarray:
    """A copy of enough of the pixels to measure, so that the trials of a large image need not be kept."""
    rows, columns = (max(1, length // _MEASURED_SIDE) for length in pixels.shape[-2:])
    return pixels[..., ::rows, ::columns].float().numpy().copy()


def _black_and_white(first: np.ndarray | None, second: np.ndarray | None) -> tuple[float, float] | None:
    """The levels in one draw's results for an image and its negative. None if the results do not show them.

    Only the pixels that differ come from the image. The others are padding or erased patches.
    """
    if first is None or second is None:
        return None
    shared = tuple(map(slice, np.minimum(first.shape, second.shape)))
    dark = np.minimum(first[shared], second[shared])
    light = np.maximum(first[shared], second[shared])
    distance = np.nan_to_num(light - dark, posinf=0)
    if distance.max() < _LEAST_CONTRAST:
        return None
    from_image = distance > distance.max() / 2
    return float(np.median(dark[from_image])), float(np.median(light[from_image]))


def _text(size: Size | None) -> str:
    return "x".join(map(str, reversed(size or ())))
