"""Listing, verifying and deleting cache entries."""

from __future__ import annotations

import os
import re
import shutil
import tempfile
import time
import uuid
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from procfeatures.cache.locks import Lease, if_idle
from procfeatures.cache.manifest import NAME, Manifest
from procfeatures.cache.paths import SAVED_HASHES, TEMPORARY, UNCACHED, delete, is_intact

# The names of the folders that we create. Nothing else in the cache folder is ever deleted.
_OUR_FOLDERS = re.compile(rf"[0-9a-f]{{32}}|[0-9a-f]{{16}}-[0-9a-f]{{16}}|{TEMPORARY}\w+")
_SAVED_HASH_LIFETIME = 30 * 24 * 3600  # seconds


@dataclass(frozen=True)
class EntryInfo:
    """A cache entry as `procfeatures cache` sees it."""

    folder: Path
    #: None for a leftover from a killed job or an older release.
    manifest: Manifest | None
    #: The size of each file, by inode. Entries share an inode when one has hard-linked a shard of another.
    files: Mapping[int, int]
    last_use: float
    is_idle: bool

    @property
    def size(self) -> int:
        return sum(self.files.values())

    @property
    def state(self) -> str:
        if self.manifest is None:
            return "leftover" if self.is_idle else "in use"
        if self.manifest.is_finished:
            return "finished" if self.is_idle else "in use"
        return "unfinished" if self.is_idle else "being written"


def entries(root: Path, pattern: str = "*") -> list[EntryInfo]:
    """The entries under `root`, the most recently used first."""
    found = []
    for folder in root.glob(pattern):
        if _OUR_FOLDERS.fullmatch(folder.name) and folder.is_dir() and not folder.is_symlink():
            with suppress(FileNotFoundError, PermissionError):  # It is being deleted, or is private to another user.
                found.append(_listed(folder))
    return sorted(found, key=lambda entry: -entry.last_use)


def uncached_leftovers() -> list[EntryInfo]:
    """Results that were not cached, and that a killed job could not remove from the system's temporary folder."""
    return [entry for entry in entries(Path(tempfile.gettempdir()), f"{UNCACHED}*") if entry.is_idle]


def of_the_same_source(folder: Path) -> list[Path]:
    """The folders of the other entries that were made from the same source as the one in `folder`."""
    own = Manifest.read(folder)
    if own is None or folder.name.startswith(TEMPORARY):
        return []
    others = [entry for entry in entries(folder.parent) if entry.folder != folder]
    return [entry.folder for entry in others if entry.manifest and entry.manifest.source_hash == own.source_hash]


def damaged_files(entry: EntryInfo) -> list[Path]:
    """An entry's files that are missing or have a wrong checksum. The next call that needs them makes them again."""
    lease = Lease(entry.folder)
    manifest = Manifest.read(entry.folder)
    if manifest is None:
        is_unreadable = (entry.folder / NAME).exists()
        return [entry.folder / NAME] if is_unreadable else []
    listed = {entry.folder / name for name in manifest.files} if manifest.is_finished else set()
    damaged = [path for path in sorted({*listed, *_shard_files(entry.folder)}) if not is_intact(path)]
    del lease
    if damaged:
        # A call trusts any file whose version matches the manifest's, so clear the versions of the damaged ones.
        names = {path.name for path in damaged}
        files = {name: "" if name in names else version for name, version in manifest.files.items()}
        with suppress(OSError):
            replace(manifest, files=files).write(entry.folder)
    return damaged


def entries_to_evict(listed: list[EntryInfo], size: int) -> list[EntryInfo]:
    """The idle entries to delete, least recently used first, so that the rest take no more than `size` bytes."""
    total = size_together(listed)
    chosen = []
    owners = Counter(inode for entry in listed for inode in entry.files)
    for entry in sorted(listed, key=lambda entry: entry.last_use):
        if total > size and entry.is_idle:
            chosen.append(entry)
            owners.subtract(entry.files.keys())
            total -= sum(each for inode, each in entry.files.items() if not owners[inode])
    return chosen


def remove(folder: Path) -> int | None:
    """Delete an entry and return its number of Arrow files. None if it is in use, or this user may not delete it."""
    trash = folder.with_name(f"{TEMPORARY}{uuid.uuid4().hex}")
    with if_idle(folder) as is_idle:
        if not is_idle:
            return None
        count = len(list(folder.glob("*.arrow")))
        # Rename it first, so that a process that waits for the lock never finds half an entry. On Windows, renaming
        # fails if a file is open.
        with suppress(OSError):
            folder = folder.rename(trash)
    shutil.rmtree(folder, ignore_errors=True)
    return None if folder.exists() else count


def stray_files(folder: Path, spared: Collection[str] = ()) -> list[Path]:
    """The files of an idle entry that no later call would use."""
    manifest = Manifest.read(folder)
    found = abandoned_files(folder, manifest)
    if manifest is not None and manifest.is_finished:
        found += [path for path in _shard_files(folder) if path.name not in (*manifest.files, *spared)]
    return found


def sweep(folder: Path, lease: Lease | None = None, spared: Collection[str] = ()) -> int:
    """Delete an entry's stray files and return their number, unless it has a writer or a reader besides `lease`."""
    with if_idle(folder, lease) as is_idle:
        paths = stray_files(folder, spared) if is_idle else []
        for path in paths:
            delete(path)
    return len(paths)


def dependencies_path(folder: Path, manifest: Manifest) -> Path:
    return folder / f"dependencies-{manifest.generation}.json"


def abandoned_files(folder: Path, manifest: Manifest | None) -> list[Path]:
    """Files left by earlier writers that no reader needs. Only the holder of the entry's lock may delete them."""
    current = None if manifest is None else dependencies_path(folder, manifest)
    return [*folder.glob("*.partial"), *(path for path in folder.glob("dependencies-*") if path != current)]


def forget_old_hashes(root: Path) -> None:
    for note in (root / SAVED_HASHES).glob("*"):
        with suppress(OSError):
            if time.time() - note.stat().st_mtime > _SAVED_HASH_LIFETIME:
                note.unlink()


def size_together(listed: Iterable[EntryInfo]) -> int:
    return sum({inode: size for entry in listed for inode, size in entry.files.items()}.values())


def size_of(paths: Iterable[Path]) -> int:
    return sum(_sizes(paths).values())


def _sizes(paths: Iterable[Path]) -> dict[int, int]:
    sizes = {}
    for path in paths:
        with suppress(FileNotFoundError):
            found = path.lstat()
            sizes[found.st_ino] = found.st_size
    return sizes


def _listed(folder: Path) -> EntryInfo:
    dated = folder / NAME if (folder / NAME).exists() else folder
    last_use = dated.stat().st_mtime
    with if_idle(folder) as is_idle:
        is_idle |= not os.access(folder, os.W_OK)  # We cannot tell whether a read-only entry is in use.
    manifest = None if folder.name.startswith(TEMPORARY) and is_idle else Manifest.read(folder)
    return EntryInfo(folder, manifest, _sizes(folder.iterdir()), last_use, is_idle)


def _shard_files(folder: Path) -> list[Path]:
    return [path for path in folder.glob("*.arrow") if path.name.startswith(("rows-", "like-", "packs-"))]
