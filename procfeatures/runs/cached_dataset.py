"""The dataset that a stored run returns."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from datasets import Dataset, Features

from procfeatures.cache import prune
from procfeatures.cache.locks import Lease
from procfeatures.compat.mapped_files import open_blocks
from procfeatures.hashing.objects import digest
from procfeatures.read.dataset import ProcessedDataset


class CachedDataset(ProcessedDataset):
    """A dataset whose files are in a cache entry. The entry counts as in use while it or a derived dataset lives."""

    INHERITED = (*ProcessedDataset.INHERITED, "_paths", "_lease")
    _paths: Sequence[Path]
    _lease: Lease

    @classmethod
    def of(cls, paths: Sequence[Path], features: Features, source: Dataset, lease: Lease) -> CachedDataset:
        info = source.info.copy()
        info.features = features.copy()
        table = open_blocks(paths, features.arrow_schema, lease)
        # Later calls to `Dataset.map` are cached by this fingerprint. The files' names end in their checksums, so they
        # identify the contents.
        fingerprint = digest([[path.name for path in paths], features.to_dict()])
        result = cls.wrap(Dataset(table, info, source.split, None, fingerprint), features, type="torch")
        result._paths = paths
        result._lease = lease
        return result

    def cleanup_cache_files(self) -> int:
        """Delete the other cached results of the same source that nobody is reading, and return the number of files."""
        count = super().cleanup_cache_files()
        for folder in {path.parent for path in self._paths}:
            count += prune.sweep(folder, self._lease, [path.name for path in self._paths])
            for other in prune.of_the_same_source(folder):
                removed = prune.remove(other)
                if removed is not None:
                    count += removed
        return count
