"""Measurements that need a new process: peak memory, and reads from a cold page cache."""

import multiprocessing
import os
import re
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ProcessPoolExecutor, wait
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import psutil
from harness import Bench, drain, spread, table, timed

T = TypeVar("T")
MEMORY_LIMIT_MB = 300


def _process(*start: Any) -> ProcessPoolExecutor:
    """One process that has imported the libraries and done nothing else."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["jobs"])
    return ProcessPoolExecutor(1, context, *start)


def call(function: Callable[..., T], *args: Any) -> T:
    with _process() as process:
        return process.submit(function, *args).result()


def call_watched(prepare: Callable[[], Any], function: Callable[[Any], T]) -> tuple[float, T]:
    """The extra megabytes that `function(prepare())` needs in a new process, and its result.

    That is the peak anonymous memory of the process, or of its largest worker, less what it held after `prepare`.
    Mapped files are left out, because the kernel takes their pages back at will.
    """
    with _process(_prepare, (prepare,)) as process:
        worker = psutil.Process(process.submit(os.getpid).result())
        peak = before = _anonymous(worker.pid)
        result: Future[T] = process.submit(_apply, function)
        while wait([result], timeout=0.01).not_done:
            peak = max(peak, *map(_anonymous, [worker.pid, *_children(worker)]))
        return (peak - before) / 1e6, result.result()


_prepared: list[Any] = []


def _prepare(prepare: Callable[[], Any]) -> None:
    _prepared.append(prepare())


def _apply(function: Callable[[Any], T]) -> T:
    return function(_prepared[0])


def _children(process: psutil.Process) -> list[int]:
    # This is the cheap way to read it, which matters because the watcher shares the cores with the job.
    with suppress(OSError):
        return [int(pid) for pid in Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()]
    return [child.pid for child in process.children()]


def _anonymous(pid: int) -> int:
    with suppress(OSError):  # A worker may have just ended.
        if found := re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{pid}/status").read_text()):
            return 1024 * int(found[1])
    return 0


def judge_memory(megabytes: dict[str, Sequence[float]]) -> None:
    table(
        ["Extra memory", "MB", "Goal", "Met"],
        (
            [name, spread(values), f"under {MEMORY_LIMIT_MB}", "yes" if max(values) < MEMORY_LIMIT_MB else "**no**"]
            for name, values in megabytes.items()
        ),
    )


def cold_epochs(
    bench: Bench, stores: Mapping[str, tuple[Callable[[Path], Any], Path, Path]]
) -> tuple[dict[str, list[float]], dict[str, dict[str, str]]]:
    """The seconds of `_cold_epoch` for each store's arguments, and a column that shows the cache was cold."""
    results = bench.interleave(stores, lambda name: call(_cold_epoch, *stores[name]), rounds=5)
    seconds = {name: [result[0] for result in found] for name, found in results.items()}
    read = {name: spread([result[1] for result in found]) for name, found in results.items()}
    return seconds, {"MB read from disk": read}


def _cold_epoch(batches: Callable[[Path], Any], folder: Path, warm_up: Path) -> tuple[float, float]:
    """The seconds to open `folder` and read it through, and the megabytes that came from the disk.

    `warm_up` holds other files of the same kind. Reading it first keeps the costs of a first call out of the time.
    """
    drain(batches(warm_up))
    for process in psutil.Process().parents()[:2]:
        if f"{folder.resolve()}/" in Path(f"/proc/{process.pid}/maps").read_text():
            raise AssertionError(f"{folder} is still mapped, so its pages cannot be evicted.")
    for path in filter(Path.is_file, folder.rglob("*")):
        with open(path, "rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    before = psutil.Process().io_counters().read_bytes
    seconds, _ = timed(lambda: drain(batches(folder)))
    return seconds, (psutil.Process().io_counters().read_bytes - before) / 1e6
