"""`same_bits`."""

import copy
import itertools

import numpy as np
import pyarrow as pa
import pytest
import torch

from procfeatures.hashing.equality import same_bits


@pytest.fixture
def values(make_image):
    return [
        *(0, 0.0, -0.0, float("nan"), False, "0", None, [0], [[0]], [0, 0], {"a": 0}, {"b": 0}, np.float32(0)),
        *(np.zeros(2, "f4"), -np.zeros(2, "f4"), np.zeros(2, "i4"), np.zeros((1, 2), "f4"), np.full(2, np.nan, "f4")),
        *(torch.zeros(2), torch.zeros(2, dtype=torch.bfloat16), make_image(4, 4), make_image(4, 4, 1)),
        *(pa.table({"x": [0.0]}), pa.table({"x": [-0.0]}), pa.table({"x": [float("nan")]})),
    ]


def test_a_value_equals_its_copy(values):
    assert [value for value in values if not same_bits({"x": [value]}, {"x": [copy.deepcopy(value)]})] == []


def test_no_two_of_these_are_the_same(values):
    assert [pair for pair in itertools.permutations(values, 2) if same_bits(*pair)] == []
