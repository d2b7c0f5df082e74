"""with_format: true dtypes, by every way of reading."""

import datetime
import pickle
import shutil

import numpy as np
import pyarrow as pa
import pytest
import torch
from datasets import (
    Array2D,
    Array3D,
    Dataset,
    DatasetDict,
    Features,
    Image,
    LargeList,
    List,
    Value,
    concatenate_datasets,
    load_from_disk,
)
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from torch.utils.data import DataLoader

from procfeatures import ProcFeaturesError, loader, map_with_processor, with_format

WAYS = {
    "row": lambda d: d[1],
    "negative": lambda d: d[-1],
    "numpy index": lambda d: d[np.int64(1)],
    "slice": lambda d: d[1:4],
    "step": lambda d: d[::-2],
    "empty slice": lambda d: d[2:2],
    "list": lambda d: d[[3, 0, 3]],
    "range": lambda d: d[range(2)],
    "tensor": lambda d: d[torch.tensor([1, 2])],
    "column item": lambda d: {name: d[name][2] for name in d.column_names},
    "column slice": lambda d: {name: d[name][:] for name in d.column_names},
    "column iteration": lambda d: {name: next(iter(d[name])) for name in d.column_names},
    "iteration": lambda d: next(iter(d)),
    "iter": lambda d: next(d.iter(4)),
    "DataLoader": lambda d: next(iter(DataLoader(d, batch_size=2))),
    "stream": lambda d: next(iter(d.to_iterable_dataset())),
    "stream iter": lambda d: next(d.to_iterable_dataset().iter(2)),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("type", ["torch", "numpy"])
def test_every_way_of_reading_gives_the_same_dtypes(way, type, dtypes_of, mixed, read_as):
    assert dtypes_of(WAYS[way](with_format(mixed(), type))) == read_as
    assert dtypes_of(WAYS[way](with_format(mixed().shuffle(seed=0)).with_format(type))) == read_as


def test_values_survive(mixed):
    row = with_format(mixed())[0]
    assert (row["precise"].item(), row["input_ids"][0].item(), row["bytes"][0, 0].item()) == (0.1, 30001, 255)


def test_chosen_columns(dtypes_of, mixed):
    data = with_format(mixed())
    assert dtypes_of(data.with_format("torch", columns=["half", "label"])[0]) == {"half": "float16", "label": "int64"}
    everything = data.with_format("np", columns=["half"], output_all_columns=True)
    assert everything[0]["half"].dtype == np.float16
    assert everything[:2]["input_ids"] == [[30001, 0], [30001, 1]]
    assert data.with_format("torch", columns=["half"])["label"][1] == 1
    assert data.with_format("torch", device="meta")[0]["half"].dtype == torch.float16
    assert data.with_format(None)[0]["precise"] == 0.1


@st.composite
def tensor_columns(draw):
    dtype = draw(st.sampled_from(["bool", "uint8", "int16", "uint32", "int64", "float16", "float32", "float64"]))
    axes = draw(st.lists(st.none() | st.integers(1, 3), max_size=6))
    shapes = st.tuples(*(st.integers(1, 3) if length is None else st.just(length) for length in axes))
    return draw(st.lists(st.none() | arrays.arrays(dtype, shapes), min_size=1, max_size=9).filter(_has_a_value))


def _has_a_value(rows):
    return any(row is not None for row in rows)


@given(tensor_columns(), st.data())
def test_any_column_reads_back_through_any_chunks_and_mapping(assert_same, rows, data):
    model = next(row for row in rows if row is not None)
    kind = pa.from_numpy_dtype(model.dtype)
    wide = pa.float64() if model.dtype.kind == "f" else kind
    for _ in range(model.ndim):
        nest = data.draw(st.sampled_from([pa.list_, pa.large_list]))
        kind, wide = nest(kind), nest(wide)
    rows = [row if row is None or row.dtype.kind != "f" else np.nan_to_num(row) for row in rows]
    array = pa.array([None if row is None else row.tolist() for row in rows], wide).cast(kind)
    cuts = [0, *sorted(data.draw(st.lists(st.integers(0, len(rows)), max_size=3))), len(rows)]
    table = pa.table({"x": pa.chunked_array([array[a:b] for a, b in zip(cuts, cuts[1:], strict=False)])})  # noqa: RUF007
    order = data.draw(st.lists(st.integers(0, len(rows) - 1), min_size=1, max_size=6))
    read = with_format(Dataset(table), "numpy").select(order)
    expected = [None if rows[at] is None else np.asarray(rows[at])[()] for at in order]
    assert_same(list(read["x"]), expected)
    assert_same(list(read[:]["x"]), expected)
    as_tensors = [None if row is None else torch.from_numpy(np.array(row)) for row in expected]
    assert_same(list(read.with_format("torch")[:]["x"]), as_tensors)


@pytest.mark.slow
@given(tensor_columns(), st.integers(1, 4))
def test_any_column_is_stored_as_it_was_returned(assert_same, bert, rows, batch_size):
    source = Dataset.from_dict({"row": range(len(rows))})

    def run(size):
        return map_with_processor(
            source, bert, function=lambda b, _: {"x": [rows[i] for i in b["row"]]}, batch_size=size
        )

    processed = run(batch_size)
    assert_same(list(processed.with_format("numpy")["x"]), [None if row is None else row[()] for row in rows])
    assert processed.features == run(100).features


@pytest.mark.parametrize("feature", [Array2D((1, 2), "uint8"), List(List(Value("uint8"), length=2))])
def test_a_null_row_is_none_and_leaves_its_neighbours_alone(feature, assert_same):
    data = with_format(Dataset.from_dict({"x": [[[1, 2]], None]}, features=Features(x=feature)))
    assert_same(data[:]["x"], [torch.tensor([[1, 2]], dtype=torch.uint8), None])
    assert data[1]["x"] is None


def test_lists_that_are_not_arrays_stay_lists(assert_same):
    features = Features(jagged=List(List(Value("int8"))), holes=LargeList(Value("int16")))
    columns = {"jagged": [[[1], [2, 3, 4]], [[1, 2], [3, 4]]], "holes": [[1, None], [2, 3]]}
    data = with_format(Dataset.from_dict(columns, features=features), "numpy")
    assert_same(data[0], {"jagged": [np.int8([1]), np.int8([2, 3, 4])], "holes": [np.int16(1), None]})
    assert_same(data[1], {"jagged": np.int8([[1, 2], [3, 4]]), "holes": np.int16([2, 3])})


def test_a_row_under_a_wrong_declared_shape_reads_in_its_true_shape(assert_same):
    row = np.arange(6, dtype="uint8").reshape(1, 3, 2)
    data = Dataset.from_dict({"x": [row]}, features=Features(x=Array3D((1, 2, 3), "uint8")))
    assert_same(with_format(data, "numpy")[0]["x"], row)


def test_numbers_inside_structs_keep_their_dtypes(assert_same):
    features = Features(objects=List({"area": Value("float64"), "name": Value("string")}))
    data = with_format(Dataset.from_dict({"objects": [[{"area": 0.1, "name": "a"}], []]}, features=features))
    assert_same(data[:]["objects"], [[{"area": torch.tensor(0.1, dtype=torch.float64), "name": "a"}], []])


@pytest.mark.parametrize("type", ["torch", "numpy"])
@pytest.mark.parametrize("key", [0, slice(None)])
def test_other_columns_read_as_in_stock(type, key, assert_same, encoded, make_image):
    columns = {"text": ["a", "bc"], "words": [["a"], ["b", "c"]], "image": [encoded(make_image(8, 8))] * 2}
    data = Dataset.from_dict(columns).cast_column("image", Image())
    assert_same(with_format(data, type)[key], data.with_format(type)[key])


def test_a_read_belongs_to_the_caller(tmp_path, assert_same, mixed):
    mixed().save_to_disk(tmp_path / "saved")
    data = with_format(load_from_disk(tmp_path / "saved"))
    for read in (data[0], data[:2]):
        for value in read.values():
            value.add_(1)
    data.with_format("numpy")[0]["bytes"][:] = 7
    assert_same(data[:], with_format(mixed())[:])


def test_views_are_read_only_in_numpy(mixed):
    data = with_format(mixed(), "numpy", copy=False).shuffle(seed=0)
    assert np.shares_memory(data[0]["bytes"], data[0]["bytes"])
    with pytest.raises(ValueError, match="read-only"):
        data[0]["bytes"][0, 0] = 1
    data.with_format("torch")[0]["bytes"].add_(1)
    assert data[0]["bytes"][0, 0] == 255
    with pytest.raises(ProcFeaturesError, match="read-only"):
        with_format(mixed().to_iterable_dataset(), copy=False)


@pytest.mark.parametrize("kind", ["in memory", "on disk", "replaced", "joined", "sliced"])
@pytest.mark.filterwarnings("error::UserWarning")
def test_a_write_to_a_torch_view_shows_in_that_dataset_alone(tmp_path, kind, assert_same, mixed):
    mixed().save_to_disk(tmp_path / "saved")
    source = mixed() if kind == "in memory" else load_from_disk(tmp_path / "saved")
    if kind == "replaced":
        shutil.rmtree(tmp_path / "saved")
        mixed().shuffle(seed=1).save_to_disk(tmp_path / "saved")
    source = {"joined": concatenate_datasets([source, mixed()]), "sliced": source.select(range(1, 5))}.get(kind, source)
    expected, file = with_format(source)[:], next((tmp_path / "saved").glob("*.arrow"))
    before, data, twin = file.read_bytes(), with_format(source, copy=False), with_format(source, copy=False)
    assert_same(list(data), list(with_format(source)))
    for row in (data[0], data[-1]):
        for value in row.values():
            value.fill_(7)
    for name in ("precise", "half", "bytes"):
        reads = (
            data[0][name],
            data[name][-1],
            data[:1][name],
            next(iter(loader(data.select_columns(name), batch_size=1)))[name],
        )
        assert [bool((read == 7).all()) for read in reads] == [True, True, True, False]
    for other in (twin, with_format(source), with_format(data), data.select(range(len(data)))):
        assert_same(other[:], expected)
    assert file.read_bytes() == before


def test_casts(dtypes_of, mixed, read_as):
    data = with_format(DatasetDict(a=mixed()), casts={"input_ids": None, "bytes": torch.float32, "half": "bfloat16"})
    assert dtypes_of(data["a"][0]) == {**read_as, "input_ids": "int32", "bytes": "float32", "half": "bfloat16"}
    assert data["a"].with_format("numpy")[0]["half"].dtype == np.float32
    for key in (3, slice(3, 5)):
        with pytest.raises(ProcFeaturesError, match=r"Row 3: column 'input_ids' holds 30001.*float16"):
            with_format(mixed(), casts={"input_ids": "float16"})[key]
    with pytest.raises(ProcFeaturesError, match="'nothing', which is not a numeric column"):
        with_format(mixed(), casts={"nothing": "int8"})


@pytest.mark.parametrize(("key", "error"), [(6, IndexError), (-7, IndexError), ([0, 6], IndexError), (1.5, TypeError)])
def test_bad_keys(key, error, mixed):
    with pytest.raises(error):
        with_format(mixed())[key]


def test_a_mask_is_not_taken_for_indices(mixed):
    with pytest.raises(TypeError):
        with_format(mixed())[[True, False]]


@pytest.mark.parametrize("context", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_workers(context, assert_same, mixed):
    data = with_format(mixed()).shuffle(seed=0)
    data[0]
    assert_same(next(iter(DataLoader(data, 6, num_workers=1, multiprocessing_context=context))), data[:])


def test_a_stored_result_pickles_by_path(vit, assert_same, make_image):
    processed = map_with_processor(Dataset.from_dict({"image": [make_image(20, 20)] * 3}), vit)
    row, pickled = processed[1], pickle.dumps(processed)
    assert len(pickled) < 20_000
    assert_same(pickle.loads(pickled)[1], row)


@pytest.mark.parametrize(
    ("columns", "plain"),
    [
        (["half", "bytes"], {"half": "float16", "bytes": "uint8"}),
        (["input_ids", "label"], {"input_ids": "int64", "label": "int64"}),
        (["input_ids", "half"], {"input_ids": "int64", "half": "float32"}),
        (["input_ids", "precise"], {"input_ids": "int32", "precise": "float64"}),
    ],
)
def test_a_plain_dataset_made_from_ours_loses_no_values(columns, plain, tmp_path, assert_same, dtypes_of, mixed):
    data = with_format(mixed()).select_columns(columns)
    data.save_to_disk(tmp_path / "saved")
    for result in (load_from_disk(tmp_path / "saved"), concatenate_datasets([data, data])):
        assert dtypes_of(result[0]) == plain
        assert_same(with_format(result)[0], data[0])


def test_marking_a_twin_makes_it_concatenate(mixed):
    assert len(concatenate_datasets([with_format(mixed()), with_format(mixed(2))])) == 8


@pytest.mark.slow
def test_saved_data_opens_without_procfeatures(
    tmp_path, vit, assert_same, encoded, mixed, make_image, run_python, script
):
    source = mixed(3).add_column("image", [encoded(make_image(20, 20))] * 3)
    processed = map_with_processor(source, vit, casts={"bytes": "int16"})
    processed.save_to_disk(tmp_path / "saved")
    processed.to_parquet(tmp_path / "saved.parquet")
    code = """
        import sys, datasets
        for data in datasets.load_from_disk("saved"), datasets.Dataset.from_parquet("saved.parquet"):
            print(data.features["pixel_values"].shape, data.with_format(None)[1]["precise"])
        assert "procfeatures" not in sys.modules
    """
    assert run_python(script(tmp_path, code)).stdout == "(3, 224, 224) 1.1\n" * 2
    for loaded in (load_from_disk(tmp_path / "saved"), Dataset.from_parquet(str(tmp_path / "saved.parquet"))):
        assert loaded.features == processed.features
        assert_same(with_format(loaded)[:], processed[:])


def test_dates_read_as_they_are():
    rows = {"day": [datetime.datetime(2020, 1, 2)], "meta": [{"day": datetime.date(2020, 1, 2), "n": 1}]}
    data = with_format(Dataset.from_dict(rows))
    assert data[:] == rows
    assert data[0] == {name: values[0] for name, values in rows.items()}


@pytest.mark.slow
def test_map_and_filter_in_forked_workers_do_not_wait_for_torchs_threads(tmp_path, run_python, script):
    code = """
        import numpy as np, torch
        from datasets import Dataset
        from procfeatures import with_format

        async def total(row):
            return {"sum": row["x"].sum()}

        torch.set_num_threads(2)
        torch.ones(2000, 2000).exp().sum()  # starts the threads
        data = with_format(Dataset.from_dict({"x": np.ones((2, 300_000), np.float32)}))
        for function in (lambda row: {"sum": row["x"].sum()}, total):
            assert data.map(function, num_proc=2)[:]["sum"].tolist() == [300_000] * 2
        assert len(data.filter(lambda row: row["x"].sum() > 0, num_proc=2)) == 2
        assert torch.get_num_threads() == 2
    """
    run_python(script(tmp_path, code))
