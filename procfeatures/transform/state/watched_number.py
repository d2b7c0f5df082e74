"""`WatchedNumber`: takes the place of a number during a trial, and shows what a function does with it."""

from collections.abc import Callable


def _noting(name: str) -> Callable[["WatchedNumber", object], bool]:
    def compare(self: "WatchedNumber", other: object) -> bool:
        self.was_examined = True
        self.was_found_equal |= isinstance(other, int) and int(self) == int(other)
        return getattr(int, name)(self, other)

    return compare


class WatchedNumber(int):
    #: Whether it was compared or written as text, which are the ways to ask whether a store has its place yet.
    was_examined = False
    was_found_equal = False

    __hash__ = int.__hash__
    __eq__ = _noting("__eq__")
    __ne__ = _noting("__ne__")
    __lt__ = _noting("__lt__")
    __le__ = _noting("__le__")
    __gt__ = _noting("__gt__")
    __ge__ = _noting("__ge__")

    def __str__(self) -> str:
        return format(self)

    def __format__(self, style: str) -> str:
        self.was_examined = True
        return format(int(self), style)

    def __reduce__(self) -> tuple[type, tuple]:
        """A function may save its cache with `pickle`. It then saves the plain number."""
        return int, (int(self),)
