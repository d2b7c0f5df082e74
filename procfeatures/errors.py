"""The exceptions, the logger, and the rules for whether an error is the fault of a row, an option or the machine."""

import errno
import logging
import re
import socket
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TypeVar

logger = logging.getLogger("procfeatures")

T = TypeVar("T")
R = TypeVar("R")

# Every HTTP client has its own exception classes, with no common base, so they are recognised by name.
_TRANSIENT = re.compile(
    r"Timeout|Connect(ion)?\w*Error|Disconnected|IncompleteRead|Payload|ChunkedEncoding|ProtocolError"
)
_PERMANENT = re.compile(r"SSL|Certificate")
_DEEPEST_CAUSE = 20
_TRANSIENT_STATUSES = (408, 429, 500, 502, 503, 504)
_SECRETS = re.compile(r"(?<=://)([^/\s:]+:\S*|[^/\s]*)(?=@)|(?<=\S\?)[\w.-]+=[^\s'\"]+|(?<=Bearer )\S+")
_DEVICE_CLASS = re.compile(r"AcceleratorError|Cuda|CUDA")
_DEVICE_MESSAGE = re.compile(r"\b(CUDA|HIP|MPS|XPU|NCCL|NVIDIA|cuDNN|cuFFT|CUBLAS|CUDNN|cusolver)(\b|_)")
_NO_MEMORY = re.compile("out of memory|can't allocate memory|bad_alloc")


class ProcFeaturesError(Exception):
    """Base class of every error that procfeatures raises on purpose."""


class BadInput(ProcFeaturesError):
    """A value that cannot be prepared for the processor. Its row is a bad row, which `on_error="skip"` drops."""

    def __init__(self, reason: str, column: str | None = None, *, blames_option: bool = False) -> None:
        super().__init__(reason)
        self.column = column
        #: Whether the likeliest cause is an option of the call. Skipping the row would then only hide the mistake.
        self.blames_option = blames_option


class BadRows(BadInput):
    """The errors of several rows, by their positions in the batch. Its message is that of the first."""

    def __init__(self, faults: Mapping[int, Exception]) -> None:
        self.faults = faults
        first = next(iter(faults.values()))
        super().__init__(cause(first), getattr(first, "column", None), blames_option=blames_option(first))

    def __reduce__(self) -> tuple[type, tuple]:
        return BadInput, (str(self), self.column)


class BadRowError(ProcFeaturesError):
    """The error that a bad row stops a call with."""

    #: The message without its advice.
    finding = ""


class SchemaError(ProcFeaturesError):
    """Outputs that cannot be stored faithfully. The fault is in the options, so the row is never skipped."""


class TransientError(ProcFeaturesError):
    """A network or machine failure that persisted through all retries. It says nothing about any row."""


class FastPathMismatch(ProcFeaturesError):
    """A fast path gave other values than the reference call, so its outputs must be discarded.

    The only argument is the name of the fast path.
    """


def cannot_collate(name: str, problem: str) -> ProcFeaturesError:
    return ProcFeaturesError(
        f"Cannot collate column {name!r}: it {problem}. If the model does not need it, drop it with "
        f"remove_columns({name!r}); otherwise give it one shape in a function=, or collate it yourself."
    )


def for_each_row(function: Callable[[T], R], rows: Iterable[T], column: str | None = None) -> list[R]:
    """Apply `function` to each row. It continues after a bad row, and raises one `BadRows` for all of them."""
    results = []
    faults = {}
    for number, row in enumerate(rows):
        try:
            results.append(function(row))
        except Exception as error:
            if not is_row_fault(error):
                raise
            fault = error.faults[0] if isinstance(error, BadRows) else error
            if column is not None:
                fault = BadInput(cause(fault), column, blames_option=blames_option(fault))
            faults[number] = fault
            if len(faults) == 1:
                first = error
            else:
                error.__traceback__ = None  # The traceback's frames would keep the row's pixels in memory.
    if faults:
        raise BadRows(faults) from first
    return results


def blames_option(error: Exception) -> bool:
    return isinstance(error, BadInput) and error.blames_option


def is_row_fault(error: Exception) -> bool:
    """Whether `error` may be blamed on a row, as opposed to the options or the machine."""
    if isinstance(error, ProcFeaturesError):
        return isinstance(error, BadInput)
    if transient_fault(error) is not None or device_fault(error) is not None:
        return False
    if isinstance(error, OSError) and error.errno is not None and not _is_permanent(error):
        # A missing or unreadable file is the row's fault. A full disk or a lost mount is not.
        return isinstance(error, (FileNotFoundError, PermissionError, IsADirectoryError, NotADirectoryError))
    return not isinstance(error, ImportError)


def transient_fault(error: BaseException) -> BaseException | None:
    """The timeout, dropped connection, busy server or lack of memory behind `error`, if there is one."""
    if isinstance(error, ProcFeaturesError) or _is_permanent(error):
        return None
    for each in _causes(error):
        holders = each, getattr(each, "response", None)
        statuses = [getattr(holder, name, None) for holder in holders for name in ("status", "status_code")]
        is_busy = any(isinstance(status, int) and status in _TRANSIENT_STATUSES for status in statuses)
        if _lacks_memory(each) or is_busy or _is_named(each, _TRANSIENT):
            return each
    return None


def device_fault(error: BaseException) -> BaseException | None:
    """The GPU error behind `error`, if there is one. After such an error, every later row would fail too."""
    for each in _causes(error):
        is_torchs = isinstance(each, (RuntimeError, AssertionError)) and _DEVICE_MESSAGE.search(str(each))
        if (is_torchs or _is_named(each, _DEVICE_CLASS)) and not _lacks_memory(each):
            return each
    return None


def cause(error: BaseException) -> str:
    """An exception as text for a message, without secrets."""
    return without_secrets(str(error) if isinstance(error, ProcFeaturesError) else f"{type(error).__name__}: {error}")


def without_secrets(text: str) -> str:
    """Hide passwords and query strings in URLs, and bearer tokens. A query may hold a signature."""
    return _SECRETS.sub("***", text)


def _lacks_memory(error: BaseException) -> bool:
    if isinstance(error, RuntimeError):  # torch's
        return _NO_MEMORY.search(str(error)) is not None
    return isinstance(error, MemoryError) or (isinstance(error, OSError) and error.errno == errno.ENOMEM)


def _is_permanent(error: BaseException) -> bool:
    """Whether a host does not exist or has a bad certificate. That is treated like a missing file."""
    return any(
        (isinstance(each, socket.gaierror) and each.errno == socket.EAI_NONAME) or _is_named(each, _PERMANENT)
        for each in _causes(error)
    )


def _is_named(error: BaseException, pattern: re.Pattern[str]) -> bool:
    return any(pattern.search(cls.__name__) for cls in type(error).__mro__)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    """An error and the chain of errors that caused it.

    The causes matter because fsspec raises FileNotFoundError for every failure to reach a URL.
    """
    for _ in range(_DEEPEST_CAUSE):
        if error is None:
            return
        yield error
        if isinstance(reason := getattr(error, "reason", None), BaseException):  # urllib's
            error = reason
        else:
            error = error.__cause__ if error.__suppress_context__ else error.__context__


def size_text(size: float) -> str:
    """A number of bytes, for a message."""
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if size < 999.5 or unit == "TB":
            break
        size /= 1000
    return f"{size:.1f} {unit}" if size < 10 and unit != "B" else f"{size:,.0f} {unit}"
