"""The small JSON file that says what a cache entry is. Its time of change is that of the entry's last use."""

from __future__ import annotations

import json
import os
import uuid
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from datasets import Dataset

NAME = "manifest.json"


@dataclass(frozen=True)
class Manifest:
    #: The call and the source in words, and a hash of the source.
    processor: str
    source: str
    source_hash: str
    rows: int
    seed: int = 0
    #: A hash of the first source row's inputs, by which a longer source finds this entry.
    first_row: str = ""
    #: Only the shards of this generation count. A new one starts when the rows are to be made again.
    generation: str = field(default_factory=lambda: uuid.uuid4().hex)
    #: How many calls have worked on this generation.
    attempts: int = 0
    is_finished: bool = False
    #: The files of the finished result, each with its `version_of` at a time when it was known to be whole.
    files: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def read(cls, folder: Path) -> Manifest | None:
        try:
            return cls(**json.loads((folder / NAME).read_bytes()))
        except (OSError, ValueError, TypeError):
            return None

    def write(self, folder: Path) -> None:
        write_json(folder / NAME, vars(self), indent=2)

    def vouches_for(self, path: Path) -> bool:
        """Whether the file is known to be whole without being read through."""
        return self.is_finished and self.files.get(path.name) == version_of(path)


def version_of(path: Path) -> str:
    """Any write changes it. Unlike a stamp, it stays the same when another entry links to the file."""
    try:
        found = path.stat()
    except OSError:
        return "missing"
    return f"{found.st_size}-{found.st_mtime_ns}"


def temporary_in(folder: Path) -> Path:
    return folder / f"{uuid.uuid4().hex}.partial"


def write_json(path: Path, value: object, indent: int | None = None) -> None:
    """The file appears whole or not at all."""
    temporary = temporary_in(path.parent)
    try:
        temporary.write_text(json.dumps(value, indent=indent))
        os.replace(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)


def note_use(folder: Path) -> None:
    with suppress(OSError):
        os.utime(folder / NAME)


def described(source: Dataset) -> str:
    if source.info.dataset_name:
        return source.info.dataset_name + (f"/{source.split}" if source.split else "")
    return os.path.dirname(source.cache_files[0]["filename"]) if source.cache_files else "in memory"
