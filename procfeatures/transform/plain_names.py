"""Lets the search for columns see plain names, so that "Instruction" and " output " are found like any other."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace

from datasets import Features

from procfeatures.columns.features import plain_name
from procfeatures.compat.hf_stream import Row
from procfeatures.modalities.base import ColumnMapping
from procfeatures.targets.base import Search
from procfeatures.transform.column_mapping import Ambiguous


def by_plain_names(search: Search, exact: Collection[str], find: Callable[[Search], ColumnMapping]) -> ColumnMapping:
    """Call `find` on the columns under their plain names, and put the real names back in its result.

    The columns in `exact` keep their names, as do any whose plain names are equal. `ignore=` hides a column.
    """
    visible = [name for name in search.features if name not in search.options.ignored]
    counts = Counter(map(plain_name, visible))
    real = {name if name in exact or counts[plain_name(name)] > 1 else plain_name(name): name for name in visible}

    def sample(columns: list[str]) -> list[Row]:
        rows = search.sample([real[name] for name in columns])
        return [{name: row[real[name]] for name in columns} for row in rows]

    features = Features({name: search.features[column] for name, column in real.items()})
    try:
        mapping = find(replace(search, features=features, sample=sample))
    except Ambiguous as error:
        raise Ambiguous([_renamed(choice, real) for choice in error.choices]) from None
    return {argument: tuple(real.get(name, name) for name in columns) for argument, columns in mapping.items()}


def _renamed(choice: Mapping[str, str], real: Mapping[str, str]) -> dict[str, str]:
    return {argument: real[name] for argument, name in choice.items()}
