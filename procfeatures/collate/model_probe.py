"""Trials: finding out what a model does by running it on a few made-up tokens."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch

from procfeatures.collate.model_info import ModelInfo
from procfeatures.collate.model_runner import Runner
from procfeatures.collate.packed_attention import BOUNDS, as_documents, with_axes
from procfeatures.collate.special_tokens import SpecialTokens
from procfeatures.collate.tiny_copy import windows_of
from procfeatures.collate.tree_attention import tree_arguments
from procfeatures.errors import ProcFeaturesError, cause

#: What a model needs so that rows from a left-padding tokenizer give the same outputs in a batch as alone.
LeftPadding = Literal["nothing", "positions", "the right side"]

_TOKENS = 6
_PADS = 5
_WINDOW = 8  # A branch then sees a part of the prefix.
# When only another document changes, a sound model's outputs change by 0, or by about 1e-7 if it has experts. Those of
# models that mix documents changed by at least 6e-4.
LEAK = 1e-5


@dataclass(frozen=True)
class PaddingTrial:
    needs: LeftPadding
    #: Whether the model reads the tokens that its mask hides on the left, as RWKV does.
    reads_padding: bool = False


@dataclass(frozen=True)
class DocumentsTrial:
    #: Why the model must not be given rows of several documents. It completes a sentence that starts with its name.
    fault: str | None = None
    #: Whether the model keeps documents apart only if it is given their bounds.
    needs_bounds: bool = False
    #: What could not be tried.
    note: str | None = None


def try_left_padding(runner: Runner, special_tokens: SpecialTokens) -> PaddingTrial:
    ids, others = (_made_up_ids(runner, special_tokens, seed) for seed in range(2))
    pads = np.full((1, _PADS), 0 if special_tokens.pad is None else special_tokens.pad)
    real = np.hstack([np.zeros_like(pads), np.ones_like(ids)])
    left = {"input_ids": np.hstack([pads, ids]), "attention_mask": real}
    ways: dict[LeftPadding, dict[str, np.ndarray]] = {"nothing": left}
    if runner.info.takes("position_ids"):
        ways["positions"] = {**left, "position_ids": np.maximum(real.cumsum(1) - 1, 0)}
    ways["the right side"] = {"input_ids": np.hstack([ids, pads]), "attention_mask": real[:, ::-1].copy()}
    try:
        with runner.evaluating():
            alone = _scores(runner, {"input_ids": ids})
            found = {way: _scores(runner, batch) for way, batch in ways.items()}
            refilled = _scores(runner, {**left, "input_ids": np.hstack([others[:, :_PADS], ids])})
    except Exception:  # The model needs more than tokens. Nearly every model accepts right padding.
        return PaddingTrial("the right side")
    errors = {way: relative_error(scores, alone, at_end=way != "the right side") for way, scores in found.items()}
    enough = max(1e-5, 2 * min(errors.values()))
    needs: LeftPadding = next((way for way, error in errors.items() if error <= enough), "the right side")
    reads_padding = relative_error(refilled, found["nothing"][:, -1:]) > runner.tolerance
    return PaddingTrial(needs, reads_padding and needs == "the right side")


def try_documents(runner: Runner, special_tokens: SpecialTokens, one_row: bool) -> DocumentsTrial:
    """Whether the model keeps the documents of a pack apart, in a batch of several packs unless `one_row`."""
    if runner.info.has_virtual_tokens:
        return DocumentsTrial("has PEFT's virtual tokens before each row, so it does not keep them apart")
    packs = _Packs(runner, [_made_up_ids(runner, special_tokens, seed) for seed in range(3)])
    with runner.evaluating():
        try:
            alone = _scores(runner, {"input_ids": packs.second})
        except Exception as error:
            return DocumentsTrial(f"could not be tried on such a row ({cause(error)})")
        leak = packs.leak(alone, rows=1)
        if not one_row and leak <= runner.tolerance:
            try:
                leak = max(leak, packs.leak(alone, rows=2, raises=True))
            except Exception as error:
                return DocumentsTrial(f"takes only one such row at a time, as with padding_free=True ({cause(error)})")
        needs_bounds = leak <= runner.tolerance and packs.leak(alone, rows=1, bounds=False) > max(LEAK, 4 * leak)
    if leak <= LEAK:
        return DocumentsTrial(None, needs_bounds, runner.note)
    if leak <= runner.tolerance and runner.rounds_unevenly and runner.copy_reason is None:
        try:
            exact = runner.of_tiny_copy("its rounding is too coarse to judge it by")
        except ProcFeaturesError as error:
            return DocumentsTrial(f"could not be tried, because {error}")
        return try_documents(exact, special_tokens, one_row)
    return DocumentsTrial("was tried on such a row, and does not keep them apart", note=runner.note)


def try_trees(runner: Runner, special_tokens: SpecialTokens) -> DocumentsTrial:
    """Whether the model gives each branch of a prefix tree the outputs that its row has alone."""
    info = runner.info
    if info.has_virtual_tokens:
        return DocumentsTrial("has PEFT's virtual tokens before each row, which the mask does not cover")
    # Flex attention would have to be compiled for the trial's shapes.
    is_flex = info.attention == "flex_attention"
    runners = [] if is_flex or runner.copy_reason else [runner]
    # Only a copy in float32 shows small errors, and its windows can be made shorter than the trial's rows.
    if (
        not runners
        or info.dtype != torch.float32
        or runner.rounds_unevenly
        or windows_of(info.config.get_text_config())
    ):
        try:
            runners.append(runner.of_tiny_copy(runner.copy_reason or "only a copy can show all errors", _WINDOW))
        except ProcFeaturesError as error:
            return DocumentsTrial(f"could not be tried, because {error}")
    for each in runners:
        if fault := _tree_fault(each, special_tokens):
            return DocumentsTrial(fault, note=runner.note)
    return DocumentsTrial(note=runner.note)


def _tree_fault(runner: Runner, special_tokens: SpecialTokens) -> str | None:
    """Run two packs in which a prefix is followed by two branches, and only the first branch differs."""
    prefix, last, *firsts = (_made_up_ids(runner, special_tokens, seed) for seed in range(4))
    length = last.shape[1]
    ids = np.vstack([np.hstack([prefix, first, last]) for first in firsts])
    positions = np.tile(np.r_[: 2 * length, length : 2 * length], (2, 1))
    info = ModelInfo.of(runner.model)
    try:
        with runner.evaluating():
            alone = _scores(runner, {"input_ids": np.hstack([prefix, last])})[:, length:]
            batch = {"position_ids": positions, **with_axes(positions, info), **tree_arguments(positions, info)}
            batch |= {"labels": ids} if info.takes("labels") else {}  # Some losses read the mask too.
            one, other = (_scores(runner, {**batch, "input_ids": each.copy()}) for each in (ids, ids[::-1]))
    except Exception as error:
        return f"fails on such a pack ({cause(error)})"
    allowed = runner.tolerance if runner.rounds_unevenly else LEAK
    if relative_error(one, alone) <= runner.tolerance and relative_error(one, other[:, -length:]) <= allowed:
        return None
    return "was tried on such a pack, and gives other outputs than for the rows alone"


class _Packs:
    """Packs of one shape that end in the same document, and differ in the one before it."""

    def __init__(self, runner: Runner, documents: list[np.ndarray]) -> None:
        self.runner = runner
        *firsts, self.second = documents
        self.ids = np.vstack([np.hstack([first, self.second]) for first in firsts])
        self.positions = np.tile(np.arange(self.second.shape[1]), (2, 2))

    def leak(self, alone: torch.Tensor, rows: int, bounds: bool = True, raises: bool = False) -> float:
        """How much the first document changes the second's outputs. Infinite if they are far from those `alone`.

        Batches of one shape are rounded alike, so this shows far smaller leaks than a comparison with `alone` could.
        """
        positions = self.positions[:rows]
        arguments = {"position_ids": positions, **as_documents(positions, self.runner.info)}
        arguments = {name: value for name, value in arguments.items() if bounds or name not in BOUNDS}
        try:
            one, other = (
                _scores(self.runner, {**arguments, "input_ids": ids[:rows].copy()})
                for ids in (self.ids, self.ids[::-1])
            )
        except Exception:
            if raises:
                raise
            return np.inf  # The model takes no positions, for example.
        if one.shape[1:2] != positions.shape[1:] or not relative_error(one, alone) <= self.runner.tolerance:
            return np.inf
        return relative_error(one, other[:, -alone.shape[1] :])


def _made_up_ids(runner: Runner, special_tokens: SpecialTokens, seed: int) -> np.ndarray:
    """One row of ordinary tokens, between the special ones that the tokenizer would add."""
    size = min(1000, getattr(runner.info.config.get_text_config(), "vocab_size", 1000))
    ordinary = np.setdiff1d(np.arange(size // 2, size), list(special_tokens.specials))
    before, after = special_tokens.affixes
    return np.array([[*before, *np.random.default_rng(seed).choice(ordinary, _TOKENS), *after]])


def _scores(runner: Runner, batch: Mapping[str, object]) -> torch.Tensor:
    if runner.info.config.is_encoder_decoder and runner.info.task == "text":
        batch = {**batch, "decoder_input_ids": np.zeros((1, 1), np.int64)}
    return runner(batch).scores


def relative_error(found: torch.Tensor, expected: torch.Tensor, at_end: bool = True) -> float:
    """The relative difference between `expected` and the same tokens at one end of `found`."""
    length = expected.shape[1]
    found = found[:, -length:] if at_end else found[:, :length]
    return float((found - expected).abs().max() / expected.abs().max())
