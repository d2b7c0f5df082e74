"""A cache entry: the folder that holds one split's finished ranges, named by a hash of all that they depend on."""

import atexit
import math
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache
from importlib import metadata
from pathlib import Path

import datasets
import numpy as np
from filelock import FileLock, Timeout

from procfeatures.columns.schema import Schema
from procfeatures.engines import base as engines
from procfeatures.errors import ProcFeaturesError, logger
from procfeatures.hashing.digest import Unhashable, digest, file_version
from procfeatures.options import Folder
from procfeatures.sources import arrow_rows
from procfeatures.store.files import Files, check_stampable, stamp
from procfeatures.store.shards import Shard, ShardWriter
from procfeatures.transform.pipeline import Chunk, Pipeline

_LIBRARIES = ("transformers", "tokenizers", "datasets", "torch", "torchvision", "torchcodec", "numpy", "pillow")
_ROWS_CHECKED = 16


def cache_root(cache_dir: Folder | None) -> Path:
    return Path(cache_dir if cache_dir else datasets.config.HF_DATASETS_CACHE).expanduser().absolute() / "procfeatures"


@dataclass(frozen=True)
class CacheEntry:
    """A pipeline and the folder of its shards. It is the `Work` that an engine runs."""

    pipeline: Pipeline
    #: The pipeline's source, read as Arrow tables.
    rows: datasets.Dataset
    files: Files
    folder: Path

    @classmethod
    def open(cls, pipeline: Pipeline, cache_dir: Folder | None) -> "CacheEntry":
        rows = arrow_rows(pipeline.source)
        files = Files.behind(rows, pipeline.transform)
        root = cache_root(cache_dir)
        key = _key(pipeline, files.scan(rows, 0, len(rows)))
        try:
            if key is None:
                folder = _temporary_folder(root if cache_dir else None)
            else:
                folder = root / key
                folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise ProcFeaturesError(f"Cannot write in {root}: {error}. Pass a cache_dir that is writable.") from error
        return cls(pipeline, rows, files, folder)

    @contextmanager
    def held(self, reuse: bool, began: float) -> Iterator[None]:
        """Lock the entry against other processes, and delete the shards that this call must not use.

        Those are the shards whose source files have changed, and all shards if `reuse` is false. There is one
        exception to that. When several processes make the same call, the first makes the shards while the others
        wait. What it has made since this call `began` is as fresh as was asked for, and is kept.
        """
        lock = FileLock(self.folder / "lock")
        try:
            lock.acquire(timeout=0)
            fresh_from = math.inf
        except Timeout:
            logger.warning("Waiting for another process that is making the same dataset in %s.", self.folder)
            lock.acquire()
            fresh_from = began
        try:
            if not reuse:
                for path in self.folder.glob("*.arrow"):
                    if path.name.startswith(("rows-", "like-")) and path.stat().st_mtime < fresh_from:
                        path.unlink()
            for shard in self.shards():
                if shard.stamp != sum(map(stamp, self.files.scan(self.rows, shard.start, shard.stop))):
                    shard.path.unlink()
            yield
        finally:
            lock.release()

    def shards(self) -> list[Shard]:
        """The finished shards in order. Partial, truncated and overlapping files are deleted."""
        found = {path: Shard.read(path) for path in self.folder.glob("rows-*.arrow")}
        chain: list[Shard] = []
        for shard in sorted(filter(None, found.values()), key=lambda shard: (shard.start, -shard.stop)):
            if not chain or shard.start >= chain[-1].stop:
                chain.append(shard)
        for path in {*found, *self.folder.glob("*.partial")} - {shard.path for shard in chain}:
            path.unlink(missing_ok=True)
        return chain

    def gaps(self) -> list[tuple[int, int]]:
        """The ranges of rows that no shard covers."""
        edges = [0, *(edge for shard in self.shards() for edge in (shard.start, shard.stop)), len(self.rows)]
        return [(start, stop) for start, stop in zip(edges[::2], edges[1::2], strict=True) if start < stop]

    def schema(self) -> Schema | None:
        """The schema that fits all finished rows. None if there are none."""
        shards, schema = self.shards(), self.pipeline.schema.blank()
        for shard in shards:
            schema = schema.widened(schema.from_json(shard.seen))
        return schema if shards else None

    def conformed(self, common: Schema) -> list[Shard]:
        """Shards that can be relabelled as `common`.

        A shard that is behind its own split's schema is replaced. What only other splits require goes in a file beside
        it, so that the entry does not depend on the company that the split was processed in.
        """
        own = self.schema()
        if own is None:
            return []
        shards = [shard if shard.fits(own) else shard.rewrite(own, shard.path) for shard in self.shards()]
        for number, shard in enumerate(shards):
            if not shard.fits(common):
                path = (
                    self.folder / f"like-{digest([common.to_json(), shard.path.name, file_version(shard.path)])}.arrow"
                )
                earlier = Shard.read(path)
                shards[number] = shard.rewrite(common, path) if earlier is None else earlier
        return shards

    def write(self, start: int, stop: int, carry_on: Callable[[int], bool]) -> None:
        with ShardWriter(self.folder, start, self.pipeline.schema) as writer:
            for chunk, files in self._chunks(start, stop, writer):
                if chunk.schema is not writer.schema and chunk.schema.features != writer.schema.features:
                    writer.commit()
                writer.add(chunk, files)
                if time.monotonic() - writer.began > engines.COMMIT_SECONDS:
                    writer.commit()
                if not carry_on(writer.stop - start):
                    break
            writer.commit()

    def for_another_thread(self) -> "CacheEntry":
        # A tokenizer keeps each call's settings on itself, so threads cannot share one.
        if self.pipeline.transform.processor.tokenizer is None:
            return self
        return replace(self, pipeline=self.pipeline.private())

    def source_files(self) -> list[str]:
        media = filter(os.path.exists, self.files.scan(self.rows, 0, min(len(self.rows), _ROWS_CHECKED)))
        return [*{file["filename"] for file in self.rows.cache_files}, *media]

    def _chunks(self, start: int, stop: int, writer: ShardWriter) -> Iterator[tuple[Chunk, int]]:
        """Each chunk of a range, and the stamp of the files behind it."""
        for first in range(start, stop, self.pipeline.batch_size):
            last = min(first + self.pipeline.batch_size, stop)
            try:
                table = self.rows[first:last]
                stamps = {path: stamp(path) for path in self.files.paths(table)}
                for chunk in self.pipeline.run(table, np.arange(first, last), writer.schema):
                    yield chunk, sum(stamps[path] for path in self.files.paths(table[: chunk.consumed]))
                    table = table[chunk.consumed :]
            except (Exception, KeyboardInterrupt):
                writer.commit()  # A bad row or Ctrl-C loses none of the rows before it.
                raise


def _key(pipeline: Pipeline, paths: Iterable[str]) -> str | None:
    if not datasets.is_caching_enabled():
        return None
    try:
        for path in paths:
            check_stampable(path)
        return digest([pipeline.cache_key(), _versions()])
    except Unhashable as error:
        logger.warning(
            "The result is not cached and cannot be resumed, because its inputs cannot be hashed: %s.", error
        )
        return None


@cache
def _versions() -> list[object]:
    package = Path(str(sys.modules["procfeatures"].__file__)).parent
    own_code = [path.read_text("utf-8") for path in sorted(package.rglob("*.py"))]
    versions: list[object] = [sys.version_info[:2], digest("".join(own_code))]
    for name in _LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            versions.append((name, metadata.version(name)))
    return versions


def _temporary_folder(root: Path | None) -> Path:
    if root is not None:
        root.mkdir(parents=True, exist_ok=True)
    folder, owner = tempfile.mkdtemp(prefix="procfeatures-", dir=root), os.getpid()

    @atexit.register
    def remove() -> None:
        if os.getpid() == owner:  # and not in a forked worker
            shutil.rmtree(folder, ignore_errors=True)

    return Path(folder)
