"""Ranks that split a stream get each row once between them, or are refused."""

from functools import partial

import numpy as np
import pytest
from datasets import Dataset, interleave_datasets
from datasets.distributed import split_dataset_by_node
from torch.utils.data import DataLoader

from procfeatures import ProcFeaturesError, map_with_processor, with_format

pytestmark = pytest.mark.slow

ROWS = list(range(80))
REFUSED = r"without a seed.*shuffle\(seed=42\)"


def source(shards, rows=ROWS):
    return Dataset.from_dict({"text": ["a"] * len(rows), "row": rows}).to_iterable_dataset(shards)


def rows_of(make):
    """Each of two ranks makes its own stream, as it does in its own process."""
    return sorted(int(row["row"]) for rank in range(2) for row in make(rank))


@pytest.mark.parametrize("shards", [1, 8])
@pytest.mark.parametrize(
    "steps",
    [
        "shuffle map split",
        "shuffle split map",
        "map shuffle split",
        "map split shuffle",
        "split shuffle map",
        "split map shuffle",
        "map stock shuffle split",
        "shuffle format split",
    ],
)
def test_split_by_node_needs_a_seed(bert, steps, shards):
    def make(rank, seed):
        actions = {
            "shuffle": lambda s: s.shuffle(seed=seed),
            "map": lambda s: map_with_processor(s, bert),
            "format": with_format,
            "stock": lambda s: s.map(lambda row: row),
            "split": lambda s: split_dataset_by_node(s, rank, 2),
        }
        stream = source(shards)
        for step in steps.split():
            stream = actions[step](stream)
        return stream

    assert rows_of(partial(make, seed=0)) == ROWS
    with pytest.raises(ProcFeaturesError, match=REFUSED):
        make(0, seed=None)


def interleaved(shards):
    halves = [source(shards, ROWS[:40]), source(shards, ROWS[40:])]
    return interleave_datasets(halves, [0.5, 0.5], stopping_strategy="all_exhausted_without_replacement")


@pytest.mark.parametrize("make", [lambda: interleaved(1), lambda: source(1).skip(0).shuffle()])
def test_a_split_by_rows_needs_a_seed_for_any_random_order(make):
    with pytest.raises(ProcFeaturesError, match=REFUSED):
        split_dataset_by_node(with_format(make()), 0, 2)


@pytest.mark.parametrize(
    "make",
    [
        lambda rank: with_format(source(8)).shard(2, rank).shuffle(),
        lambda rank: with_format(source(8).shard(2, rank).shuffle()),
        lambda rank: split_dataset_by_node(with_format(source(8).shard(2, rank)).shuffle(), 0, 1),
        lambda rank: split_dataset_by_node(with_format(source(8)).skip(0).shuffle(), rank, 2),
        lambda rank: split_dataset_by_node(with_format(interleaved(8)), rank, 2),
        lambda rank: split_dataset_by_node(with_format(source(8)).shuffle(seed=2**64), rank, 2),
        lambda rank: split_dataset_by_node(with_format(source(1)).shuffle(generator=np.random.default_rng(0)), rank, 2),
    ],
)
def test_what_loses_no_row_is_allowed(make, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert rows_of(make) == ROWS


def test_one_process_needs_no_seed():
    stream = with_format(source(8)).shuffle()
    assert rows_of(partial(stream.shard, 2)) == ROWS
    assert sorted(int(row["row"]) for row in DataLoader(stream, None, num_workers=2)) == ROWS


@pytest.mark.newest
@pytest.mark.parametrize("shards", [1, 8])
def test_accelerate_needs_a_seed_where_each_rank_reads_its_own_batches(monkeypatch, shards):
    from accelerate.data_loader import prepare_data_loader

    def make(rank, seed):
        batches = DataLoader(with_format(source(shards)).shuffle(seed=seed), 1)
        return prepare_data_loader(batches, num_processes=2, process_index=rank, dispatch_batches=False)

    assert rows_of(partial(make, seed=0)) == ROWS
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(ProcFeaturesError, match=REFUSED):
        next(iter(make(0, seed=None)))


def test_shard_needs_a_seed_with_several_ranks(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    stream = with_format(source(8)).shuffle()
    assert len(list(stream)) == 80  # Trainer's default, in which the first rank reads for all.
    with pytest.raises(ProcFeaturesError, match=REFUSED):
        stream.shard(2, 0)
