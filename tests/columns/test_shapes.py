"""Ragged outputs, widening, and changing row counts."""

import logging

import numpy as np
import PIL.Image
import pytest
import torch
import transformers
from datasets import Array2D, Array3D, Array4D, ClassLabel, Dataset, DatasetDict, Image, List, Value

from procfeatures import ProcFeaturesError, infer_features, map_with_processor
from procfeatures.modalities.image import ImageModality

PT = {"return_tensors": "pt"}


def test_a_late_shape_widens_without_processing_any_row_twice(monkeypatch, assert_rows, image_dataset, late):
    processor, source = transformers.ViTImageProcessor(do_resize=False), image_dataset(late((8, 12), (12, 8)))
    assert infer_features(source, processor).features["pixel_values"] == Array3D((3, 8, 12), "float32")
    expected = [processor([image], **PT) for image in source["image"]]
    calls, load = [], ImageModality.load
    monkeypatch.setattr(ImageModality, "load", lambda *args: calls.append(1) or load(*args))
    map_with_processor(image_dataset([(8, 12)] * 100), processor)
    without_widening = len(calls)
    processed = map_with_processor(source, processor, load_from_cache_file=False)
    assert len(calls) == 2 * without_widening
    assert processed.features["pixel_values"] == List(List(List(Value("float32"))))
    assert_rows(processed, expected)


@pytest.mark.parametrize("batch_size", [1, 7, None])
@pytest.mark.parametrize(
    ("usual", "odd", "feature"),
    [
        (np.ones((2, 4), "f4"), np.ones((3, 4), "f4"), Array2D((None, 4), "float32")),
        (np.ones((2, 4), "f4"), np.ones((2, 5), "f4"), List(List(Value("float32")))),
        (np.ones((0, 4), "f4"), np.ones((1, 4), "f4"), Array2D((None, 4), "float32")),
        (np.ones((1,) * 6, "u1"), np.ones((1,) * 6, "u1"), List(List(List(List(List(List(Value("uint8")))))))),
        (1, 0.5, Value("float64")),
        (None, np.ones((2, 2), "i2"), Array2D((2, 2), "int16")),
        ([], [[1, 2], [3, 4]], Array2D((None, 2), "int64")),
        ([1, 2], [None, 2], List(Value("int64"))),
        ({"a": 1}, {"a": 2, "b": ["x"]}, {"a": Value("int64"), "b": List(Value("string"))}),
    ],
)
def test_features_do_not_depend_on_the_probe_or_the_batch_size(
    bert, usual, odd, feature, batch_size, unprobed, by_function, late
):
    processed = by_function(bert, late(usual, odd), batch_size=batch_size)
    assert processed.features["x"] == feature
    stored = processed.with_format(None)
    assert stored[unprobed]["x"] == (odd.tolist() if isinstance(odd, np.ndarray) else odd)
    assert len(stored) == 100


@pytest.mark.parametrize("batch_size", [1, None])
@pytest.mark.parametrize("odd", [np.ones((2, 2)), "text", object()])
def test_rows_that_cannot_share_a_column(bert, odd, batch_size, unprobed, by_function, late):
    with pytest.raises(ProcFeaturesError, match=rf"Row {unprobed}: .*'x'"):
        by_function(bert, late(np.ones(2), odd), batch_size=batch_size, on_error="skip")


def test_detr(assert_rows, boxes_dataset, small_detr):
    source, detr = boxes_dataset(), small_detr()
    processed = map_with_processor(source, detr)
    assert_rows(processed, [detr([row["image"]], annotations=[row["annotations"]], **PT) for row in source])
    assert processed[0]["labels"]["boxes"].shape == (0, 4)
    assert processed.features["labels"]["boxes"] == Array2D((None, 4), "float32")


def test_coco_annotations_made_by_a_function(assert_rows, boxes_dataset, small_detr):
    def function(batch, processor):
        annotations = [{"image_id": 7, "annotations": each["annotations"]} for each in batch["annotations"]]
        return processor(batch["image"], annotations=annotations, **PT)

    source, detr = boxes_dataset(), small_detr()
    expected = [function(source[row : row + 1], detr) for row in range(3)]
    assert_rows(map_with_processor(source, detr, function=function), expected)


