"""`ModelProfile`: all that `Collator` learns from a model. It holds no weights, and can be pickled."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from procfeatures.collate import model_probe
from procfeatures.collate.model_info import ModelInfo, unwrapped
from procfeatures.collate.model_probe import LeftPadding
from procfeatures.collate.special_tokens import SpecialTokens
from procfeatures.compat.hf_processor import HFProcessor
from procfeatures.processor import parts_of


@dataclass(frozen=True)
class ModelProfile:
    """`Collator` takes one as `model=`, in place of the model that it was made of."""

    info: ModelInfo
    #: The results of the trials. None for one that was not run.
    left_padding_needs: LeftPadding | None = None
    mixes_documents: bool | None = None

    @classmethod
    def of(
        cls,
        model: torch.nn.Module,
        processor: HFProcessor | None,
        *,
        padding_free: bool = False,
        has_packs: bool = False,
        may_pad_left: bool = True,
    ) -> ModelProfile:
        """Run the trials that batches of this kind need."""
        inner = unwrapped(model)
        special_tokens = SpecialTokens(None if processor is None else parts_of(processor).get("text"))
        needs = None
        if may_pad_left and special_tokens.tokenizer is not None and inner.main_input_name == "input_ids":
            needs = model_probe.left_padding_needs(inner, special_tokens)
        mixes = model_probe.mixes_documents(inner, special_tokens) if padding_free or has_packs else None
        return cls(ModelInfo.of(inner), needs, mixes)
