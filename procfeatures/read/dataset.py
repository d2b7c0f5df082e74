"""The `Dataset` subclass that reads quickly in the right dtypes, and whose methods return the same subclass."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, wraps
from typing import Any, TypeVar

import numpy as np
from datasets import Column, Dataset, DatasetDict, Features, IterableDataset, concatenate_datasets

from procfeatures.columns.compact import is_compact
from procfeatures.columns.dtypes import FLOATS, INTEGERS
from procfeatures.columns.features import leaves
from procfeatures.columns.read_dtypes import read_dtype, with_read_dtypes_if_changed
from procfeatures.compat import hf_dataset
from procfeatures.compat.hf_dataset import Feature
from procfeatures.compat.hf_stream import Row
from procfeatures.errors import ProcFeaturesError
from procfeatures.hashing.objects import digest
from procfeatures.read import map_filter, trl
from procfeatures.read.base import Format, Reader, RowKey
from procfeatures.read.collator_guard import GUARD_KEY, Guard, check_collator, has_tokens_and_media
from procfeatures.read.copy_on_write import private_table
from procfeatures.read.iterable_dataset import format_stream
from procfeatures.read.table import TableReader
from procfeatures.read.with_transform import TransformedReader, TypedTransform

TENSOR_FORMATS = ("torch", "numpy")

P = TypeVar("P", bound="ProcessedDataset")
Columns = str | Sequence[str] | None

_MAP_BATCH_BYTES = 16 << 20

# The methods of `Dataset` that return a dataset, and only need to be run unformatted and have their result wrapped.
WRAPPED_METHODS = (
    *("select", "shuffle", "sort", "shard", "skip", "take", "repeat", "train_test_split", "batch"),
    *("add_column", "remove_columns", "select_columns", "rename_column", "rename_columns"),
    *("class_encode_column", "align_labels_with_mapping"),
)


class ProcessedDataset(Dataset):
    """A `Dataset` whose torch and NumPy formats keep stored dtypes, unless a column has another read dtype."""

    #: (source row index, reason) for each row that `on_error="skip"` left out.
    skipped: Sequence[tuple[int, str]] = ()
    #: The format type for which `copy=False` was asked, if any. Reads in that format are views.
    _viewed_as: str | None = None

    # The attributes that a dataset derived from this one inherits.
    INHERITED: tuple[str, ...] = ("skipped", "_viewed_as", "holds_packs")
    #: Whether the rows are packs, which only a collator that keeps their documents apart may batch.
    holds_packs = False

    @classmethod
    def wrap(
        cls: type[P],
        dataset: Dataset,
        features: Features,
        parent: Dataset | None = None,
        copy: bool | None = None,
        **format: Any,
    ) -> P:
        """Wrap `dataset` with `features`, which may differ from its own in read dtypes and declared shapes."""
        if features != dataset.features:
            fingerprint = digest([hf_dataset.fingerprint(dataset), features.to_dict()])
            dataset = hf_dataset.relabel(hf_dataset.as_class(dataset, Dataset), features, fingerprint)
        result = hf_dataset.as_class(dataset, type(parent) if isinstance(parent, cls) else cls)
        if isinstance(parent, ProcessedDataset):
            result.__dict__.update({name: getattr(parent, name) for name in parent.INHERITED})
        if copy is not None:
            result._viewed_as = None if copy else format["type"]
        result.set_format(**format)
        return result

    @property
    def tensor_format(self) -> Format | None:
        """None unless the dataset reads as torch or NumPy."""
        format = self.format
        if format["type"] not in TENSOR_FORMATS:
            return None
        kwargs = {name: value for name, value in format["format_kwargs"].items() if (name, value) != ("dtype", None)}
        copy = format["type"] != self._viewed_as
        return Format(format["type"], hf_dataset.format_columns(self), format["output_all_columns"], kwargs, copy)

    @cached_property
    def reader(self) -> Reader | None:
        """The reader for the current format. None for a format that we leave to `Dataset`."""
        format = self.format
        typed = format["format_kwargs"].get("transform")
        if not isinstance(typed, TypedTransform):
            return None if (form := self.tensor_format) is None else self.reader_in(form)
        columns = hf_dataset.format_columns(self)
        others = []
        if format["output_all_columns"]:
            others = [name for name in self.column_names if name not in format["columns"]]
        others_reader = self.reader_in(Format(typed.type, others)) if others else None
        return TransformedReader(typed.transform, self.reader_in(Format(typed.type, columns)), others_reader)

    def reader_in(self, form: Format) -> Reader:
        table = private_table(self) if form.is_writable else self.data.table
        return TableReader(table, self.features, form, hf_dataset.indices(self))

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in self.__dict__.items() if name != "reader"}

    def __getitem__(self, key: RowKey | str) -> Any:
        if self.holds_packs:
            check_collator()  # torch's `ConcatDataset` fetches rows one by one.
        reader = self.reader
        if reader is None:
            return super().__getitem__(key)
        if type(key) is int:
            return reader.row(key)
        return _Column(self, key) if isinstance(key, str) else reader.read(key)

    def __getitems__(self, keys: list[int]) -> list[Row]:
        if self.holds_packs or has_tokens_and_media(self.info.features):
            check_collator()
        rows = super().__getitems__(keys) if self.reader is None else self.reader.rows(keys)
        return [{**row, GUARD_KEY: Guard()} for row in rows] if self.holds_packs else rows

    def __iter__(self) -> Iterator[Row]:
        return super().__iter__() if self.reader is None else map(self.reader.row, range(len(self)))

    def iter(self, batch_size: int, drop_last_batch: bool = False) -> Iterator[Row]:
        if self.reader is None:
            return super().iter(batch_size, drop_last_batch)
        stop = len(self) - len(self) % batch_size if drop_last_batch else len(self)
        return (self[start : start + batch_size] for start in range(0, stop, batch_size))

    def set_format(
        self,
        type: str | None = None,
        columns: list | None = None,
        output_all_columns: bool = False,
        **format_kwargs: Any,
    ) -> None:
        format_kwargs.update(format_kwargs.pop("format_kwargs", {}))
        if hf_dataset.format_name(type) in TENSOR_FORMATS and format_kwargs.get("dtype") is None:
            format_kwargs.pop("dtype", None)
            format_kwargs.update(_plain_dataset_settings(self.features))
        if type == "custom":
            format_kwargs["transform"] = self._typed(format_kwargs["transform"])
        super().set_format(type, columns, output_all_columns, **format_kwargs)
        self.__dict__.pop("reader", None)

    def _typed(self, transform: Callable) -> Callable:
        """Wrap a transform so that it gets what the dataset returned before it was set: tensors, arrays or lists."""
        current = self.format["format_kwargs"].get("transform")
        if isinstance(transform, TypedTransform):
            return replace(transform, features=self.features)
        kind = current.type if isinstance(current, TypedTransform) else self.format["type"]
        return TypedTransform(transform, self.features, kind) if kind in TENSOR_FORMATS else transform

    def map(self, function: Callable | None = None, *args: object, **kwargs: object) -> "ProcessedDataset":
        """As `Dataset.map`. The function sees read dtypes, and columns that it leaves alone stay as they are."""
        options = _bind(Dataset.map, function, *args, **kwargs)
        if self.holds_packs:
            trl.check_does_not_pack(function)
        if self.tensor_format and trl.wants_lists(function, self.column_names):
            return hf_dataset.as_class(self, Dataset, type=None).map(**options)
        if function is None or self.tensor_format is None or hasattr(function, "reads_arrow"):
            format = {"type": None} if self.tensor_format else {}
            result = hf_dataset.as_class(self, Dataset, **format).map(**options)
        else:
            result = self._run_adapted(Dataset.map, map_filter.Map, options, _listed(options["remove_columns"]))
        if function is None or options["features"] is not None:
            return self._adopt(result)
        return self._adopt(result, map_filter.with_actual_shapes(result, self.features))

    def filter(self, function: Callable | None = None, *args: object, **kwargs: object) -> "ProcessedDataset":
        """As `Dataset.filter`. The function sees read dtypes."""
        options = _bind(Dataset.filter, function, *args, **kwargs)
        if function is None or self.tensor_format is None:
            return self._adopt(hf_dataset.as_class(self, Dataset).filter(**options))
        return self._adopt(self._run_adapted(Dataset.filter, map_filter.Filter, options))

    def add_item(self, item: Row, new_fingerprint: str | None = None) -> "ProcessedDataset":
        """As `Dataset.add_item`. The item may hold tensors, such as a row of this dataset."""
        features = self.features
        values = {name: [value] for name, value in item.items()}
        for name in item:
            if name in features:
                array, feature = map_filter.encode(name, values[name], features[name])
                if feature == features[name]:
                    values[name] = array
        row = Dataset.from_dict(values)
        row = row.cast(Features({name: features.get(name, feature) for name, feature in row.features.items()}))
        result = concatenate_datasets([hf_dataset.as_class(self, Dataset, type=None), row], split=self.split)
        if new_fingerprint is not None:
            result = hf_dataset.relabel(result, result.features, new_fingerprint)
        return self._adopt(
            result, map_filter.with_actual_shapes(result, result.features), columns=hf_dataset.format_columns(self)
        )

    def cast(self, *args: object, **kwargs: object) -> "ProcessedDataset":
        """As `Dataset.cast`, with a default `batch_size` that suits the size of the rows.

        `Dataset.cast` converts a whole stored chunk for each slice of it in a batch, so large batches are costly.
        """
        if len(args) < 2:
            kwargs.setdefault("batch_size", self._rows_per_batch())
        return self._adopt(hf_dataset.as_class(self, Dataset, type=None).cast(*args, **kwargs))

    def cast_column(self, column: str, feature: Feature, new_fingerprint: str | None = None) -> "ProcessedDataset":
        """As `Dataset.cast_column`."""
        if not hasattr(feature, "decode_example"):
            return self.cast(Features({**self.features, column: feature}))
        return self._adopt(
            hf_dataset.as_class(self, Dataset, type=None).cast_column(column, feature, new_fingerprint=new_fingerprint)
        )

    def flatten_indices(self, *args: object, **kwargs: object) -> "ProcessedDataset":
        """As `Dataset.flatten_indices`."""
        options = _bind(Dataset.flatten_indices, *args, **kwargs)
        return self.map(batched=True, batch_size=self._rows_per_batch(), desc="Flattening the indices", **options)

    def flatten(self, *args: object, **kwargs: object) -> "ProcessedDataset":
        """As `Dataset.flatten`. A compact column is a struct only on disk, and stays in one piece."""
        plain = hf_dataset.as_class(self, Dataset, type=None)
        compact = [name for name, feature in self.features.items() if is_compact(feature)]
        if not compact:
            return self._adopt(plain.flatten(*args, **kwargs))
        parts = [plain.remove_columns(compact).flatten(*args, **kwargs), plain.select_columns(compact)]
        return self._adopt(concatenate_datasets(parts, axis=1), columns=hf_dataset.format_columns(self))

    def to_iterable_dataset(self, num_shards: int | None = 1) -> IterableDataset:
        """As `Dataset.to_iterable_dataset`. The stream reads the same dtypes."""
        form = self.tensor_format
        if form is None:
            return hf_dataset.as_class(self, Dataset).to_iterable_dataset(num_shards)
        if form.output_all_columns and form.columns is not None:
            raise ProcFeaturesError("A stream formats all of its columns. Set output_all_columns=False first.")
        plain = hf_dataset.as_class(self, Dataset, type=None, columns=None)
        plain = plain.select_columns(form.columns or self.column_names)
        return format_stream(
            plain.to_iterable_dataset(num_shards), plain.features, Format(form.type, kwargs=form.kwargs)
        )

    def _rows_per_batch(self) -> int:
        """A batch size that suits the rows. With large images, 1,000 rows would fill memory and overflow offsets."""
        row_bytes = self.data.nbytes // max(self.data.num_rows, 1)
        return int(np.clip(_MAP_BATCH_BYTES // max(row_bytes, 1), 1, 1000))

    def _run_adapted(
        self,
        method: Callable[..., Dataset],
        adapter: type[map_filter.Adapter],
        options: dict[str, Any],
        removed: Sequence[str] = (),
    ) -> Dataset:
        form = self.tensor_format
        inputs = options["input_columns"]
        assert form is not None
        batched = options["batched"]
        with_indices = options["with_indices"]
        with_rank = options["with_rank"]
        columns = None if inputs is None else _listed(inputs)
        function = adapter(options["function"], self.features, form, batched, with_indices, with_rank, columns, removed)
        if not batched:
            options["batch_size"] = self._rows_per_batch()
            options.pop("drop_last_batch", None)
        for name in _listed(inputs):
            Column(self, name)  # raises for a missing column
        options.update(function=function.runner(), batched=True, with_indices=True, with_rank=True, input_columns=None)
        return method(hf_dataset.as_class(self, Dataset, type="arrow"), **options)

    def _adopt(self, result: Dataset, features: Features | None = None, **format: object) -> "ProcessedDataset":
        """Wrap the result of a `Dataset` method in this class and format. New columns get their read dtypes."""
        columns = hf_dataset.format_columns(self)
        if columns:
            columns = hf_dataset.format_columns(result)
        features = with_read_dtypes_if_changed(result.features if features is None else features, self.features)
        return self.wrap(result, features, self, **{**self.format, "columns": columns, **format})


def _wrapped(name: str) -> Callable[..., Dataset | DatasetDict]:
    original = getattr(Dataset, name)

    @wraps(original)
    def method(self: ProcessedDataset, *args: object, **kwargs: object) -> Dataset | DatasetDict:
        result = original(hf_dataset.as_class(self, Dataset, type=None), *args, **kwargs)
        if isinstance(result, DatasetDict):
            return DatasetDict({name: self._adopt(split) for name, split in result.items()})
        if name == "remove_columns":
            trl.warn_of_lost_media(self.column_names, result.column_names)
        return self._adopt(result)

    return method


for _name in WRAPPED_METHODS:
    setattr(ProcessedDataset, _name, _wrapped(_name))


class _Column(Column):
    """The column that `dataset["name"]` returns. It reads through the dataset's `Reader`."""

    def __init__(self, source: ProcessedDataset, name: str) -> None:
        super().__init__(source, name)
        assert source.reader is not None
        self._reader = source.reader.only(name)

    def __getitem__(self, key: RowKey | str) -> Any:
        return super().__getitem__(key) if isinstance(key, str) else self._reader.read(key)[self.column_name]

    def __iter__(self) -> Iterator[object]:
        return (self._reader.row(row)[self.column_name] for row in range(len(self)))

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.source, self.column_name)


