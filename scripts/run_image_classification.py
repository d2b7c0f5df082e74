"""Fine-tune an image classifier. Training images are augmented on every read; evaluation images are stored."""

import glob
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import common
import PIL.Image
from datasets import DatasetDict, load_dataset
from sklearn.metrics import accuracy_score
from torchvision.transforms import v2
from transformers import AutoConfig, AutoImageProcessor, AutoModelForImageClassification, Trainer

from procfeatures import Collator, check, infer_features, map_with_processor


@dataclass(kw_only=True)
class Arguments(common.Arguments):
    train_dir: str | None = common.flag(None, "A folder with one folder of images for each class.")
    validation_dir: str | None = common.flag(None, "A folder with one folder of images for each class.")
    image_column_name: str = common.flag("image", "The column of images.")
    label_column_name: str = common.flag("label", "The column of classes.")
    min_crop_area: float = common.flag(0.08, "The smallest share of a training image that a crop keeps.")
    flip_probability: float = common.flag(0.5, "How often a training image is mirrored.")


def load(args: Arguments) -> DatasetDict:
    folders = {"train": args.train_dir, "validation": args.validation_dir}
    files = {split: os.path.join(glob.escape(folder), "**") for split, folder in folders.items() if folder}
    raw = load_dataset("imagefolder", data_files=files, drop_labels=False) if files else common.load_named(args)
    wanted = {
        "image": (args.image_column_name, "--image_column_name"),
        "label": (args.label_column_name, "--label_column_name"),
    }
    return common.select_columns(raw, wanted)


def input_size(processor: Any) -> list[int]:
    """The size that the model gets, after the processor's resize and crop. It leaves a crop of this size as it is."""
    return list(processor(PIL.Image.new("RGB", (256, 256)), return_tensors="pt")["pixel_values"].shape[-2:])


def main(argv: Sequence[str] | None = None) -> None:
    args, training = common.parse(Arguments, argv)
    config = AutoConfig.from_pretrained(args.model_name_or_path, problem_type="single_label_classification")
    raw = load(args)
    labels, feature = common.label_names(raw), next(iter(raw.values())).features["label"]
    ids = common.set_classes(config, feature, {name for names in labels.values() for name in names}, training)
    raw = common.with_labels(raw, {split: [ids[name] for name in names] for split, names in labels.items()})
    # Folders list their images class by class, so the first rows would be of one class.
    raw = common.limit(common.needed_splits(raw, args, training).shuffle(seed=training.seed), args)

    processor = AutoImageProcessor.from_pretrained(args.model_name_or_path)
    crop = v2.RandomResizedCrop(input_size(processor), scale=(args.min_crop_area, 1))
    augment = {"train": v2.Compose([crop, v2.RandomHorizontalFlip(args.flip_probability)])} if training.do_train else {}
    print(infer_features(raw, processor, augment=augment))
    data = map_with_processor(raw, processor, augment=augment, **args.storing)

    model = AutoModelForImageClassification.from_pretrained(
        args.model_name_or_path, config=config, ignore_mismatched_sizes=True
    )
    print(check(data, processor, model))
    trainer = Trainer(
        model,
        training,
        data_collator=Collator(data, processor, model=model),
        train_dataset=data.get("train"),
        eval_dataset=data.get("validation"),
        processing_class=processor,
        compute_metrics=lambda result: {"accuracy": accuracy_score(result.label_ids, result.predictions)},
        preprocess_logits_for_metrics=common.best_class,
    )
    common.run(trainer)


if __name__ == "__main__":
    common.launch(main)
