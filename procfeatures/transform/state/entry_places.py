"""Tries whether the outputs hold a new entry's place in a list, without having the function make the entry again.

The entry may note that a file is loaded, and making it again would load the file twice.
"""

from __future__ import annotations

from collections.abc import Mapping

from procfeatures.transform.state.held_state import HeldState
from procfeatures.transform.state.hidden_keys import HiddenKeys
from procfeatures.transform.state.rerun import Outcome, Rerun
from procfeatures.transform.state.stand_ins import hashable, stand_in_for


def place_reaches_outputs(
    rerun: Rerun, state: HeldState, number: int, added: Mapping[int, list], usual: Outcome
) -> bool:
    """A set and a listing count as lists. `added` has the keys that a batch added to each container."""
    if stand_in_for(added[number][-1]) is None:
        return False
    following = _moved_past_the_end(rerun, state, number, added, places=1)
    if following.has_failed or not following.differences(usual):
        return False
    # The place may only say where the entry's data are. All places past the end of a store are equally empty.
    further = _moved_past_the_end(rerun, state, number, added, places=2)
    return further.has_failed or bool(further.differences(following))


def _moved_past_the_end(rerun: Rerun, state: HeldState, number: int, added: Mapping[int, list], places: int) -> Outcome:
    key = added[number][-1]
    names = list(map(hashable, state.keys(number)))
    if hashable(key) not in names:  # The function has dropped it.
        return rerun()
    later = names[::-1].index(hashable(key))
    count = places if isinstance(state.holders[number], set) else later + places
    hidden = HiddenKeys(state, number, added)
    hidden.add_stand_ins(key, len(names) - 1 - later, count)
    try:
        return rerun()
    finally:
        hidden.take_back()
