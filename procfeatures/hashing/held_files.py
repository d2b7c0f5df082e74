"""Keeping a function's files whole while it is tried from a state that it was never in.

From another count, a function may close its log and start the next one, or one that it has already filled.
"""

import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache

from procfeatures.hashing import code

_thread = threading.local()


@contextmanager
def kept_open(values: Iterable[object]) -> Iterator[None]:
    """A context in which `close` does nothing to the files and other libraries' writers among `values`."""
    with ExitStack() as stack:
        for value in values:
            is_writer = hasattr(type(value), "close") and not code.is_user_code(type(value))
            if is_writer and hasattr(value, "__dict__") and "close" not in vars(value):
                vars(value)["close"] = lambda *_, **__: None
                stack.callback(vars(value).pop, "close")
        yield


@contextmanager
def before_overwriting(check: Callable[[str], None]) -> Iterator[None]:
    """Call `check` with each path that this thread is about to truncate, remove or rename. It may raise."""
    _install_hook()
    outer = getattr(_thread, "check", None)
    _thread.check = check
    try:
        yield
    finally:
        _thread.check = outer


@cache
def _install_hook() -> None:
    sys.addaudithook(_check_event)


def _check_event(event: str, arguments: tuple) -> None:
    if event not in ("open", "os.remove", "os.rename") or (check := getattr(_thread, "check", None)) is None:
        return
    if event == "open" and not arguments[2] & (os.O_TRUNC | os.O_EXCL):
        return
    for path in arguments[: 2 if event == "os.rename" else 1]:
        if isinstance(path, (str, bytes, os.PathLike)):
            check(os.path.abspath(os.fsdecode(path)))
