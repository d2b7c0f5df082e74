"""Transforms as people write them: the processor does not repeat what they have done."""

import logging
import pickle

import numpy as np
import pytest
import timm
import torch
import transformers
from datasets import Dataset, DatasetDict
from torch.utils.data import DataLoader
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import v2

from procfeatures import ProcFeaturesError, infer_features, map_with_processor

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
CROP = v2.Compose([v2.RandomResizedCrop(32), v2.RandomHorizontalFlip()])
CROPPING = {
    "size": {"shortest_edge": 40},
    "crop_size": {"height": 32, "width": 32},
    "image_mean": MEAN,
    "image_std": STD,
}
TIMM = {"input_size": (3, 32, 32), "crop_pct": 0.875, "interpolation": "bicubic", "mean": MEAN, "std": STD}
PROCESSORS = {
    "ResNet": lambda: transformers.ConvNextImageProcessor(size={"shortest_edge": 32}, image_mean=MEAN, image_std=STD),
    "DINOv2": lambda: transformers.BitImageProcessor(**CROPPING),
    "CLIP": lambda: transformers.CLIPImageProcessor(**CROPPING),
    "timm": lambda: transformers.TimmWrapperImageProcessor(TIMM),
    "ViT": lambda: transformers.ViTImageProcessor(size={"height": 32, "width": 32}, image_mean=MEAN, image_std=STD),
}


@pytest.fixture(params=PROCESSORS)
def processor(request):
    return PROCESSORS[request.param]()


@pytest.fixture
def photos(image_dataset):
    return image_dataset(4)


def tensor(image):
    return tv_tensors.Image(v2.functional.pil_to_tensor(image))


def normalised(pixels):
    return v2.functional.normalize(v2.functional.to_dtype(pixels, scale=True), MEAN, STD)


def under_seed(make, seed=3):
    transformers.set_seed(seed)
    return torch.stack([torch.as_tensor(each).as_subclass(torch.Tensor) for each in make()])


def read(processed, seed=3):
    return under_seed(lambda: [row["pixel_values"] for row in processed], seed)


def test_a_crop_of_the_final_size_is_not_cropped_again(processor, photos):
    splits = map_with_processor(DatasetDict(test=photos, train=photos), processor, augment=CROP)
    expected = under_seed(lambda: [normalised(CROP(tensor(image))) for image in photos["image"]])
    torch.testing.assert_close(read(splits["train"]), expected)
    assert torch.equal(read(splits["test"]), processor(photos["image"][:], return_tensors="pt")["pixel_values"])


def test_the_plan_shows_both_sizes(processor, photos):
    splits = DatasetDict(test=photos, train=photos)
    assert "such as 48x36, which the processor makes 32x32" in str(
        infer_features(splits, processor, augment=v2.RandomResizedCrop((36, 48)))
    )
    assert "32x32, which are not resized or cropped again" in str(infer_features(splits, processor, augment=CROP))


@pytest.mark.parametrize("options", [{}, {"auto_augment": "rand-m9-mstd0.5", "re_prob": 0.5, "re_mode": "pixel"}])
def test_rows_equal_those_of_timms_training_transform(processor, options, photos):
    recipe = timm.data.create_transform(**TIMM, is_training=True, **options)
    processed = map_with_processor(photos, processor, augment=recipe)
    for seed, rows in enumerate([processed, pickle.loads(pickle.dumps(processed))]):
        assert torch.equal(read(rows, seed), under_seed(lambda: list(map(recipe, photos["image"])), seed))


@pytest.mark.parametrize("version", [1, 2])
def test_erasing_after_normalising(processor, version, photos):
    if version == 1:
        steps = [v1.RandomResizedCrop(32), v1.ToTensor(), v1.Normalize(MEAN, STD), v1.RandomErasing(1)]
    else:
        steps = [CROP, v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD), v2.RandomErasing(1)]
    recipe, given = (v1.Compose(steps), lambda image: image) if version == 1 else (v2.Compose(steps), tensor)
    expected = under_seed(lambda: [recipe(given(image)) for image in photos["image"]])
    assert torch.equal(read(map_with_processor(photos, processor, augment=recipe)), expected)


@pytest.mark.parametrize("scale", [False, True])
def test_floats_are_rescaled_once_even_in_a_dark_image(processor, scale):
    dark = np.random.default_rng(0).integers(0, 2, (32, 32, 3), np.uint8)
    processed = map_with_processor(
        Dataset.from_dict({"image": [dark.tolist()]}), processor, augment=v2.ToDtype(torch.float32, scale)
    )
    torch.testing.assert_close(processed[0]["pixel_values"], normalised(torch.from_numpy(dark).permute(2, 0, 1)))


