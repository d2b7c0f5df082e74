"""What only a model's code can say. Each entry of these tables has a test on that model."""

from __future__ import annotations

import copy
import inspect
import sys
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

import torch

from procfeatures.columns.roles import IGNORED
from procfeatures.compat import hf_processor
from procfeatures.compat.hf_processor import Part
from procfeatures.errors import ProcFeaturesError

if TYPE_CHECKING:
    from transformers import PretrainedConfig, PreTrainedModel

Model: TypeAlias = "PreTrainedModel"
#: What a model's labels are.
Task = Literal["classes", "per token", "next token", "text", "other"]
#: What boxes are fractions of: the picture itself, or the padded canvas that it lies on.
Frame = Literal["picture", "canvas"]

# By model type, which is also the package that a model's processor lives in.
BOX_FRAMES: dict[str, Frame] = {
    "conditional_detr": "picture",
    "dab_detr": "picture",
    "deformable_detr": "picture",
    "detr": "picture",
    "grounding_dino": "picture",
    "lw_detr": "picture",
    "mm_grounding_dino": "picture",
    "rf_detr": "picture",
    "table_transformer": "picture",
    # Some of these take a `pixel_mask`, and do nothing with it.
    "d_fine": "canvas",
    "deimv2": "canvas",
    "rt_detr": "canvas",
    "rt_detr_v2": "canvas",
    "yolos": "canvas",
}
#: Transducers count the labels that differ from this setting of their configuration, and know no -100.
TEXT_FILLS = {"parakeet_rnnt": "blank_token_id", "parakeet_tdt": "pad_token_id"}
#: The settings that name the class which carries no loss in a segmentation map.
IGNORE_INDICES = ("semantic_loss_ignore_index", "loss_ignore_index")
_USUAL_IGNORE_INDEX = 255
_USUAL_FRAME_STEP = 2  # SpeechT5 predicts so many frames at a time.

# By the end of the name of a model's class.
_TASKS: dict[str, Task] = {
    "ForTokenClassification": "per token",
    "ForMaskedLM": "per token",
    "Classification": "classes",
    "ForMultipleChoice": "classes",
    "ForCTC": "text",
    "ForCausalLM": "next token",
    "LMHeadModel": "next token",
}


def unwrapped(model: torch.nn.Module) -> Model:
    """The transformers model inside wrappers such as those of PEFT, DDP and `torch.compile`."""
    for module in model.modules() if isinstance(model, torch.nn.Module) else ():
        if any(cls.__name__ == "PreTrainedModel" for cls in type(module).__mro__):
            return module  # type: ignore[return-value]
    raise ProcFeaturesError(
        f"model= takes a transformers model, or a module that holds one; found {type(model).__name__}."
    )


@dataclass(frozen=True)
class ModelFacts:
    """A model's class and configuration, without its weights."""

    cls: type
    config: PretrainedConfig
    generates: bool

    @classmethod
    def of(cls, model: Model) -> ModelFacts:
        return cls(type(model), copy.deepcopy(model.config), model.can_generate())

    @property
    def name(self) -> str:
        return self.cls.__name__

    @property
    def type(self) -> str:
        return self.config.model_type.replace("-", "_")

    @property
    def task(self) -> Task:
        for cls in self.cls.__mro__:
            for ending, task in _TASKS.items():
                if cls.__name__.endswith(ending):
                    return task
        if self.type in TEXT_FILLS or (self.generates and self.config.is_encoder_decoder):
            return "text"
        return "other"

    @property
    def uses_flash_attention(self) -> bool:
        return "flash" in hf_processor.attention_of(self.config)

    def takes(self, argument: str) -> bool:
        return argument in inspect.signature(self.cls.forward).parameters  # type: ignore[attr-defined]

    @property
    def takes_any(self) -> bool:
        parameters = inspect.signature(self.cls.forward).parameters.values()  # type: ignore[attr-defined]
        return any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)

    def decoder_input_ids(self, labels: torch.Tensor) -> torch.Tensor | None:
        """What the model would make of `labels` itself. None if it has no way to."""
        if not (self.config.is_encoder_decoder and self.takes("decoder_input_ids")) or self.type in TEXT_FILLS:
            return None
        if hasattr(self.cls, "prepare_decoder_input_ids_from_labels"):
            shell: Any = object.__new__(self.cls)  # The method reads only the configuration.
            vars(shell)["config"] = self.config
            return shell.prepare_decoder_input_ids_from_labels(labels=labels)
        shift = getattr(sys.modules[self.cls.forward.__module__], "shift_tokens_right", None)  # type: ignore[attr-defined]
        if shift is None or list(inspect.signature(shift).parameters)[1:] != ["pad_token_id", "decoder_start_token_id"]:
            return None
        return shift(labels, self.config.pad_token_id, self.config.decoder_start_token_id)


def box_frame(model: ModelFacts | None, images: Part | None, has_mask: bool) -> Frame:
    """`has_mask` decides for a family that is not in the table."""
    families = [] if model is None else [model.type]
    families += [cls.__module__.split(".")[-2] for cls in type(images).__mro__ if "." in cls.__module__]
    known = [BOX_FRAMES[family] for family in families if family in BOX_FRAMES]
    if known:
        return known[0]
    return "picture" if has_mask else "canvas"


def ignore_index(model: ModelFacts | None, images: Part | None) -> int:
    found = [getattr(model.config, name, None) for name in IGNORE_INDICES] if model else []
    found.append(getattr(images, "ignore_index", None))
    return next((index for index in found if index is not None), _USUAL_IGNORE_INDEX)


def text_fill(model: ModelFacts | None) -> int:
    if model is None or model.type not in TEXT_FILLS:
        return IGNORED
    return getattr(model.config, TEXT_FILLS[model.type])


def frame_step(model: ModelFacts | None) -> int:
    return _USUAL_FRAME_STEP if model is None else getattr(model.config, "reduction_factor", 1)
