"""Limits on the size of inputs. A file's size is read from its header, before memory is spent on decoding it."""

from procfeatures.errors import BadInput

MOST_CHARACTERS = 10_000_000
MOST_SECONDS = 2 * 3600
MOST_RESIZED_PIXELS = 50_000_000
MOST_VIDEO_PIXELS = 700_000_000


def check_text(characters: int) -> None:
    if characters > MOST_CHARACTERS:
        raise BadInput(
            f"expected up to {MOST_CHARACTERS:,} characters, found {characters:,}. Split or cut the text first"
        )


def check_audio(seconds: float) -> None:
    if seconds > MOST_SECONDS:
        raise BadInput(f"expected an audio clip of up to {MOST_SECONDS:,} s, found {seconds:,.0f} s. Split it first")


def check_resizing(size: tuple[int, ...], shortest_edge: int) -> None:
    """For a processor that scales the shorter side to `shortest_edge`, however long the other becomes."""
    if (pixels := shortest_edge**2 * max(size) // max(min(size), 1)) > MOST_RESIZED_PIXELS:
        raise BadInput(
            f"expected up to {MOST_RESIZED_PIXELS:,} pixels after resizing, and this image of {size[0]}x{size[1]} "
            f"would have {pixels:,}. Crop or pad it first"
        )


def check_video(frames: int, height: int, width: int) -> None:
    if frames * height * width > MOST_VIDEO_PIXELS:
        raise BadInput(
            f"expected up to {MOST_VIDEO_PIXELS:,} pixels in all frames, found {frames:,} frames of {width}x{height}. "
            'Sample fewer, as in processor_kwargs={"num_frames": 16}'
        )
