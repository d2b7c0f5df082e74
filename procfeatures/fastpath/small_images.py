"""The fast path that processes many small images of one size in one call. For those, a call's overhead dominates.

It is exact for the reasons that `image_preprocess.py` gives: no standard step sums floats or mixes images of one size.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from math import prod
from typing import Any

import PIL.Image
import torch

from procfeatures.compat.tensors import as_tensor
from procfeatures.fastpath.base import FastPath, Sample
from procfeatures.fastpath.image_preprocess import Call, ImagePreprocessPath
from procfeatures.processor import Processor

Rows = Sequence[Mapping[str, Any]]
Outputs = list[dict[str, object]]

# A group of larger images, before or after resizing, would not stay in the CPU's cache.
_MOST_PIXELS = 128 * 128
_MOST_ROWS = 64


class SmallImagesPath(FastPath[Rows, Outputs, Call]):
    """Takes the processor's arguments for each of several rows, whose images have one size."""

    name = "The joint call for small images"

    def __init__(self) -> None:
        super().__init__()
        self._single = ImagePreprocessPath()

    def takes(self, value: Rows) -> bool:
        return all(self._single.takes(row) and prod(_size(row["images"])) <= _MOST_PIXELS for row in value)

    def prepare(self, processor: Processor) -> Call | None:
        call = self._single.prepare(processor)
        outputs = None if call is None else self.run(call, processor, [{"images": PIL.Image.new("RGB", (32, 32))}])
        return call if outputs and prod(_size(outputs[0]["pixel_values"])) <= _MOST_PIXELS else None

    def run(self, call: Call, processor: Processor, value: Rows) -> Outputs | None:
        try:
            return call([as_tensor(row["images"]) for row in value])
        except Exception:
            return None  # The reference call will report the error.

    def reference(self, processor: Processor, value: Rows) -> Outputs:
        return [self._single.reference(processor, row) for row in value]

    def sample(self, value: Rows, output: Outputs) -> Sample[Rows, Outputs]:
        return Sample(value[-1:], output[-1:], total_work=len(value))

    def each(self, processor: Processor, rows: Rows) -> dict[int, dict[str, object]]:
        """The outputs of rows of any sizes, by row number. Those that need the reference call are missing."""
        by_size = defaultdict(list)
        for number, row in enumerate(rows):
            by_size[_size(row["images"])].append(number)
        outputs: dict[int, dict[str, object]] = {}
        for numbers in by_size.values():
            for start in range(0, len(numbers), _MOST_ROWS):
                group = numbers[start : start + _MOST_ROWS]
                outputs.update(zip(group, self(processor, [rows[number] for number in group]) or (), strict=False))
        return outputs


def _size(image: Any) -> tuple[int, int]:
    return (image.shape[-2], image.shape[-1]) if isinstance(image, torch.Tensor) else (image.height, image.width)
