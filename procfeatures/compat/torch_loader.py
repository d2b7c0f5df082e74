"""Finding the `DataLoader` that is fetching rows, and which pass over it this is. It tells a dataset neither."""

import inspect
import multiprocessing
import os
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

from torch.utils.data import ChainDataset, ConcatDataset, Subset, get_worker_info


class Fetch(NamedTuple):
    #: The datasets whose rows reach the collator as they are.
    datasets: list[object]
    #: The function or class that defines what the collator does.
    collator: Any


def current_pass() -> list[int] | None:
    """In a `DataLoader`'s worker: its parent, and a number that only the workers which started with it share."""
    worker = get_worker_info()
    # `multiprocessing` numbers a parent's children as it makes them. The workers' seeds may be the same in each epoch.
    numbers = multiprocessing.current_process()._identity
    return None if worker is None or not numbers else [os.getppid(), numbers[-1] - worker.id]


def current_fetch() -> Fetch | None:
    """The batch that is being fetched in this thread, if any. We search the call stack for it."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == "fetch" and frame.f_globals.get("__name__") == "torch.utils.data._utils.fetch":
            fetcher = frame.f_locals["self"]
            if not fetcher.auto_collation:
                return None
            return Fetch(list(_datasets_in(fetcher.dataset)), _definition(fetcher.collate_fn))
        frame = frame.f_back
    return None


def _datasets_in(dataset: Any) -> Iterator[object]:
    if type(dataset) in (ChainDataset, ConcatDataset):
        for part in dataset.datasets:
            yield from _datasets_in(part)
    elif type(dataset) is Subset or type(dataset).__name__ == "IterableDatasetShard":  # accelerate's
        yield from _datasets_in(dataset.dataset)
    else:
        yield dataset


def _definition(collator: Any) -> object:
    if isinstance(collator, partial):
        return _definition(collator.func)
    if type(collator).__name__ == "RemoveColumnsCollator":  # Trainer's, for a stream
        return _definition(collator.data_collator)
    if inspect.isroutine(collator):
        return collator
    return next(kind for kind in type(collator).__mro__ if vars(kind).keys() & {"__call__", "torch_call"})
