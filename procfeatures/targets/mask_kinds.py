"""What the values of segmentation maps say about 255, which may be an object or the ignore index."""

from __future__ import annotations

from collections.abc import Iterable
from enum import Enum

import numpy as np

from procfeatures.errors import SchemaError
from procfeatures.modalities.base import MaskValues

# A dataset whose masks prove nothing, such as one of 0 and 1, is not searched further than this.
_MOST_INCONCLUSIVE = 64
_NOISE = 15  # how far JPEG moves most values from 0 and 255
_HOW_TO_CHOOSE = (
    'If 255 is the object, cast the column to Image(mode="1"), or store masks of 0 and 1. If it is the ignore index, '
    "put a mask that has both 255 and a class other than 0 first"
)


class MaskKind(Enum):
    EMPTY = "only 0"
    ONES = "only 0 and 1"
    BINARY = "only 0 and 255"
    BLURRED = "0, 255 and the greys that JPEG or resizing makes of them"
    STRAY = "0, 255 and a few pixels of other values"
    CLASSES = "other classes"


def kind_of_mask(mask: np.ndarray) -> MaskKind:
    white = np.count_nonzero(mask == 255)
    is_other = (mask != 0) & (mask != 255)
    others = mask[is_other]
    if not others.size:
        return MaskKind.BINARY if white else MaskKind.EMPTY
    if not white:
        return MaskKind.ONES if (others == 1).all() else MaskKind.CLASSES
    if 128 <= others.max() < 255 and np.mean((mask <= _NOISE) | (mask >= 255 - _NOISE)) > 0.75:
        # A class covers an area, while blur follows an edge.
        inner = mask[:-1, :-1]
        is_solid = is_other[:-1, :-1] & (inner == mask[1:, :-1]) & (inner == mask[:-1, 1:])
        if others.max() >= 255 - _NOISE or 2 * is_solid.sum() < others.size:
            return MaskKind.BLURRED
    return MaskKind.STRAY if 100 * others.size < white else MaskKind.CLASSES


def judge(masks: Iterable[np.ndarray]) -> MaskValues:
    """The search ends at the first mask with several classes, which in most datasets is the first of all."""
    seen = set()
    inconclusive = 0
    for kind in map(kind_of_mask, masks):
        if kind is MaskKind.CLASSES:
            return "classes"
        seen.add(kind)
        inconclusive += kind not in (MaskKind.EMPTY, MaskKind.BINARY)
        if inconclusive == _MOST_INCONCLUSIVE:
            break
    seen.discard(MaskKind.EMPTY)
    if MaskKind.BLURRED in seen or (MaskKind.BINARY in seen and len(seen) > 1):
        found = ", and some ".join(kind.value for kind in MaskKind if kind in seen)
        raise SchemaError(f"some masks hold {found}, so the meaning of 255 is unclear. {_HOW_TO_CHOOSE}")
    if MaskKind.BINARY in seen:
        return "binary"
    return "classes" if MaskKind.STRAY in seen else "unknown"


def as_classes(mask: np.ndarray, sampled: MaskValues) -> np.ndarray:
    """Check a mask against the sampled ones. If those are binary, make class 1 of its 255s."""
    kind = kind_of_mask(mask)
    if sampled == "binary":
        if kind not in (MaskKind.EMPTY, MaskKind.BINARY):
            raise SchemaError(
                "the sampled masks hold only 0 and 255, which were taken for two classes, but this one has "
                f"{mask[(mask != 0) & (mask != 255)][0]}. {_HOW_TO_CHOOSE}"
            )
        return (mask != 0).astype(np.uint8)
    if kind in (MaskKind.BINARY, MaskKind.BLURRED):
        raise SchemaError(f"this mask holds {kind.value}, and none of the sampled masks has 255. {_HOW_TO_CHOOSE}")
    return mask
