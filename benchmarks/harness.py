"""What the suites share: sizes, interleaved timing, the check of values, and Markdown tables."""

import gc
import json
import os
import random
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any, TypeVar

import numpy as np

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
OURS = "procfeatures"

T = TypeVar("T")
Samples = Mapping[str, Sequence[float]]


@dataclass(frozen=True)
class Goal:
    """A bound on one contender's figure divided by another's. A `headline` also puts it in the chart."""

    top: str
    bottom: str
    at_least: float | None = None
    at_most: float | None = None
    headline: tuple[str, str] | None = None  # the work, and the rival

    def row(self, samples: Samples) -> list[str]:
        found = ratios(samples[self.top], samples[self.bottom])
        if self.at_least is not None:
            bound = f"at least {self.at_least:g}"
            met = median(found) >= self.at_least
        else:
            assert self.at_most is not None
            bound = f"at most {self.at_most:g}"
            met = median(found) <= self.at_most
        return [f"{self.top} / {self.bottom}", spread(found), bound, "yes" if met else "**no**"]

    def speedups(self, samples: Samples) -> list[float]:
        if self.at_most is None:
            return ratios(samples[self.top], samples[self.bottom])
        return ratios(samples[self.bottom], samples[self.top])


@dataclass(frozen=True)
class Bench:
    """The settings of a run. Its suites share `folder`, which is deleted at the end."""

    folder: Path
    quick: bool = False
    fixed_rounds: int | None = None

    def size(self, rows: int, quick: int) -> int:
        return quick if self.quick else rows

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        """An empty folder for one job, so that it finds no cached result."""
        with tempfile.TemporaryDirectory(dir=self.folder) as folder:
            yield Path(folder)

    def interleave(self, names: Iterable[str], trial: Callable[[str], T], rounds: int) -> dict[str, list[T]]:
        """`trial(name)` for every contender in every round. The order varies, since a trial can slow down the next."""
        results: dict[str, list[T]] = {name: [] for name in names}
        order = list(results)
        shuffle = random.Random(0).shuffle
        os.sync()  # Otherwise the data that was just generated would be written to disk during the first trials.
        for _ in range(self.fixed_rounds or (1 if self.quick else rounds)):
            for name in order:
                results[name].append(trial(name))
            shuffle(order)
        return results

    def report(
        self,
        title: str,
        seconds: Samples,
        goals: Sequence[Goal] = (),
        rows: int | None = None,
        columns: Mapping[str, Mapping[str, str]] | None = None,
    ) -> None:
        """Print the times, per row if `rows` is given, with their ratio to the first contender's. Then the goals."""
        first = next(iter(seconds))
        columns = columns or {}
        unit = "µs a row" if rows else "Seconds"
        scale = 1e6 / rows if rows else 1.0
        print(f"### {title}\n")
        table(
            ["", unit, "Relative time", *columns],
            (
                [
                    name,
                    spread([value * scale for value in values]),
                    "1" if name == first else spread(ratios(values, seconds[first])),
                    *(column[name] for column in columns.values()),
                ]
                for name, values in seconds.items()
            ),
        )
        judge("Ratio of times", seconds, goals)
        for goal in goals:
            if goal.headline:
                work, rival = goal.headline
                self.add_headline(work, f"against {rival}", goal.speedups(seconds))

    def add_headline(self, heading: str, line: str, speedups: list[float]) -> None:
        with open(self.folder / "headlines.jsonl", "a") as file:
            file.write(json.dumps([heading, line, speedups]) + "\n")

    def headlines(self) -> list[tuple[str, str, list[float]]]:
        """Each heading and line of the chart, and our relative speed as `ratios` gives it, from every suite so far."""
        path = self.folder / "headlines.jsonl"
        return [tuple(json.loads(line)) for line in path.read_text().splitlines()] if path.exists() else []


def timed(work: Callable[..., T], *args: Any) -> tuple[float, T]:
    gc.collect()
    began = time.perf_counter()
    result = work(*args)
    return time.perf_counter() - began, result


def read_rows(dataset: Any, indices: Sequence[int]) -> None:
    for index in indices:
        dataset[index]


def drain(batches: Iterable[Any]) -> None:
    for _ in batches:
        pass


def random_order(rows: int) -> list[int]:
    return np.random.default_rng(0).permutation(rows).tolist()


def check_equal(values: Mapping[str, Sequence[Any]]) -> None:
    """Each contender gives a list of arrays, and all lists must hold exactly the same values."""
    (first, expected), *others = values.items()
    for name, found in others:
        if not len(found) or len(found) != len(expected) or not all(map(np.array_equal, found, expected)):
            raise AssertionError(f"{name} and {first} give different values.")


def folder_bytes(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def ratios(top: Sequence[float], bottom: Sequence[float]) -> list[float]:
    """The lowest ratio in any round, the quotient of the medians, and the highest."""
    rounds = [a / b for a, b in zip(top, bottom, strict=True)]
    return [min(rounds), median(top) / median(bottom), max(rounds)] if len(rounds) > 1 else rounds


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 99.95 or value == int(value) else f"{value:#.3g}"


def spread(values: Sequence[float]) -> str:
    return number(median(values)) + (f" ({number(min(values))} to {number(max(values))})" if len(values) > 1 else "")


def judge(heading: str, samples: Samples, goals: Sequence[Goal]) -> None:
    if goals:
        table([heading, "Measured", "Goal", "Met"], (goal.row(samples) for goal in goals))


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    lines = [header, ["---", *["---:"] * (len(header) - 1)], *rows]
    print("".join(f"| {' | '.join(line)} |\n" for line in lines), flush=True)
