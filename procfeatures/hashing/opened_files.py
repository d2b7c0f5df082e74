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
    #: The folder and the extension of each file that was opened.
    kinds: set[tuple[str, str]] = field(default_factory=set)

    def add_read(self, path: str) -> None:
        """A folder with several opened files of one kind counts as listed: `exists` may have looked for others."""
        self.read[path] = stamp(path)
        folder = os.path.dirname(path)
        kind = folder, os.path.splitext(path)[1]
        if kind in self.kinds and folder not in self.read:
            self.read[folder] = stamp(folder)
        self.kinds.add(kind)


@contextmanager
def files_opened(opened: Opened | None = None) -> Iterator[None]:
    """Record in `opened` what this thread opens inside the block. With None, even an outer block records nothing."""
    _install_hook()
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
def _install_hook() -> None:
    sys.addaudithook(_record_event)  # An audit hook cannot be removed. This one does nothing outside `files_opened`.


def _record_event(event: str, arguments: tuple, events: set[str] = _EVENTS, thread: threading.local = _thread) -> None:
    """The defaults outlive this module's variables, which Python clears at exit while the hook is still called."""
    if event not in events or (opened := getattr(thread, "opened", None)) is None:
        return
    read: tuple = ()
    written: tuple = ()
    if event == "open":
        if arguments[2] & (os.O_WRONLY | os.O_TRUNC | os.O_EXCL):
            written = arguments[:1]
        else:
            read = arguments[:1]
    elif event in ("os.mkdir", "os.rename"):
        written = arguments[:2]
    elif event == "sqlite3.connect":
        path = os.fsdecode(arguments[0])
        path = unquote(urlsplit(path).path) if path.startswith("file:") else path
        read = (path, f"{path}-wal")
    elif "importlib" in sys._getframe(1).f_code.co_filename:  # An import lists every folder in sys.path.
        return
    else:
        read = (os.curdir if arguments[0] is None else arguments[0],)
    opened.written.update(_data_paths(written))
    for path in _data_paths(read):
        if path not in opened.read:
            opened.add_read(path)


def _data_paths(values: tuple) -> Iterator[str]:
    paths = (os.path.abspath(os.fsdecode(each)) for each in values if isinstance(each, (str, bytes, os.PathLike)))
    return filter(is_data, paths)
