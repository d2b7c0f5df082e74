"""`augment=`: a random transform between a row's prepared inputs and the processor."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from procfeatures.compat.hf_stream import Row
from procfeatures.compat.tensors import as_tensor
from procfeatures.errors import BadInput, ProcFeaturesError, SchemaError, logger
from procfeatures.modalities.audio import AudioModality
from procfeatures.modalities.image import ImageModality
from procfeatures.modalities.registry import MEDIA
from procfeatures.modalities.video import VideoFrames
from procfeatures.processor import Processor
from procfeatures.transform.arguments import Inputs
from procfeatures.transform.random_transform import RandomTransform, Sample, described, image_of, to_pil
from procfeatures.transform.remaining_steps import Done, RemainingSteps

_TRIALS = 16
# How often an audio clip is drawn before it counts as too long. Reads try far more often than mapping does, so that a
# clip which passed then does not fail later.
DRAWS_WHEN_MAPPING = 16
_DRAWS_WHEN_READING = 1000


class Augmenter:
    def __init__(self, transform: Callable[[Any], Any], inputs: Inputs) -> None:
        self.transform = RandomTransform(transform)
        self.inputs = inputs
        mapping = inputs.mapping
        kinds = [kind for kind in MEDIA if kind in mapping]
        if len(kinds) != 1:
            raise ProcFeaturesError(
                f"augment= transforms one kind of input, which may be a column of images, audio or videos, and "
                f"{inputs.processor.name} would read {list(mapping)}."
            )
        if "boxes" in mapping:
            raise ProcFeaturesError("augment= cannot move the boxes of words with their image.")
        (self.kind,) = kinds
        self.remaining = RemainingSteps(inputs.processor, self.kind)
        self._targets = [target for target in inputs.targets if target.lies_on_image]
        self._has_warned = False

    def __call__(self, row: Row) -> tuple[Row, Done]:
        """Augment one row, and say which of the processor's steps that has done. Call this in `seeded_per_rank`."""
        value = row[self.kind]
        items = value if isinstance(value, list) else [value]
        targets: Row = {}
        done = Done()
        if not items:
            return row, done
        if self.kind == "audio":
            made: list = self.audio(items, _DRAWS_WHEN_READING)
        elif isinstance(items[0], VideoFrames):
            made, done = self._videos(items)
        elif isinstance(value, list) and self.inputs.processor.takes_frames:
            (video,), done = self._videos([VideoFrames(torch.stack(list(map(as_tensor, items))).numpy(), None)])
            made = [self._for_the_processor(frame) for frame in torch.from_numpy(video.pixels)]
        else:
            made, targets, done = self._images(items, row)
        return {**row, **targets, self.kind: made if isinstance(value, list) else made[0]}, done

    def processor_for(self, processor: Processor, done: Done) -> Processor:
        """The processor for a row that this has returned. It is `processor` itself if nothing needs to change."""
        for target in self._targets:
            if options := target.augment_options(processor):
                processor = processor.with_options("images", **options)
        return processor if done == Done() else self.remaining.processor_for(processor, done)

    def audio(self, clips: Sequence[np.ndarray], draws: int) -> list[np.ndarray]:
        """Draw until the processor would cut no clip. Raise `BadInput` if every draw, and the audio itself, is long."""
        modality = self.inputs.media["audio"]
        assert isinstance(modality, AudioModality)
        fits_as_it_is = not any(modality.is_cut(clip.shape[-1]) for clip in clips)
        for _ in range(DRAWS_WHEN_MAPPING if fits_as_it_is else draws):
            results = self.transform([torch.from_numpy(clip.copy()) for clip in clips])
            made = list(map(_checked_waveform, results, clips))
            if not any(modality.is_cut(clip.shape[-1]) for clip in made):
                return made
        if not fits_as_it_is:
            try:
                modality.check_is_not_cut(max(clip.shape[-1] for clip in made))
            except BadInput as error:
                raise BadInput(f"after augment=, {error}", self.inputs.mapping["audio"][0]) from None
        if not self._has_warned:
            logger.warning(
                "augment= makes some audio clips too long for the processor in every draw, so those are not augmented. "
                "Stretch them less, or crop them in the transform."
            )
            self._has_warned = True
        return list(clips)

    def _images(self, images: Sequence[object], row: Row) -> tuple[list, Row, Done]:
        """The transformed images, and the targets that moved with them."""
        given = list(map(as_tensor, images))
        if self._targets and len({image.shape[1:] for image in given}) > 1:
            raise BadInput("expected images of one size, on which the row's targets lie, found several sizes")
        samples = [self._with_targets(image, row) for image in given]
        results = self.transform(samples)
        if isinstance(samples[0], dict) and not (isinstance(results[0], dict) and samples[0].keys() <= {*results[0]}):
            raise SchemaError(
                f"augment= must return a dict with the keys {list(samples[0])}, and returned {described(results[0])}"
            )
        pixels, done = self._finished(list(map(image_of, results)), given, partial(self._image_trials, row))
        moved: Row = {}
        for target in self._targets:
            moved |= target.from_tv_tensors(results[0], {**row, **moved}, tuple(pixels[0].shape[1:]))
        return list(map(self._for_the_processor, pixels)), moved, done

    def _with_targets(self, image: torch.Tensor, row: Row) -> Sample:
        from torchvision import tv_tensors

        sample: dict[str, torch.Tensor] = {"image": tv_tensors.Image(image)}
        for target in self._targets:
            sample |= target.to_tv_tensors(row, tuple(image.shape[1:]), self.inputs.processor)
        return sample if self._targets else sample["image"]

    def _image_trials(self, row: Row, image: torch.Tensor) -> list[torch.Tensor]:
        return list(map(image_of, self.transform.trials(self._with_targets(image, row), _TRIALS)))

    def _videos(self, videos: Sequence[VideoFrames]) -> tuple[list[VideoFrames], Done]:
        given = [torch.from_numpy(video.pixels) for video in videos]
        results = self.transform.on_videos(given)
        pixels, done = self._finished(results, given, partial(self.transform.video_trials, len(given[0]), _TRIALS))
        are_timed = self.inputs.processor.multimodal and videos[0].metadata is not None
        if are_timed and list(map(len, pixels)) != list(map(len, given)):
            raise SchemaError(
                "augment= changed the number of frames, whose times the model is told. Pass num_frames instead"
            )
        return [replace(video, pixels=each.numpy()) for video, each in zip(videos, pixels, strict=True)], done

    def _finished(
        self, results: Sequence[object], given: Sequence[torch.Tensor], trials: Callable
    ) -> tuple[list[torch.Tensor], Done]:
        """The pixels for the processor. It skips a step only if all of the row's images have had it."""
        pairs = zip(results, given, strict=True)
        finished = [self.remaining.finish(_checked_pixels(result, each), each, trials) for result, each in pairs]
        have_final_size = all(done.has_final_size for _, done in finished)
        return [pixels for pixels, _ in finished], Done(have_final_size, finished[0][1].scale)

    def _for_the_processor(self, pixels: torch.Tensor) -> object:
        images = self.inputs.media["images"]
        assert isinstance(images, ImageModality)
        if pixels.dtype != torch.uint8 or len(pixels) not in (1, 3):
            return pixels.numpy()
        # With a shorter side, the processor could mistake that axis for the channels.
        return pixels if images.takes_tensors and min(pixels.shape[1:]) > 4 else to_pil(pixels)


