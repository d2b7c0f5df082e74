"""The cache entry of `pack`: one file, in a folder that is named by a hash of the rows and the options."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import pyarrow as pa
from datasets import Features

from procfeatures.cache.key import library_versions
from procfeatures.cache.locks import Lease, WriteLock
from procfeatures.cache.manifest import Manifest, record_use, temporary_in, version_of
from procfeatures.errors import ProcFeaturesError
from procfeatures.hashing.files import checksum
from procfeatures.hashing.objects import digest


def cached_packs(
    tables: Iterable[pa.Table], features: Features, manifest: Manifest, overlong: str, root: Path
) -> tuple[Path, Lease]:
    """The file of the packs. `tables` is read only if no earlier call, and no other rank, has written it."""
    key = [manifest.processor, manifest.source_hash, overlong, features.to_dict(), library_versions()]
    folder = root / digest(key)
    lease = Lease(folder)
    lock = WriteLock(folder)
    if not lock.looks_taken() and (path := _finished(folder)):
        return path, lease
    try:
        lock.wait()
        lease = Lease(folder)
        return _finished(folder) or _write(tables, features, manifest, folder), lease
    except OSError as error:
        raise ProcFeaturesError(f"Cannot write the packs in {root}: {error}.") from error
    finally:
        lock.release()


def _finished(folder: Path) -> Path | None:
    manifest = Manifest.read(folder)
    if manifest is None:
        return None
    for name in manifest.files:
        if manifest.is_known_intact(folder / name):
            record_use(folder)
            return folder / name
    return None


def _write(tables: Iterable[pa.Table], features: Features, manifest: Manifest, folder: Path) -> Path:
    temporary = temporary_in(folder)
    try:
        with pa.OSFile(str(temporary), "wb") as file, pa.ipc.new_stream(file, features.arrow_schema) as writer:
            for table in tables:
                writer.write_table(table)
        path = temporary.replace(folder / f"packs-{checksum(temporary)}.arrow")
    finally:
        temporary.unlink(missing_ok=True)
    replace(manifest, is_finished=True, files={path.name: version_of(path)}).write(folder)
    return path
