"""An augmented run: inputs are decoded once if that is worthwhile, then augmented and processed on every read."""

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

# The largest decoded row that is stored. With larger ones, a dataset outgrows memory within a few thousand rows, and
# reading a row takes as long as decoding it.
_MOST_ROW_BYTES = 16e6


def run_augmented(pipelines: Mapping[Split, Pipeline], options: Options) -> dict[Split, LazyDataset]:
    ready = {}
    skipped = {}
    for split, pipeline in pipelines.items():
        fatal = guarded(_decoding_pipeline(pipeline, True), engine_for({split: pipeline}, options)).fatal
        _, obstacle = _decoded_size(replace(pipeline, fatal=fatal), options)
        stores_decoded = obstacle is None
        # The first pass finds the bad rows, and stores the decoded inputs unless there is an obstacle.
        first_pass = None
        if len(pipeline.source):
            first_pass = run_stored({split: _decoding_pipeline(pipeline, stores_decoded)}, options)[split]
        skipped[split] = [] if first_pass is None else first_pass.skipped
        if first_pass and stores_decoded:
            on_read = _on_decoded_rows(pipeline, first_pass)
        else:
            on_read = _without_skipped_rows(pipeline, skipped[split])
        ready[split] = replace(on_read, skip=False)
    results = run_lazy(ready)
    for split, result in results.items():
        result.skipped = skipped[split]
    return results


def with_storage(plan: Plan, pipelines: Mapping[Split, Pipeline], options: Options) -> Plan:
    """The plan, with a note for each augmented split on what is stored."""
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


def _decoding_pipeline(pipeline: Pipeline, keeps: bool) -> Pipeline:
    """A pipeline that only decodes the inputs. Without `keeps` it stores none of them, and only finds bad rows."""
    assert isinstance(pipeline.transform, ProcessorCall)
    call = DecodeCall(pipeline.transform, keeps)
    return replace(pipeline, transform=call, schema=Schema(pipeline.schema.source), remove_columns=None)


def _decoded_size(pipeline: Pipeline, options: Options) -> tuple[float, str | None]:
    """The size of the decoded inputs in bytes, and the reason not to store them, or None if there is none."""
    decoding = _decoding_pipeline(pipeline, True)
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


def _on_decoded_rows(pipeline: Pipeline, decoded: Dataset) -> Pipeline:
    """The pipeline with the decoded rows as its source. Their columns are put back in the original order."""
    assert isinstance(pipeline.transform, ProcessorCall)
    source = arrow_rows(decoded).select_columns(list(pipeline.schema.source))
    schema = replace(pipeline.schema, source=source.features)
    return replace(pipeline, source=source, transform=pipeline.transform.for_features(source.features), schema=schema)


def _without_skipped_rows(pipeline: Pipeline, skipped: Sequence[Skip]) -> Pipeline:
    bad = {row for row, _ in skipped}
    source = arrow_rows(pipeline.source)
    if not bad:
        return pipeline
    return replace(pipeline, source=source.select([row for row in range(len(source)) if row not in bad]))
