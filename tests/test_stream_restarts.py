"""A stream that cannot start over is refused by everything that would look at its first rows."""

import os
import queue
import random
import subprocess
import sys
from collections import deque
from functools import partial

import numpy as np
import pytest
import torch
from datasets import Features, IterableDataset, List, Value, concatenate_datasets
from torch.utils.data import DataLoader

from procfeatures import (
    Collator,
    ProcFeaturesError,
    check,
    infer_features,
    loader,
    map_with_processor,
    pack,
    show,
    with_format,
)

pytestmark = pytest.mark.slow

FEATURES = Features({"text": Value("string"), "input_ids": List(Value("int32"))})
REFUSED = "must be able to start over.*Dataset.from_generator"
COUNT = 600
# datasets pickles a generator's closure to name it. What cannot be pickled is kept here.
SOURCES = {}


def row(number):
    return {"text": f"row {number}", "input_ids": [1000 + int(number)] * 2}


def from_iterator(count=COUNT, make=row):
    numbers = iter(range(count))
    return lambda: (make(number) for number in numbers)


def piped():
    for line in SOURCES["process"].stdout:
        yield row(line)


def queued():
    while (number := SOURCES["queue"].get()) is not None:
        yield row(number)


def from_path(path):
    with open(path) as lines:
        yield from map(row, lines)


class Reader:
    def __init__(self):
        self.numbers = iter(range(COUNT))

    def read(self):
        return next(self.numbers, None)

    def __call__(self):
        yield from map(row, iter(self.read, None))


def popping():
    numbers = deque(range(COUNT))

    def generate():
        while numbers:
            yield row(numbers.popleft())

    return generate


@pytest.mark.parametrize(
    "make",
    [
        from_iterator,
        partial(from_iterator, 1),
        partial(from_iterator, 20),
        partial(from_iterator, make=lambda _: row(0)),
        partial(from_iterator, make=lambda number: row(number % 2)),
        Reader,
        lambda: Reader().__call__,
        popping,
    ],
)
def test_a_generator_that_goes_on_where_it_left_off(bert, make):
    with pytest.raises(ProcFeaturesError, match=REFUSED):
        map_with_processor(IterableDataset.from_generator(make()), bert, inputs="text", prefix="new_")


def test_a_generator_over_such_a_stream(bert):
    inner = IterableDataset.from_generator(from_iterator())
    with pytest.raises(ProcFeaturesError, match=REFUSED):
        map_with_processor(IterableDataset.from_generator(lambda: iter(inner)), bert, prefix="new_")


class Cursor:
    """Nothing that it holds shows that it goes on where it left off."""

    position = 0

    def __call__(self):
        while self.position < 1000:
            self.position += 1
            yield row(self.position)


@pytest.mark.parametrize("workers", [0, 1])
def test_what_cannot_be_known_at_first_is_refused_at_the_end_of_the_pass(bert, workers):
    stream = map_with_processor(IterableDataset.from_generator(Cursor()), bert, prefix="new_")
    with pytest.raises(ProcFeaturesError, match=REFUSED):
        list(DataLoader(stream, None, num_workers=workers))


