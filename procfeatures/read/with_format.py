"""`with_format`: fast reads in the right dtypes, for any dataset."""

from collections.abc import Mapping
from typing import TypeVar

from datasets import Dataset, DatasetDict, Features, IterableDataset, IterableDatasetDict

from procfeatures.columns.compact import expanded, float_field, is_compact
from procfeatures.columns.dtypes import DTypeLike
from procfeatures.columns.features import leaves
from procfeatures.columns.read_dtypes import check_paths, parse_dtypes, with_read_dtypes
from procfeatures.compat import hf_dataset
from procfeatures.errors import ProcFeaturesError
from procfeatures.read.base import Format
from procfeatures.read.collator_guard import are_packs
from procfeatures.read.dataset import TENSOR_FORMATS, ProcessedDataset
from procfeatures.read.iterable_dataset import format_stream
from procfeatures.sources import Source, features_of, like, splits_of

DatasetT = TypeVar("DatasetT", Dataset, DatasetDict, IterableDataset, IterableDatasetDict)


def with_format(
    dataset: DatasetT, type: str = "torch", *, casts: Mapping[str, DTypeLike | None] | None = None, copy: bool = True
) -> DatasetT:
    """Read any dataset quickly and in its stored dtypes, with token ids and labels as int64 and audio as float32.

    Args:
        dataset: A `Dataset`, `DatasetDict`, `IterableDataset` or `IterableDatasetDict`. The same kind comes back.
        type: "torch" or "numpy".
        casts: The dtype to read a column in. None as a value removes a cast.
        copy: False returns single rows as views, without a copy. NumPy views are read-only. Torch views can be written
            to, and the change shows in this dataset only.

    Example:
        >>> from datasets import Dataset, Features, List, Value
        >>> from procfeatures import with_format
        >>> features = Features({"input_ids": List(Value("int32")), "depth": List(Value("float16"))})
        >>> dataset = Dataset.from_dict({"input_ids": [[5, 6, 7]], "depth": [[0.5, 1.5]]}, features)
        >>> row = with_format(dataset)[0]
        >>> row["input_ids"].dtype, row["depth"].dtype
        (torch.int64, torch.float16)
        >>> with_format(dataset, "numpy", casts={"depth": "float32"})[0]["depth"]
        array([0.5, 1.5], dtype=float32)
    """
    name = hf_dataset.format_name(type)
    if name not in TENSOR_FORMATS:
        raise ProcFeaturesError(f'type must be "torch" or "numpy", not {type!r}. For others, use dataset.with_format.')
    if not copy and name == "torch" and isinstance(dataset, (IterableDataset, IterableDatasetDict)):
        raise ProcFeaturesError('For a stream, copy=False needs type="numpy", since torch has no read-only tensors.')
    splits = splits_of(dataset)
    parsed = parse_dtypes("casts", casts)
    features = {split: features_of(data) for split, data in splits.items()}
    paths = dict.fromkeys(path for each in features.values() for path, _ in leaves(expanded(each)))
    check_paths("casts", parsed, list(paths))
    form = Format(str(name), copy=copy)
    formatted = {split: _format(data, _with_casts(features[split], parsed), form) for split, data in splits.items()}
    return like(dataset, formatted)


def _with_casts(features: Features, casts: Mapping[str, str | None]) -> Features:
    compact = {f"{name}.{float_field(features[name])}": casts[name] for name in casts if is_compact(features.get(name))}
    return with_read_dtypes(features, {**casts, **compact})


def _format(dataset: Source, features: Features, form: Format) -> Source:
    if isinstance(dataset, IterableDataset):
        return format_stream(dataset, features, form)
    result = ProcessedDataset.wrap(dataset, features, dataset, copy=form.copy, type=form.type)
    result.holds_packs |= are_packs(features)
    return result
