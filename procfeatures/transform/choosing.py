"""Choosing the transform and its inputs, which all splits share."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from datasets import Dataset, Features

from procfeatures.columns.marks import LISTS, is_string
from procfeatures.compat import hf_dataset
from procfeatures.compat.hf_processor import HFProcessor
from procfeatures.errors import ProcFeaturesError
from procfeatures.inputs.access import Access
from procfeatures.inputs.arguments import Inputs, Reading
from procfeatures.inputs.conversations import holds_messages, is_conversation, is_json
from procfeatures.inputs.dialogues import Dialogues, is_dialogue
from procfeatures.inputs.processor import TEXT_ARGUMENTS, Processor
from procfeatures.inputs.template import Template
from procfeatures.inputs.text import frame_of
from procfeatures.inputs.wiring import (
    Wiring,
    infer_media,
    infer_wiring,
    kinds_used,
    parse_wiring,
    with_language,
    with_objects,
)
from procfeatures.options import Options
from procfeatures.sources import Source, source_rows
from procfeatures.transform.base import Transform
from procfeatures.transform.call import ProcessorCall
from procfeatures.transform.function import FunctionCall
from procfeatures.transform.language import LanguageCall
from procfeatures.transform.multilingual import MultilingualCall
from procfeatures.transform.user_code import UserCode
from procfeatures.transform.words import with_word_labels

# The processor_kwargs that bear on how inputs are prepared, which is all that they can do beside a function.
_PREPARING = {"sampling_rate", "truncation", "do_rescale", "do_convert_rgb"}
_LARGE_BYTES = 200_000


def choose_transform(
    original: HFProcessor, source: Source, features: Features, options: Options
) -> Callable[[Source, Features, Options], Transform]:
    """Decide by the first split. The result makes the transform of any split."""
    given = {} if options.processor_kwargs is None else options.processor_kwargs
    bare = Processor(original)
    if "chat_template" in given and bare.tokenizer is not None:
        bare = Processor(original, {"chat_template": given["chat_template"]}, chat=True)
    conversations = [] if bare.tokenizer is None else _conversations(source, features)
    dialogues = Dialogues(features, Template(bare), conversations, options.labels)
    if options.inputs is not None:
        wiring = parse_wiring(options.inputs, bare, dialogues)
    elif options.function is not None:
        wiring = infer_media(features, bare)  # A function picks its own text.
    else:
        wiring = infer_wiring(features, bare, dialogues)
        wiring = {argument: columns for argument, columns in wiring.items() if argument not in given}

    if options.function is not None:
        processor = _for_a_function(Processor(original, given, chat="messages" in wiring))
        return partial(_function_call, UserCode(options.function), processor, wiring)
    if not wiring:
        raise ProcFeaturesError("inputs= is empty. Name a column, or leave it out to have it inferred.")
    wiring = with_language(wiring, features, bare)
    if options.box_format:
        wiring = with_objects(wiring, features, bare)
    processor = Processor(original, given, kinds_used(wiring, bare), _is_chat(wiring, features))
    _check_windows(processor, wiring)
    if options.labels:
        _check_one_text(processor, wiring, features)
    return partial(_plain_call, processor, wiring)


def _function_call(
    code: UserCode, processor: Processor, wiring: Wiring, source: Source, features: Features, options: Options
) -> Transform:
    return FunctionCall(code, Inputs(features, processor, wiring, _reading(source, options)), options)


def _plain_call(
    processor: Processor, wiring: Wiring, source: Source, features: Features, options: Options
) -> Transform:
    reading, is_rendered = _reading(source, options), _is_rendered(processor, wiring, source, features)
    if options.labels or is_rendered or is_dialogue(wiring):
        return LanguageCall(Inputs(features, processor, wiring, reading), options, is_rendered)
    inputs = Inputs(features, processor, with_word_labels(wiring, processor, source, features), reading)
    is_multilingual = "language" in wiring and hasattr(processor.tokenizer, "set_prefix_tokens")
    return MultilingualCall(inputs, options) if is_multilingual else ProcessorCall(inputs, options)


def _reading(source: Source, options: Options) -> Reading:
    access = Access(options.storage_options if options.storage_options else {}, hf_dataset.hub_tokens(source))
    is_large = not isinstance(source, Dataset) or len(source) * source.data.nbytes > _LARGE_BYTES * len(source.data)
    return Reading(access, options.box_format, options.function is not None, options.augment is not None, is_large)


def _conversations(source: Source, features: Features) -> list[str]:
    found = [name for name, feature in features.items() if holds_messages(feature)]
    for name in (name for name, feature in features.items() if is_json(feature)):
        values = [row[name] for row in source_rows(source, features, [name])]
        if any(map(is_conversation, Features({name: features[name]}).decode_column(values, name))):
            found.append(name)
    return found


def _is_chat(wiring: Wiring, features: Features) -> bool:
    """A prompt and a completion that are both plain text go through no template."""
    if "prompt" not in wiring:
        return is_dialogue(wiring)
    return not all(is_string(features.get(wiring[name][0])) for name in ("prompt", "completion"))


def _for_a_function(processor: Processor) -> Processor:
    unused = set(processor.shared_kwargs)
    for kind, kwargs in processor.kwargs.items():
        unused |= set(kwargs) if kind == "text" else set(kwargs) - _PREPARING
    if unused:
        raise ProcFeaturesError(
            f"processor_kwargs has {sorted(unused)}, but a function calls the processor itself. Pass them in that call."
        )
    return processor


def _check_windows(processor: Processor, wiring: Wiring) -> None:
    """Refuse the ways of asking for overflowing tokens in which windows would not come out whole and aligned."""
    kwargs = processor.kwargs.get("text", {})
    if not kwargs.get("return_overflowing_tokens"):
        return
    if {"text", "text_target"} <= wiring.keys():
        raise ProcFeaturesError(
            "With return_overflowing_tokens, a tokenizer cuts text and text_target into windows that do not "
            "correspond. Tokenize the targets separately in a function=."
        )
    if not processor.is_tokenizer and kwargs.get("padding") != "max_length":
        raise ProcFeaturesError(
            f'{processor.name} returns overflowing tokens here only with padding="max_length". Add that option.'
        )


def _check_one_text(processor: Processor, wiring: Wiring, features: Features) -> None:
    texts = [argument for argument in wiring if argument in TEXT_ARGUMENTS]
    is_one_text = texts == ["text"] and not isinstance(features.get(wiring["text"][0]), LISTS)
    if not is_dialogue(wiring) and not is_one_text:
        raise ProcFeaturesError(
            f"labels= is for a language model, which reads one text, and {processor.name} would read "
            f'{list(wiring)}. Name a column of text or messages, or pass inputs={{"prompt": ..., "completion": ...}}.'
        )


def _is_rendered(processor: Processor, wiring: Wiring, source: Source, features: Features) -> bool:
    """Whether most texts start with the BOS token that the tokenizer would add. One that does is only a text."""
    tokenizer, texts = processor.tokenizer, [name for name in wiring if name in (*TEXT_ARGUMENTS, "prompt")]
    if tokenizer is None or tokenizer.bos_token is None or "add_special_tokens" in processor.kwargs["text"]:
        return False
    if _is_chat(wiring, features):
        return False
    if texts not in (["text"], ["prompt"]) or not is_string(features.get(column := wiring[texts[0]][0])):
        return False
    if tokenizer.bos_token_id not in frame_of(tokenizer)[0]:
        return False
    rows = [row[column] for row in source_rows(source, features, [column]) if row[column]]
    return sum(text.startswith(tokenizer.bos_token) for text in rows) > len(rows) / 2
