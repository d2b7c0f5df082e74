"""Reading rows that differ in shape: single rows, and padded batches of text."""

from typing import Any

import numpy as np
import torch
from datasets import Array2D, Dataset, Features, List, Value, load_from_disk
from harness import OURS, Bench, Goal, check_equal, drain, random_order, read_rows, timed
from jobs import PLAIN, TEXT
from stores import BATCH
from torch.utils.data import DataLoader
from transformers import DataCollatorWithPadding

from procfeatures import Collator, loader, with_format

# What a row is, its feature, and its smallest and largest shapes.
KINDS = (
    ("token ids", List(Value("int64")), (20,), (200,)),
    ("waveforms", List(Value("float32")), (32_000,), (160_000,)),
    ("image patches", Array2D((None, 1176), "float32"), (64, 1176), (256, 1176)),
    ("images of any size", List(List(List(Value("float32")))), (3, 160, 160), (3, 320, 320)),
)


def text_epoch(bench: Bench) -> None:
    count = bench.size(20_000, 500)
    source, tokenizer = TEXT.load(bench.folder, count)
    gathered = f"{OURS} `loader`"
    collated = f"{OURS} `Collator`"
    plain = "plain lists, `DataCollatorWithPadding`"

    def options() -> dict[str, Any]:
        return {"batch_size": BATCH, "shuffle": True, "generator": torch.Generator().manual_seed(0)}

    with bench.scratch() as folder:
        ours, lists = (TEXT.ways[name](source, tokenizer, folder) for name in (OURS, PLAIN))
        loaders = {
            gathered: loader(ours, tokenizer, **options()),
            collated: DataLoader(ours, collate_fn=Collator(ours, tokenizer), **options()),
            plain: DataLoader(lists, collate_fn=DataCollatorWithPadding(tokenizer), **options()),
        }
        check_equal({name: [b[key].numpy() for b in batches for key in sorted(b)] for name, batches in loaders.items()})
        seconds = bench.interleave(loaders, lambda name: timed(drain, loaders[name])[0], rounds=5)
    goals = [
        Goal(plain, gathered, at_least=50, headline=("Shuffled, padded text epoch", "plain lists")),
        Goal(plain, collated, at_least=8),
    ]
    bench.report(f"A shuffled, padded epoch of {count:,} paragraphs in batches of {BATCH}", seconds, goals, count)


def rows(bench: Bench) -> None:
    for kind in KINDS:
        _rows(bench, *kind)


def _rows(bench: Bench, noun: str, feature: Any, least: tuple[int, ...], most: tuple[int, ...]) -> None:
    count = bench.size(100, 10)
    random = np.random.default_rng(0)
    shapes = random.integers(least, most, (count, len(least)), endpoint=True)
    arrays = [
        random.integers(30_000, size=shape) if noun == "token ids" else random.random(shape, np.float32)
        for shape in shapes
    ]
    with bench.scratch() as folder:
        Dataset.from_dict({"values": arrays}, Features({"values": feature})).save_to_disk(folder)
        stored = load_from_disk(folder)
        opened = {OURS: with_format(stored), "plain torch format": stored.with_format("torch")}
        found = {name: [row["values"].numpy() for row in dataset] for name, dataset in opened.items()}
        check_equal({"the source": arrays, **found})
        order = random_order(count)
        seconds = bench.interleave(opened, lambda name: timed(read_rows, opened[name], order)[0], rounds=5)
    bench.report(f"One row of {count} rows of {noun}, from {least} to {most}", seconds, rows=count)
