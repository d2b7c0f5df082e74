"""compact=True is lossless, small and self-describing."""

import logging

import numpy as np
import pytest
import torch
import transformers
from datasets import Array3D, Dataset, DatasetDict, load_from_disk
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from procfeatures import Collator, infer_features, loader, map_with_processor, with_format
from procfeatures.columns.compact import is_compact, to_compact


@given(
    arrays.arrays(
        st.sampled_from(["f2", "f4"]), st.tuples(st.integers(1, 2), st.integers(1, 3), st.integers(0, 9), st.just(7))
    ),
    st.booleans(),
)
def test_any_floats_come_back_bit_for_bit(assert_same, row, guess):
    formula = np.full((row.shape[1], 2), 127.5, "f4") if guess else None
    assert_same(to_compact(row, formula).expand(), row)


@pytest.mark.parametrize(
    "options", [{}, {"dtypes": {"pixel_values": "float16"}}, {"casts": {"pixel_values": "bfloat16"}}]
)
@pytest.mark.parametrize("name", ["vit", "resnet", pytest.param("pil", marks=pytest.mark.newest)])
def test_reads_equal_those_of_whole_floats(name, options, request, assert_same, image_dataset):
    processor = transformers.CLIPImageProcessorPil() if name == "pil" else request.getfixturevalue(name)
    whole, compact = (map_with_processor(image_dataset(4), processor, compact=c, **options) for c in (False, True))
    assert is_compact(compact.features["pixel_values"])
    assert whole.data.nbytes / compact.data.nbytes > (1.9 if "dtypes" in options else 3.8)
    for read in (list, lambda d: d[[3, 1]], lambda d: d[:0], lambda d: d.with_format("numpy")["pixel_values"][1]):
        assert_same(read(compact), read(whole))
    assert_same(next(iter(loader(compact, processor, batch_size=3))), Collator(whole, processor)(list(whole)[:3]))


def test_ragged_images_with_workers(assert_same, boxes_dataset, small_detr):
    detr = small_detr()
    whole = map_with_processor(boxes_dataset(), detr)
    compact = map_with_processor(boxes_dataset(), detr, compact=True, num_proc=2, batch_size=1)
    assert is_compact(compact.features["pixel_values"])
    assert_same(next(iter(loader(compact, detr, batch_size=3))), Collator(whole, detr)(list(whole)))


def test_it_describes_itself(vit, tmp_path, assert_same, image_dataset):
    compact = map_with_processor(image_dataset(3), vit, compact=True)
    compact.save_to_disk(tmp_path / "saved")
    compact.to_parquet(tmp_path / "saved.parquet")
    for loaded in (load_from_disk(tmp_path / "saved"), Dataset.from_parquet(str(tmp_path / "saved.parquet"))):
        assert_same(with_format(loaded)[:], compact[:])
        assert set(loaded.with_format("torch")[0]["pixel_values"]) == {"codes", "table", "formula"}
        assert with_format(loaded, casts={"pixel_values": "float16"})[0]["pixel_values"].dtype == torch.float16
    assert_same(list(compact.to_iterable_dataset()), list(compact))
    assert_same(compact.shuffle(seed=0).flatten_indices().flatten().add_item(compact[0])[-1], compact[0])


@pytest.mark.parametrize("change", [lambda x: x, lambda x: x.flip(2), lambda x: x + torch.arange(224) / 999])
def test_later_maps(vit, change, assert_same, image_dataset):
    compact = map_with_processor(image_dataset(3), vit, compact=True)
    mapped = compact.map(lambda row: {"pixel_values": change(row["pixel_values"]), "mean": row["pixel_values"].mean()})
    assert_same(list(mapped["pixel_values"]), [change(row) for row in compact["pixel_values"]])
    assert_same(list(mapped["mean"]), [row.mean() for row in compact["pixel_values"]])


def test_a_late_row_that_does_not_fit_makes_the_column_whole(bert, caplog, assert_same, by_function, late):
    noise = np.random.default_rng(0).random((3, 20, 20), np.float32)
    rows = late(noise.round(1), noise)
    with caplog.at_level(logging.WARNING, "procfeatures"):
        processed = by_function(bert, rows, compact=True, batch_size=1)
    assert "stored whole" in caplog.text
    assert processed.features["x"] == Array3D((3, 20, 20), "float32")
    assert_same(processed.with_format("numpy")[:]["x"], np.stack(rows))


def test_the_plan_says_what_is_stored_whole(bert, assert_same):
    noise = np.random.default_rng(0).random((2, 3, 20, 20), np.float32)
    splits = DatasetDict(a=Dataset.from_dict({"row": [0]}), b=Dataset.from_dict({"row": [1]}))

    def function(batch, _):
        return {"x": [noise[row] if row else noise[row].round(1) for row in batch["row"]]}

    assert "whole: over 256 values" in str(infer_features(splits, bert, function=function, compact=True))
    processed = map_with_processor(splits, bert, function=function, compact=True)
    assert processed["a"].features == processed["b"].features
    assert_same(processed["a"].with_format("numpy")[0]["x"], noise[0].round(1))
