"""Attention masks for packs that share prefixes. A token attends to its ancestors in the pack's prefix tree."""

from __future__ import annotations

import inspect
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np
import torch

from procfeatures.collate.model_info import ModelInfo
from procfeatures.columns.packs import subtree_ends
from procfeatures.errors import ProcFeaturesError

_FULL = "full_attention"
# The setting that gives the reach of each other kind of layer.
_REACHES = {"sliding_attention": "sliding_window", "chunked_attention": "attention_chunk_size"}


def layer_kinds(model: ModelInfo) -> set[str]:
    config = model.config.get_text_config()
    if kinds := getattr(config, "layer_types", None):
        return set(kinds)
    # A checkpoint's file may have a window that its class does not declare, and that the model never reads.
    is_declared = "sliding_window" in inspect.signature(type(config)).parameters
    return {"sliding_attention" if is_declared and getattr(config, "sliding_window", None) else _FULL}


def why_no_trees(model: ModelInfo) -> str | None:
    """What the configuration shows to be in the way. It completes a sentence that starts with the model's name."""
    if model.uses_flash_attention:
        return 'uses flash attention, which takes no such mask. Use attn_implementation="sdpa" or "flex_attention"'
    if others := sorted(layer_kinds(model) - {_FULL, *_REACHES}):
        return f"has layers of the kind {others[0]!r}, which no mask can steer"
    if model.balances_experts:
        return (
            "has a loss that balances its experts, which would count shared tokens once. Turn off output_router_logits"
        )
    return None


def tree_arguments(positions: np.ndarray, model: ModelInfo, images: np.ndarray | None = None) -> dict[str, object]:
    """The model arguments for a batch of trees: one mask, or a mask for each kind of layer.

    Tokens that have the same number in `images`, other than 0, also see each other.
    """
    if fault := why_no_trees(model):
        raise ProcFeaturesError(f"These packs need an attention mask of their own. {model.name} {fault}.")
    config = model.config.get_text_config()
    ends = torch.from_numpy(np.stack(list(map(subtree_ends, positions))))
    depths = torch.from_numpy(positions.astype(np.int32))
    blocks = None if images is None else torch.from_numpy(images)
    masks: dict[str, object] = {}
    for kind in sorted(layer_kinds(model)):
        tree = _Tree(ends, depths, blocks, kind, 0 if kind == _FULL else getattr(config, _REACHES[kind]))
        if model.attention == "flex_attention":
            masks[kind] = _block_mask(tree, torch.device("cpu"))
        else:
            masks[kind] = tree.dense() if model.attention == "sdpa" else _additive(tree.dense(), model.dtype)
    return {"attention_mask": masks if len(masks) > 1 else masks.popitem()[1], "use_cache": False}


@dataclass(frozen=True)
class _Tree:
    """Which tokens may attend to which, in one kind of layer."""

    ends: torch.Tensor
    depths: torch.Tensor
    images: torch.Tensor | None
    kind: str
    reach: int

    def allows(self, row: torch.Tensor, query: torch.Tensor, key: torch.Tensor) -> torch.Tensor:
        allowed = (key <= query) & (query < self.ends[row, key])
        if self.images is not None:
            allowed = allowed | ((self.images[row, query] == self.images[row, key]) & (self.images[row, key] > 0))
        # A window counts positions, and not places in the pack.
        if self.kind == "sliding_attention":
            return allowed & (self.depths[row, query] - self.reach < self.depths[row, key])
        if self.kind == "chunked_attention":
            return allowed & (self.depths[row, query] // self.reach == self.depths[row, key] // self.reach)
        return allowed

    def dense(self) -> torch.Tensor:
        places = torch.arange(self.ends.shape[1], dtype=torch.int32)
        return self.allows(torch.arange(len(self.ends))[:, None, None, None], places[:, None], places)


def _additive(allowed: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return torch.zeros(allowed.shape, dtype=dtype).masked_fill_(~allowed, torch.finfo(dtype).min)


def _block_mask(tree: _Tree, device: torch.device) -> object:
    from torch.nn.attention.flex_attention import create_block_mask

    images = None if tree.images is None else tree.images.to(device)
    moved = replace(tree, ends=tree.ends.to(device), depths=tree.depths.to(device), images=images)
    rows, length = tree.ends.shape
    mask: Any = create_block_mask(
        lambda row, _, query, key: moved.allows(row, query, key), rows, None, length, length, device
    )
    mask.__class__ = _movable_block_mask()
    mask.tree = tree
    return mask


@cache
def _movable_block_mask() -> type:
    """Made on first use, because flex attention is slow to import."""
    from torch.nn.attention.flex_attention import BlockMask

    class MovableBlockMask(BlockMask):
        """`BlockMask.to` would leave behind the tensors that its function reads, and the function cannot be pickled."""

        tree: _Tree

        def to(self, device: torch.device | str, non_blocking: bool = False) -> Any:
            return (
                self if torch.device(device) == self.kv_indices.device else _block_mask(self.tree, torch.device(device))
            )

        def __reduce__(self) -> tuple[object, ...]:
            return _block_mask, (self.tree, torch.device("cpu"))

    return MovableBlockMask
