"""The two ways in which rows become outputs: the processor's plain call, and a user's function."""

import copy
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import cloudpickle
import numpy as np
import pyarrow as pa
import torch.utils.data
from datasets import Audio, Video

from . import text
from .arrays import spec_in, storage, to_arrow
from .chat import place_media
from .digest import captured_by
from .dtypes import to_numpy
from .errors import BadInput, Misfit, ProcFeaturesError
from .inputs import MEDIA, OPTIONAL, Inputs
from .modality import innermost
from .shapes import Axis, Spec
from .state import digest_outputs, reseed
from .views import tensor_leaf
from .wrapped import Wrapped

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
        columns = {name: _column(name, [row.get(name) for row in rows]) for name in names}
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


class FunctionCall(Call):
    """`function(batch, processor)`."""

    def __init__(self, wrapped: Wrapped, inputs: Inputs, function: Callable[..., Any]) -> None:
        super().__init__(wrapped, inputs)
        self.function = function
        self._worker_seed: int | None = None

    def ignored(self, table: pa.Table) -> set[str]:
        return set()

    def __call__(self, table: pa.Table) -> Outputs:
        self._reseed_in_a_new_worker()
        batch = _Batch(self.inputs, table)
        result = self.function(batch, self.wrapped.processor)
        if not isinstance(result, Mapping):
            raise Misfit(f"the function must return a dict of columns, and returned {type(result).__name__}")
        outputs = Outputs({}, read=set(batch.handed))
        if result is batch:
            outputs.read |= set(table.column_names) - set(batch)
        returned = dict(batch.values_so_far if result is batch else result)
        # One row's outputs of unequal length are that row's, as in a plain call: two pictures beside one text.
        one_row = len(table) == 1 and not self.batched and len(set(map(_length, returned.values()))) > 1
        for name, values in returned.items():
            source = batch.unchanged_column(values)
            if source == name:
                outputs.read.remove(name)
                # As in `Dataset.map`, remove_columns applies to a batch that is handed back, but not to a new dict.
                outputs.returned |= set() if result is batch else {name}
            elif source and tensor_leaf(self.inputs.features[source]):  # renamed, so it keeps its dtype
                outputs.columns[name] = storage(table[source].combine_chunks()), Axis(1, spec_in(table[source]))
            elif one_row and ORIGINS not in returned:
                outputs.columns[name] = _column(name, [values])
            elif _length(values) is None:
                raise Misfit(f"the function must return a list or array of rows for {name!r}, not {values!r:.80}")
            elif name == ORIGINS:
                outputs.origins = to_numpy(values).astype(np.int64)
            else:
                array, spec = _encode(name, list(values))
                outputs.columns[name] = array, Axis(1, spec)
        return outputs

    def _reseed_in_a_new_worker(self) -> None:
        """A `DataLoader` seeds the global generators. The function's own would repeat in every worker and epoch."""
        worker = torch.utils.data.get_worker_info()
        if worker and worker.seed != self._worker_seed:
            self._worker_seed = worker.seed
            for number, generator in enumerate(captured_by(self.function).generators):
                reseed(generator, hash((worker.seed, number)) % 2**63)


class _Batch(MutableMapping[str, Any]):
    """What a function sees: columns as lists, each prepared when it is first read."""

    def __init__(self, inputs: Inputs, table: pa.Table) -> None:
        self._inputs, self._table = inputs, table
        self._names = dict.fromkeys(table.column_names)
        self.values_so_far: dict[str, Any] = {}
        #: For each column that was read: the list that was handed out, and its items at that time.
        self.handed: dict[str, tuple[list[Any], list[Any]]] = {}

    def __getitem__(self, name: str) -> Any:
        if name not in self._names:
            raise KeyError(f"{name!r}; the columns are {list(self._names)}")
        if name not in self.values_so_far:
            values = self.values_so_far[name] = self._inputs.read(self._table, name)
            self.handed[name] = values, list(values)
        return self.values_so_far[name]

    def __setitem__(self, name: str, values: Any) -> None:
        self._names[name], self.values_so_far[name] = None, values

    def __delitem__(self, name: str) -> None:
        del self._names[name]
        self.values_so_far.pop(name, None)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __repr__(self) -> str:
        return f"<batch of {len(self._table)} rows with the columns {list(self._names)}>"

    def copy(self) -> dict[str, Any]:
        return dict(self)

    def unchanged_column(self, values: Any) -> str | None:
        """The source column that `values` is, if the function gave one back as it got it."""
        name = next((name for name, (handed, _) in self.handed.items() if handed is values), None)
        if name is None or list(map(id, values)) != list(map(id, self.handed[name][1])):
            return None
        is_decoder = name not in self._inputs.modalities and isinstance(
            innermost(self._inputs.features[name]), (Audio, Video)
        )
        return (
            name
            if is_decoder or digest_outputs(values) == digest_outputs(self._inputs.read(self._table, name))
            else None
        )


def _rebuild(cls: type, state: bytes) -> Any:
    call: Any = object.__new__(cls)
    vars(call).update(cloudpickle.loads(state))
    return call


def _length(value: Any) -> int | None:
    is_sequence = isinstance(value, Sequence) and not isinstance(value, (str, bytes))
    return len(value) if is_sequence or int(getattr(value, "ndim", 0)) else None


def _windows(output: dict[str, Any]) -> list[dict[str, Any]]:
    """One output for each window of an overflowing text, or the output itself."""
    if ORIGINS not in output:
        return [output]
    count = len(output.pop(ORIGINS))
    return [
        {name: value[at : at + 1] if _length(value) == count else value for name, value in output.items()}
        for at in range(count)
    ]


def _column(name: str, values: list[Any]) -> tuple[pa.Array, Spec]:
    """One output of several single-row calls. A scalar counts as a batch of one."""
    values = [[value] if value is not None and _length(value) is None else value for value in values]
    if any(value is not None and len(value) != 1 for value in values):
        return _encode(name, values)
    array, spec = _encode(name, [None if value is None else value[0] for value in values])
    return array, Axis(1, spec)


def _encode(name: str, values: list[Any]) -> tuple[pa.Array, Spec]:
    try:
        return to_arrow(values)
    except Misfit as error:
        raise Misfit(f"the output {name!r} cannot be stored: {error}") from None
