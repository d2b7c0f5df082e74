"""`Board`: where a worker leaves a batch and its outputs for the other workers on its machine."""

from __future__ import annotations

import json
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from multiprocessing.util import Finalize
from pathlib import Path

import psutil
import pyarrow as pa
from filelock import FileLock

from procfeatures.compat.torch_loader import current_pass

_PREFIX = "procfeatures-batches-"
_LOCK = ".lock"

#: For some of a function's collections: how many entries each had gained before a batch, and after it.
Spans = Mapping[str, tuple[int, int]]


@dataclass(frozen=True)
class Post:
    """Its file has the fields after `path` as one line of JSON, and then the rows and the outputs as Arrow streams."""

    path: Path
    topic: str
    spans: Spans
    process: int
    #: See `current_pass`.
    loader_pass: list[int] | None
    #: See `shared_digests`. None stands for a value that the function changes itself, such as a counter.
    shared: list[str | None]

    def is_current(self) -> bool:
        """One from an earlier epoch is not, since the training loop may have changed what the function reads."""
        own = current_pass()
        if own is not None and self.loader_pass is not None and own[0] == self.loader_pass[0]:
            return own == self.loader_pass
        return psutil.pid_exists(self.process)

    def lock(self) -> FileLock:
        return FileLock(self.path.with_suffix(_LOCK))

    def rows_and_outputs(self) -> tuple[pa.Table, pa.Table]:
        with self.path.open("rb") as file:
            file.readline()
            return pa.ipc.open_stream(file).read_all(), pa.ipc.open_stream(file).read_all()


class Board:
    """Posts go to a temporary folder that only the user can read. The process that makes the board removes it at exit.

    Ranks each have a folder of their own, and find the posts of the others by their `topic`.
    """

    def __init__(self, topic: str) -> None:
        self._topic = topic
        self._folder = _folder_for(os.getpid())

    def post(self, spans: Spans, shared: list[str | None], rows: pa.Table, outputs: pa.Table) -> int:
        """Return the size of the post."""
        if not _is_owner_alive(self._folder):  # Nobody would remove it.
            return 0
        self._folder.mkdir(mode=0o700, exist_ok=True)
        fields = {"topic": self._topic, "spans": spans, "process": os.getpid(), "loader_pass": current_pass()}
        draft = self._folder / uuid.uuid4().hex
        with draft.open("wb") as file:
            file.write(json.dumps(fields | {"shared": shared}).encode() + b"\n")
            for table in (rows, outputs):
                with pa.ipc.new_stream(file, table.schema) as writer:
                    writer.write_table(table)
            size = file.tell()
        draft.rename(draft.with_suffix(".post"))
        return size

    def posts_of_others(self) -> list[Post]:
        """The current ones. Those that nobody needs any more are removed."""
        posts = []
        for path in self._paths():
            with suppress(FileNotFoundError):
                with path.open("rb") as file:
                    fields = json.loads(file.readline())
                if path.parent != self._folder and fields["topic"] != self._topic:
                    continue  # That job may run another release.
                post = Post(path, **fields)
                if post.is_current():
                    posts.append(post)
                elif path.parent == self._folder and not psutil.pid_exists(post.process):
                    path.unlink()
                    path.with_suffix(_LOCK).unlink()
        return [post for post in posts if post.topic == self._topic and post.process != os.getpid()]

    def _paths(self) -> Iterator[Path]:
        """The posts in all of the user's folders. A folder that a killed job has left is removed."""
        for folder in self._folder.parent.glob(f"{_PREFIX}[0-9]*-*"):
            with suppress(FileNotFoundError):
                if hasattr(os, "getuid") and folder.lstat().st_uid != os.getuid():
                    continue
                if _is_owner_alive(folder):
                    yield from sorted(folder.glob("*.post"))
                else:
                    shutil.rmtree(folder, ignore_errors=True)


@cache
def _folder_for(owner: int) -> Path:
    """Most functions never need it, so it is made for the first post."""
    folder = Path(tempfile.gettempdir(), f"{_PREFIX}{owner}-{uuid.uuid4().hex}")
    # Unlike `atexit`, this also runs in a rank that `multiprocessing` has forked, and never in the rank's own workers.
    # The negative priority makes it run after those have been stopped.
    Finalize(None, shutil.rmtree, (folder, True), exitpriority=-1)
    return folder


def _is_owner_alive(folder: Path) -> bool:
    return psutil.pid_exists(int(folder.name.removeprefix(_PREFIX).partition("-")[0]))
