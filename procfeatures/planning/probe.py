"""The probe: processing a few rows from across a split, to guess its features and the size of the job."""

import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import chain, islice

import numpy as np
import pyarrow as pa
from datasets import Dataset

from procfeatures.columns.compact import could_pack, pack
from procfeatures.columns.schema import Target, row_spec
from procfeatures.columns.views import viewer
from procfeatures.compat.state import keep_random_state, keep_tokenizer_settings, random_position, seed_all
from procfeatures.errors import ProcFeaturesError
from procfeatures.hashing.digest import captured_by, digest_table
from procfeatures.sources import arrow_rows, tables_in
from procfeatures.store.shards import CHUNK_BYTES
from procfeatures.transform.building import Recipe
from procfeatures.transform.pipeline import Chunk, Step

_ROWS = 16
_TEXT_ROWS = 256
_STREAM_ROWS = 64  # more, because a stream cannot widen its features later
_RANDOM_TRIALS = 8
# A plain call's batch is kept to about this much output and time.
_BATCH_BYTES, _BATCH_SECONDS = CHUNK_BYTES, 1.0

Batch = tuple[pa.Table, np.ndarray]


@dataclass(frozen=True)
class Probe:
    """What the probe found. Sizes and times are per source row."""

    recipe: Recipe
    target: Target
    #: How many source rows were read, and how many rows were made of them.
    rows: int
    made: int
    column_bytes: Mapping[str, float]
    #: The size of a row with the largest quarter of the probe left out, so that one giant does not skew it.
    modest_bytes: float
    seconds: float
    #: Whether the global random generators were used, and whether the same rows came out differently twice.
    draws: bool
    random: bool
    #: Columns that `compact=True` would shrink.
    packable: frozenset[str]

    @property
    def row_bytes(self) -> float:
        return max(sum(self.column_bytes.values()), 1)

    @property
    def batch_size(self) -> int:
        if self.recipe.step.has_function:
            return self.recipe.batch_size
        most = 1 if self.draws else min(_BATCH_BYTES / self.row_bytes, _BATCH_SECONDS / max(self.seconds, 1e-9))
        return max(1, min(self.recipe.batch_size, int(most)))


def probe(recipe: Recipe, brief: bool = False) -> Probe | None:
    """None for a split without rows. A stored run mends a wrong guess as it goes, so a `brief` probe does for it."""
    tokenizer = recipe.step.call.wrapped.parts.get("text")
    with keep_random_state(), keep_tokenizer_settings(tokenizer):
        sample, rest = _from_dataset(recipe, brief) if isinstance(recipe.source, Dataset) else _from_stream(recipe)
        return _measure(recipe, sample, rest)


