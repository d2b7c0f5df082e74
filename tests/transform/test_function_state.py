"""A function whose outputs depend on earlier batches is refused in every kind of run. One that keeps notes is not."""

import functools
import itertools
import random
import re
import threading
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from datasets import Dataset
from support.stateful_functions import (
    ANY,
    NAMES,
    WAYS,
    by_a_counter,
    by_a_running_maximum,
    by_setdefault,
    error_in_epoch,
    for_each_name,
    mapped,
    numbers,
    values,
)

from procfeatures import Preprocessor, ProcFeaturesError, map_with_processor

pytestmark = pytest.mark.slow


# Neither the probe nor a hit processes these rows.
RARE, ALSO_RARE = 41, 71


def by_defaultdict(known):
    ids = defaultdict(lambda: len(ids), {name: number for number, name in enumerate(known)})
    return lambda name: ids[name]


class Numbering:
    def __init__(self, known):
        self.names, self.calls = list(known), 0

    def __call__(self, name):
        self.calls += 1
        if name not in self.names:
            self.names.append(name)
        return self.names.index(name)


def by_a_memo(known):
    counter = itertools.count()

    @functools.cache
    def number(name):
        return next(counter)

    return number


def by_sorting(known):
    names = set(known)

    def number(name):
        names.add(name)
        return sorted(names).index(name)

    return number


def by_a_large_vocabulary(known):
    return by_setdefault([*known, *map(str, range(1000))])


def by_a_large_set_of_seen_names(known):
    seen = set(map(str, range(1000)))

    def is_new(name):
        found = name not in seen and name not in known
        seen.update({name} - set(known))
        return found

    return is_new


def by_a_global(known):
    def number(name):
        global COUNT
        if name not in known:
            COUNT += 1
        return COUNT * (name not in known)

    return number


def by_tensors(known):
    ids = {name: torch.tensor(number) for number, name in enumerate(known)}
    return lambda name: int(ids.setdefault(name, torch.tensor(len(ids))))


def by_records(known):
    records = {name: SimpleNamespace(id=number) for number, name in enumerate(known)}
    return lambda name: records.setdefault(name, SimpleNamespace(id=len(records))).id


def by_a_maximum_beside_a_counter(known):
    state = SimpleNamespace(most=1.0, calls=0)

    def share(name):
        state.calls += 1
        state.most = max(state.most, 1.0 if name in known else 2.0)
        return 1 / state.most

    return share


COUNT = 0
REMEMBERING = [by_setdefault, by_defaultdict, Numbering, by_a_counter, by_a_memo, by_sorting, by_a_global]
REMEMBERING += [by_a_large_vocabulary, by_a_large_set_of_seen_names, by_a_running_maximum]
REMEMBERING += [by_tensors, by_records, by_a_maximum_beside_a_counter]


@pytest.mark.parametrize("make", REMEMBERING)
@pytest.mark.parametrize("num_proc", [None, 2])
def test_state_that_changes_only_on_rare_rows_is_found(make, num_proc):
    names = [{RARE: "owl", ALSO_RARE: "eel"}.get(row, "cat") for row in range(100)]
    for _ in range(2):  # The first call leaves nothing for the second to take.
        number = make(["cat"])
        with pytest.raises(ProcFeaturesError, match="remembers earlier batches"):
            map_with_processor(
                Dataset.from_dict({"name": names}),
                ANY,
                function=lambda batch, _, number=number: {"x": list(map(number, batch["name"]))},
                num_proc=num_proc,
            )


@pytest.mark.parametrize("options", [{}, {"lazy": True}])
def test_the_probe_finds_classes_that_are_numbered_as_they_come(options):
    number, source = by_setdefault([]), Dataset.from_dict({"name": [f"class {row // 20}" for row in range(100)]})
    with pytest.raises(ProcFeaturesError, match="cast to ClassLabel"):
        map_with_processor(source, ANY, function=lambda batch, _: {"x": list(map(number, batch["name"]))}, **options)


