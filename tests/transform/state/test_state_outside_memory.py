"""The check keeps a function in step with its files, databases and other processes."""

import gzip
import itertools
import os
import shutil
import sqlite3
import subprocess
from collections import Counter
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest
import torch
from datasets import Dataset
from pyarrow import feather, parquet

from procfeatures import ProcFeaturesError

pytestmark = pytest.mark.slow


def by_setdefault(known):
    ids = {name: number for number, name in enumerate(known)}
    return lambda name: ids.setdefault(name, len(ids))


def by_a_running_maximum(known):
    state = SimpleNamespace(most=1.0)

    def share(name):
        state.most = max(state.most, 1.0 if name in known else 2.0)
        return 1 / state.most

    return share


# Each of two workers meets only one of the new names, so that neither sees a clash.
NAMES = Dataset.from_dict({"name": [{71: "owl", 170: "eel"}.get(row, "cat") for row in range(200)]})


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


@pytest.mark.parametrize("batch_size", [1, 7])
def test_notes_memos_and_open_files_are_allowed_and_stay_whole(tmp_path, way, batch_size, mapped, numbers):
    for number in range(40):
        (tmp_path / str(number)).write_text(str(number))
    function = NoteTaker(tmp_path)
    processed = mapped(way, numbers(200), function, batch_size=batch_size)
    rows = [row for batch in processed.iter(batch_size) for row in batch["x"].tolist()]
    assert rows == [row**2 + row + row // 5 + (row >= 150) for row in range(200)]
    assert function.squares == {row: row**2 for row in range(200)} and set(map(type, function.log)) == {int}
    function.file.close()


@pytest.mark.parametrize("stays_open", [False, True])
def test_a_log_that_a_counter_starts_and_rotates(way, stays_open, tmp_path, values, numbers):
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


@pytest.mark.parametrize("make", [capped, lambda: by_a_running_maximum(["cat"])])
def test_state_is_found_beside_an_open_log(way, make, tmp_path, values, for_each_name):
    log, value = Parts(tmp_path, lambda path: path.open("w")), make()
    source = Dataset.from_dict({"name": [*["cat"] * 120, *NAMES["name"]]})
    with pytest.raises(ProcFeaturesError, match="remembers earlier batches"):
        values(way, source, for_each_name(lambda name: log.add(name) or value(name)), 1)
    log.close()


@pytest.mark.parametrize("size", [1, 7, 40])
@pytest.mark.parametrize("opener", [open, gzip.open])
def test_a_log_in_numbered_parts_loses_no_row(way, size, opener, tmp_path, values, numbers):
    log = Parts(tmp_path, lambda path: opener(path, "wt"))
    count = 120 * size
    found = values(way, numbers(count), lambda batch, _: {"x": [log.add(row) or row for row in batch["row"]]}, size)
    log.close()
    logged = set()
    for path in tmp_path.glob("[0-9]*"):
        with opener(path, "rt") as file:
            logged.update(map(int, file))
    assert found == sorted(logged) == list(range(count))


def test_a_download_cache_that_catches_errors(way, tmp_path, values, numbers):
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


def test_state_is_found_in_a_function_that_removes_what_another_program_wrote(tmp_path, mapped, for_each_name):
    number, names = by_setdefault(["cat"]), itertools.count()

    def converted(name):
        path = tmp_path / str(next(names))
        feather.write_feather(pa.table({"name": [name]}), path)
        os.remove(path)
        return number(name)

    with pytest.raises(ProcFeaturesError, match="Row 71: The function remembers"):
        list(mapped("lazy", NAMES, for_each_name(converted)))
    assert not list(tmp_path.glob("[0-9]*"))


def test_a_function_may_close_a_pipe_and_wait_for_its_process(values, numbers):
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


def test_a_log_in_parts_that_native_code_writes_stays_readable(way, tmp_path, values, numbers):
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


@pytest.mark.parametrize("size", [1, 5])
def test_a_cache_on_disk_that_removes_its_oldest_files(way, size, tmp_path, values):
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


def test_what_a_first_call_sets_up_is_not_set_up_again(way, tmp_path, values, numbers):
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


@pytest.mark.parametrize("size", [1, 4, 16])
@pytest.mark.parametrize("has_memo", [False, True])
def test_a_reader_that_keeps_the_current_shard_open(way, size, has_memo, tmp_path, values):
    for shard in range(20):
        (tmp_path / str(shard)).write_bytes(bytes(range(shard * 10, shard * 10 + 10)))
    given = [*range(100), *range(50, 200), *np.random.default_rng(0).integers(200, size=50).tolist()]
    assert (
        values(way, Dataset.from_dict({"row": given}), ShardReader(tmp_path, {} if has_memo else None), size) == given
    )


def test_state_is_found_beside_a_reader_that_changes_shards_in_each_batch(tmp_path, values):
    for shard in range(20):
        (tmp_path / str(shard)).write_bytes(bytes(10))
    reader, number = ShardReader(tmp_path, None), by_setdefault(["cat"])

    def function(batch, _):
        return reader(batch, _) | {"id": list(map(number, batch["name"]))}

    with pytest.raises(ProcFeaturesError, match="remembers earlier batches"):
        values("lazy", NAMES.add_column("row", range(200)), function, 16)


def test_a_function_that_unpacks_one_shard_at_a_time(way, tmp_path, values, numbers):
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


def test_files_that_native_code_names_by_a_counter_keep_their_rows(tmp_path, values, numbers):
    rows = []
    state = SimpleNamespace(count=0)

    def function(batch, _):
        torch.save(batch["row"], tmp_path / str(state.count))
        rows.append(batch["row"])
        state.count += 1
        return {"x": batch["row"]}

    values("lazy", numbers(150), function, 1)
    assert [torch.load(tmp_path / str(count)) for count in range(state.count)] == rows


@pytest.mark.parametrize("stays_open", [False, True])
def test_a_cache_that_appends_to_one_file_and_counts_its_bytes(way, stays_open, tmp_path, values):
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


@pytest.mark.parametrize("size", [1, 4, 16])
@pytest.mark.parametrize("most", [2, 8, 20, 1000])
def test_a_cache_in_a_database_that_drops_its_oldest_records(way, size, most, values):
    database, sizes = sqlite3.connect(":memory:", check_same_thread=False), {}
    database.execute("create table cache (name primary key, value)")

    def cached(row):
        name = f"row {row}"
        if name not in sizes:
            if len(sizes) == most:
                oldest = next(iter(sizes))
                database.execute("delete from cache where name = ?", [oldest])
                del sizes[oldest]
            database.execute("replace into cache values (?, ?)", [name, row])
            sizes[name] = len(name)
        return database.execute("select value from cache where name = ?", [name]).fetchone()[0]

    given = np.random.default_rng(0).integers(30, size=400).tolist()
    found = values(
        way, Dataset.from_dict({"row": given}), lambda batch, _: {"x": list(map(cached, batch["row"]))}, size
    )
    database.close()
    assert found == given


@pytest.mark.parametrize("size", [1, 4])
@pytest.mark.parametrize("has_a_counter", [False, True])
def test_a_cache_in_a_database_that_numbers_its_records(way, size, has_a_counter, values):
    database, places, state = sqlite3.connect(":memory:", check_same_thread=False), {}, SimpleNamespace(count=0)
    database.execute("create table cache (value)")

    def cached(row):
        if row not in places:
            database.execute("insert into cache values (?)", [row])
            state.count += has_a_counter
            places[row] = state.count or len(places) + 1
        return database.execute("select value from cache where rowid = ?", [places[row]]).fetchone()[0]

    given = [row % 150 for row in range(300)]
    found = values(
        way, Dataset.from_dict({"row": given}), lambda batch, _: {"x": list(map(cached, batch["row"]))}, size
    )
    database.close()
    assert found == given


@pytest.mark.parametrize("saves_always", [False, True])
def test_a_memo_that_is_saved_to_disk(way, saves_always, tmp_path, mapped):
    squares = {}

    def function(batch, _):
        new = {row: row**2 for row in batch["row"] if row not in squares}
        squares.update(new)
        if new or saves_always:
            torch.save(squares, tmp_path / "memo")
        return {"x": [squares[row] for row in batch["row"]]}

    source = Dataset.from_dict({"row": [row % 40 for row in range(200)]})
    for _ in mapped(way, source, function, batch_size=4).iter(4):
        assert torch.load(tmp_path / "memo") == squares and set(map(type, squares)) == {int}


def test_a_dict_that_removes_a_file_with_each_key(way, tmp_path, values):
    class Files(dict):
        def __delitem__(self, row):
            super().__getitem__(row).unlink()
            super().__delitem__(row)

    files, given = Files(), [row % 100 - row % 7 for row in range(300)]

    def cached(row):
        if row not in files:
            files[row] = tmp_path / str(row)
            files[row].write_text(str(row))
        return int(files[row].read_text())

    found = values(way, Dataset.from_dict({"row": given}), lambda batch, _: {"x": list(map(cached, batch["row"]))}, 16)
    assert found == given and all(path.exists() for path in files.values())


@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
def test_a_tensor_of_read_only_memory_is_not_written_to(tmp_path, values, numbers):
    np.save(tmp_path / "table.npy", np.arange(100))
    table, memo = torch.from_numpy(np.load(tmp_path / "table.npy", mmap_mode="r")), {}

    def function(batch, _):
        return {"x": [memo.setdefault(row, int(table[row])) for row in batch["row"]]}

    assert values("lazy", numbers(), function, 4) == list(range(100))
