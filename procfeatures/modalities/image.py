"""Loads images of any format, mode and bit depth, and converts them to what the processor expects (usually RGB)."""

from functools import partial
from typing import Any

import numpy as np
import PIL.ExifTags
import PIL.Image
import PIL.ImageOps
import torch
from datasets import Image

from procfeatures.columns.features import LISTS, innermost
from procfeatures.compat import hf_processor
from procfeatures.compat.hf_dataset import Feature
from procfeatures.errors import BadInput, ProcFeaturesError
from procfeatures.fastpath.base import first_output
from procfeatures.fastpath.image_decode import ImageFile
from procfeatures.modalities import image_files, size_limits
from procfeatures.modalities.base import Modality, ReadOptions
from procfeatures.modalities.files import FileReader
from procfeatures.processor import Processor

_GREY_MODES = ("1", "L", "LA", "La")
_HIGH_BIT_DEPTH_MODES = ("I", "F", "I;16", "I;16L", "I;16B", "I;16N")
_CHANNELS = (1, 2, 3, 4)

#: An image in the form that a processor expects: a PIL image, or an array for floats and for more bands than RGB's.
PreparedImage = PIL.Image.Image | np.ndarray

#: What a processor must be told about an array for which `has_bands` is true.
BAND_OPTIONS = {"input_data_format": "channels_first", "do_convert_rgb": False}

ROTATED = "The photo is turned upright by its EXIF orientation, and was labelled unrotated. Rotate one of the two"


