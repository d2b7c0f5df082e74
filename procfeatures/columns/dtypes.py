"""Dtype names, and casts that refuse to lose a value."""

import numpy as np
import torch

from procfeatures.errors import ProcFeaturesError, SchemaError

INTEGERS = ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")
FLOATS = ("float16", "bfloat16", "float32", "float64")
NUMBERS = ("bool", *INTEGERS, *FLOATS)

#: A dtype as a user may give it: "float16", `np.float16` or `torch.float16`.
DTypeLike = str | type[np.generic] | np.dtype | torch.dtype


def dtype_name(dtype: object, option: str) -> str:
    """The name of a dtype that a user gave as a string, a NumPy dtype or a torch dtype."""
    name = dtype.__name__ if isinstance(dtype, type) else str(dtype).removeprefix("torch.")
    if name not in NUMBERS:
        raise ProcFeaturesError(f"{option} is {dtype!r}, which is not a dtype. Use one of: {', '.join(NUMBERS)}.")
    return name


def held_as(name: str) -> str:
    """The dtype that holds `name` in NumPy and Arrow, neither of which has bfloat16."""
    return "float32" if name == "bfloat16" else name


def always_fits(stored: str, wanted: str) -> bool:
    """Whether every value of one dtype is also a value of the other."""
    if stored in ("int64", "uint64") and wanted in FLOATS:
        return False  # NumPy calls these casts safe, but they round above 2**53.
    return bool(np.can_cast(stored, held_as(wanted)))


def checked_cast(values: np.ndarray, dtype: str, column: str) -> np.ndarray:
    """Cast `values`. A float may be rounded to another float; any other change of value is an error."""
    with np.errstate(all="ignore"):
        result = values.astype(held_as(dtype))
        if always_fits(values.dtype.name, dtype):
            return result
        if values.dtype.kind == result.dtype.kind == "f":
            lost = np.isinf(result) & np.isfinite(values)
        else:
            lost = (result.astype(values.dtype) != values) | ((result < 0) != (values < 0))
    if lost.any():
        raise SchemaError(
            f"column {column!r} holds {values[lost].flat[0]} ({values.dtype}), which does not fit {dtype}. "
            f"Choose a wider dtype in dtypes= or casts=, such as {{{column!r}: {values.dtype.name!r}}}."
        )
    return result
