"""The cache key: a split's result is stored in a folder named by hashes of everything that it depends on."""

from __future__ import annotations

import atexit
import os
import re
import shutil
import sys
import tempfile
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path

import datasets

from procfeatures.cache.manifest import Manifest
from procfeatures.cache.paths import UNCACHED, cache_root
from procfeatures.cache.row_reuse import hash_cells
from procfeatures.cache.source_files import Files, check_stampable
from procfeatures.cache.source_hash import fingerprint
from procfeatures.columns.read_dtypes import with_read_dtypes
from procfeatures.compat.library_settings import LibrarySettings
from procfeatures.compat.seeds import chosen_seeds
from procfeatures.errors import ProcFeaturesError, logger
from procfeatures.hashing.objects import Unhashable, digest
from procfeatures.options import Folder
from procfeatures.sources import arrow_rows
from procfeatures.transform.pipeline import Pipeline

_LIBRARIES = ("transformers", "tokenizers", "datasets", "torch", "torchvision", "torchcodec", "numpy", "pillow")
_COMMENT = re.compile(r"^ *#.*\n|  #.*|^ *\n", re.MULTILINE)
_DIGITS = 16


class CacheKey:
    """Identifies one split's result. `on_error` is left out, so a job stopped by a bad row can resume with "skip"."""

    def __init__(self, pipeline: Pipeline, cache_dir: Folder | None) -> None:
        self.pipeline = pipeline
        self.root = cache_root(cache_dir)
        self._has_own_root = bool(cache_dir)
        self.rows = arrow_rows(pipeline.source)
        self.files = Files.behind(pipeline.transform)
        #: A hash of all that a row's outputs depend on apart from the row. None if the result is not cached.
        self.recipe = self._recipe() if datasets.is_caching_enabled() else None
        self.source = str(len(self.rows)) if self.recipe is None else fingerprint(self.rows, self.root)
        drawing = [chosen_seeds(), pipeline.split, self.source, pipeline.transform.code.captured.draws]
        #: The seed for the random draws of a fresh run.
        self.seed = int(digest(drawing), 16) % 2**62
        #: A hash of the first row's inputs. It is empty if rows are not reused one by one.
        self.first_row = ""
        if self.recipe is not None and len(self.rows) and pipeline.transform.is_reusable():
            self.first_row = hash_cells(self.rows[:1], pipeline.transform.inputs).tobytes().hex()

    def existing(self) -> Path | None:
        """The folder of an earlier call, finished or not."""
        if self.recipe is None:
            return None
        for folder in (self._folder(True), self._folder(False)):
            if Manifest.read(folder) is not None:
                return folder
        return None

    def new_folder(self, is_random: bool) -> Path:
        """Create the result's folder. Random outputs get a separate folder for each seed and split."""
        try:
            if self.recipe is None:
                return _temporary_folder(self.root if self._has_own_root else None)
            self._folder(is_random).mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise ProcFeaturesError(
                f"Cannot write in {self.root}: {error}. Pass a cache_dir that is writable."
            ) from error
        return self._folder(is_random)

    def _folder(self, is_random: bool) -> Path:
        pipeline = self.pipeline
        removed = None if pipeline.remove_columns is None else sorted(pipeline.remove_columns)
        rest = [self.source, removed, self.seed if is_random else None]
        return self.root / f"{digest([self.recipe, rest])[:_DIGITS]}-{self.recipe}"

    def _recipe(self) -> str | None:
        schema = self.pipeline.schema
        inputs = self.pipeline.transform.inputs
        try:
            for path in self.files.scan(self.rows, 0, len(self.rows), only_certain=True):
                check_stampable(path)
            features = with_read_dtypes(datasets.Features({name: inputs.features[name] for name in inputs.used}), {})
            storage = [sorted(schema.dtypes.items()), sorted(schema.casts.items()), schema.compact, schema.prefix]
            call = [self.pipeline.transform.cache_key(), features.to_dict(), storage]
            return digest([call, repr(LibrarySettings.current()), library_versions()])[:_DIGITS]
        except Unhashable as error:
            logger.warning(
                "The result is not cached and cannot be resumed, because its inputs cannot be hashed: %s.", error
            )
            return None


@cache
def library_versions() -> list[object]:
    package = Path(str(sys.modules["procfeatures"].__file__)).parent
    own_code = [_COMMENT.sub("", path.read_text("utf-8")) for path in sorted(package.rglob("*.py"))]
    versions: list[object] = [sys.version_info[:2], digest("".join(own_code))]
    for name in _LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            versions.append((name, metadata.version(name)))
    return versions


def _temporary_folder(root: Path | None) -> Path:
    if root is not None:
        root.mkdir(parents=True, exist_ok=True)
    folder = tempfile.mkdtemp(prefix=UNCACHED, dir=root)
    owner = os.getpid()

    @atexit.register
    def remove() -> None:
        if os.getpid() == owner:  # A forked worker must not delete its parent's folder.
            shutil.rmtree(folder, ignore_errors=True)

    return Path(folder)
