"""Real kills, real write failures and real races."""

import os
import random
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from datasets import Dataset, Value

from procfeatures import ProcFeaturesError, map_with_processor
from procfeatures.cache import shards
from procfeatures.engines import local

pytestmark = pytest.mark.slow

ROWS = 400
# Each processed row leaves a line in a log. The arguments are num_proc (0 for none) and, if given, a start method.
JOB = f"""
    import multiprocessing, os, signal, sys, time
    import numpy as np, torch, transformers
    from datasets import Dataset
    from procfeatures import map_with_processor
    from procfeatures.engines import base

    def function(batch, processor):
        base.COMMIT_SECONDS = 0.05
        (row,) = batch["row"]
        with open("log", "a") as log:
            log.write(f"{{row:4}} {{os.getpid():10}}\\n")
        open("due", "a").close()  # A file that the function writes may change without its rows being made again.
        is_due = os.path.getsize("log") // 16 > int(open("due").read() or 999999)
        time.sleep(0.5 if is_due else 0.005)  # so that a late kill does not find the job finished
        # The workers wait for each other, or the first to start could do all the rows.
        if os.environ.get("MEET") and multiprocessing.parent_process() and os.path.getsize("log") // 16 > 4:
            deadline = time.monotonic() + 60
            while len({{line.split()[1] for line in open("log")}}) < 4 and time.monotonic() < deadline:
                time.sleep(0.01)
            del os.environ["MEET"]
        if row == 301 and os.environ.get("DIE"):
            os._exit(1)
        return {{"x": [np.full((2, 2 + (row == 203)), row)], "sum": [torch.ones(256, 256).exp().sum()]}}

    if __name__ == "__main__":
        if sys.argv[2:]:
            multiprocessing.set_start_method(sys.argv[2])
        signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background jobs start with it ignored.
        torch.set_num_threads(2)
        torch.ones(2000, 2000).exp().sum()  # starts the threads that a forked worker would wait for
        source, processor = Dataset.from_dict({{"row": range({ROWS})}}), transformers.Wav2Vec2FeatureExtractor()
        num_proc = int(sys.argv[1]) or None
        done = map_with_processor(source, processor, function=lambda b, p: function(b, p), num_proc=num_proc)
        assert [x.tolist() for x in done["x"]] == [[[row] * (2 + (row == 203))] * 2 for row in range({ROWS})]
"""
PROBE_CALLS, RECHECK_CALLS = 4 + 1 + 2 * 4, 4
ORDER_CALLS = 8  # The function changes a setting, so up to so many batches are tried in another order.
GUARD_CALLS = 4  # With num_proc, a worker tries the rows of the probe first.


@pytest.fixture
def start(environment):
    def start(path, *arguments, **variables):
        command = [sys.executable, str(path), *map(str, arguments)]
        return subprocess.Popen(
            command, cwd=path.parent, env=environment(**variables), stderr=subprocess.PIPE, start_new_session=True
        )

    return start


def logged(folder):
    path = folder / "log"
    return [tuple(map(int, line.split())) for line in path.read_text().splitlines()] if path.exists() else []


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def is_running(pid):
    stat = Path(f"/proc/{pid}/stat")
    return stat.exists() and stat.read_text().rpartition(")")[2].split()[0] != "Z"


def finished_rows(cache):
    return sum(shard.stop - shard.start for shard in filter(None, map(shards.Shard.read, cache.rglob("rows-*.arrow"))))


def test_a_job_killed_again_and_again_resumes_with_any_num_proc(tmp_path, cache, run_python, script, start):
    job, moments = script(tmp_path, JOB), random.Random(0)
    for how, num_proc, whole_group in (signal.SIGKILL, 0, True), (signal.SIGINT, 2, True), (signal.SIGKILL, 3, False):
        before, lines = finished_rows(cache), len(logged(tmp_path)) + PROBE_CALLS + moments.randrange(60, 90)
        (due := tmp_path / "due").write_text(str(lines))  # An environment variable would be part of the key.
        process = start(job, num_proc)
        wait_until(lambda lines=lines: len(logged(tmp_path)) >= lines)
        (os.killpg if whole_group else os.kill)(process.pid, how)
        process.communicate(timeout=60)
        wait_until(lambda: not any(is_running(pid) for pid in {pid for _, pid in logged(tmp_path)}))
        due.unlink()
        assert before < finished_rows(cache) < ROWS
    lines, left = len(logged(tmp_path)), ROWS - finished_rows(cache)
    run_python(job, 0)
    assert 0 <= len(logged(tmp_path)) - lines - (RECHECK_CALLS + PROBE_CALLS + left) <= ORDER_CALLS
    assert not list(cache.rglob("*.partial"))


