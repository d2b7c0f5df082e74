"""The options of `map_with_processor` and `infer_features`: their types, defaults and validation."""

import inspect
import os
import re
from collections.abc import Callable, Collection, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from functools import wraps
from typing import Any, Literal, TypedDict, TypeVar, cast, get_args

import numpy as np

from procfeatures.columns.dtypes import DTypeLike
from procfeatures.columns.read_dtypes import parse_dtypes
from procfeatures.errors import ProcFeaturesError, without_secrets

InputColumns = str | Sequence[str] | Mapping[str, str | Sequence[str]]
#: `function(batch, processor)`. Its parameters are `Any` so that users may annotate them as narrowly as they like.
Function = Callable[[Any, Any], Mapping[str, object]]
#: A transform of an image, a video, a waveform, or a dict of an image and its labels.
Augment = Callable[[Any], Any]
BoxFormat = Literal["xywh", "xyxy", "cxcywh", "yolo"]
Labels = Literal["assistant", "completion", "all"]
OnError = Literal["raise", "skip"]
EngineName = Literal["local", "ray"]
Folder = str | os.PathLike[str]
F = TypeVar("F", bound=Callable)

_TYPES: dict[str, tuple[type | tuple[type, ...], str]] = {
    **dict.fromkeys(("compact", "lazy", "load_from_cache_file"), ((bool, np.bool_), "True or False, for all splits")),
    **dict.fromkeys(("processor_kwargs", "storage_options"), (Mapping, "a dict")),
    **dict.fromkeys(("remove_columns", "ignore"), ((Sequence, Set), "a name or a list of names")),
    "cache_dir": ((str, os.PathLike), "a path"),
    "desc": (str, "a string"),
}


class PlanKeywords(TypedDict, total=False):
    """The options of `infer_features`, for type checkers, which cannot read a signature from a dataclass."""

    inputs: InputColumns | None
    ignore: str | Sequence[str]
    processor_kwargs: Mapping[str, object] | None
    function: Function | None
    labels: Labels | None
    prefix: str | None
    augment: Augment | Mapping[str, Augment] | None
    box_format: BoxFormat | None
    storage_options: Mapping[str, object] | None
    remove_columns: str | Sequence[str] | None
    dtypes: Mapping[str, DTypeLike] | None
    casts: Mapping[str, DTypeLike | None] | None
    on_error: OnError
    compact: bool
    batch_size: int | None


class MapKeywords(PlanKeywords, total=False):
    """The options of `map_with_processor`."""

    lazy: bool
    engine: EngineName
    num_proc: int | None
    cache_dir: Folder | None
    load_from_cache_file: bool | None
    desc: str | None


