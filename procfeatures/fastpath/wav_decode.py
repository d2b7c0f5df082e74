"""The fast path that reads the samples of a plain WAV file itself. FFmpeg takes milliseconds just to open one.

A 16-bit sample divided by 32,768 is exact in float32, so there is only one right result.
"""

import os
import struct
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from procfeatures.fastpath.base import FastPath
from procfeatures.processor import Processor

# Longer audio is left to the reference call, which may refuse it from its header alone.
_MOST_SECONDS = 60
_SAMPLE_BYTES = 2
_FORMAT = struct.Struct("<HHIIHH")  # encoding, channels, rate, bytes a second, bytes a frame, bits a sample
_PCM = 1
# Any other chunk might change how the samples are read.
_PLAIN_CHUNKS = (b"LIST", b"fact", b"JUNK", b"FLLR")


class AudioFile(NamedTuple):
    #: The file's bytes or its local path.
    file: bytes | str
    #: The sampling rate that the processor needs.
    rate: int
    #: Decodes the file to mono with FFmpeg.
    decode: Callable[[], np.ndarray]


class WavDecodePath(FastPath[AudioFile, np.ndarray, bool]):
    name = "The direct read of WAV files"
    is_thread_safe = True

    def takes(self, value: AudioFile) -> bool:
        most = _MOST_SECONDS * value.rate * _SAMPLE_BYTES
        if isinstance(value.file, bytes):
            return value.file.startswith(b"RIFF") and len(value.file) < most
        return value.file.lower().endswith(".wav") and os.path.isfile(value.file) and os.path.getsize(value.file) < most

    def prepare(self, processor: Processor) -> bool:
        return True

    def run(self, state: bool, processor: Processor, value: AudioFile) -> np.ndarray | None:
        data = value.file if isinstance(value.file, bytes) else Path(value.file).read_bytes()
        start = _samples_start(data, value.rate)
        if start is None:
            return None
        samples = np.frombuffer(data, "<i2", offset=start).astype(np.float32)
        samples *= np.float32(1 / 32768)
        return samples

    def reference(self, processor: Processor, value: AudioFile) -> np.ndarray:
        return value.decode()


def _samples_start(data: bytes, rate: int) -> int | None:
    """Where the samples start. None unless they are 16-bit mono PCM at `rate`, and run exactly to the file's end."""
    expected = _FORMAT.pack(_PCM, 1, rate, rate * _SAMPLE_BYTES, _SAMPLE_BYTES, 8 * _SAMPLE_BYTES)
    header = (
        b"RIFF" + struct.pack("<I", max(len(data) - 8, 0)) + b"WAVEfmt " + struct.pack("<I", len(expected)) + expected
    )
    if not data.startswith(header):
        return None
    at = len(header)
    while at + 8 < len(data):
        name, size = struct.unpack_from("<4sI", data, at)
        at += 8
        if name == b"data":
            return at if at + size == len(data) and size % _SAMPLE_BYTES == 0 else None
        if name not in _PLAIN_CHUNKS or size % 2:
            return None
        at += size
    return None
