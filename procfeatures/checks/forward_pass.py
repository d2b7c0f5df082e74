"""Running a model on a few rows of a split: alone, as a batch, and with other labels."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from procfeatures.checks.report import rows_text
from procfeatures.checks.short_rows import short_rows
from procfeatures.collate.collator import Collator
from procfeatures.collate.model_probe import LEAK, relative_error
from procfeatures.collate.model_runner import Outputs, Runner
from procfeatures.columns.roles import DECODER, IGNORED, MAIN, TOKEN_INDICES, Group, RoleKind, group_of, groups_in
from procfeatures.compat.hf_stream import Row
from procfeatures.errors import ProcFeaturesError, cause
from procfeatures.hashing.equality import same_bits

Batch = dict[str, Any]

_TOLERANCE = 1e-3


@dataclass
class ForwardPass:
    """What running the model showed."""

    problems: list[str] = field(default_factory=list)
    lines: list[str] = field(default_factory=list)
    #: Whether the model gave a loss. None if it was not run, or if the rows are for a loss of the user's own.
    has_loss: bool | None = None


def check_forward_pass(
    runner: Runner, rows: Mapping[int, Row], collator: Collator, collator_without_model: Collator | None
) -> ForwardPass:
    """`collator_without_model` was not given `model=`."""
    columns = list(next(iter(rows.values())))
    main = runner.model.main_input_name
    if main in columns or MAIN.ids in columns:
        return _Trial(runner, collator, MAIN).run(rows, collator_without_model)
    groups = [group for group in groups_in(columns) if group != DECODER]
    groups = groups or [Group(name.removesuffix(main)) for name in columns if name.endswith(main)]
    if not groups:
        return ForwardPass(
            [f"The model takes {main!r}, and the columns are {columns}. Map with the model's processor."]
        )
    # The user's own code gives each set of columns to the model, as for preferences or embeddings.
    passes = [_Trial(runner, collator, group, groups).run(rows, collator_without_model) for group in groups]
    problems = dict.fromkeys(problem for each in passes for problem in each.problems)
    line = f"the model was run on {' and on '.join(group.column(main) for group in groups)}; the loss is your own"
    return ForwardPass(list(problems), [line])


@dataclass(frozen=True)
class _Trial:
    """Runs the model on one group of columns, and those that belong to none of `groups`."""

    runner: Runner
    collator: Collator
    group: Group
    groups: Sequence[Group] = ()

    def run(self, sampled: Mapping[int, Row], collator_without_model: Collator | None) -> ForwardPass:
        chosen = short_rows(sampled, self.collator, self.group, self.runner.info)
        rows = list(chosen.values())
        where = rows_text(sorted(chosen), len(chosen))
        try:
            with self.runner.evaluating():
                batches = [self._batch(self.collator, [row]) for row in rows]
                alone = list(map(self.runner, batches))
                has_loss = any(outputs.loss is not None for outputs in alone)
                problem = self._loss_problem(batches, alone, where)
                if problem is None:
                    expected = [self._by_row(*pair)[0] for pair in zip(batches, alone, strict=True)]
                    problem = self._padding_problem(rows, expected, collator_without_model if has_loss else None, where)
        except ProcFeaturesError as error:
            return ForwardPass([str(error)])
        except Exception as error:
            who = "The model" if self.runner.copy_reason is None else "A tiny copy of the model"
            return ForwardPass([f"{who} fails on {where}, with the columns {list(rows[0])}: {cause(error)}"])
        return ForwardPass([] if problem is None else [problem], has_loss=has_loss)

    def _batch(self, collator: Collator, rows: Sequence[Row]) -> Batch:
        """The batch that the model gets. `Trainer` drops the columns that it does not name."""
        batch = collator(rows)
        shared = {name: value for name, value in batch.items() if group_of(name, self.groups) is None}
        own = {self.group.base(name): batch[name] for name in batch if group_of(name, self.groups) == self.group}
        return self.runner.taken({**shared, **own})

    def _loss_problem(self, batches: list[Batch], alone: list[Outputs], where: str) -> str | None:
        scored = [(batch, each) for batch, each in zip(batches, alone, strict=True) if each.loss is not None]
        if not all(np.isfinite(each.loss or 0) for _, each in scored):
            return f"The model's loss is not finite on some of {where}. Check their labels and its weights."
        labelled = [(batch, each) for batch, each in scored if _has_labels(batch) and _is_uneven(each)]
        if labelled and all(self.runner(_relabelled(batch)).loss == each.loss for batch, each in labelled):
            return (
                f"The model's loss on {where} stays the same when the labels change, so it would not learn from them. "
                "Check its class, num_labels and problem_type."
            )
        predicts_next = any(role.kind is RoleKind.NEXT_TOKENS for role in self.collator.roles.values())
        if predicts_next and labelled and all(self._is_unshifted(*pair) for pair in labelled):
            return (
                f"The model does not shift its labels, and those of {where} are a copy of the ids, so it would learn "
                "to repeat each token. Label each token with the next one."
            )
        if predicts_next and labelled and self._sees_ahead(*labelled[0]):
            return (
                f"The model's outputs on {where} depend on later tokens, so it would read each label instead of "
                "predicting it. Use a causal model. An encoder such as BERT needs is_decoder=True."
            )
        return None

    def _sees_ahead(self, batch: Batch, outputs: Outputs) -> bool:
        """Whether changing the last token that has a label changes the scores of the tokens before it."""
        ids = batch.get("input_ids")
        labels = batch.get("labels")
        if ids is None or getattr(labels, "shape", None) != ids.shape or outputs.scores.shape[:2] != ids.shape:
            return False
        last = int(torch.nonzero(batch["labels"][0] != IGNORED).max())
        changed = ids.clone()
        changed[0, last] = ids[0, last] // 2 + 1
        scores = self.runner({**batch, "input_ids": changed}).scores
        allowed = self.runner.tolerance if self.runner.rounds_unevenly else LEAK
        return last > 0 and relative_error(scores[:, :last], outputs.scores[:, :last]) > allowed

    def _is_unshifted(self, batch: Batch, outputs: Outputs) -> bool:
        """Whether the loss is that of each token's logits on its own label, and not on the next."""
        labels = batch.get("labels")
        logits = outputs.scores
        if not self.runner.info.generates or getattr(labels, "shape", None) != logits.shape[:-1] or not outputs.loss:
            return False
        assert labels is not None
        own = torch.nn.functional.cross_entropy(logits[0], labels[0])
        shifted = torch.nn.functional.cross_entropy(logits[0, :-1], labels[0, 1:])
        margin = self.runner.tolerance * outputs.loss
        return bool(abs(own - outputs.loss) < margin / 4 and abs(shifted - outputs.loss) > margin)

    def _padding_problem(
        self, rows: list[Row], alone: list[torch.Tensor], collator_without_model: Collator | None, where: str
    ) -> str | None:
        if any(role.kind is RoleKind.FRAMES for role in self.collator.roles.values()):
            return None  # A spectrogram's decoder has dropout even in evaluation.
        found = f"The model's outputs for column {self.group.ids!r} differ between a batch and alone in {where}"
        if self._differs(self._batch(self.collator, rows), alone):
            return (
                f"{found}, so it does not mask this padding. Try the other padding_side on the tokenizer, or give all "
                'rows one length, with "padding": "max_length" in processor_kwargs.'
            )
        try:
            batch = None if collator_without_model is None else self._batch(collator_without_model, rows)
        except ProcFeaturesError:
            return None  # Nobody can train on such batches by mistake.
        if batch is not None and self._differs(batch, alone):
            return f'{found}, unless Collator is given model=. Pass it, or map with tokenizer.padding_side = "right".'
        return None

    def _by_row(self, batch: Batch, outputs: Outputs) -> list[torch.Tensor]:
        """The scores at each row's tokens that are not padding."""
        scores = outputs.scores
        labels = batch.get("labels")
        task = self.runner.info.task
        if task == "text" and isinstance(labels, torch.Tensor) and scores.shape[:2] == labels.shape:
            return [row[real] for row, real in zip(scores, labels != IGNORED, strict=True)]
        mask = batch.get("attention_mask")
        is_per_token = task != "classes" and "return_loss" not in batch
        if is_per_token and isinstance(mask, torch.Tensor) and scores.shape[:2] == mask.shape:
            return [row[real] for row, real in zip(scores, mask != 0, strict=True)]
        return list(scores) or [scores]

    def _differs(self, batch: Batch, alone: list[torch.Tensor]) -> bool:
        """Whether token padding changes the outputs. Most models see the padding of images and audio by design."""
        together = self._by_row(batch, self.runner(batch))
        if "input_ids" not in batch or self.runner.model.main_input_name != "input_ids" or len(together) != len(alone):
            return False
        for found, expected in zip(together, alone, strict=True):
            found = found[: len(expected)]
            if found.shape == expected.shape and expected.numel():
                error = (found - expected).abs().max() / expected.abs().max()
                if error > max(_TOLERANCE, self.runner.tolerance):
                    return True
        return False


