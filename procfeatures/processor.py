"""`Processor`: wraps a transformers processor, and routes each of the user's keywords to the part that uses it.

A "part" is one of the sub-processors: the tokenizer, image processor, video processor or feature extractor.
"""

from __future__ import annotations

import copy
import difflib
import inspect
from collections.abc import Callable, Collection, Mapping
from functools import cached_property
from typing import Any

from procfeatures.compat import hf_processor
from procfeatures.compat.global_state import keep_tokenizer_settings
from procfeatures.compat.hf_processor import HFProcessor, Tokenizer, part_kwargs
from procfeatures.errors import ProcFeaturesError, logger
from procfeatures.hashing.objects import digest

#: For each kind of input, the attributes in which a multimodal processor may keep the part for it.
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

TEXT_ARGUMENTS = ("text", "text_pair", "text_target", "text_pair_target")
# Audio feature extractors take these keywords too, with lengths in samples. At the top level of `processor_kwargs` they
# apply only to the text.
_TEXT_ONLY_KEYWORDS = ("padding", "truncation", "max_length", "pad_to_multiple_of")
# A multimodal `apply_chat_template` looks for these at the top level, and may set them there itself.
_SEEN_BY_TEMPLATE = {
    "text": ("add_special_tokens", "sanitize_control_tokens"),
    "videos": ("num_frames", "fps", "do_sample_frames"),
}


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
        # `truncation` allows audio to be cut, even where the feature extractor has no such option.
        names |= {"sampling_rate", "truncation"}
    return names


def placeholder_ids(processor: HFProcessor | None) -> list[int]:
    """The ids of the tokens that stand for a multimodal processor's images, videos and audio."""
    ids = (getattr(processor, f"{kind}_token_id", None) for kind in ("image", "video", "audio"))
    return [id for id in ids if isinstance(id, int)]


