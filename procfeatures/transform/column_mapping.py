"""The column mapping, which says which column goes to which argument of the processor: parsed or inferred."""

from collections.abc import Mapping, Sequence
from itertools import permutations

from datasets import Features

from procfeatures.chat import find_columns
from procfeatures.chat.columns import ChatColumns
from procfeatures.chat.formats import SIDES, Choice, is_dialogue
from procfeatures.chat.media import ChatModality
from procfeatures.chat.template import Template
from procfeatures.columns.features import innermost, is_leaf, is_string, plain_name
from procfeatures.columns.roles import is_labels
from procfeatures.errors import ProcFeaturesError
from procfeatures.modalities import segments, text
from procfeatures.modalities.base import ColumnMapping
from procfeatures.modalities.registry import MEDIA
from procfeatures.processor import TEXT_ARGUMENTS, Processor
from procfeatures.targets.base import Search
from procfeatures.targets.registry import OWN_ARGUMENTS, TARGETS
from procfeatures.transform import find_media

# Arguments that are data and not settings. A column of one of these names goes to it, if the processor takes it.
_TARGET_ARGUMENTS = tuple(argument for target in TARGETS for argument in target.arguments)
_COMPANIONS = (*TEXT_ARGUMENTS[1:], *_TARGET_ARGUMENTS, "boxes", "suffix", "video_metadata")
# Settings that hold for a whole call, and so cannot come from a column.
_SETTINGS = {"padding", "truncation", "max_length", "stride", "size", "sampling_rate", "return_tensors"}
_LANGUAGE_NAMES = ("language", "locale", "lang")


class Ambiguous(ProcFeaturesError):
    """Several column mappings are possible. `build.py` tries each, and tells the user of those that work."""

    def __init__(self, choices: list[Choice]) -> None:
        super().__init__(f"Cannot tell which columns to read. Pass one of these as inputs=: {choices}.")
        self.choices = choices


def find_mapping(search: Search, template: Template) -> ColumnMapping:
    """The mapping that `inputs=` gives or that the columns suggest."""
    options = search.options
    processor = search.processor
    chat = ChatColumns(search.features, template, options.labels, search.sample)
    if options.inputs is not None:
        mapping = detect_targets(parse_mapping(options.inputs, processor, chat), search)
    elif options.function is not None:
        mapping = infer_media(search)  # A function picks its own text.
    else:
        mapping = infer_mapping(search, chat)
    if options.function is not None:
        return mapping
    named = set(mapping) if options.inputs is not None else set()
    # An argument that `processor_kwargs` sets for all rows does not also come from a column.
    given = set(options.processor_kwargs or ()) - named
    mapping = {argument: columns for argument, columns in mapping.items() if argument not in given}
    return with_language(mapping, search.features, processor)


def with_dialogue_columns(mapping: ColumnMapping, template: Template, search: Search) -> ColumnMapping:
    """Add the other columns that belong to a conversation. Each split has its own."""
    if not is_dialogue(mapping):
        return mapping
    chat = ChatColumns(search.features, template, search.options.labels, search.sample)
    whole = _with_media(find_columns.with_companions(chat, mapping), search)
    given = set(search.options.processor_kwargs or ()) - set(mapping)
    return {name: columns for name, columns in whole.items() if name not in given}


def columns_in(inputs: object) -> set[str]:
    """The columns that `inputs=` names, in any of its forms."""
    if isinstance(inputs, str):
        return {inputs}
    if isinstance(inputs, Mapping):
        return columns_in(list(inputs.values()))
    return {name for each in inputs for name in columns_in(each)} if isinstance(inputs, Sequence) else set()