def test_processes_that_race_do_the_work_once(tmp_path, script, start):
    job = script(tmp_path, JOB)
    racers = [start(job, 0) for _ in range(2)]
    errors = [racer.communicate(timeout=200)[1] for racer in racers]
    assert [racer.returncode for racer in racers] == [0, 0], errors
    assert len(logged(tmp_path)) <= 2 * PROBE_CALLS + RECHECK_CALLS + ORDER_CALLS + ROWS


def test_spawned_workers(tmp_path, run_python, script):
    run_python(script(tmp_path, JOB), 2, "spawn", MEET="1")
    probe, work = logged(tmp_path)[: GUARD_CALLS + PROBE_CALLS], logged(tmp_path)[GUARD_CALLS + PROBE_CALLS :]
    work = [(row, pid) for row, pid in work if pid != probe[-1][1]]  # The driver checks a few rows at the end.
    assert sorted(row for row, _ in work) == list(range(ROWS))
    assert len({pid for _, pid in work} - {pid for _, pid in probe}) == 2


def test_a_script_without_the_main_guard_is_an_error_and_not_a_wait(tmp_path, run_python, script):
    unguarded = JOB.replace('__name__ == "__main__"', "True").replace("sys.argv[2])", "sys.argv[2], force=True)")
    assert "needs the guard" in run_python(script(tmp_path, unguarded), 2, "spawn", check=False).stderr.splitlines()[-1]


def test_a_worker_that_dies_is_an_error_and_its_finished_work_is_kept(tmp_path, cache, run_python, script):
    assert "Row 301, the worker process crashes" in run_python(script(tmp_path, JOB), 2, check=False, DIE="1").stderr
    assert 0 < finished_rows(cache) < ROWS


@pytest.mark.filterwarnings("ignore:Skipped")
@pytest.mark.parametrize("batch_size", [1, 8])
def test_a_row_that_crashes_its_worker_is_skipped_on_request_and_tried_again(bert, tmp_path, batch_size):
    parent = os.getpid()

    def function(batch, _):
        if 41 in batch["row"] and os.getpid() != parent and not (tmp_path / "fixed").exists():
            os.kill(os.getpid(), signal.SIGKILL)
        return {"x": batch["row"]}

    source = Dataset.from_dict({"row": range(100)})
    options = {"function": function, "batch_size": batch_size, "num_proc": 2, "on_error": "skip"}
    for _ in range(2):
        processed = map_with_processor(source, bert, **options)
        assert processed[:]["x"].tolist() == [row for row in range(100) if row != 41]
        assert [row for row, _ in processed.skipped] == [41]
    (tmp_path / "fixed").touch()
    assert map_with_processor(source, bert, **options)[:]["x"].tolist() == list(range(100))


@pytest.mark.parametrize("batch_size", [1, 30])
def test_a_row_that_would_crash_the_probe_is_named_and_skipped(bert, batch_size):
    def function(batch, _):
        if 0 in batch["row"]:
            os.kill(os.getpid(), signal.SIGKILL)
        return {"x": batch["row"]}

    source, options = Dataset.from_dict({"row": range(100)}), {"function": function, "batch_size": batch_size}
    with pytest.raises(ProcFeaturesError, match="Row 0, the worker process crashes"):
        map_with_processor(source, bert, **options, num_proc=2)
    for _ in range(2):
        with pytest.warns(UserWarning, match="Skipped 1 of 100"):
            processed = map_with_processor(source, bert, **options, num_proc=2, on_error="skip")
        assert processed[:]["x"].tolist() == list(range(1, 100))


