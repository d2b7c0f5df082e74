"""Reading the file behind a value, be it on disk, at a URL or in the row."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field

from procfeatures.compat import hf_dataset
from procfeatures.errors import BadInput, is_row_fault, without_secrets
from procfeatures.modalities.segments import Segment


class _LastDownload:
    """A URL and its bytes. A copy starts empty."""

    file: tuple[str, bytes] | None = None

    def __reduce__(self) -> tuple[type, tuple]:
        return _LastDownload, ()


@dataclass(frozen=True, repr=False)
class FileReader:
    """Reads files with the user's credentials, which are not part of the cache key."""

    storage_options: Mapping[str, object] = field(default_factory=dict)
    #: The Hub's token for each repository that a stream was loaded from.
    tokens: Mapping[str, str | bool | None] = field(default_factory=dict)
    _downloaded: _LastDownload = field(default_factory=_LastDownload, compare=False)

    def read(self, value: object) -> bytes:
        """Read the whole file, because a server may neither report its length nor allow seeking."""
        source = file_of(value)
        if isinstance(source, bytes):
            return source
        if "://" not in source and not os.path.exists(source):
            raise BadInput(f"there is no file {source!r:.200} (the working directory is {os.getcwd()!r})")
        if "://" not in source:
            with open(source, "rb") as file:
                return file.read()
        try:
            with hf_dataset.open_remote(source, self.storage_options, self.tokens) as remote:
                return remote.read()
        except Exception as error:
            if not is_row_fault(error):
                raise
            # The error's own text may quote the URL in any form, with its password.
            status = getattr(error.__cause__, "status", getattr(error, "status", None))
            reason = type(error).__name__ if status is None else f"status {status}"
            raise BadInput(f"cannot read {without_secrets(source)!r:.200} ({reason})") from error

    def local(self, value: object) -> bytes | str:
        """For a decoder that reads only what it needs: the path of a file on disk, or else its bytes."""
        source = file_of(value)
        return source if isinstance(source, str) and os.path.isfile(source) else self.read(source)

    def recording(self, value: object) -> bytes | str:
        """Like `local`, but consecutive rows that are segments of one remote file download it once."""
        source = file_of(value)
        if isinstance(source, bytes) or "://" not in source or not Segment.of(value).has_times:
            return self.local(source)
        file = self._downloaded.file
        if file is None or file[0] != source:
            file = self._downloaded.file = source, self.read(source)
        return file[1]


def file_of(value: object) -> bytes | str:
    """The bytes or path behind a path, bytes, or a {"bytes", "path"} dict."""
    source = value
    if isinstance(value, dict):
        source = value.get("bytes") or value.get("path")
    if not source or not isinstance(source, (str, bytes)):
        raise BadInput(f"expected a path, bytes or an array, found {value!r:.80}")
    return source
