"""Boxes, masks and transcripts reach the model as it can learn them, or make a bad row."""

import subprocess

import numpy as np
import PIL.Image
import pytest
import transformers
from datasets import Audio, Dataset, Features, Image, Video, concatenate_datasets, load_from_disk

from procfeatures import ProcFeaturesError, infer_features, map_with_processor, with_format


@pytest.fixture
def photo(make_image):
    return make_image(48, 64)


@pytest.fixture
def scenes(encoded, photo):
    def scenes(boxes, image=None, **columns):
        objects = {"bbox": boxes, "category": [3] * len(boxes)}
        row = {"image": encoded(photo) if image is None else image, "objects": objects, **columns}
        return Dataset.from_list([row]).cast_column("image", Image())

    return scenes


@pytest.fixture
def turned(encoded, photo):
    def turned():
        """Stored as 64x48, and upright at 48x64."""
        exif = PIL.Image.Exif()
        exif[274] = 6
        return encoded(photo, "JPEG", exif=exif)

    return turned


@pytest.mark.parametrize(
    ("box_format", "box"), [("xywh", [4, 6, 20, 30]), ("xyxy", [4, 6, 24, 36]), ("cxcywh", [14, 21, 20, 30])]
)
def test_boxes_need_no_function(box_format, box, assert_same, photo, scenes, small_detr):
    detr = small_detr()
    coco = {"image_id": 7, "annotations": [{"bbox": [4, 6, 20, 30], "category_id": 3, "area": 600}]}
    expected = detr(photo, annotations=coco, return_tensors="pt")
    as_list = scenes([box], image_id=7).map(lambda _: {"objects": [{"bbox": box, "category": 3}]})
    for source in (scenes([box], image_id=7), as_list):
        (row,) = map_with_processor(source, detr, box_format=box_format)
        assert_same(row, {name: dict(v[0]) if name == "labels" else v[0] for name, v in expected.items()})


def test_the_plan_says_that_boxes_are_unused(scenes, small_detr):
    assert "boxes in 'objects' are unused" in str(infer_features(scenes([[1, 1, 5, 5]]), small_detr()))


@pytest.mark.parametrize(
    ("box", "is_turned", "box_format", "message"),
    [
        ([30, 30, 10, 10], False, "xyxy", "cannot be xyxy"),
        ([30, 20, 60, 40], False, "xywh", "outside its image of 64x48"),
        ([0.1, 0.1, 0.5, 0.5], False, "xywh", "only fractions"),
        ([1, 1, 5], False, "xywh", "four numbers"),
        ([1, 1, 5, 5], True, "xywh", "labelled unrotated"),
    ],
)
def test_boxes_that_cannot_be_right_make_a_bad_row(box, is_turned, box_format, message, scenes, small_detr, turned):
    source = scenes([box], turned(), width=64, height=48) if is_turned else scenes([box])
    with pytest.raises(ProcFeaturesError, match=f"Row 0, column 'objects'.*{message}"):
        map_with_processor(source, small_detr(), box_format=box_format)


CLASSES = np.random.default_rng(0).integers(0, 150, (48, 64), np.uint8)


@pytest.fixture
def masked(encoded, photo):
    def masked(mask, image=None):
        row = {"image": encoded(photo) if image is None else image, "mask": encoded(PIL.Image.fromarray(mask), "TIFF")}
        return Dataset.from_list([row]).cast(Features(image=Image(), mask=Image()))

    return masked


