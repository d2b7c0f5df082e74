"""The probe's checks of a function: that it ignores earlier batches, and sets up each copy of the processor."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import chain
from types import FrameType

import numpy as np
from datasets import IterableDataset

from procfeatures.columns.schema import Schema
from procfeatures.compat.tokenizer_copies import settings_of
from procfeatures.errors import ProcFeaturesError
from procfeatures.hashing.equality import same_bits
from procfeatures.hashing.objects import captured_by, digest
from procfeatures.hashing.repeats import always_gives, repeats
from procfeatures.planning.outcomes import Batch, outcome_of, tables_of
from procfeatures.sources import arrow_rows, spread, tables_in
from procfeatures.transform.function import FunctionCall
from procfeatures.transform.pipeline import Chunk, Pipeline
from procfeatures.transform.state.plain_data import cells_of
from procfeatures.transform.user_code import REMEMBERS, TRUSTS_ITS_SET_UP

# The outputs of two copies of the processor are compared for this many batches, and this many rows of each.
_BATCHES = 8
_ROWS = 16
_FURTHER_ROWS = 100
_PROCESSING_METHODS = frozenset({"__call__", "encode", "tokenize", "apply_chat_template", "preprocess"})
# A refused function has set its flag, and would pass a second probe with no set-up at all. So its message is kept, by
# the hashes of the function as it is then and of the processor's settings.
_REFUSED: dict[tuple[str, str], str] = {}

#: A part of the processor, by its number, and the name of one of its settings.
_Setting = tuple[int, str]


def check_ignores_earlier_batches(pipeline: Pipeline, batch: Batch, before: list[Chunk]) -> None:
    """Refuse a function whose outputs depend on state that its guard cannot watch, such as an iterator."""
    call = _function_call(pipeline)
    outcome = partial(outcome_of, pipeline, batch, before[-1].schema)
    again = outcome()
    if same_bits(again, tables_of(before)):
        return
    if always_gives(outcome, again):
        raise ProcFeaturesError(REMEMBERS)
    # Allow a function that, say, reads the clock: its outputs differ on every call, but its state does not change.
    held = call.code.function, call.processor.original
    if call.guard.misses_a_change(outcome, lambda: captured_by(held).digest):
        raise ProcFeaturesError(REMEMBERS)


class SetUpCheck:
    """Refuses a function that changes the processor in the probe, and would not change another copy of it too.

    Make it before the pipeline's first call.
    """

    def __init__(self, pipeline: Pipeline) -> None:
        self._used = pipeline
        self._untouched = pipeline.private()
        self._first_settings = _settings(pipeline)
        function = _function_call(pipeline).code.captured.digest
        if _REFUSED and (message := _REFUSED.get((function, digest(self._first_settings)))):
            raise ProcFeaturesError(message)

    def run(self, batches: Sequence[Batch], schema: Schema) -> None:
        """`batches` are those that the probe has processed."""
        changed = _changed(self._first_settings, _settings(self._used))
        first = _settings(self._untouched) if changed else {}
        if self._gives_other_rows(batches, schema) or self._relies_on_any(changed, first, batches, schema):
            names = ", ".join(sorted({name.lstrip("_") for _, name in changed}))
            message = f"{TRUSTS_ITS_SET_UP} It has changed: {names}." if names else TRUSTS_ITS_SET_UP
            function = _function_call(self._used).code.function
            _REFUSED[captured_by(function).digest, digest(self._first_settings)] = message
            raise ProcFeaturesError(message)

    def _relies_on_any(
        self, settings: set[_Setting], first: dict[_Setting, str], batches: Sequence[Batch], schema: Schema
    ) -> bool:
        """Whether the function calls a part of the other copy in which one of these settings keeps its `first` value.

        The outputs need not show that, since a maximum length or an added token may matter only to later rows.
        """
        further = (batch for _, batch in zip(repeats(), _further_batches(self._used), strict=False))
        waiting = chain(batches, further)
        called: set[int] = set()
        history = _function_call(self._used).code.history
        gains = history.gains.copy()
        while settings and (batch := next(waiting, None)):
            with _noting_calls(_function_call(self._untouched).processor_and_parts(), called):
                outcome_of(self._untouched, batch, schema)
            settings = settings - _changed(first, _settings(self._untouched))
        if not any(part in called for part, _ in settings):
            return False
        # A memo need not set the processor for the rows that it has. A table that was loaded once is no memo.
        cells = set().union(*(cells_of(table) for table, _ in batches))
        memos = [
            history.gains[each] > count or history.has_only_keys_among(each, cells) for each, count in gains.items()
        ]
        return history.has_switched() or not (memos and all(memos))

    def _gives_other_rows(self, probed: Sequence[Batch], schema: Schema) -> bool:
        """This finds a setting that is switched only when the function's own note differs from the row."""
        call = _function_call(self._used)
        if not call.code.effects.changes:
            return False
        batches = [(table[:_ROWS], positions[:_ROWS]) for table, positions in probed[:_BATCHES]]
        if call.guard.has_seen_the_processor_change:
            # A batch with several languages has the function switch again, which a single row does not.
            table, positions = batches[0]
            batches += [(table[at : at + 1], positions[at : at + 1]) for at in range(len(table)) if len(table) > 1]
        elif not call.code.history.has_switched():
            batches = batches[:1]  # We cannot watch a Rust tokenizer, but there is no sign of a set-up.
        for batch in batches:
            usual = partial(outcome_of, self._used, batch, schema)
            on_the_copy = partial(outcome_of, self._untouched, batch, schema)
            first = usual()
            other = on_the_copy()
            differs = first is not None and not same_bits(first, other)
            if differs and always_gives(usual, first) and always_gives(on_the_copy, other):
                return True
        return False


