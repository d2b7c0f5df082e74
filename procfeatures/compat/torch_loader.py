"""Finding the `DataLoader` that is fetching rows. It does not tell a dataset, so we search the call stack."""

import inspect
from typing import NamedTuple


class Fetch(NamedTuple):
    dataset: object
    collator: object


def current_fetch() -> Fetch | None:
    """The dataset and collator of the batch being fetched, without the wrappers that libraries add."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == "fetch" and frame.f_globals.get("__name__") == "torch.utils.data._utils.fetch":
            fetcher = frame.f_locals["self"]
            dataset = fetcher.dataset
            while type(dataset).__name__ in ("Subset", "IterableDatasetShard"):
                dataset = dataset.dataset
            collator = fetcher.collate_fn
            if type(collator).__name__ == "RemoveColumnsCollator":
                collator = collator.data_collator
            return Fetch(dataset, collator) if fetcher.auto_collation else None
        frame = frame.f_back
    return None
