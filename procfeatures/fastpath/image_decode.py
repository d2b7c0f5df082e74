"""The fast path that decodes images with torchcodec instead of Pillow, if their pixels need no further changes."""

import io
import struct
import zlib
from collections.abc import Callable, Hashable, Iterator
from functools import cache
from typing import NamedTuple

import PIL.ExifTags
import PIL.Image
import torch

from procfeatures.compat.global_state import keep_random_state
from procfeatures.compat.tensors import as_tensor
from procfeatures.fastpath.base import FastPath
from procfeatures.hashing.equality import same_bits
from procfeatures.processor import Processor

_JPEG_START = b"\xff\xd8"
_JPEG_END = b"\xff\xd9"
# JPEG markers. APP0 and APP14 describe the colour space, and APP1 holds the EXIF orientation.
_BASELINE = 0xC0
_START_OF_SCAN = 0xDA
_APP0 = 0xE0
_APP1 = 0xE1
_APP2 = 0xE2
_APP14 = 0xEE
_COMMENT = 0xFE
# The markers that have a length. The two decoders differ in how they skip any other, such as a fill byte.
_SEGMENT_MARKERS = frozenset((*range(0xC0, 0xD0), *range(0xDA, 0xFF)))
_BASELINE_HEADER_BYTES = 9, 15  # the size of the baseline header for one channel, and for three
_PNG_START = b"\x89PNG\r\n\x1a\n\x00\x00\x00\x0dIHDR"
# Other chunks may make an image transparent, animated or rotated.
_PLAIN_CHUNKS = (b"IHDR", b"IDAT", b"IEND", b"pHYs", b"tIME", b"sRGB")
_BYTE_GREY = b"\x08\x00"
_BYTE_RGB = b"\x08\x02"
_SHORTEST_SIDE = 16


class ImageFile(NamedTuple):
    data: bytes
    #: Decodes the bytes with Pillow, and prepares the image for the processor.
    load: Callable[[bytes], object]


class ImageDecodePath(FastPath[ImageFile, torch.Tensor, dict[Hashable, bool]]):
    """The state records, for each `encoding` seen so far, whether the first such file matched Pillow's result."""

    name = "torchcodec's decoder"

    def prepare(self, processor: Processor) -> dict[Hashable, bool] | None:
        return None if decoder() is None else {}

    def run(self, matches: dict[Hashable, bool], processor: Processor, value: ImageFile) -> torch.Tensor | None:
        decode = decoder()
        kind = encoding(value.data)
        if decode is None or kind is None or matches.get(kind) is False:
            return None
        try:
            tensor = decode(value.data)
        except RuntimeError:
            return None  # Pillow decides whether a damaged file can be read.
        if kind not in matches:
            image = value.load(value.data)
            is_equal = torch.equal(as_tensor(image), tensor)
            matches[kind] = is_equal and (any(matches.values()) or _treats_alike(processor, image, tensor))
        return tensor if matches[kind] else None

    def reference(self, processor: Processor, value: ImageFile) -> torch.Tensor:
        return as_tensor(value.load(value.data))

    def are_equal(self, found: torch.Tensor, expected: torch.Tensor) -> bool:
        return torch.equal(found, expected)


def _treats_alike(processor: Processor, image: object, tensor: torch.Tensor) -> bool:
    """Whether the processor gives the same outputs for a tensor as for the PIL image."""
    try:
        with keep_random_state():
            return same_bits(processor({"images": [image]}), processor({"images": [tensor.clone()]}))
    except Exception:
        return False  # The processor needs other inputs too, so this cannot be tested.


@cache
def decoder() -> Callable[[bytes], torch.Tensor] | None:
    """A function that decodes a file with an `encoding` to RGB. None if the optional torchcodec is missing."""
    try:
        from torchcodec.decoders import decode_jpeg, decode_png
    except (ImportError, OSError, RuntimeError):
        return None

    def decode(data: bytes) -> torch.Tensor:
        is_jpeg = data.startswith(_JPEG_START)
        chosen: Callable = decode_jpeg if is_jpeg else decode_png
        buffer = _without_exif(data) if is_jpeg else bytearray(data)
        return chosen(torch.frombuffer(buffer, dtype=torch.uint8))

    return decode


def encoding(data: bytes) -> Hashable:
    """The header fields that decide how a file is decoded.

    None unless the file is a complete, upright, opaque 8-bit PNG or baseline JPEG.
    """
    if data.startswith(_JPEG_START) and data.endswith(_JPEG_END):
        return _jpeg_encoding(data)
    return _png_encoding(data) if data.startswith(_PNG_START) else None


def _jpeg_encoding(data: bytes) -> Hashable:
    segments = {}
    for marker, start, stop in _segments(data):
        if marker == _APP2 and data.startswith(b"MPF", start):
            return None
        segments[marker] = data[start:stop]
    header = segments.get(_BASELINE, b"")
    if _START_OF_SCAN not in segments or len(header) not in _BASELINE_HEADER_BYTES:
        return None
    if not _is_usual_size(*struct.unpack(">HH", header[1:5])) or (_APP1 in segments and not _is_upright(data)):
        return None
    return header[0], header[5:], segments.get(_APP14), segments.get(_APP0, b"")[:4]


def _segments(data: bytes) -> Iterator[tuple[int, int, int]]:
    """The marker, start and stop of each segment of a JPEG's header, up to the first scan or the first fault.

    Pillow takes 20 times as long for this.
    """
    at = 2
    while data[at] == 0xFF and (marker := data[at + 1]) in _SEGMENT_MARKERS:
        start = at + 4
        at += 2 + int.from_bytes(data[at + 2 : start], "big")
        if at < start or at + 4 >= len(data):
            return
        yield marker, start, at
        if marker == _START_OF_SCAN:
            return


def _is_upright(data: bytes) -> bool:
    try:
        return PIL.Image.open(io.BytesIO(data)).getexif().get(PIL.ExifTags.Base.Orientation, 1) == 1
    except Exception:
        return False  # The reference call will report the problem.


def _without_exif(data: bytes) -> bytearray:
    """Relabel the EXIF segment as a comment, because torchcodec reads malformed EXIF data differently.

    Pillow has already found that the image needs no rotation.
    """
    hidden = bytearray(data)
    for marker, start, _ in _segments(data):
        if marker == _APP1:
            hidden[start - 3] = _COMMENT
    return hidden


def _png_encoding(data: bytes) -> Hashable:
    at = 8
    names = []
    while at + 12 <= len(data):
        length, name = struct.unpack_from(">I4s", data, at)
        start = at + 4
        at = at + 12 + length
        # Pillow refuses a file for a wrong checksum of any chunk, and libpng only for some.
        if name != b"IDAT" and zlib.crc32(data[start : at - 4]) != int.from_bytes(data[at - 4 : at], "big"):
            return None
        names.append(name)
    if at != len(data) or names[-1] != b"IEND" or not set(names).issubset(_PLAIN_CHUNKS):
        return None
    if data[24:26] not in (_BYTE_GREY, _BYTE_RGB) or not _is_usual_size(*struct.unpack(">II", data[16:24])):
        return None
    return data[24:29], frozenset(names)


def _is_usual_size(*sides: int) -> bool:
    most = PIL.Image.MAX_IMAGE_PIXELS
    return min(sides) >= _SHORTEST_SIDE and (most is None or sides[0] * sides[1] <= most)
