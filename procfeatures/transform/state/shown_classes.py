"""`ShownClasses`: looks for the number of a new entry in a batch's outputs."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from procfeatures.transform.base import Outputs
from procfeatures.transform.state.rerun import Rerun

# A segmentation mask marks the pixels that have no class with this.
_IGNORED = 255
# A list of up to this many numbers may be a box with its class.
_LONGEST_BOX = 6

#: A column, or a part of one.
Field = tuple[str, ...]
Numbers = dict[Field, np.ndarray]


@dataclass
class ShownClasses:
    """`outputs` are those of the batch in `rerun`, and `previous` is the batch before, if it is known."""

    rerun: Rerun
    outputs: Outputs
    previous: pa.Table | None

    def has_a_new_class(self, number: int, entries: int) -> bool:
        """Whether a field may have this number as a new class. It may add one, to leave 0 for the background."""
        candidates = ((field, start) for field in self._numbers for start in (0, 1))
        return number > 0 and any(
            self._is_a_new_class(field, number + start, range(start, entries + 2)) for field, start in candidates
        )

    def _is_a_new_class(self, field: Field, number: int, classes: range) -> bool:
        """Whether a field has this number and none above `classes`, and had other classes in the batch before."""
        found = self._numbers[field]
        if number not in found or found[found != _IGNORED].max(initial=0) >= classes.stop:
            return False
        earlier = self._earlier_numbers.get(field, np.zeros(0))
        return not len(earlier) or bool(number not in earlier and np.isin(earlier, classes).any())

    @cached_property
    def _numbers(self) -> Numbers:
        """Numbers that were copied from the rows, such as their labels, are left out."""
        given = [found for column in self.rerun.table.columns for _, found in _numbers_in(column.combine_chunks(), ())]
        made = _numbers_of(lambda: self.outputs)
        return {name: found for name, found in made.items() if not any(np.array_equal(found, each) for each in given)}

    @cached_property
    def _earlier_numbers(self) -> Numbers:
        previous = self.previous
        if previous is None:
            return {}
        found = _numbers_of(lambda: self.rerun.call(previous))
        self.rerun()  # The trials expect the function to have processed this batch last.
        return found


def _numbers_of(make: Callable[[], Outputs]) -> Numbers:
    """It is empty if the call fails."""
    try:
        columns = make().encoded().columns
    except Exception:
        return {}
    return dict(pair for name, (array, _) in columns.items() for pair in _numbers_in(array, (name,)))


def _numbers_in(array: pa.Array, path: Field) -> Iterator[tuple[Field, np.ndarray]]:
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