@pytest.mark.newest
def test_normalised_floats_of_another_size_are_still_resized(processor, photos):
    found, expected = (
        read(map_with_processor(photos, processor, augment=each)) for each in (normalised, v2.Identity())
    )
    assert (found - expected).abs().mean() < 0.02


def test_pillow_takes_normalised_floats_only_at_the_final_size(make_image):
    vivit = transformers.VivitImageProcessor(size={"shortest_edge": 40}, crop_size={"height": 32, "width": 32})
    source = Dataset.from_dict({"images": [[make_image(48, 64)] * 2]})
    found = map_with_processor(source, vivit, augment=v2.Compose([v2.CenterCrop(32), normalised]))[0]["pixel_values"]
    assert torch.equal(found[1], normalised(v2.CenterCrop(32)(tensor(make_image(48, 64)))))
    with pytest.raises(ProcFeaturesError, match=r"normalises images of 64x48.*End the transform at the final size"):
        map_with_processor(source, vivit, augment=normalised)


def test_another_mean_than_the_processors_is_reported(photos, caplog):
    half = transformers.ViTImageProcessor(size={"height": 32, "width": 32})
    recipe = v2.Compose([CROP, v2.ColorJitter(0.4, 0.4, 0.4), normalised])
    with caplog.at_level(logging.WARNING, "procfeatures"):
        assert "same mean and std" not in str(infer_features(photos, PROCESSORS["ViT"](), augment=recipe))
        assert not caplog.text
        assert "to -1.0 to 1.0. Give both the same mean and std" in str(infer_features(photos, half, augment=recipe))
    assert "same mean and std" in caplog.text


@pytest.mark.parametrize("to_tensor", [False, True])
def test_albumentations_follows_the_seed(processor, to_tensor, albumentations, photos):
    steps = [albumentations.RandomResizedCrop((32, 32)), albumentations.HorizontalFlip(), albumentations.Normalize()]
    steps += [albumentations.ToTensorV2()] * to_tensor
    first, second = (map_with_processor(photos, processor, augment=albumentations.Compose(steps)) for _ in range(2))
    assert torch.equal(read(first), read(second)) and not torch.equal(read(first), read(first, 4))

    fixed = albumentations.Compose([albumentations.CenterCrop(32, 32), *steps[2:]])
    expected = under_seed(lambda: [normalised(v2.CenterCrop(32)(tensor(image))) for image in photos["image"][:1]])
    torch.testing.assert_close(read(map_with_processor(photos.select([0]), processor, augment=fixed)), expected)


@pytest.mark.slow
def test_albumentations_draws_differently_in_each_worker_and_epoch(albumentations, photos):
    recipe = albumentations.Compose([albumentations.RandomResizedCrop((32, 32))], seed=0)
    processed = map_with_processor(photos.select([0] * 4), PROCESSORS["ViT"](), augment=recipe)
    batches = DataLoader(processed, num_workers=2)
    assert len({batch["pixel_values"].numpy().tobytes() for _ in range(2) for batch in batches}) == 8


@pytest.mark.parametrize("library", ["v2", "timm", "albumentations"])
def test_the_images_of_a_row_get_one_draw(library, request, make_image):
    recipe = timm.data.create_transform(**TIMM, is_training=True) if library == "timm" else CROP
    if library == "albumentations":
        steps = request.getfixturevalue(library)
        recipe = steps.Compose([steps.RandomResizedCrop((32, 32)), steps.HorizontalFlip()])
    source = Dataset.from_dict({"before": [make_image(48, 64)], "after": [make_image(48, 64)]})
    processed = map_with_processor(source, PROCESSORS["ViT"](), inputs=["before", "after"], augment=recipe)
    pairs = [processed[0]["pixel_values"] for _ in range(10)]
    assert all(torch.equal(*pair) for pair in pairs) and len({pair.numpy().tobytes() for pair in pairs}) == 10


def test_images_of_different_sizes_are_mirrored_together():
    ramps = [np.broadcast_to(np.linspace(0, 255, w, dtype=np.uint8), (h, w)).tolist() for h, w in ((40, 40), (20, 200))]
    source = Dataset.from_dict({"before": ramps[:1], "after": ramps[1:]})
    processed = map_with_processor(source, PROCESSORS["ViT"](), inputs=["before", "after"], augment=CROP)
    rising = [
        tuple((pair[:, 0, 0, -1] > pair[:, 0, 0, 0]).tolist())
        for pair in (processed[0]["pixel_values"] for _ in range(30))
    ]
    assert set(rising) == {(False, False), (True, True)}


