"""A stored run: find the missing shards, have an engine write them, and open them as a dataset."""

import os
import shutil
import time
import warnings
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial, reduce
from typing import Any

from datasets import Dataset

from procfeatures.columns.schema import Layout, Target
from procfeatures.compat import host
from procfeatures.compat.state import keep_random_state, keep_tokenizer_settings, one_torch_thread
from procfeatures.engines.local import Progress, Ranges, refuse_while_spawning, rows_in
from procfeatures.errors import ProcFeaturesError, logger
from procfeatures.hashing.digest import digest, file_version
from procfeatures.planning.plan import common_targets, probe_splits
from procfeatures.planning.probe import Probe
from procfeatures.planning.report import RANDOM, size_text
from procfeatures.read.dataset import ProcessedDataset
from procfeatures.store.cache import Entry
from procfeatures.store.shards import Job, Shard
from procfeatures.transform.building import Recipe
from procfeatures.transform.pipeline import Step

Engine = Callable[[Job, Ranges, Probe, Progress], None]


def run_stored(
    recipes: Mapping[str | None, Recipe],
    engine: Engine,
    cache_dir: str | os.PathLike[str] | None,
    reuse: bool,
    desc: str | None,
) -> dict[str | None, ProcessedDataset]:
    refuse_while_spawning()
    began = time.time()
    entries = {split: Entry(recipe, cache_dir) for split, recipe in recipes.items()}
    with ExitStack() as locks:
        for _, entry in sorted({entry.folder: entry for entry in entries.values()}.items()):
            locks.enter_context(entry.held(reuse, began))
        for split, entry in entries.items():
            _check_no_skips(entry, recipes[split].step)
        probes = probe_splits({split: recipes[split] for split, entry in entries.items() if entry.gaps()}, brief=True)
        if probes:
            guessed = [probe.target.layout for probe in probes.values()]
            common_targets(recipes, [*guessed, *_layouts(entries).values()])  # checks the options before the work
            _check_disk(probes, entries)
            if any(probe.random for probe in probes.values()):
                logger.warning(RANDOM)
        for split, probe in probes.items():
            _fill(entries[split], probe, engine, desc or "Processing" + (f" {split}" if split else ""))
        layouts = _layouts(entries)
        targets = common_targets(recipes, list(layouts.values()))
        results = {}
        for split, recipe in recipes.items():
            shards = entries[split].conformed(Target(recipe.policy, layouts.get(split, Layout())), targets[split])
            results[split] = _open(shards, recipe.source, targets[split])
    if probes and (whole := sorted(reduce(Layout.join, layouts.values()).whole)):
        logger.warning("%s is stored whole and not compact: a row has over 256 values in a channel.", ", ".join(whole))
    _warn_of_skips(results, recipes)
    return results


def _check_no_skips(entry: Entry, step: Step) -> None:
    """An earlier call with on_error="skip" may have met the bad row at which this one must stop."""
    for shard in () if step.skip else entry.shards():
        for row, reason in shard.skipped:
            raise step.refusal([row], reason)


def _layouts(entries: Mapping[str | None, Entry]) -> dict[str | None, Layout]:
    """What the finished rows of each split turned out to be."""
    found = {split: [shard.layout for shard in entry.shards()] for split, entry in entries.items()}
    return {split: reduce(Layout.join, layouts) for split, layouts in found.items() if layouts}


def _check_disk(probes: Mapping[str | None, Probe], entries: Mapping[str | None, Entry]) -> None:
    rows = {split: rows_in(entries[split].gaps()) for split in probes}
    folder = next(iter(entries.values())).folder
    free = shutil.disk_usage(folder).free
    if sum(rows[split] * probe.modest_bytes for split, probe in probes.items()) > 1.1 * free:
        needed = sum(rows[split] * probe.row_bytes for split, probe in probes.items())
        raise ProcFeaturesError(
            f"The result needs about {size_text(needed)}, and {folder.parent} has {size_text(free)} free. Pass a "
            'cache_dir with more room, compact=True (a quarter of the size, for pictures), dtypes={"column": '
            '"float16"} (half), or lazy=True (nothing is stored).'
        )


def _fill(entry: Entry, probe: Probe, engine: Engine, desc: str) -> None:
    step = probe.recipe.step
    step = replace(step, seed=0) if step.has_function or probe.draws else step
    job = Job(entry.source, step, probe.target, probe.batch_size, entry.folder, entry.files)
    gaps = entry.gaps()
    with (
        keep_random_state(),
        keep_tokenizer_settings(step.call.wrapped.parts.get("text")),
        one_torch_thread(),  # once for all threads, which would otherwise restore each other's setting
        host.progress_bar(total=entry.rows, initial=entry.rows - rows_in(gaps), unit=" examples", desc=desc) as bar,
    ):
        # A retried task may leave shards that overlap, and dropping one of those opens a gap again.
        while gaps:
            finished = entry.rows - rows_in(gaps)
            engine(job, gaps, probe, partial(_show, bar, finished))
            before, gaps = gaps, entry.gaps()
            if gaps == before:
                raise ProcFeaturesError(
                    f"The workers' shards did not appear in {entry.folder}. Is it shared with them?"
                )


def _show(bar: Any, finished: int, rows: int) -> None:
    bar.update(finished + rows - bar.n)


def _open(shards: list[Shard], source: Dataset, target: Target) -> ProcessedDataset:
    info = source.info.copy()
    info.features = target.features.copy()
    table = host.open_files((str(shard.path) for shard in shards), target.schema)
    # Later stock maps are cached by this, so it must change when the shards are made again.
    fingerprint = digest([[(str(s.path), file_version(s.path)) for s in shards], target.features.to_dict()])
    result = ProcessedDataset.wrap(Dataset(table, info, source.split, None, fingerprint), target.features, type="torch")
    result.skipped = [row for shard in shards for row in shard.skipped]
    return result


def _warn_of_skips(results: Mapping[str | None, ProcessedDataset], recipes: Mapping[str | None, Recipe]) -> None:
    skipped = [(split, *row) for split, result in results.items() for row in result.skipped]
    if skipped:
        split, row, reason = skipped[0]
        total = sum(len(recipe.source) for recipe in recipes.values())
        warnings.warn(
            f"Skipped {len(skipped)} of {total} rows; the result's .skipped lists them. The first: "
            f"{recipes[split].step.where([row])}, {reason}.",
            stacklevel=4,
        )