def parse_mapping(given: object, processor: Processor, chat: ChatColumns) -> ColumnMapping:
    """Validate `inputs=`, and convert any of its forms to a `ColumnMapping`."""
    if isinstance(given, Mapping):
        mapping = {name: (columns,) if isinstance(columns, str) else tuple(columns) for name, columns in given.items()}
    elif isinstance(given, Sequence):
        mapping = _by_position((given,) if isinstance(given, str) else tuple(given), processor, chat)
    else:
        raise ProcFeaturesError(f"inputs= takes a column name, a list or a dict, not {given!r}.")
    if processor.takes_frames:
        mapping = {"images" if argument == "videos" else argument: columns for argument, columns in mapping.items()}
    known = processor.arguments() - _SETTINGS
    if "images" in mapping:
        known |= set(OWN_ARGUMENTS)
    if "audio" in mapping or "videos" in mapping or processor.takes_frames:
        known |= set(segments.ARGUMENTS)
    if "text" in processor.parts:
        known |= {"word_labels", *(find_columns.known_arguments(chat) if is_dialogue(mapping) else ["messages"])}
        find_columns.check_arguments(chat, mapping)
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
    found = _find_media(search)
    found.update({name: name for name in _COMPANIONS if name in features and name in processor.arguments()})
    with_targets = detect_targets({argument: (column,) for argument, column in found.items()}, search)
    found = {argument: column for argument, (column,) in with_targets.items()}
    if "text" in processor.parts:
        found = {**_find_text(search, found, chat), **found}
    if not found.keys() & processor.parts.keys() and not is_dialogue(found):
        kind = next(iter(processor.parts))
        raise ProcFeaturesError(
            f"Found no {' or '.join(processor.parts)} column for {processor.name} among {dict(features)}. "
            f"Name it, as in inputs={ {kind: '...'} }."
        )
    if "text" in found and found.keys().isdisjoint(MEDIA) and (lacking := find_media.transcribed_kind(processor)):
        raise ProcFeaturesError(
            f"Found no {lacking} column for {processor.name} among {dict(features)}. Name it, as in "
            f"inputs={ {lacking: '...', **found} }. To process only the text, pass inputs={found}."
        )
    return parse_mapping(found, processor, chat)


def infer_media(search: Search) -> ColumnMapping:
    """Infer only the image, audio and video inputs, with their targets. The result may be empty."""
    found = _find_media(search)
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
    holds_chats = plain_name(columns[0]) in ChatModality.names or columns[0] in chat.conversations
    if len(columns) == 1 and holds_chats and "text" in processor.parts:
        return {"messages": columns}
    if tuple(map(plain_name, columns)) == SIDES and chat.labels:
        return {side: (column,) for side, column in zip(SIDES, columns, strict=True)}
    if len(columns) == 2 and not media and (chat.labels or not set(columns).isdisjoint(chat.conversations)):
        return {"prompt": columns[:1], "completion": columns[1:]}
    if not media and len(columns) <= 2:
        return {argument: (column,) for argument, column in zip(TEXT_ARGUMENTS, columns, strict=False)}
    if media and not processor.multimodal:
        return {media[0]: columns}
    example = dict(zip([*media, "text"] if media else TEXT_ARGUMENTS, columns, strict=False))
    raise ProcFeaturesError(f"Say which argument of {processor.name} each column goes to, as in inputs={example}.")


def _find_media(search: Search) -> dict[str, str]:
    found: dict[str, str] = {}
    for kind in MEDIA:
        candidates = find_media.candidates(search, kind) if kind in search.processor.parts else []
        if len(candidates) > 1:
            raise Ambiguous([{**found, kind: name} for name in candidates])
        if candidates:
            found[kind] = candidates[0]
    return found


def _with_media(mapping: ColumnMapping, search: Search) -> ColumnMapping:
    """Add a conversation's images, audio and videos, even if the processor cannot take them: `Inputs` refuses those."""
    taken = {name for columns in mapping.values() for name in columns}
    free = Features({name: feature for name, feature in search.features.items() if name not in taken})
    for kind, modality in MEDIA.items():
        columns = [name for name in find_media.by_feature_or_name(free, modality) if _may_be_files(name, search)]
        if kind not in mapping and len(columns) > 1 and kind in search.processor.parts:
            chosen = {argument: names[0] for argument, names in mapping.items()}
            raise Ambiguous([{**chosen, kind: name} for name in columns])
        if kind not in mapping and columns:
            mapping = {**mapping, kind: tuple(columns)}
    return mapping


