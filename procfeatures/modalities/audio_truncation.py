"""Detects whether a processor truncates audio, by putting NaN at each end and looking for it in the outputs."""

from collections.abc import Callable, Mapping

import numpy as np

from procfeatures.compat.global_state import keep_random_state
from procfeatures.compat.tensors import to_numpy
from procfeatures.errors import BadInput

#: Returns the processor's outputs for one audio clip.
ProcessAudio = Callable[[np.ndarray], Mapping[str, object]]

# In seconds. A processor that keeps `_LONGEST_LIMIT` seconds is assumed never to truncate.
_FIRST_TRY = 64
_LONGEST_LIMIT = 1000


class TruncationProbe:
    """Finds and remembers the longest audio that one processor keeps whole under one set of options."""

    def __init__(self, name: str, rate: int) -> None:
        self.name = name
        self.rate = rate
        # The most samples known to be kept whole, and whether one more is known to be truncated.
        self._longest_kept = 0
        self._is_limit = False
        self._cannot_tell = False

    def check(self, length: int, process: ProcessAudio, allowing_option: str) -> None:
        """Raise `BadInput` if `length` samples would be truncated. The message suggests `allowing_option`."""
        if self.rate and (limit := self._limit_below(length, process)):
            raise BadInput(
                f"the audio is {length / self.rate:.2f} s long, and {self.name} would cut it to "
                f"{limit / self.rate:.2f} s. Split long audio clips first, or let them through with {allowing_option}"
            )

    def _limit_below(self, length: int, process: ProcessAudio) -> int | None:
        """The most samples that the processor keeps, if that is fewer than `length`."""
        while (
            min(length, _LONGEST_LIMIT * self.rate) > self._longest_kept
            and not self._is_limit
            and not self._cannot_tell
        ):
            with keep_random_state():
                low = self._longest_kept
                high = max(min(2 * length, max(4 * self._longest_kept, _FIRST_TRY * self.rate)), self.rate)
                if self._keeps_whole(high, process):
                    self._longest_kept = max(self._longest_kept, high)  # Another thread may have got further.
                    continue
                low = low or self.rate // 10
                if not self._keeps_whole(low, process):  # NaN does not pass through this processor.
                    self._cannot_tell = True
                    break
                while high - low > 1:
                    middle = (low + high) // 2
                    if self._keeps_whole(middle, process):
                        low = middle
                    else:
                        high = middle
                self._longest_kept = low
                self._is_limit = True
        return self._longest_kept if self._is_limit and length > self._longest_kept else None

    def _keeps_whole(self, length: int, process: ProcessAudio) -> bool:
        """Whether both ends of an audio clip of this length reach the outputs.

        Many extractors drop a last partial frame, so the NaN at the end continues a little past `length`.
        """
        head = noise(length)
        tail = noise(length + self.rate // 4)
        head[: self.rate // 100] = tail[length - 1 :] = np.nan
        return _shows_nan(tail, process) and _shows_nan(head, process)


def noise(length: int) -> np.ndarray:
    return np.resize(np.random.default_rng(0).random(min(length, 50_021), np.float32) - 0.5, length)


def _shows_nan(clip: np.ndarray, process: ProcessAudio) -> bool:
    try:
        with np.errstate(all="ignore"):
            arrays = [to_numpy(value) for value in process(clip).values() if hasattr(value, "shape")]
    except Exception:
        return True  # The processor raises an error, so nothing is truncated silently.
    return any(array.dtype.kind == "f" and np.isnan(array).any() for array in arrays)
