"""Tokenizing for a language model: plain text against `Dataset.map`, and conversations against TRL."""

from collections.abc import Callable, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import samples
from accelerate import PartialState
from datasets import Dataset
from harness import OURS, Bench, Goal, check_equal, timed
from jobs import PLAIN, plain_text, sampled_values
from trl import SFTConfig, SFTTrainer

from procfeatures import map_with_processor

TRL = "TRL's `SFTTrainer`"
ONE_CORE = f"{OURS}, `num_proc=1`"


def text(bench: Bench) -> None:
    source = samples.documents(bench.folder, bench.size(20_000, 200))
    ways = {OURS: _ours(), PLAIN: plain_text}
    work = f"Map {source.data.nbytes / 1e6:.0f} MB of text for GPT-2"
    seconds = _race(bench, ways, source, samples.gpt2, sampled_values)
    bench.report(work, seconds, [Goal(PLAIN, OURS, at_least=10, headline=(work, "plain map"))])


def conversations(bench: Bench) -> None:
    rows = bench.size(10_000, 50)
    source = samples.conversations(bench.folder, rows)
    ways = {OURS: _ours(labels="assistant"), ONE_CORE: _ours(labels="assistant", num_proc=1), TRL: _trl}
    seconds = _race(bench, ways, source, samples.smollm, lambda rows: sampled_values(rows.select_columns("input_ids")))
    work = f"Label {rows:,} conversations"
    bench.report(work, seconds, [Goal(TRL, OURS, at_least=2, headline=(work, "TRL"))], rows)


def _race(
    bench: Bench, ways: Mapping[str, Callable], source: Dataset, load: Callable[[], Any], sample: Callable
) -> dict[str, list[float]]:
    values = {}

    def trial(name: str) -> float:
        with bench.scratch() as folder:
            seconds, result = timed(ways[name], source, load(), folder)
            values[name] = sample(result)
        return seconds

    seconds = bench.interleave(ways, trial, rounds=5)
    check_equal(values)
    return seconds


def _ours(**options: Any) -> Callable[[Dataset, Any, Path], Dataset]:
    return lambda source, tokenizer, folder: map_with_processor(source, tokenizer, cache_dir=folder, **options)


def _trl(source: Dataset, tokenizer: Any, folder: Path) -> Dataset:
    """TRL, with a template that marks the answers."""
    tokenizer.chat_template = tokenizer.chat_template.replace(
        "{{'<|im_start|>' + message['role'] + '\n' + message['content'] + '<|im_end|>' + '\n'}}",
        "{{'<|im_start|>' + message['role'] + '\n'}}{% if message['role'] == 'assistant' %}{% generation %}"
        "{{message['content'] + '<|im_end|>'}}{% endgeneration %}{% else %}{{message['content'] + '<|im_end|>'}}"
        "{% endif %}{{'\n'}}",
    )
    return prepare_with_trl(source, tokenizer, folder)


def prepare_with_trl(source: Dataset, tokenizer: Any, folder: Path) -> Dataset:
    """What `SFTTrainer` does to its dataset, with `assistant_only_loss`."""
    PartialState()
    config = SFTConfig(str(folder), assistant_only_loss=True, max_length=None, use_cpu=True, bf16=False)
    trainer: Any = SimpleNamespace(_tokenizer=tokenizer, chat_template=None, completion_only_loss=False)
    source.cleanup_cache_files()  # It stores its results beside the source.
    return SFTTrainer._prepare_dataset(trainer, source, tokenizer, config, False, None, "train")
