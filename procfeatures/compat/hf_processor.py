"""The private and undocumented names of transformers' processors that we use. A test pins each one.

transformers is imported for type checkers only, because importing it takes seconds.
"""

from __future__ import annotations

import copy
import inspect
import typing
from collections.abc import Callable, Mapping, Sized
from functools import cache
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import torch

if TYPE_CHECKING:
    import tokenizers
    from transformers import FeatureExtractionMixin, ImageProcessingMixin, PreTrainedTokenizerBase, ProcessorMixin

Tokenizer: TypeAlias = "PreTrainedTokenizerBase"
#: A tokenizer, an image or video processor, or a feature extractor.
SubProcessor: TypeAlias = "PreTrainedTokenizerBase | ImageProcessingMixin | FeatureExtractionMixin"
#: What users pass as `processor`: one part, or a multimodal processor that holds several.
HFProcessor: TypeAlias = "SubProcessor | ProcessorMixin"


def rust_tokenizer(tokenizer: object) -> tokenizers.Tokenizer | None:
    """The `tokenizers.Tokenizer` behind a tokenizer, if there is one."""
    backend = getattr(tokenizer, "__dict__", {}).get("_tokenizer")
    return backend if hasattr(backend, "no_padding") else None


def sampling_settings(model: object) -> dict[str, object]:
    """What makes a Unigram model draw its splits at random. Its JSON leaves these out."""
    settings = {name: getattr(model, name, None) for name in ("alpha", "nbest_size")}
    return {name: value for name, value in settings.items() if value is not None}


def drops_merges(tokenizer: object) -> bool:
    """Whether a tokenizer uses BPE dropout or Unigram sampling. Their random draws cannot be seeded."""
    model = getattr(rust_tokenizer(tokenizer), "model", None)
    return bool(getattr(model, "dropout", None) or getattr(model, "alpha", None))


def encodes_plainly(tokenizer: Tokenizer) -> bool:
    """Whether calling a tokenizer does nothing to a text except hand it to the Rust tokenizer."""
    cls = type(tokenizer)
    hooks = ("__call__", "_encode_plus", "_batch_encode_plus", "_convert_encoding", "_call_one")
    return rust_tokenizer(tokenizer) is not None and all(
        getattr(cls, hook).__module__.startswith("transformers.tokenization_utils")
        for hook in hooks
        if hasattr(cls, hook)
    )


def warn_if_too_long(tokenizer: Tokenizer, ids: Sized, max_length: int | None, verbose: bool) -> None:
    """The warning that a tokenizer's own call gives, once, for a text longer than its model takes."""
    tokenizer._eventual_warn_about_too_long_sequence(ids, max_length, verbose)  # type: ignore[arg-type]


def lasting_state(tokenizer: Tokenizer) -> dict[str, object]:
    """A tokenizer's attributes, except those that a call changes and those that duplicate its Rust tokenizer."""
    state = {name: value for name, value in vars(tokenizer).items() if name not in ("deprecation_warnings", "cache")}
    backend = rust_tokenizer(tokenizer)
    if backend is not None:
        # What comes before "added_tokens" is the padding and truncation of the latest call.
        settings, found, lasting = backend.to_str().partition('"added_tokens"')
        state.update(_tokenizer=lasting if found else settings, _vocab=None, _vocab_scores=None, _merges=None)
        state["_sampling"] = sampling_settings(backend.model)
    return state


def declared_kwargs(processor: Any) -> tuple[bool, dict[str, object]]:
    """Whether a multimodal processor routes `text_kwargs` and the like itself, and the keywords it declares."""
    # It routes them if its `__call__` uses `_merge_kwargs`, or calls the base class's `__call__`, which uses it.
    if not {"_merge_kwargs", "__call__"} & set(inspect.unwrap(type(processor).__call__).__code__.co_names):
        return False, {}
    last = list(inspect.signature(processor.__call__).parameters.values())[-1]
    declared: dict[str, object] = {}
    for kwargs in (*typing.get_args(last.annotation), getattr(processor, "valid_processor_kwargs", None)):
        declared.update(getattr(kwargs, "__annotations__", {}))
    return True, declared


def part_kwargs(part: SubProcessor) -> set[str]:
    """The keywords that an image or video processor declares."""
    return set(getattr(getattr(part, "valid_kwargs", None), "__annotations__", ()))


def image_backend(part: SubProcessor) -> str | None:
    """The library that an image processor computes with: "torchvision" or "pil"."""
    return getattr(part, "backend", "torchvision" if type(part).__name__.endswith("Fast") else "pil")


def replaced_methods(part: SubProcessor) -> dict[str, object] | None:
    """The methods of transformers' torchvision backend that an image processor has its own versions of.

    None for a processor that is not built on that backend.
    """
    names = ("TorchvisionBackend", "BaseImageProcessorFast")
    backend = next((cls for cls in type(part).__mro__ if cls.__name__ in names), None)
    if backend is None:
        return None
    replaced = {}
    for name, original in inspect.getmembers(backend, inspect.isfunction):
        own = vars(part).get(name, getattr(type(part), name))
        if own is not original and name != "__init__":
            replaced[name] = own
    return replaced