@pytest.mark.newest
def test_workers_take_a_column_of_string_views(vit, image_dataset):
    source = image_dataset(3).add_column("note", ["a", "b", "c"]).cast_column("note", Value("string_view"))
    assert map_with_processor(source, vit, num_proc=2)[:]["note"] == ["a", "b", "c"]


def test_a_worker_that_is_killed_from_outside_blames_no_row(bert, tmp_path):
    def function(batch, _):
        if 41 in batch["row"] and not (tmp_path / "killed").exists():
            (tmp_path / "killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return {"x": batch["row"]}

    source = Dataset.from_dict({"row": range(100)})
    with pytest.raises(ProcFeaturesError, match="A worker process died"):
        map_with_processor(source, bert, function=function, batch_size=1, num_proc=2, on_error="skip")


def test_num_proc_inside_a_loaders_worker_is_explained(bert, text_dataset):
    def collate(_):
        return len(map_with_processor(text_dataset(), bert, num_proc=2))

    with pytest.raises(ProcFeaturesError, match="cannot start processes from a worker"):
        list(torch.utils.data.DataLoader([0], num_workers=1, collate_fn=collate))


@pytest.mark.parametrize(
    ("default", "ours", "theirs", "expected"),
    [
        ("spawn", "spawn", "fork", "spawn"),  # macOS, once datasets has used its own default
        ("spawn", None, "fork", "spawn"),
        ("spawn", "fork", None, "fork"),
        ("fork", "fork", "spawn", "spawn"),
        ("fork", None, None, "fork"),
    ],
)
def test_the_start_method_is_the_users_choice(monkeypatch, default, ours, theirs, expected):
    monkeypatch.setattr("multiprocessing.get_all_start_methods", lambda: [default])
    monkeypatch.setattr("multiprocessing.get_start_method", lambda allow_none: ours)
    monkeypatch.setattr("multiprocess.get_start_method", lambda allow_none: theirs)
    assert local._context().get_start_method() == expected


def test_forked_workers_do_not_wait_for_the_parents_threads(vit, bert, assert_same, image_dataset, text_dataset):
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        source = image_dataset([(300, 400)] * 12)
        expected = vit(source[:]["image"], return_tensors="pt").pixel_values
        assert_same(map_with_processor(source, vit, num_proc=2)[:]["pixel_values"], expected)
        expected = bert(text_dataset()[:]["text"]).input_ids
        assert (
            map_with_processor(text_dataset(), bert, num_proc=2, batch_size=4).with_format(None)[:]["input_ids"]
            == expected
        )
    finally:
        torch.set_num_threads(threads)


@pytest.mark.newest
def test_threads_give_the_same_rows(vit, t5, monkeypatch, assert_same, image_dataset, text_dataset):
    texts = text_dataset(300).add_column("text_target", text_dataset(300, 1)[:]["text"])
    options = {"processor_kwargs": {"truncation": True, "max_length": 9, "max_target_length": 4}, "batch_size": 2}
    for source, processor, more in ((image_dataset(40, "JPEG"), vit, {}), (texts, t5, options)):
        expected = map_with_processor(source, processor, num_proc=1, **more)[:]
        monkeypatch.setattr("procfeatures.engines.local._thread_count", lambda *_: 4)
        threaded = map_with_processor(source, processor, load_from_cache_file=False, **more)
        assert len(threaded.cache_files) > 1
        assert_same(threaded[:], expected)


def test_a_full_disk_is_an_error_that_loses_no_finished_shard(vit, cache, monkeypatch, assert_same, image_dataset):
    import resource

    source = image_dataset(40)
    monkeypatch.setattr("procfeatures.engines.base._SHARD_BYTES", 4_000_000)
    limits, commit = resource.getrlimit(resource.RLIMIT_FSIZE), shards.ShardWriter.commit

    def commit_then_fill_the_disk(writer):
        commit(writer)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1_000_000, limits[1]))

    try:
        with monkeypatch.context() as patch, pytest.raises(ProcFeaturesError, match=r"Could not write rows.*resume"):
            patch.setattr(shards.ShardWriter, "commit", commit_then_fill_the_disk)
            map_with_processor(source, vit, on_error="skip", num_proc=1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    (kept,) = cache.rglob("rows-*.arrow")
    assert not list(cache.rglob("*.partial"))
    written = kept.stat().st_mtime_ns
    processed = map_with_processor(source, vit, on_error="skip")
    assert_same(processed[:]["pixel_values"], vit(source[:]["image"], return_tensors="pt").pixel_values)
    assert kept.stat().st_mtime_ns == written


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_the_rows_before_a_failure_are_kept(bert, cache, tmp_path, error):
    def function(batch, _):
        if 41 in batch["row"] and not (tmp_path / "fixed").exists():
            raise error
        return {"x": [len(batch["row"])] * len(batch["row"])}

    source = Dataset.from_dict({"row": range(100)})
    with pytest.raises((ProcFeaturesError, KeyboardInterrupt)):
        map_with_processor(source, bert, function=function, batch_size=8)
    assert finished_rows(cache) == 40
    (tmp_path / "fixed").touch()
    assert map_with_processor(source, bert, function=function, batch_size=8)[:]["x"].tolist() == [8] * 96 + [4] * 4


@pytest.mark.parametrize("keep", [0, 0.5, 0.999])
def test_a_truncated_shard_is_made_again(bert, cache, keep, text_dataset):
    expected = map_with_processor(text_dataset(), bert, num_proc=2, batch_size=4).to_dict()
    victim = sorted(cache.rglob("rows-*.arrow"))[2]
    os.truncate(victim, int(victim.stat().st_size * keep))
    assert map_with_processor(text_dataset(), bert).to_dict() == expected


def test_shards_that_overlap_are_not_both_used(bert, cache, tmp_path, text_dataset):
    expected = map_with_processor(text_dataset(), bert, num_proc=2, batch_size=7).to_dict()
    (folder,) = (cache / "procfeatures").iterdir()
    strays = [shutil.copy(path, tmp_path) for path in folder.glob("rows-000000000007-*")]
    for path in folder.glob("rows-*"):
        path.unlink()
    map_with_processor(text_dataset(), bert, num_proc=2, batch_size=4)
    for stray in strays:
        shutil.copy(stray, folder)
    next(folder.glob("rows-000000000008-*.arrow")).unlink()
    assert map_with_processor(text_dataset(), bert).to_dict() == expected


def test_a_job_too_big_for_the_disk_is_refused_before_it_starts(vit, cache, monkeypatch, image_dataset):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=100_000_000))
    with pytest.raises(ProcFeaturesError, match=r"needs about 302 MB.*100 MB free.*compact=True.*lazy=True"):
        map_with_processor(image_dataset(5).select([0, 1, 2, 3, 4] * 100), vit)
    assert finished_rows(cache) == 0


