"""The main job: tokenizers, image processors and feature extractors."""

import random

import datasets
import numpy as np
import pytest
import torch
import transformers
from datasets import Array2D, Array3D, ClassLabel, Dataset, DatasetDict, List, Value
from hypothesis import given
from hypothesis import strategies as st

from procfeatures import ProcFeaturesError, infer_features, map_with_processor, with_format

PT = {"return_tensors": "pt"}


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"truncation": True, "max_length": 8},
        {"padding": "max_length", "truncation": True, "max_length": 16, "padding_side": "left"},
        {"add_special_tokens": False, "return_special_tokens_mask": True},
        {"return_offsets_mapping": True, "return_length": True},
    ],
)
def test_bert(bert, options, assert_rows, text_dataset):
    source = text_dataset()
    processed = map_with_processor(source, bert, processor_kwargs=options)
    assert_rows(processed, [bert([text], **options, **PT) for text in source["text"]])
    assert processed.features["label"] == ClassLabel(names=["no", "yes"])
    assert "text" not in processed.column_names
    assert [processed.features[name].feature.dtype for name in ("input_ids", "token_type_ids")] == ["int32", "int8"]


@pytest.mark.slow
@given(st.lists(st.tuples(st.text(max_size=30), st.text(max_size=30)), min_size=1, max_size=8), st.sampled_from([1, 8]))
def test_any_pair_of_texts(assert_rows, bert, pairs, copies):
    pairs = pairs * copies
    source = Dataset.from_list([{"premise": a, "hypothesis": b, "genre": "x"} for a, b in pairs])
    assert_rows(map_with_processor(source, bert), [bert([a], [b], **PT) for a, b in pairs])


@pytest.mark.parametrize("source_bytes", [1000, 1 << 20])
def test_gpt2_with_empty_long_and_large_strings(gpt2, source_bytes, monkeypatch, assert_same):
    monkeypatch.setattr("procfeatures.transform.pipeline._SOURCE_BYTES", source_bytes)
    rows = ["", "Привет, 世界 🙂", "word " * 3000, " "] * 3
    processed = map_with_processor(Dataset.from_dict({"body": rows}).cast_column("body", Value("large_string")), gpt2)
    assert_same(list(processed["input_ids"]), [torch.tensor(ids, dtype=torch.int64) for ids in gpt2(rows).input_ids])


def test_t5_with_targets(t5, assert_rows, texts):
    source = Dataset.from_dict({"article": texts(9), "summary": texts(9, 1)})
    processed = map_with_processor(source, t5, inputs={"text": "article", "text_target": "summary"})
    assert_rows(processed, [t5([row["article"]], text_target=[row["summary"]], **PT) for row in source])


def test_words(bert, assert_rows):
    source = Dataset.from_dict({"tokens": [["Hello", "world"], ["one"], ["a", "b", "c"]]})
    processed = map_with_processor(source, bert, processor_kwargs={"is_split_into_words": True})
    assert_rows(processed, [bert([words], is_split_into_words=True, **PT) for words in source["tokens"]])
    with pytest.raises(ProcFeaturesError, match="is_split_into_words"):
        map_with_processor(source, bert)


@pytest.mark.parametrize("format", ["PNG", "JPEG"])
@pytest.mark.parametrize("name", ["vit", "resnet", pytest.param("pil", marks=pytest.mark.newest)])
def test_image_processors(name, format, request, assert_rows, image_dataset):
    processor = transformers.ViTImageProcessorPil() if name == "pil" else request.getfixturevalue(name)
    source = image_dataset(20, format)
    processed = map_with_processor(source, processor)
    assert processed.features == {"label": source.features["label"], "pixel_values": Array3D((3, 224, 224), "float32")}
    assert_rows(processed, [processor([image], **PT) for image in source["image"]])


def test_float16_pixels(vit, assert_same, image_dataset):
    source = image_dataset(3)
    processed = map_with_processor(source, vit, dtypes={"pixel_values": "float16"})
    assert processed.features["pixel_values"] == Array3D((3, 224, 224), "float16")
    assert_same(processed[:]["pixel_values"], vit(source[:]["image"], **PT).pixel_values.half())


@pytest.mark.parametrize("name", ["whisper", "wav2vec2"])
def test_feature_extractors(name, request, assert_rows, speech_dataset):
    extractor = request.getfixturevalue(name).feature_extractor
    source = speech_dataset([0.5, 1.2, 0.3])
    processed = map_with_processor(source, extractor, processor_kwargs={"return_attention_mask": True})
    expected = [extractor([a["array"]], sampling_rate=16000, return_attention_mask=True, **PT) for a in source["audio"]]
    assert_rows(processed, expected)
    assert list(processed["sentence"]) == list(source["sentence"])


