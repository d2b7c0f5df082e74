"""A stored run: find the missing shards, have an engine write them, and open them as a dataset."""

import shutil
import warnings
from collections.abc import Mapping
from functools import cache
from pathlib import Path

import numpy as np

from procfeatures.cache.entry import CacheEntry
from procfeatures.cache.function_files import Dependencies, TooManyFiles
from procfeatures.cache.key import CacheKey
from procfeatures.cache.paths import cache_root
from procfeatures.cache.row_reuse import NOTHING, Reusable, entries_of
from procfeatures.cache.source_hash import reopens_alike
from procfeatures.columns.schema import Schema
from procfeatures.compat.global_state import keep_random_state, one_torch_thread
from procfeatures.engines.base import Engine, rows_in
from procfeatures.engines.local import LocalEngine, refuse_while_spawning
from procfeatures.engines.ray import RayEngine
from procfeatures.errors import ProcFeaturesError, logger, size_text
from procfeatures.options import Options
from procfeatures.planning.plan import RANDOM, Plan
from procfeatures.planning.splits import common_schemas, plan_splits
from procfeatures.read.dataset import ProcessedDataset
from procfeatures.runs.cached_dataset import CachedDataset
from procfeatures.runs.crash_guard import guarded
from procfeatures.runs.fill_cache import fill, reusable_for
from procfeatures.sources import Split, arrow_rows
from procfeatures.transform.pipeline import CRASHED, Pipeline


def run_stored(pipelines: Mapping[Split, Pipeline], options: Options) -> dict[Split, ProcessedDataset]:
    refuse_while_spawning()
    engine = engine_for(pipelines, options)
    keys = {split: CacheKey(pipeline, options.cache_dir) for split, pipeline in pipelines.items()}
    generators = next(iter(pipelines.values())).transform.code.captured.generators
    # Set these once around all worker threads. Otherwise each thread would restore what another had set.
    with one_torch_thread(), keep_random_state(generators):
        entries, plans = _entries(keys, options, engine)
        # Splits with the same key share an entry, and only the first of them fills it.
        firsts = {split: entry for split, entry in entries.items() if entry.key is keys[split]}
        for entry in firsts.values():
            entry.review()
            _check_no_skips(entry)
        lacking = [split for split, entry in firsts.items() if entry.gaps()]
        plans |= _plans({split: pipelines[split] for split in lacking if split not in plans}, engine)
        plans = {split: plans[split] for split in lacking}
        earlier = cache(entries_of)
        reusable = {split: reusable_for(entries[split], plan, earlier) for split, plan in plans.items()}
        if plans:
            _check_before_the_work(pipelines, plans, entries, reusable)
        for split, entry in firsts.items():
            _complete(entry, plans.get(split), reusable.get(split, NOTHING), engine, _label(options, split))
        schemas = common_schemas(pipelines, _finished_schemas(entries))
        results = {split: _open(entry, schemas[split], pipelines[split]) for split, entry in entries.items()}
    schema = next(iter(schemas.values()))
    if plans and (whole := sorted(schema.whole - schema.padded)):
        logger.warning(
            "compact=True cannot shrink %s, because a row has over 256 different values in a channel. It is stored as "
            "it is.",
            ", ".join(whole),
        )
    _warn_of_skips(results, entries)
    return results


def engine_for(pipelines: Mapping[Split, Pipeline], options: Options) -> Engine:
    engine: Engine = RayEngine() if options.engine == "ray" else LocalEngine(options.num_proc)
    if engine.is_isolated and not all(reopens_alike(arrow_rows(each.source)) for each in pipelines.values()):
        logger.warning(
            "The source's files have been replaced since it was opened, so workers cannot read it and this process "
            "does all the work. Load the source again to use them."
        )
        return LocalEngine(None)
    return engine


def _entries(
    keys: Mapping[Split, CacheKey], options: Options, engine: Engine
) -> tuple[dict[Split, CacheEntry], dict[Split, Plan]]:
    """Each split's entry, and the plans of the splits that have no folder yet.

    Those splits are planned here because the name of a folder depends on whether the outputs are random.
    """
    reuse = options.load_from_cache_file is not False
    try:
        dependencies = _dependencies(keys)
    except TooManyFiles as error:
        logger.warning(
            "The result is not reused or resumed, because the function may read any file in %s, and those are too "
            "many to check. Point the function at a smaller folder, or put its files' paths in the rows.",
            error,
        )
        dependencies = {}
        reuse = False
    folders = {split: key.existing() for split, key in keys.items()}
    plans = _plans({split: keys[split].pipeline for split, folder in folders.items() if folder is None}, engine)
    survives = engine.survives if engine.is_isolated else None
    entries: dict[Split, CacheEntry] = {}
    by_folder: dict[Path, CacheEntry] = {}
    for split, folder in folders.items():
        if folder is None:
            folder = keys[split].new_folder(split in plans and (plans[split].draws or plans[split].random))
        if folder not in by_folder:
            by_folder[folder] = CacheEntry(keys[split], folder, reuse, dependencies.get(split), survives)
        entries[split] = by_folder[folder]
    return entries, plans


