"""A quicker call of a torchvision image processor on one image, which gives the same bits.

The plain call checks its options anew each time, and makes the image contiguous, after which resizing takes about
twice as long. The shortcut goes straight to the method that does the work, with the channels last.

A sum of floats depends on the layout, but only now and then, so no trial can show that a processor has none. The
shortcut is therefore only for processors that run transformers' standard steps and no code of their own. Those resize
and crop in integers, and `Normaliser` restores the plain call's layout as it makes the first floats.
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import numpy as np
import PIL.Image
import torch

from procfeatures.compat import hf_processor
from procfeatures.hashing.equality import same_bits
from procfeatures.inputs.images import as_tensor
from procfeatures.inputs.normalising import Normaliser
from procfeatures.inputs.processor import Processor
from procfeatures.inputs.trust import Trust

Call = Callable[[torch.Tensor], dict[str, object]]

# Smaller and larger than most processors resize to, with both orientations.
_SIZES = (97, 131), (401, 333)


class Shortcut:
    def __init__(self) -> None:
        self.trust = Trust("The quick call of the image processor")
        self._call: Call | None = None
        self._is_known = False

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_call": None, "_is_known": False}  # A copy learns for itself.

    def __call__(self, processor: Processor, image: object) -> dict[str, object] | None:
        """The processor's outputs, or None if the plain call has to make them."""
        if not self.trust.holds or not _is_rgb(image):
            return None
        if not self._is_known:
            self._call, self._is_known = _learn(processor), True
        if self._call is None:
            return None
        try:
            output = self._call(as_tensor(image))
        except Exception:
            return None  # The plain call says why.
        if self.trust.is_due() and not same_bits(output, plain := dict(processor({"images": [image]}))):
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
    if processor.multimodal or "images" not in processor.parts:
        return False
    return hf_processor.replaced_methods(processor.original) == {}


def _are_set_alike(first: object, second: object) -> bool:
    try:
        return vars(first) == vars(second)
    except (ValueError, RuntimeError):  # Some settings are arrays.
        return same_bits(vars(first), vars(second))


def _is_rgb(image: object) -> bool:
    if isinstance(image, torch.Tensor):
        return image.dtype == torch.uint8 and image.ndim == 3 and len(image) == 3 and min(image.shape[1:]) > 4
    return isinstance(image, PIL.Image.Image) and image.mode == "RGB"


def _learn(processor: Processor) -> Call | None:
    if not _is_suited(processor):
        return None
    noise = np.random.default_rng(0).integers(0, 256, (*np.max(_SIZES, axis=0), 3), np.uint8)
    images = [PIL.Image.fromarray(noise[:height, :width]) for height, width in _SIZES]
    try:
        with _IntegerResizing():
            call = hf_processor.direct_call(processor.original, images[0], processor.kwargs["images"], Normaliser)
            for image in images:
                if not same_bits(call(as_tensor(image)), dict(processor({"images": [image]}))):
                    return None
    except Exception:
        return None
    return call


class _IntegerResizing(torch.overrides.TorchFunctionMode):
    """Within it, this thread may not resize floats, as torchvision does on CPUs that have no kernel for bytes."""

    def __torch_function__(self, function: Callable, types: object, args: tuple = (), kwargs: Any = None) -> object:
        if function is torch.nn.functional.interpolate and args[0].is_floating_point():
            raise TypeError("resizing floats")
        return function(*args, **(kwargs or {}))
