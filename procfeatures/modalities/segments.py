"""Segments of recordings: the names of their times, and which part of a file a row means."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import time, timedelta
from decimal import Decimal
from typing import Any

import numpy as np

from procfeatures.columns.features import plain_name
from procfeatures.errors import BadInput

#: The keys of `inputs=` that describe a segment. "offset" and "start" mean the same.
ARGUMENTS = ("offset", "start", "duration", "end", "channel")

_AROUND = r"((segment|seg|clip|utterance|utt|audio|video|time)_)?({})(_?time(stamp)?)?(_(s|secs?|seconds|ms))?"
_NAMES = {
    "offset": re.compile(_AROUND.format("offset")),
    "start": re.compile(_AROUND.format("start|begin|onset")),
    "duration": re.compile(_AROUND.format("duration|dur")),
    "end": re.compile(_AROUND.format("end|stop")),
    "channel": re.compile("channel(_?(id|idx|index|number|no|selector))?"),
}
_FROM_COLUMNS = "segment from columns"  # the key under which `with_segments` adds to a cell
_KEYS = {"str": "path", "bytes": "bytes"}  # for a cell of each type
_CHANNEL_NAMES = {"a": 0, "left": 0, "b": 1, "right": 1}
_CLOCK = re.compile(r"(?P<clock>-?(\d+:){0,2}\d+([.,]\d*)?) ?(?P<unit>ms|s|secs?|seconds?)?")
# How far, in seconds, a file's length may be from what its times say. Encoders pad, and videos are cut at key frames.
_TOLERANCE = 0.5
# How much shorter than its times a clip may be. Kinetics and AudioSet give 10 s even where the video ends earlier.
_MOST_MISSING = 10


@dataclass(frozen=True)
class Segment:
    """Times are in seconds. An `end` of None is the end of the file."""

    start: float = 0
    end: float | None = None
    channel: int | None = None

    @classmethod
    def of(cls, value: object) -> Segment:
        """The segment that the fields of a dict describe. For any other value, the whole file."""
        if not isinstance(value, dict):
            return cls()
        found = {argument: (name, value[name]) for argument, name in find(value).items()} | value.get(_FROM_COLUMNS, {})
        times = {argument: _seconds(*given) for argument, given in found.items() if argument != "channel"}
        start = times.get("offset") or times.get("start") or 0
        # Kaldi's end of -1 and NeMo's duration of 0 mean the end of the file.
        end = None if times.get("end") == -1 else times.get("end")
        if end is None and (duration := times.get("duration")) and duration != -1:
            end = start + duration
        if start < 0 or (end is not None and end <= start):
            raise BadInput(f"expected a segment that ends after it starts, found one from {start:g} s to {end} s")
        return cls(start, end, channel_number(found["channel"][1]) if "channel" in found else None)

    @property
    def has_times(self) -> bool:
        return self.start > 0 or self.end is not None

    def span(self, length: float | None) -> tuple[float, float | None] | None:
        """The start and end to read from a file of this length. None for all of it, as when it is cut already."""
        if not self.has_times:
            return None
        if length is None:
            return self.start, self.end
        end = length if self.end is None else self.end
        # The file is either the whole recording, or only the segment. Take the reading that its length fits better.
        overrun = end - length
        mismatch = abs(end - self.start - length)
        if self.start < length and overrun <= _TOLERANCE and overrun < mismatch:
            return self.start, min(end, length)
        if mismatch <= _TOLERANCE or 0 < end - self.start - length <= _MOST_MISSING:
            return None
        raise BadInput(
            f"the segment from {self.start:g} s to {end:g} s is neither inside the file of {length:.2f} s, nor as long "
            "as it. Times are in seconds, so divide numbers of samples or frames by their rate. Only if the row is "
            "about the whole file, name the times in ignore="
        )

    def pick_channel(self, samples: np.ndarray) -> np.ndarray:
        """One channel of (channels, samples). Mono audio is that channel already."""
        if self.channel is None or samples.ndim == 1 or len(samples) == 1:
            return samples
        if not 0 <= self.channel < len(samples):
            raise BadInput(
                f"expected a channel from 0 to {len(samples) - 1}, found {self.channel}. To mix all channels, name the "
                "column in ignore="
            )
        return samples[self.channel : self.channel + 1]


def find(names: Iterable[str]) -> dict[str, str]:
    """For each of `ARGUMENTS`, the column or field that gives it.

    An offset alone runs to the end of the file, as in NeMo. A start or a length alone describes no segment.
    """
    plain = {plain_name(name): name for name in names}
    found = {
        argument: name for key, name in plain.items() for argument, pattern in _NAMES.items() if pattern.fullmatch(key)
    }
    if "start" in found and (offset := found.pop("offset", None)) and any("onset" in key for key in plain):
        found.setdefault("end", offset)  # A sound event lasts from its onset to its offset.
    if "end" in found:
        found.pop("duration", None)
    has_times = "offset" in found or ("start" in found and not found.keys().isdisjoint(["duration", "end"]))
    return found if has_times else {argument: name for argument, name in found.items() if argument == "channel"}


def with_segments(cells: list, columns: Mapping[str, str], values: Mapping[str, list], are_lists: bool) -> list:
    """Audio or video cells as dicts that also hold their segments. `columns` has a key of `values` by argument."""
    joined: list = []
    for row, cell in enumerate(cells):
        segment = {key: (name, values[name][row]) for key, name in columns.items()}
        if are_lists and cell is not None:
            joined.append([_with_segment(item, segment) for item in cell])
        else:
            joined.append(_with_segment(cell, segment))
    return joined


def _with_segment(cell: object, segment: dict) -> dict | None:
    if cell is None:
        return None
    fields = cell if isinstance(cell, dict) else {_KEYS.get(type(cell).__name__, "array"): cell}
    return {**fields, _FROM_COLUMNS: segment}


def is_known_name(name: str) -> bool:
    return any(pattern.fullmatch(plain_name(name)) for pattern in _NAMES.values())


def is_time(value: object) -> bool:
    if isinstance(value, str):
        return _CLOCK.fullmatch(value.strip()) is not None
    return isinstance(value, (int, float, Decimal, timedelta, time)) and not isinstance(value, bool)


def channel_number(value: Any) -> int | None:
    """None for a value that names no one channel of audio, such as the name of a broadcaster."""
    if isinstance(value, (list, np.ndarray)):
        return channel_number(value[0]) if len(value) == 1 else None
    text = str(value).strip().lower().removesuffix(".0")
    return int(text) if text.isdecimal() else _CHANNEL_NAMES.get(text)


def _seconds(name: str, value: Any) -> float | None:
    if value is None:
        return None
    if isinstance(value, timedelta):
        return value.total_seconds()
    if isinstance(value, time):
        return value.hour * 3600 + value.minute * 60 + value.second + value.microsecond / 1e6
    is_in_ms = plain_name(name).endswith("_ms")
    if isinstance(value, str) and (match := _CLOCK.fullmatch(value.strip())):
        parts = reversed(match["clock"].replace(",", ".").split(":"))
        value = sum(float(part) * 60**place for place, part in enumerate(parts))
        is_in_ms = is_in_ms if match["unit"] is None else match["unit"] == "ms"
    if isinstance(value, str) or not hasattr(value, "__float__"):
        raise BadInput(
            f'expected a time in {name!r}, such as 62.5 or "01:02.5", or None, found {value!r:.80}. If the row is '
            "about the whole file, name the times in ignore="
        )
    number = float(value)
    if np.isnan(number):
        return None
    return number / 1000 if is_in_ms and number != -1 else number
