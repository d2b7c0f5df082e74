"""Which column goes to which argument of the processor, and reading those columns in the processor's form."""

from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa
from datasets import Features

from procfeatures.columns.marks import innermost
from procfeatures.errors import BadInput, ProcFeaturesError, cause, is_row_fault
from procfeatures.inputs import text
from procfeatures.inputs.audio import Audio
from procfeatures.inputs.chat import Chat, without_nulls
from procfeatures.inputs.images import Images, Maps
from procfeatures.inputs.modality import Modality, decoded, is_string
from procfeatures.inputs.processor import TEXT_ARGUMENTS, Wrapped
from procfeatures.inputs.video import Videos

MEDIA: dict[str, Any] = {"images": Images, "audio": Audio, "videos": Videos}
_MAPS = ("segmentation_maps", "trimaps")
# Arguments that are data and not options. A column of one of these names goes to it, if the processor takes it.
_COMPANIONS = (*TEXT_ARGUMENTS[1:], *_MAPS, "annotations", "boxes", "word_labels", "suffix", "video_metadata")
#: Inputs that may be absent from a row, or make no difference to it.
OPTIONAL = ("tools", "documents", "video_metadata")
# Options that hold for a whole call, and so cannot come from a column.
_OPTIONS = {"padding", "truncation", "max_length", "stride", "size", "sampling_rate", "return_tensors"}
_FILE_NAMES = ("path", "file", "file_name", "filename", "file_path", "filepath", "bytes")

# argument: the columns that feed it. Several columns make one row of several pictures or clips.
Wiring = dict[str, tuple[str, ...]]


def wire(features: Features, bare: Wrapped, given: Any, for_function: bool) -> Wiring:
    """Check `inputs=`, or infer it. A function picks its own text, so for one only media are inferred."""
    wiring = _infer(features, bare, for_function) if given is None else _parse(given, bare, for_function)
    known = (bare.arguments() - _OPTIONS) | ({"messages", "tools", "documents"} if "text" in bare.parts else set())
    for argument, columns in wiring.items():
        if argument not in known or (argument in TEXT_ARGUMENTS and "text" not in bare.parts):
            usable = [name for name in (*bare.parts, "messages", *_COMPANIONS) if name in known]
            raise ProcFeaturesError(f"{bare.name} would ignore the input {argument!r}. Its inputs are {usable}.")
        if len(columns) != 1 and argument not in MEDIA:
            raise ProcFeaturesError(f"The input {argument!r} takes one column, not {list(columns)}.")
    return wiring


def kinds_used(wiring: Wiring, bare: Wrapped) -> set[str]:
    if "messages" in wiring:
        return set(bare.parts)
    return {"text" if argument in TEXT_ARGUMENTS else argument.removesuffix("_target") for argument in wiring} & set(
        bare.parts
    )


def _parse(given: Any, bare: Wrapped, for_function: bool) -> Wiring:
    if isinstance(given, Mapping):
        if not given and not for_function:
            raise ProcFeaturesError("inputs= is empty. Name a column, or leave it out to have it inferred.")
        return {name: (columns,) if isinstance(columns, str) else tuple(columns) for name, columns in given.items()}
    if not isinstance(given, Sequence):
        raise ProcFeaturesError(f"inputs= takes a column name, a list or a dict, not {given!r}.")
    columns = (given,) if isinstance(given, str) else tuple(given)
    media = [kind for kind in bare.parts if kind in MEDIA]
    if not columns:
        return _parse({}, bare, for_function)
    if len(columns) == 1 and columns[0] in Chat.names and "text" in bare.parts:
        return {"messages": columns}
    if not media and len(columns) <= 2:
        return {argument: (column,) for argument, column in zip(TEXT_ARGUMENTS, columns, strict=False)}
    if media and not bare.multimodal:
        return {media[0]: columns}
    arguments = list(bare.parts) if media else TEXT_ARGUMENTS
    example = dict(zip(arguments, columns, strict=False))
    raise ProcFeaturesError(f"Say which argument of {bare.name} each column goes to, as in inputs={example}.")


def _infer(features: Features, bare: Wrapped, for_function: bool) -> Wiring:
    found: dict[str, str] = {}
    for kind in (kind for kind in MEDIA if kind in bare.parts):
        modality = MEDIA[kind]
        typed = [name for name, feature in features.items() if modality.holds(feature)]
        usual = [name for name in typed or features if name.lower() in modality.names]
        if not (typed or usual or bare.multimodal or for_function):
            usual = [name for name in features if name.lower() in _FILE_NAMES]
        candidates = usual or typed
        if len(candidates) > 1:
            raise _ambiguous(bare, [{**found, kind: name} for name in candidates])
        if candidates:
            found[kind] = candidates[0]
    if "images" in found and "segmentation_maps" in bare.arguments():
        maps = [name for name in Maps.names if name in features and Maps.holds(features[name])]
        if maps and maps[0] != found["images"]:
            found["segmentation_maps"] = maps[0]
    if not for_function:
        found.update({name: name for name in _COMPANIONS if name in features and name in bare.arguments()})
        if "text" in bare.parts:
            found = {**_infer_text(features, bare, found), **found}
        if not found.keys() & {*bare.parts, "messages"}:
            kind = next(iter(bare.parts))
            raise ProcFeaturesError(
                f"Found no {' or '.join(bare.parts)} column for {bare.name} among {dict(features)}. "
                f"Name it, as in inputs={ {kind: next(iter(features), '...')} }."
            )
    return {argument: (column,) for argument, column in found.items()}


