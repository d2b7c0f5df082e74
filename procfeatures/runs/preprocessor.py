"""`Preprocessor`: prepares single requests with the code that prepares a dataset."""

from __future__ import annotations

import threading
from collections.abc import Hashable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from datasets import Dataset, Value

from procfeatures.chat.formats import SIDES
from procfeatures.chat.messages import is_conversation
from procfeatures.collate.cells import Cells
from procfeatures.collate.collator import Collator
from procfeatures.collate.data_sample import DataSample
from procfeatures.collate.model_profile import ModelProfile
from procfeatures.columns.features import is_string
from procfeatures.compat.global_state import one_torch_thread
from procfeatures.compat.hf_processor import HFProcessor
from procfeatures.compat.hf_stream import Row
from procfeatures.errors import ProcFeaturesError
from procfeatures.modalities.base import MaskValues
from procfeatures.options import Options, PlanKeywords, takes_options
from procfeatures.processor import parts_of
from procfeatures.read.base import Format
from procfeatures.read.table import TableReader
from procfeatures.runs.direct_outputs import DirectOutputs
from procfeatures.runs.lazy_rows import for_this_thread
from procfeatures.targets.binary_masks import sampled_mask_values
from procfeatures.targets.instance_classes import INSTANCE_CLASSES
from procfeatures.targets.masks import MapLoader
from procfeatures.targets.registry import TARGETS
from procfeatures.transform.base import Outputs, Portable
from procfeatures.transform.build import make_pipelines
from procfeatures.transform.examples import Examples, kind_of
from procfeatures.transform.pipeline import Chunk, Pipeline
from procfeatures.transform.private_processor import private_processor

if TYPE_CHECKING:
    from typing_extensions import Unpack

# Held while a new layout is set up, which calls the processor. A lock of its own could not be pickled.
_SETTING_UP = threading.Lock()
_MOST_LAYOUTS = 64
_ANSWERS = ("output", "completion", "text_target", *(name for target in TARGETS for name in target.arguments))
_INT64 = np.dtype(np.int64)


