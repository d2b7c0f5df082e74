"""A user's program, as a type checker sees it."""

import dataclasses
import inspect
import subprocess
import sys
from pathlib import Path

import pytest

from procfeatures import api, map_with_processor
from procfeatures.options import Options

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


def test_the_overloads_and_options_have_the_keywords_of_the_function():
    keywords = dict(list(inspect.signature(map_with_processor).parameters.items())[2:])
    declared = {name: annotation.__forward_arg__ for name, annotation in api._Keywords.__annotations__.items()}
    assert declared == {name: keyword.annotation for name, keyword in keywords.items()}
    defaults = {field.name: field.default for field in dataclasses.fields(Options) if field.init}
    assert defaults == {name: keyword.default for name, keyword in keywords.items()}
