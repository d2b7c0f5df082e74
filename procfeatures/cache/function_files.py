"""The files that a function's result depends on. If any of them changes, all rows are made again.

These are the files that it was seen to open, the files and folders whose paths appear in the function or in the rows,
the listings of the folders that contain the rows' files, and the files there whose names start alike. A folder
includes everything under it. The cache and the files that the function writes are left out.
"""

from __future__ import annotations

import json
import os
import re
from bisect import bisect_left
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import cache
from itertools import takewhile
from pathlib import Path

import xxhash

from procfeatures.cache.manifest import write_json
from procfeatures.cache.shards import Shard
from procfeatures.hashing.files import outermost, stamp
from procfeatures.hashing.objects import Captured, digest_memos
from procfeatures.hashing.opened_files import is_data

# At most `_FILES + _FILES_PER_ROW * rows` files are stamped, and never more than `_MOST_FILES`.
_FILES = 100_000
_FILES_PER_ROW = 100
_MOST_FILES = 5_000_000
# Placeholders that are recorded instead of a stamp.
_LISTED = 0  # a name that was only seen in a folder's listing
_WALKED = 1  # a folder whose files are all stamped
# The character at which a format string or a glob pattern stops being literal.
_WILDCARD = re.compile(r"[{*?[%]")


class TooManyFiles(Exception):
    """There are too many files to stamp. The argument is the folder at which stamping stopped."""


class Dependencies:
    """The stamps, from the start of the call, of the files that a function is known to depend on before it runs."""

    def __init__(self, stamps: dict[str, int], memos: str, caches: Collection[Path]) -> None:
        self._stamps = stamps
        self._memos = memos
        self._caches = {os.path.abspath(each) for each in caches}
        self._most = len(stamps)

    @classmethod
    def held_by(cls, captured: Captured, caches: Collection[Path], rows: int) -> Dependencies:
        """The dependencies that the function itself holds, which all splits share. May raise `TooManyFiles`."""
        held = cls({}, digest_memos(captured.memoized), caches)
        held._most = min(_FILES + _FILES_PER_ROW * rows, _MOST_FILES)
        # A piece such as "/images/" may follow the working folder, as in f"{os.getcwd()}/images/".
        relative = {each.lstrip("/") for each in captured.strings if each.startswith("/") and not os.path.exists(each)}
        held._add_paths(captured.strings | relative, with_listings=False)
        return held

    def with_rows(self, strings: Iterable[str]) -> Dependencies:
        """A copy that also has the paths among the strings of one split's rows. May raise `TooManyFiles`."""
        own = Dependencies(dict(self._stamps), self._memos, list(map(Path, self._caches)))
        own._most = self._most
        own._add_paths(strings, with_listings=True)
        return own

    def covers(self, path: str) -> bool:
        return self._stamps.get(path, _LISTED) != _LISTED

    def save(self, path: Path) -> None:
        """Write the stamps to `path`. File names may be private, so only their hashes are saved."""
        write_json(path, {"memos": self._memos, "stamps": {_hashed(name): n for name, n in self._stamps.items()}})

    def change_since(self, saved: Path, shards: Sequence[Shard]) -> str | None:
        """A description of something that has changed since `shards` were begun, or None if nothing has."""
        try:
            before = json.loads(saved.read_bytes())
        except (OSError, ValueError):
            return "there is no record of the function's files"
        # If the `lru_cache`s were empty when the result was begun, we saw every file that was loaded into them. Those
        # files are checked below, so the caches' contents need not match.
        if before["memos"] not in ("", self._memos):
            return "what the function keeps under functools.lru_cache has changed"
        written = {path for shard in shards for path in shard.info.written}
        for path, known in {each for shard in shards for each in shard.info.opened.items()}:
            if path not in written and stamp(path) != known:
                return f"{path} has changed"
        stamps = before["stamps"]
        for path, found in self._stamps.items():
            if stamps.pop(_hashed(path), None) != found and path not in written:
                return f"{path} has changed or is new"
        return "one of the function's files is gone" if stamps.keys() - set(map(_hashed, written)) else None

    def _add_paths(self, strings: Iterable[str], with_listings: bool) -> None:
        names_in = cache(_names_in)
        is_folder = cache(os.path.isdir)
        working_names = set(names_in(os.curdir))
        listed = set()
        for string in dict.fromkeys(strings):
            if _is_only_punctuation(string):
                continue
            string = os.path.expanduser(outermost(string))
            folder, name = os.path.split(string)
            if not (folder or name in working_names):
                continue
            if is_folder(folder or os.curdir) and os.path.exists(string):
                self._add(os.path.abspath(string))
            else:
                # The function may use the string as a template, as in f"{folder}/image_{number}.png".
                folder, start = os.path.split(_WILDCARD.split(string, maxsplit=1)[0])
                if (_is_only_punctuation(folder) and not (folder == os.curdir and start)) or not is_folder(folder):
                    continue
                names = names_in(folder)
                for each in _starting_with(names, start):
                    self._add(os.path.abspath(os.path.join(folder, each)))
            if with_listings:
                self._add_sidecars(folder, name, names_in(folder or os.curdir))
            if with_listings and folder not in listed:
                listed.add(folder)
                for each in names_in(folder or os.curdir):
                    self._note(os.path.abspath(os.path.join(folder, each)), _LISTED)

    def _add_sidecars(self, folder: str, name: str, names: list[str]) -> None:
        """Stamp the files that are named after a row's file, such as 7.txt and 7_mask.png beside 7.png."""
        stem = os.path.splitext(name)[0]
        for separator in "._-" if stem else "":
            for each in _starting_with(names, stem + separator):
                path = os.path.abspath(os.path.join(folder, each))
                if not self.covers(path) and os.path.isfile(path):
                    self._add(path)

    def _add(self, top: str) -> None:
        """Stamp a file, or a folder and everything under it."""
        waiting = [top]
        visited = set()
        while waiting:
            path = waiting.pop()
            if self.covers(path) or path in self._caches or not is_data(path):
                continue
            is_folder = os.path.isdir(path)
            self._note(path, _WALKED if is_folder else stamp(path))
            if is_folder and (real := os.path.realpath(path)) not in visited:  # Symbolic links may form a cycle.
                visited.add(real)
                waiting += (os.path.join(path, name) for name in _names_in(path))

    def _note(self, path: str, found: int) -> None:
        # Leave out the cache's parent folders, because our own first write may create them.
        if found in (_LISTED, _WALKED) and any(f"{each}{os.sep}".startswith(path + os.sep) for each in self._caches):
            return
        if not self.covers(path) and is_data(path):
            self._stamps[path] = found
        if len(self._stamps) > self._most:
            raise TooManyFiles(os.path.dirname(path))


def _is_only_punctuation(string: str) -> bool:
    """Whether a string is only separators and dots, such as "/" or ".". Code rarely means those as folders."""
    return not string.strip("/\\.~ ")


def _names_in(folder: str) -> list[str]:
    try:
        return sorted(os.listdir(folder))
    except (OSError, ValueError):
        return []


def _starting_with(names: list[str], start: str) -> Iterator[str]:
    later = (names[at] for at in range(bisect_left(names, start), len(names)))
    return takewhile(lambda name: name.startswith(start), later)


def _hashed(path: str) -> str:
    return xxhash.xxh3_64_hexdigest(os.fsencode(path))
