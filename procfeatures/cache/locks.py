"""Who is using a cache entry: one process that writes it, and any number that read it.

Each says so with a file that it keeps touching. `flock` is not used, because on Lustre or NFS it may fail, or be seen
by one node only.
"""

from __future__ import annotations

import os
import socket
import threading
import time
import uuid
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
from filelock import SoftFileLease, Timeout

from procfeatures.hashing.objects import digest

# In seconds. On its own machine, that a process has died shows at once. From another, a waiting writer must see the
# lock go untouched for the second time. Judging by a file's date takes the third, since clocks may disagree.
_TOUCHED_EVERY = 30
_WATCHED_FOR = 120
_EXPIRY = 600

_LOCK = "writer.lock"
_LEASE = ".reader"


class WriteLock:
    """Taking it raises `OSError` if the folder cannot be written to."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / _LOCK
        self._lock = SoftFileLease(self._path, lease_duration=_WATCHED_FOR, heartbeat_interval=_TOUCHED_EVERY)

    def looks_taken(self) -> bool:
        return _is_fresh(self._path)

    def try_to_take(self) -> bool:
        if self._path.exists() and not self.looks_taken():
            self._path.unlink(missing_ok=True)
        try:
            self._lock.acquire(timeout=0)
        except Timeout:
            return False
        return True

    def wait(self) -> None:
        if not self.try_to_take():
            self._lock.acquire()

    def release(self) -> None:
        self._lock.release()


class Lease:
    """While it lives, the entry counts as being read. A process that cannot write in the folder goes unnoticed."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / f"{_machine()}-{os.getpid()}-{uuid.uuid4().hex}{_LEASE}"
        with suppress(OSError):
            self.path.touch()
            _Renewal.add(self.path)
        self.end = weakref.finalize(self, _end, self.path, os.getpid())

    def __reduce__(self) -> tuple[type, tuple]:
        return Lease, (self.path.parent,)

    def __deepcopy__(self, memo: dict) -> Lease:
        return self


def is_read(folder: Path, apart_from: Lease | None = None) -> bool:
    """Whether anybody has a lease. Only the holder of the `WriteLock` can rely on a no."""
    for path in folder.glob(f"*{_LEASE}"):
        if apart_from is not None and path == apart_from.path:
            continue
        machine, pid, _ = path.name.split("-")
        if psutil.pid_exists(int(pid)) if machine == _machine() else _is_fresh(path):
            return True
        with suppress(OSError):
            path.unlink()
    return False


@contextmanager
def if_idle(folder: Path, lease: Lease | None = None) -> Iterator[bool]:
    """Whether nobody writes the entry, or reads it except through `lease`. That lasts to the end of the block."""
    lock = WriteLock(folder)
    try:
        is_taken = lock.try_to_take()
    except OSError:  # On a full disk there is no room for the lock, and entries must still be freed.
        is_taken = not lock.looks_taken()
    try:
        yield is_taken and not is_read(folder, lease) and (lease is not None or not _has_mapped_stock_file(folder))
    finally:
        lock.release()


class _Renewal:
    """One thread touches the files of all of this process's leases. A forked process starts its own."""

    paths: set[Path] = set()  # noqa: RUF012
    thread: threading.Thread | None = None

    @classmethod
    def add(cls, path: Path) -> None:
        cls.paths.add(path)
        if cls.thread is None or not cls.thread.is_alive():
            cls.thread = threading.Thread(target=cls.run, name="procfeatures-leases", daemon=True)
            cls.thread.start()

    @classmethod
    def run(cls) -> None:
        while True:
            time.sleep(_TOUCHED_EVERY)
            for path in list(cls.paths):
                with suppress(OSError):
                    path.touch()


def _end(path: Path, owner: int) -> None:
    _Renewal.paths.discard(path)
    if os.getpid() == owner:  # and not in a forked worker
        with suppress(OSError):
            path.unlink()


def _machine() -> str:
    """Processes with the same name here can see each other's ids. Containers on one host cannot."""
    return digest([socket.gethostname(), os.path.realpath("/proc/self/ns/pid").rpartition("/")[2]])[:12]


def _is_fresh(path: Path) -> bool:
    try:
        return time.time() - path.stat().st_mtime < _EXPIRY
    except OSError:
        return False


def _has_mapped_stock_file(folder: Path) -> bool:
    """A plain `Dataset` puts the results of its `map` beside its own files, and takes no lease. Only Linux can tell."""
    wanted = os.fsencode(folder.resolve() / "cache-")
    for mappings in Path("/proc").glob("[0-9]*/maps") if any(folder.glob("cache-*.arrow")) else ():
        with suppress(OSError):
            if wanted in mappings.read_bytes():
                return True
    return False
