"""Whether stored rows are still what the call would make. No hash can see all that a function depends on."""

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
from procfeatures.sources import spread
from procfeatures.transform.pipeline import CRASHED, Pipeline

_PLACES = 4
_PLACES_IN_BATCHES = 2
_TEXT_ROWS = 8

#: The rows that were skipped, and the values of each output. None where the call failed.
Outcome = tuple[list[int], dict[str, list]] | None


def reproduces(pipeline: Pipeline, rows: Dataset, shards: Sequence[Shard]) -> bool:
    """Process a few rows again. Outputs that differ each time show nothing, and count as the same.

    The batches that changed a function's state are among them, so that it has learnt what it did in the first run.
    """
    if not shards or drops_merges(pipeline.transform.processor.tokenizer):
        return True
    edges = [0, *accumulate(shard.stop - shard.start for shard in shards)]
    is_batched = not pipeline.transform.row_wise and pipeline.batch_size > 1
    chosen = _changing_rows(shards)
    for place in spread(edges[-1], _PLACES_IN_BATCHES if is_batched else _PLACES).tolist():
        at = bisect_right(edges, place) - 1
        chosen.append(shards[at].start + place - edges[at])
    for stored, again in _trials(pipeline, rows, shards, chosen):
        if not same_bits(fresh := again(), stored) and same_bits(fresh, again()):
            return False
    return True


def is_free_of_order(pipeline: Pipeline, rows: Dataset, shards: Sequence[Shard]) -> bool:
    """Whether the batches that changed a function's state, in any worker, come out the same in one process.

    They are tried in order, and then each from the state that the function started with.
    """
    trials = list(_trials(pipeline, rows, shards, _changing_rows(shards)))
    if not trials or drops_merges(pipeline.transform.processor.tokenizer):
        return True
    if not all(same_bits(again(), stored) for stored, again in trials):
        return False
    for stored, again in trials:
        with pipeline.transform.code.rewound():
            if not same_bits(again(), stored):
                return False
    return True


def _changing_rows(shards: Sequence[Shard]) -> list[int]:
    """For each holder of a function's state, a few of the rows whose batches changed it."""
    by_holder: dict[int, set[int]] = {}
    for shard in shards:
        for holder, rows in shard.about.changes:
            by_holder.setdefault(holder, set()).update(rows)
    ascending = map(sorted, by_holder.values())
    return [rows[at] for rows in ascending for at in spread(len(rows), _PLACES)]


def _trials(
    pipeline: Pipeline, rows: Dataset, shards: Sequence[Shard], chosen: Iterable[int]
) -> Iterator[tuple[Outcome, Callable[[], Outcome]]]:
    """For the batch of each chosen row that a shard has: what is stored, and a function that processes it again."""
    spans = {}
    for row in sorted(chosen):
        shard = shards[bisect_right(shards, row, key=lambda each: each.start) - 1]
        if shard.start <= row < shard.stop:
            spans[_span(pipeline, shard, row)] = shard
    for (start, stop, first, count), shard in spans.items():
        schema = pipeline.schema.from_json(shard.about.seen)
        skipped = [row for row, _ in shard.about.skipped if start <= row < stop]
        stored = skipped, _values([shard.table().slice(first, count)], schema)
        careful = replace(pipeline, fatal=crashed_rows(shard))
        yield stored, partial(_outcome, careful, rows[start:stop], np.arange(start, stop), schema)


def is_fixed(pipeline: Pipeline, rows: Dataset, shard: Shard, positions: list[int]) -> bool:
    """Whether any of these rows, which the shard left out, can be processed now."""
    step = pipeline.batch_size
    schema = pipeline.schema.from_json(shard.about.seen)
    for batch in (positions[start : start + step] for start in range(0, len(positions), step)):
        outcome = _outcome(pipeline, rows[batch], np.array(batch), schema)
        if outcome is None or outcome[0] != batch:
            return True
    return False


def crashed_rows(shard: Shard) -> frozenset[int]:
    return frozenset(row for row, reason in shard.about.skipped if reason == CRASHED)


def _span(pipeline: Pipeline, shard: Shard, row: int) -> tuple[int, int, int, int]:
    """The source rows that were processed with `row`, and the first and the number of the shard's rows for them."""
    if counts := shard.about.counts:
        starts = [*accumulate((consumed for consumed, _ in counts), initial=shard.start)]
        at = bisect_right(starts, row) - 1
        return starts[at], starts[at + 1], sum(made for _, made in counts[:at]), counts[at][1]
    size = pipeline.batch_size
    if pipeline.transform.row_wise:
        size = _TEXT_ROWS if pipeline.transform.vectorised else 1
    start = row - (row - shard.start) % size
    stop = min(start + size, shard.stop)
    skipped = [each for each, _ in shard.about.skipped]
    first, last = (edge - shard.start - bisect_left(skipped, edge) for edge in (start, stop))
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
