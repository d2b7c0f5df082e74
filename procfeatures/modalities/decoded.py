"""Inputs that were decoded once and stored, so that they can be augmented on every read."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch

from procfeatures.columns.arrays import nest
from procfeatures.columns.features import LISTS, innermost
from procfeatures.columns.shapes import Axis, Spec
from procfeatures.compat.hf_dataset import Feature
from procfeatures.compat.tensors import as_tensor
from procfeatures.modalities.base import Modality
from procfeatures.modalities.video import VideoFrames

# The bytes are stored flat, because nested lists would need an offset for every pixel.
_SPEC: dict[str, Spec] = {"decoded_bytes": Axis(None, "uint8"), "decoded_as": "string"}


def is_decoded(feature: Feature) -> bool:
    fields = innermost(feature)
    return isinstance(fields, dict) and fields.keys() == _SPEC.keys()


def encode(values: Sequence, argument: str, many: bool) -> tuple[pa.Array, Spec]:
    """Encode one column's prepared values for storage. With `many`, each row is a list of values."""
    if many:
        items, spec = encode([item for value in values for item in value], argument, False)
        return nest(items, list(map(len, values))), Axis(None, spec)
    arrays = []
    descriptions = []
    for value in values:
        extras: dict[str, object] = {}
        if isinstance(value, VideoFrames):
            extras = {"video": value.metadata}
            value = value.pixels
        elif argument == "images":
            value = as_tensor(value).permute(1, 2, 0)
            extras = {"is_image": True}
        array = np.ascontiguousarray(value)
        arrays.append(array.reshape(-1).view(np.uint8))
        descriptions.append(json.dumps({"shape": array.shape, "dtype": array.dtype.str, **extras}))
    data = nest(pa.array(np.concatenate([np.empty(0, np.uint8), *arrays])), list(map(len, arrays)))
    return pa.StructArray.from_arrays([data, pa.array(descriptions, pa.string())], list(_SPEC)), _SPEC


class _Stored(NamedTuple):
    array: np.ndarray
    description: dict[str, Any]


class DecodedModality(Modality):
    reads_files = False

    def cells(self, column: pa.ChunkedArray, feature: Feature) -> Iterator[object]:
        for chunk in column.chunks:
            for cell in chunk:
                yield list(map(_view_of, cell)) if isinstance(feature, LISTS) else _view_of(cell)

    def load(self, value: _Stored, feature: Feature | None) -> object:
        array = value.array.copy()  # A transform may work in place.
        if "video" in value.description:
            return VideoFrames(array, value.description["video"])
        return torch.from_numpy(array.transpose(2, 0, 1)) if "is_image" in value.description else array


def _view_of(cell: pa.StructScalar) -> _Stored:
    description = json.loads(cell["decoded_as"].as_py())
    return _Stored(
        cell["decoded_bytes"].values.to_numpy().view(description["dtype"]).reshape(description["shape"]), description
    )
