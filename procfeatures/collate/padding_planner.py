"""Decides how each group of token columns is padded: on which side, and whether a mask or positions are added."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import torch

from procfeatures.collate.data_sample import DataSample
from procfeatures.collate.model_info import full_length, unwrapped
from procfeatures.collate.model_probe import LeftPadding
from procfeatures.collate.model_profile import ModelProfile
from procfeatures.collate.packed_attention import restarts
from procfeatures.collate.special_tokens import SpecialTokens
from procfeatures.collate.tokens import Tokens
from procfeatures.columns.roles import DECODER, DOCUMENT_LENGTHS, MAIN, Group, Role, RoleKind
from procfeatures.compat import hf_model
from procfeatures.compat.hf_processor import HFProcessor
from procfeatures.errors import ProcFeaturesError


def profile_for(
    model: torch.nn.Module,
    processor: HFProcessor | None,
    special: SpecialTokens,
    sample: DataSample,
    padding_free: bool,
) -> ModelProfile:
    """Run the model only where this data raises a question about it."""
    has_positions = "position_ids" in sample.features and sample.rank("position_ids") == 1
    are_prompts = unwrapped(model).can_generate() and sample.has_rows_without_labels()
    return ModelProfile.of(
        model,
        processor,
        padding_free=padding_free,
        has_packs=has_positions or DOCUMENT_LENGTHS in sample.features,
        has_trees=sample.has_trees,
        may_pad_left=special.pads_left or are_prompts,
    )


class PaddingPlanner:
    def __init__(
        self,
        processor: HFProcessor | None,
        special_tokens: SpecialTokens,
        multiple: int | None,
        profile: ModelProfile | None,
        padding_free: bool,
    ) -> None:
        self.padding_free = padding_free
        self.processor = processor
        self.special_tokens = special_tokens
        self.multiple = multiple
        self.model_info = None if profile is None else profile.info
        self._padding_trial = None if profile is None else profile.padding
        self._documents_trial = None if profile is None else profile.documents
        self._trees_trial = None if profile is None else profile.trees
        self._left_padding_needs = None if self._padding_trial is None else self._padding_trial.needs
        self.full_length = full_length(self.model_info, processor)

    def for_prompts(self, tokens: Tokens) -> Tokens:
        """A decoder generates after the last column of a batch, so its prompts are padded on the left."""
        info = self.model_info
        if tokens.group != MAIN or (info is not None and not info.continues_prompts):
            return tokens
        # `generate` counts positions itself. They are added so that a plain forward pass is right too.
        adds_positions = self._left_padding_needs == "positions" and self.processor is self.special_tokens.tokenizer
        adds_positions = adds_positions and info is not None and hf_model.continues_positions(info.cls)
        error = None
        if info is not None and self._padding_trial is not None and self._padding_trial.reads_padding:
            error = f"{info.name} reads the padding that its mask hides. Generate from one prompt at a time."
        return replace(
            tokens, left=True, moves_padding=True, adds_positions=adds_positions, are_prompts=True, padding_error=error
        )

    def tokens(self, group: Group, roles: Mapping[str, Role], sample: DataSample) -> Tokens:
        # InstructBLIP's qformer_input_ids come from its qformer_tokenizer.
        own = getattr(self.processor, "__dict__", {}).get(group.column("tokenizer"))
        special_tokens = self.special_tokens if own in (None, self.special_tokens.tokenizer) else SpecialTokens(own)
        has_documents = _has_documents(group, sample, special_tokens)
        error = self._documents_error(group)
        are_packs = group.column(DOCUMENT_LENGTHS) in sample.features
        has_documents |= self.padding_free or are_packs
        trees_error = self._trees_error()
        if group == MAIN and sample.has_trees and trees_error and self.model_info is not None:
            raise ProcFeaturesError(trees_error)
        if has_documents and error and not sample.has_trees:
            raise ProcFeaturesError(error)
        needs: LeftPadding = "the right side"
        may_pad_left = group != DECODER and not has_documents
        if may_pad_left and special_tokens.pads_left:
            needs = self._left_padding_for(group, roles)
        takes_mask = self._takes_mask(group, special_tokens)
        has_mask = group.column("attention_mask") in sample.features
        tokens = Tokens(
            group,
            special_tokens,
            self.multiple,
            self.model_info,
            left=needs != "the right side",
            moves_padding=may_pad_left and self.model_info is not None and needs == "the right side",
            adds_positions=needs == "positions",
            takes_mask=takes_mask,
            always_masks=takes_mask and (has_mask or sample.varies(group.ids)),
            has_documents=has_documents,
            are_packs=are_packs,
            documents_error=error,
            trees_error=trees_error,
            padding_free=self.padding_free or (has_documents and self._keeps_padding_from_experts()),
        )
        if self.full_length is not None:
            return replace(tokens, multiple=self.full_length, left=False, moves_padding=True, takes_mask=False)
        if not (tokens.left or has_documents or group == DECODER):
            return replace(tokens, padding_error=self._pad_token_error())
        return tokens

    def _keeps_padding_from_experts(self) -> bool:
        """Whether packs must be joined into one row. They have no mask, so their padding would count as tokens."""
        if self.model_info is None or not self.model_info.balances_experts:
            return False
        if self.multiple is not None:
            raise ProcFeaturesError(
                f"The padding of packs would enter the loss that balances {self.model_info.name}'s experts. Remove "
                "pad_to_multiple_of."
            )
        return True

    def _pad_token_error(self) -> str | None:
        info = self.model_info
        pad = self.special_tokens.pad
        if info is None or pad is None or not info.finds_end_by_pad:
            return None
        own = getattr(info.config.get_text_config(), "pad_token_id", None)
        if own == pad:
            return None
        return (
            f"{info.name} finds the end of a row by its pad_token_id, which is {own}, and the tokenizer pads with "
            f"{pad}. Set model.config.get_text_config().pad_token_id = {pad} before the Collator is made."
        )

    def _left_padding_for(self, group: Group, roles: Mapping[str, Role]) -> LeftPadding:
        if self.model_info is None or self._left_padding_needs is None:
            is_causal = Role(RoleKind.NEXT_TOKENS, group) in roles.values()
            # A model that takes images may work out positions of its own.
            return "positions" if is_causal and self.processor is self.special_tokens.tokenizer else "nothing"
        has_media = self.processor is not self.special_tokens.tokenizer
        if has_media and not self.model_info.generates:
            return "the right side"  # The probe used only text, which says little about a model such as LayoutLMv3.
        if self._left_padding_needs == "positions" and (group != MAIN or has_media):
            return "the right side"
        return self._left_padding_needs

    def _takes_mask(self, group: Group, special_tokens: SpecialTokens) -> bool:
        if group == DECODER or special_tokens.tokenizer is None:
            return False
        if self.model_info is not None and group == MAIN:
            return self.model_info.takes("attention_mask")
        return "attention_mask" in special_tokens.tokenizer.model_input_names

    def _trees_error(self) -> str | None:
        found = "These packs share prefixes, so they need an attention mask of their own."
        if self.model_info is None or self._trees_trial is None:
            return f"{found} Make the Collator with these packs, and with model=."
        if self._trees_trial.fault is None:
            return None
        note = f" {self._trees_trial.note}" if self._trees_trial.note else ""
        return f"{found} {self.model_info.name} {self._trees_trial.fault}.{note} Or pack without share_prefixes."

    def _documents_error(self, group: Group) -> str | None:
        found = f"Column {group.column('position_ids')!r} starts again within a row, so rows hold several documents."
        fix = "Give each document a row of its own."
        if self.padding_free:
            found = "padding_free=True puts several documents into one row."
            fix = "Remove it."
        trial = self._documents_trial
        if self.model_info is not None and trial is not None and trial.fault:
            said = f"{found} {self.model_info.name} {trial.fault}."
            if trial.note:
                return f"{said} {trial.note} {fix} Or make the Collator once the model can run."
            return f"{said} {fix}"
        if self.model_info is not None and trial is None:
            return f"{found} Make the Collator with these packs, so that it tries {self.model_info.name} on them."
        if trial is None and self.special_tokens.is_for_encoders:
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
