"""A cache entry: the folder that holds one split's finished ranges of rows."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from procfeatures.cache import prune, spot_check
from procfeatures.cache.function_files import Dependencies
from procfeatures.cache.key import CacheKey
from procfeatures.cache.locks import Lease, WriteLock, is_read
from procfeatures.cache.manifest import Manifest, describe_source, record_use, version_of
from procfeatures.cache.paths import delete, is_intact
from procfeatures.cache.row_reuse import CachedShard, Entry, best_candidates
from procfeatures.cache.shards import Shard
from procfeatures.cache.writer import ShardJob
from procfeatures.columns.schema import Schema
from procfeatures.compat.global_state import world_size
from procfeatures.compat.library_settings import LibrarySettings
from procfeatures.errors import ProcFeaturesError, logger
from procfeatures.hashing.files import content_at, stamp
from procfeatures.hashing.objects import digest
from procfeatures.transform.pipeline import Pipeline

#: A function that tells whether a worker can process a range of rows without crashing.
Survives = Callable[[ShardJob, int, int], bool]


class CacheEntry:
    """The cached shards of one split, and the steps that complete them.

    Call `review` first. If the entry is not yet complete, write its `gaps` and call `finish`, both inside `writing`.

    Args:
        reuse: False ignores all rows that were cached before this call.
        dependencies: For a `function=`, the files that its result depends on.
        survives: Tests whether rows still crash a worker. Without it, a row that has crashed one is not tried again.
    """

    def __init__(
        self, key: CacheKey, folder: Path, reuse: bool, dependencies: Dependencies | None, survives: Survives | None
    ) -> None:
        self.key = key
        self.folder = folder
        self.pipeline = key.pipeline
        self.rows = key.rows
        self.reuse = reuse
        #: The shards that make the result, in order.
        self.shards: list[Shard] = []
        #: Code that maps the entry's files must keep this alive, so that they are not deleted.
        self.lease = Lease(folder)
        self._dependencies = dependencies
        self._survives = survives
        self._lock = WriteLock(folder)
        self._manifest = self._new_manifest()
        # The manifest on disk when it was last reviewed.
        self._reviewed = Manifest.read(folder)
        # The generation from before this call, if there is one. Any other generation is being made during this call,
        # for example by another rank.
        is_busy = self._reviewed is None or (self._lock.looks_taken() and not self._reviewed.is_finished)
        self._old_generation = None if self._reviewed is None or is_busy else self._reviewed.generation
        # Shards of an earlier generation in which some rows have changed. Their unchanged rows can be reused.
        self._outdated: list[Shard] = []
        self._seen: set[Path] = set()

    def review(self) -> None:
        """Find the cached shards that match a fresh run. It holds no lock, so ranks can do this in parallel."""
        self._wait_for_the_writer()
        found = self._reviewed = Manifest.read(self.folder)
        self.start_again()
        self._seen = set()
        if found is None or (found.generation == self._old_generation and not self.reuse):
            return
        self._manifest = found
        shards = self._unseen_shards()
        if found.seed != self.key.seed and any(shard.info.has_drawn for shard in shards):
            self.start_again()  # The call does draw random numbers, but too rarely for the probe to have seen it.
        elif change := self._changed_dependency(shards):
            logger.warning("The function's rows are made again, because %s.", change)
            self.start_again()
        else:
            self._take(shard for shard in shards if self._overlaps_nothing(shard) and self._verify(shard))
            if all(map(self.is_current, self.shards)):
                self.check_some_rows()
            else:
                self._outdated = self.shards
                self._manifest = self._new_manifest()
                self.shards = []

    def is_current(self, shard: Shard) -> bool:
        """Whether the files that a shard's rows name are unchanged, and the rows that it skipped are still bad."""
        return self._has_same_files(shard) and not self._has_fixed_rows(shard)

    def check_some_rows(self) -> None:
        """Process a few cached rows again, and start over if they now come out differently."""
        if not spot_check.reproduces(self.seeded(), self.rows, self.shards):
            logger.warning("The rows in %s differ from what this call gives now, so they are made again.", self.folder)
            self.start_again()
            self.reuse = False  # Earlier results have the same key, so they may be stale too.

    def seeded(self) -> Pipeline:
        return replace(self.pipeline, seed=self._manifest.seed)

    def start_again(self) -> None:
        self._manifest = self._new_manifest()
        self.shards = []
        self._outdated = []

    def is_complete(self) -> bool:
        own = self.schema()
        fits_schema = own is None or all(shard.fits(own) for shard in self.shards)
        return self._manifest.is_finished and fits_schema and not self.gaps()

    @contextmanager
    def writing(self) -> Iterator[bool]:
        """Try to lock the entry. Yields False if another process got there first; then call `review` again."""
        with self._explaining_write_errors():
            is_taken = self._lock.try_to_take()
        try:
            yield is_taken and Manifest.read(self.folder) == self._reviewed
        finally:
            self._lock.release()

    def begin(self, pipeline: Pipeline, is_seeded: bool) -> ShardJob:
        """Record a new attempt in the manifest, and return the job that fills the gaps."""
        with self._explaining_write_errors():
            if self._dependencies is not None and not self._manifest.attempts:
                self._dependencies.save(prune.dependencies_path(self.folder, self._manifest))
            self._manifest = replace(self._manifest, is_finished=False, attempts=self._manifest.attempts + 1)
            self._manifest.write(self.folder)
        self._sweep([*self.shards, *self._outdated])
        return self._work(replace(pipeline, seed=self._manifest.seed if is_seeded else None))

    def earlier_shards(self, entries: Sequence[Entry], planned: Schema) -> list[CachedShard]:
        """The earlier shards whose rows may be reused. `entries` are the cache entries with the same recipe."""
        found = [] if self._reviewed is None else [(shard, self._reviewed) for shard in self._outdated]
        others = [each for each in entries if each.folder != self.folder]
        for folder, manifest in best_candidates(others, self._manifest):
            shards = filter(None, map(Shard.read, folder.glob("rows-*.arrow")))
            found += [(shard, manifest) for shard in shards if shard.info.generation == manifest.generation]
        return [CachedShard(shard, manifest, planned) for shard, manifest in found if shard.info.keys]

    def link(self, shard: Shard) -> None:
        """Hard-link an earlier shard into this entry. Its rows must already be renumbered for this source."""
        if self._overlaps_nothing(shard):
            with suppress(OSError):  # It has been pruned, or the file system or the file's owner allows no link.
                self._take([shard.linked(self.folder, self._manifest.generation)])

    def take_new_shards(self) -> None:
        self._take(filter(self._overlaps_nothing, self._unseen_shards()))

    def gaps(self) -> list[tuple[int, int]]:
        """The ranges of rows that no shard covers."""
        edges = [0, *(edge for shard in self.shards for edge in (shard.start, shard.stop)), len(self.rows)]
        return [(start, stop) for start, stop in zip(edges[::2], edges[1::2], strict=True) if start < stop]

    def schema(self) -> Schema | None:
        """The schema that fits all finished rows. None if there are none."""
        schema = self.pipeline.schema.blank()
        for shard in self.shards:
            schema = schema.widened(schema.from_json(shard.info.seen))
        return schema if self.shards else None

    def finish(self) -> None:
        """Rewrite the shards that do not fit the split's final schema, and record the result."""
        own = self.schema()
        for number, shard in enumerate(self.shards):
            if own is not None and not shard.fits(own):
                self.shards[number] = shard.rewrite(own)
                if not is_read(self.folder, self.lease):
                    delete(shard.path)
        with self._explaining_write_errors():
            self._record(self.shards)
        self._sweep(self.shards)

    def files_as(self, common: Schema) -> list[Path]:
        """The files of a complete entry, in a form that can be relabelled as `common`.

        If the call's other splits need a wider schema, converted copies are written beside the shards. The shards
        themselves stay as they are, so that the entry does not depend on those splits.
        """
        result = [shard if shard.fits(common) else self._copy_as(shard, common) for shard in self.shards]
        if not all(self._manifest.is_known_intact(shard.path) for shard in result):
            # Recording the files saves the next call from verifying their checksums. That is optional, so a full disk
            # is not an error here.
            with suppress(ProcFeaturesError, OSError), self.writing() as is_mine:
                if is_mine:
                    self._record([*self.shards, *result])
        record_use(self.folder)
        return [shard.path for shard in result]

    def _wait_for_the_writer(self) -> None:
        """Wait until no other process is writing the entry.

        We take the lease before we check the lock, and `prune` does the reverse. So one always sees the other.
        """
        if not self._lock.looks_taken() and self.folder.exists():
            return
        with suppress(OSError):
            if not self._lock.try_to_take():
                logger.warning("Waiting for another process that is making the same dataset in %s.", self.folder)
                self.lease.end()  # so that the writer can delete what it replaces
                self._lock.wait()
            self.lease = Lease(self.folder)
            self._lock.release()

    def _new_manifest(self) -> Manifest:
        title = self.pipeline.transform.title()
        key = self.key
        return Manifest(title, describe_source(self.rows), key.source, len(self.rows), key.seed, key.first_row)

    def _record(self, shards: Sequence[Shard]) -> None:
        files = {shard.path.name: version_of(shard.path) for shard in shards}
        self._manifest = self._reviewed = replace(self._manifest, is_finished=True, files=files)
        self._manifest.write(self.folder)

    def _work(self, pipeline: Pipeline) -> ShardJob:
        pipeline = replace(pipeline, source=self.rows)
        settings = LibrarySettings.current()
        generation = self._manifest.generation
        return ShardJob(pipeline, self.rows, self.key.files, self.folder, generation, settings, self._dependencies)

    def _unseen_shards(self) -> list[Shard]:
        """The shards of this generation not read yet, newest first. Names are unique, so each is read only once."""
        paths = {path.with_suffix(".arrow") for path in self.folder.glob("rows-*.json")} - self._seen
        self._seen |= paths
        shards = filter(None, map(Shard.read, paths))
        own = [shard for shard in shards if shard.info.generation == self._manifest.generation]
        return sorted(own, key=lambda shard: -shard.info.time)

    def _overlaps_nothing(self, shard: Shard) -> bool:
        """Whether a shard overlaps none of those that the entry already has."""
        at = bisect_left(self.shards, shard.stop, key=lambda each: each.start)
        return at == 0 or self.shards[at - 1].stop <= shard.start

    def _take(self, shards: Iterable[Shard]) -> None:
        for shard in shards:
            self.shards.insert(bisect_left(self.shards, shard.start, key=lambda each: each.start), shard)

    def _verify(self, shard: Shard) -> bool:
        """Whether a shard's file is intact. A damaged one is deleted."""
        if self._manifest.is_known_intact(shard.path) or is_intact(shard.path):
            return True
        logger.warning("%s is damaged, and its rows are made again.", shard.path)
        delete(shard.path)
        return False

    def _changed_dependency(self, shards: Sequence[Shard]) -> str | None:
        # All ranks of a job must use the result that the first one made during this call, even if they write their logs
        # to a folder that the function depends on.
        is_shared = self._manifest.generation != self._old_generation and world_size() > 1
        if self._dependencies is None or is_shared or not shards:
            return None
        return self._dependencies.change_since(prune.dependencies_path(self.folder, self._manifest), shards)

    def _has_same_files(self, shard: Shard) -> bool:
        """Whether the files that a shard's rows name are unchanged.

        If their stamps differ, as they do after chmod, their contents are compared.
        """
        if self.pipeline.transform.code.function is not None:
            return True
        named = list(self.key.files.scan(self.rows, shard.start, shard.stop))
        return shard.info.stamp == sum(map(stamp, named)) or shard.info.content == sum(map(content_at, named))

    def _has_fixed_rows(self, shard: Shard) -> bool:
        """Whether any row that the shard skipped can be processed now."""
        crashed = spot_check.crashed_rows(shard)
        pipeline = self.seeded()
        if self._survives is not None and any(self._survives(self._work(pipeline), row, row + 1) for row in crashed):
            return True
        others = [row for row, _ in shard.info.skipped if row not in crashed]
        return spot_check.is_fixed(pipeline, self.rows, shard, others)

    def _copy_as(self, shard: Shard, common: Schema) -> Shard:
        name = f"like-{_short_id(shard)}-{digest(common.to_json())[:8]}"
        with self._explaining_write_errors():
            if found := self._intact_copy(name):
                return found
            self._lock.wait()
        try:
            return self._intact_copy(name) or shard.rewrite(common, name)
        finally:
            self._lock.release()

    def _intact_copy(self, name: str) -> Shard | None:
        for path in self.folder.glob(f"{name}-*.arrow"):
            if self._manifest.is_known_intact(path) or is_intact(path):
                return Shard.read(path)
        return None

    def _sweep(self, kept: list[Shard]) -> None:
        """Delete unused files. Old shards stay while anyone reads the entry, since a spawned worker reopens them."""
        unused = prune.abandoned_files(self.folder, self._manifest)
        if not is_read(self.folder, self.lease):
            kept_ids = {_short_id(shard) for shard in kept}
            unused += set(self.folder.glob("rows-*.arrow")) - {shard.path for shard in kept}
            unused += [path for path in self.folder.glob("like-*.arrow") if path.name.split("-")[1] not in kept_ids]
        for path in unused:
            delete(path)

    @contextmanager
    def _explaining_write_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise ProcFeaturesError(
                f"{self.folder} lacks rows that this call needs, and cannot be written to: {error}. Free some space, "
                "or pass a writable cache_dir."
            ) from error


def _short_id(shard: Shard) -> str:
    """The end of a shard's checksum, which identifies the shard in the names of its converted copies."""
    return shard.path.stem[-12:]
