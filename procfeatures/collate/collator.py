"""`Collator`: one collator for every dataset that `map_with_processor` makes."""

from __future__ import annotations

import threading
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from procfeatures.collate import model_info
from procfeatures.collate.accelerate import Dispatch, check_not_scattered
from procfeatures.collate.cells import Cells
from procfeatures.collate.class_names import numbered
from procfeatures.collate.data_sample import DataSample
from procfeatures.collate.decoder_labels import DecoderLabels
from procfeatures.collate.image_targets import collate_target
from procfeatures.collate.infer_roles import RoleInference, check_one_label_column
from procfeatures.collate.media import Media
from procfeatures.collate.media_packs import MediaPacks
from procfeatures.collate.media_probe import learn_rules
from procfeatures.collate.model_profile import ModelProfile
from procfeatures.collate.model_runner import Runner
from procfeatures.collate.packed_attention import labels_from_ids
from procfeatures.collate.padding_planner import PaddingPlanner, profile_for
from procfeatures.collate.prompts import Prompts
from procfeatures.collate.special_tokens import SpecialTokens
from procfeatures.collate.tokens import Tokens
from procfeatures.columns.packs import document_feature, entries_of, is_by_document
from procfeatures.columns.roles import DECODER, DOCUMENT_LENGTHS, LABELS, MAIN, Group, Role, RoleKind, media_in
from procfeatures.compat.hf_dataset import Feature
from procfeatures.compat.hf_processor import HFProcessor
from procfeatures.errors import ProcFeaturesError
from procfeatures.options import check_count
from procfeatures.processor import parts_of, placeholder_ids
from procfeatures.read.collator_guard import GUARD_KEY
from procfeatures.read.sample import has_transform
from procfeatures.read.trl import KEEP_MEDIA
from procfeatures.sources import Data, features_of, splits_of
from procfeatures.targets.registry import target_named

# Held while a collator learns about a new set of columns. A lock of its own could not be pickled.
_PLANNING = threading.Lock()
_DECODER_LABEL_KINDS = (RoleKind.TEXT, RoleKind.FRAMES, RoleKind.SEQUENCE)


class _Steps(NamedTuple):
    """Which step batches each column, for one set of columns."""

    columns: list[str]
    decoder_labels: list[str]
    groups: list[tuple[Tokens, list[str]]]
    others: list[str]
    #: The steps for a batch of prompts, if rows with these columns may be prompts.
    for_prompts: _Steps | None = None


