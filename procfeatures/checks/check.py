"""`check`: statistics and problems of a processed dataset, to read before a long training run."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace

import torch

from procfeatures.checks.forward_pass import ForwardPass, check_forward_pass
from procfeatures.checks.named_classes import numbering_problems, string_problems
from procfeatures.checks.report import Report
from procfeatures.checks.sampled_labels import label_problems
from procfeatures.checks.scan import chunk_of, scan
from procfeatures.checks.sharing import sharing_lines
from procfeatures.checks.statistics import Statistics
from procfeatures.collate import model_info
from procfeatures.collate.collator import Collator
from procfeatures.collate.data_sample import DataSample, is_numeric
from procfeatures.collate.model_info import ModelLimits
from procfeatures.collate.model_runner import Runner
from procfeatures.collate.packed_attention import NeedsModel
from procfeatures.collate.special_tokens import SpecialTokens
from procfeatures.columns.features import leaves
from procfeatures.columns.roles import DOCUMENT_LENGTHS, LABELS, MAIN, Role, RoleKind
from procfeatures.columns.shapes import rank_of
from procfeatures.compat.hf_dataset import Feature
from procfeatures.compat.hf_processor import HFProcessor
from procfeatures.compat.hf_stream import Row
from procfeatures.errors import ProcFeaturesError
from procfeatures.processor import parts_of
from procfeatures.read.sample import is_stored, sample_rows
from procfeatures.sources import Data, Source, Split, features_of, splits_of

# How many rows are sampled, with and without images or audio.
_HEAVY_ROWS = 64
_LIGHT_ROWS = 1000
_BATCH_ROWS = 8
_HEAVY_KINDS = (RoleKind.TARGET, RoleKind.FRAMES, RoleKind.OTHER)


def check(dataset: Data, processor: HFProcessor | None, model: torch.nn.Module | None = None) -> Report:
    """Describe a processed dataset, and find what will break or spoil training on it.

    Token and label columns of a stored dataset are read whole. Images, audio, lazy datasets and streams are sampled.

    Args:
        dataset: The processed dataset, or a `DatasetDict` of them.
        processor: The processor that made it.
        model: The model to be trained. It is run on a few rows, and left as it was.

    Returns:
        A report to print. Its `.problems` is a list of sentences, and is empty for healthy data.

    Example:
        >>> from datasets import Dataset
        >>> from transformers import AutoTokenizer
        >>> from procfeatures import check, map_with_processor
        >>> tokenizer = AutoTokenizer.from_pretrained("google-bert/bert-base-uncased")
        >>> dataset = Dataset.from_dict({"text": ["Hello world", "Hi"], "label": [0, None]})
        >>> check(map_with_processor(dataset, tokenizer), tokenizer).problems
        ["Column 'label' has None in row 1. Fix or remove those rows."]
    """
    splits = splits_of(dataset)
    checker = _Checker(dataset, processor, model)
    lines = []
    problems = list(checker.refusals)
    if checker.collator is None:
        return Report([], problems)
    passes = {}
    for split, source in splits.items():
        passes[split] = checker.check(source)
        figures = passes[split].lines
        found = passes[split].problems
        if split is not None:
            figures = [f"{split}: {figures[0]}", *(f"  {line}" for line in figures[1:])]
            found = [f"Split {split!r}: {problem}" for problem in found]
        lines += figures
        problems += found
    if checker.runner is not None:
        lines += filter(None, [checker.runner.note])
        problems += _without_loss(passes, checker.runner.info.name)
        is_frozen = model is not None and not any(weight.requires_grad for weight in model.parameters())
        if is_frozen and any(each.has_loss for each in passes.values()):
            problems.append("No weight of the model requires a gradient. Unfreeze some, or check it with its adapter.")
    return Report(lines, problems)


class _Checker:
    def __init__(self, dataset: Data, processor: HFProcessor | None, model: torch.nn.Module | None) -> None:
        parts = {} if processor is None else parts_of(processor)
        self.special_tokens = SpecialTokens(parts.get("text"))
        self.limits = ModelLimits() if model is None else ModelLimits.of(model_info.unwrapped(model))
        self.info = None if model is None else model_info.ModelInfo.of(model)
        self.target_settings = model_info.target_settings(self.info, parts.get("images"), has_pixel_mask=False)
        self.refusals: list[str] = []
        without_model = _collator(dataset, processor, None)
        with_model = without_model if model is None else _collator(dataset, processor, model)
        if isinstance(with_model, str):
            self.refusals.append(with_model)
        self.runner = None
        if model is not None and not self.refusals:
            try:
                self.runner = Runner.of(model)
            except ProcFeaturesError as error:
                self.refusals.append(f"The model could not be tried, because {error}. Check it once it can run.")
        self.collator_without_model = without_model if isinstance(without_model, Collator) else None
        self.collator = with_model if isinstance(with_model, Collator) else self.collator_without_model

    def check(self, source: Source) -> ForwardPass:
        """One split's problems and lines of statistics, of which the first says what was read."""
        assert self.collator is not None
        roles = self.collator.roles
        columns = DataSample.of_dataset(source).features
        features = {name: each for name, each in columns.items() if is_numeric(each) and self.collator.takes(name)}
        named = [name for name in columns if roles[name].kind is RoleKind.CLASS_NAMES]
        paths = [path for path, _ in leaves(features) if path.count(".") <= 1]
        heavy = [path for path in paths if _is_heavy(path, features, roles)]
        rows = sample_rows(source, _HEAVY_ROWS if heavy or is_stored(source) else _LIGHT_ROWS, [*features, *named])
        if not rows:
            return ForwardPass(["There are no rows."], ["no rows"])
        stacked = list(filter(self.collator.stacks, features))
        statistics = Statistics(features, roles, self.special_tokens, self.limits, self.target_settings, stacked)
        first = None
        if is_stored(source):
            title = f"{len(source):,} rows" if len(source) > 1 else "1 row"
            if heavy and len(rows) < len(source):
                title += f", of which {len(rows)} were sampled for {', '.join(heavy)}"
            for chunk in scan(source, features, [path for path in paths if path not in heavy]):
                statistics.add_values(chunk)
                statistics.add_lengths(chunk)
                first = first or chunk
            if heavy:
                for index, row in rows.items():
                    statistics.add_values(chunk_of({index: row}, {}, heavy))
        else:
            title = f"a sample of {len(rows):,} rows"
            first = chunk_of(rows, features_of(source), paths)
            statistics.add_values(first)
            statistics.add_lengths(first)
        statistics.add_shapes(rows)
        kept = self.collator.columns_of(list(rows.values())[:_BATCH_ROWS])
        lines = [title, *statistics.lines(), *self._left_out(columns, kept)]
        if (
            first is not None
            and not heavy
            and roles.get("labels") == Role(RoleKind.NEXT_TOKENS, MAIN)
            and "labels" in features
        ):
            lines += sharing_lines(first, [name for name in features if roles[name].kind is RoleKind.PER_TOKEN])
        problems = statistics.problems() + numbering_problems(features, self.info)
        problems += label_problems(rows, kept, roles, self.info, self.special_tokens)
        for name in filter(kept.__contains__, named):
            problems += string_problems(name, source, rows, self.info)
        # Rows with known problems are not run: an id outside the vocabulary would leave a GPU unusable.
        if problems or self.refusals:
            return ForwardPass(problems, lines)
        tried = self._try_batch(rows)
        no_loss = ["no loss: fit only for inference"] if tried.has_loss is False else []
        return replace(tried, lines=[*lines, *tried.lines, *no_loss])

    def _left_out(self, columns: Collection[str], kept: Collection[str]) -> list[str]:
        """Lines that list the columns which batches leave out, and those which `Trainer` would not pass on."""
        found = {"left out of batches": [name for name in columns if name not in kept]}
        if self.runner is not None and self.runner.model.main_input_name in kept:
            others = [name for name in kept if name not in (*LABELS, DOCUMENT_LENGTHS)]
            found["not taken by the model"] = [name for name in others if not self.runner.takes(name)]
        return [f"{title}: {', '.join(names)}" for title, names in found.items() if names]

    def _try_batch(self, rows: Mapping[int, Row]) -> ForwardPass:
        """Collate some rows, and run the model on them if there is one."""
        assert self.collator is not None
        try:
            self.collator(list(rows.values())[:: max(1, len(rows) // _BATCH_ROWS)])
        except ProcFeaturesError as error:
            if isinstance(error, NeedsModel) and self.runner is None:
                return ForwardPass(lines=["no batch was tried: Collator needs model= for these packs"])
            return ForwardPass([str(error)])
        if self.runner is None:
            return ForwardPass()
        return check_forward_pass(self.runner, rows, self.collator, self.collator_without_model)


def _collator(dataset: Data, processor: HFProcessor | None, model: torch.nn.Module | None) -> Collator | str:
    """A collator, or the error message if none can be made."""
    try:
        return Collator(dataset, processor, model=model)
    except ProcFeaturesError as error:
        return str(error)


def _without_loss(passes: Mapping[Split, ForwardPass], model: str) -> list[str]:
    """A split for evaluation may lack labels. It is a problem if the one for training does, or if all do."""
    lacking = [split for split, each in passes.items() if each.has_loss is False]
    if len(lacking) < len(passes) and not any("train" in str(split) for split in lacking):
        return []
    return [
        f"{model} gives no loss on these batches, so they are fit only for inference. To train, name the column of "
        "labels 'labels', or map with labels= for a language model, and load a model with a head for the task."
    ]


def _is_heavy(path: str, features: Mapping[str, Feature], roles: Mapping[str, Role]) -> bool:
    name, _, field = path.partition(".")
    if field:
        return field not in ("boxes", "class_labels")
    if roles[name].kind is RoleKind.BY_DOCUMENT:
        return True
    if name == "class_labels" or not rank_of(features[name]):
        return False
    return roles[name].kind in _HEAVY_KINDS or rank_of(features[name]) > 2
