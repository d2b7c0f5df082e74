"""`check`: statistics and problems of a processed dataset, to read before a long training run."""

from __future__ import annotations

from collections.abc import Collection, Mapping

import torch

from procfeatures.checks.forward_pass import check_forward_pass
from procfeatures.checks.report import Report
from procfeatures.checks.scan import chunk_of, scan
from procfeatures.checks.statistics import Statistics
from procfeatures.collate import model_info
from procfeatures.collate.collator import Collator
from procfeatures.collate.data_sample import DataSample, is_numeric
from procfeatures.collate.model_info import ModelLimits
from procfeatures.collate.special_tokens import SpecialTokens
from procfeatures.columns.features import innermost, is_string, leaves
from procfeatures.columns.roles import LABELS, Role, RoleKind
from procfeatures.columns.shapes import rank_of
from procfeatures.compat.hf_dataset import Feature
from procfeatures.compat.hf_processor import HFProcessor
from procfeatures.compat.hf_stream import Row
from procfeatures.errors import ProcFeaturesError
from procfeatures.processor import parts_of
from procfeatures.read.sample import is_stored, sample_rows
from procfeatures.sources import Data, Source, features_of, splits_of

# How many rows are sampled, with and without images or audio.
_HEAVY_ROWS = 64
_LIGHT_ROWS = 1000
_BATCH_ROWS = 8
_HEAVY_KINDS = (RoleKind.TARGET, RoleKind.FRAMES, RoleKind.OTHER)


def check(dataset: Data, processor: HFProcessor | None, model: torch.nn.Module | None = None) -> Report:
    """Describe a processed dataset, and find what will break or spoil training on it.

    Token and label columns of a stored dataset are read whole. Images, audio, lazy datasets and streams are sampled.

    Args:
        dataset: The processed dataset, or a dict of them.
        processor: The processor that made it.
        model: The model to be trained. It is run on a few rows, and left as it was.

    Returns:
        A report to print. Its `.problems` is a list of sentences, and is empty for healthy data.

    Example:
        >>> from datasets import Dataset
        >>> from transformers import AutoTokenizer
        >>> from procfeatures import check, map_with_processor
        >>> tokenizer = AutoTokenizer.from_pretrained("google-bert/bert-base-uncased")
        >>> dataset = Dataset.from_dict({"text": ["Hello world", "Hi"], "label": ["good", "bad"]})
        >>> check(map_with_processor(dataset, tokenizer), tokenizer).problems
        ["Column 'label' holds text, so batches have no labels. Call class_encode_column('label')."]
    """
    splits = splits_of(dataset)
    checker = _Checker(dataset, processor, model)
    lines = []
    problems = list(checker.refusals)
    if checker.collator is None:
        return Report([], problems)
    for split, source in splits.items():
        figures, found = checker.check(source)
        if split is not None:
            figures = [f"{split}: {figures[0]}", *(f"  {line}" for line in figures[1:])]
            found = [f"Split {split!r}: {problem}" for problem in found]
        lines += figures
        problems += found
    return Report(lines, problems)


