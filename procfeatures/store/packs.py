"""The cache entry of `pack`: one file, in a folder that is named by its content."""

from __future__ import annotations

import uuid
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from shutil import rmtree

import pyarrow as pa
from datasets import Features

from procfeatures.errors import ProcFeaturesError
from procfeatures.hashing.files import checksum, stamp
from procfeatures.store.keys import TEMPORARY
from procfeatures.store.locks import Lease, WriteLock
from procfeatures.store.manifest import Manifest
from procfeatures.store.shards import is_whole


def write_packs(tables: Iterable[pa.Table], features: Features, manifest: Manifest, root: Path) -> tuple[Path, Lease]:
    temporary = root / f"{TEMPORARY}{uuid.uuid4().hex}" / "packs.partial"
    try:
        temporary.parent.mkdir(parents=True)
        lease = Lease(temporary.parent)  # so that it is not taken for a leftover
        with pa.OSFile(str(temporary), "wb") as file, pa.ipc.new_stream(file, features.arrow_schema) as writer:
            for table in tables:
                writer.write_table(table)
        name = checksum(temporary)
        path, lock = root / name / f"packs-{name}.arrow", WriteLock(root / name)
        try:
            lock.wait()
            lease = Lease(path.parent)
            if not is_whole(path):
                temporary.replace(path)
            replace(manifest, is_finished=True, files={path.name: stamp(path)}).write(path.parent)
        finally:
            lock.release()
    except OSError as error:
        raise ProcFeaturesError(f"Cannot write the packs in {root}: {error}.") from error
    finally:
        rmtree(temporary.parent, ignore_errors=True)
    return path, lease