def test_qwen2_vl_rows_have_their_own_patches(assert_same, image_dataset):
    processor, source = transformers.Qwen2VLImageProcessor(), image_dataset([(56, 84), (112, 112)])
    processed = map_with_processor(source, processor)
    assert processed.features["pixel_values"] == Array2D((None, 1176), "float32")
    for row, image in zip(processed, source["image"], strict=True):
        expected = processor([image], **PT)
        assert_same([row["pixel_values"], row["image_grid_thw"]], [expected.pixel_values, expected.image_grid_thw[0]])


@pytest.mark.parametrize("compact", [False, True])
def test_a_leading_axis_that_turns_out_not_to_be_the_batch(compact, assert_same, image_dataset, late):
    processor = transformers.GotOcr2ImageProcessor(size={"height": 16, "width": 16}, crop_to_patches=True)
    source = image_dataset(late((16, 16), (16, 48)))
    assert infer_features(source, processor).features["pixel_values"] == Array3D((3, 16, 16), "float32")
    processed = map_with_processor(source, processor, compact=compact)
    feature = processed.features["pixel_values"]
    assert (feature["codes"] if compact else feature) == Array4D((None, 3, 16, 16), "uint8" if compact else "float32")
    assert_same(list(processed["pixel_values"]), [processor([image], **PT).pixel_values for image in source["image"]])


def test_splits_that_disagree_on_the_leading_axis(image_dataset):
    processor = transformers.GotOcr2ImageProcessor(size={"height": 16, "width": 16}, crop_to_patches=True)
    splits = DatasetDict(a=image_dataset([(16, 16)]), b=image_dataset([(16, 48)]))
    for _ in range(2):
        assert map_with_processor(splits, processor)["a"][0]["pixel_values"].shape == (1, 3, 16, 16)
        assert map_with_processor(splits["a"], processor)[0]["pixel_values"].shape == (3, 16, 16)


@pytest.mark.newest
def test_bfloat16(assert_same, image_dataset):
    processor, source = transformers.Llama4ImageProcessor(), image_dataset([(40, 40), (400, 700)])
    processed = map_with_processor(source, processor)
    assert processed.features["pixel_values"].dtype == "float32"
    assert processed[1]["pixel_values"].dtype == torch.bfloat16
    assert_same(processed[1]["pixel_values"], processor([source[1]["image"]], **PT).pixel_values)


