"""Rows in, checked tables out. Stored, lazy and streaming runs all go through a pipeline."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
from datasets import Dataset

from procfeatures.columns.fitting import fit
from procfeatures.columns.narrowing import narrowest, with_dtype
from procfeatures.columns.schema import Schema, row_spec
from procfeatures.columns.shapes import Axis, Spec, describe, spec_of, unwrap
from procfeatures.compat.hf_dataset import no_rows
from procfeatures.compat.state import one_torch_thread, seed_all
from procfeatures.errors import BadInput, Misfit, ProcFeaturesError, is_row_fault
from procfeatures.sources import Source, Split
from procfeatures.transform.base import ORIGINS, Outputs, Transform

#: The most output to hold in memory, and to write, in one piece.
CHUNK_BYTES = 8 << 20
# A row-wise transform takes no more source data than this at once, which bounds its memory on very long texts.
_SOURCE_BYTES = 2 << 20

#: A source row's index, and why it was left out.
Skip = tuple[int, str]


@dataclass(frozen=True)
class Chunk:
    """What became of `consumed` source rows. `table` fits `schema`, and is None if every row was skipped."""

    table: pa.Table | None
    schema: Schema
    consumed: int
    skipped: tuple[Skip, ...] = ()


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
    #: Seed the global generators with this plus each batch's position, so that draws do not depend on the worker.
    seed: int | None = None
    #: Refuse a row that would change the features.
    fixed: bool = False
    #: Positions count from the start of a batch, because nothing says where in the source it lies.
    in_batch: bool = False

    def private(self) -> "Pipeline":
        """A twin with a processor of its own, which another thread may use and later changes do not reach."""
        return replace(self, transform=self.transform.private())

    def detached(self) -> "Pipeline":
        """A private twin for a caller that brings the rows and has declared their features. It holds no rows."""
        return replace(self.private(), source=Dataset(no_rows(self.schema.source.arrow_schema)), fixed=True)

    def cache_key(self) -> list[object]:
        """`skip` is no part of it, so that a job stopped by a bad row can go on with on_error="skip"."""
        schema = self.schema
        return [
            self.source,
            self.transform.cache_key(),
            self.remove_columns,
            schema.dtypes,
            schema.casts,
            schema.compact,
            schema.prefix,
        ]

    def run(self, table: pa.Table, positions: np.ndarray, schema: Schema) -> Iterator[Chunk]:
        """Process one batch. `positions` are its rows' indices in the source, and `schema` fits the rows so far."""
        can_halve = self.transform.row_wise and len(table) > 1
        if not can_halve or table.nbytes <= _SOURCE_BYTES:
            outcome = self._try(table, positions, schema)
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

    def outputs(self, table: pa.Table, position: int) -> Outputs:
        """What the transform makes of one row, unchecked and not yet in Arrow. It cannot be skipped."""
        try:
            return self.transform(table)
        except Exception as error:
            if isinstance(error, Misfit) or is_row_fault(error):
                raise self._failure(np.array([position]), error) from error
            raise

    def where(self, positions: np.ndarray | Sequence[int]) -> str:
        rows = f"Row {positions[0]}" if len(positions) == 1 else f"Rows {positions[0]} to {positions[-1]}"
        if self.in_batch:
            rows += " of this batch (pass with_indices=True for its index)"
        return rows if self.split is None else f"{rows} of split {self.split!r}"

    def refusal(self, positions: np.ndarray | Sequence[int], reason: str) -> ProcFeaturesError:
        advice = f'{self.transform.remedy}, or pass on_error="skip".' if len(positions) == 1 else "No row fails alone."
        return ProcFeaturesError(f"{self.where(positions)}, {reason.rstrip('.')}. {advice}")

    def _try(self, table: pa.Table, positions: np.ndarray, schema: Schema) -> Chunk | Exception:
        if self.seed is not None:
            seed_all(self.seed + int(positions[0]))
        try:
            with one_torch_thread():
                outputs = self.transform(table).encoded()
        except Exception as error:
            if isinstance(error, Misfit) or is_row_fault(error):
                return error
            raise
        try:
            return self._fit(outputs, table, positions, schema)
        except Misfit as error:
            return error

    def _without_bad_rows(self, table: pa.Table, positions: np.ndarray, schema: Schema, error: Exception) -> Chunk:
        """The rest of a batch that failed, as one batch, so that a function sees what it would have seen."""
        skipped = tuple(self._bad_rows(table, positions, schema, error))
        good = np.flatnonzero(~np.isin(positions, [position for position, _ in skipped]))
        if not good.size:
            return Chunk(None, schema, len(table), skipped)
        outcome = self._try(table.take(good), positions[good], schema)
        if isinstance(outcome, Exception):
            raise self._failure(positions, outcome) from outcome
        return replace(outcome, consumed=len(table), skipped=skipped)

    def _bad_rows(self, table: pa.Table, positions: np.ndarray, schema: Schema, error: Exception) -> Iterator[Skip]:
        if len(table) == 1 and self.skip and not isinstance(error, Misfit):
            yield int(positions[0]), self._reason(error)
            return
        halves = _halves(len(table)) if len(table) > 1 and not isinstance(error, _Misaligned) else ()
        failed = False
        for half in halves:
            outcome = self._try(table[half], positions[half], schema)
            if isinstance(outcome, Chunk):
                schema = outcome.schema  # so that a row is found which fits alone, but not beside these
            else:
                failed = True
                yield from self._bad_rows(table[half], positions[half], schema, outcome)
        if not failed:
            raise self._failure(positions, error) from error

    def _reason(self, error: Exception) -> str:
        if isinstance(error, BadInput) and error.column is not None:
            return f"column {error.column!r}: {error}"
        return self.transform.explain(error)

    def _failure(self, positions: np.ndarray, error: Exception) -> ProcFeaturesError:
        if isinstance(error, Misfit):
            return ProcFeaturesError(f"{self.where(positions)}: {str(error).rstrip('.')}.")
        return self.refusal(positions, self._reason(error))

    def _fit(self, outputs: Outputs, table: pa.Table, positions: np.ndarray, schema: Schema) -> Chunk:
        columns, origins = {schema.prefix + name: column for name, column in outputs.columns.items()}, outputs.origins
        dropped = (outputs.read if self.remove_columns is None else set(self.remove_columns)) - outputs.returned
        if self.transform.row_wise:
            _check_nothing_is_overwritten(columns.keys() & set(table.column_names) - dropped - outputs.read)
        kept = [name for name in table.column_names if name not in dropped and name not in columns]
        if origins is not None:
            if origins.ndim != 1 or (origins.size and not 0 <= origins.min() <= origins.max() < len(table)):
                raise _Misaligned(f"{ORIGINS} must hold indices into the batch of {len(table)} rows")
            columns[ORIGINS] = pa.array(positions[origins]), Axis(1, "int64")
        rows = _row_count(columns, len(table))
        if origins is None and rows != len(table) and kept:
            raise _Misaligned(
                f"the function made {rows} rows of {len(table)}, so the columns {kept} no longer line up. Pass "
                f"remove_columns={table.column_names}, or return {ORIGINS!r} with each row's index in the batch"
            )
        arrays = {name: table[name] if origins is None else table[name].take(origins) for name in kept}
        arrays.update({name: array for name, (array, _) in columns.items()})
        specs = {name: schema.stored(name, spec) for name, (_, spec) in columns.items()}
        narrowed = {}
        for name in specs.keys() - schema.dtypes.keys() if schema.compact else ():
            if dtype := narrowest(name, columns[name][0], specs[name]):
                narrowed[name], specs[name] = str(unwrap(specs[name])[1]), with_dtype(specs[name], dtype)
        own = replace(
            schema, outputs=specs, kept=frozenset(kept), dropped=frozenset(dropped - set(columns)), narrowed=narrowed
        )
        result, widened = fit(arrays, own, rows, schema)
        if self.fixed and widened is not schema and widened.features != schema.features:
            raise unplanned(schema, widened, specs)
        return Chunk(result, widened, len(table))


def concatenated(chunks: Iterable[Chunk], schema: Schema) -> pa.Table:
    """The rows of chunks that all have the features of `schema`."""
    tables = [chunk.table for chunk in chunks if chunk.table]
    return pa.concat_tables(tables) if tables else no_rows(schema.arrow)


def unplanned(schema: Schema, widened: Schema, specs: Mapping[str, Spec]) -> Misfit:
    planned, needed = schema.features, widened.features
    name = next(name for name in {**planned, **needed} if planned.get(name) != needed.get(name))
    expected = describe(spec_of(planned[name])) if name in planned else "absent"
    return Misfit(
        f"column {name!r} was planned as {expected}, and this row is {describe(row_spec(specs.get(name)))}. Only "
        "map_with_processor on a stored Dataset can widen its features as it goes. Use that, or have every row "
        "resized or padded to one shape"
    )


class _Misaligned(Misfit):
    """A fault of a whole batch, which no search for a bad row would explain."""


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
