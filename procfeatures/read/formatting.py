"""`with_format`: our reads for any dataset."""

from collections.abc import Mapping
from typing import Any

from datasets import Dataset, DatasetDict, Features, IterableDataset, IterableDatasetDict

from procfeatures.columns.compact import expanded, is_compact
from procfeatures.columns.marks import check_paths, leaves, mark_features, parse_dtypes
from procfeatures.compat import host
from procfeatures.errors import ProcFeaturesError
from procfeatures.read.dataset import TENSOR_FORMATS, ProcessedDataset
from procfeatures.read.reader import Format
from procfeatures.read.stream import format_stream
from procfeatures.sources import features_of


def with_format(dataset: Any, type: str = "torch", *, casts: Mapping[str, Any] | None = None, copy: bool = True) -> Any:
    """Read any dataset quickly and in its stored dtypes, with token ids and targets as int64 and audio as float32.

    Args:
        dataset: A `Dataset`, `DatasetDict`, `IterableDataset` or `IterableDatasetDict`. The same kind comes back.
        type: "torch" or "numpy".
        casts: The dtype to read a column in. None as a value removes a cast.
        copy: False gives read-only views of the stored data, for NumPy only.
    """
    name = host.format_name(type)
    if name not in TENSOR_FORMATS:
        raise ProcFeaturesError(f'type must be "torch" or "numpy", not {type!r}. For others, use dataset.with_format.')
    if not copy and name == "torch":
        raise ProcFeaturesError(
            'copy=False needs type="numpy": torch has no read-only tensors, and writing into a view of a mapped file '
            "would crash the process."
        )
    splits, parsed = splits_of(dataset), parse_dtypes("casts", casts)
    features = {split: features_of(data) for split, data in splits.items()}
    check_paths("casts", parsed, [*{path: 0 for each in features.values() for path, _ in leaves(expanded(each))}])
    form = Format(str(name), copy=copy)
    return like(
        dataset, {split: _format(data, _marked(features[split], parsed), form) for split, data in splits.items()}
    )


def splits_of(dataset: Any) -> dict[str | None, Any]:
    """The splits of a dict of datasets, or a single dataset under the name None."""
    splits = dict(dataset) if isinstance(dataset, (DatasetDict, IterableDatasetDict)) else {None: dataset}
    if not splits or not any(all(isinstance(d, kind) for d in splits.values()) for kind in (Dataset, IterableDataset)):
        raise ProcFeaturesError(
            "Expected a Dataset, an IterableDataset, or a DatasetDict or IterableDatasetDict of one or more of them; "
            f"found {type(dataset).__name__}. Make one with datasets.load_dataset or Dataset.from_dict."
        )
    return splits


def like(dataset: Any, splits: Mapping[str | None, Any]) -> Any:
    """The inverse of `splits_of`."""
    return splits[None] if None in splits else type(dataset)(splits)


def _marked(features: Features, casts: Mapping[str, str | None]) -> Features:
    tables = {f"{name}.table": dtype for name, dtype in casts.items() if is_compact(features.get(name))}
    return mark_features(features, {**casts, **tables})


def _format(dataset: Dataset | IterableDataset, features: Features, form: Format) -> Any:
    if isinstance(dataset, IterableDataset):
        return format_stream(dataset, features, form)
    return ProcessedDataset.wrap(dataset, features, dataset, copy=form.copy, type=form.type)
