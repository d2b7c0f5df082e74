"""`Collator` and `loader`."""

import accelerate
import pytest
import torch
import transformers
from conformance import processors
from datasets import Dataset, DatasetDict
from torch.utils.data import DataLoader, DistributedSampler

from procfeatures import Collator, ProcFeaturesError, loader, map_with_processor

PT = {"return_tensors": "pt"}


@pytest.fixture
def collated(assert_same):
    def collated(processed, processor, **options):
        """All rows as one batch, which the collator and the loader must agree on."""
        collator = Collator(processed, processor, **options)
        batch = collator(list(processed))
        assert_same(next(iter(loader(processed, batch_size=len(processed), collate_fn=collator))), batch)
        return batch

    return collated


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("multiple", [None, 8])
def test_tokens(bert, side, multiple, assert_same, collated, text_dataset, texts):
    bert.padding_side = side
    source = text_dataset(5).add_column("text_pair", texts(5, 1)).add_column("id", list("abcde"))
    options = {"return_special_tokens_mask": True}
    processed = map_with_processor(source, bert, processor_kwargs={**options, "return_offsets_mapping": True})
    expected = bert(
        source[:]["text"], source[:]["text_pair"], padding=True, pad_to_multiple_of=multiple, **options, **PT
    )
    labels = torch.tensor(source[:]["label"])
    assert_same(collated(processed, bert, pad_to_multiple_of=multiple), {**expected, "labels": labels})


@pytest.mark.parametrize("padding", [False, "max_length"])
@pytest.mark.parametrize("name", ["t5", "bert"])
def test_targets_are_padded_with_minus_100(name, padding, request, assert_same, collated, texts):
    tokenizer = request.getfixturevalue(name)
    source = Dataset.from_dict({"text": texts(4, longest=8), "text_target": texts(4, 1, longest=5)})
    options = {"padding": padding, "max_length": 64, "truncation": True}
    batch = collated(map_with_processor(source, tokenizer, processor_kwargs=options), tokenizer)
    expected = tokenizer(**source[:], **{**options, "padding": padding or True}, **PT)
    assert_same(
        batch, {**expected, "labels": expected.labels.masked_fill(expected.labels == tokenizer.pad_token_id, -100)}
    )


@pytest.mark.parametrize("name", ["bert", "t5"])
def test_classes_equal_to_the_pad_or_end_id_are_kept(name, request):
    source = Dataset.from_dict({"input_ids": [[5, 6, 7], [5, 6]], "labels": [[1, 0, 0], [0, 0]]})
    batch = Collator(source, request.getfixturevalue(name))(list(source))
    assert batch["labels"].tolist() == [[1, 0, 0], [0, 0, -100]]
    assert batch["attention_mask"].tolist() == [[1, 1, 1], [1, 1, 0]]


def test_classes_beside_audio_are_kept(wav2vec2, collated, speech_dataset):
    source = speech_dataset([0.2]).remove_columns("sentence").add_column("labels", [[1, 0, 0]])
    assert collated(map_with_processor(source, wav2vec2), wav2vec2)["labels"].tolist() == [[1, 0, 0]]


@pytest.mark.parametrize("padding", [False, True])
def test_multiple_choice(bert, padding, assert_same, collated, texts):
    choices = [texts(3, seed, 6) for seed in range(2)]

    def function(batch, tokenizer):
        rows = [tokenizer(row, padding=padding) for row in batch["choices"]]
        return {name: [row[name] for row in rows] for name in rows[0]}

    processed = map_with_processor(Dataset.from_dict({"choices": choices}), bert, function=function)
    expected = bert([*choices[0], *choices[1]], padding=True, pad_to_multiple_of=8, **PT)
    assert_same(collated(processed, bert, pad_to_multiple_of=8), {n: v.view(2, 3, -1) for n, v in expected.items()})


def test_float_labels_are_float32_and_never_padded(bert, assert_same, collated):
    source = Dataset.from_dict({"text": ["a", "a b"], "label": [[0.1, 0, 1], [1, 0, 0]]})
    processed = map_with_processor(source, bert)
    assert processed[0]["label"].dtype == torch.float64
    assert_same(collated(processed, bert, pad_to_multiple_of=8)["labels"], torch.tensor([[0.1, 0, 1], [1, 0, 0]]))


