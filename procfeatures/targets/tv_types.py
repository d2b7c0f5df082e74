"""Subclasses of torchvision's tensor types, for targets that its transforms would otherwise move wrongly.

This module imports torchvision, which is optional and slow to load, so import it only inside a function.
"""

from collections.abc import Callable, Iterable
from functools import cache, partial
from typing import Any, ClassVar

import torch
from torchvision import tv_tensors
from torchvision.transforms import InterpolationMode
from torchvision.transforms.v2 import functional as F

_WARPS = (F.affine, F.rotate, F.perspective, F.elastic)
_CROPS = (F.crop, F.center_crop)
_RESIZES = (F.resize, F.resized_crop)
_FLIPS = (F.horizontal_flip, F.vertical_flip)


class ClassMap(tv_tensors.Mask):
    """A segmentation map. Pixels that a transform adds get `fill`, where a plain `Mask` would get class 0."""

    fill: ClassVar[int]


class DepthMap(tv_tensors.Mask):
    """Floats that are interpolated like an image, but left alone by changes of colour. 0 means unknown."""


class Points(tv_tensors.KeyPoints):
    """Keypoints that become NaN when they leave the image, so that a later padding cannot bring them back."""


@cache
def class_map_type(fill: int) -> type[ClassMap]:
    """Transforms keep a tensor's type and drop its attributes, so each `fill` needs a type of its own."""
    return type("ClassMap", (ClassMap,), {"fill": fill})


def hide_outside(points: torch.Tensor, size: Iterable[int]) -> torch.Tensor:
    """Set the (x, y) points that lie outside an image of this height and width to NaN."""
    points = points.as_subclass(torch.Tensor)
    # torchvision mirrors a point at x to width - 1 - x, so one in the last pixel lands between -1 and 0.
    is_inside = ((points > -1) & (points < torch.tensor([*size][::-1]))).all(dim=-1, keepdim=True)
    return points.where(is_inside, torch.nan)


def _move_classes(move: Callable, classes: ClassMap, *args: object, **kwargs: object) -> ClassMap:
    if "fill" in kwargs:
        kwargs["fill"] = 0
    shifted = tv_tensors.Mask(classes - classes.fill)  # New pixels are 0, which becomes `fill` on shifting back.
    return (move(shifted, *args, **kwargs) + classes.fill).as_subclass(type(classes))


def _move_depth(move: Callable, depth: DepthMap, *args: object, **kwargs: object) -> DepthMap:
    """Interpolate between the known values only. Blending with 0 would invent depths around every hole."""
    if "fill" in kwargs:
        kwargs["fill"] = None if move in _WARPS else 0
    values = depth.as_subclass(torch.Tensor)[None]
    if move is F.pad:
        return move(values, *args, **kwargs)[0].as_subclass(DepthMap)
    known = (values != 0).to(values.dtype)
    nearest = InterpolationMode.NEAREST if move in _WARPS else InterpolationMode.NEAREST_EXACT
    (is_known,) = move(known, *args, **{**kwargs, "interpolation": nearest})
    total, weight = move(torch.cat([values, known]), *args, **{**kwargs, "interpolation": InterpolationMode.BILINEAR})
    return torch.where((is_known > 0) & (weight > 0), total / weight, 0).as_subclass(DepthMap)


def _move_points(move: Callable, points: Points, *args: object, **kwargs: object) -> Points:
    plain = points.as_subclass(torch.Tensor)
    moved = move(tv_tensors.KeyPoints(plain.nan_to_num(), canvas_size=points.canvas_size), *args, **kwargs)
    visible = hide_outside(moved, moved.canvas_size).where(~plain.isnan(), torch.nan)
    return Points(visible, canvas_size=moved.canvas_size)


def _register(kernel: Callable[..., Any], cls: type, moves: Iterable[Callable]) -> None:
    for move in moves:
        F.register_kernel(move, cls)(partial(kernel, move))


_register(_move_classes, ClassMap, (*_WARPS, *_CROPS, F.pad))
_register(_move_depth, DepthMap, (*_WARPS, *_RESIZES, F.pad))
_register(_move_points, Points, (*_WARPS, *_CROPS, *_RESIZES, *_FLIPS, F.pad))
