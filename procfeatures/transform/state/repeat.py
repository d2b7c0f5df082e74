"""`Repeat`: a batch that is processed once more with nothing edited. The trials compare with it."""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping

from procfeatures.hashing.opened_files import Opened, files_opened
from procfeatures.transform.base import Outputs
from procfeatures.transform.state.grown_collections import GrownByAssignment
from procfeatures.transform.state.held_state import HeldState, Snapshot, are_same
from procfeatures.transform.state.rerun import Rerun, outcome_of


class Repeat:
    """`outputs` are those of the batch's own call, and `changes` are the holders as they were before it."""

    def __init__(self, rerun: Rerun, outputs: Outputs, state: HeldState, changes: Mapping[int, Snapshot]) -> None:
        self.rerun = rerun
        self.outputs = outputs
        self.state = state
        self.changes = changes
        #: The old and new values of the variables that the batch's own call has changed.
        self.replaced = state.replaced_since(changes)
        self.assigned = GrownByAssignment(state, self.replaced)
        #: The outcome of the call that made the batch's entries.
        self.first = outcome_of(lambda: outputs)
        after = state.contents(changes)
        #: The files that a call opens if it finds those entries.
        self.files = Opened()
        with files_opened(self.files):
            #: The outcome of such a call.
            self.usual = rerun()
        #: The holders that every call changes, as they were before the repeat.
        self.moving = {at: after[at] for at, now in state.contents(after).items() if not are_same(after[at], now)}
        #: Those of them that are lists.
        self.logs = {at for at in self.moving if isinstance(state.holders[at], (list, deque))}
