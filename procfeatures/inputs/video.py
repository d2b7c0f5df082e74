"""Video: files go to the processor, which samples frames as it decodes; frames and arrays go as they are."""

import os
import shutil
import tempfile
import weakref
from typing import Any, TypeGuard

import numpy as np
from datasets import Image, List, Video

from procfeatures.columns.marks import LISTS
from procfeatures.compat.hf_dataset import Feature
from procfeatures.errors import BadInput
from procfeatures.inputs.images import Images
from procfeatures.inputs.modality import Modality, file_of, open_file
from procfeatures.inputs.processor import Processor


class Videos(Modality):
    names = ("video", "videos", "clip", "frames", "video_path", "video_file")
    feature_type = Video

    def __init__(self, processor: Processor) -> None:
        super().__init__(processor)
        self._frames = Images(processor, "videos")

    def is_many(self, feature: Feature) -> bool:
        return super().is_many(feature) and not _is_frames(feature)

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
        source = file_of(value)
        if isinstance(source, str) and os.path.isfile(source):
            return source
        with open_file(source) as file, tempfile.NamedTemporaryFile(prefix="procfeatures-", delete=False) as copy:
            path = _TemporaryPath(copy.name)
            weakref.finalize(path, os.unlink, copy.name)
            shutil.copyfileobj(file, copy)
        return path

    def samples(self) -> list[np.ndarray]:
        random = np.random.default_rng(0)
        return [random.integers(0, 256, (*shape, 3), np.uint8) for shape in ((4, 64, 96), (8, 96, 64))]


class _TemporaryPath(str):
    """A path that can be weakly referenced, so that its file goes when it does."""


def _is_frames(feature: object) -> TypeGuard[List]:
    return isinstance(feature, LISTS) and isinstance(feature.feature, Image)
