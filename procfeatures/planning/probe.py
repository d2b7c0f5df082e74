"""The probe: processing a few rows from across a split, to guess its features and the size of the job."""

import time
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice, starmap

import numpy as np
from datasets import Dataset, IterableDataset

from procfeatures.columns.compact import could_code, to_coded
from procfeatures.columns.dtypes import INTEGERS
from procfeatures.columns.roles import dtypes_of
from procfeatures.columns.schema import Schema, padding_in, row_spec
from procfeatures.columns.shapes import Axis, Spec, unwrap
from procfeatures.columns.views import viewer
from procfeatures.compat.global_state import keep_random_state
from procfeatures.compat.hf_processor import drops_merges
from procfeatures.errors import BadRowError, ProcFeaturesError, TransientError
from procfeatures.hashing.equality import same_bits
from procfeatures.planning.earlier_batches import check_ignores_earlier_batches
from procfeatures.planning.outcomes import Batch, tables_for
from procfeatures.planning.plan import Plan
from procfeatures.planning.set_up_check import SetUpCheck
from procfeatures.sources import arrow_rows, spread, tables_in
from procfeatures.transform.function import FunctionCall
from procfeatures.transform.pipeline import CHUNK_BYTES, Chunk, Pipeline
from procfeatures.transform.state.other_workers import OtherWorkers

# This many batches, and this many rows of each, are processed again to see whether the outputs are the same.
_RETRIED = 8
# Fewer bad rows than this say nothing about the rest.
_MANY_FAILURES = 3
# Where we may choose the batch size, a batch is limited to about this time, and to `CHUNK_BYTES` of output.
_BATCH_SECONDS = 1.0
# A function that gets one row a call has this many rows converted together, unless it is slow anyway.
_HELD_ROWS = 32
_HELD_SECONDS = 0.1
_WORTH_TIMING_AGAIN = 0.1  # seconds
_SAVED_BY_CODES = 0.74  # the share of float32 pixels
_OTHER_SEEDS = 1 << 40, (1 << 41) + 12345

_ROWS = 16
_FEWEST_ROWS = 4
_TEXT_ROWS = 256
_STREAM_ROWS = 64  # more, because a stream cannot widen its features later


@dataclass(frozen=True)
class _Trial:
    """One batch, processed once."""

    batch: Batch
    #: For each output table: the size of each column in bytes, and how many source rows the table came from.
    tables: list[tuple[dict[str, int], int]]
    made: int
    skipped: list[tuple[int, str]]
    seconds_a_row: float
    #: Whether the transform used the global random generators.
    draws: bool
    #: The schema after this batch and all before it.
    schema: Schema
    #: The columns that `compact=True` would store as codes, and the bytes of padding that it would trim in others.
    coded: frozenset[str]
    padding: int


#: The trials, and the first batch that gave any rows together with its chunks.
_Trials = tuple[list[_Trial], tuple[Batch, list[Chunk]] | None]


def probe(pipeline: Pipeline, brief: bool = False) -> Plan | None:
    """Process a sample of the split and return its plan. The result is None if the split has no rows.

    `brief` takes fewer rows. That is enough for a stored run, which widens its features if a later row needs it.
    """
    transform = pipeline.transform
    with keep_random_state(transform.code.captured.generators):
        seeded = replace(pipeline, seed=0)
        set_up = None if transform.row_wise else SetUpCheck(seeded)
        try:
            short = _short_trials(seeded, brief)
            trials, first = _run_trials(seeded, *sample(pipeline, brief)) if short is None else short
        except BadRowError as error:
            _check_few_rows_fail(seeded, error)
            raise
        if not any(trial.tables for trial in trials):
            _check_not_all_failed(pipeline, trials)
            return None
        good = [trial.batch for trial in trials if not trial.skipped][:_RETRIED]
        good = [(table[:_RETRIED], positions[:_RETRIED]) for table, positions in good]
        _check_inputs_matter(pipeline, good)
        if first is not None and set_up is not None:
            check_ignores_earlier_batches(seeded, *first)
            bad_rows = [position for trial in trials for position, _ in trial.skipped]
            set_up.run([trial.batch for trial in trials], bad_rows, trials[-1].schema)
        is_random = _is_random(pipeline, good, trials)
        if isinstance(transform, FunctionCall) and not brief:
            with suppress(OSError):  # There may be no temporary folder.
                rows = len(pipeline.source) if isinstance(pipeline.source, Dataset) else None
                probed = [table for table, _ in good]
                transform.other_workers = OtherWorkers(transform.code, transform.processor.original, probed, rows)
        return _plan(pipeline, trials, is_random)


