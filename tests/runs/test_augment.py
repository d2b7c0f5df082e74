"""`augment=`: rows are the processor's output for the transformed input, drawn afresh on every read."""

import pickle

import numpy as np
import PIL.Image
import pytest
import torch
import transformers
from datasets import Dataset, DatasetDict, Image
from torch.utils.data import DataLoader
from torchvision import tv_tensors
from torchvision.transforms import v2

from procfeatures import Collator, ProcFeaturesError, infer_features, loader, map_with_processor
from procfeatures.modalities import image_files
from procfeatures.runs import augmented

FIXED = v2.Compose([v2.CenterCrop((30, 36)), v2.RandomHorizontalFlip(1), v2.Resize((41, 33))])
RANDOM = v2.Compose([v2.RandomResizedCrop(32), v2.RandomHorizontalFlip()])


@pytest.fixture
def small():
    return transformers.ViTImageProcessor(size={"height": 32, "width": 32})


def tensor(image):
    return v2.functional.pil_to_tensor(image.convert("RGB"))


def pixels(rows):
    return torch.stack([row["pixel_values"] for row in rows])


@pytest.mark.parametrize("format", ["PNG", "JPEG"])
@pytest.mark.parametrize("way", ["stored", "lazy", "stream", "too large"])
def test_a_row_is_the_processors_output_for_the_transformed_image(
    small, way, format, monkeypatch, assert_rows, image_dataset
):
    source = image_dataset(9, format)
    if way == "too large":
        monkeypatch.setattr(augmented, "_MOST_ROW_BYTES", 100)
    given = source.to_iterable_dataset() if way == "stream" else source
    processed = map_with_processor(given, small, augment=FIXED, lazy=way == "lazy")
    assert_rows(processed, [small(FIXED(tensor(row["image"])), return_tensors="pt") for row in source])
    assert [int(row["label"]) for row in processed] == source["label"][:]
    if way != "lazy":
        words = {"stored": "decoded once", "stream": "as they are read", "too large": "because each would take"}
        assert words[way] in str(infer_features(given, small, augment=FIXED))


def test_an_epoch_decodes_nothing(small, monkeypatch, assert_same, image_dataset):
    processed = map_with_processor(image_dataset(4), small, augment=FIXED)
    before = list(processed)
    monkeypatch.setattr(image_files, "open_image", None)
    assert_same(list(pickle.loads(pickle.dumps(processed))), before)


def test_a_transform_that_works_in_place_changes_no_later_read(small, assert_same, image_dataset):
    processed = map_with_processor(image_dataset(2), small, augment=lambda image: image.add_(1))
    assert_same(processed[0], processed[0])


def test_draws_are_fresh_and_follow_the_seed(small, assert_same, image_dataset, same):
    stored, lazy = (map_with_processor(image_dataset(4), small, augment=RANDOM, lazy=lazy) for lazy in (False, True))
    transformers.set_seed(1)
    first, second = pixels(stored), pixels(stored)
    transformers.set_seed(1)
    assert_same(pixels(lazy), first)
    assert not any(map(same, first, second))


def test_ranks_draw_differently_under_one_seed(small, monkeypatch, image_dataset):
    processed, drawn = map_with_processor(image_dataset(2), small, augment=RANDOM), []
    for rank in (0, 1, 2, 1):
        monkeypatch.setenv("RANK", str(rank))
        transformers.set_seed(1)
        drawn.append(pixels(processed).numpy().tobytes())
    assert len(set(drawn)) == 3 and drawn[1] == drawn[3]


@pytest.mark.slow
def test_workers_and_epochs_draw_differently_also_from_a_generator_of_the_transforms_own(small, image_dataset):
    random = np.random.default_rng(0)

    def noisy(image):
        return torch.from_numpy(random.integers(0, 256, image.shape, np.uint8))

    batches = DataLoader(map_with_processor(image_dataset([(8, 8)] * 4), small, augment=noisy), num_workers=2)
    assert len({batch["pixel_values"].numpy().tobytes() for _ in range(2) for batch in batches}) == 8


def test_only_the_named_splits_are_augmented(small, assert_same, image_dataset, same):
    splits = DatasetDict(train=image_dataset(3), test=image_dataset(2))
    plain, fixed = (map_with_processor(splits["test"], small, augment=each) for each in (None, FIXED))
    usual = map_with_processor(splits, small, augment=RANDOM)
    assert_same(list(usual["test"]), list(plain))
    assert usual["test"].cache_files and not same(usual["train"][0], usual["train"][0])
    assert_same(list(map_with_processor(splits, small, augment={"test": FIXED})["test"]), list(fixed))
    with pytest.raises(ProcFeaturesError, match=r"would apply to \['training'\], and the splits are"):
        map_with_processor(splits, small, augment={"training": FIXED})


