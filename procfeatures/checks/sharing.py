"""How many tokens `pack(share_prefixes=True)` would save, or has saved."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from procfeatures.checks.scan import ScanChunk
from procfeatures.runs.shared_prefixes import shared_layout

_USUAL_PACK = 4096
_MOST_TOKENS = 4 << 20
_WORTH_SAYING = 0.2


def sharing_lines(chunk: ScanChunk, per_token: Sequence[str]) -> list[str]:
    """Judged by one chunk of a split whose "labels" are next tokens. Shared tokens must be equal in `per_token` too."""
    ids = chunk.vectors["input_ids"]
    positions = chunk.vectors.get("position_ids")
    mask = chunk.vectors.get("attention_mask")
    compared = [ids, *(chunk.vectors[name] for name in per_token)]
    columns = [each for each in (*compared, chunk.vectors["labels"], positions, mask) if each is not None]
    if not ids.values.size or any(each.values.size != ids.values.size for each in columns):
        return []
    is_first = np.zeros(ids.values.size, bool)
    is_first[ids.starts[ids.lengths > 0]] = True
    if positions is not None:
        if (ids.values[is_first] < 0).any():
            return _saved(chunk)
        is_first |= positions.values == 0
    real = np.flatnonzero(np.ones_like(is_first) if mask is None else mask.values)[:_MOST_TOKENS]
    starts = np.flatnonzero(np.diff(np.cumsum(is_first)[real], prepend=0))
    sizes = np.diff(starts, append=len(real))
    if not len(sizes):
        return []
    capacity = max(_USUAL_PACK, 1 << int(2 * sizes.max() - 1).bit_length())
    labels = chunk.vectors["labels"].values[real]
    layout = shared_layout([each.values[real] for each in compared], labels, starts, sizes, capacity)
    assert layout.shared is not None
    share = layout.shared.sum() / len(real)
    if share <= _WORTH_SAYING:
        return []
    return [f"pack(rows, {capacity}, share_prefixes=True) would save about {share:.0%} of the tokens"]


def _saved(chunk: ScanChunk) -> list[str]:
    lengths = chunk.vectors.get("seq_lengths")
    positions = chunk.vectors["position_ids"].values
    if lengths is None or lengths.values.sum() != positions.size:
        return []
    whole = (positions[np.cumsum(lengths.values) - 1] + 1).sum()
    return [f"shared prefixes save about {1 - positions.size / whole:.0%} of the tokens"]
