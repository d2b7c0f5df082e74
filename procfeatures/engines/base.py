"""What an engine is, and what it may ask of the work that it runs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from procfeatures.errors import ProcFeaturesError

Ranges = Sequence[tuple[int, int]]
#: Is told how many of a load's rows are done.
Progress = Callable[[int], None]

_SHARD_BYTES = 1 << 30
#: A worker commits what it has this often, which bounds what a kill can lose.
COMMIT_SECONDS = 30.0


class Rows(Protocol):
    """Rows that any worker can process. It can be pickled."""

    def attempt(self, start: int, stop: int) -> None:
        """Process a range of rows and write nothing, to see whether the worker lives."""


class Work(Rows, Protocol):
    """Rows that can be written a range at a time, in any order."""

    @property
    def folder(self) -> Path:
        """Where they are written. An engine may leave files named `*.partial` there."""

    def write(self, start: int, stop: int, carry_on: Callable[[int], bool]) -> None:
        """Write a range of rows. `carry_on(rows done)` is asked after each batch."""

    def for_another_thread(self) -> "Work":
        """The same work, safe to run beside this."""

    def source_files(self) -> list[str]:
        """Some of the files that a worker must be able to read."""


@dataclass(frozen=True)
class Load:
    """The rows that are still to be written, and what they are expected to cost."""

    gaps: Ranges
    batch_size: int
    row_bytes: float
    #: The time that they would take on one thread.
    seconds: float
    #: How many threads are safe and worth starting, however many cores there are.
    threads: int
    #: Whether it may run in processes that the user did not ask for. A user's own code may not survive a fork.
    may_fork: bool


class Engine(Protocol):
    @property
    def is_isolated(self) -> bool:
        """Whether its workers are sure to be other processes."""

    def run(self, work: Work, load: Load, progress: Progress) -> None:
        """Have every gap written, or raise."""

    def survives(self, work: Rows, start: int, stop: int) -> bool:
        """Whether a worker lives through an attempt at these rows."""


class WorkerDied(ProcFeaturesError):
    def __init__(self, message: str, suspects: Ranges) -> None:
        super().__init__(message)
        #: The rows that were being worked on.
        self.suspects = suspects


def fatal_rows(engine: Engine, work: Rows, suspects: Ranges) -> list[int]:
    """The rows on which a worker dies even alone."""
    failing = [(start, stop) for start, stop in suspects if start < stop and not engine.survives(work, start, stop)]
    if not failing or not engine.survives(work, 0, 0):  # It dies whatever it is given.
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