class Preprocessor(Portable):
    """Turns one example, or a list of them, into the batch that `map_with_processor` and `Collator` would give.

    It needs no dataset and writes nothing. It can be pickled, and called from several threads at once.

    Args:
        processor: A transformers tokenizer, image or video processor, feature extractor or multimodal processor.
        model: The model that the batches are for, as for `Collator`. It is not kept.
        **keywords: The options of `infer_features`, except `augment`. A bad example always raises.

    Example:
        >>> from transformers import AutoTokenizer
        >>> from procfeatures import Preprocessor
        >>> prepare = Preprocessor(AutoTokenizer.from_pretrained("google-bert/bert-base-uncased"))
        >>> prepare({"text": "Hello world"})["input_ids"]
        tensor([[ 101, 7592, 2088,  102]])
    """

    @takes_options(PlanKeywords)
    def __init__(
        self, processor: HFProcessor, *, model: torch.nn.Module | None = None, **keywords: Unpack[PlanKeywords]
    ) -> None:
        options = Options(**keywords)
        if options.augment is not None:
            raise ProcFeaturesError("augment= is for training, and would make every request random. Remove it.")
        parts = parts_of(processor)
        self._options = replace(options, on_error="raise", compact=False)
        self._processor = private_processor(processor)
        self._profile = None if model is None else ModelProfile.of(model, self._processor)
        self._bos: str | None = getattr(parts.get("text"), "bos_token", None)
        self._layouts: dict[Hashable, _Layout] = {}

    def __call__(self, examples: Mapping[str, Any] | Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        rows = [examples] if isinstance(examples, Mapping) else examples
        if isinstance(examples, list) and is_conversation(examples):
            rows = [{"messages": examples}]
        if not isinstance(rows, Sequence) or not rows or not all(isinstance(row, Mapping) for row in rows):
            raise ProcFeaturesError(
                'Expected an example such as {"text": "Hello"} or {"messages": [...]}, or a list of one or more of '
                f"them, found {examples!r:.80}."
            )
        key = frozenset((name, kind_of(value, self._bos)) for row in rows for name, value in row.items())
        given = Examples(rows)  # type: ignore[arg-type]
        layout = self._layout(key, given)
        # As in a dataset, the masks themselves say what 255 means. An earlier request must not decide that.
        if (mask_values := layout.other_mask_values(given)) is not None:
            layout = self._layout((key, mask_values), given)
        return layout.batch(given)

    def _layout(self, key: Hashable, given: Examples) -> _Layout:
        layout = self._layouts.get(key)
        if layout is None:
            with _SETTING_UP:
                layout = _Layout(given, self._processor, self._profile, self._options)
                # A new dict, since another thread may be reading the old one.
                self._layouts = {**dict(list(self._layouts.items())[1 - _MOST_LAYOUTS :]), key: layout}
        return layout

    def __getstate__(self) -> bytes:
        fresh = self.__copy__()
        vars(fresh)["_layouts"] = {}
        with _SETTING_UP:
            return Portable.__getstate__(fresh)


class _Layout:
    """What mapping and `Collator` have inferred for examples with one set of columns and kinds of value."""

    def __init__(self, first: Examples, processor: HFProcessor, profile: ModelProfile | None, options: Options) -> None:
        self._columns = list(dict.fromkeys(name for row in first.rows for name in row))
        self._has_structs = options.box_format is not None or "text" not in parts_of(processor)
        source = Dataset(first.table(self._columns, self._has_structs), fingerprint="examples")
        (pipeline,) = make_pipelines({None: source}, processor, _without_absent_answers(options, source)).values()
        self._pipeline = replace(pipeline, source=source.select([]), can_skip=False)
        self._thread = threading.local()
        self._is_function = options.function is not None

        chunks = self._chunks(first)
        schema = chunks[-1].schema
        rows = _rows_of(chunks)
        self._collator = Collator(DataSample(schema.features, lambda: rows), processor, model=profile)
        self._kept = [name for name in schema.features if name not in schema.outputs and self._collator.takes(name)]
        self._direct = DirectOutputs(schema, row_wise=True)
        self._is_direct = self._direct.is_possible and not (schema.casts or self._is_function)

    def other_mask_values(self, examples: Examples) -> MaskValues | None:
        """What the masks of these examples hold, if that differs from the first examples'."""
        inputs = self._pipeline.transform.inputs
        if "segmentation_maps" not in inputs.mapping or INSTANCE_CLASSES in inputs.mapping or self._is_function:
            return None
        (column,) = inputs.mapping["segmentation_maps"]
        source = Dataset(examples.table([column], self._has_structs), fingerprint="masks")
        loader = MapLoader(inputs.processor, replace(inputs.reading, mask_values="classes"))
        found = sampled_mask_values([(source, source.features)], column, loader)
        return None if found == inputs.reading.mask_values else found

    def batch(self, examples: Examples) -> dict[str, Any]:
        if not self._is_direct:
            return self._collator(_rows_of(self._chunks(examples)))
        pipeline = self._own_pipeline()
        with nullcontext() if pipeline.transform.vectorised else one_torch_thread():
            outputs = pipeline.outputs(examples, np.arange(len(examples)))
        if not self._kept and (arrays := self._direct.token_arrays(outputs)):
            return self._collator.collate({name: Cells(rows, _INT64) for name, rows in arrays.items()})
        made = self._direct.rows(outputs, len(examples))
        if made is None:
            return self._collator(_rows_of([self._fitted(examples, outputs)]))
        pairs = zip(examples.rows, made, strict=True)
        return self._collator([{**{name: given.get(name) for name in self._kept}, **row} for given, row in pairs])

    def _chunks(self, examples: Examples) -> list[Chunk]:
        """The rows by way of Arrow, which applies every option."""
        pipeline = self._own_pipeline()
        positions = np.arange(len(examples))
        if self._is_function:
            table = examples.table(self._columns, self._has_structs)
            return list(pipeline.run_all(table, positions, pipeline.schema, pipeline.batch_size))
        with one_torch_thread():
            return [self._fitted(examples, pipeline.outputs(examples, positions))]

    def _fitted(self, examples: Examples, outputs: Outputs) -> Chunk:
        kept = examples.table([name for name in self._columns if name not in outputs.read], self._has_structs)
        return self._pipeline.fit(outputs.encoded(), kept, np.arange(len(examples)), self._pipeline.schema)

    def _own_pipeline(self) -> Pipeline:
        if not hasattr(self._thread, "pipeline"):
            self._thread.pipeline = for_this_thread(self._pipeline)
        return self._thread.pipeline


def _without_absent_answers(options: Options, source: Dataset) -> Options:
    """`inputs=` may name the columns of answers and targets that training had, and that a request lacks."""
    if not isinstance(options.inputs, Mapping) or options.labels:
        return options
    features = source.features
    absent = [name for name in _ANSWERS if features.get(options.inputs.get(name), Value("null")) == Value("null")]
    inputs = {argument: columns for argument, columns in options.inputs.items() if argument not in absent}
    if "prompt" in inputs and inputs.keys().isdisjoint(("completion", *SIDES)):
        column = inputs.pop("prompt")
        inputs["text" if is_string(features.get(column)) else "messages"] = column
    return replace(options, inputs=inputs)


def _rows_of(chunks: list[Chunk]) -> list[Row]:
    tables = [(chunk.table, chunk.schema.features) for chunk in chunks if chunk.table]
    return [row for table, features in tables for row in TableReader(table, features, Format()).rows(range(len(table)))]
