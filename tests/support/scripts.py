"""Running the example scripts in this process, and the same few steps on a stock preprocessing."""

import importlib
import json
import sys
from pathlib import Path
from typing import NamedTuple

from transformers import Trainer, TrainingArguments

SCRIPTS = Path(__file__).parents[2] / "scripts"
sys.path.insert(0, str(SCRIPTS))
UsageError = importlib.import_module("common").UsageError

STEPS = 3
TRAINING = {
    "max_steps": STEPS,
    "per_device_train_batch_size": 4,
    "per_device_eval_batch_size": 3,
    "learning_rate": 1e-3,
    "logging_steps": 1,
    "save_strategy": "no",
    "disable_tqdm": True,
    "use_cpu": True,
}
# Weights this large make a tiny model's loss depend visibly on its input.
TINY = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
TINY["initializer_range"] = 0.3


class Result(NamedTuple):
    folder: str
    losses: list[float]
    metrics: dict[str, float]


def script(name):
    return importlib.import_module(name)


def flags(model, folder, **options):
    options = (
        {"model_name_or_path": model, "output_dir": folder, "do_train": True, "do_eval": True} | TRAINING | options
    )
    values = {name: value if isinstance(value, list) else [value] for name, value in options.items()}
    return [str(word) for name, words in values.items() for word in (f"--{name}", *words)]


def run(name, model, folder, **options):
    script(name).main(flags(model, folder, **options))
    state, metrics = (
        json.loads(file.read_text()) if file.exists() else {}
        for file in (folder / "trainer_state.json", folder / "eval_results.json")
    )
    scores = {name: value for name, value in metrics.items() if not name.endswith(("time", "second"))}
    return Result(str(folder), _losses(state.get("log_history", [])), scores)


def stock_losses(model, dataset, collator, folder, **options):
    trainer = Trainer(model, TrainingArguments(folder, **TRAINING, **options), collator, dataset)
    trainer.train()
    losses = _losses(trainer.state.log_history)
    assert len(set(losses)) == STEPS
    return losses


def _losses(history):
    return [entry["loss"] for entry in history if "loss" in entry]


def save(folder, *parts):
    for part in parts:
        part.save_pretrained(folder)
    return str(folder)


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path
