"""Keeps the generation prompt of a conversation that was truncated, or the model would continue the question."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from procfeatures.chat.render import RenderedText, Renderer
from procfeatures.errors import BadInput, for_each_row
from procfeatures.processor import placeholder_ids
from procfeatures.transform.media_truncation import may_be_cut
from procfeatures.transform.token_rows import TokenRows


def with_generation_prompts(renderer: Renderer, tokens: TokenRows, texts: Sequence[RenderedText]) -> np.ndarray:
    """The ids. Where truncation has cut a row's generation prompt, that replaces the last of them."""
    processor = renderer.template.processor
    tokenizer: Any = processor.tokenizer
    ids = tokens.ids.copy()

    def restore(row: int) -> None:
        length = int(tokens.real_lengths[row])
        ending = renderer.generation_prompt(texts[row]) if may_be_cut(processor, length) else ""
        if not ending:
            return
        count = len(tokenizer(ending, add_special_tokens=False)["input_ids"])
        wanted = tokenizer(texts[row].text, add_special_tokens=False, verbose=False)["input_ids"][-count:]
        last = tokens.real_positions(row)[-count:]
        if ids[last].tolist() == wanted:
            return
        if count >= length or np.isin(ids[last], placeholder_ids(processor.original)).any():
            raise BadInput(f"max_length leaves no room for the {count} tokens that end the prompt. Raise max_length")
        earlier = tokenizer(renderer.before_last_question(texts[row]), add_special_tokens=False, verbose=False)
        if len(earlier["input_ids"]) >= length - count:
            raise BadInput(
                "max_length cuts off the whole last message, so the model would answer an earlier one. Raise "
                'max_length, leave out the oldest turns, or set tokenizer.truncation_side = "left"'
            )
        ids[last] = wanted

    for_each_row(restore, range(len(texts)))
    return ids
