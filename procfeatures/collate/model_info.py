"""What batching and `check` need to know about a model: its task, its conventions and its limits.

The tables hold what can only be learnt from a model's code. Each entry has a test on that model.
"""

from __future__ import annotations

import copy
import inspect
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

import numpy as np
import torch

from procfeatures.columns.roles import IGNORED, LABELS
from procfeatures.compat import hf_processor
from procfeatures.compat.hf_processor import SubProcessor
from procfeatures.errors import ProcFeaturesError
from procfeatures.targets.base import BoxReference, TargetSettings

if TYPE_CHECKING:
    from transformers import PretrainedConfig, PreTrainedModel


Model: TypeAlias = "PreTrainedModel"
#: What a model's labels are.
Task = Literal["classes", "per token", "next token", "text", "other"]

# By model type, which is also the package that a model's processor lives in.
BOX_REFERENCES: dict[str, BoxReference] = {
    "conditional_detr": "image",
    "dab_detr": "image",
    "deformable_detr": "image",
    "detr": "image",
    "grounding_dino": "image",
    "lw_detr": "image",
    "mm_grounding_dino": "image",
    "rf_detr": "image",
    "table_transformer": "image",
    # Some of these take a `pixel_mask`, and do nothing with it.
    "d_fine": "canvas",
    "deimv2": "canvas",
    "rt_detr": "canvas",
    "rt_detr_v2": "canvas",
    "yolos": "canvas",
}
#: The config setting that transducers expect labels to be padded with. They count the other labels, and do not
#: understand -100.
TEXT_FILLS = {"parakeet_rnnt": "blank_token_id", "parakeet_tdt": "pad_token_id"}
#: The settings that name the class which carries no loss in a segmentation map.
IGNORE_INDICES = ("semantic_loss_ignore_index", "loss_ignore_index")
_USUAL_IGNORE_INDEX = 255
_USUAL_FRAME_STEP = 2  # SpeechT5 predicts this many spectrogram frames at a time.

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

_LIMITS = ("max_position_embeddings", "max_encoder_position_embeddings", "max_seq_len")
_LABEL_LIMITS = ("max_target_positions", "max_decoder_position_embeddings", "max_position_embeddings")


def unwrapped(model: torch.nn.Module) -> Model:
    """The transformers model inside wrappers such as those of PEFT, DDP and `torch.compile`."""
    if isinstance(model, torch.nn.Module):
        for module in model.modules():
            if any(cls.__name__ == "PreTrainedModel" for cls in type(module).__mro__):
                return module  # type: ignore[return-value]
    raise ProcFeaturesError(
        f"model= takes a transformers model, or a module that holds one; found {type(model).__name__}."
    )


@dataclass(frozen=True)
class ModelInfo:
    """A model's class and configuration, without its weights."""

    cls: type
    config: PretrainedConfig
    generates: bool

    @classmethod
    def of(cls, model: Model) -> ModelInfo:
        # FSDP2 gives a model a subclass of its own, which cannot be pickled.
        own = next(each for each in type(model).__mro__ if not each.__module__.startswith("torch."))
        return cls(own, copy.deepcopy(model.config), model.can_generate())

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

    @property
    def continues_prompts(self) -> bool:
        """Whether the model is a decoder that generates after its input."""
        return self.generates and not self.config.is_encoder_decoder

    def takes(self, argument: str) -> bool:
        return argument in _parameters(self.cls, "forward")

    def generate_takes(self, argument: str) -> bool:
        return argument not in LABELS and (self.takes(argument) or argument in _parameters(self.cls, "generate"))

    @property
    def takes_any(self) -> bool:
        return any(each.kind is each.VAR_KEYWORD for each in _parameters(self.cls, "forward").values())

    def decoder_input_ids(self, labels: torch.Tensor) -> torch.Tensor | None:
        """The decoder inputs that the model would derive from `labels`. None if it has no way to derive them."""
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


@cache
def _parameters(cls: type, method: str) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(getattr(cls, method)).parameters


def target_settings(model: ModelInfo | None, images: SubProcessor | None, has_pixel_mask: bool) -> TargetSettings:
    reference = _box_reference(model, images, has_pixel_mask)
    return TargetSettings(images, reference, _ignore_index(model, images), has_model=model is not None)


def _box_reference(model: ModelInfo | None, images: SubProcessor | None, has_mask: bool) -> BoxReference:
    """`has_mask` decides for a family that is not in the table."""
    families = [] if model is None else [model.type]
    families += [cls.__module__.split(".")[-2] for cls in type(images).__mro__ if "." in cls.__module__]
    known = [BOX_REFERENCES[family] for family in families if family in BOX_REFERENCES]
    if known:
        return known[0]
    return "image" if has_mask else "canvas"


