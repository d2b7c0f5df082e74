"""Packs of rows with images, video or audio."""

import numpy as np
import pytest
import torch
import transformers as tf
from conformance import cases
from conformance import packs as conformance
from conformance.packs import rows_with_media
from datasets import Dataset, concatenate_datasets, load_from_disk
from hypothesis import given
from hypothesis import strategies as st

from procfeatures import Collator, ProcFeaturesError, check, map_with_processor, pack, show, with_format
from procfeatures.columns.packs import rows_in
from procfeatures.runs import pack as pack_run

pytestmark = pytest.mark.slow


@given(st.lists(st.tuples(st.integers(1, 12), st.integers(0, 3)), min_size=1, max_size=20), st.booleans())
def test_every_row_can_be_rebuilt_with_its_media(monkeypatch, shapes, is_stream):
    monkeypatch.setattr(pack_run, "_MEDIA_BYTES", 100)
    shapes = [(1, 1), *shapes]
    ids = [[100 * row + at for at in range(length)] for row, (length, _) in enumerate(shapes)]
    pixels = [[[row + n / 8] * 2 for n in range(count)] or None for row, (_, count) in enumerate(shapes)]
    rows = with_format(Dataset.from_dict({"input_ids": ids, "labels": ids, "pixel_values": pixels})).shuffle(seed=0)

    def as_lists(rows):
        images = [None if row["pixel_values"] is None else row["pixel_values"].tolist() for row in rows]
        return {
            row["input_ids"].tolist()[0]: (row["labels"][1:].tolist(), each)
            for row, each in zip(rows, images, strict=True)
        }

    rebuilt = [row for each in pack(rows.to_iterable_dataset() if is_stream else rows, 16) for row in rows_in(each)]
    assert len(rebuilt) == len(rows)
    assert as_lists(rebuilt) == as_lists(list(rows))


def test_only_rows_without_media_are_split():
    rows = Dataset.from_dict({"input_ids": [[1] * 5, [2] * 3], "pixel_values": [None, [[0.5]]]})
    rebuilt = [row for each in pack(rows, 4, overlong="split") for row in rows_in(each)]
    assert [(len(row["input_ids"]), row["pixel_values"] is None) for row in rebuilt] == [
        (4, True),
        (1, True),
        (3, False),
    ]
    with pytest.raises(ProcFeaturesError, match=r"Row 1.*A row with media is never split"):
        pack(rows, 2, overlong="split")
    with pytest.raises(ProcFeaturesError, match="packs already"):
        pack(pack(rows, 8), 16)


@pytest.mark.newest
@pytest.mark.parametrize("name", ["Qwen2_5_VL", "Gemma3", "Qwen2Audio"])
def test_the_loss_and_gradients_are_those_of_the_rows_alone(name):
    assert conformance.check(f"{name} packs with media") == {}


@pytest.mark.newest
def test_videos_beside_images(tmp_path, video_file, make_image):
    processor, model, _ = rows_with_media("Qwen2_5_VL")
    image, video = (f"<|vision_start|><|{kind}_pad|><|vision_end|>" for kind in ("image", "video"))
    clips = [video_file(tmp_path / f"{frames}.mp4", frames, 56, 56) for frames in (4, 8)]
    columns = {
        "text": [f"{video} moves", f"{image} is still", "Nothing here", f"{image} and {video}"],
        "videos": [clips[:1], [], [], clips[1:]],
        "images": [[], [make_image(56, 56)], [], [make_image(56, 84)]],
    }
    options = {"videos_kwargs": {"size": {"shortest_edge": 56 * 56, "longest_edge": 56 * 56}}}
    rows = map_with_processor(Dataset.from_dict(columns), processor, labels="all", processor_kwargs=options)
    conformance.assert_packs_train_alike(processor, model, rows.select([0, 1, 2, 3, 0, 3]))


