"""The default call, made when there is no `function=`: each row gets the processor's outputs for that row alone."""

from __future__ import annotations

import copy
from collections.abc import Iterable
from contextlib import nullcontext
from typing import Any

import numpy as np
import pyarrow as pa
from datasets import Features

from procfeatures.columns.roles import ORIGINS
from procfeatures.columns.shapes import Axis
from procfeatures.columns.token_columns import TokenColumns
from procfeatures.compat.hf_stream import Row
from procfeatures.compat.tokenizer_copies import exact_copy
from procfeatures.errors import cause, for_each_row
from procfeatures.fastpath.base import first_output
from procfeatures.fastpath.registry import FastPaths
from procfeatures.fastpath.tokenizer_base import Columns, TextBatch, Tokenized, call_tokenizer
from procfeatures.hashing.equality import same_bits
from procfeatures.modalities.ctc_text import CTCTextModality
from procfeatures.modalities.image_geometry import ImageGeometry
from procfeatures.options import Options
from procfeatures.processor import Processor
from procfeatures.targets.instance_classes import INSTANCE_CLASSES
from procfeatures.targets.registry import OWN_ARGUMENTS, TARGETS
from procfeatures.targets.word_labels import WORD_LABELS, with_word_labels
from procfeatures.transform.arguments import OPTIONAL, Inputs
from procfeatures.transform.augment import Augmenter
from procfeatures.transform.base import TEXT_BATCH, Outputs, Portable, length_of
from procfeatures.transform.media_truncation import call_with_whole_media
from procfeatures.transform.remaining_steps import Done
from procfeatures.transform.row_batch import as_batch
from procfeatures.transform.user_code import UserCode

_MOST_THREADS = 8  # Beyond this they mostly wait for the GIL, and each holds a chunk in memory.
_SECONDS_PER_THREAD = 0.15  # what a job must take to be worth one more thread


