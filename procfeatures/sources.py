"""Uniform access to the user's data: any dataset as splits, and any split as Arrow tables of its features."""

import io
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, NoReturn, TypeAlias

import numpy as np
import PIL.Image
import pyarrow as pa
from datasets import Audio, Dataset, DatasetDict, Features, Image, IterableDataset, IterableDatasetDict, List, Video

from procfeatures.columns.arrays import convert, list_lengths
from procfeatures.compat import hf_dataset, hf_stream
from procfeatures.compat.hf_dataset import Feature
from procfeatures.compat.hf_stream import TableFunction
from procfeatures.errors import ProcFeaturesError, cause
from procfeatures.stream_restarts import check_after_pass, check_starts_over

#: One split.
Source: TypeAlias = Dataset | IterableDataset
#: Anything that users pass as `dataset`.
Data: TypeAlias = Source | DatasetDict | IterableDatasetDict
#: The name of a split. None for a dataset that was not passed in a dict.
Split = str | None

_ROWS_TO_INFER_FROM = 256
_SAMPLED_ROWS = 64
_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA")


def splits_of(dataset: Data) -> dict[Split, Source]:
    """The splits of a dict of datasets, or a single dataset under the name None."""
    splits: dict = dict(dataset) if isinstance(dataset, (DatasetDict, IterableDatasetDict)) else {None: dataset}
    if not splits or not any(all(isinstance(d, kind) for d in splits.values()) for kind in (Dataset, IterableDataset)):
        raise ProcFeaturesError(
            "Expected a Dataset, an IterableDataset, or a DatasetDict or IterableDatasetDict of one or more of them; "
            f"found {type(dataset).__name__}. Make one with datasets.load_dataset or Dataset.from_dict."
        )
    return splits


def like(dataset: Any, splits: Mapping[Split, Source]) -> Any:
    """The inverse of `splits_of`."""
    return splits[None] if None in splits else type(dataset)(splits)


def arrow_rows(dataset: Source) -> Dataset:
    """The same rows of a dataset that is not a stream, read as Arrow tables."""
    assert isinstance(dataset, Dataset)
    return hf_dataset.as_class(dataset, Dataset, type="arrow", columns=None)


def spread(count: int, wanted: int) -> np.ndarray:
    """Up to `wanted` of the numbers below `count`: the first, the last, and one from each stretch between them.

    Each is at a pseudo-random place in its stretch, so that a periodic pattern in the data cannot hide a kind of row.
    """
    edges = np.linspace(0, count, min(wanted, count) + 1).astype(int)
    chosen = np.random.default_rng(0).integers(edges[:-1], edges[1:])
    chosen[-1:] = count - 1
    chosen[:1] = 0
    return chosen


def lengths_of(dataset: Dataset, column: str) -> np.ndarray:
    """The length of every row of a column of lists."""
    lengths = list_lengths(dataset.data.column(column))
    indices = hf_dataset.indices(dataset)
    return lengths if indices is None else lengths[indices]


def take_rows(batches: Sequence[pa.RecordBatch], indices: np.ndarray) -> pa.Table:
    """Some rows of a table. Arrow's own `take` would first join all of its batches in memory."""
    order = np.argsort(indices, kind="stable")
    ascending = indices[order]
    edges = np.cumsum([0, *map(len, batches)])
    cuts = np.searchsorted(ascending, edges)
    used = np.flatnonzero(np.diff(cuts)).tolist()
    taken = [batches[at].take(ascending[cuts[at] : cuts[at + 1]] - edges[at]) for at in used]
    return pa.Table.from_batches(taken, batches[0].schema).take(np.argsort(order))


def features_of(source: Source) -> Features:
    """A split's features. For a stream that declares none, they are inferred from its first rows."""
    if isinstance(source, Dataset) or source.features is not None:
        return source.features
    check_starts_over(source)
    first = next(hf_stream.tables_in(source, _ROWS_TO_INFER_FROM, partial(encode_rows, None)), None)
    return Features() if first is None else Features.from_arrow_schema(first.schema)


def tables_in(stream: IterableDataset, features: Features, batch_size: int) -> Iterator[tuple[pa.Table, int]]:
    """Each batch of a stream that has `features`, and the position of its first row."""
    check_starts_over(stream)
    position = 0
    for table in hf_stream.tables_in(stream, batch_size, partial(encode_rows, stream.features)):
        yield _conform(features, stream.features is not None, table, position), position
        position += len(table)


def sampled_table(source: Source, features: Features) -> pa.Table:
    """A few rows, from across a dataset or from the start of a stream."""
    empty = hf_dataset.no_rows(features.arrow_schema)
    if isinstance(source, IterableDataset):
        return next(tables_in(source, features, _SAMPLED_ROWS), (empty,))[0]
    return arrow_rows(source)[spread(len(source), _SAMPLED_ROWS).tolist()] if len(source) else empty


