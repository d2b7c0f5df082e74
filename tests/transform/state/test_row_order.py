"""Numbering is found however the function keeps its classes, and however their numbers reach the outputs."""

import math
import time
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from datasets import Dataset

from procfeatures import ProcFeaturesError

pytestmark = pytest.mark.slow
CYCLE = Dataset.from_dict({"name": [f"class{row % 8}" for row in range(320)]})
ONE_OWL = Dataset.from_dict({"name": [*["cat"] * 300, "owl", *["cat"] * 99]})


@pytest.fixture
def with_no_time_limits(monkeypatch):
    """On a busy machine, any call may be slow enough to count as a load."""
    monkeypatch.setattr("procfeatures.transform.state.first_batches._MOST_SECONDS", math.inf)
    monkeypatch.setattr("procfeatures.transform.user_code._MOST_SECONDS_TO_INSPECT", math.inf)


def one_hot_with_no_room(classes):
    ids = {}
    return lambda name: np.eye(classes)[ids.setdefault(name, len(ids))]


def in_a_string(_):
    held = SimpleNamespace(names="")

    def number(name):
        if name not in held.names.split():
            held.names += f" {name}"
        return held.names.split().index(name)

    return number


def in_a_tensor(_):
    codes = torch.zeros(0)

    def number(name):
        nonlocal codes
        code = sum(map(ord, name))
        if code not in codes:
            codes = torch.cat([codes, torch.tensor([code])])
        return codes.tolist().index(code)

    return number


def in_id2label_with_string_keys(_):
    id2label = {}

    def number(name):
        if name not in id2label.values():
            id2label[str(len(id2label))] = name
        return next(int(key) for key, label in id2label.items() if label == name)

    return number


def in_a_global(_):
    global NAMES
    NAMES = ","

    def number(name):
        global NAMES
        if f",{name}," not in NAMES:
            NAMES += f"{name},"
        return NAMES.index(f",{name},")

    return number


def beside_a_memo_and_counters(classes):
    ids, lengths, held = {}, {}, SimpleNamespace(calls=0, next_id=0)

    def number(name):
        held.calls += 1
        if name not in ids:
            ids[name] = held.next_id
            held.next_id += 1
        return np.eye(classes)[ids[name]] * lengths.setdefault(name, len(name))

    return number


def with_a_last_entry_that_no_output_shows(_):
    ids = {}

    def number(name):
        found = ids.setdefault(name, len(ids))
        ids.setdefault(name.upper(), len(ids))
        return found

    return number


NUMBERINGS = [one_hot_with_no_room, in_a_string, in_a_tensor, in_id2label_with_string_keys, in_a_global]
NUMBERINGS += [beside_a_memo_and_counters, with_a_last_entry_that_no_output_shows]


@pytest.mark.usefixtures("with_no_time_limits")
@pytest.mark.parametrize("make", NUMBERINGS)
@pytest.mark.parametrize(
    ("source", "classes", "size"), [(CYCLE, 8, 4), (ONE_OWL, 2, 1), (ONE_OWL, 2, 16)], ids=["cycle", "rare", "batch"]
)
def test_one_process_finds_numbering_in_any_form(way, make, source, classes, size, values, for_each_name):
    with pytest.raises(ProcFeaturesError, match="remembers earlier batches"):
        values(way, source, for_each_name(make(classes)), size)


@pytest.mark.usefixtures("with_no_time_limits")
@pytest.mark.parametrize("make", NUMBERINGS)
@pytest.mark.parametrize("way", ["lazy", "stream"])
def test_a_worker_finds_it_with_the_rows_that_the_probe_has_seen(way, make, mapped, for_each_name, error_in_epoch):
    assert "remembers earlier batches" in error_in_epoch(mapped(way, ONE_OWL, for_each_name(make(2))), workers=2)


@pytest.mark.usefixtures("with_no_time_limits")
@pytest.mark.parametrize("make", NUMBERINGS[:1] + NUMBERINGS[2:])
def test_ranks_may_not_number_classes_that_are_all_in_their_first_batch(make, monkeypatch, values, for_each_name):
    assert len(values("stream", CYCLE, for_each_name(make(8)), 16)) == len(CYCLE)
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(ProcFeaturesError, match="remembers earlier batches"):
        values("stream", CYCLE, for_each_name(make(8)), 16)


@pytest.mark.parametrize("other", ["a model", "the longest name", "the last name"])
def test_disguised_numbers_are_found_beside_other_variables(way, other, mapped, for_each_name):
    ids, held = {}, SimpleNamespace(value=None)

    def token(name):
        if other == "a model":
            held.value = held.value or torch.nn.Identity()
        else:
            held.value = name if other == "the last name" else max(held.value or 0, len(name))
        return ids.setdefault(name, f"<extra_id_{len(ids)}>")

    with pytest.raises(ProcFeaturesError, match="remembers earlier batches"):
        list(mapped(way, ONE_OWL, for_each_name(token), batch_size=16))


def test_a_slow_set_up_is_not_repeated(way, values, for_each_name, monkeypatch):
    ready, loads = set(), []
    monkeypatch.setattr(torch, "note_load", lambda name: loads.append(name), raising=False)

    def length(name):
        if name not in ready:
            time.sleep(0.3)
            torch.note_load(name)
            ready.add(name)
        return len(name)

    assert values(way, ONE_OWL, for_each_name(length), 16) == [3] * 400 and loads == ["cat", "owl"]


def test_a_function_that_adds_to_a_table_which_is_not_watched_is_not_taken_back(way, values, numbers):
    boxes, loaded = {row: [] for row in range(1200)}, set()

    def count(row):
        if row >= 600 and row // 2 not in loaded:
            loaded.add(row // 2)
            boxes[row // 2 * 2].append(1)
            boxes[row // 2 * 2 + 1].append(1)
        return len(boxes[row])

    found = values(way, numbers(1200), lambda batch, _: {"x": list(map(count, batch["row"]))}, 16)
    assert found == [0] * 600 + [1] * 600


@pytest.mark.usefixtures("with_no_time_limits")
@pytest.mark.parametrize("way", ["lazy", "stream"])
def test_a_setting_that_the_training_loop_has_changed_stays(way, mapped):
    held = SimpleNamespace(size=4, calls=0, names=set())

    def function(batch, _):
        held.calls += 1
        held.names.update(batch["name"])
        return {"x": [held.size] * len(batch["name"])}

    processed = mapped(way, ONE_OWL, function, batch_size=16)
    held.size = 16
    assert {row["x"].item() for row in processed} == {16} and held.size == 16
