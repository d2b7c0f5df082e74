"""A row's pictures, videos and clips as figures."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from procfeatures.collate import models
from procfeatures.columns.roles import IGNORED, Kind, Role
from procfeatures.compat.hf_stream import Row
from procfeatures.compat.tensors import to_numpy
from procfeatures.inspection import drawing
from procfeatures.inspection.exhibits import Figure
from procfeatures.inspection.rebuilding import NotAPicture, Rebuilder
from procfeatures.sources import spread

_SIDE, _SIDE_AMONG_MANY, _MOST_PICTURES = 280, 112, 24


class Illustrator:
    def __init__(self, parts: Mapping[str, Any], roles: Mapping[str, Role]) -> None:
        self.parts, self.roles = parts, roles
        self._rebuilders = {kind: Rebuilder(parts[kind], kind) for kind in ("images", "videos") if kind in parts}

    def pixels(self, name: str, row: Row) -> Figure:
        pixels, prefix = to_numpy(row[name]), name.partition("pixel_values")[0]
        kind = "videos" if "video" in name or "images" not in self.parts else "images"
        try:
            if kind not in self._rebuilders:
                raise NotAPicture(f"the processor takes no {kind}")
            grid = row.get(prefix + self._rebuilders[kind].grid_name)
            pictures = self._rebuilders[kind].pictures(pixels, None if grid is None else to_numpy(grid))
        except NotAPicture as error:
            return Figure(f"{name}: {pixels.shape} cannot be rebuilt as a picture, because {error}")
        if len(pictures) != 1:
            chosen = [pictures[at] for at in spread(len(pictures), _MOST_PICTURES)] if pictures else []
            caption = f"{name}: {len(pictures)} {'frames' if kind == 'videos' else 'pictures or tiles'}"
            caption += f", of which {len(chosen)} are drawn" * (len(chosen) < len(pictures))
            return Figure(caption, [drawing.fitted(picture, _SIDE_AMONG_MANY) for picture in chosen])
        size, regions = pictures[0].size, self._regions(row)
        boxes, caption = self._boxes(row, size), f"{name}: a picture of {size[0]}x{size[1]}"
        for number, corners in boxes:
            caption += f"; class {number} in {tuple((corners * (size * 2)).round().astype(int).tolist())}"
        for number, mask in regions:
            caption += f"; class {number} on {mask.mean():.0%}"
        plain = drawing.fitted(pictures[0], _SIDE)
        return Figure(caption, [drawing.boxed(plain, boxes), *([drawing.tinted(plain, regions)] if regions else [])])

    def sound(self, name: str, row: Row) -> Figure:
        values, extractor = to_numpy(row[name]), self.parts.get("audio")
        squeezed = values.squeeze()
        if squeezed.ndim == 1 or (squeezed.ndim == 2 and len(squeezed) == 2):
            rate, channels = getattr(extractor, "sampling_rate", None), np.atleast_2d(squeezed)
            length = f"{channels.shape[1] / rate:.2f} s" if rate else f"{channels.shape[1]:,} samples"
            return Figure(f"{name}: a waveform of {length}", list(map(drawing.waveform, channels)))
        if squeezed.ndim < 2 or not squeezed.size:
            return Figure(f"{name}: {values.shape} cannot be drawn as sound")
        sizes = [getattr(extractor, setting, None) for setting in ("feature_size", "num_mel_bins")]
        planes = squeezed.reshape(-1, *squeezed.shape[-2:])
        if planes.shape[1] not in sizes:
            planes = planes.transpose(0, 2, 1)
        caption = f"{name}: a spectrogram of {planes.shape[1]} bands and {planes.shape[2]:,} frames"
        return Figure(caption, list(map(drawing.spectrogram, planes[:_MOST_PICTURES])))

    def _of_kind(self, row: Row, kind: Kind) -> list[Any]:
        names = [name for name, role in self.roles.items() if role.kind is kind]
        return [row[name] for name in names if row.get(name) is not None]

    def _boxes(self, row: Row, size: tuple[int, int]) -> list[tuple[int, np.ndarray]]:
        """Each class, with two corners as fractions of the picture."""
        found: list[tuple[int, np.ndarray]] = []
        for objects in self._of_kind(row, Kind.OBJECTS):
            if objects.get("boxes") is None:
                continue
            boxes = to_numpy(objects["boxes"]).reshape(-1, 4)
            if (boxes > 1.5).any():  # as do_convert_annotations=False leaves them
                corners = boxes / (size * 2)
            else:
                corners = np.hstack([boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, :2] + boxes[:, 2:] / 2])
            found += zip(to_numpy(objects["class_labels"]).tolist(), corners, strict=True)
        return found

    def _regions(self, row: Row) -> list[tuple[int, np.ndarray]]:
        """Each class or object, with its mask."""
        ignored, found = (IGNORED, models.ignore_index(None, self.parts.get("images"))), []
        for classes in map(to_numpy, self._of_kind(row, Kind.CLASS_MAP)):
            found += [(int(number), classes == number) for number in np.unique(classes) if number not in ignored]
        stacks = [(row.get("class_labels"), masks) for masks in self._of_kind(row, Kind.OBJECT_MASKS)]
        stacks += [(each.get("class_labels"), each.get("masks")) for each in self._of_kind(row, Kind.OBJECTS)]
        for numbers, masks in stacks:
            if masks is not None:
                numbers = range(len(masks)) if numbers is None else to_numpy(numbers).tolist()
                found += zip(numbers, to_numpy(masks) == 1, strict=True)
        return found
