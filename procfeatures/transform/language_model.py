"""The default call for a language model: conversations, prompts with their completions, and `labels=`."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from procfeatures.chat.control_tokens import sanitizes
from procfeatures.chat.formats import REQUIRED, is_dialogue
from procfeatures.chat.media import with_sampled_videos
from procfeatures.chat.messages import REASONING, TEXT_BESIDE_CALLS
from procfeatures.chat.render import RenderedText, Renderer
from procfeatures.chat.template import UNPROMPTED
from procfeatures.columns.arrays import list_lengths, nest
from procfeatures.columns.features import LISTS, is_string
from procfeatures.columns.roles import ORIGINS
from procfeatures.compat import hf_processor
from procfeatures.errors import BadInput, BadRows, ProcFeaturesError, SchemaError, for_each_row
from procfeatures.fastpath.tokenizer_base import TextBatch
from procfeatures.options import Options
from procfeatures.processor import Processor
from procfeatures.transform import token_labels
from procfeatures.transform.arguments import Inputs
from procfeatures.transform.base import Outputs
from procfeatures.transform.media_truncation import call_with_whole_media, may_be_cut
from procfeatures.transform.processor_call import ProcessorCall, outputs_of
from procfeatures.transform.prompt_truncation import with_generation_prompts
from procfeatures.transform.token_rows import TokenRows


class LanguageCall(ProcessorCall):
    """Renders each row to texts with the spans that carry loss, then tokenizes them and makes their labels.

    `is_rendered` says that the texts already start with the BOS token.
    """

    def __init__(self, inputs: Inputs, options: Options, is_rendered: bool) -> None:
        super().__init__(inputs, options)
        processor = self.processor
        self.labels = options.labels
        ignored = inputs.reading.ignored
        self.ignored = {REASONING, TEXT_BESIDE_CALLS} & ignored.inside(*inputs.columns)
        self.renderer = Renderer(
            inputs.template, inputs.mapping, inputs.features, options.labels, is_rendered, self.ignored
        )
        self.vectorised = processor.is_tokenizer and not (self.renderer.is_chat and _has_own_chat_call(processor))
        if self.renderer.is_chat and self.augmenter and "videos" in inputs.mapping:
            raise ProcFeaturesError("augment= cannot transform the videos of conversations. Remove it.")
        if self.labels:
            self._check_labels()

    def cache_key(self) -> list[object]:
        return [*super().cache_key(), self.labels, self.renderer.is_rendered, sorted(self.ignored)]

    def notes(self) -> list[str]:
        notes = super().notes()
        if self.renderer.is_rendered:
            notes.append("The texts start with the BOS token already, so no second one is added.")
        if self.renderer.is_chat and not self.labels and not self.sides:
            notes.append('There are no labels. To train on these conversations, pass labels="assistant".')
        if self.renderer.is_chat and self.labels:
            switches = self.renderer.splitter.form.switches
            notes += [
                f"Conversations with reasoning are rendered with {name}=True. Generate so too." for name in switches
            ]
        return notes

    def threads(self, seconds: float) -> int:
        return 1 if self.vectorised and self.renderer.is_chat else super().threads(seconds)  # Jinja holds the GIL.

    def ignored_inputs(self, table: pa.Table) -> set[str]:
        return set()

    def first_split_row(self, tables: Iterable[pa.Table]) -> int | None:
        can_split = self.labels == "assistant" or (self.labels == "completion" and "completion" in self.inputs.mapping)
        if self.sides or not (can_split and self.renderer.is_chat and self.renderer.splitter.may_split()):
            return None
        start = 0
        for table in tables:
            for at in self._rows_with_several_turns(table):
                with suppress(BadInput):  # Reading that row will report it.
                    if len(self.inputs.each_row(table[at : at + 1], self.renderer)[0]) > 1:
                        return start + at
            start += len(table)
        return None

    def _rows_with_several_turns(self, table: pa.Table) -> list[int]:
        """The rows that may hold more than a system prompt, a question and an answer."""
        mapping = self.inputs.mapping
        counts = np.zeros(len(table), np.int64)
        for argument in mapping.keys() & {*REQUIRED, "history"}:
            (column,) = mapping[argument]
            feature = self.inputs.features[column]
            if isinstance(feature, LISTS):
                counts += list_lengths(table[column]) * (2 if argument == "history" else 1)
            elif is_string(feature) and argument not in ("messages", "history"):
                counts += 1
            else:
                return list(range(len(table)))
        return np.flatnonzero(counts > 3).tolist()

    def process_batch(self, arguments: dict[str, list]) -> Outputs:
        by_row = for_each_row(self.renderer, rows_of(arguments))
        texts = [text for each in by_row for text in each]
        return self.tokenize_texts(texts, np.repeat(np.arange(len(by_row)), list(map(len, by_row))))

    def tokenize_texts(self, texts: list[RenderedText], origins: np.ndarray) -> Outputs:
        """A tokenizer's outputs for some texts. `origins` says which row of the batch each text is from."""
        processor = self._encoder()
        is_one_for_one = len(texts) == origins[-1] + 1
        batch = TextBatch({"text": [text.text for text in texts]}, needs_offsets=self.labels not in (None, "all"))
        tokenized = self.tokenize(processor, batch)
        columns = tokenized.columns
        offsets = tokenized.offsets
        is_windowed = ORIGINS in columns
        if is_windowed:
            windows = columns.pop(ORIGINS)[0].to_numpy()
            texts = [texts[at] for at in windows]
            origins = origins[windows]
        ids, spec = columns["input_ids"]
        label_spec = spec._replace(item="int32")  # type: ignore[union-attr]
        if self.labels == "all" and not processor.kwargs["text"].get("padding") and list_lengths(ids).all():
            columns["labels"] = ids, label_spec
        elif self.labels:
            tokens = TokenRows.of_columns(columns)
            mask = tokens.real
            if offsets is not None:
                mask = token_labels.mask_from_offsets(tokens, texts, offsets, self.renderer.tokenizer_ends_text)
            columns["labels"] = nest(pa.array(token_labels.labels_of(tokens, mask)), tokens.lengths), label_spec
            kept = self._rows_with_loss(tokens, mask, origins, is_windowed)
            if len(kept) < len(origins):
                columns = {name: (array.take(kept), own) for name, (array, own) in columns.items()}
                origins = origins[kept]
        elif self.renderer.is_chat and not is_windowed and may_be_cut(processor, len(ids.values)):
            tokens = TokenRows.of_columns(columns)
            restored = with_generation_prompts(self.renderer, tokens, texts)
            columns["input_ids"] = nest(pa.array(restored), tokens.lengths), spec
        outputs = outputs_of(columns)
        if is_windowed or not is_one_for_one:
            outputs.origins = origins
            outputs.lists_origins = is_windowed
        return outputs

    def _rows_with_loss(
        self, tokens: TokenRows, mask: np.ndarray, origins: np.ndarray, is_windowed: bool
    ) -> np.ndarray:
        """Truncation may cut all the loss from a conversation's later rows, which are left out. One must remain."""
        labels = str(self.labels)
        has_loss = token_labels.has_loss(tokens, mask, labels)
        if has_loss.all():
            return np.arange(len(origins))
        is_bad = ~has_loss if is_windowed else ~np.isin(origins, origins[has_loss])
        if is_bad.any():
            lengths = dict(zip(origins[is_bad].tolist(), tokens.real_lengths[is_bad].tolist(), strict=True))
            raise BadRows({row: token_labels.no_loss_error(self.processor, n, labels) for row, n in lengths.items()})
        return np.flatnonzero(has_loss)

    def outputs_for(self, row: dict[str, object]) -> list[dict[str, object]]:
        return self.process_texts(self.renderer(row))

    def process_texts(self, texts: list[RenderedText]) -> list[dict[str, Any]]:
        """The processor's outputs for the texts of one row, without those whose loss truncation has cut."""
        outputs = []
        length = 0
        for text in texts:
            output = self._checked(self._encode(text))
            if self.labels:
                tokens = TokenRows.of_output(output)
                mask = token_labels.mask_after_expansion(self.processor, tokens, text)
                length = int(tokens.real_lengths[0])
                if not token_labels.has_loss(tokens, mask, self.labels)[0]:
                    continue
                output["labels"] = torch.from_numpy(token_labels.labels_of(tokens, mask))[None]
            elif self.renderer.is_chat and len(output.get("input_ids", ())) == 1:
                restored = with_generation_prompts(self.renderer, TokenRows.of_output(output), [text])
                output["input_ids"] = torch.from_numpy(restored)[None]
            outputs.append(output)
        if not outputs:
            raise token_labels.no_loss_error(self.processor, length, str(self.labels))
        return outputs

    def _checked(self, output: dict[str, Any]) -> dict[str, Any]:
        masks = output.get("assistant_masks")
        if masks is not None and not np.any(np.asarray(masks)):
            raise BadInput(
                "assistant_masks is all zeros, as it is under any template without {% generation %} tags, so nothing "
                'would be learnt. Pass labels="assistant" in place of return_assistant_tokens_mask',
                blames_option=True,
            )
        if self.labels and ("input_ids" not in output or "labels" in output):
            raise SchemaError(f"labels= is for language models, and {self.processor.name} gives {list(output)}")
        return output

    def _encode(self, text: RenderedText) -> dict[str, Any]:
        if text.conversation is None:
            return self.call_on_row(self._encoder(), {**text.others, "text": text.text})
        variables = text.conversation.variables
        if text.text != text.conversation.text:
            variables = self._as_literal(text)
        arguments = {name: [value] for name, value in variables.items()}
        messages, options = with_sampled_videos(text.conversation.messages, self.inputs.media.get("videos"))
        processor = self.processor.with_options("videos", **options) if options else self.processor
        return call_with_whole_media(processor, {"messages": [messages], **arguments})

    def _as_literal(self, text: RenderedText) -> dict[str, object]:
        """Variables with which the processor takes the media from the messages, and this text for the template's."""
        assert text.conversation is not None
        tokenizer: Any = self.processor.tokenizer
        if sanitizes(self.processor):
            stored = json.dumps(
                [text.conversation.messages, text.conversation.variables], default=id, ensure_ascii=False
            )
            stored += "".join(text.conversation.reasoning.values())
            if found := [token for token in tokenizer.get_added_vocab() if token in stored]:
                raise BadInput(
                    f"the conversation holds the control token {found[0]!r}, and sanitize_control_tokens cannot be "
                    "applied to a text that differs from the chat template's own. Remove the token"
                )
        return {"chat_template": "{{ rendered_text }}", "rendered_text": text.text, **UNPROMPTED}

    def _encoder(self) -> Processor:
        has_specials = self.renderer.is_chat or self.renderer.is_rendered
        return self.processor.with_options("text", add_special_tokens=False) if has_specials else self.processor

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
                'inputs={"prompt": ..., "completion": ...}.'
            )
        if options.get("padding") and options.get("return_attention_mask") is False:
            raise ProcFeaturesError("labels= finds the padding by its mask. Remove return_attention_mask=False.")
        if options.get("return_overflowing_tokens") and not self.vectorised:
            raise ProcFeaturesError("labels= cannot follow this processor's windows. Remove return_overflowing_tokens.")


def _has_own_chat_call(processor: Processor) -> bool:
    """Whether a tokenizer's `apply_chat_template` does more than render the text and tokenize it."""
    is_default_method = (
        type(processor.original).apply_chat_template.__module__ == "transformers.tokenization_utils_base"
    )
    wants_masks = {**processor.chat_kwargs, **processor.kwargs["text"]}.get("return_assistant_tokens_mask")
    return sanitizes(processor) or bool(wants_masks) or not is_default_method


def rows_of(arguments: Mapping[str, list]) -> Iterator[dict[str, object]]:
    return (dict(zip(arguments, row, strict=True)) for row in zip(*arguments.values(), strict=True))
