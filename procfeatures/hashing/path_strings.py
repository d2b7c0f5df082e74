"""Picks out the strings of an Arrow array that may be paths."""

from collections.abc import Iterator
from itertools import chain

import pyarrow as pa
import pyarrow.compute as pc

LONGEST_PATH = 1000
_LIKE_A_PATH = r"[/\\]|\.\w+$"


def look_like_paths(strings: pa.Array) -> pa.Array:
    is_short = pc.less(pc.binary_length(strings), LONGEST_PATH)
    return pc.and_(is_short, pc.match_substring_regex(strings, _LIKE_A_PATH)).fill_null(False)


def paths_among(array: pa.Array | pa.ChunkedArray) -> Iterator[str]:
    """The strings that look like paths, at any depth of an Arrow array."""
    if isinstance(array, pa.ChunkedArray):
        yield from chain.from_iterable(map(paths_among, array.chunks))
    elif isinstance(array, pa.StructArray):
        yield from chain.from_iterable(map(paths_among, array.flatten()))
    elif isinstance(array, (pa.ListArray, pa.LargeListArray)):
        yield from paths_among(array.flatten())
    elif isinstance(array, (pa.StringArray, pa.LargeStringArray)):
        yield from array.filter(look_like_paths(array)).to_pylist()
