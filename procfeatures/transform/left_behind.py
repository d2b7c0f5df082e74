"""Refuses `augment=` if a row has something on its image that would not move with it."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress

import numpy as np
import pyarrow as pa
from datasets import Image

from procfeatures.chat.media import ChatModality
from procfeatures.columns.features import innermost, plain_name
from procfeatures.columns.shapes import rank_of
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
_COORDINATES = re.compile(
    r"(^|_)(b?box(es)?|key_?points|kps|kpts|joints|landmarks|points|polygons?|segmentations?)(_?\dd)?(_|$)"
)
# The ending of a name that says something about boxes or points, and not where they are.
_NOT_PLACES = re.compile(r"(^|_)(scores?|conf|confidences?|labels?|class(es)?|ids?|names?|areas?|vis|visib\w+)$")
_X = re.compile(r"(?<![a-z])x(?=(min|max|c|center|centre)?(?![a-z]))")
_SIZES = re.compile("res|size|scale|dpi|spacing")
_MAPS = re.compile(r"(^|_)(masks?|depths?|disparity|flow|heatmaps?|normals?|trimaps?)(_|$)")
_ARRAY_FILES = (".npy", ".npz", ".pt", ".h5", ".mat", ".pfm", ".exr", ".flo")


def check_nothing_is_left_behind(inputs: Inputs, sample: RowSample, removed: Collection[str]) -> None:
    """`removed` has the columns that the user drops."""
    media = inputs.mapping.get("images") or inputs.mapping.get("videos")
    if media is None:
        return
    moving = [target for target in inputs.targets if target.lies_on_image]
    moved = {column for target in moving for name in target.arguments for column in inputs.mapping.get(name, ())}
    settled = {*media, *moved, *inputs.reading.ignored.columns, *(set(removed) - set(inputs.used))}
    if points := _x_and_y({name: feature for name, feature in inputs.features.items() if name not in settled}):
        raise ProcFeaturesError(
            f"{points} look like coordinates, which augment= would leave behind when it moves the image. Group them "
            f"and have them read {_ways_to_read(inputs)}, or pass ignore={points} to leave them as they are."
        )
    for column, feature in inputs.features.items():
        if column in settled or isinstance(inputs.modalities.get(column), ChatModality):
            continue
        ignored = inputs.reading.ignored.inside(column)
        for path, what in _on_the_image(inputs, sample.table, media[0], column, feature):
            if not any(f"{plain_name(path)}.".startswith(f"{plain_name(column)}.{field}.") for field in ignored):
                raise ProcFeaturesError(
                    f"{path!r} holds {what}, which augment= would leave behind when it moves the image. Have it read "
                    f'{_ways_to_read(inputs)}, or pass ignore="{path}" to leave it as it is.'
                )


def _ways_to_read(inputs: Inputs) -> str:
    taken = inputs.processor.arguments()
    keys = ["images", *taken & {"segmentation_maps"}, "depth_maps", "keypoints"]
    return f"under one of {keys} in inputs=" + (" or with box_format=" if "annotations" in taken else "")


def _on_the_image(
    inputs: Inputs, rows: pa.Table, media: str, column: str, feature: Feature
) -> Iterator[tuple[str, str]]:
    """The dotted path and a description of each part of a column that seems to lie on the image."""
    yield from ((path, "images") for path, field in _fields(column, feature) if isinstance(innermost(field), Image))
    yield from ((path, "coordinates") for path in _coordinates(column, feature))
    is_unseen = rows[column].null_count == len(rows) > 0
    if tensor_leaf(feature) and rank_of(feature) > 1 and is_unseen:
        yield column, "arrays that may have the image's size"
    compared: Counter[str] = Counter()
    for row in range(len(rows)):
        chunk = rows[column][row : row + 1].combine_chunks()
        cell = viewer(chunk, feature)(0) if has_numbers(feature) else chunk[0].as_py()
        for path, value in _leaves(column, cell):
            if isinstance(value, str) and (what := _named_in(_last_name(path), value)):
                yield path, what
            if compared[path] == _ROWS or (pixels := _pixels_of(value)) is None:
                continue
            compared[path] += 1
            with keep_random_state(), suppress(BadInput):  # A bad row is reported when it is processed.
                if _covers(pixels, inputs.read(rows[row : row + 1], media, quickly=True)[0]):
                    yield path, "an array or image of the image's size"
            if _MAPS.search(_last_name(path)):  # A heatmap is often smaller than its image.
                yield path, "maps"


def _last_name(path: str) -> str:
    return plain_name(path.rpartition(".")[2])


def _names_coordinates(name: str) -> bool:
    return bool(_COORDINATES.search(name)) and not _NOT_PLACES.search(name)


def _coordinates(path: str, feature: Feature) -> list[str]:
    """The paths of boxes, points and run-length masks, as lists of numbers or as dicts."""
    fields = innermost(feature)
    is_named = _names_coordinates(_last_name(path))
    if not isinstance(fields, dict):
        return [path] if is_named and tensor_leaf(feature) and rank_of(feature) else []
    if inner := [found for name, field in fields.items() for found in _coordinates(f"{path}.{name}", field)]:
        return inner
    has_numeric_field = any(tensor_leaf(field) for _, field in _fields(path, feature))
    is_run_length = {"size", "counts"} <= fields.keys()
    return [path] if is_run_length or (is_named and has_numeric_field) or _x_and_y(fields) else []


def _x_and_y(fields: Mapping[str, Feature]) -> list[str]:
    """The numeric fields that pair up as coordinates, as "xmin" and "ymin" or "nose_x" and "nose_y" do."""
    numbers = {plain_name(name): name for name, field in fields.items() if tensor_leaf(field)}
    xs = [name for name in numbers if _X.search(name) and not _SIZES.search(name) and _X.sub("y", name) in numbers]
    return [numbers[name] for x in xs for name in (x, _X.sub("y", x))]


def _named_in(name: str, text: str) -> str | None:
    """What a string holds if it is JSON text of coordinates, or the path of a map that need not be on this machine."""
    if _names_coordinates(name) and re.match(r"[\[{].*\d", text, re.DOTALL):
        return "coordinates"
    is_path = text.lower().endswith(_ARRAY_FILES) or kind_of(text) == "images"
    return "the paths of maps" if is_path and _MAPS.search(name) else None


def _fields(path: str, feature: Feature) -> Iterator[tuple[str, Feature]]:
    fields = innermost(feature)
    if not isinstance(fields, dict):
        yield path, feature
        return
    for name, field in fields.items():
        yield from _fields(f"{path}.{name}", field)


def _leaves(path: str, value: object) -> Iterator[tuple[str, object]]:
    """The values inside dicts, and the first of each list."""
    if isinstance(value, dict):
        for name, field in value.items():
            yield from _leaves(f"{path}.{name}", field)
    elif isinstance(value, list) and value:
        yield from _leaves(path, value[0])
    else:
        yield path, value


def _pixels_of(value: object) -> np.ndarray | None:
    """An array, or the image or array that a value holds as bytes or as a path on this machine."""
    if isinstance(value, np.ndarray):
        return value if value.ndim > 1 else None
    with suppress(BadInput, OSError, ValueError):
        if isinstance(value, str) and value.endswith(".npy"):
            return np.load(value, mmap_mode="r")
        if kind_of(value) == "images" and (isinstance(value, bytes) or os.path.isfile(str(value))):
            return np.asarray(open_image(FileReader().read(value)))
    return None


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
    if pixels.ndim > 3:
        return False
    own = as_tensor(image).numpy()
    other = np.moveaxis(np.atleast_3d(pixels), 2, 0)[:3]
    return own.shape[1:] == other.shape[1:] and len(other) in (1, len(own)) and bool((own == other).all())
