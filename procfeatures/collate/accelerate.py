"""Batches for the ways in which `Trainer` hands them to devices: accelerate's dispatcher, and `DataParallel`.

`Trainer` uses the dispatcher for a stream. Its first process reads one batch for each process, joins them with
`torch.cat`, and cuts every tensor into equal parts. Each process fills up the last batch with rows of the first. That
works only if every value is a tensor, widths match across batches, and the first axis is the batch's rows.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from procfeatures.collate.model_info import ModelInfo
from procfeatures.collate.model_profile import ModelProfile
from procfeatures.collate.packed_attention import BOUNDS
from procfeatures.compat.tensors import as_plain_tensors
from procfeatures.errors import ProcFeaturesError

_FIX = 'Pass accelerator_config={"dispatch_batches": False} to TrainingArguments, so that each process reads its own.'
_GIVE_MODEL = " If the model does not use flash attention, give Collator model=."


@dataclass(frozen=True)
class Dispatch:
    """How the accelerate loader that is being iterated over treats its batches."""

    #: Whether it is the dispatcher, and whether several processes take part.
    is_dispatcher: bool
    is_distributed: bool

    @classmethod
    def active(cls) -> Dispatch | None:
        """None if there is no such loader."""
        accelerate = sys.modules.get("accelerate")
        loader = None if accelerate is None else accelerate.state.GradientState().active_dataloader
        if accelerate is None or loader is None:
            return None
        is_dispatcher = isinstance(loader, accelerate.data_loader.DataLoaderDispatcher)
        return cls(is_dispatcher, accelerate.PartialState().num_processes > 1)

    def prepare(
        self, batch: dict[str, Any], fills: Callable[[], Mapping[str, tuple[float, bool]]], model: ModelProfile | None
    ) -> dict[str, Any]:
        """Adapt a batch so that dispatching keeps its meaning, or refuse it.

        `fills` gives each column's padding value, and whether the padding goes on the left.
        """
        if not self.is_dispatcher:
            return batch
        size = sys.modules["accelerate"].utils.find_batch_size(batch)
        if not self.is_distributed:
            return {name: _kept_whole(value, size) for name, value in batch.items()}
        if "use_cache" in batch:
            batch = _without_document_bounds(batch, size, model)
        # Tuples are as true or false as the flags that they replace, and accelerate can concatenate them.
        batch = {name: ((),) * value if isinstance(value, bool) else value for name, value in batch.items()}
        for name, value in batch.items():
            has_rows = isinstance(value, torch.Tensor) and value.shape[:1] == (size,)
            has_more_axes = name in ("position_ids", "attention_mask") and len(getattr(value, "shape", ())) > 2
            if not (has_rows or isinstance(value, tuple)) or has_more_axes:
                raise ProcFeaturesError(
                    f"Trainer cuts the tensors of a stream's batches by rows, which would spoil column {name!r}. {_FIX}"
                )
        known = fills()
        return _Batch({_Name.of(name, *known[name]) if name in known else name: batch[name] for name in batch})


def check_not_scattered(batch: Mapping[str, object], model: ModelInfo | None, dispatch: Dispatch | None) -> None:
    """Refuse document bounds that `DataParallel` would cut into a piece for each GPU."""
    if BOUNDS[0] not in batch or not _may_use_flash(model):
        return
    # In a single process that sees several GPUs, `Trainer` wraps the model itself.
    is_alone = dispatch is not None and not dispatch.is_distributed and torch.cuda.device_count() > 1
    if is_alone if model is None else model.is_data_parallel or (is_alone and not model.is_spread):
        raise ProcFeaturesError(
            "DataParallel, which Trainer uses when one process sees several GPUs, would cut up the document bounds "
            "that flash attention needs. Start a process for each GPU with torchrun, or set CUDA_VISIBLE_DEVICES."
            + (_GIVE_MODEL if model is None else "")
        )


def _may_use_flash(model: ModelInfo | None) -> bool:
    return torch.cuda.device_count() > 0 if model is None else model.uses_flash_attention


def _without_document_bounds(batch: dict[str, Any], size: int, model: ModelProfile | None) -> dict[str, Any]:
    """Drop the document bounds, which cannot be split by rows, or refuse the batch if the model needs them.

    Without them flash attention finds documents only in a batch of one row.
    """
    needs_bounds = model is not None and model.documents is not None and model.documents.needs_bounds
    if needs_bounds or (size > 1 and _may_use_flash(None if model is None else model.info)):
        raise ProcFeaturesError(
            "Trainer cuts every tensor of a stream's batches by rows, and flash attention or a recurrent layer would "
            f"then mix their documents. {_FIX}{_GIVE_MODEL if model is None else ''}"
        )
    if model is not None and model.info.balances_experts:
        raise ProcFeaturesError(
            f"Trainer would pad a stream's packs, and the padding would enter the loss that balances experts. {_FIX}"
        )
    return {name: value for name, value in batch.items() if name not in BOUNDS}


def _kept_whole(value: object, size: int) -> object:
    """A lone process still takes the first `size` entries of every tensor. Protect those that have more."""
    if isinstance(value, torch.Tensor) and (value.ndim == 0 or len(value) > size):
        return _Whole.of(value, size)
    if isinstance(value, dict):
        return {name: _kept_whole(item, size) for name, item in value.items()}
    return [_kept_whole(item, size) for item in value] if isinstance(value, list) else value


class _Whole(torch.Tensor):
    """A tensor that the dispatcher's slices, `[0:1]` and `[0:rows]`, leave whole. They are ordinary tensors."""

    rows: int

    @classmethod
    def of(cls, tensor: torch.Tensor, rows: int) -> _Whole:
        whole = tensor.as_subclass(cls)
        whole.rows = rows
        return whole

    @classmethod
    def __torch_function__(cls, func: Callable, types: object, args: tuple = (), kwargs: dict | None = None) -> object:
        with as_plain_tensors():
            is_slice = func is torch.Tensor.__getitem__ and isinstance(args[0], cls) and isinstance(args[1], slice)
            if is_slice and args[1] in (slice(0, args[0].rows), slice(0, 1)):
                return args[0].as_subclass(torch.Tensor)
            if func is torch.cat and len(args[0]) == 1:  # The dispatcher joins even a single batch.
                return args[0][0]
            result = func(*args, **(kwargs or {}))
            is_moved = func in (torch.Tensor.pin_memory, torch.Tensor.to) and isinstance(args[0], cls)
            return cls.of(result, args[0].rows) if is_moved else result


