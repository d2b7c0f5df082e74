"""Workers compare their outputs, which finds numbering in any form, wherever the function keeps its classes."""

import multiprocessing
import os
import random
import sqlite3
import subprocess
import sys
import tempfile
import time
import traceback
from collections import Counter, defaultdict
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from datasets import Dataset
from torch.utils.data import DataLoader, get_worker_info

from procfeatures import ProcFeaturesError, map_with_processor

pytestmark = pytest.mark.slow
REFUSED = "remembers earlier batches"
ROWS = 800


def names_with(rare):
    return Dataset.from_dict({"name": [rare.get(row, "cat") for row in range(ROWS)], "row": range(ROWS)})


# Whether rows or shards are dealt out to two workers, each meets one of these names. The probe meets neither.
TWO_RARE = names_with({271: "horse", 570: "ox"})
MANY_CLASSES = names_with({row: f"class {row}" for row in range(ROWS)})
HORSES = dict.fromkeys(range(350, 354), "horse")


def in_a_dict():
    ids = {}
    return lambda name: ids.setdefault(name, len(ids))


def in_a_list_that_is_converted():
    names = []

    def number(name):
        if name not in names:
            names.append(name)
        return int(np.flatnonzero(np.array(names) == name)[0])

    return number


def in_a_string():
    held = SimpleNamespace(names="", calls=0)

    def number(name):
        held.calls += 1
        if name not in held.names.split(","):
            held.names += f"{name},"
        return held.names.split(",").index(name)

    return number


def in_id2label():
    id2label = {}

    def number(name):
        if name not in id2label.values():
            id2label[len(id2label)] = name
        return list(id2label.values()).index(name)

    return number


def in_a_dict_of_tags():
    tags = {}
    return lambda name: int(tags.setdefault(name, f"<class_{len(tags)}>")[7:-1])


def in_a_new_index():
    held = SimpleNamespace(index=pd.Index([]))

    def number(name):
        if name not in held.index:
            held.index = held.index.append(pd.Index([name]))
        return held.index.get_loc(name)

    return number


def beside_a_database(value):
    database = sqlite3.connect(":memory:", check_same_thread=False)
    return lambda name: database.execute("select 1").fetchone() and value(name)


DISGUISES = {
    "an offset": lambda number: 1000 + number,
    "a large float": lambda number: 1000.0 + number,
    "a string": lambda number: f"class_{number}",
    "smoothed": lambda number: np.eye(8)[number] * 0.9 + 0.1 / 8,
    "a record": lambda number: {"tags": [2 * number + 7, 2 * number + 8]},
}


KEEPERS = [in_a_dict, in_a_list_that_is_converted, in_a_string, in_id2label, in_a_dict_of_tags, in_a_new_index]


@pytest.mark.parametrize("way", ["lazy", "stream"])
@pytest.mark.parametrize(
    ("make", "encode"),
    [*((make, DISGUISES["an offset"]) for make in KEEPERS[1:]), *((in_a_dict, each) for each in DISGUISES.values())],
)
def test_two_rare_classes_do_not_get_one_number(way, encode, make, mapped, for_each_name, error_in_epoch):
    number = make()
    function = for_each_name(beside_a_database(lambda name: encode(number(name))))
    assert "two workers returned different values of 'x'" in error_in_epoch(mapped(way, TWO_RARE, function), workers=2)


def test_workers_may_agree_on_their_first_classes(mapped, for_each_name, error_in_epoch):
    source = names_with({110: "dog", 113: "dog", 130: "eel", 133: "eel", 271: "horse", 570: "ox"})
    number = in_a_dict()
    function = for_each_name(beside_a_database(lambda name: 1000 + number(name)))
    assert REFUSED in error_in_epoch(mapped("lazy", source, function), workers=2)


def test_a_worker_that_has_ended_its_shards_is_still_compared_with(for_each_name, error_in_epoch):
    number = in_a_dict()
    # The second worker has only one of the three shards, and ends while the first is in its second shard.
    source = names_with({300: "horse", 790: "ox"}).to_iterable_dataset(num_shards=3)
    function = for_each_name(beside_a_database(lambda name: 1000 + number(name)))
    processed = map_with_processor(source, transformers.ViTImageProcessor(), function=function)
    assert REFUSED in error_in_epoch(processed, workers=2)


