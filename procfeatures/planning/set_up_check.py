"""`SetUpCheck`: the probe's check that a function makes its changes to each copy of the processor."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice
from types import FrameType

import pyarrow as pa

from procfeatures.columns.schema import Schema
from procfeatures.compat.tokenizer_copies import call_settings_of, settings_of, undo_model_setting
from procfeatures.errors import ProcFeaturesError
from procfeatures.hashing.equality import same_bits
from procfeatures.hashing.objects import captured_by, digest
from procfeatures.hashing.repeats import always_gives, repeats
from procfeatures.planning.outcomes import Batch, tables_for
from procfeatures.transform.function import FunctionCall
from procfeatures.transform.pipeline import Pipeline
from procfeatures.transform.state.held_state import reachable
from procfeatures.transform.state.hidden_memos import hidings
from procfeatures.transform.state.profiling import profiled
from procfeatures.transform.state.rerun import Rerun
from procfeatures.transform.user_code import TRUSTS_ITS_SET_UP

# The outputs of two copies of the processor are compared for this many batches, and this many rows of each.
_BATCHES = 8
_ROWS = 16
_PROCESSING_METHODS = frozenset({"__call__", "encode", "tokenize", "apply_chat_template", "preprocess"})
# Code with one of these names may use a Rust tokenizer directly, and so rely on its truncation and padding.
_USES_THE_BACKEND = frozenset(
    {"backend_tokenizer", "enable_truncation", "enable_padding", "no_truncation", "no_padding"}
)
# A refused function has set its flag, and would pass a second probe with no set-up at all. So its message is kept, by
# the hashes of the function as it is then and of the processor's settings.
_REFUSED: dict[tuple[str, str], str] = {}

#: A part of the processor, by its number, and the name of one of its settings.
_Setting = tuple[int, str]


class SetUpCheck:
    """Refuses a function that changes the processor in the probe, unless it is seen to change another copy too.

    Make it before the pipeline's first call.
    """

    def __init__(self, pipeline: Pipeline) -> None:
        self._used = pipeline
        self._untouched = pipeline.private()
        self._call = _function_call(pipeline)
        self._first_settings = _settings(self._call)
        if _REFUSED and (message := _REFUSED.get((self._call.code.captured.digest, digest(self._first_settings)))):
            raise ProcFeaturesError(message)

    def run(self, batches: Sequence[Batch], schema: Schema) -> None:
        """`batches` are those that the probe has processed."""
        changed = _changed(self._first_settings, self._call)
        tables = [table for table, _ in batches]
        if (
            self._skips_a_switch(tables)
            or self._may_leave_out(changed, tables)
            or self._gives_other_rows(batches, schema)
        ):
            names = ", ".join(sorted({name.lstrip("_") for _, name in changed}))
            message = f"{TRUSTS_ITS_SET_UP} It has changed: {names}." if names else TRUSTS_ITS_SET_UP
            _REFUSED[captured_by(self._call.code.function).digest, digest(self._first_settings)] = message
            raise ProcFeaturesError(message)

    def _skips_a_switch(self, tables: Sequence[pa.Table]) -> bool:
        """Whether the function changes a setting for some row, and does not do so for the same row on a new copy."""
        if not self._call.guard.has_seen_the_processor_change or not self._call.code.history.has_seen_a_change():
            return False
        for row in islice(_rows_of(tables), _ROWS):
            before = _settings(self._call)
            Rerun(self._call, self._call.code, row)()
            moved = _changed(before, self._call)
            if moved and (moved := moved & _changed(self._first_settings, self._call)):
                new = self._new_copy(moved)
                if all(new.is_used_without(moved, row, seed) for seed in repeats()):
                    return True
        return False

    def _may_leave_out(self, settings: set[_Setting], tables: Sequence[pa.Table]) -> bool:
        """Whether the function may use a new copy without making one of these settings.

        The outputs need not show that, since a maximum length or an added token may matter only to later rows.
        """
        if not settings:
            return False
        new = self._new_copy(settings)
        # A function may choose a setting at random, so it gets many chances.
        for seed in repeats():
            for table in tables:
                new.process(table, seed)
                if settings <= new.made:
                    return False
            if not new.was_used_without(settings):
                return self._may_remember() and not self._sets_after_a_miss(settings - new.made, tables)
        return True

    def _may_remember(self) -> bool:
        """False if the function is as it was, or has kept the processor that it has set up."""
        code = self._call.code
        parts = {id(vars(part)) for part in self._call.processor_and_parts()}
        if any(id(getattr(value, "__dict__", None)) in parts for value in reachable([code.function])):
            return False
        return code.history.has_seen_a_change() or captured_by(code.function).digest != code.captured.digest

    def _sets_after_a_miss(self, settings: set[_Setting], tables: Sequence[pa.Table]) -> bool:
        """A memo need not set the processor for the rows that it has, so we hide its entries.

        Each row goes to the used copy first. A function that trusts its note of the language then skips a new copy.
        """
        memos = hidings(self._call.code)
        unseen = set(settings)
        for _, row in zip(repeats(), _rows_of(tables), strict=False):
            for hidden in memos:
                new = self._new_copy(settings)
                with hidden():
                    Rerun(self._call, self._call.code, row)()
                with hidden():
                    new.process(row, seed=0)
                if new.was_used_without(settings & _changed(self._first_settings, self._call)):
                    return False
                unseen -= new.made
            if not unseen:
                return True
        return False

    def _new_copy(self, settings: set[_Setting]) -> "_NewCopy":
        """One in which these settings have their first values, even if the copies share them."""
        call = _function_call(self._untouched).private()
        for number, name in settings:
            undo_model_setting(call.processor_and_parts()[number], name, self._first_settings[number, name])
        return _NewCopy(call)

    def _gives_other_rows(self, probed: Sequence[Batch], schema: Schema) -> bool:
        """This finds a setting that is switched only when the function's own note differs from the row."""
        call = self._call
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
            usual = partial(tables_for, self._used, batch, schema)
            on_the_copy = partial(tables_for, self._untouched, batch, schema)
            first = usual()
            other = on_the_copy()
            differs = first is not None and not same_bits(first, other)
            if differs and always_gives(usual, first) and always_gives(on_the_copy, other):
                return True
        return False


