"""A dataset's table in memory that may be written to, and that nothing else sees."""

import os
from collections import Counter, defaultdict

import pyarrow as pa
import torch
from datasets import Dataset

from procfeatures.compat import hf_dataset
from procfeatures.compat.hf_dataset import Table
from procfeatures.compat.mapped_files import MappedFile, patchwork_of, replayed
from procfeatures.errors import ProcFeaturesError
from procfeatures.hashing.mapped import reopens_alike


def private_table(dataset: Dataset) -> pa.Table:
    """Files are mapped again, so that a page is copied when it is first written to. Other rows are copied now."""
    # The blocks of a result share their files. A block that comes again, as after `repeat`, needs them afresh.
    mappings: dict[int, _Mappings] = defaultdict(_Mappings)
    uses: Counter[str] = Counter()

    def private(block: Table) -> pa.Table:
        if not hasattr(block, "path") or not reopens_alike(block):
            return _copied(block.table)
        if (patchwork := patchwork_of(block)) is None:
            return replayed(block, _mapped(block.path))
        uses[block.path] += 1
        return replayed(block, patchwork.table(mappings[uses[block.path]].rows))

    return hf_dataset.rebuilt(dataset, private)


class _Mappings:
    """It maps each file once, and copies a row that it has given before, so that no two rows share memory."""

    def __init__(self) -> None:
        self._tables: dict[str, pa.Table] = {}
        self._given: dict[str, set[int]] = defaultdict(set)

    def rows(self, file: MappedFile, first: int, count: int) -> pa.Table:
        if file.path not in self._tables:
            self._tables[file.path] = _mapped(file.path)
        table, wanted = self._tables[file.path].slice(first, count), range(first, first + count)
        is_new = self._given[file.path].isdisjoint(wanted)
        self._given[file.path].update(wanted)
        return table if is_new else _copied(table)


def _copied(table: pa.Table) -> pa.Table:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return pa.ipc.open_stream(sink.getvalue()).read_all()


def _mapped(path: str) -> pa.Table:
    try:  # Python's own mmap would keep every file open.
        mapped = torch.from_file(path, shared=False, size=os.path.getsize(path), dtype=torch.uint8)
    except RuntimeError as error:
        raise ProcFeaturesError(
            f"copy=False cannot map {path} privately: {error}. A file must be smaller than the memory, so save "
            "the dataset in shards, or leave the option out."
        ) from error
    return pa.ipc.open_stream(pa.py_buffer(mapped.numpy())).read_all()
