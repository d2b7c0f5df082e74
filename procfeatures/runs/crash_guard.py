"""Protecting the probe, which runs in the caller's process, from rows that crash a process.

If the user asked for worker processes, one of them tries the probe's rows first.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from procfeatures.compat.library_settings import LibrarySettings
from procfeatures.engines.base import Engine, fatal_rows
from procfeatures.planning.probe import sample
from procfeatures.sources import arrow_rows
from procfeatures.transform.pipeline import Pipeline


def guarded(pipeline: Pipeline, engine: Engine) -> Pipeline:
    """The pipeline, with `fatal` set to those rows of a brief probe that crash a worker.

    A call that only tokenizes is not checked, because that is not worth the cost of starting a worker.
    """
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