def _short_trials(pipeline: Pipeline, brief: bool) -> _Trials | None:
    """Try a function on only the first rows of its batches. None if that does not give one row for each.

    Whole batches are also needed to tell whether `dtypes=` and `casts=` name columns that exist. If features cannot be
    widened later, a few rows suffice only for lists of tokens: any other column may have a rare float or null.
    """
    if isinstance(pipeline.source, IterableDataset):
        return None
    if pipeline.transform.row_wise or pipeline.batch_size <= _ROWS or pipeline.schema.dtypes or pipeline.schema.casts:
        return None
    share = len(pipeline.source) // 64
    size = int(np.clip(share, _FEWEST_ROWS, _ROWS)) if brief else max(share, _ROWS)
    if size >= pipeline.batch_size:
        return None
    starts = [(table[:size], positions[:size]) for table, positions in sample(pipeline, brief=True)[0]]
    try:
        trials, first = _run_trials(pipeline, starts, ())
    except TransientError:
        raise
    except ProcFeaturesError:
        return None
    if not trials or any(trial.made != len(trial.batch[0]) for trial in trials):
        return None
    return (trials, first) if brief or all(starmap(_holds_tokens, trials[-1].schema.outputs.items())) else None


def _holds_tokens(name: str, spec: Spec) -> bool:
    shape, item, has_holes = unwrap(row_spec(spec))
    return len(shape) == 1 and not has_holes and item in INTEGERS and bool(dtypes_of(name, str(item)).why)


def _run_trials(pipeline: Pipeline, chosen: Iterable[Batch], rest: Iterable[Batch]) -> _Trials:
    """Process `chosen`, then go on with `rest` until there is one output row.

    Only the outputs of the first batch that gives any rows are kept.
    """
    trials: list[_Trial] = []
    first = None

    def batches() -> Iterator[Batch]:
        yield from chosen
        others = iter(rest)
        while not any(trial.made for trial in reversed(trials)) and (batch := next(others, None)):
            yield batch

    for batch in batches():
        trial, chunks = _run_trial(pipeline, batch, trials[-1] if trials else None)
        if first is None and trial.made:
            first = batch, chunks
        trials.append(trial)
    return trials, first


def _run_trial(pipeline: Pipeline, batch: Batch, previous: _Trial | None) -> tuple[_Trial, list[Chunk]]:
    table, positions = batch
    started = time.perf_counter()
    chunks = list(pipeline.run(table, positions, pipeline.schema if previous is None else previous.schema))
    seconds = time.perf_counter() - started
    # The first call includes set-up time. That would spoil the estimate of the whole job, which a stream does not have.
    if pipeline.transform.vectorised and seconds > _WORTH_TIMING_AGAIN and isinstance(pipeline.source, Dataset):
        started = time.perf_counter()
        list(pipeline.run(table, positions, chunks[-1].schema))
        seconds = time.perf_counter() - started
    tables = [(chunk.table, chunk.consumed) for chunk in chunks if chunk.table is not None]
    coded = previous.coded if previous and previous.made else _coded(chunks)
    trial = _Trial(
        batch,
        [({name: made[name].nbytes for name in made.column_names}, consumed) for made, consumed in tables],
        made=sum(len(made) for made, _ in tables),
        skipped=[row for chunk in chunks for row in chunk.skipped],
        seconds_a_row=seconds / len(table),
        draws=any(chunk.has_drawn for chunk in chunks),
        schema=chunks[-1].schema,
        coded=coded,
        padding=sum(_padding(chunk, coded) for chunk in chunks),
    )
    return trial, chunks


