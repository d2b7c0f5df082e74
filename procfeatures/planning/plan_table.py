"""Formats a plan as a table: text for a terminal, HTML for a notebook."""

from collections.abc import Iterator, Mapping, Sequence
from html import escape
from typing import NamedTuple

from datasets import ClassLabel

from procfeatures.columns.compact import could_code, expanded, is_coded, is_compact
from procfeatures.columns.features import innermost
from procfeatures.columns.read_dtypes import read_dtype
from procfeatures.columns.roles import dtypes_of
from procfeatures.columns.schema import Schema, has_batch_axis, row_spec
from procfeatures.columns.shapes import Spec, shape_text, spec_of, unwrap
from procfeatures.columns.views import tensor_leaf
from procfeatures.compat.hf_dataset import Feature
from procfeatures.errors import size_text

_HEADER = ("column", "shape", "stored as", "read as", "why", "size")


class Report(NamedTuple):
    title: str
    rows: list[tuple[str, ...]]
    notes: list[str]


def time_text(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:,.0f} h"


def describe_columns(schema: Schema, sizes: Mapping[str, float]) -> list[tuple[str, ...]]:
    """A row of the table for each column, or for each field of a column of dicts."""
    rows = []
    for name, feature in expanded(schema.features).items():
        spec = row_spec(schema.outputs[name]) if name in schema.outputs else spec_of(feature)
        for number, row in enumerate(_describe(name, feature, spec, schema)):
            rows.append((*row, "" if number else size_text(sizes[name])))
    return rows


def _describe(path: str, feature: Feature, spec: Spec, schema: Schema) -> Iterator[tuple[str, ...]]:
    if isinstance(feature, dict) and isinstance(spec, dict):
        for name, field in feature.items():
            yield from _describe(f"{path}.{name}", field, spec.get(name), schema)
        return
    shape, item, _ = unwrap(spec)
    is_output = path.partition(".")[0] in schema.outputs
    if is_output and len(shape) == 1:
        shape = (None,)  # The feature of a vector declares no length.
    stored, read = _dtypes(feature, item)
    compact = is_compact(schema.features.get(path))
    role = dtypes_of(schema.unprefixed(path), stored).why
    reasons = {
        "passed through": not is_output,
        "class names kept": isinstance(innermost(feature), ClassLabel),
        "dtypes=": path in schema.dtypes,
        "casts=": path in schema.casts,
        role or "cast on read": read != stored and path not in (*schema.casts, *schema.narrowed),
        "compact, lossless": compact or path in schema.narrowed,
        "whole: over 256 values a channel": schema.compact and not compact and could_code(spec),
        "first axis is not the batch": not has_batch_axis(schema.outputs.get(path)),
    }
    why = ", ".join(reason for reason, holds in reasons.items() if holds)
    if compact:
        stored = "uint8 codes" if is_coded(schema.features[path]) else f"{stored}, trimmed"
    yield path, shape_text(shape), stored, read, why or "as produced"


def _dtypes(feature: Feature, item: Spec) -> tuple[str, str]:
    """What a column's innermost items are stored as and read as."""
    if leaf := tensor_leaf(feature):
        return leaf.dtype, read_dtype(leaf)
    if isinstance(item, dict):
        return "struct", "struct"
    name = "null" if item is None else str(item)
    return name, name


def as_text(report: Report) -> str:
    table = [_HEADER, *report.rows]
    widths = [max(len(row[column]) for row in table) for column in range(len(_HEADER))]
    table.insert(1, tuple("-" * width for width in widths))
    lines = ["  ".join([*map(str.ljust, row[:-1], widths), row[-1].rjust(widths[-1])]).rstrip() for row in table]
    return "\n".join([report.title, *lines, *report.notes])


def as_html(report: Report) -> str:
    def line(cells: Sequence[str], tag: str) -> str:
        return "<tr>" + "".join(f'<{tag} style="text-align:left">{escape(cell)}</{tag}>' for cell in cells) + "</tr>"

    body = "".join(line(row, "td") for row in report.rows)
    notes = "".join(f"<p>{escape(note)}</p>" for note in report.notes)
    head = f"<caption>{escape(report.title)}</caption><thead>{line(_HEADER, 'th')}</thead>"
    return f"<table>{head}<tbody>{body}</tbody></table>{notes}"
