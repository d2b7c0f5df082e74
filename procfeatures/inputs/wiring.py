"""Which column goes to which argument of the processor."""

from collections.abc import Mapping, Sequence

from datasets import Features

from procfeatures.columns.marks import innermost, is_string
from procfeatures.compat.hf_dataset import Feature
from procfeatures.errors import ProcFeaturesError
from procfeatures.inputs import text
from procfeatures.inputs.audio import Audio
from procfeatures.inputs.chat import Chat
from procfeatures.inputs.dialogues import Dialogues, is_dialogue
from procfeatures.inputs.images import Images
from procfeatures.inputs.maps import Maps
from procfeatures.inputs.modality import Modality
from procfeatures.inputs.objects import Objects
from procfeatures.inputs.processor import TEXT_ARGUMENTS, Processor
from procfeatures.inputs.video import Videos

#: For each argument, the columns that feed it. Several columns make one row of several pictures or clips.
Wiring = dict[str, tuple[str, ...]]

MEDIA: dict[str, type[Modality]] = {"images": Images, "audio": Audio, "videos": Videos}
MAPS = ("segmentation_maps", "trimaps")
# Arguments that are data and not settings. A column of one of these names goes to it, if the processor takes it.
_COMPANIONS = (*TEXT_ARGUMENTS[1:], *MAPS, "annotations", "boxes", "word_labels", "suffix", "video_metadata")
# Settings that hold for a whole call, and so cannot come from a column.
_SETTINGS = {"padding", "truncation", "max_length", "stride", "size", "sampling_rate", "return_tensors"}
_FILE_NAMES = ("path", "file", "file_name", "filename", "file_path", "filepath", "bytes")


def parse_wiring(given: object, processor: Processor, dialogues: Dialogues) -> Wiring:
    """`inputs=` in its one spelling."""
    if isinstance(given, Mapping):
        wiring = {name: (columns,) if isinstance(columns, str) else tuple(columns) for name, columns in given.items()}
    elif isinstance(given, Sequence):
        wiring = _by_position((given,) if isinstance(given, str) else tuple(given), processor, dialogues)
    else:
        raise ProcFeaturesError(f"inputs= takes a column name, a list or a dict, not {given!r}.")
    known = processor.arguments() - _SETTINGS
    if "text" in processor.parts:
        known |= {"word_labels", *(dialogues.arguments if is_dialogue(wiring) else ["messages"])}
        dialogues.check(wiring)
    if hasattr(processor.tokenizer, "set_prefix_tokens"):
        known.add("language")
    for argument, columns in wiring.items():
        if argument not in known or (argument in TEXT_ARGUMENTS and "text" not in processor.parts):
            usable = [name for name in (*processor.parts, "messages", *_COMPANIONS) if name in known]
            raise ProcFeaturesError(f"{processor.name} would ignore the input {argument!r}. Its inputs are {usable}.")
        if len(columns) != 1 and argument not in MEDIA:
            raise ProcFeaturesError(f"The input {argument!r} takes one column, not {list(columns)}.")
    return wiring


def infer_wiring(features: Features, processor: Processor, dialogues: Dialogues) -> Wiring:
    """All of the processor's inputs, from the columns' names and features."""
    found = _find_media(features, processor, () if processor.multimodal else _FILE_NAMES)
    found.update({name: name for name in _COMPANIONS if name in features and name in processor.arguments()})
    if "text" in processor.parts:
        found = {**_find_text(features, processor, found, dialogues), **found}
    if not found.keys() & processor.parts.keys() and not is_dialogue(found):
        kind = next(iter(processor.parts))
        raise ProcFeaturesError(
            f"Found no {' or '.join(processor.parts)} column for {processor.name} among {dict(features)}. "
            f"Name it, as in inputs={ {kind: next(iter(features), '...')} }."
        )
    return parse_wiring(found, processor, dialogues)


def infer_media(features: Features, processor: Processor) -> Wiring:
    """Only the pictures, clips and videos among the processor's inputs, of which there may be none."""
    return {argument: (column,) for argument, column in _find_media(features, processor, ()).items()}


def kinds_used(wiring: Wiring, processor: Processor) -> set[str]:
    if is_dialogue(wiring):
        return set(processor.parts)
    kinds = {"text" if argument in TEXT_ARGUMENTS else argument.removesuffix("_target") for argument in wiring}
    return kinds & set(processor.parts)


