"""Batches of packs with images, video or audio: the positions of Qwen's models, and the trial of a model on one."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from datasets import Dataset

from procfeatures.collate.model_info import ModelInfo
from procfeatures.collate.model_probe import LEAK, relative_error
from procfeatures.collate.model_runner import Runner
from procfeatures.collate.packed_attention import FOR_DOCUMENTS, NeedsModel
from procfeatures.collate.special_tokens import SpecialTokens
from procfeatures.collate.tree_attention import tree_arguments, why_no_trees
from procfeatures.columns.packs import pack_of, rows_in
from procfeatures.columns.roles import media_in
from procfeatures.compat.hf_stream import Row
from procfeatures.errors import ProcFeaturesError, cause, logger
from procfeatures.read.sample import rows_at, sample_rows
from procfeatures.sources import Source

Batch = dict[str, Any]

_STREAMED_PACKS = (1, 4, 64)  # how many packs of a stream are read, in turn, to find one with media
_EXTRA_TOKENS = 3


@dataclass
class MediaPacks:
    model: ModelInfo | None
    #: The columns that have an entry for each document, and the outputs of the processor's parts for media.
    columns: frozenset[str]
    outputs: frozenset[str]
    is_tried: bool = False
    needs_mask: bool = False

    def try_model(
        self,
        runner: Runner,
        collate: Callable[[Sequence[Row]], Batch],
        sources: Iterable[Source],
        special: SpecialTokens,
    ) -> None:
        """Raises unless the model keeps apart the rows of a batch that `collate` makes."""
        row = _row_with_media(sources)
        if row is None:
            raise ProcFeaturesError(
                "The model must be tried on a pack with media, and none was found. Shuffle a stream so that one comes "
                "early, or remove the empty columns before pack."
            )
        self.is_tried = True
        self.needs_mask = _needs_own_mask(runner, collate, row, self.columns, special)

    def finish(self, batch: Batch) -> Batch:
        """Refuse a batch of packs that only a trial could vouch for, and give media their positions or their mask."""
        has_media = not self.columns.isdisjoint(batch)
        # Qwen's processors make a grid for each image, and their models need positions along its axes even for text.
        needs_axes = self.model is None and any(name.endswith("grid_thw") for name in self.outputs)
        if needs_axes or (has_media and not self.is_tried):
            raise NeedsModel(
                "Models that take media differ in how they keep the rows of a pack apart, and some cannot. Make the "
                "Collator with these packs, and with model=."
            )
        if self.model is None or not has_media:
            return batch
        _place_media_positions(batch, self.model)
        return _with_own_mask(batch, self.model) if self.needs_mask and media_in(batch) else batch


def _place_media_positions(batch: Batch, model: ModelInfo) -> None:
    """Fill in the three axes that follow the text's positions with what the model would count for each row alone."""
    if model.position_module is None or not any(name.endswith("grid_thw") for name in batch):
        return
    if "attention_mask" in batch:
        raise ProcFeaturesError(
            f"{model.name} cannot take packs that share prefixes in one batch with packs that have media. Pack all "
            "rows without share_prefixes."
        )
    shell: Any = object.__new__(model.position_module)  # The method reads only the configuration.
    vars(shell)["config"] = model.config
    taken = inspect.signature(shell.get_rope_index).parameters
    text = batch["position_ids"][0].flatten()
    starts = (text == 0).nonzero().flatten()
    lengths = starts.diff(append=torch.tensor([len(text)]))
    # A lone token, such as padding, is at 0 on every axis. Each other document becomes one row of a padded batch.
    counted = (lengths > 1).repeat_interleave(lengths)
    mask = torch.arange(int(lengths.max())) < lengths[lengths > 1, None]
    arguments = {name: value for name, value in batch.items() if name in taken}
    for name in arguments.keys() & {"input_ids", "mm_token_type_ids"}:
        arguments[name] = batch[name].new_zeros(mask.shape).masked_scatter(mask, batch[name].flatten()[counted])
    positions, _ = shell.get_rope_index(**arguments, attention_mask=mask.long())
    batch["position_ids"][1:].view(3, -1)[:, counted] = positions[:, mask].to(text.dtype)


