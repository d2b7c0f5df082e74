"""A streaming run: rows are processed as they are iterated over."""

from collections.abc import Mapping
from functools import partial

import numpy as np
import pyarrow as pa
from datasets import IterableDataset

from procfeatures.compat.hf_stream import TableFunction
from procfeatures.errors import logger
from procfeatures.planning.splits import plan_splits, planned
from procfeatures.read.base import Format
from procfeatures.read.iterable_dataset import ProcessedStream
from procfeatures.sources import Split, map_stream
from procfeatures.transform.base import Transform
from procfeatures.transform.function import FunctionCall
from procfeatures.transform.pipeline import Pipeline, Skip, concatenated


def run_streaming(pipelines: Mapping[Split, Pipeline]) -> dict[Split, ProcessedStream]:
    return {split: _stream(pipeline) for split, pipeline in planned(pipelines, plan_splits(pipelines)).items()}


def _stream(pipeline: Pipeline) -> ProcessedStream:
    assert isinstance(pipeline.source, IterableDataset)
    skipped: list[Skip] = []
    detached = pipeline.detached()
    start = partial(_start, detached, skipped)
    prepare = partial(_prepare, detached.transform)
    schema = pipeline.schema
    tables = map_stream(pipeline.source, schema.source, pipeline.batch_size, schema.features, start, prepare=prepare)
    return ProcessedStream.wrap(tables, Format(), skipped)


def _prepare(transform: Transform) -> None:
    """Between two passes, a training loop may have changed what the function reads."""
    if isinstance(transform, FunctionCall) and transform.other_workers is not None:
        transform.other_workers.note_outside_change()


def _start(pipeline: Pipeline, skipped: list[Skip]) -> TableFunction:
    """Begin one pass. A shuffled stream reads its shards in threads, so each pass has a processor of its own."""
    schema = pipeline.schema
    pipeline = pipeline.private()
    seen = set(skipped)

    def process(table: pa.Table, first: int) -> pa.Table:
        nonlocal schema
        chunks = list(pipeline.run(table, np.arange(first, first + len(table)), schema))
        schema = chunks[-1].schema
        for row in (row for chunk in chunks for row in chunk.skipped if row not in seen):
            logger.warning("Skipped: %s, %s.", pipeline.where([row[0]]), row[1])
            skipped.append(row)
        return concatenated(chunks, schema)

    return process
