"""Who is using a cache entry: one process that writes it, and any number that read it.

Each of them announces itself with a file that it keeps touching. `flock` is not used, because on Lustre or NFS it may
fail, or be seen by one node only.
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
import xxhash
from filelock import SoftFileLease, Timeout

# A process that has died is noticed at once on its own machine. Other machines rely on these times, in seconds.
_TOUCHED_EVERY = 30
# A waiting writer takes over a lock after it has watched it go untouched for this long.
_WATCHED_FOR = 120
# A file whose modification time is this old has expired. It is longer because the machines' clocks may disagree.
_EXPIRY = 600

_LOCK = "writer.lock"
_LEASE = ".reader"


class WriteLock:
    """The lock that the writer of an entry holds. Taking it raises `OSError` if the folder is not writable."""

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
    """While this object lives, the entry counts as being read. It has no effect if the folder is not writable."""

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
    """Whether anybody holds a lease on the entry. Only the holder of the `WriteLock` can rely on a False."""
    for path in folder.glob(f"*{_LEASE}"):
        if apart_from is not None and path == apart_from.path:
            continue
        machine, pid, _ = path.name.split("-")
        is_alive = psutil.pid_exists(int(pid)) if machine == _machine() else _is_fresh(path)
        if is_alive:
            return True
        with suppress(OSError):
            path.unlink()
    return False


@contextmanager
def if_idle(folder: Path, lease: Lease | None = None) -> Iterator[bool]:
    """Yield whether the entry has no writer, and no reader but `lease`. If so, it stays idle during the block."""
    lock = WriteLock(folder)
    try:
        is_taken = lock.try_to_take()
    except OSError:  # On a full disk there is no room for the lock, and entries must still be freed.
        is_taken = not lock.looks_taken()
    try:
        yield is_taken and not is_read(folder, lease) and (lease is not None or not _is_map_output_in_use(folder))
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
    if os.getpid() == owner:  # A forked worker must not end its parent's lease.
        with suppress(OSError):
            path.unlink()


def _machine() -> str:
    """An id shared by processes that can see each other's process ids. Containers on one host get different ids."""
    namespace = os.path.realpath("/proc/self/ns/pid").rpartition("/")[2]
    return xxhash.xxh3_64_hexdigest(os.fsencode(f"{socket.gethostname()} {namespace}"))[:12]


def _is_fresh(path: Path) -> bool:
    try:
        return time.time() - path.stat().st_mtime < _EXPIRY
    except OSError:
        return False


def _is_map_output_in_use(folder: Path) -> bool:
    """Whether any process has mapped a file that `Dataset.map` wrote in this folder. This works only on Linux.

    A plain `Dataset` writes the results of its `map` beside its own files, and takes no lease.
    """
    wanted = os.fsencode(folder.resolve() / "cache-")
    if not any(folder.glob("cache-*.arrow")):
        return False
    for mappings in Path("/proc").glob("[0-9]*/maps"):
        with suppress(OSError):
            if wanted in mappings.read_bytes():
                return True
    return False
