"""An augmented run: inputs are decoded once if that is worthwhile, then augmented and processed on every read."""

from __future__ import annotations

import shutil
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
from datasets import Dataset

from procfeatures.cache.key import CacheKey
from procfeatures.cache.paths import cache_root
from procfeatures.columns.schema import Schema
from procfeatures.compat.global_state import keep_random_state
from procfeatures.errors import ProcFeaturesError, size_text
from procfeatures.options import Options
from procfeatures.planning.plan import Plan
from procfeatures.planning.probe import probe
from procfeatures.read.dataset import ProcessedDataset
from procfeatures.runs.crash_guard import guarded
from procfeatures.runs.lazy import LazyDataset, run_lazy
from procfeatures.runs.stored import engine_for, run_stored
from procfeatures.sources import Split, arrow_rows
from procfeatures.transform.decode_only import IS_LONG, DecodeCall, LongAudioCall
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
            on_read = _without_rows(pipeline, [row for row, _ in skipped[split]])
        if first_pass:
            on_read, too_long = _without_long_audio(on_read, first_pass)
            skipped[split] = sorted([*skipped[split], *too_long])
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
        assert isinstance(pipeline.transform, ProcessorCall) and pipeline.transform.augmenter is not None
        notes += pipeline.transform.augmenter.remaining.notes()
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
    return replace(plan, unstored_rows=sum(stored.values()), random=False, more_notes=tuple(dict.fromkeys(notes)))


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
    if removed is not None and (kept := set(plan.pipeline.schema.outputs) - {IS_LONG, *removed}):
        return size, f"remove_columns keeps {min(kept)!r} as it is"
    if pipeline.transform.inputs.draws_clips:
        return size, "each read takes another clip"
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


def _without_rows(pipeline: Pipeline, rows: Sequence[int] | np.ndarray) -> Pipeline:
    if not len(rows):
        return pipeline
    source = arrow_rows(pipeline.source)
    return replace(pipeline, source=source.select(np.delete(np.arange(len(source)), rows)))


def _without_long_audio(pipeline: Pipeline, first_pass: ProcessedDataset) -> tuple[Pipeline, list[Skip]]:
    """Try the transform on the audio that is too long as it is, and leave out the rows that it does not shorten.

    This is not part of the first pass, so that its cached result serves any transform.
    """
    long = np.flatnonzero(first_pass.data.column(IS_LONG).to_numpy())
    if not long.size:
        return pipeline, []
    assert isinstance(pipeline.transform, ProcessorCall)
    schema = Schema(pipeline.schema.source)
    trying = replace(pipeline, transform=LongAudioCall(pipeline.transform), schema=schema, remove_columns=None, seed=0)
    source = arrow_rows(pipeline.source)
    bad = [row for row, _ in first_pass.skipped]
    positions = np.delete(np.arange(len(source) + len(bad)), bad)  # of the rows in the user's dataset
    skipped: list[Skip] = []
    with keep_random_state():
        for row in long.tolist():
            chunks = trying.run(source[row : row + 1], positions[row : row + 1], schema)
            skipped += [skip for chunk in chunks for skip in chunk.skipped]
    if skipped:
        first = f"{pipeline.where([skipped[0][0]])}, {skipped[0][1]}."
        if len(skipped) == len(source):
            raise ProcFeaturesError(f"Every row failed, so none is skipped. {first}")
        count = f"{len(skipped)} of {len(source) + len(bad)}"
        warnings.warn(f"Skipped {count} rows; the result's .skipped lists them. The first: {first}", stacklevel=5)
    return _without_rows(pipeline, np.searchsorted(positions, [position for position, _ in skipped])), skipped
