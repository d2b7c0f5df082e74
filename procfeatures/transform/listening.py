"""Checking the clips that a user's function hands to the feature extractor, which may be parts of the row's."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from procfeatures.inputs.hearing import Hearing

_CLIP_ARGUMENTS = ("raw_speech", "raw_audio", "audio")


class Listening:
    """A hook for a feature extractor."""

    def __init__(self) -> None:
        #: How often the extractor has been called.
        self.calls = 0
        #: By the options of a call, which may change how much is heard.
        self._hearings: dict[str, Hearing] = {}

    def __call__(self, stock: Callable, part: Any, /, *args: Any, **kwargs: Any) -> object:
        self.calls += 1
        name = next((name for name in _CLIP_ARGUMENTS if name in kwargs), None)
        if not kwargs.get("truncation") and (args or name):
            clips = args[0] if args else kwargs[str(name)]
            consent = "truncation=True in the function's call of the feature extractor"
            self._check(stock, part, clips, {**kwargs, str(name): None}, consent)
        return stock(part, *args, **kwargs)

    def check_whole(self, part: Any, cells: list) -> None:
        """For a function that called an extractor of its own. We cannot see whether it cropped the clips first."""
        clips = [clip for cell in cells for clip in (cell if isinstance(cell, list) else [cell])]
        clips = [clip for clip in clips if isinstance(clip, np.ndarray)]
        if clips:
            options = {"sampling_rate": getattr(part, "sampling_rate", None)}
            consent = "truncation=True. The function must call the processor that it is given, as no other is checked"
            self._check(type(part).__call__, part, clips, options, consent)

    def _check(self, stock: Callable, part: Any, clips: Any, kwargs: dict[str, Any], consent: str) -> None:
        options = {name: value for name, value in kwargs.items() if value is not None or name == "truncation"}
        options["return_tensors"] = "pt"
        key = repr(sorted(options.items()))
        if key not in self._hearings:
            self._hearings[key] = Hearing(type(part).__name__, getattr(part, "sampling_rate", 0))
        is_batch = isinstance(clips, (list, tuple)) and len(clips) and np.ndim(clips[0])
        longest = max(np.shape(clip)[-1] for clip in (clips if is_batch else [clips]))
        self._hearings[key].check(longest, lambda clip: stock(part, [clip], **options), consent)