def _by_position(columns: tuple[str, ...], processor: Processor, dialogues: Dialogues) -> Wiring:
    media = [kind for kind in processor.parts if kind in MEDIA]
    if not columns:
        return {}
    if len(columns) == 1 and columns[0] in (*Chat.names, *dialogues.conversations) and "text" in processor.parts:
        return {"messages": columns}
    if len(columns) == 2 and not media and (dialogues.labels or not set(columns).isdisjoint(dialogues.conversations)):
        return {"prompt": columns[:1], "completion": columns[1:]}
    if not media and len(columns) <= 2:
        return {argument: (column,) for argument, column in zip(TEXT_ARGUMENTS, columns, strict=False)}
    if media and not processor.multimodal:
        return {media[0]: columns}
    example = dict(zip([*media, "text"] if media else TEXT_ARGUMENTS, columns, strict=False))
    raise ProcFeaturesError(f"Say which argument of {processor.name} each column goes to, as in inputs={example}.")


def _find_media(features: Features, processor: Processor, other_names: Sequence[str]) -> dict[str, str]:
    found: dict[str, str] = {}
    for kind, modality in MEDIA.items():
        candidates = _candidates(features, modality, other_names) if kind in processor.parts else []
        if "segmentation_maps" in processor.arguments() and set(candidates) - set(Maps.names):
            candidates = [name for name in candidates if name not in Maps.names]
        if len(candidates) > 1:
            raise _ambiguous(processor, [{**found, kind: name} for name in candidates])
        if candidates:
            found[kind] = candidates[0]
    if "images" in found and "segmentation_maps" in processor.arguments():
        maps = [name for name in Maps.names if name in features and _may_be_a_map(name, features[name])]
        if maps and maps[0] != found["images"]:
            found["segmentation_maps"] = maps[0]
    return found


def _may_be_a_map(name: str, feature: Feature) -> bool:
    """Under a name that a class may have too, only a picture is one."""
    is_path = is_string(feature) and not name.startswith(("label", "annotation"))
    return Maps.holds(feature) or is_path


def with_language(wiring: Wiring, features: Features, processor: Processor) -> Wiring:
    """Without it, Whisper's transcripts would all start with the token of one language."""
    is_wanted = hasattr(processor.tokenizer, "set_prefix_tokens") and "text" in wiring and "language" in features
    return {**wiring, "language": wiring.get("language", ("language",))} if is_wanted else wiring


def with_objects(wiring: Wiring, features: Features, processor: Processor) -> Wiring:
    """`wiring` with the column that `box_format=` is about."""
    if "annotations" not in processor.arguments() or "images" not in wiring:
        raise ProcFeaturesError(f"box_format= is for detectors, and {processor.name} would take no boxes here.")
    if "annotations" in wiring:
        return wiring
    found = ["objects"] if "objects" in features else objects_in(features)
    if len(found) != 1:
        raise ProcFeaturesError(
            f'box_format= needs one column of {{"bbox", "category"}}, and the columns are {list(features)}. Name it, '
            'as in inputs={"images": "image", "annotations": "objects"}.'
        )
    return {**wiring, "annotations": (found[0],)}


def objects_in(features: Features) -> list[str]:
    return [name for name, feature in features.items() if Objects.holds(feature)]


def _candidates(features: Features, modality: type[Modality], other_names: Sequence[str]) -> list[str]:
    """The columns that are likeliest to hold one kind of input. A feature says more than a name."""
    typed = [name for name, feature in features.items() if modality.holds(feature)]
    named = [name for name in features if name.lower() in modality.names]
    both = [name for name in typed if name in named]
    others = [name for name in features if name.lower() in other_names]
    return next((names for names in (both, typed, named) if names), others)


def _find_text(features: Features, processor: Processor, found: dict[str, str], dialogues: Dialogues) -> dict[str, str]:
    strings = [name for name, f in features.items() if is_string(innermost(f)) and name not in found.values()]
    by_lower = {name.lower(): name for name in strings}
    choices = [
        {argument: by_lower[name] for argument, name in usual.items()}
        for usual in text.USUAL
        if set(usual.values()) <= set(by_lower)
    ]
    choices = [a for a in choices if not any(set(a.values()) < set(b.values()) for b in choices)]
    choices += dialogues.named()
    if not choices or dialogues.labels not in (None, "all"):
        spoken = dialogues.choices()
        choices = spoken if spoken else choices
    if not choices:
        choices = [{"text": name} for name in strings]
        # Beside pictures or audio, a string column of an unusual name is as likely a file name as a caption.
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
