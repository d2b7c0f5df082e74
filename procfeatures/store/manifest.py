"""The small JSON file that says what a cache entry is. Its time of change is that of the entry's last use."""

from __future__ import annotations

import json
import os
import uuid
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field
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
    #: Only the shards of this generation count. A new one starts when the rows are to be made again.
    generation: str = field(default_factory=lambda: uuid.uuid4().hex)
    is_finished: bool = False
    #: The files of the finished result, each with its stamp at a time when it was known to be whole.
    files: Mapping[str, int] = field(default_factory=dict)

    @classmethod
    def read(cls, folder: Path) -> Manifest | None:
        try:
            return cls(**json.loads((folder / NAME).read_bytes()))
        except (OSError, ValueError, TypeError):
            return None

    def write(self, folder: Path) -> None:
        temporary = folder / f"{uuid.uuid4().hex}.partial"
        temporary.write_text(json.dumps(asdict(self), indent=2))
        os.replace(temporary, folder / NAME)


def note_use(folder: Path) -> None:
    with suppress(OSError):
        os.utime(folder / NAME)


def described(source: Dataset) -> str:
    if source.info.dataset_name:
        return source.info.dataset_name + (f"/{source.split}" if source.split else "")
    return os.path.dirname(source.cache_files[0]["filename"]) if source.cache_files else "in memory"
