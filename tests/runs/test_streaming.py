"""Streams give the rows of the stored path, through everything that streams do."""

import inspect
import pickle
from itertools import islice

import pytest
import transformers
from datasets import ClassLabel, Dataset, IterableDataset, IterableDatasetDict, interleave_datasets, load_dataset
from datasets.distributed import split_dataset_by_node
from torch.utils.data import DataLoader

from procfeatures import ProcFeaturesError, loader, map_with_processor, with_format
from procfeatures.read import iterable_dataset

pytestmark = pytest.mark.slow

WINDOWS = {"truncation": True, "max_length": 10, "return_overflowing_tokens": True}


def generated(source, **options):
    return IterableDataset.from_generator(lambda: iter(source), **options)


@pytest.mark.parametrize("as_stream", [Dataset.to_iterable_dataset, lambda d: generated(d, features=d.features)])
def test_rows_and_features_are_those_of_a_stored_result(
    bert,
    gpt2,
    vit,
    whisper,
    as_stream,
    assert_same,
    boxes_dataset,
    image_dataset,
    pack,
    small_detr,
    speech_dataset,
    text_dataset,
):
    for source, processor, options in (
        (text_dataset(300).add_column("score", [0.1] * 300), bert, {}),
        (text_dataset(), bert, {"processor_kwargs": WINDOWS, "batch_size": 7}),
        (text_dataset().remove_columns("label"), gpt2, {"function": pack, "batch_size": 7}),
        (image_dataset(3), vit, {"dtypes": {"pixel_values": "float16"}}),
        (speech_dataset([0.2, 0.3], 22050), whisper, {}),
        (boxes_dataset(), small_detr(), {}),
    ):
        streamed, stored = (map_with_processor(data, processor, **options) for data in (as_stream(source), source))
        assert isinstance(streamed, IterableDataset)
        stored = stored.select_columns([name for name in stored.column_names if name != "overflow_to_sample_mapping"])
        assert streamed.features == stored.features
        assert_same(list(streamed), list(stored))
        assert_same(next(streamed.with_format("numpy").iter(2)), stored.with_format("numpy")[:2])


def test_streams_without_features(bert, tmp_path, assert_same, text_dataset):
    source = text_dataset().remove_columns("label")
    source.to_json(tmp_path / "rows.jsonl")
    splits = load_dataset("json", data_files=str(tmp_path / "rows.jsonl"), streaming=True)
    splits["other"] = generated(source)
    streamed = map_with_processor(splits, bert)
    assert type(streamed) is IterableDatasetDict
    for split in streamed.with_format("torch").values():
        assert_same(list(split), list(map_with_processor(source, bert)))


@pytest.fixture
def both(bert, text_dataset):
    source = text_dataset(48).add_column("row", range(48)).add_column("score", [0.1] * 48)
    return map_with_processor(source.to_iterable_dataset(4), bert, batch_size=5), map_with_processor(source, bert)


@pytest.fixture
def rows_of(assert_same):
    def rows_of(rows, stored):
        rows = list(rows)
        order = [int(row["row"]) for row in rows]
        assert_same(rows, [stored[number] for number in order])
        return order

    return rows_of


def test_shuffling_and_epochs(both, rows_of):
    shuffled = both[0].shuffle(seed=0, buffer_size=16)
    first = rows_of(shuffled, both[1])
    assert first == rows_of(shuffled, both[1])
    shuffled.set_epoch(1)
    second = rows_of(shuffled, both[1])
    assert sorted(first) == sorted(second) == list(range(48))
    assert sorted(first) != first != second


def test_workers(both, rows_of):
    assert sorted(rows_of(DataLoader(both[0], None, num_workers=2), both[1])) == list(range(48))
    assert rows_of(pickle.loads(pickle.dumps(both[0])), both[1]) == list(range(48))


@pytest.mark.parametrize("world", [2, 3])
def test_nodes(both, world, rows_of):
    parts = [rows_of(split_dataset_by_node(both[0], rank, world), both[1]) for rank in range(world)]
    assert sorted(row for part in parts for row in part) == list(range(48))


@pytest.mark.parametrize("taken", [0, 1, 13, 14, 47])
@pytest.mark.parametrize("as_stream", [lambda d: d.to_iterable_dataset(2), generated])
def test_resuming(bert, taken, as_stream, assert_same, text_dataset):
    def make():
        return map_with_processor(as_stream(text_dataset(30)), bert, processor_kwargs=WINDOWS, batch_size=4)

    whole, first, second = list(make()), make(), make()
    head = list(islice(first, taken))
    second.load_state_dict(first.state_dict())
    assert_same(head + list(second), whole)


CALLS = {
    "shuffle": lambda s: s.shuffle(seed=0),
    "skip": lambda s: s.skip(1),
    "take": lambda s: s.take(2),
    "repeat": lambda s: s.repeat(2),
    "shard": lambda s: s.shard(2, 1),
    "add_column": lambda s: s.add_column("new", list(range(6))).remove_columns("new"),
    "rename_column": lambda s: s.rename_column("half", "h").rename_columns({"h": "half"}),
    "select_columns": lambda s: s.select_columns(s.column_names),
    "cast": lambda s: s.cast(s.features),
    "filter": lambda s: s.filter(lambda row: row["label"] > 2),
    "map": lambda s: s.map(lambda row: {"label": row["label"] + 1}),
    "map with features": lambda s: s.map(lambda row: {"label": row["label"] + 1}, features=s.features),
    "interleave": lambda s: interleave_datasets([s, s]),
}


