"""`augment=`: a random transform between a row's prepared inputs and the processor."""

from __future__ import annotations

import copy
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import PIL.Image
import torch

from procfeatures.compat.global_state import keep_random_state, seed_all
from procfeatures.compat.tensors import as_tensor
from procfeatures.errors import ProcFeaturesError, SchemaError, cause, is_row_fault
from procfeatures.modalities.audio import AudioModality
from procfeatures.modalities.image import ImageModality
from procfeatures.modalities.registry import MEDIA
from procfeatures.modalities.video import VideoFrames
from procfeatures.processor import parameters
from procfeatures.transform.arguments import Inputs
from procfeatures.transform.user_code import UserCode

_NORMALISES = "The processor rescales and normalises, and would do so again. End the transform with uint8 pixels"


class Augmenter:
    def __init__(self, transform: Callable[[Any], Any], inputs: Inputs) -> None:
        self.transform = transform
        self.inputs = inputs
        self._code = UserCode(transform)
        mapping = inputs.mapping
        name = inputs.processor.name
        kinds = [kind for kind in MEDIA if kind in mapping]
        if len(kinds) != 1:
            raise ProcFeaturesError(
                f"augment= transforms one kind of input, which may be a column of images, audio or videos, and "
                f"{name} would read {list(mapping)}."
            )
        (self.kind,) = kinds
        self._targets = [target for target in inputs.targets if target.lies_on_image]
        # Some image processors take the images of a row for the frames of one video.
        self._takes_frames = self.kind == "images" and "videos" in parameters(
            inputs.processor.parts["images"].preprocess
        )
        if "boxes" in mapping or inputs.processor.kwargs[self.kind].get("return_segmentation_masks"):
            raise ProcFeaturesError("augment= cannot move the boxes of words, or polygons, with their image.")
        if self.kind != "audio" and _normalises(transform) and self._setting("do_normalize"):
            raise ProcFeaturesError(f"augment= has a Normalize step. {_NORMALISES}.")

    def __deepcopy__(self, memo: dict) -> Augmenter:
        """Copy the inputs, but share the user's transform."""
        copied = object.__new__(Augmenter)
        vars(copied).update(vars(self), inputs=copy.deepcopy(self.inputs, memo))
        return copied

    def random_context(self) -> AbstractContextManager[None]:
        """A context in which this `DataLoader` worker and distributed rank get their own random numbers."""
        self._code.follow_worker()
        return _seeded_per_rank(self._code)

    def __call__(self, row: dict[str, Any]) -> dict[str, Any]:
        """Augment one row. Call this inside `random_context`."""
        value = row[self.kind]
        if self._targets:
            return self._with_targets(row)
        if self._takes_frames and isinstance(value, list):
            video = self._video(VideoFrames(torch.stack(list(map(as_tensor, value))).numpy(), None))
            return {**row, "images": [self._for_the_processor(torch.from_numpy(each)) for each in video.pixels]}
        by_kind: dict[str, Callable] = {"images": self._image, "audio": self._audio, "videos": self._video}
        augment = by_kind[self.kind]
        return {**row, self.kind: list(map(augment, value)) if isinstance(value, list) else augment(value)}

    def _apply(self, value: object) -> Any:
        try:
            return self.transform(value)
        except Exception as error:
            if not is_row_fault(error):
                raise
            raise SchemaError(f"augment= failed on {_described(value)}: {cause(error)}") from error

    def _image(self, image: object) -> object:
        from torchvision import tv_tensors

        given = as_tensor(image)
        return self._for_the_processor(self._checked_pixels(self._apply(tv_tensors.Image(given)), given, 3))

    def _video(self, video: VideoFrames) -> VideoFrames:
        from torchvision import tv_tensors

        given = torch.from_numpy(video.pixels)
        pixels = self._checked_pixels(self._apply(tv_tensors.Video(given)), given, 4)
        if len(pixels) != len(given) and video.metadata is not None and self.inputs.processor.multimodal:
            raise SchemaError(
                "augment= changed the number of frames, whose times the model is told. Pass num_frames instead"
            )
        return replace(video, pixels=pixels.numpy())

    def _audio(self, clip: np.ndarray) -> np.ndarray:
        result = self._apply(torch.from_numpy(clip.copy()))
        if (
            not isinstance(result, (torch.Tensor, np.ndarray))
            or result.ndim != clip.ndim
            or "float" not in str(result.dtype)
        ):
            raise SchemaError(f"augment= must return a waveform like the one it got, and returned {_described(result)}")
        clip = np.ascontiguousarray(result, np.float32)
        audio = self.inputs.media["audio"]
        if not clip.size or not np.isfinite(clip).all():
            raise SchemaError("augment= returned an audio clip with no samples, or with NaN or infinite ones")
        assert isinstance(audio, AudioModality)
        audio.check_is_not_cut(clip.shape[-1])
        return clip

    def _with_targets(self, row: dict[str, Any]) -> dict[str, Any]:
        from torchvision import tv_tensors

        if isinstance(row["images"], list):
            raise SchemaError("augment= moves masks and boxes with one image, and this row has several")
        given = as_tensor(row["images"])
        sample: dict[str, torch.Tensor] = {"image": tv_tensors.Image(given)}
        for target in self._targets:
            sample |= target.to_tv_tensors(row, tuple(given.shape[1:]))
        result = self._apply(dict(sample))
        if not isinstance(result, dict) or not sample.keys() <= result.keys():
            raise SchemaError(
                f"augment= must return a dict with the keys {list(sample)}, and returned {_described(result)}"
            )
        pixels = self._checked_pixels(result["image"], given, 3)
        moved: dict[str, object] = {"images": self._for_the_processor(pixels)}
        for target in self._targets:
            moved |= target.from_tv_tensors(result, row, tuple(pixels.shape[1:]))
        return {**row, **moved}

    def _checked_pixels(self, result: object, given: torch.Tensor, rank: int) -> torch.Tensor:
        pixels = as_tensor(result) if isinstance(result, PIL.Image.Image) else result
        if not isinstance(pixels, torch.Tensor) or pixels.ndim != rank or pixels.shape[-3] not in (1, 3):
            raise SchemaError(f"augment= must return pixels like those it got, and returned {_described(result)}")
        if pixels.dtype != given.dtype and self._setting("do_rescale"):
            raise SchemaError(f"augment= returned {_described(result)}. {_NORMALISES}")
        pixels = pixels.as_subclass(torch.Tensor)
        return pixels.repeat_interleave(3, dim=-3) if pixels.shape[-3] < given.shape[-3] else pixels

    def _for_the_processor(self, pixels: torch.Tensor) -> object:
        images = self.inputs.media["images"]
        assert isinstance(images, ImageModality)
        if pixels.dtype != torch.uint8:
            return pixels.numpy()
        # With a shorter side, the processor could mistake that axis for the channels.
        if images.takes_tensors and min(pixels.shape[1:]) > 4:
            return pixels
        return PIL.Image.fromarray(pixels.permute(1, 2, 0).squeeze(2).numpy())

    def _setting(self, name: str) -> object:
        return self.inputs.processor.setting(self.kind, name, True)


@contextmanager
def _seeded_per_rank(code: UserCode) -> Iterator[None]:
    """Give each rank different random numbers, although `set_seed` seeds all processes alike.

    Rank 0 keeps its generators. The others derive a new seed from theirs and from their rank.
    """
    is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    rank = torch.distributed.get_rank() if is_distributed else int(os.environ.get("RANK", 0))
    if not rank:
        yield
        return
    seed = hash((int(torch.randint(2**62, ())), rank)) % 2**63
    with keep_random_state():
        seed_all(seed)
        code.seed(seed)
        yield


def _normalises(transform: object) -> bool:
    steps = getattr(transform, "transforms", transform if isinstance(transform, torch.nn.Sequential) else ())
    return type(transform).__name__ == "Normalize" or any(map(_normalises, steps))


def _described(value: object) -> str:
    if isinstance(value, (torch.Tensor, np.ndarray)):
        return f"{str(value.dtype).removeprefix('torch.')} of shape {tuple(value.shape)}"
    return f"a dict with {list(value)}" if isinstance(value, dict) else type(value).__name__
