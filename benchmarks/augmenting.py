"""An augmented epoch, against the `with_transform` recipe of the transformers examples."""

import time
from collections.abc import Iterable
from functools import partial
from typing import Any

import samples
import torch
from harness import Bench, Goal, drain
from torch.utils.data import DataLoader
from torchvision import transforms
from torchvision.transforms import v2

from procfeatures import map_with_processor

STOCK, STORED, LAZY = "stock `with_transform`", "`augment=`", "`augment=`, `lazy=True`"
FUNCTION, STOCK_FUNCTION = "`function=`, `lazy=True`", "the same function in `with_transform`"
BATCH = 32


def epoch(bench: Bench) -> None:
    rows = bench.size(640, 32)
    source, vit = samples.photos(bench.folder, rows), samples.vit()
    torch.set_num_threads(1)  # as in a worker of a DataLoader
    moves = v2.Compose([v2.RandomResizedCrop(224), v2.RandomHorizontalFlip()])
    on_pil = transforms.Compose([transforms.RandomResizedCrop(224), transforms.RandomHorizontalFlip()])
    whole = transforms.Compose([on_pil, transforms.ToTensor(), transforms.Normalize(vit.image_mean, vit.image_std)])
    function = partial(_through_the_processor, moves=on_pil)
    datasets = {
        STOCK: source.with_transform(partial(_without_the_processor, steps=whole)),
        STORED: map_with_processor(source, vit, augment=moves),
        LAZY: map_with_processor(source, vit, augment=moves, lazy=True),
        FUNCTION: map_with_processor(source, vit, function=function, lazy=True),
        STOCK_FUNCTION: source.with_transform(partial(function, processor=vit)),
    }
    ways = {name: DataLoader(data, BATCH, shuffle=True) for name, data in datasets.items()}
    seconds = bench.interleave(ways, lambda name: _cpu_seconds(ways[name]), rounds=7)
    work = "An augmented epoch"
    goals = [
        Goal(STOCK, STORED, at_least=2.5, headline=(work, "with_transform")),
        Goal(STOCK, LAZY, at_least=1.4),
        Goal(STOCK_FUNCTION, FUNCTION, at_least=1),
    ]
    bench.report(f"{work} of {rows:,} JPEGs, in CPU time", seconds, goals, rows)


def _without_the_processor(batch: dict[str, list], steps: Any) -> dict[str, list]:
    return {"pixel_values": [steps(image.convert("RGB")) for image in batch["image"]], "label": batch["label"]}


def _through_the_processor(batch: Any, processor: Any, moves: Any) -> dict[str, Any]:
    pictures = [moves(image.convert("RGB")) for image in batch["image"]]
    return {**processor(pictures, return_tensors="pt"), "label": batch["label"]}


def _cpu_seconds(batches: Iterable[Any]) -> float:
    began = time.process_time()
    drain(batches)
    return time.process_time() - began
