"""`engine="ray"` against the local engine and Ray Data, on the same cores. `run.py` keeps this suite on loopback."""

import io
import logging
import os
import tempfile
import time
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any
from unittest import mock

import numpy as np
import ray
import xxhash
from datasets import Dataset
from harness import CORES, Bench, Goal, check_equal, folder_bytes, number, spread, table, timed
from jobs import IMAGES, ours
from PIL import Image

from procfeatures import map_with_processor
from procfeatures.engines import ray as ray_engine

LOCAL = "the local engine"
RAY = '`engine="ray"`'
RAY_DATA = "Ray Data `map_batches`, `write_numpy`"


def images(bench: Bench) -> None:
    if not (Path.home() / "ray_bootstrap_config.yaml").exists() or os.environ.get("RAY_USAGE_STATS_ENABLED") != "0":
        raise RuntimeError("Start this suite with run.py, which keeps Ray on loopback.")
    with tempfile.TemporaryDirectory() as logs:  # a short path, since it holds sockets
        ray.init("local", num_cpus=CORES, include_dashboard=False, logging_level=logging.ERROR, _temp_dir=logs)
        try:
            ray.data.DataContext.get_current().enable_progress_bars = False
            logging.getLogger("ray.data").setLevel(logging.ERROR)
            _race(bench, bench.size(10_000, 200))
            _shard_cost(bench, bench.size(500, 100))
        finally:
            ray.shutdown()


def _race(bench: Bench, rows: int) -> None:
    few = 32 * CORES
    processor = IMAGES.processor()
    sources = {count: IMAGES.source(bench.folder, count) for count in (few, rows)}
    ways = {
        LOCAL: lambda count, folder: ours(sources[count], processor, folder),
        RAY: lambda count, folder: map_with_processor(sources[count], processor, engine="ray", cache_dir=folder),
        RAY_DATA: lambda count, folder: _ray_data(sources[count], processor, folder),
    }
    values = {}
    sizes = {}
    for way in ways.values():  # Ray's workers start and import their libraries now, and not beside the first trial.
        with bench.scratch() as folder:
            way(few, folder)

    def trial(name: str) -> float:
        with bench.scratch() as folder:
            seconds, result = timed(ways[name], rows, folder)
            if name not in values:
                values[name] = [_digests(result, folder)]
                sizes[name] = folder_bytes(folder)
        return seconds

    seconds = bench.interleave(ways, trial, rounds=2)
    check_equal(values)
    bench.report(f"Map {rows:,} {IMAGES.noun}, once Ray has started", seconds, [Goal(RAY, LOCAL, at_most=1.3)])
    rate = rows / median(seconds[RAY]) / CORES
    figures = [rate, sizes[RAY] / rows / 1e3, rate * sizes[RAY] / rows / 1e6]
    table(["", "Images a second a core", "kB an image", "MB written a second a core"], [[RAY, *map(number, figures)]])


def _ray_data(source: Dataset, processor: Any, folder: Path) -> None:
    """Map with Ray Data. It uses tasks, as actors restart for each job, and NumPy files, which need no encoding."""
    jpegs = source.data.table.flatten().select(["image.bytes"]).rename_columns(["jpeg"])
    size = min(200, len(source) // (2 * CORES))
    blocks = ray.data.from_arrow([jpegs.slice(start, size) for start in range(0, len(source), size)])
    blocks.map_batches(partial(_process, processor), batch_size=32).write_numpy(str(folder), column="pixel_values")


def _process(processor: Any, batch: Any) -> Any:
    return dict(processor([Image.open(io.BytesIO(jpeg)) for jpeg in batch["jpeg"]], return_tensors="np"))


def _digests(result: Dataset | None, folder: Path) -> list[str]:
    """A hash of every image, sorted, because Ray Data does not keep the order."""
    pixels: Iterable[np.ndarray]
    if result is None:
        pixels = (image for path in folder.glob("*.npy") for image in np.load(path, mmap_mode="r"))
    else:
        pixels = (row["pixel_values"].numpy() for row in result)
    return sorted(xxhash.xxh3_64_hexdigest(image.tobytes()) for image in pixels)


def _shard_cost(bench: Bench, rows: int) -> None:
    """One light job, cut into few shards and into many. The difference is what shards cost, opening them included."""
    source, processor = IMAGES.load(bench.folder, rows)
    options: dict[str, Any] = {"engine": "ray", "processor_kwargs": {"size": {"height": 16, "width": 16}}}
    counts = {"few": 10, "many": rows}

    def trial(name: str) -> np.ndarray:
        step = rows // counts[name]
        ranges = [(start, start + step) for start in range(0, rows, step)]
        with bench.scratch() as folder, mock.patch.object(ray_engine, "split_ranges", return_value=ranges):
            began = np.array([time.process_time(), time.perf_counter()])
            result = map_with_processor(source, processor, cache_dir=folder, **options)
            result[0]
            assert len(result.cache_files) == counts[name]
            return np.array([time.process_time(), time.perf_counter()]) - began

    trial("few")
    found = bench.interleave(counts, trial, rounds=3)
    cpu, wall = 1e3 * np.subtract(found["many"], found["few"]).T / (counts["many"] - counts["few"])
    print(f"### The cost of a shard, from {counts['few']} to {counts['many']:,} shards\n")
    table(
        ["", "ms a shard"],
        [["CPU time of the driver", spread(cpu.tolist())], ["Elapsed time, workers included", spread(wall.tolist())]],
    )
