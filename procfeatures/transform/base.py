"""The `Transform` protocol (source rows in, output columns out), its `Outputs`, and their conversion to Arrow."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

import cloudpickle
import numpy as np
import pyarrow as pa

from procfeatures.columns.arrays import to_arrow
from procfeatures.columns.shapes import MOST_LEVELS, Axis, Spec, depth_of
from procfeatures.columns.token_columns import TokenColumns
from procfeatures.compat.tokenizer_copies import exact_pickle
from procfeatures.errors import SchemaError
from procfeatures.processor import Processor
from procfeatures.transform.arguments import Inputs
from procfeatures.transform.user_code import UserCode

#: The rows that a tokenizer gets at once, unless the user says otherwise.
TEXT_BATCH = 1000


@dataclass
class Outputs:
    """A transform's outputs for some rows.

    Each spec starts with the processor's leading axis. Where that is 1 it is the batch axis, and the array lacks it.
    """

    columns: dict[str, tuple[pa.Array, Spec]]
    #: For each output row, the input row that it came from. None if rows map one to one, or if it is unknown.
    origins: np.ndarray | None = None
    #: Whether the result gets the origins as a column, as overflow windows do.
    lists_origins: bool = True
    #: Source columns that were consumed, and those that a function returned unchanged.
    read: set[str] = field(default_factory=set)
    returned: set[str] = field(default_factory=set)
    #: The raw outputs of calls on single rows. `encoded` turns them into more columns.
    rows: list[Mapping[str, object]] = field(default_factory=list)
    #: A tokenizer's outputs for a batch. `encoded` turns them into more columns too.
    tokens: TokenColumns | None = None

    def encoded(self) -> "Outputs":
        names = dict.fromkeys(name for row in self.rows for name in row)
        columns = {name: single_row_outputs(name, [row.get(name) for row in self.rows]) for name in names}
        if self.tokens is not None:
            columns |= {name: (array, Axis(1, spec)) for name, (array, spec) in self.tokens.in_arrow.items()}
        return replace(self, columns={**self.columns, **columns}, rows=[], tokens=None)


class Transform(Protocol):
    """`ProcessorCall` or one of its subclasses, or `FunctionCall`."""

    processor: Processor
    inputs: Inputs
    code: UserCode
    #: The most rows in one call.
    batch_size: int
    #: Whether a row's outputs depend on that row alone. If not, batches are never resized, and are seeded.
    row_wise: bool
    #: Whether one call processes a whole batch, which is much faster than row by row.
    vectorised: bool
    #: What to tell the user to do about a bad row.
    remedy: str

    def __call__(self, table: pa.Table) -> Outputs: ...

    def title(self) -> str:
        """The call, as the plan shows it."""

    def explain(self, error: Exception) -> str:
        """The message for an error that does not name a column itself."""

    def cache_key(self) -> list[object]:
        """Everything that the outputs depend on, apart from the rows."""

    def notes(self) -> list[str]:
        """Lines about this transform for the printed plan."""

    def private(self) -> "Transform":
        """A copy with its own processor."""

    def threads(self, seconds: float) -> int:
        """How many threads are safe and worth starting for a job that takes this long on one."""

    def is_reusable(self) -> bool:
        """Whether rows are processed independently, and slowly enough to be worth looking up in earlier results."""

    def first_split_row(self, tables: Iterable[pa.Table]) -> int | None:
        """The index of the first row that is known to become several. A lazy run asks before it starts."""

    def ignored_inputs(self, table: pa.Table) -> set[str]:
        """The arguments that make no difference to the outputs for the first row of `table`."""


class Portable:
    """Pickles with cloudpickle, so that lambdas, and classes defined in a notebook, reach spawned workers.

    Every tokenizer inside is copied exactly, including any that a user's function holds.
    """

    def __copy__(self) -> "Portable":
        copied = object.__new__(type(self))
        vars(copied).update(vars(self))
        return copied

    def __getstate__(self) -> bytes:
        return exact_pickle(vars(self))

    def __setstate__(self, state: bytes) -> None:
        vars(self).update(cloudpickle.loads(state))


def length_of(value: object) -> int | None:
    """The length of a list, array or tensor. None for a scalar or a string."""
    if isinstance(value, Sequence) and not isinstance(value, (str, bytes)):
        return len(value)
    shape = getattr(value, "shape", ())
    return shape[0] if shape else None


def single_row_outputs(name: str, values: list) -> tuple[pa.Array, Spec]:
    """Encode one output of several single-row calls as a column. A scalar counts as a batch of one."""
    values = [[value] if value is not None and length_of(value) is None else value for value in values]
    if any(value is not None and len(value) != 1 for value in values):
        return encode_output(name, values)
    array, spec = encode_output(name, [None if value is None else value[0] for value in values])
    return array, Axis(1, spec)


def encode_output(name: str, values: list) -> tuple[pa.Array, Spec]:
    try:
        array, spec = to_arrow(values)
    except SchemaError as error:
        raise SchemaError(f"the output {name!r} cannot be stored: {error}") from None
    except RecursionError:
        array = None
        spec = None
    if array is None or depth_of(spec) > MOST_LEVELS:
        raise SchemaError(f"the output {name!r} nests over {MOST_LEVELS} levels. Return it as JSON text")
    return array, spec
