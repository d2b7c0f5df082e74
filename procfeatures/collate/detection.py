"""Collating dicts of labels, as detection models take them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from procfeatures.collate.padding import pad_and_join
from procfeatures.compat import hf_processor
from procfeatures.compat.tensors import to_numpy


def collate_dicts(rows: Sequence[Mapping[str, Any]], pictures: Sequence[Any] | None, processor: Any) -> list[Any]:
    """A new dict of tensors for each row. Boxes and masks follow the padding of `pictures`."""
    labels = [{name: _tensor(value) for name, value in row.items() if value is not None} for row in rows]
    if pictures is not None and all("class_labels" in label for label in labels):
        sizes = [tuple(picture.shape[-2:]) for picture in pictures]
        padded = tuple(np.max(sizes, axis=0).tolist())
        for label, size in zip(labels, sizes, strict=True):
            _follow_padding(label, size, padded, processor)
    return labels


def _tensor(value: Any) -> Any:
    try:
        return value.clone() if isinstance(value, torch.Tensor) else torch.tensor(np.asarray(value))
    except (TypeError, ValueError):
        return value  # uneven lists, or a dict


def _follow_padding(label: dict[str, Any], size: tuple[int, ...], padded: tuple[int, ...], processor: Any) -> None:
    """Boxes are fractions of their picture, so they shrink when it is padded."""
    if "masks" in label:
        masks = pad_and_join([to_numpy(label["masks"])], 0, 0, False, None, {1: padded[0], 2: padded[1]})
        label["masks"] = torch.from_numpy(masks)
    if size == padded:
        return
    label["size"] = torch.tensor(padded)
    # Boxes in pixels, as do_convert_annotations=False leaves them, stay where they are.
    in_fractions = getattr(processor, "do_convert_annotations", True) is not False
    if "boxes" in label and in_fractions and (label["boxes"] <= 1).all():
        # Each back end rounds the ratio in its own way.
        dtype = torch.float64 if hf_processor.image_backend(processor) == "pil" else torch.float32
        ratios = torch.tensor([size[1] / padded[1], size[0] / padded[0]] * 2, dtype=dtype)
        label["boxes"] = (label["boxes"] * ratios).to(label["boxes"].dtype)
