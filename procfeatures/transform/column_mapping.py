"""The column mapping, which says which column goes to which argument of the processor: parsed or inferred."""

from collections.abc import Mapping, Sequence

from datasets import Features

from procfeatures.chat.formats import ChatColumns, is_dialogue
from procfeatures.chat.media import ChatModality
from procfeatures.columns.features import innermost, is_string
from procfeatures.errors import ProcFeaturesError
from procfeatures.modalities import text
from procfeatures.modalities.base import ColumnMapping, Modality
from procfeatures.modalities.registry import MEDIA
from procfeatures.processor import TEXT_ARGUMENTS, Processor
from procfeatures.targets.base import Search
from procfeatures.targets.registry import TARGETS

# Arguments that are data and not settings. A column of one of these names goes to it, if the processor takes it.
_TARGET_ARGUMENTS = tuple(argument for target in TARGETS for argument in target.arguments)
_COMPANIONS = (*TEXT_ARGUMENTS[1:], *_TARGET_ARGUMENTS, "boxes", "suffix", "video_metadata")
# Settings that hold for a whole call, and so cannot come from a column.
_SETTINGS = {"padding", "truncation", "max_length", "stride", "size", "sampling_rate", "return_tensors"}
_FILE_NAMES = ("path", "file", "file_name", "filename", "file_path", "filepath", "bytes")


def parse_mapping(given: object, processor: Processor, chat: ChatColumns) -> ColumnMapping:
    """Validate `inputs=`, and convert any of its forms to a `ColumnMapping`."""
    if isinstance(given, Mapping):
        mapping = {name: (columns,) if isinstance(columns, str) else tuple(columns) for name, columns in given.items()}
    elif isinstance(given, Sequence):
        mapping = _by_position((given,) if isinstance(given, str) else tuple(given), processor, chat)
    else:
        raise ProcFeaturesError(f"inputs= takes a column name, a list or a dict, not {given!r}.")
    known = processor.arguments() - _SETTINGS
    if "text" in processor.parts:
        known |= {"word_labels", *(chat.arguments if is_dialogue(mapping) else ["messages"])}
        chat.check(mapping)
    if hasattr(processor.tokenizer, "set_prefix_tokens"):
        known.add("language")
    for argument, columns in mapping.items():
        if argument not in known or (argument in TEXT_ARGUMENTS and "text" not in processor.parts):
            usable = [name for name in (*processor.parts, "messages", *_COMPANIONS) if name in known]
            raise ProcFeaturesError(f"{processor.name} would ignore the input {argument!r}. Its inputs are {usable}.")
        if len(columns) != 1 and argument not in MEDIA:
            raise ProcFeaturesError(f"The input {argument!r} takes one column, not {list(columns)}.")
    return mapping


def infer_mapping(search: Search, chat: ChatColumns) -> ColumnMapping:
    """Infer all of the processor's inputs from the columns' names and features."""
    features = search.features
    processor = search.processor
    found = _find_media(features, processor, () if processor.multimodal else _FILE_NAMES)
    found.update({name: name for name in _COMPANIONS if name in features and name in processor.arguments()})
    with_targets = detect_targets({argument: (column,) for argument, column in found.items()}, search)
    found = {argument: column for argument, (column,) in with_targets.items()}
    if "text" in processor.parts:
        found = {**_find_text(features, processor, found, chat), **found}
    if not found.keys() & processor.parts.keys() and not is_dialogue(found):
        kind = next(iter(processor.parts))
        raise ProcFeaturesError(
            f"Found no {' or '.join(processor.parts)} column for {processor.name} among {dict(features)}. "
            f"Name it, as in inputs={ {kind: next(iter(features), '...')} }."
        )
    return parse_mapping(found, processor, chat)


def infer_media(search: Search) -> ColumnMapping:
    """Infer only the image, audio and video inputs, with their targets. The result may be empty."""
    found = _find_media(search.features, search.processor, ())
    return detect_targets({argument: (column,) for argument, column in found.items()}, search)


def detect_targets(mapping: ColumnMapping, search: Search, per_split: bool = False) -> ColumnMapping:
    for target in TARGETS:
        if target.is_found_per_split == per_split:
            mapping = target.detect(mapping, search)
    return mapping


