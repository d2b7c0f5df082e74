"""Boxes, masks and transcripts reach the model as it can learn them, or make a bad row."""

import io
import itertools
import subprocess

import numpy as np
import PIL.Image
import pytest
import transformers
from datasets import (
    Audio,
    Dataset,
    DatasetDict,
    Features,
    Image,
    IterableDatasetDict,
    Video,
    concatenate_datasets,
    load_from_disk,
)
from torchvision.transforms import v2

from procfeatures import Preprocessor, ProcFeaturesError, infer_features, map_with_processor, with_format
from procfeatures.targets import binary_masks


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
    ("box_format", "box"),
    [
        ("xywh", [4, 6, 20, 30]),
        ("xyxy", [4, 6, 24, 36]),
        ("cxcywh", [14, 21, 20, 30]),
        ("yolo", [14 / 64, 21 / 48, 20 / 64, 30 / 48]),
    ],
)
def test_boxes_need_no_function(box_format, box, assert_same, photo, scenes, small_detr):
    detr = small_detr()
    coco = {"image_id": 7, "annotations": [{"bbox": [4, 6, 20, 30], "category_id": 3, "area": 600}]}
    expected = detr(photo, annotations=coco, return_tensors="pt")
    as_list = scenes([box], image_id=7).map(lambda _: {"objects": [{"bbox": box, "category": 3}]})
    for source in (scenes([box], image_id=7), as_list):
        (row,) = map_with_processor(source, detr, box_format=box_format)
        assert_same(row, {name: dict(v[0]) if name == "labels" else v[0] for name, v in expected.items()})


def test_a_box_a_little_over_the_edge_is_clipped(assert_same, scenes, small_detr):
    over, clipped = ([[-4, 10, 30, 43], [50, -3, 20, 20]], [[0, 10, 26, 38], [50, 0, 14, 17]])
    assert_same(*(map_with_processor(scenes(boxes), small_detr(), box_format="xywh")[0] for boxes in (over, clipped)))


def test_a_string_image_id_stays_and_gets_a_number_of_its_own(scenes, small_detr):
    names = ["cat_01.jpg", "cat_02.jpg", "000123", "cat_01.jpg"]
    source = concatenate_datasets([scenes([[1, 1, 5, 5]], image_id=name) for name in names])
    processed = map_with_processor(source, small_detr(), box_format="xywh")
    numbers = [int(row["labels"]["image_id"]) for row in processed]
    assert processed["image_id"][:] == names
    assert numbers[2:] == [123, numbers[0]] and len(set(numbers)) == 3


def test_the_plan_says_that_boxes_are_unused(scenes, small_detr):
    assert "boxes in 'objects' are unused" in str(infer_features(scenes([[1, 1, 5, 5]]), small_detr()))


