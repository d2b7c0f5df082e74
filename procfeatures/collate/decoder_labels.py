"""Pads labels whose length is independent of the input's: target texts and spectrograms.

A decoder reads them from the left, so they are padded on the right.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch

from procfeatures.collate.cells import Cells
from procfeatures.collate.model_info import ModelInfo, frame_step, text_fill
from procfeatures.collate.special_tokens import SpecialTokens
from procfeatures.columns.padding import Padding
from procfeatures.columns.roles import DECODER, IGNORED, LABELS, MAIN, RoleKind

_MASK = DECODER.column("attention_mask")


@dataclass(frozen=True)
class DecoderLabels:
    special_tokens: SpecialTokens
    multiple: int | None
    model: ModelInfo | None

    def collate(self, name: str, kind: RoleKind, columns: Mapping[str, Cells]) -> dict[str, object]:
        """Pad one column of labels, and add the decoder's inputs that are derived from it."""
        if kind is RoleKind.FRAMES:
            return self._frames(name, columns)
        if kind is RoleKind.TEXT:
            return self._text(name, columns)
        cells = columns[name]
        return {name: Padding(cells.lengths(name), self.multiple, False).apply(cells.rows, IGNORED, np.int64)}

    def _text(self, name: str, columns: Mapping[str, Cells]) -> dict[str, object]:
        columns[name].lengths(name)  # Raises if a row is not an array.
        # If the user stored decoder inputs, they line up with the stored labels, so the labels must not move.
        may_move = DECODER.ids not in columns
        rows = [self._without_pads(row, may_move) for row in columns[name].rows]
        if MAIN.ids not in columns:
            rows = [row[1:] if len(row) and row[0] == self.special_tokens.decoder_start else row for row in rows]
        labels = Padding(list(map(len, rows)), self.multiple, False).apply(rows, IGNORED, np.int64)
        batch: dict[str, object] = {name: labels}
        if name not in LABELS:
            return batch
        if may_move and _MASK in columns:
            # Attend to everything up to the last label, including a prompt that carries no loss.
            batch[_MASK] = np.logical_or.accumulate(labels[:, ::-1] != IGNORED, 1)[:, ::-1].astype(np.int64)
        if may_move and self.model and (ids := self.model.decoder_input_ids(torch.from_numpy(labels))) is not None:
            batch[DECODER.ids] = ids
        labels[labels == IGNORED] = text_fill(self.model)
        return batch

    def _without_pads(self, row: np.ndarray, move: bool) -> np.ndarray:
        """Replace a row's stored padding with -100. With `move`, also move that padding to the end."""
        pads = self.special_tokens.padded(row)
        row = np.where(pads, np.int64(IGNORED), row)
        if not move or not len(row) or not (pads[0] or self.special_tokens.pads_left):
            return row
        return np.roll(row, -int(np.argmax(row != IGNORED)))

    def _frames(self, name: str, columns: Mapping[str, Cells]) -> dict[str, object]:
        cells = columns[name]
        padding = Padding(cells.lengths(name), frame_step(self.model), False)
        labels = padding.apply(cells.rows, IGNORED, np.float32)
        real = padding.places.astype(np.int64)
        if _MASK in columns and columns[_MASK].lengths(_MASK) == padding.lengths:
            real = padding.apply(columns[_MASK].rows, 0, np.int64)
        labels[real == 0] = IGNORED
        return {name: labels, _MASK: real} if _MASK in columns else {name: labels}
