"""lazy=True, and random outputs."""

import inspect
import logging
import pickle
import random
import threading

import numpy as np
import pyarrow as pa
import pytest
import torch
import transformers
from datasets import Column, Dataset, DatasetDict, concatenate_datasets, interleave_datasets
from torch.utils.data import DataLoader

from procfeatures import Collator, ProcFeaturesError, infer_features, loader, map_with_processor, with_format

pytestmark = pytest.mark.slow


def test_rows_dtypes_and_features_are_those_of_a_stored_result(
    bert,
    vit,
    whisper,
    cache,
    tmp_path,
    assert_same,
    boxes_dataset,
    image_dataset,
    small_detr,
    speech_dataset,
    text_dataset,
):
    detr = small_detr()
    for source, processor in (
        (text_dataset(9), bert),
        (image_dataset(3), vit),
        (speech_dataset([0.2, 0.3]), whisper),
        (boxes_dataset(), detr),
    ):
        lazy = map_with_processor(source.shuffle(seed=0), processor, lazy=True)
        stored = map_with_processor(source.shuffle(seed=0), processor, cache_dir=tmp_path / "stored")
        assert (lazy.features, len(lazy)) == (stored.features, len(stored))
        for read in (list, lambda d: d[-1], lambda d: d[[1, 0]], lambda d: d.with_format("numpy")[:2]):
            assert_same(read(lazy), read(stored))
        assert_same(next(iter(loader(lazy, processor, batch_size=2))), Collator(stored, processor)(list(stored)[:2]))
    assert not cache.exists()


@pytest.mark.parametrize(
    "change",
    [
        lambda d: d.shuffle(seed=1).select(range(2, 7)).skip(1),
        lambda d: d.shard(2, 1, contiguous=True),
        lambda d: d.train_test_split(3, seed=0)["test"],
        lambda d: d.rename_column("input_ids", "ids").remove_columns("label").rename_columns({"ids": "label"}),
        lambda d: d.select_columns(["label"]),
        lambda d: d.select([]),
        lambda d: d.with_format("numpy", columns=["input_ids"]),
        lambda d: with_format(d, casts={"input_ids": "int32"}),
        lambda d: pickle.loads(pickle.dumps(d)),
    ],
)
def test_methods_that_pick_rows_or_columns(bert, change, assert_same, text_dataset):
    splits = DatasetDict(train=text_dataset(9))
    lazy, stored = (
        map_with_processor(splits, bert, lazy=lazy, function=lambda b, p: p(b["text"]))["train"]
        for lazy in (True, False)
    )
    assert_same(list(change(lazy)), list(change(stored)))


def test_a_kept_column_is_read_without_processing(vit, image_dataset):
    lazy = map_with_processor(image_dataset(4), vit, lazy=True)
    lazy._pipeline.transform.processor.original = None
    assert lazy["label"][:].tolist() == [0, 1, 0, 1]


def test_shapes_that_the_probe_did_not_see_are_read_as_they_are(image_dataset, late):
    lazy = map_with_processor(
        image_dataset(late((8, 12), (12, 8))), transformers.ViTImageProcessor(do_resize=False), lazy=True
    )
    assert [row.shape for row in lazy[40:42]["pixel_values"]] == [(3, 8, 12), (3, 12, 8)]


def draw(batch, _):
    return {"draws": [[random.random(), np.random.rand(), torch.rand(1).item()] for _ in batch["text"]]}


@pytest.mark.parametrize("workers", [0, 2])
def test_epochs_and_workers_draw_differently(bert, workers, text_dataset):
    batches = DataLoader(map_with_processor(text_dataset(4), bert, function=draw, lazy=True), 2, num_workers=workers)
    draws = torch.cat([batch["draws"] for _ in range(2) for batch in batches])
    assert len(draws.unique()) == 2 * 4 * 3


def test_a_stored_map_says_that_it_freezes_one_draw(bert, caplog, assert_same, text_dataset):
    with caplog.at_level(logging.WARNING, "procfeatures"):
        map_with_processor(text_dataset(), bert, function=lambda b, p: p(b["text"]))
        assert not caplog.text
        frozen = map_with_processor(text_dataset(), bert, function=draw, batch_size=4)[:]
    assert "lazy=True" in caplog.text
    assert len(frozen["draws"].unique()) == 40 * 3
    again = map_with_processor(
        text_dataset(), bert, function=draw, batch_size=4, num_proc=2, load_from_cache_file=False
    )
    assert_same(again[:], frozen)
    own = np.random.default_rng()
    assert "lazy=True" in str(
        infer_features(text_dataset(), bert, function=lambda b, _: {"x": own.random(len(b["text"]))})
    )


@pytest.mark.parametrize(
    "action",
    [
        lambda d: d.map(lambda row: row),
        lambda d: d.save_to_disk("unused"),
        lambda d: d.to_pandas(),
        lambda d: d.rename_column("label", "name").sort(column_names="name"),
        lambda d: d.data,
        lambda d: DatasetDict(train=d).data,
        lambda d: d.reset_format(),
        lambda d: concatenate_datasets([with_format(Dataset.from_dict({"other": [0]})), d]),
        lambda d: interleave_datasets([d, d]),
        lambda d: d.with_format("pandas"),
        lambda d: d.train_test_split(2, stratify_by_column="label"),
        lambda d: map_with_processor(d, transformers.ViTImageProcessor()),
    ],
)
def test_what_needs_stored_values_is_refused(bert, action, text_dataset):
    with pytest.raises(ProcFeaturesError, match="lazy"):
        action(map_with_processor(text_dataset(), bert, lazy=True))


