"""`check` finds what is wrong, and nothing in healthy data."""

import copy
import re

import numpy as np
import pytest
import torch
import transformers as tf
from conformance import cases, tiny
from datasets import Dataset, DatasetDict, concatenate_datasets

from procfeatures import check, map_with_processor, with_format

pytestmark = pytest.mark.slow

ONE_OF_EACH_KIND = {case.kind: name for name, case in reversed(cases.CASES.items()) if not case.refusal}


def assert_problem(report, pattern):
    assert len(report.problems) == 1 and re.search(pattern, report.problems[0]), report


@pytest.mark.newest
@pytest.mark.parametrize("name", ONE_OF_EACH_KIND.values())
def test_healthy_data_has_no_problems_and_the_model_is_left_as_it_was(name):
    case = cases.CASES[name]
    processor = case.processor()
    model = case.model(processor).train()
    weights, config, random = copy.deepcopy(model.state_dict()), model.config.to_dict(), torch.get_rng_state()
    for options in filter(lambda options: options is not None, ({}, case.padding)):
        data = case.data(processor, options)
        for form in (data, data.shuffle(seed=0), data.to_iterable_dataset()):
            assert check(form, processor, model).problems == []
    assert all(torch.equal(weights[name], value) for name, value in model.state_dict().items())
    assert all(module.training for module in model.modules())
    assert model.config.to_dict() == config
    assert torch.equal(torch.get_rng_state(), random)


def test_the_figures(bert, text_dataset):
    source = Dataset.from_dict({"text": ["a", "a 🦊", "a b c d e", "a b c d e f"], "label": [0, 1, 1, 1]})
    source = source.cast_column("label", text_dataset().features["label"])
    options = {"truncation": True, "max_length": 6, "padding": "max_length"}
    assert str(check(map_with_processor(source, bert, processor_kwargs=options), bert)).splitlines() == [
        "4 rows",
        "input_ids: 3 to 6 tokens (median 4, 90% 6, 99% 6); 2 (50.0%) at the longest length; 5.26% unknown tokens",
        "label: 2 classes: yes 75.0%, no 25.0%",
        "No problems.",
    ]


def test_every_row_is_read_and_named_by_its_place_in_the_dataset(gpt2):
    gpt2.pad_token = gpt2.eos_token
    labels = [[-100, 1001, 1002]] * 9000
    labels[4321], labels[8765] = [-100] * 3, [1000, -100, -100]  # Nothing predicts a first token.
    data = with_format(Dataset.from_dict({"input_ids": [[1000, 1001, 1002]] * 9000, "labels": labels}))
    report = check(data, gpt2)
    assert "labels: 66.7% of tokens carry loss" in str(report)
    assert_problem(report, "'labels' has no token that carries loss in rows 4321, 8765")
    assert_problem(check(data.select(range(8999, 5000, -1)), gpt2), "in row 234[.]")
    splits = DatasetDict(a=data.take(10), b=concatenate_datasets([data.take(7), data.skip(5000)]))
    assert_problem(check(splits, gpt2), "^Split 'b': .* in row 3772[.]")


@pytest.mark.parametrize("lazy", [False, True])
def test_values_that_are_not_finite(wav2vec2, lazy):
    def function(batch, _):
        return {"input_values": [np.full(400, np.inf if batch["row"] == [1] else 0.0)], "label": batch["row"]}

    data = map_with_processor(Dataset.from_dict({"row": range(3)}), wav2vec2, function=function, lazy=lazy)
    assert_problem(check(data, wav2vec2), "'input_values' has values that are NaN, infinite or None in row 1")


def test_a_score_that_is_missing(bert):
    data = map_with_processor(Dataset.from_dict({"text": ["a"] * 3, "label": [0.5, None, 1.0]}), bert)
    assert_problem(check(data, bert), "'label' has None in row 1")


def test_boxes_outside_the_image():
    boxes = [[[0.5, 0.5, 1.0, 1.0]], [], [[0.5, 0.5, 0.2, 0.2], [0.9, 0.5, 0.4, 0.2]]]
    data = Dataset.from_dict({"labels": [{"boxes": row, "class_labels": [0] * len(row)} for row in boxes]})
    assert_problem(check(data, tf.DetrImageProcessor()), "'labels.boxes' has boxes .* outside the image in row 2")


def test_transcripts_in_the_wrong_case(wav2vec2, speech_dataset):
    data = map_with_processor(speech_dataset([0.5]), wav2vec2)
    data = data.map(lambda row: {"labels": [wav2vec2.tokenizer.unk_token_id] * 4})
    assert_problem(check(data, wav2vec2), "'labels' has unknown tokens in row 0.*Check the case")


@pytest.mark.parametrize(
    ("settings", "problem"),
    [
        ({"vocab_size": 4000}, "'input_ids' has ids outside the model's 0 to 3,999 in row 1"),
        ({"num_labels": 2}, "'label' has classes outside the model's 0 to 1 in row 2"),
        ({"max_position_embeddings": 5}, "'input_ids' has more tokens than the model's 5 in row 0"),
    ],
)
def test_rows_that_the_model_cannot_take(bert, settings, problem):
    data = map_with_processor(Dataset.from_dict({"text": ["a a a a", "fox", "a a a"], "label": [0, 1, 2]}), bert)
    model = tiny.model("BertForSequenceClassification", bert, **{"num_labels": 3, **settings})
    assert_problem(check(data, bert, model), problem)


