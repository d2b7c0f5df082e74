"""From a call's arguments to the pipeline of each split."""

from __future__ import annotations

from collections.abc import Mapping

from datasets import Dataset, Features

from procfeatures.columns.schema import Schema
from procfeatures.columns.shapes import MOST_LEVELS, depth_of, spec_of
from procfeatures.compat.hf_processor import HFProcessor
from procfeatures.compat.tokenizer_copies import exact_copy
from procfeatures.errors import ProcFeaturesError
from procfeatures.inputs.images import Images
from procfeatures.inputs.parts import parts_of
from procfeatures.options import Options
from procfeatures.sources import Source, Split, features_of
from procfeatures.transform.base import Transform
from procfeatures.transform.choosing import choose_transform
from procfeatures.transform.pipeline import Pipeline


def make_pipelines(splits: Mapping[Split, Source], original: HFProcessor, options: Options) -> dict[Split, Pipeline]:
    options.check_augmented_splits(splits)
    features = {split: _source_features(source, options) for split, source in splits.items()}
    first = next(iter(splits))
    parts_of(original)  # It refuses what is no processor, before we try to copy that.
    # Calls leave settings on a processor, where another thread of the user's would find them.
    private = exact_copy(original, original)
    make_transform = choose_transform(private, splits[first], features[first], options)
    pipelines = {}
    for split, source in splits.items():
        try:
            transform = make_transform(source, features[split], options.for_split(split))
        except ProcFeaturesError as error:
            raise error if split is None else ProcFeaturesError(f"Split {split!r}: {error}") from None
        schema = _blank_schema(transform, options)
        skip = options.on_error == "skip"
        pipelines[split] = Pipeline(
            source,
            split,
            transform,
            schema,
            transform.batch_size,
            options.removed,
            skip,
            knows_rows=isinstance(source, Dataset),
        )
    return pipelines


def _blank_schema(transform: Transform, options: Options) -> Schema:
    images = transform.inputs.media.get("images")
    return Schema(
        transform.inputs.features,
        options.stored_as,
        options.read_as,
        options.compact and not transform.inputs.reading.for_augment,
        formula=images.formula() if options.compact and isinstance(images, Images) else None,
        pads_labels=transform.processor.kwargs.get("text", {}).get("padding") == "max_length" and not options.labels,
        prefix="" if options.prefix is None else options.prefix,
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
