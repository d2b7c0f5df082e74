"""Spot checks of a fast path, which is used only for as long as it gives the plain call's bits."""

from procfeatures.errors import Mismatch

_ALL_CHECKED, _THEN_ONE_IN = 4, 200


class Trust:
    def __init__(self, name: str) -> None:
        self.name, self.holds = name, True
        self._checks, self._unchecked, self._was_relied_on = 0, 0, False

    def is_due(self, work: int = 1, cost: int = 1) -> bool:
        """Count some `work` of the fast path. Whether it is time for a check, which does `cost` of it again."""
        self._unchecked += work
        if self._checks >= _ALL_CHECKED and self._unchecked < _THEN_ONE_IN * cost:
            self._was_relied_on = True
            return False
        self._checks, self._unchecked = self._checks + 1, 0
        self._was_relied_on |= cost < work
        return True

    def lose(self) -> None:
        """A check has failed. That raises if rows have gone by unchecked."""
        self.holds = False
        if self._was_relied_on:
            raise Mismatch(self.name)