def test_what_a_later_datasets_adds_is_refused(bert, monkeypatch, text_dataset):
    lazy = map_with_processor(text_dataset(), bert, lazy=True)
    added = {
        "to_arrow": lambda self: self._data.table,
        "table": property(lambda self: self._data.table),
        "__arrow_c_stream__": lambda self, requested_schema=None: self._data.table.__arrow_c_stream__(),
    }
    for name, member in added.items():
        monkeypatch.setattr(Dataset, name, member, raising=False)
    for read in (lambda d: d.to_arrow(), lambda d: d.table, pa.table):
        assert len(read(text_dataset())) == 40
        with pytest.raises(ProcFeaturesError, match="lazy dataset stores no values"):
            read(lazy)


def test_what_only_describes_a_lazy_dataset_works(bert, assert_same, text_dataset):
    lazy = map_with_processor(text_dataset(3), bert, lazy=True)
    lazy.note = "mine"
    members = dict(inspect.getmembers(lazy))
    assert (members["note"], members["shape"], members["cache_files"]) == ("mine", (3, len(lazy.features)), [])
    properties = {name for name, member in inspect.getmembers(Dataset) if isinstance(member, property)}
    assert [name for name in properties if not hasattr(lazy, name)] == ["data"]
    assert_same(list(Column(lazy, "input_ids")), [row["input_ids"] for row in lazy])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"on_error": "skip"}, "cannot skip"),
        ({"compact": True}, "stores nothing"),
        ({"num_proc": 2}, "stores nothing"),
        ({"engine": "ray"}, "stores nothing"),
        ({"processor_kwargs": {"return_overflowing_tokens": True, "truncation": True}}, "changes the number of rows"),
        ({"function": lambda b, p: {"x": b["text"][:1]}, "remove_columns": ["text", "label"]}, "changes the number"),
    ],
)
def test_options_that_cannot_be_lazy(bert, options, message, text_dataset):
    with pytest.raises(ProcFeaturesError, match=message):
        map_with_processor(text_dataset(), bert, lazy=True, **options)


def test_a_bad_row_is_named_when_it_is_read(bert, late):
    lazy = map_with_processor(Dataset.from_dict({"text": late("a", None)}), bert, lazy=True).skip(40)
    with pytest.raises(ProcFeaturesError, match="Row 41, column 'text'"):
        lazy[:3]


def test_a_functions_own_generators_differ_between_workers_and_epochs(bert, text_dataset):
    python, numpy, tensors = random.Random(0), np.random.default_rng(0), torch.Generator()
    lock = threading.Lock()  # cannot be hashed, and must not hide the generators

    def function(batch, _):
        assert not lock.locked()
        return {
            "x": [[python.random(), numpy.random(), torch.rand(1, generator=tensors).item()] for _ in batch["text"]]
        }

    batches = DataLoader(map_with_processor(text_dataset(4), bert, function=function, lazy=True), 2, num_workers=2)
    assert len(torch.cat([batch["x"] for _ in range(2) for batch in batches]).unique()) == 2 * 4 * 3


@pytest.mark.parametrize("kept", [torch.ones(1, 3), np.ones((1, 3), np.float32)])
@pytest.mark.parametrize("wrap", [lambda value: value, list, torch.as_tensor])
def test_a_read_is_the_callers_even_if_the_function_keeps_it(vit, kept, wrap):
    lazy = map_with_processor(Dataset.from_dict({"row": [0]}), vit, function=lambda *_: {"x": wrap(kept)}, lazy=True)
    lazy[0]["x"].zero_()
    assert lazy[0]["x"].tolist() == [1, 1, 1]


def test_a_bad_row_in_a_batch_is_named(vit, late, encoded, make_image):
    lazy = map_with_processor(Dataset.from_dict({"image": late(encoded(make_image(8, 8)), b"bad")}), vit, lazy=True)
    with pytest.raises(ProcFeaturesError, match="Row 41, column 'image'"):
        lazy.__getitems__([3, 41, 7])


def test_a_detectors_labels_do_not_pass_through_arrow(monkeypatch, assert_same, boxes_dataset, small_detr):
    stored = map_with_processor(boxes_dataset(), small_detr())
    lazy = map_with_processor(boxes_dataset(), small_detr(), lazy=True)
    monkeypatch.delattr("procfeatures.runs.lazy._LazyReader._made")
    assert_same(list(lazy), list(stored))


def test_a_function_of_tokens_is_probed_on_a_share_of_a_small_dataset(bert):
    seen = []

    def function(batch, tokenizer):
        seen.extend(batch["text"])
        return tokenizer(batch["text"])

    source = Dataset.from_dict({"text": [f"row {row}" + " more" * (row % 5) for row in range(4000)]})
    lazy = map_with_processor(source, bert, function=function, lazy=True)
    assert len(set(seen)) < 200 and lazy[500]["input_ids"].tolist() == bert(source[500]["text"])["input_ids"]


def test_a_function_with_another_column_is_probed_on_whole_batches(bert):
    def function(batch, tokenizer):
        return {**tokenizer(batch["text"]), "weight": [0.5 if text == "row 500" else 1 for text in batch["text"]]}

    source = Dataset.from_dict({"text": [f"row {row}" for row in range(4000)]})
    assert map_with_processor(source, bert, function=function, lazy=True)[500]["weight"] == 0.5
