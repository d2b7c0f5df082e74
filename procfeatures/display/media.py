"""Turns a row's images, videos and audio into figures."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from procfeatures.columns.roles import Role, RoleKind
from procfeatures.compat.hf_stream import Row
from procfeatures.compat.tensors import to_numpy
from procfeatures.display import drawing
from procfeatures.display.denormalize import Denormalizer, NotAnImage
from procfeatures.display.page import Figure
from procfeatures.sources import spread
from procfeatures.targets.base import Overlay, Size, TargetSettings
from procfeatures.targets.registry import target_named

_SIDE = 280
_SIDE_AMONG_MANY = 112
_MOST_IMAGES = 24


class MediaFigures:
    def __init__(self, parts: Mapping[str, Any], roles: Mapping[str, Role], target_settings: TargetSettings) -> None:
        self.parts = parts
        self.roles = roles
        self._target_settings = target_settings
        self._denormalizers = {kind: Denormalizer(parts[kind], kind) for kind in ("images", "videos") if kind in parts}

    def pixels(self, name: str, row: Row) -> Figure:
        pixels = to_numpy(row[name])
        prefix = name.partition("pixel_values")[0]
        kind = "videos" if "video" in name or "images" not in self.parts else "images"
        try:
            if kind not in self._denormalizers:
                raise NotAnImage(f"the processor takes no {kind}")
            grid = row.get(prefix + self._denormalizers[kind].grid_name)
            images = self._denormalizers[kind].images(pixels, None if grid is None else to_numpy(grid))
        except NotAnImage as error:
            return Figure(f"{name}: {pixels.shape} cannot be rebuilt as an image, because {error}")
        if len(images) != 1:
            chosen = [images[at] for at in spread(len(images), _MOST_IMAGES)] if images else []
            caption = f"{name}: {len(images)} {'frames' if kind == 'videos' else 'images or tiles'}"
            if len(chosen) < len(images):
                caption += f", of which {len(chosen)} are drawn"
            return Figure(caption, [drawing.fitted(image, _SIDE_AMONG_MANY) for image in chosen])
        size = images[0].size
        overlay = self._overlay(row, size[::-1])
        boxes = overlay.boxes
        regions = overlay.regions
        caption = f"{name}: an image of {size[0]}x{size[1]}"
        for number, corners in boxes:
            caption += f"; class {number} in {tuple((corners * (size * 2)).round().astype(int).tolist())}"
        for number, mask in regions:
            caption += f"; class {number} on {mask.mean():.0%}"
        if overlay.points:
            caption += f"; visible keypoints: {len(overlay.points)}"
        resized = drawing.fitted(images[0], _SIDE)
        drawn = [drawing.dotted(drawing.boxed(resized, boxes), overlay.points)]
        if regions:
            drawn.append(drawing.tinted(resized, regions))
        if overlay.depth is not None and (known := overlay.depth[overlay.depth != 0]).size:
            caption += f"; depths from {known.min():.4g} to {known.max():.4g}"
            drawn.append(drawing.fitted(drawing.depth_map(overlay.depth), _SIDE))
        return Figure(caption, drawn)

    def audio(self, name: str, row: Row) -> Figure:
        values = to_numpy(row[name])
        extractor = self.parts.get("audio")
        squeezed = values.squeeze()
        if squeezed.ndim == 1 or (squeezed.ndim == 2 and len(squeezed) == 2):
            rate = getattr(extractor, "sampling_rate", None)
            channels = np.atleast_2d(squeezed)
            length = f"{channels.shape[1] / rate:.2f} s" if rate else f"{channels.shape[1]:,} samples"
            return Figure(f"{name}: a waveform of {length}", list(map(drawing.waveform, channels)))
        if squeezed.ndim < 2 or not squeezed.size:
            return Figure(f"{name}: {values.shape} cannot be drawn as sound")
        sizes = [getattr(extractor, setting, None) for setting in ("feature_size", "num_mel_bins")]
        planes = squeezed.reshape(-1, *squeezed.shape[-2:])
        if planes.shape[1] not in sizes:
            planes = planes.transpose(0, 2, 1)
        caption = f"{name}: a spectrogram of {planes.shape[1]} bands and {planes.shape[2]:,} frames"
        return Figure(caption, list(map(drawing.spectrogram, planes[:_MOST_IMAGES])))

    def _overlay(self, row: Row, size: Size) -> Overlay:
        whole = Overlay()
        for name, role in self.roles.items():
            if role.kind is RoleKind.TARGET and row.get(name) is not None:
                own = target_named(role.target).overlay(name, row, size, self._target_settings)
                whole.boxes += own.boxes
                whole.regions += own.regions
                whole.points += own.points
                whole.depth = whole.depth if own.depth is None else own.depth
        return whole