@pytest.mark.parametrize(
    ("mask", "is_turned", "message"),
    [
        (CLASSES[:40], False, "image's 64x48, found 64x40"),
        (CLASSES, True, "labelled unrotated"),
        (np.dstack([CLASSES, CLASSES[::-1], CLASSES // 2]), False, "found colours"),
        (np.dstack([CLASSES * 0] * 3 + [CLASSES]), False, "found transparency"),
        (np.full((48, 64), 0.6, np.float32), False, "fractions such as 0.6"),
    ],
)
def test_masks_that_cannot_be_right_make_a_bad_row(mask, is_turned, message, masked, turned):
    with pytest.raises(ProcFeaturesError, match=f"Row 0, column 'mask'.*{message}"):
        map_with_processor(masked(mask, turned() if is_turned else None), transformers.SegformerImageProcessor())


@pytest.mark.parametrize("name", ["mask", "masks", "segmentation"])
def test_masks_are_found_as_paths_and_saved_in_colour(name, tmp_path, assert_rows, photo):
    segformer = transformers.SegformerImageProcessor(size={"height": 32, "width": 32})
    PIL.Image.fromarray(CLASSES).convert("RGB").save(tmp_path / "mask.png")
    source = Dataset.from_dict({"image": [photo], name: [str(tmp_path / "mask.png")]})
    expected = segformer(photo, segmentation_maps=PIL.Image.fromarray(CLASSES), return_tensors="pt")
    assert_rows(map_with_processor(source, segformer), [expected])


@pytest.mark.parametrize("dtype", [bool, np.uint16])
def test_masks_of_any_depth_can_be_reduced(dtype, masked):
    segformer = transformers.SegformerImageProcessor(do_resize=False, do_reduce_labels=True)
    mask = CLASSES.astype(dtype)
    found = map_with_processor(masked(mask), segformer)[0]["labels"]
    assert found.tolist() == np.where(mask == 0, 255, mask.astype(int) - 1).tolist()


def test_compact_narrows_maps_as_far_as_every_row_allows(tmp_path, assert_same, masked):
    segformer = transformers.SegformerImageProcessor(do_resize=False)
    small, wide = masked(CLASSES), CLASSES.astype(np.int32) * 100
    mixed = concatenate_datasets([*[small] * 41, masked(wide), *[small] * 58])
    for source, dtype in ((small, "uint8"), (mixed, "int16")):
        whole, compact = (map_with_processor(source, segformer, compact=compact) for compact in (False, True))
        assert compact.features["labels"].dtype == dtype
        compact.save_to_disk(tmp_path / dtype)
        assert_same(list(with_format(load_from_disk(tmp_path / dtype))), list(whole))


def test_compact_narrows_the_mask_of_a_vision_model(smolvlm, assert_same, photo):
    source = Dataset.from_dict({"image": [photo]})
    smolvlm.image_processor.do_image_splitting = False
    whole, compact = (map_with_processor(source, smolvlm.image_processor, compact=each) for each in (False, True))
    assert_same(compact[0], whole[0])
    assert compact.data.nbytes < whole.data.nbytes / 4.5


@pytest.fixture
def spoken(speech_dataset):
    def spoken(*sentences, **columns):
        source = speech_dataset([0.2] * len(sentences)).remove_columns("sentence").add_column("sentence", sentences)
        for name, values in columns.items():
            source = source.add_column(name, values)
        return source

    return spoken


def test_transcripts_are_spelt_in_the_alphabet(wav2vec2, spoken):
    source = spoken("good morning", "It\u2019s \u2018well-known\u2019,isn't...it?")
    found = [row["labels"].tolist() for row in map_with_processor(source, wav2vec2)]
    assert found == wav2vec2.tokenizer(["GOOD MORNING", "IT'S WELL KNOWN ISN'T IT"]).input_ids
    assert "put in upper case" in str(infer_features(source, wav2vec2))
    with pytest.raises(ProcFeaturesError, match=r"Row 1, column 'sentence'.*lacks \['%', '5', 'É'\]"):
        map_with_processor(spoken("fine", "café 5%"), wav2vec2)


def test_the_letters_of_a_tag_are_not_learnt(wav2vec2, spoken):
    wav2vec2.tokenizer.add_tokens(["[LAUGH]"])
    source = spoken("[noise] hello", "so<sil>well {lip smack}", "ha [laugh] <unk>", "[noise]")
    found = [row["labels"].tolist() for row in map_with_processor(source, wav2vec2)]
    assert found == wav2vec2.tokenizer(["HELLO", "SO WELL", "HA [LAUGH] <unk>", ""]).input_ids


def test_whisper_reads_each_rows_language(whisper, spoken):
    source = spoken("Hallo", "Hello", "Olá", language=["German", "en", "pt-BR"])
    starts = [whisper.tokenizer.decode(row["labels"][:3]) for row in map_with_processor(source, whisper)]
    assert starts == [f"<|startoftranscript|><|{code}|><|transcribe|>" for code in ("de", "en", "pt")]
    assert whisper.tokenizer.language is None
    named = map_with_processor(source, whisper, inputs={"audio": "audio", "text": "sentence"})
    assert whisper.tokenizer.decode(named[0]["labels"][:3]) == starts[0]
    with pytest.raises(ProcFeaturesError, match=r"Row 0, column 'language'.*found 'Klingon'"):
        map_with_processor(spoken("nuqneH", language=["Klingon"]), whisper)


def test_a_function_may_crop_a_long_clip_and_may_not_lose_its_end(whisper, speech_dataset):
    def first(seconds):
        return lambda batch, p: p(audio=[a[: seconds * 16000] for a in batch["audio"]], sampling_rate=16000)

    source, kind = speech_dataset([40]), type(whisper.feature_extractor)
    assert map_with_processor(source, whisper, function=first(30))[0]["input_features"].shape == (80, 3000)
    with pytest.raises(ProcFeaturesError, match=r"35\.00 s long.*would cut it"):
        map_with_processor(source, whisper, function=first(35))
    assert type(whisper.feature_extractor) is kind


@pytest.mark.slow
def test_the_fix_that_the_error_names_works_for_ast(assert_rows, speech_dataset):
    extractor, source = transformers.ASTFeatureExtractor(max_length=20), speech_dataset([1])
    with pytest.raises(ProcFeaturesError, match='"truncation": True'):
        map_with_processor(source, extractor)
    processed = map_with_processor(source, extractor, processor_kwargs={"truncation": True})
    assert_rows(processed, [extractor(source[0]["audio"]["array"], sampling_rate=16000, return_tensors="pt")])


def test_floats_at_the_scale_of_int16_make_a_bad_row(clip):
    source = Dataset.from_dict({"audio": [{"array": clip(0.1) * 32768, "sampling_rate": 16000}]})
    with pytest.raises(ProcFeaturesError, match="Divide those of int16"):
        map_with_processor(source, transformers.Wav2Vec2FeatureExtractor())


@pytest.mark.parametrize("channels", [None, 1])
def test_an_extractor_that_wants_stereo_gets_it_as_the_feature_reads_it(channels, assert_same, clip):
    stereo = {"array": np.stack([clip(0.1, 24000, seed) for seed in (0, 1)]), "sampling_rate": 24000}
    source = Dataset.from_dict({"audio": [Audio().encode_example(stereo)]})
    source = source.cast_column("audio", Audio(num_channels=channels))
    found = map_with_processor(source, transformers.EncodecFeatureExtractor(feature_size=2))[0]["input_values"]
    assert_same(found, source[0]["audio"].get_all_samples().data.expand(2, -1).contiguous())


@pytest.mark.newest
@pytest.mark.parametrize("feature", [Video(), Video(stream_index=0)])
def test_frames_are_sampled_as_asked(tmp_path, feature, assert_rows, video_file):
    processor, path = transformers.VideoMAEVideoProcessor(), video_file(tmp_path / "a.mp4", 8, 48, 64)
    source = Dataset.from_dict({"video": [path]}).cast_column("video", feature)
    for options, count in (({"num_frames": 2}, 2), ({"fps": 2}, 4)):
        expected = processor([path], **options, do_sample_frames=True, return_tensors="pt")
        assert expected["pixel_values"].shape[1] == count
        assert_rows(map_with_processor(source, processor, processor_kwargs=options), [expected])


@pytest.mark.newest
@pytest.mark.slow
def test_the_stream_that_a_video_feature_names_is_read(tmp_path, assert_rows, video_file):
    first, second = (video_file(tmp_path / f"{seed}.mp4", 4, 48, 64, seed) for seed in (0, 50))
    both = tmp_path / "both.mp4"
    subprocess.run(["ffmpeg", "-i", first, "-i", second, "-map", "0", "-map", "1", "-c", "copy", both], check=True)
    source = Dataset.from_dict({"video": [str(both)]}).cast_column("video", Video(stream_index=1))
    processor = transformers.VideoMAEVideoProcessor()
    assert_rows(map_with_processor(source, processor), [processor([second], return_tensors="pt")])
