"""Settling how each group of token columns is padded: on which side, and with what added."""

from __future__ import annotations

from collections.abc import Mapping

from procfeatures.collate import model_probe
from procfeatures.collate.data_sample import DataSample
from procfeatures.collate.model_info import Model, ModelInfo
from procfeatures.collate.model_probe import LeftPadding
from procfeatures.collate.packed_attention import restarts
from procfeatures.collate.special_tokens import SpecialTokens
from procfeatures.collate.tokens import Tokens
from procfeatures.columns.roles import DECODER, DOCUMENT_LENGTHS, MAIN, Group, Role, RoleKind, is_labels
from procfeatures.compat.hf_processor import HFProcessor
from procfeatures.errors import ProcFeaturesError


class PaddingPlanner:
    """Holds what trying the model showed, and not the model."""

    def __init__(
        self,
        processor: HFProcessor | None,
        special_tokens: SpecialTokens,
        multiple: int | None,
        facts: ModelInfo | None,
        flattens: bool,
    ) -> None:
        self.flattens = flattens
        self.processor = processor
        self.special_tokens = special_tokens
        self.multiple = multiple
        self.facts = facts
        self._left_padding_needs: LeftPadding | None = None
        self._mixes_documents: bool | None = None

    def try_model(self, model: Model, sample: DataSample) -> None:
        """Run the model only where this data raises a question about it."""
        if self.special_tokens.pads_left and model.main_input_name == "input_ids":
            self._left_padding_needs = model_probe.left_padding_needs(model, self.special_tokens)
        has_positions = "position_ids" in sample.features and sample.rank("position_ids") == 1
        if has_positions or self.flattens or DOCUMENT_LENGTHS in sample.features:
            self._mixes_documents = model_probe.mixes_documents(model, self.special_tokens)

    def tokens(self, group: Group, roles: Mapping[str, Role], sample: DataSample) -> Tokens:
        # InstructBLIP's qformer_input_ids come from its qformer_tokenizer.
        own = getattr(self.processor, "__dict__", {}).get(group.column("tokenizer"))
        special_tokens = self.special_tokens if own in (None, self.special_tokens.tokenizer) else SpecialTokens(own)
        has_documents = _has_documents(group, sample, special_tokens)
        fault = self._documents_fault(group)
        has_documents |= self.flattens or group.column(DOCUMENT_LENGTHS) in sample.features
        if has_documents and fault:
            raise ProcFeaturesError(fault)
        needs: LeftPadding = "the right side"
        if special_tokens.pads_left and group != DECODER and not has_documents:
            needs = self._needs(group, roles)
        takes_mask = self._takes_mask(group, special_tokens)
        has_mask = group.column("attention_mask") in sample.features
        return Tokens(
            group,
            special_tokens,
            self.multiple,
            self.facts,
            left=needs != "the right side",
            adds_positions=needs == "positions",
            takes_mask=takes_mask,
            always_masks=takes_mask and (has_mask or sample.varies(group.ids)),
            has_documents=has_documents,
            documents_fault=fault,
            flattens=self.flattens,
        )

    def _needs(self, group: Group, roles: Mapping[str, Role]) -> LeftPadding:
        has_labels = any(is_labels(name) and role.kind is not RoleKind.LEFT_OUT for name, role in roles.items())
        if self.facts is None or self._left_padding_needs is None:
            is_causal = Role(RoleKind.NEXT_TOKENS, group) in roles.values()
            # A model that takes images may work out positions of its own.
            return "positions" if is_causal and self.processor is self.special_tokens.tokenizer else "nothing"
        if self.facts.generates and not self.facts.config.is_encoder_decoder and not has_labels:
            return "nothing"  # These are prompts. `generate` needs them on the left, and counts positions itself.
        has_media = self.processor is not self.special_tokens.tokenizer
        if has_media and not self.facts.generates:
            return "the right side"  # It was tried on text alone, which says little about a model such as LayoutLMv3.
        if self._left_padding_needs == "positions" and (group != MAIN or has_media):
            return "the right side"
        return self._left_padding_needs

    def _takes_mask(self, group: Group, special_tokens: SpecialTokens) -> bool:
        if group == DECODER or special_tokens.tokenizer is None:
            return False
        if self.facts is not None and group == MAIN:
            return self.facts.takes("attention_mask")
        return "attention_mask" in special_tokens.tokenizer.model_input_names

    def _documents_fault(self, group: Group) -> str | None:
        found = f"Column {group.column('position_ids')!r} starts again within a row, so rows hold several documents."
        fix = "Give each document a row of its own."
        if self.flattens:
            found = "padding_free=True puts several documents into one row."
            fix = "Remove it."
        if self.facts is not None and self._mixes_documents:
            return f"{found} {self.facts.name} was tried on such a row, and does not keep them apart. {fix}"
        if self._mixes_documents is None and self.special_tokens.is_for_encoders:
            return f"{found} Many encoders let them see each other. {fix} Or pass model= to try yours."
        return None


def _has_documents(group: Group, sample: DataSample, special_tokens: SpecialTokens) -> bool:
    positions = group.column("position_ids")
    if positions not in sample.features or sample.rank(positions) != 1 or sample.rank(group.ids) != 1:
        return False
    rows = zip(
        sample.sequences(positions, group.ids), sample.real_tokens(positions, group, special_tokens), strict=True
    )
    return any(restarts(row, real).any() for row, real in rows if len(row) == len(real))
