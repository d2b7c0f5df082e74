"""Finding the `DataLoader` that is fetching rows. It does not tell a dataset, so we search the call stack."""

import inspect
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

from torch.utils.data import ChainDataset, ConcatDataset, Subset


class Fetch(NamedTuple):
    #: The datasets whose rows reach the collator as they are.
    datasets: list[object]
    #: The function or class that defines what the collator does.
    collator: Any


def current_fetch() -> Fetch | None:
    """The batch that is being fetched in this thread, if any."""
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
