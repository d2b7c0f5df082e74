"""Mapping images on one core: against the bare steps, for other kinds of file, and how much of it holds the GIL."""

import io
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any
from unittest import mock

import samples
import torch
from datasets import Dataset
from harness import OURS, Bench, Goal, number, table
from torchcodec.decoders import decode_jpeg
from torchvision.transforms.v2 import functional

from procfeatures import map_with_processor
from procfeatures.transform.processor_call import ProcessorCall

FLOOR = "decode, resize, normalise and write"
PLAIN = "the processor's own call, and write"
UNHASHED = "ours, without recording rows for later runs"
KINDS: dict[str, dict[str, Any]] = {
    "PNG": {"format": "PNG", "compress_level": 1},
    "greyscale JPEG": {"format": "JPEG", "quality": 90},
    "progressive JPEG": {"format": "JPEG", "quality": 90, "progressive": True},
}
Way = Callable[[Dataset, Any, Path], object]


def images(bench: Bench) -> None:
    rows = bench.size(1000, 20)
    vit = samples.vit()
    source = samples.photos(bench.folder, rows)
    torch.set_num_threads(1)
    seconds = _race(bench, {OURS: _ours, UNHASHED: _unhashed, FLOOR: _floor, PLAIN: _plain}, source, vit, 24)
    goals = [Goal(OURS, FLOOR, at_most=1.3), Goal(OURS, UNHASHED, at_most=1.03)]
    bench.report("A JPEG for ViT, in CPU time", seconds, goals, rows)

    share = _held(bench, source.take(rows // 2), vit) / (median(seconds[OURS]) / 2)
    table(
        ["", "Share of a row's time", "Most that threads can gain"],
        [["holding the GIL", f"{share:.0%}", number(1 / share)]],
    )

    for kind, options in KINDS.items():
        files = [
            _saved(image.convert("L" if "grey" in kind else "RGB"), options) for image in source[: rows // 3]["image"]
        ]
        other = Dataset.from_dict({"image": files, "label": [0] * len(files)}, source.features)
        seconds = _race(bench, {OURS: _ours, PLAIN: _plain}, other, vit, 9)
        bench.report(f"A {kind} for ViT, in CPU time", seconds, [Goal(PLAIN, OURS, at_least=1)], len(files))


def _race(bench: Bench, ways: dict[str, Way], source: Dataset, vit: Any, rounds: int) -> dict[str, list[float]]:
    def trial(name: str) -> float:
        with bench.scratch() as folder:
            began = time.process_time()
            ways[name](source, vit, folder)
            return time.process_time() - began

    return bench.interleave(ways, trial, rounds)


def _ours(source: Dataset, vit: Any, folder: Path) -> object:
    return map_with_processor(source, vit, cache_dir=folder, num_proc=1)


def _unhashed(source: Dataset, vit: Any, folder: Path) -> object:
    with mock.patch.object(ProcessorCall, "is_reusable", lambda _: False):
        return _ours(source, vit, folder)


def _floor(source: Dataset, vit: Any, folder: Path) -> None:
    with open(folder / "pixels", "wb") as file:
        for cell in source.data.column("image"):
            image = decode_jpeg(torch.frombuffer(bytearray(cell["bytes"].as_py()), dtype=torch.uint8))
            pixels = functional.resize(image, [224, 224]).to(torch.float32, memory_format=torch.contiguous_format)
            file.write(pixels.sub_(127.5).div_(127.5).numpy().data)


def _plain(source: Dataset, vit: Any, folder: Path) -> None:
    with open(folder / "pixels", "wb") as file:
        for row in source:
            file.write(vit(row["image"].convert("RGB"), return_tensors="pt").pixel_values.contiguous().numpy().data)


def _held(bench: Bench, source: Dataset, vit: Any) -> float:
    """The seconds for which a job holds or hands over the GIL, measured as the time that a busy thread cannot run."""
    done = threading.Event()
    spun = []

    def spin() -> None:
        while not done.is_set():
            pass
        spun.append(time.thread_time())

    spinner = threading.Thread(target=spin)
    interval = sys.getswitchinterval()
    sys.setswitchinterval(2e-4)
    with bench.scratch() as folder:
        began = time.perf_counter()
        spinner.start()
        _ours(source, vit, folder)
        done.set()
        spinner.join()
        seconds = time.perf_counter() - began
    sys.setswitchinterval(interval)
    return seconds - spun[0]


def _saved(image: Any, options: dict[str, Any]) -> bytes:
    file = io.BytesIO()
    image.save(file, **options)
    return file.getvalue()
