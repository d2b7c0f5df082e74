"""Settling the role of every column, once."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from procfeatures.collate.evidence import Evidence, is_filled, is_numeric
from procfeatures.collate.labels import LabelVectors
from procfeatures.collate.models import Task
from procfeatures.collate.rules import is_mask
from procfeatures.collate.vocabulary import Vocabulary
from procfeatures.columns.marks import innermost
from procfeatures.columns.roles import (
    DECODER,
    DOCUMENT_LENGTHS,
    IGNORED,
    LABELS,
    TOKEN_INDICES,
    Group,
    Kind,
    Role,
    group_of,
    groups_in,
    is_labels,
)
from procfeatures.columns.views import tensor_leaf
from procfeatures.compat.hf_processor import Part
from procfeatures.errors import ProcFeaturesError
from procfeatures.transform.base import ORIGINS

# Numeric columns that describe a row, and that no model takes.
_BOOKKEEPING = (ORIGINS, "length", "id", "idx", "video_metadata", "text_replacement_offsets")
_BY_NAME = {
    "input_ids": Kind.IDS,
    "attention_mask": Kind.ATTENTION,
    "position_ids": Kind.POSITIONS,
    DOCUMENT_LENGTHS: Kind.DOCUMENTS,
}


@dataclass(frozen=True)
class Settler:
    """What is known apart from the data."""

    parts: Mapping[str, Part]
    vocabulary: Vocabulary
    #: The outputs of the processor's parts for pictures, audio and video.
    media: frozenset[str]
    task: Task | None

    def roles(self, evidence: Evidence) -> dict[str, Role]:
        numeric = [name for name, feature in evidence.features.items() if is_numeric(feature)]
        check_one_label_column(numeric)
        groups = groups_in(name for name in numeric if evidence.rank(name) in (1, 2))
        roles = dict.fromkeys(evidence.features, Role(Kind.LEFT_OUT))
        roles.update({name: self._role(name, group_of(name, groups), evidence) for name in numeric})
        return roles

    def _role(self, name: str, group: Group | None, evidence: Evidence) -> Role:
        base = name if group is None else group.base(name)
        if name in _BOOKKEEPING or base == "offset_mapping":
            return Role(Kind.LEFT_OUT)
        if tensor_leaf(evidence.features[name]) is None:
            return Role(Kind.OBJECTS if isinstance(evidence.features[name], dict) else Kind.OTHER)
        if name == "mask_labels" and "images" in self.parts:
            return Role(Kind.OBJECT_MASKS)
        if base in LABELS or (is_labels(base) and name not in self.media):
            return self._labels(name, group, evidence)
        if name == DECODER.column("attention_mask") and group != DECODER:
            return Role(Kind.ATTENTION, DECODER)  # It goes with the labels.
        if group is None:
            return Role(Kind.OTHER)
        if base in _BY_NAME and evidence.rank(name):
            return Role(_BY_NAME[base], group)
        if base in TOKEN_INDICES:
            return Role(Kind.TOKEN_INDEX, group)
        if name in self.media or not evidence.rank(name):
            return Role(Kind.OTHER)
        return self._beside_tokens(name, group, evidence)

    def _labels(self, name: str, group: Group | None, evidence: Evidence) -> Role:
        rank, floats = evidence.rank(name), "float" in innermost(evidence.features[name]).dtype
        is_main = name in LABELS
        if rank == 2 and is_main and floats and "audio" in self.parts and "text" in self.parts:
            return Role(Kind.FRAMES, DECODER)
        if rank == 2 and is_main and not floats and group is None and "images" in self.parts:
            return Role(Kind.CLASS_MAP)
        is_vector = rank == 1 or (group is not None and rank == evidence.rank(group.ids) == 2)
        if is_vector and not floats:
            kind = LabelVectors(name, group, evidence, self.vocabulary).kind(self.task)
            if kind in (Kind.TOKEN_LABELS, Kind.NEXT_TOKENS):
                return Role(kind, group)
            return Role(kind, DECODER if kind is Kind.TEXT else None)
        if (
            rank
            and group is not None
            and evidence.follows(name, group.ids)
            and self._is_no_chance(name, group, evidence)
        ):
            return Role(Kind.TOKEN_LABELS, group)
        if not is_main or (rank > 1 and name in self.media):
            return Role(Kind.OTHER)
        return Role(Kind.SCORES if floats else Kind.CLASSES)

    def _beside_tokens(self, name: str, group: Group, evidence: Evidence) -> Role:
        """A column that may have a value for each token."""
        base, tokenizer = group.base(name), self.vocabulary.tokenizer
        if base == "special_tokens_mask":
            return Role(Kind.PER_TOKEN, group, 1)
        if base.endswith("token_type_ids"):
            is_own = base == "token_type_ids" and tokenizer is not None
            return Role(Kind.PER_TOKEN, group, getattr(tokenizer, "pad_token_type_id", 0) if is_own else 0)
        if not evidence.values(name) or not evidence.follows(name, group.ids):
            return Role(Kind.OTHER)
        if base == "bbox":
            box = getattr(tokenizer, "pad_token_box", None)
            return Role(Kind.PER_TOKEN, group, 0 if box is None else tuple(box))
        if is_mask(base):
            return Role(Kind.PER_TOKEN, group)
        if not self._is_no_chance(name, group, evidence):
            return Role(Kind.OTHER)
        ignores = any(IGNORED in np.asarray(row) for row in evidence.sequences(name, group.ids))
        return Role(Kind.PER_TOKEN, group, IGNORED if ignores else 0)

    def _is_no_chance(self, name: str, group: Group, evidence: Evidence) -> bool:
        """Whether a column that is as long as the tokens is so because it follows them. An embedding may be as long."""
        if evidence.varies(group.ids) or group.column("position_ids") in evidence.features:
            return True
        return is_filled(evidence.sequences(name, group.ids), evidence.real_tokens(name, group, self.vocabulary))


def check_one_label_column(columns: list[str]) -> None:
    found = [name for name in LABELS if name in columns]
    if len(found) > 1 and "labels" not in found:
        raise ProcFeaturesError(
            f"The columns {found} would each be the model's labels. Keep one, and drop or rename the others."
        )