def _row_with_media(sources: Iterable[Source]) -> Row | None:
    """The shortest row with media in the first pack that has one."""
    for source in sources:
        if isinstance(source, Dataset):
            packs = (rows_at(source, [index], None)[index] for index in range(len(source)))
        else:
            packs = (pack for count in _STREAMED_PACKS for pack in sample_rows(source, count).values())
        for pack in packs:
            rows = [row for row in rows_in(pack) if any(row[name] is not None for name in media_in(row))]
            if rows:
                return min(rows, key=lambda row: len(row["input_ids"]))
    return None


def _with_own_mask(batch: Batch, model: ModelInfo) -> Batch:
    """The batch with a mask that keeps documents apart, and lets the tokens of one image see each other.

    Gemma 3 needs it. Its own mask for a pack looks for every document's images where the first document has them.
    """
    positions = batch["position_ids"].numpy()
    is_image = batch["token_type_ids"].numpy() == 1
    starts = is_image & ((positions == 0) | ~np.roll(is_image, 1, axis=1))
    images = np.where(is_image, starts.cumsum(1), 0)
    return {**_without(batch, FOR_DOCUMENTS), **tree_arguments(positions, model, images)}


def _needs_own_mask(
    runner: Runner,
    collate: Callable[[Sequence[Row]], Batch],
    row: Row,
    by_document: Collection[str],
    special: SpecialTokens,
) -> bool:
    """Whether the model keeps the rows of a pack apart only `_with_own_mask`. Raises if it does in neither way.

    Two packs of one shape end in `row`. Before it is a longer row, whose words, media and their places all differ.
    """
    length = len(row["input_ids"])
    single = _without(_taken(collate([pack_of([row], by_document)]), runner), ("position_ids", *FOR_DOCUMENTS))
    own = np.arange(length)
    extra = np.full(_EXTRA_TOKENS, length - 1)
    firsts = [_with_tokens(row, np.concatenate(parts), by_document) for parts in ((extra, own), (own, extra))]
    one, other = (_taken(collate([pack_of([first, row], by_document)]), runner) for first in firsts)
    start = length + _EXTRA_TOKENS
    ways = {False: [one, _with_other_start(other, start, special)]}
    if "token_type_ids" in one and one["position_ids"].ndim == 2 and why_no_trees(runner.info) is None:
        ways[True] = [_with_own_mask(batch, ModelInfo.of(runner.model)) for batch in ways[False]]
    leaks = {}
    try:
        with runner.evaluating():
            alone = runner(single).scores[:, :length]
            for way, batches in ways.items():
                first, second = (runner(batch).scores[:, start : start + length] for batch in batches)
                leaks[way] = (
                    relative_error(first, second) if relative_error(first, alone) <= runner.tolerance else np.inf
                )
                if leaks[way] <= LEAK:
                    break
    except Exception as error:
        raise _refusal(runner, f"fails on such a pack ({cause(error)})") from error
    best = min(leaks, key=leaks.__getitem__)
    if not leaks[best] <= (runner.tolerance if runner.rounds_unevenly else LEAK):
        raise _refusal(runner, "was tried on such a pack, and does not keep them apart")
    if runner.note:
        logger.warning("%s That copy keeps apart the rows of a pack with media.", runner.note)
    return best


def _with_tokens(row: Row, places: np.ndarray, by_document: Collection[str]) -> Row:
    return {name: value if name in by_document else value[places] for name, value in row.items()}


def _without(batch: Batch, names: Collection[str]) -> Batch:
    return {name: value for name, value in batch.items() if name not in names}


def _taken(batch: Batch, runner: Runner) -> Batch:
    return _without(runner.taken(batch), ["labels"])


def _with_other_start(batch: Mapping[str, Any], length: int, special: SpecialTokens) -> Batch:
    """A pack of two rows with equal media, in which the first row's words are reversed and its media are negated."""
    ids = batch["input_ids"].clone()
    words = torch.from_numpy(np.flatnonzero(~np.isin(ids[0, :length].numpy(), list(special.controls))))
    ids[0, words] = ids[0, words.flip(0)]
    changed = {**batch, "input_ids": ids}
    for name in media_in(batch):
        if isinstance(batch[name], torch.Tensor) and batch[name].is_floating_point():
            changed[name] = batch[name].clone()
            changed[name][: len(batch[name]) // 2] *= -1
    return changed


def _refusal(runner: Runner, fault: str) -> ProcFeaturesError:
    note = f" {runner.note}" if runner.note else ""
    return ProcFeaturesError(
        f"These packs hold several rows with media. {runner.info.name} {fault}.{note} Train on the rows without pack."
    )
