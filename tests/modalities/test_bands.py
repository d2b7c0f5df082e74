"""Images that are not 8-bit grey or RGB: more bands, and 16-bit transparency."""

import numpy as np
import PIL.Image
import pytest
import transformers
from datasets import Array3D, Dataset, Features

from procfeatures import Collator, ProcFeaturesError, map_with_processor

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


@pytest.mark.newest
@pytest.mark.parametrize("channels_first", [False, True])
@pytest.mark.parametrize(
    ("bands", "dtype", "options"),
    [
        (2, "uint8", {}),
        (4, "uint8", {}),
        (6, "uint8", {}),
        (13, "uint16", {"do_rescale": False}),
        (5, "float32", {"rescale_factor": 1e-4}),
    ],
)
def test_bands_reach_a_processor_that_normalises_as_many(bands, dtype, options, channels_first, assert_rows):
    array = np.random.default_rng(0).integers(0, 256 if dtype == "uint8" else 9000, (bands, 20, 24)).astype(dtype)
    processor = with_bands(bands, **options)
    source = stored(array if channels_first else np.moveaxis(array, 0, 2))
    given = array if dtype == "uint8" else array.astype(np.float32)
    direct = {"input_data_format": "channels_first", "do_convert_rgb": False, "return_tensors": "pt"}
    processed = map_with_processor(source, processor)
    assert_rows(processed, [processor([given], **direct)])
    assert Collator(processed, processor)([processed[0]] * 2)["pixel_values"].shape == (2, bands, 16, 16)
    mirrored = map_with_processor(source, processor, augment=lambda image: image.flip(-1))
    assert_rows(mirrored, [processor([given[..., ::-1].copy()], **direct)])


@pytest.mark.newest
def test_the_fourth_channel_of_a_file_is_a_band_for_such_a_processor(encoded, assert_same):
    array = np.random.default_rng(0).integers(0, 256, (20, 24, 4), np.uint8)
    files = Dataset.from_dict({"image": [encoded(PIL.Image.fromarray(array))]})
    assert_same(*(map_with_processor(source, with_bands(4))[0] for source in (files, stored(array))))
