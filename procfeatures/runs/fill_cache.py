"""Getting the rows that a cache entry lacks: from earlier results, or by having an engine write them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import replace
from pathlib import Path

from procfeatures.cache import spot_check
from procfeatures.cache.entry import CacheEntry
from procfeatures.cache.row_reuse import NOTHING, Entry, Reusable, find_reusable
from procfeatures.cache.writer import ShardJob
from procfeatures.compat import hf_dataset
from procfeatures.engines.base import Engine, Load, WorkerDied, fatal_rows, rows_in
from procfeatures.errors import FastPathMismatch, ProcFeaturesError, logger
from procfeatures.planning.plan import Plan
from procfeatures.transform.user_code import REMEMBERS


def reusable_for(entry: CacheEntry, plan: Plan, entries_of: Callable[[Path, str], Sequence[Entry]]) -> Reusable:
    """The rows that an entry can reuse from other entries with the same recipe, and from its own outdated shards."""
    if entry.key.recipe is None or not entry.reuse or not _keeps_keys(entry, plan):
        return NOTHING
    shards = entry.earlier_shards(entries_of(entry.key.root, entry.key.recipe), plan.pipeline.schema)
    return find_reusable(shards, entry.rows, plan.pipeline, plan.seconds, entry.is_current)


def fill(entry: CacheEntry, plan: Plan, engine: Engine, label: str, reusable: Reusable) -> None:
    pipeline = replace(plan.pipeline, can_start_again=True)
    if not pipeline.transform.row_wise and pipeline.transform.batch_size > 1:
        # The probe may have cut the batches short, and a function's shapes may depend on the size of its batch.
        pipeline = replace(pipeline, schema=pipeline.schema.blank())
    code = plan.pipeline.transform.code
    is_seeded = plan.draws or not pipeline.transform.row_wise
    opened = deepcopy(code.effects.opened)
    while True:
        work = entry.begin(pipeline, is_seeded)
        for shard in reusable.whole:
            entry.link(shard)
        if (finished := entry.schema()) is not None:
            work = replace(work, pipeline=replace(work.pipeline, schema=pipeline.schema.widened(finished)))
        try:
            work = replace(work, keeps_keys=_keeps_keys(entry, plan), earlier=reusable.rows)
            _fill_gaps(entry, work, plan, engine, label)
        except FastPathMismatch as error:
            logger.warning("%s gave other values than the usual way, so the rows are made again without it.", error)
            pipeline.transform.inputs.reading.fast_paths.turn_off()
            entry.start_again()
        else:
            if reusable.whole or reusable.rows:
                entry.check_some_rows()
            if not entry.gaps():
                break
        reusable = NOTHING  # Earlier results may have the same fault.
        code.effects.opened = deepcopy(opened)
    if not spot_check.is_order_independent(entry.seeded(), entry.rows, entry.shards, engine.is_isolated):
        entry.start_again()
        entry.begin(pipeline, is_seeded)  # so that no later call takes these shards
        raise ProcFeaturesError(REMEMBERS)
    # The next split depends on the files that the probe opened. It also depends on the files opened for this split, if
    # the function may have kept their contents in its state.
    code.effects.opened = opened
    if any(shard.info.changes for shard in entry.shards) or code.captured.memoized:
        for shard in entry.shards:
            opened.read |= shard.info.opened
            opened.written.update(shard.info.written)


def _keeps_keys(entry: CacheEntry, plan: Plan) -> bool:
    return bool(entry.key.first_row) and not (plan.draws or plan.random)


def _fill_gaps(entry: CacheEntry, work: ShardJob, plan: Plan, engine: Engine, label: str) -> None:
    total = len(entry.rows)
    gaps = entry.gaps()
    may_fork = work.pipeline.transform.code.function is None

    def show(rows: int) -> None:
        bar.update(total - rows_in(gaps) + rows - bar.n)

    with hf_dataset.progress_bar(total=total, initial=total - rows_in(gaps), unit=" examples", desc=label) as bar:
        # A retried task may leave shards that overlap, and dropping one of those opens a gap again.
        while gaps:
            seconds = rows_in(gaps) * plan.seconds
            fatal = work.pipeline.fatal
            # Seeding uses the global generators, so a seeded run is limited to one thread.
            threads = work.pipeline.transform.threads(seconds) if work.pipeline.seed is None else 1
            try:
                engine.run(work, Load(gaps, work.pipeline.batch_size, plan.row_bytes, seconds, threads, may_fork), show)
            except WorkerDied as error:
                if not (found := frozenset(fatal_rows(engine, work, error.suspects))):
                    raise ProcFeaturesError(str(error)) from error.__cause__
                work = replace(work, pipeline=replace(work.pipeline, fatal=fatal | found))
            entry.take_new_shards()
            before = gaps
            gaps = entry.gaps()
            if gaps == before and work.pipeline.fatal == fatal:
                raise ProcFeaturesError(
                    f"The workers' shards did not appear in {entry.folder}. Is it shared with them?"
                )
