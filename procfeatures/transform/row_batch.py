"""Puts one row's arguments in the form of a batch, as a processor takes them."""

from __future__ import annotations

import numpy as np
import PIL.Image

from procfeatures.compat.hf_stream import Row
from procfeatures.errors import BadInput
from procfeatures.modalities.image import BAND_OPTIONS, has_bands
from procfeatures.modalities.registry import MEDIA
from procfeatures.modalities.video import VideoFrames
from procfeatures.processor import Processor


def as_batch(processor: Processor, row: Row) -> tuple[Processor, dict[str, list]]:
    """The processor with any options that this row needs, and a batch of the row."""
    absent = [n for n, v in row.items() if v is None or (n in MEDIA and isinstance(v, list) and not v)]
    if len(absent) == len(row):
        raise BadInput("expected an input, found an empty list")
    # Audio clips and videos go as one flat list. Images are nested, which tells the processor they are one row's.
    batch = {
        name: value if name in ("audio", "videos") and isinstance(value, list) else [value]
        for name, value in row.items()
        if name not in absent
    }
    images = row.get("images")
    if isinstance(images, VideoFrames):
        batch["images"] = [list(map(_as_image, images.pixels))]
    elif has_bands(images):
        processor = processor.with_options("images", **BAND_OPTIONS)
    videos: list = batch.get("videos", [])
    if videos and isinstance(videos[0], VideoFrames):
        batch["videos"] = [video.pixels for video in videos]
        if videos[0].metadata is not None:  # They are sampled already.
            batch["video_metadata"] = [dict(video.metadata) for video in videos]
            processor = processor.with_options("videos", do_sample_frames=False)
    return processor, batch


def _as_image(frame: np.ndarray) -> object:
    is_rgb = frame.dtype == np.uint8 and len(frame) == 3
    return PIL.Image.fromarray(np.moveaxis(frame, 0, 2)) if is_rgb else frame
