"""A lazy run: rows are processed on every read, and nothing is stored."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
from datasets import Dataset, Features

from procfeatures.columns.arrays import convert
from procfeatures.columns.schema import Target
from procfeatures.columns.shapes import loosen
from procfeatures.compat import host
from procfeatures.errors import ProcFeaturesError
from procfeatures.hashing.digest import digest
from procfeatures.planning.plan import common_targets, probe_splits
from procfeatures.read.dataset import ProcessedDataset
from procfeatures.read.reader import Format, Reader, positions_of
from procfeatures.sources import arrow_rows
from procfeatures.transform.building import Recipe
from procfeatures.transform.call import ORIGINS
from procfeatures.transform.pipeline import Step, unplanned

# What needs stored values, and so cannot be done to a lazy dataset.
REFUSED = (
    *("map", "filter", "sort", "batch", "flatten", "flatten_indices", "unique", "add_column", "add_item", "cast"),
    *("cast_column", "class_encode_column", "align_labels_with_mapping", "set_transform", "with_transform"),
    *("save_to_disk", "push_to_hub", "to_csv", "to_dict", "to_json", "to_list", "to_pandas", "to_parquet"),
    *("to_polars", "to_sql", "to_tf_dataset", "to_iterable_dataset", "repeat"),
)


@dataclass(frozen=True)
class _Maker:
    """Makes the processed rows at any positions of the source."""

    source: Dataset
    step: Step
    target: Target
    batch_size: int

    def table(self, positions: np.ndarray, names: list[str]) -> pa.Table:
        """The named columns. They are nested lists, because no shape is stored and so none needs to hold."""
        schema = self.schema
        table = self.source[positions.tolist()]
        tables = [table] if self.target.layout.outputs.keys().isdisjoint(names) else self._process(table, positions)
        columns = [[convert(part[name], schema.field(name).type, name) for name in names] for part in tables]
        parts = [pa.table(arrays, names) for arrays in columns]
        return pa.concat_tables(parts) if parts else schema.empty_table().select(names)

    @cached_property
    def schema(self) -> pa.Schema:
        return loosen(self.target.features).arrow_schema

    def _process(self, table: pa.Table, positions: np.ndarray) -> Iterable[pa.Table]:
        done = 0
        for chunk in self.step.run_all(table, positions, self.target, self.batch_size):
            where = self.step.where(positions[done : done + chunk.consumed])
            if chunk.table is None or len(chunk.table) != chunk.consumed:
                raise _changes_rows(f"{where}: the function")
            if chunk.target is not self.target and loosen(chunk.target.features) != loosen(self.target.features):
                raise ProcFeaturesError(
                    f"{where}: {unplanned(self.target, chunk.target, chunk.target.layout.outputs)}."
                )
            done += chunk.consumed
            yield chunk.table


class _LazyReader:
    """The part of `Reader` that a dataset uses. `names` maps the dataset's columns to the maker's."""

    def __init__(self, maker: _Maker, names: Mapping[str, str], features: Features, form: Format, indices: Any) -> None:
        self._maker, self._features, self._form, self._order = maker, features, form, indices
        self._all = names
        self._names = {
            n: o for n, o in names.items() if form.columns is None or form.output_all_columns or n in form.columns
        }

    def only(self, name: str) -> "_LazyReader":
        form = replace(self._form, output_all_columns=True)
        return _LazyReader(self._maker, {name: self._all[name]}, self._features, form, self._order)

    def read(self, key: Any) -> dict[str, Any]:
        positions = positions_of(key, len(self._order))
        return self._made(np.atleast_1d(positions)).read(0 if isinstance(positions, int) else slice(None))

    row = read

    def rows(self, keys: Iterable[int]) -> list[dict[str, Any]]:
        positions = np.atleast_1d(positions_of(keys, len(self._order)))
        return self._made(positions).rows(range(len(positions)))

    def _made(self, positions: np.ndarray) -> Reader:
        table = self._maker.table(self._order[positions], list(self._names.values()))
        return Reader(table.rename_columns(list(self._names)), self._features, self._form)


class _Format(dict[str, Any]):
    """`concatenate_datasets` would join the tables of nulls. Comparing formats is the one thing it asks of us first."""

    def __ne__(self, other: object) -> bool:
        raise ProcFeaturesError("A lazy dataset cannot be concatenated or interleaved. Do that to the sources.")


class LazyDataset(ProcessedDataset):
    """A dataset whose table holds only nulls. Its row mapping says which source row to process for each read.

    So it has the processed columns and features, which is what `Trainer` looks at, and the stock methods that pick
    rows or columns work on it unchanged.
    """

    is_lazy = True
    _maker: _Maker
    _names: Mapping[str, str]
    _INHERITED = (*ProcessedDataset._INHERITED, "_maker", "_names")

    @property
    def format(self) -> dict[str, Any]:
        return _Format(super().format)

    @cached_property
    def _reader(self) -> Any:
        names = {name: self._names[name] for name in self.column_names}
        indices = host.indices(self)
        assert self._form is not None
        return _LazyReader(self._maker, names, self.features, self._form, np.arange(0) if indices is None else indices)

    def set_format(self, type: str | None = None, *args: Any, **kwargs: Any) -> None:
        if host.format_name(type) not in ("torch", "numpy"):
            raise ProcFeaturesError(f'A lazy dataset reads as "torch" or "numpy", not as {type!r}.')
        super().set_format(type, *args, **kwargs)

    def rename_column(self, original_column_name: str, new_column_name: str, new_fingerprint: Any = None) -> Any:
        return self.rename_columns({original_column_name: new_column_name}, new_fingerprint)

    def rename_columns(self, column_mapping: dict[str, str], new_fingerprint: Any = None) -> Any:
        result = super().rename_columns(column_mapping, new_fingerprint=new_fingerprint)
        result._names = {column_mapping.get(name, name): self._names[name] for name in self.column_names}
        return result

    def train_test_split(self, *args: Any, stratify_by_column: str | None = None, **kwargs: Any) -> Any:
        if stratify_by_column is not None:
            _refusal("train_test_split with stratify_by_column")(self)
        return super().train_test_split(*args, **kwargs)


def _refusal(name: str) -> Callable[..., Any]:
    def method(self: LazyDataset, *args: Any, **kwargs: Any) -> Any:
        raise ProcFeaturesError(
            f"A lazy dataset stores no values, which {name} needs. Do it to the source before map_with_processor, or "
            "leave out lazy=True."
        )

    return method


for _name in REFUSED:
    setattr(LazyDataset, _name, _refusal(_name))


def _changes_rows(what: str) -> ProcFeaturesError:
    return ProcFeaturesError(
        f"{what} changes the number of rows, and a lazy dataset has one row for each source row. Leave out lazy=True, "
        "or process dataset.to_iterable_dataset()."
    )


def run_lazy(recipes: Mapping[str | None, Recipe]) -> dict[str | None, LazyDataset]:
    probes = probe_splits(recipes)
    targets = common_targets(recipes, [probe.target.layout for probe in probes.values()])
    if any(probe.made != probe.rows for probe in probes.values()) or any(
        ORIGINS in t.features for t in targets.values()
    ):
        raise _changes_rows("This call")
    results = {}
    for split, recipe in recipes.items():
        features, rows = targets[split].features, len(recipe.source)
        batch_size = probes[split].batch_size if split in probes else recipe.batch_size
        maker = _Maker(arrow_rows(recipe.source), recipe.step.private(), targets[split], batch_size)
        info = recipe.source.info.copy()
        info.features = features.copy()
        nulls = pa.Table.from_arrays(
            [pa.nulls(rows, field.type) for field in targets[split].schema], schema=targets[split].schema
        )
        mapping = pa.table({"indices": np.arange(rows, dtype=np.uint64)})
        fingerprint = digest(["lazy", host.fingerprint(recipe.source), features.to_dict()])
        lazy = LazyDataset.wrap(Dataset(nulls, info, recipe.source.split, mapping, fingerprint), features, type="torch")
        lazy._maker, lazy._names = maker, {name: name for name in features}
        results[split] = lazy
    return results
