"""`GrownDicts`: the dicts that a function adds to, and which batches seem to find an earlier batch's entry in one."""

from collections.abc import Mapping
from dataclasses import dataclass

from procfeatures.hashing.function_state import HeldState, Snapshot


@dataclass
class _Grown:
    entries: dict
    #: Its size before the function's first entry, and after the function's latest call.
    first_size: int
    size: int


class GrownDicts:
    """One process has one for each function, so that a run also knows the entries that the probe has added."""

    def __init__(self) -> None:
        self._by_id: dict[int, _Grown] = {}
        self.hits = 0

    def note(self, state: HeldState, changes: Mapping[int, Snapshot], rows: int) -> bool:
        """Note what a batch has changed. It is a hit if it has added fewer entries to some dict than it has rows."""
        sizes_before = {id(state.holders[number]): size for number, (size, _) in changes.items()}
        is_hit = False
        for key, grown in list(self._by_id.items()):
            if sizes_before.get(key, len(grown.entries)) != grown.size:
                self._by_id.pop(key, None)  # Other code has changed it, so we cannot tell whose the entries are.
                continue
            is_hit |= len(grown.entries) - grown.size < rows
            grown.size = len(grown.entries)
        for number, (size, _) in changes.items():
            holder = state.holders[number]
            if isinstance(holder, dict) and len(holder) > size:
                self._by_id.setdefault(id(holder), _Grown(holder, size, len(holder)))
        self.hits += is_hit
        return is_hit

    def first_sizes(self, state: HeldState) -> dict[int, int]:
        found = enumerate(self._by_id.get(id(holder)) for holder in state.holders)
        return {number: grown.first_size for number, grown in found if grown is not None}
