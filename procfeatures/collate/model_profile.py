"""`ModelProfile`: all that `Collator` learns from a model. It holds no weights, and can be pickled."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from procfeatures.collate.model_info import ModelInfo, unwrapped
from procfeatures.collate.model_probe import DocumentsTrial, PaddingTrial, try_documents, try_left_padding, try_trees
from procfeatures.collate.model_runner import Runner
from procfeatures.collate.special_tokens import SpecialTokens
from procfeatures.collate.tree_attention import why_no_trees
from procfeatures.compat.hf_processor import HFProcessor
from procfeatures.errors import ProcFeaturesError, logger
from procfeatures.processor import parts_of


@dataclass(frozen=True)
class ModelProfile:
    """`Collator` takes one as `model=`, in place of the model that it was made of."""

    info: ModelInfo
    #: The results of the trials. None for one that was not run.
    padding: PaddingTrial | None = None
    documents: DocumentsTrial | None = None
    trees: DocumentsTrial | None = None

    @classmethod
    def of(
        cls,
        model: torch.nn.Module,
        processor: HFProcessor | None,
        *,
        padding_free: bool = False,
        has_packs: bool = False,
        has_trees: bool = False,
        may_pad_left: bool = True,
    ) -> ModelProfile:
        """Run the trials that batches of this kind need."""
        info = ModelInfo.of(model)
        special_tokens = SpecialTokens(None if processor is None else parts_of(processor).get("text"))
        has_documents = padding_free or has_packs
        may_pad_left &= special_tokens.tokenizer is not None and unwrapped(model).main_input_name == "input_ids"
        if has_trees and (fault := why_no_trees(info)):
            return cls(info, trees=DocumentsTrial(fault))
        if not (may_pad_left or has_documents or has_trees):
            return cls(info)
        try:
            runner = Runner.of(model)
        except ProcFeaturesError as error:
            untried = DocumentsTrial(f"could not be tried, because {error}")
            return cls(info, PaddingTrial("the right side"), untried, untried)
        padding = try_left_padding(runner, special_tokens) if may_pad_left else None
        one_row = padding_free or info.balances_experts
        documents = try_documents(runner, special_tokens, one_row) if has_documents else None
        trees = try_trees(runner, special_tokens) if has_trees else None
        if runner.note and any(trial is not None and not trial.fault for trial in (documents, trees)):
            logger.warning("%s That copy keeps the documents of a pack apart.", runner.note)
        return cls(info, padding, documents, trees)
