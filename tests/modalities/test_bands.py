"""Images that are not 8-bit grey or RGB: more bands, and 16-bit transparency."""

import numpy as np
import PIL.Image
import pytest
import transformers
from datasets import Array3D, Dataset, Features

from procfeatures import ProcFeaturesError, map_with_processor

SIZE = {"height": 16, "width": 16}


def with_bands(count, **options):
    mean = [0.1 * band for band in range(count)]
    return transformers.ViTImageProcessor(size=SIZE, image_mean=mean, image_std=[0.5] * count, **options)


def stored(array):
    return Dataset.from_dict({"image": [array]}, Features(image=Array3D(array.shape, array.dtype.name)))


def test_a_16_bit_grey_png_has_white_where_it_is_transparent(encoded):
    grey = np.full((16, 16), 20000, np.uint16)
    grey[:8] = 1234
    file = encoded(PIL.Image.fromarray(grey), transparency=1234)
    processor = transformers.ViTImageProcessor(size=SIZE, do_normalize=False)
    pixels = map_with_processor(Dataset.from_dict({"image": [file]}), processor)[0]["pixel_values"]
    assert (pixels[:, :8] == 1).all() and (pixels[:, 8:] * 255).round().unique().tolist() == [78]


def test_more_bands_than_the_processor_normalises_make_a_bad_row():
    with pytest.raises(ProcFeaturesError, match=r"found \(20, 24, 6\). For more bands, give the processor"):
        map_with_processor(stored(np.zeros((20, 24, 6), np.uint8)), transformers.ViTImageProcessor())


def test_a_whole_coco_file_is_named(small_detr):
    coco = {
        "images": [{"id": 1, "file_name": "1.jpg", "width": 64, "height": 48}],
        "annotations": [{"id": 1, "image_id": 1, "bbox": [1, 1, 5, 5], "category_id": 3}],
    }
    for options in ({}, {"box_format": "xywh"}):
        with pytest.raises(ProcFeaturesError, match=r"whole COCO annotation file.*Group its annotations by image"):
            map_with_processor(Dataset.from_list([coco]), small_detr(), **options)