def _ignore_index(model: ModelInfo | None, images: SubProcessor | None) -> int:
    found = [getattr(model.config, name, None) for name in IGNORE_INDICES] if model else []
    found.append(getattr(images, "ignore_index", None))
    return next((index for index in found if index is not None), _USUAL_IGNORE_INDEX)


def text_fill(model: ModelInfo | None) -> int:
    if model is None or model.type not in TEXT_FILLS:
        return IGNORED
    return getattr(model.config, TEXT_FILLS[model.type])


def frame_step(model: ModelInfo | None) -> int:
    return _USUAL_FRAME_STEP if model is None else getattr(model.config, "reduction_factor", 1)


@dataclass(frozen=True)
class ModelLimits:
    """The sizes that a model can take. Without a model, every limit is unknown."""

    #: For each column of ids, the size of the model's embedding table.
    ids: Mapping[str, int] = field(default_factory=dict)
    #: Ids that stand for an image, audio or video. The model replaces them before the embedding lookup.
    placeholders: tuple[int, ...] = ()
    #: The size of the output vocabulary, and the number of classes.
    outputs: int | None = None
    classes: int | None = None
    regresses: bool = False
    #: Columns of ids that the model takes besides `input_ids`, which may have other limits.
    own_ids: tuple[str, ...] = ()
    #: The most tokens in a text, and in a text of labels.
    tokens: int | None = None
    label_tokens: int | None = None
    video_frames: int | None = None
    audio_frames: int | None = None
    #: Maps the lengths of audio clips to the most labels that CTC can align to each.
    ctc_frames: Callable[[np.ndarray], np.ndarray] | None = None

    @classmethod
    def of(cls, model: Model) -> ModelLimits:
        config = model.config
        task = ModelInfo.of(model).task
        encoder_config = getattr(config, "encoder", None) if config.is_encoder_decoder else None
        encoder_config = config.get_text_config() if encoder_config is None else encoder_config
        decoder_config = getattr(config, "decoder", None) if config.is_encoder_decoder else None
        decoder_config = config.get_text_config() if decoder_config is None else decoder_config
        sizes = {
            "input_ids": _vocab_size(model, encoder_config),
            "token_type_ids": _first_positive(encoder_config, "type_vocab_size"),
        }
        names = [f"{kind}_token_{end}" for kind in ("image", "video", "audio") for end in ("id", "index")]
        source = _first_positive(config, "max_source_positions") if config.model_type == "whisper" else None
        label_limits = _LABEL_LIMITS if config.is_encoder_decoder else ()
        return cls(
            ids={name: size for name, size in sizes.items() if size},
            placeholders=tuple(id for name in names if (id := _first_positive(config, name))),
            outputs=_first_positive(decoder_config, "decoder_vocab_size", "tgt_vocab_size", "vocab_size"),
            classes=None if type(model).__name__.endswith("ForMultipleChoice") else _classes(model),
            regresses=task == "classes" and config.num_labels == 1,
            own_ids=tuple(name for name in inspect.signature(model.forward).parameters if name.endswith("_input_ids")),
            tokens=_max_positions(model, encoder_config),
            label_tokens=_first_positive(decoder_config, *label_limits),
            video_frames=_first_positive(config, "num_frames"),
            audio_frames=None if source is None else 2 * source,
            ctc_frames=hf_processor.ctc_frames(model) if task == "text" and not config.is_encoder_decoder else None,
        )


def _first_positive(config: object, *names: str) -> int | None:
    values = (getattr(config, name, None) for name in names)
    return next((value for value in values if isinstance(value, int) and value > 0), None)


def _vocab_size(model: Model, config: object) -> int | None:
    try:
        return _first_positive(model.get_input_embeddings(), "num_embeddings")
    except NotImplementedError:
        return _first_positive(config, "vocab_size")


def _classes(model: Model) -> int | None:
    """The number of classes. None for a model without a classification head, or one that regresses a single number."""
    has_head = type(model).__name__.endswith(("Classification", "Segmentation", "Detection"))
    is_regression = model.config.num_labels == 1 and ModelInfo.of(model).task == "classes"
    if not has_head or is_regression or "grounding" in model.config.model_type:
        return None
    is_binary_map = model.config.num_labels == 1 and type(model).__name__.endswith("SemanticSegmentation")
    return 2 if is_binary_map else model.config.num_labels


def _max_positions(model: Model, config: object) -> int | None:
    if getattr(config, "position_biased_input", True) is False:
        return None  # DeBERTa's positions are then only relative.
    most = _first_positive(config, *_LIMITS)
    for name, module in model.named_modules():
        is_table = name.endswith("position_embeddings") and isinstance(module, torch.nn.Embedding)
        if is_table and most == module.num_embeddings and module.padding_idx is not None:
            return module.num_embeddings - module.padding_idx - 1  # RoBERTa counts from after its pad token.
    return most
