"""The fast path that calls a torchvision image processor on one image, with exactly the same output.

The reference call validates its options every time and makes the image contiguous, after which resizing takes about
twice as long. The fast path goes straight to the method that does the work, with the channels last.

A sum of floats depends on the memory layout, but only occasionally, so no test can prove that a processor computes
none. The fast path is therefore only for processors that run transformers' standard steps and no code of their own.
Those resize and crop in integers, and `Normaliser` restores the reference call's layout as it makes the first floats.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import PIL.Image
import torch

from procfeatures.compat import hf_processor
from procfeatures.compat.tensors import as_tensor
from procfeatures.fastpath.base import FastPath
from procfeatures.fastpath.image_normalize import Normaliser
from procfeatures.hashing.equality import same_bits
from procfeatures.processor import Processor

Call = Callable[[list[torch.Tensor]], list[dict[str, object]]]

# Smaller and larger than most processors resize to, with both orientations.
_SIZES = (97, 131), (401, 333)


class ImagePreprocessPath(FastPath[Mapping[str, object], dict[str, object], Call]):
    """Takes the processor's arguments for one row."""

    name = "The quick call of the image processor"

    def takes(self, value: Mapping[str, object]) -> bool:
        return value.keys() == {"images"} and _is_rgb(value["images"])

    def prepare(self, processor: Processor) -> Call | None:
        if not runs_standard_steps(processor):
            return None
        noise = np.random.default_rng(0).integers(0, 256, (*np.max(_SIZES, axis=0), 3), np.uint8)
        images = [PIL.Image.fromarray(noise[:height, :width]) for height, width in _SIZES]
        try:
            with _IntegerResizing():
                call = hf_processor.direct_call(processor.original, images[0], processor.kwargs["images"], Normaliser)
                for image in images:
                    if not same_bits(call([as_tensor(image)])[0], self.reference(processor, {"images": image})):
                        return None
        except Exception:
            return None
        return call

    def run(self, call: Call, processor: Processor, value: Mapping[str, object]) -> dict[str, object] | None:
        try:
            return call([as_tensor(value["images"])])[0]
        except Exception:
            return None  # The reference call will report the error.

    def reference(self, processor: Processor, value: Mapping[str, object]) -> dict[str, object]:
        return dict(processor({"images": [value["images"]]}))


def runs_standard_steps(processor: Processor) -> bool:
    if processor.multimodal or "images" not in processor.parts:
        return False
    return hf_processor.replaced_methods(processor.original) == {}


def _is_rgb(image: object) -> bool:
    if isinstance(image, torch.Tensor):
        return image.dtype == torch.uint8 and image.ndim == 3 and len(image) == 3 and min(image.shape[1:]) > 4
    return isinstance(image, PIL.Image.Image) and image.mode == "RGB"


class _IntegerResizing(torch.overrides.TorchFunctionMode):
    """Raises if this thread resizes floats, as torchvision does on CPUs that have no uint8 kernel."""

    def __torch_function__(self, function: Callable, types: object, args: tuple = (), kwargs: Any = None) -> object:
        if function is torch.nn.functional.interpolate and args[0].is_floating_point():
            raise TypeError("resizing floats")
        return function(*args, **(kwargs or {}))
