"""Who is using a cache entry: one process that writes it, and any number that read it."""

from __future__ import annotations

import errno
import os
import sys
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

if sys.platform != "win32":
    import fcntl


class WriteLock:
    def __init__(self, folder: Path) -> None:
        self.folder, self._lock = folder, FileLock(folder / "lock")

    def try_to_take(self) -> bool:
        """It raises `PermissionError` for an entry that can only be read."""
        try:
            self._lock.acquire(timeout=0)
        except Timeout:
            return False
        except OSError as error:
            raise PermissionError(error) if error.errno == errno.EROFS else error from None
        return True

    def wait(self) -> None:
        self._lock.acquire()
        self.folder.mkdir(parents=True, exist_ok=True)  # It may have been held to delete the entry.

    def release(self) -> None:
        self._lock.release()


class Lease:
    """While it lives, the entry counts as being read. Windows needs none, since it does not delete a mapped file."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._file: int | None = None
        if sys.platform == "win32":
            return
        for flags in (os.O_RDWR | os.O_CREAT, os.O_RDONLY):
            with suppress(OSError):  # A file system may have no locks.
                self._file = os.open(folder / "readers", flags, 0o666)
                weakref.finalize(self, os.close, self._file)
                fcntl.flock(self._file, fcntl.LOCK_SH)
                return

    def __reduce__(self) -> tuple[type, tuple]:
        return Lease, (self._folder,)

    def __deepcopy__(self, memo: dict) -> Lease:
        return self

    def is_alone(self) -> bool:
        """Whether no other lease is held. Only the holder of the `WriteLock` can rely on the answer."""
        if self._file is None:
            return sys.platform == "win32"
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            return False
        finally:
            with suppress(OSError):
                fcntl.flock(self._file, fcntl.LOCK_SH)
        return True


@contextmanager
def if_idle(folder: Path, lease: Lease | None = None) -> Iterator[bool]:
    """Whether nobody writes the entry, or reads it except through `lease`. That lasts to the end of the block."""
    lock = WriteLock(folder)
    try:
        is_taken = lock.try_to_take()
    except OSError:
        is_taken = False
    try:
        if lease is None:
            yield is_taken and Lease(folder).is_alone() and not _has_mapped_stock_file(folder)
        else:
            yield is_taken and lease.is_alone()
    finally:
        lock.release()


def _has_mapped_stock_file(folder: Path) -> bool:
    """A plain `Dataset` puts the results of its `map` beside its own files, and takes no lease. Only Linux can tell."""
    wanted = os.fsencode(folder.resolve() / "cache-")
    for mappings in Path("/proc").glob("[0-9]*/maps") if any(folder.glob("cache-*.arrow")) else ():
        with suppress(OSError):
            if wanted in mappings.read_bytes():
                return True
    return False
