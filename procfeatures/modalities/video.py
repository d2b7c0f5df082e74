"""Loads video. Where it can, the processor gets the file and samples frames as it decodes."""

from __future__ import annotations

import os
import tempfile
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any, TypeGuard

import numpy as np
from datasets import Image, List, Video

from procfeatures.columns.features import LISTS
from procfeatures.columns.views import tensor_leaf
from procfeatures.compat.hf_dataset import Feature
from procfeatures.errors import BadInput
from procfeatures.modalities import size_limits
from procfeatures.modalities.base import Modality, ReadOptions
from procfeatures.modalities.file_kinds import kind_of
from procfeatures.modalities.frame_sampling import FrameSampler
from procfeatures.modalities.image import ImageModality
from procfeatures.modalities.segments import Segment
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

    def __init__(self, processor: Processor, reading: ReadOptions, kind: str = "videos") -> None:
        """`kind` is "images" for an image processor that takes a video's frames."""
        super().__init__(processor, reading)
        self._frames = ImageModality(processor, reading, kind)
        self.sampler = FrameSampler(processor, kind, is_random=reading.for_augment)
        self._is_for_images = kind == "images"

    def is_many(self, feature: Feature) -> bool:
        return super().is_many(feature) and not self._is_frames(feature)

    def load_quickly(self, value: Any, feature: Feature | None) -> object:
        sampler = self.sampler
        if self._is_for_images and not sampler.is_on and _is_one_image(value):
            return self._frames.load(value, None)
        samples_here = sampler.takes_clips or not sampler.processor_samples
        if _is_file(value):
            needs_frames = samples_here or self.reading.for_augment or _has_settings(value, feature)
            if needs_frames or self._may_be_short(value := self.files.local(value)):
                return self.sampled(value, feature)
            return self.load(value, feature)
        if samples_here or sampler.is_short(len(self._in_memory(value, feature))):
            return self.sampled(value, feature)
        pixels = self._stacked(self._in_memory(value, feature), feature)
        return VideoFrames(_channels_first(pixels), None) if self.reading.for_augment else pixels

    def sampled(self, value: Any, feature: Feature | None) -> VideoFrames:
        """Only the frames that the model is to get. No others are decoded."""
        if _is_file(value):
            return self._decode(value, feature, sample_frames=True)
        frames = self._in_memory(value, feature)
        indices = self.sampler.indices({"total_num_frames": len(frames)}).tolist()
        pixels = self._stacked([frames[at] for at in indices], feature)
        return VideoFrames(_channels_first(pixels), {"total_num_frames": len(frames), "frames_indices": indices})

    def load(self, value: Any, feature: Feature | None) -> np.ndarray | str:
        if not _is_file(value):
            return self._stacked(self._in_memory(value, feature), feature)
        if _has_settings(value, feature):  # The processor would ignore the feature's settings, and the times.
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

    def _is_frames(self, feature: object) -> TypeGuard[List]:
        """Whether each row is a list of image files."""
        if not isinstance(feature, LISTS) or tensor_leaf(feature) is not None:
            return False
        return self._is_for_images or isinstance(feature.feature, Image)

    def _in_memory(self, value: Any, feature: Feature | None) -> Sequence:
        """The frames of a row that holds them. Image files are not decoded yet."""
        if isinstance(value, dict):
            if Segment.of(value).has_times:
                raise BadInput("expected a video file for the segment's times, found frames. Name the times in ignore=")
            value = value["array"]
        if self._is_frames(feature):
            if not value or None in value:
                raise BadInput("expected frames, found none or a None among them")
        elif isinstance(value, list) or value.ndim != 4 or not value.size:
            raise BadInput(f"expected frames of one shape on 4 axes, found {getattr(value, 'shape', 'uneven lists')}")
        return value

    def _stacked(self, frames: Sequence, feature: Feature | None) -> np.ndarray:
        if self._is_frames(feature):
            return np.stack([np.asarray(self._frames.load(frame, feature.feature)) for frame in frames])
        pixels = np.asarray(frames)
        fits_a_byte = pixels.dtype.kind in "iu" and pixels.min() >= 0 and pixels.max() <= 255
        return pixels.astype(np.uint8 if fits_a_byte else pixels.dtype)

    def _may_be_short(self, source: str | bytes) -> bool:
        """The header's number of frames may be an estimate, so anything under twice `num_frames` may be short."""
        return self.sampler.is_short(0) and self.sampler.is_short((_header(source).num_frames or 0) // 2)

    def _check_size(self, source: str | bytes) -> None:
        """Check the size of a file that the processor would decode whole. A function may sample the frames itself."""
        if not self.sampler.is_on and not self.reading.for_function and find_spec("torchcodec") is not None:
            found = _header(source)
            size_limits.check_video(found.num_frames, found.height, found.width)

    def _decode(self, value: object, feature: Feature | None, sample_frames: bool) -> VideoFrames:
        """Decode a file, or its segment. With `sample_frames`, decode only the frames that are sampled."""
        from torchcodec.decoders import VideoDecoder

        own = feature if isinstance(feature, Video) else Video()
        segment = Segment.of(value)
        # Exact seeking reads through the whole file first. A segment's frames are found by their times without it.
        seek_mode: Any = "approximate" if segment.has_times else own.seek_mode
        source = self.files.recording(value)
        decoder = VideoDecoder(source, stream_index=own.stream_index, seek_mode=seek_mode)
        found: Any = decoder.metadata
        span = segment.span(found.duration_seconds)
        if span is None and seek_mode != own.seek_mode:
            return self._decode(source, feature, sample_frames)
        fps = found.average_fps
        duration = found.duration_seconds if span is None else span[1] - span[0]  # type: ignore[operator]
        total = found.num_frames if span is None else max(1, round(duration * fps))
        metadata = {"total_num_frames": total, "fps": fps, "duration": duration}
        metadata |= {"height": found.height, "width": found.width}
        indices = self.sampler.indices(metadata) if sample_frames else np.arange(total)
        size_limits.check_video(len(indices), found.height, found.width)
        if span is None:
            frames = decoder.get_frames_at(indices.tolist())
        else:
            times = np.minimum(span[0] + (indices + 0.5) / fps, found.duration_seconds - 0.5 / fps)
            frames = decoder.get_frames_played_at((found.begin_stream_seconds + times).tolist())
        return VideoFrames(frames.data.numpy(), {**metadata, "frames_indices": indices.tolist()})

    def samples(self) -> list[np.ndarray]:
        random = np.random.default_rng(0)
        return [random.integers(0, 256, (*shape, 3), np.uint8) for shape in ((4, 64, 96), (8, 96, 64))]


class _TemporaryPath(str):
    """A path that can be weakly referenced, so that its file is deleted when it is garbage collected."""


def holds_video(feature: Feature, processor: Processor) -> bool:
    """Whether a column of an image processor's images is to be read as a video."""
    if not processor.takes_frames or isinstance(feature, Image):
        return False
    is_list_of_images = isinstance(feature, LISTS) and tensor_leaf(feature) is None
    return bool(processor.frame_options) or not is_list_of_images


def _channels_first(pixels: np.ndarray) -> np.ndarray:
    return np.moveaxis(pixels, 3, 1) if pixels.shape[3] in (1, 3) else pixels


def _is_one_image(value: object) -> bool:
    return (
        value.ndim < 4 if isinstance(value, np.ndarray) else not isinstance(value, list) and kind_of(value) == "images"
    )


def _is_file(value: object) -> bool:
    return "array" not in value if isinstance(value, dict) else not isinstance(value, (np.ndarray, list))


def _header(source: str | bytes) -> Any:
    from torchcodec.decoders import VideoDecoder

    return VideoDecoder(source, seek_mode="approximate").metadata


def _has_settings(value: object, feature: object) -> bool:
    has_own = isinstance(feature, Video) and (feature.stream_index is not None or feature.seek_mode != "exact")
    return has_own or Segment.of(value).has_times