class Collator:
    """Turns rows into a batch in which each row means the same to the model as it does alone.

    How each column is batched is decided once, when the collator is created. Padding carries no loss, `label` is
    renamed `labels`, and columns that no model takes are left out. Prompts for a decoder are padded on the left, so
    that `model.generate(**batch)` gives what each prompt gives alone.

    Args:
        dataset: The processed dataset, or a `DatasetDict` of them.
        processor: The processor that made it. With None, rows are only stacked.
        model: The model that the batches are for. It answers questions that the data cannot, and is not kept.
        pad_to_multiple_of: Pad tokens and audio to a multiple of this length.
        padding_free: Join the rows of a batch into one, in which no row attends to another.

    Example:
        >>> from datasets import Dataset
        >>> from transformers import AutoTokenizer
        >>> from procfeatures import Collator, map_with_processor
        >>> tokenizer = AutoTokenizer.from_pretrained("google-bert/bert-base-uncased")
        >>> dataset = map_with_processor(Dataset.from_dict({"text": ["Hello world", "Hi"], "label": [1, 0]}), tokenizer)
        >>> batch = Collator(dataset, tokenizer)([dataset[0], dataset[1]])
        >>> batch["attention_mask"].tolist()
        [[1, 1, 1, 1], [1, 1, 1, 0]]
        >>> batch["labels"]
        tensor([1, 0])
    """

    def __init__(
        self,
        dataset: Data | DataSample,
        processor: HFProcessor | None,
        *,
        model: torch.nn.Module | ModelProfile | None = None,
        pad_to_multiple_of: int | None = None,
        padding_free: bool = False,
    ) -> None:
        check_count("pad_to_multiple_of", pad_to_multiple_of)
        if not isinstance(padding_free, bool):
            raise ProcFeaturesError(f"padding_free must be True or False, not {padding_free!r}.")
        sample = dataset if isinstance(dataset, DataSample) else DataSample.of_dataset(dataset)
        parts = {} if processor is None else parts_of(processor)
        rules = {} if processor is None else learn_rules(processor, sample.features)
        special_tokens = SpecialTokens(parts.get("text"))
        given = model
        if model is not None and not isinstance(model, ModelProfile):
            model = profile_for(model, processor, special_tokens, sample, padding_free)
        info = None if model is None else model.info
        images = parts.get("images")

        self._is_contrastive = model_info.is_contrastive(info, processor)
        self._padding_planner = PaddingPlanner(processor, special_tokens, pad_to_multiple_of, model, padding_free)
        drops_masks = self._padding_planner.full_length is not None
        self._role_inference = RoleInference(
            parts, special_tokens, frozenset(rules), info, self._is_contrastive, drops_masks, sample.targets
        )
        self._profile = model
        self._prompts = Prompts.of(processor, info, special_tokens, rules)
        self._padding_free = padding_free
        self._model_info = info
        self._decoder_labels = DecoderLabels(special_tokens, pad_to_multiple_of, info)
        self._media = Media(rules, processor is not None, pad_to_multiple_of, info)
        self.target_settings = model_info.target_settings(info, images, "pixel_mask" in rules)
        self._features: dict[str, Feature] = {}
        for source in [] if isinstance(dataset, DataSample) else splits_of(dataset).values():
            if not has_transform(source):
                self._features.update(features_of(source))

        #: The role of each column.
        self.roles: dict[str, Role] = {}
        self._tokens: dict[Group, Tokens] = {}
        self._placeholders = placeholder_ids(processor) if media_in(sample.features) else []
        self._parent_dispatch: Dispatch | None = None
        self._steps: dict[tuple[str, ...], _Steps] = {}
        self._media_packs = MediaPacks(info, frozenset(sample.by_document), frozenset(rules))
        self._infer_roles(sample)
        if sample.by_document and isinstance(given, torch.nn.Module) and not isinstance(dataset, DataSample):
            packs = [each for each in splits_of(dataset).values() if DOCUMENT_LENGTHS in features_of(each)]
            self._media_packs.try_model(Runner.of(given), self, packs, special_tokens)

    def __call__(self, rows: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        if not len(rows):
            raise ProcFeaturesError("Cannot collate a batch without rows.")
        return self.collate(self._cells(rows))

    def columns_of(self, rows: Sequence[Mapping[str, Any]]) -> list[str]:
        """The columns of these rows that their batch is made of."""
        return self._choose_steps(self._cells(rows)).columns

    def takes(self, name: str) -> bool:
        return name not in self.roles or self.roles[name].kind is not RoleKind.LEFT_OUT

    def _cells(self, rows: Sequence[Mapping[str, Any]]) -> dict[str, Cells]:
        names = [name for name, value in rows[0].items() if name in LABELS or not isinstance(value, str)]
        names = [name for name in names if name != GUARD_KEY and self.takes(name)]
        return {name: self._column_cells(name, [row[name] for row in rows]) for name in names}

    def _column_cells(self, name: str, values: list) -> Cells:
        feature = self._features.get(name)
        if is_by_document(next((value for value in values if value is not None), None)):
            return Cells.of(entries_of(values), document_feature(feature))
        return Cells.of(values, feature)

    def _choose_steps(self, columns: Mapping[str, Cells]) -> _Steps:
        names = tuple(name for name, cells in columns.items() if not cells.absent)
        if names not in self._steps:
            with _PLANNING:
                self._steps[names] = self._steps_for({name: columns[name] for name in names})
        steps = self._steps[names]
        return steps.for_prompts if steps.for_prompts is not None and self._prompts.are(columns) else steps

    def collate(self, columns: Mapping[str, Cells]) -> dict[str, Any]:
        steps = self._choose_steps(columns)
        if self._placeholders and not media_in(columns):
            self._check_no_placeholders(columns)
        columns = {name: columns[name] for name in steps.columns}
        batch: dict[str, object] = {}
        for name in steps.decoder_labels:
            batch.update(self._decoder_labels.collate(name, self.roles[name].kind, columns))
        for tokens, own in steps.groups:
            batch.update(tokens.collate({name: columns[name] for name in own if name not in batch}, self.roles))
        for name in steps.others:
            if name not in batch:
                batch[name] = self._column(name, columns)
        batch.update(self._media.missing_masks(columns, batch))
        named = {_model_name(name, batch): self._tensor(name, value, columns) for name, value in batch.items()}
        if self._padding_free and "labels" not in named:
            named["labels"] = labels_from_ids(named, self.roles, self._placeholders)
        if "use_cache" in named:
            named = self._media_packs.finish(named)
        if self._is_contrastive and "input_ids" in named and media_in(named):
            named["return_loss"] = True
        dispatch = self._dispatch()
        check_not_scattered(named, self._model_info, dispatch)
        if dispatch is None:
            return named
        return dispatch.prepare(named, self._fills, self._profile)

    def __getstate__(self) -> dict[str, object]:
        """Send the dispatcher's settings along, because a spawned worker cannot see the loader that started it."""
        return {**vars(self), "_parent_dispatch": Dispatch.active()}

    def _dispatch(self) -> Dispatch | None:
        if self._parent_dispatch is not None and torch.utils.data.get_worker_info():
            return self._parent_dispatch
        return Dispatch.active()

    def _fills(self) -> dict[str, tuple[float, bool]]:
        """What the columns of tokens and audio are padded with, and whether on the left."""
        fills = {name: (rule.fill, rule.left) for name, rule in self._media.rules.items() if rule.is_audio}
        fills = {name: fill for name, fill in fills.items() if not isinstance(fill[0], np.ndarray)}
        for name, role in self.roles.items():
            if role.kind in _DECODER_LABEL_KINDS:
                fills[_model_name(name, self.roles)] = model_info.text_fill(self._model_info), False
                fills.update({DECODER.ids: (0, False), DECODER.column("attention_mask"): (0, False)})
        for tokens in self._tokens.values():
            own = tokens.fills(self.roles)
            fills.update({_model_name(name, self.roles): fill for name, fill in own.items()})
        return fills  # type: ignore[return-value]

    def stacks(self, name: str) -> bool:
        """Whether a column must have one shape, and so a value, in all rows of a batch."""
        is_stackable = self.roles[name].kind in (RoleKind.CLASSES, RoleKind.SCORES, RoleKind.OTHER)
        return is_stackable and not self._media.may_pad(name)

    def _steps_for(self, columns: Mapping[str, Cells]) -> _Steps:
        if not columns.keys() <= self.roles.keys():
            self._infer_roles(DataSample.of_batch(columns))
        names = list(filter(self.takes, columns))
        check_one_label_column(names)
        by_group = self._tokens
        if self._are_unpacked(names):
            by_group = {**by_group, MAIN: self._padding_planner.tokens(MAIN, self.roles, DataSample.of_batch(columns))}
        steps = self._steps_of(names, by_group)
        has_documents = any(tokens.has_documents for tokens, _ in steps.groups)
        if has_documents or not self._prompts.could_be({name: self.roles[name] for name in names}):
            return steps
        taken = list(filter(self._prompts.takes, names))
        padded = {group: self._padding_planner.for_prompts(tokens) for group, tokens in by_group.items()}
        return steps._replace(for_prompts=self._steps_of(taken, padded)) if taken else steps

    def _has_documents(self, group: Group) -> bool:
        return group in self._tokens and self._tokens[group].has_documents

    def _are_unpacked(self, names: list[str]) -> bool:
        """Whether a collator for packs gets ordinary rows, such as those for evaluation. A pack has no mask."""
        is_for_packs = self._has_documents(MAIN) and not self._padding_free
        return is_for_packs and "attention_mask" in names and {"position_ids", DOCUMENT_LENGTHS}.isdisjoint(names)

    def _steps_of(self, names: list[str], by_group: Mapping[Group, Tokens]) -> _Steps:
        decoder_labels = [name for name in names if self.roles[name].kind in _DECODER_LABEL_KINDS]
        groups = [
            (tokens, [name for name in names if self.roles[name].group == group])
            for group, tokens in by_group.items()
            if group.ids in names
        ]
        done = {*decoder_labels, *(name for _, own in groups for name in own)}
        return _Steps(names, decoder_labels, groups, [name for name in names if name not in done])

    def _infer_roles(self, sample: DataSample) -> None:
        """Give a role to each column that has none."""
        self.roles = {**self._role_inference.roles(sample), **self.roles}
        if self._padding_free:
            self._check_padding_free(sample)
        for name in sample.features:
            group = self.roles[name].group
            if self.roles[name].kind is RoleKind.IDS and group is not None and not self._has_documents(group):
                # A new dict, since another thread may be reading the old one.
                self._tokens = {**self._tokens, group: self._padding_planner.tokens(group, self.roles, sample)}

    def _check_no_placeholders(self, columns: Mapping[str, Cells]) -> None:
        """Refuse placeholder tokens whose media are missing. A model would treat them as ordinary tokens."""
        if "input_ids" in columns and any(np.isin(row, self._placeholders).any() for row in columns["input_ids"].rows):
            raise ProcFeaturesError(
                f"These rows have tokens that stand for column {media_in(self.roles)[0]!r}, and lack that column. A "
                f"trainer may have dropped it. {KEEP_MEDIA}"
            )

    def _check_padding_free(self, sample: DataSample) -> None:
        """`padding_free=True` can join only the columns that have a value for each token of one text."""
        others = [n for n, role in self.roles.items() if role.kind is RoleKind.TOKEN_INDEX or role.group != MAIN]
        others = [name for name in others if name in sample.features and self.takes(name)]
        others = [name for name in others if name not in sample.by_document]
        others = [name for name in others if sample.rank(name) or _model_name(name, self.roles) == "labels"]
        if "input_ids" not in sample.features or sample.rank("input_ids") != 1:
            raise ProcFeaturesError("padding_free=True needs a column 'input_ids' with one text in each row.")
        if others:
            raise ProcFeaturesError(
                f"padding_free=True joins the rows, and column {others[0]!r} belongs to a whole row and not to its "
                "tokens. Remove one of the two."
            )

    def _column(self, name: str, columns: Mapping[str, Cells]) -> object:
        kind = self.roles[name].kind
        if kind is RoleKind.TARGET:
            return collate_target(target_named(self.roles[name].target), name, columns, self.target_settings)
        if kind is RoleKind.CLASS_NAMES:
            return numbered(name, columns[name].rows, self._model_info)
        if name in LABELS:
            self._media.check_frame_labels(name, columns[name])
        if kind is RoleKind.CLASSES:
            return self._media.stack(name, columns[name], np.dtype(np.int64))
        if kind is RoleKind.SCORES:
            return self._media.stack(name, columns[name], np.dtype(np.float32))
        return self._media.collate(name, columns)

    def _tensor(self, name: str, value: object, columns: Mapping[str, Cells]) -> Any:
        if not isinstance(value, np.ndarray):
            return value
        if name in LABELS:
            return torch.from_numpy(value.astype(np.float32, copy=False) if value.dtype.kind == "f" else value)
        tensor = torch.from_numpy(value)
        return tensor.bfloat16() if name in columns and columns[name].bfloat16 else tensor


def _model_name(name: str, batch: Mapping[str, object]) -> str:
    return "labels" if name in LABELS and "labels" not in batch else name