@pytest.mark.parametrize("largest", [1e9, 100])
def test_bad_rows_are_found_when_mapping(small, largest, monkeypatch, assert_same, encoded, make_image):
    monkeypatch.setattr(augmented, "_MOST_ROW_BYTES", largest)
    files = [b"no image" if row == 41 else encoded(make_image(40, 40, row)) for row in range(60)]
    source = Dataset.from_dict({"image": files, "label": range(60)})
    with pytest.raises(ProcFeaturesError, match="Row 41, column 'image'"):
        map_with_processor(source, small, augment=FIXED)
    with pytest.warns(UserWarning, match="Skipped 1 of 60"):
        processed = map_with_processor(source, small, augment=FIXED, on_error="skip")
    assert [row for row, _ in processed.skipped] == [41]
    assert_same(processed[41], map_with_processor(source.select([42]), small, augment=FIXED)[0])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"augment": lambda image: image.long()}, "must return uint8 or float pixels"),
        ({"augment": lambda image: None}, "must return pixels"),
        ({"augment": lambda image: image.nothing}, "augment= failed on uint8 of shape"),
        ({"augment": [FIXED]}, "must be a transform"),
        ({"augment": FIXED, "function": lambda batch, _: batch}, "is for the default call"),
        ({"lazy": {"train": True}}, "lazy must be True or False"),
        ({"compact": "yes"}, "compact must be"),
        ({"processor_kwargs": ["do_resize"]}, "must be a dict"),
        ({"load_from_cache_file": "no"}, "must be True or False"),
    ],
)
def test_what_cannot_be_right_is_refused(small, options, message, image_dataset):
    with pytest.raises(ProcFeaturesError, match=message):
        map_with_processor(image_dataset(2), small, **options)


