"""Processing one of the probe's batches again, to compare its tables."""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa

from procfeatures.columns.schema import Schema
from procfeatures.errors import ProcFeaturesError, TransientError
from procfeatures.transform.pipeline import Chunk, Pipeline

#: Source rows, and their indices in the source.
Batch = tuple[pa.Table, np.ndarray]


def tables_for(pipeline: Pipeline, batch: Batch, schema: Schema) -> list[pa.Table] | None:
    """None if the batch fails."""
    try:
        return tables_of(pipeline.run(*batch, schema))
    except TransientError:
        raise
    except ProcFeaturesError:
        return None


def tables_of(chunks: Iterable[Chunk]) -> list[pa.Table]:
    return [chunk.table for chunk in chunks if chunk.table]
