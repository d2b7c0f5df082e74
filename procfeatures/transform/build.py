"""Chooses the transform for a call's arguments, and builds the pipeline of each split."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
from datasets import Dataset, Features

from procfeatures.chat.formats import Choice, is_dialogue, uses_template
from procfeatures.chat.template import Template
from procfeatures.columns.features import LISTS, is_string
from procfeatures.columns.schema import Schema
from procfeatures.columns.shapes import MOST_LEVELS, depth_of, spec_of
from procfeatures.compat import hf_dataset
from procfeatures.compat.global_state import keep_random_state
from procfeatures.compat.hf_processor import HFProcessor
from procfeatures.errors import ProcFeaturesError
from procfeatures.fastpath.registry import FastPaths
from procfeatures.modalities.base import ColumnMapping, MaskValues, ReadOptions
from procfeatures.modalities.files import FileReader
from procfeatures.modalities.ignored import Ignored
from procfeatures.modalities.image import ImageModality
from procfeatures.options import Options
from procfeatures.processor import TEXT_ARGUMENTS, Processor, parts_of, special_token_affixes
from procfeatures.sources import RowSample, Source, Split, features_of, sampled_table
from procfeatures.targets.base import Search
from procfeatures.targets.binary_masks import sampled_mask_values
from procfeatures.targets.instance_classes import INSTANCE_CLASSES
from procfeatures.targets.masks import MapLoader
from procfeatures.transform.arguments import Inputs
from procfeatures.transform.base import Transform
from procfeatures.transform.column_mapping import (
    Ambiguous,
    columns_in,
    detect_targets,
    find_mapping,
    kinds_used,
    with_dialogue_columns,
)
from procfeatures.transform.encoder_decoder import as_target_text, is_encoder_decoder
from procfeatures.transform.encoder_pairs import EncoderPairsCall, is_for_encoder
from procfeatures.transform.function import FunctionCall
from procfeatures.transform.language_model import LanguageCall
from procfeatures.transform.left_behind import check_nothing_is_left_behind
from procfeatures.transform.pipeline import Pipeline
from procfeatures.transform.plain_names import by_plain_names
from procfeatures.transform.preference_call import PreferenceCall
from procfeatures.transform.private_processor import private_processor
from procfeatures.transform.processor_call import ProcessorCall
from procfeatures.transform.segment_columns import with_segment_columns
from procfeatures.transform.shared_recordings import check_recordings_are_not_shared
from procfeatures.transform.user_code import UserCode
from procfeatures.transform.whisper_language import WhisperCall, needs_prefix

# The processor_kwargs that affect how inputs are prepared. With `function=`, no others have any effect.
_PREPARING = {"sampling_rate", "truncation", "do_rescale", "do_convert_rgb"}
_LARGE_BYTES = 200_000
_ROWS_TO_TRY = 4


def make_pipelines(
    splits: Mapping[Split, Source], original: HFProcessor, options: Options, are_kept: bool = True
) -> dict[Split, Pipeline]:
    """`are_kept` says whether the pipelines may run again after the user's call has returned."""
    options.check_augmented_splits(splits)
    features = {split: _source_features(source, options) for split, source in splits.items()}
    _check_ignored(options, features.values())
    first = next(iter(splits))
    parts_of(original)  # Refuse anything that is not a processor before trying to copy it.
    # Work on a copy: calls change a processor's settings, which the user's other threads would see.
    # Copying a tokenizer's model takes up to a second, and matters only if the user's code gets to change it.
    private = private_processor(original, share_models=not are_kept and options.function is None)
    try:
        make_transform = choose_transform(private, [(splits[name], features[name]) for name in splits], options)
    except Ambiguous as error:
        raise _ambiguity(error.choices, private, splits[first], features[first], options.for_split(first)) from None
    pipelines = {}
    for split, source in splits.items():
        try:
            transform = make_transform(source, features[split], options.for_split(split))
        except ProcFeaturesError as error:
            if split is None:
                raise error from None
            raise ProcFeaturesError(f"Split {split!r}: {error}") from None
        pipelines[split] = _pipeline(source, split, transform, options)
    return pipelines


def _pipeline(source: Source, split: Split, transform: Transform, options: Options) -> Pipeline:
    return Pipeline(
        source,
        split,
        transform,
        _blank_schema(transform, options),
        transform.batch_size,
        options.removed,
        skip=options.on_error == "skip",
        knows_rows=isinstance(source, Dataset),
    )


