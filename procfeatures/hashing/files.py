"""Hashes of a file: a quick `stamp` of its metadata, which any write changes, and a hash of its `content`."""

import os
import stat
from functools import lru_cache, partial
from pathlib import Path

import xxhash

_STAMPED = stat.S_IFREG, stat.S_IFDIR
_LARGEST_READ = 256 << 20  # For a larger file, such as a long video, the stamp stands in for the content.


def stamp(path: str | Path) -> int:
    """A hash of a path and of the size and times of its file or folder.

    For a path into an archive, such as zip://a.jpg::/data/all.zip, the size and times are the archive's.
    """
    return xxhash.xxh3_64_intdigest(ascii((str(path), _version(outermost(str(path))))).encode())


def content(path: str) -> int:
    """A hash of a file's bytes. It falls back to `stamp` for a file that is large, unreadable or in an archive."""
    version = _version(outermost(path))
    if version is None or version[0] > _LARGEST_READ or path != outermost(path):
        return stamp(path)
    return _content(path, version)


def content_at(path: str) -> int:
    """A hash of a file's content and its path, so that a sum of such hashes changes when two files are swapped."""
    return xxhash.xxh3_64_intdigest(ascii((path, content(path))).encode())


def checksum(path: str | Path) -> str:
    whole = xxhash.xxh3_128()
    with open(path, "rb", buffering=0) as file:
        for block in iter(partial(file.read, 1 << 18), b""):
            whole.update(block)
    return whole.hexdigest()


def outermost(path: str) -> str:
    """The last part of a chained fsspec path: /data/all.zip for zip://a.jpg::/data/all.zip."""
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
