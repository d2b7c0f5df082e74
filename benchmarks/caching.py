"""The cache: what new rows, a hit and bad rows cost."""

import os
import warnings
from functools import partial
from pathlib import Path

import samples
from datasets import Dataset
from harness import Bench, Goal, number, timed

from procfeatures import map_with_processor

FIRST = "a first run"
HIT = "a hit"
APPENDED = "with 10% appended"
SPREAD = "with 10% new throughout"
SHUFFLED = "shuffled"
CLEAN = "clean"
HALF_BAD = "half of them None"


def new_rows(bench: Bench) -> None:
    rows = bench.size(2_000, 40)
    whole = samples.photos(bench.folder, rows)
    vit = samples.vit()
    earlier = {
        APPENDED: whole.take(rows * 9 // 10),
        SPREAD: whole.select([row for row in range(rows) if row % 10 != 3]),
        SHUFFLED: whole.shuffle(seed=0),
        HIT: whole,
    }
    grown: dict[str, str] = {}

    def trial(name: str) -> float:
        with bench.scratch() as folder:
            call = partial(map_with_processor, processor=vit, cache_dir=folder)
            if name in earlier:
                call(earlier[name])
                os.sync()
            before = _bytes_in(folder)
            seconds = timed(call, whole)[0]
            grown[name] = number(round((_bytes_in(folder) - before) / 1e6))
            return seconds

    seconds = bench.interleave([FIRST, *earlier], trial, rounds=3)
    goals = [Goal(APPENDED, FIRST, at_most=0.4), Goal(SPREAD, FIRST, at_most=1), Goal(SHUFFLED, FIRST, at_most=1)]
    bench.report(f"Map {rows:,} JPEGs for ViT", seconds, goals, columns={"MB more on disk": grown})


def bad_rows(bench: Bench) -> None:
    rows = bench.size(20_000, 100)
    texts = samples.paragraphs(bench.folder, rows)["text"][:]
    bert = samples.bert()
    columns = {CLEAN: texts, HALF_BAD: [text if row % 2 else None for row, text in enumerate(texts)]}
    warnings.simplefilter("ignore")

    def trial(name: str) -> float:
        with bench.scratch() as folder:
            call = partial(map_with_processor, on_error="skip", cache_dir=folder)
            return timed(call, Dataset.from_dict({"text": columns[name]}), bert)[0]

    bench.report(f"Map {rows:,} paragraphs", bench.interleave(columns, trial, 5), [Goal(HALF_BAD, CLEAN, at_most=1)])


def _bytes_in(folder: Path) -> int:
    """The size of a folder's Arrow files, counting hard-linked files once."""
    return sum({found.st_ino: found.st_size for found in map(Path.stat, folder.rglob("*.arrow"))}.values())
