"""The parts of a transformers processor, and the keywords that each acts on."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

from procfeatures.compat.hf_processor import HFProcessor, part_kwargs
from procfeatures.errors import ProcFeaturesError

#: For each kind of input, the attributes under which a multimodal processor has the part that takes it.
ATTRIBUTES = {
    "text": ("tokenizer",),
    "videos": ("video_processor",),
    "images": ("image_processor",),
    "audio": ("audio_processor", "feature_extractor"),
}
_BASE_CLASSES = {
    "text": "PreTrainedTokenizerBase",
    "videos": "BaseVideoProcessor",
    "images": "ImageProcessingMixin",
    "audio": "FeatureExtractionMixin",
}
# Tokenizers take these through **kwargs.
_TOKENIZER_EXTRAS = {"split_special_tokens", "max_target_length", "sanitize_control_tokens"}


def parts_of(processor: HFProcessor) -> dict[str, Any]:
    """The tokenizer, image processor and so on in a processor, by the kind of input that each takes."""
    bases = {cls.__name__ for cls in type(processor).__mro__}
    for kind, base in _BASE_CLASSES.items():
        if base in bases:
            return {kind: processor}
    found = {
        kind: getattr(processor, name)
        for kind, names in ATTRIBUTES.items()
        for name in reversed(names)
        if "ProcessorMixin" in bases and getattr(processor, name, None) is not None
    }
    if not found:
        raise ProcFeaturesError(
            "Expected a transformers tokenizer, image processor, video processor, feature extractor or processor; "
            f"found {type(processor).__name__}. Load one with AutoProcessor.from_pretrained."
        )
    return found


def parameters(function: Callable[..., object]) -> set[str]:
    found = inspect.signature(function).parameters.values()
    return {p.name for p in found if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}


def accepted_by(kind: str, part: Any) -> set[str]:
    """The keyword arguments that one part acts on."""
    names = parameters(part.__call__) | part_kwargs(part)
    if kind == "text":
        return names | _TOKENIZER_EXTRAS
    names |= parameters(getattr(part, "preprocess", part.__call__))
    if kind == "audio":
        names |= {"sampling_rate", "truncation"}  # The second is the user's consent to a cut, whoever makes it.
    return names


def placeholder_ids(processor: HFProcessor | None) -> list[int]:
    """The tokens that stand for a multimodal processor's pictures, videos and clips."""
    ids = (getattr(processor, f"{kind}_token_id", None) for kind in ("image", "video", "audio"))
    return [id for id in ids if isinstance(id, int)]
