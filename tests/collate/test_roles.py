"""What each column is taken to mean."""

import numpy as np
import pytest
import torch
import transformers
from datasets import ClassLabel, Dataset, DatasetDict, List, load_from_disk
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import BatchSampler

from procfeatures import Collator, ProcFeaturesError, loader, map_with_processor


def batch_of(data, processor, **options):
    return Collator(data, processor, **options)(list(data))


@pytest.mark.slow
def test_no_column_is_batched_by_lengths_that_coincide(bert, t5, assert_same):
    """Whichever rows meet in a batch, and however many tokens the rows of a dataset have."""

    @given(st.lists(st.integers(1, 4), min_size=1, max_size=4), st.integers(3, 5), st.sampled_from([None, 8]))
    @settings(max_examples=25)
    def holds(words, width, multiple):
        count = len(words)
        columns = {"text": ["a " * n for n in words], "weights": [[2] * width] * count}
        hot = map_with_processor(Dataset.from_dict({**columns, "labels": [[1, *[0] * (width - 1)]] * count}), bert)
        tags = hot.map(lambda row: {"labels": torch.where(row["input_ids"] > 102, 1, -100)})
        texts = Dataset.from_dict({"text": columns["text"], "text_target": ["the " * width] * count})
        pairs = map_with_processor(texts, t5)
        collators = [Collator(*each, pad_to_multiple_of=multiple) for each in ((hot, bert), (tags, bert), (pairs, t5))]
        for rows in (range(count), *([row] for row in range(count))):
            as_hot, as_tags, as_text = (
                collator([data[row] for row in rows])
                for collator, data in zip(collators, (hot, tags, pairs), strict=True)
            )
            assert_same(as_hot["labels"], torch.eye(width)[[0] * len(rows)])
            assert_same(as_hot["weights"], torch.full((len(rows), width), 2))
            assert_same(as_tags["labels"], torch.where(as_tags["input_ids"] > 102, 1, -100))
            assert as_text["labels"].tolist() == [[8] * width + [1] + [-100] * (7 - width) * bool(multiple)] * len(rows)

    bert.padding_side = t5.padding_side = "left"
    holds()


def test_zeros_and_ones_that_fit_both_classes_and_tokens_are_refused(bert, assert_same):
    data = Dataset.from_dict({"input_ids": [[101, 1037, 102]], "labels": [[1, 0, 1]]})
    with pytest.raises(ProcFeaturesError, match=r"'labels'.*one for each class or one for each token. Pass model="):
        Collator(data, bert)
    config = transformers.BertConfig(hidden_size=4, num_attention_heads=1, num_hidden_layers=1, num_labels=3)
    classes = batch_of(data, bert, model=transformers.BertForSequenceClassification(config), pad_to_multiple_of=4)
    tokens = batch_of(data, bert, model=transformers.BertForTokenClassification(config), pad_to_multiple_of=4)
    assert_same([classes["labels"], tokens["labels"]], [torch.tensor([[1.0, 0, 1]]), torch.tensor([[1, 0, 1, -100]])])


def test_uneven_classes_that_follow_no_tokens_are_refused_unless_renamed(bert):
    data = map_with_processor(Dataset.from_dict({"text": ["a b", "c"], "labels": [[3], [0, 7]]}), bert)
    with pytest.raises(ProcFeaturesError, match="'labels' has 1 labels in a row of 4 tokens"):
        Collator(data, bert)
    assert batch_of(data.rename_column("labels", "own_labels"), bert)["own_labels"].tolist() == [[3, -100], [0, 7]]


@pytest.mark.parametrize("mask", [True, False])
def test_stored_padding_carries_no_loss_and_the_end_token_does(gpt2, mask):
    gpt2.pad_token, end = gpt2.eos_token, gpt2.eos_token_id
    source = Dataset.from_dict({"text": [f"Hello{gpt2.eos_token}", f"Hello there{gpt2.eos_token}"]})
    options = {"padding": "max_length", "max_length": 5, "return_attention_mask": mask}
    data = map_with_processor(source, gpt2, processor_kwargs=options).map(lambda row: {"labels": row["input_ids"]})
    batch = batch_of(data, gpt2)
    assert batch["labels"].tolist() == [[15496, end, -100, -100, -100], [15496, 612, end, -100, -100]]
    assert batch["attention_mask"].sum(1).tolist() == [2, 3]