@pytest.mark.filterwarnings("ignore:Skipped")
@pytest.mark.parametrize("remedy", ["fix", "skip"])
def test_either_remedy_for_a_bad_file_keeps_the_finished_work(
    vit, cache, tmp_path, remedy, assert_same, encoded, make_image
):
    paths = [tmp_path / f"{row}.png" for row in range(30)]
    for row, path in enumerate(paths):
        path.write_bytes(b"corrupt" if row == 26 else encoded(make_image(9, 9, row)))
    source = Dataset.from_dict({"image": list(map(str, paths))})
    with pytest.raises(ProcFeaturesError, match="Row 26"):
        map_with_processor(source, vit, num_proc=1)
    finished = {path.stat().st_ino for path in cache.rglob("rows-*.arrow")}
    assert finished_rows(cache) == 26
    if remedy == "skip":
        assert len(map_with_processor(source, vit, on_error="skip")) == 29
        with pytest.raises(ProcFeaturesError, match="Row 26"):
            map_with_processor(source, vit)
    make_image(9, 9, 26).save(paths[26])
    expected = vit([make_image(9, 9, row) for row in range(30)], return_tensors="pt").pixel_values
    assert_same(map_with_processor(source, vit)[:]["pixel_values"], expected)
    assert finished <= {path.stat().st_ino for path in cache.rglob("rows-*.arrow")}
