"""Seeing the calls that a user's function makes of its processor, without changing the processor's class."""

from __future__ import annotations

import copy
from collections.abc import Callable
from functools import wraps
from typing import Any, SupportsIndex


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
