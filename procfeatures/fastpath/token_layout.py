"""How a Rust tokenizer makes a row of the tokens of one or two texts: truncation, special tokens and padding."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from tokenizers import Encoding

#: The outputs that a layout can make.
OUTPUTS = frozenset({"input_ids", "token_type_ids", "attention_mask", "special_tokens_mask"})


class Tokens(NamedTuple):
    """The tokens of many texts, concatenated, without special tokens or padding."""

    ids: np.ndarray
    #: The number of tokens of each text.
    lengths: np.ndarray
    #: Each token's offsets or word start, if those were asked for.
    positions: np.ndarray | None = None


class _Part(NamedTuple):
    """A stretch of every row: the tokens of text number `text`, or else repeats of the token `id`."""

    text: int | None
    id: int
    type_id: int
    is_padding: bool = False


@dataclass(frozen=True)
class Layout:
    parts: tuple[_Part, ...]
    #: The Rust tokenizer's settings of the same names.
    truncation: Mapping[str, Any] | None
    padding: Mapping[str, Any] | None

    @classmethod
    def of(cls, example: Encoding, truncation: Mapping[str, Any] | None, padding: Mapping[str, Any] | None) -> Layout:
        """`example` is a row that was neither truncated nor padded."""
        parts: list[_Part] = []
        for text, id, type_id in zip(example.sequence_ids, example.ids, example.type_ids, strict=True):
            if text is None or not parts or parts[-1].text != text:
                parts.append(_Part(text, id, type_id))
        if padding is not None:
            place = 0 if padding["direction"] == "left" else len(parts)
            parts.insert(place, _Part(None, padding["pad_id"], padding["pad_type_id"], is_padding=True))
        return cls(tuple(parts), truncation, padding)

    @cached_property
    def special_tokens(self) -> int:
        return sum(part.text is None and not part.is_padding for part in self.parts)

    @property
    def room(self) -> int | None:
        """How many tokens of the texts a row keeps. None for all."""
        return None if self.truncation is None else self.truncation["max_length"] - self.special_tokens

    @property
    def keeps_end(self) -> bool:
        return self.truncation is not None and self.truncation["direction"] == "left"

    def kept(self, lengths: Sequence[np.ndarray]) -> list[np.ndarray]:
        """How many tokens each text keeps. It is negative where the tokenizer would refuse to truncate the row."""
        room = self.room
        if self.truncation is None or room is None:
            return list(lengths)
        if self.truncation["strategy"] == "longest_first":
            if len(lengths) == 1:
                return [np.minimum(lengths[0], room)]
            first, second = lengths
            shorter = np.minimum(np.minimum(first, second), room // 2)
            longer = np.minimum(np.maximum(first, second), room - shorter)
            return [np.where(first > second, longer, shorter), np.where(first > second, shorter, longer)]
        excess = np.maximum(sum(lengths) - room, 0)
        cut = ("only_first", "only_second").index(self.truncation["strategy"])
        can_lose = lengths[cut] - 1 if cut < len(lengths) else 0
        is_refused = excess > np.maximum(can_lose, 0)
        return [np.where(is_refused, -1, each - excess * (number == cut)) for number, each in enumerate(lengths)]

    def rows(
        self, texts: Sequence[Tokens], names: Sequence[str], no_position: int
    ) -> tuple[dict[str, np.ndarray], Tokens] | None:
        """The concatenated values of each output, and the rows' tokens. None if the tokenizer would refuse a row.

        Special tokens and padding get `no_position` as their position.
        """
        kept = self.kept([text.lengths for text in texts])
        if self.truncation is not None and kept[0].min() < 0:
            return None
        sizes = self._sizes(kept)
        if len(self.parts) == 1 and self.truncation is None:
            tokens = texts[0]
        else:
            tokens = self._joined(texts, kept, sizes, no_position)
        values = {}
        for name in names:
            values[name] = tokens.ids if name == "input_ids" else self._flags(name, sizes, len(tokens.ids))
        return values, tokens

    def _sizes(self, kept: Sequence[np.ndarray]) -> np.ndarray:
        """The number of tokens in each part of each row."""
        sizes = np.ones((len(kept[0]), len(self.parts)), np.int64)
        for number, part in enumerate(self.parts):
            if part.text is not None:
                sizes[:, number] = kept[part.text]
            elif part.is_padding and self.padding is not None:
                multiple = self.padding["pad_to_multiple_of"] or 1
                length = -(-self.padding["length"] // multiple) * multiple
                sizes[:, number] = np.maximum(length - self.special_tokens - sum(kept), 0)
        return sizes

    def _joined(
        self, texts: Sequence[Tokens], kept: Sequence[np.ndarray], sizes: np.ndarray, no_position: int
    ) -> Tokens:
        ids = self._repeated([part.id for part in self.parts], sizes, np.int32)
        first = texts[0].positions
        positions = None if first is None else np.full((len(ids), *first.shape[1:]), no_position)
        starts = sizes.cumsum().reshape(sizes.shape) - sizes
        for number, part in enumerate(self.parts):
            if part.text is None:
                continue
            text = texts[part.text]
            counts = kept[part.text]
            sources = text.lengths.cumsum() - (counts if self.keeps_end else text.lengths)
            source = slice(None) if counts.sum() == len(text.ids) else _ranges(sources, counts)
            target = _ranges(starts[:, number], counts)
            ids[target] = text.ids[source]
            if positions is not None and text.positions is not None:
                positions[target] = text.positions[source]
        return Tokens(ids, sizes.sum(axis=1), positions)

    def _flags(self, name: str, sizes: np.ndarray, total: int) -> np.ndarray:
        """An output that has one value in each part."""
        if name == "token_type_ids":
            values = [part.type_id for part in self.parts]
        elif name == "attention_mask":
            values = [not part.is_padding for part in self.parts]
        else:
            values = [part.text is None for part in self.parts]
        return np.full(total, values[0], np.int8) if len(set(values)) == 1 else self._repeated(values, sizes, np.int8)

    @staticmethod
    def _repeated(values: Sequence[int], sizes: np.ndarray, dtype: type) -> np.ndarray:
        return np.array([values], dtype).repeat(len(sizes), axis=0).repeat(sizes.ravel())


def _ranges(starts: np.ndarray, counts: np.ndarray) -> np.ndarray | slice:
    """An index that takes `counts[i]` items from each of `starts[i]`."""
    if len(starts) == 1:
        return slice(starts[0], starts[0] + counts[0])
    index = (starts - counts.cumsum() + counts).repeat(counts)
    index += np.arange(len(index))
    return index