@pytest.fixture
def patches(encoded):
    def patches(count):
        """Black images with one red rectangle each, and its box and mask."""
        rows = []
        for number in range(count):
            array, (x, y) = np.zeros((60 + 8 * number, 90 - 6 * number, 3), np.uint8), (12 + number, 20)
            array[y : y + 24, x : x + 30, 0] = 255
            objects = {"bbox": [[x, y, 30, 24]], "category": [number]}
            mask = PIL.Image.fromarray(array[..., 0] // 255)
            rows.append({"image": encoded(PIL.Image.fromarray(array)), "objects": objects, "mask": encoded(mask)})
        return Dataset.from_list(rows).cast_column("image", Image()).cast_column("mask", Image())

    return patches


MOVES = v2.Compose([v2.RandomCrop((48, 52)), v2.RandomHorizontalFlip(), v2.RandomVerticalFlip()])


def test_a_box_still_covers_its_patch_in_the_batch(patches, small_detr):
    detr = small_detr()
    moves = v2.Compose([MOVES, v2.RandomApply([v2.Pad([0, 0, 25, 0])]), v2.SanitizeBoundingBoxes()])
    processed = map_with_processor(patches(4).remove_columns("mask"), detr, box_format="xywh", augment=moves)
    collator, seen = Collator(processed, detr), set()
    transformers.set_seed(0)
    for _ in range(5):
        batch = collator(list(processed))
        for number, (image, labels) in enumerate(zip(batch["pixel_values"], batch["labels"], strict=True)):
            red = torch.nonzero(image[0] > 0.1).flip(1)
            ((centre, size),) = labels["boxes"].reshape(-1, 2, 2) * labels["size"].flip(0)
            torch.testing.assert_close(centre - size / 2, red.amin(0).float(), atol=1.1, rtol=0)
            torch.testing.assert_close(centre + size / 2, red.amax(0).float() + 1, atol=1.1, rtol=0)
            assert labels["class_labels"].tolist() == [number]
            seen.add(tuple(centre.tolist()))
    assert len(seen) > 10


def test_a_mask_still_covers_its_patch_in_the_batch(patches):
    segformer = transformers.SegformerImageProcessor(do_resize=False)
    processed = map_with_processor(patches(4).remove_columns("objects"), segformer, augment=MOVES)
    for _ in range(5):
        batch = Collator(processed, segformer)(list(processed))
        assert torch.equal(batch["labels"] == 1, batch["pixel_values"][:, 0] > 0) and batch["labels"].any()


def test_the_transform_gets_tv_tensors(patches, small_detr):
    seen = {}

    def look(sample):
        seen.update({name: type(value) for name, value in sample.items()})
        return sample

    map_with_processor(patches(1).remove_columns("mask"), small_detr(), box_format="xywh", augment=look)
    assert seen == {"image": tv_tensors.Image, "boxes": tv_tensors.BoundingBoxes, "labels": torch.Tensor}


@pytest.mark.parametrize("lazy", [False, True])
def test_a_waveform_is_transformed_before_the_check_for_cuts(whisper, lazy, assert_rows, speech_dataset):
    extractor, source = whisper.feature_extractor, speech_dataset([0.5, 31])
    processed = map_with_processor(source, extractor, augment=lambda wave: wave[:4000] / 2, lazy=lazy)
    clips = [row["audio"]["array"][:4000] / 2 for row in source]
    assert_rows(processed, [extractor(each, sampling_rate=16000, return_tensors="pt") for each in clips])
    with pytest.raises(ProcFeaturesError, match="would cut it"):
        map_with_processor(source, extractor, augment=lambda wave: wave, lazy=lazy)


@pytest.mark.newest
@pytest.mark.parametrize("lazy", [False, True])
def test_a_video_is_sampled_and_then_transformed(tmp_path, lazy, assert_rows, video_file):
    from torchcodec.decoders import VideoDecoder

    processor, path = transformers.VideoMAEVideoProcessor(), video_file(tmp_path / "a.mp4", 8, 48, 64)
    options = {"processor_kwargs": {"num_frames": 4}, "augment": FIXED, "lazy": lazy}
    processed = map_with_processor(Dataset.from_dict({"video": [path]}), processor, **options)
    frames = FIXED(tv_tensors.Video(VideoDecoder(path).get_frames_at([0, 2, 4, 6]).data))
    assert_rows(processed, [processor([frames.data], return_tensors="pt")])


def test_a_vision_chat_is_augmented(smolvlm, assert_same, make_image):
    smolvlm.image_processor.do_image_splitting = False
    messages = [{"role": "user", "content": "Which?"}, {"role": "assistant", "content": "That."}]
    photo = make_image(48, 64)
    moved = v2.functional.to_pil_image(FIXED(tensor(photo)))
    before, after = (Dataset.from_dict({"messages": [messages], "images": [[each]]}) for each in (photo, moved))
    found = map_with_processor(before, smolvlm, labels="assistant", augment=FIXED)
    assert_same(found[0], map_with_processor(after, smolvlm, labels="assistant")[0])


@pytest.mark.parametrize("lazy", [False, True])
def test_with_transform_gets_tensors_in_their_true_dtypes(small, lazy, assert_same, image_dataset):
    processed = map_with_processor(image_dataset(3), small, dtypes={"pixel_values": "float16"}, lazy=lazy)
    mirrored = processed.with_transform(lambda batch: {**batch, "pixel_values": batch["pixel_values"].flip(-1)})
    assert_same(mirrored[1], {**processed[1], "pixel_values": processed[1]["pixel_values"].flip(-1)})
    assert_same(mirrored.select([2, 0])[:]["pixel_values"], processed[[2, 0]]["pixel_values"].flip(-1))
    assert next(iter(DataLoader(mirrored, batch_size=2)))["pixel_values"].dtype == torch.float16


@pytest.mark.parametrize("augment", [None, FIXED])
def test_loader_applies_with_transform(small, augment, assert_same, image_dataset):
    processed = map_with_processor(image_dataset(3), small, augment=augment)
    mirrored = processed.with_transform(lambda batch: {**batch, "pixel_values": batch["pixel_values"].flip(-1)})
    ((plain,), (found,)) = (loader(each, small, batch_size=3) for each in (processed, mirrored))
    assert_same(found, {**plain, "pixel_values": plain["pixel_values"].flip(-1)})


def test_a_clip_of_bare_samples_is_augmented(assert_rows, clip):
    extractor, samples = transformers.Wav2Vec2FeatureExtractor(), clip(0.2)
    source = Dataset.from_dict({"audio": [{"array": samples, "sampling_rate": 16000}]})
    processed = map_with_processor(source, extractor, augment=lambda wave: wave.flip(0))
    assert_rows(processed, [extractor(samples[::-1], sampling_rate=16000, return_tensors="pt")])


def test_the_frames_of_a_row_get_one_draw(make_image):
    source = Dataset.from_dict({"images": [[make_image(48, 64)] * 4]})
    frames = map_with_processor(source, transformers.VideoMAEImageProcessor(), augment=RANDOM)[0]["pixel_values"]
    assert len(frames) == 4 and (frames == frames[0]).all()


def test_an_input_that_is_kept_stays_as_it_was(small, assert_same, image_dataset):
    stored, lazy = (
        map_with_processor(image_dataset(2), small, augment=FIXED, remove_columns=[], lazy=lazy)
        for lazy in (False, True)
    )
    assert_same(stored[1], lazy[1])
