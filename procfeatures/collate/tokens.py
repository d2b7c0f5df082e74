"""Pads one group of token columns: a text's ids, and the masks, positions and labels that go with them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from procfeatures.collate.cells import Cells
from procfeatures.collate.model_info import ModelInfo
from procfeatures.collate.packed_attention import DOCUMENT_INDEX, NeedsModel, as_documents, restarts, with_axes
from procfeatures.collate.special_tokens import SpecialTokens
from procfeatures.collate.tree_attention import tree_arguments
from procfeatures.columns.packs import unmarked
from procfeatures.columns.padding import Padding, check_arrays, pad_and_join
from procfeatures.columns.roles import DECODER, DOCUMENT_LENGTHS, IGNORED, MAIN, Group, Role, RoleKind
from procfeatures.columns.views import stack
from procfeatures.compat.tensors import to_numpy
from procfeatures.errors import ProcFeaturesError, cannot_collate
from procfeatures.read.trl import KEEP_MEDIA

_LABELS = (RoleKind.TOKEN_LABELS, RoleKind.NEXT_TOKENS)


@dataclass(frozen=True)
class Tokens:
    """How one group of columns is padded. `PaddingPlanner` chooses these settings."""

    group: Group
    special_tokens: SpecialTokens
    multiple: int | None
    model: ModelInfo | None
    left: bool
    #: Whether padding that is stored on the other side is moved to this one.
    moves_padding: bool
    #: Whether to add `position_ids`, without which a model would count the padding on the left.
    adds_positions: bool
    #: Whether a missing `attention_mask` may be added, and whether it is added even to a batch without padding.
    takes_mask: bool
    always_masks: bool
    #: Whether the rows are known to hold several documents, and the error to raise for such rows, if any.
    has_documents: bool
    documents_error: str | None
    trees_error: str | None
    #: Whether all rows are joined into one.
    padding_free: bool
    are_prompts: bool = False
    #: Whether the rows are packs from `pack`, which hold no padding.
    are_packs: bool = False
    #: The error to raise for a batch that has padding, if the model would misread it.
    padding_error: str | None = None

    def collate(self, columns: Mapping[str, Cells], roles: Mapping[str, Role]) -> dict[str, object]:
        ids = columns[self.group.ids]
        if _has_choices(ids.rows[0]):
            return self._collate_choices(columns, roles)
        if self.has_documents:
            columns = self._with_positions(columns, roles)
            roles = {**roles, self._positions: Role(RoleKind.POSITIONS, self.group)}
        if self.padding_free:
            columns = self._as_one_row(columns, roles)
        padding = Padding(columns[self.group.ids].lengths(self.group.ids), self.multiple, self.left)
        batch = {name: self._pad(name, cells, roles[name], padding) for name, cells in columns.items()}
        if self.padding_error and not self._real_tokens(batch, padding).all():
            raise ProcFeaturesError(self.padding_error)
        if self.moves_padding:
            self._move_padding(batch, roles, padding)
        labels = [name for name in columns if roles[name].kind in _LABELS]
        positions = batch.get(self._positions)
        if not labels and positions is None and self._mask in batch and not self.adds_positions:
            return dict(batch)
        real = self._real_tokens(batch, padding)
        for name in labels:
            _ignore_padding(batch[name], real, roles[name].kind)
        if positions is not None and positions.ndim == 2:
            starts = restarts(positions, real)
            if self.has_documents or starts.any():
                return self._as_documents(batch, roles, real, starts)
        if self.takes_mask and self._mask not in batch and (self.always_masks or not real.all()):
            batch[self._mask] = real.astype(np.int64)
        if self.adds_positions and positions is None:
            batch[self._positions] = np.maximum(real.cumsum(1, np.int64) - 1, 0)
        return dict(batch)

    def fills(self, roles: Mapping[str, Role]) -> dict[str, tuple[int, bool]]:
        """For each column that is padded with a single number: that number, and whether it goes on the left."""
        own = {name: role for name, role in roles.items() if role.group == self.group}
        fills: dict[str, object] = {name: role.fill for name, role in own.items() if role.kind is RoleKind.PER_TOKEN}
        fills |= {name: IGNORED for name, role in own.items() if role.kind in _LABELS}
        fills |= {self.group.ids: self.special_tokens.pad, self._mask: 0, self._positions: 0, DOCUMENT_INDEX: 0}
        if self.padding_free:
            fills.setdefault("labels", IGNORED)
        if self.left and any(role.kind is RoleKind.TOKEN_INDEX for role in own.values()):
            return {}  # More padding on the left would shift the token indices.
        return {name: (fill if isinstance(fill, int) else 0, self.left) for name, fill in fills.items()}

    @property
    def _mask(self) -> str:
        return self.group.column("attention_mask")

    @property
    def _positions(self) -> str:
        return self.group.column("position_ids")

    def _with_positions(self, columns: Mapping[str, Cells], roles: Mapping[str, Role]) -> dict[str, Cells]:
        """Add `position_ids` if they are missing, or refuse the batch if they cannot be rebuilt.

        A trainer drops the columns that it does not know, and without its positions a pack would be one document.
        """
        kept = {name: cells for name, cells in columns.items() if roles[name].kind is not RoleKind.DOCUMENTS}
        lengths = columns[self.group.ids].lengths(self.group.ids)
        if self._positions in columns:
            own = columns[self._positions]
            if getattr(own.rows[0], "ndim", 1) == 1 and own.lengths(self._positions) != lengths:
                raise ProcFeaturesError(
                    f"These packs have another number of tokens than of {self._positions!r}. A trainer may have cut "
                    f"them. {KEEP_MEDIA}"
                )
            return kept
        documents = self.group.column(DOCUMENT_LENGTHS)
        if any(len(row) and row[0] < 0 for row in columns[self.group.ids].rows):
            raise ProcFeaturesError(
                f"These packs share prefixes, and lack the column {self._positions!r} that shows how. A trainer may "
                f"have dropped it. {KEEP_MEDIA}"
            )
        if documents in columns:
            rows = [np.concatenate([np.arange(length) for length in row]) for row in columns[documents].rows]
        elif self._positions in roles or documents in roles:
            raise ProcFeaturesError(
                f"The dataset's rows hold several documents, and these lack the column {self._positions!r} that keeps "
                "them apart. If they are packs, a trainer dropped it, as Trainer does for a model that takes no "
                "positions: give each document its own row. If they are not, keep their 'attention_mask'."
            )
        else:
            rows = [np.arange(length) for length in lengths]
        return {**kept, self._positions: Cells(rows, np.dtype(np.int64))}

    def _as_one_row(self, columns: Mapping[str, Cells], roles: Mapping[str, Role]) -> dict[str, Cells]:
        """Concatenate the rows, without their stored padding."""
        padding = Padding(columns[self.group.ids].lengths(self.group.ids), None, False)
        padded = {name: self._pad(name, cells, roles[name], padding) for name, cells in columns.items()}
        real = self._real_tokens(padded, padding)
        positions = padded[self._positions]
        # The stored positions counted left padding.
        positions -= np.take_along_axis(positions, real.argmax(1)[:, None], 1)
        return {name: Cells([array[real]], array.dtype) for name, array in padded.items()}

    def _pad(self, name: str, cells: Cells, role: Role, padding: Padding) -> np.ndarray:
        if role.kind is RoleKind.TOKEN_INDEX:
            return _moved_indices(name, cells, padding)
        if role.kind is RoleKind.POSITIONS and getattr(cells.rows[0], "ndim", 1) > 1:
            return self._positions_by_axis(name, cells, role, padding)
        lengths = cells.lengths(name)
        if lengths != padding.lengths:
            row = next(row for row, length in enumerate(lengths) if length != padding.lengths[row])
            raise cannot_collate(
                name,
                f"should have a value for each token, and row {row} of this batch has {lengths[row]} for the "
                f"{padding.lengths[row]} in {self.group.ids!r}",
            )
        if role.kind is RoleKind.ATTENTION and cells.rows[0].ndim == 2:  # a token-to-token mask
            sizes = {1: padding.width, 2: padding.width}
            return pad_and_join([row[None] for row in cells.rows], 0, 0, padding.left, cells.dtype, sizes)
        if role.kind in _LABELS:
            return padding.apply(cells.rows, IGNORED, np.float32 if cells.dtype.kind == "f" else np.int64)
        if role.kind is RoleKind.IDS and padding.is_needed:
            return padding.apply(cells.rows, self._pad_id(), cells.dtype)
        return padding.apply(cells.rows, role.fill if isinstance(role.fill, int) else np.array(role.fill), cells.dtype)

    def _move_padding(self, batch: dict[str, np.ndarray], roles: Mapping[str, Role], padding: Padding) -> None:
        """Rotate each row of a padded batch, in place, until its tokens reach the end that has no padding."""
        real = self._real_tokens(batch, padding)
        shifts = real[:, ::-1].argmax(1) if self.left else -real.argmax(1)
        if not shifts.any():
            return
        if self.takes_mask:
            batch.setdefault(self._mask, real.astype(np.int64))
        for row in np.flatnonzero(shifts):
            padding.places[row] = np.roll(padding.places[row], shifts[row])
            for name, array in batch.items():
                kind = roles[name].kind if name in roles else RoleKind.ATTENTION
                if kind is RoleKind.TOKEN_INDEX:
                    is_inside = (array[row] >= 0) & (array[row] < padding.width)
                    array[row] = np.where(is_inside, np.maximum(array[row] + shifts[row], 0), array[row])
                elif kind is RoleKind.POSITIONS:
                    array[..., row, :] = np.roll(array[..., row, :], shifts[row], -1)
                else:
                    axes = tuple(range(array.ndim - 1)) if kind is RoleKind.ATTENTION else 0
                    array[row] = np.roll(array[row], shifts[row], axes)

    def _positions_by_axis(self, name: str, cells: Cells, role: Role, padding: Padding) -> np.ndarray:
        """Qwen's models take a position for each of several axes, and those come before the batch's axis."""
        check_arrays(name, cells.rows)
        rows = [row.reshape(-1, row.shape[-1]) for row in cells.rows]
        axes = [Cells([row[axis] for row in rows], cells.dtype) for axis in range(len(rows[0]))]
        return np.stack([self._pad(name, axis, role, padding) for axis in axes])

    def _real_tokens(self, batch: Mapping[str, np.ndarray], padding: Padding) -> np.ndarray:
        """A mask of the tokens that are not padding, whether added for this batch or stored with the row."""
        if self._mask in batch:
            return batch[self._mask] != 0 if batch[self._mask].ndim == 2 else padding.places
        # T5's decoder starts with the pad token, and a document may end with it.
        may_end_document = self.has_documents and self.special_tokens.pad_is_text and not self.padding_free
        if self.group == DECODER or self.special_tokens.pad is None or self.are_packs or may_end_document:
            return padding.places
        return padding.places & ~self.special_tokens.padded(batch[self.group.ids])

    def _as_documents(
        self, batch: dict[str, np.ndarray], roles: Mapping[str, Role], real: np.ndarray, starts: np.ndarray
    ) -> dict[str, object]:
        positions = batch[self._positions]
        are_trees = self.group == MAIN and bool((batch[MAIN.ids][positions == 0] < 0).any())
        if error := self.trees_error if are_trees else self.documents_error:
            raise NeedsModel(error) if are_trees and self.model is None else ProcFeaturesError(error)
        limit = None if self.model is None else self.model.longest_pack
        if limit is not None and positions.shape[1] > limit and starts.any():
            raise ProcFeaturesError(
                f"The model scales its attention by each token's place in the row once that is past {limit:,}, and "
                f"these documents share a row of {positions.shape[1]:,} tokens. Pack at most {limit:,} tokens together."
            )
        positions[~real] = 0  # Each padding token is a document of its own.
        batch.pop(self._mask, None)
        for name in batch:
            if roles[name].kind is RoleKind.NEXT_TOKENS:
                batch[name][starts] = IGNORED
        if are_trees:
            assert self.model is not None
            batch[MAIN.ids] = unmarked(batch[MAIN.ids])
            return {**batch, **with_axes(positions, self.model), **tree_arguments(positions, self.model)}
        return {**batch, **(as_documents(positions, self.model) if self.group == MAIN else {})}

    def _collate_choices(self, columns: Mapping[str, Cells], roles: Mapping[str, Role]) -> dict[str, object]:
        """Rows of several sequences each, as in multiple choice, are padded as one batch of all the sequences."""
        rows = columns[self.group.ids].rows
        counts = set(map(len, rows))
        if len(counts) > 1:
            raise ProcFeaturesError(
                f"Cannot collate column {self.group.ids!r}: its rows hold {sorted(counts)} sequences. Give each as "
                "many."
            )
        batch = self.collate({name: _flattened(cells) for name, cells in columns.items()}, roles)
        arrays = {name: array for name, array in batch.items() if isinstance(array, np.ndarray)}
        return {name: array.reshape(len(rows), -1, *array.shape[1:]) for name, array in arrays.items()}

    def _pad_id(self) -> int:
        if (pad := self.special_tokens.pad) is not None:
            return pad
        if self.has_documents:
            return 0  # Each padding token is a document of its own, so any id will do.
        if self.are_prompts and (end := self.special_tokens.end) is not None:
            return end  # `generate` pads with it too.
        if self.special_tokens.tokenizer is None:
            raise cannot_collate(self.group.ids, "has rows of different lengths, and no processor was given to pad it")
        raise ProcFeaturesError(
            f"Column {self.group.ids!r} needs padding, but the tokenizer has no pad token. Give it one, as in "
            "tokenizer.pad_token = tokenizer.eos_token."
        )


def _ignore_padding(labels: np.ndarray, real: np.ndarray, kind: RoleKind) -> None:
    labels[~real] = IGNORED
    if kind is RoleKind.NEXT_TOKENS:
        # A row's first token is not predicted when alone, so it must not be predicted from left padding.
        labels[:, 1:][~real[:, :-1]] = IGNORED


def _moved_indices(name: str, cells: Cells, padding: Padding) -> np.ndarray:
    """Shift token indices to match the padded rows.

    An index past its row's end, which a model ignores, stays past it.
    """
    check_arrays(name, cells.rows)
    if len({row.shape for row in cells.rows}) > 1:
        raise cannot_collate(name, "has another number of indices in each row")
    indices = stack(list(cells.rows), np.dtype(np.int64))
    lengths = np.reshape(padding.lengths, (-1, *[1] * (indices.ndim - 1)))
    moved = indices + (padding.width - lengths)
    return np.where(indices >= (0 if padding.left else lengths), moved, indices)


def _has_choices(row: object) -> bool:
    if isinstance(row, list):
        return bool(row) and all(isinstance(item, list) or getattr(item, "ndim", 0) == 1 for item in row)
    return getattr(row, "ndim", 0) == 2


def _flattened(cells: Cells) -> Cells:
    flat = Cells.of([to_numpy(choice) for row in cells.rows for choice in row])
    return flat if cells.dtype is None else Cells(flat.rows, cells.dtype)
