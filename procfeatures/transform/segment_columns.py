"""Finds the columns that give a segment's times and channel, and refuses rows that seem to be segments without them."""

from __future__ import annotations

import re
from collections.abc import Iterator
from itertools import islice

import pyarrow as pa
from datasets import Dataset, Value

from procfeatures.columns.features import LISTS, is_string, plain_name
from procfeatures.columns.roles import LABELS
from procfeatures.columns.shapes import rank_of
from procfeatures.columns.views import has_numbers, tensor_leaf
from procfeatures.compat.hf_dataset import Feature
from procfeatures.compat.hf_stream import Row
from procfeatures.errors import ProcFeaturesError, without_secrets
from procfeatures.modalities import segments
from procfeatures.modalities.base import ColumnMapping
from procfeatures.modalities.files import file_of
from procfeatures.sources import Source, arrow_rows, tables_in
from procfeatures.targets.base import Search
from procfeatures.transform.arguments import Inputs

# Among this many rows, two segments of one recording turn up even if the rows are shuffled.
_ROWS_WITH_PATHS = 5000
_ROWS_WITH_FILES = 64
_LONGEST_PATH = 1000
_ID = re.compile(r"(^|_)(id|idx|index|number|no)$")
_NOT_TIMES = ("array", "sampling_rate")


def with_segment_columns(mapping: ColumnMapping, search: Search) -> ColumnMapping:
    """Add the columns of times, and of the channel, that `inputs=` does not name."""
    features = search.features
    kinds: list[str] = [kind for kind in ("audio", "videos") if kind in mapping]
    if "images" in mapping and search.processor.takes_frames:
        kinds.append("images")
    columns = [column for kind in kinds for column in mapping[kind] if column in features]
    if not columns or any(isinstance(features[name], LISTS) and not has_numbers(features[name]) for name in columns):
        return mapping
    taken = {name for argument, names in mapping.items() if argument not in segments.ARGUMENTS for name in names}
    named = {argument: mapping[argument][0] for argument in segments.ARGUMENTS if argument in mapping}
    free = [name for name in features if name not in taken and name not in named.values()]
    found = segments.find([*named, *(name for name in free if _is_segment_column(name, search))])
    settled = {each for pair in (("offset", "start"), ("duration", "end")) if named.keys() & pair for each in pair}
    added = {argument: (name,) for argument, name in found.items() if argument not in (*named, *settled)}
    if "audio" not in mapping:
        added.pop("channel", None)
    return {**mapping, **added}


def _is_segment_column(name: str, search: Search) -> bool:
    """Whether a column's values could be times or channels. A column "channel" may also name a broadcaster."""
    if not segments.is_known_name(name):
        return False
    values = [row[name] for row in search.sample([name]) if row[name] is not None]
    if plain_name(name) == "channel":
        return all(segments.channel_number(value) is not None for value in values)
    return isinstance(search.features[name], Value) and all(map(segments.is_time, values))


def check_recordings_are_not_shared(inputs: Inputs, source: Source) -> None:
    """Refuse rows that would each get one whole recording, while their transcripts and some unread numbers differ."""
    features = inputs.features
    recordings = [column for column in inputs.recordings if _holds_one_file(features[column])]
    labels = [name for name in features if plain_name(name) in LABELS]
    targets = inputs.mapping.get("text") or labels
    if len(recordings) != 1 or not targets or inputs.segment_columns.keys() - {"channel"}:
        return
    (recording,) = recordings
    settled = {*inputs.used, *labels, *inputs.reading.ignored.columns}
    others = [name for name, feature in features.items() if name not in settled and _could_hold_times(feature)]
    if isinstance(features[recording], dict):
        others.append(recording)
    if not others:
        return
    table = _first_rows(source, inputs, recording)
    channel = list(inputs.segment_columns.values())
    first_of: dict[object, Row] = {}
    for row in table.select(list(dict.fromkeys([recording, targets[0], *channel, *others]))).to_pylist():
        if (file := _whole_file(row[recording])) is None:
            continue
        first = first_of.setdefault((file, *(str(row[name]) for name in channel)), row)
        if first[targets[0]] == row[targets[0]]:
            continue
        unread = [
            path
            for name in others
            for path in _differing(name, first[name], row[name])
            if plain_name(path.partition(".")[2]) not in inputs.reading.ignored.inside(name)
        ]
        if unread:
            shown = repr(without_secrets(file)) if isinstance(file, str) else "one recording"
            raise ProcFeaturesError(
                f"Rows that differ in {targets[0]!r} would each get the whole of {shown:.200}, and {unread} would not "
                'be read. If those are times, name them in inputs= as "start" and "end", or "offset" and "duration", '
                f"in seconds. If each row is about the whole recording, pass ignore={unread}."
            )


def _holds_one_file(feature: Feature) -> bool:
    return (
        "array" not in feature
        if isinstance(feature, dict)
        else not has_numbers(feature) and not isinstance(feature, LISTS)
    )


def _first_rows(source: Source, inputs: Inputs, recording: str) -> pa.Table:
    if isinstance(source, Dataset):
        rows = arrow_rows(source)
        few = rows[:_ROWS_WITH_FILES]
        return few if few[recording].nbytes > _ROWS_WITH_FILES * _LONGEST_PATH else rows[:_ROWS_WITH_PATHS]
    tables = [table for table, _ in islice(tables_in(source, inputs.features, _ROWS_WITH_FILES), 1)]
    return tables[0] if tables else inputs.features.arrow_schema.empty_table()


def _whole_file(cell: object) -> bytes | str | None:
    """The path or bytes of a cell that means all of its file."""
    if isinstance(cell, dict) and segments.find(cell).keys() - {"channel"}:
        return None
    return file_of(cell) if cell and (not isinstance(cell, dict) or cell.get("bytes") or cell.get("path")) else None


def _differing(path: str, first: object, second: object) -> Iterator[str]:
    """The paths of the numbers and times that differ between two cells. An id differs in any case."""
    name = plain_name(path.rpartition(".")[2])
    if isinstance(first, dict) and isinstance(second, dict):
        for key in first:
            yield from _differing(f"{path}.{key}", first[key], second.get(key))
    elif first != second and not _ID.search(name) and name not in (*_NOT_TIMES, "channel"):
        value = first[0] if isinstance(first, list) and first else first
        if segments.is_time(value) and (not isinstance(value, str) or ":" in value):
            yield path


def _could_hold_times(feature: Feature) -> bool:
    if isinstance(feature, dict):
        return any(map(_could_hold_times, feature.values()))
    return is_string(feature) or (tensor_leaf(feature) is not None and rank_of(feature) <= 1)
