"""The default call for preference pairs: the tokens of each side under its own prefix, and their media once."""

from __future__ import annotations

import numpy as np

from procfeatures.chat.formats import SIDES
from procfeatures.columns.arrays import list_lengths
from procfeatures.errors import BadInput, BadRows, ProcFeaturesError, for_each_row
from procfeatures.hashing.equality import same_bits
from procfeatures.options import Options
from procfeatures.transform.arguments import Inputs
from procfeatures.transform.base import Outputs
from procfeatures.transform.language_model import LanguageCall, rows_of

# The endings of the names of the outputs that describe a text. All others describe its media.
_OF_THE_TEXT = ("input_ids", "labels", "token_type_ids", "position_ids", "tokens_mask", "offset_mapping", "length")
_TEXT_MASKS = ("attention_mask", "cross_attention_mask", "assistant_masks", "text_replacement_offsets")
_SAME_TOKENS = (
    "expected the two sides to differ, found the same tokens in both. If truncation cut them, raise max_length"
)


class PreferenceCall(LanguageCall):
    sides = tuple(f"{side}_" for side in SIDES)

    def __init__(self, inputs: Inputs, options: Options, is_rendered: bool) -> None:
        super().__init__(inputs, options, is_rendered)
        if self.labels == "assistant":
            self.renderer.labels = "completion"  # The answers that both sides share belong to the prompt.
        if self.processor.kwargs["text"].get("return_overflowing_tokens"):
            raise ProcFeaturesError("The windows of two sides do not correspond. Remove return_overflowing_tokens.")

    def process_batch(self, arguments: dict[str, list]) -> Outputs:
        pairs = for_each_row(self.renderer.pair, rows_of(arguments))
        outputs = Outputs({})
        for prefix, texts in zip(self.sides, zip(*pairs, strict=True), strict=True):
            columns = self.tokenize_texts(list(texts), np.arange(len(pairs))).columns
            outputs.columns.update({prefix + name: column for name, column in columns.items()})
        check_sides_differ(outputs, [chosen.text != rejected.text for chosen, rejected in pairs])
        return outputs

    def outputs_for(self, row: dict[str, object]) -> list[dict[str, object]]:
        texts = self.renderer.pair(row)
        chosen, rejected = (self.process_texts([text])[0] for text in texts)
        if texts[0].text != texts[1].text and same_bits(chosen["input_ids"], rejected["input_ids"]):
            raise BadInput(_SAME_TOKENS)
        output: dict[str, object] = {}
        for prefix, side in zip(self.sides, (chosen, rejected), strict=True):
            output.update({prefix + name: value for name, value in side.items() if _is_of_the_text(name)})
        media = [name for name in {**chosen, **rejected} if not _is_of_the_text(name)]
        if not all(same_bits(chosen.get(name), rejected.get(name)) for name in media):
            raise BadInput("expected the two sides to have the same images, audio and videos, found that they differ")
        return [{**output, **{name: chosen[name] for name in media}}]


def check_sides_differ(outputs: Outputs, differ: list[bool]) -> None:
    """Refuse the pairs whose texts `differ` and whose tokens do not."""
    chosen, rejected = (outputs.columns[f"{side}_input_ids"][0] for side in SIDES)
    candidates = np.flatnonzero((list_lengths(chosen) == list_lengths(rejected)) & differ).tolist()
    if same := [row for row in candidates if chosen[row].equals(rejected[row])]:
        raise BadRows(dict.fromkeys(same, BadInput(_SAME_TOKENS)))


def _is_of_the_text(name: str) -> bool:
    return name in _TEXT_MASKS or name.endswith(_OF_THE_TEXT)
