"""Seeing the calls that a user's function makes of its processor, without changing the processor's class."""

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

_CLIP_ARGUMENTS = ("raw_speech", "raw_audio", "audio")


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
    """It goes by the name of `cls`, and is pickled and saved as that. Its copies keep the hook."""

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
    """An instance of `cls` whose attributes are those of `instance`, and stay so."""
    view: object = object.__new__(cls)
    view.__dict__ = vars(instance)
    return view


class AudioLengthHook:
    """A hook for a feature extractor."""

    def __init__(self) -> None:
        #: How often the extractor has been called.
        self.calls = 0
        #: By the options of a call, which may change how much is heard.
        self._probes: dict[str, TruncationProbe] = {}

    def __call__(self, original: Callable, part: Any, /, *args: Any, **kwargs: Any) -> object:
        self.calls += 1
        name = next((name for name in _CLIP_ARGUMENTS if name in kwargs), None)
        if not kwargs.get("truncation") and (args or name):
            clips = args[0] if args else kwargs[str(name)]
            consent = "truncation=True in the function's call of the feature extractor"
            self._check(original, part, clips, {**kwargs, str(name): None}, consent)
        return original(part, *args, **kwargs)

    def check_whole(self, part: Any, cells: list) -> None:
        """For a function that called an extractor of its own. We cannot see whether it cropped the clips first."""
        clips = [clip for cell in cells for clip in (cell if isinstance(cell, list) else [cell])]
        clips = [clip for clip in clips if isinstance(clip, np.ndarray)]
        if clips:
            options = {"sampling_rate": getattr(part, "sampling_rate", None)}
            consent = "truncation=True. The function must call the processor that it is given, as no other is checked"
            self._check(type(part).__call__, part, clips, options, consent)

    def _check(self, original: Callable, part: Any, clips: Any, kwargs: dict[str, Any], consent: str) -> None:
        options = {name: value for name, value in kwargs.items() if value is not None or name == "truncation"}
        options["return_tensors"] = "pt"
        key = repr(sorted(options.items()))
        if key not in self._probes:
            self._probes[key] = TruncationProbe(type(part).__name__, getattr(part, "sampling_rate", 0))
        is_batch = isinstance(clips, (list, tuple)) and len(clips) and np.ndim(clips[0])
        longest = max(np.shape(clip)[-1] for clip in (clips if is_batch else [clips]))
        self._probes[key].check(longest, lambda clip: original(part, [clip], **options), consent)


class ImageFastPathHook:
    """Takes the fast paths where a function passes its image processor one image, and no option but return_tensors."""

    def __init__(self, processor: Processor, fast_paths: FastPaths) -> None:
        # A copy makes the reference calls. It stands for the function's processor while their settings are equal.
        self._reference = Processor(copy.deepcopy(processor.original))
        self._fast_paths = fast_paths

    def __call__(self, original: Callable, part: object, /, *args: object, **kwargs: object) -> object:
        images: list = [*args, *([kwargs["images"]] if "images" in kwargs else [])]
        is_bare = kwargs.keys() <= {"images", "return_tensors"} and kwargs.get("return_tensors") == "pt"
        is_one = len(images) == 1 and isinstance(images[0], list) and len(images[0]) == 1
        if is_bare and is_one and _are_set_alike(part, self._reference.original):
            output = first_output(self._fast_paths.process_row, self._reference, {"images": images[0][0]})
            if output is not None:
                return hf_processor.batch_feature(output)
        return original(part, *args, **kwargs)


def _are_set_alike(first: object, second: object) -> bool:
    try:
        return vars(first) == vars(second)
    except (ValueError, RuntimeError):  # Some settings are arrays.
        return same_bits(vars(first), vars(second))
