"""The settings of torch and Pillow that change what a processor returns. They are part of the cache key."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from importlib import import_module

import torch

# Pillow is configured by assigning to these names.
_PILLOW = (
    ("PIL.Image", "MAX_IMAGE_PIXELS"),
    ("PIL.ImageFile", "LOAD_TRUNCATED_IMAGES"),
    ("PIL.BmpImagePlugin", "USE_RAW_ALPHA"),
    ("PIL.GifImagePlugin", "LOADING_STRATEGY"),
    ("PIL.PngImagePlugin", "MAX_TEXT_CHUNK"),
    ("PIL.PngImagePlugin", "MAX_TEXT_MEMORY"),
    ("PIL.TiffImagePlugin", "READ_LIBTIFF"),
)


@dataclass(frozen=True)
class LibrarySettings:
    """The caller's settings, carried to workers. A new thread has no autocast, and a spawned process has defaults."""

    autocasts: Mapping[str, torch.dtype]
    default_dtype: torch.dtype
    pillow: tuple[object, ...]

    @classmethod
    def current(cls) -> LibrarySettings:
        devices = filter(torch.is_autocast_enabled, ("cpu", "cuda"))
        return cls(
            {device: torch.get_autocast_dtype(device) for device in devices},
            torch.get_default_dtype(),
            tuple(getattr(import_module(module), name, None) for module, name in _PILLOW),
        )

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Apply the settings. Only autocast is undone afterwards: the caller's process already has the others."""
        torch.set_default_dtype(self.default_dtype)
        for (module, name), value in zip(_PILLOW, self.pillow, strict=True):
            setattr(import_module(module), name, value)
        with ExitStack() as stack:
            for device, dtype in self.autocasts.items():
                stack.enter_context(torch.autocast(device, dtype))
            yield
