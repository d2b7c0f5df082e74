"""Makes a language model's labels from tokens and the spans of their text that carry loss."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from procfeatures.chat import loss_mask
from procfeatures.chat.render import RenderedText
from procfeatures.columns.roles import IGNORED
from procfeatures.errors import BadInput
from procfeatures.processor import Processor
from procfeatures.transform.media_truncation import may_be_cut
from procfeatures.transform.token_rows import TokenRows


def mask_from_offsets(
    tokens: TokenRows, texts: Sequence[RenderedText], offsets: np.ndarray, ends_with_added_eos: bool
) -> np.ndarray:
    """The loss mask of a tokenizer's rows. The texts are treated as one, with a character between them."""
    starts = np.cumsum([0, *(len(text.text) + 1 for text in texts[:-1])])
    pairs = zip(texts, starts.tolist(), strict=True)
    spans = [(at + start, at + stop) for text, at in pairs for start, stop in text.spans or ()]
    inside = loss_mask.overlapping(offsets + np.repeat(starts, tokens.lengths)[:, None], spans)
    if ends_with_added_eos:  # That token has no offsets in the text.
        first, last = tokens.ends()
        inside[last] = inside[np.maximum(last - 1, first)]
    return inside & tokens.real


def mask_after_expansion(processor: Processor, tokens: TokenRows, text: RenderedText) -> np.ndarray:
    """The loss mask of one row whose ids differ from the text's own tokens, as when placeholders were expanded."""
    tokenizer: Any = processor.tokenizer
    placeholders = loss_mask.placeholders(processor)
    text_only = tokenizer(text.text, add_special_tokens=False, verbose=False)
    text_ids = np.array(text_only["input_ids"], np.int64)
    added = tokenizer.get_added_vocab()
    # Special tokens that are not in the text were added by the processor for its media.
    media = {added[token] for token in placeholders if token in added}
    media |= set(added.values()) - set(text_ids.tolist()) - {tokenizer.bos_token_id, tokenizer.eos_token_id}
    mask = tokens.real & ~np.isin(tokens.ids, list(media))
    if text.spans is None:
        return mask
    offsets = np.array(text_only.encodings[0].offsets).reshape(-1, 2)
    inside = loss_mask.overlapping(offsets, text.spans)
    gaps = loss_mask.overlapping(offsets, sorted(loss_mask.placeholder_spans(text.text, placeholders) + text.sanitized))
    # A text that was cut on the left is matched from its end.
    order = slice(None, None, -1 if tokenizer.truncation_side == "left" else 1)
    ids = tokens.ids[tokens.real]
    is_cut = may_be_cut(processor, len(ids))
    transferred = loss_mask.transfer_mask(inside[order], text_ids[order], gaps[order], ids[order], is_cut)
    transferred = transferred[order]
    if text.sanitized:
        # A control token that became text is in the same message as the first unchanged token after it.
        everything = np.ones_like(inside)
        known = np.flatnonzero(
            loss_mask.transfer_mask(everything, text_ids[order], gaps[order], ids[order], is_cut)[order]
        )
        following = np.searchsorted(known, np.arange(len(ids))).clip(max=len(known) - 1)
        transferred = transferred[known[following]]
    mask[tokens.real] &= transferred
    return mask


def labels_of(tokens: TokenRows, mask: np.ndarray) -> np.ndarray:
    return np.where(mask, tokens.ids, IGNORED).astype(np.int32)


def has_loss(tokens: TokenRows, mask: np.ndarray, labels: str) -> np.ndarray:
    """Whether each row has a token to learn."""
    # A row's first token is never predicted, so it does not count. Under "all" it does, so that an empty text is not a
    # bad row.
    if labels != "all":
        mask = mask.copy()
        mask[tokens.ends()[0]] = False
    return tokens.count(mask) > 0


def no_loss_error(processor: Processor, length: int, labels: str) -> BadInput:
    if may_be_cut(processor, length):
        return BadInput(
            f"expected a token that carries loss, found none in the {length} that truncation left. Raise max_length"
        )
    return BadInput(f'expected a token that carries loss under labels="{labels}", found no answer')
