"""A stored run: find the missing shards, have an engine write them, and open them as a dataset."""

import shutil
import time
import warnings
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace

from datasets import Dataset

from procfeatures.columns.schema import Schema
from procfeatures.compat import hf_dataset
from procfeatures.compat.state import keep_random_state, keep_tokenizer_settings, one_torch_thread
from procfeatures.engines.base import Engine, Load, rows_in
from procfeatures.engines.cluster import RayEngine
from procfeatures.engines.local import LocalEngine, refuse_while_spawning
from procfeatures.errors import ProcFeaturesError, logger
from procfeatures.hashing.digest import digest, file_version
from procfeatures.options import Options
from procfeatures.planning.plan import RANDOM, Plan
from procfeatures.planning.report import size_text
from procfeatures.planning.splits import common_schemas, plan_splits
from procfeatures.read.dataset import ProcessedDataset
from procfeatures.sources import Split
from procfeatures.store.cache import CacheEntry
from procfeatures.transform.pipeline import Pipeline


def run_stored(pipelines: Mapping[Split, Pipeline], options: Options) -> dict[Split, ProcessedDataset]:
    engine: Engine = RayEngine() if options.engine == "ray" else LocalEngine(options.num_proc)
    refuse_while_spawning()
    began = time.time()
    entries = {split: CacheEntry.open(pipeline, options.cache_dir) for split, pipeline in pipelines.items()}
    with ExitStack() as locks:
        # Equal splits share a folder. Every process locks folders in the same order, so none waits in a circle.
        for _, entry in sorted({entry.folder: entry for entry in entries.values()}.items()):
            locks.enter_context(entry.held(options.load_from_cache_file is not False, began))
        for entry in entries.values():
            _check_no_skips(entry)
        plans = plan_splits({split: pipelines[split] for split, entry in entries.items() if entry.gaps()}, brief=True)
        if plans:
            _check_before_the_work(pipelines, plans, entries)
        for split, plan in plans.items():
            _fill(entries[split], plan, engine, _label(options, split))
        schemas = common_schemas(pipelines, _finished_schemas(entries))
        results = {split: _open(entry, schemas[split]) for split, entry in entries.items()}
    if plans and (whole := sorted(next(iter(schemas.values())).whole)):
        logger.warning("%s is stored whole and not compact: a row has over 256 values in a channel.", ", ".join(whole))
    _warn_of_skips(results, entries)
    return results


def _check_no_skips(entry: CacheEntry) -> None:
    """An earlier call with on_error="skip" may have met the bad row at which this one must stop."""
    if entry.pipeline.skip:
        return
    for shard in entry.shards():
        for row, reason in shard.skipped:
            raise entry.pipeline.refusal([row], reason)


def _finished_schemas(entries: Mapping[Split, CacheEntry]) -> list[Schema]:
    return [schema for entry in entries.values() if (schema := entry.schema())]


def _check_before_the_work(
    pipelines: Mapping[Split, Pipeline], plans: Mapping[Split, Plan], entries: Mapping[Split, CacheEntry]
) -> None:
    common_schemas(pipelines, [*(plan.pipeline.schema for plan in plans.values()), *_finished_schemas(entries)])
    rows = {split: rows_in(entries[split].gaps()) for split in plans}
    folder = next(iter(entries.values())).folder
    free = shutil.disk_usage(folder).free
    if sum(rows[split] * plan.modest_bytes for split, plan in plans.items()) > 1.1 * free:
        needed = sum(rows[split] * plan.row_bytes for split, plan in plans.items())
        raise ProcFeaturesError(
            f"The result needs about {size_text(needed)}, and {folder.parent} has {size_text(free)} free. Pass a "
            'cache_dir with more room, compact=True (a quarter of the size, for pictures), dtypes={"column": '
            '"float16"} (half), or lazy=True (nothing is stored).'
        )
    if any(plan.random for plan in plans.values()):
        logger.warning(RANDOM)


def _label(options: Options, split: Split) -> str:
    if options.desc:
        return options.desc
    return f"Processing {split}" if split else "Processing"


def _fill(entry: CacheEntry, plan: Plan, engine: Engine, label: str) -> None:
    transform = plan.pipeline.transform
    seeded = plan.draws or not transform.row_wise
    work = replace(entry, pipeline=replace(plan.pipeline, source=entry.rows, seed=0 if seeded else None))
    total, gaps = len(entry.rows), entry.gaps()

    def show(rows: int) -> None:
        bar.update(total - rows_in(gaps) + rows - bar.n)

    with (
        keep_random_state(),
        keep_tokenizer_settings(transform.processor.tokenizer),
        one_torch_thread(),  # once for all threads, which would otherwise restore each other's setting
        hf_dataset.progress_bar(total=total, initial=total - rows_in(gaps), unit=" examples", desc=label) as bar,
    ):
        # A retried task may leave shards that overlap, and dropping one of those opens a gap again.
        while gaps:
            seconds = rows_in(gaps) * plan.seconds
            threads = 1 if seeded else transform.threads(seconds)  # The seeded generators are global.
            engine.run(work, Load(gaps, plan.pipeline.batch_size, plan.row_bytes, seconds, threads), show)
            before, gaps = gaps, entry.gaps()
            if gaps == before:
                raise ProcFeaturesError(
                    f"The workers' shards did not appear in {entry.folder}. Is it shared with them?"
                )


def _open(entry: CacheEntry, schema: Schema) -> ProcessedDataset:
    shards, info = entry.conformed(schema), entry.rows.info.copy()
    info.features = schema.features.copy()
    table = hf_dataset.open_files((str(shard.path) for shard in shards), schema.arrow)
    # Later stock maps are cached by this, so it must change when the shards are made again.
    fingerprint = digest([[(str(s.path), file_version(s.path)) for s in shards], schema.features.to_dict()])
    stock = Dataset(table, info, entry.rows.split, None, fingerprint)
    result = ProcessedDataset.wrap(stock, schema.features, type="torch")
    result.skipped = [row for shard in shards for row in shard.skipped]
    return result


def _warn_of_skips(results: Mapping[Split, ProcessedDataset], entries: Mapping[Split, CacheEntry]) -> None:
    skipped = [(split, *row) for split, result in results.items() for row in result.skipped]
    if skipped:
        split, row, reason = skipped[0]
        total = sum(len(entry.rows) for entry in entries.values())
        warnings.warn(
            f"Skipped {len(skipped)} of {total} rows; the result's .skipped lists them. The first: "
            f"{entries[split].pipeline.where([row])}, {reason}.",
            stacklevel=4,
        )
