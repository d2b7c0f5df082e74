"""Draws boxes, keypoints, masks, depth maps, waveforms and spectrograms."""

import colorsys

import numpy as np
import PIL.Image
import PIL.ImageDraw
import PIL.ImageFont

_AUDIO_SIZE = 640, 96
_INK = 28, 78, 140


def colour_of(number: int) -> tuple[int, ...]:
    """The colour of a class. Neighbouring numbers get distant hues."""
    return tuple(round(255 * part) for part in colorsys.hsv_to_rgb(number * 0.618 % 1, 0.85, 0.95))


def fitted(image: PIL.Image.Image, side: int) -> PIL.Image.Image:
    scale = side / max(image.size)
    size = max(1, round(image.width * scale)), max(1, round(image.height * scale))
    return image.resize(size, PIL.Image.Resampling.NEAREST if scale > 1 else PIL.Image.Resampling.BILINEAR)


def tinted(image: PIL.Image.Image, regions: list[tuple[int, np.ndarray]]) -> PIL.Image.Image:
    """Tint each region in its class's colour. A region's mask covers the whole image, at any resolution."""
    pixels = np.array(image, np.float32)
    for number, mask in regions:
        inside = np.asarray(PIL.Image.fromarray(mask).resize(image.size, PIL.Image.Resampling.NEAREST))
        pixels[inside] = (pixels[inside] + colour_of(number)) / 2
    return PIL.Image.fromarray(pixels.astype(np.uint8))


def boxed(image: PIL.Image.Image, boxes: list[tuple[int, np.ndarray]]) -> PIL.Image.Image:
    """Draw boxes on a copy of the image. Each is a class and two corners, as fractions of the image."""
    image = image.copy()
    draw = PIL.ImageDraw.Draw(image)
    font = PIL.ImageFont.load_default(13)
    for number, corners in boxes:
        left, top, right, bottom = (corners * (image.size * 2)).tolist()
        draw.rectangle((left, top, max(left, right), max(top, bottom)), outline=colour_of(number), width=2)
        draw.rectangle((left, top, left + draw.textlength(str(number), font) + 6, top + 16), colour_of(number))
        draw.text((left + 3, top), str(number), "black", font)
    return image


def dotted(image: PIL.Image.Image, points: list[np.ndarray]) -> PIL.Image.Image:
    """Draw points on a copy of the image. Each is x and y, as fractions of the image."""
    image = image.copy()
    draw = PIL.ImageDraw.Draw(image)
    for x, y in (point * image.size for point in points):
        draw.ellipse((x - 3, y - 3, x + 3, y + 3), "white", "black")
    return image


def depth_map(depth: np.ndarray) -> PIL.Image.Image:
    """Draw larger values lighter, and unknown ones black."""
    return PIL.Image.fromarray((np.abs(depth) / max(np.abs(depth).max(), 1e-9) * 255).astype(np.uint8)).convert("RGB")


def waveform(samples: np.ndarray) -> PIL.Image.Image:
    width, height = _AUDIO_SIZE
    samples = np.nan_to_num(samples.astype(np.float32))
    image = PIL.Image.new("RGB", _AUDIO_SIZE, "whitesmoke")
    draw = PIL.ImageDraw.Draw(image)
    heights = (1 - samples / max(np.abs(samples).max(), 1e-9)) * (height - 1) / 2
    for x, part in enumerate(np.array_split(heights, width)):
        if len(part):
            draw.line((x, float(part.min()), x, float(part.max())), _INK)
    return image


def spectrogram(bands: np.ndarray) -> PIL.Image.Image:
    """Draw an array of (bands, frames), with the low bands at the bottom."""
    bands = np.nan_to_num(bands[::-1].astype(np.float32))
    strength = (bands - bands.min()) / max(np.ptp(bands), 1e-9)
    pixels = 245 + strength[..., None] * (np.array(_INK) - 245)
    return PIL.Image.fromarray(pixels.astype(np.uint8)).resize(_AUDIO_SIZE, PIL.Image.Resampling.BILINEAR)