def _checked_pixels(result: object, given: torch.Tensor) -> torch.Tensor:
    channels = given.shape[-3]
    # Each attribute of torchvision's tensor types is read through a slow hook.
    pixels = result.as_subclass(torch.Tensor) if isinstance(result, torch.Tensor) else None
    if pixels is None or pixels.ndim != given.ndim or pixels.shape[-3] not in (1, 3, channels):
        raise SchemaError(f"augment= must return pixels like those it got, and returned {described(result)}")
    if pixels.dtype not in (given.dtype, torch.uint8) and not pixels.is_floating_point():
        raise SchemaError(f"augment= must return uint8 or float pixels, and returned {described(result)}")
    return pixels.repeat_interleave(channels, dim=-3) if pixels.shape[-3] == 1 < channels else pixels


def _checked_waveform(result: object, given: np.ndarray) -> np.ndarray:
    if (
        not isinstance(result, (torch.Tensor, np.ndarray))
        or result.ndim != given.ndim
        or "float" not in str(result.dtype)
    ):
        raise SchemaError(f"augment= must return a waveform like the one it got, and returned {described(result)}")
    clip = np.ascontiguousarray(result, np.float32)
    if not clip.size or not np.isfinite(clip).all():
        raise SchemaError("augment= returned an audio clip with no samples, or with NaN or infinite ones")
    return clip
