"""A hash of a source's rows as they are in memory. The file that they were mapped from may have been replaced."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path

from datasets import Dataset

from procfeatures.cache.paths import SAVED_HASHES
from procfeatures.columns.read_dtypes import with_read_dtypes
from procfeatures.compat import hf_dataset
from procfeatures.compat.hf_dataset import Table
from procfeatures.hashing import mapped_files
from procfeatures.hashing.files import stamp
from procfeatures.hashing.objects import Unhashable, digest, digest_table
from procfeatures.sources import take_rows

_WORTH_A_NOTE = 32 << 20
_WINDOW_BYTES = 32 << 20


def fingerprint(source: Dataset, root: Path) -> str:
    indices = hf_dataset.indices(source)
    table = source.data.table
    features = with_read_dtypes(source.features, {}).to_dict()  # so that `with_format` makes no difference
    if indices is None or 4 * len(indices) > len(table):
        return digest(
            [features, indices, [_block_hash(block, root / SAVED_HASHES) for block in hf_dataset.blocks(source)]]
        )
    batches = table.to_batches()
    step = max(1, _WINDOW_BYTES * len(table) // max(table.nbytes, 1))
    windows = (take_rows(batches, indices[start : start + step]) for start in range(0, len(indices), step))
    return digest([features, list(map(digest_table, windows))])


def reopens_alike(source: Dataset) -> bool:
    """Whether another process, which opens the source's files by their paths, gets these rows."""
    return all(mapped_files.reopens_alike(block) for block in hf_dataset.blocks(source) if hasattr(block, "path"))


def _block_hash(block: Table, notes: Path) -> str:
    if not hasattr(block, "path") or block.table.nbytes < _WORTH_A_NOTE or not mapped_files.is_still_mapped(block):
        return digest_table(block.table)
    try:
        note = notes / digest([stamp(block.path), block.replays])
    except Unhashable:
        return digest_table(block.table)
    with suppress(OSError):
        if len(noted := note.read_text()) == 32:
            return noted
    found = digest_table(block.table)
    with suppress(OSError):
        notes.mkdir(parents=True, exist_ok=True)
        note.write_text(found)
    return found
