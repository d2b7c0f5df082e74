"""Opens image files, reduces high bit depths to uint8, and names the formats that Pillow cannot read."""

import io

import numpy as np
import PIL.ExifTags
import PIL.Image
import PIL.ImageOps

from procfeatures.errors import BadInput

_BITS_PER_SAMPLE = 258  # a tag of TIFF
_HEIC_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")
# Files that are mistaken for images and that Pillow cannot read: the signature's offset, the signature, and a name.
_OTHER_FORMATS = (
    (0, b"%PDF", "a PDF document"),
    (0, b"\xff\x0a", "a JPEG XL file"),
    (4, b"JXL ", "a JPEG XL file"),
    (0, b"\x76\x2f\x31\x01", "an OpenEXR file"),
    (0, b"#?RADIANCE", "a Radiance HDR file"),
    (0, b"FUJIFILM", "a camera's raw file"),
    (4, b"ftypcrx", "a camera's raw file"),
    (4, b"ftypavi", "an AVIF file, which this Pillow does not read"),
    (4, b"ftyp", "a video"),
    (128, b"DICM", "a DICOM file"),
    (0, b"\x93NUMPY", "a NumPy file"),
    (0, b"PK\x03\x04", "a ZIP archive"),
    (0, b"version https://git-lfs", "a Git LFS pointer, whose file was never fetched"),
)


def open_image(data: bytes) -> PIL.Image.Image:
    """Decode an image, and rotate it upright by its EXIF orientation."""
    try:
        image: PIL.Image.Image = PIL.Image.open(io.BytesIO(data))
    except PIL.UnidentifiedImageError:
        if data[4:8] == b"ftyp" and data[8:12] in _HEIC_BRANDS:
            return _open_heic(data)
        if name := _format_of(data):
            raise BadInput(f"expected an image, found {name}. Convert it to PNG or JPEG") from None
        raise BadInput(f"expected an image, found a file of no known format, which starts with {data[:8]!r}") from None
    image.load()
    PIL.ImageOps.exif_transpose(image, in_place=True)
    return image


def depth_of(image: PIL.Image.Image) -> int | None:
    """The bit depth that the file declares. None for floats and wide integers, which have no fixed range."""
    if image.mode.startswith("I;16"):
        return int(np.max(getattr(image, "tag_v2", {}).get(_BITS_PER_SAMPLE, 16)))
    # Pillow reads these as 32 bits, and scales a PGM file so that its declared maximum becomes 65,535.
    return 16 if image.mode == "I" and image.format in ("PPM", "PNG") else None


def with_white_background(image: PIL.Image.Image) -> PIL.Image.Image:
    """A 16-bit grey PNG may name one value as transparent. Pillow's own compositing works only on 8 bits."""
    if "transparency" not in image.info:
        return image
    array = np.array(image, np.uint16)
    array[array == image.info["transparency"]] = np.iinfo(np.uint16).max
    return PIL.Image.fromarray(array)


def to_bytes(array: np.ndarray, depth: int) -> np.ndarray:
    top = 2**depth - 1
    scaled = (array.astype(np.int64) * 255 + top // 2) // top
    loses_levels = scaled.max() <= 16 and len(np.unique(array)) > 2 * len(np.unique(scaled))
    if loses_levels or scaled.max() <= 1 <= np.ptp(array):
        raise BadInput(
            f"expected {depth}-bit pixels up to {top:,}, found none above {array.max():,}, so the image would be "
            "black. Store it in the depth that it has, such as uint8"
        )
    return scaled


def _open_heic(data: bytes) -> PIL.Image.Image:
    try:
        import pi_heif
    except ImportError as error:
        raise ImportError('Reading HEIC images needs pi-heif: pip install "procfeatures[vision]".') from error
    file = pi_heif.open_heif(io.BytesIO(data))
    most = PIL.Image.MAX_IMAGE_PIXELS
    if most is not None and file.size[0] * file.size[1] > 2 * most:  # Pillow's limit for other formats
        raise BadInput(f"expected up to {2 * most:,} pixels, found {file.size[0]}x{file.size[1]}. Scale it down first")
    return file.to_pillow()  # It is upright already.


def _format_of(data: bytes) -> str | None:
    start = data[:1000].lstrip().lower()
    if start.startswith(b"<"):
        return "an SVG drawing" if b"<svg" in start and b"<html" not in start else "a web page"
    return next((name for at, signature, name in _OTHER_FORMATS if data.startswith(signature, at)), None)