def test_each_task_may_have_its_own_dict_of_classes(mapped, for_each_name, error_in_epoch):
    tasks = defaultdict(dict)

    def number(name):
        ids = tasks["pets" if name == "cat" else "farm"]
        return 1000 + ids.setdefault(name, len(ids))

    assert REFUSED in error_in_epoch(mapped("lazy", TWO_RARE, for_each_name(number)), workers=2)


def test_a_function_that_opens_a_log_for_each_worker_is_compared(tmp_path, mapped, for_each_name, error_in_epoch):
    number = in_a_dict()

    def label(name):
        (tmp_path / str(get_worker_info() and get_worker_info().id)).write_text(name)
        return 1000 + number(name)

    assert REFUSED in error_in_epoch(mapped("lazy", TWO_RARE, for_each_name(label)), workers=2)


@pytest.mark.parametrize("ranks", ["1", "2"])
def test_workers_are_compared_whatever_their_parent_has_done(ranks, monkeypatch, mapped, for_each_name, error_in_epoch):
    monkeypatch.setenv("WORLD_SIZE", ranks)
    number, settings = in_a_dict(), {"offset": 1000}
    function = for_each_name(beside_a_database(lambda name: settings["offset"] + number(name)))
    processed = mapped("lazy", names_with({171: "horse", 270: "ox"}), function)
    assert {processed[0]["x"].item() for _ in range(ROWS)} == {1000}
    settings["offset"] = 2000
    assert REFUSED in error_in_epoch(processed, workers=2)


def test_a_memo_does_not_hide_the_classes(mapped, error_in_epoch):
    number, squares = beside_a_database(in_a_dict()), {}

    def function(batch, _):
        (row,), (name,) = batch["row"], batch["name"]
        return {"square": [squares.setdefault(row, row**2)], "x": [f"class_{number(name)}"]}

    assert REFUSED in error_in_epoch(mapped("lazy", TWO_RARE, function), workers=2)


def in_a_database():
    database = sqlite3.connect(":memory:", check_same_thread=False)
    database.execute("create table classes (name unique)")

    def number(name):
        database.execute("insert or ignore into classes values (?)", [name])
        return database.execute("select rowid from classes where name = ?", [name]).fetchone()[0]

    return number


def in_a_data_frame():
    frame = pd.DataFrame({"id": pd.Series(dtype=int)})

    def number(name):
        if name not in frame.index:
            frame.loc[name] = len(frame)
        return int(frame.loc[name, "id"])

    return number


def in_an_array():
    ids = np.full(ROWS, -1)

    def number(name):
        code = int(name[6:]) if name.startswith("class") else len(name)
        if ids[code] < 0:
            ids[code] = ids.max() + 1
        return int(ids[code])

    return number


@pytest.mark.parametrize("way", ["lazy", "stream"])
@pytest.mark.parametrize("source", [MANY_CLASSES, TWO_RARE], ids=["many", "rare"])
@pytest.mark.parametrize("make", [in_a_database, in_a_data_frame, in_an_array])
def test_classes_are_found_in_a_library_s_object(way, source, make, mapped, for_each_name, error_in_epoch):
    assert REFUSED in error_in_epoch(mapped(way, source, for_each_name(make())), workers=2)


def epoch(processed):
    return sorted(DataLoader(processed, None, num_workers=2, collate_fn=lambda row: (int(row["id"]), row["x"].item())))


def with_a_memo(value, **others):
    """The memo's entries are slots in a list, and so differ between the workers."""
    slots, records = {}, []

    def record(row):
        if row not in slots:
            slots[row] = len(records)
            records.append(value(row))
        return records[slots[row]]

    def function(batch, _):
        rows = batch["row"]
        columns = {name: list(map(make, rows)) for name, make in others.items()}
        return {"id": list(rows), "x": list(map(record, rows)), **columns}

    return function


OTHER_CAUSES = {
    "the process": lambda row: os.getpid(),
    "a coin that the worker seeds": lambda row: random.Random(f"{get_worker_info()} {row}").random() < 0.5,
    "a coin that cannot be seeded": lambda row: random.SystemRandom().random() < 0.5,
    "the global generators": lambda row: random.random() + torch.rand(()).item(),
    "the time": lambda row: int(time.time() * 50),
}


@pytest.mark.parametrize("way", ["lazy", "stream"])
@pytest.mark.parametrize("other", OTHER_CAUSES.values(), ids=OTHER_CAUSES)
def test_outputs_may_differ_between_workers_for_other_reasons(way, other, mapped):
    processed = mapped(way, TWO_RARE, with_a_memo(lambda row: row**2, other=other))
    assert epoch(processed) == [(row, row**2) for row in range(ROWS)]