def test_draws_that_follow_no_seed_cannot_serve_two_images(make_image):
    source = Dataset.from_dict({"images": [[make_image(48, 64)] * 2]})
    with pytest.raises(ProcFeaturesError, match="one draw for all inputs of a row"):
        map_with_processor(
            source, PROCESSORS["ViT"](), augment=lambda image: image.roll(int(np.random.default_rng().integers(999)))
        )


def test_an_augmented_split_is_not_split_again(photos):
    with pytest.raises(ProcFeaturesError, match="would augment the test rows too"):
        map_with_processor(photos, PROCESSORS["ViT"](), augment=CROP).shuffle().train_test_split(0.5)


@pytest.mark.parametrize("stores", [True, False])
def test_audio_that_stays_too_long_is_skipped_when_mapping(whisper, stores, speech_dataset):
    extractor, source = whisper.feature_extractor, speech_dataset([0.5, 1, 35, 0.7])
    source = source.map(lambda row, at: {"audio": None if at == 0 else row["audio"]}, with_indices=True)
    options = {"augment": lambda wave: wave / 2, "remove_columns": None if stores else []}
    with pytest.raises(ProcFeaturesError, match=r"Row 1, column 'audio': after augment=, the audio is 35\.00 s"):
        map_with_processor(source.select([1, 2, 3]), extractor, **options)
    with pytest.warns(UserWarning, match="Skipped 1 of 4"):
        processed = map_with_processor(source, extractor, **options, on_error="skip")
    assert [row for row, _ in processed.skipped] == [0, 2]
    assert [row["sentence"] for row in processed] == source.select([1, 3])["sentence"][:]


def test_a_draw_that_is_too_long_is_drawn_again(whisper, speech_dataset):
    def stretch(wave):
        return wave.repeat(2)[: int(len(wave) * (0.8 + torch.rand(())))]

    processed = map_with_processor(speech_dataset([29, 33]), whisper.feature_extractor, augment=stretch)
    transformers.set_seed(0)
    assert len({row["input_features"].numpy().tobytes() for _ in range(6) for row in processed}) == 12


HALVES = v2.Compose([v2.ToDtype(torch.float32, scale=True), v2.Normalize([0.5] * 3, [0.5] * 3)])


@pytest.mark.parametrize(
    ("size", "steps"),
    [
        ((16, 200), [v2.Pad((0, 92), fill=255), v2.Resize((96, 96)), HALVES]),
        ((480, 640), [v2.RandomCrop(16), HALVES]),
        ((8, 8), [v2.Resize((16, 16)), HALVES]),
        ((60, 80), [v2.RandomZoomOut(p=1, side_range=(3, 4)), v2.Resize((16, 16)), v2.ToDtype(torch.float32)]),
        ((16, 16), [v2.ToDtype(torch.float32), lambda pixels: (pixels - pixels.mean()) / pixels.std()]),
    ],
)
def test_the_scale_is_found_whatever_part_of_the_result_is_image(size, steps, make_image, caplog):
    image = make_image(*size)
    recipe = v2.Compose(steps)
    expected = under_seed(lambda: [recipe(tensor(image))])
    vit = transformers.ViTImageProcessor(size={"height": expected.shape[2], "width": expected.shape[3]})
    if expected.max() > 16:
        expected = expected / 127.5 - 1
    with caplog.at_level(logging.WARNING):
        found = read(map_with_processor(Dataset.from_dict({"image": [image]}), vit, augment=recipe))
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=0)
    assert "mean and std" not in caplog.text


def test_floats_of_an_unknown_scale_are_refused(photos, vit):
    with pytest.raises(ProcFeaturesError, match="their scale cannot be told"):
        map_with_processor(photos, vit, augment=lambda pixels: torch.zeros(pixels.shape))


def test_a_dataset_can_be_deleted_after_its_modules_globals(photos, vit, monkeypatch):
    processed = map_with_processor(photos, vit, augment=CROP)
    monkeypatch.setattr("procfeatures.runs.lazy.ALLOWED", None)  # as when the interpreter exits
    Dataset.__del__(processed)
    assert not hasattr(processed, "_data")
