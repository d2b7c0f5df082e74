"""The default call for a language model: conversations, prompts with their completions, and `labels=`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from procfeatures.chat import loss_mask
from procfeatures.chat.formats import is_dialogue
from procfeatures.chat.render import RenderedText, Renderer
from procfeatures.columns.arrays import list_lengths, nest
from procfeatures.columns.roles import IGNORED, ORIGINS
from procfeatures.compat import hf_processor
from procfeatures.errors import BadInput, BadRows, ProcFeaturesError, SchemaError, for_each_row
from procfeatures.fastpath.tokenizer_base import TextBatch
from procfeatures.options import Options
from procfeatures.processor import Processor
from procfeatures.transform.arguments import Inputs
from procfeatures.transform.base import Outputs
from procfeatures.transform.media_truncation import call_with_whole_media, may_be_cut
from procfeatures.transform.processor_call import ProcessorCall, outputs_of


@dataclass(frozen=True)
class _Tokens:
    """One row of ids, and which of them are not padding."""

    ids: np.ndarray
    real: np.ndarray


class LanguageCall(ProcessorCall):
    """Renders each row to one text with the spans that carry loss, then tokenizes it and makes its labels.

    `is_rendered` says that the texts already start with the BOS token.
    """

    def __init__(self, inputs: Inputs, options: Options, is_rendered: bool) -> None:
        super().__init__(inputs, options)
        processor = self.processor
        self.labels = options.labels
        self.renderer = Renderer(inputs.template, inputs.mapping, inputs.features, options.labels, is_rendered)
        self.vectorised = processor.is_tokenizer and not (self.renderer.is_chat and _has_own_chat_call(processor))
        if self.renderer.is_chat and self.augmenter and "videos" in inputs.mapping:
            raise ProcFeaturesError("augment= cannot transform the videos of conversations. Remove it.")
        if self.labels:
            self._check_labels()

    def cache_key(self) -> list[object]:
        return [*super().cache_key(), self.labels, self.renderer.is_rendered]

    def notes(self) -> list[str]:
        notes = super().notes()
        if self.renderer.is_rendered:
            notes.append("The texts start with the BOS token already, so no second one is added.")
        if self.renderer.is_chat and not self.labels:
            notes.append('There are no labels. To train on these conversations, pass labels="assistant".')
        return notes

    def threads(self, seconds: float) -> int:
        return 1 if self.vectorised and self.renderer.is_chat else super().threads(seconds)  # Jinja holds the GIL.

    def ignored_inputs(self, table: pa.Table) -> set[str]:
        return set()

    def _process_batch(self, arguments: dict[str, list]) -> Outputs:
        rows = (dict(zip(arguments, row, strict=True)) for row in zip(*arguments.values(), strict=True))
        texts = for_each_row(self.renderer, rows)
        processor = self._encoder()
        strings = {"text": [text.text for text in texts]}
        if not self.labels:
            return outputs_of(self.tokenize(processor, TextBatch(strings)).columns)
        if self.labels == "all" and not processor.kwargs["text"].get("padding"):
            columns = self.tokenize(processor, TextBatch(strings)).columns
            ids, spec = columns["input_ids"]
            if list_lengths(ids).all():
                return outputs_of({**columns, "labels": (ids, spec._replace(item="int32"))})  # type: ignore[union-attr]
        columns, offsets, _ = self.tokenize(processor, TextBatch(strings, needs_offsets=True))
        bounds = columns["input_ids"][0].offsets.to_pylist()
        origins = columns[ORIGINS][0].to_pylist() if ORIGINS in columns else range(len(texts))
        vectors: dict[str, list] = {
            name: _vectors(columns[name][0]) for name in ("input_ids", "attention_mask") if name in columns
        }

        def mask_of(at: int) -> np.ndarray:
            text = texts[origins[at]]
            own = None if offsets is None else offsets[bounds[at] : bounds[at + 1]]
            return self._mask_from_offsets(_tokens(vectors, at), text, own)

        try:
            masks = for_each_row(mask_of, range(len(origins)))
        except BadRows as error:
            raise BadRows({origins[at]: fault for at, fault in error.faults.items()}) from None
        ids, spec = columns["input_ids"]
        labels = np.where(np.concatenate(masks), ids.flatten().to_numpy(), IGNORED).astype(np.int32)
        columns["labels"] = nest(pa.array(labels), np.array(list(map(len, masks)))), spec._replace(item="int32")  # type: ignore[union-attr]
        return outputs_of(columns)

    def _mask_from_offsets(self, tokens: _Tokens, text: RenderedText, offsets: np.ndarray | None) -> np.ndarray:
        if text.spans is None or offsets is None:
            return self._require_loss(tokens.real, tokens)
        inside = loss_mask.overlapping(offsets, text.spans)
        if self.renderer.tokenizer_ends_text and (last := np.flatnonzero(tokens.real)[-1:]).size:
            inside[last] = inside[last - 1]  # The EOS that the tokenizer adds has no offsets in the text.
        return self._require_loss(inside & tokens.real, tokens)

    def _process_row(self, row: dict[str, object]) -> dict[str, object]:
        text = self.renderer(row)
        output = self._encode(text)
        masks = output.get("assistant_masks")
        if masks is not None and not np.any(np.asarray(masks)):
            raise BadInput(
                "assistant_masks is all zeros, as it is under any template without {% generation %} tags, so nothing "
                'would be learnt. Pass labels="assistant" in place of return_assistant_tokens_mask',
                blames_option=True,
            )
        if self.labels:
            if "input_ids" not in output or "labels" in output:
                raise SchemaError(f"labels= is for language models, and {self.processor.name} gives {list(output)}")
            tokens = _tokens(output, 0)
            mask = self._require_loss(self._mask_after_expansion(text, tokens), tokens)
            output["labels"] = torch.from_numpy(np.where(mask, tokens.ids, IGNORED).astype(np.int32))[None]
        return output

    def _encode(self, text: RenderedText) -> dict[str, Any]:
        if text.conversation is None:
            return self.call_on_row(self._encoder(), {**text.others, "text": text.text})
        arguments = {name: [value] for name, value in text.conversation.variables.items()}
        return call_with_whole_media(self.processor, {"messages": [text.conversation.messages], **arguments})

    def _encoder(self) -> Processor:
        has_specials = self.renderer.is_chat or self.renderer.is_rendered
        return self.processor.with_options("text", add_special_tokens=False) if has_specials else self.processor

    def _mask_after_expansion(self, text: RenderedText, tokens: _Tokens) -> np.ndarray:
        """The loss mask for ids that differ from the text's own tokens, as when placeholders were expanded."""
        tokenizer: Any = self.processor.tokenizer
        placeholders = loss_mask.placeholders(self.processor)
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
        gaps = loss_mask.overlapping(offsets, loss_mask.placeholder_spans(text.text, placeholders))
        # A text that was cut on the left is matched from its end.
        order = slice(None, None, -1 if tokenizer.truncation_side == "left" else 1)
        ids = tokens.ids[tokens.real]
        is_cut = may_be_cut(self.processor, int(tokens.real.sum()))
        transferred = loss_mask.transfer_mask(inside[order], text_ids[order], gaps[order], ids[order], is_cut)
        mask[tokens.real] &= transferred[order]
        return mask

    def _require_loss(self, mask: np.ndarray, tokens: _Tokens) -> np.ndarray:
        # A row's first token is never predicted, so it does not count. Under "all" it does, so that an empty text is
        # not a bad row.
        counted = mask if self.labels == "all" else mask[tokens.real][1:]
        if counted.any():
            return mask
        if may_be_cut(self.processor, int(tokens.real.sum())):
            raise BadInput(
                f"expected a token that carries loss, found none in the {tokens.real.sum()} that truncation left. "
                "Raise max_length"
            )
        raise BadInput(f'expected a token that carries loss under labels="{self.labels}", found no answer')

    def _check_labels(self) -> None:
        options = self.processor.kwargs["text"]
        tokenizer = self.processor.tokenizer
        if self.labels != "all" and hf_processor.rust_tokenizer(tokenizer) is None:
            raise ProcFeaturesError(
                f'labels="{self.labels}" needs to know where in the text each token is, which only a fast tokenizer '
                f"says. Use one in place of {type(tokenizer).__name__}."
            )
        if self.labels != "all" and not is_dialogue(self.inputs.mapping):
            raise ProcFeaturesError(
                f'labels="{self.labels}" needs conversations, or a prompt and a completion, and column '
                f'{self.inputs.mapping["text"][0]!r} is plain text. Pass labels="all", or name the columns, as in '
                'inputs={"prompt": "question", "completion": "answer"}.'
            )
        if options.get("padding") and options.get("return_attention_mask") is False:
            raise ProcFeaturesError("labels= finds the padding by its mask. Remove return_attention_mask=False.")
        if options.get("return_overflowing_tokens") and not self.vectorised:
            raise ProcFeaturesError("labels= cannot follow this processor's windows. Remove return_overflowing_tokens.")


def _has_own_chat_call(processor: Processor) -> bool:
    """Whether a tokenizer's `apply_chat_template` does more than render the text and tokenize it."""
    tokenizer = processor.original
    options = {**processor.chat_kwargs, **processor.kwargs["text"]}
    sanitizes = options.get("sanitize_control_tokens", getattr(tokenizer, "sanitize_control_tokens", False))
    is_default_method = type(tokenizer).apply_chat_template.__module__ == "transformers.tokenization_utils_base"
    return bool(sanitizes or options.get("return_assistant_tokens_mask") or not is_default_method)


def _vectors(column: pa.Array) -> list[np.ndarray]:
    return np.split(column.flatten().to_numpy(zero_copy_only=False), list_lengths(column).cumsum()[:-1])


def _tokens(output: Mapping[str, Any], row: int) -> _Tokens:
    ids = np.asarray(output["input_ids"][row], np.int64)
    has_mask = "attention_mask" in output
    return _Tokens(ids, np.asarray(output["attention_mask"][row]) != 0 if has_mask else np.ones(len(ids), bool))
