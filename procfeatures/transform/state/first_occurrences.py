"""The trial of a batch that came out in one way at first, and in another when it was processed again."""

from __future__ import annotations

from collections.abc import Mapping

from procfeatures.hashing.repeats import repeats
from procfeatures.transform.state.held_state import HeldState
from procfeatures.transform.state.hidden_keys import HiddenKeys
from procfeatures.transform.state.rerun import Outcome, Rerun, always_differ


def changed_by_state(rerun: Rerun, first: Outcome, usual: Outcome) -> bool:
    """Whether the `first` outcome differs from the `usual` one in a way that chance cannot explain."""
    columns = usual.differences(first._replace(draws=usual.draws))
    if not columns or rerun.may_be_random():
        return False
    for _ in repeats():
        columns -= usual.differences(rerun())
        if not columns:
            return False
    return True


def keys_reach_outputs(rerun: Rerun, state: HeldState, number: int, added: Mapping[int, list]) -> bool:
    """Whether the outputs tell a key that is new from one that is not, as with `name in seen or seen.add(name)`.

    `added` has the keys that the batch added to each container. One may note a load that must not be repeated, so this
    trial is only for a batch that was `changed_by_state`.
    """

    def without_keys() -> Outcome:
        hidden = HiddenKeys(state, number, added)
        hidden.hide(added[number])
        outcome = rerun()
        hidden.take_back()
        return outcome

    return always_differ(lambda: (without_keys(), rerun()))
