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
Task = Literal["classes", "per token", "per frame", "next token", "text", "other"]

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
#: Language models that compare each token's logits with that token's own label. Most are an encoder-decoder's half.
UNSHIFTED = (
    *("xlm", "xlnet", "bart", "bigbird_pegasus", "blenderbot", "blenderbot_small", "marian", "mbart", "mvp"),
    *("pegasus", "plbart", "trocr"),
)
#: Contrastive models that read a text's last column, and were trained without a mask on texts padded to full length.
FULL_LENGTH = ("siglip", "siglip2")
#: The families whose processors go with a contrastive model, which gives a loss only for `return_loss=True`.
CONTRASTIVE = ("align", "altclip", "chinese_clip", "clap", "clip", "vision_text_dual_encoder", "x_clip", *FULL_LENGTH)
_USUAL_FULL_LENGTH = 64
#: Outputs that Qwen's processors add to those of their video processor. They hold one number for each video.
FOR_EACH_VIDEO = ("second_per_grid_ts", "video_second_per_grid")
#: The settings that name the class which carries no loss in a segmentation map.
IGNORE_INDICES = ("semantic_loss_ignore_index", "loss_ignore_index")
_USUAL_IGNORE_INDEX = 255
_USUAL_FRAME_STEP = 2  # SpeechT5 predicts this many spectrogram frames at a time.

