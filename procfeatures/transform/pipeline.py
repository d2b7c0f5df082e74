"""`Pipeline`: runs a transform on rows, handles bad rows and retries, and fits the outputs to a schema.

Stored, lazy and streaming runs all go through it.
"""

import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import torch
from datasets import Dataset

from procfeatures.columns.compact import narrowest, with_dtype
from procfeatures.columns.roles import ORIGINS
from procfeatures.columns.schema import Schema, fit, row_spec
from procfeatures.columns.shapes import Axis, Spec, describe, spec_of, unwrap
from procfeatures.compat.global_state import next_draws, one_torch_thread, seed_all
from procfeatures.compat.hf_dataset import no_rows
from procfeatures.errors import (
    BadInput,
    BadRowError,
    BadRows,
    FastPathMismatch,
    ProcFeaturesError,
    SchemaError,
    TransientError,
    blames_option,
    cause,
    device_fault,
    is_row_fault,
    logger,
    transient_fault,
)
from procfeatures.hashing.equality import same_bits
from procfeatures.sources import Source, Split
from procfeatures.transform.base import Outputs, Transform
from procfeatures.transform.function import FunctionCall
from procfeatures.transform.held_rows import HeldRow, held, joined
from procfeatures.transform.state.guard import Remembers

#: The most output to hold in memory, and to write, in one piece.
CHUNK_BYTES = 8 << 20
# A row-wise transform takes no more source data than this at once, which bounds its memory on very long texts.
_SOURCE_BYTES = 2 << 20

_PAUSES = (0.5, 1.0, 2.0)  # seconds between retries after a transient error

#: Why a row in `Pipeline.fatal` is bad.
CRASHED = "the worker process crashes on it, or runs out of memory"
#: A source row's index, and why it was left out.
Skip = tuple[int, str]


@dataclass(frozen=True)
class Chunk:
    """The result of `consumed` source rows. `table` fits `schema`, and is None if every row was skipped."""

    table: pa.Table | None
    schema: Schema
    consumed: int
    skipped: tuple[Skip, ...] = ()
    #: Whether output rows carry their origins, as overflow windows do, even if there is one for each source row.
    is_regrouped: bool = False
    #: Whether the transform used the seeded random generators.
    has_drawn: bool = False


