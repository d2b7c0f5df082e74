"""Refuses `augment=` if a row has something on its image that would not move with it."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterator
from contextlib import suppress

import numpy as np
import pyarrow as pa
from datasets import Image

from procfeatures.chat.media import ChatModality
from procfeatures.columns.features import LISTS, innermost, plain_name
from procfeatures.columns.views import has_numbers, tensor_leaf, viewer
from procfeatures.compat.global_state import keep_random_state
from procfeatures.compat.hf_dataset import Feature
from procfeatures.compat.tensors import as_tensor
from procfeatures.errors import BadInput, ProcFeaturesError
from procfeatures.modalities.file_kinds import kind_of
from procfeatures.modalities.files import FileReader
from procfeatures.modalities.image import image_size
from procfeatures.modalities.image_files import open_image
from procfeatures.modalities.video import VideoFrames
from procfeatures.sources import RowSample
from procfeatures.transform.arguments import Inputs

_ROWS = 4
_COORDINATES = re.compile(r"(^|[_.])(b?box(es)?|keypoints|landmarks|points|polygons?|segmentation)$")


def check_nothing_is_left_behind(inputs: Inputs, sample: RowSample, removed: Collection[str]) -> None:
    """`removed` has the columns that the user drops."""
    media = inputs.mapping.get("images") or inputs.mapping.get("videos")
    if media is None:
        return
    moving = [target for target in inputs.targets if target.lies_on_image]
    moved = {column for target in moving for name in target.arguments for column in inputs.mapping.get(name, ())}
    settled = {*media, *moved, *inputs.reading.ignored.columns, *(set(removed) - set(inputs.used))}
    for column, feature in inputs.features.items():
        if column in settled or isinstance(inputs.modalities.get(column), ChatModality):
            continue
        ignored = inputs.reading.ignored.inside(column)
        for path, what in _on_the_image(inputs, sample.table[:_ROWS], media[0], column, feature):
            if not any(f"{plain_name(path)}.".startswith(f"{plain_name(column)}.{field}.") for field in ignored):
                raise ProcFeaturesError(
                    f"{path!r} holds {what}, which augment= would leave behind when it moves the image. Have it read, "
                    'with box_format= or under "images", "segmentation_maps", "depth_maps" or "keypoints" in inputs=, '
                    f'or pass ignore="{path}" to leave it as it is.'
                )


def _on_the_image(
    inputs: Inputs, rows: pa.Table, media: str, column: str, feature: Feature
) -> Iterator[tuple[str, str]]:
    """The dotted path and a description of each part of a column that seems to lie on the image."""
    for path, field in _fields(column, feature):
        if isinstance(innermost(field), Image):
            yield path, "images"
        elif _COORDINATES.search(plain_name(path)) and isinstance(field, LISTS) and tensor_leaf(field):
            yield path, "coordinates"
    for row in range(len(rows)):
        chunk = rows[column][row : row + 1].combine_chunks()
        cell = viewer(chunk, feature)(0) if has_numbers(feature) else chunk[0].as_py()
        for path, pixels in _pixels_in(column, cell):
            with keep_random_state(), suppress(BadInput):  # A bad row is reported when it is processed.
                if _covers(pixels, inputs.read(rows[row : row + 1], media, quickly=True)[0]):
                    yield path, "an array or image of the image's size"


def _fields(path: str, feature: Feature) -> Iterator[tuple[str, Feature]]:
    fields = innermost(feature)
    if not isinstance(fields, dict):
        yield path, feature
        return
    for name, field in fields.items():
        yield from _fields(f"{path}.{name}", field)


def _pixels_in(path: str, value: object) -> Iterator[tuple[str, np.ndarray]]:
    """The arrays in a value, and the images that it holds as bytes or as paths on this machine."""
    if isinstance(value, np.ndarray) and value.ndim > 1:
        yield path, value
    elif isinstance(value, dict):
        for name, field in value.items():
            yield from _pixels_in(f"{path}.{name}", field)
    elif isinstance(value, list) and value:
        yield from _pixels_in(path, value[0])
    elif kind_of(value) == "images" and (isinstance(value, bytes) or os.path.isfile(str(value))):
        with suppress(BadInput, OSError):
            yield path, np.asarray(open_image(FileReader().read(value)))


def _covers(pixels: np.ndarray, media: object) -> bool:
    """Whether `pixels` have the size of the row's image or video, and are not that image itself."""
    first = media[0] if isinstance(media, list) and media else media
    if isinstance(first, list):
        return False
    image = first.pixels if isinstance(first, VideoFrames) else first
    size = image_size(image)
    if size not in (pixels.shape[-2:], pixels.shape[-3:-1]):
        return False
    return not _is_same_image(pixels, image)


def _is_same_image(pixels: np.ndarray, image: object) -> bool:
    """As for a column with the path of the file that the image came from. That file may be grey, or have alpha."""
    own = as_tensor(image).numpy()
    other = np.moveaxis(np.atleast_3d(pixels), 2, 0)[:3]
    return own.shape[1:] == other.shape[1:] and len(other) in (1, len(own)) and bool((own == other).all())
