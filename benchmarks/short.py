"""The short suite: every feature through every interface, against its plain recipe, in CPU time on one core."""

import gc
import os
import time
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from datasets import Dataset, load_from_disk
from features import FEATURES, Feature
from harness import OURS, Bench, check_equal, drain, random_order, read_rows, table

from procfeatures import map_with_processor

PLAIN = "plain"
#: A ratio under this is printed in bold.
_FLOOR = 0.9
_BATCH = 32

#: One way to do a job. It takes the feature, its source, its processor and a folder to write in.
Way = Callable[[Feature, Dataset, Any, Path], Any]


class Interface(NamedTuple):
    name: str
    ours: Way
    plain: Way
    size: str


def _ours(feature: Feature, source: Any, processor: Any, folder: Path) -> Dataset:
    return map_with_processor(source, processor, cache_dir=folder, **feature.options)


def _our_function(feature: Feature, source: Dataset, processor: Any, folder: Path) -> Dataset:
    return map_with_processor(source, processor, function=feature.recipe, cache_dir=folder)


def _plain_map(feature: Feature, source: Dataset, processor: Any, folder: Path) -> Dataset:
    function = partial(_with_processor, feature.recipe, processor)
    return source.map(function, batched=True, remove_columns=source.column_names, cache_file_name=f"{folder}/map.arrow")


def _with_processor(recipe: Callable, processor: Any, batch: Any) -> Any:
    return recipe({name: batch[name] for name in batch}, processor)


def _our_lazy(read: Callable[[Dataset], None], feature: Feature, source: Dataset, processor: Any, _: Path) -> None:
    read(map_with_processor(source, processor, lazy=True, **feature.options))


def _plain_lazy(read: Callable[[Dataset], None], feature: Feature, source: Dataset, processor: Any, _: Path) -> None:
    read(source.with_transform(partial(_with_processor, feature.recipe, processor)))


def _read_rows(dataset: Dataset) -> None:
    read_rows(dataset, random_order(len(dataset)))


def _read_batches(dataset: Dataset) -> None:
    """Read as a `DataLoader` does."""
    order = random_order(len(dataset))
    drain(dataset.__getitems__(order[start : start + _BATCH]) for start in range(0, len(order), _BATCH))


def _shuffled_stream(source: Dataset) -> Any:
    return source.to_iterable_dataset(num_shards=4).shuffle(seed=0, buffer_size=100)


def _our_stream(feature: Feature, source: Dataset, processor: Any, folder: Path) -> None:
    drain(map_with_processor(_shuffled_stream(source), processor, **feature.options))


def _plain_stream(feature: Feature, source: Dataset, processor: Any, folder: Path) -> None:
    function = partial(_with_processor, feature.recipe, processor)
    drain(_shuffled_stream(source).map(function, batched=True, remove_columns=source.column_names))


INTERFACES = (
    Interface("Stored, small", _ours, _plain_map, "small"),
    Interface("Stored, large", _ours, _plain_map, "large"),
    Interface("`function=`, small", _our_function, _plain_map, "small"),
    Interface("`function=`", _our_function, _plain_map, "half"),
    Interface("Lazy rows", partial(_our_lazy, _read_rows), partial(_plain_lazy, _read_rows), "half"),
    Interface("Lazy batches", partial(_our_lazy, _read_batches), partial(_plain_lazy, _read_batches), "half"),
    Interface("Stream", _our_stream, _plain_stream, "half"),
)


def features(bench: Bench, chosen: Sequence[Feature] = FEATURES, interfaces: Sequence[Interface] = INTERFACES) -> None:
    use_one_core()
    print("### Times faster than the plain recipe, in CPU time\n")
    header = ["Work", "Rows", *(interface.name for interface in interfaces)]
    table(header, filter(None, (_row(bench, feature, interfaces) for feature in chosen)))


def use_one_core() -> None:
    os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    torch.set_num_threads(1)


def speedup(bench: Bench, trial: Callable[[str], float]) -> float:
    """The plain recipe's time over ours. `trial` times either. Other programs only add time, so the least counts."""
    seconds = bench.interleave((OURS, PLAIN), trial, rounds=2)
    return min(seconds[PLAIN]) / min(seconds[OURS])


def ratio_text(ratio: float) -> str:
    text = f"{ratio:.0f}" if ratio >= 9.95 else f"{ratio:#.2g}"
    return text if ratio >= _FLOOR else f"**{text}**"


def cpu_seconds(work: Callable[..., Any], *args: Any) -> tuple[float, Any]:
    gc.collect()
    began = time.process_time()
    result = work(*args)
    return time.process_time() - began, result


def _row(bench: Bench, feature: Feature, interfaces: Iterable[Interface]) -> list[str]:
    """Empty if the system has no text in the feature's language."""
    whole = feature.source(feature.rows[0] if bench.quick else feature.rows[1])
    if len(whole) < feature.rows[0]:
        return []
    with bench.scratch() as folder:
        sizes = {"small": feature.rows[0], "half": len(whole) // 2, "large": len(whole)}
        sources = {size: saved(whole.take(rows), folder / size) for size, rows in sizes.items()}
        small = sources["small"]
        # These calls also import what the timed ones need.
        ours = _ours(feature, sources["half"], feature.processor(), folder)
        plain = _plain_map(feature, small, feature.processor(), folder)
        # TRL's templates also put loss on the newline after an answer.
        names = ["input_ids"] if "messages" in small.column_names else plain.column_names
        check_equal({OURS: _values(ours, names), PLAIN: _values(plain, names)})
        cells = [_cell(bench, feature, each, sources[each.size]) for each in interfaces]
    return [feature.name, f"{len(small):,} and {len(whole):,}", *cells]


def saved(dataset: Dataset, folder: Path) -> Dataset:
    """The dataset mapped from a file, as a loaded one is."""
    dataset.save_to_disk(folder)
    return load_from_disk(folder)


def _values(result: Dataset, names: list[str]) -> list[np.ndarray]:
    return [row[name] for row in result.take(2).with_format("numpy") for name in names]


def _cell(bench: Bench, feature: Feature, interface: Interface, source: Dataset) -> str:
    def trial(name: str) -> float:
        processor = feature.processor()  # A new processor, so that nothing cached about the last one helps.
        with bench.scratch() as folder:
            return cpu_seconds(interface.ours if name == OURS else interface.plain, feature, source, processor, folder)[
                0
            ]

    ratio = speedup(bench, trial)
    if interface.size == "large":
        bench.add_headline("Mapping a large input, in CPU time", feature.name, [ratio])
    return ratio_text(ratio)
