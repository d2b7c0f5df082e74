"""A cache may keep each name's record in a numbered slot of a store. That is allowed, and numbering classes is not."""

import itertools
import json
import os
import sqlite3
from collections import defaultdict
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from datasets import Dataset
from pyarrow import feather

from procfeatures import ProcFeaturesError

pytestmark = pytest.mark.slow
ONE_OWL = Dataset.from_dict({"name": [*["cat"] * 300, "owl", *["cat"] * 99]})


def in_files(folder):
    def stored(place, value):
        if not (path := folder / f"{place}.txt").exists():
            path.write_text(str(value))
        return int(path.read_text())

    return stored


def in_files_of_native_code(folder):
    template = f"{folder}/{{}}.arrow"

    def stored(place, value):
        if not os.path.exists(template.format(place)):
            feather.write_feather(pa.table({"value": [value]}), template.format(place))
        return feather.read_table(template.format(place))["value"][0].as_py()

    return stored


def in_a_database(_):
    database = sqlite3.connect(":memory:", check_same_thread=False)
    database.execute("create table cache (place primary key, value)")

    def stored(place, value):
        database.execute("insert or ignore into cache values (?, ?)", [place, value])
        return database.execute("select value from cache where place = ?", [place]).fetchone()[0]

    return stored


def in_a_data_frame(_):
    frame = pd.DataFrame({"value": []})

    def stored(place, value):
        if place not in frame.index:
            frame.loc[place] = value
        return int(frame.loc[place, "value"])

    return stored


def in_a_table(zeros, _):
    table = zeros()

    def stored(place, value):
        if not table[place]:
            table[place] = value
        return int(table[place])

    return stored


def slots_by_length():
    slots = {}
    return lambda name: slots.setdefault(name, len(slots))


def slots_by_a_counter():
    slots = defaultdict(itertools.count().__next__)
    return lambda name: slots[name]


def slots_in_a_list():
    names = []

    def slot(name):
        if name not in names:
            names.append(name)
        return names.index(name)

    return slot


def slots_in_a_new_array():
    held = SimpleNamespace(numbers=np.zeros(0, int))

    def slot(name):
        if int(name[5:]) not in held.numbers:
            held.numbers = np.append(held.numbers, int(name[5:]))
        return held.numbers.tolist().index(int(name[5:]))

    return slot


def slots_in_records():
    records = []

    def slot(name):
        if all(record["name"] != name for record in records):
            records.append({"slot": len(records), "name": name})
        return next(record["slot"] for record in records if record["name"] == name)

    return slot


def slots_by_the_place_of_a_key():
    names = {}
    return lambda name: names.setdefault(name) or list(names).index(name)


def a_memo_of_fixed_ids():
    ids = {}
    return lambda name: ids.setdefault(name, int(name[5:]))


STORES = {
    "files": in_files,
    "native files": in_files_of_native_code,
    "a database": in_a_database,
    "a list": partial(in_a_table, lambda: [0] * 1000),
    "a small array": partial(in_a_table, lambda: np.zeros(100, int)),
    "a large array": partial(in_a_table, lambda: np.zeros(200_000, int)),
    "an array that is too large to copy": partial(in_a_table, lambda: np.zeros(9_000_000, int)),
    "a data frame": in_a_data_frame,
    "a tensor": partial(in_a_table, lambda: torch.zeros(100)),
}
IN_ORDER = Dataset.from_dict({"name": [f"image{row // 2}" for row in range(160)]})


