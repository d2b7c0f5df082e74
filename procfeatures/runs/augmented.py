"""An augmented run: inputs are decoded once if that pays, and transformed and processed on every read."""

from __future__ import annotations

import shutil
from collections.abc import Mapping, Sequence
from dataclasses import replace

from datasets import Dataset

from procfeatures.cache.key import CacheKey, cache_root
from procfeatures.columns.schema import Schema
from procfeatures.options import Options
from procfeatures.planning.plan import Plan
from procfeatures.planning.plan_table import size_text
from procfeatures.planning.probe import probe
from procfeatures.runs.crash_guard import guarded
from procfeatures.runs.lazy import LazyDataset, run_lazy
from procfeatures.runs.stored import engine_for, run_stored
from procfeatures.sources import Split, arrow_rows
from procfeatures.transform.decode_only import DecodeCall
from procfeatures.transform.pipeline import Pipeline, Skip
from procfeatures.transform.processor_call import ProcessorCall

# Beyond this a dataset outgrows memory within a few thousand rows, and reading a row takes as long as decoding it.
_MOST_ROW_BYTES = 16e6


def run_augmented(pipelines: Mapping[Split, Pipeline], options: Options) -> dict[Split, LazyDataset]:
    ready = {}
    skipped = {}
    for split, pipeline in pipelines.items():
        fatal = guarded(_decoding(pipeline, True), engine_for({split: pipeline}, options)).fatal
        keeps = _decoded_size(replace(pipeline, fatal=fatal), options)[1] is None
        first = run_stored({split: _decoding(pipeline, keeps)}, options)[split] if len(pipeline.source) else None
        skipped[split] = [] if first is None else first.skipped
        ready[split] = replace(
            _reading(pipeline, first) if first and keeps else _without(pipeline, skipped[split]), skip=False
        )
    results = run_lazy(ready)
    for split, result in results.items():
        result.skipped = skipped[split]
    return results


def with_storage(plan: Plan, pipelines: Mapping[Split, Pipeline], options: Options) -> Plan:
    """The plan, saying what is stored of each augmented split."""
    notes = []
    stored = {}
    for split, pipeline in pipelines.items():
        rows = "Rows" if split is None else f"The rows of {split!r}"
        if not isinstance(pipeline.source, Dataset):
            notes.append(f"{rows} are decoded and augmented as they are read.")
            continue
        size, obstacle = _decoded_size(pipeline, options)
        stored[split] = len(pipeline.source)
        if obstacle is None:
            notes.append(f"{rows} are decoded once, into about {size_text(size)}, and augmented on every read.")
        else:
            notes.append(f"{rows} are decoded and augmented on every read, because {obstacle}.")
    return replace(plan, unstored_rows=sum(stored.values()), random=False, more_notes=tuple(notes))


def _decoding(pipeline: Pipeline, keeps: bool) -> Pipeline:
    assert isinstance(pipeline.transform, ProcessorCall)
    call = DecodeCall(pipeline.transform, keeps)
    return replace(pipeline, transform=call, schema=Schema(pipeline.schema.source), remove_columns=None)


def _decoded_size(pipeline: Pipeline, options: Options) -> tuple[float, str | None]:
    """How much the decoded inputs take, and why they are not stored. That is None if they are."""
    decoding = _decoding(pipeline, True)
    plan = probe(decoding, brief=True)
    if plan is None:
        return 0, None
    size = plan.row_bytes * len(pipeline.source)
    root = cache_root(options.cache_dir)
    removed = pipeline.remove_columns
    if removed is not None and (kept := set(plan.pipeline.schema.outputs) - set(removed)):
        return size, f"remove_columns keeps {min(kept)!r} as it is"
    if plan.row_bytes > _MOST_ROW_BYTES:
        return size, f"each would take {size_text(plan.row_bytes)} decoded"
    free = shutil.disk_usage(next(folder for folder in (root, *root.parents) if folder.exists())).free
    if size > free / 2 and CacheKey(decoding, options.cache_dir).existing() is None:
        return size, f"decoded they would take {size_text(size)}, and {size_text(free)} is free"
    return size, None


def _reading(pipeline: Pipeline, decoded: Dataset) -> Pipeline:
    """The pipeline on its decoded rows, whose columns are put back in their order."""
    assert isinstance(pipeline.transform, ProcessorCall)
    source = arrow_rows(decoded).select_columns(list(pipeline.schema.source))
    schema = replace(pipeline.schema, source=source.features)
    return replace(pipeline, source=source, transform=pipeline.transform.for_features(source.features), schema=schema)


def _without(pipeline: Pipeline, skipped: Sequence[Skip]) -> Pipeline:
    bad = {row for row, _ in skipped}
    source = arrow_rows(pipeline.source)
    return (
        replace(pipeline, source=source.select([row for row in range(len(source)) if row not in bad]))
        if bad
        else pipeline
    )
