"""The two entry points that process data."""

import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from datasets import IterableDataset

from procfeatures.engines import cluster, local
from procfeatures.errors import ProcFeaturesError
from procfeatures.planning.plan import Plan, make_plan
from procfeatures.read.formatting import like, splits_of
from procfeatures.runs.lazy import run_lazy
from procfeatures.runs.stored import run_stored
from procfeatures.runs.streaming import run_streaming
from procfeatures.transform.building import check_count, make_recipes

InputColumns = str | Sequence[str] | Mapping[str, str | Sequence[str]] | None


def map_with_processor(
    dataset: Any,
    processor: Any,
    *,
    inputs: InputColumns = None,
    processor_kwargs: Mapping[str, Any] | None = None,
    function: Callable[[Any, Any], Mapping[str, Any]] | None = None,
    remove_columns: str | Sequence[str] | None = None,
    dtypes: Mapping[str, Any] | None = None,
    casts: Mapping[str, Any] | None = None,
    on_error: str = "raise",
    compact: bool = False,
    lazy: bool = False,
    engine: str = "local",
    batch_size: int | None = None,
    num_proc: int | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    load_from_cache_file: bool | None = None,
    desc: str | None = None,
) -> Any:
    """Run a processor over a dataset. Each row of the result equals the processor's output for that row alone.

    Args:
        dataset: A `Dataset`, `DatasetDict`, `IterableDataset` or `IterableDatasetDict`. The same kind comes back,
            reading as torch tensors.
        processor: A transformers tokenizer, image or video processor, feature extractor or multimodal processor.
        inputs: A column, a pair of columns, or a column for each argument of the processor. None infers them.
        processor_kwargs: Options for the processor's call, such as `{"truncation": True}`.
        function: `function(batch, processor)` returns columns, in place of the plain call.
        remove_columns: None drops the columns that were consumed. A list means what it means in `Dataset.map`.
        dtypes: The dtype on disk, by column.
        casts: The dtype on read, by column. None as a value removes a cast.
        on_error: "raise", or "skip" to leave out bad rows and list them in the result's `.skipped`.
        compact: Store normalised pixels losslessly in one byte each.
        lazy: Process rows on every read, and store nothing.
        engine: "local", or "ray" to spread the work over a Ray cluster.
        batch_size: The rows in each batch of `function`. It never changes the result of a plain call.
        num_proc: Work in this many processes. None uses threads where that is safe.
        cache_dir: Where the result is stored. The default is datasets' cache folder.
        load_from_cache_file: False processes the rows again.
        desc: The label of the progress bar.
    """
    splits = splits_of(dataset)
    streaming = isinstance(next(iter(splits.values())), IterableDataset)
    check_count("num_proc", num_proc)
    if engine not in ("local", "ray"):
        raise ProcFeaturesError(f'engine must be "local" or "ray", not {engine!r}.')
    if streaming or lazy:
        storing = {
            "compact": compact,
            "engine": engine != "local",
            "num_proc": (num_proc or 1) > 1,
            "cache_dir": cache_dir,
        }
        if option := next((option for option, given in storing.items() if given), None):
            raise ProcFeaturesError(
                f"{option}= is for stored results, and {'a stream' if streaming else 'lazy=True'} stores nothing. "
                "Remove it. To process rows in parallel, give the DataLoader workers."
            )
    if lazy and not streaming and on_error == "skip":
        raise ProcFeaturesError(
            'lazy=True cannot skip rows, because its length is fixed before they are read. Use on_error="skip" on '
            "dataset.to_iterable_dataset(), or remove the bad rows first."
        )
    if engine == "ray" and num_proc is not None:
        raise ProcFeaturesError('engine="ray" uses the CPUs of the cluster. Remove num_proc.')
    recipes = make_recipes(
        splits,
        processor,
        inputs,
        processor_kwargs,
        function,
        remove_columns,
        dtypes,
        casts,
        on_error,
        compact,
        batch_size,
    )
    results: Mapping[str | None, Any]
    if streaming or lazy:
        results = run_streaming(recipes) if streaming else run_lazy(recipes)
    else:
        if engine == "ray":
            cluster.connect()
        run = cluster.run if engine == "ray" else partial(local.run, num_proc=num_proc)
        results = run_stored(recipes, run, cache_dir, load_from_cache_file is not False, desc)
    result = like(dataset, results)
    if None not in results:
        result.skipped = {split: processed.skipped for split, processed in results.items()}
    return result


def infer_features(
    dataset: Any,
    processor: Any,
    *,
    inputs: InputColumns = None,
    processor_kwargs: Mapping[str, Any] | None = None,
    function: Callable[[Any, Any], Mapping[str, Any]] | None = None,
    remove_columns: str | Sequence[str] | None = None,
    dtypes: Mapping[str, Any] | None = None,
    casts: Mapping[str, Any] | None = None,
    on_error: str = "raise",
    compact: bool = False,
    batch_size: int | None = None,
) -> Plan:
    """Process a few rows and say what `map_with_processor` would make. The options are the same as there.

    The plan has `features`, `casts` and `remove_columns`, prints as a table, and works as the function of a plain
    batched `Dataset.map`.
    """
    splits = splits_of(dataset)
    return make_plan(
        make_recipes(
            splits,
            processor,
            inputs,
            processor_kwargs,
            function,
            remove_columns,
            dtypes,
            casts,
            on_error,
            compact,
            batch_size,
        )
    )
