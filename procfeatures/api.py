"""The entry points that process data: `map_with_processor`, `infer_features` and `pack`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, overload

from datasets import Dataset, DatasetDict, IterableDataset, IterableDatasetDict

from procfeatures.collate.class_names import check_same_classes
from procfeatures.compat import hf_dataset
from procfeatures.compat.hf_processor import HFProcessor
from procfeatures.errors import ProcFeaturesError
from procfeatures.options import (
    MapKeywords,
    Options,
    PlanKeywords,
    check_count,
    takes_options,
)
from procfeatures.planning.plan import Plan
from procfeatures.planning.splits import plan_together
from procfeatures.read.dataset import ProcessedDataset
from procfeatures.read.iterable_dataset import ProcessedStream
from procfeatures.read.with_format import DatasetT
from procfeatures.runs.augmented import run_augmented, with_storage
from procfeatures.runs.lazy import run_lazy
from procfeatures.runs.pack import Overlong, pack_split
from procfeatures.runs.stored import run_stored
from procfeatures.runs.streaming import run_streaming
from procfeatures.sources import Data, Source, Split, like, splits_of
from procfeatures.transform.build import make_pipelines
from procfeatures.transform.pipeline import Pipeline

if TYPE_CHECKING:
    from typing_extensions import Unpack

    # The results are datasets' own classes with a `skipped` attribute. Only a subclass can declare that attribute.
    class _DatasetDict(DatasetDict):
        skipped: dict[str, Sequence[tuple[int, str]]]

    class _StreamDict(IterableDatasetDict):
        skipped: dict[str, Sequence[tuple[int, str]]]


@overload
def map_with_processor(
    dataset: Dataset, processor: HFProcessor, **keywords: Unpack[MapKeywords]
) -> ProcessedDataset: ...
@overload
def map_with_processor(
    dataset: DatasetDict, processor: HFProcessor, **keywords: Unpack[MapKeywords]
) -> _DatasetDict: ...
@overload
def map_with_processor(
    dataset: IterableDataset, processor: HFProcessor, **keywords: Unpack[MapKeywords]
) -> ProcessedStream: ...
@overload
def map_with_processor(
    dataset: IterableDatasetDict, processor: HFProcessor, **keywords: Unpack[MapKeywords]
) -> _StreamDict: ...
@takes_options(MapKeywords)
def map_with_processor(dataset: Data, processor: HFProcessor, **keywords: Unpack[MapKeywords]) -> Data:
    """Run a processor over a dataset. Each row of the result equals the processor's output for that row alone.

    Args:
        dataset: A `Dataset`, `DatasetDict`, `IterableDataset` or `IterableDatasetDict`. The same kind comes back,
            reading as torch tensors.
        processor: A transformers tokenizer, image or video processor, feature extractor or multimodal processor.
        inputs: A column, a pair of columns, or a column for each argument of the processor. None infers them.
        ignore: Columns, message keys or object fields to go without, such as `["images", "messages.reasoning"]`.
        processor_kwargs: Options for the processor's call, such as `{"truncation": True}`.
        function: `function(batch, processor)` returns columns, in place of the default call.
        labels: Make a language model's labels, with loss on the "assistant" turns, the "completion" or "all" tokens.
        prefix: Prepended to the name of every output, so that a row can hold several texts.
        augment: A random transform of the prepared input, applied on every read. With splits, only "train" gets it.
        box_format: Read the boxes of an `objects` column, which are "xywh", "xyxy" or "cxcywh" in pixels, or "yolo".
        storage_options: For files at URLs, as `datasets.load_dataset` takes them.
        remove_columns: None drops the columns that were consumed. A list means what it means in `Dataset.map`.
        dtypes: The dtype on disk, by column.
        casts: The dtype on read, by column. None as a value removes a cast.
        on_error: "raise", or "skip" to leave out bad rows and list them in the result's `.skipped`.
        compact: Store normalised pixels losslessly in one byte each.
        lazy: Process rows on every read, and store nothing.
        engine: "local", or "ray" to spread the work over a Ray cluster.
        batch_size: The rows in each batch of `function`. It never changes the result of the default call.
        num_proc: Work in this many processes. None uses threads, or processes for a long job without `function`.
        cache_dir: Where the result is stored. The default is datasets' cache folder.
        load_from_cache_file: False processes the rows again.
        desc: The label of the progress bar.

    Example:
        >>> from datasets import Dataset
        >>> from transformers import AutoTokenizer
        >>> from procfeatures import map_with_processor
        >>> tokenizer = AutoTokenizer.from_pretrained("google-bert/bert-base-uncased")
        >>> dataset = Dataset.from_dict({"text": ["Hello world", "Good night"], "label": [1, 0]})
        >>> processed = map_with_processor(dataset, tokenizer, processor_kwargs={"truncation": True})
        >>> processed[0]["input_ids"]
        tensor([ 101, 7592, 2088,  102])
    """
    splits = splits_of(dataset)
    options = Options(**keywords)
    check_same_classes(splits)
    results: Mapping[Split, ProcessedDataset | ProcessedStream]
    if isinstance(next(iter(splits.values())), IterableDataset):
        options.check_nothing_is_stored("a stream")
        pipelines = make_pipelines(splits, processor, options)
        results = run_streaming(pipelines)
    elif options.lazy:
        options.check_nothing_is_stored("lazy=True")
        if options.on_error == "skip":
            raise ProcFeaturesError(
                'lazy=True cannot skip rows, because its length is fixed before they are read. Use on_error="skip" on '
                "dataset.to_iterable_dataset(), or remove the bad rows first."
            )
        pipelines = make_pipelines(splits, processor, options)
        results = run_lazy(pipelines)
    else:
        pipelines = make_pipelines(splits, processor, options, are_kept=options.augment is not None)
        augmented = _augmented(pipelines)
        others = {split: pipeline for split, pipeline in pipelines.items() if split not in augmented}
        if options.compact and not others:
            raise ProcFeaturesError("compact= is for stored outputs, and augment= makes them on every read. Remove it.")
        finished: dict[Split, ProcessedDataset] = {}
        if augmented:
            finished.update(run_augmented(augmented, options))
        if others:
            finished.update(run_stored(others, options))
        results = {split: finished[split] for split in splits}
    for split, pipeline in pipelines.items():
        _note_target(results[split], pipeline, options)
    result = like(dataset, results)
    if None not in results:
        result.skipped = {split: processed.skipped for split, processed in results.items()}
    return result


@takes_options(PlanKeywords)
def infer_features(dataset: Data, processor: HFProcessor, **keywords: Unpack[PlanKeywords]) -> Plan:
    """Process a few rows and say what `map_with_processor` would make. The options are the same as there.

    The plan has `features`, `casts`, `remove_columns` and `unused`, and prints as a table. It can also be passed as the
    function of an ordinary batched `Dataset.map`.

    Example:
        >>> from datasets import Dataset
        >>> from transformers import AutoTokenizer
        >>> from procfeatures import infer_features
        >>> tokenizer = AutoTokenizer.from_pretrained("google-bert/bert-base-uncased")
        >>> plan = infer_features(Dataset.from_dict({"text": ["Hello world"], "label": [1]}), tokenizer)
        >>> list(plan.features)
        ['label', 'input_ids', 'token_type_ids', 'attention_mask']
        >>> plan.remove_columns
        ['text']
    """
    splits = splits_of(dataset)
    options = Options(**keywords)
    pipelines = make_pipelines(splits, processor, options)
    plan = plan_together(pipelines)
    augmented = _augmented(pipelines)
    return with_storage(plan, augmented, options) if augmented else plan


def pack(dataset: DatasetT, max_length: int, *, overlong: Overlong = "raise", share_prefixes: bool = False) -> DatasetT:
    """Combine whole rows of tokens into packs, by best fit. With `Collator`, no row of a pack attends to another.

    Args:
        dataset: A dataset, a stream or a dict of either, with `input_ids`. The same kind comes back.
        max_length: The most tokens in a pack.
        overlong: "raise" refuses a longer row, and "split" continues it in another pack, unless it has media.
        share_prefixes: Store, and train on, the tokens that rows start with only once in each pack. It needs `labels`,
            and `Collator(model=)`.

    Example:
        >>> from datasets import Dataset
        >>> from transformers import AutoTokenizer
        >>> from procfeatures import map_with_processor, pack
        >>> tokenizer = AutoTokenizer.from_pretrained("openai-community/gpt2")
        >>> dataset = Dataset.from_dict({"text": ["Hello world", "Good night"]})
        >>> packed = pack(map_with_processor(dataset, tokenizer, labels="all"), max_length=8)
        >>> packed[0]["position_ids"]
        tensor([0, 1, 2, 0, 1, 2])
    """
    check_count("max_length", max_length, optional=False)
    if overlong not in ("raise", "split"):
        raise ProcFeaturesError(f'overlong must be "raise" or "split", not {overlong!r}.')
    if not isinstance(share_prefixes, bool):
        raise ProcFeaturesError(f"share_prefixes must be True or False, not {share_prefixes!r}.")
    splits = splits_of(dataset).items()
    return like(
        dataset, {name: pack_split(split, name, max_length, overlong, share_prefixes) for name, split in splits}
    )


def _note_target(result: Source, pipeline: Pipeline, options: Options) -> None:
    """Tell `Collator` which column holds a target text. From its values alone, it may look like a copy of the ids."""
    if "text_target" in pipeline.transform.inputs.mapping:
        hf_dataset.note_target_column(result, f"{options.prefix or ''}labels")
    elif (noted := hf_dataset.target_column(result)) and noted not in pipeline.transform.inputs.features:
        hf_dataset.note_target_column(result, None)  # The source's note outlived its column.


def _augmented(pipelines: Mapping[Split, Pipeline]) -> dict[Split, Pipeline]:
    return {split: each for split, each in pipelines.items() if each.transform.inputs.reading.for_augment}
