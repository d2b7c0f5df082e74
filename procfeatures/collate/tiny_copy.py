"""Builds a narrow copy of a model with random weights, to try in place of one that cannot run here."""

from __future__ import annotations

import copy
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch

from procfeatures.collate.model_info import Model, ModelInfo
from procfeatures.columns.padding import round_up
from procfeatures.compat import hf_model
from procfeatures.compat.global_state import keep_random_state
from procfeatures.errors import ProcFeaturesError

if TYPE_CHECKING:
    from transformers import PretrainedConfig

_WIDTHS = re.compile(r"hidden_size$|embed(ding)?_(dim|size)$|_proj_dim$|^(d_model|n_embd|dim|lru_width)$")
_HEADS = re.compile(r"^(n|num)_(kv_|key_value_)?heads?$|attention_heads$")
_WINDOWS = re.compile(r"window(_size)?$|^attention_chunk_size$")
_SMALL_HEADS = 2
# The most that these other settings keep. None of them has to match the width.
_LIMITS = {
    r"intermediate_size|ffn_(dim|hidden)|^(d_ff|n_inner|d_inner)$": 16,
    r"^(num|n)_(local_|routed_)?experts$": 16,
    r"^num_experts_per_tok": 4,
    r"lora_rank$|d_state$|state_size$|^(mamba_)?chunk_size$": 16,
    r"^(index|linear)_\w*heads$": 2,
}
_MOST_WEIGHTS = 400_000_000


def tiny_copy(info: ModelInfo, window: int | None = None) -> Model:
    """A float32 model on the CPU with the same layers, vocabulary and head size, and only two heads.

    With `window`, the layers that see only nearby tokens see that many.
    """
    config = copy.deepcopy(info.config)
    parts = list(_configs(config))
    widths: dict[int, int] = {}
    for part in reversed(parts):
        width = getattr(part, "hidden_size", None)
        heads = getattr(part, "num_attention_heads", None)
        if isinstance(width, int) and isinstance(heads, int) and heads > _SMALL_HEADS:
            widths.setdefault(width, round_up(width // heads * _SMALL_HEADS, 4))  # Kernels want aligned rows.
    for part in parts:
        _narrow(part, widths)
        if window is not None:
            vars(part).update(dict.fromkeys(windows_of(part), window))
        if info.uses_flash_attention or info.attention == "flex_attention":
            hf_model.set_attention(part, "eager")
    with keep_random_state():
        torch.default_generator.manual_seed(0)
        with torch.device("meta"):
            weights = sum(each.numel() for each in info.cls(copy.deepcopy(config)).parameters())
        if weights > _MOST_WEIGHTS:
            raise ProcFeaturesError(f"a narrow copy of it would still have {weights:,} weights")
        with torch.device("cpu"):
            return info.cls(config).float()


def windows_of(config: PretrainedConfig) -> list[str]:
    """The settings that limit how far back some layers of a language model see."""
    is_text = hasattr(config, "vocab_size")
    return [name for name, value in vars(config).items() if is_text and type(value) is int and _WINDOWS.search(name)]


def _configs(config: PretrainedConfig) -> Iterator[PretrainedConfig]:
    """A configuration, and those of its parts, such as the text model's."""
    yield config
    for value in vars(config).values():
        if hasattr(value, "model_type"):
            yield from _configs(value)


def _narrow(config: PretrainedConfig, widths: dict[int, int]) -> None:
    settings = vars(config)
    settings.pop("quantization_config", None)
    is_narrowed = getattr(config, "hidden_size", None) in widths
    for name, value in settings.items():
        if not isinstance(value, int) or isinstance(value, bool):
            continue
        limit = next((most for pattern, most in _LIMITS.items() if re.search(pattern, name)), None)
        if limit is not None:
            settings[name] = min(value, limit)
        elif _WIDTHS.search(name):
            settings[name] = widths.get(value, value)
        elif _HEADS.search(name) and is_narrowed:
            settings[name] = min(value, _SMALL_HEADS)
    if is_narrowed and "initializer_range" in settings:
        # With the usual range, a narrow layer's output would be too small to show what it attends to.
        settings["initializer_range"] = config.hidden_size**-0.5
