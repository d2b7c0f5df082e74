"""The plain call: from rows to the processor's outputs for each row alone."""

from __future__ import annotations

import copy
from contextlib import nullcontext
from typing import Any

import numpy as np
import pyarrow as pa
from datasets import Features

from procfeatures.columns.shapes import Axis
from procfeatures.compat.tokenizer_copies import exact_copy
from procfeatures.errors import BadInput, cause
from procfeatures.hashing.equality import same_bits
from procfeatures.inputs.arguments import OPTIONAL, Inputs
from procfeatures.inputs.images import Images
from procfeatures.inputs.processor import Processor
from procfeatures.inputs.shortcut import Shortcut
from procfeatures.inputs.transcripts import Transcripts
from procfeatures.inputs.video import Frames
from procfeatures.inputs.wiring import MEDIA, objects_in
from procfeatures.options import Options
from procfeatures.transform.augmenting import Augmenter
from procfeatures.transform.base import ORIGINS, TEXT_BATCH, Outputs, Portable, length_of
from procfeatures.transform.cutting import call_with_whole_media
from procfeatures.transform.quick import Columns, QuickTokenizer
from procfeatures.transform.tokenizing import tokenize
from procfeatures.transform.user_code import UserCode
from procfeatures.transform.words import WORD_LABELS, check_counts

_MOST_THREADS = 8  # Beyond this they mostly wait for the GIL, and each holds a chunk in memory.
_SECONDS_PER_THREAD = 0.15  # what a job must take to be worth one more thread