def _from_dataset(recipe: Recipe, brief: bool) -> tuple[Iterable[Batch], Iterable[Batch]]:
    source, step = arrow_rows(recipe.source), recipe.step
    size = recipe.batch_size if step.has_function else 1
    count = -(-len(source) // size)
    together = step.call.batched and not step.has_function
    wanted = int(np.clip(count // 16, _ROWS, _TEXT_ROWS)) if together else max(2, _ROWS // size)
    if brief and not (together or step.has_function):
        wanted = min(wanted, max(4, count // 128))
    # One from each stretch of the split, at an uneven place so that no period in the data hides a kind of row.
    edges = np.linspace(0, count, min(wanted, count) + 1).astype(int)
    chosen = np.random.default_rng(0).integers(edges[:-1], edges[1:])
    chosen[-1:], chosen[:1] = count - 1, 0

    def batch(number: int) -> Batch:
        positions = np.arange(number * size, min((number + 1) * size, len(source)))
        return source[positions[0] : positions[-1] + 1], positions

    sample = [(source[chosen.tolist()], chosen)] if together and count else map(batch, chosen)
    return sample, map(batch, range(count))


def _from_stream(recipe: Recipe) -> tuple[Iterable[Batch], Iterable[Batch]]:
    size = recipe.batch_size
    if not recipe.step.has_function:
        size = min(size, _TEXT_ROWS) if recipe.step.call.batched else 1
    tables = tables_in(recipe.source, recipe.policy.source, size)
    rest = ((table, np.arange(first, first + len(table))) for table, first in tables)
    return islice(rest, -(-_STREAM_ROWS // size)), rest


def _measure(recipe: Recipe, sample: Iterable[Batch], rest: Iterable[Batch]) -> Probe | None:
    step, target = replace(recipe.step, seed=0), Target(recipe.policy)
    column_bytes: dict[str, float] = defaultdict(float)
    sizes, times = [], []
    good: list[Batch] = []
    packable: set[str] = set()
    rows, made, draws, first_failure = 0, 0, False, None
    function = step.call.function
    state, first_run = captured_by(function).digest, None

    def until_a_row_is_made() -> Iterator[Batch]:
        for batch in rest if not made else ():
            yield batch
            if made:
                return

    for table, positions in chain(sample, until_a_row_is_made()):
        seed_all(int(positions[0]))
        before, started = random_position(), time.perf_counter()
        chunks = list(step.run(table, positions, target))
        times.append((time.perf_counter() - started) / len(table))
        draws |= random_position() != before
        target, rows = chunks[-1].target, rows + len(table)
        first_run = first_run or ((table, positions), function and _digests(chunks))
        first_failure = first_failure or next(chain.from_iterable(chunk.skipped for chunk in chunks), None)
        for chunk in chunks:
            if chunk.table is not None:
                made += len(chunk.table)
                sizes.append(chunk.table.nbytes / chunk.consumed)
                for name in chunk.table.column_names:
                    column_bytes[name] += chunk.table[name].nbytes
                packable = _packable(chunk.table, chunk.target) if len(sizes) == 1 else packable
        if len(good) < _RANDOM_TRIALS and not any(chunk.skipped for chunk in chunks):
            good.append((table[:_RANDOM_TRIALS], positions[:_RANDOM_TRIALS]))
    if not sizes:
        if first_failure is None:
            return None
        position, reason = first_failure
        raise ProcFeaturesError(f"Every row failed, so none is skipped. {step.where([position])}, {reason}.")
    _check_inputs_matter(step, good)
    if first_run and (now := captured_by(function)).digest != state and not now.generators:
        _check_forgetful(step, Target(recipe.policy), *first_run)
    trials = good
    if not (draws or step.has_function):
        # A processor that draws from a generator of its own shows that on any one row. A tokenizer has none.
        trials = [] if step.call.batched else good[:1]
    return Probe(
        recipe,
        target,
        rows,
        made,
        {name: size / rows for name, size in column_bytes.items()},
        min(float(np.mean(sorted(sizes)[: len(sizes) - len(sizes) // 4])), sum(column_bytes.values()) / rows),
        float(np.median(times)),
        draws,
        any(_is_random(step, batch, target) for batch in trials),
        frozenset(packable),
    )


def _digests(chunks: Iterable[Chunk]) -> list[str]:
    return [digest_table(chunk.table) for chunk in chunks if chunk.table]


def _check_forgetful(step: Step, target: Target, batch: Batch, before: list[str] | None) -> None:
    """Refuse a function whose outputs depend on what it has seen. One that only counts or caches is fine."""
    try:
        same = _digests(step.run(*batch, target)) == before
    except ProcFeaturesError:
        same = False
    if not same:
        raise ProcFeaturesError(
            "The function remembers earlier batches: given the same rows again, it returned something else. Batches "
            "are probed, resumed and spread over workers in any order, so the result would be wrong. Do that part, "
            "such as numbering rows or removing duplicates, with Dataset.map or filter first."
        )


def _is_random(step: Step, batch: Batch, target: Target) -> bool:
    try:
        runs = [replace(step, seed=seed).run(*batch, target) for seed in (1 << 40, (1 << 41) + 12345)]
        first, second = (_digests(run) for run in runs)
    except ProcFeaturesError:
        return False  # A function may need its whole batch.
    return first != second


def _check_inputs_matter(step: Step, good: list[Batch]) -> None:
    """Refuse an input that made no difference to any row."""
    ignored = set(step.call.inputs.wiring) if good else set()
    for table, _ in good:
        ignored = ignored and ignored & step.call.ignored(table)
    if ignored:
        raise ProcFeaturesError(
            f"{step.call.wrapped.name} ignores the input {min(ignored)!r}: its outputs are the same without it. Leave "
            "it out of inputs=, or pass the column under an argument that the processor acts on."
        )


def _packable(table: pa.Table, target: Target) -> set[str]:
    if target.policy.compact or not len(table):
        return set()
    pictures = [name for name, spec in target.layout.outputs.items() if could_pack(row_spec(spec))]
    rows = {name: viewer(table[name].chunk(0), target.features[name])(0) for name in pictures}
    return {name for name, row in rows.items() if row is not None and pack(row, None)}
