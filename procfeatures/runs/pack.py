"""`pack`: joining the rows of tokens in a dataset or a stream into packs of at most `max_length` tokens."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import starmap
from pathlib import Path
from typing import Literal

import numpy as np
import pyarrow as pa
from datasets import Audio, Dataset, Features, Image, IterableDataset, List, Value, Video

from procfeatures.cache.key import cache_root
from procfeatures.cache.manifest import Manifest, describe_source
from procfeatures.cache.packs import cached_packs
from procfeatures.cache.source_hash import fingerprint
from procfeatures.collate.data_sample import is_numeric
from procfeatures.collate.pack_guard import GUARD_KEY, Guard
from procfeatures.columns.arrays import list_lengths
from procfeatures.columns.features import innermost
from procfeatures.columns.read_dtypes import with_read_dtypes
from procfeatures.columns.roles import DOCUMENT_LENGTHS, LABELS, TOKEN_INDICES, media_in
from procfeatures.columns.shapes import loosen, rank_of
from procfeatures.columns.views import tensor_leaf
from procfeatures.compat import hf_dataset
from procfeatures.compat.hf_stream import Row, TableFunction
from procfeatures.errors import ProcFeaturesError, logger
from procfeatures.read.base import Format
from procfeatures.read.dataset import ProcessedDataset
from procfeatures.read.iterable_dataset import ProcessedStream
from procfeatures.read.sample import is_stored
from procfeatures.runs.best_fit import pack_table
from procfeatures.runs.cached_dataset import CachedDataset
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
# These columns describe a row's padding and documents, so they are not copied into the packs.
_REMADE = ("attention_mask", "position_ids", DOCUMENT_LENGTHS)


class PackedDataset(CachedDataset):
    """Packs, which a `DataLoader` can batch only with a collator that keeps their documents apart."""

    def __getitems__(self, keys: list[int]) -> list[Row]:
        return [{**row, GUARD_KEY: Guard()} for row in super().__getitems__(keys)]


@dataclass(frozen=True)
class _Packer:
    """Checks and packs the windows of one split."""

    split: Split
    max_length: int
    overlong: Overlong
    #: The source's columns that have a value for each token, and those of them that the packs keep.
    read: tuple[str, ...]
    kept: tuple[str, ...]
    features: Features

    def __call__(self, table: pa.Table, first: int) -> pa.Table:
        table = table.select(self.read)
        self.check({name: list_lengths(table[name]) for name in self.read}, first)
        if self.overlong == "raise":
            self._check_fit(table, first)
        arrays = pack_table(table, self.kept, self.max_length)
        schema = self.features.arrow_schema
        return pa.Table.from_arrays([arrays[field.name].cast(field.type) for field in schema], schema=schema)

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

    def _check_fit(self, table: pa.Table, first: int) -> None:
        lengths = list_lengths(table["input_ids"])
        for row in np.flatnonzero(lengths > self.max_length).tolist():
            length = lengths[row]
            if "attention_mask" in self.read:
                length = np.count_nonzero(table["attention_mask"][row].as_py())
            if length > self.max_length:
                raise ProcFeaturesError(
                    f"{self._where(first + row)}: column 'input_ids' has {length:,} tokens, and a pack holds "
                    f'{self.max_length:,}. Raise max_length, truncate when mapping, or pass overlong="split".'
                )

    def _where(self, row: int) -> str:
        return f"Row {row}" if self.split is None else f"Row {row} of split {self.split!r}"


def pack_split(source: Source, split: Split, max_length: int, overlong: Overlong) -> ProcessedDataset | ProcessedStream:
    if isinstance(source, Dataset) and not is_stored(source):
        raise ProcFeaturesError(
            "pack needs stored rows or a stream, and these are made as they are read. Leave out lazy=True."
        )
    features = features_of(source)
    read = _token_columns(features)
    kept = tuple(name for name in read if name not in _REMADE)
    made = {name: List(loosen(features[name]).feature) for name in kept}
    for name in made.keys() & set(LABELS):
        if innermost(made[name]).dtype.startswith(("bool", "uint")):  # They cannot hold -100.
            made[name] = List(Value("int64"))
    made |= {"position_ids": List(Value("int32")), DOCUMENT_LENGTHS: List(Value("int32"))}
    packer = _Packer(split, max_length, overlong, read, kept, with_read_dtypes(Features(made), {}))
    if isinstance(source, IterableDataset):
        start = partial(_same, packer)
        are_enough = partial(_is_window_full, max_length)
        tables = map_stream(source, features, _STREAM_STEP, packer.features, start, are_enough)
        return ProcessedStream.wrap(tables, Format())
    root = _root(source)
    source_hash = fingerprint(arrow_rows(source).select_columns(list(read)), root)
    manifest = Manifest(f"pack({max_length})", describe_source(source), source_hash, len(source))
    windows = starmap(packer, _windows(source, read, max_length))
    path, lease = cached_packs(windows, packer.features, manifest, overlong, root)
    return PackedDataset.of([path], packer.features, source, lease)


def _same(packer: _Packer) -> TableFunction:
    return packer


def _token_columns(features: Features) -> tuple[str, ...]:
    """The columns that must have a value for each token. Columns that only describe a row are left out."""
    if tensor_leaf(features.get("input_ids")) is None or rank_of(features["input_ids"]) != 1:
        raise ProcFeaturesError(
            f"pack needs a column 'input_ids' with a list of tokens in each row, and the columns are {list(features)}. "
            "Make it with map_with_processor."
        )
    vectors: list[str] = []
    left_out: list[str] = []
    for name, feature in features.items():
        is_vector = tensor_leaf(feature) is not None and rank_of(feature) > 0
        is_media = isinstance(innermost(feature), (Image, Audio, Video)) or name in media_in(features)
        is_row_label = name in TOKEN_INDICES or (
            name in LABELS and not is_vector and (name == "labels" or "labels" not in features)
        )
        has_extra_axes = name in _REMADE and is_vector and rank_of(feature) > 1
        is_second_text = name != "input_ids" and "input_ids" in name
        if is_media or has_extra_axes or (is_numeric(feature) and (is_row_label or is_second_text)):
            raise ProcFeaturesError(
                f"Column {name!r} belongs to a whole row and not to its tokens, so it cannot follow them into a pack. "
                f"If the model does not need it, drop it with remove_columns({name!r}); otherwise pad with Collator."
            )
        if name == DOCUMENT_LENGTHS:
            continue
        if is_vector:
            vectors.append(name)
        else:
            left_out.append(name)
    if left_out:
        logger.info("The packs leave out %s, which describe single rows.", ", ".join(left_out))
    return tuple(vectors)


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
    return sum(map(len, tables)) >= _WINDOW_ROWS or tokens >= _window_tokens(max_length)


def _window_tokens(max_length: int) -> int:
    return max(_WINDOW_TOKENS, _WINDOW_PACKS * max_length)


def _root(source: Dataset) -> Path:
    """The cache folder for the packs: the one that holds the source if that is writable, or else the default."""
    for folder in (Path(file["filename"]).parent for file in source.cache_files):
        if folder.parent.name == cache_root(None).name and Manifest.read(folder) and os.access(folder.parent, os.W_OK):
            return folder.parent
    return cache_root(None)