def test_a_filter_sees_the_dtypes(dtypes_of, mixed, read_as):
    assert len(list(with_format(mixed().to_iterable_dataset(2)).filter(lambda row: dtypes_of(row) == read_as))) == 6


@pytest.mark.parametrize("name", CALLS)
def test_dtypes_last_through_the_methods_of_a_stream(name, dtypes_of, mixed, read_as):
    row = next(iter(CALLS[name](with_format(mixed().to_iterable_dataset(2)))))
    assert dtypes_of(row) == read_as
    assert row["precise"].flatten()[0].item() in [0.1 + n for n in range(6)]


@pytest.mark.newest
def test_batch(dtypes_of, mixed, read_as):
    assert dtypes_of(next(iter(with_format(mixed().to_iterable_dataset()).batch(2)))) == read_as


def test_every_public_method_is_accounted_for():
    methods = {
        name for name, _ in inspect.getmembers(IterableDataset, callable) if not name.startswith(("_", "from_", "to_"))
    }
    others = {"state_dict", "load_state_dict", "set_epoch", "push_to_hub"}
    assert methods - others <= set(vars(iterable_dataset.ProcessedStream))


def test_a_row_that_does_not_fit_is_an_error(image_dataset):
    source = image_dataset([(8, 12)] * 70 + [(12, 8)]).to_iterable_dataset()
    streamed = map_with_processor(source, transformers.ViTImageProcessor(do_resize=False))
    with pytest.raises(ProcFeaturesError, match=r"Row 70: .*planned as \(3, 8, 12\).*\(3, 12, 8\)"):
        list(streamed)


def test_bad_rows(bert):
    source = Dataset.from_dict({"text": [None, "a"] + ["b"] * 300 + [None]}).to_iterable_dataset()
    streamed = map_with_processor(source, bert, on_error="skip")
    assert [len(list(streamed)) for _ in range(2)] == [301, 301]
    assert [row for row, _ in streamed.skipped] == [0, 302]
    with pytest.raises(ProcFeaturesError, match="Row 301, column 'text'"):
        list(map_with_processor(source.skip(1), bert))


def test_loader(both, bert, assert_same):
    for change in (lambda d: d, lambda d: d.map(lambda row: {"labels": row["input_ids"]})):
        streamed, stored = (next(iter(loader(change(data), bert, batch_size=4))) for data in both)
        assert_same(streamed, stored)


@pytest.mark.parametrize(
    "stage",
    [
        lambda s: s.filter(lambda row: True),
        lambda s: s.rename_column("label", "target"),
        lambda s: s.map(lambda row: {"extra": 1}),
    ],
)
def test_media_that_an_earlier_stage_decoded_lose_nothing(
    vit, wav2vec2, stage, assert_same, image_dataset, speech_dataset
):
    speech = speech_dataset([0.2, 0.3], 22050).add_column("label", [0, 1])
    for source, processor, name in (image_dataset(2, "JPEG"), vit, "pixel_values"), (speech, wav2vec2, "input_values"):
        streamed = map_with_processor(stage(source.to_iterable_dataset()), processor)
        assert_same([row[name] for row in streamed], list(map_with_processor(source, processor)[name]))


def test_a_cast_that_is_pending_on_the_source(bert):
    source = Dataset.from_dict({"text": ["a", "b"], "label": ["yes", "no"]}).to_iterable_dataset()
    streamed = map_with_processor(source.cast_column("label", ClassLabel(names=["no", "yes"])), bert)
    assert [row["label"].item() for row in streamed] == [1, 0]


@pytest.mark.parametrize("late", [{"label": 0.5}, {"label": "a"}, {"new": 1}, {"meta": {"a": 1, "b": 2}}])
def test_inferred_features_never_change_or_drop_a_value(bert, late, assert_same):
    def streamed(count):
        usual = {"text": "a", "label": 1, "meta": {"a": 1}}
        rows = [usual] * count + [{**usual, **late}] * 10
        return map_with_processor(generated(rows), bert, batch_size=10)

    with pytest.raises(ProcFeaturesError, match=r"Rows 300 to 309 of the stream do not fit.*features="):
        list(streamed(300))
    if late != {"label": "a"}:
        assert_same({name: list(streamed(10))[-1][name] for name in late}, with_format(Dataset.from_list([late]))[0])


def test_offsets_of_a_stream_whose_first_texts_are_all_cut(bert):
    texts = ["a b c d e"] * 300 + ["a"]
    options = {"truncation": True, "max_length": 5, "return_offsets_mapping": True}
    stream = map_with_processor(
        Dataset.from_dict({"text": texts}).to_iterable_dataset(), bert, processor_kwargs=options
    )
    found = [list(map(tuple, row["offset_mapping"].tolist())) for row in stream]
    assert found == bert(texts, **options)["offset_mapping"]