def _plain_dataset_settings(features: Features) -> dict[str, None]:
    """The format settings under which a plain `Dataset` comes closest to our dtypes, and loses no value.

    They matter where the result is a plain `Dataset` again: after `load_from_disk` and `concatenate_datasets`.
    """
    pairs = [(leaf.dtype, read_dtype(leaf)) for _, leaf in leaves(features)]
    # By default, datasets reads every integer as int64 and every float as float32. `dtype=None` turns that off.
    defaults = {**dict.fromkeys(INTEGERS, "int64"), **dict.fromkeys(FLOATS, "float32"), "bool": "bool"}
    misread = {stored for stored, read in pairs if read != defaults[stored]}
    is_read_as_stored = all(stored == read for stored, read in pairs)
    would_lose_values = "float64" in misread or "uint64" in misread
    if (is_read_as_stored and misread) or would_lose_values:
        return {"dtype": None}
    return {}


def _bind(method: Callable, *args: object, **kwargs: object) -> dict[str, Any]:
    bound = inspect.signature(method).bind(None, *args, **kwargs)
    bound.apply_defaults()
    return {name: value for name, value in bound.arguments.items() if name != "self"}


def _listed(columns: Columns) -> list[str]:
    if columns is None:
        return []
    return [columns] if isinstance(columns, str) else list(columns)
