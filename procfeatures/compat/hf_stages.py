"""Inspecting an `IterableDataset`'s private stages: where its rows come from, and whether ranks share one order."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from datasets import IterableDataset
from datasets.iterable_dataset import BufferShuffledExamplesIterable
from datasets.packaged_modules.generator.generator import Generator as GeneratorBuilder

from procfeatures.compat.global_state import world_size


@dataclass(frozen=True)
class GeneratorSource:
    """What `IterableDataset.from_generator` was given."""

    #: Every stream that is derived from the original shares this object, so it identifies the generator.
    builder: Any
    kwargs: Mapping[str, object]

    @property
    def function(self) -> Callable:
        return self.builder.config.generator

    def start(self) -> Iterator[Mapping[str, object]]:
        return (row for _, row in self.builder._generate_examples(**self.kwargs))


def generators_in(stream: IterableDataset) -> Iterator[GeneratorSource]:
    """The user's generators behind a stream. Its other sources are files and tables."""
    return generators_before(stream._ex_iterable)


def generators_before(last: object) -> Iterator[GeneratorSource]:
    for stage in _stages(last):
        builder = getattr(getattr(stage, "generate_examples_fn", None), "__self__", None)
        if isinstance(builder, GeneratorBuilder):
            yield GeneratorSource(builder, stage.kwargs)


def _stages(last: Any) -> Iterator[Any]:
    """Yield `last` and every stage upstream of it."""
    yield last
    upstream = [last.ex_iterable] if hasattr(last, "ex_iterable") else getattr(last, "ex_iterables", ())
    for stage in upstream:
        yield from _stages(stage)


def is_split_without_a_seed() -> bool:
    """Whether the stream that is being set up is split between ranks that each see it in a different order.

    A stage does not know about later stages or about a split: `split_dataset_by_node` returns a plain
    `IterableDataset`, and accelerate wraps one. So we search the call stack for the stream and for how it is split.
    """
    stream = None
    frame = inspect.currentframe()
    while frame is not None:
        module = frame.f_globals.get("__name__")
        caller = (module, frame.f_code.co_name)
        if stream is None and caller == (IterableDataset.__module__, "_prepare_ex_iterable_for_iteration"):
            stream = frame.f_locals["self"]
            split = stream._distributed
            if split is not None and split.world_size > 1:
                return _has_unseeded_order(stream, _is_split_by_shards(stream))
        elif caller == (IterableDataset.__module__, "shard"):
            parts = frame.f_locals["num_shards"]
            return parts > 1 and world_size() % parts == 0 and _has_unseeded_order(frame.f_locals["self"], True)
        elif stream is not None and caller == ("accelerate.data_loader", "__iter__"):
            wrapper = frame.f_locals["self"]
            if getattr(wrapper, "num_processes", 1) > 1 and wrapper.dataset is stream:
                return _has_unseeded_order(stream, False)
        frame = frame.f_back
    return False


def _is_split_by_shards(stream: IterableDataset) -> bool:
    """Whether each rank gets whole shards. Otherwise each reads all rows, and keeps one in every `world_size`."""
    split = stream._distributed
    assert split is not None
    strategy = getattr(split, "strategy", "auto")
    return strategy == "shards" or (strategy == "auto" and stream.num_shards % split.world_size == 0)


def _has_unseeded_order(stream: IterableDataset, by_shards: bool) -> bool:
    """Whether an unseeded stage decides the order of the shards (with `by_shards`) or else that of the rows."""
    unseeded = [stage for stage in _stages(stream._ex_iterable) if _is_unseeded(getattr(stage, "generator", None))]
    return any(map(_shuffles_shards, unseeded)) if by_shards else bool(unseeded)


def _shuffles_shards(stage: Any) -> bool:
    """Whether a stage reorders the shards.

    `shuffle` does, unless an earlier `skip` or `take` has fixed their order. `interleave_datasets` does not.
    """
    if not isinstance(stage, BufferShuffledExamplesIterable):
        return False
    while hasattr(stage, "ex_iterable"):
        stage = stage.ex_iterable
        if getattr(stage, "block_sources_order_when_shuffling", False):
            return False
    return True


def _is_unseeded(generator: object) -> bool:
    """Whether a NumPy generator has no seed. It then holds 128 random bits, far more than a person would choose."""
    if not isinstance(generator, np.random.Generator):
        return False
    seed = getattr(generator.bit_generator, "_seed_seq", None)
    entropy = getattr(seed, "entropy", None)
    if not isinstance(entropy, int) or entropy < 2**96:
        return False
    # A copy made by NumPy 1, or a generator whose state was set, holds random bits that it does not use.
    return np.random.default_rng(entropy).bit_generator.state == generator.bit_generator.state
