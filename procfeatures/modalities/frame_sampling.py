"""Chooses the frames of a video that `num_frames` and `fps` ask for."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
import torch

from procfeatures.compat import hf_processor
from procfeatures.errors import BadInput
from procfeatures.processor import Processor


class FrameSampler:
    """Samples as the video processor would, and also where it cannot: clips, short videos, and image processors."""

    def __init__(self, processor: Processor, kind: str, is_random: bool) -> None:
        self._part = processor.parts[kind]
        self._options = {**processor.kwargs[kind], **processor.frame_options}
        self._is_random = is_random
        self.num_frames: int | None = self._options.get("num_frames")
        self._fps: float | None = self._options.get("fps")
        #: False for an image processor, which takes the frames that it is given.
        self.processor_samples = hasattr(self._part, "sample_frames")
        default = getattr(self._part, "do_sample_frames", bool(processor.frame_options))
        self.is_on = bool(self._options.pop("do_sample_frames", default))

    @cached_property
    def takes_clips(self) -> bool:
        """Whether `num_frames` and `fps` are both given, and so describe a clip. Few processors have a use for both."""
        if not self.num_frames or not self._fps:
            return False
        return self._by_processor({"total_num_frames": 10_000, "fps": 25, "duration": 400}) is None

    def indices(self, metadata: Mapping[str, Any]) -> np.ndarray:
        total = metadata["total_num_frames"]
        if not self.is_on:
            return np.arange(total)
        if self.takes_clips:
            return self._clip(total, metadata.get("fps"))
        if not self.processor_samples or (self.is_short(total) and self._by_processor(metadata) is None):
            return self._by_ourselves(metadata)
        return hf_processor.sampled_frames(self._part, metadata, self._options)

    def is_short(self, total: int) -> bool:
        """Whether a video has fewer frames than `num_frames`, which most processors refuse."""
        return self.num_frames is not None and self._fps is None and total < self.num_frames

    def _by_processor(self, metadata: Mapping[str, Any]) -> np.ndarray | None:
        try:
            return hf_processor.sampled_frames(self._part, metadata, self._options) if self.processor_samples else None
        except ValueError:
            return None

    def _by_ourselves(self, metadata: Mapping[str, Any]) -> np.ndarray:
        total = metadata["total_num_frames"]
        if self.num_frames:
            return _evenly(self.num_frames, total)
        if not metadata.get("fps"):
            raise BadInput("fps= needs a video file, which has a frame rate. Pass num_frames", blames_option=True)
        return _evenly(max(1, int(total / metadata["fps"] * self._fps)), total)

    def _clip(self, total: int, own_fps: float | None) -> np.ndarray:
        """A clip from the middle, or from anywhere under `augment=`. Frames without a rate are taken to have `fps`."""
        assert self.num_frames and self._fps
        step = own_fps / self._fps if own_fps else 1
        offsets = (np.arange(self.num_frames) * step + 1e-6).astype(int)
        spare = total - 1 - offsets[-1]
        if spare < 0:
            return _evenly(self.num_frames, total)
        return offsets + (int(torch.randint(spare + 1, ())) if self._is_random else spare // 2)


def _evenly(count: int, total: int) -> np.ndarray:
    return np.arange(count) * total // count
