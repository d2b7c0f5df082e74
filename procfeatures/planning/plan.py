"""`Plan`: the features, sizes and times that the probe found. It can be printed, or passed to `Dataset.map`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from datasets import Features

from procfeatures.columns.compact import expanded, is_compact
from procfeatures.columns.features import leaves
from procfeatures.columns.read_dtypes import casts_in
from procfeatures.columns.roles import ORIGINS
from procfeatures.compat import hf_dataset
from procfeatures.engines import machine
from procfeatures.errors import ProcFeaturesError, size_text
from procfeatures.planning import plan_table
from procfeatures.sources import encode_rows
from procfeatures.transform.pipeline import Pipeline, concatenated

RANDOM = "The outputs are random, so a stored map freezes one draw for every epoch. Pass lazy=True for fresh draws."

_WORTH_COMPACTING = 1e9  # bytes
_WORTH_PROCESSES = 10  # seconds


@dataclass(frozen=True, repr=False, eq=False)
class Plan:
    """What processing will produce. `infer_features` makes one. Sizes and times are for one source row."""

    #: The pipeline that was probed, with the schema and the batch size that the probe found.
    pipeline: Pipeline
    #: The length of the source. None for a stream.
    source_rows: int | None
    #: How many source rows were probed, and how many output rows they gave.
    rows: int
    made: int
    column_bytes: Mapping[str, float]
    #: The mean size of a row without the largest quarter of the probed rows, so that one huge row does not skew it.
    modest_bytes: float
    seconds: float
    #: Whether the global random generators were used, and whether the same rows gave different outputs in two runs.
    draws: bool
    random: bool
    #: The bytes that `compact=True` would save.
    savable_bytes: float
    #: How many source rows are augmented, so that their outputs are never stored, and the plan's notes about them.
    unstored_rows: int = 0
    more_notes: tuple[str, ...] = ()
    #: The columns and fields of the source that make no difference to the outputs, and are not labels.
    unused: list[str] = field(default_factory=list)

    # Tells `ProcessedDataset.map` to leave the batch unconverted.
    reads_arrow = True

    @property
    def features(self) -> Features:
        return self.pipeline.schema.features.copy()

    @property
    def casts(self) -> dict[str, str]:
        """The read dtype of each column that has one."""
        return casts_in(expanded(self.pipeline.schema.features))

    @property
    def remove_columns(self) -> list[str]:
        """The source columns that are not passed through."""
        schema = self.pipeline.schema
        return [name for name in schema.source if name in schema.dropped or name not in schema.kept]

    @property
    def tokens(self) -> float:
        """How many token ids the probed rows gave. A list's offset takes four bytes."""
        ids = [(path, leaf) for path, leaf in leaves(self.pipeline.schema.features) if path.endswith("input_ids")]
        sizes = [(self.column_bytes.get(path, 0) * self.rows - 4 * self.made, leaf) for path, leaf in ids]
        return sum(max(size, 0) / np.dtype(leaf.dtype).itemsize for size, leaf in sizes)

    @property
    def row_bytes(self) -> float:
        return max(sum(self.column_bytes.values()), 1)

    def __call__(self, batch: Mapping[str, list] | pa.Table, indices: Sequence[int] | int | None = None) -> Any:
        """Process a batch of `Dataset.map`. A row that does not fit the plan's features is an error."""
        pipeline = replace(self.pipeline, in_batch=indices is None)
        schema = self.pipeline.schema
        arrow_table = hf_dataset.table_behind(batch)
        table = self._encode(batch) if arrow_table is None else arrow_table
        if indices is None and ORIGINS in schema.features:
            raise ProcFeaturesError(f"{ORIGINS} needs each row's index. Pass with_indices=True to map.")
        positions = np.arange(len(table)) if indices is None else np.atleast_1d(indices)
        result = concatenated(pipeline.run_all(table, positions, schema, pipeline.batch_size), schema)
        return result.to_pydict() if arrow_table is None else result

    def __getstate__(self) -> dict[str, object]:
        """Leave out the time, which differs from run to run: `Dataset.map` finds its cache by a hash of the plan."""
        return {**vars(self), "seconds": 0}

    def __repr__(self) -> str:
        return plan_table.as_text(self._report())

    def _repr_html_(self) -> str:
        return plan_table.as_html(self._report())

    def _encode(self, batch: Mapping[str, list]) -> pa.Table:
        if not all(isinstance(values, list) for values in batch.values()) or any(
            isinstance(value, (np.ndarray, torch.Tensor)) for values in batch.values() for value in values[:1]
        ):
            raise ProcFeaturesError(
                "A plan takes unformatted batches: call dataset.with_format(None).map(plan, batched=True, ...)."
            )
        rows = [dict(zip(batch, values, strict=True)) for values in zip(*batch.values(), strict=True)]
        return encode_rows(self.pipeline.schema.source, list(rows))

    def _report(self) -> plan_table.Report:
        schema = self.pipeline.schema
        count = 1 if self.source_rows is None else self.source_rows - self.unstored_rows
        sizes = {name: count * self.column_bytes.get(name, 0) for name in schema.features}
        return plan_table.Report(
            self.pipeline.transform.title(), plan_table.describe_columns(schema, sizes), self._notes(sizes)
        )

    def _notes(self, sizes: Mapping[str, float]) -> list[str]:
        schema = self.pipeline.schema
        total = size_text(sum(sizes.values()))
        count = self.source_rows
        if count is None:
            notes = [f"About {total} a row, judged from the first {self.rows:,}."]
        elif count := count - self.unstored_rows:
            notes = [f"About {total} on disk for {count:,} rows, judged from {min(self.rows, count):,} of them."]
        else:
            notes = []
        notes += self.more_notes
        if dropped := [name for name in schema.source if name not in schema.features]:
            notes.append(f"Dropped: {', '.join(dropped)}.")
        if self.unused:
            notes.append(f"Unused: {', '.join(self.unused)}.")
        if count is not None and (saved := count * self.savable_bytes) > _WORTH_COMPACTING:
            notes.append(f"compact=True would store the same values in about {size_text(saved)} less.")
        if schema.compact and not any(map(is_compact, schema.features.values())) and not schema.narrowed:
            notes.append("compact=True saves nothing here: it found no padded floats, masks or 8-bit images.")
        if count is not None and self.pipeline.transform.code.function is not None:
            notes += _num_proc_notes(count * self.seconds)
        if count is not None and self.random:
            notes.append(RANDOM)
        return [*notes, *self.pipeline.transform.notes()]


def _num_proc_notes(seconds: float) -> list[str]:
    cores = machine.cores()
    if cores == 1 or seconds < _WORTH_PROCESSES:
        return []
    return [
        f"A function runs in one thread, here for about {plan_table.time_text(seconds)}. "
        f"num_proc={cores} could bring that down to {plan_table.time_text(seconds / cores)}."
    ]
