"""Running a model on a few rows of a split: alone, and as a batch."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from procfeatures.checks.report import rows_text
from procfeatures.collate import model_probe
from procfeatures.collate.collator import Collator
from procfeatures.collate.model_info import Model, ModelInfo
from procfeatures.collate.packed_attention import BOUNDS
from procfeatures.columns.roles import DOCUMENT_LENGTHS, IGNORED, MAIN, RoleKind
from procfeatures.compat.hf_stream import Row
from procfeatures.errors import cause

_ROWS = 3
_MOST_TOKENS = 128  # A language model's logits for whole rows would take gigabytes.
_TOLERANCE = 1e-3


def check_forward_pass(
    model: Model, rows: Mapping[int, Row], collator: Collator, collator_without_model: Collator | None
) -> list[str]:
    """The problems that running the model shows. `collator_without_model` was not given `model=`."""
    if model.main_input_name not in collator.roles and "input_ids" not in collator.roles:
        return []  # The user's own code must convert these columns before the model gets them.
    rows = _choose(rows, collator)
    where = rows_text(sorted(rows), len(rows))
    try:
        with model_probe.evaluating(model):
            alone = [_outputs(model, collator([row])) for row in rows.values()]
            if not all(np.isfinite(loss) for _, loss in alone):
                return [f"The model's loss is not finite on some of {where}. Check their labels and its weights."]
            if any(role.kind is RoleKind.FRAMES for role in collator.roles.values()):
                return []  # A spectrogram's decoder has dropout even in evaluation.
            if _differs(model, collator([*rows.values()]), alone):
                return [
                    f"The model's outputs for column 'input_ids' differ between a batch and alone in {where}, so it "
                    "does not mask this padding. Check the tokenizer's padding_side, or use batches of one length."
                ]
            if collator_without_model is not None and _differs(model, collator_without_model([*rows.values()]), alone):
                return [
                    f"The model's outputs for column 'input_ids' differ between a batch and alone in {where}, unless "
                    'Collator is given model=. Pass it, or set tokenizer.padding_side = "right".'
                ]
    except Exception as error:
        return [f"The model fails on {where}, with the columns {list(next(iter(rows.values())))}: {cause(error)}"]
    return []


def _choose(rows: Mapping[int, Row], collator: Collator) -> dict[int, Row]:
    """The shortest rows of different lengths."""
    by_length: dict[int, int] = {}
    for index, row in rows.items():
        by_length.setdefault(len(row["input_ids"]) if row.get("input_ids") is not None else 0, index)
    chosen = [by_length[length] for length in sorted(by_length)[:_ROWS]]
    return {index: _shortened(rows[index], collator, _MOST_TOKENS + 8 * n) for n, index in enumerate(chosen)}


def _shortened(row: Row, collator: Collator, length: int) -> Row:
    """Truncate a causal model's row to `length` tokens, if it has only token columns."""
    roles = {name: collator.roles[name] for name in row if collator.takes(name)}
    kinds = {role.kind for role in roles.values()}
    if RoleKind.NEXT_TOKENS not in kinds or any(role.group != MAIN for role in roles.values()):
        return row
    cut = {name: row[name][..., :length] if hasattr(row[name], "shape") else row[name][:length] for name in roles}
    if DOCUMENT_LENGTHS in cut:
        ends = np.minimum(np.cumsum(np.asarray(row[DOCUMENT_LENGTHS])), length)
        cut[DOCUMENT_LENGTHS] = np.trim_zeros(np.diff(ends, prepend=0))
    return cut


def _outputs(model: Model, batch: Mapping[str, Any]) -> tuple[list[torch.Tensor], float]:
    """The scores at each row's non-padding tokens, and the loss."""
    info = ModelInfo.of(model)
    # `Trainer` drops the columns that the model does not name. Those that `Collator` adds for documents reach it.
    for_documents = info.takes_any and "use_cache" in batch
    added = {name for name in batch if for_documents and name in (*BOUNDS, "use_cache")}
    taken = {name: value for name, value in batch.items() if info.takes(name) or name in added}
    labels = batch.get("labels")
    outputs = model_probe.run(model, taken)
    scores = model_probe.scores(outputs)
    loss = outputs.get("loss")
    carries_loss = not isinstance(labels, torch.Tensor) or bool((labels[..., -labels.shape[-1] + 1 :] != IGNORED).any())
    loss = float(loss.mean()) if isinstance(loss, torch.Tensor) and carries_loss else 0.0
    if info.task == "text" and isinstance(labels, torch.Tensor) and scores.shape[:2] == labels.shape:
        return [row[real] for row, real in zip(scores, labels != IGNORED, strict=True)], loss
    mask = batch.get("attention_mask")
    if info.task != "classes" and mask is not None and scores.shape[:2] == mask.shape:
        return [row[real] for row, real in zip(scores, mask != 0, strict=True)], loss
    return list(scores), loss


def _differs(model: Model, batch: Mapping[str, Any], alone: list[tuple[list[torch.Tensor], float]]) -> bool:
    """Whether token padding changes the outputs. Most models see the padding of images and audio by design."""
    together = _outputs(model, batch)[0]
    if "input_ids" not in batch or model.main_input_name != "input_ids" or len(together) != len(alone):
        return False
    for found, ((expected,), _) in zip(together, alone, strict=True):
        found = found[: len(expected)]
        if found.shape == expected.shape and expected.numel():
            error = (found - expected).abs().max() / expected.abs().max()
            if error > max(_TOLERANCE, model_probe.rounding_tolerance(model)):
                return True
    return False
