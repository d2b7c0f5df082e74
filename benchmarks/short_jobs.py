"""The rest of the short suite: jobs that do not fit its table of features and interfaces."""

import subprocess
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import fresh
import numpy as np
import samples
import torch
import transformers
from chats import prepare_with_trl
from datasets import Dataset, Image, load_from_disk
from features import FEATURES
from harness import OURS, Bench, drain, folder_bytes, number, table, timed
from PIL import Image as PILImage
from short import cpu_seconds, ratio_text, saved, speedup, use_one_core
from torch.utils.data import DataLoader
from torchvision import tv_tensors
from torchvision.transforms import v2

from procfeatures import map_with_processor, with_format

#: A job's name, and our way and the plain way to do it.
Job = tuple[str, Callable[[], Any], Callable[[], Any]]

_BY_NAME = {feature.name: feature for feature in FEATURES}
_FLIP = v2.RandomHorizontalFlip()


def jobs(bench: Bench) -> None:
    use_one_core()
    rows = []
    for group in (_on_a_result, _against_trl, _augmented):
        with bench.scratch() as folder:
            for name, ours, plain in group(bench, folder):
                rows.append([name, ratio_text(speedup(bench, partial(_trial, ours, plain)))])
    table(["Job", "Times faster, in CPU time"], rows)
    commands = ("--help", "cache ls")
    seconds = bench.interleave(commands, _command_seconds, rounds=3)
    table(["Command", "Seconds"], ([f"`procfeatures {name}`", number(min(each))] for name, each in seconds.items()))


def whisper_disk(bench: Bench) -> None:
    feature = _BY_NAME["Whisper, WAV"]
    rows = bench.size(300, 8)
    source = feature.source(rows)
    with bench.scratch() as root:
        ways = {}
        for name, compact in (("float32", False), ("compact", True)):
            processed = map_with_processor(source, feature.processor(), compact=compact, cache_dir=root)
            processed.save_to_disk(root / name)
            processed.take(4).save_to_disk(root / f"warm-up-{name}")
            ways[name] = _shuffled_batches, root / name, root / f"warm-up-{name}"
        seconds, columns = fresh.cold_epochs(bench, ways)
        sizes = {name: number(folder_bytes(root / name) / rows / 1e3) for name in ways}
    title = "Whisper's clips of 2 to 5 s: a shuffled epoch from a cold page cache"
    bench.report(title, seconds, rows=rows, columns={**columns, "kB a clip": sizes})


def _shuffled_batches(folder: Path) -> DataLoader:
    return DataLoader(with_format(load_from_disk(folder)), 16, shuffle=True)


def _trial(ours: Callable[[], Any], plain: Callable[[], Any], name: str) -> float:
    return cpu_seconds(ours if name == OURS else plain)[0]


def _command_seconds(arguments: str) -> float:
    command = [sys.executable, "-m", "procfeatures", *arguments.split()]
    return timed(partial(subprocess.run, command, check=True, capture_output=True))[0]


def _on_a_result(bench: Bench, folder: Path) -> Iterator[Job]:
    rows = bench.size(10_000, 100)
    tokenizer = samples.bert()
    source = saved(_BY_NAME["BERT, English"].source(rows).add_column("label", np.arange(rows) % 2), folder / "source")

    def tokenize(batch: Any, tokenizer: Any) -> Any:
        return tokenizer(batch["text"])

    plain_function = partial(tokenize, tokenizer=tokenizer)
    ours = partial(map_with_processor, source, tokenizer, function=tokenize, cache_dir=folder)
    plain = partial(source.map, plain_function, batched=True, remove_columns="text")
    results = ours(), plain()
    yield "a cache hit of `function=`", ours, plain

    def with_a_memo(is_ours: bool) -> None:
        function = partial(_tokenize_words, {})
        if is_ours:
            map_with_processor(source, tokenizer, function=function, cache_dir=folder, load_from_cache_file=False)
        else:
            source.map(lambda batch: function(batch, tokenizer), batched=True, load_from_cache_file=False)

    yield "a `function=` with a memo of words", partial(with_a_memo, True), partial(with_a_memo, False)

    calls: dict[str, tuple[str, Callable, bool]] = {
        "`filter` by a label": ("filter", lambda row: row["label"] == 0, False),
        "`filter` by length": ("filter", lambda row: len(row["input_ids"]) < 100, False),
        "`filter` by length, batched": ("filter", lambda batch: [len(ids) < 100 for ids in batch["input_ids"]], True),
        "`map` to a length": ("map", lambda row: {"length": len(row["input_ids"])}, False),
        "`map` to a length, batched": ("map", lambda batch: {"length": list(map(len, batch["input_ids"]))}, True),
    }
    for name, (method, function, batched) in calls.items():
        ways = [
            partial(getattr(each, method), function, batched=batched, load_from_cache_file=False) for each in results
        ]
        yield name, ways[0], ways[1]

    def read_slices(dataset: Dataset) -> None:
        drain(dataset.shuffle(seed=0, keep_in_memory=True).iter(32))

    yield (
        "lazy text in slices of 32",
        lambda: read_slices(map_with_processor(source, tokenizer, lazy=True)),
        lambda: read_slices(source.with_transform(plain_function)),
    )

    def read_lazily(is_ours: bool, size: int) -> None:
        if is_ours:
            dataset = map_with_processor(source, tokenizer, function=tokenize, lazy=True)
        else:
            dataset = source.with_transform(plain_function)
        drain(DataLoader(dataset, size, shuffle=True, collate_fn=list))

    for name, size in (("in batches of 32", 32), ("row by row", 1)):
        yield f"a lazy `function=` on text, {name}", partial(read_lazily, True, size), partial(read_lazily, False, size)