def _may_be_files(name: str, search: Search) -> bool:
    """False for a column of numbers or words that only has the name of a kind of media, such as a video's id."""
    if not is_string(innermost(search.features[name])):
        return not is_leaf(search.features[name])
    values = [str(row[name]) for row in search.sample([name]) if row[name]]
    return not values or any("." in value or "/" in value for value in values)


def with_language(mapping: ColumnMapping, features: Features, processor: Processor) -> ColumnMapping:
    """Add the column of languages for Whisper. Otherwise all transcripts would start with the same language token.

    The processor's own language wins over a locale, which may be one that Whisper lacks.
    """
    names = _LANGUAGE_NAMES if getattr(processor.tokenizer, "language", None) is None else _LANGUAGE_NAMES[:1]
    found = [name for name in names if name in features]
    is_wanted = hasattr(processor.tokenizer, "set_prefix_tokens") and "text" in mapping and found
    return {**mapping, "language": mapping.get("language", (found[0],))} if is_wanted else mapping


def _find_text(search: Search, found: dict[str, str], chat: ChatColumns) -> Choice:
    features = search.features
    strings = [name for name, f in features.items() if is_string(innermost(f)) and name not in found.values()]
    usual = [choice for choice in text.USUAL if set(choice.values()) <= set(strings)]
    usual = [a for a in usual if not any(set(a.values()) < set(b.values()) for b in usual)]
    choices = [*usual, *find_columns.choices_by_name(chat)]
    # A chat model's question is a turn, even beside a passage that would make a pair with it.
    is_question = (
        bool(usual) and all(each["text"] in ("question", "query") for each in usual) and not _has_labels(features)
    )
    if not choices or chat.labels not in (None, "all") or (is_question and chat.template.sources):
        choices = find_columns.choices(chat) or choices
    has_media = bool(found.keys() & MEDIA)
    if chat.labels not in (None, "all") and len(strings) > 1 and not any(map(is_dialogue, choices)):
        pairs = permutations(_likeliest_texts(strings, search), 2)
        keys = ("instruction", "output") if chat.template.sources else ("prompt", "completion")
        choices = [dict(zip(keys, pair, strict=True)) for pair in pairs]
    elif not choices:
        choices = [{"text": name} for name in strings]
        # Beside images or audio, a string column of an unusual name is as likely a file name as a caption.
        if not strings or has_media:
            choices.append({})
    elif len(choices) == 1 and choices == usual and not has_media and _has_labels(features):
        taken = [*choices[0].values(), *found.values()]
        choices += _with_other_texts(choices[0], [name for name in strings if name not in taken], search)
    if len(choices) > 1:
        raise Ambiguous([{**found, **choice} for choice in choices])
    return choices[0]


def _has_labels(features: Features) -> bool:
    return any(is_labels(name) or name in ("score", "relevance") for name in features)


def _likeliest_texts(strings: list[str], search: Search) -> list[str]:
    """At most three of the columns, so that the list of their pairs stays short."""
    rows = search.sample(strings)
    longest = sorted(strings, key=lambda name: -sum(len(row[name] or "") for row in rows))[:3]
    return [name for name in strings if name in longest]


def _with_other_texts(choice: Choice, others: list[str], search: Search) -> list[Choice]:
    """The choices that also read another column of sentences. A class may depend on it, as on a query."""
    others = [name for name in others if is_string(search.features[name]) and not text.is_metadata(name)]
    if not others or "text_pair" in choice:
        return []
    rows = search.sample([choice["text"], *others])
    texts = [row[choice["text"]] for row in rows]
    prose = [name for name in others if text.adds_prose([row[name] for row in rows], texts)]
    return [{"text": name, "text_pair": choice["text"]} for name in prose]
