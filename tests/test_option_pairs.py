"""Any two options give the rows that each would alone, or are refused."""

from itertools import combinations

import pytest
import torch
from datasets import Dataset

from procfeatures import ProcFeaturesError, map_with_processor

COMMON = {
    "prefix": "a_",
    "storage_options": {},
    "remove_columns": ["note"],
    "on_error": "skip",
    "compact": True,
    "lazy": True,
    "batch_size": 2,
    "num_proc": 2,
    "load_from_cache_file": False,
    "stream": True,
}
# The pairs in which one option would do nothing.
REFUSED = [
    *({stores, other} for stores in ("compact", "num_proc") for other in ("lazy", "stream")),
    {"lazy", "on_error"},
    {"augment", "compact"},
]


@pytest.fixture
def chats(smollm):
    messages = [{"role": "user", "content": "Which?"}, {"role": "assistant", "content": "That."}]
    return Dataset.from_dict({"messages": [messages, messages * 2, messages]}), smollm, {"labels": "assistant"}, {}


@pytest.fixture
def scenes(image_dataset, small_detr):
    source = image_dataset(3).add_column("objects", [{"bbox": [[2, 4, 20, 10]], "category": [1]}] * 3)
    return source, small_detr(), {"box_format": "xywh"}, {"augment": lambda sample: sample}


@pytest.mark.slow
@pytest.mark.parametrize("job", ["chats", "scenes"])
def test_every_pair(job, request):
    source, processor, always, more = request.getfixturevalue(job)
    expected, choices = list(map_with_processor(source, processor, **always)), {**COMMON, **more}
    source = source.add_column("note", ["a"] * 3)
    for pair in combinations(choices, 2):
        options = {name: choices[name] for name in pair}
        given = source.to_iterable_dataset() if options.pop("stream", False) else source
        if set(pair) in REFUSED:
            with pytest.raises(ProcFeaturesError, match=r"Remove it|remove the bad rows"):
                map_with_processor(given, processor, **always, **options)
            continue
        rows = [
            {name.removeprefix("a_"): row[name] for name in row}
            for row in map_with_processor(given, processor, **always, **options)
        ]
        found = [{name: row[name] for name in expected[0]} for row in rows]
        torch.testing.assert_close(found, expected, rtol=0, atol=0, msg=lambda text, pair=pair: f"{pair}: {text}")
