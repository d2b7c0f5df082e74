"""The stored format, spelt out without the library's help. Users' saved data needs these to pass unchanged."""

import json

import numpy as np
import pytest
import torch
from columns import format_1_calls
from datasets import Array2D, Array3D, Dataset, Features, List, Value, concatenate_datasets, load_from_disk

from procfeatures import Collator, with_format


def saved(folder, columns, features):
    Dataset.from_dict(columns, Features(features)).save_to_disk(folder / "saved")
    return with_format(load_from_disk(folder / "saved"))


def test_marks(tmp_path, assert_same):
    features = {
        "ids": List(Value("uint16", id="procfeatures:int64")),
        "pixels": Array2D((1, 1), "float32", id="their own id procfeatures:bfloat16"),
    }
    row = saved(tmp_path, {"ids": [[7]], "pixels": [[[0.5]]]}, features)[0]
    assert_same(row, {"ids": torch.tensor([7]), "pixels": torch.tensor([[0.5]], dtype=torch.bfloat16)})


def test_padded_labels(tmp_path, t5):
    data = saved(tmp_path, {"labels": [[5, 1, 0]]}, {"labels": List(Value("int64", id="procfeatures-padded"))})
    assert Collator(data, t5)([data[0]])["labels"].tolist() == [[5, 1, -100]]


def test_compact_columns(tmp_path):
    feature = {
        "codes": Array3D((1, 1, 2), "uint8"),
        "table": Array2D((1, 256), "float32"),
        "formula": Array2D((1, 2), "float32", id="procfeatures-compact-1"),
    }
    rows = [
        {"codes": [[[0, 3]]], "table": [(np.arange(256) - 1) / 2], "formula": [[1, 2]]},
        {"codes": [[[0, 3]]], "table": [np.arange(256) ** 2], "formula": [[np.nan, np.nan]]},
    ]
    assert saved(tmp_path, {"x": rows}, {"x": feature})[:]["x"].tolist() == [[[[-0.5, 1.0]]], [[[0.0, 9.0]]]]


def test_trimmed_columns(tmp_path):
    feature = {
        "values": List(List(Value("float32"))),
        "fill": Value("float32", id="procfeatures-compact-2"),
        "full_shape": List(Value("int32")),
    }
    rows = [
        {"values": [[1, 2]], "fill": -1, "full_shape": [2, 3]},
        {"values": [[3], [4]], "fill": 0, "full_shape": [2, 3]},
    ]
    expected = [[[1, 2, -1], [-1, -1, -1]], [[3, 0, 0], [4, 0, 0]]]
    assert saved(tmp_path, {"x": rows}, {"x": feature})[:]["x"].tolist() == expected


@pytest.mark.slow
@pytest.mark.newest
def test_data_of_format_1_reads_and_collates_as_it_did_and_joins_new_data():
    expected, calls = json.loads((format_1_calls.FOLDER / "read.json").read_text()), format_1_calls.calls()
    assert list(calls) == list(expected)
    for name, (source, processor, make) in calls.items():
        old = with_format(load_from_disk(format_1_calls.FOLDER / name))
        assert format_1_calls.read(old, processor) == expected[name]
        joined = with_format(concatenate_datasets([old, make(source, processor)]))
        assert len(joined) == 2 * len(old)
        assert format_1_calls.as_json(Collator(joined, processor)(list(old))) == expected[name]["batch"]
