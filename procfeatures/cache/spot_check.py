"""Processing a few cached rows again to check that they are current. No hash sees all that a function depends on."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate

import numpy as np
import pyarrow as pa
from datasets import Dataset

from procfeatures.cache.shards import Shard
from procfeatures.columns.schema import Schema
from procfeatures.columns.views import viewer
from procfeatures.compat.hf_processor import drops_merges
from procfeatures.errors import ProcFeaturesError, TransientError
from procfeatures.hashing.equality import same_bits
from procfeatures.hashing.repeats import always_gives
from procfeatures.sources import spread
from procfeatures.transform.pipeline import CRASHED, Pipeline

_PLACES = 4
_PLACES_IN_BATCHES = 2
_TEXT_ROWS = 8
_FIRST_ROWS = 32

#: The rows that were skipped, and the values of each output. None if the call failed.
Outcome = tuple[list[int], dict[str, list]] | None


def reproduces(pipeline: Pipeline, rows: Dataset, shards: Sequence[Shard]) -> bool:
    """Whether a few cached rows come out the same when they are processed again.

    Outputs that differ on every call prove nothing, and count as the same. The rows include the batches that changed a
    function's state, so that the function ends up with the state that it built in the first run.
    """
    if not shards or drops_merges(pipeline.transform.processor.tokenizer):
        return True
    edges = [0, *accumulate(shard.stop - shard.start for shard in shards)]
    is_batched = not pipeline.transform.row_wise and pipeline.transform.batch_size > 1
    changing = _changing_rows(shards)
    chosen = []
    for place in spread(edges[-1], _PLACES_IN_BATCHES if is_batched else _PLACES).tolist():
        at = bisect_right(edges, place) - 1
        chosen.append(shards[at].start + place - edges[at])
    # Most functions treat each row alone, so the first rows of a batch can stand for it.
    starts = _trials(pipeline, rows, shards, chosen, _FIRST_ROWS)
    if is_batched and not changing and all(same_bits(again(), stored) for stored, again in starts):
        return True
    for stored, again in _trials(pipeline, rows, shards, [*changing, *chosen]):
        fresh = again()
        if not same_bits(fresh, stored) and same_bits(fresh, again()):
            return False
    return True


def is_order_independent(pipeline: Pipeline, rows: Dataset, shards: Sequence[Shard], by_other_processes: bool) -> bool:
    """Whether the batches that changed a function's state, in any worker, come out the same in one process.

    If the shards were made `by_other_processes`, this one first processes those batches to get the state that they
    left. For an earlier run's shards, `reproduces` has done so. Outputs that differ from call to call prove nothing.
    """
    if drops_merges(pipeline.transform.processor.tokenizer):
        return True
    trials = list(_trials(pipeline, rows, shards, _changing_rows(shards)))
    if by_other_processes:
        for _, again in trials:
            again()
    for stored, again in trials:
        fresh = again()
        if not same_bits(fresh, stored) and always_gives(again, fresh):
            return False
    return True


def _changing_rows(shards: Sequence[Shard]) -> list[int]:
    """For each container of a function's state, a few of the rows whose batches changed it."""
    by_holder: dict[int, set[int]] = {}
    for shard in shards:
        for holder, rows in shard.info.changes:
            by_holder.setdefault(holder, set()).update(rows)
    ascending = map(sorted, by_holder.values())
    return [rows[at] for rows in ascending for at in spread(len(rows), _PLACES)]


def _trials(
    pipeline: Pipeline, rows: Dataset, shards: Sequence[Shard], chosen: Iterable[int], most_rows: int | None = None
) -> Iterator[tuple[Outcome, Callable[[], Outcome]]]:
    """For the batch around each chosen row: its stored outcome, and a function that processes the batch again.

    Rows that no shard covers are left out. `most_rows` cuts short the batches that give one row for each.
    """
    spans = {}
    for row in sorted(chosen):
        shard = shards[bisect_right(shards, row, key=lambda each: each.start) - 1]
        if shard.start <= row < shard.stop:
            spans[_span(pipeline, shard, row, most_rows)] = shard
    for (start, stop, first, count), shard in spans.items():
        schema = pipeline.schema.from_json(shard.info.seen)
        skipped = [row for row, _ in shard.info.skipped if start <= row < stop]
        stored = skipped, _values([shard.table().slice(first, count)], schema)
        skipping_crashes = replace(pipeline, fatal=crashed_rows(shard))
        yield stored, partial(_outcome, skipping_crashes, rows[start:stop], np.arange(start, stop), schema)


def is_fixed(pipeline: Pipeline, rows: Dataset, shard: Shard, positions: list[int]) -> bool:
    """Whether any of these rows, which the shard left out, can be processed now."""
    step = pipeline.batch_size
    schema = pipeline.schema.from_json(shard.info.seen)
    for batch in (positions[start : start + step] for start in range(0, len(positions), step)):
        outcome = _outcome(pipeline, rows[batch], np.array(batch), schema)
        if outcome is None or outcome[0] != batch:
            return True
    return False


def crashed_rows(shard: Shard) -> frozenset[int]:
    return frozenset(row for row, reason in shard.info.skipped if reason == CRASHED)


def _span(pipeline: Pipeline, shard: Shard, row: int, most_rows: int | None) -> tuple[int, int, int, int]:
    """Locate the batch that `row` was processed in.

    Returns its start and stop in the source, then the first of its output rows in the shard and their number.
    """
    if counts := shard.info.counts:
        starts = [*accumulate((consumed for consumed, _ in counts), initial=shard.start)]
        at = bisect_right(starts, row) - 1
        return starts[at], starts[at + 1], sum(made for _, made in counts[:at]), counts[at][1]
    size = pipeline.transform.batch_size
    if pipeline.transform.row_wise:
        size = _TEXT_ROWS if pipeline.transform.vectorised else 1
    start = row - (row - shard.start) % size
    stop = min(start + (size if most_rows is None else min(size, most_rows)), shard.stop)
    skipped = [each for each, _ in shard.info.skipped]
    first = start - shard.start - bisect_left(skipped, start)
    last = stop - shard.start - bisect_left(skipped, stop)
    return start, stop, first, last - first


def _outcome(pipeline: Pipeline, table: pa.Table, positions: np.ndarray, schema: Schema) -> Outcome:
    try:
        chunks = list(replace(pipeline, skip=True).run(table, positions, schema))
    except TransientError:
        raise
    except ProcFeaturesError:
        return None
    if any(chunk.schema.features != schema.features for chunk in chunks):
        return None
    skipped = [row for chunk in chunks for row, _ in chunk.skipped]
    return skipped, _values([chunk.table for chunk in chunks if chunk.table], schema)


def _values(tables: Sequence[pa.Table], schema: Schema) -> dict[str, list]:
    found: dict[str, list] = {name: [] for name in schema.outputs}
    for name, values in found.items():
        for chunk in (chunk for table in tables for chunk in table[name].chunks):
            values += map(viewer(chunk, schema.features[name]), range(len(chunk)))
    return found
