"""A private, writable version of a dataset's table. Writes to it reach no file and no other dataset."""

import os

import pyarrow as pa
import torch
from datasets import Dataset

from procfeatures.compat import hf_dataset
from procfeatures.compat.hf_dataset import Table
from procfeatures.compat.mapped_files import replayed
from procfeatures.errors import ProcFeaturesError
from procfeatures.hashing.mapped_files import reopens_alike


def private_table(dataset: Dataset) -> pa.Table:
    """A writable table. Blocks from files are mapped again as copy-on-write, and other blocks are copied now."""
    return hf_dataset.rebuilt(dataset, _private)


def _private(block: Table) -> pa.Table:
    if hasattr(block, "path") and reopens_alike(block):
        return replayed(block, _mapped(block.path))
    return _copied(block.table)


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
