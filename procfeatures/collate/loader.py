"""`loader`: a `DataLoader` that copies each batch straight out of the stored buffers."""

from __future__ import annotations

from typing import Any

import torch.utils.data
from datasets import Dataset

from procfeatures.collate.cells import Cells
from procfeatures.collate.collator import Collator
from procfeatures.columns.roles import RoleKind
from procfeatures.compat.hf_processor import HFProcessor
from procfeatures.errors import ProcFeaturesError
from procfeatures.read.dataset import ProcessedDataset
from procfeatures.read.iterable_dataset import ProcessedStream
from procfeatures.read.sample import has_transform
from procfeatures.read.table import TableReader
from procfeatures.read.with_format import with_format
from procfeatures.sources import Source, splits_of


def loader(
    dataset: Source,
    processor: HFProcessor | None = None,
    *,
    batch_size: int | None = None,
    shuffle: bool = False,
    **dataloader_kwargs: Any,
) -> torch.utils.data.DataLoader:
    """A `DataLoader` on the fastest path. Its batches are those of `Collator(dataset, processor)`.

    Args:
        dataset: One split, processed or not. Its `with_transform` is applied.
        processor: Needed where rows are padded or concatenated, and not simply stacked.
        batch_size: The rows in a batch. Leave it out only to pass a `batch_sampler`.
        shuffle: Whether to shuffle in each epoch. Shuffle a stream with its own `shuffle` method.
        dataloader_kwargs: Passed on to `DataLoader`. `collate_fn` may be a `Collator` with other settings.

    Example:
        >>> from datasets import Dataset
        >>> from transformers import AutoTokenizer
        >>> from procfeatures import loader, map_with_processor
        >>> tokenizer = AutoTokenizer.from_pretrained("google-bert/bert-base-uncased")
        >>> dataset = map_with_processor(Dataset.from_dict({"text": ["Hello world", "Hi", "Good night"]}), tokenizer)
        >>> [batch["input_ids"].shape for batch in loader(dataset, tokenizer, batch_size=2)]
        [torch.Size([2, 4]), torch.Size([1, 4])]
    """
    if None not in splits_of(dataset):
        raise ProcFeaturesError(f"loader takes one split, such as dataset[{next(iter(dataset))!r}].")
    if (batch_size is None) == (dataloader_kwargs.get("batch_sampler") is None):
        raise ProcFeaturesError("loader takes either batch_size= or batch_sampler=. Pass one of them.")
    if batch_size is None and (shuffle or not isinstance(dataset, Dataset)):
        raise ProcFeaturesError("batch_sampler= picks rows by index, so it goes neither with shuffle= nor a stream.")
    if shuffle and not isinstance(dataset, Dataset):
        raise ProcFeaturesError("A stream cannot be shuffled by its loader. Call dataset.shuffle(seed=...) first.")
    reads_tensors = isinstance(dataset, ProcessedStream) or (isinstance(dataset, ProcessedDataset) and dataset.reader)
    if not reads_tensors and not has_transform(dataset):
        dataset = with_format(dataset)
    rows: Any = dataset
    collate = dataloader_kwargs.pop("collate_fn", None)
    if collate is None:
        collate = Collator(dataset, processor)
    if (
        type(collate) is Collator
        and not _needs_rows(collate)
        and isinstance(dataset, ProcessedDataset)
        and _has_views(dataset)
    ):
        rows = _Rows(dataset)
        collate = _Gather(collate)
    size = 1 if batch_size is None else batch_size  # `DataLoader`'s default, which a batch sampler needs
    return torch.utils.data.DataLoader(rows, size, shuffle, collate_fn=collate, **dataloader_kwargs)


def _needs_rows(collator: Collator) -> bool:
    """Whether a column is more than one array of numbers for each row."""
    return any(role.kind in (RoleKind.CLASS_NAMES, RoleKind.BY_DOCUMENT) for role in collator.roles.values())


def _has_views(dataset: ProcessedDataset) -> bool:
    form = dataset.tensor_format
    return isinstance(dataset.reader, TableReader) and form is not None and not form.kwargs


class _Rows(torch.utils.data.Dataset):
    """A dataset whose batches are views, which `_Gather` copies."""

    def __init__(self, dataset: ProcessedDataset) -> None:
        self.dataset = dataset

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> dict[str, object]:
        return self.dataset[index]

    def __getitems__(self, indices: list[int]) -> dict[str, Cells]:
        reader = self.dataset.reader
        cells = {}
        assert isinstance(reader, TableReader)
        for name, views in reader.views(indices).items():
            column = reader.columns[name]
            if column.numbers and not column.numbers.checked:
                cells[name] = Cells(views, column.numbers.dtype, column.numbers.read_as == "bfloat16")
            else:
                cells[name] = Cells.of([column.own(view) for view in views])
        return cells


class _Gather:
    def __init__(self, collator: Collator) -> None:
        self.collator = collator

    def __call__(self, batch: dict[str, Cells] | list[dict[str, object]]) -> dict[str, Any]:
        if not isinstance(batch, dict):
            return self.collator(batch)  # a wrapper around the dataset fetched single rows
        return self.collator.collate({name: cells for name, cells in batch.items() if self.collator.takes(name)})
