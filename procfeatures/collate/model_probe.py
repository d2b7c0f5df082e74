"""Finding out what a model does by running it on a few made-up tokens."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Literal

import numpy as np
import torch

from procfeatures.collate.model_info import Model, ModelInfo
from procfeatures.collate.packed_attention import as_documents
from procfeatures.collate.special_tokens import SpecialTokens
from procfeatures.compat.global_state import keep_random_state

#: What a model needs so that rows from a left-padding tokenizer give the same outputs in a batch as alone.
LeftPadding = Literal["nothing", "positions", "the right side"]

_TOKENS = 6
_PADS = 5


@contextmanager
def evaluating(model: torch.nn.Module) -> Iterator[None]:
    """Run a model without dropout or gradients, and leave it as it was."""
    # A forward pass may write to a module, to its buffers and hooks, or to the configuration.
    owners = [*model.modules(), *(module.config for module in model.modules() if hasattr(module, "config"))]
    tables = [vars(owner) for owner in owners if hasattr(owner, "__dict__")]
    tables += [value for table in tables for value in table.values() if isinstance(value, dict)]
    saved = [(table, dict(table)) for table in tables]
    devices = {parameter.device.index for parameter in model.parameters() if parameter.is_cuda}
    try:
        model.eval()
        with keep_random_state(), torch.random.fork_rng(devices), torch.no_grad(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        for table, before in saved:
            if table.keys() != before.keys() or any(table[name] is not before[name] for name in before):
                table.clear()
                table.update(before)


def run(model: Model, batch: Mapping[str, object]) -> Mapping[str, object]:
    """The model's outputs for a batch, which is first moved to its device and dtype."""
    return model(**{name: _to_model_device(value, model) for name, value in batch.items()}, return_dict=True)


def scores(outputs: Mapping[str, object]) -> torch.Tensor:
    """The logits of a model's outputs, or its hidden states if it has no head."""
    tensors = (value for name, value in outputs.items() if "loss" not in name and isinstance(value, torch.Tensor))
    return next(tensor for tensor in tensors if tensor.is_floating_point() and tensor.ndim).float().cpu()


def rounding_tolerance(model: Model) -> float:
    """The relative error that rounding alone may cause in the model's outputs."""
    if model.device.type != "cpu":
        return max(1e-2, 8 * torch.finfo(model.dtype).eps)  # A GPU may multiply float32 in less precision.
    return max(1e-4, 8 * torch.finfo(model.dtype).eps)


def left_padding_needs(model: Model, special_tokens: SpecialTokens) -> LeftPadding:
    ids = _made_up_ids(special_tokens, model, 0)
    pads = np.full((1, _PADS), 0 if special_tokens.pad is None else special_tokens.pad)
    real = np.hstack([np.zeros_like(pads), np.ones_like(ids)])
    left = {"input_ids": np.hstack([pads, ids]), "attention_mask": real}
    ways: dict[LeftPadding, dict[str, np.ndarray]] = {"nothing": left}
    if ModelInfo.of(model).takes("position_ids"):
        ways["positions"] = {**left, "position_ids": np.maximum(real.cumsum(1) - 1, 0)}
    ways["the right side"] = {"input_ids": np.hstack([ids, pads]), "attention_mask": real[:, ::-1].copy()}
    try:
        with evaluating(model):
            alone = _scores(model, {"input_ids": ids})
            errors = {way: _error(_scores(model, batch), alone, way != "the right side") for way, batch in ways.items()}
    # The model needs more than tokens, or its weights are offloaded. Nearly every model accepts right padding.
    except Exception:
        return "the right side"
    enough = max(1e-5, 2 * min(errors.values()))
    return next((way for way, error in errors.items() if error <= enough), "the right side")


def mixes_documents(model: Model, special_tokens: SpecialTokens) -> bool | None:
    """Whether a packed row's second document gives other outputs than alone. None if the model cannot run on tokens."""
    first, second = (_made_up_ids(special_tokens, model, seed) for seed in range(2))
    positions = np.tile(np.arange(first.shape[1]), (1, 2))
    batch = {"input_ids": np.hstack([first, second]), "position_ids": positions}
    with evaluating(model):
        try:
            alone = _scores(model, {"input_ids": second})
        except Exception:
            return None
        try:
            together = _scores(model, {**batch, **as_documents(positions, ModelInfo.of(model))})
        except (TypeError, ValueError):  # The model takes no position_ids.
            return True
    is_per_token = together.shape[1:2] == positions.shape[1:]
    return not is_per_token or _error(together, alone, at_end=True) > rounding_tolerance(model)


def _made_up_ids(special_tokens: SpecialTokens, model: Model, seed: int) -> np.ndarray:
    """One row of ordinary tokens, between the special ones that the tokenizer would add."""
    size = min(1000, getattr(model.config.get_text_config(), "vocab_size", 1000))
    ordinary = np.setdiff1d(np.arange(size // 2, size), list(special_tokens.specials))
    before, after = special_tokens.affixes
    return np.array([[*before, *np.random.default_rng(seed).choice(ordinary, _TOKENS), *after]])


def _scores(model: Model, batch: Mapping[str, object]) -> torch.Tensor:
    if model.config.is_encoder_decoder and ModelInfo.of(model).task == "text":
        batch = {**batch, "decoder_input_ids": np.zeros((1, 1), np.int64)}
    return scores(run(model, batch))


def _error(found: torch.Tensor, expected: torch.Tensor, at_end: bool) -> float:
    """The relative difference between `expected` and the same tokens at one end of `found`."""
    length = expected.shape[1]
    found = found[:, -length:] if at_end else found[:, :length]
    return float((found - expected).abs().max() / expected.abs().max())


def _to_model_device(value: object, model: Model) -> object:
    if isinstance(value, np.ndarray):
        value = torch.from_numpy(value)
    if isinstance(value, torch.Tensor):
        return value.to(model.device, model.dtype if value.is_floating_point() else None)
    if isinstance(value, Mapping):
        return {name: _to_model_device(item, model) for name, item in value.items()}
    return [_to_model_device(item, model) for item in value] if isinstance(value, list) else value
