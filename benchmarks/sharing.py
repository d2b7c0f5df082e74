"""Packs that share prefixes: an epoch against TRL's packing, the cost of a dense mask, and the cost of packing."""

import time
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import samples
import torch
from datasets import Dataset
from harness import OURS, Bench, Goal, number, table, timed
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, PrinterCallback, Trainer, TrainingArguments
from trl import SFTConfig, SFTTrainer

from procfeatures import Collator, map_with_processor, pack

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TRL = "TRL's `SFTTrainer`, `packing=True`"
PLAIN = f"{OURS}, without sharing"
MAX_LENGTH = 2048
# With a learning rate of 0, every way sees the same weights, so their summed losses must agree.
SETTINGS: dict[str, Any] = {
    "num_train_epochs": 1,
    "per_device_train_batch_size": 1,
    "learning_rate": 0,
    "gradient_checkpointing": False,
    "use_cpu": True,  # An epoch is measured in CPU time.
    "bf16": False,
    "save_strategy": "no",
    "disable_tqdm": True,
}


def epoch(bench: Bench) -> None:
    """Agents' chats, with and without a shared system prompt. Each chat is one row."""
    tokenizer = samples.smollm()
    for title, tools, goal in (
        ("a shared system prompt and tools", bench.size(12, 1), Goal(TRL, OURS, at_least=2)),
        ("nothing shared", 0, Goal(OURS, TRL, at_most=1.05)),
    ):
        source = Dataset.from_dict({"messages": _agent_chats(bench.size(12, 3), tools, turns=2)})
        rows = map_with_processor(source, tokenizer, labels="assistant")
        seconds, figures = _race(bench, rows, tokenizer)
        bench.report(f"An epoch of SmolLM2-135M on {len(rows)} chats with {title}", seconds, [goal], columns=figures)


def epoch_by_turn(bench: Bench) -> None:
    """Such chats with a row for each answer, as under a template that rewrites history."""
    tokenizer = samples.smollm()
    chats = _agent_chats(bench.size(3, 1), bench.size(12, 1), turns=4)
    source = Dataset.from_dict({"messages": [chat[:stop] for chat in chats for stop in range(3, len(chat) + 1, 2)]})
    seconds, figures = _race(bench, map_with_processor(source, tokenizer, labels="completion"), tokenizer)
    title = f"An epoch of SmolLM2-135M on the {len(source)} answers of {len(chats)} chats"
    bench.report(title, seconds, [Goal(TRL, OURS, at_least=2)], columns=figures)


def _race(bench: Bench, rows: Dataset, tokenizer: Any) -> tuple[dict[str, list[float]], dict[str, dict[str, str]]]:
    ways = {OURS: _ours, TRL: _trl}
    losses = {}
    tokens = {}

    def trial(name: str) -> float:
        with bench.scratch() as folder:
            model = AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32")
            trainer: Any = ways[name](model, rows, tokenizer, folder)
            summed = _sum_losses(trainer)
            began = time.process_time()
            trainer.train()
            losses[name] = sum(summed)
            tokens[name] = f"{sum(map(len, trainer.train_dataset['input_ids'])):,}"
            return time.process_time() - began

    seconds = bench.interleave(ways, trial, rounds=1)  # A round takes minutes.
    if not np.isclose(losses[OURS], losses[TRL], rtol=1e-4):
        raise AssertionError(f"The summed losses differ: {losses}")
    return seconds, {"Tokens": tokens, "Summed loss": {name: f"{loss:,.2f}" for name, loss in losses.items()}}


def _ours(model: Any, rows: Dataset, tokenizer: Any, folder: Path) -> Trainer:
    packs = pack(rows, MAX_LENGTH, share_prefixes=True)
    return Trainer(model, TrainingArguments(str(folder), **SETTINGS), Collator(packs, tokenizer, model=model), packs)


def _trl(model: Any, rows: Dataset, tokenizer: Any, folder: Path) -> Trainer:
    lists = Dataset.from_dict(rows.select_columns(["input_ids", "labels"]).to_dict())
    config = SFTConfig(str(folder), packing=True, max_length=MAX_LENGTH, **SETTINGS)
    return SFTTrainer(model, config, train_dataset=lists, processing_class=tokenizer)