def _is_label(name: str) -> bool:
    return name in ("labels", "mask_labels", *TOKEN_INDICES)


def _has_labels(batch: Batch) -> bool:
    """An image without objects has no labels to change."""
    return not same_bits(_relabelled(batch), batch)


def _is_uneven(outputs: Outputs) -> bool:
    """Whether the scores differ enough to show in a rounded loss. A new head may score all classes alike."""
    scores = outputs.scores
    classes = 1 if scores.ndim == 4 else -1  # A segmentation model's classes come before the pixels.
    return scores.numel() == 1 or (scores.numel() > 1 and float(scores.std(classes).max()) > 0.05)


def _relabelled(batch: Batch) -> Batch:
    return {name: _other_labels(value) if _is_label(name) else value for name, value in batch.items()}


def _other_labels(labels: Any) -> object:
    """Labels that differ from these, and that any model which takes these takes too."""
    if isinstance(labels, list):
        return list(map(_other_labels, labels))
    if isinstance(labels, Mapping):  # An object's box changes. Its class may be the model's only one.
        return {name: _other_labels(value) if name == "boxes" else value for name, value in labels.items()}
    changed = labels / 2 + 1 / 128 if labels.is_floating_point() else (labels != 1).to(labels.dtype)
    return torch.where(labels == IGNORED, labels, changed)
