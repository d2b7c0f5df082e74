"""The private and undocumented names of `datasets.Dataset` that we use. A test pins each one."""

import copy
import re
from collections.abc import Callable, Mapping
from itertools import chain
from typing import IO, Any, TypeVar

import multiprocess
import numpy as np
import pyarrow as pa
from datasets import Dataset, DownloadConfig, Features, IterableDataset, config
from datasets.features.features import FeatureType as Feature
from datasets.formatting import Formatter, get_format_type_from_alias, get_formatter
from datasets.formatting.formatting import LazyDict
from datasets.info import SupervisedKeysData
from datasets.table import ConcatenationTable, InMemoryTable, Table
from datasets.utils import tqdm as progress_bar
from datasets.utils.file_utils import xopen

__all__ = ["Feature", "Table", "progress_bar"]

D = TypeVar("D", bound=Dataset)

_TARGET_INPUT = "input_ids"


def format_name(type: str | None) -> str | None:
    """The full name of a format: "torch" for "pt", and so on."""
    return get_format_type_from_alias(type)


def formatter(type: str | None, features: Features, kwargs: Mapping[str, object]) -> Formatter:
    return get_formatter(type, features=features, **kwargs)


def format_columns(dataset: Dataset) -> list[str] | None:
    """The columns that the format was limited to. `Dataset.format` cannot tell "all" from a list of all."""
    return dataset._format_columns


def fingerprint(dataset: Dataset) -> str:
    return dataset._fingerprint


def indices(dataset: Dataset) -> np.ndarray | None:
    """For a shuffled or selected dataset, each row's index in the underlying table. None for other datasets."""
    return None if dataset._indices is None else dataset._indices.column(0).to_numpy().astype(np.int64)


def as_class(dataset: Dataset, cls: type[D], **settings: Any) -> D:
    """A shallow copy of `dataset` as an instance of `cls`, sharing its data and fingerprint.

    `settings` may override the `type` and the `columns` of its format.
    """
    copied = object.__new__(cls)
    shallow = copy.copy(dataset)
    copied.__setstate__(shallow.__dict__)
    if "type" in settings:
        copied._format_type = settings["type"]
        copied._format_kwargs = {}
    if "columns" in settings:
        copied._format_columns = settings["columns"]
    return copied


def relabel(dataset: Dataset, features: Features, fingerprint: str) -> Dataset:
    """The same rows, unformatted, under features with the same physical layout. Nothing is copied."""
    info = dataset.info.copy()
    info.features = features
    table = dataset.data.cast(features.arrow_schema)
    return Dataset(table, info=info, split=dataset.split, indices_table=dataset._indices, fingerprint=fingerprint)


def no_rows(schema: pa.Schema) -> pa.Table:
    """An empty table. `Schema.empty_table` fails on a list of one of datasets' extension types."""
    return pa.Table.from_arrays([pa.nulls(0, field.type) for field in schema], schema=schema)


def blocks(dataset: Dataset) -> list[Table]:
    """The blocks that make up a dataset's table.

    A block that is mapped from a file has a `path`, and its `replays` list the operations applied to it since.
    """
    data = dataset.data
    return list(chain.from_iterable(data.blocks)) if isinstance(data, ConcatenationTable) else [data]


def rebuilt(dataset: Dataset, make: Callable[[Table], pa.Table]) -> pa.Table:
    """A dataset's table with `make(block)` in place of each block."""
    data = dataset.data
    if not isinstance(data, ConcatenationTable):
        return make(data)
    return ConcatenationTable.from_blocks([[InMemoryTable(make(block)) for block in row] for row in data.blocks]).table


def is_map_worker() -> bool:
    """Whether this process was started by `multiprocess`, which `Dataset.map` uses for `num_proc`."""
    return multiprocess.parent_process() is not None


def table_behind(batch: object) -> pa.Table | None:
    """The rows that `Dataset.map` handed to a function, if they have not been converted to Python objects."""
    if isinstance(batch, LazyDict):
        return batch.pa_table
    return batch if isinstance(batch, pa.Table) else None


def hub_tokens(source: object) -> dict[str, str | bool | None]:
    """For a stream, the token of each repository on the Hub that it was loaded from."""
    return dict(getattr(source, "_token_per_repo_id", {}))


def open_remote(path: str, storage_options: Mapping[str, Any], tokens: Mapping[str, str | bool | None]) -> IO[bytes]:
    """A path or URL of any kind that datasets opens. A token goes only to its own repository."""
    place = re.match(rf"(hf://|{re.escape(config.HF_ENDPOINT)}/)datasets/([^/@]+/[^/@]+)", path.rpartition("::")[2])
    token = tokens.get(place[2]) if place else None
    return xopen(
        path, "rb", download_config=DownloadConfig(token=token, storage_options=copy.deepcopy(dict(storage_options)))
    )


def note_target_column(dataset: Dataset | IterableDataset, column: str | None) -> None:
    """Record that a column holds the tokens of a target text.

    This goes into the dataset's info and not its features, which must stay equal for datasets to be concatenated.
    """
    dataset._info = copy.copy(dataset.info)  # It may be the source's too.
    dataset.info.supervised_keys = None if column is None else SupervisedKeysData(_TARGET_INPUT, column)


def target_column(dataset: Dataset | IterableDataset) -> str | None:
    keys = dataset.info.supervised_keys
    return keys.output if keys is not None and keys.input == _TARGET_INPUT else None
