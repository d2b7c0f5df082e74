"""Learns how a processor batches images, audio or videos, by calling it on made-up inputs."""

from __future__ import annotations

import warnings
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np

from procfeatures.collate.media_rules import Rule, is_mask, mask_of, rule_for
from procfeatures.collate.model_info import FOR_EACH_VIDEO
from procfeatures.columns.roles import media_in
from procfeatures.compat.global_state import keep_random_state
from procfeatures.compat.hf_processor import HFProcessor, SubProcessor
from procfeatures.compat.tensors import to_numpy
from procfeatures.modalities.base import ReadOptions
from procfeatures.modalities.registry import MEDIA
from procfeatures.processor import Processor, parts_of

Output = dict[str, Any]


def learn_rules(processor: HFProcessor, columns: Collection[str]) -> dict[str, Rule]:
    """The batching rule for each output of the processor's parts, apart from its tokenizer."""
    rules: dict[str, Rule] = {}
    for kind, part in parts_of(processor).items():
        if kind in MEDIA:
            with keep_random_state(), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                rules = {**_learn(_Experiment(kind, part, columns)), **rules}
    rules |= {name: Rule(rank=1) for name in FOR_EACH_VIDEO if name in columns}
    return {**_with_prefixes(rules, columns), **rules}


def _with_prefixes(rules: dict[str, Rule], columns: Collection[str]) -> dict[str, Rule]:
    """The same rules for each set of outputs that was stored under a prefix, such as "query_pixel_values"."""
    main = media_in(rules) or list(rules)[:1]
    others = [column for column in columns if column not in rules]
    prefixes = {column.removesuffix(name) for column in others for name in main if column.endswith(name)}
    prefixed = {}
    for prefix, (name, rule) in product(prefixes, rules.items()):
        covered = None if rule.mask_of is None else (prefix + rule.mask_of[0], *rule.mask_of[1:])
        prefixed[prefix + name] = replace(rule, mask_of=covered)
    return prefixed


class _Experiment:
    """One part of a processor, and its outputs for a few inputs of different sizes, each processed alone."""

    def __init__(self, kind: str, part: SubProcessor, columns: Collection[str]) -> None:
        self.kind = kind
        self.part = part
        self._processor = Processor(part)
        kwargs = self._processor.kwargs[kind]
        if kind == "videos":
            kwargs["do_sample_frames"] = False
        if (
            kind == "audio"
            and any(column.endswith("attention_mask") for column in columns)
            and "return_attention_mask" in self._processor.accepted(kind)
        ):
            kwargs["return_attention_mask"] = True
        self._takes_maps = "segmentation_maps" in self._processor.arguments()
        self._samples: list = []
        self.singles: list[Output] = []
        for sample in MEDIA[kind](self._processor, ReadOptions()).samples():
            if (output := self._call([sample])) is not None:
                self._samples.append(sample)
                self.singles.append(output)

    def batches(self) -> list[Output]:
        """The outputs for all the inputs at once, for each form of call that works. There is at least one."""
        outputs = [self._call(self._samples)]
        if self.kind == "images" and not self._takes_maps:
            # Given a flat list, some processors see one row of several images.
            outputs.insert(0, self._attempt({"images": [[sample] for sample in self._samples]}))
        if self.kind == "audio":
            outputs.append(self._call(self._samples, padding=True))
        batches = [output for output in outputs if output]
        return batches or [{}]

    def batch_with_empty_row(self) -> Output:
        output = self._attempt({"images": [self._samples[:1], []]}) if self.kind == "images" and self._samples else None
        return {} if output is None else output

    def _call(self, rows: Sequence, **kwargs: object) -> Output | None:
        arguments = {self.kind: list(rows), **kwargs}
        if self._takes_maps:
            maps = [np.asarray(row.convert("L")) // 128 + 1 for row in rows]
            if (output := self._attempt({**arguments, "segmentation_maps": maps})) is not None:
                return output
        return self._attempt(arguments)

    def _attempt(self, arguments: dict) -> Output | None:
        try:
            return dict(self._processor(arguments))
        except Exception:
            return None


def _learn(experiment: _Experiment) -> dict[str, Rule]:
    singles = experiment.singles
    batches = experiment.batches()
    left = getattr(experiment.part, "padding_side", None) == "left"
    default = Rule(0, left=left, is_audio=experiment.kind == "audio")
    rules = {}
    for name in dict.fromkeys(name for output in singles for name in output):
        guess = replace(default, fill=_usual_fill(name, experiment.part))
        found = [rule_for(name, [single.get(name) for single in singles], batch.get(name), guess) for batch in batches]
        rules[name] = next((rule for rule in found if rule.kind != "unknown"), found[0])
    _note_blanks(rules, experiment)
    _note_masks(rules, singles, batches[0], default)
    return rules


def _usual_fill(name: str, part: SubProcessor) -> float:
    fill = getattr(part, "padding_value", None)
    return 0 if fill is None or is_mask(name) else fill


def _note_blanks(rules: dict[str, Rule], experiment: _Experiment) -> None:
    """Find the outputs in which a row without images still gets an entry."""
    for name, value in experiment.batch_with_empty_row().items():
        if name in experiment.singles[0] and getattr(value, "ndim", 0) > 0:
            rules[name] = replace(rules[name], blanks=len(value) == len(experiment.singles[0][name]) + 1)


def _note_masks(rules: dict[str, Rule], singles: list[Output], batch: Output, default: Rule) -> None:
    """Find the masks that say where another output was padded. Some appear only in a batch."""
    for name, value in batch.items():
        if is_mask(name) and hasattr(value, "shape"):
            rule = rules.get(name, replace(default, rank=value.ndim, kind="unknown"))
            rules[name] = replace(rule, mask_of=mask_of(to_numpy(value), singles, rules))
