"""A lazy run: rows are processed on every read, and nothing is stored."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NoReturn

import numpy as np
import pyarrow as pa
from datasets import Dataset, DatasetDict, Features

from procfeatures.columns.arrays import convert
from procfeatures.columns.roles import ORIGINS
from procfeatures.columns.shapes import loosen
from procfeatures.compat import hf_dataset
from procfeatures.compat.global_state import one_torch_thread
from procfeatures.compat.hf_dataset import no_rows
from procfeatures.compat.hf_stream import Row
from procfeatures.errors import ProcFeaturesError
from procfeatures.hashing.objects import digest
from procfeatures.planning.splits import plan_splits, planned
from procfeatures.read.base import Format, Reader, RowKey, positions_of
from procfeatures.read.dataset import ProcessedDataset
from procfeatures.read.table import TableReader
from procfeatures.runs.lazy_rows import DirectRows, for_this_thread
from procfeatures.sources import Split, arrow_rows
from procfeatures.transform.pipeline import Pipeline, unplanned

# The members of `Dataset` that read no values from its table. A lazy dataset refuses all others, including any that a
# later release of datasets adds.
ALLOWED = frozenset(
    {
        *("select", "shuffle", "shard", "skip", "take", "train_test_split"),
        *("select_columns", "remove_columns", "rename_column", "rename_columns"),
        *("format", "formatted_as", "set_format", "with_format", "set_transform", "with_transform"),
        *("features", "column_names", "num_columns", "num_rows", "shape", "cache_files", "cleanup_cache_files"),
        *("info", "split", "builder_name", "config_name", "version", "description", "citation", "homepage", "license"),
        *("dataset_size", "download_size", "download_checksums", "size_in_bytes", "supervised_keys"),
        # These read rows by indexing, which processes them.
        *("iter", "__iter__", "__len__", "__getitem__", "__getitems__"),
        *("add_faiss_index", "add_faiss_index_from_external_arrays", "load_faiss_index", "save_faiss_index"),
        *("list_indexes", "is_index_initialized", "get_index", "drop_index"),
        *("search", "search_batch", "get_nearest_examples", "get_nearest_examples_batch"),
        *("__setstate__", "__enter__", "__exit__", "__del__"),
    }
)
_ROWS_TO_SCAN = 64


def run_lazy(pipelines: Mapping[Split, Pipeline]) -> dict[Split, "LazyDataset"]:
    pipelines = {split: replace(pipeline, can_skip=False) for split, pipeline in pipelines.items()}
    for pipeline in pipelines.values():
        tables = arrow_rows(pipeline.source).iter(_ROWS_TO_SCAN)
        if (row := pipeline.transform.first_split_row(tables)) is not None:
            raise ProcFeaturesError(
                f"{pipeline.where([row])} becomes several rows, because the chat template rewrites earlier answers, "
                "and a lazy dataset has one row for each source row. Leave out lazy=True and augment=, process "
                'dataset.to_iterable_dataset(), or learn only the last answer with labels="completion".'
            )
    plans = plan_splits(pipelines)
    pipelines = planned(pipelines, plans)
    if any(plan.made != plan.rows for plan in plans.values()):
        raise _changes_rows("This call")
    if any(ORIGINS in pipeline.schema.features for pipeline in pipelines.values()):
        raise _changes_rows("This call")
    return {split: LazyDataset.of(pipeline) for split, pipeline in pipelines.items()}


class LazyDataset(ProcessedDataset):
    """A dataset whose table holds only nulls. Its row mapping says which source row to process for each read.

    It therefore has the processed columns and features, which `Trainer` looks at, and the methods of `Dataset` that
    select rows or columns work on it unchanged.
    """

    is_lazy = True
    INHERITED = (*ProcessedDataset.INHERITED, "_pipeline", "_names")
    _pipeline: Pipeline
    #: For each column, its name in the pipeline's output.
    _names: Mapping[str, str]

    @classmethod
    def of(cls, pipeline: Pipeline) -> "LazyDataset":
        source = arrow_rows(pipeline.source)
        schema = pipeline.schema
        info = source.info.copy()
        info.features = schema.features.copy()
        nulls = pa.Table.from_arrays([pa.nulls(len(source), field.type) for field in schema.arrow], schema=schema.arrow)
        mapping = pa.table({"indices": np.arange(len(source), dtype=np.uint64)})
        fingerprint = digest(["lazy", hf_dataset.fingerprint(source), schema.features.to_dict()])
        lazy = cls.wrap(Dataset(nulls, info, source.split, mapping, fingerprint), schema.features, type="torch")
        lazy._pipeline = replace(pipeline, source=source)
        lazy._names = {n: n for n in schema.features}
        return lazy

    def __getattribute__(self, name: str) -> Any:
        # `__del__` reads private names, and may run at exit, when this module's globals are gone.
        is_private = name.startswith("_") and not name.startswith("__")
        if is_private or name in ALLOWED or not _is_public_in_datasets(name):
            return super().__getattribute__(name)
        if callable(getattr(Dataset, name)):
            return partial(_refuse, name)
        _refuse(name)

    @property
    def format(self) -> dict[str, object]:
        return _Uncomparable(super().format)

    def reader_in(self, form: Format) -> Reader:
        names = {name: self._names[name] for name in self.column_names}
        indices = hf_dataset.indices(self)
        order = np.arange(0) if indices is None else indices
        return _LazyReader(self._pipeline, names, self.features, replace(form, copy=True), order)

    def set_format(self, type: str | None = None, *args: Any, **kwargs: Any) -> None:
        if hf_dataset.format_name(type) not in ("torch", "numpy", "custom"):
            raise ProcFeaturesError(f'A lazy dataset reads as "torch" or "numpy", not as {type!r}.')
        super().set_format(type, *args, **kwargs)

    def rename_column(
        self, original_column_name: str, new_column_name: str, new_fingerprint: str | None = None
    ) -> "LazyDataset":
        return self.rename_columns({original_column_name: new_column_name}, new_fingerprint)

    def rename_columns(self, column_mapping: dict[str, str], new_fingerprint: str | None = None) -> "LazyDataset":
        result = super().rename_columns(column_mapping, new_fingerprint=new_fingerprint)
        result._names = {column_mapping.get(name, name): self._names[name] for name in self.column_names}
        return result

    def train_test_split(self, *args: object, stratify_by_column: str | None = None, **kwargs: object) -> DatasetDict:
        if self._pipeline.transform.inputs.reading.for_augment:
            raise ProcFeaturesError(
                "train_test_split would augment the test rows too. Split the source first: map_with_processor then "
                'augments only "train".'
            )
        if stratify_by_column is not None:
            _refuse("train_test_split with stratify_by_column")
        return super().train_test_split(*args, **kwargs)


@dataclass(frozen=True)
class _LazyReader:
    """`names` maps the dataset's columns to the pipeline's, and `order` its rows to the source's."""

    pipeline: Pipeline
    names: Mapping[str, str]
    features: Features
    form: Format
    order: np.ndarray

    def only(self, name: str) -> "_LazyReader":
        return replace(self, names={name: self.names[name]}, form=replace(self.form, output_all_columns=True))

    def row(self, index: int) -> Row:
        if not 0 <= index < len(self.order):
            return self.read(index)
        return self._rows([index])[0]

    def rows(self, keys: Iterable[int]) -> list[Row]:
        size = len(self.order)
        if isinstance(keys, list) and all(type(key) is int and 0 <= key < size for key in keys):
            return self._rows(keys)  # This is what a `DataLoader` passes.
        return self._rows(np.atleast_1d(positions_of(keys, size)).tolist())

    def _rows(self, positions: list[int]) -> list[Row]:
        rows = []
        if self._direct is not None:
            sources = list(map(self.order.item, positions))
            with one_torch_thread():
                outputs = self._direct.outputs(sources)
            for row, source in zip(outputs, sources, strict=False):
                row.update(self._direct.kept.row(source))
                rows.append({name: row[made] for name, made in self.names.items()})
        rest = positions[len(rows) :]
        return [*rows, *self._made(np.array(rest)).rows(range(len(rest)))] if rest else rows

    @cached_property
    def _direct(self) -> DirectRows | None:
        planned = self.pipeline.schema.features
        needs_processing = not self.pipeline.schema.outputs.keys().isdisjoint(self.names.values())
        is_as_planned = all(self.features[name] == planned[made] for name, made in self.names.items())
        return DirectRows(self.pipeline) if self.form == Format() and needs_processing and is_as_planned else None

    def read(self, key: RowKey) -> Row:
        positions = positions_of(key, len(self.order))
        return self.row(positions) if isinstance(positions, int) else self._made(positions).read(slice(None))

    @cached_property
    def _arrow(self) -> pa.Schema:
        """The Arrow schema of processed rows. It uses nested lists: nothing is stored, so shapes are free to vary."""
        return loosen(self.pipeline.schema.features).arrow_schema

    def _made(self, positions: np.ndarray) -> TableReader:
        names = {name: made for name, made in self.names.items() if self.form.includes(name)}
        types = [self._arrow.field(made).type for made in names.values()]
        parts = []
        for table in self._tables(self.order[positions], names.values()):
            arrays = [convert(table[made], kind, made) for made, kind in zip(names.values(), types, strict=True)]
            parts.append(pa.table(arrays, list(names)))
        whole = pa.concat_tables(parts) if parts else no_rows(pa.schema(zip(names, types, strict=True)))
        return TableReader(whole, self.features, self.form)

    def _tables(self, positions: np.ndarray, wanted: Iterable[str]) -> Iterator[pa.Table]:
        pipeline = for_this_thread(self.pipeline)
        schema = pipeline.schema
        table = pipeline.source[positions.tolist()]
        if pipeline.transform.vectorised or not pipeline.transform.row_wise:
            table = table.combine_chunks()  # Each row comes as a chunk, and each chunk would need a viewer.
        if schema.outputs.keys().isdisjoint(wanted):
            yield table
            return
        done = 0
        for chunk in pipeline.run_all(table, positions, schema, pipeline.batch_size):
            where = pipeline.where(positions[done : done + chunk.consumed])
            if chunk.table is None or len(chunk.table) != chunk.consumed:
                raise _changes_rows(f"{where}: the call")
            if chunk.schema is not schema and loosen(chunk.schema.features) != loosen(schema.features):
                raise ProcFeaturesError(f"{where}: {unplanned(schema, chunk.schema, chunk.schema.outputs)}.")
            done += chunk.consumed
            yield chunk.table


