"""`pack`: joining the rows of tokens in a dataset or a stream into packs of at most `max_length` tokens."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from datasets import Dataset, Features, IterableDataset

from procfeatures.cache.manifest import Manifest, describe_source
from procfeatures.cache.packs import cached_packs
from procfeatures.cache.paths import cache_root
from procfeatures.cache.source_hash import fingerprint
from procfeatures.columns.arrays import list_lengths
from procfeatures.columns.packs import BY_DOCUMENT
from procfeatures.columns.roles import DOCUMENT_LENGTHS, media_in
from procfeatures.compat import hf_dataset
from procfeatures.compat.hf_stream import TableFunction
from procfeatures.errors import ProcFeaturesError
from procfeatures.read.base import Format
from procfeatures.read.dataset import ProcessedDataset
from procfeatures.read.iterable_dataset import ProcessedStream
from procfeatures.read.sample import is_stored, sample_rows
from procfeatures.runs.cached_dataset import CachedDataset
from procfeatures.runs.pack_columns import PackColumns
from procfeatures.runs.pack_table import pack_table
from procfeatures.sources import Source, Split, arrow_rows, features_of, lengths_of, map_stream, take_rows

Overlong = Literal["raise", "split"]

# Rows are packed one window at a time. A window holds `_WINDOW_TOKENS` tokens, or `_WINDOW_PACKS` packs if that is
# more.
_WINDOW_TOKENS = 4 << 20
_WINDOW_PACKS = 16
# A stream's window also ends after `_WINDOW_ROWS` rows, so that the first packs come soon. It is filled `_STREAM_STEP`
# rows at a time.
_WINDOW_ROWS = 1000
_STREAM_STEP = 50
# A row takes about as much memory as this many tokens, however few it has.
_LEAST_ROW_TOKENS = 8
# Media are written this many bytes at a time. A stream's window ends after twice as many.
_MEDIA_BYTES = 128 << 20


@dataclass(frozen=True)
class _Packer:
    """Checks and packs the windows of one split."""

    split: Split
    max_length: int
    overlong: Overlong
    share_prefixes: bool
    columns: PackColumns
    features: Features

    def __call__(self, table: pa.Table, first: int) -> pa.Table:
        """The packs of one window of a stream."""
        media = table.select(self.columns.by_document)
        return pa.concat_tables(self.tables(table, first, media.to_batches(), np.arange(len(table))))

    def tables(
        self, table: pa.Table, first: int, media: Sequence[pa.RecordBatch], places: np.ndarray
    ) -> Iterator[pa.Table]:
        """The packs of a window, whose rows' media are at `places`. Only a few packs' media are in memory at once."""
        table = table.select(self.columns.per_token)
        self.check({name: list_lengths(table[name]) for name in self.columns.per_token}, first)
        self._check_not_shared(table, first)
        if self.overlong == "raise":
            self._check_fit(table, first, np.arange(len(table)))
        elif self.columns.by_document:
            self._check_fit(table, first, np.flatnonzero(_has_media(media)[places]))
        packs = pack_table(table, self.columns.kept, self.max_length, self.share_prefixes)
        schema = self.features.arrow_schema
        tokens = {name: array.cast(schema.field(name).type) for name, array in packs.columns.items()}
        bounds = packs.columns[DOCUMENT_LENGTHS].offsets.to_numpy()
        count = len(bounds) - 1
        if not self.columns.by_document or not count:
            yield pa.Table.from_pydict(tokens, schema) if count else schema.empty_table()
            return
        row_bytes = sum(batch.nbytes for batch in media) / sum(map(len, media))
        step = max(1, int(_MEDIA_BYTES / max(1, row_bytes * len(packs.sources) / count)))
        for start in range(0, count, step):
            own = bounds[start : start + step + 1]
            entries = take_rows(media, places[packs.sources[own[0] : own[-1]]])
            whole = {name: _by_document(entries[name], own - own[0]) for name in self.columns.by_document}
            yield pa.Table.from_pydict(
                {**{name: tokens[name][start : start + step] for name in tokens}, **whole}, schema
            )

    def check(self, lengths: dict[str, np.ndarray], first: int) -> None:
        tokens = lengths["input_ids"]
        for name, own in lengths.items():
            bad_rows = np.flatnonzero((own != tokens) | (own < 0))
            if len(bad_rows):
                row = bad_rows[0]
                found = "is None" if own[row] < 0 else f"has {own[row]} values for {tokens[row]} tokens"
                raise ProcFeaturesError(
                    f"{self._where(first + row)}: column {name!r} {found}. Only a column with a value for each token "
                    "can be packed. Remove it, or pad such rows with Collator."
                )

    def _check_not_shared(self, table: pa.Table, first: int) -> None:
        if (pc.min(pc.list_flatten(pc.list_slice(table["input_ids"], 0, 1))).as_py() or 0) < 0:
            raise ProcFeaturesError(
                f"{self._where(first)} and those after it are packs that share prefixes, which cannot be packed again. "
                "Pack their source instead."
            )

    def _check_fit(self, table: pa.Table, first: int, rows: np.ndarray) -> None:
        lengths = list_lengths(table["input_ids"])
        fix = ', or pass overlong="split".' if self.overlong == "raise" else ". A row with media is never split."
        for row in rows[lengths[rows] > self.max_length].tolist():
            length = lengths[row]
            if "attention_mask" in self.columns.per_token:
                length = np.count_nonzero(table["attention_mask"][row].as_py())
            if "position_ids" in self.columns.per_token:  # The row may be a pack, whose documents are packed again.
                starts = np.flatnonzero(np.array(table["position_ids"][row].as_py()) == 0)
                length = min(length, np.diff(starts, prepend=0, append=lengths[row]).max())
            if length > self.max_length:
                raise ProcFeaturesError(
                    f"{self._where(first + row)}: column 'input_ids' has {length:,} tokens, and a pack holds "
                    f"{self.max_length:,}. Raise max_length, truncate when mapping{fix}"
                )

    def _where(self, row: int) -> str:
        return f"Row {row}" if self.split is None else f"Row {row} of split {self.split!r}"


def _has_media(media: Sequence[pa.RecordBatch]) -> np.ndarray:
    names = media_in(media[0].schema.names)
    valid = [[batch[name].is_valid().to_numpy(zero_copy_only=False) for name in names] for batch in media]
    return np.logical_or.reduce(np.concatenate(valid, axis=1))


def _by_document(entries: pa.ChunkedArray, bounds: np.ndarray) -> pa.Array:
    lists = pa.ListArray.from_arrays(pa.array(bounds, pa.int32()), entries.combine_chunks())
    return pa.StructArray.from_arrays([lists], [BY_DOCUMENT])


def pack_split(
    source: Source, split: Split, max_length: int, overlong: Overlong, share_prefixes: bool
) -> ProcessedDataset | ProcessedStream:
    if isinstance(source, Dataset) and not is_stored(source):
        raise ProcFeaturesError(
            "pack needs stored rows or a stream, and these are made as they are read. Leave out lazy=True."
        )
    features = features_of(source)
    columns = PackColumns.of(features, partial(_follows_tokens, source), share_prefixes)
    packer = _Packer(split, max_length, overlong, share_prefixes, columns, columns.features(features, share_prefixes))
    if isinstance(source, IterableDataset):
        start = partial(_same, packer)
        are_enough = partial(_is_window_full, max_length)
        tables = map_stream(source, features, _STREAM_STEP, packer.features, start, are_enough)
        return ProcessedStream.wrap(tables, Format())
    root = _root(source)
    source_hash = fingerprint(arrow_rows(source).select_columns([*columns.per_token, *columns.by_document]), root)
    call = f"pack({max_length}, share_prefixes=True)" if share_prefixes else f"pack({max_length})"
    manifest = Manifest(call, describe_source(source), source_hash, len(source))
    path, lease = cached_packs(_stored_packs(source, packer), packer.features, manifest, overlong, root)
    packs = CachedDataset.of([path], packer.features, source, lease)
    packs.holds_packs = True
    return packs


def _same(packer: _Packer) -> TableFunction:
    return packer


def _follows_tokens(source: Source, name: str) -> bool:
    """Whether a column of lists is as long as the ids in every row, or in the first rows of a stream."""
    if isinstance(source, Dataset):
        return np.array_equal(lengths_of(source, name), lengths_of(source, "input_ids"))
    rows = sample_rows(source, 8, [name, "input_ids"]).values()
    return all(row[name] is not None and len(row[name]) == len(row["input_ids"]) for row in rows)


def _stored_packs(source: Dataset, packer: _Packer) -> Iterator[pa.Table]:
    media = source.data.table.select(packer.columns.by_document).to_batches()
    indices = hf_dataset.indices(source)
    for window, first in _windows(source, packer.columns.per_token, packer.max_length):
        rows = np.arange(first, first + len(window))
        yield from packer.tables(window, first, media, rows if indices is None else indices[rows])


def _windows(source: Dataset, columns: tuple[str, ...], max_length: int) -> Iterator[tuple[pa.Table, int]]:
    """Each window of consecutive rows, with its first row's index. Only it and the rows' lengths are in memory."""
    table = source.data.table.select(columns)
    indices = hf_dataset.indices(source)
    batches = table.to_batches()
    ends = np.cumsum(np.maximum(lengths_of(source, "input_ids"), _LEAST_ROW_TOKENS), dtype=np.int64)
    size = _window_tokens(max_length)
    start = 0
    while start < len(ends):
        before = ends[start - 1] if start else 0
        stop = int(np.searchsorted(ends, before + size)) + 1
        if ends[-1] - before < 1.5 * size:  # A small last window would pack badly.
            stop = len(ends)
        window = table[start:stop] if indices is None else take_rows(batches, indices[start:stop])
        yield window, start
        start = stop


def _is_window_full(max_length: int, tables: list[pa.Table]) -> bool:
    ids = [table["input_ids"] for table in tables if not pa.types.is_null(table["input_ids"].type)]
    tokens = sum(list_lengths(each).sum() for each in ids)
    is_large = tokens >= _window_tokens(max_length) or sum(table.nbytes for table in tables) >= 2 * _MEDIA_BYTES
    return is_large or sum(map(len, tables)) >= _WINDOW_ROWS


def _window_tokens(max_length: int) -> int:
    return max(_WINDOW_TOKENS, _WINDOW_PACKS * max_length)


def _root(source: Dataset) -> Path:
    """The cache folder for the packs: the one that holds the source if that is writable, or else the default."""
    for folder in (Path(file["filename"]).parent for file in source.cache_files):
        if folder.parent.name == cache_root(None).name and Manifest.read(folder) and os.access(folder.parent, os.W_OK):
            return folder.parent
    return cache_root(None)
