"""`Rerun`: processes a batch again under a fixed seed, so that its outputs can be compared."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import pyarrow as pa

from procfeatures.compat.global_state import is_main_thread, next_draws, seed_all
from procfeatures.hashing.equality import same_bits
from procfeatures.hashing.objects import digest_table
from procfeatures.hashing.repeats import repeats
from procfeatures.transform.base import Outputs
from procfeatures.transform.user_code import UserCode

Call = Callable[[pa.Table], Outputs]


class Outcome(NamedTuple):
    #: The outputs, and a hash of each. There are none if the call failed.
    columns: Mapping[str, pa.Array]
    digests: dict[str, str]
    #: Where the global random generators ended, if another thread may have drawn from them.
    draws: object = None

    @property
    def has_failed(self) -> bool:
        return not self.digests

    def differences(self, other: Outcome) -> set[str]:
        """The columns that are known to differ. None are if another thread has drawn from the generators meanwhile."""
        if not same_bits(self.draws, other.draws):
            return set()
        return {name for name, digest in self.digests.items() if other.digests.get(name, digest) != digest}


#: What a trial gives if it proves nothing.
FAILED = Outcome({}, {})


@dataclass(frozen=True)
class Rerun:
    call: Call
    code: UserCode
    table: pa.Table

    def __call__(self, seed: int = 0) -> Outcome:
        seed_all(seed)
        self.code.seed(seed)
        return outcome_of(lambda: self.call(self.table))

    def may_be_random(self) -> bool:
        """Whether the function holds a random generator, or draws from a global one for this batch."""
        if self.code.captured.generators:
            return True
        seed_all(0)
        untouched = next_draws()
        return not same_bits(self(seed=0).draws or next_draws(), untouched)


def outcome_of(make: Callable[[], Outputs]) -> Outcome:
    try:
        columns = make().encoded().columns
    except Exception:
        return FAILED
    # Equal numbers may come in another dtype, as when a function loads what it has saved.
    widened = {name: array.cast(_widest(array.type), safe=False) for name, (array, _) in columns.items()}
    digests = {name: digest_table(pa.table([array], [name])) for name, array in widened.items()}
    return Outcome(widened, digests, None if is_main_thread() else next_draws())


def _widest(kind: pa.DataType) -> pa.DataType:
    if pa.types.is_list(kind):
        return pa.list_(_widest(kind.value_type))
    if pa.types.is_struct(kind):
        return pa.struct({field.name: _widest(field.type) for field in kind})
    if pa.types.is_integer(kind):
        return pa.int64()
    return pa.float64() if pa.types.is_floating(kind) else kind


def always_differ(pair: Callable[[], tuple[Outcome, Outcome]]) -> bool:
    """Whether in every round, some column has one value in the first outcome and not in the second.

    A column that holds the time, or the draws of a generator that we cannot seed, has no one value.
    """
    usual, other = pair()
    columns = usual.differences(other)
    for _ in repeats():
        if not columns:
            break
        first, second = pair()
        columns &= first.differences(second)
        columns -= usual.differences(first)
    return bool(columns)
