"""Arrow files as blocks of a datasets table, which pickle by path. A block's rows may lie in several files."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import pyarrow as pa
from datasets.table import MemoryMappedTable, Table, concat_tables

from procfeatures.compat.hf_dataset import no_rows


class MappedFile:
    """An Arrow stream, which is mapped when it is first read. Its buffers keep `held` alive."""

    def __init__(self, path: str, held: object = None) -> None:
        self.path, self._held = path, held

    def __reduce__(self) -> tuple[type, tuple]:
        return MappedFile, (self.path,)

    @cached_property
    def table(self) -> pa.Table:
        with pa.memory_map(self.path) as file:
            mapped = file.read_buffer()
        return pa.ipc.open_stream(pa.foreign_buffer(mapped.address, mapped.size, (mapped, self._held))).read_all()

    def rows(self, first: int, count: int) -> pa.Table:
        return self.table.slice(first, count)


class Patch(NamedTuple):
    """From row `at` on, `length` rows are those of `file` from `first` on."""

    at: int
    file: MappedFile
    first: int
    length: int


@dataclass(frozen=True, eq=False)
class Patchwork:
    """The table of `base`, with `patches` laid over some of its `columns`. Nothing is copied."""

    base: MappedFile
    columns: Sequence[str] = ()
    patches: Sequence[Patch] = ()

    def __deepcopy__(self, memo: dict) -> Patchwork:
        return self

    def __iter__(self) -> Iterator[pa.RecordBatch]:
        return iter(self.table().to_batches())

    @property
    def paths(self) -> list[str]:
        return list(dict.fromkeys([self.base.path, *(patch.file.path for patch in self.patches)]))

    def table(self, rows: Callable[[MappedFile, int, int], pa.Table] = MappedFile.rows) -> pa.Table:
        table = rows(self.base, 0, len(self.base.table))
        pieces, done = [], 0
        for at, file, first, length in self.patches:
            pieces += [table.slice(done, at - done), rows(file, first, length)]
            done = at + length
        pieces.append(table.slice(done))
        for name in self.columns if self.patches else ():
            chunks = [chunk for piece in pieces for chunk in piece[name].chunks if len(chunk)]
            table = table.set_column(table.schema.get_field_index(name), table.field(name), pa.chunked_array(chunks))
        return table


def open_blocks(parts: Sequence[Patchwork], schema: pa.Schema) -> Table | pa.Table:
    """One memory-mapped table of `schema`."""
    if not parts:
        return no_rows(schema)
    # datasets unpickles a block by mapping its file and calling the methods of `pa.Table` that its replays name.
    blocks = [
        MemoryMappedTable(part.table(), part.base.path, [("from_batches", (part,), {})] if part.patches else [])
        for part in parts
    ]
    return concat_tables([each if each.schema == schema else each.select(schema.names).cast(schema) for each in blocks])


def patchwork_of(block: MemoryMappedTable) -> Patchwork | None:
    """None for a block that lies in one file."""
    return next((arguments[0] for name, arguments, _ in block.replays[:1] if name == "from_batches"), None)


def paths_of(block: MemoryMappedTable) -> list[str]:
    return [block.path] if (patchwork := patchwork_of(block)) is None else patchwork.paths


def replayed(block: MemoryMappedTable, table: pa.Table) -> pa.Table:
    """The table of a block's file or patchwork, after all that was done to the block."""
    return MemoryMappedTable._apply_replays(table, block.replays if patchwork_of(block) is None else block.replays[1:])
