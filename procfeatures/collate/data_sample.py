"""`DataSample`: a dataset's features and a sample of its rows, from which each column's role is inferred."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial

import numpy as np
from datasets import Dataset, Features, List, Value

from procfeatures.collate.cells import Cells
from procfeatures.collate.class_names import check_same_classes
from procfeatures.collate.special_tokens import SpecialTokens
from procfeatures.columns.arrays import storage
from procfeatures.columns.compact import CompactRow, expanded
from procfeatures.columns.features import innermost, is_string
from procfeatures.columns.packs import (
    by_document_feature,
    document_feature,
    entries_of,
    is_by_document,
    shares_prefixes,
)
from procfeatures.columns.roles import Group, groups_in, is_labels
from procfeatures.columns.shapes import rank_of
from procfeatures.columns.views import has_numbers, tensor_leaf
from procfeatures.compat import hf_dataset
from procfeatures.compat.hf_dataset import Feature
from procfeatures.compat.hf_stream import Row
from procfeatures.read.sample import has_transform, is_stored, rows_at, sample_rows
from procfeatures.sources import Data, Source, features_of, lengths_of, splits_of

_STORED_ROWS = 256
_LAZY_ROWS = 32  # for a lazy or streamed split, whose rows are processed as they are read


class DataSample:
    """Rows are read by calling `sample`: at most once, and only if the features alone do not decide a role."""

    def __init__(self, features: Mapping[str, Feature], sample: Callable[[], Sequence[Row]]) -> None:
        self.features = {name: document_feature(feature) for name, feature in features.items()}
        #: The columns of packs that have an entry for each document. `features` describes one entry.
        self.by_document = [name for name, feature in features.items() if is_by_document(feature)]
        self.features |= expanded(Features({name: self.features[name] for name in self.by_document}))
        self._read_rows = sample
        self._sources: Sequence[Source] = ()
        #: The columns that mapping made of a target text.
        self.targets: frozenset[str] = frozenset()

    @classmethod
    def of_dataset(cls, dataset: Data) -> DataSample:
        check_same_classes(splits_of(dataset))
        sources = list(splits_of(dataset).values())
        sample = cls._of_sources(sources)
        sample._sources = sources
        sample.targets = frozenset(filter(None, map(hf_dataset.target_column, sources)))
        return sample

    @classmethod
    def _of_sources(cls, sources: list[Source]) -> DataSample:
        if any(map(has_transform, sources)):  # A transform's rows need not match the dataset's features.
            rows = _read_rows(sources, None)
            names = dict.fromkeys(name for row in rows for name in row)
            return cls({name: _feature_of(Cells.of([row.get(name) for row in rows])) for name in names}, lambda: rows)
        features: dict[str, Feature] = {}
        for source in sources:
            for name, feature in expanded(features_of(source)).items():
                # A test split may have labels that are all None, or rows that are not packed.
                if not is_numeric(features.get(name)) or is_by_document(feature):
                    features[name] = feature
        candidates = [name for name, feature in features.items() if _could_be_per_token(feature)]
        return cls(features, partial(_read_rows, sources, candidates))

    @classmethod
    def of_batch(cls, columns: Mapping[str, Cells]) -> DataSample:
        """A sample made from one batch, for columns that the dataset did not have."""
        rows = zip(*(cells.rows for cells in columns.values()), strict=True)
        features = {name: _feature_of(cells) for name, cells in columns.items()}
        return cls(features, lambda: [dict(zip(columns, row, strict=True)) for row in rows])

    @cached_property
    def _rows(self) -> Sequence[Row]:
        return self._read_rows()

    def rank(self, name: str) -> int:
        return rank_of(self.features[name])

    def values(self, name: str, having: str | None = None) -> list:
        """A column's sampled values, from the rows that have it and the column `having`."""
        rows = [row for row in self._rows if row.get(name) is not None]
        return list(Cells.of([row[name] for row in rows if having is None or row.get(having) is not None]).rows)

    def sequences(self, name: str, ids: str) -> list[np.ndarray]:
        """A column's values in the rows that have `ids`. A multiple-choice row gives one for each choice."""
        values = self.values(name, ids)
        if self.rank(ids) > 1 and self.rank(name) > 1:
            return [np.asarray(choice) for value in values for choice in value]
        return values

    def token_sequences(self, name: str, other: str) -> list[np.ndarray]:
        """The sequences of the token column `other` in the rows that have `name`."""
        values = self.values(other, name)
        return [np.asarray(choice) for value in values for choice in value] if self.rank(other) > 1 else values

    def is_per_token(self, name: str, ids: str) -> bool:
        """Whether a column has as many values as there are tokens, in every sampled row."""
        if self.rank(name) < self.rank(ids):
            return False
        return list(map(len, self.sequences(name, ids))) == list(map(len, self.token_sequences(name, ids)))

    def real_tokens(self, name: str, group: Group, special_tokens: SpecialTokens) -> list[np.ndarray]:
        """Which tokens are not stored padding, in the rows that have `name`."""
        mask = group.column("attention_mask")
        sequences = self.token_sequences(name, group.ids)
        if mask in self.features and self.rank(mask) == self.rank(group.ids) and self.is_per_token(mask, group.ids):
            masks = self.token_sequences(name, mask)
            if len(masks) == len(sequences):  # A split of packs has no mask, and another split may.
                return [row != 0 for row in masks]
        return [~special_tokens.padded(ids) for ids in sequences]

    def has_rows_without_labels(self) -> bool:
        labels = list(filter(is_labels, self.features))
        if not labels or not any(map(_could_be_per_token, map(self.features.get, labels))):
            return not labels
        return any(all(row.get(name) is None for name in labels) for row in self._rows)

    @cached_property
    def has_trees(self) -> bool:
        """Whether any row is a pack that shares prefixes."""
        if not {"input_ids", "position_ids"} <= self.features.keys() or self.rank("input_ids") != 1:
            return False
        return any(map(shares_prefixes, self._rows)) or any(map(_has_part_with_trees, self._sources))

    def varies(self, ids: str) -> bool:
        """Whether the sampled rows differ in their number of tokens."""
        return len(set(map(len, self.token_sequences(ids, ids)))) > 1


