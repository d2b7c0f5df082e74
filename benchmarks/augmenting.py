"""An augmented epoch, against the `with_transform` recipe of the transformers examples."""

import random
import time
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import samples
import spdl.io
import torch
from datasets import Dataset, Image
from harness import CORES, Bench, Goal, drain
from spdl.pipeline import PipelineBuilder
from torch.utils.data import DataLoader
from torchvision import transforms
from torchvision.transforms import v2

from procfeatures import map_with_processor

PLAIN = "plain `with_transform`"
STORED = "`augment=`"
LAZY = "`augment=`, `lazy=True`"
FUNCTION = "`function=`, `lazy=True`"
PLAIN_FUNCTION = "the same function in `with_transform`"
SPDL = "SPDL, whose FFmpeg filters give other values"
BATCH = 32


def epoch(bench: Bench) -> None:
    rows = bench.size(640, 32)
    source = samples.photos(bench.folder, rows)
    vit = samples.vit()
    torch.set_num_threads(1)  # as in a worker of a DataLoader
    moves = v2.Compose([v2.RandomResizedCrop(224), v2.RandomHorizontalFlip()])
    on_pil = transforms.Compose([transforms.RandomResizedCrop(224), transforms.RandomHorizontalFlip()])
    whole = transforms.Compose([on_pil, transforms.ToTensor(), transforms.Normalize(vit.image_mean, vit.image_std)])
    function = partial(_through_the_processor, moves=on_pil)
    datasets = {
        PLAIN: source.with_transform(partial(_without_the_processor, steps=whole)),
        STORED: map_with_processor(source, vit, augment=moves),
        LAZY: map_with_processor(source, vit, augment=moves, lazy=True),
        FUNCTION: map_with_processor(source, vit, function=function, lazy=True),
        PLAIN_FUNCTION: source.with_transform(partial(function, processor=vit)),
    }
    ways: dict[str, Iterable] = {name: DataLoader(data, BATCH, shuffle=True) for name, data in datasets.items()}
    ways[SPDL] = _Spdl(source, vit)
    seconds = bench.interleave(ways, lambda name: _cpu_seconds(ways[name]), rounds=15)
    work = "An augmented epoch"
    goals = [
        Goal(PLAIN, STORED, at_least=2.5, headline=(work, "with_transform")),
        Goal(PLAIN, LAZY, at_least=1.4),
        Goal(PLAIN_FUNCTION, FUNCTION, at_least=1),
    ]
    bench.report(f"{work} of {rows:,} JPEGs, in CPU time", seconds, goals, rows)


class _Spdl:
    """Threads that decode, crop, mirror and scale in one FFmpeg filter graph, and then normalise each batch."""

    def __init__(self, source: Dataset, processor: Any) -> None:
        self.rows = source.cast_column("image", Image(decode=False))
        self.mean, self.std = (
            255 * torch.tensor(each)[:, None, None] for each in (processor.image_mean, processor.image_std)
        )

    def __iter__(self) -> Iterator[Any]:
        rows = (self.rows[index] for index in torch.randperm(len(self.rows)).tolist())
        stages: Any = PipelineBuilder()  # Its type changes with every stage.
        stages = stages.add_source(rows).pipe(self._decode, concurrency=CORES).aggregate(BATCH)
        pipeline = stages.pipe(self._collate).add_sink(2).build(num_threads=CORES)
        with pipeline.auto_stop():
            yield from pipeline

    def _decode(self, row: dict[str, Any]) -> tuple[Any, int]:
        packets = spdl.io.demux_image(row["image"]["bytes"])
        area = packets.width * packets.height * random.uniform(0.08, 1)
        ratio = (4 / 3) ** random.uniform(-1, 1)
        width = min(int((area * ratio) ** 0.5), packets.width)
        height = min(int((area / ratio) ** 0.5), packets.height)
        left = random.randint(0, packets.width - width)
        top = random.randint(0, packets.height - height)
        filters = f"crop={width}:{height}:{left}:{top},scale=224:224:flags=bilinear,{'hflip,' * random.getrandbits(1)}"
        return spdl.io.decode_packets(packets, filter_desc=f"{filters}format=pix_fmts=rgb24"), row["label"]

    def _collate(self, rows: list[tuple[Any, int]]) -> tuple[torch.Tensor, torch.Tensor]:
        pixels = spdl.io.to_torch(spdl.io.convert_frames([frames for frames, _ in rows])).permute(0, 3, 1, 2)
        return pixels.contiguous().float().sub_(self.mean).div_(self.std), torch.tensor([label for _, label in rows])


def _without_the_processor(batch: dict[str, list], steps: Any) -> dict[str, list]:
    return {"pixel_values": [steps(image.convert("RGB")) for image in batch["image"]], "label": batch["label"]}


def _through_the_processor(batch: Any, processor: Any, moves: Any) -> dict[str, Any]:
    images = [moves(image.convert("RGB")) for image in batch["image"]]
    return {**processor(images, return_tensors="pt"), "label": batch["label"]}


def _cpu_seconds(batches: Iterable[Any]) -> float:
    began = time.process_time()
    drain(batches)
    return time.process_time() - began
