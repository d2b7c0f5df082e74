import traceback

import pytest
import transformers
from datasets import Dataset
from torch.utils.data import DataLoader

from procfeatures import ProcFeaturesError, map_with_processor


@pytest.fixture(params=["stored", "lazy", "stream"])
def way(request):
    return request.param


@pytest.fixture
def mapped():
    processor = transformers.ViTImageProcessor(do_resize=False)

    def run(way, source, function, **options):
        if way in ("stored", "lazy"):
            return map_with_processor(source, processor, function=function, lazy=way == "lazy", **options)
        processed = map_with_processor(
            source.to_iterable_dataset(num_shards=4), processor, function=function, **options
        )
        return processed.shuffle(seed=0, buffer_size=10) if way == "shuffled stream" else processed

    return run


@pytest.fixture
def values(mapped):
    """Reads the column "x" in batches of `size`."""

    def read(way, source, function, size):
        return [
            row for batch in mapped(way, source, function, batch_size=size).iter(size) for row in batch["x"].tolist()
        ]

    return read


@pytest.fixture
def numbers():
    return lambda count=100: Dataset.from_dict({"row": range(count)})


@pytest.fixture
def for_each_name():
    return lambda value: lambda batch, _: {"x": list(map(value, batch["name"]))}


@pytest.fixture
def error_in_epoch():
    def read(processed, workers):
        with pytest.raises(ProcFeaturesError) as caught:
            list(DataLoader(processed, batch_size=None, num_workers=workers, collate_fn=len))
        # The traceback holds the loader. Left to the garbage collector, it would wait 5 s for each worker.
        traceback.clear_frames(caught.tb)
        return str(caught.value)

    return read
