"""A function whose outputs depend on earlier batches is refused in every kind of run. One that keeps notes is not."""

import ctypes
import functools
import gzip
import itertools
import os
import pickle
import random
import re
import shutil
import subprocess
import tempfile
import threading
import time
import traceback
import tracemalloc
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest
import torch
import transformers
from datasets import Dataset
from pyarrow import feather, parquet
from torch.utils.data import DataLoader

from procfeatures import Preprocessor, ProcFeaturesError, map_with_processor

pytestmark = pytest.mark.slow

ANY = transformers.ViTImageProcessor(do_resize=False)
# Neither the probe nor a hit processes these rows.
RARE, ALSO_RARE = 41, 71


def numbers(count=100):
    return Dataset.from_dict({"row": range(count)})


def by_setdefault(known):
    ids = {name: number for number, name in enumerate(known)}
    return lambda name: ids.setdefault(name, len(ids))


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


def by_a_counter(known):
    count = 0

    def number(name):
        nonlocal count
        count += name not in known
        return count * (name not in known)

    return number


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


def by_a_running_maximum(known):
    state = SimpleNamespace(most=1.0)

    def share(name):
        state.most = max(state.most, 1.0 if name in known else 2.0)
        return 1 / state.most

    return share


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


class NoteTaker:
    """Keeps all sorts of state, none of which affects an output."""

    def __init__(self, folder):
        self.folder, self.calls, self.longest = folder, 0, 0
        self.squares, self.counts, self.log, self.table, self.models = {}, Counter(), [], {}, {}
        self.places, self.values = {}, []
        self.path, self.file = None, None

    def __call__(self, batch, _):
        return {"x": list(map(self.value, batch["row"])), "noise": torch.rand(len(batch["row"]))}

    def value(self, row):
        self.calls += 1
        self.longest = max(self.longest, row)
        self.counts[row % 3] += 1
        self.log.append(row)
        assert sum(self.log) >= row
        if row not in self.places:
            self.places[row] = len(self.places)
            self.values.append(torch.tensor(row))
        if (path := self.folder / str(row // 5)) != self.path:
            if self.file:
                self.file.close()
            self.path, self.file = path, path.open()
        self.file.seek(0)
        if row >= 150 and not self.table:
            self.table.update(dict.fromkeys(range(150, 200), 1))
        if row // 100 not in self.models:
            self.models[row // 100] = torch.nn.Identity()
        square = self.squares.setdefault(row, row**2)
        return square + int(self.values[self.places[row]]) + int(self.file.read()) + self.table.get(row, 0)


@pytest.mark.parametrize("way", ["stored", "lazy", "stream"])
@pytest.mark.parametrize("batch_size", [1, 7])
def test_notes_memos_and_open_files_are_allowed_and_stay_whole(tmp_path, way, batch_size):
    for number in range(40):
        (tmp_path / str(number)).write_text(str(number))
    function = NoteTaker(tmp_path)
    processed = mapped(way, numbers(200), function, batch_size=batch_size)
    rows = [row for batch in processed.iter(batch_size) for row in batch["x"].tolist()]
    assert rows == [row**2 + row + row // 5 + (row >= 150) for row in range(200)]
    assert function.squares == {row: row**2 for row in range(200)} and set(map(type, function.log)) == {int}
    function.file.close()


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


WAYS = ["stored", "lazy", "stream"]


def values(way, source, function, size):
    return [row for batch in mapped(way, source, function, batch_size=size).iter(size) for row in batch["x"].tolist()]


@pytest.mark.parametrize("way", WAYS)
def test_a_cap_on_the_rows_of_each_class_is_refused_before_it_is_reached(way):
    counts = Counter()

    def is_kept(name):
        counts[name] += 1
        return counts[name] <= 5000

    with pytest.raises(ProcFeaturesError, match="remembers earlier batches"):
        values(way, NAMES, for_each_name(is_kept), 16)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("most", [None, 8])
def test_what_a_memo_has_loaded_is_not_loaded_again(way, most):
    loads = itertools.count()

    @functools.lru_cache(most)
    def model(name):
        return torch.nn.Linear(1, 1 + next(loads))

    assert values(way, NAMES, for_each_name(lambda name: model(name).in_features), 4) == [1] * 200
    assert next(loads) == 3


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


@pytest.mark.parametrize("way", WAYS)
def test_a_cache_that_drops_its_oldest_entries(way):
    squares = {}

    def square(row):
        if row not in squares and len(squares) == 20:
            del squares[next(iter(squares))]
        return squares.setdefault(row, row**2)

    found = values(way, numbers(200), lambda batch, _: {"x": list(map(square, batch["row"]))}, 32)
    assert found == [row**2 for row in range(200)]


def mapped_zeros(length):
    with tempfile.TemporaryFile() as file:
        return np.memmap(file, np.int64, "w+", shape=length)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("zeros", [np.zeros, torch.zeros, mapped_zeros])
@pytest.mark.parametrize(("size", "length"), [(1, 8), (5, 8), (5, 500_000)])
def test_a_cache_whose_values_are_in_an_array(way, zeros, size, length):
    slots, cache = {}, zeros(length)

    def cached(number):
        if number not in slots:
            slots[number] = len(slots) if len(slots) < 8 else slots.pop(next(iter(slots)))
            cache[slots[number]] = number
        return int(cache[slots[number]])

    given = np.random.default_rng(0).integers(1, 13, 600).tolist()
    source = Dataset.from_dict({"row": given})
    assert values(way, source, lambda batch, _: {"x": list(map(cached, batch["row"]))}, size) == given


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("stays_open", [False, True])
def test_a_log_that_a_counter_starts_and_rotates(way, stays_open, tmp_path):
    log = SimpleNamespace(calls=0, file=None)

    def function(batch, _):
        if log.calls % 51 == 0 or not stays_open:
            if log.file:
                log.file.close()
            log.file = (tmp_path / "log").open("a" if log.calls else "w")
        print(*batch["row"], file=log.file)
        log.calls += 1
        if not stays_open:
            log.file.close()
            log.file = None
        return {"x": batch["row"]}

    assert values(way, numbers(300), function, 1) == list(range(300))
    if log.file:
        log.file.close()
    assert set(map(int, (tmp_path / "log").read_text().split())) == set(range(300))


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


LARGE = [np.zeros, torch.zeros, lambda size: torch.zeros(size).numpy(), lambda size: torch.zeros(size).share_memory_()]


@pytest.mark.parametrize("zeros", LARGE)
@pytest.mark.parametrize("make", [by_setdefault, by_a_counter, by_a_running_maximum])
def test_rare_state_is_found_beside_a_large_table(zeros, make):
    table, number = zeros(20_000_000), make(["cat"])
    lazy = mapped("lazy", NAMES, for_each_name(lambda name: number(name) + float(table[0])))
    assert "remembers earlier batches" in error_in_epoch(lazy, workers=2)


@pytest.mark.parametrize("zeros", [np.zeros, torch.zeros])
def test_rare_state_is_found_in_a_function_that_fills_a_large_array(zeros):
    counts, number = zeros(20_000_000), by_setdefault(["cat"])

    def counted(name):
        counts[number(name)] += 1
        return number(name)

    with pytest.raises(ProcFeaturesError, match="Row 71: The function remembers"):
        list(mapped("lazy", NAMES, for_each_name(counted)))


@pytest.mark.parametrize("loaded", [lambda table: table, lambda table: pickle.loads(pickle.dumps(table))])
def test_a_large_table_that_is_only_read_is_not_copied(loaded):
    table, squares = loaded(np.zeros((1000, 5000))), {}

    def function(batch, _):
        (row,) = batch["row"]
        return {"x": [squares.setdefault(row, row**2) + int(table[row, 0])]}

    tracemalloc.start()
    found = values("lazy", numbers(), function, 1)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert found == [row**2 for row in range(100)] and peak < table.nbytes / 2


def test_the_check_does_not_undo_what_another_process_writes_to_shared_memory():
    shared, calls, finished = torch.zeros(1).share_memory_(), Counter(), itertools.count(1)
    # The check cannot see this way to the memory, just as it cannot see another process.
    write = functools.partial(ctypes.memset, shared.data_ptr())

    def function(batch, _):
        calls["all"] += 1
        if calls["all"] > 1_000_000:
            write(next(finished), 1)
        return {"x": batch["row"], "y": shared * 0}

    assert values("lazy", numbers(3), function, 1) == [0, 1, 2] and shared.item() != 0


@pytest.mark.parametrize("way", WAYS)
def test_a_cache_that_is_all_in_shared_memory_may_be_counted(way):
    cache, calls = torch.zeros(100, dtype=torch.int64).share_memory_(), Counter()

    def function(batch, _):
        (row,) = batch["row"]
        calls["all"] += 1
        if not cache[row]:
            cache[row] = row + 1
        return {"x": [int(cache[row])]}

    assert values(way, numbers(), function, 1) == list(range(1, 101))


def flags_by_id():
    first = {}
    return lambda text, row, path: first.setdefault(text, row) != row


def flags_by_path():
    first = {}
    return lambda text, row, path: first.setdefault(hash(text.lower()), (path, 0)) == (path, 0)


def flags_by_groups():
    groups = defaultdict(list)
    return lambda text, row, path: groups[text].append(row) or groups[text][0] < row


def flags_and_kept_rows():
    first, kept = {}, []

    def is_duplicate(text, row, path):
        if text not in first:
            first[text] = row
            kept.append(row)
        return first[text] != row

    return is_duplicate


def for_each_text(value):
    return lambda batch, _: {"x": list(map(value, batch["text"], batch["row"], batch["path"]))}


def texts(distinct):
    rows = range(400)
    return Dataset.from_dict(
        {"text": [f"text {row % distinct}" for row in rows], "row": rows, "path": [f"{row}.txt" for row in rows]}
    )


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("size", [1, 16])
@pytest.mark.parametrize("make", [flags_by_id, flags_by_path, flags_by_groups, flags_and_kept_rows])
def test_flagging_duplicates_is_refused_even_if_there_is_only_one(way, size, make):
    source = texts(400).map(lambda row: {"text": "text 99" if row["row"] == 333 else row["text"]})
    with pytest.raises(ProcFeaturesError, match="remembers earlier batches"):
        values(way, source, for_each_text(make()), size)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("size", [1, 16])
def test_a_memo_whose_keys_leave_out_an_input_is_refused(way, size):
    first = {}
    function = for_each_text(lambda text, row, path: first.setdefault(text, row + 1000))
    with pytest.raises(ProcFeaturesError, match="remembers earlier batches"):
        values(way, texts(300), function, size)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("size", [1, 16])
def test_a_memo_may_give_values_that_are_also_in_the_row(way, size):
    cleaned = {}
    predict = functools.cache(lambda text: int(text[5:]))

    def value(text, row, path):
        return (predict(text) == row) + len(cleaned.setdefault(path, text.strip()))

    wanted = [(row < 50) + len(f"text {row % 50}") for row in range(400)]
    assert values(way, texts(50), for_each_text(value), size) == wanted


@pytest.mark.parametrize("way", WAYS)
def test_a_memo_of_floats_may_round_differently_in_another_batch(way):
    scores = {}

    def function(batch, _):
        missing = [text for text in batch["text"] if text not in scores]
        scores.update(dict.fromkeys(missing, 1 + 1e-12 * len(missing)))
        return {"x": [scores[text] for text in batch["text"]]}

    assert values(way, texts(50), function, 16) == pytest.approx([1] * 400)


class Parts:
    """A log that starts a new file after every 30 rows."""

    def __init__(self, folder, start):
        self.folder, self.start, self.rows, self.file = folder, start, 0, None

    def add(self, row):
        if self.rows % 30 == 0:
            self.close()
            self.file = self.start(self.folder / f"{self.rows // 30}")
        self.file.write(f"{row}\n")
        self.rows += 1

    def close(self):
        if self.file is not None:
            self.file.close()


def capped():
    counts = Counter()
    return lambda name: counts.update([name]) or counts[name] <= 5000


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("make", [capped, lambda: by_a_running_maximum(["cat"])])
def test_state_is_found_beside_an_open_log(way, make, tmp_path):
    log, value = Parts(tmp_path, lambda path: path.open("w")), make()
    source = Dataset.from_dict({"name": [*["cat"] * 120, *NAMES["name"]]})
    with pytest.raises(ProcFeaturesError, match="remembers earlier batches"):
        values(way, source, for_each_name(lambda name: log.add(name) or value(name)), 1)
    log.close()


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("size", [1, 7, 40])
@pytest.mark.parametrize("opener", [open, gzip.open])
def test_a_log_in_numbered_parts_loses_no_row(way, size, opener, tmp_path):
    log = Parts(tmp_path, lambda path: opener(path, "wt"))
    count = 120 * size
    found = values(way, numbers(count), lambda batch, _: {"x": [log.add(row) or row for row in batch["row"]]}, size)
    log.close()
    logged = set()
    for path in tmp_path.glob("[0-9]*"):
        with opener(path, "rt") as file:
            logged.update(map(int, file))
    assert found == sorted(logged) == list(range(count))


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("size", [1, 16])
@pytest.mark.parametrize("notes_each_file", [False, True])
def test_annotations_may_be_loaded_into_a_defaultdict_file_by_file(way, size, notes_each_file):
    labels, loaded, last = defaultdict(list), set(), SimpleNamespace(file=-1)

    def load(file):
        for row in range(file * 50, file * 50 + 50):
            labels[row].append(row % 3 + 1)

    def total(row):
        if notes_each_file and row // 50 not in loaded:
            load(row // 50)
            loaded.add(row // 50)
        while not notes_each_file and last.file < row // 50:
            last.file += 1
            load(last.file)
        return sum(labels[row])

    found = values(way, numbers(300), lambda batch, _: {"x": list(map(total, batch["row"]))}, size)
    assert found == [row % 3 + 1 for row in range(300)]


def test_a_memo_keeps_its_order():
    squares, given = {}, np.random.default_rng(0).integers(100, size=300).tolist()
    prepare = Preprocessor(ANY, function=lambda batch, _: {"x": [squares.setdefault(*batch["row"] * 2)]})
    for row in given:
        prepare({"row": row})
    assert list(squares) == list(dict.fromkeys(given))


@pytest.mark.parametrize("way", WAYS)
def test_a_download_cache_that_catches_errors(way, tmp_path):
    local = {}

    def size(row):
        if row % 20 not in local:
            try:
                local[row % 20] = (tmp_path / str(row % 20)).write_text("x" * (1 + row % 20))
            except OSError:
                local[row % 20] = -1
        return local[row % 20]

    found = values(way, numbers(), lambda batch, _: {"x": list(map(size, batch["row"]))}, 4)
    assert found == [1 + row % 20 for row in range(100)]


def test_state_is_found_in_a_function_that_removes_what_another_program_wrote(tmp_path):
    number, names = by_setdefault(["cat"]), itertools.count()

    def converted(name):
        path = tmp_path / str(next(names))
        feather.write_feather(pa.table({"name": [name]}), path)
        os.remove(path)
        return number(name)

    with pytest.raises(ProcFeaturesError, match="Row 71: The function remembers"):
        list(mapped("lazy", NAMES, for_each_name(converted)))
    assert not list(tmp_path.glob("[0-9]*"))


def test_a_function_may_close_a_pipe_and_wait_for_its_process():
    state = SimpleNamespace(rows=0, process=None, pipe=None, timeouts=itertools.count())

    def finish():
        if state.process:
            state.pipe.close()
            try:
                state.process.wait(5)
            except subprocess.TimeoutExpired:
                next(state.timeouts)

    def function(batch, _):
        if not state.process or state.rows >= 1000:
            finish()
            state.process = subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.DEVNULL)
            state.pipe, state.rows = state.process.stdin, 0
        state.pipe.write(b"row")
        state.rows += 1
        return {"x": batch["row"]}

    assert values("lazy", numbers(), function, 1) == list(range(100))
    finish()
    assert next(state.timeouts) == 0


@pytest.mark.parametrize("way", WAYS)
def test_a_log_in_parts_that_native_code_writes_stays_readable(way, tmp_path):
    log, lengths = SimpleNamespace(rows=0, writer=None), {}

    def logged(row):
        if log.rows % 10 == 0:
            if log.writer:
                log.writer.close()
            log.writer = parquet.ParquetWriter(tmp_path / str(log.rows // 10), pa.schema({"row": pa.int64()}))
        log.writer.write_table(pa.table({"row": [row]}))
        log.rows += 1
        return lengths.setdefault(row % 200, row % 200)

    values(way, numbers(600), lambda batch, _: {"x": list(map(logged, batch["row"]))}, 16)
    log.writer.close()
    parts = map(parquet.read_table, tmp_path.glob("[0-9]*"))
    assert {row for part in parts for row in part["row"].to_pylist()} == set(range(600))


def test_a_check_is_not_counted_by_the_function():
    counts = Counter()
    lazy = mapped("lazy", numbers(150), lambda batch, _: {"x": counts.update(["calls"]) or batch["row"]})
    assert lazy[0]["x"] == 0
    counts.clear()
    assert [lazy[row]["x"] for row in range(150)] == list(range(150)) and counts["calls"] == 150


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("size", [1, 5])
def test_a_cache_on_disk_that_removes_its_oldest_files(way, size, tmp_path):
    paths = {}

    def cached(number):
        if number not in paths:
            if len(paths) == 8:
                paths.pop(next(iter(paths))).unlink()
            paths[number] = tmp_path / str(number)
            paths[number].write_text(str(number))
        return int(paths[number].read_text())

    given = np.random.default_rng(0).integers(1, 13, 300).tolist()
    source = Dataset.from_dict({"row": given})
    assert values(way, source, lambda batch, _: {"x": list(map(cached, batch["row"]))}, size) == given


class Annotations:
    """Loads each file's boxes when one of its rows is first seen. Loading a file twice would double them."""

    def __init__(self, boxes, make_box):
        self.boxes, self.make_box, self.loaded = boxes, make_box, {}

    def __call__(self, batch, _):
        for file in {row // 300 for row in batch["row"]} - self.loaded.keys():
            for row in range(file * 300, file * 300 + 300):
                self.boxes[row].append(self.make_box())
            self.loaded[file] = True
        return {"x": [len(self.boxes[row]) for row in batch["row"]]}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("make_box", [int, float, object])
def test_annotations_are_not_loaded_twice(way, make_box):
    assert values(way, numbers(1200), Annotations(defaultdict(list), make_box), 16) == [1] * 1200


@pytest.mark.parametrize("way", WAYS)
def test_annotations_are_not_loaded_twice_into_lists_that_were_made_beforehand(way):
    function = Annotations({row: [] for row in range(1200)}, float)
    assert values(way, numbers(1200), function, 16) == [1] * 1200


def test_a_worker_finds_duplicates_of_the_rows_that_the_probe_has_seen():
    processed = mapped("stream", texts(390), for_each_text(flags_by_id()), batch_size=16)
    assert "remembers earlier batches" in error_in_epoch(processed, workers=2)


@pytest.mark.parametrize("way", WAYS)
def test_what_a_first_call_sets_up_is_not_set_up_again(way, tmp_path):
    done = {}

    def function(batch, _):
        with (tmp_path / "log").open("a" if "header" in done else "w") as log:
            print(*batch["row"], file=log)
        done["header"] = True
        return {"x": batch["row"]}

    assert values(way, numbers(), function, 4) == list(range(100))
    assert set(map(int, (tmp_path / "log").read_text().split())) == set(range(100))


class ShardReader:
    """Keeps the current shard open, through a handle that has no attributes to set."""

    def __init__(self, folder, memo):
        self.folder, self.memo, self.calls, self.shard, self.file = folder, memo, 0, None, None

    def read(self, row):
        if row // 10 != self.shard:
            if self.file is not None:
                self.file.close()
            self.shard, self.file = row // 10, pa.memory_map(str(self.folder / str(row // 10)))
        return self.file.read_at(1, row % 10)[0]

    def __call__(self, batch, _):
        self.calls += 1
        if self.memo is None:
            return {"x": list(map(self.read, batch["row"]))}
        self.memo.update((row, self.read(row)) for row in batch["row"] if row not in self.memo)
        return {"x": [self.memo[row] for row in batch["row"]]}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("size", [1, 4, 16])
@pytest.mark.parametrize("has_memo", [False, True])
def test_a_reader_that_keeps_the_current_shard_open(way, size, has_memo, tmp_path):
    for shard in range(20):
        (tmp_path / str(shard)).write_bytes(bytes(range(shard * 10, shard * 10 + 10)))
    given = [*range(100), *range(50, 200), *np.random.default_rng(0).integers(200, size=50).tolist()]
    assert (
        values(way, Dataset.from_dict({"row": given}), ShardReader(tmp_path, {} if has_memo else None), size) == given
    )


def test_state_is_found_beside_a_reader_that_changes_shards_in_each_batch(tmp_path):
    for shard in range(20):
        (tmp_path / str(shard)).write_bytes(bytes(10))
    reader, number = ShardReader(tmp_path, None), by_setdefault(["cat"])

    def function(batch, _):
        return reader(batch, _) | {"id": list(map(number, batch["name"]))}

    with pytest.raises(ProcFeaturesError, match="remembers earlier batches"):
        values("lazy", NAMES.add_column("row", range(200)), function, 16)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("saves_always", [False, True])
def test_a_memo_that_is_saved_to_disk(way, saves_always, tmp_path):
    squares = {}

    def function(batch, _):
        new = {row: row**2 for row in batch["row"] if row not in squares}
        squares.update(new)
        if new or saves_always:
            with (tmp_path / "memo").open("wb") as file:
                pickle.dump(squares, file)
        return {"x": [squares[row] for row in batch["row"]]}

    source = Dataset.from_dict({"row": [row % 40 for row in range(200)]})
    for _ in mapped(way, source, function, batch_size=4).iter(4):
        saved = pickle.loads((tmp_path / "memo").read_bytes())
        assert saved == squares and set(map(type, saved)) == {int}


@pytest.mark.parametrize("way", WAYS)
def test_a_function_that_unpacks_one_shard_at_a_time(way, tmp_path):
    state = SimpleNamespace(folder=None)

    def read(row):
        if (folder := tmp_path / f"shard {row // 10}") != state.folder:
            if state.folder:
                shutil.rmtree(state.folder)
            folder.mkdir()
            (folder / "first").write_text(str(row // 10 * 10))
            state.folder = folder
        return int((folder / "first").read_text()) + row % 10

    assert values(way, numbers(), lambda batch, _: {"x": list(map(read, batch["row"]))}, 16) == list(range(100))


def test_files_that_native_code_names_by_a_counter_keep_their_rows(tmp_path):
    rows = []
    state = SimpleNamespace(count=0)

    def function(batch, _):
        torch.save(batch["row"], tmp_path / str(state.count))
        rows.append(batch["row"])
        state.count += 1
        return {"x": batch["row"]}

    values("lazy", numbers(150), function, 1)
    assert [torch.load(tmp_path / str(count)) for count in range(state.count)] == rows


@pytest.mark.parametrize("way", WAYS)
def test_a_lexicon_may_load_on_first_use_and_take_in_unknown_words(way):
    lexicon, languages = {}, SimpleNamespace(last=-1)

    def look_up(row):
        while languages.last < row // 100:
            languages.last += 1
            lexicon.update({languages.last * 100 + word: 1 for word in range(0, 100, 2)})
        return lexicon.setdefault(row, 0)

    found = values(way, numbers(300), lambda batch, _: {"x": list(map(look_up, batch["row"]))}, 4)
    assert found == [1, 0] * 150


def test_a_cache_that_is_still_empty_is_not_copied():
    cache, calls = np.zeros((1000, 5000)), Counter()

    def function(batch, _):
        calls["all"] += 1
        cache[batch["row"]] = 1
        return {"x": batch["row"]}

    tracemalloc.start()
    values("lazy", numbers(20), function, 1)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < cache.nbytes / 2 and cache.sum() == 20 * 5000


def test_a_copy_of_a_mapped_array_and_a_view_of_it():
    table, calls = mapped_zeros(100).astype(np.float32), Counter()
    grid = table.reshape(10, 10)
    function = for_each_name(lambda name: calls.update([name]) or int(grid[0, 0] + table[0]))
    assert values("lazy", NAMES, function, 4) == [0] * 200


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("stays_open", [False, True])
def test_a_cache_that_appends_to_one_file_and_counts_its_bytes(way, stays_open, tmp_path):
    path, offsets = tmp_path / "blobs", {}
    state = SimpleNamespace(end=0, file=path.open("ab", buffering=0))

    def cached(number):
        if number not in offsets:
            with nullcontext(state.file) if stays_open else path.open("ab") as file:
                file.write(bytes([number]))
            offsets[number] = state.end
            state.end += 1
        return path.read_bytes()[offsets[number]]

    given = [row % 150 for row in range(300)]
    found = values(way, Dataset.from_dict({"row": given}), lambda batch, _: {"x": list(map(cached, batch["row"]))}, 4)
    state.file.close()
    assert found == given


@pytest.mark.parametrize("way", WAYS)
def test_removing_duplicate_lines_is_refused(way):
    first = {}

    def count_new_lines(text, row, path):
        return sum(first.setdefault(line, row) == row for line in (text, path, path.upper(), path.title()))

    with pytest.raises(ProcFeaturesError, match="remembers earlier batches"):
        values(way, texts(50), for_each_text(count_new_lines), 8)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("notes_languages", [False, True])
def test_a_lexicon_may_load_without_a_variable_to_say_so(way, notes_languages):
    lexicon, languages = {}, set()

    def look_up(row):
        if notes_languages and row // 100 not in languages:
            languages.add(row // 100)
            lexicon.update({row // 100 * 100 + word: 1 for word in range(0, 100, 2)})
        if not lexicon:
            lexicon.update(dict.fromkeys(range(0, 300, 2), 1))
        return lexicon.setdefault(row, 0)

    found = values(way, numbers(300), lambda batch, _: {"x": list(map(look_up, batch["row"]))}, 4)
    assert found == [1, 0] * 150
