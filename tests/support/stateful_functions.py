"""Functions that remember earlier batches, and ways to run a function through each kind of run."""

import traceback
from types import SimpleNamespace

import pytest
import transformers
from datasets import Dataset
from torch.utils.data import DataLoader

from procfeatures import ProcFeaturesError, map_with_processor

ANY = transformers.ViTImageProcessor(do_resize=False)


def numbers(count=100):
    return Dataset.from_dict({"row": range(count)})


def by_setdefault(known):
    ids = {name: number for number, name in enumerate(known)}
    return lambda name: ids.setdefault(name, len(ids))


def by_a_counter(known):
    count = 0

    def number(name):
        nonlocal count
        count += name not in known
        return count * (name not in known)

    return number


def by_a_running_maximum(known):
    state = SimpleNamespace(most=1.0)

    def share(name):
        state.most = max(state.most, 1.0 if name in known else 2.0)
        return 1 / state.most

    return share


# Each of two workers meets only one of the new names, so that neither sees a clash.
NAMES = Dataset.from_dict({"name": [{71: "owl", 170: "eel"}.get(row, "cat") for row in range(200)]})


def mapped(way, source, function, **options):
    if way in ("stored", "lazy"):
        return map_with_processor(source, ANY, function=function, lazy=way == "lazy", **options)
    stream = source.to_iterable_dataset(num_shards=4)
    processed = map_with_processor(stream, ANY, function=function, **options)
    return processed.shuffle(seed=0, buffer_size=10) if way == "shuffled stream" else processed


def error_in_epoch(processed, workers):
    with pytest.raises(ProcFeaturesError) as caught:
        list(DataLoader(processed, batch_size=None, num_workers=workers))
    # The traceback holds the loader. Left to the garbage collector, it would wait 5 s for each worker.
    traceback.clear_frames(caught.tb)
    return str(caught.value)


def for_each_name(value):
    return lambda batch, _: {"x": list(map(value, batch["name"]))}


WAYS = ["stored", "lazy", "stream"]


def values(way, source, function, size):
    return [row for batch in mapped(way, source, function, batch_size=size).iter(size) for row in batch["x"].tolist()]
