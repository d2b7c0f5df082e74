"""`function=`: the batch that a user's function gets, and how its results become output columns."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
from datasets import Audio, Video

from procfeatures.columns.arrays import spec_in, storage
from procfeatures.columns.features import innermost
from procfeatures.columns.roles import ORIGINS
from procfeatures.columns.shapes import Axis
from procfeatures.columns.views import tensor_leaf
from procfeatures.compat.hf_processor import rust_tokenizer
from procfeatures.compat.tensors import to_numpy
from procfeatures.compat.tokenizer_copies import exact_copy
from procfeatures.errors import ProcFeaturesError, SchemaError, cause
from procfeatures.fastpath.image_preprocess import runs_standard_steps
from procfeatures.hashing.equality import same_bits
from procfeatures.hashing.objects import Unhashable
from procfeatures.hashing.opened_files import files_opened
from procfeatures.options import Options
from procfeatures.transform.arguments import Inputs
from procfeatures.transform.base import TEXT_BATCH, Outputs, Portable, encode_output, length_of
from procfeatures.transform.function_hooks import AudioLengthHook, ImageFastPathHook, with_hook
from procfeatures.transform.state.guard import StateGuard
from procfeatures.transform.state.other_workers import OtherWorkers
from procfeatures.transform.user_code import UserCode


class FunctionCall(Portable):
    """The transform that calls the user's `function(batch, processor)`."""

    row_wise = False
    vectorised = False
    remedy = "Fix the function or the row"

    def __init__(self, code: UserCode, inputs: Inputs, options: Options) -> None:
        self.code = code
        self.processor = inputs.processor
        self.inputs = inputs
        # A processor pads the images or audio clips of a batch to one size, so a function gets those one row at a time.
        usual = TEXT_BATCH if set(self.processor.parts) == {"text"} else 1
        self.batch_size = usual if options.batch_size is None else options.batch_size
        self._checks_audio = "audio" in self.processor.parts and not self.processor.may_cut_audio
        self._audio_hook = AudioLengthHook()
        #: The id that the next added token would get.
        self._free_id: int | None = None
        #: The probe sets this, unless the run is stored. Such a run compares its workers when they have finished.
        self.other_workers: OtherWorkers | None = None

    def __getstate__(self) -> bytes:
        return Portable.__getstate__(self._without_hook())

    def __call__(self, table: pa.Table) -> Outputs:
        batch = _Batch(self.inputs, table)
        calls = self._audio_hook.calls
        result = self.code.run(batch, self._hooked_processor)
        self._check_vocabulary()
        if not isinstance(result, Mapping):
            raise SchemaError(f"the function must return a dict of columns, and returned {type(result).__name__}")
        if self._checks_audio and self._audio_hook.calls == calls:
            self._check_other_extractor(batch, batch.values_so_far if result is batch else result)
        outputs = Outputs({}, read=set(batch.handed_out))
        if result is batch:
            outputs.read |= set(table.column_names) - set(batch)
        returned: dict = dict(batch.values_so_far if result is batch else result)
        as_one_row = len(table) == 1 and self._is_one_row(returned)
        row: dict[str, object] = {}
        made: dict[str, Any] = {}
        for name, values in returned.items():
            source = batch.unchanged_column(values)
            if source == name:
                outputs.read.remove(name)
                # As in `Dataset.map`, remove_columns applies to a batch that is handed back, but not to a new dict.
                if result is not batch:
                    outputs.returned.add(name)
            elif source and tensor_leaf(self.inputs.features[source]):  # renamed, so it keeps its dtype
                outputs.columns[name] = storage(table[source].combine_chunks()), Axis(1, spec_in(table[source]))
            elif as_one_row:
                row[name] = values
            elif length_of(values) is None:
                raise SchemaError(f"the function must return a list or array of rows for {name!r}, not {values!r:.80}")
            elif name == ORIGINS:
                outputs.origins = to_numpy(values).astype(np.int64)
            else:
                made[name] = values
        if len(table) == 1 and not outputs.columns and len(counts := set(map(len, made.values()))) == 1 and min(counts):
            outputs.rows = [{name: [values[at]] for name, values in made.items()} for at in range(min(counts))]
            return outputs
        for name, values in made.items():
            array, spec = encode_output(name, list(values))
            outputs.columns[name] = array, Axis(1, spec)
        outputs.rows = [row] if row else []
        return outputs

    @cached_property
    def guard(self) -> StateGuard:
        return StateGuard(self.code, self.processor_and_parts(), self.other_workers)

    def processor_and_parts(self) -> list[object]:
        """The objects whose attributes the function may set."""
        return [self._hooked_processor, *self.processor.parts.values()]

    def title(self) -> str:
        return f"function(batch, {self.processor.name})"

    def explain(self, error: Exception) -> str:
        return f"the function failed: {cause(error)}"

    def cache_key(self) -> list[object]:
        captured = self.code.captured
        if captured.fault is not None:
            raise Unhashable(captured.fault)
        call = [captured.digest, captured.draws, self.batch_size, self.inputs.reading.ignored.fields]
        return [self.processor.cache_key(), self.inputs.mapping, self.inputs.segment_columns, call]

    def notes(self) -> list[str]:
        return []

    def private(self) -> FunctionCall:
        copied = self._without_hook()
        copied._audio_hook = copy.copy(self._audio_hook)
        copied.inputs = exact_copy(self.inputs, self.processor.original, share_models=True)
        copied.processor = copied.inputs.processor
        return copied

    def threads(self, seconds: float) -> int:
        return 1  # The function may not be thread-safe.

    def is_reusable(self) -> bool:
        return False

    def first_split_row(self, tables: Iterable[pa.Table]) -> int | None:
        return None

    def ignored_inputs(self, table: pa.Table) -> set[str]:
        return set()

    @cached_property
    def _hooked_processor(self) -> object:
        """The processor that the function gets."""
        original = self.processor.original
        if self._checks_audio:
            return with_hook(original, self.processor.parts["audio"], self._audio_hook)
        if runs_standard_steps(self.processor) and not self.processor.kwargs["images"]:
            return with_hook(original, original, ImageFastPathHook(self.processor, self.inputs.reading.fast_paths))
        return original

    def _without_hook(self) -> FunctionCall:
        """A shallow copy that will put a hook and a guard on its own processor."""
        copied = copy.copy(self)
        vars(copied).pop("_hooked_processor", None)
        vars(copied).pop("guard", None)
        copied._free_id = None
        return copied

    def _check_vocabulary(self) -> None:
        """A first call may add a pad token, say. The ids of later tokens would depend on the order of the batches."""
        backend = rust_tokenizer(self.processor.tokenizer)
        if backend is None:
            return
        if self._free_id is None:
            last_added = max(backend.get_added_tokens_decoder(), default=-1)
            self._free_id = max(last_added + 1, backend.get_vocab_size(with_added_tokens=False))
            while backend.id_to_token(self._free_id) is not None:  # The vocabulary's ids may have gaps.
                self._free_id += 1
        if backend.id_to_token(self._free_id) is not None:
            raise ProcFeaturesError(
                "The function adds tokens to the tokenizer as it goes, so their ids would depend on the order of the "
                "batches. Add them before the call."
            )

    def _check_other_extractor(self, batch: _Batch, returned: Mapping[str, object]) -> None:
        """Check for truncation if the function returned audio features without calling the processor it was given.

        Such a function must have a feature extractor of its own.
        """
        extractor = self.processor.parts["audio"]
        if returned.keys().isdisjoint(getattr(extractor, "model_input_names", [])[:1]):
            return
        for name in batch.handed_out.keys() & self.inputs.mapping.get("audio", ()):
            self._audio_hook.check_source_audio(extractor, batch.handed_out[name][1])

    def _is_one_row(self, returned: Mapping[str, object]) -> bool:
        """Whether outputs of unequal length all belong to one row, as in the default call: two images and one text."""
        if ORIGINS in returned or (self.processor.is_tokenizer and "messages" not in self.inputs.mapping):
            return False
        return len(set(map(length_of, returned.values()))) > 1


