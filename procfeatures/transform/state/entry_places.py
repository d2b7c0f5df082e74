"""Tries whether the outputs hold a new entry's place in a list, by moving the entry.

The entry may note that a file is loaded, and making it again would load the file twice. So that is done only once
moving it has changed the outputs.
"""

from __future__ import annotations

from procfeatures.transform.state.growth import Growth
from procfeatures.transform.state.hidden_keys import HiddenKeys
from procfeatures.transform.state.rerun import FAILED, Outcome, Rerun, always_differ
from procfeatures.transform.state.stand_ins import hashable, stand_in_for, unused_key_like


def place_reaches_outputs(rerun: Rerun, growth: Growth, number: int, usual: Outcome) -> bool:
    """A set and a listing count as lists."""
    if stand_in_for(growth.last_key(number)) is None:
        return False
    following = _moved_past_the_end(rerun, growth, number, places=1)
    if following.has_failed or not following.differences(usual):
        return False
    # The place may only say where the entry's data are. All places past the end of a store are equally empty.
    further = _moved_past_the_end(rerun, growth, number, places=2)
    return further.has_failed or bool(further.differences(following))


def other_names_reach_outputs(rerun: Rerun, growth: Growth, number: int, usual: Outcome) -> bool:
    """A function that converts its list before it searches it, as `np.array` does, takes a stand-in for the name.

    This trial adds names that no row has, so it is only for a function whose state will be put back.
    """
    holder = growth.state.holders[number]
    key = growth.last_key(number)
    if not isinstance(holder, list) or stand_in_for(key) is None or list(map(hashable, holder[-1:])) != [hashable(key)]:
        return False
    real = list(holder)

    def ending_with(names: list) -> Outcome:
        holder[:] = [*real[:-1], *names]
        outcome = rerun()
        is_a_list_of_names = hashable(key) in map(hashable, holder)  # The function adds a name that is missing.
        holder[:] = real
        return outcome if is_a_list_of_names else FAILED

    first = unused_key_like(key)
    second = unused_key_like(key)
    if not usual.differences(ending_with([first, key])):
        return False
    # A cache that makes the entry again also fills its new place, and so gives the usual outputs.
    return always_differ(lambda: (ending_with([first]), ending_with([first, second])))


def _moved_past_the_end(rerun: Rerun, growth: Growth, number: int, places: int) -> Outcome:
    state = growth.state
    key = growth.last_key(number)
    names = list(map(hashable, state.keys(number)))
    if hashable(key) not in names:  # The function has dropped it.
        return rerun()
    later = names[::-1].index(hashable(key))
    count = places if isinstance(state.holders[number], set) else later + places
    hidden = HiddenKeys(state, number, growth.for_a_trial_of(number))
    hidden.add_stand_ins(key, len(names) - 1 - later, count)
    try:
        return rerun()
    finally:
        hidden.take_back()