def test_a_missing_pad_token_matters_only_when_rows_differ(gpt2, collated):
    processed = map_with_processor(Dataset.from_dict({"text": ["a", "b", "a b"]}), gpt2)
    assert collated(processed.take(2), gpt2)["input_ids"].shape == (2, 1)
    with pytest.raises(ProcFeaturesError, match="no pad token"):
        collated(processed, gpt2)


@pytest.mark.parametrize("padding", [{}, {"padding": "max_length", "max_length": 12}])
def test_whisper_labels_lose_the_start_token_and_keep_one_end_token(whisper, padding, collated, speech_dataset):
    source = speech_dataset([0.3, 0.5, 0.4])
    batch = collated(map_with_processor(source, whisper, processor_kwargs=padding), whisper)
    for labels, text in zip(batch["labels"].tolist(), source["sentence"], strict=True):
        expected = whisper.tokenizer(text).input_ids[1:]
        assert labels == expected + [-100] * (len(labels) - len(expected))
    assert batch["input_features"].shape == (3, 80, 3000)


@pytest.mark.parametrize("mask", [False, True])
@pytest.mark.parametrize("multiple", [None, 1024])
def test_wav2vec2_as_the_recipes_collate_it(wav2vec2, mask, multiple, assert_same, collated, speech_dataset):
    wav2vec2.feature_extractor.return_attention_mask = mask
    processed = map_with_processor(speech_dataset([0.3, 0.5, 0.4]), wav2vec2)
    rows = processed.with_format("numpy")
    audio = [{"input_values": row["input_values"]} for row in rows]
    expected = wav2vec2.feature_extractor.pad(audio, pad_to_multiple_of=multiple, **PT)
    labels = wav2vec2.tokenizer.pad(
        [{"input_ids": row["labels"].tolist()} for row in rows], pad_to_multiple_of=multiple, **PT
    )
    expected = {name: value.long() if "mask" in name else value for name, value in expected.items()}
    expected["labels"] = labels.input_ids.masked_fill(labels.attention_mask == 0, -100)
    assert_same(collated(processed, wav2vec2, pad_to_multiple_of=multiple), expected)


@pytest.mark.parametrize(
    "name", ["YolosImageProcessor", pytest.param("YolosImageProcessorPil", marks=pytest.mark.newest)]
)
@pytest.mark.parametrize("options", [{}, {"do_pad": False}, {"do_convert_annotations": False}])
def test_boxes_on_a_canvas_are_the_processors_own(name, options, assert_same, boxes_dataset, collated, small_detr):
    source, detr = boxes_dataset(), small_detr(name)
    processed = map_with_processor(source, detr, processor_kwargs=options)
    expected = detr(source[:]["image"], annotations=source[:]["annotations"], **{**options, "do_pad": True}, **PT)
    assert_same(collated(processed, detr), dict(expected))
    assert_same(collated(processed, detr), dict(expected))  # the rows were not changed