class _NewCopy:
    """Watches what the function does with a copy of the processor that it has not had before."""

    def __init__(self, call: FunctionCall) -> None:
        self._call = call
        self._parts = call.processor_and_parts()
        self._first = _settings(call)
        #: The numbers of the parts that have processed something.
        self._called: set[int] = set()
        #: The settings that were not as at first after some call.
        self.made: set[_Setting] = set()

    def process(self, table: pa.Table, seed: int) -> None:
        with profiled(self._note):
            Rerun(self._call, self._call.code, table)(seed)
        self.made |= _changed(self._first, self._call)

    def was_used_without(self, settings: set[_Setting]) -> bool:
        return any(part in self._called for part, _ in settings - self.made)

    def is_used_without(self, settings: set[_Setting], table: pa.Table, seed: int) -> bool:
        self.process(table, seed)
        return self.was_used_without(settings)

    def _note(self, frame: FrameType, event: str, _: object) -> None:
        if event == "call" and frame.f_code.co_name in _PROCESSING_METHODS:
            # A part's hooked stand-in shares its attributes.
            attributes = getattr(frame.f_locals.get("self"), "__dict__", None)
            self._called.update(number for number, part in enumerate(self._parts) if vars(part) is attributes)


def _rows_of(tables: Sequence[pa.Table]) -> Iterator[pa.Table]:
    """Single rows from all of the batches in turn, last first. The last have left the settings as they are."""
    for back in range(1, max(map(len, tables)) + 1):
        yield from (table.slice(len(table) - back, 1) for table in reversed(tables) if back <= len(table))


def _settings(call: FunctionCall) -> dict[_Setting, object]:
    """The value or a hash of each setting of the processor that the function gets."""
    parts = call.processor_and_parts()
    attributes = {id(vars(part)) for part in parts}
    uses_the_backend = call.code.captured.names & _USES_THE_BACKEND
    found = {}
    for number, part in enumerate(parts):
        for name, value in (settings_of(part) | (call_settings_of(part) if uses_the_backend else {})).items():
            if id(getattr(value, "__dict__", None)) not in attributes:
                is_simple = isinstance(value, (str, int, float, type(None)))
                found[number, name] = value if is_simple else captured_by(value).digest
    return found


def _changed(first: dict[_Setting, object], call: FunctionCall) -> set[_Setting]:
    present = _settings(call)
    return {setting for setting, value in first.items() if present.get(setting) != value}


def _function_call(pipeline: Pipeline) -> FunctionCall:
    assert isinstance(pipeline.transform, FunctionCall)
    return pipeline.transform
