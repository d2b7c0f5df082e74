"""Making a function miss its memos, so that it shows what it does for a new row."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial

from procfeatures.transform.state.held_state import HeldState
from procfeatures.transform.state.hidden_keys import HiddenKeys
from procfeatures.transform.state.own_memory import OwnMemory, own_memory
from procfeatures.transform.user_code import UserCode

#: Inside this context a dict keeps its length, but the function finds none of its entries.
Hiding = Callable[[], AbstractContextManager[None]]


def hidings(code: UserCode) -> list[Hiding]:
    """One for each dict that the function has added to. There are none if we could not undo what a miss changes."""
    state = HeldState([code.function], unwatched=[])
    history = code.history
    grown = [number for number in range(len(state.holders)) if history.gains[state.identity(number)]]
    # A list may end with the present language, and so must not be put back.
    if not history.keeps_simple_accounts() or not all(isinstance(state.holders[at], (dict, set)) for at in grown):
        return []
    code.tables.forget_the_changed()
    memory = own_memory(code, code.effects.opened)
    if memory is None:
        return []
    return [partial(_hidden, code, memory, state, at) for at in grown if isinstance(state.holders[at], dict)]


@contextmanager
def _hidden(code: UserCode, memory: OwnMemory, state: HeldState, number: int) -> Iterator[None]:
    """A key that the code spells out is a variable, such as a flag or a model, and stays."""
    keys = [key for key in state.keys(number) if not code.history.is_named(state, (number, key))]
    with code.turns().alone(), memory.put_back():
        HiddenKeys(state, number, others=[]).hide(keys)
        yield
