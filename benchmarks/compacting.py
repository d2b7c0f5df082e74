"""`compact=True` against float32 storage: the time to write, the size, and warm and cold reads."""

from pathlib import Path
from typing import Any

import fresh
from harness import OURS, Bench, Goal, check_equal, drain, folder_bytes, judge, number, random_order, read_rows, timed
from jobs import IMAGES, sampled_values
from stores import BATCH, STORES, open_ours, our_loader

from procfeatures import map_with_processor

WHOLE = "float32"
COMPACT = "`compact=True`"
HALF_THE_SPEED = [Goal(COMPACT, WHOLE, at_most=2)]


def images(bench: Bench) -> None:
    count = bench.size(1000, 70)
    with bench.scratch() as root:
        folders = {name: root / f"saved-{n}" for n, name in enumerate((WHOLE, COMPACT))}
        warm_ups = {name: root / f"warm-up-{n}" for n, name in enumerate(folders)}
        for name in folders:
            _save(bench, name, 8, warm_ups[name])
            _save(bench, name, count, folders[name])

        seconds = bench.interleave(folders, lambda name: _save(bench, name, count), rounds=3)
        sizes = {name: [folder_bytes(folder) / 1e6] for name, folder in folders.items()}
        column = {name: number(size) for name, (size,) in sizes.items()}
        bench.report(f"Map {count:,} {IMAGES.noun}", seconds, columns={"MB on disk": column})
        judge("Ratio of sizes", sizes, [Goal(WHOLE, COMPACT, at_least=3.8)])

        batches = STORES[OURS].batches
        seconds, columns = fresh.cold_epochs(
            bench, {name: (batches, folders[name], warm_ups[name]) for name in folders}
        )
        bench.report("Open and read a shuffled epoch, cold page cache", seconds, rows=count, columns=columns)

        _warm(bench, {name: open_ours(folder) for name, folder in folders.items()}, count)


def _save(bench: Bench, name: str, count: int, destination: Path | None = None) -> float:
    """Map the dataset, save it to `destination` if given, and return the seconds that the map took."""
    source, processor = IMAGES.load(bench.folder, count)
    with bench.scratch() as folder:
        options: dict[str, Any] = {"compact": name == COMPACT, "cache_dir": folder}
        seconds, result = timed(lambda: map_with_processor(source, processor, **options))
        if destination:
            result.save_to_disk(destination)
    return seconds


def _warm(bench: Bench, opened: dict[str, Any], count: int) -> None:
    check_equal({name: sampled_values(dataset) for name, dataset in opened.items()})
    order = random_order(count)
    loaders = {name: our_loader(dataset) for name, dataset in opened.items()}
    for batches in loaders.values():
        drain(batches)
    seconds = bench.interleave(opened, lambda name: timed(read_rows, opened[name], order)[0], rounds=9)
    bench.report("One row, warm page cache", seconds, HALF_THE_SPEED, count)
    seconds = bench.interleave(loaders, lambda name: timed(drain, loaders[name])[0], rounds=9)
    bench.report(
        f"A shuffled epoch with `loader` in batches of {BATCH}, warm page cache", seconds, HALF_THE_SPEED, count
    )
