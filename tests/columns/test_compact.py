"""compact=True is lossless, small and self-describing."""

import logging
from itertools import chain

import numpy as np
import pytest
import torch
import transformers
from datasets import Array3D, Dataset, DatasetDict, load_from_disk
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from procfeatures import Collator, check, infer_features, loader, map_with_processor, pack, with_format
from procfeatures.collate.cells import Cells
from procfeatures.columns.compact import is_compact, to_coded
from procfeatures.columns.padding import Padding
from procfeatures.columns.trimmed import is_trimmed, to_trimmed


@given(
    arrays.arrays(
        st.sampled_from(["f2", "f4"]), st.tuples(st.integers(1, 2), st.integers(1, 3), st.integers(0, 9), st.just(7))
    ),
    st.booleans(),
)
def test_any_floats_come_back_bit_for_bit(assert_same, row, guess):
    formula = np.full((row.shape[1], 2), 127.5, "f4") if guess else None
    assert_same(to_coded(row, formula).expand(), row)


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
    assert "compact=True cannot shrink" in caplog.text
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


@given(
    arrays.arrays(
        st.sampled_from(["f2", "f4", "f8"]),
        arrays.array_shapes(min_side=0),
        elements=st.sampled_from([0.0, -0.0, 1.5, np.nan]),
    )
)
def test_trimming_keeps_every_bit(assert_same, row):
    assert_same(to_trimmed(row).expand(), row)
    assert_same(to_trimmed(row).with_axis().expand(), row[None])


def clips(clip, *seconds):
    return Dataset.from_dict({"audio": [{"array": clip(each), "sampling_rate": 16000} for each in seconds]})


@pytest.mark.parametrize("options", [{}, {"dtypes": {"input_features": "float16"}}])
def test_whispers_short_clips_take_a_fifth(options, whisper, clip, tmp_path, assert_same):
    source = clips(clip, 2, 5, 3.3).add_column("text", ["a", "b c", "d"])
    whole, compact = (map_with_processor(source, whisper, compact=each, **options) for each in (False, True))
    assert compact.data.nbytes < whole.data.nbytes / 5
    compact.to_parquet(tmp_path / "saved.parquet")
    loaded = Dataset.from_parquet(str(tmp_path / "saved.parquet"))
    for read in (list, lambda d: d[[2, 0]], lambda d: list(d.to_iterable_dataset())):
        assert_same(read(with_format(loaded)), read(whole))
    expected = Collator(whole, whisper)(list(whole))
    assert_same(next(iter(loader(compact, whisper, batch_size=3))), expected)
    assert_same(Collator(loaded, whisper)(list(loaded)), expected)
    assert with_format(loaded, casts={"input_features": "bfloat16"})[0]["input_features"].dtype == torch.bfloat16
    doubled = compact.map(lambda row: {"input_features": 2 * row["input_features"]})
    assert is_trimmed(doubled.features["input_features"]) or options  # float16 is read, and so mapped, as float32
    assert_same(doubled[1]["input_features"], 2 * whole[1]["input_features"])
    assert str(check(compact, whisper)) == str(check(whole, whisper))


def test_padding_along_the_first_axis_and_of_a_waveform(clip, assert_same):
    padded = {"processor_kwargs": {"padding": "max_length", "max_length": 64000}}
    for extractor, options in (
        (transformers.ASTFeatureExtractor(), {}),
        (transformers.Wav2Vec2FeatureExtractor(), padded),
    ):
        source = clips(clip, 0.5, 1)
        whole, compact = (map_with_processor(source, extractor, compact=each, **options) for each in (False, True))
        assert compact.data.nbytes < whole.data.nbytes / 4
        assert_same(list(compact), list(whole))
        assert_same(next(iter(loader(compact, extractor, batch_size=2))), Collator(whole, extractor)(list(whole)))


@pytest.mark.parametrize("shape", [(40, 50), (2, 40, 50)])
def test_one_late_padded_row_trims_the_column(shape, bert, assert_same, by_function, late):
    noise = np.random.default_rng(0).random(shape, np.float32)
    padded = np.where(np.arange(50) < 10, noise, np.float32(-1))
    assert not is_compact(by_function(bert, [noise] * 3, compact=True).features["x"])
    for rows in (late(noise, padded), late(noise.round(1), padded)):
        processed = by_function(bert, rows, compact=True, batch_size=1)
        assert is_trimmed(processed.features["x"])
        assert_same(processed.with_format("numpy")[:]["x"], np.stack(rows))


def test_the_plan_says_what_trimming_would_save(clip):
    source = clips(clip, 3).select([0] * 2000)
    extractor = transformers.WhisperFeatureExtractor()
    assert "compact=True would store the same values in about 1.7 GB less" in str(infer_features(source, extractor))
    assert "float32, trimmed" in str(infer_features(source, extractor, compact=True))


def padded_ones(*shape):
    values = np.zeros(shape, np.float32)
    values[:10] = 1
    return values


def test_beside_tokens_only_media_are_trimmed_and_both_pack(bert, assert_same):
    def function(batch, _):
        return {
            "input_ids": [[5] * length for length in batch["length"]],
            "weights": [padded_ones(length) for length in batch["length"]],
            "input_features": [padded_ones(100, 30) for _ in batch["length"]],
        }

    source = Dataset.from_dict({"length": [1500, 1400, 90]})
    whole, compact = (map_with_processor(source, bert, function=function, compact=each) for each in (False, True))
    assert [name for name, feature in compact.features.items() if is_trimmed(feature)] == ["input_features"]
    for found, expected in zip(pack(compact, 2048), pack(whole, 2048), strict=True):
        assert_same(found["weights"], expected["weights"])
        assert_same(*(list(chain(*row["input_features"].values())) for row in (found, expected)))


@pytest.mark.parametrize("trailing", [(), (3,)])
def test_trimmed_rows_are_padded_as_arrays_are(trailing, assert_same):
    rows = [padded_ones(length, *trailing) for length in (30, 20)]
    trimmed = list(map(to_trimmed, rows))
    padding = Padding(Cells(trimmed).lengths("weights"), None, left=False)
    assert_same(padding.apply(trimmed, -1, "float32"), padding.apply(rows, -1, "float32"))
