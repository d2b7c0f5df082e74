"""Checking the clips that a user's function hands to the feature extractor, which may be parts of the row's."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from procfeatures.compat.state import intercepted
from procfeatures.inputs.hearing import Hearing

_CLIP_ARGUMENTS = ("raw_speech", "raw_audio", "audio")


class Listening:
    def __init__(self) -> None:
        #: By the options of a call, which may change how much is heard.
        self._hearings: dict[str, Hearing] = {}

    def to(self, cls: type) -> AbstractContextManager[None]:
        """Within it, calls of any extractor of that class are checked."""
        return intercepted(cls, "__call__", self._call)

    def _call(self, stock: Callable, part: Any, /, *args: Any, **kwargs: Any) -> object:
        name = next((name for name in _CLIP_ARGUMENTS if name in kwargs), None)
        if not kwargs.get("truncation") and (args or name):
            self._check(stock, part, args[0] if args else kwargs[str(name)], {**kwargs, str(name): None})
        return stock(part, *args, **kwargs)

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
