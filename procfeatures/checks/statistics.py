"""Computes the statistics of one split, and finds the faults in its values."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np
from datasets import ClassLabel

from procfeatures.checks.answers import AnswerEnds
from procfeatures.checks.report import Faults, Tally, single_value
from procfeatures.checks.scan import ScanChunk
from procfeatures.collate.model_info import ModelLimits
from procfeatures.collate.special_tokens import SpecialTokens
from procfeatures.columns.features import innermost
from procfeatures.columns.packs import unmarked
from procfeatures.columns.roles import DOCUMENT_LENGTHS, IGNORED, LABELS, Group, Role, RoleKind
from procfeatures.columns.shapes import rank_of
from procfeatures.columns.vectors import Vectors
from procfeatures.compat.hf_dataset import Feature
from procfeatures.compat.hf_stream import Row
from procfeatures.targets.base import TargetSettings
from procfeatures.targets.registry import target_named

_FIX_VOCABULARY = "Use the processor of the model's own checkpoint, or resize its embeddings."
_FIX_ROWS = "Fix or remove those rows."
_FIX_LENGTH = "Truncate them, with truncation and max_length in processor_kwargs."
_PAGE = 1000  # Layout models take boxes in thousandths of the page.


class Statistics:
    """Accumulates the chunks of a split. Each column of each row must be added only once."""

    def __init__(
        self,
        features: Mapping[str, Feature],
        roles: Mapping[str, Role],
        special_tokens: SpecialTokens,
        limits: ModelLimits,
        target_settings: TargetSettings,
        stacked: Collection[str],
    ) -> None:
        self.features = features
        self.roles = roles
        self.special_tokens = special_tokens
        self.limits = limits
        self.target_settings = target_settings
        #: The columns whose rows must all be equally long.
        self.stacked = stacked
        self.faults = Faults()
        self._shapes = Faults()
        self._lengths: dict[str, Tally] = defaultdict(Tally)
        self._classes: dict[str, Tally] = defaultdict(Tally)
        self._unknown: Counter[str] = Counter()
        self._tokens: Counter[str] = Counter()
        self._with_loss: Counter[str] = Counter()
        self._answers: dict[str, AnswerEnds] = {}
        #: For the labels that must vary, a few of their values and how many there are in all.
        self._values: dict[str, set[float]] = defaultdict(set)
        self._counts: Counter[str] = Counter()

    def add_values(self, chunk: ScanChunk) -> None:
        for path, vectors in chunk.vectors.items():
            role = self.roles[path.partition(".")[0]]
            if vectors.values.dtype.kind == "f":
                broken = vectors.rows_with(~np.isfinite(vectors.values))
                self.faults.add(path, broken, "values that are NaN, infinite or None", _FIX_ROWS)
            if role.kind is RoleKind.CLASSES and self._has_choices:
                self._add_choices(path, vectors, chunk)
                self._add_row_classes(path, vectors, IGNORED)  # The right choice may always come first.
            elif role.kind is RoleKind.CLASSES:
                self.add_classes(path, vectors, IGNORED)
            elif path.endswith("class_labels"):  # A row may have no objects.
                self._count_classes(path, vectors, IGNORED)
            elif role.kind is RoleKind.TARGET:
                target_named(role.target).check(path, vectors, self.target_settings, self)
            elif role.kind is RoleKind.SCORES:
                self._add_scores(path, vectors)
            elif role.kind is RoleKind.TEXT:
                self._add_text(path, vectors, chunk)
            elif role.group is not None and role.group.ids in chunk.vectors:
                self._add_tokens(path, vectors, role.kind, role.group, chunk)

    def add_lengths(self, chunk: ScanChunk) -> None:
        frames = self.limits.video_frames
        for name, lengths in chunk.lengths.items():
            is_stacked = name in self.stacked
            if is_stacked or name in LABELS or self.roles[name].group is not None:
                for length in np.unique(lengths if is_stacked else np.minimum(lengths, 0)).tolist():
                    rows = chunk.rows[lengths == length] if is_stacked or length < 0 else chunk.rows[lengths >= 0]
                    self._shapes.add(name, rows, "None" if length < 0 else f"{length} values", _FIX_ROWS)
            if frames and name == "pixel_values" and rank_of(self.features[name]) == 4:
                what = f"another number of frames than the model's {frames}"
                self.faults.add(name, chunk.rows[lengths != frames], what, f"Sample {frames} from each video.")

    def add_shapes(self, rows: Mapping[int, Row]) -> None:
        if (frames := self.limits.audio_frames) and "input_features" in self.features:
            odd = [index for index, row in rows.items() if np.shape(row["input_features"])[-1:] != (frames,)]
            what = f"another number of frames than the model's {frames:,}"
            self.faults.add("input_features", np.array(odd), what, "Let the feature extractor pad each audio clip.")

    def add_problem(self, path: str, rows: np.ndarray, what: str, fix: str) -> None:
        self.faults.add(path, rows, what, fix)

    def add_classes(self, path: str, labels: Vectors, ignored: int) -> None:
        self._add_row_classes(path, labels, ignored)
        self._add_variety(path, labels.values[labels.values != ignored])

    def _add_variety(self, path: str, values: np.ndarray) -> None:
        self._counts[path] += values.size
        if values.size and len(self._values[path]) < 2:
            self._values[path] |= {values.min().item(), values.max().item()}

    @property
    def _has_choices(self) -> bool:
        return "input_ids" in self.features and rank_of(self.features["input_ids"]) == 2

    def _add_row_classes(self, path: str, labels: Vectors, ignored: int) -> None:
        self._count_classes(path, labels, ignored)
        without = np.setdiff1d(labels.rows, labels.rows_with(labels.values != ignored))
        self.faults.add(path, without, "no class at all", _FIX_ROWS)

    def lines(self) -> list[str]:
        found: dict[str, list[str]] = defaultdict(list)
        for name, tally in self._lengths.items():
            if tally:
                found[name] += [tally.as_lengths("tokens"), self._at_the_limit(tally)]
        for name, count in self._with_loss.items():
            found[name].append(f"{count / max(self._tokens[name], 1):.1%} of tokens carry loss")
        for name, count in self._unknown.items():
            found[name].append(f"{count / max(self._tokens[name], 1):.2%} unknown tokens")
        for path, tally in self._classes.items():
            if tally:
                leaf = innermost(self.features.get(path))
                found[path].append(tally.as_classes(leaf.names if isinstance(leaf, ClassLabel) else ()))
        return [f"{name}: {'; '.join(figures)}" for name, figures in found.items()]

    def problems(self) -> list[str]:
        unknown = [
            f"Most tokens in column {name!r} are unknown to the tokenizer. Check the texts' language and case."
            for name, count in self._unknown.items()
            if count > self._tokens[name] / 2 and self.roles[name].kind is RoleKind.IDS
        ]
        constant = [
            single_value(path, self._class_name(path, *values))
            for path, values in self._values.items()
            if len(values) == 1 and self._counts[path] > 1 and min(values) >= 0
        ]
        unfinished = [problem for answers in self._answers.values() for problem in answers.problems()]
        return [*self.faults.sentences(), *self._shapes.unusual().sentences(), *unknown, *constant, *unfinished]

    def _class_name(self, path: str, value: float) -> str | float:
        leaf = innermost(self.features.get(path))
        return leaf.names[int(value)] if isinstance(leaf, ClassLabel) and value < leaf.num_classes else value

    def _at_the_limit(self, tally: Tally) -> str:
        """Truncation leaves many rows at one length, be it the model's limit or one of the user's."""
        longest = max(tally)
        limits = [self.limits.tokens, self.limits.label_tokens]
        limits.append(getattr(self.special_tokens.tokenizer, "model_max_length", None))
        what = "the limit" if longest in limits else "the longest length"
        return f"{tally[longest]:,} ({tally[longest] / tally.total():.1%}) at {what}"

    def _add_tokens(self, name: str, vectors: Vectors, kind: RoleKind, group: Group, chunk: ScanChunk) -> None:
        ids = chunk.vectors[group.ids]
        base = group.base(name)
        is_flat = rank_of(self.features[name]) == rank_of(self.features[group.ids])
        if (
            kind not in (RoleKind.TOKEN_INDEX, RoleKind.DOCUMENTS)
            and is_flat
            and not np.array_equal(vectors.lengths, ids.lengths)
        ):
            uneven = (
                vectors.rows[vectors.lengths != ids.lengths] if len(vectors.rows) == len(ids.rows) else ids.rows[:0]
            )
            self.faults.add(name, uneven, f"another length than {group.ids!r}", "Give each token one value.")
            return
        if kind is RoleKind.IDS and "position_ids" in chunk.vectors:  # A pack that shares prefixes marks its first id.
            values = vectors.values.copy()
            firsts = vectors.starts[vectors.lengths > 0]
            values[firsts] = unmarked(values[firsts])
            vectors = replace(vectors, values=values)
        if base in self.limits.ids and group.ids not in self.limits.own_ids:
            self._add_range(name, vectors, self.limits.ids[base], self.limits.placeholders, "ids", _FIX_VOCABULARY)
        if kind is RoleKind.IDS:
            self._add_ids(name, vectors, group, chunk)
        elif kind in (RoleKind.TOKEN_LABELS, RoleKind.NEXT_TOKENS) and is_flat:
            self._add_token_labels(name, vectors, kind, group, chunk)
        elif kind is RoleKind.TOKEN_INDEX and np.array_equal(vectors.rows, ids.rows):
            outside = (vectors.values < 0) | (vectors.values >= np.repeat(ids.lengths, vectors.lengths))
            fix = "The model learns nothing from it. Count tokens, not characters, and point at token 0 for no answer."
            self.faults.add(name, vectors.rows_with(outside), "a position outside the row's tokens", fix)
            starts = chunk.vectors.get("start_positions")
            if name == "end_positions" and starts is not None and starts.values.shape == vectors.values.shape:
                self.faults.add(
                    name, vectors.rows_with(vectors.values < starts.values), "an end before its start", _FIX_ROWS
                )
        elif base == "bbox":
            outside = vectors.rows_with((vectors.values < 0) | (vectors.values > _PAGE))
            self.faults.add(name, outside, "boxes outside the page", f"Scale them to lie from 0 to {_PAGE}.")

    def _add_ids(self, name: str, ids: Vectors, group: Group, chunk: ScanChunk) -> None:
        real = self._real_tokens(group, chunk)
        lengths = ids.lengths if real is None else ids.count(real)
        self._lengths[name].add(lengths)
        self._add_unknown(name, ids.values, ids.values.size if real is None else int(real.sum()))
        self.faults.add(name, ids.rows[lengths == 0], "no tokens", _FIX_ROWS)
        positions = chunk.vectors.get(group.column("position_ids"))
        if self.limits.tokens and name not in self.limits.own_ids:
            what = f"more tokens than the model's {self.limits.tokens:,}"
            self.faults.add(name, _longer(ids, positions, self.limits.tokens), what, _FIX_LENGTH)
        if short := self.limits.short_tokens:
            documents = len(ids.rows) if positions is None else np.count_nonzero(positions.values == 0)
            long = _longer(ids, positions, short)
            if len(long) < documents:
                what = f"over {short:,} tokens, which makes LongRoPE read the shorter rows of a batch differently,"
                self.faults.add(name, long, what, f"{_FIX_LENGTH} Or train on long and short rows separately.")

    def _add_token_labels(self, name: str, labels: Vectors, kind: RoleKind, group: Group, chunk: ScanChunk) -> None:
        real = self._real_tokens(group, chunk)
        counted = labels.values != IGNORED
        if real is not None:
            counted &= real
        if kind is RoleKind.NEXT_TOKENS:  # Nothing predicts the first token of a document.
            counted[labels.starts[labels.lengths > 0]] = False
            if real is not None:
                counted[1:] &= real[:-1]
            positions = chunk.vectors.get(group.column("position_ids"))
            depths = np.arange(counted.size) - np.repeat(labels.starts, labels.lengths)
            if positions is not None and positions.values.size == counted.size:
                depths = positions.values
            counted &= depths != 0
            self._add_unknown_targets(name, labels, counted)
            if self.special_tokens.end is not None:
                answers = self._answers.setdefault(name, AnswerEnds(name, self.special_tokens.controls))
                answers.add_conversations(chunk.vectors[group.ids], counted, real, depths)
        self._add_loss(name, labels, counted, counted.size if real is None else int(real.sum()))
        if labels.values.dtype.kind == "f":
            return
        is_vocabulary = kind is RoleKind.NEXT_TOKENS or (
            self.limits.outputs is not None and self.limits.classes is None
        )
        if not is_vocabulary:
            self._add_variety(name, labels.values[counted])
            self._count_classes(
                name, replace(labels, values=np.where(counted, labels.values, np.int64(IGNORED))), IGNORED
            )
        elif name in LABELS:
            self._add_range(name, labels, self.limits.outputs, (IGNORED,), "ids", _FIX_VOCABULARY)

    def _add_text(self, name: str, labels: Vectors, chunk: ScanChunk) -> None:
        pads = labels.values == self.special_tokens.pad
        counted = (labels.values != IGNORED) & ~pads
        lengths = labels.count(counted)
        if self.special_tokens.pad == getattr(self.special_tokens.tokenizer, "eos_token_id", None):
            lengths += labels.count(pads) > 0  # The first pad token is the text's EOS.
        self._lengths[name].add(lengths)
        self._add_unknown(name, labels.values, int(lengths.sum()))
        self._add_unknown_targets(name, labels, counted)
        if ending := self.special_tokens.affixes[1]:
            self._answers.setdefault(name, AnswerEnds(name, ending)).add_targets(labels, lengths)
        self.faults.add(name, labels.rows[lengths == 0], "no token that carries loss", _FIX_ROWS)
        self._add_range(name, labels, self.limits.outputs, (IGNORED, self.special_tokens.pad), "ids", _FIX_VOCABULARY)
        if most := self.limits.label_tokens:
            widths = labels.lengths - labels.count(labels.values == self.special_tokens.decoder_start)
            what = f"more tokens than the model's {most:,}"
            self.faults.add(name, labels.rows[widths > most], what, "Shorten or remove those rows.")
        samples = chunk.lengths.get("input_values")
        if self.limits.ctc_frames and samples is not None and len(samples) == len(lengths):
            too_long = labels.rows[lengths > self.limits.ctc_frames(samples)]
            self.faults.add(name, too_long, "more tokens than the model makes frames of the audio", _FIX_ROWS)

    def _add_loss(self, name: str, labels: Vectors, counted: np.ndarray, tokens: int) -> None:
        self._tokens[name] += tokens
        self._with_loss[name] += int(counted.sum())
        without_loss = np.setdiff1d(labels.rows, labels.rows_with(counted))
        self.faults.add(
            name, without_loss, "no token that carries loss", "Truncation may have cut it off. " + _FIX_ROWS
        )

    def _add_unknown(self, name: str, ids: np.ndarray, tokens: int) -> None:
        self._tokens[name] += tokens
        if (unknown := self.special_tokens.unknown) is not None:
            self._unknown[name] += int(np.count_nonzero(ids == unknown))

    def _add_unknown_targets(self, name: str, labels: Vectors, counted: np.ndarray) -> None:
        """A model copes with a few unknown tokens in its input. In a target, it learns to write them."""
        if (unknown := self.special_tokens.unknown) is not None:
            fix = (
                "The model would learn to write the unknown token. Check the case, and replace the characters that "
                "the tokenizer lacks or add them with tokenizer.add_tokens and resize_token_embeddings."
            )
            self.faults.add(name, labels.rows_with(counted & (labels.values == unknown)), "unknown tokens", fix)

    def _count_classes(self, path: str, labels: Vectors, ignored: int) -> None:
        self._classes[path].add(labels.values[labels.values != ignored])
        is_the_models = path in LABELS or path.endswith("class_labels")
        fix = "Number the classes from 0, and give the model as many in num_labels."
        self._add_range(path, labels, self.limits.classes if is_the_models else None, (ignored,), "classes", fix)

    def _add_choices(self, path: str, labels: Vectors, chunk: ScanChunk) -> None:
        if path in LABELS and "input_ids" in chunk.lengths:
            choices = dict(zip(chunk.rows.tolist(), chunk.lengths["input_ids"].tolist(), strict=True))
            beyond = labels.values >= np.repeat([choices[row] for row in labels.rows.tolist()], labels.lengths)
            self.faults.add(path, labels.rows_with(beyond), "a class beyond its row's choices", "Number them from 0.")

    def _add_scores(self, name: str, scores: Vectors) -> None:
        self._add_variety(name, scores.values)
        if rank_of(self.features[name]) != 1:
            return
        if np.isin(scores.values, (0, 1)).all():
            columns = np.arange(scores.values.size) - np.repeat(scores.starts, scores.lengths)
            self._classes[name].add(columns[scores.values == 1])
        if classes := self.limits.classes:
            what = f"another number of values than the model's {classes} classes"
            self.faults.add(name, scores.rows[scores.lengths != classes], what, "Set its num_labels to match.")

    def _add_range(
        self, path: str, vectors: Vectors, size: int | None, allowed: tuple[int | None, ...], what: str, fix: str
    ) -> None:
        outside = vectors.values < 0
        if size is not None:
            outside |= vectors.values >= size
        for value in allowed:
            outside &= vectors.values != value
        bounds = "below 0" if size is None else f"outside the model's 0 to {size - 1:,}"
        self.faults.add(path, vectors.rows_with(outside), f"{what} {bounds}", fix)

    def _real_tokens(self, group: Group, chunk: ScanChunk) -> np.ndarray | None:
        """Which of a group's tokens are not padding. None if all are."""
        ids = chunk.vectors[group.ids]
        mask = chunk.vectors.get(group.column("attention_mask"))
        if mask is not None and mask.values.size == ids.values.size:
            return None if mask.values.all() else mask.values != 0
        tokenizer = self.special_tokens.tokenizer
        are_packs = group.column(DOCUMENT_LENGTHS) in self.features
        if tokenizer is None or are_packs or self.special_tokens.pad in (None, tokenizer.eos_token_id):
            return None
        return ids.values != self.special_tokens.pad


def _longer(ids: Vectors, positions: Vectors | None, most: int) -> np.ndarray:
    """The rows with a document of more than `most` tokens. A row that has positions may hold several."""
    return ids.rows[ids.lengths > most] if positions is None else positions.rows_with(positions.values >= most)
