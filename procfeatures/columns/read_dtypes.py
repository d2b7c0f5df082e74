"""Read dtypes: recording in a feature's `id` that a column is read in another dtype than it is stored in."""

import copy
from collections.abc import Mapping
from typing import Any, TypeVar

from datasets import Features

from procfeatures.columns.dtypes import NUMBERS, DTypeLike, dtype_name
from procfeatures.columns.features import Leaf, leaves, map_leaves
from procfeatures.columns.roles import dtypes_of
from procfeatures.errors import ProcFeaturesError

L = TypeVar("L", bound=Leaf)

# A read dtype is recorded as this prefix and the dtype's name, at the end of a leaf feature's `id`. This is part of the
# stored format.
_READ_DTYPE_PREFIX = "procfeatures:"

#: The id of a `labels` column from a call that padded to `max_length`. It suggests that the labels are text tokens.
PADDED = "procfeatures-padded"


def id_of(leaf: Leaf) -> str:
    return "" if leaf.id is None else leaf.id


def read_dtype(leaf: Leaf) -> str:
    """The dtype a leaf is read in."""
    _, found, dtype = id_of(leaf).rpartition(_READ_DTYPE_PREFIX)
    return dtype if found and dtype in NUMBERS else leaf.dtype


def with_read_dtype(leaf: L, dtype: str | None) -> L:
    """A copy of `leaf` that is read as `dtype`, or as stored for None. The user's own id is kept as a prefix."""
    leaf = copy.copy(leaf)
    name = id_of(leaf).partition(_READ_DTYPE_PREFIX)[0]
    if dtype is not None and dtype != leaf.dtype:
        name += _READ_DTYPE_PREFIX + dtype
    leaf.id = name or None
    return leaf


def casts_in(features: Features) -> dict[str, str]:
    """The read dtype of each leaf that is not read in its stored dtype, by the leaf's path."""
    return {path: read_dtype(leaf) for path, leaf in leaves(features) if read_dtype(leaf) != leaf.dtype}


def with_read_dtypes(features: Features, casts: Mapping[str, str | None]) -> Features:
    """Set each leaf's read dtype from `casts`. Other leaves keep the one they have, or else get their role's."""

    def update(path: str, leaf: Leaf) -> Leaf:
        if path in casts:
            return with_read_dtype(leaf, casts[path])
        if read_dtype(leaf) != leaf.dtype:
            return leaf
        return with_read_dtype(leaf, dtypes_of(path, leaf.dtype).read)

    return map_leaves(features, update)


def with_read_dtypes_if_changed(features: Features, before: Features) -> Features:
    """Set the read dtypes of new and changed columns. The others stay as they are, even if a cast was removed."""
    changed = Features({name: feature for name, feature in features.items() if feature != before.get(name)})
    return Features({**features, **with_read_dtypes(changed, {})})


def parse_dtypes(option: str, given: Mapping[str, DTypeLike | None] | None) -> dict[str, Any]:
    """Check the values of `dtypes=` or `casts=`, and spell them as names. Only a cast may be None."""
    if given is None:
        return {}
    if not isinstance(given, Mapping):
        raise ProcFeaturesError(f'{option}= takes a dtype for each column, as in {option}={{"x": "float16"}}.')
    return {
        path: None if dtype is None and option == "casts" else dtype_name(dtype, f"{option}[{path!r}]")
        for path, dtype in given.items()
    }


def check_paths(option: str, given: Mapping[str, object], paths: list[str]) -> None:
    """Refuse a key of `dtypes=` or `casts=` that names no numeric column."""
    for path in given:
        if path not in paths:
            raise ProcFeaturesError(f"{option}= names {path!r}, which is not a numeric column. There are: {paths}.")