@pytest.mark.newest
def test_instance_masks_follow_the_padding(assert_same, collated, image_dataset):
    processor = transformers.Mask2FormerImageProcessor(
        size={"shortest_edge": 64, "longest_edge": 128}, ignore_index=255
    )
    source = image_dataset([(48, 64), (80, 40)])
    maps = [image.convert("L").point(lambda value, n=n: value // (128 >> n)) for n, image in enumerate(source["image"])]
    source = Dataset.from_dict({"image": source[:]["image"], "mask": maps})
    expected = processor(source[:]["image"], maps, **PT)
    expected["mask_labels"] = [masks.masked_fill(masks == 255, 0) for masks in expected["mask_labels"]]
    assert_same(collated(map_with_processor(source, processor), processor), dict(expected))


@pytest.mark.slow
@pytest.mark.newest
@pytest.mark.parametrize(
    "name",
    [
        *("ViTImageProcessor", "CLIPImageProcessorPil", "Qwen2VLImageProcessor", "LlavaNextImageProcessor"),
        *("Idefics2ImageProcessor", "MiniCPMV4_6ImageProcessor", "UnlimitedOcrImageProcessor", "UVDocImageProcessor"),
        *("WhisperFeatureExtractor", "EncodecFeatureExtractor", "Qwen2VLVideoProcessor", "SmolVLMVideoProcessor"),
    ],
)
def test_conformance_of_each_kind(name, tmp_path):
    assert processors.check(name, tmp_path) == ("equal", "equal")


@pytest.mark.parametrize(
    ("column", "message"),
    [
        ([[1], [2, 3]], "does not say how to pad it"),
        ([1, None], "is None in row 1"),
        ([[1, None], [1, 2]], "None in them"),
    ],
)
def test_a_layout_that_cannot_be_reproduced(bert, column, message):
    processed = map_with_processor(Dataset.from_dict({"text": ["a", "b"], "extra": column}), bert)
    with pytest.raises(ProcFeaturesError, match=f"Cannot collate column 'extra'.*{message}"):
        Collator(processed, bert)(list(processed))
    with pytest.raises(ProcFeaturesError, match=f"Cannot collate column 'extra'.*{message}"):
        next(iter(loader(processed, bert, batch_size=2)))


def test_loader_without_a_processor(bert, vit, image_dataset, text_dataset):
    batch = next(iter(loader(map_with_processor(image_dataset(3), vit), batch_size=2)))
    assert (batch["pixel_values"].shape, batch["labels"].tolist()) == ((2, 3, 224, 224), [0, 1])
    with pytest.raises(ProcFeaturesError, match="no processor was given"):
        next(iter(loader(map_with_processor(text_dataset(), bert), batch_size=8)))
    with pytest.raises(ProcFeaturesError, match="one split"):
        loader(DatasetDict(train=text_dataset()), batch_size=8)


@pytest.mark.filterwarnings("ignore:'pin_memory'")
@pytest.mark.parametrize(
    "options",
    [
        {"shuffle": True, "pin_memory": True},
        {"num_workers": 2, "multiprocessing_context": "fork"},
        pytest.param({"num_workers": 1, "multiprocessing_context": "spawn"}, marks=pytest.mark.slow),
    ],
)
def test_loader_is_a_real_dataloader(bert, options, assert_same, text_dataset):
    processed = map_with_processor(text_dataset(20).add_column("row", range(20)), bert)
    batches = loader(processed, bert, batch_size=8, **options)
    assert type(batches) is DataLoader
    rows = []
    for batch in batches:
        rows += batch["row"].tolist()
        assert_same(batch, Collator(processed, bert)([processed[row] for row in batch["row"]]))
    assert sorted(rows) == list(range(20))
    assert (rows != sorted(rows)) == ("shuffle" in options)


def test_loader_with_a_sampler_and_accelerate(bert, text_dataset):
    processed = map_with_processor(text_dataset(20).add_column("row", range(20)), bert)
    sampler = DistributedSampler(processed, num_replicas=2, rank=1)
    batches = accelerate.Accelerator(cpu=True).prepare(loader(processed, bert, batch_size=4, sampler=sampler))
    assert [row for batch in batches for row in batch["row"].tolist()] == list(sampler)


def test_a_mask_that_was_asked_for_in_the_call(wav2vec2, collated, speech_dataset):
    options = {"audio_kwargs": {"return_attention_mask": True}}
    batch = collated(map_with_processor(speech_dataset([0.25, 0.5]), wav2vec2, processor_kwargs=options), wav2vec2)
    assert batch["attention_mask"].sum(1).tolist() == [4000, 8000]


def test_columns_that_no_model_takes_and_absent_labels_are_left_out(bert, collated):
    row = {"text": "a", "idx": 7, "answers": {"text": ["a"], "answer_start": [0]}, "label": None}
    source = Dataset.from_list([row, {**row, "label": 1}]).take(1)
    assert set(collated(map_with_processor(source, bert), bert)) == set(bert.model_input_names)
