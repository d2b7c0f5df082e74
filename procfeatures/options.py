"""What the user asked for, checked once."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from procfeatures.columns.dtypes import DTypeLike
from procfeatures.columns.marks import parse_dtypes
from procfeatures.errors import ProcFeaturesError

InputColumns = str | Sequence[str] | Mapping[str, str | Sequence[str]]
#: `function(batch, processor)`. Its parameters are `Any` so that users may annotate them as narrowly as they like.
Function = Callable[[Any, Any], Mapping[str, object]]
Labels = Literal["assistant", "completion", "all"]
OnError = Literal["raise", "skip"]
EngineName = Literal["local", "ray"]
Folder = str | os.PathLike[str]


@dataclass(kw_only=True)
class Options:
    """The keyword arguments of `map_with_processor`, which documents them."""

    inputs: InputColumns | None = None
    processor_kwargs: Mapping[str, object] | None = None
    function: Function | None = None
    labels: Labels | None = None
    prefix: str | None = None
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

    #: `remove_columns`, `dtypes` and `casts`, each in its one spelling.
    removed: tuple[str, ...] | None = field(init=False)
    stored_as: dict[str, str] = field(init=False)
    read_as: dict[str, str | None] = field(init=False)

    def __post_init__(self) -> None:
        check_count("num_proc", self.num_proc)
        check_count("batch_size", self.batch_size)
        if self.engine not in ("local", "ray"):
            raise ProcFeaturesError(f'engine must be "local" or "ray", not {self.engine!r}.')
        if self.engine == "ray" and self.num_proc is not None:
            raise ProcFeaturesError('engine="ray" uses the CPUs of the cluster. Remove num_proc.')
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
                "labels= is for the plain call. A function makes its own, so remove one of the two."
            )
        if self.prefix is not None and (not isinstance(self.prefix, str) or "." in self.prefix):
            raise ProcFeaturesError(f'prefix must be a string without a dot, such as "anchor_", not {self.prefix!r}.')
        self.stored_as, self.read_as = parse_dtypes("dtypes", self.dtypes), parse_dtypes("casts", self.casts)
        if "bfloat16" in self.stored_as.values():
            raise ProcFeaturesError(
                'Arrow has no bfloat16. Store "float16" or "float32", and ask for "bfloat16" in casts=.'
            )
        if self.remove_columns is None:
            self.removed = None
        elif isinstance(self.remove_columns, str):
            self.removed = (self.remove_columns,)
        else:
            self.removed = tuple(self.remove_columns)

    def check_nothing_is_stored(self, run: str) -> None:
        """Refuse the options that would be ignored by `run`, which is a stream or a lazy run in words."""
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


def check_count(option: str, value: object, optional: bool = True) -> None:
    if value is None and optional:
        return
    if not isinstance(value, int) or isinstance(value, bool) or value < 1:
        raise ProcFeaturesError(f"{option} must be a positive integer{' or None' * optional}, not {value!r}.")