@pytest.mark.parametrize("num_proc", [None, 2])
def test_a_function_may_count_memoize_and_load_on_first_use(num_proc):
    squares, counts, loads, model = {}, Counter(), [], None

    def function(batch, _):
        nonlocal model
        if model is None:
            loads.append(1)
            model = {"bias": 1}
        (row,) = batch["row"]
        counts["rows"] += 1
        return {"x": [squares.setdefault(row, row**2) + model["bias"]]}

    processed = map_with_processor(numbers(), ANY, function=function, num_proc=num_proc)
    assert processed[:]["x"].tolist() == [row**2 + 1 for row in range(100)]
    assert len(loads) == 1 and counts["rows"] >= len(squares) >= (100 if num_proc is None else 4)


@pytest.mark.parametrize("make", REMEMBERING)
@pytest.mark.parametrize(("way", "workers"), [("lazy", 0), ("lazy", 2), ("stream", 0), ("stream", 2)])
def test_rare_state_is_found_while_rows_are_read(make, way, workers):
    source = NAMES if way == "lazy" else Dataset.from_dict({"name": [*["cat"] * 120, *NAMES["name"]]})
    processed = mapped(way, source, for_each_name(make(["cat"])))
    assert re.search(r"Row \d+: The function remembers earlier batches", error_in_epoch(processed, workers))


def test_the_threads_of_a_shuffled_stream_are_checked_in_a_worker():
    processed = mapped("shuffled stream", NAMES, for_each_name(by_setdefault(["cat"])))
    assert "remembers earlier batches" in error_in_epoch(processed, workers=1)


def test_a_refused_row_is_not_given_on_a_second_try():
    lazy = mapped("lazy", NAMES, for_each_name(by_setdefault(["cat"])))
    for _ in range(2):
        with pytest.raises(ProcFeaturesError, match="Row 71: The function remembers"):
            lazy[71]


def test_state_is_found_beside_random_outputs_and_the_time():
    number = by_setdefault(["cat"])

    def function(batch, _):
        return {"x": [number(batch["name"][0]) + random.random() / 2], "time": [time.perf_counter()]}

    with pytest.raises(ProcFeaturesError, match="Row 71: The function remembers"):
        list(mapped("lazy", NAMES, function))


def test_a_setting_that_a_rare_row_leaves_on_the_processor(bert):
    def function(batch, tokenizer):
        if "owl" in batch["name"]:
            tokenizer.padding_side = "left"
        return tokenizer(batch["name"], padding="max_length", max_length=5)

    with pytest.raises(ProcFeaturesError, match="Row 71: The function remembers"):
        list(map_with_processor(NAMES, bert, function=function, lazy=True, batch_size=1))


def test_spawned_workers_that_import_the_function_start_without_its_state(tmp_path, run_python, script):
    (tmp_path / "classes.py").write_text(
        "IDS = {}\ndef number(batch, _): return {'x': [IDS.setdefault(name, len(IDS)) for name in batch['name']]}"
    )
    code = """
        import classes, datasets, torch, transformers
        from procfeatures import ProcFeaturesError, map_with_processor

        if __name__ == "__main__":
            source = datasets.Dataset.from_dict({"name": ["cat", "dog", "dog", "cat"]})
            lazy = map_with_processor(
                source, transformers.Wav2Vec2FeatureExtractor(), function=classes.number, lazy=True, batch_size=4
            )
            torch.multiprocessing.set_start_method("spawn")
            loader = torch.utils.data.DataLoader(lazy, 2, sampler=[2, 3], num_workers=1)
            try:
                print(next(iter(loader)))
            except ProcFeaturesError as error:
                print(error)
    """
    assert "remembers earlier batches" in run_python(script(tmp_path, code)).stdout


def test_a_preprocessor_refuses_to_number_a_new_class():
    prepare = Preprocessor(ANY, function=for_each_name(by_setdefault(["cat"])))
    assert prepare({"name": "cat"})["x"].tolist() == [0]
    with pytest.raises(ProcFeaturesError, match="remembers earlier batches"):
        prepare({"name": "owl"})


