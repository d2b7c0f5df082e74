"""Keeping a function's files whole during calls whose changes to its variables are then undone.

Such a call may close a log and start another, or drop the oldest file of a cache. The function would not know it.
"""

import io
import os
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial

from procfeatures.hashing import code

# The clock that stamps files lags by up to this many seconds.
_CLOCK_TICK = 0.01
_REMOVALS = ("os.remove", "shutil.rmtree")
_thread = threading.local()


class StopTrial(BaseException):
    """Ends a call that is about to harm a file. It is no `Exception`, so that the function does not catch it."""


class HeldFiles:
    """The open files and other libraries' handles among `values`, and the files that are now on disk."""

    def __init__(self, values: Iterable[object]) -> None:
        self._handles = list(filter(_can_stay_open, values))
        #: For each file that a call has been allowed to write to: whether it was there before.
        self._written: dict[str, bool] = {}
        self._began = time.time()
        time.sleep(_CLOCK_TICK)  # Every file that the calls make is then newer, also if native code makes it.

    @property
    def has_written(self) -> bool:
        return bool(self._written)

    def may_be_closed(self, value: object) -> bool:
        """Whether this is a handle that we cannot keep open, such as a native video reader."""
        has_method = hasattr(type(value), "close") or hasattr(type(value), "release")
        return has_method and not any(value is handle for handle in self._handles)

    @contextmanager
    def protected(self, is_real_state: bool) -> Iterator[None]:
        """A context in which the handles stay open, and this thread's call is stopped before it removes an older file.

        From a state that is not the real one, the call may write only to new files and to those of the earlier calls.
        """
        _install_hook()
        with ExitStack() as stack:
            stack.callback(setattr, _thread, "check", getattr(_thread, "check", None))
            _thread.check = partial(self._check, is_real_state)
            for handle in self._handles:
                for name, method in _guarded_methods(handle).items():
                    if name not in vars(handle):
                        vars(handle)[name] = method
                        stack.callback(vars(handle).pop, name)
            yield

    def _check(self, is_real_state: bool, path: str, is_removal: bool) -> None:
        exists = os.path.exists(path)
        is_older = self._written.get(path, exists and os.path.getctime(path) < self._began)
        if is_removal:
            if is_older:
                raise StopTrial
        elif is_real_state or path in self._written or not (exists and os.path.getsize(path)):
            self._written[path] = is_older
        else:
            raise StopTrial


def _guarded_methods(handle: object) -> dict[str, Callable]:
    if not isinstance(handle, io.IOBase) or handle.closed:
        return {"close": _do_nothing}
    if not handle.seekable():
        return {
            "close": _stop
        }  # Having closed a pipe, a function would go on to wait for the process at its other end.
    write = handle.write

    def checked_write(data: object) -> object:
        _check_path(getattr(handle, "name", None), is_removal=False)
        return write(data)

    return {"close": _do_nothing, "write": checked_write}


def _do_nothing(*arguments: object, **options: object) -> None:
    """Takes the place of `close`."""


def _can_stay_open(value: object) -> bool:
    return hasattr(type(value), "close") and hasattr(value, "__dict__") and not code.is_user_code(type(value))


def _stop() -> None:
    raise StopTrial


@cache
def _install_hook() -> None:
    sys.addaudithook(_check_event)


def _check_event(event: str, arguments: tuple) -> None:
    if event in _REMOVALS:
        _check_path(arguments[0], is_removal=True)
    elif event == "os.rename":
        _check_path(arguments[1], is_removal=False)
    elif event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR):
        _check_path(arguments[0], is_removal=False)


def _check_path(path: object, is_removal: bool) -> None:
    check = getattr(_thread, "check", None)
    if check is not None and isinstance(path, (str, bytes, os.PathLike)):
        check(os.path.abspath(os.fsdecode(path)), is_removal)
