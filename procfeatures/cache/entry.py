"""A cache entry: the folder that holds one split's finished ranges of rows."""

from __future__ import annotations

import os
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from procfeatures.cache import prune, spot_check
from procfeatures.cache.function_files import Dependencies
from procfeatures.cache.key import CacheKey
from procfeatures.cache.locks import Lease, WriteLock, is_read
from procfeatures.cache.manifest import Manifest, described, note_use, version_of
from procfeatures.cache.row_reuse import CachedShard, Entry, likeliest
from procfeatures.cache.shards import Shard, delete, is_whole
from procfeatures.cache.writer import ShardJob
from procfeatures.columns.schema import Schema
from procfeatures.compat.library_settings import LibrarySettings
from procfeatures.errors import ProcFeaturesError, logger
from procfeatures.hashing.files import content_at, stamp
from procfeatures.hashing.objects import digest
from procfeatures.transform.pipeline import Pipeline

#: Whether a worker lives through some rows.
Survives = Callable[[ShardJob, int, int], bool]


class CacheEntry:
    """`review` it. Until it `is_complete`, have the `gaps` written and `finish`, inside `writing`.

    Args:
        reuse: False takes no rows from before this call.
        dependencies: For a function, the files that its result depends on.
        survives: Without it, a row that has crashed a worker is not tried again.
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
        #: Whoever maps the entry's files keeps this.
        self.lease = Lease(folder)
        self._dependencies = dependencies
        self._survives = survives
        self._lock = WriteLock(folder)
        self._manifest = self._new_manifest()
        # The manifest on disk when it was last reviewed.
        self._reviewed = Manifest.read(folder)
        # Any other generation is being made during this call, as it is by another rank.
        is_busy = self._reviewed is None or (self._lock.looks_taken() and not self._reviewed.is_finished)
        self._old_generation = None if self._reviewed is None or is_busy else self._reviewed.generation
        # Shards of an earlier generation, of which some rows have changed. The others can be reused.
        self._outdated: list[Shard] = []
        self._seen: set[Path] = set()

    def review(self) -> None:
        """Find the shards that a fresh run would make again. It takes no lock, so ranks do it side by side."""
        self._wait_for_the_writer()
        found = self._reviewed = Manifest.read(self.folder)
        self.start_again()
        self._seen = set()
        if found is None or (found.generation == self._old_generation and not self.reuse):
            return
        self._manifest = found
        shards = self._unseen_shards()
        if found.seed != self.key.seed and any(shard.about.has_drawn for shard in shards):
            self.start_again()  # It draws too rarely for the probe to have seen that.
        elif change := self._changed_dependency(shards):
            logger.warning("The function's rows are made again, because %s.", change)
            self.start_again()
        else:
            self._take(shard for shard in shards if self._has_room(shard) and self._is_sound(shard))
            if all(map(self.is_current, self.shards)):
                self.check_some_rows()
            else:
                self._outdated = self.shards
                self._manifest = self._new_manifest()
                self.shards = []

    def is_current(self, shard: Shard) -> bool:
        """Whether the files that its rows name are the same, and the rows that it skipped are still bad."""
        return self._has_same_files(shard) and not self._has_fixed_rows(shard)

    def check_some_rows(self) -> None:
        """Start again if they come out otherwise now."""
        if not spot_check.reproduces(self.seeded(), self.rows, self.shards):
            logger.warning("The rows in %s are no longer what this call makes, so they are made again.", self.folder)
            self.start_again()
            self.reuse = False  # Earlier results were made under the same key.

    def seeded(self) -> Pipeline:
        return replace(self.pipeline, seed=self._manifest.seed)

    def start_again(self) -> None:
        self._manifest = self._new_manifest()
        self.shards = []
        self._outdated = []

    def is_complete(self) -> bool:
        own = self.schema()
        is_tidy = own is None or all(shard.fits(own) for shard in self.shards)
        return self._manifest.is_finished and is_tidy and not self.gaps()

    @contextmanager
    def writing(self) -> Iterator[bool]:
        """Lock the entry. It gives False if another process got there first, and `review` must then come again."""
        with self._advising():
            is_taken = self._lock.try_to_take()
        try:
            yield is_taken and Manifest.read(self.folder) == self._reviewed
        finally:
            self._lock.release()

    def begin(self, pipeline: Pipeline, is_seeded: bool) -> ShardJob:
        """The work of filling the gaps."""
        with self._advising():
            if self._dependencies is not None and not self._manifest.attempts:
                self._dependencies.save(prune.dependencies_path(self.folder, self._manifest))
            self._manifest = replace(self._manifest, is_finished=False, attempts=self._manifest.attempts + 1)
            self._manifest.write(self.folder)
        self._sweep([*self.shards, *self._outdated])
        return self._work(replace(pipeline, seed=self._manifest.seed if is_seeded else None))

    def earlier_shards(self, entries: Sequence[Entry], planned: Schema) -> list[CachedShard]:
        """Those that rows may be taken from. `entries` are those of the same recipe."""
        found = [] if self._reviewed is None else [(shard, self._reviewed) for shard in self._outdated]
        for folder, manifest in likeliest([each for each in entries if each.folder != self.folder], self._manifest):
            shards = filter(None, map(Shard.read, folder.glob("rows-*.arrow")))
            found += [(shard, manifest) for shard in shards if shard.about.generation == manifest.generation]
        return [CachedShard(shard, manifest, planned) for shard, manifest in found if shard.about.keys]

    def link(self, shard: Shard) -> None:
        """Take an earlier shard, whose rows have been renumbered for this source."""
        if self._has_room(shard):
            with suppress(OSError):  # It has been pruned, or the file system or the file's owner allows no link.
                self._take([shard.linked(self.folder, self._manifest.generation)])

    def take_new_shards(self) -> None:
        self._take(filter(self._has_room, self._unseen_shards()))

    def gaps(self) -> list[tuple[int, int]]:
        """The ranges of rows that no shard covers."""
        edges = [0, *(edge for shard in self.shards for edge in (shard.start, shard.stop)), len(self.rows)]
        return [(start, stop) for start, stop in zip(edges[::2], edges[1::2], strict=True) if start < stop]

    def schema(self) -> Schema | None:
        """The schema that fits all finished rows. None if there are none."""
        schema = self.pipeline.schema.blank()
        for shard in self.shards:
            schema = schema.widened(schema.from_json(shard.about.seen))
        return schema if self.shards else None

    def finish(self) -> None:
        """Replace the shards that are behind the split's schema, and record the result."""
        own = self.schema()
        for number, shard in enumerate(self.shards):
            if own is not None and not shard.fits(own):
                self.shards[number] = shard.rewrite(own)
                if not is_read(self.folder, self.lease):
                    delete(shard.path)
        with self._advising():
            self._record(self.shards)
        self._sweep(self.shards)

    def files_as(self, common: Schema) -> list[Path]:
        """The files of a complete entry, in a form that can be relabelled as `common`.

        What only the call's other splits require goes in files beside the shards, so that the entry does not depend
        on those splits.
        """
        result = [shard if shard.fits(common) else self._copy_as(shard, common) for shard in self.shards]
        if not all(self._manifest.vouches_for(shard.path) for shard in result):
            # Recording them spares the next call reading them through. A full disk is no reason to fail for that.
            with suppress(ProcFeaturesError, OSError), self.writing() as is_mine:
                if is_mine:
                    self._record([*self.shards, *result])
        note_use(self.folder)
        return [shard.path for shard in result]

    def _wait_for_the_writer(self) -> None:
        """The lease comes before the look at the lock, and `prune` does the reverse. So one always sees the other."""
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
        return Manifest(title, described(self.rows), key.source, len(self.rows), key.seed, key.first_row)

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
        """Of this generation, the newest first. No name is used twice, so each is read once."""
        paths = {path.with_suffix(".arrow") for path in self.folder.glob("rows-*.json")} - self._seen
        self._seen |= paths
        shards = filter(None, map(Shard.read, paths))
        own = [shard for shard in shards if shard.about.generation == self._manifest.generation]
        return sorted(own, key=lambda shard: -shard.about.time)

    def _has_room(self, shard: Shard) -> bool:
        at = bisect_left(self.shards, shard.stop, key=lambda each: each.start)
        return at == 0 or self.shards[at - 1].stop <= shard.start

    def _take(self, shards: Iterable[Shard]) -> None:
        for shard in shards:
            self.shards.insert(bisect_left(self.shards, shard.start, key=lambda each: each.start), shard)

    def _is_sound(self, shard: Shard) -> bool:
        if self._manifest.vouches_for(shard.path) or is_whole(shard.path):
            return True
        logger.warning("%s is damaged, and its rows are made again.", shard.path)
        delete(shard.path)
        return False

    def _changed_dependency(self, shards: Sequence[Shard]) -> str | None:
        # The ranks of one job must all take the result of the first, even if their logs lie in the function's folders.
        is_shared = self._manifest.generation != self._old_generation and int(os.environ.get("WORLD_SIZE", 1)) > 1
        if self._dependencies is None or is_shared or not shards:
            return None
        return self._dependencies.change_since(prune.dependencies_path(self.folder, self._manifest), shards)

    def _has_same_files(self, shard: Shard) -> bool:
        """A file whose stamp has changed, as it does under chmod, may still hold the same."""
        if self.pipeline.transform.code.function is not None:
            return True
        named = list(self.key.files.scan(self.rows, shard.start, shard.stop))
        return shard.about.stamp == sum(map(stamp, named)) or shard.about.content == sum(map(content_at, named))

    def _has_fixed_rows(self, shard: Shard) -> bool:
        crashed = spot_check.crashed_rows(shard)
        pipeline = self.seeded()
        if self._survives is not None and any(self._survives(self._work(pipeline), row, row + 1) for row in crashed):
            return True
        others = [row for row, _ in shard.about.skipped if row not in crashed]
        return spot_check.is_fixed(pipeline, self.rows, shard, others)

    def _copy_as(self, shard: Shard, common: Schema) -> Shard:
        name = f"like-{_short(shard)}-{digest(common.to_json())[:8]}"
        with self._advising():
            if found := self._sound_copy(name):
                return found
            self._lock.wait()
        try:
            return self._sound_copy(name) or shard.rewrite(common, name)
        finally:
            self._lock.release()

    def _sound_copy(self, name: str) -> Shard | None:
        paths = self.folder.glob(f"{name}-*.arrow")
        return next((Shard.read(path) for path in paths if self._manifest.vouches_for(path) or is_whole(path)), None)

    def _sweep(self, kept: list[Shard]) -> None:
        """Earlier results keep their files for as long as they are read, since a spawned worker opens them anew."""
        doomed = prune.abandoned_files(self.folder, self._manifest)
        if not is_read(self.folder, self.lease):
            shorts = {_short(shard) for shard in kept}
            doomed += set(self.folder.glob("rows-*.arrow")) - {shard.path for shard in kept}
            doomed += [path for path in self.folder.glob("like-*.arrow") if path.name.split("-")[1] not in shorts]
        for path in doomed:
            delete(path)

    @contextmanager
    def _advising(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise ProcFeaturesError(
                f"{self.folder} lacks rows that this call needs, and cannot be written to: {error}. Free some space, "
                "or pass a writable cache_dir."
            ) from error


def _short(shard: Shard) -> str:
    return shard.path.stem[-12:]