@pytest.mark.parametrize(("way", "size"), [("stored", 1), ("lazy", 16), ("stream", 1)])
@pytest.mark.parametrize("make_slots", [slots_by_length, slots_by_a_counter, slots_in_a_list, a_memo_of_fixed_ids])
@pytest.mark.parametrize("make_store", STORES.values(), ids=STORES)
def test_a_store_that_is_filled_on_demand_holds_each_name_s_own_record(
    way, size, make_slots, make_store, tmp_path, values, for_each_name
):
    slot, stored = make_slots(), make_store(tmp_path)
    function = for_each_name(lambda name: stored(slot(name), 1000 + int(name[5:])))
    assert values(way, IN_ORDER, function, size) == [1000 + row // 2 for row in range(160)]


def at_the_end_of_a_file(folder):
    def stored(place, value, is_new):
        if is_new:
            with (folder / "records").open("ab") as file:
                file.write(bytes([value]))
        return (folder / "records").read_bytes()[place]

    return stored


def when_it_is_missing(make_store, folder):
    stored = make_store(folder)
    return lambda place, value, is_new: stored(place, value)


FILLED = {
    "appended": at_the_end_of_a_file,
    "files": partial(when_it_is_missing, in_files),
    "a database": partial(when_it_is_missing, in_a_database),
    "a full table": partial(when_it_is_missing, partial(in_a_table, lambda: np.zeros((20, 10_000))[:, 0])),
}
INDEXES = [slots_by_length, slots_in_a_list, slots_in_a_new_array, slots_in_records, slots_by_the_place_of_a_key]
BY_CLASS = Dataset.from_dict({"name": [f"class{row // 8}" for row in range(160)]})


@pytest.mark.parametrize(("way", "size"), [("lazy", 1), ("stream", 4)])
@pytest.mark.parametrize("make_slots", INDEXES)
@pytest.mark.parametrize("make_store", FILLED.values(), ids=FILLED)
def test_slots_may_equal_the_labels_of_sorted_rows(way, size, make_slots, make_store, tmp_path, values):
    slot, stored, seen = make_slots(), make_store(tmp_path), set()

    def record(name):
        is_new = name not in seen
        seen.add(name)
        return stored(slot(name), 100 + int(name[5:]), is_new)

    def function(batch, _):
        return {"x": list(map(record, batch["name"])), "label": [int(name[5:]) for name in batch["name"]]}

    assert values(way, BY_CLASS, function, size) == [100 + row // 8 for row in range(160)]


@pytest.mark.parametrize(("way", "size"), [("lazy", 1), ("stream", 4)])
@pytest.mark.parametrize("is_a_list", [False, True])
@pytest.mark.parametrize("store", ["appended", "files", "a database"])
def test_a_memo_of_labels_may_decide_when_a_slot_is_given_out(way, size, is_a_list, store, tmp_path, values):
    labels, slots, names, stored = {}, {}, [], FILLED[store](tmp_path)

    def record(name):
        if is_new := name not in labels:
            labels[name] = int(name[5:])
            if is_a_list:
                names.append(name)
            else:
                slots[name] = len(slots)
        return stored(names.index(name) if is_a_list else slots[name], 100 + labels[name], is_new)

    def function(batch, _):
        return {"x": list(map(record, batch["name"])), "label": [labels[name] for name in batch["name"]]}

    assert values(way, BY_CLASS, function, size) == [100 + row // 8 for row in range(160)]


@pytest.mark.parametrize("is_a_slot_too", [False, True])
def test_a_memo_of_labels_may_give_out_slots_under_other_keys(is_a_slot_too, tmp_path, values):
    labels, slots, stored = {}, {}, at_the_end_of_a_file(tmp_path)

    def record(name):
        if is_new := name not in labels:
            labels[name] = int(name[5:]), len(labels) * is_a_slot_too
            slots[name.upper()] = len(slots)
        return stored(slots[name.upper()], 100 + labels[name][0], is_new)

    def function(batch, _):
        return {"x": list(map(record, batch["name"])), "label": [labels[name][0] for name in batch["name"]]}

    assert values("stream", BY_CLASS, function, 4) == [100 + row // 8 for row in range(160)]


def test_a_memo_by_row_number_stays_right_beside_slots_that_equal_the_labels(way, tmp_path, values):
    squares, slots, stored = {}, {}, in_files(tmp_path)

    def value(row):
        return squares.setdefault(row, row**2) + stored(slots.setdefault(row, len(slots)), 1000 * row)

    def function(batch, _):
        rows = [int(name[5:]) for name in batch["name"]]
        return {"x": list(map(value, rows)), "label": rows}

    source = Dataset.from_dict({"name": [f"image{row}" for row in range(40)]})
    assert values(way, source, function, 4) == [row**2 + 1000 * row for row in range(40)]


def test_an_array_of_keys_may_need_its_dtype(way, tmp_path, values):
    held, stored = SimpleNamespace(keys=np.zeros(0, int)), at_the_end_of_a_file(tmp_path)

    def value(label):
        if label not in held.keys:
            stored(0, 100 + label, is_new=True)
            held.keys = np.append(held.keys, label)
        return stored(torch.from_numpy(held.keys).tolist().index(label), None, is_new=False)

    def function(batch, _):
        labels = [int(name[5:]) for name in batch["name"]]
        return {"x": list(map(value, labels)), "label": labels}

    assert values(way, BY_CLASS, function, 4) == [100 + row // 8 for row in range(160)]


def test_a_table_may_have_no_spare_row_and_records_of_zeros(way, values, for_each_name):
    slots, table = {}, np.zeros((20, 10_000))

    def label(name):
        if name not in slots:
            slots[name] = len(slots)
            table[slots[name]] = int(name[5:]) % 2
        return int(table[slots[name], 0])

    assert values(way, BY_CLASS, for_each_name(label), 4) == [row // 8 % 2 for row in range(160)]


@pytest.mark.parametrize("make_slots", INDEXES)
@pytest.mark.parametrize("zeros", [lambda: [0] * 20, lambda: np.zeros(20), lambda: torch.zeros(20)])
def test_a_memo_of_labels_may_fill_a_table_with_no_spare_row_beside_a_log(way, make_slots, zeros, tmp_path, values):
    labels, slot, table = {}, make_slots(), zeros()

    def record(name):
        if name not in labels:
            labels[name] = int(name[5:])
            table[slot(name)] = labels[name] + 100
        return int(table[slot(name)])

    def function(batch, _):
        (tmp_path / "log").write_text(batch["name"][0])
        return {"x": list(map(record, batch["name"])), "label": [labels[name] for name in batch["name"]]}

    assert values(way, BY_CLASS, function, 4) == [row // 8 + 100 for row in range(160)]


def in_files_of_torch(folder):
    def stored(place, value):
        if not (path := folder / f"{place}.pt").exists():
            torch.save(value, str(path))
        return torch.load(path)

    return stored


@pytest.mark.parametrize("make_store", [in_files_of_torch, in_files_of_native_code, in_a_data_frame])
@pytest.mark.parametrize("zeros", [lambda: [0] * 100, lambda: np.zeros(100)])
def test_a_table_of_counts_is_not_taken_for_the_store(way, make_store, zeros, tmp_path, values):
    slot, stored, hits = slots_by_length(), make_store(tmp_path), zeros()

    def record(name):
        hits[slot(name)] += 1
        return stored(slot(name), 100 + int(name[5:]))

    def function(batch, _):
        return {"x": list(map(record, batch["name"])), "label": [int(name[5:]) for name in batch["name"]]}

    assert values(way, BY_CLASS, function, 4) == [100 + row // 8 for row in range(160)]


def test_an_index_that_is_saved_for_each_new_name_serves_the_next_run(way, tmp_path, values, for_each_name):
    def by_index(slots):
        stored = in_files(tmp_path)

        def record(name):
            if name not in slots:
                slots[name] = len(slots)
                (tmp_path / "index.json").write_text(json.dumps(slots))
            return stored(slots[name], int(name[5:]))

        return record

    source = Dataset.from_dict({"name": [f"class{row // 100}" for row in range(200)]})
    values(way, source, for_each_name(by_index({})), 4)
    later = by_index(json.loads((tmp_path / "index.json").read_text()))
    assert [later(f"class{number}") for number in reversed(range(9))] == list(reversed(range(9)))


@pytest.mark.parametrize("is_a_list", [False, True])
@pytest.mark.parametrize("key_of", [Path, str.encode, lambda name: (name, 1)])
def test_the_keys_of_an_index_stay_of_one_kind(is_a_list, key_of, tmp_path, values, for_each_name):
    index, stored = [] if is_a_list else {}, in_files(tmp_path)

    def record(name):
        key = key_of(name)
        if key not in index:
            index.append(key) if is_a_list else index.setdefault(key, len(index))
        assert all(isinstance(each, type(key)) for each in index)
        return stored(index.index(key) if is_a_list else index[key], int(name[5:]))

    assert values("stream", BY_CLASS, for_each_name(record), 4) == [row // 8 for row in range(160)]


PLACES = {
    "enumerate": lambda classes, name: {each: at for at, each in enumerate(classes)}[name],
    "one-hot": lambda classes, name: [name == each for each in [*classes, *[None] * 9][:9]],
    "after the background": lambda classes, name: ["background", *classes].index(name),
}


@pytest.mark.parametrize("place", PLACES.values(), ids=PLACES)
def test_a_place_in_a_list_is_found_beside_a_log(way, place, tmp_path, values, for_each_name):
    classes = []

    def label(name):
        with (tmp_path / "log").open("a") as log:
            print(name, file=log)
        if name not in classes:
            classes.append(name)
        return place(classes, name)

    with pytest.raises(ProcFeaturesError, match="remembers earlier batches"):
        values(way, ONE_OWL, for_each_name(label), 16)


SEARCHES = {
    "an array": lambda classes, name: np.flatnonzero(np.array(classes) == name)[0],
    "categories": lambda classes, name: pd.Categorical([name], categories=classes).codes[0],
}


@pytest.mark.parametrize("place", SEARCHES.values(), ids=SEARCHES)
@pytest.mark.parametrize("is_a_slot", [False, True])
def test_a_list_that_is_converted_before_it_is_searched(way, place, is_a_slot, values, for_each_name):
    classes, table = [], np.random.default_rng(0).integers(1000, size=100)

    def value(name):
        if name not in classes:
            table[len(classes)] = len(name)
            classes.append(name)
        return int(table[place(classes, name)] if is_a_slot else place(classes, name))

    if is_a_slot:
        assert values(way, ONE_OWL, for_each_name(value), 16) == [3] * 400 and classes == ["cat", "owl"]
    else:
        with pytest.raises(ProcFeaturesError, match="remembers earlier batches"):
            values(way, ONE_OWL, for_each_name(value), 16)


def test_a_saved_index_stays_right_even_if_its_slots_equal_the_outputs_by_chance(tmp_path, values, for_each_name):
    def by_index(slots):
        stored = in_files(tmp_path)
        return lambda name: stored(slots.setdefault(name, len(slots)), int(name[5:]))

    slots = {}
    assert values("stream", IN_ORDER, for_each_name(by_index(slots)), 16) == [row // 2 for row in range(160)]
    later = by_index(json.loads(json.dumps(slots)))
    assert [later(f"image{number}") for number in reversed(range(90))] == list(reversed(range(90)))


LABELS = {
    "a number": int,
    "after the background": lambda number: number + 1,
    "one-hot": lambda number: np.eye(4)[number],
    "flags": lambda number: np.arange(4) == number,
    "a mask": lambda number: [[number, 255], [255, 255]],
    "boxes": lambda number: [[10, 20, 30, 40, number]],
}


@pytest.mark.parametrize("make_number", [slots_by_length, slots_in_a_list])
@pytest.mark.parametrize("encode", LABELS.values(), ids=LABELS)
@pytest.mark.parametrize("make_store", [in_files, in_a_database, STORES["a list"]])
def test_numbering_is_found_beside_a_store(way, make_number, encode, make_store, tmp_path, values):
    slot, stored, number = slots_by_length(), make_store(tmp_path), make_number()

    def function(batch, _):
        names = batch["name"]
        return {"x": [stored(slot(name), 1000) for name in names], "label": [encode(number(name)) for name in names]}

    with pytest.raises(ProcFeaturesError, match="remembers earlier batches"):
        values(way, ONE_OWL, function, 16)


class Head(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(2, 2)
        self.scale = torch.nn.Parameter(torch.ones(1))


ONLY_READ = {
    "the user's own model": Head,
    "a data frame": lambda: pd.DataFrame({"weight": [1.0, 2.0]}),
    "a model": lambda: torch.nn.Linear(2, 2),
    "a large array": lambda: np.zeros(200_000),
    "a data set": lambda: BY_CLASS,
}
DISGUISES = {
    "a string": lambda number: f"class_{number}",
    "smoothed": lambda number: np.eye(3)[number] * 0.9 + 0.1 / 3,
    "a tag": lambda number: 2 * number + 7,
}


@pytest.mark.parametrize("make_table", ONLY_READ.values(), ids=ONLY_READ)
@pytest.mark.parametrize("encode", DISGUISES.values(), ids=DISGUISES)
def test_numbering_in_any_form_is_found_beside_a_table_that_is_only_read(way, make_table, encode, values):
    number, table = slots_by_length(), make_table()

    def function(batch, _):
        return {"x": [table is None for _ in batch["name"]], "label": [encode(number(name)) for name in batch["name"]]}

    with pytest.raises(ProcFeaturesError, match="remembers earlier batches"):
        values(way, ONE_OWL, function, 16)


@pytest.mark.parametrize("is_multi_hot", [False, True])
@pytest.mark.parametrize("known", [{}, {"eel": 1, "cat": 0}])
def test_a_set_of_classes_is_found_beside_a_store(way, is_multi_hot, known, tmp_path, values):
    ids, stored = dict(known), in_files(tmp_path)

    def encode(name):
        numbers = sorted({ids.setdefault(each, len(ids)) for each in ("cat", name)})
        return np.isin(range(5), numbers) if is_multi_hot else numbers

    def function(batch, _):
        return {"x": [stored(0, 1000) for _ in batch["name"]], "label": list(map(encode, batch["name"]))}

    with pytest.raises(ProcFeaturesError, match="remembers earlier batches"):
        values(way, ONE_OWL, function, 16)


@pytest.mark.parametrize("size", [1, 4])
@pytest.mark.parametrize("make_slots", [*INDEXES, a_memo_of_fixed_ids])
def test_a_slot_may_have_a_record_for_each_frame(way, size, make_slots, tmp_path, values):
    slot, stored = make_slots(), in_files(tmp_path)

    def function(batch, _):
        records = [
            stored(f"{slot(name)} {row % 8}", row) for name, row in zip(batch["name"], batch["row"], strict=True)
        ]
        return {"x": records, "label": [int(name[5:]) for name in batch["name"]]}

    assert values(way, BY_CLASS.add_column("row", range(160)), function, size) == list(range(160))


def test_collections_that_give_out_no_slots_get_no_further_entries(way, tmp_path, values):
    seen, labels, parents, misses, stored = [], {}, {}, defaultdict(int), in_files(tmp_path)

    def label(name):
        if name not in labels:
            seen.append(name)
            labels[name] = int(name[5:])
            parents[name] = labels[name] + 1
            misses[labels[name] // 2] += 1
        return labels[name] * stored(0, 1)

    values(way, BY_CLASS, lambda batch, _: {"x": list(map(label, batch["name"]))}, 4)
    assert sorted(seen) == sorted(labels) == sorted(set(BY_CLASS["name"])) and len(misses) == 10


def test_a_function_may_hold_a_lazy_module(way, values, for_each_name):
    model, lengths = torch.nn.LazyLinear(1), {}

    def length(name):
        return lengths.setdefault(name, len(name)) * len(model(torch.ones(3)))

    assert values(way, ONE_OWL, for_each_name(length), 16) == [3] * 400


@pytest.mark.parametrize("has_an_appended_file", [False, True])
def test_a_table_in_a_function_that_writes_files(way, has_an_appended_file, tmp_path, values, for_each_name):
    slots, table, stored = {}, np.zeros(30 if has_an_appended_file else 20), at_the_end_of_a_file(tmp_path)

    def label(name):
        with (tmp_path / "log").open("a") as log:
            print(name, file=log)
        if is_new := name not in slots:
            slots[name] = len(slots)
            table[slots[name]] = int(name[5:])
        return stored(slots[name], int(name[5:]), is_new) if has_an_appended_file else int(table[slots[name]])

    assert values(way, BY_CLASS, for_each_name(label), 4) == [row // 8 for row in range(160)]


@pytest.mark.parametrize("zeros", [np.zeros, torch.zeros])
@pytest.mark.parametrize("has_flags", [False, True])
def test_a_table_with_one_row_for_each_class_may_be_filled_in_the_order_of_the_labels(way, zeros, has_flags, values):
    model, slots, table = torch.nn.Linear(1, 1), {}, zeros(8)

    def function(batch, _):
        for label in batch["label"]:
            is_new = label not in slots
            slot = slots.setdefault(label, len(slots))
            if not table[slot] if has_flags else is_new:
                table[slot] = model.in_features + 100 + int(label)
        return {"x": [int(table[slots[label]]) for label in batch["label"]], "id": list(map(int, batch["label"]))}

    source = Dataset.from_dict({"label": [str(row // 8) for row in range(64)]})
    assert values(way, source, function, 4) == [101 + row // 8 for row in range(64)] and len(slots) == 8


def test_a_running_maximum_is_found_beside_a_store(tmp_path, values, for_each_name):
    slot, stored, state = slots_by_length(), in_files(tmp_path), SimpleNamespace(most=1.0)

    def share(name):
        state.most = max(state.most, 1.0 if name == "cat" else 2.0)
        return stored(slot(name), 1000) / state.most

    with pytest.raises(ProcFeaturesError, match="remembers earlier batches"):
        values("lazy", ONE_OWL, for_each_name(share), 1)
