"""The probe runs in the caller's process. Where the user asked for workers, one of those tries its rows first."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import torch

from procfeatures.compat.state import autocasts, under_autocasts
from procfeatures.engines.base import Engine, fatal_rows
from procfeatures.planning.sampling import sample
from procfeatures.transform.pipeline import Pipeline


def guarded(pipeline: Pipeline, engine: Engine) -> Pipeline:
    """The pipeline, knowing which of a brief probe's rows would crash it. A tokenizer is not worth a worker's start."""
    if not engine.is_isolated or pipeline.transform.vectorised:
        return pipeline
    batches = list(sample(pipeline, brief=True)[0])
    if not batches:
        return pipeline
    tables, positions = zip(*batches, strict=True)
    # `take` copies the rows, where a slice would be pickled with all of its buffer.
    table = pa.concat_tables(each.take(np.arange(len(each))) for each in tables)
    rows = _Rows(pipeline, table, np.concatenate(positions), autocasts())
    found = fatal_rows(engine, rows, [(0, len(rows.positions))])
    return replace(pipeline, fatal=frozenset(rows.positions[found].tolist()))


@dataclass(frozen=True)
class _Rows:
    pipeline: Pipeline
    table: pa.Table
    positions: np.ndarray
    autocasts: Mapping[str, torch.dtype]

    def attempt(self, start: int, stop: int) -> None:
        with under_autocasts(self.autocasts):
            self.pipeline.attempt(self.table[start:stop], self.positions[start:stop])
