"""The interfaces of an engine and of the work that it runs, and helpers for splitting and testing ranges of rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from procfeatures.errors import ProcFeaturesError

Ranges = Sequence[tuple[int, int]]
#: A callback that is given the number of a load's rows that are done.
Progress = Callable[[int], None]

_SHARD_BYTES = 1 << 30
#: A worker commits its finished rows this often, which limits how much work is lost if it is killed.
COMMIT_SECONDS = 30.0


class Rows(Protocol):
    """Rows that any worker can process. Implementations must be picklable."""

    def attempt(self, start: int, stop: int) -> None:
        """Process a range of rows and write nothing, to see whether the worker survives."""


class Work(Rows, Protocol):
    """Rows that can be written a range at a time, in any order."""

    @property
    def folder(self) -> Path:
        """The folder that the rows are written to. An engine may leave files named `*.partial` there."""

    def write(self, start: int, stop: int, carry_on: Callable[[int], bool]) -> None:
        """Write a range of rows. After each batch it calls `carry_on(rows done)`, and stops if that is False."""

    def for_another_thread(self) -> "Work":
        """The same work, in a form that another thread can safely run at the same time."""

    def source_files(self) -> list[str]:
        """Some of the files that a worker must be able to read."""


@dataclass(frozen=True)
class Load:
    """The rows that are still to be written, and what they are expected to cost."""

    gaps: Ranges
    batch_size: int
    row_bytes: float
    #: The estimated time to process the rows on one thread.
    seconds: float
    #: How many threads are safe and worth starting, however many cores there are.
    threads: int
    #: Whether the engine may start processes that the user did not ask for. A user's own code may not survive a fork.
    may_fork: bool


class Engine(Protocol):
    @property
    def is_isolated(self) -> bool:
        """Whether its workers are sure to be other processes."""

    def run(self, work: Work, load: Load, progress: Progress) -> None:
        """Write every gap of the load, or raise."""

    def survives(self, work: Rows, start: int, stop: int) -> bool:
        """Whether a worker can process these rows without crashing."""


class WorkerDied(ProcFeaturesError):
    def __init__(self, message: str, suspects: Ranges) -> None:
        super().__init__(message)
        #: The rows that were being worked on.
        self.suspects = suspects


def fatal_rows(engine: Engine, work: Rows, suspects: Ranges) -> list[int]:
    """The rows that crash a worker even when processed alone, found by bisecting `suspects`."""
    failing = [(start, stop) for start, stop in suspects if start < stop and not engine.survives(work, start, stop)]
    if not failing or not engine.survives(work, 0, 0):  # A crash on an empty range is no row's fault.
        return []
    found = []
    while failing:
        start, stop = failing.pop()
        if stop - start == 1:
            found.append(start)
            continue
        halves = (start, (start + stop) // 2), ((start + stop) // 2, stop)
        failing += [half for half in halves if not engine.survives(work, *half)]
    return found


def rows_in(ranges: Ranges) -> int:
    return sum(stop - start for start, stop in ranges)


def split_ranges(load: Load, pieces: int) -> list[tuple[int, int]]:
    """About `pieces` ranges of whole batches, or more if their files would be large."""
    rows = min(-(-rows_in(load.gaps) // pieces), _SHARD_BYTES / load.row_bytes)
    size = int(-(-max(rows, 1) // load.batch_size)) * load.batch_size
    return [(first, min(first + size, stop)) for start, stop in load.gaps for first in range(start, stop, size)]
