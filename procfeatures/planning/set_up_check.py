"""`SetUpCheck`: the probe's check that a function makes its changes to each copy of the processor."""

from collections.abc import Collection, Iterator, Sequence
from functools import partial
from itertools import islice

import numpy as np
import pyarrow as pa
from datasets import IterableDataset

from procfeatures.columns.schema import Schema
from procfeatures.errors import ProcFeaturesError
from procfeatures.hashing.equality import same_bits
from procfeatures.hashing.objects import captured_by, digest
from procfeatures.hashing.repeats import always_gives, repeats
from procfeatures.planning.new_copy import NewCopy, Setting, differences, part_number, settings_in
from procfeatures.planning.outcomes import Batch, tables_for
from procfeatures.sources import arrow_rows, spread, tables_in
from procfeatures.transform.function import FunctionCall
from procfeatures.transform.pipeline import Pipeline
from procfeatures.transform.state.held_state import HeldState, reachable
from procfeatures.transform.state.hidden_memos import hidings
from procfeatures.transform.state.rerun import Rerun
from procfeatures.transform.user_code import TRUSTS_ITS_SET_UP

# The outputs of two copies of the processor are compared for this many batches, and this many rows of each.
_BATCHES = 8
_ROWS = 16
_FURTHER_ROWS = 100
# A refused function has set its flag, and would pass a second probe with no set-up at all. So its message is kept, by
# the hashes of the function as it is then and of the processor's settings.
_REFUSED: dict[tuple[str, str], str] = {}


