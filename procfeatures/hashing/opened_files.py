"""Which files a user's function reads and writes, from Python's audit events."""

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

_NO_DATA = re.compile(r"/(proc|sys|dev(?!/shm))(/|$)|.*/__pycache__(/|$)")
_EVENTS = {"open", "os.listdir", "os.scandir", "os.mkdir", "os.rename", "sqlite3.connect"}
_thread = threading.local()


@dataclass
class Opened:
    #: The stamp that each file had when it was first read, and each folder when it was first listed.
    read: dict[str, int] = field(default_factory=dict)
    written: set[str] = field(default_factory=set)


@contextmanager
def files_opened(opened: Opened | None = None) -> Iterator[None]:
    """Within it, what this thread opens is added to `opened`. None keeps it from an enclosing block."""
    _listen()
    outer = getattr(_thread, "opened", None)
    _thread.opened = opened
    try:
        yield
    finally:
        _thread.opened = outer


def is_data(path: str) -> bool:
    """False for the files of the system and of installed packages."""
    return not (_NO_DATA.match(path) or os.path.join(path, "").startswith(library_folders()))


@cache
def _listen() -> None:
    sys.addaudithook(_note)  # It cannot be removed, and does nothing outside `files_opened`.


def _note(event: str, arguments: tuple) -> None:
    if event not in _EVENTS or (opened := getattr(_thread, "opened", None)) is None:
        return
    if event == "open":
        is_written = arguments[2] & (os.O_WRONLY | os.O_TRUNC | os.O_EXCL)
        read, written = ((), arguments[:1]) if is_written else (arguments[:1], ())
    elif event in ("os.mkdir", "os.rename"):
        read = ()
        written = arguments[:2]
    elif event == "sqlite3.connect":
        path = os.fsdecode(arguments[0])
        path = unquote(urlsplit(path).path) if path.startswith("file:") else path
        read = (path, f"{path}-wal")
        written = ()
    elif "importlib" in sys._getframe(1).f_code.co_filename:  # An import lists every folder in sys.path.
        return
    else:
        read = (os.curdir if arguments[0] is None else arguments[0],)
        written = ()
    opened.written.update(_data_paths(written))
    for path in _data_paths(read):
        if path not in opened.read:
            opened.read[path] = stamp(path)


def _data_paths(values: tuple) -> Iterator[str]:
    paths = (os.path.abspath(os.fsdecode(each)) for each in values if isinstance(each, (str, bytes, os.PathLike)))
    return filter(is_data, paths)
