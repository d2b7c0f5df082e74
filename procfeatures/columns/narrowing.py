"""Storing maps and masks in the narrowest dtype that holds their values."""

import numpy as np
import pyarrow as pa

from procfeatures.columns.arrays import is_list, storage
from procfeatures.columns.roles import is_labels
from procfeatures.columns.shapes import Axis, Spec, unwrap

# Each holds all values of the one before, so rows widen to the same dtype in any order.
_LADDER = ("uint8", "int16", "int32")


def narrowest(name: str, array: pa.Array, spec: Spec) -> str | None:
    """The dtype for an output that is a map or a mask, which may be its own. None for any other output."""
    shape, dtype, holes = unwrap(spec)
    is_map = "mask" in name or name.endswith("maps") or is_labels(name)
    if not is_map or holes or len(shape) < 3 or dtype not in ("int16", "int32", "int64", "float32"):
        return None
    while is_list(storage(array).type):
        array = storage(array).flatten()
    values = array.to_numpy(zero_copy_only=False)
    if dtype == "float32":
        with np.errstate(invalid="ignore"):
            return "uint8" if values.astype(np.uint8).astype(np.float32).tobytes() == values.tobytes() else "float32"
    low, high = values.min(initial=0), values.max(initial=0)
    return next((each for each in _LADDER if np.iinfo(each).min <= low and high <= np.iinfo(each).max), "int64")


def with_dtype(spec: Spec, dtype: str) -> Spec:
    return spec._replace(item=with_dtype(spec.item, dtype)) if isinstance(spec, Axis) else dtype