def test_audio_stored_narrow_is_read_as_float32(whisper, speech_dataset):
    plan = infer_features(speech_dataset([0.5]), whisper, dtypes={"input_features": "float16"})
    assert plan.casts == {"input_features": "float32"}
    assert (plan.features["input_features"].shape, plan.features["input_features"].dtype) == ((80, 3000), "float16")


def test_all_splits_get_the_same_features(image_dataset):
    processor = transformers.ViTImageProcessor(do_resize=False)
    splits = DatasetDict(train=image_dataset([(8, 8)] * 2), test=image_dataset([(8, 12)]), none=image_dataset([]))
    processed = map_with_processor(splits, processor)
    assert type(processed) is DatasetDict
    assert [split.features["pixel_values"] for split in processed.values()] == [List(List(List(Value("float32"))))] * 3
    assert [len(split) for split in processed.values()] == [2, 1, 0]
    assert map_with_processor(splits["train"], processor).features["pixel_values"] == Array3D((3, 8, 8), "float32")


def test_a_split_without_labels_gets_none(bert, text_dataset):
    splits = DatasetDict(train=text_dataset(4), test=text_dataset(4).remove_columns("label"))
    processed = map_with_processor(splits, bert, casts={"label": "int32"})
    assert ("label" in processed["test"].column_names, processed["train"][0]["label"].dtype) == (False, torch.int32)


def test_a_shuffled_formatted_source(bert, assert_rows, text_dataset):
    source = text_dataset().add_column("score", [0.1] * 40).shuffle(seed=0)
    processed = map_with_processor(source.with_format("torch", columns=["label"]), bert)
    assert_rows(processed, [bert([text], **PT) for text in source["text"]])
    assert (processed[:]["label"].tolist(), processed[0]["score"].item()) == (source[:]["label"], 0.1)


def test_remove_columns(bert, text_dataset):
    source = text_dataset(3)
    assert map_with_processor(source, bert, remove_columns=[]).column_names[:2] == ["text", "label"]
    assert map_with_processor(source, bert, remove_columns="label").column_names[:2] == ["text", "input_ids"]


def test_dtypes_and_casts(bert, text_dataset):
    options = {
        "dtypes": {"input_ids": np.uint16, "n": "int8"},
        "casts": {"attention_mask": "bool", "token_type_ids": None},
    }
    source = text_dataset(3).add_column("n", [1, None, 3])
    assert infer_features(source, bert, **options).casts == {"input_ids": "int64", "attention_mask": "bool"}
    processed = map_with_processor(source, bert, **options)
    assert processed.features["input_ids"].feature.dtype == "uint16"
    dtypes = [value.dtype for value in processed.shuffle(seed=0).sort("n")[0].values()]
    assert dtypes == [torch.int64, torch.int8, torch.int64, torch.int8, torch.bool]


@pytest.mark.parametrize("option", ["dtypes", "casts"])
@pytest.mark.parametrize(
    ("value", "dtype"), [(300, "uint8"), (-1, "uint64"), (1e6, "float16"), (0.5, "int32"), (2049, "float16")]
)
def test_a_value_that_does_not_fit_is_an_error_even_when_skipping(bert, option, value, dtype):
    values = [type(value)(1)] * 100
    values[61] = value
    source = Dataset.from_dict({"text": ["a"] * 100, "x": values})
    with pytest.raises(ProcFeaturesError, match=rf"Row 61: column 'x' holds {value}.*does not fit {dtype}"):
        map_with_processor(source, bert, on_error="skip", **{option: {"x": dtype}})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"inputs": "txt"}, r"no column 'txt'.*\['text', 'label'\]"),
        ({"inputs": "label"}, "given as text but holds ClassLabel"),
        ({"inputs": {"text": "text", "images": "text"}}, "would ignore the input 'images'"),
        ({"inputs": {"text": "text", "max_length": "label"}}, "would ignore the input 'max_length'"),
        ({"remove_columns": ["txt"]}, r"remove_columns has \['txt'\]"),
        ({"dtypes": {"input_ids": "int7"}}, "not a dtype"),
        ({"dtypes": {"input_id": "int16"}}, "'input_id', which is not a numeric column"),
        ({"dtypes": {"label": "int8"}}, "ClassLabel"),
        ({"dtypes": "float16"}, "for each column"),
        ({"processor_kwargs": {"truncaton": True}}, "Did you mean 'truncation'"),
        ({"processor_kwargs": {"truncation": "sometimes"}, "on_error": "skip"}, "Every row failed.*sometimes"),
        ({"processor_kwargs": {"truncation": True}, "function": lambda b, p: p(b["text"])}, "Pass them in that call"),
        ({"on_error": "ignore"}, "on_error must be"),
        ({"batch_size": 0}, "positive integer"),
        ({"engine": "spark"}, "engine must be"),
    ],
)
def test_wrong_options(text_dataset, bert, options, message):
    with pytest.raises(ProcFeaturesError, match=message):
        map_with_processor(text_dataset(3), bert, **options)


