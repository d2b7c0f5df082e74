"""Finding the paths of files in a source's rows."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
from datasets import Dataset

from procfeatures.chat.media import SOURCES, ChatModality, paths_in
from procfeatures.columns.arrays import is_list, list_lengths, storage
from procfeatures.columns.features import LISTS, innermost, is_string
from procfeatures.compat.hf_dataset import Feature
from procfeatures.errors import without_secrets
from procfeatures.hashing.files import outermost
from procfeatures.hashing.objects import Unhashable
from procfeatures.hashing.path_strings import look_like_paths
from procfeatures.transform.arguments import Inputs
from procfeatures.transform.base import Transform

# A column's name, then the fields that lead to strings in it.
Route = tuple[str, ...]

_PINNED = re.compile(r"hf://[^@]+@[0-9a-f]{40}/")  # a file of one commit on the Hub never changes
_JSON = "{}"  # ends a route to JSON text, inside which the paths are
_SCAN = 10_000


@dataclass(frozen=True)
class Files:
    """Where in a row there may be paths."""

    #: Each route, and whether its strings are sure to be paths.
    routes: tuple[tuple[Route, bool], ...] = ()
    #: The routes whose strings are relative to a folder, and that folder.
    folders: Mapping[Route, str] = field(default_factory=dict)

    @classmethod
    def behind(cls, transform: Transform) -> "Files":
        """Where a transform's source may have paths.

        Media inputs name files. With a `function=` any string may be a path, because the function can open files in
        ways that we cannot observe.
        """
        inputs = transform.inputs
        is_function = transform.code.function is not None
        routes: list[tuple[Route, bool]] = []
        names = inputs.features if is_function else dict.fromkeys(inputs.columns)
        for name in names:
            feature = inputs.features[name]
            modality = inputs.modalities.get(name)
            is_media = modality is not None and modality.reads_files
            if is_media and isinstance(modality, ChatModality) and is_string(innermost(feature)):
                routes.append(((name, _JSON), True))
            else:
                routes += [each for each in _routes((name,), feature, is_media) if is_function or each[1]]
        folders = _panoptic_masks(inputs)
        return cls((*routes, *((route, True) for route in folders)), folders)

    def named(self, table: pa.Table, only_certain: bool = False) -> Iterator[tuple[int, str]]:
        """Each string that is a path or looks like one, with its row."""
        for route, is_certain in self.routes:
            if is_certain or not only_certain:
                folder = self.folders.get(route, "")
                yield from ((row, os.path.join(folder, path)) for row, path in _strings(table, route, is_certain))

    def scan(self, source: Dataset, start: int, stop: int, only_certain: bool = False) -> Iterator[str]:
        if not any(is_certain or not only_certain for _, is_certain in self.routes):
            return
        for first in range(start, stop, _SCAN):
            yield from (path for _, path in self.named(source[first : min(first + _SCAN, stop)], only_certain))


def _panoptic_masks(inputs: Inputs) -> dict[Route, str]:
    """For COCO's panoptic form, the processor itself opens each row's `file_name` in the folder `masks_path`."""
    folder = inputs.processor.kwargs.get("images", {}).get("masks_path")
    columns = [name for name in inputs.mapping.get("annotations", ()) if isinstance(inputs.features[name], dict)]
    return {(name, "file_name"): str(folder) for name in columns if folder and "file_name" in inputs.features[name]}


def check_stampable(path: str) -> None:
    if "://" in outermost(path)[:16] and not _PINNED.match(outermost(path)):
        raise Unhashable(f"the file behind {without_secrets(path)!r:.100} may change without notice")


def _routes(route: Route, feature: Feature, is_media: bool) -> Iterator[tuple[Route, bool]]:
    """The route to each string in a feature, and whether it is sure to be a path."""
    if isinstance(feature, LISTS):
        yield from _routes(route, feature.feature, is_media)
    elif isinstance(feature, dict):
        for name, inner in feature.items():
            yield from _routes((*route, name), inner, is_media)
    elif is_string(feature):
        yield route, is_media and (len(route) == 1 or route[-1] in set(SOURCES) - {"base64"})
    elif type(feature).__name__ == "Json" and is_media:
        yield (*route, _JSON), True
    elif hasattr(feature, "embed_storage"):  # Image, Audio, Video and the like
        yield (*route, "path"), True


def _strings(table: pa.Table, route: Route, is_certain: bool) -> Iterator[tuple[int, str]]:
    """The strings at the end of a route, each with its row. Without `is_certain`, only those that look like paths."""
    first = 0
    for chunk in table[route[0]].chunks:
        array, rows = _follow(chunk, route[1:])
        rows = rows + first
        first += len(chunk)
        if array.null_count == len(array):
            continue
        if not is_certain:
            array = array.cast(pa.large_string())
            matches = look_like_paths(array)
            array = array.filter(matches)
            rows = rows[matches.to_numpy(zero_copy_only=False)]
        for row, string in zip(rows.tolist(), array.to_pylist(), strict=True):
            if string and route[-1] == _JSON:
                with suppress(ValueError):  # It is a bad row, which is reported when it is processed.
                    yield from ((row, path) for path in paths_in(json.loads(string)))
            elif string and not string.startswith("data:"):
                yield row, string


def _follow(array: pa.Array, fields: Route) -> tuple[pa.Array, np.ndarray]:
    """The strings at the end of these fields, and the row of each."""
    rows = np.arange(len(array))
    for name in (*fields, None):
        while is_list(storage(array).type):
            rows = rows.repeat(np.maximum(list_lengths(array), 0))
            array = storage(array).flatten()
        if name in (None, _JSON):
            break
        children = dict(zip((each.name for each in array.type), array.flatten(), strict=True))
        array = children[name]
        # If the row holds a file's bytes or samples, its path is only a name and is never opened.
        held = next((children[each] for each in ("bytes", "array") if name == "path" and each in children), None)
        if held is not None and not held.null_count:
            return pa.nulls(0), rows[:0]
        if held is not None:
            array = array.filter(held.is_null())
            rows = rows[held.is_null().to_numpy(zero_copy_only=False)]
    return storage(array), rows
