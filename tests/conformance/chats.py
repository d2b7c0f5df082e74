"""Conversations, and what a processed row teaches."""

from pathlib import Path

import torch
from datasets import Dataset, load_dataset

from conformance import templates

END = "<|im_end|>"


def chat(*texts):
    return [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]


def one(**columns):
    """A dataset of one row."""
    return Dataset.from_dict({name: [value] for name, value in columns.items()})


def sample_file(name):
    return load_dataset("json", data_files=str(Path(__file__).parents[1] / "chat" / "files" / name), split="train")


def learnt(row, processor, prefix=""):
    """The stretches of a row that carry loss."""
    ids, labels = row[f"{prefix}input_ids"], row[f"{prefix}labels"]
    carries = labels != -100
    assert torch.equal(labels[carries], ids[carries])
    return [text for text, flag in templates.stretches(processor, ids.tolist(), carries.tolist()) if flag]
