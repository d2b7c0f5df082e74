"""`Runner`: runs the user's model on a batch and leaves it as it was, or runs a tiny copy if the model cannot run."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from procfeatures.collate.model_info import Model, ModelInfo, unwrapped
from procfeatures.collate.packed_attention import FOR_DOCUMENTS
from procfeatures.collate.tiny_copy import tiny_copy
from procfeatures.compat import hf_model
from procfeatures.compat.global_state import keep_random_state
from procfeatures.errors import ProcFeaturesError, cause


@dataclass(frozen=True)
class Outputs:
    #: The logits, or the hidden states of a model without a head. For a contrastive model, the texts' embeddings.
    scores: torch.Tensor
    loss: float | None


@dataclass(frozen=True)
class Runner:
    #: The module that is called, such as a PEFT model, and the transformers model inside it.
    module: torch.nn.Module
    model: Model
    #: Describes the user's model, even if a copy is run.
    info: ModelInfo
    #: If a tiny copy is run, why. It completes the sentence "The model could not be run, because ...".
    copy_reason: str | None = None

    @classmethod
    def of(cls, given: torch.nn.Module) -> Runner:
        """Raises `ProcFeaturesError` if neither the model nor a copy can be run."""
        model = unwrapped(given)
        runner = cls(_callable_module(given, model), model, ModelInfo.of(given))
        reason = _why_it_cannot_run(given, runner.info)
        return runner if reason is None else runner.of_tiny_copy(reason)

    def of_tiny_copy(self, reason: str, window: int | None = None) -> Runner:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                copied = tiny_copy(self.info, window)
        except Exception as error:
            raise ProcFeaturesError(f"{reason}, and no tiny copy could be built ({cause(error)})") from error
        return Runner(copied, copied, self.info, reason)

    @property
    def note(self) -> str | None:
        """A sentence that says what could not be tried, if anything."""
        if self.copy_reason is None:
            return None
        attention = " with eager attention" if self.info.uses_flash_attention else ""
        return (
            f"{self.info.name} itself could not be tried, because {self.copy_reason}. A tiny copy{attention} was "
            "built from its configuration and tried instead."
        )

    @property
    def tolerance(self) -> float:
        """The relative error that rounding alone may cause in the outputs."""
        least = 1e-4 if self._device.type == "cpu" else 1e-2  # A GPU may multiply float32 in less precision.
        return max(least, 8 * torch.finfo(self.model.dtype).eps)

    @property
    def rounds_unevenly(self) -> bool:
        """Whether a token's rounding may depend on other tokens, as when each expert multiplies its own share."""
        return self._device.type != "cpu" or any("expert" in name for name, _ in self.model.named_modules())

    def takes(self, name: str) -> bool:
        """Whether `Trainer` would keep a column of this name."""
        if self.module is self.model or hasattr(self.module, "peft_config"):
            return self.info.takes(name)
        return name in inspect.signature(self.module.forward).parameters

    def taken(self, batch: Mapping[str, object]) -> dict[str, Any]:
        """The part of a batch that would reach the model under `Trainer`."""
        added = FOR_DOCUMENTS if self.info.takes_any else ()
        return {name: value for name, value in batch.items() if self.takes(name) or name in added}

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Run without dropout or gradients inside the block, and then leave the model as it was."""
        modules = list(self.module.modules())
        # A forward pass may write to a module, to its buffers and hooks, or to the configuration.
        owners = [*modules, *(module.config for module in modules if hasattr(module, "config"))]
        sharded = [module for module in modules if any(cls.__name__ == "FSDPModule" for cls in type(module).__mro__)]
        _reshard(sharded)
        tables = [vars(owner) for owner in owners if hasattr(owner, "__dict__")]
        tables += [value for table in tables for value in table.values() if isinstance(value, dict)]
        saved = [(table, dict(table)) for table in tables]
        devices = {parameter.device.index for parameter in self.module.parameters() if parameter.is_cuda}
        try:
            self.module.eval()
            with keep_random_state(), torch.random.fork_rng(devices), torch.no_grad(), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                yield
        finally:
            _reshard(sharded)  # FSDP2 keeps the root's weights whole after a forward pass, and remembers that it did.
            for table, before in saved:
                if table.keys() != before.keys() or any(table[name] is not before[name] for name in before):
                    table.clear()
                    table.update(before)

    def __call__(self, batch: Mapping[str, object]) -> Outputs:
        """The outputs for a batch, which is first moved to the model's device and dtype."""
        found = self.module(**{name: self._moved(value) for name, value in batch.items()})
        if not isinstance(found, Mapping):
            values = found if isinstance(found, (tuple, list)) else [found]
            found = {"loss" if getattr(each, "ndim", 1) == 0 else str(at): each for at, each in enumerate(values)}
        tensors = {name: value for name, value in found.items() if isinstance(value, torch.Tensor)}
        floats = [each for name, each in tensors.items() if "loss" not in name and each.is_floating_point()]
        scores = tensors.get("text_embeds", next((each for each in floats if each.ndim), torch.zeros(0)))
        return Outputs(scores.float().cpu(), float(tensors["loss"].mean()) if "loss" in tensors else None)

    @property
    def _device(self) -> torch.device:
        # An offloaded model moves its inputs itself.
        return torch.device("cpu") if self.model.device.type == "meta" else self.model.device

    def _moved(self, value: object) -> object:
        if isinstance(value, np.ndarray):
            value = torch.from_numpy(value)
        if isinstance(value, torch.Tensor):
            return value.to(self._device, self.model.dtype if value.is_floating_point() else None)
        if isinstance(value, Mapping):
            return {name: self._moved(item) for name, item in value.items()}
        if hasattr(value, "to"):  # flex attention's `BlockMask`
            return value.to(self._device)
        return [self._moved(item) for item in value] if isinstance(value, list) else value


def _reshard(modules: list) -> None:
    for module in modules:
        module.reshard()


def _callable_module(given: torch.nn.Module, model: Model) -> torch.nn.Module:
    """The outermost module that changes the model's outputs and takes its batches."""
    while (inner := hf_model.wrapped_module(given)) is not None:
        given = inner
    takes_batches = model.main_input_name in inspect.signature(given.forward).parameters
    return given if takes_batches or hasattr(given, "peft_config") else model


def _why_it_cannot_run(given: torch.nn.Module, info: ModelInfo) -> str | None:
    weights = list(given.parameters())
    is_offloaded = hf_model.is_offloaded(given)
    if any(each.is_meta for each in weights) and not is_offloaded:
        return "its weights are on the meta device"
    is_flattened = any(type(module).__name__ == "FullyShardedDataParallel" for module in given.modules())
    if is_flattened or sum(each.numel() == 0 for each in weights) > len(weights) / 2:  # FSDP1, and ZeRO-3
        return "its weights are partitioned among processes"
    if info.uses_flash_attention and all(each.device.type in ("cpu", "meta") for each in weights):
        return "it uses flash attention and is not on a GPU yet"
    return None