class _Batch(MutableMapping[str, object]):
    """The batch that a function gets. Each column is a list, prepared when it is first read."""

    def __init__(self, inputs: Inputs, table: pa.Table) -> None:
        self._inputs = inputs
        self._table = table
        self._names = dict.fromkeys(table.column_names)
        self.values_so_far: dict[str, object] = {}
        #: For each column that was read: the list that was handed out, and its items at that time.
        self.handed_out: dict[str, tuple[list, list]] = {}

    def __getitem__(self, name: str) -> object:
        if name not in self._names:
            raise KeyError(f"{name!r}; the columns are {list(self._names)}")
        if name not in self.values_so_far:
            with files_opened():  # Input files are tracked through their column, not as files that the function opened.
                values = self.values_so_far[name] = self._inputs.read(self._table, name)
            self.handed_out[name] = values, list(values)
        return self.values_so_far[name]

    def __setitem__(self, name: str, values: object) -> None:
        self._names[name] = None
        self.values_so_far[name] = values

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

    def copy(self) -> dict[str, object]:
        return dict(self)

    def unchanged_column(self, values: list) -> str | None:
        """The name of the source column that `values` is, if the function returned one unchanged."""
        name = next((name for name, (handed_out, _) in self.handed_out.items() if handed_out is values), None)
        if name is None or list(map(id, values)) != list(map(id, self.handed_out[name][1])):
            return None
        if name not in self._inputs.modalities and isinstance(innermost(self._inputs.features[name]), (Audio, Video)):
            return name  # Decoders cannot be edited.
        return name if same_bits(values, self._inputs.read(self._table, name)) else None
