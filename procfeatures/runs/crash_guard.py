"""The probe runs in the caller's process. Where the user asked for workers, one of those tries its rows first."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from procfeatures.compat.library_settings import LibrarySettings
from procfeatures.engines.base import Engine, fatal_rows
from procfeatures.planning.probe import sample
from procfeatures.sources import arrow_rows
from procfeatures.transform.pipeline import Pipeline


def guarded(pipeline: Pipeline, engine: Engine) -> Pipeline:
    """The pipeline, knowing which of a brief probe's rows would crash it. A tokenizer is not worth a worker's start."""
    if not engine.is_isolated or pipeline.transform.vectorised:
        return pipeline
    positions = np.array([row for _, rows in sample(pipeline, brief=True)[0] for row in rows], np.int64)
    found = fatal_rows(engine, _Rows(pipeline, positions, LibrarySettings.current()), [(0, len(positions))])
    return replace(pipeline, fatal=frozenset(positions[found].tolist()))


@dataclass(frozen=True)
class _Rows:
    pipeline: Pipeline
    positions: np.ndarray
    settings: LibrarySettings

    def attempt(self, start: int, stop: int) -> None:
        positions = self.positions[start:stop]
        with self.settings.applied():
            self.pipeline.attempt(arrow_rows(self.pipeline.source)[positions.tolist()], positions)
