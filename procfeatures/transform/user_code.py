"""A user's function or transform, with what it holds."""

from __future__ import annotations

from collections.abc import Callable, Collection
from functools import cached_property
from pathlib import Path

import torch.utils.data

from procfeatures.compat.state import reseed
from procfeatures.hashing.digest import Captured, captured_by
from procfeatures.hashing.files import stamp
from procfeatures.hashing.opened import Opened, files_opened, is_data


class UserCode:
    """All splits and threads share one, so that it is walked once in a process."""

    def __init__(self, function: Callable | None) -> None:
        self.function = function
        self._worker_seed: int | None = None
        # The files that its first call read and that are not named after a row. It may have kept what they hold.
        self._loaded: dict[str, int] | None = None

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "captured"}

    def __deepcopy__(self, memo: dict) -> UserCode:
        return self

    @cached_property
    def captured(self) -> Captured:
        return Captured() if self.function is None else captured_by(self.function)

    def run(self, *arguments: object, names: Callable[[], Collection[str]]) -> tuple[object, Opened]:
        """Its result, and the files behind that. `names` gives the values of the rows that it read."""
        assert self.function is not None
        self.follow_worker()
        if self._loaded is not None:
            with files_opened() as opened:
                result = self.function(*arguments)
        else:
            with files_opened() as opened:
                # It may read the files that it holds the names of out of our sight.
                opened.read.update({path: stamp(path) for path in self.captured.files if is_data(path)})
                result = self.function(*arguments)
            own = set(names()) if opened.read else set()
            self._loaded = {path: known for path, known in opened.read.items() if Path(path).stem not in own}
        for path in opened.written:
            self._loaded.pop(path, None)
        read = {path: known for path, known in {**self._loaded, **opened.read}.items() if path not in opened.written}
        return result, Opened(read, opened.written)

    def has_changed(self) -> bool:
        """Whether it holds other things now than when `captured` was first asked for."""
        return self.function is not None and captured_by(self.function).digest != self.captured.digest

    def seed(self, seed: int) -> None:
        for number, generator in enumerate(self.captured.generators):
            reseed(generator, hash((seed, number)) % 2**63)

    def follow_worker(self) -> None:
        """A `DataLoader` seeds the global generators. Those of a function would repeat in every worker and epoch."""
        worker = torch.utils.data.get_worker_info()
        if worker and worker.seed != self._worker_seed:
            self._worker_seed = worker.seed
            self.seed(worker.seed)