@dataclass(kw_only=True)
class Options:
    """`MapKeywords` with their defaults. `map_with_processor` documents them."""

    inputs: InputColumns | None = None
    ignore: str | Sequence[str] = ()
    processor_kwargs: Mapping[str, object] | None = None
    function: Function | None = None
    labels: Labels | None = None
    prefix: str | None = None
    augment: Augment | Mapping[str, Augment] | None = None
    box_format: BoxFormat | None = None
    storage_options: Mapping[str, object] | None = None
    remove_columns: str | Sequence[str] | None = None
    dtypes: Mapping[str, DTypeLike] | None = None
    casts: Mapping[str, DTypeLike | None] | None = None
    on_error: OnError = "raise"
    compact: bool = False
    lazy: bool = False
    engine: EngineName = "local"
    batch_size: int | None = None
    num_proc: int | None = None
    cache_dir: Folder | None = None
    load_from_cache_file: bool | None = None
    desc: str | None = None

    #: `ignore`, `remove_columns`, `dtypes` and `casts`, each converted to one standard form.
    ignored: tuple[str, ...] = field(init=False)
    removed: tuple[str, ...] | None = field(init=False)
    stored_as: dict[str, str] = field(init=False)
    read_as: dict[str, str | None] = field(init=False)

    def __post_init__(self) -> None:
        self._check_types()
        check_count("num_proc", self.num_proc)
        check_count("batch_size", self.batch_size)
        if self.engine not in ("local", "ray"):
            raise ProcFeaturesError(f'engine must be "local" or "ray", not {self.engine!r}.')
        if self.engine == "ray" and self.num_proc is not None:
            raise ProcFeaturesError('engine="ray" uses the CPUs of the cluster. Remove num_proc.')
        if self.cache_dir is not None and re.match(r"\w[\w+.-]+:[:/]", os.fspath(self.cache_dir)):
            raise ProcFeaturesError(
                f"cache_dir must be a local or mounted folder, not {without_secrets(str(self.cache_dir))!r}. To keep "
                "the result elsewhere, call its save_to_disk."
            )
        if self.on_error not in ("raise", "skip"):
            raise ProcFeaturesError(f'on_error must be "raise" or "skip", not {self.on_error!r}.')
        if self.function is not None and not callable(self.function):
            raise ProcFeaturesError(f"function must be called as function(batch, processor), but is {self.function!r}.")
        if self.labels not in (None, "assistant", "completion", "all"):
            raise ProcFeaturesError(
                f'labels must be "assistant", "completion", "all" or None, not {self.labels!r:.80}.'
            )
        if self.labels and self.function is not None:
            raise ProcFeaturesError(
                "labels= is for the default call. A function makes its own, so remove one of the two."
            )
        if self.box_format not in (None, *get_args(BoxFormat)):
            raise ProcFeaturesError(f"box_format must be one of {list(get_args(BoxFormat))}, not {self.box_format!r}.")
        for name in ("augment", "box_format"):
            if self.function is not None and getattr(self, name) is not None:
                raise ProcFeaturesError(
                    f"{name}= is for the default call. Do that in the function, or remove the function."
                )
        if self.prefix not in (None, "") and not (isinstance(self.prefix, str) and self.prefix.isidentifier()):
            raise ProcFeaturesError(
                f'prefix= starts the names of the output columns, so it must be an identifier such as "anchor_", not '
                f"{self.prefix!r}. To start each text with it, first call "
                f'dataset.map(lambda row: {{"text": {self.prefix!r} + row["text"]}}).'
            )
        self.stored_as = parse_dtypes("dtypes", self.dtypes)
        self.read_as = parse_dtypes("casts", self.casts)
        if "bfloat16" in self.stored_as.values():
            raise ProcFeaturesError(
                'Arrow has no bfloat16. Store "float16" or "float32", and ask for "bfloat16" in casts=.'
            )
        self.removed = None if self.remove_columns is None else _names(self.remove_columns)
        self.ignored = _names(self.ignore or ())
        if not all(isinstance(name, str) for name in self.ignored):
            raise ProcFeaturesError(f"ignore must be a name or a list of names, not {self.ignore!r:.80}.")

    def _check_types(self) -> None:
        for name, (kinds, expected) in _TYPES.items():
            value = getattr(self, name)
            if not isinstance(value, kinds) and (value is not None or name in ("compact", "lazy")):
                raise ProcFeaturesError(f"{name} must be {expected}, not {value!r:.80}.")
        transforms = self.augment.values() if isinstance(self.augment, Mapping) else [self.augment]
        if self.augment is not None and not all(map(callable, transforms)):
            raise ProcFeaturesError(
                f"augment must be a transform, or a dict of them by split, not {self.augment!r:.80}."
            )

    def check_augmented_splits(self, splits: Collection[str | None]) -> None:
        if isinstance(self.augment, Mapping):
            wanted = list(self.augment)
        elif None in splits:
            wanted = []
        else:
            wanted = ["train"]
        if self.augment is not None and not set(wanted) <= set(splits):
            found = "the dataset has no splits" if None in splits else f"the splits are {list(splits)}"
            raise ProcFeaturesError(
                f"augment= would apply to {wanted}, and {found}. A dict of transforms names splits."
            )

    def for_split(self, split: str | None) -> "Options":
        """These options, with that split's own transform in `augment`, if it has one."""
        if isinstance(self.augment, Mapping):
            return replace(self, augment=self.augment.get(str(split)))
        return self if split in (None, "train") else replace(self, augment=None)

    def check_nothing_is_stored(self, run: str) -> None:
        """Refuse the options that only apply to stored results. `run` names the kind of run in the error."""
        storing = {
            "compact": self.compact,
            "engine": self.engine != "local",
            "num_proc": self.num_proc not in (None, 1),
            "cache_dir": self.cache_dir,
        }
        for option, given in storing.items():
            if given:
                raise ProcFeaturesError(
                    f"{option}= is for stored results, and {run} stores nothing. "
                    "Remove it. To process rows in parallel, give the DataLoader workers."
                )


def _names(given: str | Collection[str]) -> tuple[str, ...]:
    return (given,) if isinstance(given, str) else tuple(given)


def takes_options(keywords: type) -> Callable[[F], F]:
    """Decorate a function that takes `**options`: `help` then lists these `keywords`, and any other is refused."""

    def decorate(function: F) -> F:
        signature = inspect.signature(function)
        leading = list(signature.parameters.values())[:-1]
        options = [
            each for name, each in inspect.signature(Options).parameters.items() if name in keywords.__annotations__
        ]
        signature = signature.replace(parameters=[*leading, *options])

        @wraps(function)
        def checked(*args: object, **kwargs: object) -> object:
            try:
                signature.bind(*args, **kwargs)
            except TypeError as error:
                raise TypeError(f"{function.__name__}() {error}") from None
            return function(*args, **kwargs)

        checked.__signature__ = signature  # type: ignore[attr-defined]
        return cast(F, checked)

    return decorate


def check_count(option: str, value: object, optional: bool = True) -> None:
    if value is None and optional:
        return
    if not isinstance(value, int) or isinstance(value, bool) or value < 1:
        expected = "a positive integer or None" if optional else "a positive integer"
        raise ProcFeaturesError(f"{option} must be {expected}, not {value!r}.")
