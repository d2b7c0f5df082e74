"""Two numbers for a file: a quick one that any write changes, and one for what it holds."""

import os
import stat
from functools import lru_cache, partial
from pathlib import Path

import xxhash

_STAMPED = stat.S_IFREG, stat.S_IFDIR
_LARGEST_READ = 256 << 20  # A larger file, such as a long video, is known by its stamp alone.


def stamp(path: str | Path) -> int:
    """Of the path, and the size and times of its file or folder. For zip://a.jpg::/data/all.zip, that is all.zip."""
    return xxhash.xxh3_64_intdigest(ascii((str(path), _version(outermost(str(path))))).encode())


def content(path: str) -> int:
    version = _version(outermost(path))
    if version is None or version[0] > _LARGEST_READ or path != outermost(path):
        return stamp(path)
    return _content(path, version)


def content_at(path: str) -> int:
    """Of the path too, so that a sum of these changes when two files change places."""
    return xxhash.xxh3_64_intdigest(ascii((path, content(path))).encode())


def checksum(path: str | Path) -> str:
    whole = xxhash.xxh3_128()
    with open(path, "rb", buffering=0) as file:
        for block in iter(partial(file.read, 1 << 18), b""):
            whole.update(block)
    return whole.hexdigest()


def outermost(path: str) -> str:
    return path.rpartition("::")[2].removeprefix("file://")


@lru_cache(4096)
def _content(path: str, version: tuple[int, ...]) -> int:
    try:
        return int(checksum(path), 16)
    except OSError:
        return stamp(path)


def _version(path: str) -> tuple[int, ...] | None:
    try:
        found = os.stat(path)
    except (OSError, ValueError):
        return None
    return (found.st_size, found.st_mtime_ns, found.st_ctime_ns) if stat.S_IFMT(found.st_mode) in _STAMPED else None
