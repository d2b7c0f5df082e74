"""A cache entry: the folder that holds one split's shards, named by a hash of all that they depend on."""

import atexit
import math
import os
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

import datasets
from filelock import FileLock, Timeout

from procfeatures.columns.schema import Target
from procfeatures.errors import ProcFeaturesError, logger
from procfeatures.hashing.digest import Unhashable, digest, file_version
from procfeatures.sources import arrow_rows
from procfeatures.store.files import Files, check_stampable, stamp
from procfeatures.store.shards import Shard
from procfeatures.transform.building import Recipe

_LIBRARIES = ("transformers", "tokenizers", "datasets", "torch", "torchvision", "torchcodec", "numpy", "pillow")


class Entry:
    def __init__(self, recipe: Recipe, cache_dir: str | os.PathLike[str] | None) -> None:
        self.rows, self.source = len(recipe.source), arrow_rows(recipe.source)
        self.files = Files.behind(self.source, recipe.step.call)
        root = Path(cache_dir or datasets.config.HF_DATASETS_CACHE).expanduser().absolute() / "procfeatures"
        key = _key(recipe, self.files.scan(self.source, 0, self.rows))
        try:
            if key or cache_dir:
                (root / (key or "")).mkdir(parents=True, exist_ok=True)
            self.folder = root / key if key else _temporary_folder(root if cache_dir else None)
        except OSError as error:
            raise ProcFeaturesError(f"Cannot write in {root}: {error}. Pass a cache_dir that is writable.") from error

    @contextmanager
    def held(self, reuse: bool, since: float) -> Iterator[None]:
        """Keep other processes out. Shards whose files have changed are forgotten.

        Unless `reuse`, so are all the others, except those that a process we waited for has made `since` we began.
        """
        lock = FileLock(self.folder / "lock")
        try:
            lock.acquire(timeout=0)
            since = math.inf
        except Timeout:
            logger.warning("Waiting for another process that is making the same dataset in %s.", self.folder)
            lock.acquire()
        try:
            for path in [] if reuse else self.folder.glob("*.arrow"):
                if path.name.startswith(("rows-", "like-")) and path.stat().st_mtime < since:
                    path.unlink()
            for shard in self.shards():
                if shard.stamp != sum(map(stamp, self.files.scan(self.source, shard.start, shard.stop))):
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


def _key(recipe: Recipe, paths: Iterable[str]) -> str | None:
    """`on_error` is no part of it, so that a job stopped by a bad row can go on with "skip"."""
    if not datasets.is_caching_enabled():
        return None
    step, policy, wrapped = recipe.step, recipe.policy, recipe.step.call.wrapped
    options: list[Any] = [wrapped.options, wrapped.shared, wrapped.chat, wrapped.stated_rate, step.call.inputs.wiring]
    options += [step.remove_columns, policy.dtypes, policy.casts, policy.compact]
    function = [step.call.function, step.has_function and recipe.batch_size]
    try:
        for path in paths:
            check_stampable(path)
        return digest([recipe.source, wrapped.processor, options, function, _versions()])
    except Unhashable as error:
        logger.warning(
            "The result is not cached and cannot be resumed, because its inputs cannot be hashed: %s.", error
        )
        return None


@cache
def _versions() -> list[Any]:
    package = Path(str(sys.modules["procfeatures"].__file__)).parent
    own_code = [path.read_text("utf-8") for path in sorted(package.rglob("*.py"))]
    versions: list[Any] = [sys.version_info[:2], digest("".join(own_code))]
    for name in _LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            versions.append((name, metadata.version(name)))
    return versions


def _temporary_folder(root: Path | None) -> Path:
    folder, owner = tempfile.mkdtemp(prefix="procfeatures-", dir=root), os.getpid()

    @atexit.register
    def remove() -> None:
        if os.getpid() == owner:  # and not in a forked worker
            shutil.rmtree(folder, ignore_errors=True)

    return Path(folder)
