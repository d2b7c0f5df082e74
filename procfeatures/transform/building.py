"""Checking the options of a call, and turning them into the step that each split runs."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from datasets import Dataset, Features

from procfeatures.columns.compact import expanded
from procfeatures.columns.marks import check_paths, leaves, parse_dtypes
from procfeatures.columns.schema import Policy
from procfeatures.errors import ProcFeaturesError
from procfeatures.inputs.arguments import Inputs, kinds_used, wire
from procfeatures.inputs.processor import Wrapped
from procfeatures.sources import features_of
from procfeatures.transform.call import Call
from procfeatures.transform.function import FunctionCall
from procfeatures.transform.pipeline import Step

_TEXT_BATCH = 1000
# The processor_kwargs that bear on how inputs are prepared, which is all that they can do beside a function.
_PREPARING = {"sampling_rate", "truncation", "do_rescale", "do_convert_rgb"}


@dataclass(frozen=True)
class Recipe:
    """How one split is processed."""

    source: Any
    step: Step
    policy: Policy
    #: The rows in a function's batch. For a plain call, only an upper bound.
    batch_size: int


def make_recipes(
    splits: Mapping[str | None, Any],
    processor: Any,
    inputs: Any,
    processor_kwargs: Mapping[str, Any] | None,
    function: Callable[..., Any] | None,
    remove_columns: str | Sequence[str] | None,
    dtypes: Mapping[str, Any] | None,
    casts: Mapping[str, Any] | None,
    on_error: str,
    compact: bool,
    batch_size: int | None,
) -> dict[str | None, Recipe]:
    if on_error not in ("raise", "skip"):
        raise ProcFeaturesError(f'on_error must be "raise" or "skip", not {on_error!r}.')
    if function is not None and not callable(function):
        raise ProcFeaturesError(f"function must be called as function(batch, processor), but is {function!r}.")
    check_count("batch_size", batch_size)
    stored, read = parse_dtypes("dtypes", dtypes), parse_dtypes("casts", casts)
    if "bfloat16" in stored.values():
        raise ProcFeaturesError(
            'Arrow has no bfloat16. Store "float16" or "float32", and ask for "bfloat16" in casts=.'
        )
    removed = (
        None
        if remove_columns is None
        else (remove_columns,)
        if isinstance(remove_columns, str)
        else tuple(remove_columns)
    )

    features = {split: _source_features(source, removed or ()) for split, source in splits.items()}
    bare = Wrapped(processor, {})
    wiring = wire(next(iter(features.values())), bare, inputs, function is not None)
    used = None if function else kinds_used(wiring, bare)
    wrapped = Wrapped(processor, processor_kwargs or {}, used, "messages" in wiring)
    unused = {*wrapped.shared, *wrapped.options.get("text", ())}.union(
        *(set(o) - _PREPARING for o in wrapped.options.values())
    )
    if function and unused:
        raise ProcFeaturesError(
            f"processor_kwargs has {sorted(unused)}, but a function calls the processor itself. Pass them in that call."
        )
    # A processor given several pictures or clips pads them to each other, so a function gets those one at a time.
    default_size = 1 if function and set(wrapped.parts) != {"text"} else _TEXT_BATCH

    pads_labels = wrapped.options.get("text", {}).get("padding") == "max_length"

    recipes = {}
    for split, source in splits.items():
        try:
            reads = Inputs(features[split], wrapped, wiring, function is not None)
        except ProcFeaturesError as error:
            raise error if split is None else ProcFeaturesError(f"Split {split!r}: {error}") from None
        call = FunctionCall(wrapped, reads, function) if function else Call(wrapped, reads)
        call.check_windows()
        formula = reads.media["images"].formula() if compact and "images" in reads.media else None
        policy = Policy(features[split], stored, read, compact, formula, pads_labels)
        recipes[split] = Recipe(
            source, Step(call, removed, on_error == "skip", split), policy, batch_size or default_size
        )
    return recipes


def check_count(option: str, value: Any) -> None:
    if value is not None and (not isinstance(value, int) or isinstance(value, bool) or value < 1):
        raise ProcFeaturesError(f"{option} must be a positive integer or None, not {value!r}.")


def check_dtype_options(policy: Policy, results: Iterable[Features]) -> None:
    """Refuse a key of `dtypes=` or `casts=` that no split has."""
    paths = list(dict.fromkeys(path for features in results for path, _ in leaves(expanded(features))))
    check_paths("dtypes", policy.dtypes, paths)
    check_paths("casts", policy.casts, paths)


def _source_features(source: Any, removed: Sequence[str]) -> Features:
    if getattr(source, "is_lazy", False):
        raise ProcFeaturesError("This dataset is lazy and stores nothing to process. Process its source in one call.")
    if isinstance(source, Dataset) and source.format["type"] == "custom":
        raise ProcFeaturesError(
            "The dataset has a transform, which would not be applied. Move it into function=, or remove it with "
            "dataset.with_format(None)."
        )
    features = features_of(source)
    if missing := [name for name in removed if name not in features]:
        raise ProcFeaturesError(f"remove_columns has {missing}, but the columns are {list(features)}.")
    return features
