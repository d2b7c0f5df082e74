"""`NewCopy`: watches what a function does with a copy of the processor that it has not had before."""

from collections.abc import Mapping, Sequence
from dataclasses import fields, is_dataclass
from types import FrameType
from typing import NamedTuple

import pyarrow as pa

from procfeatures.compat.tokenizer_copies import call_settings_of, settings_of, undo_model_setting
from procfeatures.hashing.objects import captured_by
from procfeatures.transform.function import FunctionCall
from procfeatures.transform.state.profiling import profiled
from procfeatures.transform.state.rerun import Rerun

_PROCESSING_METHODS = frozenset({"__call__", "encode", "tokenize", "apply_chat_template", "preprocess"})
# Code with a name from each set may call a Rust tokenizer directly, and so rely on its truncation and padding.
_BACKEND = frozenset({"backend_tokenizer", "enable_truncation", "enable_padding", "no_truncation", "no_padding"})
_ENCODES = frozenset({"encode", "encode_batch", "encode_batch_fast"})

# A larger dict is a vocabulary, whose keys are too many to tell apart.
_MOST_KEYS = 5000


class Setting(NamedTuple):
    #: The number of a part of the processor.
    part: int
    name: str
    #: Each key of a dict is a setting too, so that adding one token does not pass for adding another.
    key: str | None = None


#: The value or a hash of each setting.
Settings = Mapping[Setting, object]


class NewCopy:
    """A copy of `untouched`. The settings in `first` get those values again if the copies share them."""

    def __init__(self, untouched: FunctionCall, first: Settings) -> None:
        self._call = untouched.private()
        self._parts = self._call.processor_and_parts()
        for setting, value in first.items():
            undo_model_setting(self._parts[setting.part], setting.name, value)
        self._first = settings_in(self._call)
        #: The numbers of the parts that have processed something.
        self._called: set[int] = set()
        #: The settings that were not as at first after some call.
        self.made: set[Setting] = set()

    def process(self, table: pa.Table, seed: int = 0) -> None:
        with profiled(self._note):
            Rerun(self._call, self._call.code, table)(seed)
        self.made |= differences(self._first, settings_in(self._call))

    def was_used_without(self, settings: set[Setting]) -> bool:
        return any(setting.part in self._called for setting in settings - self.made)

    def _note(self, frame: FrameType, event: str, _: object) -> None:
        if event == "call" and frame.f_code.co_name in _PROCESSING_METHODS:
            number = part_number(frame.f_locals.get("self"), self._parts)
            if number is not None:
                self._called.add(number)


def part_number(value: object, parts: Sequence[object]) -> int | None:
    """The first of the parts that `value` is, if any. A part's hooked stand-in shares its attributes, and counts."""
    attributes = getattr(value, "__dict__", None)
    return next((number for number, part in enumerate(parts) if vars(part) is attributes), None)


def settings_in(call: FunctionCall) -> Settings:
    """Those of the processor that the function gets."""
    parts = call.processor_and_parts()
    uses_the_backend = call.code.captured.names & _BACKEND and call.code.captured.names & _ENCODES
    found: dict[Setting, object] = {}
    for number, part in enumerate(parts):
        if part_number(part, parts) != number:  # A lone tokenizer is its own part.
            continue
        for name, value in (settings_of(part) | (call_settings_of(part) if uses_the_backend else {})).items():
            if part_number(value, parts) is None:
                found |= _with_its_keys(Setting(number, name), value)
    return found


def differences(first: Settings, second: Settings) -> set[Setting]:
    return {setting for setting in first.keys() | second.keys() if first.get(setting) != second.get(setting)}


def _with_its_keys(setting: Setting, value: object) -> Settings:
    """A function may assign a dict for a size that was a dataclass, so the two compare alike."""
    if is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in fields(value)}
    if not isinstance(value, dict) or len(value) > _MOST_KEYS or not all(isinstance(key, str) for key in value):
        return {setting: _comparable(value)}
    entries = {key: _comparable(each) for key, each in value.items() if each is not None}
    return {setting: entries} | {Setting(setting.part, setting.name, key): each for key, each in entries.items()}


def _comparable(value: object) -> object:
    if isinstance(value, (str, int, float, type(None))):
        return value
    return captured_by(list(value) if isinstance(value, tuple) else value).digest
