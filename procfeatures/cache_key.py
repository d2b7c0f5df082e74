"""The cache key of a split: everything that its processed rows depend on."""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash

from .arrays import is_list, storage
from .chat import SOURCES
from .digest import Unhashable, digest, file_version
from .marks import LISTS
from .modality import is_string
from .probe import arrow_rows
from .recipe import Recipe

_LIBRARIES = ("transformers", "tokenizers", "datasets", "torch", "torchvision", "torchcodec", "numpy", "pillow")
_PINNED = re.compile(r"hf://[^@]+@[0-9a-f]{40}/")  # a file of one commit on the Hub never changes
_SAMPLE = 64


def cache_key(recipe: Recipe) -> str:
    """Raises `Unhashable` if something cannot be hashed."""
    step, policy = recipe.step, recipe.policy
    wrapped = step.call.wrapped
    files = xxhash.xxh3_128()
    for path in files_behind(recipe):
        files.update(ascii(_version_of(path)).encode())
    return digest(
        [
            recipe.source,
            files.hexdigest(),
            wrapped.processor,
            [wrapped.options, wrapped.shared, wrapped.chat, wrapped.stated_rate, step.call.inputs.wiring],
            [step.remove_columns, step.skip, policy.dtypes, policy.casts, policy.compact],
            [getattr(step.call, "function", None), step.has_function and recipe.batch_size],
            _versions(),
        ]
    )


def files_behind(recipe: Recipe) -> Iterator[str]:
    """The paths in the columns that may be read. A function may read any, and open any string that names a file."""
    inputs, source = recipe.step.call.inputs, arrow_rows(recipe.source)
    media = [column for column, modality in inputs.modalities.items() if modality.reads_files]
    sample = source[np.linspace(0, len(source) - 1, min(len(source), _SAMPLE)).astype(int).tolist()]
    routes = []
    for name in inputs.features if recipe.step.has_function else inputs.columns:
        for route, certain in _routes((name,), inputs.features[name], name in media):
            if certain or (recipe.step.has_function and any(map(os.path.isfile, _strings(sample, route)))):
                routes.append(route)
    for table in source.iter(10_000) if routes else ():
        for route in routes:
            yield from _strings(table, route)


def _routes(route: tuple[str, ...], feature: Any, is_media: bool) -> Iterator[tuple[tuple[str, ...], bool]]:
    """The way to each string in a feature, and whether it is sure to be a path."""
    if isinstance(feature, LISTS):
        yield from _routes(route, feature.feature, is_media)
    elif isinstance(feature, dict):
        for name, field in feature.items():
            yield from _routes((*route, name), field, is_media)
    elif is_string(feature):
        yield route, is_media and (len(route) == 1 or route[-1] in SOURCES)
    elif hasattr(feature, "embed_storage"):  # Image, Audio, Video and the like
        yield (*route, "path"), True


def _strings(table: pa.Table, route: tuple[str, ...]) -> Iterator[str]:
    for array in table[route[0]].chunks:
        for name in (*route[1:], None):
            while is_list(storage(array).type):
                array = storage(array).flatten()
            if name is None:
                break
            fields = dict(zip((field.name for field in array.type), array.flatten(), strict=True))
            array = fields[name]
            # Where a file's bytes or samples are in the row, its path is only a name.
            for content in fields.keys() & {"bytes", "array"} if name == "path" else ():
                array = array.filter(fields[content].is_null())
                break
        yield from filter(None, array.to_pylist())


def _version_of(path: str) -> Any:
    outermost = path.rpartition("::")[2].removeprefix("file://")  # as in zip://inner.jpg::/data/archive.zip
    if "://" not in outermost[:16]:
        return os.path.isabs(outermost) or os.getcwd(), file_version(outermost)
    if not _PINNED.match(outermost):
        raise Unhashable(f"the file behind {path!r:.100} may change without notice")
    return None


@cache
def _versions() -> list[Any]:
    own_code = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    versions: list[Any] = [sys.version_info[:2], xxhash.xxh3_128_hexdigest(own_code)]
    for name in _LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            versions.append((name, metadata.version(name)))
    return versions
