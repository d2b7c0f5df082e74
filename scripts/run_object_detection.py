"""Fine-tune an object detector. Images keep their proportions, and are padded batch by batch."""

import contextlib
import io
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import common
import torch
from datasets import ClassLabel, DatasetDict
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from torch.nn.utils.rnn import pad_sequence
from torchvision.ops import box_convert
from transformers import AutoConfig, AutoImageProcessor, AutoModelForObjectDetection, EvalPrediction, Trainer

from procfeatures import Collator, check, infer_features, map_with_processor


@dataclass(kw_only=True)
class Arguments(common.Arguments):
    image_column_name: str = common.flag("image", "The column of images.")
    objects_column_name: str = common.flag("objects", 'The column of {"bbox": [...], "category": [...]}.')
    box_format: Literal["xywh", "xyxy", "cxcywh", "yolo"] = common.flag("xywh", "What the four numbers of a box are.")
    image_square_size: int = common.flag(600, "Resize each image to fit a square of this side.")


def with_class_numbers(raw: DatasetDict, config: Any, training: Any) -> DatasetDict:
    """The data with the model's number for each "category"."""
    objects = next(iter(raw.values())).features["objects"]
    if not (isinstance(objects, dict) and {"bbox", "category"} <= objects.keys()):
        raise common.UsageError(f'Objects must be {{"bbox": [[x, y, w, h], ...], "category": [...]}}, not {objects}.')
    feature = objects["category"].feature
    name = feature.int2str if isinstance(feature, ClassLabel) else str
    found = {name(category) for rows in raw.values() for row in rows["objects"][:] for category in row["category"]}
    ids = common.set_classes(config, feature, found, training)
    for split, rows in raw.items():
        numbered = [{**row, "category": [ids[name(each)] for each in row["category"]]} for row in rows["objects"][:]]
        raw[split] = rows.remove_columns("objects").add_column("objects", numbered)
    return raw


class DetectionTrainer(Trainer):
    """Evaluates to plain tensors, which Trainer can gather: one (x, y, w, h, class, score) for each object."""

    @torch.no_grad()
    def prediction_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        outputs, processor = model(**inputs), self.processing_class
        found = [
            torch.column_stack([box_convert(row["boxes"], "xyxy", "xywh"), row["labels"], row["scores"]])
            for row in processor.post_process_object_detection(outputs, threshold=0.0)  # type: ignore[union-attr]
        ]
        true = [
            torch.column_stack([box_convert(row["boxes"], "cxcywh", "xywh"), classes, torch.ones_like(classes)])
            for row in inputs["labels"]
            for classes in [row["class_labels"]]
        ]
        return outputs.loss.mean(), *(pad_sequence(rows, True, -100) for rows in (found, true))


def as_coco(images: Any, classes: int) -> COCO:
    objects = [(number, row.tolist()) for number, rows in enumerate(images) for row in rows if row[4] >= 0]
    coco = COCO()
    coco.dataset = {
        "images": [{"id": number} for number in range(len(images))],
        "categories": [{"id": number} for number in range(classes)],
        "annotations": [
            {"id": id, "image_id": image, "bbox": box, "area": box[2] * box[3], "iscrowd": 0}
            | {"category_id": int(category), "score": score}
            for id, (image, (*box, category, score)) in enumerate(objects, 1)
        ],
    }
    coco.createIndex()
    return coco


def metrics(result: EvalPrediction, classes: int) -> dict[str, float]:
    """COCO's mean average precision. Boxes stay fractions of their image, which changes no overlap."""
    with contextlib.redirect_stdout(io.StringIO()):
        scorer = COCOeval(as_coco(result.label_ids, classes), as_coco(result.predictions, classes), "bbox")
        scorer.evaluate()
        scorer.accumulate()
        scorer.summarize()
    return {"map": scorer.stats[0], "map_50": scorer.stats[1], "map_75": scorer.stats[2], "mar_100": scorer.stats[8]}


def main(argv: Sequence[str] | None = None) -> None:
    args, training = common.parse(Arguments, argv)
    wanted = {
        "image": (args.image_column_name, "--image_column_name"),
        "objects": (args.objects_column_name, "--objects_column_name"),
    }
    raw = common.select_columns(common.load_named(args), wanted)
    config = AutoConfig.from_pretrained(args.model_name_or_path)
    raw = common.limit(common.needed_splits(with_class_numbers(raw, config, training), args, training), args)

    # A model that was trained on images of one shape, such as RT-DETR, gets squares.
    is_fixed = AutoImageProcessor.from_pretrained(args.model_name_or_path).size.get("height")
    size = dict.fromkeys(("height", "width") if is_fixed else ("max_height", "max_width"), args.image_square_size)
    processor = AutoImageProcessor.from_pretrained(args.model_name_or_path, size=size, pad_size=None)
    print(infer_features(raw, processor, box_format=args.box_format, compact=True))
    data = map_with_processor(raw, processor, box_format=args.box_format, compact=True, **args.storing)

    model = AutoModelForObjectDetection.from_pretrained(
        args.model_name_or_path, config=config, ignore_mismatched_sizes=True
    )
    print(check(data, processor, model))
    trainer = DetectionTrainer(
        model,
        training,
        data_collator=Collator(data, processor, model=model),
        train_dataset=data.get("train"),
        eval_dataset=data.get("validation"),
        processing_class=processor,
        compute_metrics=partial(metrics, classes=config.num_labels),
    )
    common.run(trainer)


if __name__ == "__main__":
    common.launch(main)