class Processor:
    """A processor with its keyword arguments bound, so that a call needs only the inputs.

    Args:
        original: The transformers object.
        given: The user's `processor_kwargs`. One that would have no effect is refused.
        used: The kinds of input that calls will have. None means all that the processor takes.
        chat: Whether calls will go through the chat template.
    """

    def __init__(
        self,
        original: HFProcessor,
        given: Mapping[str, object] | None = None,
        used: Collection[str] | None = None,
        chat: bool = False,
    ) -> None:
        # Typed as `Any` because its methods depend on the kind of processor. See `parts` and `multimodal`.
        self.original: Any = original
        self.parts = parts_of(original)
        self.multimodal = all(part is not original for part in self.parts.values())
        self._routes_keywords, self._declared = (
            hf_processor.declared_kwargs(self.original) if self.multimodal else (False, {})
        )
        #: The keywords for each part, for the multimodal processor itself, and for the chat template.
        self.kwargs: dict[str, dict[str, Any]] = {kind: {} for kind in self.parts}
        self.shared_kwargs: dict[str, object] = {}
        self.chat_kwargs: dict[str, object] = {}
        #: Whether this is an image processor that takes the frames of a video, as VideoMAE's does.
        self.takes_frames = "images" in self.parts and "videos" in accepted_by("images", self.parts["images"])
        self.takes_frames &= not self.multimodal
        #: `num_frames` and `fps` for such a processor, which does not sample frames itself.
        self.frame_options: dict[str, object] = {}
        kinds = [kind for kind in self.parts if used is None or kind in used]
        if chat and given and "chat_template" in given:
            # Set first, because the template's variables are accepted as keywords too.
            self.chat_kwargs["chat_template"] = given["chat_template"]
        # `text_kwargs` and the like come last, so that they win over a name at the top level.
        for name, value in sorted((given or {}).items(), key=lambda item: item[0].endswith("_kwargs")):
            if name != "return_tensors":  # We choose the tensor type, so this keyword is accepted and ignored.
                self._route(name, value, kinds, chat)
        self._check_padding_side()
        self._defer_padding()
        text = self.kwargs.get("text", {})
        if chat and "max_length" in text and not text.get("padding"):
            # A tokenizer's own call truncates when it gets `max_length`, but `apply_chat_template` does not.
            text.setdefault("truncation", True)
        audio = self.kwargs.get("audio", {})
        #: The sampling rate in `processor_kwargs`. Bare audio arrays are assumed to have it.
        self.stated_rate: int | None = audio.pop("sampling_rate", None)
        if rate := getattr(self.parts.get("audio"), "sampling_rate", None):
            audio["sampling_rate"] = rate
        #: Whether the user allows long audio clips to be truncated.
        self.may_cut_audio = audio.get("truncation") not in (None, False, "do_not_truncate")
        if isinstance(audio.get("truncation"), bool) and not _takes_truncation(self.parts["audio"]):
            del audio["truncation"]
        self._enable_frame_sampling()

    @property
    def name(self) -> str:
        return type(self.original).__name__

    @property
    def tokenizer(self) -> Tokenizer | None:
        return self.parts.get("text")

    @property
    def is_tokenizer(self) -> bool:
        return self.original is self.tokenizer

    def cache_key(self) -> list[object]:
        """The key ignores the order of the options, except inside values that go to the chat template."""
        options = [
            _with_sorted_keys(self.kwargs),
            _with_sorted_keys(self.shared_kwargs),
            sorted(self.chat_kwargs.items()),
            sorted(self.frame_options.items()),
        ]
        return [self._digest, *options, self.stated_rate, self.may_cut_audio]

    @cached_property
    def _digest(self) -> str:
        return digest(self.original)

    def setting(self, kind: str, name: str, default: object = None) -> Any:
        """An option of one part: the value from `processor_kwargs`, or else the part's own attribute."""
        return self.kwargs[kind].get(name, getattr(self.parts[kind], name, default))

    def with_options(self, kind: str, **options: object) -> Processor:
        copied = copy.copy(self)
        copied.kwargs = {**self.kwargs, kind: {**self.kwargs[kind], **options}}
        return copied

    def accepted(self, kind: str) -> set[str]:
        declared = getattr(self._declared.get(f"{kind}_kwargs"), "__annotations__", ())
        return accepted_by(kind, self.parts[kind]) | set(declared)

    def arguments(self) -> set[str]:
        """Every name under which the processor might take a column."""
        names = set(self.parts).union(*map(self.accepted, self.parts))
        if self.multimodal:
            names |= parameters(self.original.__call__) - set(ATTRIBUTES)
        return names

    def __call__(self, arguments: Mapping[str, list], tensors: str | None = "pt") -> Mapping[str, Any]:
        """Call the processor on a batch. `arguments` has a list for each input."""
        arguments = dict(arguments)
        if "messages" in arguments:
            return self._chat(arguments)
        if self.multimodal:
            return self._callable()(**arguments, **self._keywords(), return_tensors=tensors)
        (kind,) = self.parts
        first = [] if kind == "text" else [arguments.pop(kind, None)]
        output = self.original(*first, **arguments, **self.kwargs[kind], return_tensors=tensors)
        return output if isinstance(output, Mapping) else {self.original.model_input_names[0]: output}

    def _chat(self, arguments: dict[str, list]) -> Mapping[str, object]:
        conversations = arguments.pop("messages")
        for_the_call = self._chat_keywords()
        kwargs = {
            **self.chat_kwargs,
            **{name: value for name, (value,) in arguments.items()},
            **hf_processor.chat_kwargs(self.original, for_the_call),
        }
        return self.original.apply_chat_template(
            conversations, tokenize=True, return_dict=True, return_tensors="pt", **kwargs
        )

    def _chat_keywords(self) -> dict[str, object]:
        if not self.multimodal:
            return {name: value for name, value in self.kwargs["text"].items() if name != "add_special_tokens"}
        keywords = self._keywords()
        for kind, names in _SEEN_BY_TEMPLATE.items():
            nested: Any = keywords.get(f"{kind}_kwargs", {})
            keywords.update({name: nested.pop(name) for name in names if name in nested})
        return keywords

    def _keywords(self) -> dict[str, object]:
        if self._routes_keywords:
            nested = {f"{kind}_kwargs": dict(kwargs) for kind, kwargs in self.kwargs.items() if kwargs}
            return {**nested, **self.shared_kwargs}
        # A processor that names a keyword may act on it too, as LayoutLMv3 does on return_overflowing_tokens.
        named = parameters(self.original.__call__)
        return {**{n: v for n, v in self.kwargs.get("text", {}).items() if n in named}, **self.shared_kwargs}

    def _callable(self) -> Callable[..., Mapping[str, object]]:
        """The object to call. Some processors pass every keyword to every part, so we bind each part to its own."""
        if self._routes_keywords:
            return self.original
        copied = copy.copy(self.original)
        for kind, part in self.parts.items():
            for name in ATTRIBUTES[kind]:
                if vars(copied).get(name) is part:
                    vars(copied)[name] = _BoundPart(part, self.kwargs[kind])
        return copied

    def _route(self, name: str, value: Any, kinds: list[str], chat: bool) -> None:
        kind = name.removesuffix("_kwargs")
        if kind != name and kind in kinds:
            for inner in value:
                if inner not in self.accepted(kind):
                    raise self._unknown_keyword(f"{name}[{inner!r}]", inner, self.accepted(kind))
            self.kwargs[kind].update({inner: value[inner] for inner in value if inner != "return_tensors"})
            return
        accepting = [kind for kind in kinds if name in self.accepted(kind)]
        if self.multimodal and name in _TEXT_ONLY_KEYWORDS:
            if "text" not in accepting:
                raise ProcFeaturesError(
                    f"processor_kwargs has {name!r}, which reaches only the text, and there is no text input. "
                    f'For audio, write "audio_kwargs": {{{name!r}: {value!r}}}.'
                )
            accepting = ["text"]
        own = (parameters(self.original.__call__) | set(self._declared)) if self.multimodal else set()
        own -= {*ATTRIBUTES, *(f"{kind}_kwargs" for kind in ATTRIBUTES)}
        if name in self._declared and name in own:
            self.shared_kwargs[name] = value
        elif accepting:
            for kind in accepting:
                self.kwargs[kind][name] = value
        elif name in ("num_frames", "fps") and self.takes_frames:
            self.frame_options[name] = value
        elif name in own:
            self.shared_kwargs[name] = value
        elif chat and self._template_takes(name):
            self.chat_kwargs[name] = value
        else:
            raise self._unknown_keyword(repr(name), name, own.union(*map(self.accepted, kinds)))

    def _template_takes(self, name: str) -> bool:
        named = parameters(self.original.apply_chat_template) - {"tokenize", "return_dict"}
        templates = str([self.original.chat_template, self.chat_kwargs.get("chat_template")]).replace("\\n", " ")
        words = templates.translate({ord(c): " " for c in "{}%()[].,|!=<>+-~'\"\\"}).split()
        return name in named or name in words

    def _unknown_keyword(self, label: str, name: str, known: set[str]) -> ProcFeaturesError:
        close = difflib.get_close_matches(name, sorted(known), 1)
        advice = f"Did you mean {close[0]!r}?" if close else f"It takes: {', '.join(sorted(known))}."
        return ProcFeaturesError(f"processor_kwargs has {label}, which {self.name} would ignore here. {advice}")

    def _enable_frame_sampling(self) -> None:
        """Without `do_sample_frames`, a video processor takes all frames whatever number it is given."""
        videos = self.kwargs.get("videos", {})
        asked = [name for name in ("num_frames", "fps") if videos.get(name) is not None]
        if asked and not videos.setdefault("do_sample_frames", True):
            raise ProcFeaturesError(
                f"processor_kwargs has {asked[0]!r}, which do_sample_frames=False turns off. Remove one."
            )

    def _check_padding_side(self) -> None:
        text = self.kwargs.get("text", {})
        side = text.get("padding_side")
        if side is not None and side != self.parts["text"].padding_side and text.get("padding") != "max_length":
            raise ProcFeaturesError(
                "Collator does the padding here, and it does not see processor_kwargs. "
                f"Set tokenizer.padding_side = {side!r} instead of passing padding_side."
            )

    def _defer_padding(self) -> None:
        longest = [kind for kind, kwargs in self.kwargs.items() if kwargs.get("padding") in (True, "longest")]
        if not longest:
            return
        advice = ""
        if "text" in longest:
            text = self.kwargs["text"]
            text["padding"] = False
            if "max_length" in text and not text.get("truncation"):
                text["truncation"] = False  # Without padding, max_length alone would be a request to truncate.
            if multiple := text.pop("pad_to_multiple_of", None):
                advice = f" Pass pad_to_multiple_of={multiple} to Collator."
        logger.warning(
            "padding=True is left to Collator, which pads to the longest row of each batch. Rows stay unpadded.%s",
            advice,
        )