def _dependencies(keys: Mapping[Split, CacheKey]) -> dict[Split, Dependencies]:
    """The files that a cached `function=` depends on, for each split. They are stamped before it first runs."""
    first = next(iter(keys.values()))
    code = first.pipeline.transform.code
    cached = {split: key for split, key in keys.items() if key.recipe is not None}
    if code.function is None or not cached:
        return {}
    held = Dependencies.held_by(code.captured, {first.root, cache_root(None)}, sum(len(k.rows) for k in keys.values()))
    return {split: held.with_rows(key.files.scan(key.rows, 0, len(key.rows))) for split, key in cached.items()}


def _complete(entry: CacheEntry, plan: Plan | None, reusable: Reusable, engine: Engine, label: str) -> None:
    """Fill and finish an entry. If several processes make the same call, the first does it and the others wait."""
    while not entry.is_complete():
        with entry.writing() as is_mine:
            if is_mine:
                if entry.gaps():
                    fill(entry, plan or _plans({None: entry.pipeline}, engine)[None], engine, label, reusable)
                entry.finish()
                return
        entry.review()
        _check_no_skips(entry)


def _plans(pipelines: Mapping[Split, Pipeline], engine: Engine) -> dict[Split, Plan]:
    return plan_splits({split: guarded(pipeline, engine) for split, pipeline in pipelines.items()}, brief=True)


def _check_no_skips(entry: CacheEntry) -> None:
    """Without on_error="skip", raise for a bad row that an earlier call skipped and left out of the cache."""
    if entry.pipeline.skip:
        return
    skipped = [skip for shard in entry.shards for skip in shard.info.skipped]
    if not skipped:
        return
    row, reason = skipped[0]
    if reason != CRASHED:  # Processing the row again raises the error with the advice that fits it.
        list(entry.pipeline.run(entry.rows[row : row + 1], np.array([row]), entry.pipeline.schema))
    raise entry.pipeline.refusal([row], reason)


def _finished_schemas(entries: Mapping[Split, CacheEntry]) -> list[Schema]:
    return [schema for entry in entries.values() if (schema := entry.schema())]


def _check_before_the_work(
    pipelines: Mapping[Split, Pipeline],
    plans: Mapping[Split, Plan],
    entries: Mapping[Split, CacheEntry],
    reusable: Mapping[Split, Reusable],
) -> None:
    common_schemas(pipelines, [*(plan.pipeline.schema for plan in plans.values()), *_finished_schemas(entries)])
    linked = {split: sum(shard.stop - shard.start for shard in each.whole) for split, each in reusable.items()}
    rows = {split: max(rows_in(entries[split].gaps()) - linked[split], 0) for split in plans}
    folder = next(iter(entries.values())).folder
    free = shutil.disk_usage(folder).free
    if sum(rows[split] * plan.modest_bytes for split, plan in plans.items()) > 1.1 * free:
        needed = sum(rows[split] * plan.row_bytes for split, plan in plans.items())
        raise ProcFeaturesError(
            f"The result needs about {size_text(needed)}, and {folder.parent} has {size_text(free)} free. Pass a "
            "cache_dir with more room, compact=True (a quarter of the size for images, less for short audio), "
            'dtypes={"column": "float16"} (half), or lazy=True (nothing is stored).'
        )
    if any(plan.random for plan in plans.values()):
        logger.warning(RANDOM)


def _label(options: Options, split: Split) -> str:
    if options.desc:
        return options.desc
    return f"Processing {split}" if split else "Processing"


def _open(entry: CacheEntry, schema: Schema, pipeline: Pipeline) -> ProcessedDataset:
    result = CachedDataset.of(entry.files_as(schema), schema.features, arrow_rows(pipeline.source), entry.lease)
    result.skipped = [(row, reason) for shard in entry.shards for row, reason in shard.info.skipped]
    return result


def _warn_of_skips(results: Mapping[Split, ProcessedDataset], entries: Mapping[Split, CacheEntry]) -> None:
    skipped = [(split, *row) for split, result in results.items() for row in result.skipped]
    if skipped:
        split, row, reason = skipped[0]
        total = sum(len(entry.rows) for entry in entries.values())
        warnings.warn(
            f"Skipped {len(skipped)} of {total} rows; the result's .skipped lists them. The first: "
            f"{entries[split].pipeline.where([row])}, {reason}.",
            stacklevel=5,
        )
