"""The result carries itself through the methods of `Dataset`."""

import copy
import inspect

import numpy as np
import pytest
import torch
from datasets import Array2D, ClassLabel, Dataset, DatasetDict, Features, Image, List, Value

from procfeatures import with_format
from procfeatures.read.column import ColumnReader
from procfeatures.read.dataset import ProcessedDataset
from procfeatures.runs.lazy import ALLOWED


@pytest.fixture
def data(mixed):
    def data():
        extra = mixed().add_column("id", range(6)).add_column("kind", [0, 1] * 3).add_column("number", [7, 8] * 3)
        return with_format(extra.cast_column("kind", ClassLabel(names=["a", "b"])))

    return data


CALLS = {
    "add_column": lambda d: d.add_column("new", range(len(d))),
    "add_item": lambda d: d.add_item(d[0]),
    "align_labels_with_mapping": lambda d: d.align_labels_with_mapping({"b": 0, "a": 1}, "kind"),
    "cast": lambda d: d.cast(Features({**d.features, "number": Value("int16")})),
    "cast_column": lambda d: d.cast_column("number", Value("int16")),
    "class_encode_column": lambda d: d.class_encode_column("number"),
    "filter": lambda d: d.filter(lambda row: row["precise"] > 1),
    "flatten": lambda d: d.flatten(),
    "flatten_indices": lambda d: d.flatten_indices(),
    "map": lambda d: d.map(lambda row: {**row, "new": row["label"] + 1}),
    "remove_columns": lambda d: d.remove_columns("number"),
    "rename_column": lambda d: d.rename_column("number", "other"),
    "rename_columns": lambda d: d.rename_columns({"number": "other"}),
    "repeat": lambda d: d.repeat(2),
    "select": lambda d: d.select([4, 1]),
    "select_columns": lambda d: d.select_columns([name for name in d.column_names if name not in ("kind", "number")]),
    "shard": lambda d: d.shard(2, 1),
    "shuffle": lambda d: d.shuffle(seed=1),
    "skip": lambda d: d.skip(2),
    "sort": lambda d: d.sort("label", reverse=True),
    "take": lambda d: d.take(2),
    "train_test_split": lambda d: d.train_test_split(2, stratify_by_column="kind", seed=0)["test"],
    "with_format": lambda d: d.with_format("torch"),
}
TESTED_APART = {"batch", "to_iterable_dataset"}
# They change the dataset in place, make one from elsewhere, hand reading to the user, or return something else.
OTHERS = {
    *("set_format", "reset_format", "formatted_as", "set_transform", "with_transform", "iter", "unique"),
    *("cleanup_cache_files", "save_to_disk", "load_from_disk", "push_to_hub"),
    *("get_nearest_examples", "get_nearest_examples_batch", "search", "search_batch"),
}


def public_methods():
    methods = {name for name, member in inspect.getmembers(Dataset, callable) if not name.startswith("_")}
    return {name for name in methods if "index" not in name and not name.startswith("from_")}


def test_every_public_method_is_accounted_for():
    exports = {name for name in public_methods() if name.startswith("to_")}
    assert public_methods() - exports - set(CALLS) - TESTED_APART - OTHERS == set()
    assert exports.isdisjoint(ALLOWED)


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("shuffled", [False, True])
def test_method_keeps_values_features_dtypes_and_class(name, shuffled, assert_same, data, read_as):
    before = data()
    after = CALLS[name](before.shuffle(seed=0) if shuffled else before)
    assert type(after) is ProcessedDataset
    assert {column: after.features[column] for column in read_as} == {c: before.features[c] for c in read_as}
    for row in after:
        assert_same({column: row[column] for column in read_as}, {c: before[int(row["id"])][c] for c in read_as})


@pytest.mark.newest
def test_batch(dtypes_of, mixed, read_as):
    assert dtypes_of(with_format(mixed()).batch(2)[0]) == read_as


def test_class_names_are_made_from_values_and_not_from_tensors(data):
    assert data().class_encode_column("number").features["number"].names == ["7", "8"]


def test_format_columns_follow(data):
    chosen = data().with_format("numpy", columns=["half", "label"])
    assert set(chosen.rename_column("half", "h").map(lambda row: {"new": 1}).shuffle()[0]) == {"h", "label", "new"}
    assert set(chosen.filter(lambda row: row["id"] > 1).remove_columns("half")[0]) == {"label"}
    assert set(chosen.add_item(data()[0])[-1]) == {"half", "label"}


def test_a_dict_of_them_carries_too(data, dtypes_of, read_as):
    splits = DatasetDict(train=data()).map(lambda row: {"new": 1}).with_format("numpy").shuffle().flatten_indices()
    assert dtypes_of(splits["train"].select_columns(list(read_as))[0]) == read_as