class RowSample:
    """Gives some columns of the rows of `sampled_table`, undecoded. The rows are read once, when first needed."""

    def __init__(self, source: Source, features: Features) -> None:
        self._source = source
        self._features = features

    @cached_property
    def table(self) -> pa.Table:
        return sampled_table(self._source, self._features)

    def __call__(self, columns: list[str]) -> list[dict[str, Any]]:
        return self.table.select(columns).to_pylist()


def map_stream(
    stream: IterableDataset,
    given: Features,
    batch_size: int,
    made: Features,
    start: Callable[[], TableFunction],
    are_enough: Callable[[list[pa.Table]], bool] | None = None,
    prepare: Callable[[], None] | None = None,
) -> IterableDataset:
    """A stream in Arrow format. Each pass calls `start()` for a function from tables of `given` to tables of `made`.

    With `are_enough`, batches are collected until that returns True, and the function gets them as one table.
    `prepare` is as in `hf_stream.Hooks`.
    """
    begin = partial(_begin, partial(_conform, given, stream.features is not None), start)
    hooks = hf_stream.Hooks(begin, check_after_pass, _refuse_split, are_enough, prepare)
    return hf_stream.map_tables(stream, batch_size, partial(encode_rows, stream.features), made, hooks)


def _refuse_split() -> NoReturn:
    raise ProcFeaturesError(
        "Ranks that split a stream must all see it in the same order, and this one is shuffled or interleaved without "
        "a seed, so some rows would be repeated and others lost. Give every rank the same seed, as in "
        "shuffle(seed=42), even if the shuffle comes after split_dataset_by_node."
    )


def _begin(conform: TableFunction, start: Callable[[], TableFunction]) -> TableFunction:
    function = start()
    return lambda table, position: function(conform(table, position), position)


def _conform(features: Features, declared: bool, table: pa.Table, position: int) -> pa.Table:
    """Convert a stream's table to `features`.

    Features that the user declared are applied as a cast. Inferred ones are only a guess, so the rows must fit them.
    """
    if table.schema.equals(pa.schema(features.type)):
        return table
    if declared:
        return hf_stream.cast_table(table, features)
    try:
        rows = convert(table.to_struct_array(), features.type, "row")
    except (ProcFeaturesError, pa.ArrowException, TypeError, AttributeError) as error:
        raise ProcFeaturesError(
            f"Rows {position} to {position + len(table) - 1} of the stream do not fit {dict(features)}, which its "
            f"first rows had. Pass features= where the stream is made or mapped. ({cause(error).partition('. ')[0]})"
        ) from error
    return pa.Table.from_struct_array(rows)


class _Unhashed(Dataset):
    """`from_dict` would hash its result with dill, which swaps `sys.stdout` in a way that is not safe in threads."""

    def __init__(self, table: pa.Table, **options: Any) -> None:
        super().__init__(table, **options, fingerprint="rows")


def encode_rows(features: Features | None, rows: list[Mapping[str, object]]) -> pa.Table:
    """Python rows as a table. Without `features`, each column has the type that its values have."""
    arrays = []
    found = Features()
    names = features or dict.fromkeys(name for row in rows for name in row)
    for name in names:
        values = [row.get(name) for row in rows]
        feature = features[name] if features else next(filter(None, map(_media_feature, values)), None)
        column = _Unhashed.from_dict({name: _undecoded(values)}, None if feature is None else Features({name: feature}))
        arrays.append(column.data.column(0))
        found[name] = column.features[name]
    return pa.Table.from_arrays(arrays, schema=found.arrow_schema)


def _media_feature(value: object) -> Feature | None:
    if isinstance(value, list):
        item = _media_feature(value[0]) if value else None
        return None if item is None else List(item)
    if isinstance(value, PIL.Image.Image):
        return Image()
    return {"AudioDecoder": Audio(), "VideoDecoder": Video()}.get(type(value).__name__)


def _undecoded(value: object) -> Any:
    """Turn decoded media back into lossless files. datasets would save an image in its old format, even JPEG."""
    if isinstance(value, dict):
        return {name: _undecoded(item) for name, item in value.items()}
    if isinstance(value, list) and not (value and isinstance(value[0], (int, float))):
        return [_undecoded(item) for item in value]
    if not isinstance(value, PIL.Image.Image):
        return hf_stream.file_behind(value) or value
    file = io.BytesIO()
    value.save(file, "PNG" if value.mode in _PNG_MODES else "TIFF", compress_level=0, exif=value.getexif())
    return {"bytes": file.getvalue(), "path": None}
