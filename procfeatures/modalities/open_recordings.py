"""Keeps the decoders of long recordings open. Without its decoder's index, each seek in an MP3 file starts over."""

from __future__ import annotations

import os
import threading
from typing import Any

from datasets import Audio

_MOST_OPEN = 32
# After a seek and a lead-in, these give the same samples whatever was decoded before. AAC, for one, does not.
_CODECS = ("pcm", "flac", "mp3")


class OpenRecordings(threading.local):
    """Each thread has its own decoders, and a copy starts without any."""

    def __init__(self) -> None:
        self._decoders: dict[tuple, Any] = {}

    def __reduce__(self) -> tuple[type, tuple]:
        return OpenRecordings, ()

    def decoder(self, path: str, feature: Audio) -> Any:
        """The `AudioDecoder` that `feature` gives for a file on this machine."""
        file = os.stat(path)
        # A forked process must not share a position in the file with its parent.
        key = os.getpid(), file.st_dev, file.st_ino, file.st_mtime_ns, file.st_size, repr(feature)
        decoder = self._decoders.pop(key, None)
        if decoder is None:
            decoder = feature.decode_example({"bytes": None, "path": path})
        if str(decoder.metadata.codec).startswith(_CODECS):
            self._decoders[key] = decoder
        if len(self._decoders) > _MOST_OPEN:
            del self._decoders[next(iter(self._decoders))]
        return decoder
