"""Ten times the rows: time, memory, reopening and open files, each measured in a new process."""

from functools import partial
from pathlib import Path
from typing import Any

import fresh
import psutil
from harness import Bench, Goal, folder_bytes, judge, spread, table, timed
from jobs import IMAGES, TEXT, Job, ours

LINEAR = 12  # ten times the time, and a fifth more for noise


def images(bench: Bench) -> None:
    _scale(bench, IMAGES, bench.size(1000, 10), rounds=3)


def text(bench: Bench) -> None:
    _scale(bench, TEXT, bench.size(100_000, 200), rounds=2)


def _scale(bench: Bench, job: Job, least: int, rounds: int) -> None:
    sizes = {f"{rows:,} rows": rows for rows in (least, 10 * least)}
    for rows in sizes.values():
        job.source(bench.folder, rows)
    results = bench.interleave(sizes, lambda name: _trial(bench, job, sizes[name]), rounds)
    small, large = sizes

    def column(heading: str) -> dict[str, Any]:
        return {name: [figures[heading] for figures in found] for name, found in results.items()}

    headings = list(results[small][0])
    print(f"### Map {job.noun}\n")
    table(["", *headings], ([name, *(spread(column(heading)[name]) for heading in headings)] for name in sizes))
    judge("Ratio of times", column("Seconds"), [Goal(large, small, at_most=LINEAR)])
    fresh.judge_memory(column("Extra MB"))
    table(
        ["Reopen and read a row", "Seconds", "Goal", "Met"],
        (
            [name, spread(values), "under 1", "yes" if max(values) < 1 else "**no**"]
            for name, values in column("Seconds to reopen").items()
        ),
    )


def _trial(bench: Bench, job: Job, rows: int) -> dict[str, float]:
    load = partial(job.load, bench.folder, rows)
    with bench.scratch() as folder:
        megabytes, (seconds, _, files) = fresh.call_watched(load, partial(_map_and_read, folder))
        _, (reopening, descriptors, _) = fresh.call_watched(load, partial(_map_and_read, folder))
        return {
            "Seconds": seconds,
            "µs a row": 1e6 * seconds / rows,
            "Extra MB": megabytes,
            "MB on disk": folder_bytes(folder) / 1e6,
            "Shards": files,
            "Seconds to reopen": reopening,
            "Open files": descriptors,
        }


def _map_and_read(folder: Path, loaded: tuple[Any, Any]) -> tuple[float, int, int]:
    """The seconds until the first row is read, the file descriptors that this leaves open, and the shards."""
    before = psutil.Process().num_fds()
    seconds, result = timed(ours, *loaded, folder)
    seconds += timed(result.__getitem__, 0)[0]
    assert len(result) == len(loaded[0])
    return seconds, psutil.Process().num_fds() - before, len(result.cache_files)
