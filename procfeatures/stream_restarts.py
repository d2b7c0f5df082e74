"""Checking that a stream's generator starts over on each call. Otherwise the rows we read to plan would be lost.

Comparing the rows of two calls is not enough, because both a pipe and a random generator give other rows the second
time. So we also look at what the generator reads from. If that is inconclusive, we check again after the first pass.
"""

import inspect
import io
import itertools
import multiprocessing.connection
import multiprocessing.queues
import queue
import socket
import sysconfig
import threading
import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import CodeType

from datasets import IterableDataset

from procfeatures.compat import hf_stream
from procfeatures.compat.global_state import keep_random_state
from procfeatures.compat.hf_stages import GeneratorSource, generators_in
from procfeatures.errors import ProcFeaturesError, logger
from procfeatures.hashing.objects import Unhashable, digest

_ROWS = 17  # A prime, so that rows which repeat in a cycle do not look like a new start.
_SECONDS_TO_START = 5
_DEPTH = 5
_ITEMS = 32
_QUEUES = (queue.Queue, queue.SimpleQueue, multiprocessing.queues.Queue, multiprocessing.queues.SimpleQueue)
_CONNECTIONS = (socket.socket, multiprocessing.connection.Connection)
_ENDLESS = (itertools.count, itertools.cycle, itertools.repeat)
_LIBRARY_FOLDERS = (sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"), "<frozen")
_FIX = (
    "Open the source inside the generator, so that each call starts over, or store the rows first with "
    "Dataset.from_generator."
)

_checked: weakref.WeakSet[object] = weakref.WeakSet()
_inconclusive: weakref.WeakSet[object] = weakref.WeakSet()


def check_starts_over(stream: IterableDataset) -> None:
    """Refuse a stream that would lose the rows that we look at. Each generator is checked once."""
    for source in generators_in(stream):
        if source.builder not in _checked:
            _check(source)
            _checked.add(source.builder)


def check_after_pass(sources: list[GeneratorSource]) -> None:
    """Settle the inconclusive checks, now that a pass has ended.

    A random generator gives rows again after a whole pass. One that continues where it left off has none left.
    """
    for source in sources:
        if source.builder in _inconclusive:
            if _is_empty(source):
                raise _refusal(source, "gave no rows after a whole pass")
            _inconclusive.discard(source.builder)


def _is_empty(source: GeneratorSource) -> bool:
    """Whether a new call of the generator ends without a row. A timeout or an error counts as False.

    It is read in a thread, because a source that is exhausted may block for ever.
    """
    ended = threading.Event()

    def read() -> None:
        with suppress(Exception):
            if next(source.start(), None) is None:
                ended.set()

    thread = threading.Thread(target=read, daemon=True)
    with keep_random_state():
        thread.start()
        thread.join(_SECONDS_TO_START)
    return ended.is_set()


def _check(source: GeneratorSource) -> None:
    held, names = _reachable(source)
    if any(_is_pipe_path(value) and not str(value).startswith("/dev/") for value in held):
        raise _refusal(source, "reads a named pipe")  # Opening it again could wait for ever.
    shared = [value for value in held if _is_consumed(value, names)]
    lists = [value for value in held if isinstance(value, (list, deque))]

    first = _first_rows(source)
    if len(first) < _ROWS and any(isinstance(value, _QUEUES) for value in shared):
        raise _refusal(source, "reads a queue")  # Reading past its end could wait for ever.
    lengths = list(map(len, lists))
    second = _first_rows(source)
    shared += [value for value, length in zip(lists, lengths, strict=True) if len(value) < length]

    if first and not second:
        raise _refusal(source, "gave no rows when it was called again")
    # Rows that are all equal would look the same wherever the second call began.
    is_uniform = len(first) == _ROWS and len(set(first)) == 1
    if shared and (second != first or is_uniform):
        raise _refusal(source, f"goes on where it left off in {shared[0]!r:.80}")
    if second != first or is_uniform:
        _inconclusive.add(source.builder)
    if second != first:
        logger.warning(
            "The generator %s gave other rows when it was called again. That is fine if it is random. If it goes on "
            "where it left off, the rows that were read to plan the work are lost. %s",
            _name(source),
            _FIX,
        )


def _first_rows(source: GeneratorSource) -> list[tuple[str, ...]]:
    """A hash of each value in the first rows. An error ends the list, and is left for the real pass to raise."""
    rows = []
    with keep_random_state(), suppress(Exception):
        for row in itertools.islice(source.start(), _ROWS):
            rows.append(tuple(map(_hash, row.values())))
    return rows


def _hash(value: object) -> str:
    try:
        return digest(hf_stream.file_behind(value) or value)
    except Unhashable:
        return ""


def _is_consumed(value: object, names: set[str]) -> bool:
    """Whether code that uses these attribute `names` consumes `value`, so that a second call cannot start over."""
    if isinstance(value, _QUEUES):
        return not names.isdisjoint({"get", "get_nowait"})
    if isinstance(value, io.IOBase):
        return not value.closed and value.readable() and "seek" not in names
    if isinstance(value, Iterator):
        return not isinstance(value, _ENDLESS) and "execute" not in names  # `execute` restarts a database cursor.
    return isinstance(value, _CONNECTIONS) or _is_pipe_path(value)


def _is_pipe_path(value: object) -> bool:
    with suppress(OSError, ValueError):
        return isinstance(value, (str, Path)) and Path(value).is_fifo()
    return False


def _reachable(source: GeneratorSource) -> tuple[list[object], set[str]]:
    """What a generator can reach before it is called, and the names of the globals and attributes that it uses."""
    values = {id(value): value for value in (source.function, *source.kwargs.values())}
    names = {"__call__", "__iter__"}
    for _ in range(_DEPTH):
        for function in filter(inspect.isfunction, values.values()):
            names |= _names_in(function.__code__)
        parts = [part for value in values.values() for part in _parts(value, names)]
        values |= {id(part): part for part in parts if not _is_library_code(part)}
    return list(values.values()), names


def _parts(value: object, names: set[str]) -> list[object]:
    """What `value` holds. Of an object's attributes only those with these names count, and no property is run."""
    if isinstance(value, partial):
        return [value.func, *value.args, *value.keywords.values()]
    if isinstance(value, IterableDataset):
        return [part for source in generators_in(value) for part in (source.function, *source.kwargs.values())]
    if inspect.ismethod(value):
        return [value.__func__, value.__self__]
    if inspect.isfunction(value):
        parts = [*value.__code__.co_consts, *(value.__defaults__ or ())]
        parts += [value.__globals__.get(name) for name in _names_in(value.__code__)]
        for cell in value.__closure__ or ():
            with suppress(ValueError):  # The variable has no value yet.
                parts.append(cell.cell_contents)
        return parts
    if isinstance(value, (list, tuple, dict)):
        return list(itertools.islice(value.values() if isinstance(value, dict) else value, _ITEMS))
    if isinstance(value, (str, bytes, int, float)):
        return []
    return [inspect.getattr_static(value, name, None) for name in names]


def _is_library_code(value: object) -> bool:
    """A library's own state is not the source of the user's rows."""
    return inspect.isfunction(value) and value.__code__.co_filename.startswith(_LIBRARY_FOLDERS)


def _names_in(code: CodeType) -> set[str]:
    inner = [_names_in(each) for each in code.co_consts if isinstance(each, CodeType)]
    return set(code.co_names).union(*inner)


def _refusal(source: GeneratorSource, found: str) -> ProcFeaturesError:
    return ProcFeaturesError(
        "A stream must be able to start over, because its first rows are read to plan the work. Its generator "
        f"{_name(source)} {found}, so those rows are missing. {_FIX}"
    )


def _name(source: GeneratorSource) -> str:
    return getattr(source.function, "__name__", type(source.function).__name__)
