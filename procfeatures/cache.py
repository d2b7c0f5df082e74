"""A cache entry: the folder that holds one split's shards."""

import atexit
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import datasets
from filelock import FileLock, Timeout

from .cache_key import cache_key
from .digest import Unhashable, digest, file_version
from .errors import ProcFeaturesError, logger
from .layout import Target
from .recipe import Recipe
from .shards import Shard


class Entry:
    def __init__(self, recipe: Recipe, cache_dir: str | os.PathLike[str] | None) -> None:
        self.rows = len(recipe.source)
        root = Path(cache_dir or datasets.config.HF_DATASETS_CACHE).expanduser().absolute() / "procfeatures"
        key = _key(recipe)
        try:
            if key or cache_dir:
                (root / (key or "")).mkdir(parents=True, exist_ok=True)
            self.folder = root / key if key else _temporary_folder(root if cache_dir else None)
        except OSError as error:
            raise ProcFeaturesError(f"Cannot write in {root}: {error}. Pass a cache_dir that is writable.") from error

    @contextmanager
    def held(self, reuse: bool, since: float) -> Iterator[None]:
        """Keep other processes out. Unless `reuse`, forget the shards, except those that one of them has just made."""
        lock = FileLock(self.folder / "lock")
        try:
            lock.acquire(timeout=0)
            since = time.time() + 3600
        except Timeout:
            logger.warning("Waiting for another process that is making the same dataset in %s.", self.folder)
            lock.acquire()
        try:
            for path in [] if reuse else self.folder.glob("*.arrow"):
                if path.name.startswith(("rows-", "like-")) and path.stat().st_mtime < since:
                    path.unlink()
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
        edges = [0, *(edge for shard in self.shards() for edge in (shard.start, shard.stop)), self.rows]
        return [(start, stop) for start, stop in zip(edges[::2], edges[1::2], strict=True) if start < stop]

    def conformed(self, own: Target, common: Target) -> list[Shard]:
        """Shards that can be relabelled as `common`.

        A shard that is behind its own split's layout is replaced. What only other splits require goes in a file beside
        it, so that the entry does not depend on the company that the split was processed in.
        """
        shards = [shard if shard.fits(own) else shard.rewrite(own, shard.path) for shard in self.shards()]
        for number, shard in enumerate(shards):
            if not shard.fits(common):
                name = digest([common.layout.to_json(), shard.path.name, file_version(shard.path)])
                path = self.folder / f"like-{name}.arrow"
                shards[number] = Shard.read(path) or shard.rewrite(common, path)
        return shards


def _key(recipe: Recipe) -> str | None:
    if not datasets.is_caching_enabled():
        return None
    try:
        return cache_key(recipe)
    except Unhashable as error:
        logger.warning(
            "The result is not cached and cannot be resumed, because its inputs cannot be hashed: %s.", error
        )
        return None


def _temporary_folder(root: Path | None) -> Path:
    folder, owner = tempfile.mkdtemp(prefix="procfeatures-", dir=root), os.getpid()

    @atexit.register
    def remove() -> None:
        if os.getpid() == owner:  # and not in a forked worker
            shutil.rmtree(folder, ignore_errors=True)

    return Path(folder)
