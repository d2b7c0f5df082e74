"""The `Dataset` subclass that reads true dtypes quickly, and carries itself through the stock methods."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, wraps
from typing import Any

import numpy as np
from datasets import Column, Dataset, DatasetDict, Features, concatenate_datasets

from procfeatures.columns.compact import is_compact
from procfeatures.columns.dtypes import FLOATS, INTEGERS
from procfeatures.columns.marks import leaves, mark_changed, read_dtype
from procfeatures.compat import host
from procfeatures.errors import ProcFeaturesError
from procfeatures.hashing.digest import digest
from procfeatures.read import remap
from procfeatures.read.reader import Format, Reader
from procfeatures.read.stream import format_stream

TENSOR_FORMATS = ("torch", "numpy")

_MAP_BATCH_BYTES = 16 << 20

# The stock methods that return a dataset and need no more than to run on plain Python values.
CARRIED = (
    *("select", "shuffle", "sort", "shard", "skip", "take", "repeat", "train_test_split", "batch"),
    *("add_column", "remove_columns", "select_columns", "rename_column", "rename_columns"),
    *("cast", "cast_column", "class_encode_column", "align_labels_with_mapping"),
)


class ProcessedDataset(Dataset):
    """A `Dataset` whose torch and NumPy formats keep stored dtypes, except where a mark asks for another."""

    #: (source row index, reason) for each row that `on_error="skip"` left out.
    skipped: Sequence[tuple[int, str]] = ()
    _copy = True

    # What a dataset made from this one inherits.
    _INHERITED: tuple[str, ...] = ("skipped", "_copy")

    @classmethod
    def wrap(cls, dataset: Dataset, features: Features, parent: Any = None, copy: Any = None, **format: Any) -> Any:
        """`dataset` under `features`, which may differ from its own in marks and declared shapes."""
        if features != dataset.features:
            dataset = host.relabel(dataset, features, digest([host.fingerprint(dataset), features.to_dict()]))
        result = host.as_class(dataset, type(parent) if isinstance(parent, cls) else cls)
        result.__dict__.update({name: getattr(parent, name) for name in getattr(parent, "_INHERITED", ())})
        result._copy = result._copy if copy is None else copy
        result.set_format(**format)
        return result

    @property
    def _form(self) -> Format | None:
        format = self.format
        if format["type"] not in TENSOR_FORMATS:
            return None
        kwargs = {name: value for name, value in format["format_kwargs"].items() if (name, value) != ("dtype", None)}
        copy = self._copy or format["type"] == "torch"
        return Format(format["type"], host.format_columns(self), format["output_all_columns"], kwargs, copy)

    @cached_property
    def _reader(self) -> Any:
        form = self._form
        return form and Reader(self.data.table, self.features, form, host.indices(self))

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in self.__dict__.items() if name != "_reader"}

    def __getitem__(self, key: Any) -> Any:
        reader = self._reader
        if reader is None:
            return super().__getitem__(key)
        if type(key) is int:
            return reader.row(key)
        return _Column(self, key) if isinstance(key, str) else reader.read(key)

    def __getitems__(self, keys: list[int]) -> list[Any]:
        return super().__getitems__(keys) if self._reader is None else self._reader.rows(keys)

    def __iter__(self) -> Iterator[Any]:
        return super().__iter__() if self._reader is None else map(self._reader.row, range(len(self)))

    def iter(self, batch_size: int, drop_last_batch: bool = False) -> Iterator[Any]:
        if self._reader is None:
            return super().iter(batch_size, drop_last_batch)
        stop = len(self) - len(self) % batch_size if drop_last_batch else len(self)
        return (self[start : start + batch_size] for start in range(0, stop, batch_size))

    def set_format(
        self, type: str | None = None, columns: Any = None, output_all_columns: bool = False, **format_kwargs: Any
    ) -> None:
        format_kwargs.update(format_kwargs.pop("format_kwargs", {}))
        if host.format_name(type) in TENSOR_FORMATS and format_kwargs.get("dtype") is None:
            format_kwargs.pop("dtype", None)
            format_kwargs.update(_stock_settings(self.features))
        super().set_format(type, columns, output_all_columns, **format_kwargs)
        self.__dict__.pop("_reader", None)

    def map(self, function: Callable[..., Any] | None = None, *args: Any, **kwargs: Any) -> Any:
        """As `Dataset.map`. The function sees true dtypes, and columns that it leaves alone stay as they are."""
        options = _bind(Dataset.map, function, *args, **kwargs)
        if function is None or self._form is None or hasattr(function, "reads_arrow"):
            format = {"type": None} if self._form else {}
            result = host.as_class(self, Dataset, **format).map(**options)
        else:
            result = self._run_adapted(Dataset.map, remap.Map, options, _listed(options["remove_columns"]) or ())
        if function is None or options["features"] is not None:
            return self._adopt(result)
        return self._adopt(result, remap.tighten(result, self.features))

    def filter(self, function: Callable[..., Any] | None = None, *args: Any, **kwargs: Any) -> Any:
        """As `Dataset.filter`. The function sees true dtypes."""
        options = _bind(Dataset.filter, function, *args, **kwargs)
        if function is None or self._form is None:
            return self._adopt(host.as_class(self, Dataset).filter(**options))
        return self._adopt(self._run_adapted(Dataset.filter, remap.Filter, options))

    def add_item(self, item: dict[str, Any], new_fingerprint: str | None = None) -> Any:
        """As `Dataset.add_item`. The item may hold tensors, such as a row of this dataset."""
        features = self.features
        ours = {name: remap.encode(name, [item[name]], features[name]) for name in item if name in features}
        ours = {name: column for name, column in ours.items() if column[1] == features[name]}
        row = Dataset.from_dict(
            {**{name: [value] for name, value in item.items()}, **{n: c[0] for n, c in ours.items()}}
        )
        row = row.cast(Features({name: features.get(name, feature) for name, feature in row.features.items()}))
        result = concatenate_datasets([host.as_class(self, Dataset, type=None), row], split=self.split)
        result = host.relabel(result, result.features, new_fingerprint or host.fingerprint(result))
        return self._adopt(result, remap.tighten(result, result.features), columns=host.format_columns(self))

    def flatten_indices(self, *args: Any, **kwargs: Any) -> Any:
        """As `Dataset.flatten_indices`."""
        options = _bind(Dataset.flatten_indices, *args, **kwargs)
        return self.map(batched=True, batch_size=self._rows_per_batch(), desc="Flattening the indices", **options)

    def flatten(self, *args: Any, **kwargs: Any) -> Any:
        """As `Dataset.flatten`. A compact column is a struct only on disk, and stays in one piece."""
        plain = host.as_class(self, Dataset, type=None)
        compact = [name for name, feature in self.features.items() if is_compact(feature)]
        if not compact:
            return self._adopt(plain.flatten(*args, **kwargs))
        parts = [plain.remove_columns(compact).flatten(*args, **kwargs), plain.select_columns(compact)]
        return self._adopt(concatenate_datasets(parts, axis=1), columns=host.format_columns(self))

    def to_iterable_dataset(self, num_shards: int | None = 1) -> Any:
        """As `Dataset.to_iterable_dataset`. The stream reads the same dtypes."""
        form = self._form
        if form is None:
            return host.as_class(self, Dataset).to_iterable_dataset(num_shards)
        if form.output_all_columns and form.columns is not None:
            raise ProcFeaturesError("A stream formats all of its columns. Set output_all_columns=False first.")
        plain = host.as_class(self, Dataset, type=None, columns=None).select_columns(form.columns or self.column_names)
        return format_stream(
            plain.to_iterable_dataset(num_shards), plain.features, Format(form.type, kwargs=form.kwargs)
        )

    def _rows_per_batch(self) -> int:
        """Stock's 1,000 rows of large pictures would fill memory, and overflow Arrow's offsets."""
        row_bytes = self.data.nbytes // max(self.data.num_rows, 1)
        return int(np.clip(_MAP_BATCH_BYTES // max(row_bytes, 1), 1, 1000))

    def _run_adapted(self, method: Any, adapter: Any, options: dict[str, Any], *more: Any) -> Dataset:
        flags = [options[name] for name in ("batched", "with_indices", "with_rank")]
        function = adapter(
            options["function"], self.features, self._form, *flags, _listed(options["input_columns"]), *more
        )
        if not options["batched"]:
            options["batch_size"] = self._rows_per_batch()
            options.pop("drop_last_batch", None)
        for name in _listed(options["input_columns"]) or ():
            Column(self, name)  # raises for a missing column
        options.update(function=function.runner(), batched=True, with_indices=True, with_rank=True, input_columns=None)
        return method(host.as_class(self, Dataset, type="arrow"), **options)

    def _adopt(self, result: Any, features: Features | None = None, **format: Any) -> Any:
        """What a stock method returned, as this class and in this format. Columns that are new get their marks."""
        if isinstance(result, DatasetDict):
            return DatasetDict({name: self._adopt(split) for name, split in result.items()})
        format = {**self.format, "columns": host.format_columns(self) and host.format_columns(result), **format}
        return self.wrap(result, mark_changed(features or result.features, self.features), self, **format)


def _carried(name: str) -> Callable[..., Any]:
    stock = getattr(Dataset, name)

    @wraps(stock)
    def method(self: ProcessedDataset, *args: Any, **kwargs: Any) -> Any:
        return self._adopt(stock(host.as_class(self, Dataset, type=None), *args, **kwargs))

    return method


for _name in CARRIED:
    setattr(ProcessedDataset, _name, _carried(_name))


class _Column(Column):
    """`dataset["name"]`, on the fast path."""

    def __init__(self, source: ProcessedDataset, name: str) -> None:
        super().__init__(source, name)
        self._reader = source._reader.only(name)

    def __getitem__(self, key: Any) -> Any:
        return super().__getitem__(key) if isinstance(key, str) else self._reader.read(key)[self.column_name]

    def __iter__(self) -> Iterator[Any]:
        return (self._reader.row(row)[self.column_name] for row in range(len(self)))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.source, self.column_name)


def _stock_settings(features: Features) -> dict[str, Any]:
    """The format settings under which a plain `Dataset` comes closest to our dtypes, and loses no value.

    They matter where this class cannot follow: after `load_from_disk` and `concatenate_datasets`.
    """
    pairs = [(leaf.dtype, read_dtype(leaf)) for _, leaf in leaves(features)]
    legacy = {**dict.fromkeys(INTEGERS, "int64"), **dict.fromkeys(FLOATS, "float32"), "bool": "bool"}
    unlike_legacy = [stored for stored, read in pairs if read != legacy[stored]]
    as_stored = all(stored == read for stored, read in pairs)
    return {"dtype": None} if (as_stored and unlike_legacy) or {"float64", "uint64"} & {*unlike_legacy} else {}


def _bind(method: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
    bound = inspect.signature(method).bind(None, *args, **kwargs)
    bound.apply_defaults()
    return {name: value for name, value in bound.arguments.items() if name != "self"}


def _listed(columns: Any) -> Any:
    return [columns] if isinstance(columns, str) else columns
