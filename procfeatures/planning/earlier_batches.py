"""The probe's check that a function ignores earlier batches."""

from functools import partial

from procfeatures.errors import ProcFeaturesError
from procfeatures.hashing.equality import same_bits
from procfeatures.hashing.objects import captured_by
from procfeatures.hashing.repeats import always_gives
from procfeatures.planning.outcomes import Batch, tables_for, tables_of
from procfeatures.transform.function import FunctionCall
from procfeatures.transform.pipeline import Chunk, Pipeline
from procfeatures.transform.user_code import REMEMBERS


def check_ignores_earlier_batches(pipeline: Pipeline, batch: Batch, before: list[Chunk]) -> None:
    """Refuse a function whose outputs depend on state that its guard cannot watch, such as an iterator."""
    call = pipeline.transform
    assert isinstance(call, FunctionCall)
    outcome = partial(tables_for, pipeline, batch, before[-1].schema)
    again = outcome()
    if same_bits(again, tables_of(before)):
        return
    if always_gives(outcome, again):
        raise ProcFeaturesError(REMEMBERS)
    # Allow a function that, say, reads the clock: its outputs differ on every call, but its state does not change.
    held = call.code.function, call.processor.original
    if call.guard.misses_a_change(outcome, lambda: captured_by(held).digest):
        raise ProcFeaturesError(REMEMBERS)
