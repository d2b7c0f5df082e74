"""Checking the clips that a user's function hands to the feature extractor, which may be parts of the row's."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any

import numpy as np

from procfeatures.inputs.hearing import Hearing

_CLIP_ARGUMENTS = ("raw_speech", "raw_audio", "audio")
_PATCHING = threading.RLock()


class Listening:
    def __init__(self) -> None:
        #: By the options of a call, which may change how much is heard.
        self._hearings: dict[str, Hearing] = {}

    @contextmanager
    def to(self, cls: Any) -> Iterator[None]:
        """For a while, this thread's calls of any extractor of that class are checked, however it reaches them."""
        with _PATCHING:
            own, stock, thread = vars(cls).get("__call__"), cls.__call__, threading.get_ident()

            @wraps(stock)
            def call(part: Any, *args: Any, **kwargs: Any) -> object:
                name = next((name for name in _CLIP_ARGUMENTS if name in kwargs), None)
                if threading.get_ident() == thread and not kwargs.get("truncation") and (args or name):
                    self._check(stock, part, args[0] if args else kwargs[str(name)], {**kwargs, str(name): None})
                return stock(part, *args, **kwargs)

            cls.__call__ = call
            try:
                yield
            finally:
                del cls.__call__
                if own is not None:
                    cls.__call__ = own

    def _check(self, stock: Callable, part: Any, clips: Any, kwargs: dict[str, object]) -> None:
        options = {name: value for name, value in kwargs.items() if value is not None or name == "truncation"}
        options["return_tensors"] = "pt"
        key = repr(sorted(options.items()))
        if key not in self._hearings:
            self._hearings[key] = Hearing(type(part).__name__, getattr(part, "sampling_rate", 0))
        is_batch = isinstance(clips, (list, tuple)) and len(clips) and np.ndim(clips[0])
        longest = max(np.shape(clip)[-1] for clip in (clips if is_batch else [clips]))
        consent = "truncation=True in the function's call of the feature extractor"
        self._hearings[key].check(longest, lambda clip: stock(part, [clip], **options), consent)
