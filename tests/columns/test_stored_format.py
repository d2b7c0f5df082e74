"""The stored format, spelt out without the library's help. Users' saved data needs these to pass unchanged."""

import numpy as np
import torch
from datasets import Array2D, Array3D, Dataset, Features, List, Value, load_from_disk
from helpers import assert_same

from procfeatures import Collator, with_format


def saved(folder, columns, features):
    Dataset.from_dict(columns, Features(features)).save_to_disk(folder / "saved")
    return with_format(load_from_disk(folder / "saved"))


def test_marks(tmp_path):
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
