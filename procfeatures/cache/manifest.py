"""The small JSON file that describes a cache entry. Its modification time is the time of the entry's last use."""

from __future__ import annotations

import json
import os
import uuid
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from datasets import Dataset

NAME = "manifest.json"


@dataclass(frozen=True)
class Manifest:
    #: Descriptions of the call and of the source for display, and a hash of the source.
    processor: str
    source: str
    source_hash: str
    rows: int
    seed: int = 0
    #: A hash of the first source row's inputs. A source that has grown since uses it to find this entry.
    first_row: str = ""
    #: Only the shards of this generation count. A new one starts when the rows are to be made again.
    generation: str = field(default_factory=lambda: uuid.uuid4().hex)
    #: How many calls have worked on this generation.
    attempts: int = 0
    is_finished: bool = False
    #: The files of the finished result, each with its `version_of` at a time when it was known to be intact.
    files: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def read(cls, folder: Path) -> Manifest | None:
        try:
            return cls(**json.loads((folder / NAME).read_bytes()))
        except (OSError, ValueError, TypeError):
            return None

    def write(self, folder: Path) -> None:
        write_json(folder / NAME, vars(self), indent=2)

    def is_known_intact(self, path: Path) -> bool:
        """Whether a file is unchanged since it was recorded as intact, so that its checksum need not be verified."""
        return self.is_finished and self.files.get(path.name) == version_of(path)


def version_of(path: Path) -> str:
    """A file's size and modification time. Any write changes it, but unlike a stamp, a new hard link does not."""
    try:
        found = path.stat()
    except OSError:
        return "missing"
    return f"{found.st_size}-{found.st_mtime_ns}"


def temporary_in(folder: Path) -> Path:
    return folder / f"{uuid.uuid4().hex}.partial"


def write_json(path: Path, value: object, indent: int | None = None) -> None:
    """Write a JSON file atomically."""
    temporary = temporary_in(path.parent)
    try:
        temporary.write_text(json.dumps(value, indent=indent))
        os.replace(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)


def record_use(folder: Path) -> None:
    with suppress(OSError):
        os.utime(folder / NAME)


def describe_source(source: Dataset) -> str:
    """A short description of a source, for `procfeatures cache ls`."""
    if source.info.dataset_name:
        return source.info.dataset_name + (f"/{source.split}" if source.split else "")
    return os.path.dirname(source.cache_files[0]["filename"]) if source.cache_files else "in memory"
