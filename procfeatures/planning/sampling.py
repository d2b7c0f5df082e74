"""Which rows of a split the probe processes."""

from collections.abc import Iterable
from itertools import islice

import numpy as np
import pyarrow as pa
from datasets import IterableDataset

from procfeatures.sources import arrow_rows, spread, tables_in
from procfeatures.transform.pipeline import Pipeline

#: Source rows, and their indices in the source.
Batch = tuple[pa.Table, np.ndarray]

_ROWS = 16
_TEXT_ROWS = 256
_STREAM_ROWS = 64  # more, because a stream cannot widen its features later


def sample(pipeline: Pipeline, brief: bool) -> tuple[Iterable[Batch], Iterable[Batch]]:
    """The batches to probe, and those to go on with if no row comes of them."""
    if isinstance(pipeline.source, IterableDataset):
        return _from_stream(pipeline, pipeline.source)
    source, transform = arrow_rows(pipeline.source), pipeline.transform
    size = 1 if transform.row_wise else pipeline.batch_size
    count = -(-len(source) // size)
    if transform.vectorised:
        wanted = int(np.clip(count // 16, _ROWS, _TEXT_ROWS))
    elif transform.row_wise and brief:
        wanted = min(_ROWS, max(4, count // 128))
    else:
        wanted = max(2, _ROWS // size)
    chosen = spread(count, wanted)

    def batch(number: int) -> Batch:
        positions = np.arange(number * size, min((number + 1) * size, len(source)))
        return source[positions[0] : positions[-1] + 1], positions

    batches = [(source[chosen.tolist()], chosen)] if transform.vectorised and count else map(batch, chosen)
    return batches, map(batch, range(count))


def _from_stream(pipeline: Pipeline, source: IterableDataset) -> tuple[Iterable[Batch], Iterable[Batch]]:
    if pipeline.transform.vectorised:
        size = min(pipeline.batch_size, _TEXT_ROWS)
    elif pipeline.transform.row_wise:
        size = 1
    else:
        size = pipeline.batch_size
    tables = tables_in(source, pipeline.schema.source, size)
    rest = ((table, np.arange(first, first + len(table))) for table, first in tables)
    return islice(rest, -(-_STREAM_ROWS // size)), rest
