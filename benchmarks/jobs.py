"""The mapping jobs, and the ways to do each. A way takes the source, the processor and a folder to write in."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import samples
import torch
from datasets import Array2D, Array3D, Audio, Dataset, Features
from harness import CORES, OURS

from procfeatures import map_with_processor

PLAIN = "plain `map`"
TUNED = "hand-tuned `map`"
Way = Callable[[Dataset, Any, Path], Dataset]


@dataclass(frozen=True)
class Job:
    noun: str
    source: Callable[[Path, int], Dataset]
    processor: Callable[[], Any]
    ways: dict[str, Way]

    def load(self, folder: Path, rows: int) -> tuple[Dataset, Any]:
        return self.source(folder, rows), self.processor()


def ours(source: Dataset, processor: Any, folder: Path) -> Dataset:
    return map_with_processor(source, processor, cache_dir=folder)


def _map(source: Dataset, function: Callable[[Any], Any], folder: Path, **options: Any) -> Dataset:
    return source.map(
        function, batched=True, remove_columns=source.column_names[0], cache_file_name=f"{folder}/map.arrow", **options
    )


def _tuned_map(source: Dataset, function: Callable[[Any], Any], folder: Path, **outputs: Any) -> Dataset:
    """Declared array features, batches of 32, and a process for each core with one torch thread in it."""

    def in_worker(batch: Any) -> Any:
        torch.set_num_threads(1)  # Also, a forked worker hangs without this once its parent has used torch's threads.
        return function(batch)

    features = Features({"label": source.features["label"], **outputs})
    return _map(source, in_worker, folder, features=features, batch_size=32, num_proc=max(CORES, 2))


def plain_images(source: Dataset, processor: Any, folder: Path) -> Dataset:
    return _map(source, lambda batch: processor(batch["image"]), folder)


def tuned_images(source: Dataset, processor: Any, folder: Path) -> Dataset:
    feature = Array3D((3, 224, 224), "float32")
    return _tuned_map(source, lambda b: processor(b["image"], return_tensors="np"), folder, pixel_values=feature)


def plain_text(source: Dataset, tokenizer: Any, folder: Path) -> Dataset:
    return _map(source, lambda batch: tokenizer(batch["text"]), folder)


def plain_audio(source: Dataset, extractor: Any, folder: Path) -> Dataset:
    return _map(_resampled(source), lambda batch: extractor(_waves(batch), sampling_rate=16000), folder)


def tuned_audio(source: Dataset, extractor: Any, folder: Path) -> Dataset:
    def extract(batch: Any) -> Any:
        return extractor(_waves(batch), sampling_rate=16000, return_tensors="np")

    return _tuned_map(_resampled(source), extract, folder, input_features=Array2D((80, 3000), "float32"))


def _resampled(source: Dataset) -> Dataset:
    return source.cast_column("audio", Audio(sampling_rate=16000))


def _waves(batch: Any) -> list[np.ndarray]:
    return [clip["array"] for clip in batch["audio"]]


def sampled_values(result: Dataset) -> list[Any]:
    """The length, then every column of 50 rows spread over the result."""
    arrays = result.with_format("numpy")
    rows = (arrays[int(index)] for index in np.linspace(0, len(result) - 1, 50))
    return [len(result), *(np.array(row[name]) for row in rows for name in sorted(row))]


IMAGES = Job("JPEGs for ViT", samples.photos, samples.vit, {OURS: ours, TUNED: tuned_images, PLAIN: plain_images})
TEXT = Job("paragraphs for BERT", samples.paragraphs, samples.bert, {OURS: ours, PLAIN: plain_text})
AUDIO = Job("clips for Whisper", samples.clips, samples.whisper, {OURS: ours, TUNED: tuned_audio, PLAIN: plain_audio})