@contextmanager
def _noting_calls(parts: Sequence[object], called: set[int]) -> Iterator[None]:
    """Add to `called` the number of each part that processes something. We see none while a profiler runs."""

    def note(frame: FrameType, event: str, _: object) -> None:
        if event == "call" and frame.f_code.co_name in _PROCESSING_METHODS:
            # A part's hooked stand-in shares its attributes.
            attributes = getattr(frame.f_locals.get("self"), "__dict__", None)
            called.update(number for number, part in enumerate(parts) if vars(part) is attributes)

    if sys.getprofile() is not None:
        yield
        return
    sys.setprofile(note)
    try:
        yield
    finally:
        sys.setprofile(None)


def _settings(pipeline: Pipeline) -> dict[_Setting, str]:
    """The value or a hash of each setting of the processor that the function gets."""
    parts = _function_call(pipeline).processor_and_parts()
    attributes = {id(vars(part)) for part in parts}
    hashes = {}
    for number, part in enumerate(parts):
        for name, value in settings_of(part).items():
            if id(getattr(value, "__dict__", None)) not in attributes:
                is_simple = isinstance(value, (str, int, float, type(None)))
                hashes[number, name] = repr(value) if is_simple else captured_by(value).digest
    return hashes


def _changed(first: dict[_Setting, str], present: dict[_Setting, str]) -> set[_Setting]:
    return {setting for setting, value in first.items() if present.get(setting) != value}


def _further_batches(pipeline: Pipeline) -> Iterator[Batch]:
    """Rows that a memo may lack. Those of a dataset are from all over it, since it may be sorted by language."""
    if isinstance(pipeline.source, IterableDataset):
        for table, first in tables_in(pipeline.source, pipeline.schema.source, pipeline.batch_size):
            yield table, np.arange(first, first + len(table))
        return
    source = arrow_rows(pipeline.source)
    for row in np.random.default_rng(0).permutation(spread(len(source), _FURTHER_ROWS)).tolist():
        yield source[row : row + 1], np.array([row])


def _function_call(pipeline: Pipeline) -> FunctionCall:
    assert isinstance(pipeline.transform, FunctionCall)
    return pipeline.transform
