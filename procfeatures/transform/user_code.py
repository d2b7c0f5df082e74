"""`UserCode`: wraps a user's function or transform, and tracks its random generators and side effects."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from weakref import WeakValueDictionary

import torch.utils.data

from procfeatures.compat.global_state import reseed
from procfeatures.hashing.objects import Captured, captured_by
from procfeatures.hashing.opened_files import Opened, files_opened
from procfeatures.sources import Split
from procfeatures.transform.state.added_entries import AddedEntries
from procfeatures.transform.state.change_history import ChangeHistory
from procfeatures.transform.state.first_batches import FirstBatches
from procfeatures.transform.state.held_tables import HeldTables
from procfeatures.transform.state.turns import Turns

_DO_IT_FIRST = (
    "Batches are probed, resumed and spread over workers in any order, so the result would be wrong. Do that part, "
    "such as numbering rows or classes or removing duplicates, with Dataset.map, filter or a cast to ClassLabel first."
)
REMEMBERS = (
    "The function remembers earlier batches: given the same rows in another order, it returned something else. "
    + _DO_IT_FIRST
)
WORKERS_DISAGREE = (
    "The function remembers earlier batches: given the same rows and seed, two workers returned different values of "
    "{!r}. " + _DO_IT_FIRST
)

TRUSTS_ITS_SET_UP = (
    "The function changes the processor only in some calls, and remembers by itself that it has. Each run, pass and "
    "thread has its own copy of the processor, so later rows would be made without that change. Make it before "
    "map_with_processor, or in every call, or whenever the processor's own attribute shows that it is missing."
)

_BATCHES_PER_HOLDER = 3
_MOST_SECONDS_TO_INSPECT = 1.0
# By the ids of the process and the function.
_TURNS: WeakValueDictionary[tuple[int, int], Turns] = WeakValueDictionary()


@dataclass
class Effects:
    """The side effects of a function: the files that it opened, and the changes to its state."""

    opened: Opened = field(default_factory=Opened)
    #: For each split and each object in the function's state: the first row of the first few batches that changed it.
    changes: dict[Split, dict[int, list[int]]] = field(default_factory=dict)

    def add_changes(self, holders: Iterable[int], split: Split, row: int) -> None:
        for holder in holders:
            rows = self.changes.setdefault(split, {}).setdefault(holder, [])
            if len(rows) < _BATCHES_PER_HOLDER and row not in rows:
                rows.append(row)


class UserCode:
    """All splits and threads share one instance, so that the function is inspected only once in each process."""

    def __init__(self, function: Callable | None) -> None:
        self.function = function
        self.given_at = time.time()
        self.effects = Effects()
        self.added_entries = AddedEntries()
        self.first_batches = FirstBatches()
        self.tables = HeldTables()
        #: Whether making `captured` took so long that the checks should not hash the function again.
        self.is_slow_to_inspect = False
        self._worker_seed: int | None = None
        self._turns: dict[int, Turns] = {}

    def __getstate__(self) -> dict[str, object]:
        """Leave out what was found by inspecting the function. Each process inspects it again."""
        return vars(UserCode(self.function)) | {"given_at": self.given_at, "effects": self.effects}

    def __deepcopy__(self, memo: dict) -> UserCode:
        return self

    @cached_property
    def captured(self) -> Captured:
        started = time.monotonic()
        captured = Captured() if self.function is None else captured_by(self.function)
        self.is_slow_to_inspect = time.monotonic() - started > _MOST_SECONDS_TO_INSPECT
        return captured

    @cached_property
    def history(self) -> ChangeHistory:
        return ChangeHistory(self.captured.strings)

    def run(self, *arguments: object) -> object:
        assert self.function is not None
        self.follow_worker()
        return self.function(*arguments)

    def turns(self) -> Turns:
        """All runs of the function in a process share these. A forked process must not wait for its parent."""
        process = os.getpid()
        if process not in self._turns:
            self._turns.setdefault(process, _TURNS.setdefault((process, id(self.function)), Turns()))
        return self._turns[process]

    def noting_files(self) -> AbstractContextManager[None]:
        """Record in `effects` the files that the function opens inside this context."""
        return nullcontext() if self.function is None else files_opened(self.effects.opened)

    def seed(self, seed: int) -> None:
        for number, generator in enumerate(self.captured.generators):
            reseed(generator, hash((seed, number)) % 2**63)

    def follow_worker(self) -> None:
        """Reseed the function's own generators in a `DataLoader` worker.

        A `DataLoader` seeds only the global generators, so the function's would repeat in every worker and epoch.
        """
        worker = torch.utils.data.get_worker_info()
        if worker and worker.seed != self._worker_seed:
            self._worker_seed = worker.seed
            self.seed(worker.seed)
