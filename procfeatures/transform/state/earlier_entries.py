"""The trial of a batch that may have found entries that earlier batches added to a memo."""

from __future__ import annotations

from contextlib import nullcontext

from procfeatures.transform.state.held_state import HeldState
from procfeatures.transform.state.hidden_keys import HiddenKeys
from procfeatures.transform.state.own_memory import own_memory
from procfeatures.transform.state.plain_data import are_alike, is_empty, is_plain
from procfeatures.transform.state.repeat import Repeat
from procfeatures.transform.state.rerun import FAILED, Outcome, Rerun, always_differ
from procfeatures.transform.state.stand_ins import hashable

# If new rows make this many of the earlier entries again and in the same way, the memo needs no further trial.
_ENOUGH_ALIKE = 500


def earlier_entries_reach_outputs(repeat: Repeat) -> bool:
    """Whether the outputs change when the function has to make a memo's entries again.

    They do if the keys leave out something that the values depend on, as when finding duplicates with
    `seen.setdefault(text, row_id) != row_id`.
    """
    rerun = repeat.rerun
    state = repeat.state
    entries = rerun.code.added_entries
    added = entries.keys(state)
    own = state.added_keys(repeat.changes)
    others = [number for number in added if not isinstance(state.holders[number], dict)]
    for number in entries.memos(state):
        keys = added.get(number, [])
        earlier = keys[: max(0, len(keys) - len(own.get(number, [])))]
        if not earlier or any(_may_be_a_switch(repeat, at, memo=number) for at in others):
            continue
        trial = _WithoutEntries(rerun, state, number, earlier, others)
        memory = own_memory(repeat.rerun.code, repeat.files)
        with nullcontext() if memory is None else memory.put_back():
            if not trial.outcome().has_failed and always_differ(trial.pair):
                return True
        if number in own and trial.made_again >= _ENOUGH_ALIKE:
            entries.note_memo(state.holders[number], is_memo=False)
    return False


def _may_be_a_switch(repeat: Repeat, number: int, memo: int) -> bool:
    """A list may end with the present language, unless it is a log, is in the memo, or has one item for each entry."""
    state = repeat.state
    entries = state.holders[memo]
    assert isinstance(entries, dict)
    if number in repeat.moving or any(value is state.holders[number] for value in entries.values()):
        return False
    gains = repeat.rerun.code.history.gains
    items = list(map(hashable, state.keys(number)))
    return gains[state.identity(number)] != gains[state.identity(memo)] or len(set(items)) < len(items)


class _WithoutEntries:
    """Hides `keys` in one memo. `others` are the lists that the function adds to."""

    def __init__(self, rerun: Rerun, state: HeldState, number: int, keys: list, others: list[int]) -> None:
        self._rerun = rerun
        self._state = state
        self._number = number
        self._keys = keys
        self._others = others
        self.made_again = 0

    def pair(self) -> tuple[Outcome, Outcome]:
        return self.outcome(), self._rerun()

    def outcome(self) -> Outcome:
        """This proves nothing unless some entry gets another value, and one that is no `defaultdict`'s default."""
        memo = self._state.holders[self._number]
        assert isinstance(memo, dict)
        real = dict(memo)
        hidden = HiddenKeys(self._state, self._number, self._others)
        hidden.hide(self._keys)
        outcome = self._rerun()
        made = {key: memo[key] for key in self._keys if key in memo and key in real}
        self.made_again = len(made)
        hidden.take_back()
        if left := [key for key in made if key in memo]:
            HiddenKeys(self._state, self._number, self._others).make_again(self._rerun, left[0])
        else:
            self._rerun()  # The function may save its memo on every call.
        pairs = ((real[key], new) for key, new in made.items() if is_plain(new) and is_plain(real[key]))
        has_other_values = any(not are_alike(old, new) and not is_empty(new) for old, new in pairs)
        return outcome if has_other_values else FAILED