def test_a_cache_may_be_an_array_that_is_filled_on_demand(mapped):
    lengths = np.zeros(8, int)

    def function(batch, _):
        (name,) = batch["name"]
        lengths[len(name)] = lengths[len(name)] or 100 + len(name)
        return {"id": list(batch["row"]), "x": [lengths[len(name)]]}

    assert epoch(mapped("lazy", TWO_RARE, function)) == list(enumerate(100 + len(name) for name in TWO_RARE["name"]))


@pytest.mark.parametrize("way", ["lazy", "stream"])
@pytest.mark.parametrize("zeros", [np.zeros, torch.zeros])
@pytest.mark.parametrize("has_a_maximum", [False, True])
def test_a_function_may_return_the_same_buffer_in_every_call(way, zeros, has_a_maximum, mapped):
    buffer, held = zeros(1), SimpleNamespace(longest=0)

    def function(batch, _):
        (buffer[0],) = batch["row"]
        if has_a_maximum:
            held.longest = max(held.longest, len(batch["name"][0]))
        return {"id": list(batch["row"]), "x": [buffer]}

    assert epoch(mapped(way, TWO_RARE, function)) == [(row, row) for row in range(ROWS)]


def test_a_memo_of_floats_may_round_differently_in_another_worker(mapped):
    processed = mapped("lazy", TWO_RARE, with_a_memo(lambda row: row + 0.3 + 1e-4 * (os.getpid() % 7)))
    assert [x for _, x in epoch(processed)] == pytest.approx([row + 0.3 for row in range(ROWS)], abs=1e-3)


@pytest.mark.parametrize("has_an_unfinished_pass", [False, True])
def test_the_training_loop_may_change_labels_between_epochs(has_an_unfinished_pass, mapped):
    labels = list(range(ROWS))
    processed = mapped("lazy", TWO_RARE, with_a_memo(lambda row: labels[row]))
    if has_an_unfinished_pass:
        unfinished = iter(DataLoader(processed, None, num_workers=2, collate_fn=len))
        next(unfinished)
    for _ in range(3):
        labels[1:40] = [label + 1 for label in labels[1:40]]
        torch.manual_seed(0)  # The workers of all epochs then have the same seeds.
        assert epoch(processed) == list(enumerate(labels))


def test_persistent_workers_may_get_other_labels_in_the_next_epoch(mapped):
    offset, warned = torch.zeros((), dtype=int).share_memory_(), set()

    def function(batch, _):
        warned.update(batch["name"])
        return {"x": [row + int(offset) for row in batch["row"]]}

    # The first worker meets "horse" in the first epoch, and the second meets it in the next.
    source = names_with({270: "horse", 570: "horse"})
    order = list(range(ROWS))
    options = {
        "sampler": order,
        "num_workers": 2,
        "persistent_workers": True,
        "collate_fn": lambda row: row["x"].item(),
    }
    loader = DataLoader(mapped("lazy", source, function), None, **options)
    for _ in range(2):
        assert list(loader) == [row + int(offset) for row in order]
        order.reverse()
        offset += 1


@pytest.mark.parametrize(("way", "rare"), [("stream", {150: "horse", 550: "ox"}), ("shuffled stream", HORSES)])
def test_persistent_workers_may_get_other_labels_in_a_stream_s_next_pass(way, rare, tmp_path, mapped):
    warned = set()

    def function(batch, _):
        warned.update(batch["name"])
        offset = int((tmp_path / "offset").read_text())
        return {"x": [row + offset for row in batch["row"]]}

    (tmp_path / "offset").write_text("0")
    # One worker meets no rare name until the shards are dealt out anew.
    processed = mapped(way, names_with(rare), function)
    loader = DataLoader(processed, None, num_workers=2, persistent_workers=True, collate_fn=lambda row: row["x"].item())
    for number in range(6):
        processed.set_epoch(number)
        (tmp_path / "offset").write_text(str(number))
        assert sorted(loader) == list(range(number, ROWS + number))


@pytest.mark.parametrize("way", ["stream", "shuffled stream"])
def test_persistent_workers_are_compared_in_a_stream_s_first_pass(way, mapped, for_each_name):
    number = in_a_dict()
    source = names_with({100 + 200 * shard: f"class {shard}" for shard in range(4)})
    processed = mapped(way, source, for_each_name(beside_a_database(lambda name: 1000 + number(name))))
    next(iter(processed))
    with pytest.raises(ProcFeaturesError, match="two workers returned different values") as caught:
        list(DataLoader(processed, None, num_workers=2, persistent_workers=True, collate_fn=len))
    traceback.clear_frames(caught.tb)


