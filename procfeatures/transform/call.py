"""The plain call: from rows to the processor's outputs for each row alone."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import cloudpickle
import numpy as np
import pyarrow as pa

from procfeatures.columns.arrays import to_arrow
from procfeatures.columns.shapes import Axis, Spec
from procfeatures.compat.state import digest_outputs
from procfeatures.errors import BadInput, Misfit, ProcFeaturesError
from procfeatures.inputs import text
from procfeatures.inputs.arguments import MEDIA, OPTIONAL, Inputs
from procfeatures.inputs.chat import place_media
from procfeatures.inputs.processor import Wrapped

#: For each output row, the row that it came from.
ORIGINS = "overflow_to_sample_mapping"


@dataclass
class Outputs:
    """What a call made of some rows.

    Each spec starts with the processor's leading axis. Where that is 1 it is the batch axis, and the array lacks it.
    """

    columns: dict[str, tuple[pa.Array, Spec]]
    #: For each output row, the input row that it came from. None if they are the input rows, or if nothing says.
    origins: np.ndarray | None = None
    #: Source columns that were consumed, and those that were returned as they came.
    read: set[str] = field(default_factory=set)
    returned: set[str] = field(default_factory=set)


class Call:
    """The processor called on each row alone. A tokenizer gets whole batches, which makes no difference to it."""

    #: The user's function, where there is one.
    function: Any = None

    def __init__(self, wrapped: Wrapped, inputs: Inputs) -> None:
        self.wrapped, self.inputs = wrapped, inputs
        self.batched = set(wrapped.parts) == {"text"} and not wrapped.multimodal and "messages" not in inputs.wiring

    def check_windows(self) -> None:
        """Refuse the ways of asking for overflowing tokens in which windows would not come out whole and aligned."""
        options = self.wrapped.options.get("text", {})
        if not options.get("return_overflowing_tokens"):
            return
        if {"text", "text_target"} <= self.inputs.wiring.keys():
            raise ProcFeaturesError(
                "With return_overflowing_tokens, a tokenizer cuts text and text_target into windows that do not "
                "correspond. Tokenize the targets separately in a function=."
            )
        if not self.batched and options.get("padding") != "max_length":
            raise ProcFeaturesError(
                f'{self.wrapped.name} returns overflowing tokens here only with padding="max_length". Add that option.'
            )

    def __reduce__(self) -> tuple[Any, ...]:
        # Lambdas, and classes defined in a notebook, must reach spawned workers.
        return _rebuild, (type(self), cloudpickle.dumps(vars(self)))

    def private(self) -> "Call":
        """A twin with a processor of its own, which another thread may use and later changes do not reach."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        twin.wrapped, twin.inputs = copy.deepcopy((self.wrapped, self.inputs))
        return twin

    def __call__(self, table: pa.Table) -> Outputs:
        arguments = self.inputs.arguments(table)
        if self.batched:
            columns = text.tokenize(self.wrapped, arguments)
            origins = columns.pop(ORIGINS)[0].to_numpy() if ORIGINS in columns else None
            return Outputs({n: (a, Axis(1, s)) for n, (a, s) in columns.items()}, origins, set(self.inputs.columns))
        rows, origins, windowed = [], [], False
        for number in range(len(table)):
            output = self._one({name: values[number] for name, values in arguments.items()})
            windowed |= ORIGINS in output
            windows = _windows(output)
            rows += windows
            origins += [number] * len(windows)
        names = dict.fromkeys(name for row in rows for name in row)
        columns = {name: single_row_outputs(name, [row.get(name) for row in rows]) for name in names}
        return Outputs(columns, np.array(origins) if windowed else None, set(self.inputs.columns))

    def ignored(self, table: pa.Table) -> set[str]:
        """The arguments without which the first row of `table` comes out the same."""
        if len(self.inputs.wiring) == 1 or self.batched or "messages" in self.inputs.wiring:
            return set()

        def outcome(without: str | None) -> Any:
            row = {name: values[0] for name, values in self.inputs.arguments(table[:1]).items() if name != without}
            try:
                return digest_outputs(self._one(row))
            except Exception:
                return without

        whole = outcome(None)
        return {name for name in self.inputs.wiring if name not in OPTIONAL and outcome(name) == whole}

    def _one(self, row: dict[str, Any]) -> dict[str, Any]:
        if "messages" in row:
            row = place_media(row)
        absent = [n for n, v in row.items() if v is None or (n in MEDIA and isinstance(v, list) and not v)]
        if len(absent) == len(row):
            raise BadInput("expected an input, found an empty list")
        # Clips and videos go as one flat list; pictures nest, so that they are known to belong together.
        batch = {
            name: value if name in ("audio", "videos") and isinstance(value, list) else [value]
            for name, value in row.items()
            if name not in absent
        }
        return dict(self.wrapped(batch))


def _rebuild(cls: type, state: bytes) -> Any:
    call: Any = object.__new__(cls)
    vars(call).update(cloudpickle.loads(state))
    return call


def length_of(value: Any) -> int | None:
    is_sequence = isinstance(value, Sequence) and not isinstance(value, (str, bytes))
    return len(value) if is_sequence or int(getattr(value, "ndim", 0)) else None


def _windows(output: dict[str, Any]) -> list[dict[str, Any]]:
    """One output for each window of an overflowing text, or the output itself."""
    if ORIGINS not in output:
        return [output]
    count = len(output.pop(ORIGINS))
    return [
        {name: value[at : at + 1] if length_of(value) == count else value for name, value in output.items()}
        for at in range(count)
    ]


def single_row_outputs(name: str, values: list[Any]) -> tuple[pa.Array, Spec]:
    """One output of several single-row calls. A scalar counts as a batch of one."""
    values = [[value] if value is not None and length_of(value) is None else value for value in values]
    if any(value is not None and len(value) != 1 for value in values):
        return encode_output(name, values)
    array, spec = encode_output(name, [None if value is None else value[0] for value in values])
    return array, Axis(1, spec)


def encode_output(name: str, values: list[Any]) -> tuple[pa.Array, Spec]:
    try:
        return to_arrow(values)
    except Misfit as error:
        raise Misfit(f"the output {name!r} cannot be stored: {error}") from None
