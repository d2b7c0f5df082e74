"""The plan: the probe's guess, which can be printed and handed to a plain `map`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from datasets import Features

from procfeatures.columns.compact import expanded
from procfeatures.columns.schema import Layout, Target, casts_in
from procfeatures.compat import host
from procfeatures.errors import ProcFeaturesError
from procfeatures.planning import report
from procfeatures.planning.probe import Probe, probe
from procfeatures.sources import encode_rows
from procfeatures.transform.building import Recipe, check_dtype_options
from procfeatures.transform.call import ORIGINS
from procfeatures.transform.pipeline import Step, concatenated


@dataclass(frozen=True, repr=False)
class Plan:
    """What processing will produce. `infer_features` makes one."""

    _step: Step
    _target: Target
    _batch_size: int
    _summary: report.Summary

    # Tells `ProcessedDataset.map` to leave the batch unconverted.
    reads_arrow = True

    @property
    def features(self) -> Features:
        return self._target.features.copy()

    @property
    def casts(self) -> dict[str, str]:
        """The dtype that each marked column is read in."""
        return casts_in(expanded(self._target.features))

    @property
    def remove_columns(self) -> list[str]:
        """The source columns that are not passed through."""
        layout = self._target.layout
        return [name for name in self._target.policy.source if name in layout.dropped or name not in layout.kept]

    def __call__(self, batch: Any, indices: Sequence[int] | int | None = None) -> Any:
        """Process a batch of `Dataset.map`. A row that does not fit the plan's features is an error."""
        table = host.table_behind(batch)
        as_python = table is None
        table = self._encode(batch) if table is None else table
        if indices is None and ORIGINS in self._target.features:
            raise ProcFeaturesError(f"{ORIGINS} needs each row's index. Pass with_indices=True to map.")
        positions = np.arange(len(table)) if indices is None else np.atleast_1d(indices)
        step = replace(self._step, split=None, in_batch=indices is None)
        result = concatenated(step.run_all(table, positions, self._target, self._batch_size), self._target)
        return result.to_pydict() if as_python else result

    def _encode(self, batch: Mapping[str, Any]) -> pa.Table:
        if not all(isinstance(values, list) for values in batch.values()) or any(
            isinstance(value, (np.ndarray, torch.Tensor)) for values in batch.values() for value in values[:1]
        ):
            raise ProcFeaturesError(
                "A plan takes unformatted batches: call dataset.with_format(None).map(plan, batched=True, ...)."
            )
        rows = [dict(zip(batch, values, strict=True)) for values in zip(*batch.values(), strict=True)]
        return encode_rows(self._target.policy.source, list(rows))

    def __repr__(self) -> str:
        return report.as_text(self._summary)

    def _repr_html_(self) -> str:
        return report.as_html(self._summary)


def probe_splits(recipes: Mapping[str | None, Recipe], brief: bool = False) -> dict[str | None, Probe]:
    """The probes of the splits that have rows."""
    return {split: found for split, recipe in recipes.items() if (found := probe(recipe, brief))}


def common_targets(recipes: Mapping[str | None, Recipe], layouts: Sequence[Layout]) -> dict[str | None, Target]:
    """For each split, a target whose outputs fit the rows of all splits."""
    if not layouts:
        raise ProcFeaturesError(
            "The dataset has no rows, so there is nothing to infer its features from. Check the filter or selection "
            "that made it."
        )
    layout = reduce(Layout.join, layouts)
    targets = {}
    for split, recipe in recipes.items():
        unseen = frozenset(recipe.policy.source) - layout.dropped - set(layout.outputs)
        targets[split] = Target(recipe.policy, layout.join(Layout(kept=unseen)))
    check_dtype_options(next(iter(recipes.values())).policy, [target.features for target in targets.values()])
    return targets


def make_plan(recipes: Mapping[str | None, Recipe]) -> Plan:
    probes = probe_splits(recipes)
    targets = common_targets(recipes, [found.target.layout for found in probes.values()])
    split, first = next(iter(probes.items()))
    step = replace(first.recipe.step.private(), fixed=True)
    return Plan(step, targets[split], first.batch_size, report.summarise(targets[split], list(probes.values())))