@pytest.mark.parametrize("mode", ["L", "P"])
def test_segmentation_maps_are_not_converted(mode, assert_rows, encoded, image_dataset, make_image):
    processor = transformers.SegformerImageProcessor(size={"height": 32, "width": 32})
    classes = make_image(40, 56).convert("L").point(lambda value: value // 64)
    if mode == "P":
        classes.putpalette([0, 0, 0, 255, 0, 0, 0, 255, 0, 9, 9, 200])
    source = image_dataset([(40, 56)]).add_column("annotation", [encoded(classes)]).cast_column("annotation", Image())
    processed = map_with_processor(source, processor)
    assert_rows(processed, [processor([source[0]["image"]], [classes], **PT)])
    assert processed[0]["labels"].max() == 3


@pytest.mark.parametrize("form", ["path", "bytes", "feature", "array", "frames"])
def test_video(form, tmp_path, assert_rows, encoded, video_file):
    from datasets import Video
    from torchcodec.decoders import VideoDecoder

    processor = transformers.VJEPA2VideoProcessor(crop_size=32)
    paths = [video_file(tmp_path / f"{frames}.mp4", frames, 48, 64) for frames in (3, 5)]
    arrays = [VideoDecoder(path, dimension_order="NHWC")[:].numpy() for path in paths]
    values = {
        "bytes": [(tmp_path / path).read_bytes() for path in paths],
        "array": [array.tolist() for array in arrays],
        "frames": [[{"bytes": encoded(PIL.Image.fromarray(frame))} for frame in array] for array in arrays],
    }
    source = Dataset.from_dict({"video": values.get(form, paths)})
    if form in ("feature", "frames"):
        source = source.cast_column("video", Video() if form == "feature" else List(Image()))
    given = arrays if form in ("array", "frames") else paths
    assert_rows(map_with_processor(source, processor), [processor([video], **PT) for video in given])


@pytest.mark.parametrize("batch_size", [1, 7, None])
def test_windows_repeat_kept_columns_and_know_their_source_row(bert, batch_size, text_dataset):
    options = {"truncation": True, "max_length": 12, "stride": 2, "return_overflowing_tokens": True}
    source = text_dataset(30)
    processed = map_with_processor(source, bert, processor_kwargs=options, batch_size=batch_size)
    expected = bert(source[:]["text"], **options)
    stored = processed.with_format(None)[:]
    assert {name: stored[name] for name in expected} == dict(expected)
    assert stored["label"] == [row % 2 for row in expected["overflow_to_sample_mapping"]]
    assert len(processed) > 30
    plan = infer_features(source, bert, processor_kwargs=options)
    with pytest.raises(ProcFeaturesError, match="with_indices=True"):
        source.map(plan, batched=True)


def test_padding_to_the_longest_is_left_to_the_collator(gpt2, caplog, assert_rows, text_dataset):
    with caplog.at_level(logging.WARNING, "procfeatures"):
        processed = map_with_processor(
            DatasetDict(a=text_dataset(), b=text_dataset(3)), gpt2, processor_kwargs={"padding": True}
        )
    assert ["Collator" in record.message for record in caplog.records] == [True]
    assert_rows(processed["a"], [gpt2([text], **PT) for text in text_dataset()["text"]])


def test_label_alignment_with_word_ids(bert):
    def function(batch, tokenizer):
        encoded = tokenizer(batch["tokens"], is_split_into_words=True)
        labels = [[-100 if w is None else tags[w] for w in encoded.word_ids(n)] for n, tags in enumerate(batch["tags"])]
        return {**encoded, "labels": labels}

    source = Dataset.from_dict({"id": ["a", "b"], "tokens": [["unbelievably", "ok"], ["no"]], "tags": [[1, 2], [3]]})
    processed = map_with_processor(source, bert, function=function)
    assert processed.column_names == ["id", "input_ids", "token_type_ids", "attention_mask", "labels"]
    assert processed[1]["labels"].tolist() == [-100, 3, -100]
    assert processed.features["input_ids"].feature.dtype == "int32"


@pytest.mark.parametrize("num_proc", [None, 2])
def test_packing_depends_on_the_batch_size_alone(gpt2, num_proc, pack, texts):
    source = Dataset.from_dict({"text": texts(50)})
    processed = map_with_processor(source, gpt2, function=pack, batch_size=7, num_proc=num_proc)
    assert processed[:]["input_ids"].tolist() == [row for b in source.iter(7) for row in pack(b, gpt2)["input_ids"]]


def test_packing_with_columns_that_no_longer_line_up(gpt2, pack, text_dataset):
    with pytest.raises(
        ProcFeaturesError, match=r"\['label'\] no longer line up. Pass remove_columns=\['text', 'label'\]"
    ):
        map_with_processor(text_dataset(), gpt2, function=pack)


def test_a_function_that_returns_the_mapping_keeps_other_columns_aligned(bert, text_dataset):
    def function(batch, tokenizer):
        return tokenizer(batch["text"], truncation=True, max_length=10, return_overflowing_tokens=True)

    stored = map_with_processor(text_dataset(20), bert, function=function, batch_size=3)[:]
    assert stored["overflow_to_sample_mapping"].unique().tolist() == list(range(20))
    assert stored["label"].tolist() == (stored["overflow_to_sample_mapping"] % 2).tolist()


def test_a_returned_column_has_its_own_dtype_unless_it_is_unchanged(bert, text_dataset):
    source = text_dataset(4)
    floats = map_with_processor(source, bert, function=lambda b, _: {"label": [float(x) for x in b["label"]]})
    assert floats.features == {"text": Value("string"), "label": Value("float64")}
    kept = map_with_processor(source, bert, function=lambda b, p: {**p(b["text"]), "label": b["label"]})
    assert isinstance(kept.features["label"], ClassLabel)

    def in_place(batch, _):
        batch["label"][0] = 5
        batch["n"] = [len(text) for text in batch["text"]]
        return batch

    changed = map_with_processor(source, bert, function=in_place)
    assert (changed.column_names, changed[:]["label"].tolist()) == (["text", "label", "n"], [5, 1, 0, 1])


def test_a_column_read_only_for_late_rows_is_dropped_all_the_same(bert, unprobed):
    def function(batch, _):
        return {"x": [len(batch["note"][0]) if batch["row"][0] == unprobed else 0]}

    source = Dataset.from_dict({"row": range(100), "note": ["abc"] * 100})
    processed = map_with_processor(source, bert, function=function, batch_size=1)
    assert (processed.column_names, processed[unprobed]["x"].item()) == (["x"], 3)


def test_a_function_may_reuse_its_output_buffer(bert):
    buffer = np.zeros((1, 4))

    def function(batch, _):
        buffer[:] = batch["row"][0]
        return {"x": buffer}

    processed = map_with_processor(Dataset.from_dict({"row": range(5)}), bert, function=function, batch_size=1)
    assert processed[:]["x"][:, 0].tolist() == [0, 1, 2, 3, 4]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda b, p: None, "must return a dict"),
        (lambda b, p: {"x": 1}, "list or array of rows for 'x'"),
        (lambda b, p: {"x": [1], "y": [1, 2]}, "unequal length"),
        (lambda b, p: p(b["txt"]), r"'txt'; the columns are \['text', 'label'\]"),
    ],
)
def test_mistakes_in_a_function(bert, function, message, text_dataset):
    with pytest.raises(ProcFeaturesError, match=message):
        map_with_processor(text_dataset(4), bert, function=function)