def test_a_pipe(bert, monkeypatch):
    command = [sys.executable, "-c", f"for number in range({COUNT}): print(number)"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        monkeypatch.setitem(SOURCES, "process", process)
        with pytest.raises(ProcFeaturesError, match=REFUSED):
            map_with_processor(IterableDataset.from_generator(piped), bert, prefix="new_")


@pytest.mark.parametrize("count", [3, 17, COUNT])
def test_a_queue(bert, monkeypatch, count):
    monkeypatch.setitem(SOURCES, "queue", queue.Queue())
    for number in [*range(count), None]:
        SOURCES["queue"].put(number)
    with pytest.raises(ProcFeaturesError, match=REFUSED):
        map_with_processor(IterableDataset.from_generator(queued), bert, prefix="new_")


def test_a_named_pipe(bert, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    stream = IterableDataset.from_generator(from_path, gen_kwargs={"path": str(tmp_path / "pipe")})
    with pytest.raises(ProcFeaturesError, match=REFUSED):
        map_with_processor(stream, bert)


@pytest.mark.parametrize("features", [None, FEATURES])
@pytest.mark.parametrize(
    "look",
    [
        partial(map_with_processor, inputs="text", prefix="new_"),
        partial(infer_features, inputs="text", prefix="new_"),
        lambda s, p: map_with_processor(s.shuffle(seed=0).skip(1), p, prefix="new_"),
        lambda s, p: map_with_processor(concatenate_datasets([s, s]), p, prefix="new_"),
        lambda s, p: Collator(with_format(s), p),
        lambda s, p: Collator(pack(s, 8), p),
        partial(loader, batch_size=2),
        show,
    ],
)
def test_whatever_looks_at_the_first_rows_refuses(bert, look, features):
    with pytest.raises(ProcFeaturesError, match=REFUSED):
        look(IterableDataset.from_generator(from_iterator(5000), features), bert)


def test_check_lists_it_as_a_problem(bert):
    (problem,) = check(IterableDataset.from_generator(from_iterator(5000), FEATURES), bert).problems
    assert "must be able to start over" in problem


def test_with_declared_features_some_calls_read_nothing_ahead():
    assert len(list(with_format(IterableDataset.from_generator(from_iterator(), FEATURES)))) == COUNT
    assert len(list(pack(IterableDataset.from_generator(from_iterator(), FEATURES), 2))) == COUNT


OWN = np.random.default_rng()


def rewinding():
    SOURCES["file"].seek(0)
    yield from map(row, OWN.permutation(SOURCES["file"].read().split()).astype(int))


def unused_input(path=None):
    yield from map(row, range(SOURCES["count"]) if path is None else SOURCES["file"])


@pytest.mark.parametrize("count", [1, 40])
@pytest.mark.parametrize(
    "generate",
    [
        lambda: (row(random.randrange(1000)) for _ in range(SOURCES["count"])),
        lambda: (row(number) for number in torch.randperm(SOURCES["count"]).tolist()),
        lambda: (row(OWN.integers(1000)) for _ in range(SOURCES["count"])),
        lambda: map(row, np.random.default_rng().permutation(SOURCES["count"])),
        lambda: [row(0)] * SOURCES["count"],
        rewinding,
        unused_input,
    ],
)
def test_generators_that_start_over_give_all_their_rows(bert, monkeypatch, tmp_path, generate, count):
    (tmp_path / "numbers").write_text("\n".join(map(str, range(count))))
    with open(tmp_path / "numbers") as file:
        monkeypatch.setitem(SOURCES, "count", count)
        if generate in (rewinding, unused_input):
            monkeypatch.setitem(SOURCES, "file", file)
        stream = map_with_processor(IterableDataset.from_generator(generate), bert, inputs="text", prefix="new_")
        assert [len(list(stream)), len(list(stream))] == [count, count]


def test_a_doubt_is_logged_once(bert, caplog):
    def seeded():
        yield from (row(random.randrange(1000)) for _ in range(40))

    def unseeded():
        yield from map(row, np.random.default_rng().permutation(40))

    for generate in (seeded, unseeded):
        Collator(map_with_processor(IterableDataset.from_generator(generate), bert, inputs="text", prefix="new_"), bert)
    assert [record.args[0] for record in caplog.records if "other rows" in record.msg] == ["unseeded"]


def test_a_random_generator_works_in_a_worker(bert):
    source = IterableDataset.from_generator(lambda: map(row, np.random.default_rng().permutation(40)))
    rows = DataLoader(map_with_processor(source, bert, prefix="new_"), None, num_workers=1)
    assert sorted(int(each["input_ids"][0]) for each in rows) == list(range(1000, 1040))
