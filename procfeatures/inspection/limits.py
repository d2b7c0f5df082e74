"""The bounds that a model sets on its inputs, read from its configuration."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np
import torch

from procfeatures.collate.models import Model, ModelFacts
from procfeatures.compat import hf_processor

_LIMITS = ("max_position_embeddings", "max_encoder_position_embeddings", "max_seq_len")
_LABEL_LIMITS = ("max_target_positions", "max_decoder_position_embeddings", "max_position_embeddings")


@dataclass(frozen=True)
class Limits:
    """Without a model, none is known."""

    #: For a column of ids, how many different ones the model has.
    ids: Mapping[str, int] = field(default_factory=dict)
    #: Ids that stand for a picture or the like. They are replaced before they are looked up.
    placeholders: tuple[int, ...] = ()
    #: How many tokens it can predict, and how many classes.
    outputs: int | None = None
    classes: int | None = None
    regresses: bool = False
    #: Columns of ids that it takes beside `input_ids`, and which may have other bounds.
    own_ids: tuple[str, ...] = ()
    #: The most tokens in a text, and in a text of labels.
    tokens: int | None = None
    label_tokens: int | None = None
    video_frames: int | None = None
    audio_frames: int | None = None
    #: From the lengths of clips to the most labels that CTC can align to each.
    ctc_frames: Callable[[np.ndarray], np.ndarray] | None = None

    @classmethod
    def of(cls, model: Model) -> Limits:
        config, task = model.config, ModelFacts.of(model).task
        reader = getattr(config, "encoder", None) if config.is_encoder_decoder else None
        reader = config.get_text_config() if reader is None else reader
        writer = getattr(config, "decoder", None) if config.is_encoder_decoder else None
        writer = config.get_text_config() if writer is None else writer
        sizes = {"input_ids": _vocabulary(model, reader), "token_type_ids": _number(reader, "type_vocab_size")}
        names = [f"{kind}_token_{end}" for kind in ("image", "video", "audio") for end in ("id", "index")]
        source = _number(config, "max_source_positions") if config.model_type == "whisper" else None
        label_limits = _LABEL_LIMITS if config.is_encoder_decoder else ()
        return cls(
            ids={name: size for name, size in sizes.items() if size},
            placeholders=tuple(id for name in names if (id := _number(config, name))),
            outputs=_number(writer, "decoder_vocab_size", "tgt_vocab_size", "vocab_size"),
            classes=None if type(model).__name__.endswith("ForMultipleChoice") else _classes(model),
            regresses=task == "classes" and config.num_labels == 1,
            own_ids=tuple(name for name in inspect.signature(model.forward).parameters if name.endswith("_input_ids")),
            tokens=_positions(model, reader),
            label_tokens=_number(writer, *label_limits),
            video_frames=_number(config, "num_frames"),
            audio_frames=None if source is None else 2 * source,
            ctc_frames=hf_processor.ctc_frames(model) if task == "text" and not config.is_encoder_decoder else None,
        )


def _number(config: object, *names: str) -> int | None:
    values = (getattr(config, name, None) for name in names)
    return next((value for value in values if isinstance(value, int) and value > 0), None)


def _vocabulary(model: Model, config: object) -> int | None:
    try:
        return _number(model.get_input_embeddings(), "num_embeddings")
    except NotImplementedError:
        return _number(config, "vocab_size")


def _classes(model: Model) -> int | None:
    """None for a model without a head for classes, and for one that regresses a single number."""
    has_head = type(model).__name__.endswith(("Classification", "Segmentation", "Detection"))
    is_regression = model.config.num_labels == 1 and ModelFacts.of(model).task == "classes"
    if not has_head or is_regression or "grounding" in model.config.model_type:
        return None
    is_binary_map = model.config.num_labels == 1 and type(model).__name__.endswith("SemanticSegmentation")
    return 2 if is_binary_map else model.config.num_labels


def _positions(model: Model, config: object) -> int | None:
    if getattr(config, "position_biased_input", True) is False:
        return None  # DeBERTa's positions are then only relative.
    most = _number(config, *_LIMITS)
    for name, module in model.named_modules():
        is_table = name.endswith("position_embeddings") and isinstance(module, torch.nn.Embedding)
        if is_table and most == module.num_embeddings and module.padding_idx is not None:
            return module.num_embeddings - module.padding_idx - 1  # RoBERTa counts from after its pad token.
    return most
