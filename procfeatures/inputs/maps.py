"""Segmentation maps and the like, whose values are classes."""

import numpy as np
import PIL.Image
from datasets import Image

from procfeatures.compat.hf_dataset import Feature
from procfeatures.errors import BadInput
from procfeatures.inputs.images import Picture
from procfeatures.inputs.modality import Modality
from procfeatures.inputs.picture_files import open_picture


class Maps(Modality):
    """They are turned upright, and their values are left alone."""

    names = (
        *("segmentation_maps", "segmentation_map", "segmentation_mask", "segmentation", "annotation"),
        *("mask", "masks", "mask_path", "label", "labels"),
    )
    feature_type = Image

    def load(self, value: object, feature: Feature | None) -> Picture:
        if isinstance(value, list):
            raise BadInput("expected a map, found lists of unequal length or with None in them")
        picture = value.copy() if isinstance(value, np.ndarray) else open_picture(self.access.read(value))
        if isinstance(picture, PIL.Image.Image) and (mode := getattr(feature, "mode", None)):
            picture = picture.convert(mode)
        array = np.asarray(picture)
        if array.dtype.kind == "f" and (array != np.round(array)).any():
            raise BadInput(
                f"expected a class for each pixel, found fractions such as {array[array != np.round(array)][0]:.4g}, "
                "which the processor would round. For a depth map, leave this column out of inputs="
            )
        if array.dtype.kind == "b" or (array.dtype.kind == "u" and array.itemsize > 1):  # torch cannot add to these
            picture = array = array.astype(np.uint8 if array.dtype.kind == "b" else np.int32)
        return picture if array.ndim == 2 else _one_channel(array)


def _one_channel(array: np.ndarray) -> np.ndarray:
    """A grey map may have been saved in colour, or with an opaque alpha channel."""
    if array.ndim == 3 and array.shape[0] == 1:
        return array[0]
    if array.ndim != 3 or array.shape[2] > 4:
        raise BadInput(f"expected a map of shape (height, width), found {array.shape}")
    if array.shape[2] in (2, 4) and np.ptp(array[..., -1]):
        raise BadInput("expected a class number for each pixel, found transparency. Turn it into classes first")
    colours = array[..., : 3 if array.shape[2] > 2 else 1]
    if (colours != colours[..., :1]).any():
        colour = colours[(colours != colours[..., :1]).any(axis=2)][0]
        raise BadInput(
            f"expected a class number for each pixel, found colours such as {tuple(colour.tolist())}. Turn each colour "
            "into its class first"
        )
    return np.ascontiguousarray(array[..., 0])
