"""A plan as a table for people: text for a terminal, HTML for a notebook."""

from collections.abc import Iterator, Sequence
from html import escape
from typing import Any, NamedTuple

from datasets import ClassLabel, Dataset

from procfeatures.columns.compact import could_pack, expanded, is_compact
from procfeatures.columns.marks import innermost, read_dtype, role_of
from procfeatures.columns.schema import Target, has_batch_axis, row_spec
from procfeatures.columns.shapes import Spec, shape_text, spec_of, unwrap
from procfeatures.columns.views import tensor_leaf
from procfeatures.planning.probe import Probe

_HEADER = ("column", "shape", "stored as", "read as", "why", "size")
_WORTH_COMPACTING = 1e9

RANDOM = "The outputs are random, so a stored map freezes one draw for every epoch. Pass lazy=True for fresh draws."


class Summary(NamedTuple):
    title: str
    rows: list[tuple[str, ...]]
    notes: list[str]


def size_text(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if size < 999.5 or unit == "TB":
            break
        size /= 1000
    return f"{size:.1f} {unit}" if size < 10 and unit != "B" else f"{size:,.0f} {unit}"


def summarise(target: Target, probes: Sequence[Probe]) -> Summary:
    stored = isinstance(probes[0].recipe.source, Dataset)
    counts = [len(probe.recipe.source) if stored else 1 / len(probes) for probe in probes]
    sizes = {
        name: sum(count * probe.column_bytes.get(name, 0) for count, probe in zip(counts, probes, strict=True))
        for name in target.features
    }
    rows = []
    for name, feature in expanded(target.features).items():
        spec = row_spec(target.layout.outputs[name]) if name in target.layout.outputs else spec_of(feature)
        for number, row in enumerate(_describe(name, feature, spec, target)):
            rows.append((*row, "" if number else size_text(sizes[name])))

    call = probes[0].recipe.step.call
    inputs = ", ".join(
        f"{argument}={' + '.join(map(repr, columns))}" for argument, columns in call.inputs.wiring.items()
    )
    title = (
        f"function(batch, {call.wrapped.name})"
        if probes[0].recipe.step.has_function
        else f"{call.wrapped.name}({inputs})"
    )
    total, probed = size_text(sum(sizes.values())), sum(probe.rows for probe in probes)
    notes = [
        f"About {total} on disk for {sum(counts):,} rows, judged from {min(probed, sum(counts)):,} of them."
        if stored
        else f"About {total} a row, judged from the first {probed:,}."
    ]
    if dropped := [name for name in target.policy.source if name not in target.features]:
        notes.append(f"Dropped: {', '.join(dropped)}.")
    saved = 0.74 * sum(sizes[name] for name in frozenset.intersection(*(probe.packable for probe in probes)))
    if stored and saved > _WORTH_COMPACTING:
        notes.append(f"compact=True would store the same values in about {size_text(saved)} less.")
    if target.policy.compact and not any(map(is_compact, target.features.values())):
        notes.append("compact=True saves nothing here: no column is pictures with at most 256 values a channel.")
    if stored and any(probe.random for probe in probes):
        notes.append(RANDOM)
    return Summary(title, rows, notes)


def _describe(path: str, feature: Any, spec: Spec, target: Target) -> Iterator[tuple[str, ...]]:
    if isinstance(feature, dict) and isinstance(spec, dict):
        for name, field in feature.items():
            yield from _describe(f"{path}.{name}", field, spec.get(name), target)
        return
    shape, item, _ = unwrap(spec)
    shape = (None,) if len(shape) == 1 and path.partition(".")[0] in target.layout.outputs else shape
    leaf, policy, output = tensor_leaf(feature), target.policy, target.layout.outputs.get(path)
    stored = leaf.dtype if leaf else "struct" if isinstance(item, dict) else str(item or "null")
    read = read_dtype(leaf) if leaf else stored
    packed = is_compact(target.features.get(path))
    role = role_of(path, stored)
    reasons = {
        "passed through": path.partition(".")[0] not in target.layout.outputs,
        "class names kept": isinstance(innermost(feature), ClassLabel),
        "dtypes=": path in policy.dtypes,
        "casts=": path in policy.casts,
        role[0] or "marked": read != stored and path not in policy.casts,
        "compact, lossless": packed,
        "whole: over 256 values a channel": policy.compact and not packed and could_pack(spec),
        "first axis is not the batch": not has_batch_axis(output),
    }
    why = ", ".join(reason for reason, holds in reasons.items() if holds) or "as produced"
    yield path, shape_text(shape), "uint8 codes" if packed else stored, read, why


def as_text(summary: Summary) -> str:
    table = [_HEADER, *summary.rows]
    widths = [max(len(row[column]) for row in table) for column in range(len(_HEADER))]
    table.insert(1, tuple("-" * width for width in widths))
    lines = ["  ".join([*map(str.ljust, row[:-1], widths), row[-1].rjust(widths[-1])]).rstrip() for row in table]
    return "\n".join([summary.title, *lines, *summary.notes])


def as_html(summary: Summary) -> str:
    def line(cells: Sequence[str], tag: str) -> str:
        return "<tr>" + "".join(f'<{tag} style="text-align:left">{escape(cell)}</{tag}>' for cell in cells) + "</tr>"

    body = "".join(line(row, "td") for row in summary.rows)
    notes = "".join(f"<p>{escape(note)}</p>" for note in summary.notes)
    head = f"<caption>{escape(summary.title)}</caption><thead>{line(_HEADER, 'th')}</thead>"
    return f"<table>{head}<tbody>{body}</tbody></table>{notes}"