@pytest.mark.parametrize(
    ("box", "is_turned", "box_format", "message"),
    [
        ([30, 30, 10, 10], False, "xyxy", "cannot be xyxy"),
        ([30, 20, 60, 40], False, "xywh", "outside its image of 64x48"),
        ([60, 20, 12, 10], False, "xywh", "outside its image of 64x48"),
        ([0.1, 0.1, 0.5, 0.5], False, "xywh", 'only fractions.*box_format="yolo"'),
        ([14, 21, 20, 30], False, "yolo", "found pixels"),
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


BINARY = np.where(CLASSES > 100, 255, 0).astype(np.uint8)


@pytest.mark.parametrize("stream", [False, True])
def test_masks_of_only_0_and_255_are_two_classes(stream, masked):
    def labels(**splits):
        sources = {name: concatenate_datasets(list(map(masked, masks))) for name, masks in splits.items()}
        streams = IterableDatasetDict({name: each.to_iterable_dataset() for name, each in sources.items()})
        data = map_with_processor(streams if stream else DatasetDict(sources), segformer)
        return [row["labels"].tolist() for row in data["test"]]

    segformer = transformers.SegformerImageProcessor(do_resize=False)
    assert labels(test=[BINARY * 0, BINARY]) == [(BINARY * 0).tolist(), (BINARY // 255).tolist()]
    assert labels(test=[BINARY], train=[CLASSES])[0] == BINARY.tolist()


SQUARE = np.pad(np.full((24, 32), 255, np.uint8), ((11, 13), (15, 17)))


def with_pixel(value):
    mask = SQUARE.copy()
    mask[20, 20] = value
    return mask


@pytest.mark.parametrize("kind", ["JPEG", "resized", "254", "3", "0 and 1"])
def test_masks_that_are_nearly_binary_are_refused_until_they_are_cast(kind, masked, encoded):
    square = PIL.Image.fromarray(SQUARE)
    masks = {
        "JPEG": [np.asarray(PIL.Image.open(io.BytesIO(encoded(square, "JPEG"))))],
        "resized": [np.asarray(square.resize((128, 96)).resize((64, 48), PIL.Image.BILINEAR))],
        "254": [SQUARE, with_pixel(254)],
        "3": [with_pixel(3), SQUARE],
        "0 and 1": [SQUARE, SQUARE // 255],
    }
    source = concatenate_datasets(list(map(masked, masks[kind])))
    segformer = transformers.SegformerImageProcessor(do_resize=False)
    with pytest.raises(ProcFeaturesError, match=r"Column 'mask'.*If 255 is the object.*If it is the ignore index"):
        map_with_processor(source, segformer)
    found = map_with_processor(source.cast_column("mask", Image(mode="1")), segformer)[-1]["labels"]
    assert found.tolist() == (SQUARE // 255).tolist()


def test_empty_masks_prove_nothing(masked, monkeypatch):
    monkeypatch.setattr(binary_masks, "_STREAM_ROWS", 1)

    def last(mask):
        stream = concatenate_datasets([masked(SQUARE * 0), masked(mask)]).to_iterable_dataset()
        return list(map_with_processor(stream, transformers.SegformerImageProcessor(do_resize=False)))[-1]["labels"]

    assert last(SQUARE // 127).unique().tolist() == [0, 2]
    with pytest.raises(ProcFeaturesError, match="If 255 is the object"):
        last(SQUARE)


def test_a_request_does_not_depend_on_earlier_masks(photo):
    cases = [(SQUARE * 0, [0]), (SQUARE // 85, [0, 3]), (SQUARE, [0, 1])]
    for order in itertools.permutations(cases):
        prepare = Preprocessor(transformers.SegformerImageProcessor(do_resize=False))
        for mask, classes in order:
            assert prepare({"image": photo, "mask": PIL.Image.fromarray(mask)})["labels"].unique().tolist() == classes


@pytest.mark.parametrize(("augment", "classes"), [(None, [0, 5]), (v2.RandomRotation((30, 30)), [0, 5, 255])])
def test_resizing_invents_no_classes(augment, classes, masked, photo):
    dpt = transformers.DPTImageProcessor(size={"height": 96, "width": 96})
    row = map_with_processor(masked(SQUARE // 51), dpt, augment=augment)[0]
    assert row["labels"].unique().tolist() == classes and row["labels"][48, 48] == 5
    if augment is None:
        assert row["pixel_values"].equal(dpt(photo, return_tensors="pt")["pixel_values"][0])


def test_wide_integers_may_be_depths_or_classes(masked):
    source = masked(SQUARE.astype(np.uint16) * 8 + 1000).rename_column("mask", "label")
    dpt = transformers.DPTImageProcessor(do_resize=False)
    with pytest.raises(ProcFeaturesError, match=r"up to 3040.*'depth_maps': 'label'"):
        map_with_processor(source, dpt)
    found = map_with_processor(source, dpt, inputs={"images": "image", "depth_maps": "label"})[0]["labels"]
    assert found.is_floating_point() and found.unique().tolist() == [1000, 3040]


@pytest.mark.parametrize(
    ("box_format", "keypoints", "message"),
    [
        ("yolo", [0.2, 0.5, 0.3, 0.4, 0.2, 0.6], "Group flat x and y in pairs"),
        ("xywh", [[20, 20, -3.0], [30, 30, 1.2]], "visibility of 0, 1 or 2"),
        ("xywh", [0.25, 0.3, 2], "found only fractions"),
    ],
)
def test_keypoints_that_would_be_misread_make_a_bad_row(box_format, keypoints, message, photo):
    box = [0.5] * 4 if box_format == "yolo" else [10.0] * 4
    source = Dataset.from_list([{"image": photo, "objects": [{"bbox": box, "category": 1, "keypoints": keypoints}]}])
    with pytest.raises(ProcFeaturesError, match=f"Row 0.*{message}"):
        map_with_processor(source, transformers.DetrImageProcessor(do_resize=False), box_format=box_format)


def test_yolo_classes_may_be_whole_floats(photo):
    def classes(**row):
        source = Dataset.from_list([{"image": photo, **row}])
        processed = map_with_processor(source, transformers.DetrImageProcessor(do_resize=False), box_format="yolo")
        return processed[0]["labels"]["class_labels"].tolist()

    assert classes(objects={"bbox": [[0.5] * 4], "class_id": [3.0]}) == [3]
    with pytest.raises(ProcFeaturesError, match="a class for each object"):
        classes(objects={"bbox": [[0.5] * 4], "class_id": [0.5]})
    with pytest.raises(ProcFeaturesError, match="Group the boxes and their classes"):
        classes(bboxes=[[0.5] * 4], labels=[3])


@pytest.mark.parametrize(
    "columns",
    [
        {"rle": [{"size": [48, 64], "counts": "abc"}]},
        {"bbox": [{"x": 1, "y": 1, "w": 9, "h": 9}]},
        {"face": [{"lefteye_x": 1, "lefteye_y": 2}]},
        {"xmin": [1], "ymin": [2]},
        {"boxes": ["[[1, 1, 9, 9]]"]},
        *({name: [[1.0, 2.0, 3.0, 4.0]]} for name in ("keypoints_2d", "bbox_xyxy", "joints", "kps")),
        {"depth_path": ["elsewhere/d.npy"]},
        {"extra": ["d.npy"]},
        {"heatmap": [SQUARE[::4, ::4].tolist()]},
        {"extra": [None] * 5 + [SQUARE.tolist()]},
    ],
)
def test_what_a_flip_would_leave_behind_is_refused(columns, photo, vit, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("d.npy", SQUARE)
    count = len(next(iter(columns.values())))
    metadata = {"num_keypoints": 3, "box_scores": [0.5], "x_resolution": 72, "y_resolution": 72, "box_office": "$3"}
    source = Dataset.from_dict({"image": [photo] * count, **columns, **{k: [v] * count for k, v in metadata.items()}})
    with pytest.raises(ProcFeaturesError, match=f"'{next(iter(columns))}'.*would leave behind") as caught:
        map_with_processor(source, vit, augment=v2.RandomHorizontalFlip())
    assert "segmentation_maps" not in str(caught.value)
    assert len(map_with_processor(source, vit, augment=v2.RandomHorizontalFlip(), ignore=list(columns))) == count


def test_errors_about_depth_name_the_right_column(photo):
    depth = PIL.Image.new("F", photo.size, 2.5)
    source = Dataset.from_list([{"image": photo, "depth": depth, "depth_mask": PIL.Image.fromarray(SQUARE)}])
    options = {"processor": transformers.DPTImageProcessor(do_resize=False), "augment": v2.RandomHorizontalFlip()}
    with pytest.raises(ProcFeaturesError, match='ignore="depth_mask"'):
        map_with_processor(source, **options)
    with pytest.raises(ProcFeaturesError, match=r"'depth' lies on one image.*function="):
        map_with_processor(source, inputs={"images": ["image", "depth_mask"]}, **options)


def test_a_class_that_the_sample_of_binary_masks_missed_stops_the_call(masked, monkeypatch):
    monkeypatch.setattr(binary_masks, "_ROWS", 2)
    source = concatenate_datasets(list(map(masked, [BINARY, CLASSES, BINARY])))
    with pytest.raises(ProcFeaturesError, match=r"Row 1: the sampled masks hold only 0 and 255.*If 255 is the object"):
        map_with_processor(source, transformers.SegformerImageProcessor(), on_error="skip")


@pytest.mark.parametrize(
    ("column", "table"),
    [
        ("instance_id_to_semantic_id", {"1": 12, "2": 12, "3": 7, "4": None}),
        ("instance_id_to_semantic_id", '{"1": 12, "2": 12, "3": 7}'),
        ("instance_id_to_semantic_id", [[1, 12], [2, 12], [3, 7]]),
        ("instance_id_to_semantic_id", [0, 12, 12, 7]),
        ("segments_info", [{"id": n, "category_id": c, "area": 5} for n, c in ((1, 12), (2, 12), (3, 7))]),
    ],
)
def test_instances_get_their_classes(column, table, masked, photo, assert_rows):
    processor = transformers.Mask2FormerImageProcessor(do_resize=False, ignore_index=0)
    source = masked(CLASSES % 4).add_column(column, [table])
    expected = processor(
        [photo],
        [PIL.Image.fromarray(CLASSES % 4)],
        instance_id_to_semantic_id=[{1: 12, 2: 12, 3: 7}],
        return_tensors="pt",
    )
    assert expected["class_labels"][0].tolist() == [12, 12, 7]
    for options in ({}, {"inputs": {"images": "image", "segmentation_maps": "mask"}}, {"augment": lambda row: row}):
        assert_rows(map_with_processor(source, processor, **options), [expected])


def test_instances_without_a_class_are_refused(masked):
    source = masked(CLASSES % 4).add_column("instance_id_to_semantic_id", [{"1": 1, "2": 2, "3": 3}])
    assert len(map_with_processor(source, transformers.Mask2FormerImageProcessor(do_resize=False, ignore_index=0))) == 1
    with pytest.raises(ProcFeaturesError, match=r"found none for \[0\]. If 0 is the background"):
        map_with_processor(source, transformers.Mask2FormerImageProcessor(do_resize=False))
    with pytest.raises(ProcFeaturesError, match=r"would take those numbers for classes.*ignore="):
        map_with_processor(source, transformers.SegformerImageProcessor())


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
    assert found == wav2vec2.tokenizer(["HELLO", "SO WELL", "HA|[LAUGH]|<unk>", ""]).input_ids


def test_multilingual_whisper_needs_a_language_and_gets_a_task(whisper, spoken):
    whisper.tokenizer.language = whisper.tokenizer.task = None
    with pytest.raises(ProcFeaturesError, match=r'is multilingual.*language="en"'):
        map_with_processor(spoken("Hallo"), whisper)
    whisper.tokenizer.language = "german"
    start = whisper.tokenizer.convert_ids_to_tokens(map_with_processor(spoken("Hallo"), whisper)[0]["labels"][1:4])
    assert start == ["<|de|>", "<|transcribe|>", "<|notimestamps|>"]


def test_a_transcript_with_timestamps_does_not_say_that_it_has_none(whisper, spoken):
    source = spoken("Hi", "<|0.00|>Hi<|0.20|>", "Hi")
    found = [
        whisper.tokenizer.convert_ids_to_tokens(row["labels"][3:-1]) for row in map_with_processor(source, whisper)
    ]
    assert found == [["<|notimestamps|>", "Hi"], ["<|0.00|>", "Hi", "<|0.20|>"], ["<|notimestamps|>", "Hi"]]
    with pytest.raises(ProcFeaturesError, match=r"Row 0, column 'sentence'.*found <\|0.13\|>"):
        map_with_processor(spoken("<|0.13|>Hi"), whisper)


def test_the_processors_language_wins_over_a_locale(whisper, spoken):
    source = spoken("a", "b", "c", locale=["gl", "dv", ""])
    assert {whisper.tokenizer.decode(row["labels"][1]) for row in map_with_processor(source, whisper)} == {"<|en|>"}


def test_a_language_that_the_checkpoint_lacks_is_refused(whisper, spoken):
    for name in ("yue", "Cantonese Chinese"):
        with pytest.raises(ProcFeaturesError, match=r'Row 0.*<\|yue\|> is not in.*ignore="language"'):
            map_with_processor(spoken("a", language=[name]), whisper)
    whisper.tokenizer.language = "cantonese"
    with pytest.raises(ProcFeaturesError, match=r"<\|yue\|> is not in"):
        map_with_processor(spoken("a"), whisper)


def test_ctc_tags_are_not_spelt_and_keep_words_apart(wav2vec2, spoken):
    processed = map_with_processor(spoken("{noise} hi", "<UNK> a", "A <unk> B"), wav2vec2)
    found = ["".join(wav2vec2.tokenizer.convert_ids_to_tokens(row["labels"].tolist())) for row in processed]
    assert found == ["HI", "<unk>|A", "A|<unk>|B"]


def test_ctc_does_not_guess_whether_starred_words_are_spoken(wav2vec2, spoken):
    with pytest.raises(ProcFeaturesError, match=r"Row 1.*'\*really\*'.*without stars"):
        map_with_processor(spoken("hi", "I *really* do"), wav2vec2)


@pytest.mark.parametrize(("column", "own"), [("language", "en"), ("locale", None)])
def test_whisper_reads_each_rows_language(column, own, whisper, spoken):
    whisper.tokenizer.language = own
    source = spoken("Hallo", "Hello", "Olá", "Ni hao", **{column: ["German", "en", "pt-BR", "Mandarin Chinese"]})
    starts = [whisper.tokenizer.decode(row["labels"][:3]) for row in map_with_processor(source, whisper)]
    assert starts == [f"<|startoftranscript|><|{code}|><|transcribe|>" for code in ("de", "en", "pt", "zh")]
    assert whisper.tokenizer.language == own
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