def test_wrong_arguments(bert, vit, text_dataset):
    with pytest.raises(ProcFeaturesError, match="no rows"):
        map_with_processor(text_dataset().select([]), bert)
    with pytest.raises(ProcFeaturesError, match="Expected a Dataset"):
        map_with_processor(["text"], bert)
    with pytest.raises(ProcFeaturesError, match="Expected a transformers"):
        map_with_processor(text_dataset(), "bert-base-uncased")
    with pytest.raises(ProcFeaturesError, match=r"no images column.*inputs=\{'images': '...'\}"):
        map_with_processor(text_dataset(), vit)
    with pytest.raises(ProcFeaturesError, match="has a transform"):
        map_with_processor(text_dataset().with_transform(lambda batch: batch), bert)
    with pytest.raises(TypeError, match="batched"):
        map_with_processor(text_dataset(), bert, batched=True)


@pytest.mark.parametrize("columns", [["title", "body"], ["text", "sentence"]])
def test_ambiguous_inputs_show_what_to_write(bert, columns):
    with pytest.raises(ProcFeaturesError) as error:
        map_with_processor(Dataset.from_dict({name: ["a"] for name in columns}), bert)
    assert all(f"inputs={{'text': '{name}'}}" in str(error.value) for name in columns)


def test_a_call_leaves_everything_as_it_was(bert, vit, image_dataset, texts):
    def state():
        numpy_state = np.random.get_state()
        generators = random.getstate(), numpy_state[1].tolist(), numpy_state[2], torch.get_rng_state().tolist()
        return generators, torch.get_num_threads(), bert.backend_tokenizer.to_str(), source.format, source.features

    source = image_dataset(60).add_column("text", texts(60))
    before = state()
    map_with_processor(source, bert, processor_kwargs={"truncation": True, "max_length": 4, "padding": "max_length"})
    map_with_processor(source, vit)
    map_with_processor(source, bert, function=lambda b, _: {"x": torch.rand(len(b["text"])) + np.random.rand()})
    assert state() == before


def test_the_progress_bar_follows_the_switch(bert, capsys, text_dataset):
    map_with_processor(text_dataset(), bert, desc="Tokenising")
    assert capsys.readouterr().err == ""
    source = text_dataset(seed=1)
    datasets.enable_progress_bars()
    try:
        map_with_processor(source, bert, desc="Tokenising")
    finally:
        datasets.disable_progress_bars()
    assert "Tokenising: 100%" in capsys.readouterr().err


def test_the_plan_prints_a_table(vit, image_dataset):
    source = image_dataset(4).add_column("<b>", [1.0] * 4).select(list(range(4)) * 1000)
    plan = infer_features(source, vit)
    lines = [" ".join(line.split()) for line in str(plan).splitlines()]
    assert "pixel_values (3, 224, 224) float32 float32 as produced 2.4 GB" in lines
    assert "compact=True would store the same values in about 1.8 GB less." in lines
    assert "&lt;b&gt;" in plan._repr_html_()
    assert "<b>" not in plan._repr_html_()


@pytest.mark.parametrize("wrap", [lambda d: d, with_format, lambda d: d.to_iterable_dataset()])
def test_the_plan_works_with_plain_map(bert, vit, wrap, assert_same, image_dataset, text_dataset):
    for source, processor in ((text_dataset(), bert), (image_dataset(3), vit)):
        plan = infer_features(source, processor)
        mapped = wrap(source).map(plan, batched=True, features=plan.features, remove_columns=plan.remove_columns)
        processed = map_with_processor(source, processor)
        assert mapped.features == processed.features
        assert_same(list(with_format(mapped)), list(processed))


def test_a_plan_cannot_widen_so_it_raises(image_dataset):
    processor = transformers.ViTImageProcessor(do_resize=False)
    plan = infer_features(image_dataset([(8, 12)] * 2), processor)
    with pytest.raises(ProcFeaturesError, match=r"Row 1: .*planned as \(3, 8, 12\) float32.*\(3, 12, 8\) float32"):
        image_dataset([(8, 12), (12, 8)]).map(plan, batched=True, with_indices=True, features=plan.features)


def test_the_probe_looks_beyond_the_head(image_dataset):
    plan = infer_features(
        image_dataset([(8, 8)] * 60 + [(8, 9)] * 10 + [(8, 8)] * 30), transformers.ViTImageProcessor(do_resize=False)
    )
    assert plan.features["pixel_values"] == List(List(List(Value("float32"))))


def test_offsets_have_a_free_first_axis(bert, text_dataset):
    plan = infer_features(text_dataset(), bert, processor_kwargs={"return_offsets_mapping": True})
    assert plan.features["offset_mapping"] == Array2D((None, 2), "int64")
