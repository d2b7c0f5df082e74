"""Conversations and packs, against TRL."""

from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import fresh
import numpy as np
import pyarrow as pa
from datasets import Dataset, concatenate_datasets
from harness import OURS, Bench, Goal, check_equal, number, table, timed
from trl import pack_dataset

from procfeatures import pack

TRL = "TRL `pack_dataset`"
MAX_LENGTH = 2048


def packing(bench: Bench) -> None:
    rows = bench.size(100_000, 500)
    source = _tokens(bench.folder, rows, 300)
    fills = {}
    values = {}

    def trial(name: str) -> float:
        with bench.scratch() as folder:
            seconds, packs = timed(_WAYS[name], source, folder)
            ids = packs.data.column("input_ids")
            tokens = np.concatenate([chunk.flatten().to_numpy() for chunk in ids.chunks])
            fills[name] = f"{len(tokens) / len(packs) / MAX_LENGTH:.2%}"
            values[name] = [np.bincount(tokens)]
        return seconds

    seconds = bench.interleave(_WAYS, trial, rounds=7)
    check_equal(values)
    work = f"Pack {rows:,} rows"
    bench.report(work, seconds, [Goal(TRL, OURS, at_least=1, headline=(work, "TRL"))], columns={"Full": fills})

    sizes = bench.size(1_000_000, 1000), bench.size(10_000_000, 10_000)
    memory = [fresh.call_watched(partial(_tokens, bench.folder, size, 20), _pack_briefly)[0] for size in sizes]
    table(["Short rows", "Extra MB"], ([f"{size:,}", number(used)] for size, used in zip(sizes, memory, strict=True)))


def _ours(source: Dataset, folder: Path) -> Dataset:
    with patch("datasets.config.HF_DATASETS_CACHE", folder):  # Otherwise it would reopen the last round's packs.
        return pack(source, MAX_LENGTH)


def _theirs(source: Dataset, folder: Path) -> Any:
    return pack_dataset(source, MAX_LENGTH, map_kwargs={"cache_file_name": str(folder / "packs.arrow")})


_WAYS = {OURS: _ours, TRL: _theirs}


def _pack_briefly(source: Dataset) -> int:
    return len(pack(source, MAX_LENGTH))


def _tokens(folder: Path, rows: int, median: int) -> Dataset:
    """Mapped ids and labels with log-normal lengths, as chats have. Beyond 100,000 rows they repeat."""
    count = min(rows, 100_000)
    path = folder / f"tokens-{count}-{median}"
    if not path.exists():
        random = np.random.default_rng(0)
        lengths = np.clip(random.lognormal(np.log(median), 0.8, count).astype(np.int32), 2, MAX_LENGTH)
        offsets = pa.array(np.concatenate([[0], lengths.cumsum()]), pa.int32())
        ids = pa.ListArray.from_arrays(offsets, pa.array(random.integers(0, 49152, lengths.sum(), np.int32)))
        Dataset(pa.table({"input_ids": ids, "labels": ids}), fingerprint=path.name).save_to_disk(path)
    return concatenate_datasets([Dataset.load_from_disk(str(path))] * (rows // count))
