"""The exceptions and the logger."""

import logging

logger = logging.getLogger("procfeatures")


class ProcFeaturesError(Exception):
    """Base class of every refusal."""


class BadInput(ProcFeaturesError):
    """A value that cannot be prepared for the processor. Its row is a bad row, which `on_error="skip"` drops."""

    def __init__(self, reason: str, column: str | None = None) -> None:
        super().__init__(reason)
        self.column = column


class Misfit(ProcFeaturesError):
    """Outputs that cannot be stored faithfully. The fault is in the options, so the row is never skipped."""


def is_row_fault(error: Exception) -> bool:
    """Whether `error` may be blamed on a row, as opposed to the options or the machine."""
    if isinstance(error, ProcFeaturesError):
        return isinstance(error, BadInput)
    if isinstance(error, OSError) and error.errno is not None:
        # A missing or unreadable file is the row's fault. A full disk or a lost mount is not.
        return isinstance(error, (FileNotFoundError, PermissionError, IsADirectoryError, NotADirectoryError))
    if isinstance(error, RuntimeError) and ("out of memory" in str(error) or "can't allocate memory" in str(error)):
        return False  # torch's
    return not isinstance(error, (MemoryError, ImportError))


def cause(error: BaseException) -> str:
    """An exception in words."""
    return str(error) if isinstance(error, ProcFeaturesError) else f"{type(error).__name__}: {error}"
