"""The type of a function under `functools.cache` or `lru_cache`, which has no public name."""

from functools import _lru_cache_wrapper

Memo = _lru_cache_wrapper
