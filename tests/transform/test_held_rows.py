"""A function that gets one row a call gives the same result whether or not its rows are converted together."""

import numpy as np
import pytest
import torch
import transformers
from datasets import Dataset

from procfeatures import ProcFeaturesError, map_with_processor
from procfeatures.planning import probe
from procfeatures.transform.pipeline import Pipeline

ANY = transformers.ViTImageProcessor(do_resize=False)
SOURCE = Dataset.from_dict({"row": range(100), "note": list(map(str, range(100)))})
BUFFER = torch.zeros(1, 2)

OUTPUTS = {
    "one buffer": lambda row: {"x": BUFFER.fill_(row)},
    "ints, then floats": lambda row: {"x": [row if row < 41 else row + 0.5]},
    "two dtypes": lambda row: {"x": np.full((1, 2), row, np.int64 if row % 7 else np.float32)},
    "lengths that vary": lambda row: {"x": [list(range(row % 4))], "y": torch.ones(1, row % 3, 4)},
    "an empty vector": lambda row: {"x": [np.array([]) if row == 42 else np.ones((2, 4), np.int16)]},
    "bfloat16 and uint8": lambda row: {"x": torch.ones(1, 2, dtype=torch.uint8 if row == 42 else torch.bfloat16)},
    "a missing output": lambda row: {"x": [row], **({"y": ["a"]} if row == 41 else {})},
    "None": lambda row: {"x": [None if row % 9 == 0 else {"boxes": np.ones((row % 2, 4)), "name": "a"}]},
    "several rows or none": lambda row: {"x": [row] * [1, 1, 1, 0, 2][row % 5]},
    "draws": lambda row: {"x": torch.rand(1) if row == 41 else torch.zeros(1)},
    "bad rows": lambda row: {"x": [1 / (row % 41)]},
}


@pytest.mark.filterwarnings("ignore:Skipped")
@pytest.mark.parametrize("name", OUTPUTS)
def test_the_result_is_that_of_single_rows(name, monkeypatch):
    def function(batch, _):
        (row,) = batch["row"]
        return OUTPUTS[name](row)

    results = []
    removed = SOURCE.column_names if name == "several rows or none" else None
    for rows in (32, 1):
        monkeypatch.setattr(probe, "_HELD_ROWS", rows)
        options = {"on_error": "skip", "load_from_cache_file": False, "remove_columns": removed}
        result = map_with_processor(SOURCE, ANY, function=function, **options)
        results.append((result.features, result.with_format(None).to_list(), list(result.skipped)))
    assert results[0] == results[1]
    assert len(results[0][1]) == (97 if name == "bad rows" else 100)


def test_a_column_that_only_some_rows_change():
    def function(batch, _):
        (row,) = batch["row"]
        return {"x": [row], "note": ["changed"] if row % 3 == 0 else batch["note"]}

    notes = map_with_processor(SOURCE, ANY, function=function).with_format(None)[:]["note"]
    assert notes == ["changed" if row % 3 == 0 else str(row) for row in range(100)]


def test_rows_are_converted_together(monkeypatch):
    sizes = []
    fit = Pipeline.fit
    monkeypatch.setattr(probe, "_HELD_SECONDS", 1e6)
    monkeypatch.setattr(Pipeline, "fit", lambda self, *given: sizes.append(len(given[1])) or fit(self, *given))
    map_with_processor(SOURCE, ANY, function=lambda batch, _: {"x": batch["row"][:1]})
    assert sizes[-4:] == [32, 32, 32, 4]


@pytest.mark.parametrize("is_stream", [False, True])
def test_the_row_that_does_not_fit_is_named(is_stream):
    def function(batch, _):
        return {"x": [300 if batch["row"] == [75] else 1]}

    source = SOURCE.to_iterable_dataset() if is_stream else SOURCE
    with pytest.raises(ProcFeaturesError, match=r"^Row 75: .*300"):
        list(map_with_processor(source, ANY, function=function, dtypes={"x": "uint8"}))
