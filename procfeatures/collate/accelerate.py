"""Batches for accelerate's dispatcher, which `Trainer` uses for a stream.

Its first process reads one batch for each process, joins them with `torch.cat`, and cuts every tensor into equal parts.
That works only if every value is a tensor, widths match across batches, and the first axis is the batch's rows.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from procfeatures.collate.model_info import ModelInfo
from procfeatures.collate.packed_attention import BOUNDS
from procfeatures.compat.tensors import as_plain_tensors
from procfeatures.errors import ProcFeaturesError

_FIX = 'Pass accelerator_config={"dispatch_batches": False} to TrainingArguments, so that each process reads its own.'


@dataclass(frozen=True)
class Dispatch:
    #: Whether the dispatcher concatenates several batches, and whether it splits the result among several processes.
    joins: bool
    cuts: bool

    @classmethod
    def active(cls) -> Dispatch | None:
        """The settings of the dispatcher that is being iterated over. None if there is no such dispatcher."""
        accelerate = sys.modules.get("accelerate")
        loader: Any = None if accelerate is None else accelerate.state.GradientState().active_dataloader
        if accelerate is None or not isinstance(loader, accelerate.data_loader.DataLoaderDispatcher):
            return None
        cuts = loader.state.num_processes > 1
        return cls(cuts and not loader.split_batches, cuts)

    def prepare(
        self, batch: dict[str, Any], fills: Mapping[str, tuple[float, bool]], model: ModelInfo | None
    ) -> dict[str, Any]:
        """Adapt a batch so that dispatching keeps its meaning, or refuse it.

        `fills` has each column's padding value, and whether the padding goes on the left.
        """
        size = len(next(value for value in batch.values() if isinstance(value, torch.Tensor)))
        if "use_cache" in batch:
            batch = self._without_document_bounds(batch, size, model)
        for name, value in batch.items():
            if not self._can_dispatch(value, size):
                raise ProcFeaturesError(
                    f"Trainer cuts the tensors of a stream's batches by rows, which would spoil column {name!r}. {_FIX}"
                )
        if not self.joins:
            return batch
        return {name: _Paddable.of(value, *fills[name]) if name in fills else value for name, value in batch.items()}

    def _without_document_bounds(self, batch: dict[str, Any], size: int, model: ModelInfo | None) -> dict[str, Any]:
        """Drop the document bounds, which cannot be split by rows.

        Without them flash attention finds documents only in a batch of one row, so a larger batch is refused.
        """
        may_use_flash = torch.cuda.is_available() if model is None else model.uses_flash_attention
        if size > 1 and may_use_flash:
            raise ProcFeaturesError(
                "Trainer cuts every tensor of a stream's batches by rows, and flash attention would then mix their "
                f"documents. {_FIX} If the model does not use it, give Collator model=."
            )
        batch = {name: value for name, value in batch.items() if name not in BOUNDS}
        # `()` is falsy like False, and accelerate can concatenate it.
        return {**batch, "use_cache": ()} if self.joins else batch

    def _can_dispatch(self, value: object, size: int) -> bool:
        if isinstance(value, torch.Tensor):
            return value.ndim > 0 and (len(value) == size or (len(value) < size and not self.cuts))
        if isinstance(value, (list, dict)):
            items = value.values() if isinstance(value, dict) else value
            return not self.cuts and all(self._can_dispatch(item, size) for item in items)
        return True


class _Paddable(torch.Tensor):
    """A tensor that `torch.cat` first pads to the size of the others. The result is an ordinary tensor."""

    fill: float
    left: bool

    @classmethod
    def of(cls, tensor: torch.Tensor, fill: float, left: bool) -> _Paddable:
        paddable = tensor.as_subclass(cls)
        paddable.fill = fill
        paddable.left = left
        return paddable

    @classmethod
    def __torch_function__(cls, func: Callable, types: object, args: tuple = (), kwargs: dict | None = None) -> object:
        with as_plain_tensors():
            if func is torch.cat:
                shape = torch.tensor([each.shape for each in args[0]]).amax(0).tolist()
                args = ([each._padded(shape) for each in args[0]], *args[1:])
            result = func(*args, **(kwargs or {}))
            return cls.of(result, args[0].fill, args[0].left) if func is torch.Tensor.pin_memory else result

    def _padded(self, shape: list[int]) -> torch.Tensor:
        missing = [(0, full - own) for full, own in zip(shape[1:], self.shape[1:], strict=True)]
        if self.left:
            missing[0] = missing[0][::-1]
        return torch.nn.functional.pad(self, [count for pair in reversed(missing) for count in pair], value=self.fill)
