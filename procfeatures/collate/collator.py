"""One collator for everything that `map_with_processor` makes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from procfeatures.collate import models
from procfeatures.collate.batching import learn_rules
from procfeatures.collate.cells import Cells
from procfeatures.collate.evidence import Evidence
from procfeatures.collate.media import Media
from procfeatures.collate.pictures import Pictures
from procfeatures.collate.settling import Settler, check_one_label_column
from procfeatures.collate.styles import Stylist
from procfeatures.collate.targets import Targets
from procfeatures.collate.tokens import Tokens
from procfeatures.collate.vocabulary import Vocabulary
from procfeatures.columns.roles import LABELS, Group, Kind, Role
from procfeatures.compat.hf_dataset import Feature
from procfeatures.compat.hf_processor import HFProcessor
from procfeatures.errors import ProcFeaturesError
from procfeatures.inputs.parts import parts_of
from procfeatures.options import check_count
from procfeatures.read.sample import has_transform
from procfeatures.sources import Data, features_of, splits_of

_OWN_LENGTH = (Kind.TEXT, Kind.FRAMES, Kind.SEQUENCE)
_ON_PICTURES = (Kind.OBJECTS, Kind.OBJECT_MASKS, Kind.CLASS_MAP)


class _Steps(NamedTuple):
    """Who batches which of the columns that some rows have."""

    columns: list[str]
    targets: list[str]
    groups: list[tuple[Tokens, list[str]]]
    others: list[str]


class Collator:
    """Turns rows into a batch in which each means to the model what it means alone.

    How each column is batched is settled here, once. Padding carries no loss, `label` is renamed `labels`, and columns
    that no model takes are left out.

    Args:
        dataset: The processed dataset, or a dict of them.
        processor: The processor that made it. With None, rows are only stacked.
        model: The model that the batches are for. It settles what only it knows, and is not kept.
        pad_to_multiple_of: Pad tokens and audio to a multiple of this length.
    """

    def __init__(
        self,
        dataset: Data,
        processor: HFProcessor | None,
        *,
        model: torch.nn.Module | None = None,
        pad_to_multiple_of: int | None = None,
    ) -> None:
        check_count("pad_to_multiple_of", pad_to_multiple_of)
        evidence = Evidence.of_dataset(dataset)
        parts = {} if processor is None else parts_of(processor)
        rules = {} if processor is None else learn_rules(processor, evidence.features)
        facts = None if model is None else models.ModelFacts.of(models.unwrapped(model))
        vocabulary, images = Vocabulary(parts.get("text")), parts.get("images")

        self._settler = Settler(parts, vocabulary, frozenset(rules), None if facts is None else facts.task)
        self._stylist = Stylist(processor, vocabulary, pad_to_multiple_of, facts)
        self._targets = Targets(vocabulary, pad_to_multiple_of, facts)
        self._media = Media(rules, processor is not None, pad_to_multiple_of, facts)
        frame = models.box_frame(facts, images, "pixel_mask" in rules)
        self._pictures = Pictures(images, frame, models.ignore_index(facts, images))
        self._features: dict[str, Feature] = {}
        for source in splits_of(dataset).values():
            self._features.update({} if has_transform(source) else features_of(source))

        #: The role of each column.
        self.roles: dict[str, Role] = {}
        self._tokens: dict[Group, Tokens] = {}
        self._steps: dict[tuple[str, ...], _Steps] = {}
        if model is not None:
            self._stylist.try_model(models.unwrapped(model), evidence)
        self._settle(evidence)

    def __call__(self, rows: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        if not len(rows):
            raise ProcFeaturesError("Cannot collate a batch without rows.")
        names = [name for name, value in rows[0].items() if self.takes(name) and not isinstance(value, str)]
        return self.collate({name: Cells.of([row[name] for row in rows], self._features.get(name)) for name in names})

    def takes(self, name: str) -> bool:
        return name not in self.roles or self.roles[name].kind is not Kind.LEFT_OUT

    def collate(self, columns: Mapping[str, Cells]) -> dict[str, Any]:
        names = tuple(name for name, cells in columns.items() if not cells.absent)
        if names not in self._steps:
            self._steps[names] = self._steps_for({name: columns[name] for name in names})
        steps = self._steps[names]
        columns = {name: columns[name] for name in steps.columns}
        batch: dict[str, object] = {}
        for name in steps.targets:
            batch.update(self._targets.collate(name, self.roles[name].kind, columns))
        for tokens, own in steps.groups:
            batch.update(tokens.collate({name: columns[name] for name in own if name not in batch}, self.roles))
        for name in steps.others:
            if name not in batch:
                batch[name] = self._column(name, columns)
        batch.update(self._media.missing_masks(columns, batch))
        return {_model_name(name, batch): self._tensor(name, value, columns) for name, value in batch.items()}

    def stacks(self, name: str) -> bool:
        """Whether a column must have one shape, and so a value, in all rows of a batch."""
        return self.roles[name].kind in (Kind.CLASSES, Kind.SCORES, Kind.OTHER) and not self._media.may_pad(name)

    def _steps_for(self, columns: Mapping[str, Cells]) -> _Steps:
        if not columns.keys() <= self.roles.keys():
            self._settle(Evidence.of_batch(columns))
        names = list(filter(self.takes, columns))
        check_one_label_column(names)
        targets = [name for name in names if self.roles[name].kind in _OWN_LENGTH]
        groups = [
            (tokens, [name for name in names if self.roles[name].group == group])
            for group, tokens in self._tokens.items()
            if group.ids in names
        ]
        done = {*targets, *(name for _, own in groups for name in own)}
        return _Steps(names, targets, groups, [name for name in names if name not in done])

    def _settle(self, evidence: Evidence) -> None:
        """Give a role to each column that has none."""
        self.roles = {**self._settler.roles(evidence), **self.roles}
        for name in evidence.features:
            group = self.roles[name].group
            if self.roles[name].kind is Kind.IDS and group is not None:
                self._tokens[group] = self._stylist.tokens(group, self.roles, evidence)

    def _column(self, name: str, columns: Mapping[str, Cells]) -> object:
        kind = self.roles[name].kind
        if kind in _ON_PICTURES:
            return self._pictures.collate(name, kind, columns)
        if kind is Kind.CLASSES:
            return self._media.stack(name, columns[name], np.dtype(np.int64))
        if kind is Kind.SCORES:
            return self._media.stack(name, columns[name], np.dtype(np.float32))
        return self._media.collate(name, columns)

    def _tensor(self, name: str, value: object, columns: Mapping[str, Cells]) -> object:
        if not isinstance(value, np.ndarray):
            return value
        if name in LABELS:
            return torch.from_numpy(value.astype(np.float32, copy=False) if value.dtype.kind == "f" else value)
        tensor = torch.from_numpy(value)
        return tensor.bfloat16() if name in columns and columns[name].bfloat16 else tensor


def _model_name(name: str, batch: Mapping[str, object]) -> str:
    return "labels" if name in LABELS and "labels" not in batch else name
