"""Having an engine write the rows that a cache entry lacks."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from procfeatures.compat import hf_dataset
from procfeatures.engines.base import Engine, Load, WorkerDied, fatal_rows, rows_in
from procfeatures.errors import Mismatch, ProcFeaturesError, logger
from procfeatures.planning.plan import Plan
from procfeatures.store.cache import CacheEntry
from procfeatures.store.donors import Donors
from procfeatures.store.reuse import Reuse, StaleRows
from procfeatures.store.writing import Writing


def fill(entry: CacheEntry, plan: Plan, engine: Engine, label: str, reuse: bool) -> None:
    pipeline, distrusted = plan.pipeline, set[Path]()
    is_seeded = plan.draws or not pipeline.transform.row_wise
    is_reusable = pipeline.transform.is_reusable() and entry.key.recipe is not None and not (plan.draws or plan.random)
    while True:
        shards, _leases = entry.relatives(distrusted) if is_reusable and reuse else ([], [])
        through = Reuse(Donors(shards, pipeline.schema), entry.key.files, pipeline.schema) if is_reusable else None
        try:
            work = entry.begin(replace(pipeline, through=through, can_start_again=True), is_seeded)
            _fill_gaps(entry, replace(work, reuse=through), plan, engine, label)
            if shards:
                entry.check_some_rows()
            if not entry.gaps():
                return
        except Mismatch as error:
            logger.warning("%s gave other values than the plain call, so the rows are made again without it.", error)
            if isinstance(error, StaleRows):
                distrusted.add(error.args[0])
            else:
                pipeline.transform.go_plain()
                reuse = False  # Earlier results may have come by the same path.
            entry.start_again()


def _fill_gaps(entry: CacheEntry, work: Writing, plan: Plan, engine: Engine, label: str) -> None:
    total, gaps, is_plain = len(entry.rows), entry.gaps(), work.pipeline.transform.code.function is None

    def show(rows: int) -> None:
        bar.update(total - rows_in(gaps) + rows - bar.n)

    with hf_dataset.progress_bar(total=total, initial=total - rows_in(gaps), unit=" examples", desc=label) as bar:
        # A retried task may leave shards that overlap, and dropping one of those opens a gap again.
        while gaps:
            seconds, fatal = rows_in(gaps) * plan.seconds, work.pipeline.fatal
            # The seeded generators are global.
            threads = work.pipeline.transform.threads(seconds) if work.pipeline.seed is None else 1
            try:
                engine.run(work, Load(gaps, work.pipeline.batch_size, plan.row_bytes, seconds, threads, is_plain), show)
            except WorkerDied as error:
                if not (found := frozenset(fatal_rows(engine, work, error.suspects))):
                    raise ProcFeaturesError(str(error)) from error.__cause__
                work = replace(work, pipeline=replace(work.pipeline, fatal=fatal | found))
            entry.take_new_shards()
            before, gaps = gaps, entry.gaps()
            if gaps == before and work.pipeline.fatal == fatal:
                raise ProcFeaturesError(
                    f"The workers' shards did not appear in {entry.folder}. Is it shared with them?"
                )