def test_a_padded_target_that_mostly_copies_its_source_stays_whole(t5):
    def function(batch, tokenizer):
        return tokenizer(batch["text"], text_target=batch["fixed"], padding="max_length", max_length=12)

    source = {
        "text": ["She went to school day", "He is here here now"],
        "fixed": ["She went to school every day", "He is here now"],
    }
    labels = batch_of(map_with_processor(Dataset.from_dict(source), t5, function=function), t5)["labels"]
    assert [row[row != -100].tolist() for row in labels] == t5(source["fixed"]).input_ids


def test_a_mask_that_was_dropped_later_is_added(bert, assert_same, image_dataset, text_dataset):
    data = map_with_processor(text_dataset(4), bert)
    collator = Collator(data, bert)
    assert_same(collator(list(data.remove_columns("attention_mask"))), collator(list(data)))
    detr = transformers.DetrImageProcessor(do_resize=False)
    data = map_with_processor(image_dataset([(8, 16), (16, 8)]), detr)
    collator = Collator(data, detr)
    assert_same(collator(list(data.remove_columns("pixel_mask"))), collator(list(data)))


def test_a_column_that_was_added_later_is_settled_when_it_is_first_seen(t5, assert_same):
    data = map_with_processor(Dataset.from_dict({"text": ["a", "a b"], "text_target": ["the house", "the"]}), t5)
    assert_same(Collator(data.remove_columns("labels"), t5)(list(data)), batch_of(data, t5))


def test_rows_that_a_transform_makes(bert, assert_same, text_dataset):
    data = text_dataset(4).with_transform(lambda rows: {**bert(rows["text"]), "label": rows["label"]})
    assert_same(batch_of(data, bert), batch_of(map_with_processor(text_dataset(4), bert), bert))


def test_two_columns_that_would_both_be_the_labels(bert):
    with pytest.raises(ProcFeaturesError, match=r"\['label', 'label_ids'\] would each be the model's labels"):
        Collator(Dataset.from_dict({"input_ids": [[5]], "label": [0], "label_ids": [1]}), bert)


def test_labels_that_only_one_split_has(bert, text_dataset):
    splits = DatasetDict(train=text_dataset(2), test=Dataset.from_dict({"text": ["a"], "label": [None]}))
    data = map_with_processor(splits, bert)
    assert ["labels" in Collator(data, bert)(list(rows)) for rows in data.values()] == [True, False]


def test_columns_with_a_value_for_each_token(bert):
    columns = {"input_ids": [[5, 6, 7], [5]], "label": [[0, 1, 2], [1]], "weights": [[0.5, 1.0, 1.0], [2.0]]}
    batch = batch_of(Dataset.from_dict({**columns, "tags": [[-100, 1, 2], [0]]}), bert)
    assert [batch[name][1].tolist() for name in ("labels", "weights", "tags")] == [
        [1, -100, -100],
        [2, 0, 0],
        [0, -100, -100],
    ]


def test_a_row_whose_labels_do_not_follow_its_tokens_is_named(bert):
    data = Dataset.from_dict({"input_ids": [[5, 6, 7], [5]], "labels": [[0, 1, 2], [1]]})
    with pytest.raises(ProcFeaturesError, match=r"'labels'.*row 1 of this batch has 2 for the 1 in 'input_ids'"):
        Collator(data, bert)([data[0], {"input_ids": [5], "labels": [1, 1]}])


@pytest.mark.parametrize("form", ["x_{}", "{}_x"])
def test_each_text_of_a_row_is_padded_by_itself(bert, form, assert_same):
    def function(batch, tokenizer):
        other = tokenizer(batch["other"], batch["text"])
        return {**tokenizer(batch["text"]), **{form.format(name): value for name, value in other.items()}}

    source = {"text": ["a", "a b c d"], "other": ["a b c d e f", "a"]}
    batch = batch_of(map_with_processor(Dataset.from_dict(source), bert, function=function), bert)
    expected = bert(source["other"], source["text"], padding=True, return_tensors="pt")
    assert_same({name: batch[form.format(name)] for name in expected}, dict(expected))
    assert batch["input_ids"].shape == (2, 6)


def test_documents_are_refused_for_an_encoder(bert):
    with pytest.raises(ProcFeaturesError, match=r"'position_ids' starts again.*Many encoders"):
        Collator(Dataset.from_dict({"input_ids": [[5, 6, 7]], "position_ids": [[0, 1, 0]]}), bert)


