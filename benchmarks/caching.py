"""The cache: what new rows, a hit and bad rows cost."""

import os
import warnings
from functools import partial
from unittest import mock

import samples
from datasets import Dataset
from harness import Bench, Goal, timed

from procfeatures import map_with_processor
from procfeatures.transform.call import ProcessorCall

FIRST, UNRECORDED, MORE, HIT = "a first run", "a first run that records no rows", "with 10% new", "a hit"
CLEAN, HALF_BAD = "clean", "half of them None"


def new_rows(bench: Bench) -> None:
    rows = bench.size(10_000, 40)
    whole, vit = samples.photos(bench.folder, rows), samples.vit()
    earlier = whole.select([row for row in range(rows) if row % 10 != 3])

    def trial(name: str) -> float:
        with bench.scratch() as folder:
            call = partial(map_with_processor, processor=vit, cache_dir=folder)
            if name in (MORE, HIT):
                call(earlier if name == MORE else whole)
                os.sync()
            with mock.patch.object(ProcessorCall, "is_reusable", lambda _: name != UNRECORDED):
                return timed(call, whole)[0]

    seconds = bench.interleave([FIRST, UNRECORDED, MORE, HIT], trial, rounds=3)
    goals = [Goal(MORE, FIRST, at_most=0.4), Goal(FIRST, UNRECORDED, at_most=1.03)]
    bench.report(f"Map {rows:,} JPEGs for ViT", seconds, goals)


def bad_rows(bench: Bench) -> None:
    rows = bench.size(20_000, 100)
    texts, bert = samples.paragraphs(bench.folder, rows)["text"][:], samples.bert()
    columns = {CLEAN: texts, HALF_BAD: [text if row % 2 else None for row, text in enumerate(texts)]}
    warnings.simplefilter("ignore")

    def trial(name: str) -> float:
        with bench.scratch() as folder:
            call = partial(map_with_processor, on_error="skip", cache_dir=folder)
            return timed(call, Dataset.from_dict({"text": columns[name]}), bert)[0]

    bench.report(f"Map {rows:,} paragraphs", bench.interleave(columns, trial, 5), [Goal(HALF_BAD, CLEAN, at_most=1)])