def _tokenize_words(memo: dict[str, list[int]], batch: Any, tokenizer: Any) -> dict[str, list]:
    texts = [text.split() for text in batch["text"]]
    if new := list(dict.fromkeys(word for words in texts for word in words if word not in memo)):
        memo.update(zip(new, tokenizer(new, add_special_tokens=False)["input_ids"], strict=True))
    return {"input_ids": [[token for word in words for token in memo[word]] for words in texts]}


def _against_trl(bench: Bench, folder: Path) -> Iterator[Job]:
    for name in ("short chats", "agent chats"):
        feature = _BY_NAME[name]
        source = saved(feature.source(feature.rows[0] if bench.quick else feature.rows[1]), folder / name)
        options = {"cache_dir": folder, "load_from_cache_file": False, **feature.options}
        ours = partial(map_with_processor, source, feature.processor(), **options)
        yield f"{name}, against TRL", ours, partial(prepare_with_trl, source, feature.processor(), folder)


def _augmented(bench: Bench, folder: Path) -> Iterator[Job]:
    rows = bench.size(60, 4)
    photos = samples.photos(folder, rows).remove_columns("label")

    detr = transformers.DetrImageProcessor()
    objects = {"bbox": [[10.0, 20.0, 100.0, 150.0], [120.0, 40.0, 200.0, 90.0]], "category": [0, 1]}
    source = photos.add_column("objects", [objects] * rows)
    ours = map_with_processor(source, detr, box_format="xywh", augment=_FLIP, cache_dir=folder)
    plain = source.with_transform(partial(_augment_boxes, detr))
    yield "an augmented epoch for DETR", partial(_epoch, ours), partial(_epoch, plain)

    segformer = transformers.SegformerImageProcessor()
    masks = [PILImage.fromarray(np.array(image.convert("L")) // 64) for image in photos["image"]]
    source = photos.add_column("mask", [Image().encode_example(mask) for mask in masks]).cast_column("mask", Image())
    ours = map_with_processor(source, segformer, augment=_FLIP, cache_dir=folder)
    plain = source.with_transform(partial(_augment_masks, segformer))
    yield "an augmented epoch for Segformer", partial(_epoch, ours), partial(_epoch, plain)


def _epoch(dataset: Dataset) -> None:
    drain(DataLoader(dataset, 4, shuffle=True, collate_fn=list))


def _augment_boxes(processor: Any, batch: Any) -> dict[str, list]:
    outputs = []
    for image, objects in zip(batch["image"], batch["objects"], strict=True):
        boxes = tv_tensors.BoundingBoxes(objects["bbox"], format="XYWH", canvas_size=(image.height, image.width))
        flipped, boxes = _FLIP(image, boxes)
        pairs = zip(boxes.tolist(), objects["category"], strict=True)
        found = [{"bbox": box, "category_id": category, "area": box[2] * box[3]} for box, category in pairs]
        outputs.append(processor(flipped, annotations={"image_id": 0, "annotations": found}, return_tensors="pt"))
    return {name: [output[name][0] for output in outputs] for name in outputs[0]}


def _augment_masks(processor: Any, batch: Any) -> Any:
    pairs = [_FLIP(image, tv_tensors.Mask(mask)) for image, mask in zip(batch["image"], batch["mask"], strict=True)]
    masks = [mask[0].as_subclass(torch.Tensor) for _, mask in pairs]
    return processor([image for image, _ in pairs], masks, return_tensors="pt")
