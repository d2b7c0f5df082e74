"""Keeps attention within each document of a packed row. A document starts where `position_ids` start again."""

from collections.abc import Collection
from typing import Any

import numpy as np
import torch

from procfeatures.collate.model_info import ModelInfo
from procfeatures.columns.roles import IGNORED, LOSS_MASKS
from procfeatures.errors import ProcFeaturesError

#: The arguments that tell flash attention where documents start, and how long the longest is.
BOUNDS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")
#: The argument that numbers each token's document within its row. Convolution kernels start again where it changes.
DOCUMENT_INDEX = "seq_idx"
#: All that is added to a batch of documents, apart from positions.
FOR_DOCUMENTS = (*BOUNDS, DOCUMENT_INDEX, "use_cache")


class NeedsModel(ProcFeaturesError):
    """The error for packs that can be batched only for a known model."""


def restarts(positions: np.ndarray, real: np.ndarray) -> np.ndarray:
    """Where a document starts after another. The last axis is that of the tokens, and `real` leaves out padding."""
    later = positions[..., 1:]
    earlier = positions[..., :-1]
    found = np.zeros(positions.shape, bool)
    found[..., 1:] = ((later < earlier) | (later == 0)) & real[..., 1:] & real[..., :-1]
    return found


def as_documents(positions: np.ndarray, model: ModelInfo | None) -> dict[str, object]:
    """The model arguments that keep apart the documents that `positions` show.

    transformers infers documents from the positions only if there is no cache and no `attention_mask`. Flash attention
    infers them only in a batch of one row, so it is given their bounds.
    """
    arguments: dict[str, object] = {}
    if model is None or model.takes_any or model.takes("use_cache"):
        arguments["use_cache"] = False
    if model is None or model.takes_any:
        starts = restarts(positions, np.ones(positions.shape, bool))
        starts[:, :1] = True
        bounds = np.append(np.flatnonzero(starts), starts.size).astype(np.int32)
        longest = int(np.diff(bounds).max(initial=0))
        arguments.update(zip(BOUNDS, (bounds, bounds.copy(), longest, longest), strict=True))
        arguments[DOCUMENT_INDEX] = starts.cumsum(-1, np.int32) - 1
    return {**arguments, **with_axes(positions, model)}


def with_axes(positions: np.ndarray, model: ModelInfo | None) -> dict[str, np.ndarray]:
    """Qwen's models find documents only if the text's positions come before those for time, height and width."""
    return {} if model is None or model.position_module is None else {"position_ids": np.stack([positions] * 4)}


def labels_from_ids(batch: dict[str, Any], columns: Collection[str], placeholders: list[int]) -> torch.Tensor:
    """Labels for a batch of documents that has none. The loss masks among `columns` are applied, and removed."""
    positions = batch["position_ids"]
    ignored = (positions if positions.ndim == 2 else positions[0]) == 0
    ignored |= torch.isin(batch["input_ids"], torch.tensor(placeholders, dtype=torch.int64))
    for name in filter(columns.__contains__, LOSS_MASKS):
        if name not in batch:
            raise ProcFeaturesError(
                f"Column {name!r} says which tokens carry loss, and these rows lack it. Trainer drops the columns that "
                "the model does not take. Pass remove_unused_columns=False to TrainingArguments, or map with labels=."
            )
        ignored |= batch.pop(name) == 0
    return batch["input_ids"].masked_fill(ignored, IGNORED)