class _Checker:
    def __init__(self, dataset: Data, processor: HFProcessor | None, model: torch.nn.Module | None) -> None:
        parts = {} if processor is None else parts_of(processor)
        self.model = None if model is None else model_info.unwrapped(model)
        self.special_tokens = SpecialTokens(parts.get("text"))
        self.limits = ModelLimits() if self.model is None else ModelLimits.of(self.model)
        info = None if self.model is None else model_info.ModelInfo.of(self.model)
        self.target_settings = model_info.target_settings(info, parts.get("images"), has_pixel_mask=False)
        self.refusals: list[str] = []
        without_model = _collator(dataset, processor, None)
        with_model = without_model if model is None else _collator(dataset, processor, model)
        if isinstance(with_model, str):
            self.refusals.append(with_model)
        self.collator_without_model = without_model if isinstance(without_model, Collator) else None
        self.collator = with_model if isinstance(with_model, Collator) else self.collator_without_model

    def check(self, source: Source) -> tuple[list[str], list[str]]:
        """One split's lines of statistics, of which the first says what was read, and its problems."""
        assert self.collator is not None
        roles = self.collator.roles
        features = {name: f for name, f in DataSample.of_dataset(source).features.items() if is_numeric(f)}
        features = {name: feature for name, feature in features.items() if self.collator.takes(name)}
        paths = [path for path, _ in leaves(features) if path.count(".") <= 1]
        heavy = [path for path in paths if _is_heavy(path, features, roles)]
        rows = sample_rows(source, _HEAVY_ROWS if heavy or is_stored(source) else _LIGHT_ROWS, features)
        if not rows:
            return ["no rows"], ["There are no rows."]
        stacked = list(filter(self.collator.stacks, features))
        statistics = Statistics(features, roles, self.special_tokens, self.limits, self.target_settings, stacked)
        if is_stored(source):
            title = f"{len(source):,} rows" if len(source) > 1 else "1 row"
            if heavy and len(rows) < len(source):
                title += f", of which {len(rows)} were sampled for {', '.join(heavy)}"
            for chunk in scan(source, features, [path for path in paths if path not in heavy]):
                statistics.add_values(chunk)
                statistics.add_lengths(chunk)
            if heavy:
                for index, row in rows.items():
                    statistics.add_values(chunk_of({index: row}, {}, heavy))
        else:
            title = f"a sample of {len(rows):,} rows"
            chunk = chunk_of(rows, features_of(source), paths)
            statistics.add_values(chunk)
            statistics.add_lengths(chunk)
        statistics.add_shapes(rows)
        problems = statistics.problems() + _unusable_labels(features_of(source), features)
        lines = [title, *statistics.lines(), *self._left_out(source, rows)]
        # Rows with known problems are not run: an id outside the vocabulary would leave a GPU unusable.
        if not problems and not self.refusals:
            problems = self._try_batch(rows)
        return lines, problems

    def _left_out(self, source: Source, rows: Mapping[int, Row]) -> list[str]:
        """A line that lists the columns which batches leave out, if there are any."""
        assert self.collator is not None
        kept = self.collator.columns_of(list(rows.values())[:_BATCH_ROWS])
        names = [name for name in DataSample.of_dataset(source).features if name not in kept]
        return [f"left out of batches: {', '.join(names)}"] if names else []

    def _try_batch(self, rows: Mapping[int, Row]) -> list[str]:
        """Collate some rows, run the model on them if there is one, and return the problems."""
        assert self.collator is not None
        try:
            self.collator(list(rows.values())[:: max(1, len(rows) // _BATCH_ROWS)])
        except ProcFeaturesError as error:
            return [str(error)]
        if self.model is None:
            return []
        return check_forward_pass(self.model, rows, self.collator, self.collator_without_model)


def _collator(dataset: Data, processor: HFProcessor | None, model: torch.nn.Module | None) -> Collator | str:
    """A collator, or the error message if none can be made."""
    try:
        return Collator(dataset, processor, model=model)
    except ProcFeaturesError as error:
        return str(error)


def _unusable_labels(stored: Mapping[str, Feature], taken: Collection[str]) -> list[str]:
    if any(name in taken for name in LABELS):
        return []
    texts = [name for name in LABELS if is_string(innermost(stored.get(name)))]
    return [
        f"Column {name!r} holds text, so batches have no labels. Call class_encode_column({name!r})." for name in texts
    ]


def _is_heavy(path: str, features: Mapping[str, Feature], roles: Mapping[str, Role]) -> bool:
    name, _, field = path.partition(".")
    if field:
        return field not in ("boxes", "class_labels")
    if name == "class_labels" or not rank_of(features[name]):
        return False
    return roles[name].kind in _HEAVY_KINDS or rank_of(features[name]) > 2