def test_a_check_leaves_the_random_draws_and_loads_no_model_again():
    def draws(keeps_notes):
        squares, models, loads = {}, {}, itertools.count()

        def function(batch, _):
            (row,) = batch["row"]
            if keeps_notes:
                squares.setdefault(row, row**2)
            if row == RARE and not models:
                models["rare"] = torch.nn.Dropout(next(loads))
            return {"x": torch.rand(1)}

        lazy = mapped("lazy", numbers(), function)
        torch.manual_seed(0)
        return [row["x"].item() for row in lazy], next(loads)

    assert draws(True) == draws(False) and draws(True)[1] == 1


def test_the_training_loop_may_change_what_the_function_reads():
    settings = SimpleNamespace(size=0, calls=0)

    def function(batch, _):
        settings.calls += 1
        return {"x": [settings.size]}

    lazy = mapped("lazy", numbers(150), function)
    for row in range(150):
        settings.size = row
        assert lazy[row]["x"] == row


def test_a_check_waits_for_the_calls_of_other_threads():
    squares, started, seen = {}, threading.Event(), []

    def function(batch, _):
        (row,) = batch["row"]
        if row == RARE:
            started.set()
            time.sleep(0.3)
        elif row == ALSO_RARE:
            squares[row] = row**2
        if row in (RARE, ALSO_RARE):
            seen.append(row)
        return {"x": [row]}

    lazy = mapped("lazy", numbers(), function)
    with ThreadPoolExecutor(1) as pool:
        slow = pool.submit(lazy.__getitem__, RARE)
        started.wait()
        assert lazy[ALSO_RARE]["x"] == ALSO_RARE and slow.result()["x"] == RARE
    assert seen[:3] == [ALSO_RARE, RARE, ALSO_RARE]


@pytest.mark.parametrize("way", WAYS)
def test_a_cap_on_the_rows_of_each_class_is_refused_before_it_is_reached(way):
    counts = Counter()

    def is_kept(name):
        counts[name] += 1
        return counts[name] <= 5000

    with pytest.raises(ProcFeaturesError, match="remembers earlier batches"):
        values(way, NAMES, for_each_name(is_kept), 16)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("size", [20, 32, 40])
def test_a_log_that_is_flushed_holds_only_what_the_function_put_in(way, size):
    pending, flushed = [], []

    def function(batch, _):
        pending.extend([*batch["row"], *({"row": row} for row in batch["row"])])
        if len(pending) >= 3 * size:
            flushed.extend(pending)
            pending.clear()
        return {"x": batch["row"]}

    assert values(way, numbers(200), function, 16) == list(range(200))
    assert set(map(type, flushed)) == {int, dict}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("keeps_a_log", [False, True])
def test_a_coin_that_cannot_be_seeded_is_not_taken_for_state(way, keeps_a_log):
    for _ in range(8):
        log = []

        def function(batch, _, log=log):
            log.extend(row for row in batch["row"] if keeps_a_log and row % 7 == 0)
            return {"x": [int(np.random.default_rng().random() < 0.5) for _ in batch["row"]]}

        assert set(values(way, numbers(30), function, 1)) == {0, 1}


class Switcher:
    """Switches a model that we cannot watch, but only when it needs to."""

    def __init__(self):
        self.language, self.model = None, np.zeros(1, np.int64)

    def __call__(self, batch, _):
        return {"x": list(map(self.value, batch["language"]))}

    def value(self, language):
        if language != self.language:
            self.model[0] = self.language = language
        return int(self.model[0])


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("size", [1, 32])
def test_switching_a_model_only_when_needed(way, size):
    for seed in range(4):
        languages = np.random.default_rng(seed).integers(3, size=200).tolist()
        assert values(way, Dataset.from_dict({"language": languages}), Switcher(), size) == languages


def test_a_check_is_not_counted_by_the_function():
    counts = Counter()
    lazy = mapped("lazy", numbers(150), lambda batch, _: {"x": counts.update(["calls"]) or batch["row"]})
    assert lazy[0]["x"] == 0
    counts.clear()
    assert [lazy[row]["x"] for row in range(150)] == list(range(150)) and counts["calls"] == 150
