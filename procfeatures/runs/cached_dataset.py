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
    """Its files lie in a cache entry, which counts as being read while it or any dataset made from it lives."""

    INHERITED = (*ProcessedDataset.INHERITED, "_paths", "_lease")
    _paths: Sequence[Path]
    _lease: Lease

    @classmethod
    def of(cls, paths: Sequence[Path], features: Features, source: Dataset, lease: Lease) -> CachedDataset:
        info = source.info.copy()
        info.features = features.copy()
        table = open_blocks(paths, features.arrow_schema, lease)
        # Later stock maps are cached by this. The files' names say what they hold.
        fingerprint = digest([[path.name for path in paths], features.to_dict()])
        result = cls.wrap(Dataset(table, info, source.split, None, fingerprint), features, type="torch")
        result._paths = paths
        result._lease = lease
        return result

    def cleanup_cache_files(self) -> int:
        """Delete the other results of this one's source that nobody reads, and return how many files those had."""
        count = super().cleanup_cache_files()
        for folder in {path.parent for path in self._paths}:
            count += prune.sweep(folder, self._lease, [path.name for path in self._paths])
            for other in prune.of_the_same_source(folder):
                removed = prune.remove(other)
                count += 0 if removed is None else removed
        return count
