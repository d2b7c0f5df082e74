"""Tells, with no change to a function's state, whether a new entry looks like a cause of wrong rows."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from procfeatures.transform.base import Outputs
from procfeatures.transform.state.held_state import HeldState
from procfeatures.transform.state.plain_data import cells_of, counts_entries, leaves
from procfeatures.transform.state.rerun import Rerun
from procfeatures.transform.state.stand_ins import hashable

# A segmentation mask marks the pixels that have no class with this.
_IGNORED = 255
# A list of up to this many numbers may be a box with its class.
_LONGEST_BOX = 6


@dataclass
class VisibleEntries:
    """`outputs` are those of the batch in `rerun`, and `previous` is the batch before, if it is known."""

    rerun: Rerun
    outputs: Outputs
    previous: pa.Table | None

    def shows(self, state: HeldState, number: int, key: object) -> bool:
        """Whether the outputs seem to hold this entry's number, or its value is a row's own id."""
        holder = state.holders[number]
        keys = state.keys(number)
        if isinstance(holder, dict):
            parts = list(leaves(holder.get(key)))
            cells = self._cells - {key}
            if parts and all(hashable(part) in cells and not counts_entries(part, holder) for part in parts):
                return True
        else:
            names = list(map(hashable, keys))
            place = names.index(hashable(key)) if hashable(key) in names else 0
            parts = [place]
        most = len(keys) + 1
        numbers = {int(part) for part in parts if isinstance(part, (int, np.integer)) and 0 < part <= most}
        # The outputs may add one, to leave 0 for the background.
        return any(self._is_a_new_class(each + start, range(start, most + 1)) for each in numbers for start in (0, 1))

    def _is_a_new_class(self, number: int, classes: range) -> bool:
        """Whether a column has this number and none above `classes`, and had other classes in the batch before."""
        for name, found in self._classes.items():
            if number in found and found[found != _IGNORED].max(initial=0) < classes.stop:
                earlier = self._earlier_classes.get(name, np.zeros(0))
                if not len(earlier) or (number not in earlier and np.isin(earlier, classes).any()):
                    return True
        return False

    @cached_property
    def _cells(self) -> set[object]:
        return cells_of(self.rerun.table)

    @cached_property
    def _classes(self) -> dict[tuple[str, ...], np.ndarray]:
        """Numbers that were copied from the rows, such as their ids, are left out."""
        table = self.rerun.table
        given = [found for column in table.columns for _, found in _numbers_in(column.combine_chunks(), ())]
        made = _classes_in(lambda: self.outputs)
        return {name: found for name, found in made.items() if not any(np.array_equal(found, each) for each in given)}

    @cached_property
    def _earlier_classes(self) -> dict[tuple[str, ...], np.ndarray]:
        previous = self.previous
        if previous is None:
            return {}
        found = _classes_in(lambda: self.rerun.call(previous))
        self.rerun()  # The trials expect the function to have processed this batch last.
        return found


def _classes_in(make: Callable[[], Outputs]) -> dict[tuple[str, ...], np.ndarray]:
    try:
        columns = make().encoded().columns
    except Exception:
        return {}
    return dict(pair for name, (array, _) in columns.items() for pair in _numbers_in(array, (name,)))


def _numbers_in(array: pa.Array, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], np.ndarray]]:
    """The numbers in each field of a column, in each place of short lists, and the places set in one-hot lists."""
    if isinstance(array, pa.StructArray):
        for field, values in zip(array.type, array.flatten(), strict=True):
            yield from _numbers_in(values, (*path, field.name))
    elif isinstance(array, pa.ListArray):
        values = array.flatten()
        yield from _numbers_in(values, path)
        if _are_numbers(values) and not values.null_count:
            numbers = values.to_numpy(zero_copy_only=False)
            lengths = pc.list_value_length(array).fill_null(0).to_numpy()
            if np.isin(numbers, (0, 1)).all():
                places = np.arange(len(numbers)) - np.repeat(lengths.cumsum() - lengths, lengths)
                yield (*path, "places"), places[numbers == 1]
            if len(numbers) and lengths.min() == lengths.max() <= _LONGEST_BOX:
                for place, column in enumerate(numbers.reshape(len(lengths), -1).T):
                    yield (*path, str(place)), column
    elif _are_numbers(array):
        yield path, array.drop_null().to_numpy(zero_copy_only=False)


def _are_numbers(array: pa.Array) -> bool:
    return pa.types.is_integer(array.type) or pa.types.is_floating(array.type) or pa.types.is_boolean(array.type)