class _Uncomparable(dict[str, object]):
    """A format that raises when it is compared, to stop `concatenate_datasets` from joining the tables of nulls.

    Comparing formats is the only thing that `concatenate_datasets` does with a dataset before it joins them.
    """

    def __ne__(self, other: object) -> bool:
        raise ProcFeaturesError("A lazy dataset cannot be concatenated or interleaved. Do that to the sources.")


class _NotStored(ProcFeaturesError, AttributeError):
    """A lazy dataset was asked for stored values.

    This is also an `AttributeError`, so that `hasattr`, debuggers and `inspect` pass over a refused property.
    """


def _is_public_in_datasets(name: str) -> bool:
    """Whether `Dataset` has a public member of this name.

    Special methods count, because other libraries read values through methods such as `__arrow_c_stream__`.
    """
    if name.startswith("__"):
        return callable(getattr(Dataset, name, None)) and not hasattr(object, name)
    return not name.startswith("_") and hasattr(Dataset, name)


def _refuse(name: str, /, *args: object, **kwargs: object) -> NoReturn:
    raise _NotStored(
        f"A lazy dataset stores no values, which {name} needs. Do it to the source before map_with_processor, or "
        "leave out lazy=True and augment=."
    )


def _changes_rows(what: str) -> ProcFeaturesError:
    return ProcFeaturesError(
        f"{what} changes the number of rows, and a lazy dataset has one row for each source row. Leave out lazy=True, "
        "or process dataset.to_iterable_dataset()."
    )
