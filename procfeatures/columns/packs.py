"""The stored form of packs that share prefixes, and of packs with media.

A pack that shares prefixes is a prefix tree in depth-first order. `position_ids` give each token's depth, and so the
whole tree: a token's parent is the last one before it whose position is one less. `seq_lengths` count the tokens that
each row adds. The first id is stored as `~id`, which is negative, so that no model can take such a pack by mistake.

In a pack with media, each column that belongs to whole rows is a struct of one list, with an entry for each row.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from datasets import List

from procfeatures.columns.roles import DOCUMENT_LENGTHS, IGNORED, LABELS
from procfeatures.compat.hf_dataset import Feature
from procfeatures.compat.hf_stream import Row
from procfeatures.compat.tensors import to_numpy

BY_DOCUMENT = "by_document"


def by_document_feature(feature: Feature) -> Feature:
    return {BY_DOCUMENT: List(feature)}


def is_by_document(value: object) -> bool:
    """Whether a feature, or a value in a row, has an entry for each document of a pack."""
    return isinstance(value, Mapping) and value.keys() == {BY_DOCUMENT}


def document_feature(feature: Any) -> Feature:
    """The feature of one document's entry. Any other feature is returned as it is."""
    return feature[BY_DOCUMENT].feature if is_by_document(feature) else feature


def entries_of(values: Sequence) -> list:
    """The entries of some packs' values, in order, without those of the documents that have none."""
    return [entry for value in values if value is not None for entry in value[BY_DOCUMENT] if entry is not None]


def shares_prefixes(row: Row) -> bool:
    ids = row.get("input_ids")
    return (
        ids is not None and row.get("position_ids") is not None and len(ids) > 0 and bool(np.all(to_numpy(ids[0]) < 0))
    )


def unmarked(ids: np.ndarray) -> np.ndarray:
    return np.where(ids < 0, ~ids, ids)


def subtree_ends(positions: np.ndarray) -> np.ndarray:
    """For each token of one tree, the index after its last descendant."""
    ends = np.full(len(positions), len(positions), np.int32)
    for start, closed, _ in _branches(positions, np.flatnonzero(np.diff(positions, prepend=-2) != 1)):
        ends[closed] = start
    return ends


def _branches(positions: np.ndarray, starts: np.ndarray) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """For each run of tokens: its start, the earlier tokens whose subtree it ends, and the path from the root."""
    path = np.empty(0, np.int64)
    for start, stop in zip(starts.tolist(), [*starts[1:].tolist(), len(positions)], strict=True):
        closed = path[positions[start] :]
        path = np.concatenate([path[: positions[start]], np.arange(start, stop)])
        yield start, closed, path


def rows_in(pack: Row) -> Iterator[dict[str, Any]]:
    """The rows that a pack was made of, apart from the label of each one's first token, which nothing predicts."""
    lengths = to_numpy(pack[DOCUMENT_LENGTHS])
    positions = to_numpy(pack["position_ids"])
    whole = {name: value[BY_DOCUMENT] for name, value in pack.items() if is_by_document(value)}
    whole |= {name: [None] * len(lengths) for name, value in pack.items() if value is None}  # as after concatenating
    tokens = {name: to_numpy(pack[name]) for name in pack if name not in (*whole, DOCUMENT_LENGTHS, "position_ids")}
    tokens["input_ids"] = unmarked(tokens["input_ids"])
    for number, (start, _, path) in enumerate(_branches(positions, np.cumsum(lengths) - lengths)):
        row = {name: values[path] for name, values in tokens.items()}
        for name in row.keys() & set(LABELS):
            row[name][path < start] = IGNORED  # Labels on shared tokens are those of an earlier row.
        yield {**row, **{name: entries[number] for name, entries in whole.items()}}


def pack_of(rows: Sequence[Row], by_document: Collection[str]) -> dict[str, Any]:
    """One pack of some rows from `rows_in`, which share nothing in it."""
    lengths = [len(row["input_ids"]) for row in rows]
    return {
        **{name: np.concatenate([row[name] for row in rows]) for name in rows[0] if name not in by_document},
        **{name: {BY_DOCUMENT: [row[name] for row in rows]} for name in by_document},
        "position_ids": np.concatenate(list(map(np.arange, lengths))),
        DOCUMENT_LENGTHS: np.array(lengths),
    }
