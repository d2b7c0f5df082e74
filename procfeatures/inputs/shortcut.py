"""A quicker call of a torchvision image processor on one picture, used only while it gives the same bits.

The plain call checks its options anew each time, and makes the picture contiguous, after which resizing takes about
twice as long. The shortcut goes straight to the method that does the work, with the channels last.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping

import numpy as np
import PIL.Image
import torch

from procfeatures.compat import hf_processor
from procfeatures.compat.state import keep_random_state
from procfeatures.hashing.equality import same_bits
from procfeatures.inputs.images import as_tensor
from procfeatures.inputs.normalising import Normaliser
from procfeatures.inputs.processor import Processor
from procfeatures.inputs.trust import Trust

Call = Callable[[torch.Tensor], Mapping[str, object]]

# Smaller and larger than most processors resize to, with both orientations.
_SIZES = (97, 131), (401, 333)


class Shortcut:
    def __init__(self) -> None:
        self.trust = Trust("The quick call of the image processor")
        self._call: Call | None = None
        self._is_known = False

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_call": None, "_is_known": False}  # A copy learns for itself.

    def __call__(self, processor: Processor, picture: object) -> dict[str, object] | None:
        """The processor's outputs, or None if the plain call has to make them."""
        if not self.trust.holds or not _is_rgb(picture):
            return None
        if not self._is_known:
            self._call, self._is_known = _learn(processor), True
        if self._call is None:
            return None
        try:
            output = _contiguous(self._call(as_tensor(picture)))
        except Exception:
            return None  # The plain call says why.
        if self.trust.is_due() and not same_bits(output, plain := dict(processor({"images": [picture]}))):
            self.trust.lose()
            return plain
        return output


class FunctionShortcut:
    """A hook that does the same where a function passes one image, and no option but return_tensors."""

    def __init__(self, processor: Processor) -> None:
        self.is_suited = _is_suited(processor) and not processor.kwargs["images"]
        # A copy makes the plain calls. It stands for the function's processor while their settings are equal.
        self._reference = Processor(copy.deepcopy(processor.original)) if self.is_suited else None
        self.shortcut = Shortcut()

    def __call__(self, stock: Callable, part: object, /, *args: object, **kwargs: object) -> object:
        images = [*args, *([kwargs["images"]] if "images" in kwargs else [])]
        is_bare = kwargs.keys() <= {"images", "return_tensors"} and kwargs.get("return_tensors") == "pt"
        is_one = len(images) == 1 and isinstance(images[0], list) and len(images[0]) == 1
        if self._reference and is_bare and is_one and _are_set_alike(part, self._reference.original):
            output = self.shortcut(self._reference, images[0][0])  # type: ignore[index]
            if output is not None:
                return hf_processor.batch_feature(output)
        return stock(part, *args, **kwargs)


def _is_suited(processor: Processor) -> bool:
    return not processor.multimodal and "images" in processor.parts


def _are_set_alike(first: object, second: object) -> bool:
    try:
        return vars(first) == vars(second)
    except (ValueError, RuntimeError):  # Some settings are arrays.
        return same_bits(vars(first), vars(second))


def _is_rgb(picture: object) -> bool:
    if isinstance(picture, torch.Tensor):
        return picture.dtype == torch.uint8 and picture.ndim == 3 and len(picture) == 3 and min(picture.shape[1:]) > 4
    return isinstance(picture, PIL.Image.Image) and picture.mode == "RGB"


def _learn(processor: Processor) -> Call | None:
    if processor.multimodal or hf_processor.image_backend(processor.original) != "torchvision":
        return None
    noise = np.random.default_rng(0).integers(0, 256, (*np.max(_SIZES, axis=0), 3), np.uint8)
    pictures = [PIL.Image.fromarray(noise[:height, :width]) for height, width in _SIZES]
    try:
        with keep_random_state():
            call = hf_processor.direct_call(processor.original, pictures[0], processor.kwargs["images"], Normaliser)
            for picture in pictures:
                if not same_bits(_contiguous(call(as_tensor(picture))), dict(processor({"images": [picture]}))):
                    return None
    except Exception:
        return None
    return call


def _contiguous(output: Mapping[str, object]) -> dict[str, object]:
    return {name: value.contiguous() if isinstance(value, torch.Tensor) else value for name, value in output.items()}
