"""Which files a user's function reads, from Python's audit events."""

import os
import re
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from urllib.parse import unquote, urlsplit

from procfeatures.hashing.code import library_folders
from procfeatures.hashing.files import stamp

_NO_DATA = re.compile(r"/(proc|sys|dev(?!/shm))/|.*(\.py$|/__pycache__/)")
_thread = threading.local()


@dataclass
class Opened:
    #: The stamp of each file at the time when it was opened for reading.
    read: dict[str, int] = field(default_factory=dict)
    written: set[str] = field(default_factory=set)


@contextmanager
def files_opened() -> Iterator[Opened]:
    """By this thread. A file that changes meanwhile counts as written. Code is left out, since it is hashed itself."""
    _listen()
    outer, opened = getattr(_thread, "opened", None), Opened()
    _thread.opened = opened
    try:
        yield opened
    finally:
        _thread.opened = outer
    opened.written |= {path for path, before in opened.read.items() if stamp(path) != before}


def is_data(path: str) -> bool:
    return not (_NO_DATA.match(path) or path.startswith(library_folders()))


@cache
def _listen() -> None:
    sys.addaudithook(_note)  # It cannot be removed, and does nothing outside `files_opened`.


def _note(event: str, arguments: tuple) -> None:
    if event not in ("open", "sqlite3.connect") or (opened := getattr(_thread, "opened", None)) is None:
        return
    if not isinstance(arguments[0], (str, bytes, os.PathLike)) or not is_data(path := os.fsdecode(arguments[0])):
        return
    if event == "sqlite3.connect":
        path = unquote(urlsplit(path).path) if path.startswith("file:") else path
        opened.read.update({each: stamp(each) for each in (path, f"{path}-wal") if each not in opened.read})
    elif arguments[2] & (os.O_WRONLY | os.O_TRUNC | os.O_EXCL):
        opened.written.add(path)
    else:
        opened.read.setdefault(path, stamp(path))
