"""Infers the role of every column, which decides how it is batched."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from procfeatures.collate.data_sample import DataSample, has_constant_padding, is_numeric
from procfeatures.collate.infer_label_roles import LabelVectors
from procfeatures.collate.media_rules import is_mask
from procfeatures.collate.model_info import ModelInfo
from procfeatures.collate.special_tokens import SpecialTokens
from procfeatures.columns.features import innermost, is_string
from procfeatures.columns.roles import (
    DECODER,
    DOCUMENT_LENGTHS,
    IGNORED,
    LABELS,
    LOSS_MASKS,
    ORIGINS,
    TOKEN_INDICES,
    Group,
    Role,
    RoleKind,
    group_of,
    groups_in,
    is_labels,
)
from procfeatures.columns.views import tensor_leaf
from procfeatures.compat.hf_processor import SubProcessor
from procfeatures.errors import ProcFeaturesError
from procfeatures.modalities import segments
from procfeatures.targets.registry import TARGETS

# Numeric columns that describe a row, and that no model takes.
_BOOKKEEPING = (ORIGINS, "length", "id", "idx", "video_metadata", "text_replacement_offsets")
_BY_NAME = {
    "input_ids": RoleKind.IDS,
    "attention_mask": RoleKind.ATTENTION,
    "position_ids": RoleKind.POSITIONS,
    DOCUMENT_LENGTHS: RoleKind.DOCUMENTS,
}


@dataclass(frozen=True)
class RoleInference:
    """Holds what the processor and the model say, and infers roles from that and a `DataSample`."""

    parts: Mapping[str, SubProcessor]
    special_tokens: SpecialTokens
    #: The outputs of the processor's parts for images, audio and video.
    media: frozenset[str]
    model: ModelInfo | None
    #: Whether the batches are for a contrastive model, and whether its texts must have no mask.
    is_contrastive: bool = False
    drops_masks: bool = False
    #: The columns that mapping made of a target text.
    targets: frozenset[str] = frozenset()

    def roles(self, sample: DataSample) -> dict[str, Role]:
        numeric = [name for name, feature in sample.features.items() if is_numeric(feature)]
        check_one_label_column(numeric)
        groups = groups_in(name for name in numeric if sample.rank(name) in (1, 2))
        roles = dict.fromkeys(sample.features, Role(RoleKind.LEFT_OUT))
        roles.update({name: self._role(name, group_of(name, groups), sample) for name in numeric})
        if not any(map(is_labels, numeric)) and self._needs_classes():
            texts = [name for name in LABELS if is_string(innermost(sample.features.get(name)))]
            roles.update(dict.fromkeys(texts[:1], Role(RoleKind.CLASS_NAMES)))
        return roles

    def _needs_classes(self) -> bool:
        return not self.is_contrastive and (self.model is None or self.model.task in ("classes", "per token"))

    def _role(self, name: str, group: Group | None, sample: DataSample) -> Role:
        base = name if group is None else group.base(name)
        if name in _BOOKKEEPING or base == "offset_mapping":
            return Role(RoleKind.LEFT_OUT)
        if name in sample.by_document:
            return Role(RoleKind.BY_DOCUMENT)
        if segments.is_known_name(name) and not sample.rank(name) and self.parts.keys() - {"text"}:
            return Role(RoleKind.LEFT_OUT)  # The times of a segment have been applied.
        for target in TARGETS:
            if target.owns(name, sample.features[name], "images" in self.parts, has_tokens=group is not None):
                return Role(RoleKind.TARGET, target=type(target).__name__)
        if tensor_leaf(sample.features[name]) is None:
            return Role(RoleKind.OTHER)
        if base in LABELS or (is_labels(base) and name not in self.media):
            return self._label_role(name, group, sample)
        if name == DECODER.column("attention_mask") and group != DECODER:
            return Role(RoleKind.ATTENTION, DECODER)  # It goes with the labels.
        if group is None:
            return Role(RoleKind.OTHER)
        if base == "attention_mask" and self.drops_masks:
            return Role(RoleKind.LEFT_OUT)
        if base in _BY_NAME and sample.rank(name):
            return Role(_BY_NAME[base], group)
        if base in TOKEN_INDICES:
            return Role(RoleKind.TOKEN_INDEX, group)
        if name in self.media or not sample.rank(name):
            return Role(RoleKind.OTHER)
        return self._token_column_role(name, group, sample)

    def _label_role(self, name: str, group: Group | None, sample: DataSample) -> Role:
        rank = sample.rank(name)
        floats = "float" in innermost(sample.features[name]).dtype
        is_main = name in LABELS
        if rank == 2 and is_main and floats and "audio" in self.parts and "text" in self.parts:
            return Role(RoleKind.FRAMES, DECODER)
        is_vector = rank == 1 or (group is not None and rank == sample.rank(group.ids) == 2)
        if is_vector and not floats:
            if name in self.targets and self.model is None:
                return Role(RoleKind.TEXT, DECODER)
            kind = LabelVectors(name, group, sample, self.special_tokens).kind(self.model)
            if kind in (RoleKind.TOKEN_LABELS, RoleKind.NEXT_TOKENS):
                return Role(kind, group)
            return Role(kind, DECODER if kind is RoleKind.TEXT else None)
        if (
            rank
            and group is not None
            and sample.is_per_token(name, group.ids)
            and self._is_surely_per_token(name, group, sample)
        ):
            return Role(RoleKind.TOKEN_LABELS, group)
        if not is_main or (rank > 1 and name in self.media):
            return Role(RoleKind.OTHER)
        regresses = self.model is not None and self.model.regresses
        return Role(RoleKind.SCORES if floats or regresses else RoleKind.CLASSES)

    def _token_column_role(self, name: str, group: Group, sample: DataSample) -> Role:
        """The role of a column that may have a value for each token."""
        base = group.base(name)
        tokenizer = self.special_tokens.tokenizer
        if base == "special_tokens_mask":
            return Role(RoleKind.PER_TOKEN, group, 1)
        if base in LOSS_MASKS:
            return Role(RoleKind.PER_TOKEN, group)
        if base.endswith("token_type_ids"):
            is_own = base == "token_type_ids" and tokenizer is not None
            return Role(RoleKind.PER_TOKEN, group, getattr(tokenizer, "pad_token_type_id", 0) if is_own else 0)
        if not sample.values(name) or not sample.is_per_token(name, group.ids):
            return Role(RoleKind.OTHER)
        if base == "bbox":
            box = getattr(tokenizer, "pad_token_box", None)
            return Role(RoleKind.PER_TOKEN, group, 0 if box is None else tuple(box))
        if is_mask(base):
            return Role(RoleKind.PER_TOKEN, group)
        if not self._is_surely_per_token(name, group, sample):
            return Role(RoleKind.OTHER)
        ignores = any(IGNORED in np.asarray(row) for row in sample.sequences(name, group.ids))
        return Role(RoleKind.PER_TOKEN, group, IGNORED if ignores else 0)

    def _is_surely_per_token(self, name: str, group: Group, sample: DataSample) -> bool:
        """Whether a column is really per token. An embedding, say, may be as long as the tokens by chance."""
        if sample.varies(group.ids) or group.column("position_ids") in sample.features:
            return True
        return has_constant_padding(
            sample.sequences(name, group.ids), sample.real_tokens(name, group, self.special_tokens)
        )


def check_one_label_column(columns: list[str]) -> None:
    found = [name for name in LABELS if name in columns]
    if len(found) > 1 and "labels" not in found:
        raise ProcFeaturesError(
            f"The columns {found} would each be the model's labels. Keep one, and drop or rename the others."
        )
