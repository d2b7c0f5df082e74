"""A quicker call of a torchvision image processor on one picture, used only while it gives the same bits.

The plain call checks its options anew each time, and makes the picture contiguous, after which resizing takes about
twice as long. The shortcut goes straight to the method that does the work, with the channels last.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping

import numpy as np
import PIL.Image
import torch

from procfeatures.compat import hf_processor
from procfeatures.compat.state import keep_random_state
from procfeatures.errors import logger
from procfeatures.hashing.equality import same_bits
from procfeatures.inputs.images import as_tensor
from procfeatures.inputs.processor import Processor

Call = Callable[[torch.Tensor], Mapping[str, object]]

# Smaller and larger than most processors resize to, with both orientations.
_SIZES = (97, 131), (401, 333)
_ALL_CHECKED, _THEN_EVERY = 4, 100


class Shortcut:
    def __init__(self) -> None:
        self._call: Call | None = None
        self._is_known, self._calls = False, 0

    def __reduce__(self) -> tuple[type, tuple]:
        return Shortcut, ()  # A copy learns for itself.

    def __call__(self, processor: Processor, picture: object) -> dict[str, object] | None:
        """The processor's outputs, or None if the plain call has to make them."""
        is_rgb = isinstance(picture, PIL.Image.Image) and picture.mode == "RGB"
        if isinstance(picture, torch.Tensor):
            is_rgb = (
                picture.dtype == torch.uint8 and picture.ndim == 3 and len(picture) == 3 and min(picture.shape[1:]) > 4
            )
        if not self._is_known and is_rgb:
            self._call, self._is_known = _learn(processor), True
        if (call := self._call) is None or not is_rgb:
            return None
        try:
            output = _contiguous(call(as_tensor(picture)))
        except Exception:
            return None  # The plain call says why.
        self._calls += 1
        if self._calls <= _ALL_CHECKED or self._calls % _THEN_EVERY == 0:
            plain = dict(processor({"images": [picture]}))
            if not same_bits(output, plain):
                logger.info(
                    "The quick call of %s differs from the plain one, which is used from here on.", processor.name
                )
                self._call = None
                return plain
        return output


def _learn(processor: Processor) -> Call | None:
    if processor.multimodal or hf_processor.image_backend(processor.original) != "torchvision":
        return None
    noise = np.random.default_rng(0).integers(0, 256, (*np.max(_SIZES, axis=0), 3), np.uint8)
    pictures = [PIL.Image.fromarray(noise[:height, :width]) for height, width in _SIZES]
    try:
        with keep_random_state():
            call = hf_processor.direct_call(processor.original, pictures[0], processor.kwargs["images"])
            for picture in pictures:
                if not same_bits(_contiguous(call(as_tensor(picture))), dict(processor({"images": [picture]}))):
                    return None
    except Exception:
        return None
    return call


def _contiguous(output: Mapping[str, object]) -> dict[str, object]:
    return {name: value.contiguous() if isinstance(value, torch.Tensor) else value for name, value in output.items()}