class ProcessorCall(Portable):
    """The processor called on each row alone. A tokenizer gets whole batches, which makes no difference to it."""

    row_wise = True
    remedy = "Mend or remove the row"

    def __init__(self, inputs: Inputs, options: Options) -> None:
        self.processor, self.inputs = inputs.processor, inputs
        self.batch_size = TEXT_BATCH if options.batch_size is None else options.batch_size
        self.vectorised = self.processor.is_tokenizer
        self.augmenter = Augmenter(options.augment, inputs) if callable(options.augment) else None
        self.code, self._shortcut = UserCode(None), Shortcut()
        self.quick = QuickTokenizer(inputs.reading.is_large)

    def for_features(self, features: Features) -> ProcessorCall:
        """A twin for the same rows in another form."""
        twin = copy.copy(self)
        twin.inputs = Inputs(features, self.processor, self.inputs.wiring, self.inputs.reading)
        return twin

    def consumed(self) -> set[str]:
        return self.inputs.consumed

    def __call__(self, table: pa.Table) -> Outputs:
        if self.vectorised:
            outputs = self._together(self._checked_words(self.inputs.arguments(table)))
        else:
            outputs = self._one_by_one(table)
        outputs.read = self.consumed()
        return outputs

    def title(self) -> str:
        inputs = [f"{argument}={' + '.join(map(repr, columns))}" for argument, columns in self.inputs.wiring.items()]
        return f"{self.processor.name}({', '.join(inputs)})"

    def explain(self, error: Exception) -> str:
        return f"column {' and '.join(map(repr, self.inputs.columns))}: {cause(error)}"

    def cache_key(self) -> list[object]:
        return [self.processor.cache_key(), self.inputs.wiring, self.inputs.reading.box_format]

    def notes(self) -> list[str]:
        notes = [each.note for each in self.inputs.modalities.values() if isinstance(each, Transcripts)][:1]
        if self.quick.is_in_use:
            notes.append("Texts go to gigatoken, which has matched this tokenizer and is checked as it runs.")
        if "annotations" not in self.inputs.wiring and "images" in self.inputs.wiring:
            fix = (
                "Pass box_format= to use them." if "annotations" in self.processor.arguments() else "It is no detector."
            )
            notes += [
                f"The boxes in {name!r} are unused by this call. {fix}" for name in objects_in(self.inputs.features)
            ]
        return notes

    def private(self) -> ProcessorCall:
        copied = copy.copy(self)
        vars(copied).update(exact_copy(vars(self), self.processor.original, share_models=True))
        return copied

    def threads(self, seconds: float) -> int:
        if self.quick.is_in_use:
            return 1  # Copying the tokenizer for another would take longer than it saves.
        # A Rust tokenizer uses every core by itself. A second thread only overlaps that with the Python around it.
        most = 2 if self.vectorised else _MOST_THREADS
        # Each thread needs a tokenizer of its own, and copying one is slow.
        each = _SECONDS_PER_THREAD if self.processor.tokenizer is None else 8 * _SECONDS_PER_THREAD
        return min(most, 1 + int(seconds / each))

    def go_plain(self) -> None:
        images = [medium.trust for medium in self.inputs.media.values() if isinstance(medium, Images)]
        for trust in (self._shortcut.trust, self.quick.trust, *images):
            trust.holds = False

    def is_reusable(self) -> bool:
        has_windows = self.processor.kwargs.get("text", {}).get("return_overflowing_tokens")
        return not has_windows and any(modality.reads_files for modality in self.inputs.modalities.values())

    def ignored(self, table: pa.Table) -> set[str]:
        wiring = self.inputs.wiring
        if len(wiring) == 1 or self.vectorised:
            return set()

        def outcome(without: str | None) -> object:
            row = {name: values[0] for name, values in self.inputs.arguments(table[:1]).items() if name != without}
            try:
                return self._one(row)
            except Exception as error:
                return error  # which equals no other outcome

        whole = outcome(None)
        return {name for name in wiring if name not in OPTIONAL and same_bits(outcome(name), whole)}

    def _together(self, arguments: dict[str, list]) -> Outputs:
        return outputs_of(tokenize(self.processor, arguments, self.quick))

    def _checked_words(self, arguments: dict[str, list]) -> dict[str, list]:
        if WORD_LABELS in arguments:
            check_counts(arguments, self.inputs.wiring[WORD_LABELS][0])
        return arguments

    def _one_by_one(self, table: pa.Table) -> Outputs:
        def process(row: dict[str, object]) -> dict[str, object]:
            self._checked_words({name: [value] for name, value in row.items()})
            return self._one(row if self.augmenter is None else self.augmenter(row))

        with nullcontext() if self.augmenter is None else self.augmenter.drawing():
            outputs = self.inputs.each_row(table, process)
        is_windowed = any(ORIGINS in output for output in outputs)
        windows = list(map(_windows, outputs))
        origins = np.repeat(np.arange(len(table)), list(map(len, windows))) if is_windowed else None
        return Outputs({}, origins, rows=[window for each in windows for window in each])

    def _one(self, row: dict[str, object]) -> dict[str, object]:
        if row.keys() == {"images"} and (output := self._shortcut(self.processor, row["images"])) is not None:
            return output
        return self.on_row(self.processor, row)

    def on_row(self, processor: Processor, row: dict[str, object]) -> dict[str, object]:
        absent = [n for n, v in row.items() if v is None or (n in MEDIA and isinstance(v, list) and not v)]
        if len(absent) == len(row):
            raise BadInput("expected an input, found an empty list")
        # Clips and videos go as one flat list; pictures nest, so that they are known to belong together.
        batch = {
            name: value if name in ("audio", "videos") and isinstance(value, list) else [value]
            for name, value in row.items()
            if name not in absent
        }
        videos: list = batch.get("videos", [])
        if videos and isinstance(videos[0], Frames):
            batch["videos"] = [video.pixels for video in videos]
            if videos[0].metadata is not None:  # They are sampled already.
                batch["video_metadata"] = [dict(video.metadata) for video in videos]
                processor = processor.with_options("videos", do_sample_frames=False)
        return call_with_whole_media(processor, batch)


def outputs_of(columns: Columns) -> Outputs:
    """From a tokenizer's columns for a batch."""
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