def test_roberta_takes_two_tokens_fewer_than_its_positions():
    model = tiny.model("RobertaModel", max_position_embeddings=6)
    data = Dataset.from_dict({"input_ids": [[5] * 4, [5] * 5]})
    assert_problem(check(data, None, model), "more tokens than the model's 4 in row 1")


def test_whispers_limits(whisper, speech_dataset):
    model = cases.CASES["Whisper"].model(whisper)
    source = speech_dataset([0.1, 0.1]).remove_columns("sentence").add_column("text", [" a" * 444, " a" * 445])
    data = map_with_processor(source, whisper)
    assert [len(row) for row in data["labels"]] == [449, 450]  # The model adds the first.
    assert_problem(check(data, whisper, model), "'labels' has more tokens than the model's 448 in row 1")
    short = data.take(1).map(lambda row: {"input_features": row["input_features"][:, :100]})
    assert_problem(check(short, whisper, model), "another number of frames than the model's 3,000 in row 0")


def test_a_transcript_that_is_too_long_for_its_clip(wav2vec2, speech_dataset):
    data = map_with_processor(speech_dataset([0.5, 0.1]), wav2vec2)
    model = cases.CASES["WavLMForCTC"].model(wav2vec2)
    assert_problem(check(data, wav2vec2, model), "'labels' has more tokens than the model makes frames .* in row 1")


def test_the_wrong_number_of_video_frames():
    model = tiny.model("TimesformerForVideoClassification", image_size=16, num_frames=2)
    data = Dataset.from_dict({"pixel_values": [np.zeros((frames, 3, 16, 16), np.float32) for frames in (2, 4)]})
    assert_problem(check(data, tf.VideoMAEImageProcessor(), model), "number of frames than the model's 2 in row 1")


def test_a_model_that_fails_on_the_rows(vit, image_dataset):
    model = tiny.model("ViTForImageClassification", image_size=32)
    assert_problem(check(map_with_processor(image_dataset(2), vit), vit, model), "The model fails on row 0.*224")


def test_outputs_that_differ_between_a_batch_and_alone(bert, text_dataset):
    data, model = map_with_processor(text_dataset(8), bert), tiny.model("BertForSequenceClassification", bert)
    bert.padding_side = "left"
    assert_problem(check(data, bert, model), "differ between a batch and alone in rows .* unless Collator is given")

    class Careless(tf.BertForSequenceClassification):
        def forward(self, input_ids, attention_mask=None, labels=None, return_dict=True):
            return super().forward(input_ids, labels=labels)

    assert_problem(check(data, bert, Careless(model.config)), "differ between a batch and alone .* does not mask")


@pytest.mark.newest
def test_a_model_that_mixes_documents():
    tokenizer = tiny.gpt2()
    data = cases.CASES["GPT2LMHeadModel on documents"].data(tokenizer, {})
    assert_problem(check(data, tokenizer, tiny.model("BloomForCausalLM", tokenizer)), "does not keep them apart")


def test_what_the_collator_would_refuse(gpt2, text_dataset):
    assert_problem(check(map_with_processor(text_dataset(4), gpt2), gpt2), "no pad token")


def test_class_names_stay_text_in_html(bert):
    source = Dataset.from_dict({"text": ["a"], "label": ["<b>"]}).class_encode_column("label")
    assert "&lt;b&gt; 100.0%" in check(map_with_processor(source, bert), bert)._repr_html_()


@pytest.mark.parametrize(
    ("columns", "problem"),
    [
        ({"label": ["no", "yes", "no"]}, "'label' holds the names of classes"),
        ({"label": [0, -100, 1]}, "'label' has no class at all in row 1"),
        ({"labels": [[1.0, 0, 1], [1, 0], [0, 0, 1]]}, "'labels' has 2 values in row 1"),
        ({"year": [None, None, 2020]}, "'year' has None in rows 0, 1"),
        ({"input_ids": [[[5], [6]]] * 3, "label": [0, 1, 2]}, "beyond its row's choices in row 2"),
    ],
)
def test_columns_that_cannot_be_trained_on(bert, columns, problem):
    assert_problem(check(Dataset.from_dict({"input_ids": [[5]] * 3, **columns}), bert), problem)


def test_a_split_without_labels_is_healthy(bert, text_dataset):
    splits = DatasetDict(
        train=text_dataset(2), test=text_dataset(2).map(lambda row: {"label": None}, features=text_dataset().features)
    )
    assert check(map_with_processor(splits, bert), bert).problems == []


def test_every_text_of_a_row_is_held_to_the_models_limits():
    data = Dataset.from_dict({"chosen_input_ids": [[5] * 4, [5] * 5], "rejected_input_ids": [[5] * 4] * 2})
    model = tiny.model("MptForCausalLM", max_seq_len=4, vocab_size=100)
    assert_problem(check(data, None, model), "'chosen_input_ids' has more tokens than the model's 4 in row 1")


def test_negative_integers_are_fine_for_regression(bert):
    data = Dataset.from_dict({"input_ids": [[5]] * 2, "label": [-2, 5]})
    assert not any(
        "below 0" in each
        for each in check(data, bert, tiny.model("BertForSequenceClassification", num_labels=1)).problems
    )
