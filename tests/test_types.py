"""A user's program, as a type checker sees it."""

import dataclasses
import inspect
import subprocess
import sys
from pathlib import Path

import pytest

from procfeatures import infer_features, map_with_processor
from procfeatures.options import MapKeywords, Options

# mypy reports an `ignore` that silences nothing, so each one below asserts that its line is an error.
PROGRAM = """
    import torch
    from datasets import Dataset, DatasetDict, IterableDataset, IterableDatasetDict
    from transformers import PreTrainedTokenizerBase

    from procfeatures import Collator, infer_features, loader, map_with_processor, with_format

    def train(
        rows: Dataset, splits: DatasetDict, stream: IterableDataset, streams: IterableDatasetDict,
        tokenizer: PreTrainedTokenizerBase,
    ) -> None:
        rows = map_with_processor(rows, tokenizer, on_error="skip", dtypes={"x": torch.float16}, casts={"x": None})
        splits = map_with_processor(splits, tokenizer, function=lambda batch, p: p(batch["text"]))
        stream = map_with_processor(stream, tokenizer, inputs=["a", "b"])
        streams = with_format(map_with_processor(streams, tokenizer))
        reason: str = map_with_processor(rows, tokenizer).skipped[0][1]
        reason = map_with_processor(splits, tokenizer).skipped["train"][0][1]
        loader(rows, batch_size=2, collate_fn=Collator(splits, tokenizer))

        stream = map_with_processor(rows, tokenizer)  # type: ignore[assignment]
        rows = map_with_processor(splits, tokenizer)  # type: ignore[assignment]
        rows = map_with_processor(stream, tokenizer)  # type: ignore[assignment]
        splits = map_with_processor(streams, tokenizer)  # type: ignore[assignment]
        map_with_processor(rows, tokenizer, on_error="skipp")  # type: ignore[call-overload]
        map_with_processor(rows, tokenizer, engine="spark")  # type: ignore[call-overload]
        map_with_processor(rows, tokenizer, lazzy=True)  # type: ignore[call-overload]
        map_with_processor(rows, "bert-base-uncased")  # type: ignore[call-overload]
        infer_features(rows, tokenizer, on_error="skipp")  # type: ignore[arg-type]
"""
# datasets has annotations, but does not declare them.
SETTINGS = """
    [mypy]
    warn_unused_ignores = True
    follow_imports = silent
    [mypy-datasets.*]
    follow_untyped_imports = True
"""


@pytest.mark.slow
@pytest.mark.newest
def test_a_program_is_checked(tmp_path, script):
    settings, program = script(tmp_path, SETTINGS, "mypy.ini"), script(tmp_path, PROGRAM)
    command = [sys.executable, "-m", "mypy", "--config-file", settings, "--cache-dir", ".mypy_cache/program", program]
    done = subprocess.run(command, cwd=Path(__file__).parent.parent, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_typed_keywords_are_the_options():
    assert MapKeywords.__annotations__ == {
        field.name: field.type for field in dataclasses.fields(Options) if field.init
    }


def test_help_shows_the_options_and_others_are_refused():
    assert inspect.signature(map_with_processor).parameters["on_error"].default == "raise"
    with pytest.raises(TypeError, match=r"infer_features\(\) got an unexpected keyword argument 'lazy'"):
        infer_features(None, None, lazy=True)