@dataclass(frozen=True)
class Pipeline:
    """One split's source, its transform, and what to do about a bad row."""

    source: Source
    split: Split
    transform: Transform
    #: The schema and the batch size to start with. Planning improves both.
    schema: Schema
    batch_size: int
    #: None drops the columns that were consumed.
    remove_columns: tuple[str, ...] | None
    skip: bool
    #: Seed all random generators with this plus each batch's position, so that draws do not depend on the worker.
    #: A function's side effects are then tracked too. The probe and a stored run of a function always set the seed.
    seed: int | None = None
    #: Refuse a row that would change the features.
    fixed: bool = False
    #: Whether positions count from the start of the batch, because its place in the source is unknown.
    in_batch: bool = False
    #: Whether positions are indices into the source. Those of a stream start again in each worker and shard.
    knows_rows: bool = True
    #: Whether the call could be made with on_error="skip". A lazy dataset cannot leave out a row.
    can_skip: bool = True
    #: Whether the rows so far can be discarded if a fast path turns out wrong.
    can_start_again: bool = False
    #: Rows that are not tried, because they have crashed a worker.
    fatal: frozenset[int] = frozenset()

    def private(self) -> "Pipeline":
        """A copy with its own processor. Another thread may use it, and changes to the original do not affect it."""
        return replace(self, transform=self.transform.private())

    def detached(self) -> "Pipeline":
        """A private copy without source rows, for a caller that supplies the rows and has fixed their features."""
        return replace(self.private(), source=Dataset(no_rows(self.schema.source.arrow_schema)), fixed=True)

    @property
    def calls_each_row(self) -> bool:
        """Whether this is a function that gets one row a call, however many rows a batch has."""
        return not self.transform.row_wise and self.transform.batch_size == 1

    def run(self, table: pa.Table, positions: np.ndarray, schema: Schema) -> Iterator[Chunk]:
        """Process one batch. `positions` are its rows' indices in the source, and `schema` fits the rows so far."""
        if len(table) > 1 and self.calls_each_row:
            yield from self._row_by_row(table, positions, schema)
            return
        can_halve = self.transform.row_wise and len(table) > 1
        if not can_halve or table.nbytes <= _SOURCE_BYTES:
            outcome = self._without_known_faults(table, positions, schema)
            if isinstance(outcome, Chunk):
                yield outcome
                return
            if not can_halve:
                yield self._without_bad_rows(table, positions, schema, outcome)
                return
        yield from self.run_all(table, positions, schema, (len(table) + 1) // 2)

    def run_all(self, table: pa.Table, positions: np.ndarray, schema: Schema, batch_size: int) -> Iterator[Chunk]:
        """Process any number of rows, a batch at a time."""
        for start in range(0, len(table), batch_size):
            span = slice(start, start + batch_size)
            for chunk in self.run(table[span], positions[span], schema):
                schema = chunk.schema
                yield chunk

    def _row_by_row(self, table: pa.Table, positions: np.ndarray, schema: Schema) -> Iterator[Chunk]:
        """Call a function on each row. Rows that come out alike make one chunk, which is much quicker to convert."""
        for span, outcome, has_drawn in self._grouped_calls(table, positions):
            made = self._fitted(outcome, table[span], positions[span], schema)
            chunks: Iterable[Chunk]
            if isinstance(made, Chunk):
                chunks = [made]
            elif span.stop - span.start == 1:
                chunks = [self._without_bad_rows(table[span], positions[span], schema, made)]
            else:
                chunks = self.run_all(table[span], positions[span], schema, 1)  # This finds the row that does not fit.
            for chunk in chunks:
                schema = chunk.schema
                yield replace(chunk, has_drawn=has_drawn)

    def _grouped_calls(
        self, table: pa.Table, positions: np.ndarray
    ) -> Iterator[tuple[slice, Outputs | Exception, bool]]:
        """For each stretch of rows that come out alike: where it is, its outputs, and whether any row has drawn yet."""
        waiting: list[HeldRow] = []
        has_drawn = False
        for at in range(len(table)):
            span = slice(at, at + 1)
            with one_torch_thread():
                outcome = self._call(table[span], positions[span])
                row = held(outcome) if isinstance(outcome, Outputs) else None
            has_drawn = has_drawn or self._has_drawn(positions[span])
            if waiting and (row is None or row.kind != waiting[0].kind):
                yield slice(at - len(waiting), at), joined(waiting), has_drawn
                waiting = []
            if row is None:
                yield span, outcome, has_drawn
            else:
                waiting.append(row)
        if waiting:
            yield slice(len(table) - len(waiting), len(table)), joined(waiting), has_drawn

    def attempt(self, table: pa.Table, positions: np.ndarray) -> None:
        """Process rows and discard the result, to see whether they crash the process."""
        with suppress(ProcFeaturesError):
            for _ in replace(self, skip=True).run_all(table, positions, self.schema, self.batch_size):
                pass

    def outputs(self, table: pa.Table, positions: np.ndarray) -> Outputs:
        """The transform's outputs for some rows, not yet validated or in Arrow.

        A bad row raises, and is never skipped.
        """
        outcome = self._call(table, positions)
        if isinstance(outcome, BadRows):
            raise self._failure(positions[list(outcome.faults)[:1]], outcome) from outcome
        if isinstance(outcome, Exception):
            raise self._failure(positions, outcome) from outcome
        return outcome

    def dropped(self, outputs: Outputs) -> set[str]:
        """The source columns that are not passed through."""
        return (outputs.read if self.remove_columns is None else set(self.remove_columns)) - outputs.returned

    def where(self, positions: np.ndarray | Sequence[int]) -> str:
        rows = f"Row {positions[0]}" if len(positions) == 1 else f"Rows {positions[0]} to {positions[-1]}"
        if self.in_batch:
            rows += " of this batch (pass with_indices=True for its index)"
        return rows if self.split is None else f"{rows} of split {self.split!r}"

    def refusal(self, positions: np.ndarray | Sequence[int], reason: str, is_rows_fault: bool = True) -> BadRowError:
        """The error for bad rows. If an option is to blame, `reason` already has the advice, so none is added."""
        finding = f"{self.where(positions)}, {reason.rstrip('.')}."
        if not is_rows_fault:
            advice = ""
        elif len(positions) > 1:
            advice = " No row fails alone."
        elif self.can_skip:
            advice = f' {self.transform.remedy}, or pass on_error="skip".'
        else:
            advice = f" {self.transform.remedy}."
        error = BadRowError(finding + advice)
        error.finding = finding
        return error

    def _call(self, table: pa.Table, positions: np.ndarray) -> Outputs | Exception:
        """Call the transform, and return any error caused by the rows or their outputs.

        A transient error is retried, and raised if it persists.
        """
        if self.fatal and (fatal := [at for at, row in enumerate(positions.tolist()) if row in self.fatal]):
            return BadRows(dict.fromkeys(fatal, BadInput(CRASHED)))
        pauses = iter(_PAUSES)
        while True:
            try:
                if self.seed is None:
                    return self._guarded_call(table, positions)
                return self._seeded_call(table, positions, self.seed)
            except FastPathMismatch as error:
                if self.can_start_again:
                    raise
                logger.warning(
                    "%s gave other values than the usual way, and is turned off. Rows that were already read may be "
                    "affected. This is a bug in procfeatures; please report it.",
                    error,
                )
                continue
            except Exception as error:
                if isinstance(error, SchemaError) or is_row_fault(error):
                    return error
                if (fault := device_fault(error)) is not None:
                    raise TransientError(
                        f"{self.where(positions)}: {cause(fault).strip().rstrip('.')}. The GPU is unusable after such "
                        "an error, so the job stops and no row is skipped. Fix its cause, and make the same call in a "
                        'new process. If CUDA was forked, remove num_proc or use the start method "spawn".'
                    ) from error
                if (fault := transient_fault(error)) is None:
                    raise
                if (pause := next(pauses, None)) is None:
                    raise TransientError(
                        f"{self.where(positions)}: {cause(fault).rstrip('.: ')}, in {len(_PAUSES) + 1} tries. That may "
                        "be temporary, so it is not skipped. Make the same call again to go on."
                    ) from error
            time.sleep(pause)

    def _guarded_call(self, table: pa.Table, positions: np.ndarray) -> Outputs:
        if not isinstance(self.transform, FunctionCall):
            return self.transform(table)
        place = None if self.seed is None else (self.split, int(positions[0]))
        try:
            return self.transform.guard.run(self.transform, table, place)
        except Remembers as error:
            raise ProcFeaturesError(f"{self.where(positions)}: {error}") from None

    def _seeded_call(self, table: pa.Table, positions: np.ndarray, seed: int) -> Outputs:
        code = self.transform.code
        row = int(positions[0])
        had_cuda = torch.cuda.is_initialized()
        seed_all(seed + row)
        code.seed(seed + row)
        with code.noting_files():
            outputs = self._guarded_call(table, positions)
        if torch.cuda.is_initialized() and not had_cuda:  # CUDA's generators could not be seeded until now.
            return self._seeded_call(table, positions, seed)
        return outputs

    def _try(self, table: pa.Table, positions: np.ndarray, schema: Schema) -> Chunk | Exception:
        with one_torch_thread():
            outputs = self._call(table, positions)
        made = self._fitted(outputs, table, positions, schema)
        return replace(made, has_drawn=True) if isinstance(made, Chunk) and self._has_drawn(positions) else made

    def _fitted(
        self, outputs: Outputs | Exception, table: pa.Table, positions: np.ndarray, schema: Schema
    ) -> Chunk | Exception:
        if isinstance(outputs, Exception):
            return outputs
        try:
            return self.fit(outputs.encoded(), table, positions, schema)
        except SchemaError as error:
            return error

    def _has_drawn(self, positions: np.ndarray) -> bool:
        if self.seed is None:
            return False
        reached = next_draws()
        seed_all(self.seed + int(positions[0]))
        return not same_bits(reached, next_draws())

    def _without_known_faults(self, table: pa.Table, positions: np.ndarray, schema: Schema) -> Chunk | Exception:
        """Process a batch. When skipping, first drop the bad rows that can be identified without bisecting."""
        good = np.arange(len(table))
        skipped = []
        outcome = self._try(table, positions, schema)
        while self.skip and (faults := self._known_faults(table, positions, good, outcome)):
            skipped += [(int(positions[good[at]]), self._reason(fault)) for at, fault in faults.items()]
            good = np.delete(good, list(faults))
            outcome = self._try(table.take(good), positions[good], schema) if good.size else Chunk(None, schema, 0)
        if not skipped:
            return outcome
        if isinstance(outcome, Chunk):
            return replace(outcome, consumed=len(table), skipped=tuple(sorted(skipped)))
        return outcome

    def _known_faults(
        self, table: pa.Table, positions: np.ndarray, good: np.ndarray, outcome: Chunk | Exception
    ) -> Mapping[int, Exception]:
        if isinstance(outcome, BadRows):
            return outcome.faults
        if isinstance(outcome, (Chunk, SchemaError)) or self.transform.row_wise or len(table) == 1:
            return {}
        # A function does not say which row it failed on. Those with a None are the likeliest.
        has_null = np.logical_or.reduce([column.is_null().to_numpy() for column in table.columns])
        tried = {
            at: self._call(table[row : row + 1], positions[row : row + 1])
            for at, row in enumerate(good)
            if has_null[row]
        }
        return {at: each for at, each in tried.items() if not isinstance(each, (Outputs, SchemaError))}

    def _without_bad_rows(self, table: pa.Table, positions: np.ndarray, schema: Schema, error: Exception) -> Chunk:
        """Find the bad rows of a failed batch by bisecting, and process the rest.

        The rest stays one batch, so that a function sees what it would have seen without the bad rows.
        """
        skipped = tuple(self._bad_rows(table, positions, schema, error))
        good = np.flatnonzero(~np.isin(positions, [position for position, _ in skipped]))
        if not good.size:
            return Chunk(None, schema, len(table), skipped)
        outcome = self._try(table.take(good), positions[good], schema)
        if isinstance(outcome, Exception):
            raise self._failure(positions, outcome) from outcome
        return replace(outcome, consumed=len(table), skipped=skipped)

    def _bad_rows(self, table: pa.Table, positions: np.ndarray, schema: Schema, error: Exception) -> Iterator[Skip]:
        if len(table) == 1 and self.skip and not isinstance(error, SchemaError):
            yield int(positions[0]), self._reason(error)
            return
        halves = _halves(len(table)) if len(table) > 1 and not isinstance(error, _Misaligned) else ()
        failed = False
        for half in halves:
            outcome = self._try(table[half], positions[half], schema)
            if isinstance(outcome, Chunk):
                schema = outcome.schema  # This also finds a row that fits alone, but not with the first half.
            else:
                failed = True
                yield from self._bad_rows(table[half], positions[half], schema, outcome)
        if not failed:
            raise self._failure(positions, error) from error

    def _reason(self, error: Exception) -> str:
        error = next(iter(error.faults.values())) if isinstance(error, BadRows) else error
        if str(error) == CRASHED:
            return CRASHED
        if isinstance(error, BadInput) and error.column is not None:
            return f"column {error.column!r}: {cause(error)}"
        return self.transform.explain(error)

    def _failure(self, positions: np.ndarray, error: Exception) -> ProcFeaturesError:
        if isinstance(error, SchemaError):
            return ProcFeaturesError(f"{self.where(positions)}: {str(error).rstrip('.')}.")
        return self.refusal(positions, self._reason(error), is_rows_fault=not blames_option(error))

    def fit(self, outputs: Outputs, table: pa.Table, positions: np.ndarray, schema: Schema) -> Chunk:
        """Join the encoded outputs to the columns of `table` that are passed through."""
        columns = {schema.prefix + name: column for name, column in outputs.columns.items()}
        origins = outputs.origins
        dropped = self.dropped(outputs)
        if self.transform.row_wise:
            _check_nothing_is_overwritten(columns.keys() & set(table.column_names) - dropped - outputs.read)
        kept = [name for name in table.column_names if name not in dropped and name not in columns]
        if origins is not None:
            if origins.ndim != 1 or (origins.size and not 0 <= origins.min() <= origins.max() < len(table)):
                raise _Misaligned(f"{ORIGINS} must hold indices into the batch of {len(table)} rows")
            columns[ORIGINS] = pa.array(positions[origins]), Axis(1, "int64")
        rows = _row_count(columns, len(table))
        if origins is not None and not (self.knows_rows and outputs.lists_origins):
            del columns[ORIGINS]
        if origins is None and rows != len(table) and kept:
            raise _Misaligned(
                f"the function made {rows} rows of {len(table)}, so the columns {kept} no longer line up. Pass "
                f"remove_columns={table.column_names}, or return {ORIGINS!r} with each row's index in the batch"
            )
        arrays = {name: table[name] if origins is None else table[name].take(origins) for name in kept}
        arrays.update({name: array for name, (array, _) in columns.items()})
        specs = {name: schema.stored(name, spec) for name, (_, spec) in columns.items()}
        narrowed = {}
        if schema.compact:
            for name in specs.keys() - schema.dtypes.keys():
                if dtype := narrowest(name, columns[name][0], specs[name]):
                    narrowed[name] = str(unwrap(specs[name])[1])
                    specs[name] = with_dtype(specs[name], dtype)
        own = replace(
            schema, outputs=specs, kept=frozenset(kept), dropped=frozenset(dropped - set(columns)), narrowed=narrowed
        )
        if schema.compact and not self.fixed:
            own = own.with_padding_of(arrays)
        result, widened = fit(arrays, own, rows, schema)
        if self.fixed and widened is not schema and widened.features != schema.features:
            raise unplanned(schema, widened, specs)
        return Chunk(result, widened, len(table), (), origins is not None)


def concatenated(chunks: Iterable[Chunk], schema: Schema) -> pa.Table:
    """The rows of chunks that all have the features of `schema`."""
    tables = [chunk.table for chunk in chunks if chunk.table]
    return pa.concat_tables(tables) if tables else no_rows(schema.arrow)


def unplanned(schema: Schema, widened: Schema, specs: Mapping[str, Spec]) -> SchemaError:
    planned = schema.features
    needed = widened.features
    name = next(name for name in {**planned, **needed} if planned.get(name) != needed.get(name))
    expected = describe(spec_of(planned[name])) if name in planned else "absent"
    return SchemaError(
        f"column {name!r} was planned as {expected}, and this row is {describe(row_spec(specs.get(name)))}. Only "
        "map_with_processor on a stored Dataset can widen its features as it goes. Use that, or have every row "
        "resized or padded to one shape"
    )


class _Misaligned(SchemaError):
    """An error of a whole batch, so that searching for a single bad row would not help."""


def _check_nothing_is_overwritten(columns: set[str]) -> None:
    if columns:
        raise _Misaligned(
            f"the outputs {sorted(columns)} would overwrite the dataset's columns of those names. To keep both, name "
            'the new ones with prefix=, as in prefix="second_". To replace them, remove the old ones first'
        )


def _row_count(columns: Mapping[str, tuple[pa.Array, Spec]], default: int) -> int:
    counts = {name: len(array) for name, (array, _) in columns.items()}
    if len(set(counts.values())) > 1:
        raise _Misaligned(
            f"the function returned columns of unequal length, {counts}. Return one item for each output row"
        )
    return next(iter(counts.values()), default)


def _halves(rows: int) -> tuple[slice, ...]:
    return slice(0, rows // 2), slice(rows // 2, rows)
