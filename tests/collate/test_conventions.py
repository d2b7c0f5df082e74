"""Batches for models with conventions of their own, and labels that only the model can number."""

import inspect

import PIL.Image
import PIL.ImageDraw
import pytest
import torch
import transformers as tf
from conformance import cases, judges, tiny
from datasets import ClassLabel, Dataset, DatasetDict, load_from_disk

from procfeatures import Collator, ProcFeaturesError, check, loader, map_with_processor, show
from procfeatures.collate.model_info import CONTRASTIVE

pytestmark = pytest.mark.slow

ANIMALS = {"id2label": {0: "dog", 1: "cat", 2: "cow"}, "label2id": {"dog": 0, "cat": 1, "cow": 2}}


def shapes():
    pairs = [(colour, shape) for colour in ("red", "blue") for shape in ("ellipse", "rectangle")]
    images = [PIL.Image.new("RGB", (224, 224), "white") for _ in pairs]
    for image, (colour, shape) in zip(images, pairs, strict=True):
        getattr(PIL.ImageDraw.Draw(image), shape)((50, 50, 174, 174), fill=colour)
    names = {"ellipse": "circle", "rectangle": "square on a white background"}
    return Dataset.from_dict({"image": images, "text": [f"a {colour} {names[shape]}" for colour, shape in pairs]})


@pytest.mark.newest
@pytest.mark.parametrize("options", [{}, {"padding": "max_length"}, {"return_attention_mask": True}])
def test_siglip_gets_its_full_length_and_no_mask(options, assert_same):
    processor, source = tiny.siglip(), shapes()
    data = map_with_processor(source, processor, processor_kwargs=options)
    expected = processor(text=source[:]["text"], images=source[:]["image"], padding="max_length", return_tensors="pt")
    for model in (None, cases.CASES["SiglipModel"].model(processor)):
        batch = Collator(data, processor, model=model)(list(data))
        assert_same(batch, {**{name: expected[name] for name in ("input_ids", "pixel_values")}, "return_loss": True})


@pytest.mark.newest
@pytest.mark.parametrize("family", CONTRASTIVE)
def test_every_contrastive_family_gives_a_loss_only_on_request(family):
    names = tf.models.auto.modeling_auto.MODEL_MAPPING_NAMES
    (name,) = {name for kind, name in names.items() if kind.replace("-", "_") == family.replace("x_clip", "xclip")}
    assert not inspect.signature(getattr(tf, name).forward).parameters["return_loss"].default


@pytest.mark.newest
def test_clip_trains_and_evaluates_under_trainer(tmp_path):
    case = cases.CASES["CLIPModel"]
    processor = case.processor()
    model, data = case.model(processor), case.data(processor, {})
    arguments = tf.TrainingArguments(tmp_path, max_steps=5, learning_rate=1e-3, save_strategy="no", use_cpu=True)
    trainer = tf.Trainer(model, arguments, Collator(data, processor), data, data)
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    assert trainer.evaluate()["eval_loss"] < before


@pytest.mark.parametrize("lazy", [False, True])
def test_class_names_are_numbered_by_the_model(bert, lazy):
    data = map_with_processor(Dataset.from_dict({"text": cases.TEXTS, "label": ["cow", "dog", "cat"]}), bert, lazy=lazy)
    model = tiny.model("BertForSequenceClassification", bert, **ANIMALS)
    collator = Collator(data, bert, model=model)
    assert collator(list(data))["labels"].tolist() == [2, 0, 1]
    assert next(iter(loader(data, batch_size=3, collate_fn=collator)))["labels"].tolist() == [2, 0, 1]
    assert check(data, bert, model).problems == []
    assert "label: cow" in str(show(data, bert))
    with pytest.raises(ProcFeaturesError, match=r"'label' has the class 'yak'.*label2id"):
        collator([{**data[0], "label": "yak"}])
    with pytest.raises(ProcFeaturesError, match=r"'label' holds the names of classes.*Pass model="):
        Collator(data, bert)(list(data))


def test_several_class_names_a_row(bert):
    data = map_with_processor(Dataset.from_dict({"text": cases.TEXTS, "labels": [["cow", "dog"], [], ["cat"]]}), bert)
    model = tiny.model("BertForSequenceClassification", bert, **ANIMALS)
    assert Collator(data, bert, model=model)(list(data))["labels"].tolist() == [[1, 0, 1], [0, 0, 0], [0, 1, 0]]
    assert check(data, bert, model).problems == []


