"""Reading a source as Arrow tables of its features, whatever it yields itself."""

import io
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import PIL.Image
import pyarrow as pa
from datasets import Audio, Dataset, Features, Image, IterableDataset, List, Video

from procfeatures.columns.arrays import convert
from procfeatures.compat import host
from procfeatures.errors import ProcFeaturesError, cause

TableFunction = Callable[[pa.Table, int], pa.Table]

_ROWS_TO_INFER_FROM = 256
_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA")


def arrow_rows(dataset: Dataset) -> Dataset:
    """The same rows, read as Arrow tables."""
    return host.as_class(dataset, Dataset, type="arrow", columns=None)


def features_of(source: Dataset | IterableDataset) -> Features:
    """For a stream that declares no features, those of its first rows."""
    if source.features is not None:
        return source.features
    first = next(host.tables_in(source, _ROWS_TO_INFER_FROM, partial(encode_rows, None)), None)
    return Features() if first is None else Features.from_arrow_schema(first.schema)


def tables_in(stream: IterableDataset, features: Features, batch_size: int) -> Iterator[tuple[pa.Table, int]]:
    """Each batch of a stream that has `features`, and the position of its first row."""
    position = 0
    for table in host.tables_in(stream, batch_size, partial(encode_rows, stream.features)):
        yield _conform(features, stream.features is not None, table, position), position
        position += len(table)


def map_stream(
    stream: IterableDataset, given: Features, batch_size: int, made: Features, start: Callable[[], TableFunction]
) -> IterableDataset:
    """A stream in Arrow format. Each pass calls `start()` for a function from tables of `given` to tables of `made`."""
    begin = partial(_begin, partial(_conform, given, stream.features is not None), start)
    return host.map_tables(stream, batch_size, partial(encode_rows, stream.features), made, begin)


def _begin(conform: TableFunction, start: Callable[[], TableFunction]) -> TableFunction:
    function = start()
    return lambda table, position: function(conform(table, position), position)


def _conform(features: Features, declared: bool, table: pa.Table, position: int) -> pa.Table:
    """Features that the user declared are a cast that is still to be made. Inferred ones are a guess to be checked."""
    if table.schema.equals(pa.schema(features.type)):
        return table
    if declared:
        return host.cast_table(table, features)
    try:
        rows = convert(table.to_struct_array(), features.type, "row")
    except (ProcFeaturesError, pa.ArrowException, TypeError, AttributeError) as error:
        raise ProcFeaturesError(
            f"Rows {position} to {position + len(table) - 1} of the stream do not fit {dict(features)}, which its "
            f"first rows had. Pass features= where the stream is made or mapped. ({cause(error).partition('. ')[0]})"
        ) from error
    return pa.Table.from_struct_array(rows)


def encode_rows(features: Features | None, rows: list[Mapping[str, Any]]) -> pa.Table:
    """Python rows as a table. Without `features`, each column has the type that its values have."""
    arrays, found = [], Features()
    for name in features or dict.fromkeys(name for row in rows for name in row):
        values = [row.get(name) for row in rows]
        feature = features[name] if features else next(filter(None, map(_media_feature, values)), None)
        column = Dataset.from_dict({name: _undecoded(values)}, None if feature is None else Features({name: feature}))
        arrays.append(column.data.column(0))
        found[name] = column.features[name]
    return pa.Table.from_arrays(arrays, schema=found.arrow_schema)


def _media_feature(value: Any) -> Any:
    if isinstance(value, list):
        item = _media_feature(value[0]) if value else None
        return item and List(item)
    if isinstance(value, PIL.Image.Image):
        return Image()
    return {"AudioDecoder": Audio(), "VideoDecoder": Video()}.get(type(value).__name__)


def _undecoded(value: Any) -> Any:
    """Decoded media as files again. datasets would save a picture in the format that it came from, JPEG included."""
    if isinstance(value, dict):
        return {name: _undecoded(item) for name, item in value.items()}
    if isinstance(value, list) and not (value and isinstance(value[0], (int, float))):
        return [_undecoded(item) for item in value]
    if not isinstance(value, PIL.Image.Image):
        return host.file_behind(value) or value
    file = io.BytesIO()
    value.save(file, "PNG" if value.mode in _PNG_MODES else "TIFF", compress_level=0, exif=value.getexif())
    return {"bytes": file.getvalue(), "path": None}
