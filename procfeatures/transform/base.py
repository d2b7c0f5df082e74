"""What a transform is: source rows in, output columns out."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

import cloudpickle
import numpy as np
import pyarrow as pa

from procfeatures.columns.arrays import to_arrow
from procfeatures.columns.shapes import MOST_LEVELS, Axis, Spec, depth_of
from procfeatures.compat.tokenizer_copies import exact_pickle
from procfeatures.errors import SchemaError
from procfeatures.processor import Processor
from procfeatures.transform.arguments import Inputs
from procfeatures.transform.user_code import UserCode

#: The rows that a tokenizer gets at once, unless the user says otherwise.
TEXT_BATCH = 1000


@dataclass
class Outputs:
    """What a transform made of some rows.

    Each spec starts with the processor's leading axis. Where that is 1 it is the batch axis, and the array lacks it.
    """

    columns: dict[str, tuple[pa.Array, Spec]]
    #: For each output row, the input row that it came from. None if they are the input rows, or if nothing says.
    origins: np.ndarray | None = None
    #: Source columns that were consumed, and those that were returned as they came.
    read: set[str] = field(default_factory=set)
    returned: set[str] = field(default_factory=set)
    #: The outputs of calls on single rows, as they came. `encoded` turns them into more columns.
    rows: list[Mapping[str, object]] = field(default_factory=list)

    def encoded(self) -> "Outputs":
        names = dict.fromkeys(name for row in self.rows for name in row)
        columns = {name: single_row_outputs(name, [row.get(name) for row in self.rows]) for name in names}
        return replace(self, columns={**self.columns, **columns}, rows=[])


class Transform(Protocol):
    """`ProcessorCall` or one of its subclasses, or `FunctionCall`."""

    processor: Processor
    inputs: Inputs
    code: UserCode
    #: The most rows in one call.
    batch_size: int
    #: Whether a row's outputs depend on that row alone. If not, batches keep their exact bounds, and are seeded.
    row_wise: bool
    #: Whether many rows take little longer than one.
    vectorised: bool
    #: What to tell the user to do about a bad row.
    remedy: str

    def __call__(self, table: pa.Table) -> Outputs: ...

    def title(self) -> str:
        """The call, as the plan shows it."""

    def explain(self, error: Exception) -> str:
        """A failure in words, where the error itself names no column."""

    def cache_key(self) -> list[object]:
        """All that the outputs depend on, apart from the rows."""

    def notes(self) -> list[str]:
        """What the plan should say about it."""

    def private(self) -> "Transform":
        """A twin with a processor of its own."""

    def threads(self, seconds: float) -> int:
        """How many threads are safe and worth starting for a job that takes this long on one."""

    def is_reusable(self) -> bool:
        """Whether each row is processed by itself, and takes long enough to be worth finding in earlier results."""

    def ignored(self, table: pa.Table) -> set[str]:
        """The arguments without which the first row of `table` comes out the same."""


class Portable:
    """Pickles with cloudpickle, so that lambdas, and classes defined in a notebook, reach spawned workers.

    Every tokenizer that it holds arrives exactly, also one that a user's function holds.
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
    """One output of several single-row calls. A scalar counts as a batch of one."""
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