def _ambiguity(
    choices: list[Choice], original: HFProcessor, source: Source, features: Features, options: Options
) -> ProcFeaturesError:
    """The error that lists the choices for `inputs=`. Each is tried on a few rows, and is listed only if it works."""
    table = sampled_table(source, features)[:_ROWS_TO_TRY]
    faults: list[str] = []

    def working(choice: Choice) -> list[Choice]:
        given = replace(options, inputs=choice, on_error="skip")
        try:
            transform = choose_transform(original, [(source, features)], given)(source, features, given)
            pipeline = _pipeline(source, None, transform, given)
            chunks = list(pipeline.run_all(table, np.arange(len(table)), pipeline.schema, 1))
        except Ambiguous as error:
            return [each for narrower in error.choices for each in working(narrower)]
        except ProcFeaturesError as error:
            faults.append(f"With inputs={choice}: {error}")
            return []
        faults.extend(f"With inputs={choice}: {reason}" for chunk in chunks for _, reason in chunk.skipped)
        return [choice] if any(chunk.table for chunk in chunks) or not chunks else []

    with keep_random_state():
        lines = "".join(f"\n    inputs={each}" for choice in choices for each in working(choice))
    start = f"Cannot tell which columns {type(original).__name__} should read"
    if not lines:
        return ProcFeaturesError(f"{start}, and none of {list(features)} works. {faults[0]}")
    if set(parts_of(original)) == {"text"} and not options.labels:
        lines += '\nFor a pair of texts, write inputs=["first", "second"].'
    return ProcFeaturesError(f"{start}. The candidates are:{lines}\nOr list the columns to go without in ignore=.")


def _check_ignored(options: Options, splits: Collection[Features]) -> None:
    """Refuse a name in `ignore=` that `inputs=` has too, or that cannot be in the data."""
    columns = list(dict.fromkeys(name for features in splits for name in features))
    if both := columns_in(options.inputs) & set(options.ignored):
        raise ProcFeaturesError(f"Column {min(both)!r} is in both inputs= and ignore=. Remove it from one.")
    for entry in options.ignored:
        if "." in entry and not any(f"{entry}.".startswith(f"{column}.") for column in columns):
            raise ProcFeaturesError(f"ignore= has {entry!r}, which starts with none of the columns {columns}.")


def _blank_schema(transform: Transform, options: Options) -> Schema:
    images = transform.inputs.media.get("images")
    is_padded = transform.processor.kwargs.get("text", {}).get("padding") == "max_length"
    return Schema(
        transform.inputs.features,
        options.stored_as,
        options.read_as,
        options.compact and not transform.inputs.reading.for_augment,
        formula=images.formula() if options.compact and isinstance(images, ImageModality) else None,
        pads_labels=is_padded and not isinstance(transform, LanguageCall),
        prefix="" if options.prefix is None else options.prefix,
        sides=transform.sides if isinstance(transform, ProcessorCall) else (),
    )


def _source_features(source: Source, options: Options) -> Features:
    if getattr(source, "is_lazy", False):
        raise ProcFeaturesError("This dataset is lazy and stores nothing to process. Process its source in one call.")
    if isinstance(source, Dataset) and source.format["type"] == "custom":
        raise ProcFeaturesError(
            "The dataset has a transform, which would not be applied. Move it into function=, or remove it with "
            "dataset.with_format(None)."
        )
    features = features_of(source)
    for name, feature in features.items():
        if depth_of(spec_of(feature)) > MOST_LEVELS:
            raise ProcFeaturesError(
                f"Column {name!r} nests over {MOST_LEVELS} levels. Store it as JSON text, or remove it."
            )
    if options.removed and (missing := [name for name in options.removed if name not in features]):
        raise ProcFeaturesError(f"remove_columns has {missing}, but the columns are {list(features)}.")
    return features


def choose_transform(
    original: HFProcessor, splits: Sequence[tuple[Source, Features]], options: Options
) -> Callable[[Source, Features, Options], Transform]:
    """Choose the kind of transform from the first split. Return a function that builds it for any split."""
    source, features = splits[0]
    given = {} if options.processor_kwargs is None else options.processor_kwargs
    bare = Processor(original)
    if "chat_template" in given and bare.tokenizer is not None:
        bare = Processor(original, {"chat_template": given["chat_template"]}, chat=True)
    template = Template(bare)
    exact = columns_in(options.inputs) | template.variables
    search = Search(features, bare, options, RowSample(source, features))
    mapping = by_plain_names(search, exact, partial(find_mapping, template=template))
    if options.function is not None:
        processor = _checked_for_function(Processor(original, given, chat="messages" in mapping))
        return partial(_function_call, UserCode(options.function), processor, mapping)
    if not mapping:
        raise ProcFeaturesError("inputs= is empty. Name a column, or leave it out to have it inferred.")
    whole = _with_dialogue_columns(mapping, template, search)
    processor = Processor(original, given, kinds_used(whole, bare), uses_template(whole, features))
    _check_windows(processor, mapping)
    if options.labels:
        _check_one_text(processor, mapping, features)
    if options.labels in ("assistant", "completion") and is_dialogue(mapping) and is_encoder_decoder(processor):
        mapping = as_target_text(processor, whole, features)
    mask_values: MaskValues = "classes"
    if "segmentation_maps" in mapping and INSTANCE_CLASSES not in mapping:
        loader = MapLoader(processor, _read_options(source, features, options))
        mask_values = sampled_mask_values(splits, mapping["segmentation_maps"][0], loader)
    return partial(_default_call, processor, mapping, mask_values)