def test_splits_that_number_their_classes_differently(bert):
    train = Dataset.from_dict({"input_ids": [[5]] * 3, "label": ["cat", "cow", "dog"]})
    named = DatasetDict(train=train, test=train.skip(1))
    with pytest.raises(ProcFeaturesError, match=r"Class 0 .* 'cat' in split 'train', and 'cow' in split 'test'"):
        Collator(named.class_encode_column("label"), bert)
    with pytest.raises(ProcFeaturesError, match="Number all splits alike"):
        map_with_processor(named.class_encode_column("label"), bert)
    alike = named.cast_column("label", ClassLabel(names=["cat", "cow", "dog"]))
    assert Collator(alike, bert)(list(alike["test"]))["labels"].tolist() == [1, 2]


@pytest.mark.parametrize("side", ["left", "right"])
@torch.no_grad()
def test_stored_left_padding_is_moved_for_bert(bert, side):
    source = Dataset.from_dict({"tokens": cases.WORDS, "labels": cases.TAGS})
    words = {"is_split_into_words": True}
    left = {**words, "padding": "max_length", "max_length": 16, "padding_side": "left"}
    rows, padded = (map_with_processor(source, bert, processor_kwargs=options) for options in (words, left))
    bert.padding_side = side
    model = tiny.model("BertForTokenClassification", bert, num_labels=3)
    judges.tokens(model, Collator(padded, bert, model=model)(list(padded)), list(rows))


def test_indices_move_with_stored_padding(bert):
    row = {"input_ids": [0, 0, 101, 2000, 102], "attention_mask": [0, 0, 1, 1, 1], "start_positions": 3}
    data = Dataset.from_list([{**row, "end_positions": 9}])
    batch = Collator(data, bert, model=tiny.model("BertForQuestionAnswering", bert))(list(data))
    assert [batch[name].tolist() for name in row] == [[[101, 2000, 102, 0, 0]], [[1, 1, 1, 0, 0]], [1]]
    assert batch["end_positions"].tolist() == [9]


@pytest.mark.parametrize("pad", [None, 7])
def test_a_classifier_with_another_pad_token(gpt2, pad, text_dataset):
    gpt2.pad_token = gpt2.eos_token
    model, data = tiny.model("GPT2ForSequenceClassification", gpt2), map_with_processor(text_dataset(4), gpt2)
    model.config.pad_token_id = pad
    with pytest.raises(ProcFeaturesError, match=f"pad_token_id, which is {pad}, and the tokenizer pads with 50256"):
        Collator(data, gpt2, model=model)(list(data))
    model.config.get_text_config().pad_token_id = 50256
    assert check(data, gpt2, model).problems == []


def test_integer_scores_for_a_model_that_regresses(bert, text_dataset):
    model = tiny.model("BertForSequenceClassification", bert, num_labels=1)
    data = map_with_processor(text_dataset(4), bert)
    batch = Collator(data, bert, model=model)(list(data))
    assert batch["labels"].dtype == torch.float32
    model(**batch).loss.backward()


def test_a_class_for_each_frame_of_audio(wav2vec2):
    model = tiny.model("Wav2Vec2ForAudioFrameClassification", conv_dim=[8] * 7, num_conv_pos_embedding_groups=2)
    audio = [torch.linspace(0, 1, length) for length in (1100, 750)]  # three frames, and two
    classes = Dataset.from_dict({"input_values": audio, "labels": [[0, 1, 1], [1, 0]]})
    assert Collator(classes, wav2vec2, model=model)(list(classes))["labels"].tolist() == [[0, 1, 1], [1, 0, -100]]
    hot = classes.map(lambda row: {"labels": torch.eye(2).long()[row["labels"]].tolist()})
    assert check(hot.select([0, 0]), wav2vec2, model).problems == []
    with pytest.raises(ProcFeaturesError, match="cannot leave padded frames out of its loss"):
        Collator(hot, wav2vec2, model=model)(list(hot))


@pytest.mark.parametrize("how", ["stored", "saved", "lazy", "stream"])
def test_a_target_that_copies_its_input_is_still_a_target(t5, how, tmp_path):
    t5.padding_side = "left"
    source = Dataset.from_dict({"text": cases.TEXTS, "text_target": cases.TEXTS})
    source = source.to_iterable_dataset() if how == "stream" else source
    data = map_with_processor(source, t5, lazy=how == "lazy")
    if how == "saved":
        data.save_to_disk(tmp_path / "saved")
        data = load_from_disk(tmp_path / "saved")
    batch = Collator(data.shuffle(seed=0).take(3), t5)(list(data))
    assert [row[row != -100].tolist() for row in batch["labels"]] == t5(cases.TEXTS).input_ids
    assert (batch["labels"][:, 0] != -100).all() and "position_ids" not in batch
    assert source.info.supervised_keys is None
