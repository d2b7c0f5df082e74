"""Infers what a label column of integer vectors means.

The same name and feature may hold token labels, next tokens, a target text, several classes or multi-hot classes.
"""

from __future__ import annotations

import numpy as np
from datasets import ClassLabel

from procfeatures.collate.data_sample import DataSample, has_constant_padding
from procfeatures.collate.model_info import ModelInfo, Task
from procfeatures.collate.special_tokens import SpecialTokens
from procfeatures.columns.features import innermost
from procfeatures.columns.read_dtypes import PADDED, id_of
from procfeatures.columns.roles import IGNORED, LABELS, Group, RoleKind
from procfeatures.errors import ProcFeaturesError

# Any text has many token ids above this, and few tasks have this many classes.
_LARGE_TOKEN_ID = 256
# Tasks often have fewer classes than this, and texts with fewer tokens may be equally long by chance.
_SMALL_COUNT = 32


class LabelVectors:
    """The sampled rows of one such column, along with the token ids of its group if it has one."""

    def __init__(self, name: str, group: Group | None, sample: DataSample, special_tokens: SpecialTokens) -> None:
        self.name = name
        self.group = group
        self.sample = sample
        self.special_tokens = special_tokens
        self.leaf = innermost(sample.features[name])
        self.rows = sample.values(name) if group is None else sample.sequences(name, group.ids)
        self.rows = [row for row in self.rows if isinstance(row, np.ndarray)]  # The others are refused in a batch.
        self.ids = [] if group is None else sample.token_sequences(name, group.ids)
        self.is_per_token = group is not None and sample.is_per_token(name, group.ids)
        self._masks = [] if group is None else sample.real_tokens(name, group, special_tokens)
        self.is_main = name == "labels" or (name in LABELS and "labels" not in sample.features)
        self._leave_out_odd_rows()
        self.values = np.concatenate([np.empty(0, np.int64), *self.rows])
        self.has_one_length = len(set(map(len, self.rows))) <= 1

    def kind(self, model: ModelInfo | None) -> RoleKind:
        if self.is_main and model is not None and not model.shifts_labels and model.task == "next token":
            return self._for_unshifted(model)
        if self.is_main and model is not None and model.task != "other":
            return self._for_task(model.task)
        if self.group is None:
            return self._without_ids()
        if self.is_per_token and self._copies_ids(0):
            is_edited = any(
                ((row != ids) & (row != IGNORED)).any() for row, ids in zip(self.rows, self.ids, strict=True)
            )
            if is_edited and self._ends_in_special_token() and not self.special_tokens.is_for_encoders:
                return RoleKind.TEXT  # a corrected text that happens to be as long
            return RoleKind.TOKEN_LABELS if self.special_tokens.is_for_encoders else RoleKind.NEXT_TOKENS
        if self.is_per_token and (self._copies_ids(1) or self._has_inner_ignored()):
            return RoleKind.TOKEN_LABELS
        if self._is_text():
            return RoleKind.TEXT
        if self.is_per_token:
            return self._for_equal_lengths() if self.has_one_length else RoleKind.TOKEN_LABELS
        if self.has_one_length:
            return self._for_fixed_vector()
        if self.is_main and model is None:
            raise self._not_per_token()
        return RoleKind.SEQUENCE

    def _leave_out_odd_rows(self) -> None:
        """If nearly all rows have a label for each token, ignore the others. They are refused when they are batched."""
        if self.is_per_token or len(self.rows) != len(self.ids):
            return
        good = [at for at, (row, ids) in enumerate(zip(self.rows, self.ids, strict=True)) if len(row) == len(ids)]
        if len(good) >= 0.9 * len(self.rows) and len({len(self.rows[at]) for at in good}) > 1:
            self.rows = [self.rows[at] for at in good]
            self.ids = [self.ids[at] for at in good]
            self._masks = [self._masks[at] for at in good]
            self.is_per_token = True

    def _for_unshifted(self, model: ModelInfo) -> RoleKind:
        """The role for a language model that predicts each label at its own token."""
        kind = self._for_task("per token")
        if kind is RoleKind.TOKEN_LABELS and self._copies_ids(0) and "perm_mask" not in self.sample.features:
            raise ProcFeaturesError(
                f"Column {self.name!r} is a copy of the ids, and {model.name} does not shift its labels, so it would "
                "learn to repeat each token. Label each token with the next one, or mask the tokens that have labels."
            )
        return kind

    def _for_task(self, task: Task) -> RoleKind:
        if task == "per frame":
            return RoleKind.SEQUENCE
        if task == "text":
            return RoleKind.TEXT
        if task == "classes":
            if not self.has_one_length:
                raise ProcFeaturesError(
                    f"Column {self.name!r} holds lists of different lengths, and the model classifies whole rows. "
                    "For several classes a row, store a 0 or 1 for every class."
                )
            return self._for_fixed_vector()
        if self.group is None:  # such as a model that writes a caption, and whose rows have no prompt
            return self._without_ids()
        if not self.is_per_token:
            raise self._not_per_token()
        return RoleKind.NEXT_TOKENS if task == "next token" and not self._copies_ids(1) else RoleKind.TOKEN_LABELS

    def _without_ids(self) -> RoleKind:
        could_be_text = self.special_tokens.tokenizer is not None and not isinstance(self.leaf, ClassLabel)
        if self.has_one_length and not (
            could_be_text and not self._is_multi_hot() and (self._ends_in_special_token() or self._could_vary())
        ):
            return self._for_fixed_vector()
        if could_be_text:
            return RoleKind.TEXT if self.is_main or self._is_text() else RoleKind.SEQUENCE
        return RoleKind.OTHER

    def _for_fixed_vector(self) -> RoleKind:
        if not self.is_main:
            return RoleKind.OTHER
        return RoleKind.SCORES if self._is_multi_hot() else RoleKind.CLASSES

    def _for_equal_lengths(self) -> RoleKind:
        """The role when all sampled rows have the same number of tokens and of labels, so lengths tell nothing."""
        assert self.group is not None
        if IGNORED in self.values:
            return RoleKind.TOKEN_LABELS
        if not all(real.all() for real in self._masks):
            return RoleKind.TOKEN_LABELS if has_constant_padding(self.rows, self._masks) else self._for_fixed_vector()
        # `map_with_processor` puts passed-through columns first. Those existed before the tokens, so are not per token.
        columns = list(self.sample.features)
        if columns.index(self.name) < columns.index(self.group.ids) and len(self.rows[0]) < _SMALL_COUNT:
            return self._for_fixed_vector()
        # Long rows have equal lengths only if the text was cut into blocks.
        if not self._is_multi_hot() or len(self.rows[0]) >= _SMALL_COUNT:
            return RoleKind.TOKEN_LABELS
        if getattr(self.sample.features[self.name], "length", -1) > 0:
            return self._for_fixed_vector()
        raise ProcFeaturesError(
            f"Column {self.name!r} holds {len(self.rows[0])} zeros and ones in each row, and each row has as many "
            "tokens, so they may be one for each class or one for each token. Pass model= to decide it. Or store "
            f"classes as floats, or give special tokens the label {IGNORED}."
        )

    def _not_per_token(self) -> ProcFeaturesError:
        counts = [(len(row), len(ids)) for row, ids in zip(self.rows, self.ids, strict=False)]
        labels, tokens = next((pair for pair in counts if pair[0] != pair[1]), counts[0])
        return ProcFeaturesError(
            f"Column {self.name!r} has {labels} labels in a row of {tokens} tokens, so they are not one for each "
            'token. If they are one for each word, process the words with processor_kwargs={"is_split_into_words": '
            "True}. If they list a row's classes, store a 0 or 1 for every class. If they are a text for an "
            'encoder-decoder, pass that as model=. To have them padded as they are, rename them, as to "own_labels".'
        )

    def _is_multi_hot(self) -> bool:
        return self.has_one_length and self.values.size > len(self.rows) and bool(np.isin(self.values, (0, 1)).all())

    def _copies_ids(self, shift: int) -> bool:
        """Whether most labels equal the token id `shift` positions later, and the labels end where the text does."""
        same = 0
        counted = 0
        for row, ids, real in zip(self.rows, self.ids, self._masks, strict=False):
            labels = row[: len(row) - shift]
            ids = ids[shift:]
            real = real[shift:]
            differ = (labels != ids) & (labels != IGNORED)
            is_pad = labels == self.special_tokens.pad
            if (differ & (is_pad == real)).any():
                return False  # another text, padded to the same length
            counted += (real & (labels != IGNORED)).sum()
            same += (real & (labels == ids)).sum()
        return bool(same > counted / 2)

    def _has_inner_ignored(self) -> bool:
        """Whether a real token has no label and a later one has, as after a prompt or within a word."""
        for row, real in zip(self.rows, self._masks, strict=False):
            ignored = row[real] == IGNORED
            if (ignored[:-1] & ~ignored[1:]).any():
                return not (self.special_tokens.pads_left and self._ends_in_special_token())
        return False

    def _has_large_values(self) -> bool:
        values = self.values[~np.isin(self.values, [IGNORED, *self.special_tokens.specials])]
        return values.size > 0 and bool(np.percentile(values, 75) >= _LARGE_TOKEN_ID)

    def _ends_in_special_token(self) -> bool:
        """Whether each row ends in a special token, as the tokenizer ends every text, with tokens before it."""
        ending = self.special_tokens.affixes[1]
        if not ending:
            return False
        if (
            self.values.max(initial=0) < _SMALL_COUNT
        ):  # T5 ends a text with 1 and pads it with 0, which are classes too.
            could_be_classes = self.values.max(initial=0) < 2 or (self.is_per_token and not self.has_one_length)
            return not could_be_classes and all(row[-1:].tolist() == ending[-1:] and row.min() > 0 for row in self.rows)
        texts = [row[(row != IGNORED) & ~self.special_tokens.padded(row)] for row in self.rows]
        return all(text[-1] in self.special_tokens.specials for text in texts if text.size)

    def _is_text(self) -> bool:
        if isinstance(self.leaf, ClassLabel) or self.special_tokens.tokenizer is None:
            return False
        if self._ends_in_special_token():
            return True
        if self.is_per_token and not self.has_one_length:
            return False
        return self._has_large_values() and (not self.has_one_length or self._could_vary())

    def _could_vary(self) -> bool:
        """Whether the rows have one length only because they were padded, or because there is a single row."""
        padded = [self.special_tokens.padded(row).sum() > 1 or IGNORED in row for row in self.rows]
        return len(self.rows) == 1 or id_of(self.leaf).startswith(PADDED) or sum(padded) > len(padded) / 2
