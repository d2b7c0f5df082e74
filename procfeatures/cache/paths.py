"""Where the cache is, and how its files are named. It imports little, so that the command line starts quickly."""

import os
from contextlib import suppress
from pathlib import Path

from procfeatures.compat.hf_cache import datasets_cache
from procfeatures.hashing.files import checksum

#: The name prefix of a temporary folder, such as that of a result that is not cached.
TEMPORARY = "procfeatures-"
#: The full prefix for a result that is not cached. It is more specific because other folders in the system's temporary
#: folder may also start with the package's name.
UNCACHED = f"{TEMPORARY}uncached_result_"
#: The folder in the cache that remembers the hashes of large files.
SAVED_HASHES = "hashes"


def cache_root(cache_dir: str | os.PathLike[str] | None) -> Path:
    return Path(cache_dir or datasets_cache()).expanduser().absolute() / "procfeatures"


def info_path(path: Path) -> Path:
    return path.with_suffix(".json")


def delete(path: Path) -> None:
    for each in (info_path(path), path):
        with suppress(OSError):  # On Windows, another process may have it mapped.
            each.unlink()


def checksum_in(path: Path) -> str:
    return path.stem.rpartition("-")[2]


def is_intact(path: Path) -> bool:
    """Whether a shard's file matches the checksum in its name. This reads the whole file."""
    try:
        return checksum_in(path) == checksum(path)
    except OSError:
        return False