SHARED = {
    "a tensor": lambda: torch.zeros(1, dtype=int).share_memory_(),
    "an array": lambda: multiprocessing.Array("i", 1),
    "an array with no lock": lambda: multiprocessing.RawArray("i", 1),
    "a view": lambda: np.frombuffer(multiprocessing.RawArray("i", 1), np.int32),
}


@pytest.mark.parametrize("make", SHARED.values(), ids=SHARED)
def test_the_training_loop_may_change_shared_memory_during_an_epoch(make, mapped):
    offset, seen = make(), set()

    def function(batch, _):
        seen.update(batch["name"])
        return {"x": [row + int(offset[0]) for row in batch["row"]]}

    found = []
    for x in DataLoader(
        mapped("lazy", TWO_RARE, function), None, num_workers=2, collate_fn=lambda row: row["x"].item()
    ):
        found.append(x)
        offset[0] = 1000 * (len(found) > 400)
    assert (found[271], found[570]) == (271, 1570)


def test_what_the_function_puts_in_shared_memory_does_not_hide_the_classes(mapped, error_in_epoch):
    number, calls, lengths = in_a_dict(), multiprocessing.Value("i", 0), torch.zeros(ROWS).share_memory_()

    def function(batch, _):
        (row,), (name,) = batch["row"], batch["name"]
        calls.value += 1
        lengths[row] = len(name)
        return {"x": [1000 + number(name)]}

    assert REFUSED in error_in_epoch(mapped("lazy", TWO_RARE, function), workers=2)


def test_a_length_may_be_raised_while_the_workers_run(mapped):
    length, seen = torch.ones((), dtype=int).share_memory_(), set()

    def function(batch, _):
        seen.update(batch["name"])
        return {"x": [[len(name)] * int(length) for name in batch["name"]]}

    lengths = []
    for shape in DataLoader(
        mapped("lazy", TWO_RARE, function), None, num_workers=2, collate_fn=lambda row: row["x"].shape
    ):
        lengths += shape
        length.fill_(1 + (len(lengths) > 400))
    assert (lengths[271], lengths[570]) == (1, 2)


@pytest.mark.parametrize("way", ["lazy", "stream"])
def test_a_function_with_counters_logs_and_memos_gets_no_rows_of_another_worker(way, tmp_path, mapped):
    calls, log, triples = Counter(), [], {}

    def function(batch, _):
        (row,) = batch["row"]
        calls["all"] += 1
        log.append(row)
        with (tmp_path / f"{os.getpid()}.rows").open("a") as file:
            print(row, file=file)
        return {"id": [row], "x": [triples.setdefault(row, 3 * row)]}

    assert epoch(mapped(way, TWO_RARE, function)) == [(row, 3 * row) for row in range(ROWS)]
    (tmp_path / f"{os.getpid()}.rows").unlink()
    assert sum(len(set(path.read_text().split())) for path in tmp_path.glob("*.rows")) == ROWS


def test_workers_may_number_classes_in_a_database_that_they_share(tmp_path, mapped):
    sqlite3.connect(tmp_path / "classes").execute("create table classes (name unique)").connection.close()
    connections = {}

    def function(batch, _):
        if os.getpid() not in connections:
            connections[os.getpid()] = sqlite3.connect(tmp_path / "classes", isolation_level=None, timeout=60)
        database = connections[os.getpid()]
        find = "select rowid from classes where name = ?"
        if database.execute(find, batch["name"]).fetchone() is None:
            database.execute("insert or ignore into classes values (?)", batch["name"])
        return {"id": list(batch["row"]), "x": database.execute(find, batch["name"]).fetchone()}

    found = dict(epoch(mapped("lazy", TWO_RARE, function)))
    assert sorted({found[0], found[271], found[570]}) == [1, 2, 3]


def test_comparing_leaves_a_worker_s_random_draws_as_they_were(mapped):
    def draws(function):
        processed = mapped("lazy", TWO_RARE, function)
        torch.manual_seed(0)
        return list(DataLoader(processed, None, num_workers=2, collate_fn=lambda row: row["draw"].item()))

    plain = draws(lambda batch, _: {"draw": [random.random()]})
    assert draws(with_a_memo(lambda row: row, draw=lambda row: random.random())) == plain


