"""Reading fixed-shape images, by the row and by the epoch: against tensors in RAM and against other stores."""

import warnings
from pathlib import Path
from typing import Any

import fresh
import numpy as np
import stores
from harness import CORES, OURS, Bench, Goal, check_equal, drain, random_order, read_rows, timed
from stores import ARRAY3D, BATCH, PEERS, RAM, STORES, TENSORDICT, pair

from procfeatures import with_format

LOADER = f"{OURS} `loader`"
PLAIN = f"{OURS}, plain `DataLoader`"
VIEWS = f"{OURS}, `copy=False`"
SHUFFLED = f"{OURS} after `shuffle`"
SELECTED = f"{OURS} after `select`"


def rows(bench: Bench) -> None:
    work = "Read one uint8 image"
    rivals = {"LitData": "LitData", ARRAY3D: "plain Array3D"}
    goals = [
        Goal(VIEWS, RAM, at_most=1.5, headline=(f"{work} as a view", "TensorDataset in RAM")),
        Goal(TENSORDICT, VIEWS, at_least=1),
        Goal(OURS, RAM, at_most=4),
        Goal(SHUFFLED, RAM, at_most=4),
        Goal(SELECTED, RAM, at_most=4),
        *(Goal(name, OURS, at_least=1, headline=(work, rivals[name]) if name in rivals else None) for name in PEERS),
    ]
    _rows(bench, "uint8", goals)


def epochs(bench: Bench) -> None:
    work = "Shuffled image epoch"
    goals = [
        Goal(LOADER, RAM, at_most=1, headline=(work, "TensorDataset in RAM")),
        Goal(PLAIN, RAM, at_most=1.8),
        Goal(ARRAY3D, LOADER, at_least=1, headline=(work, "plain Array3D")),
    ]
    _epochs(bench, "uint8", goals)


def float32(bench: Bench) -> None:
    _rows(bench, "float32", [Goal(TENSORDICT, VIEWS, at_least=1)], rounds=5)
    _epochs(bench, "float32", [], rounds=5)


def workers(bench: Bench) -> None:
    warnings.filterwarnings("ignore", "lance is not fork-safe")  # Its own workers are spawned.
    _epochs(bench, "uint8", [], rounds=7, num_workers=CORES, persistent_workers=True)


def cold(bench: Bench) -> None:
    count, folders = _written(bench, "uint8")
    fresh.call(stores.write_all, bench.folder, 8, "uint8")
    contenders = {
        name: (store.batches, folders[name], store.folder(bench.folder, 8, "uint8"))
        for name, store in STORES.items()
        if name != RAM
    }
    seconds, columns = fresh.cold_epochs(bench, contenders)
    pixels = stores.images(count, "uint8")
    for name in contenders:  # only now, because these mappings would keep the pages in memory
        _check_epoch(name, STORES[name].batches(folders[name]), pixels)
    title = f"Open {count:,} uint8 images and read a shuffled epoch, from a cold page cache"
    bench.report(title, seconds, rows=count, columns=columns)


def _written(bench: Bench, dtype: str) -> tuple[int, dict[str, Path]]:
    count = bench.size(1000, 130)
    fresh.call(stores.write_all, bench.folder, count, dtype)
    return count, {name: store.folder(bench.folder, count, dtype) for name, store in STORES.items()}


def _rows(bench: Bench, dtype: str, goals: list[Goal], rounds: int = 15) -> None:
    count, folders = _written(bench, dtype)
    opened = {name: store.open(folders[name]) for name, store in STORES.items()}
    ours = opened[OURS]
    opened = {
        OURS: ours,
        VIEWS: with_format(ours, copy=False),
        SHUFFLED: ours.shuffle(seed=1),
        SELECTED: ours.select(range(count - 1, -1, -1)),
        **opened,
    }
    pixels = stores.images(count, dtype)
    order = random_order(count)
    for name, dataset in opened.items():
        _check_epoch(name, (dataset[index] for index in order), pixels)
    seconds = bench.interleave(opened, lambda name: timed(read_rows, opened[name], order)[0], rounds)
    bench.report(f"One row of {count:,} {dtype} images with labels, in random order", seconds, goals, rows=count)


def _epochs(bench: Bench, dtype: str, goals: list[Goal], rounds: int = 15, **options: Any) -> None:
    count, folders = _written(bench, dtype)
    loaders = {name: store.batches(folders[name], **options) for name, store in STORES.items()}
    plain = stores.plain_loader(stores.open_ours(folders[OURS]), **options)
    loaders = {LOADER: loaders.pop(OURS), PLAIN: plain, **loaders}
    pixels = stores.images(count, dtype)
    for name, batches in loaders.items():
        _check_epoch(name, batches, pixels)
    seconds = bench.interleave(loaders, lambda name: timed(drain, loaders[name])[0], rounds)
    title = f"A shuffled epoch of {count:,} {dtype} images in batches of {BATCH}"
    bench.report(title + (f", {CORES} persistent workers" if options else ""), seconds, goals, rows=count)


def _check_epoch(name: str, batches: Any, pixels: np.ndarray) -> None:
    """Every image comes once, with its own label. This pass also warms the caches and starts the workers."""
    seen = []
    for found, labels in map(pair, batches):
        check_equal({"the source": [pixels[np.asarray(labels)]], name: [np.asarray(found)]})
        seen += np.ravel(labels).tolist()
    check_equal({"the source": [np.arange(len(pixels))], name: [sorted(seen)]})
