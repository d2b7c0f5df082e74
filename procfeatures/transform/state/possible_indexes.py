"""Telling the collections that may number their entries from memos, whose entries do not depend on their order."""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from itertools import islice
from numbers import Integral

import pandas as pd

from procfeatures.compat.memos import Memo
from procfeatures.transform.state.held_state import HeldState, Snapshot
from procfeatures.transform.state.plain_data import counts_entries, leaves, length_gained

# A record with more fields is data, such as a text's tokens.
_MOST_FIELDS = 8
# A dict with more keys holds data, such as counts of words, and is too slow to search for a longer collection.
_MOST_VARIABLES = 16


def entries_gained(state: HeldState, changes: Mapping[int, Snapshot]) -> dict[int, int]:
    """For each holder that has grown: by how many entries. A variable that gets a longer collection counts as one."""
    gained = {number: state.size(number) - size for number, (size, _) in changes.items()}
    gained = {number: count for number, count in gained.items() if count > 0 and not state.has_attributes(number)}
    others = (number for number in changes if number not in gained)
    variables = {at: changes[at] for at in others if state.has_attributes(at) or state.size(at) <= _MOST_VARIABLES}
    for (number, _), (old, new) in state.replaced_since(variables).items():
        are_tables = all(isinstance(each, (pd.Index, pd.Series, pd.DataFrame)) for each in (old, new))
        if length_gained(old, new) or (are_tables and len(old) < len(new)):  # type: ignore[arg-type]
            gained[number] = 1
    return gained


def may_be_an_index(state: HeldState, number: int, before: Snapshot) -> bool:
    """Whether a holder that has grown may number its entries. In any collection but a dict, their places may."""
    holder = state.holders[number]
    if isinstance(holder, Memo) or (isinstance(holder, deque) and holder.maxlen is not None):
        return False
    if not isinstance(holder, dict) or state.has_attributes(number) or len(holder) <= max(1, before[0]):
        return True
    with suppress(RuntimeError, ValueError):  # Another thread is changing the dict.
        return _counts_up(holder)
    return False


def _counts_up(holder: dict) -> bool:
    (last_key, last), (_, previous) = islice(reversed(dict.items(holder)), 2)
    if last is None or last is True:  # The dict is a set that keeps its order.
        return True
    if isinstance(last, dict) and last and counts_entries(next(reversed(last.values())), last):
        return True  # Each task may have its own dict of classes.
    is_id2label = isinstance(last, str) and not {len(holder) - 1, len(holder)}.isdisjoint(_numbers_in(last_key))
    pairs = zip(_numbers_in(previous), _numbers_in(last), strict=False)
    return is_id2label or any(new - old in (1, 2) for old, new in pairs)  # Each class may have two tags.


def _numbers_in(value: object) -> list[int]:
    """The whole numbers in a small record, including those that end its strings, as in "class_7"."""
    fields = list(islice(leaves(value), _MOST_FIELDS + 1))
    numbers = []
    for field in fields if len(fields) <= _MOST_FIELDS else ():
        if isinstance(field, Integral):
            numbers.append(int(field))
        elif isinstance(field, str) and (digits := re.search(r"(\d+)\W?$", field[-20:])):
            numbers.append(int(digits[1]))
    return numbers
