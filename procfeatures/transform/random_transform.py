"""`RandomTransform`: calls the transform of `augment=` in the form that it takes, and seeds its draws."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import PIL.Image
import torch

from procfeatures.compat.global_state import keep_random_state, seed_all
from procfeatures.compat.tensors import as_tensor
from procfeatures.errors import SchemaError, cause, is_row_fault
from procfeatures.transform.albumentations import Albumentations, is_albumentations
from procfeatures.transform.user_code import UserCode

#: What the transform gets: an image, a video or a waveform, or a dict of an image and its targets.
Sample = torch.Tensor | dict[str, torch.Tensor]


class RandomTransform:
    """All threads share one instance, as they share the user's transform."""

    def __init__(self, transform: Any) -> None:
        self._code = UserCode(None if is_albumentations(transform) else transform)
        self._takes_videos = not is_albumentations(transform)
        self._transform: Callable = Albumentations(transform) if is_albumentations(transform) else transform
        is_compose = type(transform).__name__ == "Compose" and type(transform).__module__.startswith("torchvision.")
        self._steps: Sequence[Callable] = transform.transforms if is_compose else [self._transform]
        #: Whether it has failed on a tensor and worked on a PIL image, as timm's and torchvision's v1 recipes do.
        self._takes_pil = False
        self._is_known_to_repeat = False

    def __deepcopy__(self, memo: dict) -> RandomTransform:
        return self

    @contextmanager
    def seeded_per_rank(self) -> Iterator[None]:
        """Give each rank different random numbers, although `set_seed` seeds all processes alike.

        Rank 0 keeps its generators. The others derive a new seed from theirs and from their rank.
        """
        is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        rank = torch.distributed.get_rank() if is_distributed else int(os.environ.get("RANK", 0))
        if not rank:
            yield
            return
        seed = hash((_new_seed(), rank)) % 2**63
        with keep_random_state():
            seed_all(seed)
            yield

    def __call__(self, samples: Sequence[Sample]) -> list[Any]:
        """Transform the samples of one row, all with the same draw."""
        if len(samples) == 1:
            if self._code.captured.generators:  # The transform's own generators follow `set_seed` and the worker too.
                self._code.seed(_new_seed())
            return [self._apply(samples[0], None)]
        seed = _new_seed()
        with keep_random_state():
            if samples and not self._is_known_to_repeat:
                self._check_repeats(samples[0])
            return [self._apply(sample, seed) for sample in samples]

    def on_videos(self, videos: Sequence[torch.Tensor]) -> list[Any]:
        """Transform the videos of one row whole or, if the transform takes only images, frame by frame."""
        from torchvision import tv_tensors

        failure = None
        if self._takes_videos:
            try:
                return self(list(map(tv_tensors.Video, videos)))
            except SchemaError as error:
                failure = error
        try:
            frames = iter(self([tv_tensors.Image(frame) for video in videos for frame in video]))
        except SchemaError as error:
            raise failure or error from error.__cause__
        self._takes_videos = False
        return [torch.stack([next(frames) for _ in video]) for video in videos]

    def video_trials(self, frames: int, count: int, image: torch.Tensor) -> list[Any]:
        """`trials` for a video that shows one image."""
        from torchvision import tv_tensors

        video = tv_tensors.Video(image.expand(frames, *image.shape))
        return self.trials(video if self._takes_videos else tv_tensors.Image(image), count)

    def trials(self, sample: Sample, count: int) -> list[Any]:
        """The results of some fixed draws. They leave no trace in the random state."""
        with keep_random_state():
            return [self._apply(_cloned(sample), seed << 16) for seed in range(count)]

    def _check_repeats(self, sample: Sample) -> None:
        first, second = ([image_of(result) for result in self.trials(sample, 3)] for _ in range(2))
        if not all(map(np.array_equal, first, second)):
            raise SchemaError(
                "augment= must make one draw for all inputs of a row, and its draws follow no seed. Draw from torch, "
                "random or np.random, or from a generator that is created outside the transform"
            )
        self._is_known_to_repeat = True

    def _apply(self, sample: Sample, seed: int | None) -> Any:
        """Call the transform on tensors, or on a PIL image if that works where tensors fail."""
        failures = []
        for as_pil in (self._takes_pil, not self._takes_pil):
            if as_pil and not _fits_pil(image_of(sample)):
                continue
            try:
                result = self._call(_with_main(sample, to_pil) if as_pil else sample, seed)
            except Exception as error:
                if not is_row_fault(error):
                    raise
                failures.append(error)
                continue
            self._takes_pil = as_pil
            return _with_main(result, _from_pil) if as_pil or isinstance(image_of(result), PIL.Image.Image) else result
        reasons = ". On a PIL image: ".join(dict.fromkeys(cause(error).rstrip(".") for error in failures))
        raise SchemaError(f"augment= failed on {described(sample)}: {reasons}") from failures[0]

    def _call(self, sample: object, seed: int | None) -> object:
        sample = dict(sample) if isinstance(sample, dict) else sample
        if seed is None:
            return self._transform(sample)
        # Seed each step. How many numbers a crop draws depends on the image's size, and must not change a later flip.
        for number, step in enumerate(self._steps):
            seed_all(seed + number)
            self._code.seed(seed + number)
            sample = step(sample)
        return sample


def described(value: object) -> str:
    if isinstance(value, (torch.Tensor, np.ndarray)):
        return f"{str(value.dtype).removeprefix('torch.')} of shape {tuple(value.shape)}"
    return f"a dict with {list(value)}" if isinstance(value, dict) else type(value).__name__


def _new_seed() -> int:
    return int(torch.randint(2**62, ()))


def image_of(sample: object) -> Any:
    return sample.get("image") if isinstance(sample, dict) else sample


def _with_main(sample: object, change: Callable[[Any], object]) -> object:
    return {**sample, "image": change(sample.get("image"))} if isinstance(sample, dict) else change(sample)


def _cloned(sample: Sample) -> Sample:
    return {name: value.clone() for name, value in sample.items()} if isinstance(sample, dict) else sample.clone()


def _fits_pil(pixels: torch.Tensor) -> bool:
    return pixels.dtype == torch.uint8 and pixels.ndim == 3 and len(pixels) in (1, 3)


def to_pil(pixels: torch.Tensor) -> PIL.Image.Image:
    return PIL.Image.fromarray(pixels.as_subclass(torch.Tensor).permute(1, 2, 0).squeeze(2).numpy())


def _from_pil(image: object) -> object:
    """A transform of PIL images may return one, a tensor, or an array with the channels last."""
    if isinstance(image, np.ndarray) and image.ndim == 3 and image.shape[2] in (1, 3):
        image = np.moveaxis(image.copy(), 2, 0)
    return as_tensor(image) if isinstance(image, (PIL.Image.Image, np.ndarray)) else image
