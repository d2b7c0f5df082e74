"""A streaming run: rows are processed as they are iterated over."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa

from procfeatures.columns.schema import Target
from procfeatures.errors import logger
from procfeatures.planning.plan import common_targets, probe_splits
from procfeatures.read.reader import Format
from procfeatures.read.stream import ProcessedStream
from procfeatures.sources import map_stream
from procfeatures.transform.building import Recipe
from procfeatures.transform.pipeline import Step, concatenated


def run_streaming(recipes: Mapping[str | None, Recipe]) -> dict[str | None, ProcessedStream]:
    probes = probe_splits(recipes)
    targets = common_targets(recipes, [probe.target.layout for probe in probes.values()])
    results = {}
    for split, recipe in recipes.items():
        batch_size = probes[split].batch_size if split in probes else recipe.batch_size
        skipped: list[tuple[int, str]] = []
        start = partial(_start, replace(recipe.step.private(), fixed=True), targets[split], skipped)
        tables = map_stream(recipe.source, recipe.policy.source, batch_size, targets[split].features, start)
        results[split] = ProcessedStream.wrap(tables, Format(), skipped)
    return results


def _start(step: Step, target: Target, skipped: list[tuple[int, str]]) -> Callable[[pa.Table, int], pa.Table]:
    """Begin one pass. A shuffled stream reads its shards in threads, so each pass has a processor of its own."""
    step, seen = step.private(), set(skipped)

    def process(table: pa.Table, first: int) -> pa.Table:
        nonlocal target
        chunks = list(step.run(table, np.arange(first, first + len(table)), target))
        target = chunks[-1].target
        for row in (row for chunk in chunks for row in chunk.skipped if row not in seen):
            logger.warning("Skipped: %s, %s.", step.where([row[0]]), row[1])
            skipped.append(row)
        return concatenated(chunks, target)

    return process
