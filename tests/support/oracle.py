"""Comparisons that take the processor called directly as the oracle."""

from collections.abc import Mapping

import numpy as np
import torch

MARKED = {"input_ids", "attention_mask", "token_type_ids", "special_tokens_mask", "mm_token_type_ids"}


def dtypes_of(row):
    return {name: str(value.dtype).removeprefix("torch.") for name, value in row.items()}


def same(found, expected):
    """Equal in structure, dtype, shape and every bit."""
    if isinstance(expected, Mapping):
        return set(found) == set(expected) and all(same(found[name], expected[name]) for name in expected)
    if isinstance(expected, (list, tuple)) or getattr(expected, "dtype", None) == np.dtype(object):
        return len(found) == len(expected) and all(map(same, found, expected))
    if not isinstance(expected, (torch.Tensor, np.ndarray, np.generic)):
        return bool(found == expected)
    if type(found) is not type(expected) or (found.dtype, found.shape) != (expected.dtype, expected.shape):
        return False
    return _bytes(found) == _bytes(expected)


def _bytes(value):
    if isinstance(value, torch.Tensor):
        value = (value.float() if value.dtype == torch.bfloat16 else value).numpy()
    return value.tobytes()


def assert_same(found, expected):
    assert same(found, expected), f"found {found!r:.1500}\nexpected {expected!r:.1500}"


def unbatched(output):
    """A single-row call's outputs less the batch axis, in the dtypes that marks give them."""
    return {name: value[0].long() if name in MARKED else value[0] for name, value in output.items()}


def assert_rows(processed, outputs):
    """Each row holds the processor's outputs for that row alone."""
    rows = list(processed)
    assert len(rows) == len(outputs)
    for row, output in zip(rows, outputs, strict=True):
        assert_same({name: row[name] for name in output}, unbatched(output))