class _Name(str):
    """A column's name, which also says how to pad it. accelerate sends a batch's keys to the other processes."""

    fill: float
    left: bool

    @classmethod
    def of(cls, text: str, fill: float, left: bool) -> _Name:
        name = cls(text)
        name.fill = fill
        name.left = left
        return name


class _Batch(dict):
    """A batch that accelerate can concatenate with wider ones. accelerate keeps its type in every process.

    Only concatenation looks a value up by the batch's own key. All other readers get ordinary tensors.
    """

    def __getitem__(self, name: str) -> object:
        value = super().__getitem__(name)
        return _Paddable.of(value, name) if isinstance(name, _Name) and isinstance(value, torch.Tensor) else value


class _Paddable(torch.Tensor):
    """A tensor that `torch.cat` first pads to the size of the others. The result is an ordinary tensor."""

    column: _Name

    @classmethod
    def of(cls, tensor: torch.Tensor, column: _Name) -> _Paddable:
        paddable = tensor.as_subclass(cls)
        paddable.column = column
        return paddable

    @classmethod
    def __torch_function__(cls, func: Callable, types: object, args: tuple = (), kwargs: dict | None = None) -> object:
        with as_plain_tensors():
            if func is torch.cat and all(isinstance(each, cls) for each in args[0]):
                shape = torch.tensor([each.shape for each in args[0]]).amax(0).tolist()
                args = ([each._padded(shape) for each in args[0]], *args[1:])
            return func(*args, **(kwargs or {}))

    def _padded(self, shape: list[int]) -> torch.Tensor:
        missing = [(0, full - own) for full, own in zip(shape[1:], self.shape[1:], strict=True)]
        if self.column.left:
            missing[0] = missing[0][::-1]
        counts = [count for pair in reversed(missing) for count in pair]
        return torch.nn.functional.pad(self, counts, value=self.column.fill)