@pytest.mark.newest
@pytest.mark.parametrize("counts", [(1, 0, 1), (2, 2), (1, 2, 0)])
def test_each_video_keeps_its_seconds(tmp_path, video_file, counts):
    processor, model, _ = rows_with_media("Qwen2_5_VL")
    clips = [video_file(tmp_path / f"{frames}.mp4", frames, 56, 56) for frames in (4, 8)]
    texts = ["<|vision_start|><|video_pad|><|vision_end|>" * count + " moves" for count in counts]
    videos = [clips[:count] for count in counts]
    options = {"videos_kwargs": {"size": {"shortest_edge": 56 * 56, "longest_edge": 56 * 56}}}
    source = Dataset.from_dict({"text": texts, "videos": videos})
    rows = map_with_processor(source, processor, labels="all", processor_kwargs=options)
    expected = processor(text=texts, videos=[clip for row in videos for clip in row], **options)["second_per_grid_ts"]
    for data in (rows, pack(rows, 256)):
        batch = Collator(data, processor, model=model)(list(data))
        assert sorted(batch["second_per_grid_ts"].tolist()) == pytest.approx(sorted(expected))
        assert model(**batch).loss.isfinite()


@pytest.mark.newest
def test_packs_of_text_before_packs_with_media():
    processor, model, rows = rows_with_media("Qwen2_5_VL", counts=(1, 2, 1))
    texts = map_with_processor(Dataset.from_dict({"text": cases.TEXTS}), processor, labels="all")
    alone = [Collator(each, processor)([row]) for each in (texts, rows) for row in each]
    both = concatenate_datasets([pack(texts, 64), pack(rows, 64)])
    batch = Collator(both, processor, model=model)(list(both))
    conformance.assert_trains_alike(model, [batch], conformance.loss_and_gradients(model, alone))
    both = concatenate_datasets([pack(texts, 64, share_prefixes=True), pack(rows, 64)])
    with pytest.raises(ProcFeaturesError, match="without share_prefixes"):
        Collator(both, processor, model=model)(list(both))


@pytest.mark.newest
def test_trainer_check_and_show(tmp_path):
    processor, model, rows = rows_with_media("Qwen2_5_VL")
    pack(rows, 64).save_to_disk(tmp_path / "saved")
    with torch.no_grad():
        expected = model(**Collator(rows, processor)(list(rows))).loss.item()
    arguments = tf.TrainingArguments(tmp_path, max_steps=1, use_cpu=True, save_strategy="no")
    for packs in (pack(rows, 64), pack(rows.to_iterable_dataset(), 64), load_from_disk(tmp_path / "saved")):
        trainer = tf.Trainer(model, arguments, Collator(packs, processor, model=model))
        assert trainer.evaluate(packs)["eval_loss"] == pytest.approx(expected, rel=1e-4)
        assert check(packs, processor, model).problems == check(packs, processor).problems == []
        assert str(show(packs, processor)).count("pixel_values") == 4
    for packs in (pack(rows, 64), pack(rows.select([1, 4]).select_columns(["input_ids", "labels"]), 64)):
        with pytest.raises(ProcFeaturesError, match="with model="):
            Collator(packs, processor)(list(packs))


@pytest.mark.newest
def test_a_model_that_cannot_keep_such_rows_apart():
    case = cases.CASES["Mllama"]
    with pytest.raises(ProcFeaturesError, match=r"'cross_attention_mask'.*cannot keep the rows of a pack apart"):
        pack(case.data(case.processor(), {}), 64)

    class Pooling(tf.LlavaForConditionalGeneration):
        """Sound on text, and lets the images of a pack see each other."""

        def forward(self, input_ids, pixel_values=None, position_ids=None, **kwargs):
            pixels = None if pixel_values is None else pixel_values + 0.01 * pixel_values.mean(0)
            return super().forward(input_ids, pixels, position_ids=position_ids, **kwargs)

    processor, model, rows = rows_with_media("Llava")
    with pytest.raises(ProcFeaturesError, match=r"rows with media.*does not keep them apart"):
        Collator(pack(rows, 64), processor, model=Pooling(model.config).bfloat16())


def test_values_of_media_in_packs_are_checked():
    rows = Dataset.from_dict({"input_ids": [[1, 2], [3, 4]], "pixel_values": [None, [[np.nan]]]})
    assert "'pixel_values' has values that are NaN" in check(pack(rows, 4), None).problems[0]
