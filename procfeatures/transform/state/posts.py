"""`Board`: where a worker leaves a batch and its outputs for the other workers on its machine."""

from __future__ import annotations

import json
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from multiprocessing.util import Finalize
from pathlib import Path
from typing import BinaryIO

import psutil
import pyarrow as pa
import torch.utils.data
from filelock import FileLock

_PREFIX = "procfeatures-batches-"
_LOCK = ".lock"

#: For each kind of change to a function's state: how many there had been before a batch, and after it.
Spans = Mapping[str, tuple[int, int]]


@dataclass(frozen=True)
class Post:
    """Its file has the fields below as one line of JSON, and then the rows and their outputs as Arrow streams."""

    path: Path
    spans: Spans
    #: For each output column: its hashes for the probe's rows, in the worker that posted it.
    controls: Mapping[str, list[str]]

    def lock(self) -> FileLock:
        return FileLock(self.path.with_suffix(_LOCK))

    def rows_and_outputs(self) -> list[pa.Table]:
        with self.path.open("rb") as file:
            file.readline()
            return read_tables(file, 2)


class Board:
    """Posts go to a temporary folder that only the user can read. The process that makes the board removes it at exit.

    Ranks each have a folder of their own, and find the posts of the others by their `topic`.
    """

    def __init__(self, topic: str) -> None:
        self._topic = topic
        self._folder = _folder_of(os.getpid())

    def post(self, spans: Spans, controls: Mapping[str, list[str]], rows: pa.Table, outputs: pa.Table) -> int:
        """Return the size of the post."""
        draft = self._folder / uuid.uuid4().hex
        try:
            with draft.open("wb") as file:
                file.write(json.dumps({"spans": spans, "controls": controls}).encode() + b"\n")
                write_tables(file, [rows, outputs])
                size = file.tell()
            draft.rename(self._folder / f"{self._topic}.{os.getpid()}.{_loader_pass()}.{draft.name}.post")
        finally:
            draft.unlink(missing_ok=True)
        return size

    def posts_of_others(self) -> Iterator[Post]:
        """Those of earlier epochs are removed, since the training loop may have changed what the function reads."""
        for path in self._paths():
            topic, process, loader_pass, *_ = path.name.split(".")
            with suppress(FileNotFoundError):
                if loader_pass != _loader_pass() and not psutil.pid_exists(int(process)):
                    if path.parent == self._folder:
                        path.unlink()
                        path.with_suffix(_LOCK).unlink()
                elif topic == self._topic and int(process) != os.getpid():
                    with path.open("rb") as file:
                        yield Post(path, **json.loads(file.readline()))

    def _paths(self) -> Iterator[Path]:
        user = self._folder.stat().st_uid
        for folder in self._folder.parent.glob(f"{_PREFIX}*"):
            with suppress(FileNotFoundError):
                if folder.lstat().st_uid == user:
                    yield from sorted(folder.glob("*.post"))


def write_tables(file: BinaryIO, tables: Iterable[pa.Table]) -> None:
    for table in tables:
        with pa.ipc.new_stream(file, table.schema) as writer:
            writer.write_table(table)


def read_tables(file: BinaryIO, count: int) -> list[pa.Table]:
    return [pa.ipc.open_stream(file).read_all() for _ in range(count)]


@cache
def _folder_of(process: int) -> Path:
    folder = tempfile.mkdtemp(prefix=_PREFIX)
    # Unlike `atexit`, this also runs in a rank that `multiprocessing` has forked, and never in the rank's own workers.
    Finalize(None, shutil.rmtree, (folder, True), exitpriority=0)
    return Path(folder)


def _loader_pass() -> str:
    """A name that the workers of one pass over a `DataLoader` share. One of them may end long before the others."""
    worker = torch.utils.data.get_worker_info()
    return str(os.getpid()) if worker is None else f"{os.getppid()}-{worker.seed - worker.id}"
