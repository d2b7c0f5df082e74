"""`function=`: the batch that a user's function sees, and what becomes of its results."""

from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

import numpy as np
import pyarrow as pa
import torch.utils.data
from datasets import Audio, Video

from procfeatures.columns.arrays import spec_in, storage
from procfeatures.columns.dtypes import to_numpy
from procfeatures.columns.marks import innermost
from procfeatures.columns.shapes import Axis
from procfeatures.columns.views import tensor_leaf
from procfeatures.compat.state import digest_outputs, reseed
from procfeatures.errors import Misfit
from procfeatures.hashing.digest import captured_by
from procfeatures.inputs.arguments import Inputs
from procfeatures.inputs.processor import Wrapped
from procfeatures.transform.call import ORIGINS, Call, Outputs, encode_output, length_of, single_row_outputs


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
        one_row = len(table) == 1 and not self.batched and len(set(map(length_of, returned.values()))) > 1
        for name, values in returned.items():
            source = batch.unchanged_column(values)
            if source == name:
                outputs.read.remove(name)
                # As in `Dataset.map`, remove_columns applies to a batch that is handed back, but not to a new dict.
                outputs.returned |= set() if result is batch else {name}
            elif source and tensor_leaf(self.inputs.features[source]):  # renamed, so it keeps its dtype
                outputs.columns[name] = storage(table[source].combine_chunks()), Axis(1, spec_in(table[source]))
            elif one_row and ORIGINS not in returned:
                outputs.columns[name] = single_row_outputs(name, [values])
            elif length_of(values) is None:
                raise Misfit(f"the function must return a list or array of rows for {name!r}, not {values!r:.80}")
            elif name == ORIGINS:
                outputs.origins = to_numpy(values).astype(np.int64)
            else:
                array, spec = encode_output(name, list(values))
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
        if name not in self._inputs.modalities and isinstance(innermost(self._inputs.features[name]), (Audio, Video)):
            return name  # Decoders cannot be edited.
        return name if digest_outputs(values) == digest_outputs(self._inputs.read(self._table, name)) else None
