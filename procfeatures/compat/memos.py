"""Functions under `functools.cache` or `lru_cache`. Their type and their results have no public names."""

import gc
from functools import _lru_cache_wrapper

Memo = _lru_cache_wrapper


def results_of(memo: Memo) -> dict | None:
    """The dict in which a memo keeps its results, by their arguments. None if its size is bounded."""
    if memo.cache_info().maxsize is not None:
        return None
    return next((part for part in gc.get_referents(memo) if type(part) is dict and part is not vars(memo)), None)