def kinds_used(mapping: ColumnMapping, processor: Processor) -> set[str]:
    if is_dialogue(mapping):
        return set(processor.parts)
    kinds = {"text" if argument in TEXT_ARGUMENTS else argument.removesuffix("_target") for argument in mapping}
    return kinds & set(processor.parts)


def _by_position(columns: tuple[str, ...], processor: Processor, chat: ChatColumns) -> ColumnMapping:
    media = [kind for kind in processor.parts if kind in MEDIA]
    if not columns:
        return {}
    if len(columns) == 1 and columns[0] in (*ChatModality.names, *chat.conversations) and "text" in processor.parts:
        return {"messages": columns}
    if len(columns) == 2 and not media and (chat.labels or not set(columns).isdisjoint(chat.conversations)):
        return {"prompt": columns[:1], "completion": columns[1:]}
    if not media and len(columns) <= 2:
        return {argument: (column,) for argument, column in zip(TEXT_ARGUMENTS, columns, strict=False)}
    if media and not processor.multimodal:
        return {media[0]: columns}
    example = dict(zip([*media, "text"] if media else TEXT_ARGUMENTS, columns, strict=False))
    raise ProcFeaturesError(f"Say which argument of {processor.name} each column goes to, as in inputs={example}.")


def _find_media(features: Features, processor: Processor, other_names: Sequence[str]) -> dict[str, str]:
    found: dict[str, str] = {}
    taken = [target for target in TARGETS if not processor.arguments().isdisjoint(target.arguments[:1])]
    target_names = {name for target in taken for name in target.names}
    for kind, modality in MEDIA.items():
        candidates = _candidates(features, modality, other_names) if kind in processor.parts else []
        if set(candidates) - target_names:
            candidates = [name for name in candidates if name not in target_names]
        if len(candidates) > 1:
            raise _ambiguous(processor, [{**found, kind: name} for name in candidates])
        if candidates:
            found[kind] = candidates[0]
    return found


def with_language(mapping: ColumnMapping, features: Features, processor: Processor) -> ColumnMapping:
    """Add the "language" column for Whisper. Otherwise all transcripts would start with the same language token."""
    is_wanted = hasattr(processor.tokenizer, "set_prefix_tokens") and "text" in mapping and "language" in features
    return {**mapping, "language": mapping.get("language", ("language",))} if is_wanted else mapping


def _candidates(features: Features, modality: type[Modality], other_names: Sequence[str]) -> list[str]:
    """The columns that most likely hold one kind of input. A matching feature outranks a matching name."""
    typed = [name for name, feature in features.items() if modality.holds(feature)]
    named = [name for name in features if name.lower() in modality.names]
    both = [name for name in typed if name in named]
    others = [name for name in features if name.lower() in other_names]
    return next((names for names in (both, typed, named) if names), others)


def _find_text(features: Features, processor: Processor, found: dict[str, str], chat: ChatColumns) -> dict[str, str]:
    strings = [name for name, f in features.items() if is_string(innermost(f)) and name not in found.values()]
    by_lower = {name.lower(): name for name in strings}
    choices = [
        {argument: by_lower[name] for argument, name in usual.items()}
        for usual in text.USUAL
        if set(usual.values()) <= set(by_lower)
    ]
    choices = [a for a in choices if not any(set(a.values()) < set(b.values()) for b in choices)]
    choices += chat.by_name()
    if not choices or chat.labels not in (None, "all"):
        choices = chat.choices() or choices
    if not choices:
        choices = [{"text": name} for name in strings]
        # Beside images or audio, a string column of an unusual name is as likely a file name as a caption.
        if not strings or found.keys() & MEDIA:
            choices.append({})
    if len(choices) > 1:
        raise _ambiguous(processor, [{**found, **choice} for choice in choices])
    return choices[0]


def _ambiguous(processor: Processor, choices: list[dict[str, str]]) -> ProcFeaturesError:
    lines = "".join(f"\n    inputs={choice}" for choice in choices)
    if set(processor.parts) == {"text"}:
        lines += '\nFor a pair of texts, write inputs=["first", "second"].'
    return ProcFeaturesError(f"Cannot tell which columns {processor.name} should read. The candidates are:{lines}")
