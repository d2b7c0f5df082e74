"""`show` rebuilds what went in from what came out."""

import base64
import io
import re

import numpy as np
import PIL.Image
import pytest
import transformers
from datasets import Dataset, DatasetDict

from procfeatures import ProcFeaturesError, map_with_processor, pack, show


@pytest.fixture
def photo(make_image):
    return make_image(280, 280).resize((14, 14)).resize((280, 280), PIL.Image.Resampling.BICUBIC)


def shown(source, processor, **options):
    return show(map_with_processor(source, processor, **options), processor)


def images(page):
    found = re.findall(r'base64,([^"]*)', page._repr_html_())
    return [np.asarray(PIL.Image.open(io.BytesIO(base64.b64decode(each)))).astype(int) for each in found]


def test_loss_and_the_documents_of_a_pack_are_marked(smollm):
    source = Dataset.from_dict({"prompt": ["Tokyo?", "Fox?"], "completion": [" 東京", " 🦊"]})
    text = str(show(pack(map_with_processor(source, smollm, labels="completion"), 64), smollm))
    assert "in 2 documents" in text and text.count("--- next document ---") == 1
    assert "Tokyo?⟦ 東京<|im_end|>⟧" in text and "Fox?⟦ 🦊<|im_end|>⟧" in text


def test_classes_of_words_and_of_rows(bert, text_dataset):
    words = Dataset.from_dict({"tokens": [["Visit", "Timbuktu"]], "labels": [[0, 5]]})
    options = {"is_split_into_words": True, "padding": "max_length", "max_length": 20}
    assert "[CLS]⟦ visit{0} tim{5}⟧buktu [SEP] [PAD]{x13}" in str(shown(words, bert, processor_kwargs=options))
    assert "label: 1 (yes)" in str(shown(text_dataset(2), bert))


def test_users_text_stays_text(gpt2, tmp_path):
    page = shown(Dataset.from_dict({"text": ["<script>alert(1)</script> \x1b[2J"]}), gpt2)
    page.save(tmp_path / "page.html")
    html = (tmp_path / "page.html").read_text(encoding="utf-8")
    assert "&lt;" in html and set(re.findall(r"<(\w+)", html)) <= {
        "meta",
        "title",
        "style",
        "div",
        "h3",
        "p",
        "pre",
        "span",
    }
    assert "\\x1b[2J" in str(page) and "\x1b" not in str(page)


@pytest.mark.newest
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("ViTImageProcessor", {}),
        ("CLIPImageProcessor", {"do_center_crop": False}),
        ("MobileViTImageProcessor", {"do_center_crop": False}),  # which makes BGR
        ("Qwen2VLImageProcessor", {}),
    ],
)
def test_an_image_is_rebuilt_from_its_tensor(name, options, photo):
    (found,) = images(
        shown(Dataset.from_dict({"image": [photo]}), getattr(transformers, name)(**options), compact=True)
    )
    assert np.abs(found - np.asarray(photo)).mean() < 2


@pytest.mark.newest
def test_it_says_where_it_cannot_rebuild_an_image(image_dataset):
    page = shown(image_dataset(1), transformers.Siglip2ImageProcessor())
    assert "cannot be rebuilt as an image, because" in str(page) and not images(page)


def test_boxes_and_masks_are_drawn_where_they_lie(small_detr):
    black, mask = PIL.Image.new("RGB", (64, 64)), np.full((64, 64), 255, np.uint8)
    mask[16:32, 32:] = 2
    objects = {"bbox": [[32, 16, 32, 16]], "category": [2]}
    boxed = shown(Dataset.from_dict({"image": [black], "objects": [objects]}), small_detr(), box_format="xywh")
    source = Dataset.from_dict({"image": [black], "mask": [PIL.Image.fromarray(mask)]})
    tinted = shown(source, transformers.SegformerImageProcessor(do_resize=False))
    assert "class 2 in (32, 16, 64, 32)" in str(boxed) and "class 2 on 12%" in str(tinted)
    for page in (boxed, tinted):
        drawn = np.argwhere(images(page)[-1].any(axis=2))
        assert [*drawn.min(0), *drawn.max(0)] == pytest.approx([70, 140, 140, 280], abs=2)


def test_sound_comes_with_its_transcript(whisper, wav2vec2, speech_dataset):
    spectrogram, waveform = (shown(speech_dataset([0.5, 1]), each) for each in (whisper, wav2vec2))
    assert "spectrogram of 80 bands and 3,000 frames" in str(spectrogram) and "HELLO WORLD<|endoftext|>⟧" in str(
        spectrogram
    )
    assert "waveform of 0.50 s" in str(waveform) and "⟦HELLO WORLD⟧" in str(waveform)
    assert len(images(spectrogram)) == len(images(waveform)) == 2


@pytest.mark.newest
def test_a_video_is_its_frames(tmp_path, video_file):
    source = Dataset.from_dict({"video": [video_file(tmp_path / "a.mp4", 6, 48, 64)]})
    assert len(images(shown(source, transformers.VideoMAEVideoProcessor()))) == 6


def test_rows_of_splits_and_streams(bert, text_dataset):
    processed = map_with_processor(DatasetDict(train=text_dataset(9), test=text_dataset(2)), bert)
    assert re.findall(r"Row (\d) of (\w+)", str(show(processed, bert)))[3:] == [
        ("3", "train"),
        ("0", "test"),
        ("1", "test"),
    ]
    assert str(show(processed["train"].to_iterable_dataset(), bert, [7, 2])) == str(
        show(processed["train"], bert, [7, 2])
    )
    with pytest.raises(ProcFeaturesError, match="Split 'test' has no row 7"):
        show(processed, bert, 7)
