"""The private and undocumented names of models and their wrappers that we use. A test pins each one."""

from __future__ import annotations

import torch


def continues_positions(model_class: type) -> bool:
    """Whether `generate` counts on from the `position_ids` that it is given. Older versions repeat the last one."""
    return hasattr(model_class, "_prepare_position_ids_for_generation")


def set_attention(config: object, implementation: str) -> None:
    """Choose the attention of a model that is yet to be built from this configuration."""
    config._attn_implementation = implementation  # type: ignore[attr-defined]


def is_offloaded(model: torch.nn.Module) -> bool:
    """Whether accelerate brings the weights to their device as they are needed."""
    return any(hasattr(module, "_hf_hook") for module in model.modules())


def wrapped_module(model: torch.nn.Module) -> torch.nn.Module | None:
    """The module inside a wrapper that changes only where or how fast it runs. None for any other module."""
    if isinstance(model, (torch.nn.DataParallel, torch.nn.parallel.DistributedDataParallel)):
        return model.module
    return dict(model.named_children()).get("_orig_mod")  # `torch.compile`