def _with_sorted_keys(value: object) -> object:
    return {name: _with_sorted_keys(value[name]) for name in sorted(value, key=str)} if type(value) is dict else value


def _takes_truncation(extractor: Any) -> bool:
    """Whether `truncation` is a flag of this extractor. AST has no such option, and CLAP's names a method instead."""
    return "truncation" in parameters(extractor.__call__) and not isinstance(
        getattr(extractor, "truncation", None), str
    )


class _BoundPart:
    """A part that adds its own keywords to every call."""

    def __init__(self, part: Callable[..., object], kwargs: Mapping[str, object]) -> None:
        self._part = part
        self._kwargs = kwargs

    def __getattr__(self, name: str) -> object:
        return getattr(self._part, name)

    def __call__(self, *args: object, **kwargs: object) -> object:
        return self._part(*args, **{**kwargs, **self._kwargs})


def special_token_affixes(tokenizer: Tokenizer) -> tuple[list[int], list[int]]:
    """The special tokens that a tokenizer puts before and after every text."""
    try:
        with keep_tokenizer_settings(tokenizer):
            whole, bare = (tokenizer.encode("a", add_special_tokens=add) for add in (True, False))
    except Exception:  # The tokenizer needs more than a string, such as words with boxes.
        ends = tokenizer.cls_token_id, tokenizer.sep_token_id
        return ([], []) if None in ends else ([ends[0]], [ends[1]])
    start = next((at for at in range(len(whole)) if whole[at : at + len(bare)] == bare), 0)
    return whole[:start], whole[start + len(bare) :]
