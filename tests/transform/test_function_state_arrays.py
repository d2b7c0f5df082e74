"""The check of a function's state works beside large and shared arrays, and leaves their values alone."""

import ctypes
import functools
import itertools
import pickle
import tempfile
import tracemalloc
from collections import Counter

import numpy as np
import pytest
import torch
from datasets import Dataset
from support.stateful_functions import (
    NAMES,
    WAYS,
    by_a_counter,
    by_a_running_maximum,
    by_setdefault,
    error_in_epoch,
    for_each_name,
    mapped,
    numbers,
    values,
)

from procfeatures import ProcFeaturesError

pytestmark = pytest.mark.slow


def mapped_zeros(length):
    with tempfile.TemporaryFile() as file:
        return np.memmap(file, np.int64, "w+", shape=length)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("zeros", [np.zeros, torch.zeros, mapped_zeros])
@pytest.mark.parametrize(("size", "length"), [(1, 8), (5, 8), (5, 500_000)])
def test_a_cache_whose_values_are_in_an_array(way, zeros, size, length):
    slots, cache = {}, zeros(length)

    def cached(number):
        if number not in slots:
            slots[number] = len(slots) if len(slots) < 8 else slots.pop(next(iter(slots)))
            cache[slots[number]] = number
        return int(cache[slots[number]])

    given = np.random.default_rng(0).integers(1, 13, 600).tolist()
    source = Dataset.from_dict({"row": given})
    assert values(way, source, lambda batch, _: {"x": list(map(cached, batch["row"]))}, size) == given


LARGE = [np.zeros, torch.zeros, lambda size: torch.zeros(size).numpy(), lambda size: torch.zeros(size).share_memory_()]


@pytest.mark.parametrize("zeros", LARGE)
@pytest.mark.parametrize("make", [by_setdefault, by_a_counter, by_a_running_maximum])
def test_rare_state_is_found_beside_a_large_table(zeros, make):
    table, number = zeros(20_000_000), make(["cat"])
    lazy = mapped("lazy", NAMES, for_each_name(lambda name: number(name) + float(table[0])))
    assert "remembers earlier batches" in error_in_epoch(lazy, workers=2)


@pytest.mark.parametrize("zeros", [np.zeros, torch.zeros])
def test_rare_state_is_found_in_a_function_that_fills_a_large_array(zeros):
    counts, number = zeros(20_000_000), by_setdefault(["cat"])

    def counted(name):
        counts[number(name)] += 1
        return number(name)

    with pytest.raises(ProcFeaturesError, match="Row 71: The function remembers"):
        list(mapped("lazy", NAMES, for_each_name(counted)))


@pytest.mark.parametrize("loaded", [lambda table: table, lambda table: pickle.loads(pickle.dumps(table))])
def test_a_large_table_that_is_only_read_is_not_copied(loaded):
    table, squares = loaded(np.zeros((1000, 5000))), {}

    def function(batch, _):
        (row,) = batch["row"]
        return {"x": [squares.setdefault(row, row**2) + int(table[row, 0])]}

    tracemalloc.start()
    found = values("lazy", numbers(), function, 1)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert found == [row**2 for row in range(100)] and peak < table.nbytes / 2


def test_the_check_does_not_undo_what_another_process_writes_to_shared_memory():
    shared, calls, finished = torch.zeros(1).share_memory_(), Counter(), itertools.count(1)
    # The check cannot see this way to the memory, just as it cannot see another process.
    write = functools.partial(ctypes.memset, shared.data_ptr())

    def function(batch, _):
        calls["all"] += 1
        if calls["all"] > 1_000_000:
            write(next(finished), 1)
        return {"x": batch["row"], "y": shared * 0}

    assert values("lazy", numbers(3), function, 1) == [0, 1, 2] and shared.item() != 0


@pytest.mark.parametrize("way", WAYS)
def test_a_cache_that_is_all_in_shared_memory_may_be_counted(way):
    cache, calls = torch.zeros(100, dtype=torch.int64).share_memory_(), Counter()

    def function(batch, _):
        (row,) = batch["row"]
        calls["all"] += 1
        if not cache[row]:
            cache[row] = row + 1
        return {"x": [int(cache[row])]}

    assert values(way, numbers(), function, 1) == list(range(1, 101))


def test_a_cache_that_is_still_empty_is_not_copied():
    cache, calls = np.zeros((1000, 5000)), Counter()

    def function(batch, _):
        calls["all"] += 1
        cache[batch["row"]] = 1
        return {"x": batch["row"]}

    tracemalloc.start()
    values("lazy", numbers(20), function, 1)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < cache.nbytes / 2 and cache.sum() == 20 * 5000


def test_a_copy_of_a_mapped_array_and_a_view_of_it():
    table, calls = mapped_zeros(100).astype(np.float32), Counter()
    grid = table.reshape(10, 10)
    function = for_each_name(lambda name: calls.update([name]) or int(grid[0, 0] + table[0]))
    assert values("lazy", NAMES, function, 4) == [0] * 200
