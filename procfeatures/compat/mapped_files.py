"""Arrow files as blocks of a datasets table, which pickle by path."""

from collections.abc import Sequence
from pathlib import Path

import pyarrow as pa
from datasets.table import MemoryMappedTable, Table, concat_tables

from procfeatures.compat.hf_dataset import no_rows


def map_file(path: Path, held: object = None) -> pa.Table:
    """The table of an Arrow stream. It keeps no file open, and its buffers keep `held` alive."""
    with pa.memory_map(str(path)) as file:
        mapped = file.read_buffer()
    return pa.ipc.open_stream(pa.foreign_buffer(mapped.address, mapped.size, (mapped, held))).read_all()


def open_blocks(paths: Sequence[Path], schema: pa.Schema, held: object) -> Table | pa.Table:
    """One memory-mapped table of `schema`."""
    if not paths:
        return no_rows(schema)
    blocks = [MemoryMappedTable(map_file(path, held), str(path)) for path in paths]
    return concat_tables([each if each.schema == schema else each.select(schema.names).cast(schema) for each in blocks])


def replayed(block: MemoryMappedTable, table: pa.Table) -> pa.Table:
    """The table of a block's file, after all that was done to the block."""
    return MemoryMappedTable._apply_replays(table, block.replays)
