"""`show`: some rows as the model will get them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from itertools import islice

import numpy as np
from datasets import ClassLabel, Dataset, Features

from procfeatures.collate.collator import Collator
from procfeatures.columns.packs import rows_in, shares_prefixes
from procfeatures.columns.roles import DOCUMENT_LENGTHS, IGNORED, LABELS, Group, RoleKind
from procfeatures.compat.global_state import keep_random_state
from procfeatures.compat.hf_processor import HFProcessor
from procfeatures.compat.hf_stream import Row
from procfeatures.compat.tensors import to_numpy
from procfeatures.display.media import MediaFigures
from procfeatures.display.page import Block, Figure, Page
from procfeatures.display.text import passage
from procfeatures.errors import ProcFeaturesError
from procfeatures.processor import parts_of
from procfeatures.read.sample import is_stored, rows_at
from procfeatures.sources import Data, Source, features_of, splits_of
from procfeatures.stream_restarts import check_starts_over

_FIRST_ROWS = range(4)
_TOKEN_LABELS = (RoleKind.NEXT_TOKENS, RoleKind.TOKEN_LABELS)
_SHOWN_AS_VALUES = (RoleKind.CLASS_NAMES, RoleKind.CLASSES, RoleKind.SCORES, RoleKind.TOKEN_INDEX)


def show(dataset: Data, processor: HFProcessor, rows: int | Iterable[int] = _FIRST_ROWS) -> Page:
    """Rebuild what the model will get from the processed tensors: text, images and audio, with their labels.

    Args:
        dataset: The processed dataset, or a `DatasetDict` of them.
        processor: The processor that made it.
        rows: Which rows of each split. An augmented row that is listed twice is augmented twice.

    Returns:
        A page that prints as text, shows as HTML in a notebook, and has `.save(path)`.

    Example:
        >>> from datasets import Dataset
        >>> from transformers import AutoTokenizer
        >>> from procfeatures import map_with_processor, show
        >>> tokenizer = AutoTokenizer.from_pretrained("openai-community/gpt2")
        >>> dataset = Dataset.from_dict({"prompt": ["Two and two:"], "completion": [" four"]})
        >>> show(map_with_processor(dataset, tokenizer, labels="completion"), tokenizer)
        Row 0
        input_ids: 6 tokens, 2 with loss
          Two and two:⟦ four<|endoftext|>⟧
        Tensors: input_ids (6,), attention_mask (6,), labels (6,)
    """
    wanted = list(rows) if isinstance(rows, Iterable) else [rows]
    if not all(isinstance(index, (int, np.integer)) for index in wanted):
        raise ProcFeaturesError(f"rows takes the indices of rows, such as range(4), not {rows!r:.80}.")
    viewer = _Viewer(dataset, processor)
    shown = []
    for split, source in splits_of(dataset).items():
        found = _read(source, list(map(int, wanted)))
        if rows is not _FIRST_ROWS and (missing := set(wanted) - {index for index, _ in found}):
            where = "The dataset" if split is None else f"Split {split!r}"
            raise ProcFeaturesError(f"{where} has no row {min(missing)}. Choose others in rows=.")
        for index, row in found:
            title = f"Row {index}" if split is None else f"Row {index} of {split}"
            shown.append((title, list(viewer.blocks(row, features_of(source)))))
    return Page(shown)


def _read(source: Source, wanted: list[int]) -> list[tuple[int, Row]]:
    """Read the wanted rows that exist, each with its index."""
    with keep_random_state():
        if not isinstance(source, Dataset):
            check_starts_over(source)
            stream = enumerate(islice(source, max([0, *wanted]) + 1))
            kept = {index: row for index, row in stream if index in wanted}
            return [(index, kept[index]) for index in wanted if index in kept]
        present = [index for index in wanted if -len(source) <= index < len(source)]
        if is_stored(source):
            return [(index, rows_at(source, [index], None)[index]) for index in present]
        return [(index, source[index]) for index in present]


class _Viewer:
    def __init__(self, dataset: Data, processor: HFProcessor) -> None:
        parts = parts_of(processor)
        self.collator = Collator(dataset, processor)
        self.tokenizer = parts.get("text")
        self.is_multimodal = len(parts) > 1
        self.roles = self.collator.roles
        self.figures = MediaFigures(parts, self.roles, self.collator.target_settings)

    def blocks(self, row: Row, features: Features) -> Iterator[Block]:
        row = {name: value for name, value in row.items() if value is not None and self.collator.takes(name)}
        if {DOCUMENT_LENGTHS, "position_ids"} <= row.keys() and (self.is_multimodal or shares_prefixes(row)):
            yield from self._rows_of_pack(row)
            return
        yield from self._media(row)
        kinds = {name: role.kind for name, role in self.roles.items() if name in row}
        # Collating changes labels: it removes the loss from padding, for example. Only a model can number class names.
        batch = self.collator([{name: row[name] for name in row if kinds.get(name) is not RoleKind.CLASS_NAMES}])
        for name, kind in kinds.items():
            if kind is RoleKind.IDS and self.tokenizer is not None:
                yield from self._texts(name, batch)
            elif kind is RoleKind.TEXT and self.tokenizer is not None:
                ids = to_numpy(_in_batch(name, batch))[0]
                yield passage(name, self.tokenizer, ids[ids != IGNORED], ids[ids != IGNORED])
            elif kind in _SHOWN_AS_VALUES:
                yield Figure(f"{name}: {_value(row[name], features.get(name))}")
        shapes = [f"{name} {tuple(value.shape)}" for name, value in row.items() if getattr(value, "ndim", 0)]
        yield Figure(
            f"Tensors: {', '.join(shapes)}" if shapes else "No tensors. Pass the result of map_with_processor."
        )

    def _media(self, row: Row) -> Iterator[Block]:
        for name in row:
            if "pixel_values" in name or name.endswith("patches"):
                yield self.figures.pixels(name, row)
            elif name.endswith(("input_values", "input_features")):
                yield self.figures.audio(name, row)

    def _rows_of_pack(self, pack: Row) -> Iterator[Block]:
        """Each row of a pack with its media, and without the tokens that it shares with an earlier row."""
        lengths = to_numpy(pack[DOCUMENT_LENGTHS]).tolist()
        for number, (row, own) in enumerate(zip(rows_in(pack), lengths, strict=True)):
            yield from self._media({name: value for name, value in row.items() if value is not None})
            shared = len(row["input_ids"]) - own
            title = f"document {number}, after {shared:,} shared tokens" if shared else f"document {number}"
            labels = row["labels"][shared:] if "labels" in row else None
            yield passage(title, self.tokenizer, row["input_ids"][shared:], labels)

    def _texts(self, name: str, batch: Mapping[str, object]) -> Iterator[Block]:
        """The passages for a column of ids. A multiple-choice row has several."""
        ids = to_numpy(batch[name])
        group = self.roles[name].group
        assert isinstance(group, Group)
        own = [other for other, role in self.roles.items() if role.group == group and role.kind in _TOKEN_LABELS]
        beside = [_in_batch(own[0], batch) if own else None, batch.get(group.column("position_ids"))]
        arrays = [to_numpy(each) if getattr(each, "shape", None) == ids.shape else None for each in beside]
        for at in np.ndindex(ids.shape[:-1]):
            yield passage(name, self.tokenizer, ids[at], *(None if each is None else each[at] for each in arrays))


def _in_batch(name: str, batch: Mapping[str, object]) -> object:
    return batch.get("labels" if name in LABELS else name)


def _value(value: object, feature: object) -> str:
    plain = to_numpy(value).tolist()
    if isinstance(feature, ClassLabel) and 0 <= plain < feature.num_classes:
        return f"{plain} ({feature.names[plain]})"
    return f"{plain!s:.200}"
