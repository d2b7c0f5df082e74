"""Refuses the stock collators that would let a pack's documents attend to each other, or drop a row's media.

A user's own collator may call a stock one. So a `DataLoader` also gets one extra entry in each row of a pack, which
raises when it is turned into a tensor. `Collator` and TRL's collator do not read it.
"""

from collections.abc import Collection, Sequence
from typing import NoReturn

from procfeatures.columns.roles import DOCUMENT_LENGTHS, media_in
from procfeatures.compat.torch_loader import current_fetch
from procfeatures.errors import ProcFeaturesError

#: transformers' padding collators replace our message with one that quotes this key.
GUARD_KEY = "packs need procfeatures.Collator"

_USE_OURS = "Pass Collator(dataset, processor, model=model) as a trainer's data_collator or a DataLoader's collate_fn."
_MIXES_DOCUMENTS = (
    f"These rows are packs, and this collator would let their documents attend to each other. {_USE_OURS}"
)


def are_packs(columns: Collection[str]) -> bool:
    return "position_ids" in columns and DOCUMENT_LENGTHS in columns


def has_tokens_and_media(columns: Collection[str]) -> bool:
    return "input_ids" in columns and bool(media_in(columns))


def check_collator() -> None:
    """Check the collator of the `DataLoader` that is reading, if any, against the columns that will reach it."""
    if (fetch := current_fetch()) is None:
        return
    name = fetch.collator.__name__
    library = str(fetch.collator.__module__).partition(".")[0]
    for dataset in fetch.datasets:
        columns = getattr(getattr(dataset, "info", None), "features", None) or {}
        if library in ("torch", "transformers") and (getattr(dataset, "holds_packs", False) or are_packs(columns)):
            raise ProcFeaturesError(_MIXES_DOCUMENTS)
        if (library == "trl" or name == "DataCollatorWithFlattening") and has_tokens_and_media(columns):
            raise ProcFeaturesError(
                f"{name} would drop column {media_in(columns)[0]!r}, and keep the tokens that stand for it. {_USE_OURS}"
            )


class Guard(Sequence):
    def __len__(self) -> NoReturn:
        raise ProcFeaturesError(f"{_MIXES_DOCUMENTS} A collator of your own must leave out the entry {GUARD_KEY!r}.")

    def __getitem__(self, index: object) -> NoReturn:
        self.__len__()