def _infer_text(features: Features, bare: Wrapped, found: dict[str, str]) -> dict[str, str]:
    strings = [name for name, f in features.items() if is_string(innermost(f)) and name not in found.values()]
    by_lower = {name.lower(): name for name in strings}
    options = [
        {argument: by_lower[name] for argument, name in usual.items()}
        for usual in text.USUAL
        if set(usual.values()) <= set(by_lower)
    ]
    options = [a for a in options if not any(set(a.values()) < set(b.values()) for b in options)]
    tools = (
        {"tools": "tools"}
        if "tools" in features and "tools" in str(getattr(bare.processor, "chat_template", ""))
        else {}
    )
    options += [{"messages": name, **tools} for name in Chat.names if name in features]
    if len(options) == 1:
        return options[0]
    if not options and len(strings) == 1 and not found.keys() & MEDIA:
        return {"text": strings[0]}
    if not options and not strings:
        return {}
    # Beside pictures or audio, a string column of an unusual name is as likely a file name as a caption.
    options = options or [{"text": name} for name in strings] + [{}] * bool(found.keys() & MEDIA)
    raise _ambiguous(bare, [{**found, **option} for option in options])


def _ambiguous(bare: Wrapped, options: list[dict[str, str]]) -> ProcFeaturesError:
    lines = "".join(f"\n    inputs={option}" for option in options)
    pair = '\nFor a pair of texts, write inputs=["first", "second"].' if set(bare.parts) == {"text"} else ""
    return ProcFeaturesError(f"Cannot tell which columns {bare.name} should read. The candidates are:{lines}{pair}")


class Inputs:
    """Reads columns in the form that the processor expects."""

    def __init__(self, features: Features, wrapped: Wrapped, wiring: Wiring, for_function: bool) -> None:
        self.features, self.wiring, self.for_function = features, wiring, for_function
        self.media: dict[str, Any] = {kind: MEDIA[kind](wrapped) for kind in MEDIA if kind in wrapped.parts}
        # With a placeholder in the text for each picture or clip, the processor itself notices a missing one.
        self._placeholders = any(getattr(wrapped.processor, f"{n}_token", None) for n in ("image", "audio", "video"))
        self._placeholders &= wrapped.multimodal and not {"text", "messages"}.isdisjoint(wiring)
        self.modalities: dict[str, Modality] = {}
        for argument, columns in wiring.items():
            modality = self._modality(argument, wrapped)
            for column in columns:
                if column not in features:
                    raise ProcFeaturesError(
                        f"There is no column {column!r} for the input {argument!r}. The columns are {list(features)}."
                    )
                if modality is not None:
                    modality.check(column, features[column])
                    self.modalities[column] = modality

    def _modality(self, argument: str, wrapped: Wrapped) -> Modality | None:
        if argument in TEXT_ARGUMENTS:
            return None if self.for_function else text.Text(wrapped)
        if argument == "messages":
            return Chat(wrapped, self.media)
        return Maps(wrapped) if argument in _MAPS else self.media.get(argument.removesuffix("_target"))

    @property
    def columns(self) -> list[str]:
        return [column for columns in self.wiring.values() for column in columns]

    def read(self, table: pa.Table, column: str) -> list[Any]:
        """One column, prepared if it is an input. A row of several pictures or clips is a list."""
        feature, modality = self.features[column], self.modalities.get(column)
        try:
            if modality is None:
                return decoded(table[column], feature)
            return [self._load(modality, cell, feature) for cell in modality.cells(table[column], feature)]
        except Exception as error:
            if not is_row_fault(error):
                raise
            raise BadInput(cause(error), column) from error

    def arguments(self, table: pa.Table) -> dict[str, list[Any]]:
        """For each argument of the processor, its value for each row."""
        arguments = {}
        for argument, columns in self.wiring.items():
            values = [self.read(table, column) for column in columns]
            if argument in OPTIONAL:
                values = [[without_nulls(value, self.features[columns[0]]) for value in values[0]]]
            elif argument not in MEDIA and any(value is None for value in values[0]):
                raise BadInput("expected a value, found None", columns[0])
            rows = zip(*values, strict=True)
            arguments[argument] = values[0] if len(values) == 1 else [_flat(row) for row in rows]
        return arguments

    def _load(self, modality: Modality, cell: Any, feature: Any) -> Any:
        load = modality.load if self.for_function else modality.load_quickly
        many = modality.is_many(feature)
        if cell is None and (many or (self._placeholders and modality in self.media.values())):
            return []
        if cell is None or (many and any(item is None for item in cell)):
            raise BadInput("expected a value, found None")
        return [load(item, feature.feature) for item in cell] if many else load(cell, feature)


def _flat(values: Sequence[Any]) -> list[Any]:
    return [item for value in values for item in (value if isinstance(value, list) else [value])]