def _plan(pipeline: Pipeline, trials: list[_Trial], random: bool) -> Plan:
    rows = sum(len(trial.batch[0]) for trial in trials)
    tables = [table for trial in trials for table in trial.tables]
    totals: Counter[str] = Counter()
    for sizes, _ in tables:
        totals.update(sizes)
    row_bytes = totals.total() / rows
    ascending = sorted(sum(sizes.values()) / consumed for sizes, consumed in tables)
    seconds = float(np.median([trial.seconds_a_row for trial in trials]))
    draws = any(trial.draws for trial in trials)
    savable = _SAVED_BY_CODES * sum(totals[name] for name in trials[-1].coded) + sum(trial.padding for trial in trials)
    schema = _with_any_token_count(pipeline, trials[-1].schema)
    return Plan(
        replace(pipeline, schema=schema, batch_size=_batch_size(pipeline, draws, row_bytes, seconds)),
        source_rows=len(pipeline.source) if isinstance(pipeline.source, Dataset) else None,
        rows=rows,
        made=sum(trial.made for trial in trials),
        column_bytes={name: total / rows for name, total in totals.items()},
        modest_bytes=min(float(np.mean(ascending[: len(ascending) - len(ascending) // 4])), row_bytes),
        seconds=seconds,
        draws=draws,
        random=random,
        savable_bytes=savable / rows,
    )


def _with_any_token_count(pipeline: Pipeline, schema: Schema) -> Schema:
    """A stream cannot widen its features, and its first texts may all be cut to one length where later ones are not."""
    transform = pipeline.transform
    if not transform.vectorised or not isinstance(pipeline.source, IterableDataset):
        return schema
    if transform.processor.kwargs["text"].get("padding") == "max_length":
        return schema
    outputs = dict(schema.outputs)
    for name, spec in schema.outputs.items():
        if isinstance(spec, Axis) and isinstance(spec.item, Axis):
            outputs[name] = spec._replace(item=spec.item._replace(length=None))
    return replace(schema, outputs=outputs)


def _batch_size(pipeline: Pipeline, draws: bool, row_bytes: float, seconds: float) -> int:
    if pipeline.calls_each_row:
        most_rows = _HELD_ROWS
        most_seconds = _HELD_SECONDS
    elif not pipeline.transform.row_wise:
        return pipeline.batch_size
    elif draws:
        return 1  # Each batch is seeded, so a row's draws would depend on the rows before it.
    else:
        most_rows = pipeline.batch_size
        most_seconds = _BATCH_SECONDS
    return max(1, int(min(most_rows, CHUNK_BYTES / max(row_bytes, 1), most_seconds / max(seconds, 1e-9))))


def _coded(chunks: list[Chunk]) -> frozenset[str]:
    """The columns that `compact=True` would store as codes, judged by one row."""
    for chunk in chunks:
        if chunk.table and not chunk.schema.compact:
            images = [name for name, spec in chunk.schema.outputs.items() if could_code(row_spec(spec))]
            rows = {name: viewer(chunk.table[name].chunk(0), chunk.schema.features[name])(0) for name in images}
            return frozenset(name for name, row in rows.items() if row is not None and to_coded(row, None))
    return frozenset()


def _padding(chunk: Chunk, coded: frozenset[str]) -> int:
    if chunk.table is None or chunk.schema.compact:
        return 0
    outputs = chunk.schema.outputs
    return sum(padding_in(name, chunk.table[name], outputs[name]) for name in set(chunk.schema.trimmable) - coded)


def _check_few_rows_fail(pipeline: Pipeline, error: BadRowError) -> None:
    """Raise another error if most rows fail. Advice to fix or skip them would be wrong, and the rest may be misread."""
    try:
        trials, _ = _run_trials(replace(pipeline, skip=True), sample(pipeline, brief=False)[0], ())
    except ProcFeaturesError:
        return
    rows = sum(len(trial.batch[0]) for trial in trials)
    failed = sum(len(trial.skipped) for trial in trials)
    if failed >= _MANY_FAILURES and 2 * failed > rows:
        raise ProcFeaturesError(
            f"{error.finding} {failed} of {rows} sampled rows fail, so look for the cause in the call or in how the "
            "column is stored, and not in single rows."
        ) from error.__cause__


def _check_not_all_failed(pipeline: Pipeline, trials: list[_Trial]) -> None:
    for trial in trials:
        if trial.skipped:
            position, reason = trial.skipped[0]
            raise ProcFeaturesError(f"Every row failed, so none is skipped. {pipeline.where([position])}, {reason}.")


def _check_inputs_matter(pipeline: Pipeline, good: list[Batch]) -> None:
    """Refuse an input that made no difference to any row."""
    transform = pipeline.transform
    ignored = set(transform.inputs.mapping) if good else set()
    for table, _ in good:
        if ignored:
            ignored &= transform.ignored_inputs(table)
    if ignored:
        raise ProcFeaturesError(
            f"{transform.processor.name} ignores the input {min(ignored)!r}: its outputs are the same without it. "
            "Leave it out of inputs=, or pass the column under an argument that the processor acts on."
        )


def _is_random(pipeline: Pipeline, good: list[Batch], trials: list[_Trial]) -> bool:
    """Whether any batch comes out differently under two seeds."""
    if drops_merges(pipeline.transform.processor.tokenizer):
        return True
    if pipeline.transform.row_wise and not any(trial.draws for trial in trials):
        # If a processor has its own random generator, any one row shows it. A tokenizer has none.
        good = [] if pipeline.transform.vectorised else good[:1]
    for batch in good:
        runs = [tables_for(replace(pipeline, seed=seed), batch, trials[-1].schema) for seed in _OTHER_SEEDS]
        if None not in runs and not same_bits(*runs):  # A run may fail, since a function may need its whole batch.
            return True
    return False


def sample(pipeline: Pipeline, brief: bool) -> tuple[Iterable[Batch], Iterable[Batch]]:
    """The batches to probe, and further batches to try if those give no output rows."""
    if isinstance(pipeline.source, IterableDataset):
        return _from_stream(pipeline, pipeline.source)
    source = arrow_rows(pipeline.source)
    transform = pipeline.transform
    size = 1 if transform.row_wise else pipeline.batch_size
    count = -(-len(source) // size)
    if transform.vectorised:
        wanted = int(np.clip(count // 16, _ROWS, _TEXT_ROWS))
    elif size == 1 and brief:
        wanted = min(_ROWS, max(_FEWEST_ROWS, count // 128))
    else:
        wanted = max(2, _ROWS // size)
    chosen = spread(count, wanted)

    def batch(number: int) -> Batch:
        positions = np.arange(number * size, min((number + 1) * size, len(source)))
        return source[positions[0] : positions[-1] + 1], positions

    batches = [(source[chosen.tolist()], chosen)] if transform.vectorised and count else map(batch, chosen)
    return batches, map(batch, range(count))


def _from_stream(pipeline: Pipeline, source: IterableDataset) -> tuple[Iterable[Batch], Iterable[Batch]]:
    if pipeline.transform.vectorised:
        size = min(pipeline.batch_size, _STREAM_ROWS)
    elif pipeline.transform.row_wise:
        size = 1
    else:
        size = pipeline.batch_size
    tables = tables_in(source, pipeline.schema.source, size)
    rest = ((table, np.arange(first, first + len(table))) for table, first in tables)
    return islice(rest, -(-_STREAM_ROWS // size)), rest
