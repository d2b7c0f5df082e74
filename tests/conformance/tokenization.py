"""Runs BPE, WordPiece and Unigram tokenizers in every kind of run, against the user's own object.

    make conformance-tokenization                all tokenizers
    make conformance-tokenization ARGS="t5 xlm"  those whose names contain these

The texts are the edge cases that we test gigatoken on, and paragraphs from the docstrings of NumPy, whose underlined
headings make a Unigram model break ties. It exits with 1 if any row differs.
"""

import ast
import collections
import multiprocessing
import random
import sys
import tempfile
from pathlib import Path

import datasets
import numpy as np
import torch
import transformers

from procfeatures import map_with_processor
from procfeatures.fastpath.edge_case_texts import edge_case_texts

TOKENIZERS = {
    "openai-community/gpt2": "BPE",
    "FacebookAI/roberta-base": "BPE",
    "google-bert/bert-base-uncased": "WordPiece",
    "google-bert/bert-base-cased": "WordPiece",
    "google-t5/t5-small": "Unigram",
    "FacebookAI/xlm-roberta-base": "Unigram",
}
PARAGRAPHS = 2000


def real_texts():
    paragraphs = set()
    for path in sorted(Path(np.__file__).parent.glob("lib/*.py")):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, (ast.FunctionDef, ast.ClassDef)):
                paragraphs.update((ast.get_docstring(node) or "").split("\n\n"))
    return random.Random(0).sample(sorted(paragraphs), PARAGRAPHS)


def as_lists(row):
    return {name: value.tolist() for name, value in row.items()}


def in_a_spawned_loader(*processed):
    """The rows of each dataset. One worker reads them all, because it takes seconds to start."""
    loader = torch.utils.data.DataLoader(
        InTurn(processed), batch_size=None, collate_fn=list, num_workers=1, multiprocessing_context="spawn"
    )
    return list(loader)


class InTurn(torch.utils.data.IterableDataset):
    def __init__(self, processed):
        self.processed = processed

    def __iter__(self):
        return (list(map(as_lists, each)) for each in self.processed)


def runs(tokenizer, texts, folder):
    """The name and the rows of each kind of run."""
    source = datasets.Dataset.from_dict({"text": texts})
    lazy = map_with_processor(source, tokenizer, lazy=True)
    stream = map_with_processor(source.to_iterable_dataset(), tokenizer)
    held = map_with_processor(source, tokenizer, function=lambda batch, _: tokenizer(batch["text"]), lazy=True)
    given = map_with_processor(source, tokenizer, function=lambda batch, own: own(batch["text"]), cache_dir=folder)
    yield "stored", map(as_lists, map_with_processor(source, tokenizer, cache_dir=folder / "stored"))
    yield "function", map(as_lists, given)
    yield "lazy", map(as_lists, lazy)
    yield "streamed", map(as_lists, stream)
    yield "spawned", map(as_lists, map_with_processor(source, tokenizer, cache_dir=folder / "spawned", num_proc=2))
    names = "lazy in a spawned loader", "streamed in a spawned loader", "held by a function in a spawned loader"
    yield from zip(names, in_a_spawned_loader(lazy, stream, held), strict=True)


def check(name, real):
    """For each kind of run, how many rows differ and how many there are."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    assert type(tokenizer.backend_tokenizer.model).__name__ == TOKENIZERS[name]
    texts = [*edge_case_texts(tokenizer.get_added_vocab()), *real]
    expected = [dict(tokenizer(text)) for text in texts]
    with tempfile.TemporaryDirectory() as folder:
        for run, rows in runs(tokenizer, texts, Path(folder)):
            yield run, sum(row != own for row, own in zip(rows, expected, strict=True)), len(texts)


def main(patterns):
    multiprocessing.set_start_method("spawn")
    transformers.logging.set_verbosity_error()
    datasets.disable_progress_bars()
    real = real_texts()
    counts = collections.Counter()
    for name, kind in TOKENIZERS.items():
        if not patterns or any(pattern in name for pattern in patterns):
            for run, wrong, rows in check(name, real):
                counts["WRONG" if wrong else "equal"] += 1
                print(name, kind, run, f"{wrong} of {rows} rows differ", sep="\t", flush=True)
    print(f"runs: {dict(counts)}")
    return "WRONG" in counts


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