class ImageModality(Modality):
    names = ("image", "images", "img", "photo", "picture", "image_path", "image_file")
    feature_type = Image

    def __init__(self, processor: Processor, reading: ReadOptions, kind: str = "images") -> None:
        super().__init__(processor, reading)
        self.kind = kind
        one_channel = np.shape(self._setting("image_mean")) == (1,) or self._setting("num_channels") == 1
        self.wants_rgb = not one_channel and processor.kwargs[kind].get("do_convert_rgb") is not False
        #: The number of channels that the processor normalises. It is 1 if one mean serves them all.
        self._bands = np.size(self._setting("image_mean"))
        self.takes_tensors = (
            not processor.multimodal
            and hf_processor.takes_tensors_as_images(processor.parts[kind])
            and self._setting("input_data_format") is None
        )
        size = self._setting("size")
        is_unbounded = hasattr(size, "get") and not size.get("longest_edge") and self._setting("do_resize")
        self._shortest_edge = size.get("shortest_edge") if is_unbounded else None

    def _setting(self, name: str) -> Any:
        return self.processor.setting(self.kind, name)

    def check(self, column: str, feature: Feature) -> None:
        fields = innermost(feature)
        if isinstance(feature, LISTS) and isinstance(fields, dict) and {"id", "file_name"} <= fields.keys():
            raise ProcFeaturesError(
                f"Column {column!r} is the list of images of a whole COCO annotation file, which was loaded as one "
                'row. Group its annotations by image first, as under "COCO files" in docs/images.md.'
            )

    def load(self, value: object, feature: Feature | None) -> PreparedImage:
        if isinstance(value, list):
            raise BadInput("expected an image, found lists of unequal length or with None in them")
        if isinstance(value, np.ndarray):
            array = self._channels_last(value)
            self._check_size(array.shape[1::-1])
            return self._from_array(array)
        image = upright_image(value, self.files)
        self._check_size(image.size)
        if len(image.getbands()) == self._bands == 4:
            return self._from_array(np.asarray(image))
        if image.mode in _HIGH_BIT_DEPTH_MODES:
            image = image_files.with_white_background(image)
            if not self.wants_rgb and not (self._divides_by_255 and image_files.depth_of(image)):
                return image
            converted = self._from_array(np.asarray(image)[..., None], image_files.depth_of(image))
            if isinstance(converted, np.ndarray):
                return converted
            image = converted
        if mode := getattr(feature, "mode", None):
            image = image.convert(mode)
        return self._convert_mode(image)

    def load_quickly(self, value: object, feature: Feature | None) -> PreparedImage | torch.Tensor:
        """Ordinary files are decoded straight to tensors."""
        is_ordinary = not isinstance(value, (np.ndarray, list, PIL.Image.Image)) and not getattr(feature, "mode", None)
        if not self.takes_tensors or not is_ordinary or self._bands > 3:
            return self.load(value, feature)
        data = self.files.read(value)
        file = ImageFile(data, partial(self.load, feature=feature))
        tensor = first_output(self.reading.fast_paths.decode_image, self.processor, file)
        if tensor is None:
            return self.load(data or value, feature)
        self._check_size(size_of(tensor))
        return tensor

    def _check_size(self, size: tuple[int, ...]) -> None:
        if self._shortest_edge:
            size_limits.check_resizing(size, self._shortest_edge)

    def formula(self) -> np.ndarray | None:
        """Guess the (shift, scale) with which the processor normalises each channel's uint8 values."""
        mean, std, factor = map(self._setting, ("image_mean", "image_std", "rescale_factor"))
        if mean is None or std is None or not factor or np.shape(mean) != np.shape(std):
            return None
        return np.array([mean, std], np.float32).reshape(2, -1).T * np.float32(1 / factor)

    def samples(self) -> list[PIL.Image.Image]:
        noise = np.random.default_rng(0).integers(0, 256, (1100, 1400, 3), np.uint8)
        sizes = (200, 320), (1100, 500), (150, 1400)
        # The processor would refuse larger images.
        if (canvas := self._setting("pad_size")) and not self._setting("do_resize"):
            height = canvas["height"]
            width = canvas["width"]
            sizes = (height // 2, width // 2), (height, width // 2), (height // 2, width)
        pixels = noise if self.wants_rgb else noise[..., 0]
        return [self._convert_mode(PIL.Image.fromarray(pixels[:h, :w])) for h, w in sizes]

    def _convert_mode(self, image: PIL.Image.Image) -> PIL.Image.Image:
        mode = "L" if not self.wants_rgb and (image.mode in _GREY_MODES or _has_grey_palette(image)) else "RGB"
        if image.has_transparency_data:
            # Use a white background, as do the processors that convert PIL images to RGB themselves.
            image = PIL.Image.alpha_composite(PIL.Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image if image.mode == mode else image.convert(mode)

    def _takes_bands(self, count: int) -> bool:
        """Whether this many channels go to the processor as they are, and are not read as colour and transparency."""
        if count in (1, 3):
            return False
        takes_any = self._bands == 1 or not self._setting("do_normalize")
        keeps_alpha = self.processor.kwargs[self.kind].get("do_convert_rgb") is False
        return count == self._bands or (takes_any and (count > 4 or (count == 4 and keeps_alpha)))

    def _channels_last(self, array: np.ndarray) -> np.ndarray:
        if array.ndim == 2 and array.size:
            return array[..., None]
        if array.ndim != 3 or not array.size:
            raise BadInput(f"expected an image of shape (height, width), with or without channels, found {array.shape}")
        first, _, last = array.shape
        if self._bands not in (1, 3) and self._bands in (first, last):
            return array if last == self._bands else np.moveaxis(array, 0, 2)
        if not {first, last} & {*_CHANNELS}:
            if not self._takes_bands(min(first, last)):
                raise BadInput(
                    f"expected an image with up to 4 channels, found {array.shape}. For more bands, give the processor "
                    "an image_mean and an image_std for each"
                )
            return array if last <= first else np.moveaxis(array, 0, 2)
        if self._setting("input_data_format") is not None:
            raise BadInput(
                "the axis of the channels is found from each array; remove input_data_format", blames_option=True
            )
        is_channels_first = last not in _CHANNELS or (first == 3 and last != 3)
        return np.moveaxis(array, 0, 2) if is_channels_first else array

    def _from_array(self, array: np.ndarray, depth: int | None = None) -> PreparedImage:
        """An image from (height, width, channels) numbers."""
        has_bands = self._takes_bands(array.shape[2])
        if has_bands and array.dtype != np.uint8 and not self._divides_by_255:
            return np.array(np.moveaxis(array, 2, 0), np.float32, order="C")
        if array.dtype.kind == "f":
            if self._setting("do_rescale"):
                raise BadInput(
                    f"expected 8-bit pixels, found floats from {array.min():.4g} to {array.max():.4g}. If they are "
                    'scaled already, pass processor_kwargs={"do_rescale": False}; otherwise store them as uint8',
                    blames_option=True,
                )
            array = np.repeat(array, 3, axis=2) if self.wants_rgb and array.shape[2] == 1 else array
            return np.moveaxis(array, 2, 0).copy()
        if array.dtype == bool:
            array = array * 255
        elif depth or (array.dtype.kind == "u" and array.itemsize == 2):
            array = image_files.to_bytes(array, 16 if depth is None else depth)
        if array.min() < 0 or array.max() > 255:
            raise BadInput(
                f"expected pixels from 0 to 255, found {array.dtype} from {array.min()} to {array.max()}. "
                "Scale them to uint8 or uint16"
            )
        array = array.astype(np.uint8)
        if has_bands:
            return np.moveaxis(array, 2, 0).copy()
        return self._convert_mode(PIL.Image.fromarray(array[..., 0] if array.shape[2] == 1 else array))

    @property
    def _divides_by_255(self) -> bool:
        return bool(self._setting("do_rescale")) and self._setting("rescale_factor") == 1 / 255


def upright_image(value: object, files: FileReader) -> PIL.Image.Image:
    """A file or a PIL image, turned by its EXIF orientation."""
    if not isinstance(value, PIL.Image.Image):
        return image_files.open_image(files.read(value))
    is_rotated = value.getexif().get(PIL.ExifTags.Base.Orientation, 1) != 1
    return PIL.ImageOps.exif_transpose(value) if is_rotated else value


def has_bands(image: object) -> bool:
    """Whether a prepared image, or the first of a list, has channels that are neither grey nor RGB."""
    if isinstance(image, list):
        return bool(image) and has_bands(image[0])
    return isinstance(image, np.ndarray) and len(image) not in (1, 3)


def _has_grey_palette(image: PIL.Image.Image) -> bool:
    if image.mode not in ("P", "PA"):
        return False
    palette = image.getpalette()
    return palette is None or not np.ptp(np.reshape(palette, (-1, 3)), axis=1).any()


def size_of(image: Any) -> tuple[int, int]:
    """Width and height, of a PIL image or of an array with its channels first."""
    return image.size if isinstance(image, PIL.Image.Image) else (image.shape[-1], image.shape[-2])


def image_size(images: object) -> tuple[int, int]:
    """Height and width, of a prepared image or of the first of a list."""
    return size_of(images[0] if isinstance(images, list) else images)[::-1]