def takes_tensors_as_images(part: SubProcessor) -> bool:
    """Whether an image processor turns a PIL image into a tensor before it looks at it.

    The backend's `process_image` converts it first, and no class in transformers looks at the image before that. A
    method that the user has overridden might.
    """
    replaced = replaced_methods(part)
    if replaced is None or "process_image" in replaced:
        return False
    return all(str(getattr(method, "__module__", "")).startswith("transformers.") for method in replaced.values())


def chat_kwargs(processor: Tokenizer | ProcessorMixin, kwargs: Mapping[str, object]) -> dict[str, object]:
    """Keywords for the processor's own call, in the form in which `apply_chat_template` passes them on."""
    parameters = inspect.signature(processor.apply_chat_template).parameters
    holder = next((name for name in ("processor_kwargs", "tokenizer_kwargs") if name in parameters), None)
    if holder is None:
        return dict(kwargs)
    direct = {name: value for name, value in kwargs.items() if name in parameters}
    return {**direct, holder: {name: value for name, value in kwargs.items() if name not in direct}}


def ctc_frames(model: object) -> Callable[[np.ndarray], np.ndarray] | None:
    """A function from waveform lengths to the numbers of frames that a model like wav2vec2 outputs, or None."""
    count = getattr(model, "_get_feat_extract_output_lengths", None)
    return None if count is None else lambda samples: count(torch.tensor(samples, dtype=torch.int64)).numpy()


def template_variables(source: str) -> set[str]:
    """The names that a chat template reads and does not always assign first."""
    from jinja2.meta import find_undeclared_variables

    return find_undeclared_variables(parsed_template(source))


def parsed_template(source: str) -> Any:
    """The syntax tree of a chat template, which may use transformers' own Jinja tags."""
    from transformers.utils.chat_template_utils import _compile_jinja_template

    return _compile_jinja_template(source).environment.parse(source)


def attention_of(config: object) -> str:
    """The implementation of attention that a model with this configuration uses, such as "sdpa"."""
    return str(getattr(config, "_attn_implementation", ""))


def is_whispers(processor: HFProcessor, extractor: SubProcessor) -> bool:
    """Whether these are Whisper's own classes, and not subclasses of them."""
    classes = "WhisperProcessor", "WhisperFeatureExtractor"
    return _is_exactly(processor, "whisper", *classes) and _is_exactly(extractor, "whisper", *classes)


def is_wav2vec2s(extractor: SubProcessor) -> bool:
    """Whether this is wav2vec2's own feature extractor, which HuBERT and WavLM use too, and not a subclass of it."""
    return _is_exactly(extractor, "wav2vec2", "Wav2Vec2FeatureExtractor")


def _is_exactly(value: object, model: str, *classes: str) -> bool:
    package = type(value).__module__.rpartition(".")[0]
    return package == f"transformers.models.{model}" and type(value).__name__ in classes


def whisper_languages() -> dict[str, str]:
    """A mapping from each of Whisper's language names and codes to the language's code."""
    from transformers.models.whisper.tokenization_whisper import LANGUAGES, TO_LANGUAGE_CODE

    return {**TO_LANGUAGE_CODE, **{code: code for code in LANGUAGES}}


def batch_feature(outputs: dict[str, object]) -> Mapping[str, object]:
    """Wrap outputs in a `BatchFeature`, the type that a processor returns."""
    return _batch_feature_class()(outputs)


@cache
def _batch_feature_class() -> type:
    from transformers import BatchFeature

    return BatchFeature


def sampled_frames(part: Any, metadata: Mapping[str, Any], kwargs: Mapping[str, object]) -> np.ndarray:
    """The indices of the frames that a video processor would take from a file."""
    from transformers.video_utils import VideoMetadata

    return np.asarray(part.sample_frames(metadata=VideoMetadata(**metadata), **kwargs))


def direct_call(
    part: Any, image: object, kwargs: Mapping[str, object], normaliser: Callable[[Callable], Callable]
) -> Callable[[list[torch.Tensor]], list[dict[str, object]]]:
    """A function that calls the torchvision backend's `_preprocess` directly, on image tensors of one size.

    It uses the settings that the reference call on `image` passes to `_preprocess`. `normaliser` is given the
    processor's `rescale_and_normalize`, and returns a replacement for it.
    """
    copied = copy.copy(part)
    calls = []

    def record(images: list, *args: object, **settings: object) -> object:
        calls.append((args, settings))
        return part._preprocess(images, *args, **settings)

    copied._preprocess = record
    copied([image], **kwargs, return_tensors="pt")
    ((args, settings),) = calls
    copied.rescale_and_normalize = normaliser(part.rescale_and_normalize)

    def call(tensors: list[torch.Tensor]) -> list[dict[str, object]]:
        # Grouping stacks the images, and so does `return_tensors`. That is a needless copy for a single image.
        changes = {"return_tensors": None, "disable_grouping": len(tensors) == 1}
        output = type(part)._preprocess(copied, tensors, *args, **{**settings, **changes})
        return [{name: values[row][None] for name, values in output.items()} for row in range(len(tensors))]

    return call
