"""Hooks that intercept a user's function's calls to its processor, without changing the processor's class."""

from __future__ import annotations

import copy
from collections.abc import Callable
from functools import wraps
from typing import Any, SupportsIndex

import numpy as np

from procfeatures.compat import hf_processor
from procfeatures.fastpath.base import first_output
from procfeatures.fastpath.registry import FastPaths
from procfeatures.hashing.equality import same_bits
from procfeatures.modalities.audio_truncation import TruncationProbe
from procfeatures.processor import Processor

_AUDIO_ARGUMENTS = ("raw_speech", "raw_audio", "audio")


def with_hook(processor: Any, part: Any, hook: Callable[..., object]) -> Any:
    """A stand-in for `processor` in which calls of `part` go to `hook(method, part, ...)`.

    `part` is the processor itself or one of its attributes. It shares its settings with its stand-in.
    """
    hooked = _view(_subclass(type(part), hook), part)
    if part is processor:
        return hooked
    holder = copy.copy(processor)
    vars(holder).update({name: hooked for name, value in vars(processor).items() if value is part})
    return holder


def _subclass(cls: Any, hook: Callable[..., object]) -> type:
    """A subclass whose calls go to `hook`. It is named, pickled and saved as `cls`, and its copies keep the hook."""

    class Hooked(cls):
        __class__ = cls

        @wraps(cls.__call__)
        def __call__(self, /, *args: object, **kwargs: object) -> object:
            return hook(cls.__call__, self, *args, **kwargs)

        def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
            return _view(cls, self).__reduce_ex__(protocol)

        def __copy__(self) -> object:
            return _view(type(self), copy.copy(_view(cls, self)))

        def __deepcopy__(self, memo: dict) -> object:
            return _view(type(self), copy.deepcopy(_view(cls, self), memo))

    for name in ("__name__", "__qualname__", "__module__", "__doc__"):
        setattr(Hooked, name, getattr(cls, name))
    return Hooked


def _view(cls: type, instance: object) -> Any:
    """An instance of `cls` that shares its attribute dict with `instance`."""
    view: object = object.__new__(cls)
    view.__dict__ = vars(instance)
    return view


class AudioLengthHook:
    """A hook for a feature extractor. It refuses audio that the extractor would silently truncate."""

    def __init__(self) -> None:
        #: How often the extractor has been called.
        self.calls = 0
        #: One probe for each set of call options, because the options may change the truncation length.
        self._probes: dict[str, TruncationProbe] = {}

    def __call__(self, original: Callable, part: Any, /, *args: Any, **kwargs: Any) -> object:
        self.calls += 1
        name = next((name for name in _AUDIO_ARGUMENTS if name in kwargs), None)
        if not kwargs.get("truncation") and (args or name):
            clips = args[0] if args else kwargs[str(name)]
            allowing_option = "truncation=True in the function's call of the feature extractor"
            self._check(original, part, clips, {**kwargs, str(name): None}, allowing_option)
        return original(part, *args, **kwargs)

    def check_source_audio(self, part: Any, cells: list) -> None:
        """Check the source audio of a function that used its own extractor. We cannot see if it cropped it first."""
        clips = [clip for cell in cells for clip in (cell if isinstance(cell, list) else [cell])]
        clips = [clip for clip in clips if isinstance(clip, np.ndarray)]
        if clips:
            options = {"sampling_rate": getattr(part, "sampling_rate", None)}
            allowing_option = (
                "truncation=True. The function must call the processor that it is given, as no other is checked"
            )
            self._check(type(part).__call__, part, clips, options, allowing_option)

    def _check(self, original: Callable, part: Any, clips: Any, kwargs: dict[str, Any], allowing_option: str) -> None:
        options = {name: value for name, value in kwargs.items() if value is not None or name == "truncation"}
        options["return_tensors"] = "pt"
        key = repr(sorted(options.items()))
        if key not in self._probes:
            self._probes[key] = TruncationProbe(type(part).__name__, getattr(part, "sampling_rate", 0))
        is_batch = isinstance(clips, (list, tuple)) and len(clips) and np.ndim(clips[0])
        longest = max(np.shape(clip)[-1] for clip in (clips if is_batch else [clips]))
        self._probes[key].check(longest, lambda clip: original(part, [clip], **options), allowing_option)


class ImageFastPathHook:
    """Takes the fast paths where a function passes its image processor one image, and no option but return_tensors."""

    def __init__(self, processor: Processor, fast_paths: FastPaths) -> None:
        # A copy makes the reference calls. It is used only while its settings equal those of the function's processor.
        self._reference = Processor(copy.deepcopy(processor.original))
        self._fast_paths = fast_paths

    def __call__(self, original: Callable, part: object, /, *args: object, **kwargs: object) -> object:
        images: list = [*args, *([kwargs["images"]] if "images" in kwargs else [])]
        is_bare = kwargs.keys() <= {"images", "return_tensors"} and kwargs.get("return_tensors") == "pt"
        is_one = len(images) == 1 and isinstance(images[0], list) and len(images[0]) == 1
        if is_bare and is_one and _have_same_settings(part, self._reference.original):
            output = first_output(self._fast_paths.process_row, self._reference, {"images": images[0][0]})
            if output is not None:
                return hf_processor.batch_feature(output)
        return original(part, *args, **kwargs)


def _have_same_settings(first: object, second: object) -> bool:
    try:
        return vars(first) == vars(second)
    except (ValueError, RuntimeError):  # Some settings are arrays.
        return same_bits(vars(first), vars(second))
