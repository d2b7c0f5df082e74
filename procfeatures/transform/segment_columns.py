"""Finds the columns that give a segment's times and channel."""

from __future__ import annotations

import re

from datasets import Image, Value

from procfeatures.columns.features import LISTS, innermost, plain_name
from procfeatures.columns.views import has_numbers
from procfeatures.compat.hf_dataset import Feature
from procfeatures.errors import ProcFeaturesError
from procfeatures.modalities import segments
from procfeatures.modalities.base import ColumnMapping
from procfeatures.targets.base import Search

_DATE = re.compile(r"\d+([-/.])\d+\1\d+|\b\d{4}\b")
_MOST_CHANNELS = 64


def with_segment_columns(mapping: ColumnMapping, search: Search) -> ColumnMapping:
    """Add the columns of times, and of the channel, that `inputs=` does not name. Each split has its own."""
    features = search.features
    kinds: list[str] = [kind for kind in ("audio", "videos") if kind in mapping]
    if "images" in mapping and search.processor.takes_frames:
        kinds.append("images")
    columns = {column: kind for kind in kinds for column in mapping[kind] if column in features}
    if not columns:
        return mapping
    taken = {name for argument, names in mapping.items() if argument not in segments.ARGUMENTS for name in names}
    named = {argument: mapping[argument][0] for argument in segments.ARGUMENTS if argument in mapping}
    free = [name for name in features if name not in taken and name not in named.values()]
    usable = [name for name in free if _is_segment_column(name, search)]
    # An onset makes an offset the end of an event, even if it is not read itself. The two then give no times.
    onsets = [name for name in (*features, *search.options.ignored) if "onset" in plain_name(name)]
    found = segments.find([*named, *usable, *onsets])
    if "start" not in named and found.get("start") in set(onsets) - set(usable):
        found = {argument: name for argument, name in found.items() if argument == "channel"}
    settled = {each for pair in (("offset", "start"), ("duration", "end")) if named.keys() & pair for each in pair}
    added = {argument: (name,) for argument, name in found.items() if argument not in (*named, *settled)}
    if "audio" not in mapping:
        added.pop("channel", None)
    whole = {**mapping, **added}
    times = [whole[argument][0] for argument in segments.ARGUMENTS if argument in whole and argument != "channel"]
    frames = [column for column, kind in columns.items() if _holds_frames(kind, features[column])]
    if times and frames:
        raise ProcFeaturesError(
            f"Column {frames[0]!r} holds frames, which have no times, so {times} cannot select any. Keep only each "
            f"segment's frames, and pass ignore={times}."
        )
    return whole


def _is_segment_column(name: str, search: Search) -> bool:
    """Whether a column's values could be times or channels. A column "channel" may also name a broadcaster.

    One value that could be a time is enough. Those that cannot be read then make bad rows.
    """
    if not segments.is_known_name(name):
        return False
    values = [row[name] for row in search.sample([name]) if row[name] not in (None, "")]
    if "channel" in segments.find([name]):
        return all(segments.channel_number(value) in range(_MOST_CHANNELS) for value in values)
    return isinstance(search.features[name], Value) and (not values or any(map(_may_be_time, values)))


def _may_be_time(value: object) -> bool:
    """True also for a notation that is not read, such as "1m30s". A date says when something was recorded."""
    if isinstance(value, str) and not segments.is_time(value):
        return any(map(str.isdigit, value)) and not _DATE.search(value)
    return segments.is_time(value)


def _holds_frames(kind: str, feature: Feature) -> bool:
    is_list = isinstance(feature, LISTS) and not has_numbers(feature)
    return is_list and (kind == "images" or isinstance(innermost(feature), Image))
