"""Makes the stock collators fail on packs, whose documents they would let attend to each other.

A `DataLoader` gets one extra entry in each row of a pack. `Collator` and TRL's collator do not read it. The collators
of torch and transformers turn every entry into a tensor, and this one then raises.
"""

from collections.abc import Sequence
from typing import NoReturn

from procfeatures.errors import ProcFeaturesError

#: transformers' padding collators replace our message with one that quotes this key.
GUARD_KEY = "packs need procfeatures.Collator"


class Guard(Sequence):
    def __len__(self) -> NoReturn:
        raise ProcFeaturesError(
            "These rows are packs, and this collator would let their documents attend to each other. Pass "
            "data_collator=Collator(packs, processor, model=model) to Trainer, or the same as collate_fn to a "
            f"DataLoader. A collator of your own must leave out the entry {GUARD_KEY!r}."
        )

    def __getitem__(self, index: object) -> NoReturn:
        self.__len__()
