"""Whether a row's masks and boxes were made for its picture."""

from collections.abc import Mapping
from typing import Any

import PIL.Image

from procfeatures.errors import BadInput

_ROTATED = "The photo is turned upright by its EXIF orientation, and was labelled unrotated. Rotate one of the two"


def size_of(picture: Any) -> tuple[int, int]:
    """Width and height, of a PIL picture or of an array with its channels first."""
    return picture.size if isinstance(picture, PIL.Image.Image) else (picture.shape[-1], picture.shape[-2])


def check_map(picture: object, mask: object, column: str) -> None:
    size, own = size_of(picture), size_of(mask)
    if own != size:
        fix = _ROTATED if own == size[::-1] else "Resize it to match, without mixing its classes"
        raise BadInput(f"expected a map of the picture's {size[0]}x{size[1]}, found {own[0]}x{own[1]}. {fix}", column)


def check_stated_size(picture: object, row: Mapping[str, Any], column: str) -> None:
    """The columns `width` and `height` say what size the picture had when its boxes were drawn."""
    size, stated = size_of(picture), (row.get("width"), row.get("height"))
    if None not in stated and stated != size:
        fix = _ROTATED if stated == size[::-1] else "Scale the boxes to the picture, and correct those columns"
        raise BadInput(
            f"the columns width and height say {stated[0]}x{stated[1]}, and the picture is {size[0]}x{size[1]}. {fix}",
            column,
        )
