"""run_image_classification.py and run_object_detection.py, end to end."""

import inspect

import numpy as np
import pytest
import torch
import transformers
from datasets import load_dataset
from PIL import Image
from torchvision.transforms import v2
from transformers import AutoImageProcessor, EvalPrediction, default_data_collator, pipeline

pytestmark = [pytest.mark.newest, pytest.mark.slow]

CLASSES = ["cat", "dog", "eel"]


def make_image(path, number, mode="RGB"):
    path.parent.mkdir(parents=True, exist_ok=True)
    shape = (40 + number % 3 * 12, 64 - number % 4 * 8, 3)
    Image.fromarray(np.random.default_rng(number).integers(0, 256, shape, np.uint8)).convert(mode).save(path)


@pytest.fixture(scope="module")
def classifier(tmp_path_factory, save, tiny_sizes):
    torch.manual_seed(0)
    model = transformers.ViTForImageClassification(transformers.ViTConfig(**tiny_sizes, image_size=32, num_labels=3))
    return save(tmp_path_factory.mktemp("vit"), model, transformers.ViTImageProcessor(size=32))


@pytest.fixture
def photos(tmp_path):
    for number in range(19):
        split = "train" if number < 12 else "validation"
        mode = ("RGB", "L", "RGBA", "P")[number % 4]
        make_image(tmp_path / "photos" / split / CLASSES[number % 3] / f"{number}.png", number, mode)
    return tmp_path / "photos"


def test_classification_trains_as_with_a_stock_transform(classifier, photos, tmp_path, capsys, run, stock_losses):
    folders = {"train_dir": photos / "train", "validation_dir": photos / "validation"}
    result = run("run_image_classification", classifier, tmp_path / "out", **folders)
    assert "pixel_values" in capsys.readouterr().out

    processor = AutoImageProcessor.from_pretrained(classifier)

    augment = v2.Compose([v2.PILToTensor(), v2.RandomResizedCrop(32), v2.RandomHorizontalFlip()])

    def transform(batch):
        images = [augment(image.convert("RGB")) for image in batch["image"]]
        return {**processor(images, return_tensors="pt"), "label": batch["label"]}

    stock = load_dataset(str(photos), split="train").shuffle(seed=42).with_transform(transform)
    model = transformers.AutoModelForImageClassification.from_pretrained(classifier)
    assert result.losses == stock_losses(model, stock, default_data_collator, tmp_path, remove_unused_columns=False)

    classify, files = pipeline("image-classification", result.folder), list(photos.glob("validation/*/*"))
    right = [classify(str(file))[0]["label"] == file.parent.name for file in files]
    assert result.metrics["eval_accuracy"] == sum(right) / len(right)


def test_classification_reads_named_columns_and_holds_rows_out(classifier, tmp_path, run, usage_error, write_lines):
    rows = [{"photo_file_name": f"{number}.png", "kind": number % 2 * 8 + 2} for number in range(10)]
    for number in range(10):
        make_image(tmp_path / "data" / f"{number}.png", number)
    write_lines(tmp_path / "data" / "metadata.jsonl", rows)
    options = {"dataset_name": tmp_path / "data", "image_column_name": "photo"}
    with pytest.raises(usage_error, match=r"'kind'.*--label_column_name"):
        run("run_image_classification", classifier, tmp_path / "out", **options)
    result = run("run_image_classification", classifier, tmp_path / "out", label_column_name="kind", **options)
    assert result.metrics["eval_accuracy"] in (0, 0.5, 1)
    assert transformers.AutoConfig.from_pretrained(result.folder).id2label == {0: "2", 1: "10"}


def detr(_):
    backbone = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 8], depths=[1, 1], out_features=["stage2"])
    sizes = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8}
    config = transformers.DetrConfig(backbone_config=backbone, num_queries=5, **sizes)
    return transformers.DetrForObjectDetection(config), transformers.DetrImageProcessor()


def yolos(sizes):
    config = transformers.YolosConfig(**sizes, image_size=[48, 48], num_detection_tokens=5)
    return transformers.YolosForObjectDetection(config), transformers.YolosImageProcessor()


@pytest.mark.parametrize("make", [detr, yolos])
def test_detection(make, tmp_path, monkeypatch, load_script, run, save, steps, tiny_sizes, write_lines):
    rows = []
    for number in range(12):  # every third image is empty
        make_image(tmp_path / "data" / f"{number}.png", number)
        objects = {"bbox": [[2, 4, 10, 20]] * (number % 3), "category": CLASSES[number % 2 :][: number % 3]}
        rows.append({"file_name": f"{number}.png", "objects": objects})
    write_lines(tmp_path / "data" / "metadata.jsonl", rows)
    torch.manual_seed(0)
    model, processor = make(tiny_sizes)

    batches, trainer = [], load_script("run_object_detection").DetectionTrainer
    step = trainer.training_step
    monkeypatch.setattr(trainer, "training_step", lambda *args: batches.append(args[2]) or step(*args))
    options = {"dataset_name": tmp_path / "data", "image_square_size": 64, "train_val_split": 0.4}
    result = run("run_object_detection", save(tmp_path / "model", model, processor), tmp_path / "out", **options)
    assert len(result.losses) == steps and np.isfinite(result.losses).all()
    assert 0 <= result.metrics["eval_map"] <= result.metrics["eval_map_50"] <= 1

    # Boxes are fractions of what the model sees: the image if padding is masked, and otherwise the padded one.
    shares = []
    for batch in batches:
        for pixels, labels in zip(batch["pixel_values"], batch["labels"], strict=True):
            share = torch.stack([pixels[0].any(axis).float().mean() for axis in (0, 1)])
            frame = 1 if "pixel_mask" in inspect.signature(model.forward).parameters else share
            for box in labels["boxes"]:
                torch.testing.assert_close(box[2:], torch.tensor([10, 20]) / labels["orig_size"].flip(0) * frame)
                shares.append(share.min())
    assert min(shares) < 1

    found = pipeline("object-detection", result.folder)(str(tmp_path / "data" / "0.png"), threshold=0)
    assert len(found) == 5 and {item["label"] for item in found} <= set(CLASSES)


def test_mean_average_precision(load_script):
    first, second, absent = [0.1, 0.1, 0.4, 0.4, 0, 1], [0.5, 0.5, 0.2, 0.2, 1, 1], [-100] * 6
    truth = np.array([[first, second], [absent, absent]])
    loose = [0.5, 0.5, 0.2, 0.124, 1, 0.9]  # an overlap of 0.62 passes three of the ten thresholds
    metrics = load_script("run_object_detection").metrics
    assert metrics(EvalPrediction(truth, truth), 3)["map"] == pytest.approx(1)
    scores = metrics(EvalPrediction(np.array([[first, loose], [absent, absent]]), truth), 3)
    assert scores == pytest.approx({"map": 0.65, "map_50": 1, "map_75": 0.5, "mar_100": 0.65})