CLASSES = """
import numpy, sqlite3

IDS, DATABASE = {}, sqlite3.connect(":memory:")

def number(batch, _):
    DATABASE.execute("select 1")
    return {"x": [1000 + IDS.setdefault(name, len(IDS)) for name in batch["name"]]}

LABELS = numpy.zeros(200, int)

def label(batch, _):
    return {"x": [LABELS[row] for row in batch["row"]]}

def by_the_row_in_its_source(batch, _):
    return {"x": [IDS.setdefault(row, len(name)) for row, name in zip(batch["row"], batch["name"])]}
"""
START = """
    import os, pathlib, tempfile, classes, datasets, torch, transformers
    from procfeatures import ProcFeaturesError, map_with_processor

    def lazy(names, function):
        source = datasets.Dataset.from_dict({"name": names, "row": range(len(names))})
        return map_with_processor(source, transformers.Wav2Vec2FeatureExtractor(), function=function, lazy=True)

    def show(rows):
        try:
            print(len(list(rows)), flush=True)
        except ProcFeaturesError as error:
            print(error, flush=True)
"""


@pytest.fixture
def launch(tmp_path, environment, script):
    """Runs a script that has its own temporary folder, and checks that it leaves no rows there."""

    def run(code, *launcher):
        (tmp_path / "classes.py").write_text(CLASSES)
        (tmp_path / "temporary").mkdir()
        variables = environment(TMPDIR=str(tmp_path / "temporary"), GLOO_SOCKET_IFNAME="lo")
        command = [sys.executable, *launcher, str(script(tmp_path, START + code))]
        done = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True, timeout=600)
        assert done.returncode == 0, done.stderr
        assert not list((tmp_path / "temporary").glob("procfeatures*"))
        return done.stdout

    return run


def test_spawned_workers_that_import_the_function_are_compared(launch):
    code = """
    if __name__ == "__main__":
        processed = lazy([{71: "horse", 170: "ox"}.get(row, "cat") for row in range(200)], classes.number)
        torch.multiprocessing.set_start_method("spawn")
        show(torch.utils.data.DataLoader(processed, None, sampler=[71, 170], num_workers=2, collate_fn=len))
        (folder,) = pathlib.Path(tempfile.gettempdir()).glob("procfeatures*")
        assert list(folder.iterdir()) and folder.stat().st_mode & 0o077 == 0
    """
    assert REFUSED in launch(code)


def test_the_folder_of_a_killed_job_is_removed(mapped):
    ended = subprocess.Popen([sys.executable, "-c", ""])
    ended.wait()
    left = Path(tempfile.mkdtemp(prefix=f"procfeatures-batches-{ended.pid}-"))
    epoch(mapped("lazy", TWO_RARE, with_a_memo(int)))
    assert not left.exists()


def test_the_posts_of_another_release_are_left_alone(mapped):
    with tempfile.TemporaryDirectory(prefix=f"procfeatures-batches-{os.getpid()}-") as folder:
        Path(folder, "first.post").write_text('{"topic": "another job", "version": 9}\n')
        assert epoch(mapped("lazy", TWO_RARE, with_a_memo(int))) == [(row, row) for row in range(ROWS)]


def test_ranks_are_compared_if_they_have_one_source(launch):
    code = """
    torch.distributed.init_process_group("gloo")
    rank = torch.distributed.get_rank()
    processed = lazy([{71: "horse", 170: "ox"}.get(row, "cat") for row in range(200)], classes.number)
    show(processed.shard(2, rank, contiguous=False))
    classes.IDS.clear()
    processed = lazy(["x" * (1 + rank)] * 200, classes.by_the_row_in_its_source)
    torch.distributed.barrier()
    found = [processed[row]["x"].item() for row in (range(200) if rank else reversed(range(200)))]
    assert found == [1 + rank] * 200
    processed = lazy(["cat"] * 200, classes.label)
    for label in range(3):  # Each rank refreshes the labels of its own rows.
        rows = range(2 + rank, 20, 2)
        classes.LABELS[rows] = [label * row for row in rows]
        assert [processed[row]["x"].item() for row in rows] == [label * row for row in rows]
        torch.distributed.barrier()
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
    """
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1", "--rdzv-backend=c10d"]
    assert REFUSED in launch(code, *torchrun, "--rdzv-endpoint=127.0.0.1:0", "--rdzv-conf=is_host=1")
