"""Guards for TRL's trainers, which expect rows of Python lists and drop the columns that they do not know."""

import warnings
from collections.abc import Collection

from procfeatures.columns.roles import media_in
from procfeatures.errors import ProcFeaturesError

KEEP_MEDIA = (
    "Give SFTTrainer data_collator=Collator(...), and SFTConfig remove_unused_columns=False and "
    'dataset_kwargs={"skip_prepare_dataset": True}.'
)


def wants_lists(function: object, columns: Collection[str]) -> bool:
    """Whether a function given to `map` is TRL's. TRL concatenates ids with `+`, which on tensors would add them."""
    if not str(getattr(function, "__module__", "")).startswith("trl."):
        return False
    if "input_ids" in columns and (media := media_in(columns)):
        raise ProcFeaturesError(f"TRL would prepare these rows as text, and drop column {media[0]!r}. {KEEP_MEDIA}")
    return True


def check_does_not_pack(function: object) -> None:
    """Refuse TRL's packing of packs, which would treat each as one document."""
    name = f"{getattr(function, '__module__', '')}.{getattr(function, '__name__', '')}"
    if name.startswith("trl.data_utils._pack"):
        raise ProcFeaturesError("These rows are packs already, and TRL would merge their documents. Set packing=False.")


def warn_of_lost_media(before: Collection[str], after: Collection[str]) -> None:
    if {"input_ids", "labels"} <= set(after) and media_in(before) and not media_in(after):
        warnings.warn(
            f"Column {media_in(before)[0]!r} was removed, and the tokens that may stand for it stay. If a trainer did "
            f"that: {KEEP_MEDIA}",
            stacklevel=3,
        )
