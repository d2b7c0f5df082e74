"""A hash of each source row's inputs, by which its outputs are found in an earlier result."""

import numpy as np
import pyarrow as pa
import xxhash

from procfeatures.columns.views import viewer
from procfeatures.inputs.arguments import Inputs

#: A hash of a row's input cells, and the sum of the `content_at` of the files that they name.
ROW_KEY = np.dtype([("cells", "S16"), ("files", "<u8")])


def hash_cells(table: pa.Table, inputs: Inputs) -> np.ndarray:
    hashes = [xxhash.xxh3_128() for _ in range(len(table))]
    for name in inputs.used:
        chunks = table[name].chunks
        cells = (cell for chunk in chunks for cell in map(viewer(chunk, inputs.features[name]), range(len(chunk))))
        for hash, cell in zip(hashes, cells, strict=True):
            _feed(hash, cell)
    return np.array([hash.digest() for hash in hashes], ROW_KEY["cells"])


def _feed(hash: xxhash.xxh3_128, value: object) -> None:
    if isinstance(value, bytes):
        hash.update(b"%d:" % len(value))
        hash.update(value)
    elif isinstance(value, np.ndarray):
        hash.update(f"{value.dtype}{value.shape}".encode())
        hash.update(value.tobytes())
    elif isinstance(value, (dict, list, tuple)):
        hash.update(b"%d(" % len(value))
        for item in value.items() if isinstance(value, dict) else value:
            _feed(hash, item)
    else:
        hash.update(ascii(value).encode() + b",")
