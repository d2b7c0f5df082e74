"""A processor together with its options: which parts it has, which part each option reaches, and how to call it."""

import copy
import difflib
import inspect
from collections.abc import Collection, Mapping
from typing import Any

from procfeatures.compat import host
from procfeatures.errors import ProcFeaturesError, logger

# kind of input: (the base class of a part that takes it, the attributes under which a multimodal processor has one)
_PARTS = {
    "text": ("PreTrainedTokenizerBase", ("tokenizer",)),
    "videos": ("BaseVideoProcessor", ("video_processor",)),
    "images": ("ImageProcessingMixin", ("image_processor",)),
    "audio": ("FeatureExtractionMixin", ("audio_processor", "feature_extractor")),
}
TEXT_ARGUMENTS = ("text", "text_pair", "text_target", "text_pair_target")
# Audio extractors take these names too, with lengths in samples. At the top level they are meant for the text.
_TEXT_ALONE = ("padding", "truncation", "max_length", "pad_to_multiple_of")
# Tokenizers take these through **kwargs.
_TOKENIZER_EXTRAS = {"split_special_tokens", "max_target_length", "sanitize_control_tokens"}


def parts_of(processor: Any) -> dict[str, Any]:
    """The tokenizer, image processor and so on in a processor, by the kind of input that each takes."""
    bases = {cls.__name__ for cls in type(processor).__mro__}
    for kind, (base, _) in _PARTS.items():
        if base in bases:
            return {kind: processor}
    found = {
        kind: getattr(processor, name)
        for kind, (_, names) in _PARTS.items()
        for name in reversed(names)
        if "ProcessorMixin" in bases and getattr(processor, name, None) is not None
    }
    if not found:
        raise ProcFeaturesError(
            "Expected a transformers tokenizer, image processor, video processor, feature extractor or processor; "
            f"found {type(processor).__name__}. Load one with AutoProcessor.from_pretrained."
        )
    return found


def parameters(function: Any) -> set[str]:
    found = inspect.signature(function).parameters.values()
    return {p.name for p in found if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}


def accepted_by(kind: str, part: Any) -> set[str]:
    """The keyword arguments that one part acts on."""
    names = parameters(part.__call__) | host.part_options(part)
    if kind == "text":
        return names | _TOKENIZER_EXTRAS
    return (
        names
        | parameters(getattr(part, "preprocess", part.__call__))
        | ({"sampling_rate"} if kind == "audio" else set())
    )