def test_rows_are_the_same_for_any_batch_size(vit, assert_same, image_dataset, unbatched):
    source = image_dataset(9)
    for batch_size in (1, 7, None):
        processed = map_with_processor(source, vit, batch_size=batch_size, load_from_cache_file=False)
        assert_same(
            list(processed["pixel_values"]), [unbatched(vit([i], **PT))["pixel_values"] for i in source["image"]]
        )


def test_remove_columns_spares_a_column_that_the_function_returns(bert, text_dataset):
    def function(batch, tokenizer):
        return {**tokenizer(batch["text"]), "label": batch["label"]}

    processed = map_with_processor(text_dataset(4), bert, function=function, remove_columns=["text", "label"])
    assert processed.features["label"] == text_dataset().features["label"]


def test_an_image_edited_in_place_is_not_passed_off_as_unchanged(vit, image_dataset):
    def function(batch, _):
        batch["image"][0].thumbnail((8, 8))
        return batch

    with pytest.raises(ProcFeaturesError, match="'image' cannot be stored"):
        map_with_processor(image_dataset(1), vit, function=function)


@pytest.mark.parametrize("batch_size", [1, 3])
@pytest.mark.parametrize("filled", [torch.tensor([3, 4]), torch.ones(2, 4, dtype=torch.float16)])
def test_an_empty_tensor_takes_the_dtype_and_axes_of_the_other_rows(bert, filled, batch_size, assert_same, by_function):
    processed = by_function(bert, [torch.tensor([]), filled, torch.tensor([])], batch_size=batch_size)
    assert_same(list(processed["x"]), [filled[:0], filled, filled[:0]])


def test_a_function_that_remembers_earlier_batches_is_refused(bert, text_dataset):
    seen, calls = set(), []

    def first_time(batch, _):
        return {"new": [not (text in seen or seen.add(text)) for text in batch["text"]]}

    with pytest.raises(ProcFeaturesError, match="remembers earlier batches"):
        map_with_processor(text_dataset(), bert, function=first_time)
    assert len(map_with_processor(text_dataset(), bert, function=lambda b, p: calls.append(1) or p(b["text"]))) == 40


def test_max_length_beside_padding_does_not_truncate(bert, assert_rows, text_dataset):
    processed = map_with_processor(text_dataset(), bert, processor_kwargs={"padding": True, "max_length": 5})
    assert_rows(processed, [bert([text], **PT) for text in text_dataset()["text"]])


def test_a_renamed_column_keeps_its_dtype(bert):
    source = Dataset.from_dict({"score": np.float16([0.1, 0.2])})
    processed = map_with_processor(source, bert, function=lambda batch, _: {"target": batch["score"]})
    assert processed.features == {"target": Value("float16")}
