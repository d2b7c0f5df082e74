"""Rows in, checked arrays out. Stored, lazy and streaming runs all go through this step."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from procfeatures.columns.schema import Layout, Target, row_spec
from procfeatures.columns.shapes import Axis, Spec, describe, spec_of
from procfeatures.compat.state import one_torch_thread, seed_all
from procfeatures.errors import Misfit, ProcFeaturesError, cause, is_row_fault
from procfeatures.transform.call import ORIGINS, Call, Outputs

# A plain call takes no more source data than this at once, which bounds its memory on very long texts.
_SOURCE_BYTES = 2 << 20


@dataclass(frozen=True)
class Chunk:
    """What became of `consumed` source rows. `table` fits `target`, and is None if every row was skipped."""

    table: pa.Table | None
    target: Target
    consumed: int
    skipped: tuple[tuple[int, str], ...] = ()


@dataclass(frozen=True)
class Step:
    call: Call
    #: None drops the columns that were consumed.
    remove_columns: tuple[str, ...] | None
    skip: bool
    split: str | None
    #: Seed the global generators with this plus each batch's position, so that draws do not depend on the worker.
    seed: int | None = None
    #: Refuse a row that would change the features.
    fixed: bool = False
    #: Positions count from the start of a batch, because nothing says where in the source it lies.
    in_batch: bool = False

    @property
    def has_function(self) -> bool:
        return self.call.function is not None

    def private(self) -> "Step":
        return replace(self, call=self.call.private())

    def run(self, table: pa.Table, positions: np.ndarray, target: Target) -> Iterator[Chunk]:
        """Process one batch. `positions` are its rows' indices in the source, and `target` is the layout so far."""
        if self.has_function or len(table) == 1 or table.nbytes <= _SOURCE_BYTES:
            outcome = self._try(table, positions, target)
            if isinstance(outcome, Chunk):
                yield outcome
                return
            if self.has_function or len(table) == 1:
                yield self._without_bad_rows(table, positions, target, outcome)
                return
        yield from self.run_all(table, positions, target, (len(table) + 1) // 2)

    def run_all(self, table: pa.Table, positions: np.ndarray, target: Target, batch_size: int) -> Iterator[Chunk]:
        """Process any number of rows, a batch at a time."""
        for start in range(0, len(table), batch_size):
            span = slice(start, start + batch_size)
            for chunk in self.run(table[span], positions[span], target):
                target = chunk.target
                yield chunk

    def where(self, positions: np.ndarray | list[int]) -> str:
        rows = f"Row {positions[0]}" if len(positions) == 1 else f"Rows {positions[0]} to {positions[-1]}"
        rows += " of this batch (pass with_indices=True for its index)" * self.in_batch
        return rows if self.split is None else f"{rows} of split {self.split!r}"

    def refusal(self, positions: np.ndarray | list[int], reason: str) -> ProcFeaturesError:
        mend = "Mend the function or the row" if self.has_function else "Mend or remove the row"
        advice = f'{mend}, or pass on_error="skip".' if len(positions) == 1 else "No row fails alone."
        return ProcFeaturesError(f"{self.where(positions)}, {reason.rstrip('.')}. {advice}")

    def _try(self, table: pa.Table, positions: np.ndarray, target: Target) -> Chunk | Exception:
        if self.seed is not None:
            seed_all(self.seed + int(positions[0]))
        try:
            with one_torch_thread():
                outputs = self.call(table)
        except Exception as error:
            if isinstance(error, Misfit) or is_row_fault(error):
                return error
            raise
        try:
            return self._fit(outputs, table, positions, target)
        except Misfit as error:
            return error

    def _without_bad_rows(self, table: pa.Table, positions: np.ndarray, target: Target, error: Exception) -> Chunk:
        """The rest of a batch that failed, as one batch, so that a function sees what it would have seen."""
        skipped = tuple(self._bad_rows(table, positions, target, error))
        good = np.flatnonzero(~np.isin(positions, [position for position, _ in skipped]))
        if not good.size:
            return Chunk(None, target, len(table), skipped)
        outcome = self._try(table.take(good), positions[good], target)
        if isinstance(outcome, Exception):
            raise self._failure(positions, outcome) from outcome
        return replace(outcome, consumed=len(table), skipped=skipped)

    def _bad_rows(
        self, table: pa.Table, positions: np.ndarray, target: Target, error: Exception
    ) -> Iterator[tuple[int, str]]:
        if len(table) == 1 and self.skip and not isinstance(error, Misfit):
            yield int(positions[0]), self._reason(error)
            return
        halves = _halves(len(table)) if len(table) > 1 and not isinstance(error, _Misaligned) else ()
        failed = False
        for half in halves:
            outcome = self._try(table[half], positions[half], target)
            if isinstance(outcome, Chunk):
                target = outcome.target  # so that a row is found which fits alone, but not beside these
            else:
                failed = True
                yield from self._bad_rows(table[half], positions[half], target, outcome)
        if not failed:
            raise self._failure(positions, error) from error

    def _reason(self, error: Exception) -> str:
        column = getattr(error, "column", None)
        if column is None and self.has_function:
            return f"the function failed: {cause(error)}"
        columns = [column] if column else self.call.inputs.columns
        return f"column {' and '.join(map(repr, columns))}: {cause(error)}"

    def _failure(self, positions: np.ndarray, error: Exception) -> ProcFeaturesError:
        if isinstance(error, Misfit):
            return ProcFeaturesError(f"{self.where(positions)}: {str(error).rstrip('.')}.")
        return self.refusal(positions, self._reason(error))

    def _fit(self, outputs: Outputs, table: pa.Table, positions: np.ndarray, target: Target) -> Chunk:
        columns, origins = dict(outputs.columns), outputs.origins
        dropped = (outputs.read if self.remove_columns is None else set(self.remove_columns)) - outputs.returned
        kept = [name for name in table.column_names if name not in dropped and name not in columns]
        if origins is not None:
            if origins.ndim != 1 or (origins.size and not 0 <= origins.min() <= origins.max() < len(table)):
                raise _Misaligned(f"{ORIGINS} must hold indices into the batch of {len(table)} rows")
            columns[ORIGINS] = pa.array(positions[origins]), Axis(1, "int64")
        counts = {name: len(array) for name, (array, _) in columns.items()}
        rows = next(iter(counts.values()), len(table))
        if len(set(counts.values())) > 1:
            raise _Misaligned(
                f"the function returned columns of unequal length, {counts}. Return one item for each output row"
            )
        if origins is None and rows != len(table) and kept:
            raise _Misaligned(
                f"the function made {rows} rows of {len(table)}, so the columns {kept} no longer line up. Pass "
                f"remove_columns={table.column_names}, or return {ORIGINS!r} with each row's index in the batch"
            )
        arrays = {name: table[name] if origins is None else table[name].take(origins) for name in kept}
        arrays.update({name: array for name, (array, _) in columns.items()})
        specs = {name: target.policy.stored(name, spec) for name, (_, spec) in columns.items()}
        result, widened = target.fit(arrays, Layout(specs, frozenset(kept), frozenset(dropped - set(columns))), rows)
        if self.fixed and widened is not target and widened.features != target.features:
            raise unplanned(target, widened, specs)
        return Chunk(result, widened, len(table))


def concatenated(chunks: Iterable[Chunk], target: Target) -> pa.Table:
    """The rows of chunks that all have the features of `target`."""
    return pa.concat_tables([chunk.table for chunk in chunks if chunk.table] or [target.schema.empty_table()])


class _Misaligned(Misfit):
    """A fault of a whole batch, which no search for a bad row would explain."""


def _halves(rows: int) -> tuple[slice, ...]:
    return slice(0, rows // 2), slice(rows // 2, rows)


def unplanned(target: Target, widened: Target, specs: Mapping[str, Spec]) -> Misfit:
    planned, needed = target.features, widened.features
    name = next(name for name in {**planned, **needed} if planned.get(name) != needed.get(name))
    expected = describe(spec_of(planned[name])) if name in planned else "absent"
    return Misfit(
        f"column {name!r} was planned as {expected}, and this row is {describe(row_spec(specs.get(name)))}. Only "
        "map_with_processor on a stored Dataset can widen its features as it goes. Use that, or have every row "
        "resized or padded to one shape"
    )