class Wrapped:
    """`options[kind]` are the keyword arguments that reach that part."""

    def __init__(
        self, processor: Any, given: Mapping[str, Any], used: Collection[str] | None = None, chat: bool = False
    ) -> None:
        self.processor, self.parts = processor, parts_of(processor)
        self.multimodal = processor is not next(iter(self.parts.values()))
        self.routes, self._declared = host.declared_options(processor) if self.multimodal else (False, {})
        self.options: dict[str, dict[str, Any]] = {kind: {} for kind in self.parts}
        self.shared: dict[str, Any] = {}
        self.chat: dict[str, Any] = {}
        # The container is our concern, so return_tensors is accepted and has no effect.
        given = {name: value for name, value in given.items() if name != "return_tensors"}
        kinds = [kind for kind in self.parts if used is None or kind in used]
        for name, value in sorted(given.items(), key=lambda item: item[0].endswith("_kwargs")):
            self._route(name, value, kinds, chat)
        self._defer_padding()
        audio = self.options.get("audio", {})
        #: The rate that the user stated, which is taken for the rate of bare arrays.
        self.stated_rate = audio.pop("sampling_rate", None)
        if rate := getattr(self.parts.get("audio"), "sampling_rate", None):
            audio["sampling_rate"] = rate

    @property
    def name(self) -> str:
        return type(self.processor).__name__

    def accepted(self, kind: str) -> set[str]:
        declared = getattr(self._declared.get(f"{kind}_kwargs"), "__annotations__", ())
        return accepted_by(kind, self.parts[kind]) | set(declared)

    def arguments(self) -> set[str]:
        """Every name under which the processor might take a column."""
        names = set(self.parts).union(*map(self.accepted, self.parts))
        return names | (parameters(self.processor.__call__) - set(_PARTS) if self.multimodal else set())

    def __call__(self, arguments: Mapping[str, Any], tensors: str | None = "pt") -> Any:
        """Call the processor on a batch. `arguments` has a list for each input."""
        arguments = dict(arguments)
        if "messages" in arguments:
            return self._chat(arguments)
        if not self.multimodal:
            (kind,) = self.parts
            first = [] if kind == "text" else [arguments.pop(kind, None)]
            output = self.processor(*first, **arguments, **self.options[kind], return_tensors=tensors)
            return output if isinstance(output, Mapping) else {self.processor.model_input_names[0]: output}
        return self._target()(**arguments, **self._keywords(), return_tensors=tensors)

    def _chat(self, arguments: dict[str, Any]) -> Any:
        conversations = arguments.pop("messages")
        options = self._keywords() if self.multimodal else self.options["text"]
        options = {
            **self.chat,
            **{name: value for name, (value,) in arguments.items()},
            **host.chat_options(self.processor, options),
        }
        return self.processor.apply_chat_template(
            conversations, tokenize=True, return_dict=True, return_tensors="pt", **options
        )

    def _keywords(self) -> dict[str, Any]:
        if self.routes:
            nested = {f"{kind}_kwargs": dict(options) for kind, options in self.options.items() if options}
            return {**nested, **self.shared}
        # A processor that names an option may act on it too, as LayoutLMv3 does on return_overflowing_tokens.
        named = parameters(self.processor.__call__)
        return {**{n: v for n, v in self.options.get("text", {}).items() if n in named}, **self.shared}

    def _target(self) -> Any:
        """Some processors hand every option to every part. Those are called through parts that carry their own."""
        if self.routes:
            return self.processor
        target = copy.copy(self.processor)
        for kind, part in self.parts.items():
            for name in _PARTS[kind][1]:
                if vars(target).get(name) is part:
                    vars(target)[name] = _Bound(part, self.options[kind])
        return target

    def _route(self, name: str, value: Any, kinds: list[str], chat: bool) -> None:
        kind = name.removesuffix("_kwargs")
        if kind != name and kind in kinds:
            for option in value:
                if option not in self.accepted(kind):
                    raise self._unknown(f"{name}[{option!r}]", option, self.accepted(kind))
            self.options[kind].update({option: value[option] for option in value if option != "return_tensors"})
            return
        takers = [kind for kind in kinds if name in self.accepted(kind)]
        if self.multimodal and name in _TEXT_ALONE:
            if "text" not in takers:
                raise ProcFeaturesError(
                    f"processor_kwargs has {name!r}, which reaches only the text, and there is no text input. "
                    f'For audio, write "audio_kwargs": {{{name!r}: {value!r}}}.'
                )
            takers = ["text"]
        own = (parameters(self.processor.__call__) | set(self._declared)) if self.multimodal else set()
        own -= {*_PARTS, *(f"{kind}_kwargs" for kind in _PARTS)}
        if name in self._declared and name in own:
            self.shared[name] = value
        elif takers:
            for kind in takers:
                self.options[kind][name] = value
        elif name in own:
            self.shared[name] = value
        elif chat and self._template_takes(name):
            self.chat[name] = value
        else:
            raise self._unknown(repr(name), name, own.union(*map(self.accepted, kinds)))

    def _template_takes(self, name: str) -> bool:
        named = parameters(self.processor.apply_chat_template) - {"tokenize", "return_dict"}
        words = str(self.processor.chat_template).translate({ord(c): " " for c in "{}%()[].,|!=<>+-~'\"\\"}).split()
        return name in named or name in words

    def _unknown(self, label: str, name: str, known: set[str]) -> ProcFeaturesError:
        close = difflib.get_close_matches(name, sorted(known), 1)
        advice = f"Did you mean {close[0]!r}?" if close else f"It takes: {', '.join(sorted(known))}."
        return ProcFeaturesError(f"processor_kwargs has {label}, which {self.name} would ignore here. {advice}")

    def _defer_padding(self) -> None:
        longest = [kind for kind, options in self.options.items() if options.get("padding") in (True, "longest")]
        if not longest:
            return
        advice = ""
        if "text" in longest:
            text = self.options["text"]
            if text.get("padding_side", self.parts["text"].padding_side) != self.parts["text"].padding_side:
                raise ProcFeaturesError(
                    "With padding=True, Collator does the padding, and it does not see processor_kwargs. "
                    f"Set tokenizer.padding_side = {text['padding_side']!r} instead of passing padding_side."
                )
            # Without padding, a tokenizer would take max_length alone as a request to truncate.
            text.update(
                padding=False, **({"truncation": text.get("truncation") or False} if "max_length" in text else {})
            )
            if multiple := text.pop("pad_to_multiple_of", None):
                advice = f" Pass pad_to_multiple_of={multiple} to it."
        logger.warning(
            "padding=True means to the longest row of a batch, so rows are stored unpadded and Collator pads them.%s",
            advice,
        )


class _Bound:
    """A part that adds its own options to every call."""

    def __init__(self, part: Any, options: Mapping[str, Any]) -> None:
        self._part, self._options = part, options

    def __getattr__(self, name: str) -> Any:
        return getattr(self._part, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._part(*args, **{**kwargs, **self._options})
