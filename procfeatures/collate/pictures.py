"""Labels that lie on a picture, and must cover the same pixels when it is padded: boxes, masks and maps."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from procfeatures.collate.cells import Cells, check_arrays, refusal
from procfeatures.collate.models import Frame
from procfeatures.collate.padding import pad_and_join
from procfeatures.columns.roles import Kind
from procfeatures.compat import hf_processor
from procfeatures.compat.hf_processor import Part
from procfeatures.compat.tensors import to_numpy
from procfeatures.errors import ProcFeaturesError

#: Height and width.
Size = tuple[int, ...]
Objects = dict[str, object]


@dataclass(frozen=True)
class Pictures:
    images: Part | None
    frame: Frame
    ignore_index: int

    def collate(self, name: str, kind: Kind, columns: Mapping[str, Cells]) -> object:
        rows = columns[name].rows
        sizes = _sizes(columns) if self.images else None
        if kind is Kind.OBJECTS:
            return self._objects(name, rows, sizes, _pixel_masks(columns))
        check_arrays(name, rows)
        size = _padded_size(name, rows, sizes)
        if kind is Kind.OBJECT_MASKS:
            return [self._object_masks(row, size, columns[name].dtype) for row in rows]
        maps = _pad([row[None] for row in rows], size, self.ignore_index, np.int64)
        for labels, mask in zip(maps, _pixel_masks(columns), strict=False):
            if sizes and size == _largest(sizes):  # Padding that was stored with the row has no class either.
                labels[: mask.shape[0], : mask.shape[1]][mask == 0] = self.ignore_index
        return maps

    def _object_masks(self, row: np.ndarray, size: Size, dtype: np.dtype) -> torch.Tensor:
        masks = _pad([row], size, 0, dtype)
        if self.ignore_index > 1:
            masks[masks == self.ignore_index] = 0  # as the processor pads them under `pad_size`
        return torch.from_numpy(masks)

    def _objects(self, name: str, rows: Sequence, sizes: list[Size] | None, masks: list[np.ndarray]) -> list[Objects]:
        """A new dict of tensors for each row."""
        for number, row in enumerate(rows):
            if row is None:
                raise refusal(name, f"is None in row {number} of this batch")
        labels = [{key: _tensor(key, value) for key, value in row.items() if value is not None} for row in rows]
        if sizes and all("class_labels" in label for label in labels):
            for number, label in enumerate(labels):
                own = _extent(masks[number]) if masks else sizes[number]
                self._follow_padding(label, own, sizes[number], _largest(sizes))
        return labels

    def _follow_padding(self, label: Objects, own: Size, stored: Size, padded: Size) -> None:
        """Boxes are stored as fractions of the stored pixels, which under `pad_size` are more than the picture."""
        if "masks" in label:
            label["masks"] = torch.from_numpy(_pad([to_numpy(label["masks"])], padded, 0, None))
        frame = own if self.frame == "picture" else padded
        if frame == stored:
            return
        label["size"] = torch.tensor(frame)
        boxes = label.get("boxes")
        # Boxes in pixels, as do_convert_annotations=False leaves them, stay where they are.
        in_pixels = getattr(self.images, "do_convert_annotations", True) is False
        if isinstance(boxes, torch.Tensor) and not in_pixels and (boxes <= 1).all():
            # Each back end rounds the ratio in its own way.
            is_pil = self.images is not None and hf_processor.image_backend(self.images) == "pil"
            ratios = [stored[1] / frame[1], stored[0] / frame[0]] * 2
            scaled = boxes * torch.tensor(ratios, dtype=torch.float64 if is_pil else torch.float32)
            label["boxes"] = scaled.to(boxes.dtype)


def _sizes(columns: Mapping[str, Cells]) -> list[Size] | None:
    if "pixel_values" not in columns:
        return None
    rows = columns["pixel_values"].rows
    return [tuple(row.shape[-2:]) for row in rows] if all(hasattr(row, "shape") for row in rows) else None


def _pixel_masks(columns: Mapping[str, Cells]) -> list[np.ndarray]:
    rows = list(columns["pixel_mask"].rows) if "pixel_mask" in columns else []
    return rows if [getattr(row, "shape", None) for row in rows] == _sizes(columns) else []


def _extent(mask: np.ndarray) -> Size:
    return int(np.count_nonzero(mask[:, 0])), int(np.count_nonzero(mask[0]))


def _largest(sizes: Sequence[Size]) -> Size:
    return tuple(np.max(sizes, axis=0).tolist())


def _padded_size(name: str, rows: Sequence[np.ndarray], sizes: list[Size] | None) -> Size:
    """The size at which maps cover the padded pictures as each covered its own, whatever its resolution."""
    if sizes is None:
        return _largest([row.shape[-2:] for row in rows])
    pairs = zip(rows, sizes, strict=True)
    wanted = [np.multiply(row.shape[-2:], _largest(sizes)) / size for row, size in pairs if row.size]
    if not wanted:
        return _largest(sizes)
    largest = _largest([row.shape[-2:] for row in rows if row.size])
    scales = np.max([np.divide(_largest(sizes), size) for size in sizes], axis=0)
    if len(set(sizes)) == 1:
        scales *= 0  # Pictures of one size need maps of one size.
    if (np.ptp(wanted, axis=0) > scales).any():  # more than rounding explains
        raise ProcFeaturesError(
            f"Cannot collate column {name!r}: it has the sizes {[row.shape[-2:] for row in rows][:4]} beside pictures "
            f"of {sizes[:4]}, so no padding keeps each on its picture. Resize them with their pictures, by passing "
            "them to the processor as segmentation_maps."
        )
    return _largest([largest, tuple(np.round(np.median(wanted, axis=0)).astype(int))])


def _pad(arrays: Sequence[np.ndarray], size: Size, fill: int, dtype: np.dtype | type | None) -> np.ndarray:
    arrays = [array if array.size else np.empty((0, *size), array.dtype) for array in arrays]
    return pad_and_join(arrays, 0, fill, False, dtype, {1: size[0], 2: size[1]})


def _tensor(key: str, value: object) -> object:
    if isinstance(value, torch.Tensor):
        return value.clone()
    try:
        tensor = torch.tensor(value if isinstance(value, list) else np.asarray(value))
    except (TypeError, ValueError):
        return value  # uneven lists, or a dict
    if key == "boxes" and not tensor.numel():  # An empty list has neither a shape nor a dtype.
        return tensor.reshape(0, 4)
    return tensor.long() if key == "class_labels" else tensor
