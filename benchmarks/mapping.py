"""Mapping images, text and audio: `map_with_processor` against `Dataset.map`."""

from functools import partial
from pathlib import Path
from typing import Any

import fresh
from harness import OURS, Bench, Goal, check_equal, number, timed
from jobs import AUDIO, IMAGES, PLAIN, TEXT, TUNED, Job, Way, sampled_values


def images(bench: Bench) -> None:
    rows = bench.size(1000, 40)
    work = f"Map {rows:,} {IMAGES.noun}"
    seconds = _race(bench, IMAGES, rows, rounds=15)
    memory = {name: _extra_memory(bench, IMAGES, way, rows) for name, way in IMAGES.ways.items()}
    goals = [
        Goal(PLAIN, OURS, at_least=1, headline=(work, "plain map")),
        Goal(TUNED, OURS, at_least=1.5, headline=(work, "hand-tuned map")),
    ]
    column = {name: number(megabytes) for name, megabytes in memory.items()}
    bench.report(work, seconds, goals, columns={"Extra MB per process": column})
    fresh.judge_memory({OURS: [memory[OURS]]})


def text(bench: Bench) -> None:
    rows = bench.size(24_000, 500)
    work = f"Map {rows:,} {TEXT.noun}"
    bench.report(work, _race(bench, TEXT, rows), [Goal(PLAIN, OURS, at_least=1.5, headline=(work, "plain map"))])


def audio(bench: Bench) -> None:
    rows = bench.size(500, 12)
    work = f"Map {rows:,} {AUDIO.noun}"
    goal = Goal(TUNED, OURS, at_least=1.2, headline=(work, "hand-tuned map"))
    bench.report(work, _race(bench, AUDIO, rows, names=(OURS, TUNED)), [goal])


def small_jobs(bench: Bench) -> None:
    rows = bench.size(100, 10)
    for job in (IMAGES, TEXT, AUDIO):
        seconds = _race(bench, job, rows, names=(OURS, PLAIN), rounds=11)
        bench.report(f"Map {rows} {job.noun}", seconds, [Goal(PLAIN, OURS, at_least=1)])


def _race(bench: Bench, job: Job, rows: int, names: tuple[str, ...] = (), rounds: int = 7) -> dict[str, list[float]]:
    source = job.source(bench.folder, rows)
    names = names or tuple(job.ways)
    for name in names:  # a first call imports modules
        with bench.scratch() as folder:
            job.ways[name](*job.load(bench.folder, 8), folder)
    values = {}

    def trial(name: str) -> float:
        processor = job.processor()  # A new processor, so that nothing cached about the last one helps.
        with bench.scratch() as folder:
            seconds, result = timed(job.ways[name], source, processor, folder)
            if name not in values:
                values[name] = sampled_values(result)
        return seconds

    seconds = bench.interleave(names, trial, rounds)
    check_equal(values)
    return seconds


def _extra_memory(bench: Bench, job: Job, way: Way, rows: int) -> float:
    with bench.scratch() as folder:
        return fresh.call_watched(partial(job.load, bench.folder, rows), partial(_run, way, folder))[0]


def _run(way: Way, folder: Path, loaded: tuple[Any, Any]) -> None:
    way(*loaded, folder)