def has_constant_padding(rows: Sequence[np.ndarray], masks: Sequence[np.ndarray]) -> bool:
    """Whether there is stored padding, and `rows` have a single value at all padded positions."""
    fills = [np.ravel(row[~real]) for row, real in zip(rows, masks, strict=False) if isinstance(row, np.ndarray)]
    return len(np.unique(np.concatenate([np.empty(0), *fills]))) == 1


def is_numeric(feature: Feature | None) -> bool:
    """Whether a feature holds numbers and no text, as DETR's labels do and SQuAD's answers do not."""
    fields = innermost(feature)
    parts = fields.values() if isinstance(fields, dict) else ()
    return has_numbers(feature) and not any(is_string(innermost(part)) for part in parts)


def _has_part_with_trees(source: Source) -> bool:
    """Look at the first row of each Arrow chunk. A sample may miss a small dataset that was joined to a large one."""
    if not isinstance(source, Dataset) or not is_stored(source) or "input_ids" not in source.column_names:
        return False
    firsts = (storage(chunk)[:1].flatten()[:1].to_pylist() for chunk in source.data.column("input_ids").chunks)
    return any(ids and ids[0] < 0 for ids in firsts)


def _could_be_per_token(feature: Feature) -> bool:
    leaf = tensor_leaf(feature)
    return leaf is not None and 1 <= rank_of(feature) <= (2 if "float" in leaf.dtype else 3)


def _read_rows(sources: Sequence[Source], columns: Sequence[str] | None) -> list[Row]:
    counts = [_STORED_ROWS if is_stored(source) else _LAZY_ROWS for source in sources]
    samples = [sample_rows(source, count, columns) for source, count in zip(sources, counts, strict=True)]
    rows = [row for sample in samples for row in sample.values()]
    # Truncation may leave nearly all rows at one length. Add a row of another length, to show which columns have a
    # value for each token.
    for ids in (group.ids for group in groups_in(columns or ())):
        lengths = {len(row[ids]) for row in rows if row.get(ids) is not None}
        if len(lengths) != 1:
            continue
        for source in sources:
            if is_stored(source) and ids in source.features:
                odd = np.flatnonzero(lengths_of(source, ids) != min(lengths))
                rows += rows_at(source, odd[:1].tolist(), columns).values()
    return rows


def _feature_of(cells: Cells) -> Feature:
    """A feature with the rank and the kind of dtype that these values have."""
    value = next((row for row in cells.rows if row is not None), None)
    depth = 0
    if is_by_document(value):
        return by_document_feature(_feature_of(Cells.of(entries_of(cells.rows))))
    if isinstance(value, Mapping):
        return {name: _feature_of(Cells.of([field])) for name, field in value.items()}
    while isinstance(value, list) and value:
        value = value[0]
        depth += 1
    array = value if isinstance(value, CompactRow) else np.asarray(value)
    dtype = array.dtype if cells.dtype is None else cells.dtype
    feature = Value(dtype.name if dtype.kind in "biuf" else "string")
    for _ in range(depth + len(array.shape)):
        feature = List(feature)
    return feature