# By the end of the name of a model's class.
_TASKS: dict[str, Task] = {
    "ForTokenClassification": "per token",
    "ForMaskedLM": "per token",
    "ForAudioFrameClassification": "per frame",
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
    #: The model's own configuration, and not a copy. It shows if the attention implementation is changed later.
    live_config: PretrainedConfig
    generates: bool
    #: Whether PEFT puts learnt tokens before each row, as prompt tuning and prefix tuning do.
    has_virtual_tokens: bool = False
    #: Whether the model is inside `DataParallel`, and whether its layers are spread over several devices.
    is_data_parallel: bool = False
    is_spread: bool = False
    dtype: torch.dtype = torch.float32
    #: The class of the module that counts positions along time, height and width, as in Qwen's models.
    position_module: type | None = None

    @classmethod
    def of(cls, given: torch.nn.Module) -> ModelInfo:
        model = unwrapped(given)
        adapters = [each for module in given.modules() for each in getattr(module, "peft_config", {}).values()]
        return cls(
            _own_class(model),
            copy.deepcopy(model.config),
            model.config,
            model.can_generate(),
            has_virtual_tokens=any(each.is_prompt_learning for each in adapters),
            is_data_parallel=isinstance(given, torch.nn.DataParallel),
            is_spread=len({weight.device for weight in model.parameters()}) > 1,
            dtype=model.dtype,
            position_module=next(
                (_own_class(each) for each in model.modules() if hasattr(each, "get_rope_index")), None
            ),
        )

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
    def attention(self) -> str:
        return hf_processor.attention_of(self.live_config.get_text_config())

    @property
    def uses_flash_attention(self) -> bool:
        return "flash" in self.attention

    @property
    def class_numbers(self) -> dict[str, int]:
        """The number of each class, by its name. A configuration may have only one of its two tables filled in."""
        by_number = {name: int(number) for number, name in (self.config.id2label or {}).items()}
        return {**by_number, **{name: int(number) for name, number in (self.config.label2id or {}).items()}}

    @property
    def regresses(self) -> bool:
        """Whether the model predicts one number for each row."""
        has_one_output = self.task == "classes" and self.config.num_labels == 1
        is_choosing = self.name.endswith("ForMultipleChoice")
        return has_one_output and not is_choosing and self.config.problem_type in (None, "regression")

    @property
    def finds_end_by_pad(self) -> bool:
        """Whether the model classifies a row by its last token that is not its configuration's pad token."""
        forward = inspect.unwrap(self.cls.forward)  # type: ignore[attr-defined]
        return self.task == "classes" and "pad_token_id" in forward.__code__.co_names

    @property
    def shifts_labels(self) -> bool:
        """Whether a language model compares each token's logits with the next token's label."""
        return self.type not in UNSHIFTED

    @property
    def balances_experts(self) -> bool:
        """Whether the loss has a term that spreads tokens over experts. Only a mask keeps padding out of it."""
        config = self.config.get_text_config()
        return bool(getattr(config, "output_router_logits", False) and getattr(config, "router_aux_loss_coef", True))

    @property
    def longest_pack(self) -> int | None:
        """Llama 4's temperature tuning counts places in the row, and not positions. None for other models."""
        config = self.config.get_text_config()
        return int(config.floor_scale) - 1 if getattr(config, "attn_temperature_tuning", False) else None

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


def _own_class(module: torch.nn.Module) -> type:
    """FSDP2 gives a module a subclass of its own, which cannot be pickled."""
    return next(each for each in type(module).__mro__ if not each.__module__.startswith("torch."))


@cache
def _parameters(cls: type, method: str) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(getattr(cls, method)).parameters


def target_settings(model: ModelInfo | None, images: SubProcessor | None, has_pixel_mask: bool) -> TargetSettings:
    reference = _box_reference(model, images, has_pixel_mask)
    return TargetSettings(images, reference, _ignore_index(model, images), has_model=model is not None)


def _box_reference(model: ModelInfo | None, images: SubProcessor | None, has_mask: bool) -> BoxReference:
    """`has_mask` decides for a family that is not in the table."""
    families = [] if model is None else [model.type]
    families += _families(images)
    known = [BOX_REFERENCES[family] for family in families if family in BOX_REFERENCES]
    if known:
        return known[0]
    return "image" if has_mask else "canvas"


def _families(processor: object) -> list[str]:
    """The packages that a processor's class and its bases live in."""
    return [cls.__module__.split(".")[-2] for cls in type(processor).__mro__ if "." in cls.__module__]


def full_length(model: ModelInfo | None, processor: object) -> int | None:
    """The length that every text must be padded to, without a mask. None for nearly all models."""
    if model is None:
        return _USUAL_FULL_LENGTH if set(_families(processor)) & set(FULL_LENGTH) else None
    is_listed = model.type.removesuffix("_text_model") in FULL_LENGTH
    return model.config.get_text_config().max_position_embeddings if is_listed else None


def is_contrastive(model: ModelInfo | None, processor: object) -> bool:
    if model is None:
        return bool(set(_families(processor)) & set(CONTRASTIVE))
    return model.takes("return_loss") and not model.takes("labels")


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
    #: Under LongRoPE, one document that is longer than this changes the rotary embeddings of its whole batch.
    short_tokens: int | None = None
    video_frames: int | None = None
    audio_frames: int | None = None
    #: Maps the lengths of audio clips to the most labels that CTC can align to each.
    ctc_frames: Callable[[np.ndarray], np.ndarray] | None = None

    @classmethod
    def of(cls, model: Model) -> ModelLimits:
        config = model.config
        info = ModelInfo.of(model)
        task = info.task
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
            regresses=info.regresses,
            own_ids=tuple(name for name in inspect.signature(model.forward).parameters if name.endswith("_input_ids")),
            tokens=_max_positions(model, encoder_config),
            label_tokens=_first_positive(decoder_config, *label_limits),
            short_tokens=_longrope_length(decoder_config),
            video_frames=_first_positive(config, "num_frames"),
            audio_frames=None if source is None else 2 * source,
            ctc_frames=hf_processor.ctc_frames(model) if task == "text" and not config.is_encoder_decoder else None,
        )


def _first_positive(config: object, *names: str) -> int | None:
    values = (getattr(config, name, None) for name in names)
    return next((value for value in values if isinstance(value, int) and value > 0), None)


def _longrope_length(config: object) -> int | None:
    rope = getattr(config, "rope_parameters", None) or {}
    return rope.get("original_max_position_embeddings") if rope.get("rope_type") == "longrope" else None


def _vocab_size(model: Model, config: object) -> int | None:
    try:
        return _first_positive(model.get_input_embeddings(), "num_embeddings")
    except NotImplementedError:
        return _first_positive(config, "vocab_size")


def _classes(model: Model) -> int | None:
    """The number of classes. None for a model without a classification head, or one that regresses a single number."""
    has_head = type(model).__name__.endswith(("Classification", "Segmentation", "Detection"))
    if not has_head or ModelInfo.of(model).regresses or "grounding" in model.config.model_type:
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
