"""Finds labels that are valid one by one, and from which the model could not learn its task. Judged on sampled rows."""

from __future__ import annotations

from collections.abc import Collection, Mapping

import numpy as np

from procfeatures.collate.model_info import ModelInfo
from procfeatures.collate.special_tokens import SpecialTokens
from procfeatures.columns.roles import IGNORED, LABELS, TOKEN_INDICES, Role, RoleKind
from procfeatures.compat.hf_stream import Row
from procfeatures.compat.tensors import to_numpy
from procfeatures.hashing.equality import same_bits

_FOR_WHOLE_ROWS = (RoleKind.CLASSES, RoleKind.CLASS_NAMES, RoleKind.SCORES, RoleKind.TEXT)
_FEWEST_ROWS = 8  # Fewer may be alike, or have nothing masked, by chance.


def label_problems(
    sampled: Mapping[int, Row],
    columns: Collection[str],
    roles: Mapping[str, Role],
    model: ModelInfo | None,
    special_tokens: SpecialTokens,
) -> list[str]:
    """`columns` are those that go into a batch."""
    rows = list(sampled.values())
    is_many = len(rows) >= _FEWEST_ROWS
    if (
        is_many
        and set(TOKEN_INDICES) <= set(columns)
        and not any(np.any(_values(rows, name)) for name in TOKEN_INDICES)
    ):
        return ["Every answer in the rows that were read is token 0, which means no answer. Check how they were found."]
    name = next((name for name in LABELS if name in columns), None)
    if name is None or any(row.get(name) is None for row in rows):
        return []
    kind = roles[name].kind
    inputs = [column for column in columns if column in ("input_ids", "pixel_values", "input_values", "input_features")]
    has_one_label = _are_alike(rows, [name])
    if is_many and kind in _FOR_WHOLE_ROWS and inputs and _are_alike(rows, inputs) and not has_one_label:
        return [
            f"The rows that were read differ in {name!r} and have the same {inputs[0]!r}, so nothing tells them apart. "
            "Check that the right column was read, and that truncation leaves what differs."
        ]
    if is_many and kind in (RoleKind.TEXT, RoleKind.NEXT_TOKENS):
        learnt = set(np.unique(_values(rows, name)).tolist()) - {IGNORED}
        if learnt and learnt <= set(special_tokens.controls):
            return [f"Column {name!r} has only special tokens in the rows that were read. Are the answers empty?"]
    if (
        kind in (RoleKind.SCORES, RoleKind.CLASS_NAMES)
        and is_many
        and has_one_label
        and _values(rows[:1], name).size > 1
    ):
        return [f"Column {name!r} is the same in all the rows that were read, so there is nothing to tell apart."]
    problem = None if model is None else _misfit(rows, name, roles[name], model)
    return [] if problem is None else [problem]


def _misfit(rows: list[Row], name: str, role: Role, model: ModelInfo) -> str | None:
    """Labels that the model's loss would read as something else."""
    if role.kind is RoleKind.SCORES and model.task == "classes" and _values(rows[:1], name).size > 1:
        values = _values(rows, name)
        if model.config.problem_type != "regression" and ((values < 0) | (values > 1)).any():
            return (
                f"Column {name!r} has values outside 0 to 1, which the model would take for the probability of each "
                'class. Store a 0 or 1 for every class, or load the model with problem_type="regression".'
            )
    if role.kind not in (RoleKind.TOKEN_LABELS, RoleKind.NEXT_TOKENS) or "input_ids" not in rows[0]:
        return None
    if (
        model.task == "next token"
        and model.shifts_labels
        and _copies_ids(rows, name, 1)
        and not _copies_ids(rows, name, 0)
    ):
        return (
            f"Column {name!r} is shifted already, and {model.name} shifts it again, so it would learn to skip a token. "
            "Make the labels a copy of the ids."
        )
    if model.name.endswith("ForMaskedLM") and len(rows) >= _FEWEST_ROWS and _copies_ids(rows, name, 0):
        return (
            f"Column {name!r} is a copy of the ids, with nothing masked, so {model.name} would learn to repeat its "
            "input. Leave out the labels, and batch with transformers' DataCollatorForLanguageModeling."
        )
    return None


def _copies_ids(rows: list[Row], name: str, shift: int) -> bool:
    """Whether every label is the id `shift` places later."""
    pairs = [(to_numpy(row[name]), to_numpy(row["input_ids"])) for row in rows]
    if any(labels.shape != ids.shape or ids.ndim != 1 for labels, ids in pairs):
        return False
    labels = np.concatenate([labels[: len(labels) - shift] for labels, _ in pairs])
    ids = np.concatenate([ids[shift:] for _, ids in pairs])
    counted = labels != IGNORED
    return bool(counted.any() and (labels == ids)[counted].all())


def _are_alike(rows: list[Row], columns: list[str]) -> bool:
    return all(same_bits(row.get(name), rows[0].get(name)) for row in rows for name in columns)


def _values(rows: list[Row], name: str) -> np.ndarray:
    return np.concatenate([np.ravel(to_numpy(row[name])) for row in rows if row.get(name) is not None])
