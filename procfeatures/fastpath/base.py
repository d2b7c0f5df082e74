"""The `FastPath` base class. A fast path replaces a slower reference call for as long as spot checks agree."""

from __future__ import annotations

import copy
from collections.abc import Iterable
from dataclasses import dataclass
from typing import ClassVar, Generic, TypeVar

from procfeatures.errors import FastPathMismatch
from procfeatures.hashing.equality import same_bits
from procfeatures.processor import Processor

Input = TypeVar("Input")
Output = TypeVar("Output")
State = TypeVar("State")

_FIRST_CHECKS = 4
# After the first checks, about 1/_THEN_ONE_IN of the work is repeated with the reference call.
_THEN_ONE_IN = 200


@dataclass(slots=True)
class Sample(Generic[Input, Output]):
    """The part of one call that a spot check would repeat."""

    input: Input
    output: Output
    #: The amount of work in the whole call and in this sample, in any unit, such as characters.
    total_work: int = 1
    work: int = 1


class SpotCheck:
    """Decides when a check is due, and remembers whether any output was handed out unchecked."""

    def __init__(self) -> None:
        self.has_unchecked_output = False
        self._checks = 0
        self._work_since_check = 0

    def is_due(self, sample: Sample) -> bool:
        self._work_since_check += sample.total_work
        if self._checks >= _FIRST_CHECKS and self._work_since_check < _THEN_ONE_IN * sample.work:
            return False
        self._checks += 1
        self._work_since_check = 0
        return True


class FastPath(Generic[Input, Output, State]):
    """A faster way to get the same output, bit for bit, as a reference call.

    A subclass defines `prepare`, `run` and `reference`, and is listed in `registry.py`. One instance serves one
    processor with one set of options.
    """

    #: The name used in log messages.
    name: ClassVar[str]
    #: Whether threads can share the state that `prepare` makes. Otherwise each prepares its own.
    is_thread_safe: ClassVar[bool] = False

    def __init__(self) -> None:
        self.is_on = True
        self._spot_check = SpotCheck()
        self._has_given_output = False
        self._is_prepared = False
        self._state: State | None = None

    def takes(self, value: Input) -> bool:
        """A cheap test of an input, made before any set-up."""
        return True

    def prepare(self, processor: Processor) -> State | None:
        """Set up on first use. Return None if the fast path does not suit this processor."""
        raise NotImplementedError

    def run(self, state: State, processor: Processor, value: Input) -> Output | None:
        """The output, or None to leave this input to the reference call."""
        raise NotImplementedError

    def reference(self, processor: Processor, value: Input) -> Output:
        """The output, made without any fast path."""
        raise NotImplementedError

    def sample(self, value: Input, output: Output) -> Sample[Input, Output]:
        """The part of a call to check. By default, all of it."""
        return Sample(value, output)

    def are_equal(self, found: Output, expected: Output) -> bool:
        return same_bits(found, expected)

    @property
    def is_in_use(self) -> bool:
        return self.is_on and self._has_given_output

    def __call__(self, processor: Processor, value: Input) -> Output | None:
        """The output, or None if the caller has to make the reference call.

        A failed check turns the fast path off. It also raises `FastPathMismatch` if earlier output may be wrong.
        """
        if not self.is_on or not self.takes(value):
            return None
        if not self._is_prepared:
            self._state = self.prepare(processor)
            self._is_prepared = True
        if self._state is None:
            return None
        output = self.run(self._state, processor, value)
        if output is None or not self._passes_spot_check(processor, self.sample(value, output)):
            return None
        self._has_given_output = True
        return output

    def __getstate__(self) -> dict[str, object]:
        """The state may not be picklable, so each copy prepares its own."""
        return {**vars(self), "_state": None, "_is_prepared": False, "_spot_check": copy.copy(self._spot_check)}

    def __deepcopy__(self, memo: dict) -> FastPath:
        return self if self.is_thread_safe else copy.copy(self)

    def _passes_spot_check(self, processor: Processor, sample: Sample[Input, Output]) -> bool:
        if not self._spot_check.is_due(sample):
            self._spot_check.has_unchecked_output = True
            return True
        if self.are_equal(sample.output, self.reference(processor, sample.input)):
            self._spot_check.has_unchecked_output |= sample.work < sample.total_work
            return True
        self.is_on = False
        if self._spot_check.has_unchecked_output:
            raise FastPathMismatch(self.name)
        return False


def first_output(paths: Iterable[FastPath[Input, Output, State]], processor: Processor, value: Input) -> Output | None:
    """The output of the first fast path that takes `value`. None if the caller has to make the reference call."""
    for path in paths:
        output = path(processor, value)
        if output is not None:
            return output
    return None
