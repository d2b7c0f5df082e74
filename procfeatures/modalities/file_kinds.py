"""Recognises images, audio and videos by their values: a path's extension, or a file's first bytes."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence

_EXTENSIONS = {
    "images": "jpe?g|png|bmp|gif|tiff?|webp|heic|heif|avif|p[bgp]m|jp2",
    "audio": "wave?|flac|mp3|ogg|oga|opus|m4a|aac|wma|aiff?|sph|amr|au",
    "videos": "mp4|m4v|avi|mov|mkv|webm|mpe?g|flv|wmv|3gp",
}
_PATHS = {kind: re.compile(rf"[^\n]*\.({names})(\?\S*)?", re.IGNORECASE) for kind, names in _EXTENSIONS.items()}
_SIGNATURES = {
    "images": re.compile(
        rb"\xff\xd8\xff|\x89PNG|GIF8|BM|II\*\0|MM\0\*|RIFF....WEBP|....ftyp(hei|mif1|avif)", re.DOTALL
    ),
    "audio": re.compile(rb"RIFF....WAVE|fLaC|OggS|ID3|\xff[\xf2\xf3\xfa\xfb]|NIST_1A|FORM|....ftypM4A", re.DOTALL),
    "videos": re.compile(rb"RIFF....AVI|\x1a\x45\xdf\xa3|....ftyp", re.DOTALL),
}
_LONGEST_PATH = 2000


def kind_of(value: object) -> str | None:
    """ "images", "audio" or "videos", for a path, bytes, a dict of either, or a list of them. None for other values."""
    if isinstance(value, list):
        return kind_of(value[0]) if value else None
    if isinstance(value, dict):
        if value.get("array") is not None and "sampling_rate" in value:
            return "audio"
        return kind_of(value.get("bytes")) or kind_of(value.get("path"))
    if isinstance(value, bytes):
        return next((kind for kind, signature in _SIGNATURES.items() if signature.match(value)), None)
    if isinstance(value, str) and len(value) < _LONGEST_PATH:
        return next((kind for kind, path in _PATHS.items() if path.fullmatch(value)), None)
    return None


def names_files(values: Sequence[object], kind: str) -> bool:
    """Whether most of the values that are not empty are files of this kind."""
    kinds = [kind_of(value) for value in values if value]
    return 2 * kinds.count(kind) > len(kinds)


def may_exist(value: object) -> bool:
    """False for a path on this machine at which there is no file, as for a file name that is only metadata."""
    if isinstance(value, list):
        return any(map(may_exist, value))
    if isinstance(value, dict):
        return value.get("array") is not None or may_exist(value.get("bytes") or value.get("path"))
    return isinstance(value, bytes) or (isinstance(value, str) and ("://" in value or os.path.isfile(value)))