def test_maps_keep_their_scale_beside_padded_images(make_image):
    def function(batch, processor):
        (image,) = batch["image"]
        return {**processor(image, return_tensors="pt"), "labels": np.full((1, image.height // 2, image.width // 2), 7)}

    processor = transformers.SegformerImageProcessor(do_resize=False)
    source = Dataset.from_dict({"image": [make_image(4, 2), make_image(2, 4)]})
    labels = batch_of(map_with_processor(source, processor, function=function), processor)["labels"]
    assert labels.tolist() == [[[7, 255], [7, 255]], [[7, 7], [255, 255]]]
    processor = transformers.SegformerImageProcessor()
    with pytest.raises(ProcFeaturesError, match=r"'labels'.*no padding keeps each on its image"):
        batch_of(map_with_processor(source, processor, function=function), processor)


@pytest.mark.parametrize("format", [None, "torch", "numpy"])
@pytest.mark.parametrize("compact", [False, True])
def test_a_reloaded_dataset_gives_the_same_batches(tmp_path, compact, format, assert_same, image_dataset):
    processor = transformers.ViTImageProcessor(size={"height": 8, "width": 8})
    data = map_with_processor(image_dataset(2), processor, compact=compact)
    data.save_to_disk(tmp_path / "saved")
    assert_same(batch_of(load_from_disk(tmp_path / "saved").with_format(format), processor), batch_of(data, processor))
    if compact:
        transformed = load_from_disk(tmp_path / "saved").with_transform(lambda rows: rows)
        assert_same(batch_of(transformed, processor), batch_of(data, processor))


def test_loader_with_a_batch_sampler(bert, assert_same, text_dataset):
    data = map_with_processor(text_dataset(5), bert)
    batches = loader(data, bert, batch_sampler=BatchSampler([4, 0, 2], 2, False))
    assert_same(list(batches), [Collator(data, bert)([data[row] for row in rows]) for rows in ([4, 0], [2])])
    with pytest.raises(ProcFeaturesError, match="either batch_size= or batch_sampler="):
        loader(data, bert)


WORDS = {"is_split_into_words": True}


@pytest.mark.parametrize("how", ["labels", "word_labels", "named", "stream", "lazy"])
def test_labels_for_words_go_on_their_first_tokens(bert, how):
    name = {"word_labels": "word_labels", "named": "ner_tags"}.get(how, "labels")
    source = Dataset.from_dict({"tokens": [["Visit", "Timbuktu"], ["a"]], name: [[0, 2], [1]]})
    source = source.cast_column(name, List(ClassLabel(names=["O", "B", "I"])))
    inputs = {"text": "tokens", "word_labels": name} if how == "named" else None
    source = source.to_iterable_dataset() if how == "stream" else source
    data = map_with_processor(source, bert, inputs=inputs, processor_kwargs=WORDS, lazy=how == "lazy")
    assert batch_of(data, bert)["labels"].tolist() == [[-100, 0, 2, *[-100] * 4], [-100, 1, *[-100] * 5]]


def test_labels_for_words_in_windows(bert):
    source = Dataset.from_dict({"tokens": [["a", "Timbuktu", "b"]], "labels": [[1, 2, 3]]})
    options = {**WORDS, "truncation": True, "max_length": 5, "return_overflowing_tokens": True}
    labels = map_with_processor(source, bert, processor_kwargs=options)["labels"][:]
    assert labels.tolist() == [[-100, 1, 2, -100, -100], [-100, -100, -100, 3, -100]]


def test_a_row_with_too_few_labels_for_its_words_is_a_bad_row(bert):
    source = Dataset.from_dict({"tokens": [["a"], ["a", "b"], ["a", "b", "c"]], "labels": [[1], [1, 0], [1, 0]]})
    with pytest.raises(
        ProcFeaturesError, match="Row 2, column 'labels': expected a label for each of the 3 words, found 2"
    ):
        map_with_processor(source, bert, processor_kwargs=WORDS)


def test_classes_beside_words_are_left_alone(bert, assert_same):
    source = Dataset.from_dict({"tokens": [["a", "b"], ["a", "b"], ["a"]], "labels": [[1, 0]] * 3})
    assert_same(
        batch_of(map_with_processor(source, bert, processor_kwargs=WORDS), bert)["labels"], torch.eye(2)[[0] * 3]
    )


@pytest.mark.parametrize("unlabelled", [{}, {"labels": [None]}])
@pytest.mark.parametrize("order", [1, -1])
def test_labels_for_words_in_only_one_split(bert, unlabelled, order):
    train, test = {"tokens": [["a", "b"], ["c"]], "labels": [[1, 2], [0]]}, {"tokens": [["a"]], **unlabelled}
    splits = DatasetDict([("train", Dataset.from_dict(train)), ("test", Dataset.from_dict(test))][::order])
    data = map_with_processor(splits, bert, processor_kwargs=WORDS)
    assert data["train"][0]["labels"].tolist() == [-100, 1, 2, -100]
    assert "labels" not in Collator(data, bert)(list(data["test"]))


def test_columns_that_were_padded_with_their_tokens(bert, assert_same):
    tokens = {"input_ids": [[5, 6, 0], [5, 0, 0]], "attention_mask": [[1, 1, 0], [1, 0, 0]]}
    columns = {
        "labels": [[1, 0, 0], [1, 0, 0]],
        "weights": [[0.5, 1, 0], [2, 0, 0]],
        "vector": [[1.0, 2, 3], [4, 5, 6]],
    }
    batch = batch_of(Dataset.from_dict({**columns, **tokens}), bert, pad_to_multiple_of=4)
    assert_same(batch["labels"], torch.tensor([[1, 0, -100, -100], [1, -100, -100, -100]]))
    assert (batch["weights"].shape, batch["vector"].shape) == ((2, 4), (2, 3))


def test_one_short_row_among_truncated_ones(bert):
    lengths = [2 if row == 777 else 3 for row in range(2000)]
    data = Dataset.from_dict(
        {name: [[fill] * n for n in lengths] for name, fill in {"labels": 1, "w": 0.5, "input_ids": 5}.items()}
    )
    batch = Collator(data, bert)([data[0], data[777]])
    assert [batch["labels"][1].tolist(), batch["w"][1].tolist()] == [[1, 1, -100], [0.5, 0.5, 0]]


def test_a_corrected_text_of_the_same_length_is_a_text(t5):
    t5.padding_side = "left"
    source = {"text": ["he go to school", "she go home"], "text_target": ["he goes to school", "she goes home"]}
    labels = batch_of(map_with_processor(Dataset.from_dict(source), t5), t5)["labels"]
    assert [
        row[: len(ids)].tolist() == ids for row, ids in zip(labels, t5(source["text_target"]).input_ids, strict=True)
    ] == [True] * 2


def test_one_faulty_row_does_not_change_what_labels_mean(gpt2):
    gpt2.pad_token, gpt2.padding_side = gpt2.eos_token, "left"
    ids = [[1000 + row] * (2 + row % 3) for row in range(30)]
    data = Dataset.from_dict({"input_ids": ids, "labels": [row[1:] if at == 7 else row for at, row in enumerate(ids)]})
    assert Collator(data, gpt2)([data[0], data[1]])["labels"].tolist() == [[-100, -100, 1000], [1001] * 3]
    with pytest.raises(ProcFeaturesError, match="should have a value for each token"):
        Collator(data, gpt2)([data[7]])


def test_a_few_integers_a_row_are_no_text(gpt2, wav2vec2):
    years = Dataset.from_dict({"input_ids": [[5] * 3] * 2, "labels": [[1990, 400], [2003, 300]]})
    classes = Dataset.from_dict({"input_values": [[0.0]] * 2, "labels": [[3, 4], [0, 2]]})
    gpt2.pad_token = gpt2.eos_token
    for data, processor in ((years, gpt2), (classes, wav2vec2)):
        assert batch_of(data, processor, pad_to_multiple_of=8)["labels"].tolist() == data[:]["labels"]


def test_positions_that_were_padded_with_zeros_are_no_documents(bert):
    data = Dataset.from_dict({"input_ids": [[5, 6, 0, 0]], "position_ids": [[0, 1, 0, 0]]})
    assert batch_of(data, bert)["attention_mask"].tolist() == [[1, 1, 0, 0]]


@pytest.mark.newest
def test_a_processor_with_a_small_canvas(make_image):
    processor = transformers.Mask2FormerImageProcessor(do_resize=False, pad_size={"height": 64, "width": 64})
    maps = [np.ones((32, 32), np.uint8), np.eye(32, dtype=np.uint8)]
    data = map_with_processor(
        Dataset.from_dict({"image": [make_image(32, 32)] * 2, "segmentation_maps": maps}), processor
    )
    assert [row.tolist() for row in batch_of(data, processor)["class_labels"]] == [[1], [0, 1]]