class SetUpCheck:
    """Refuses a function that changes the processor in the probe, unless it is seen to change another copy too.

    The outputs alone would not show that, since a maximum length or an added token may matter only to later rows.
    Make it before the pipeline's first call.
    """

    def __init__(self, pipeline: Pipeline) -> None:
        self._used = pipeline
        self._untouched = pipeline.private()
        self._call = _function_call(pipeline)
        self._code = self._call.code
        self._first = settings_in(self._call)
        if _REFUSED and (message := _REFUSED.get((self._code.captured.digest, digest(self._first)))):
            raise ProcFeaturesError(message)

    def run(self, batches: Sequence[Batch], bad_rows: Collection[int], schema: Schema) -> None:
        """`batches` are those that the probe has processed, and `bad_rows` are the positions that it has skipped."""
        changed = self._changed()
        tables = [table for table, _ in batches]
        for table, positions in batches:
            is_good = ~np.isin(positions, list(bad_rows))
            if is_good.any() and not is_good.all():  # The function may fail on the whole batch before its set-up.
                tables.append(table.filter(pa.array(is_good)))
        if (
            self._skips_a_switch(tables)
            or (changed and self._may_leave_out(changed, tables))
            or self._gives_other_rows(batches, schema)
        ):
            names = ", ".join(sorted({setting.name.lstrip("_") for setting in changed}))
            message = f"{TRUSTS_ITS_SET_UP} It has changed: {names}." if names else TRUSTS_ITS_SET_UP
            _REFUSED[captured_by(self._code.function).digest, digest(self._first)] = message
            raise ProcFeaturesError(message)

    def _skips_a_switch(self, tables: Sequence[pa.Table]) -> bool:
        """Whether the function changes a setting for some row, and does not do so for the same row on a new copy."""
        if not self._call.guard.has_seen_the_processor_change or not self._code.history.has_seen_a_change():
            return False
        passed: set[Setting] = set()
        present = settings_in(self._call)
        for row in islice(_rows_of(tables), _ROWS):
            before = present
            Rerun(self._call, self._code, row)()
            present = settings_in(self._call)
            moved = (differences(before, present) & differences(self._first, present)) - passed
            if moved and self._is_always_used_without(self._new_copy(moved), moved, [row]):
                return True
            passed |= moved
        return False

    def _may_leave_out(self, settings: set[Setting], tables: Sequence[pa.Table]) -> bool:
        """Whether the function may use a new copy without making one of these settings."""
        new = self._new_copy(settings)
        if self._is_always_used_without(new, settings, tables):
            return True
        unseen = settings - new.made
        if not unseen or not self._has_changed_its_state():
            return False
        # It has not used the new copy, so it has found every row in a cache. We need to see what it does for a miss.
        for test in (self._is_right_without_entries, self._is_right_for_further_rows):
            is_right = test(unseen, tables)
            if is_right is not None:
                return not is_right
        return not self._has_kept_its_processor()

    def _is_always_used_without(self, new: NewCopy, settings: set[Setting], tables: Sequence[pa.Table]) -> bool:
        """A function may choose a setting at random, so it gets many chances."""
        for seed in repeats():
            for table in tables:
                new.process(table, seed)
                if settings <= new.made:
                    return False
            if not new.was_used_without(settings):
                return False
        return True

    def _is_right_without_entries(self, settings: set[Setting], tables: Sequence[pa.Table]) -> bool | None:
        """Whether the function makes the settings when a memo's entries are hidden. None if that shows nothing.

        Each row goes to the used copy first. A function that trusts its note of the language then skips a new copy.
        """
        memos = hidings(self._code)
        unseen = set(settings)
        for _, row in zip(repeats(), _rows_of(tables), strict=False):
            for hidden in memos:
                new = self._new_copy(settings)
                with hidden():
                    Rerun(self._call, self._code, row)()
                with hidden():
                    new.process(row)
                if new.was_used_without(settings & self._changed()):
                    return False
                unseen -= new.made
            if not unseen:
                return True
        return None

    def _is_right_for_further_rows(self, settings: set[Setting], tables: Sequence[pa.Table]) -> bool | None:
        """Whether it makes them for rows that the probe has not seen. None if it does not use the new copy for any."""
        new = self._new_copy(settings)
        state = HeldState([self._code.function], unwatched=[])
        for _, row in zip(repeats(), _further_rows(self._used, sum(map(len, tables))), strict=False):
            state.changes()
            new.process(row)
            if settings <= new.made:
                # If it has noted the change, it will not make it again.
                return not self._code.history.may_have_moved_a_switch(state, state.changes())
        return False if new.was_used_without(settings) else None

    def _has_changed_its_state(self) -> bool:
        code = self._code
        return code.history.has_seen_a_change() or captured_by(code.function).digest != code.captured.digest

    def _has_kept_its_processor(self) -> bool:
        parts = self._call.processor_and_parts()
        return any(part_number(value, parts) is not None for value in reachable([self._code.function]))

    def _changed(self) -> set[Setting]:
        """Those of the used copy. A new attribute or key counts only if it is a token, or the function names it."""
        names = self._code.captured.names | self._code.captured.strings
        changed = differences(self._first, settings_in(self._call))
        new = changed - self._first.keys()
        named = {setting for setting in new if "added_tokens" in setting.name or (setting.key or setting.name) in names}
        return (changed - new) | named

    def _new_copy(self, settings: set[Setting]) -> NewCopy:
        return NewCopy(_function_call(self._untouched), {setting: self._first.get(setting) for setting in settings})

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


def _rows_of(tables: Sequence[pa.Table]) -> Iterator[pa.Table]:
    """Single rows from all of the batches in turn, last first. The last have left the settings as they are."""
    for back in range(1, max(map(len, tables)) + 1):
        yield from (table.slice(len(table) - back, 1) for table in reversed(tables) if back <= len(table))


def _further_rows(pipeline: Pipeline, probed: int) -> Iterator[pa.Table]:
    """Those of a dataset are from all over it, since it may be sorted by language."""
    if isinstance(pipeline.source, IterableDataset):
        for table, first in tables_in(pipeline.source, pipeline.schema.source, pipeline.batch_size):
            yield from (table.slice(at, 1) for at in range(max(0, probed - first), len(table)))
        return
    source = arrow_rows(pipeline.source)
    for row in np.random.default_rng(0).permutation(spread(len(source), _FURTHER_ROWS)).tolist():
        yield source[row : row + 1]


def _function_call(pipeline: Pipeline) -> FunctionCall:
    assert isinstance(pipeline.transform, FunctionCall)
    return pipeline.transform
