"""How much of a clip reaches a processor's outputs, found by placing NaN at its ends."""

from collections.abc import Callable, Mapping

import numpy as np

from procfeatures.compat.global_state import keep_random_state
from procfeatures.compat.tensors import to_numpy
from procfeatures.errors import BadInput

#: From a clip to the processor's outputs for it.
Listener = Callable[[np.ndarray], Mapping[str, object]]

# In seconds. A processor that hears the second is taken to hear everything.
_FIRST_TRY = 64
_LONGEST_LIMIT = 1000


class TruncationProbe:
    """What is known so far of one processor under one set of options."""

    def __init__(self, name: str, rate: int) -> None:
        self.name = name
        self.rate = rate
        # The longest clip known to be heard to its end, and whether the next longer one is known not to be.
        self._heard = 0
        self._is_limit = False
        self._cannot_tell = False

    def check(self, length: int, listen: Listener, consent: str) -> None:
        if self.rate and (limit := self._limit_below(length, listen)):
            raise BadInput(
                f"the clip is {length / self.rate:.2f} s long, and {self.name} would cut it to "
                f"{limit / self.rate:.2f} s. Split long clips first, or let them through with {consent}"
            )

    def _limit_below(self, length: int, listen: Listener) -> int | None:
        """The most samples that the processor listens to, if that is fewer than `length`."""
        while min(length, _LONGEST_LIMIT * self.rate) > self._heard and not self._is_limit and not self._cannot_tell:
            with keep_random_state():
                low = self._heard
                high = max(min(2 * length, max(4 * self._heard, _FIRST_TRY * self.rate)), self.rate)
                if self._hears(high, listen):
                    self._heard = max(self._heard, high)  # Another thread may have got further.
                    continue
                low = low if low else self.rate // 10
                if not self._hears(low, listen):  # NaN does not pass through this processor.
                    self._cannot_tell = True
                    break
                while high - low > 1:
                    middle = (low + high) // 2
                    low, high = (middle, high) if self._hears(middle, listen) else (low, middle)
                self._heard = low
                self._is_limit = True
        return self._heard if self._is_limit and length > self._heard else None

    def _hears(self, length: int, listen: Listener) -> bool:
        """Many extractors drop a last partial frame, so the NaN at the end runs on for a while."""
        head = noise(length)
        tail = noise(length + self.rate // 4)
        head[: self.rate // 100] = tail[length - 1 :] = np.nan
        return _shows_nan(tail, listen) and _shows_nan(head, listen)


def noise(length: int) -> np.ndarray:
    return np.resize(np.random.default_rng(0).random(min(length, 50_021), np.float32) - 0.5, length)


def _shows_nan(clip: np.ndarray, listen: Listener) -> bool:
    try:
        with np.errstate(all="ignore"):
            arrays = [to_numpy(value) for value in listen(clip).values() if hasattr(value, "shape")]
    except Exception:
        return True  # It refuses the clip aloud, which is not a silent cut.
    return any(array.dtype.kind == "f" and np.isnan(array).any() for array in arrays)
