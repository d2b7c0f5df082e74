"""`HiddenKeys`: hides entries from a function, so that it makes them again as if other keys had come first."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from itertools import compress

from procfeatures.transform.state.held_state import Container, HeldState
from procfeatures.transform.state.listing import Listing
from procfeatures.transform.state.rerun import Rerun
from procfeatures.transform.state.stand_ins import Entry, disguised, hashable, stand_in_for, unused_key_like


class HiddenKeys:
    """Hides keys in one container, and in any other that has the same keys, such as a cache's queue.

    What the function then adds to those, or to the containers in `others`, can be taken back.
    """

    def __init__(self, state: HeldState, number: int, others: Iterable[int]) -> None:
        self._state = state
        self._number = number
        self._alike = state.distinct([number, *self._with_the_same_keys()])
        #: What the containers had at first.
        self.real = state.contents(state.distinct([*self._alike, *others]))
        #: The keys of `real`, or the stand-ins that first took their places.
        self._places = {at: state.keys(at) for at in self.real}
        self._has_hidden = False
        self._stand_ins: set[object] = set()
        self._sizes = [(holder, len(holder)) for holder in state.holders if isinstance(holder, (dict, set))]

    @property
    def includes_a_listing(self) -> bool:
        return any(isinstance(self._state.holders[at], Listing) for at in self._alike)

    @property
    def includes_keys_of_a_dict(self) -> bool:
        holders = [self._state.holders[at] for at in self._alike]
        return any(each.names_are_keys if isinstance(each, Listing) else isinstance(each, dict) for each in holders)

    def hide(self, keys: Iterable[object]) -> None:
        stand_ins = {hashable(key): each for key in keys if (each := stand_in_for(key)) is not None}
        self._stand_ins.update(stand_ins.values())
        renamed = self._rename(stand_ins)
        if not self._has_hidden:
            self._places |= renamed
        self._has_hidden = True

    def add_stand_ins(self, key: object, place: int, count: int) -> None:
        """Give a list, a set or a listing more entries, which moves the later ones up."""
        stand_ins = [stand_in_for(key) for _ in range(count)]
        self._stand_ins.update(stand_ins)
        keys = self._state.keys(self._number)
        keys[place:place] = [disguised(key, stand_in) for stand_in in stand_ins]
        self._state.put({self._number: keys})
        # A function that drops the copy of a record may close or remove what that holds, so the record goes too.
        if isinstance(key, Entry) and key.record is not key.name:
            self._places[self._number][place] = keys[place]

    def has_lost_entries(self) -> bool:
        """Whether the function has dropped an entry of any container, or made one of the dict's a second time."""
        _, real = self._state.keys_and_values(self._number, self.real[self._number])
        _, present = self._state.keys_and_values(self._number, self._state.contents([self._number])[self._number])
        has_other_values = not set(map(id, real)) <= set(map(id, present))
        return has_other_values or not all(all(self._are_left(at)) for at in self._places)

    def take_back(self, keeping: Collection[object] = ()) -> None:
        """Give the containers their real entries, but none that the function has dropped, perhaps with its file."""
        for at, items in self.real.items():
            self._put_some(at, items, self._are_left(at, keeping))
        # The function may have passed stand-ins on, as to a counter of what a memo holds.
        for holder in (holder for holder, size in self._sizes if len(holder) > size):
            for stand_in in self._stand_ins.intersection(holder):
                if isinstance(holder, dict):
                    del holder[stand_in]
                else:
                    holder.remove(stand_in)

    def rename_stand_ins(self) -> None:
        """Give the stand-ins names of their own. In a saved index, they would otherwise merge with the real key."""
        self._rename({each: unused_key_like(each) for each in self._stand_ins})

    def make_again(self, rerun: Rerun, key: object) -> None:
        """Have the function make one entry again with no stand-in, since it may save its cache after each new entry."""
        for at in self._alike:
            self._put_some(at, self.real[at], [hashable(each) not in {key} for each in self._places[at]])
        rerun()
        self.take_back(keeping=[key])

    def _rename(self, names: Mapping[object, object]) -> dict[int, list]:
        """Replace keys in the containers that are alike, and return the keys that each has then."""
        renamed = {}
        for at, items in self._state.contents(self._alike).items():
            keys, values = self._state.keys_and_values(at, items)
            renamed[at] = [disguised(key, names[hashable(key)]) if hashable(key) in names else key for key in keys]
            self._state.put({at: renamed[at] + values})
        return renamed

    def _with_the_same_keys(self) -> list[int]:
        own = self._state.keys(self._number)
        found = []
        for at, other in enumerate(self._state.holders):
            is_as_long = isinstance(other, Container | Listing) and len(other) == len(own)
            if is_as_long and set(map(hashable, self._state.keys(at))) == set(map(hashable, own)):
                found.append(at)
        return found

    def _are_left(self, at: int, keeping: Collection[object] = ()) -> list[bool]:
        present = Counter(map(hashable, self._state.keys(at))) | Counter(keeping)
        real, _ = self._state.keys_and_values(at, self.real[at])
        # A function that converts its keys, as `np.array` does, turns a stand-in into a second copy of the real key.
        pairs = zip(self._places[at], real, strict=True)
        return [hashable(place) in present or present[hashable(key)] > 1 for place, key in pairs]

    def _put_some(self, at: int, items: list, chosen: list[bool]) -> None:
        keys, values = self._state.keys_and_values(at, items)
        self._state.put({at: [*compress(keys, chosen), *compress(values, chosen)]})
