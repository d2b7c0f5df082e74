"""Recognises a batch of prompts for `generate`, and chooses the columns that go into it."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from procfeatures.chat.template import Template
from procfeatures.collate.cells import Cells
from procfeatures.collate.model_info import ModelInfo
from procfeatures.collate.special_tokens import SpecialTokens
from procfeatures.columns.roles import DECODER, LOSS_MASKS, MAIN, Role, RoleKind
from procfeatures.compat.global_state import keep_tokenizer_settings
from procfeatures.compat.hf_processor import HFProcessor
from procfeatures.processor import Processor

_TRAINING_KINDS = (
    RoleKind.NEXT_TOKENS,
    RoleKind.TOKEN_LABELS,
    RoleKind.TEXT,
    RoleKind.FRAMES,
    RoleKind.SEQUENCE,
    RoleKind.DOCUMENTS,
)
# Reasoning templates open the assistant's turn in another way when thinking is switched on or off.
_TEMPLATE_SETTINGS: tuple[dict[str, bool], ...] = (
    {},
    {"enable_thinking": True, "thinking": True},
    {"enable_thinking": False, "thinking": False},
)


@dataclass(frozen=True)
class Prompts:
    """With a model, any batch without token labels is one of prompts if the model generates.

    Without a model, every row must end in the open assistant turn of the chat template.
    """

    model: ModelInfo | None
    special_tokens: SpecialTokens
    #: Without a model: the ids that end a prompt, and the outputs of the processor.
    endings: frozenset[tuple[int, ...]] = frozenset()
    outputs: frozenset[str] = frozenset()

    @classmethod
    def of(
        cls, processor: HFProcessor | None, model: ModelInfo | None, special: SpecialTokens, media: Collection[str]
    ) -> Prompts:
        if model is not None or processor is None or not getattr(processor, "chat_template", None):
            return cls(model, special)
        endings = {_open_turn(processor, special, settings) for settings in _TEMPLATE_SETTINGS}
        outputs = {
            *getattr(processor, "model_input_names", ()),
            *media,
            "attention_mask",
            "position_ids",
            "mm_token_type_ids",
        }
        return cls(model, special, frozenset(endings - {()}), frozenset(outputs))

    def could_be(self, roles: Mapping[str, Role]) -> bool:
        """Whether a batch with these columns may be one of prompts."""
        if self.model is not None and not self.model.generates:
            return False
        if any(role.kind in _TRAINING_KINDS or name in LOSS_MASKS for name, role in roles.items()):
            return False
        texts = [name for name, role in roles.items() if role.kind is RoleKind.IDS and name != DECODER.ids]
        if not all(map(self.takes, texts)):
            return False  # The user's own code reads rows with several texts.
        return self.model is not None or (bool(self.endings) and MAIN.ids in texts)

    def are(self, columns: Mapping[str, Cells]) -> bool:
        """Whether a batch for which `could_be` holds is one of prompts."""
        if self.model is not None:
            return True
        rows = columns[MAIN.ids].rows
        masks = columns["attention_mask"].rows if "attention_mask" in columns else [None] * len(rows)
        return all(map(self._ends_open, rows, masks))

    def takes(self, name: str) -> bool:
        return name in self.outputs if self.model is None else self.model.generate_takes(name)

    def _ends_open(self, ids: object, mask: np.ndarray | None) -> bool:
        if not isinstance(ids, np.ndarray) or ids.ndim != 1:
            return False
        real = mask != 0 if mask is not None and np.shape(mask) == ids.shape else ~self.special_tokens.padded(ids)
        text = ids[real]
        return any(tuple(text[-len(ending) :].tolist()) == ending for ending in self.endings)


def _open_turn(processor: Any, special: SpecialTokens, settings: Mapping[str, bool]) -> tuple[int, ...]:
    """The ids with which the chat template ends a prompt. Empty if it cannot render one."""
    tokenizer: Any = special.tokenizer
    # A processor warns about a keyword that its template does not read.
    settings = {name: value for name, value in settings.items() if name in Template(Processor(processor)).variables}

    def ids(question: str, is_open: bool) -> list[int]:
        content = question if processor is tokenizer else [{"type": "text", "text": question}]
        messages = [{"role": "user", "content": content}]
        text = processor.apply_chat_template(messages, tokenize=False, add_generation_prompt=is_open, **settings)
        return tokenizer.encode(text, add_special_tokens=False)

    try:
        with keep_tokenizer_settings(tokenizer):
            prompt = ids("Hello", True)
            closed = ids("Hello", False)
            other = ids("Why?", True)
    except Exception:  # A template may insist on other messages.
        return ()
    if prompt != closed:
        return tuple(prompt[_common_length(prompt, closed) :])
    # Some templates, such as Mistral's, have no generation prompt: the answer follows the end of the user's turn.
    return tuple(prompt[len(prompt) - _common_length(prompt[::-1], other[::-1]) :])


def _common_length(first: list[int], second: list[int]) -> int:
    """How many ids two lists share at their start."""
    differing = (at for at, (one, other) in enumerate(zip(first, second, strict=False)) if one != other)
    return next(differing, min(len(first), len(second)))