class ProcessorCall(Portable):
    """Calls the processor on each row alone. A tokenizer gets whole batches, which gives the same outputs."""

    row_wise = True
    remedy = "Fix or remove the row"
    #: The prefixes that the call itself puts on the names of its outputs.
    sides: tuple[str, ...] = ()

    def __init__(self, inputs: Inputs, options: Options) -> None:
        self.processor = inputs.processor
        self.inputs = inputs
        self.batch_size = TEXT_BATCH if options.batch_size is None else options.batch_size
        self.vectorised = self.processor.is_tokenizer
        self.augmenter = Augmenter(options.augment, inputs) if callable(options.augment) else None
        self.code = UserCode(None)
        self.fast_paths = inputs.reading.fast_paths
        self._geometry = ImageGeometry(self.processor)
        #: What `_without` has made.
        self._variants: dict[Done, dict[str, object]] = {}
        self._aligns_labels = WORD_LABELS in inputs.mapping and WORD_LABELS not in self.processor.arguments()

    def for_features(self, features: Features) -> ProcessorCall:
        """A copy that reads the same rows stored with other features."""
        copied = copy.copy(self)
        copied.inputs = Inputs(features, self.processor, self.inputs.mapping, self.inputs.reading)
        return copied

    def consumed(self) -> set[str]:
        return self.inputs.consumed

    def __call__(self, table: pa.Table) -> Outputs:
        outputs = self.process_batch(self.inputs.arguments(table)) if self.vectorised else self._process_each_row(table)
        outputs.read = self.consumed()
        return outputs

    def title(self) -> str:
        read = {
            argument: columns
            for argument, columns in self.inputs.mapping.items()
            if columns[0] not in self.inputs.checked
        }
        inputs = [f"{argument}={' + '.join(map(repr, columns))}" for argument, columns in read.items()]
        inputs += [f"{argument}={column!r}" for argument, column in self.inputs.segment_columns.items()]
        return f"{self.processor.name}({', '.join(inputs)})"

    def explain(self, error: Exception) -> str:
        read = [column for column in self.inputs.columns if column not in self.inputs.checked]
        return f"column {' and '.join(map(repr, read))}: {cause(error)}"

    def cache_key(self) -> list[object]:
        reading = self.inputs.reading
        ignored = [sorted(reading.ignored.inside(column)) for column in self.inputs.used]
        columns = [self.inputs.mapping, self.inputs.segment_columns, reading.ignored.columns]
        return [self.processor.cache_key(), columns, reading.box_format, reading.mask_values, ignored]

    def notes(self) -> list[str]:
        notes = [each.note for each in self.inputs.modalities.values() if isinstance(each, CTCTextModality)][:1]
        if self.fast_paths.gigatoken.is_in_use:
            notes.append("Texts go to gigatoken, which has matched this tokenizer and is checked as it runs.")
        for target in TARGETS:
            notes += target.notes(self.inputs.mapping, self.inputs.features, self.processor)
        return notes

    def private(self) -> ProcessorCall:
        copied = copy.copy(self)
        vars(copied).update(exact_copy(vars(self), self.processor.original, share_models=True))
        return copied

    def threads(self, seconds: float) -> int:
        if self.fast_paths.gigatoken.is_in_use or self.fast_paths.distinct_words.is_in_use:
            return 1  # Copying the tokenizer for a second thread would take longer than it saves.
        # A Rust tokenizer uses every core by itself. A second thread only overlaps that with the Python around it.
        most = 2 if self.vectorised else _MOST_THREADS
        # Each thread needs a tokenizer of its own, and copying one is slow.
        seconds_per_thread = _SECONDS_PER_THREAD if self.processor.tokenizer is None else 8 * _SECONDS_PER_THREAD
        return min(most, 1 + int(seconds / seconds_per_thread))

    def is_reusable(self) -> bool:
        has_windows = self.processor.kwargs.get("text", {}).get("return_overflowing_tokens")
        return not has_windows and any(modality.reads_files for modality in self.inputs.modalities.values())

    def first_split_row(self, tables: Iterable[pa.Table]) -> int | None:
        return None

    def ignored_inputs(self, table: pa.Table) -> set[str]:
        mapping = self.inputs.mapping
        if len(mapping) == 1 or self.vectorised:
            return set()

        def outcome(without: str | None) -> object:
            row = {name: values[0] for name, values in self.inputs.arguments(table[:1]).items() if name != without}
            try:
                return self._process_row(row)
            except Exception as error:
                return error  # An exception equals no other outcome.

        whole = outcome(None)
        # Instances may happen to be numbered by their classes.
        tested = [name for name in mapping if name not in (*OPTIONAL, INSTANCE_CLASSES)]
        return {name for name in tested if same_bits(outcome(name), whole)}

    def process_batch(self, arguments: dict[str, list]) -> Outputs:
        """A tokenizer's outputs for a batch. Nothing pads to the longest row, so no row depends on another."""
        if self._aligns_labels:
            labels = arguments.pop(WORD_LABELS)
            tokenized = self.tokenize(self.processor, TextBatch(arguments, needs_word_starts=True))
            return outputs_of(with_word_labels(tokenized, labels))
        return outputs_of(self.tokenize(self.processor, TextBatch(arguments)).made)

    def tokenize(self, processor: Processor, batch: TextBatch) -> Tokenized:
        output = first_output(self.fast_paths.tokenize, processor, batch)
        return call_tokenizer(processor, batch) if output is None else output

    def _process_each_row(self, table: pa.Table) -> Outputs:
        def process(row: Row) -> Row | list[Row]:
            if self.augmenter is not None:
                row, done = self.augmenter(row)
                if (call := self._without(done, self.augmenter)) is not self:
                    return call.outputs_for(row)
            return row if len(table) > 1 and self.fast_paths.process_rows.takes([row]) else self.outputs_for(row)

        with nullcontext() if self.augmenter is None else self.augmenter.transform.seeded_per_rank():
            outputs = self._finish_together(self.inputs.each_row(table, process))
        is_windowed = any(ORIGINS in output for each in outputs for output in each)
        rows = [[window for output in each for window in _windows(output)] for each in outputs]
        is_regrouped = is_windowed or any(len(each) > 1 for each in rows)
        origins = np.repeat(np.arange(len(table)), list(map(len, rows))) if is_regrouped else None
        return Outputs({}, origins, lists_origins=is_windowed, rows=[row for each in rows for row in each])

    def _finish_together(self, items: list[Row | list[Row]]) -> list[list[Row]]:
        """Each row's outputs. An item is either those already, or the row's arguments if it waits for one call."""
        waiting = {number: item for number, item in enumerate(items) if isinstance(item, dict)}
        numbers = list(waiting)
        for at, output in self.fast_paths.process_rows.each(self.processor, list(waiting.values())).items():
            items[numbers[at]] = [output]
        return for_each_row(lambda item: self.outputs_for(item) if isinstance(item, dict) else item, items)

    def _without(self, done: Done, augmenter: Augmenter) -> ProcessorCall:
        """This call, with a processor that skips the steps that `augment=` has done."""
        if done not in self._variants:
            processor = augmenter.processor_for(self.processor, done)
            own = {"processor": processor, "fast_paths": FastPaths(), "_geometry": ImageGeometry(processor)}
            self._variants[done] = {} if processor is self.processor else own
        if not self._variants[done]:
            return self
        call = copy.copy(self)
        vars(call).update(self._variants[done])
        return call

    def outputs_for(self, row: dict[str, object]) -> list[dict[str, object]]:
        """The processor's outputs for one row of arguments. Only a conversation may give several."""
        return [self._process_row(row)]

    def _process_row(self, row: dict[str, object]) -> dict[str, object]:
        output = first_output(self.fast_paths.process_row, self.processor, row)
        return self.call_on_row(self.processor, row) if output is None else output

    def call_on_row(self, processor: Processor, row: dict[str, object]) -> dict[str, object]:
        for target in self.inputs.targets:
            if options := target.image_options(row):
                processor = processor.with_options("images", **options)
        arguments = {name: value for name, value in row.items() if name not in OWN_ARGUMENTS}
        outputs = call_with_whole_media(*as_batch(processor, arguments))
        for target in self.inputs.targets:
            target.add_outputs(outputs, row, self._geometry)
        return outputs


def outputs_of(columns: Columns | TokenColumns) -> Outputs:
    """Convert a tokenizer's columns for a batch to `Outputs`."""
    if isinstance(columns, TokenColumns):
        return Outputs({}, tokens=columns)
    origins = columns.pop(ORIGINS)[0].to_numpy() if ORIGINS in columns else None
    return Outputs({name: (array, Axis(1, spec)) for name, (array, spec) in columns.items()}, origins)


def _windows(output: dict[str, Any]) -> list[dict[str, object]]:
    """One output for each window of an overflowing text, or the output itself."""
    if ORIGINS not in output:
        return [output]
    count = len(output.pop(ORIGINS))
    return [
        {name: value[at : at + 1] if length_of(value) == count else value for name, value in output.items()}
        for at in range(count)
    ]
