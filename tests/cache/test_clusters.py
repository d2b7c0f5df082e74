"""Caches that several ranks and nodes share, on file systems whose locks do not work."""

import errno
import fcntl
import gc
import os
import resource
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
from datasets import Dataset

from procfeatures import cli, map_with_processor, pack
from procfeatures.cache import locks
from procfeatures.cache.entry import CacheEntry
from procfeatures.cache.shards import ShardWriter
from procfeatures.runs import pack as pack_run

pytestmark = pytest.mark.slow


def folder_of(processed):
    return Path(processed.cache_files[0]["filename"]).parent


def prune():
    gc.collect()
    return cli.main(["cache", "prune", "--max-size", "0", "--yes"])


@pytest.fixture(params=[None, errno.ENOLCK, errno.ENOSYS], ids=["local to a node", "ENOLCK", "no flock"])
def broken_flock(request, monkeypatch):
    error = None if request.param is None else OSError(request.param, os.strerror(request.param))
    monkeypatch.setattr(fcntl, "flock", mock.Mock(side_effect=error))


def test_a_second_node_waits_and_deletes_nothing(bert, cache, monkeypatch, caplog, text_dataset, broken_flock):
    source, finish, finished = text_dataset(), ShardWriter.finish, []

    def finish_late(writer, name):
        """The other node starts while this one has a partial file."""
        writer._flush()
        monkeypatch.setattr(socket, "gethostname", lambda: "another node")
        finished.append(pool.submit(map_with_processor, source, bert))
        while "Waiting for another process" not in caplog.text and not finished[0].done():
            time.sleep(0.01)
        return finish(writer, name)

    monkeypatch.setattr(ShardWriter, "finish", finish_late)
    with ThreadPoolExecutor(1) as pool:
        first = map_with_processor(source, bert)
        assert [each.result().cache_files for each in finished] == [first.cache_files]


def test_prune_frees_what_nobody_reads(bert, text_dataset):
    sources = text_dataset(), text_dataset(seed=1)
    for param in (errno.ENOLCK, errno.ENOSYS):
        with mock.patch.object(fcntl, "flock", side_effect=OSError(param, "no locks")):
            kept, dropped = map_with_processor(sources[0], bert), folder_of(map_with_processor(sources[1], bert))
            assert prune() == 0
        assert (folder_of(kept).exists(), dropped.exists()) == (True, False)


def test_a_reader_on_another_node_counts_until_it_falls_silent(bert, monkeypatch, capsys, text_dataset):
    processed = map_with_processor(text_dataset(), bert)
    folder = folder_of(processed)
    monkeypatch.setattr(socket, "gethostname", lambda: "another node")
    prune()
    assert folder.exists() and "is in use, and stays" in capsys.readouterr().out
    (note,) = folder.glob("*.reader")
    os.utime(note, (0, 0))
    prune()
    assert not folder.exists()


def test_a_reader_keeps_saying_that_it_reads(tmp_path, monkeypatch):
    monkeypatch.setattr(locks, "_TOUCHED_EVERY", 0.01)
    monkeypatch.setattr(locks._Renewal, "thread", None)
    lease = locks.Lease(tmp_path)
    os.utime(lease.path, (0, 0))
    deadline = time.monotonic() + 30
    while lease.path.stat().st_mtime == 0:
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_the_lock_of_a_node_that_died_long_ago_is_taken_over(bert, text_dataset):
    folder = folder_of(map_with_processor(text_dataset(), bert))
    (folder / "writer.lock").write_text("1\nanother node\n")
    os.utime(folder / "writer.lock", (0, 0))
    assert len(map_with_processor(text_dataset(), bert, load_from_cache_file=False)) == 40


def test_on_a_hit_ranks_check_their_files_side_by_side(vit, monkeypatch, image_dataset):
    source, together, is_current = image_dataset(2), threading.Barrier(3, timeout=30), CacheEntry.is_current
    expected = map_with_processor(source, vit).cache_files
    monkeypatch.setattr(CacheEntry, "is_current", lambda *args: together.wait() >= 0 and is_current(*args))
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lambda _: map_with_processor(source, vit).cache_files, range(3))) == [expected] * 3


def test_a_hit_and_prune_need_no_free_disk(vit, image_dataset):
    source = image_dataset(3)
    folder = folder_of(map_with_processor(source, vit))
    for path in folder.glob("*.arrow"):
        os.utime(path)  # The manifest is then out of date, as it is after a cache has been copied.
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1]))
    try:
        rows = len(map_with_processor(source, vit))
        with mock.patch("builtins.print"):
            prune()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (rows, folder.exists()) == (3, False)


def test_ranks_pack_once(monkeypatch):
    source = Dataset.from_dict({"input_ids": [[row] * (1 + row % 5) for row in range(50)]})
    packing = mock.Mock(wraps=pack_run.pack_table)
    monkeypatch.setattr(pack_run, "pack_table", packing)
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda _: pack(source, 8), range(3)))
    assert packing.call_count == 1 and len({str(each.cache_files) for each in results}) == 1
    others = (
        pack(source, 9),
        pack(source.shuffle(seed=0), 8),
        pack(source.take(49), 8),
        pack(source, 4, overlong="split"),
    )
    assert len({folder_of(each) for each in (*results, *others)}) == 5
