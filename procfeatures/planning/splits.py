"""Planning several splits, whose outputs get the same features."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from procfeatures.chat.formats import is_dialogue
from procfeatures.columns.compact import expanded
from procfeatures.columns.features import leaves
from procfeatures.columns.read_dtypes import check_paths
from procfeatures.columns.roles import ORIGINS
from procfeatures.columns.schema import Schema
from procfeatures.errors import ProcFeaturesError
from procfeatures.planning.plan import Plan
from procfeatures.planning.probe import probe
from procfeatures.planning.unused import unused_parts
from procfeatures.sources import Split
from procfeatures.transform.pipeline import Pipeline


def plan_splits(pipelines: Mapping[Split, Pipeline], brief: bool = False) -> dict[Split, Plan]:
    """The plans of the splits that have rows."""
    return {split: plan for split, pipeline in pipelines.items() if (plan := probe(pipeline, brief))}


def common_schemas(pipelines: Mapping[Split, Pipeline], seen: Sequence[Schema]) -> dict[Split, Schema]:
    """For each split, a schema that fits the rows of all the schemas in `seen`."""
    if not seen:
        raise ProcFeaturesError(
            "The dataset has no rows, so there is nothing to infer its features from. Check the filter or selection "
            "that made it."
        )
    schemas = {}
    for split, pipeline in pipelines.items():
        schema = pipeline.schema.blank()
        for other in seen:
            schema = schema.widened(other)
        # A column that only this split has, and of which no row was seen, is passed through.
        unseen = frozenset(schema.source) - schema.dropped - set(schema.outputs)
        schemas[split] = replace(schema, kept=schema.kept | unseen)
    _check_dtype_options(list(schemas.values()))
    return schemas


def planned(pipelines: Mapping[Split, Pipeline], plans: Mapping[Split, Plan]) -> dict[Split, Pipeline]:
    """Every split's pipeline, with the common schema and with its plan's batch size where it has a plan."""
    schemas = common_schemas(pipelines, [plan.pipeline.schema for plan in plans.values()])
    return {
        split: replace(plans[split].pipeline if split in plans else pipeline, schema=schemas[split])
        for split, pipeline in pipelines.items()
    }


def plan_together(pipelines: Mapping[Split, Pipeline]) -> Plan:
    """One plan for all splits. It processes rows with the first split's pipeline, and its sizes cover all splits."""
    by_split = plan_splits(pipelines)
    ready = planned(pipelines, by_split)
    pipeline = ready[next(iter(by_split))]
    plans = list(by_split.values())
    lengths = [plan.source_rows for plan in plans if plan.source_rows is not None]

    def mean(values: Iterable[float]) -> float:
        return float(np.average(list(values), weights=lengths or None))

    return Plan(
        replace(pipeline.detached(), split=None),
        source_rows=sum(lengths) if lengths else None,
        rows=sum(plan.rows for plan in plans),
        made=sum(plan.made for plan in plans),
        column_bytes={name: mean(p.column_bytes.get(name, 0) for p in plans) for name in pipeline.schema.features},
        modest_bytes=mean(plan.modest_bytes for plan in plans),
        seconds=mean(plan.seconds for plan in plans),
        draws=any(plan.draws for plan in plans),
        random=any(plan.random for plan in plans),
        savable_bytes=mean(plan.savable_bytes for plan in plans),
        more_notes=_token_notes(plans) if is_dialogue(pipeline.transform.inputs.mapping) else (),
        unused=list(dict.fromkeys(name for split in by_split for name in unused_parts(ready[split]))),
    )


def _token_notes(plans: list[Plan]) -> tuple[str, ...]:
    """How many rows and tokens conversations give. Either may be far from what the source suggests."""
    if not any(plan.tokens for plan in plans):
        return ()
    weights = [1 / len(plans) if plan.source_rows is None else plan.source_rows for plan in plans]
    rows = sum(weight * plan.made / plan.rows for weight, plan in zip(weights, plans, strict=True))
    tokens = sum(weight * plan.tokens / plan.rows for weight, plan in zip(weights, plans, strict=True))
    if plans[0].source_rows is None:
        note = f"A source row gives about {rows:.1f} rows and {tokens:,.0f} tokens."
    else:
        note = f"The result has about {rows:,.0f} rows and {tokens:,.0f} tokens."
    if any(plan.made > plan.rows and ORIGINS not in plan.features for plan in plans):
        note += " The chat template rewrites earlier answers, so some conversations become several rows."
    return (note,)


def _check_dtype_options(schemas: list[Schema]) -> None:
    """Refuse a key of `dtypes=` or `casts=` that no split has."""
    paths = list(dict.fromkeys(path for schema in schemas for path, _ in leaves(expanded(schema.features))))
    check_paths("dtypes", schemas[0].dtypes, paths)
    check_paths("casts", schemas[0].casts, paths)
