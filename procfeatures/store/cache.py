"""A cache entry: the folder that holds one split's finished ranges of rows."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from procfeatures.columns.schema import Schema
from procfeatures.compat.state import autocasts
from procfeatures.errors import ProcFeaturesError, logger
from procfeatures.hashing.digest import digest
from procfeatures.hashing.files import content_at, stamp
from procfeatures.store import loans, recheck, upkeep
from procfeatures.store.keys import Key
from procfeatures.store.locks import Lease, WriteLock
from procfeatures.store.manifest import Manifest, described, note_use
from procfeatures.store.shards import Shard, checksum_in, is_whole
from procfeatures.store.writing import Writing
from procfeatures.transform.pipeline import Pipeline


class CacheEntry:
    """Use it inside `held`: `review` it, have the `gaps` written, and `finish`."""

    def __init__(self, key: Key, folder: Path) -> None:
        self.key, self.folder, self.pipeline, self.rows = key, folder, key.pipeline, key.rows
        #: The shards that make the result, in order.
        self.shards: list[Shard] = []
        #: Whole shards of this generation that the result cannot use. Some of their rows may still be right.
        self.outdated: list[Shard] = []
        self._manifest, self._seen = self._new_manifest(), set[Path]()
        self._can_write, self._is_fresh, self._trusts_relatives = True, False, True

    @contextmanager
    def held(self) -> Iterator[None]:
        """Lock the entry against other processes. Where several make one call, the first does the work."""
        lock = WriteLock(self.folder)
        try:
            if not lock.try_to_take():
                logger.warning("Waiting for another process that is making the same dataset in %s.", self.folder)
                before = Manifest.read(self.folder)
                lock.wait()
                self._is_fresh = before is None or not before.is_finished or before != Manifest.read(self.folder)
        except PermissionError:
            self._can_write = False
        try:
            #: Whoever maps the entry's files keeps this.
            self.lease = Lease(self.folder)
            yield
        finally:
            lock.release()

    def review(self, reuse: bool, survives: Callable[[Writing, int, int], bool] | None) -> None:
        """Find the shards that a fresh run would make again. What was made while this call waited is fresh enough.

        `survives` tries rows in a worker. Without it, a row that has crashed one is not tried again.
        """
        found = Manifest.read(self.folder)
        if found is None or not (reuse or self._is_fresh):
            return
        self._manifest, pipeline = found, replace(self.pipeline, seed=found.seed)
        shards = self._unseen_shards()
        written = {path for shard in shards for path in shard.about.written}
        if found.seed != self.key.seed and any(shard.about.has_drawn for shard in shards):
            self.start_again()  # It draws too rarely for the probe to have seen that.
            return
        damaged = {path for path in _files_of(shards) if not _is_sound(path, found)}
        for path in sorted(damaged):
            logger.warning("%s is damaged, and its rows are made again.", path)
        self._delete(list(damaged))
        for shard in shards:
            if not damaged.isdisjoint(_files_of([shard])):
                self._delete([shard.path])
            elif (
                self._has_room(shard)
                and self._has_same_files(shard, written)
                and not self._is_mended(shard, pipeline, survives)
            ):
                self._add(shard)
            else:
                self.outdated.append(shard)
        self.check_some_rows()

    def check_some_rows(self) -> None:
        """Start again if they come out otherwise now."""
        if not recheck.reproduces(replace(self.pipeline, seed=self._manifest.seed), self.rows, self.shards):
            logger.warning("The rows in %s are no longer what this call makes, so they are made again.", self.folder)
            self.start_again()
            self._trusts_relatives = False  # They were made under the same key.

    def start_again(self) -> None:
        self._manifest, self.shards, self.outdated = self._new_manifest(), [], []

    def begin(self, pipeline: Pipeline, is_seeded: bool) -> Writing:
        """The work of filling the gaps."""
        self._check_can_write()
        self._manifest = replace(self._manifest, is_finished=False)
        self._manifest.write(self.folder)
        self._sweep([*self.shards, *self.outdated])
        return self._work(replace(pipeline, seed=self._manifest.seed if is_seeded else None))

    def take_new_shards(self) -> None:
        for shard in self._unseen_shards():
            if self._has_room(shard):
                self._add(shard)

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

    def finish(self, common: Schema) -> list[Shard]:
        """Shards that can be relabelled as `common`.

        A shard that is behind its own split's schema is replaced, as is one whose loans save too little. What only
        other splits require goes in a file beside it, so that the entry does not depend on the company that the split
        was processed in.
        """
        own = self.schema()
        keeps_loans = self._manifest.is_finished or not self._can_write or loans.are_worth_keeping(self.shards)
        for number, shard in enumerate(self.shards):
            if own is not None and not (shard.fits(own) and (keeps_loans or not shard.about.loans)):
                self._check_can_write()
                self.shards[number] = shard.rewrite(own)
                self._delete([shard.path] if self.lease.is_alone() else [])
        result = [shard if shard.fits(common) else self._like(shard, common) for shard in self.shards]
        files = {path.name: stamp(path) for path in _files_of([*self.shards, *result])}
        finished = replace(self._manifest, is_finished=True, files=files)
        if self._can_write and finished != Manifest.read(self.folder):
            finished.write(self.folder)
        self._manifest = finished
        self._sweep(self.shards)
        note_use(self.folder)
        return result

    def relatives(self, distrusted: Collection[Path]) -> tuple[list[Shard], list[Lease]]:
        """The shards that rows may be taken from, the newest first, and the leases that keep them."""
        known = _files_of([*self.shards, *self.outdated]) if self.outdated and self.folder not in distrusted else []
        unchecked, leases = list[Path](), []
        for folder in self.key.root.glob(f"*-{self.key.recipe}") if self._trusts_relatives else ():
            if folder == self.folder or folder in distrusted:
                continue
            lease, manifest = Lease(folder), Manifest.read(folder)
            if manifest is not None:
                found = filter(None, map(Shard.read, folder.glob("rows-*.arrow")))
                for path in _files_of(each for each in found if each.about.generation == manifest.generation):
                    (known if _is_untouched(path, manifest) else unchecked).append(path)
                leases.append(lease)
        # Entries share files, and one name for each is enough.
        sound = {checksum_in(path): path for path in reversed(known)}
        for path in unchecked:
            if checksum_in(path) not in sound and is_whole(path):
                sound[checksum_in(path)] = path
        return sorted(filter(None, map(Shard.read, sound.values())), key=lambda shard: -shard.about.time), leases

    def lendable_bytes(self) -> int:
        """The most that borrowing could save."""
        files = self.key.root.glob(f"*-{self.key.recipe}/*.arrow") if self.pipeline.transform.is_reusable() else ()
        own = set(_files_of(self.shards))
        return upkeep.size_of(path for path in files if path not in own)

    def _new_manifest(self) -> Manifest:
        title = self.pipeline.transform.title()
        return Manifest(title, described(self.rows), self.key.source, len(self.rows), self.key.seed)

    def _work(self, pipeline: Pipeline) -> Writing:
        pipeline = replace(pipeline, source=self.rows)
        return Writing(pipeline, self.rows, self.key.files, self.folder, self._manifest.generation, autocasts())

    def _unseen_shards(self) -> list[Shard]:
        """Of this generation, the newest first. No name is used twice, so each file is read once."""
        paths = set(self.folder.glob("rows-*.arrow")) - self._seen
        self._seen |= paths
        shards = [
            each for each in map(Shard.read, paths) if each and each.about.generation == self._manifest.generation
        ]
        return sorted(shards, key=lambda shard: -shard.about.time)

    def _has_room(self, shard: Shard) -> bool:
        at = bisect_left(self.shards, shard.stop, key=lambda each: each.start)
        return at == 0 or self.shards[at - 1].stop <= shard.start

    def _add(self, shard: Shard) -> None:
        self.shards.insert(bisect_left(self.shards, shard.start, key=lambda each: each.start), shard)

    def _has_same_files(self, shard: Shard, written: Collection[str]) -> bool:
        """A file whose stamp has changed, as it does under chmod, may still hold the same."""
        about = shard.about
        named = [path for path in self.key.files.scan(self.rows, shard.start, shard.stop) if path not in written]
        opened = [(path, *state) for path, state in about.opened.items() if path not in written]
        if not all(stamp(path) == before or content_at(path) == held for path, before, held in opened):
            return False
        return about.stamp == sum(map(stamp, named)) or about.content == sum(map(content_at, named))

    def _is_mended(
        self, shard: Shard, pipeline: Pipeline, survives: Callable[[Writing, int, int], bool] | None
    ) -> bool:
        crashed = recheck.crashed_rows(shard)
        if survives is not None and any(survives(self._work(pipeline), row, row + 1) for row in crashed):
            return True
        return recheck.is_mended(
            pipeline, self.rows, shard, [row for row, _ in shard.about.skipped if row not in crashed]
        )

    def _like(self, shard: Shard, common: Schema) -> Shard:
        name = f"like-{_short(shard)}-{digest(common.to_json())[:8]}"
        for path in self.folder.glob(f"{name}-*.arrow"):
            if _is_sound(path, self._manifest) and (earlier := Shard.read(path)):
                return earlier
        self._check_can_write()
        return shard.rewrite(common, name)

    def _sweep(self, kept: list[Shard]) -> None:
        """Earlier results keep their files for as long as they are read, since a spawned worker opens them anew."""
        self._delete(list(self.folder.glob("*.partial")))
        if self.lease.is_alone():
            found = {*self.folder.glob("rows-*.arrow"), *self.folder.glob("lent-*.arrow")}
            likes = {_short(shard) for shard in kept}
            self._delete(list(found.difference(_files_of(kept))))
            self._delete([path for path in self.folder.glob("like-*.arrow") if path.name.split("-")[1] not in likes])

    def _delete(self, paths: list[Path]) -> None:
        for path in paths if self._can_write else ():
            with suppress(OSError):  # On Windows, another process may have it mapped.
                path.unlink()

    def _check_can_write(self) -> None:
        if not self._can_write:
            raise ProcFeaturesError(
                f"{self.folder} can only be read, and lacks rows that this call needs. Pass a writable cache_dir."
            )


def _is_sound(path: Path, manifest: Manifest) -> bool:
    """The files of a finished entry are read through only if something has touched them, as a new link does."""
    return _is_untouched(path, manifest) or is_whole(path)


def _is_untouched(path: Path, manifest: Manifest) -> bool:
    return manifest.is_finished and manifest.files.get(path.name) == stamp(path)


def _files_of(shards: Iterable[Shard]) -> list[Path]:
    return list(dict.fromkeys(path for shard in shards for path in (shard.path, *shard.lenders)))


def _short(shard: Shard) -> str:
    return shard.path.stem[-12:]
