"""Batching the labels that lie on an image, each by its `Target`."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from procfeatures.collate.cells import Cells
from procfeatures.targets.base import BatchImages, Size, Target, TargetSettings


def collate_target(target: Target, name: str, columns: Mapping[str, Cells], settings: TargetSettings) -> object:
    sizes = _sizes(columns)
    images = BatchImages(sizes if settings.image_processor else None, _pixel_masks(columns, sizes))
    return target.collate(name, columns[name].rows, columns[name].dtype, images, settings)


def _sizes(columns: Mapping[str, Cells]) -> list[Size] | None:
    if "pixel_values" not in columns:
        return None
    rows = columns["pixel_values"].rows
    return [tuple(row.shape[-2:]) for row in rows] if all(hasattr(row, "shape") for row in rows) else None


def _pixel_masks(columns: Mapping[str, Cells], sizes: list[Size] | None) -> list[np.ndarray]:
    rows = list(columns["pixel_mask"].rows) if "pixel_mask" in columns else []
    return rows if [getattr(row, "shape", None) for row in rows] == sizes else []
