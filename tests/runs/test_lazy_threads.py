"""Threads that read one lazy dataset do not see each other's settings."""

import threading
from concurrent.futures import ThreadPoolExecutor

import transformers
from datasets import Dataset

from procfeatures import map_with_processor


def read_in_four_threads(lazy, barriers):
    """Each thread waits at the barrier until all four have changed their processor."""
    barriers.append(threading.Barrier(4, timeout=10))
    with ThreadPoolExecutor(4) as pool:
        return list(pool.map(lazy.__getitem__, range(4)))


def test_a_function_that_changes_an_image_processor(assert_rows, image_dataset):
    barriers = []

    def function(batch, processor):
        processor.image_mean = [batch["label"][0] / 2] * 3
        for barrier in barriers:
            barrier.wait()
        return processor(batch["image"], return_tensors="pt")

    source = image_dataset(4)
    expected = [function(source[row : row + 1], transformers.ViTImageProcessor()) for row in range(4)]
    lazy = map_with_processor(source, transformers.ViTImageProcessor(), function=function, lazy=True)
    assert_rows(read_in_four_threads(lazy, barriers), expected)


def test_a_function_that_changes_a_tokenizer(bert):
    barriers = []

    def function(batch, tokenizer):
        tokenizer.truncation_side = batch["side"][0]
        for barrier in barriers:
            barrier.wait()
        return tokenizer(batch["text"], truncation=True, max_length=4)

    source = Dataset.from_dict({"text": ["one two three four"] * 4, "side": ["left", "right"] * 2})
    lazy = map_with_processor(source, bert, function=function, lazy=True)
    found = [bert.decode(row["input_ids"][1:-1]) for row in read_in_four_threads(lazy, barriers)]
    assert found == ["three four", "one two"] * 2