@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize("type", ["torch", "numpy"])
def test_functions_see_true_dtypes(batched, type, dtypes_of, mixed, read_as):
    seen = []
    source = with_format(mixed(), type)
    source.map(lambda row: seen.append(dtypes_of(row)), batched=batched)
    source.filter(lambda row: seen.append(dtypes_of(row)) or row["label"] > 2, batched=batched)
    assert seen == [read_as] * (2 if batched else 12)


def test_map_options(assert_same, data):
    def function(half, index, rank, scale):
        return {"new": half * scale, "index": index}

    result = data().map(
        function, True, True, input_columns="half", fn_kwargs={"scale": 2}, remove_columns="half", num_proc=2
    )
    assert "half" not in result.column_names
    assert_same(result[4]["new"], torch.tensor([1, 8], dtype=torch.float16))
    assert result[:]["index"].tolist() == list(range(6))
    assert len(data().filter(lambda label, index: label == index, with_indices=True, input_columns="label")) == 6


def test_async_functions(data):
    async def double(row):
        return {"new": row["precise"] * 2}

    assert data().map(double)[0]["new"].item() == 0.2


def test_a_column_changed_in_place_is_stored_as_before(data):
    def function(row):
        row["input_ids"] += 1
        row["bytes"] = row["bytes"].flip(0)
        return row

    result = data().map(function)
    assert result.features == data().features
    assert (result[0]["input_ids"].tolist(), result[0]["bytes"].tolist()) == ([30002, 1], [[0, 1], [255, 0]])


def test_new_shapes_and_dtypes_win_and_are_never_mislabelled(data):
    def function(row):
        grid = row["bytes"].reshape(1, 4) if row["label"] > 3 else row["bytes"]
        return {"bytes": grid, "label": row["label"] / 2, "new": np.ones((2, 3), "int8"), "labels": np.int16(1)}

    result = data().map(function, writer_batch_size=2)
    assert result.features["bytes"] == List(List(Value("uint8")))
    assert result.features["new"] == Array2D((2, 3), "int8")
    assert (result[5]["bytes"].shape, result[1]["label"].item(), result[0]["labels"].dtype) == (
        (1, 4),
        0.5,
        torch.int64,
    )


def test_a_lossy_cast_does_not_leak_into_storage(mixed):
    source = with_format(mixed(), casts={"precise": "float16"})
    assert source.map(lambda row: {**row, "new": 1}).with_format(None)[0]["precise"] == 0.1


def test_images_pass_through_a_map_and_can_be_made_by_one(encoded, make_image):
    source = with_format(Dataset.from_dict({"image": [encoded(make_image(8, 8))]}).cast_column("image", Image()))
    result = source.map(lambda row: {**row, "thumbnail": make_image(4, 4)})
    assert result.features == Features(image=Image(), thumbnail=Image())


def test_a_batched_map_may_change_the_number_of_rows(assert_same, data):
    source = data()
    result = source.map(lambda batch: {"x": batch["half"].flatten()}, batched=True, remove_columns=source.column_names)
    assert_same(result[:4]["x"], torch.tensor([0.5, 0, 0.5, 1], dtype=torch.float16))


def test_a_function_converts_only_the_columns_that_it_reads(monkeypatch):
    dataset = with_format(Dataset.from_dict({"a": [1, 2, 3], "input_ids": [[1], [2, 3], [4]]}))
    converted = set()
    resolve = ColumnReader.resolve
    monkeypatch.setattr(ColumnReader, "resolve", lambda own, array: converted.add(own.name) or resolve(own, array))
    for batched in (False, True):
        assert dataset.filter(lambda row: row["a"] > 1, batched=batched).to_dict()["a"] == [2, 3]
        mapped = dataset.map(lambda row: row | {"b": row["a"] + 1}, batched=batched, remove_columns="a")
        assert mapped.to_dict() == {"input_ids": [[1], [2, 3], [4]], "b": [2, 3, 4]}
    assert converted == {"a"}


def test_a_row_that_is_edited_in_place_and_copied():
    def edit(row):
        row["input_ids"] += 1
        assert type(copy.deepcopy(row)) is dict
        return {"c": 0} | row.copy()

    dataset = with_format(Dataset.from_dict({"a": [1, 2], "input_ids": [[1], [2, 3]]}))
    assert dataset.map(edit).to_dict() == {"a": [1, 2], "input_ids": [[2], [3, 4]], "c": [0, 0]}


def test_a_function_may_return_the_same_dict_each_time(data):
    result = {}

    def reusing(row):
        result["next"] = row["id"] + 1
        return result

    async def reusing_later(row):
        return reusing(row)

    for function in (reusing, reusing_later):
        assert data().map(function)[:]["next"].tolist() == [1, 2, 3, 4, 5, 6]
