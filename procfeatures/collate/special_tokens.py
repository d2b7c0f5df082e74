"""What a tokenizer says about its special tokens."""

from __future__ import annotations

from functools import cached_property

import numpy as np

from procfeatures.compat.hf_processor import Tokenizer
from procfeatures.processor import special_token_affixes

# A model that has this token puts it before the labels itself.
_DECODER_START = "<|startoftranscript|>"


class SpecialTokens:
    """A tokenizer's special tokens. There are none if `tokenizer` is None."""

    def __init__(self, tokenizer: Tokenizer | None) -> None:
        self.tokenizer = tokenizer

    @property
    def pad(self) -> int | None:
        return None if self.tokenizer is None else self.tokenizer.pad_token_id

    @property
    def end(self) -> int | None:
        return None if self.tokenizer is None else self.tokenizer.eos_token_id

    @property
    def unknown(self) -> int | None:
        """The id of the unknown token. None if it is also the pad, EOS or BOS token, as GPT-2's is."""
        if self.tokenizer is None:
            return None
        unknown = self.tokenizer.unk_token_id
        return None if unknown in (self.pad, self.tokenizer.eos_token_id, self.tokenizer.bos_token_id) else unknown

    @property
    def pad_is_text(self) -> bool:
        """Whether the pad token also starts or ends texts."""
        return self.tokenizer is not None and self.pad in (self.tokenizer.eos_token_id, self.tokenizer.bos_token_id)

    @property
    def pads_left(self) -> bool:
        return self.tokenizer is not None and self.tokenizer.padding_side == "left"

    @property
    def is_for_encoders(self) -> bool:
        """Whether the tokenizer is for bidirectional models such as BERT, judged by whether it adds a CLS token."""
        tokenizer = self.tokenizer
        return tokenizer is not None and tokenizer.cls_token_id in (*self.affixes[0], *self.affixes[1])

    @cached_property
    def decoder_start(self) -> int | None:
        return None if self.tokenizer is None else self.tokenizer.get_added_vocab().get(_DECODER_START)

    @cached_property
    def specials(self) -> frozenset[int]:
        return frozenset(() if self.tokenizer is None else self.tokenizer.all_special_ids)

    @cached_property
    def controls(self) -> frozenset[int]:
        """The special tokens, and all others that were added to the vocabulary, as a chat template's tags are."""
        return self.specials | frozenset(() if self.tokenizer is None else self.tokenizer.get_added_vocab().values())

    @cached_property
    def affixes(self) -> tuple[list[int], list[int]]:
        """The special tokens that the tokenizer puts before and after every text."""
        return ([], []) if self.tokenizer is None else special_token_affixes(self.tokenizer)

    def padded(self, ids: np.ndarray) -> np.ndarray:
        """Where rows of ids were padded, judged by the ids alone. The last axis is that of the tokens."""
        pads = ids == self.pad
        if self.tokenizer is None or not pads.any():
            return pads
        leading = np.logical_and.accumulate(pads, -1)
        trailing = np.logical_and.accumulate(pads[..., ::-1], -1)[..., ::-1]
        # Where the pad token also ends or starts a text, the one next to the text is part of it.
        if self.pad == self.tokenizer.eos_token_id:
            trailing[..., 1:] &= trailing[..., :-1].copy()
            trailing[..., 0] = False
        if self.pad in self.affixes[0]:
            leading[..., :-1] &= leading[..., 1:].copy()
            leading[..., -1] = False
        return trailing if self.pad_is_text and not self.pads_left else leading | trailing