def _with_dialogue_columns(mapping: ColumnMapping, template: Template, search: Search) -> ColumnMapping:
    exact = columns_in(mapping) | template.variables
    return by_plain_names(search, exact, partial(with_dialogue_columns, mapping, template))


def _function_call(
    code: UserCode, processor: Processor, mapping: ColumnMapping, source: Source, features: Features, options: Options
) -> Transform:
    return FunctionCall(code, Inputs(features, processor, mapping, _read_options(source, features, options)), options)


def _default_call(
    processor: Processor,
    mapping: ColumnMapping,
    mask_values: MaskValues,
    source: Source,
    features: Features,
    options: Options,
) -> Transform:
    reading = replace(_read_options(source, features, options), mask_values=mask_values)
    sample = RowSample(source, features)
    search = Search(features, processor, options, sample)
    mapping = _with_dialogue_columns(mapping, Template(processor), search)
    mapping = by_plain_names(search, columns_in(mapping), partial(with_segment_columns, mapping))
    is_rendered = _is_rendered(processor, mapping, source, features)
    is_for_language_model = (options.labels and "text_target" not in mapping) or is_rendered or is_dialogue(mapping)
    if not is_for_language_model:
        mapping = by_plain_names(search, columns_in(mapping), partial(detect_targets, mapping, per_split=True))
    inputs = Inputs(features, processor, mapping, reading)
    check_recordings_are_not_shared(inputs, source)
    if reading.for_augment:
        check_nothing_is_left_behind(inputs, sample, options.removed or ())
    if not options.labels and is_for_encoder(processor, mapping):
        return EncoderPairsCall(inputs, options)
    if is_for_language_model:
        call = PreferenceCall if "chosen" in mapping else LanguageCall
        return call(inputs, options, is_rendered)
    return WhisperCall(inputs, options) if needs_prefix(processor, mapping) else ProcessorCall(inputs, options)


def _read_options(source: Source, features: Features, options: Options) -> ReadOptions:
    files = FileReader(options.storage_options or {}, hf_dataset.hub_tokens(source))
    is_large = not isinstance(source, Dataset) or len(source) * source.data.nbytes > _LARGE_BYTES * len(source.data)
    return ReadOptions(
        files,
        options.box_format,
        Ignored.parse(options.ignored, features),
        for_function=options.function is not None,
        for_augment=options.augment is not None,
        fast_paths=FastPaths(is_large),
    )


def _checked_for_function(processor: Processor) -> Processor:
    unused = set(processor.shared_kwargs)
    for kind, kwargs in processor.kwargs.items():
        unused |= set(kwargs) if kind == "text" else set(kwargs) - _PREPARING
    if unused:
        raise ProcFeaturesError(
            f"processor_kwargs has {sorted(unused)}, but a function calls the processor itself. Pass them in that call."
        )
    return processor


def _check_windows(processor: Processor, mapping: ColumnMapping) -> None:
    """Refuse the ways of asking for overflowing tokens in which windows would not come out whole and aligned."""
    kwargs = processor.kwargs.get("text", {})
    if not kwargs.get("return_overflowing_tokens"):
        return
    if {"text", "text_target"} <= mapping.keys():
        raise ProcFeaturesError(
            "With return_overflowing_tokens, a tokenizer cuts text and text_target into windows that do not "
            "correspond. Tokenize the targets separately in a function=."
        )
    if not processor.is_tokenizer and kwargs.get("padding") != "max_length":
        raise ProcFeaturesError(
            f'{processor.name} returns overflowing tokens here only with padding="max_length". Add that option.'
        )


def _check_one_text(processor: Processor, mapping: ColumnMapping, features: Features) -> None:
    texts = [argument for argument in mapping if argument in TEXT_ARGUMENTS]
    is_one_text = texts == ["text"] and not isinstance(features.get(mapping["text"][0]), LISTS)
    if not is_dialogue(mapping) and not is_one_text:
        raise ProcFeaturesError(
            f"labels= is for a language model, which reads one text, and {processor.name} would read "
            f'{list(mapping)}. Name a column of text or messages, or pass inputs={{"prompt": ..., "completion": ...}}.'
        )


def _is_rendered(processor: Processor, mapping: ColumnMapping, source: Source, features: Features) -> bool:
    """Whether most texts already start with the BOS token that the tokenizer would add. A few may do so by chance."""
    tokenizer = processor.tokenizer
    texts = [name for name in mapping if name in (*TEXT_ARGUMENTS, "prompt")]
    if tokenizer is None or tokenizer.bos_token is None or "add_special_tokens" in processor.kwargs["text"]:
        return False
    if uses_template(mapping, features):
        return False
    if texts not in (["text"], ["prompt"]) or not is_string(features.get(column := mapping[texts[0]][0])):
        return False
    if tokenizer.bos_token_id not in special_token_affixes(tokenizer)[0]:
        return False
    rows = [row[column] for row in RowSample(source, features)([column]) if row[column]]
    return sum(text.startswith(tokenizer.bos_token) for text in rows) > len(rows) / 2
