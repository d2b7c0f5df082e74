"""The files behind a source's path columns. Each shard records their state, so a changed file costs one shard."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import xxhash
from datasets import Dataset

from procfeatures.columns.arrays import is_list, storage
from procfeatures.columns.marks import LISTS, innermost, is_string
from procfeatures.compat.hf_dataset import Feature
from procfeatures.hashing.digest import Unhashable, file_version
from procfeatures.inputs.chat import SOURCES, Chat, paths_in
from procfeatures.transform.base import Transform

# A column's name, then the fields that lead to strings in it.
Route = tuple[str, ...]

_PINNED = re.compile(r"hf://[^@]+@[0-9a-f]{40}/")  # a file of one commit on the Hub never changes
_JSON = "{}"  # ends a route to JSON text, inside which the paths are
_SAMPLE = 64
_SCAN = 10_000


@dataclass(frozen=True)
class Files:
    """Where in a row there are paths, and the folder that each is relative to."""

    routes: tuple[tuple[Route, str], ...] = ()

    @classmethod
    def behind(cls, source: Dataset, transform: Transform) -> "Files":
        """The media inputs are sure to name files. Any other string does if a sample finds one in some folder."""
        inputs, (columns, folders) = transform.inputs, transform.file_sources()
        media = [column for column, modality in inputs.modalities.items() if modality.reads_files]
        sample = source[np.linspace(0, len(source) - 1, min(len(source), _SAMPLE)).astype(int).tolist()]
        routes = []
        for name in columns:
            is_json_text = isinstance(inputs.modalities.get(name), Chat) and is_string(innermost(inputs.features[name]))
            own = _routes((name,), inputs.features[name], name in media)
            for route, certain in [((name, _JSON), True)] if is_json_text and name in media else own:
                for folder in [""] if certain else folders:
                    if certain or any(os.path.isfile(os.path.join(folder, s)) for s in _strings(sample, route)):
                        routes.append((route, folder))
        return cls(tuple(routes))

    def paths(self, table: pa.Table) -> list[str]:
        return [os.path.join(folder, path) for route, folder in self.routes for path in _strings(table, route)]

    def scan(self, source: Dataset, start: int, stop: int) -> Iterator[str]:
        for first in range(start, stop, _SCAN) if self.routes else ():
            yield from self.paths(source[first : min(first + _SCAN, stop)])


def stamp(path: str) -> int:
    """A number for a file's present state. A shard's stamp is the sum for its rows, however they were batched."""
    return xxhash.xxh3_64_intdigest(ascii((path, file_version(_outermost(path)))).encode())


def check_stampable(path: str) -> None:
    if "://" in _outermost(path)[:16] and not _PINNED.match(_outermost(path)):
        raise Unhashable(f"the file behind {path!r:.100} may change without notice")


def _outermost(path: str) -> str:
    return path.rpartition("::")[2].removeprefix("file://")  # as in zip://inner.jpg::/data/archive.zip


def _routes(route: Route, feature: Feature, is_media: bool) -> Iterator[tuple[Route, bool]]:
    """The way to each string in a feature, and whether it is sure to be a path."""
    if isinstance(feature, LISTS):
        yield from _routes(route, feature.feature, is_media)
    elif isinstance(feature, dict):
        for name, field in feature.items():
            yield from _routes((*route, name), field, is_media)
    elif is_string(feature):
        yield route, is_media and (len(route) == 1 or route[-1] in set(SOURCES) - {"base64"})
    elif type(feature).__name__ == "Json" and is_media:
        yield (*route, _JSON), True
    elif hasattr(feature, "embed_storage"):  # Image, Audio, Video and the like
        yield (*route, "path"), True


def _strings(table: pa.Table, route: Route) -> Iterator[str]:
    for array in table[route[0]].chunks:
        for name in (*route[1:], None):
            while is_list(storage(array).type):
                array = storage(array).flatten()
            if name in (None, _JSON):
                break
            fields = dict(zip((field.name for field in array.type), array.flatten(), strict=True))
            array = fields[name]
            # Where a file's bytes or samples are in the row, its path is only a name.
            for content in fields.keys() & {"bytes", "array"} if name == "path" else ():
                array = array.filter(fields[content].is_null())
                break
        strings = filter(None, storage(array).to_pylist())
        for string in strings:
            if route[-1] == _JSON:
                with suppress(ValueError):  # It is a bad row, which is reported when it is processed.
                    yield from paths_in(json.loads(string))
            elif not string.startswith("data:"):
                yield string
