"""Refuses rows that seem to be segments of one recording, and whose times would not be read."""

from __future__ import annotations

import re
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

import pyarrow as pa
from datasets import ClassLabel, Dataset, Features, Value

from procfeatures.columns.features import LISTS, innermost, plain_name
from procfeatures.columns.roles import LABELS
from procfeatures.columns.shapes import rank_of
from procfeatures.columns.views import has_numbers, tensor_leaf
from procfeatures.compat import hf_dataset
from procfeatures.compat.hf_dataset import Feature
from procfeatures.compat.hf_stream import Row
from procfeatures.errors import ProcFeaturesError, without_secrets
from procfeatures.modalities import segments
from procfeatures.sources import Source, arrow_rows, tables_in
from procfeatures.transform.arguments import Inputs

# Among this many rows, two segments of one recording turn up even if the rows are shuffled.
_ROWS = 5000
_FIRST_ROWS = 64
_STREAM_BYTES = 32 * 2**20
_COMPARED_BYTES = 256
_ID = re.compile(r"(^|_)(id|idx|index|number|no)$")
_NOT_TIMES = ("array", "sampling_rate", "bytes", "path", "channel")
_RANGE = re.compile(r"[\[(]?(.+?)\s*(?:-+>?|\u2013|,|;|\bto\b|\s)\s*(.+?)[\])]?")
_LONGEST_RANGE = 40  # characters


def check_recordings_are_not_shared(inputs: Inputs, source: Source) -> None:
    """Refuse rows that would each get one whole recording, while their transcripts and some unread numbers differ.

    Without a known transcript or label, two numbers must differ, because one of them may be the label.
    """
    features = inputs.features
    recordings = [column for column in inputs.recordings if _holds_files(features[column])]
    if len(recordings) != 1 or inputs.segment_columns.keys() - {"channel"}:
        return
    (recording,) = recordings
    labels = [name for name in features if plain_name(name) in LABELS]
    targets = list(inputs.mapping.get("text") or labels)[:1]
    settled = {*inputs.used, *labels, *inputs.reading.ignored.columns}
    others = [name for name, feature in features.items() if name not in settled and _could_hold_times(feature)]
    if isinstance(features[recording], dict):
        others.append(recording)
    if not others:
        return
    channel = list(inputs.segment_columns.values())

    def unread(row: Row) -> dict[str, object]:
        return {
            path: value
            for name in others
            for path, value in _times_in(name, row[name])
            if plain_name(path.partition(".")[2]) not in inputs.reading.ignored.inside(name)
        }

    rows = _rows(source, features, recording, list(dict.fromkeys([*targets, *channel, *others])))
    first_rows = list(islice(rows, _FIRST_ROWS))
    if not any(unread(row) for _, row in first_rows):
        return
    first_of: dict[object, tuple[object, Row]] = {}
    for file, row in chain(first_rows, rows):
        if file is None or segments.find(_fields_of(row.get(recording))).keys() - {"channel"}:
            continue
        key = (_short_key(file), *(str(row[name]) for name in channel))
        first_file, first = first_of.setdefault(key, (file, row))
        if first is row or any(first[name] == row[name] for name in targets):
            continue
        before = unread(first)
        differing = {path: value for path, value in unread(row).items() if value != before.get(path)}
        count = sum(2 if _is_range(value) else 1 for value in differing.values())
        if count >= (1 if targets else 2) and first_file == file:
            raise _refusal(file, targets, differing, features)


def _refusal(file: object, targets: list[str], unread: dict[str, object], features: Features) -> ProcFeaturesError:
    rows = f"Rows that differ in {targets[0]!r}" if targets else "Several rows"
    shown = repr(without_secrets(file)) if isinstance(file, str) else "one recording"
    are_columns = all(path in features and not _is_range(value) for path, value in unread.items())
    first_step = "" if are_columns else "copy each time to a column of its own, and "
    return ProcFeaturesError(
        f"{rows} would each get the whole of {shown:.200}, and {list(unread)} would not be read. If those are times, "
        f'{first_step}name them in inputs= as "start" and "end", or "offset" and "duration". They must be in seconds, '
        "so divide numbers of samples or frames by their rate. If each row is about the whole recording, pass "
        f"ignore={list(unread)}."
    )


def _rows(source: Source, features: Features, recording: str, columns: list[str]) -> Iterator[tuple[object, Row]]:
    """The file and some columns of the first rows. A dataset's embedded files are not copied, or read from disk."""
    if isinstance(source, Dataset):
        files = source.data.column(recording)
        indices = hf_dataset.indices(source)
        rows = arrow_rows(source).select_columns(columns).iter(_FIRST_ROWS)
        for number, row in enumerate(islice((row for table in rows for row in table.to_pylist()), _ROWS)):
            yield _file_in(files[number if indices is None else int(indices[number])]), row
        return
    size = 0
    for table, position in tables_in(source, features, _FIRST_ROWS):
        yield from zip(map(_file_in, table[recording]), table.select(columns).to_pylist(), strict=True)
        size += table.nbytes
        if size > _STREAM_BYTES or position + len(table) >= _ROWS:
            return


def _file_in(cell: Any) -> pa.Buffer | str | None:
    """The bytes or the path of a cell that holds one file."""
    if not cell.is_valid:
        return None
    if isinstance(cell, pa.ListScalar):
        return _file_in(cell[0]) if len(cell) == 1 else None
    if isinstance(cell, pa.StructScalar):
        return next(filter(None, (_file_in(cell[name]) for name in ("bytes", "path") if name in cell.keys())), None)  # noqa: SIM118
    if pa.types.is_binary(cell.type) or pa.types.is_large_binary(cell.type):
        return cell.as_buffer()
    return str(cell.as_py())


def _short_key(file: Any) -> object:
    """Equal for equal files, and seldom for others."""
    return file if isinstance(file, str) else (len(file), file[len(file) // 2 :][:_COMPARED_BYTES].to_pybytes())


def _fields_of(cell: object) -> list[str]:
    return list(cell) if isinstance(cell, dict) else []


def _times_in(path: str, value: object) -> Iterator[tuple[str, object]]:
    """The path and the value of each number or time in a cell. An id is neither."""
    name = plain_name(path.rpartition(".")[2])
    if isinstance(value, dict):
        for key, field in value.items():
            yield from _times_in(f"{path}.{key}", field)
    elif not _ID.search(name) and name not in _NOT_TIMES:
        first = value[0] if isinstance(value, list) and value else value
        if segments.is_time(first) or _is_range(value):
            yield path, value


def _is_range(value: object) -> bool:
    """Whether a value is two times, as in [1, 2] and "1.0-2.0"."""
    if isinstance(value, str):
        match = _RANGE.fullmatch(value.strip()) if len(value) <= _LONGEST_RANGE else None
        return match is not None and all(map(segments.is_time, match.groups()))
    return isinstance(value, list) and len(value) == 2 and all(map(segments.is_time, value))


def _holds_files(feature: Feature) -> bool:
    inner = innermost(feature)
    return "array" not in inner if isinstance(inner, dict) else not has_numbers(feature)


def _could_hold_times(feature: Feature) -> bool:
    if isinstance(feature, dict):
        return any(map(_could_hold_times, feature.values()))
    if isinstance(innermost(feature), ClassLabel):
        return False
    if isinstance(feature, Value):
        return "binary" not in feature.dtype
    is_flat_list = isinstance(feature, LISTS) and isinstance(feature.feature, Value)
    return is_flat_list or (tensor_leaf(feature) is not None and rank_of(feature) <= 1)
