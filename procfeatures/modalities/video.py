"""Loads video. A file goes to the processor, which samples frames as it decodes. Frames and arrays go as they are."""

from __future__ import annotations

import os
import tempfile
import weakref
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any, TypeGuard

import numpy as np
from datasets import Image, List, Video

from procfeatures.columns.features import LISTS
from procfeatures.compat import hf_processor
from procfeatures.compat.hf_dataset import Feature
from procfeatures.errors import BadInput
from procfeatures.modalities import size_limits
from procfeatures.modalities.base import Modality, ReadOptions
from procfeatures.modalities.image import ImageModality
from procfeatures.processor import Processor


@dataclass(frozen=True)
class VideoFrames:
    """A decoded video, as (frames, channels, height, width)."""

    pixels: np.ndarray
    #: Describes the file that the frames were sampled from. None if the row held frames, which are not sampled yet.
    metadata: dict[str, Any] | None


class VideoModality(Modality):
    names = ("video", "videos", "clip", "frames", "video_path", "video_file")
    feature_type = Video

    def __init__(self, processor: Processor, reading: ReadOptions) -> None:
        super().__init__(processor, reading)
        self._frames = ImageModality(processor, reading, "videos")
        #: Whether frames are needed before the processor is called, as they are for `augment=`.
        self.decodes = reading.for_augment

    def is_many(self, feature: Feature) -> bool:
        return super().is_many(feature) and not _is_frames(feature)

    def load_quickly(self, value: Any, feature: Feature) -> np.ndarray | str | VideoFrames:
        is_file = not _is_frames(feature) and not isinstance(value, (np.ndarray, list))
        if is_file and (self.decodes or _has_settings(feature)):
            return self._decode(value, feature, sample_frames=True)
        loaded = self.load(value, feature)
        if not self.decodes or isinstance(loaded, str):
            return loaded
        return VideoFrames(np.moveaxis(loaded, 3, 1) if loaded.shape[3] in (1, 3) else loaded, None)

    def load(self, value: Any, feature: Feature | None) -> np.ndarray | str:
        if _is_frames(feature):
            if not value or None in value:
                raise BadInput("expected frames, found none or a None among them")
            return np.stack([np.asarray(self._frames.load(frame, feature.feature)) for frame in value])
        if isinstance(value, (np.ndarray, list)):
            if isinstance(value, list) or value.ndim != 4 or not value.size:
                raise BadInput(
                    f"expected frames of one shape on 4 axes, found {getattr(value, 'shape', 'uneven lists')}"
                )
            fits_a_byte = value.dtype.kind in "iu" and value.min() >= 0 and value.max() <= 255
            return value.astype(np.uint8 if fits_a_byte else value.dtype)
        if _has_settings(feature):  # The processor would ignore the feature's settings.
            return self._decode(value, feature, sample_frames=False).pixels
        source = self.files.local(value)
        self._check_size(source)
        if isinstance(source, str):
            return source
        with tempfile.NamedTemporaryFile(prefix="procfeatures-", delete=False) as copy:
            path = _TemporaryPath(copy.name)
            weakref.finalize(path, os.unlink, copy.name)
            copy.write(source)
        return path

    @property
    def _is_sampled(self) -> bool:
        return self.processor.kwargs["videos"].get("do_sample_frames", self.processor.parts["videos"].do_sample_frames)

    def _check_size(self, source: str | bytes) -> None:
        """Check the size of a file that the processor would decode whole. A function may sample the frames itself."""
        if self._is_sampled or self.reading.for_function or find_spec("torchcodec") is None:
            return
        from torchcodec.decoders import VideoDecoder

        found: Any = VideoDecoder(source, seek_mode="approximate").metadata
        size_limits.check_video(found.num_frames, found.height, found.width)

    def _decode(self, value: object, feature: Feature | None, sample_frames: bool) -> VideoFrames:
        """Decode a file. With `sample_frames`, decode only the frames that the processor would sample."""
        from torchcodec.decoders import VideoDecoder

        own = feature if isinstance(feature, Video) else Video()
        decoder = VideoDecoder(self.files.local(value), stream_index=own.stream_index, seek_mode=own.seek_mode)
        found: Any = decoder.metadata
        description = {
            "total_num_frames": found.num_frames,
            "fps": found.average_fps,
            "duration": found.duration_seconds,
        }
        description |= {"height": found.height, "width": found.width}
        part = self.processor.parts["videos"]
        options = self.processor.kwargs["videos"]
        indices = np.arange(found.num_frames)
        if sample_frames and self._is_sampled:
            given = {name: value for name, value in options.items() if name != "do_sample_frames"}
            indices = hf_processor.sampled_frames(part, description, given)
        size_limits.check_video(len(indices), found.height, found.width)
        return VideoFrames(
            decoder.get_frames_at(indices.tolist()).data.numpy(), {**description, "frames_indices": indices.tolist()}
        )

    def samples(self) -> list[np.ndarray]:
        random = np.random.default_rng(0)
        return [random.integers(0, 256, (*shape, 3), np.uint8) for shape in ((4, 64, 96), (8, 96, 64))]


class _TemporaryPath(str):
    """A path that can be weakly referenced, so that its file is deleted when it is garbage collected."""


def _is_frames(feature: object) -> TypeGuard[List]:
    return isinstance(feature, LISTS) and isinstance(feature.feature, Image)


def _has_settings(feature: object) -> bool:
    return isinstance(feature, Video) and (feature.stream_index is not None or feature.seek_mode != "exact")
