"""`UserCode`: wraps a user's function or transform, and tracks its state, random generators and side effects."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property

import torch.utils.data

from procfeatures.compat.global_state import reseed
from procfeatures.hashing.function_state import HeldState
from procfeatures.hashing.objects import Captured, captured_by
from procfeatures.hashing.opened_files import Opened, files_opened
from procfeatures.sources import Split

REMEMBERS = (
    "The function remembers earlier batches: given the same rows in another order, it returned something else. Batches "
    "are probed, resumed and spread over workers in any order, so the result would be wrong. Do that part, such as "
    "numbering rows or classes or removing duplicates, with Dataset.map, filter or a cast to ClassLabel first."
)

_BATCHES_PER_HOLDER = 3


@dataclass
class Effects:
    """The side effects of a function: the files that it opened, and the changes to its state."""

    opened: Opened = field(default_factory=Opened)
    #: For each split and each object in the function's state: the first row of the first few batches that changed it.
    changes: dict[Split, dict[int, list[int]]] = field(default_factory=dict)


class UserCode:
    """All splits and threads share one instance, so that the function is inspected only once in each process."""

    def __init__(self, function: Callable | None) -> None:
        self.function = function
        self.effects = Effects()
        self._state: HeldState | None = None
        self._worker_seed: int | None = None

    def __getstate__(self) -> dict[str, object]:
        """Leave out what was found by inspecting the function. Each process inspects it again."""
        return vars(UserCode(self.function)) | {"effects": self.effects}

    def __deepcopy__(self, memo: dict) -> UserCode:
        return self

    @cached_property
    def captured(self) -> Captured:
        return Captured() if self.function is None else captured_by(self.function)

    def run(self, *arguments: object) -> object:
        assert self.function is not None
        self.follow_worker()
        return self.function(*arguments)

    @contextmanager
    def watching(self, processor: object, split: Split, row: int) -> Iterator[None]:
        """Record in `effects` what the function does inside this context, for the batch that starts at `row`."""
        if self.function is None:
            yield
            return
        state = self._held_state(processor) if self._state is None else self._state
        try:
            with files_opened(self.effects.opened):
                yield
        finally:
            changed = state.changes()
            for holder in changed:
                rows = self.effects.changes.setdefault(split, {}).setdefault(holder, [])
                if len(rows) < _BATCHES_PER_HOLDER and row not in rows:
                    rows.append(row)
            if self._state is None:
                # A first call often loads a model or a table, which then belongs to the state that `rewound` restores.
                self._state = self._held_state(processor) if changed else state

    def _held_state(self, processor: object) -> HeldState:
        # A tokenizer notes which warnings it has given. That affects no output, so it needs no batches to be repeated.
        return HeldState(self.function, vars(processor), unwatched=vars(processor).get("deprecation_warnings"))

    def rewound(self) -> AbstractContextManager[None]:
        """A context in which the function's state is what it was after its first call."""
        return nullcontext() if self._state is None else self._state.rewound()

    def has_changed(self) -> bool:
        """Whether the function's state has changed since `captured` was first read."""
        return self.function is not None and captured_by(self.function).digest != self.captured.digest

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