def _sum_losses(trainer: Any) -> list[float]:
    """A list that gets each step's loss, summed over its tokens."""
    summed: list[float] = []
    step = trainer.training_step

    def recording(model: Any, batch: dict[str, Any], count: torch.Tensor) -> torch.Tensor:
        loss = step(model, batch, count)
        summed.append(float(loss * count))
        return loss

    trainer.training_step = recording
    trainer.remove_callback(PrinterCallback)
    return summed


def _agent_chats(count: int, tools: int, turns: int) -> list[list[dict[str, str]]]:
    """Without tools, each chat has a short system prompt of its own."""
    random = np.random.default_rng(0)
    words = [
        "order",
        "refund",
        "ticket",
        "account",
        "open",
        "check",
        "the",
        "late",
        "parcel",
        "today",
        "find",
        "number",
    ]

    def text(length: int) -> str:
        return " ".join(random.choice(words, length))

    described = [
        f'{{"name": "tool_{n}", "description": "{text(45)}", "parameters": "{text(25)}"}}' for n in range(tools)
    ]
    chats = []
    for _ in range(count):
        messages = [{"role": "system", "content": "\n".join(described) if tools else text(30)}]
        for role in ("user", "assistant") * turns:
            messages.append({"role": role, "content": text(int(random.integers(20, 80)))})
        chats.append(messages)
    return chats


def dense_masks(bench: Bench) -> None:
    """A layer's time for each token of a masked pack, relative to unpacked rows of 1,024 tokens without a mask."""
    model = AutoModel.from_config(AutoConfig.from_pretrained(MODEL, num_hidden_layers=1), dtype="float32")

    def seconds(length: int, is_masked: bool) -> float:
        states = torch.randn(1, length, model.config.hidden_size, requires_grad=True)
        mask = torch.ones(1, 1, length, length, dtype=torch.bool).tril() if is_masked else None
        began = time.process_time()
        model(inputs_embeds=states, attention_mask=mask, use_cache=False).last_hidden_state.sum().backward()
        return (time.process_time() - began) / length

    lengths = [1024, 2048] if bench.quick else [1024, 2048, 4096, 8192, 16384]
    rows = min(seconds(1024, False) for _ in range(4))
    ratios = [min(seconds(length, True) for _ in range(2)) / rows for length in lengths]
    lines = ([f"{length:,}", number(ratio)] for length, ratio in zip(lengths, ratios, strict=True))
    table(["Tokens in a pack", "Relative time for each token"], lines)


def packing(bench: Bench) -> None:
    for shared, median in ((1000, 300), (20, 20), (0, 300)):
        count = bench.size(20_000_000 // (shared + median), 500)
        seconds, fills = _time_packing(bench, partial(_made_up_rows, count, shared, median))
        title = f"Pack {count:,} rows of about {median} tokens, after {shared:,} shared ones"
        bench.report(title, seconds, [Goal(OURS, PLAIN, at_most=5)], columns={"Full": fills})


def _time_packing(bench: Bench, make_rows: Any) -> tuple[dict[str, list[float]], dict[str, str]]:
    fills = {}
    seeds = iter(range(1000))

    def trial(name: str) -> float:
        rows = make_rows(next(seeds))  # New rows, so that no packs are cached.
        seconds, packs = timed(partial(pack, rows, 4096, share_prefixes=name == OURS))
        stored = sum(len(chunk.flatten()) for chunk in packs.data.column("input_ids").chunks)
        fills[name] = f"{stored / len(packs) / 4096:.1%}"
        return seconds

    return bench.interleave([PLAIN, OURS], trial, rounds=3), fills


def _made_up_rows(count: int, shared: int, median: int, seed: int) -> Dataset:
    """Rows with log-normal lengths after one prefix. Their second halves carry loss."""
    random = np.random.default_rng(seed)
    own = np.clip(random.lognormal(np.log(median), 0.8, count).astype(np.int32), 2, 2048)
    offsets = np.concatenate([[0], (own + shared).cumsum()]).astype(np.int32)
    places = np.arange(offsets[-1]) - np.repeat(offsets[:-1], own + shared)
    ids = np.where(places < shared, places, random.integers(0, 49152, len(places))).astype(np.int32)
    labels = np.where(places < np.repeat(shared + own // 2, own + shared), -100, ids).astype(np.int32)
    columns = {"input_ids": ids, "labels": labels}
    return Dataset(pa.table({name: pa.ListArray.from_arrays(offsets, values) for name, values in columns.items()}))
