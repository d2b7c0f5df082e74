"""`Turns`: lets threads call a function at the same time, and lets one of them have it alone."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager


class Turns:
    def __init__(self) -> None:
        self._entry = threading.RLock()
        self._calling: set[int] = set()

    @contextmanager
    def shared(self) -> Iterator[None]:
        thread = threading.get_ident()
        with self._entry:
            self._calling.add(thread)
        try:
            yield
        finally:
            self._calling.discard(thread)

    @contextmanager
    def alone(self) -> Iterator[None]:
        """Wait for the calls in progress, and hold back new ones."""
        with self._entry:
            while self._calling:
                time.sleep(0.001)
            yield
