"""`procfeatures cache`, and caches that are shared."""

import gc
import json
import logging
import os
import pickle
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest
from datasets import Dataset, concatenate_datasets

from procfeatures import ProcFeaturesError, cli, map_with_processor, pack
from procfeatures.errors import cause

pytestmark = pytest.mark.slow


@pytest.fixture
def command(capsys, monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "gettempdir", lambda: str(tmp_path))

    def command(*words, status=0):
        gc.collect()
        capsys.readouterr()
        assert cli.main(["cache", *words]) == status
        return capsys.readouterr().out

    return command


def folder_of(processed):
    return Path(processed.cache_files[0]["filename"]).parent


def test_ls(bert, command, text_dataset):
    kept = map_with_processor(text_dataset(7).remove_columns("label"), bert)
    pack(kept, 200)
    packs, entry = json.loads(command("ls", "--format", "json"))
    assert (entry["processor"], entry["source"], entry["rows"]) == (
        f"{type(bert).__name__}(text='text')",
        "in memory",
        7,
    )
    assert entry["size"] == sum(path.stat().st_size for path in folder_of(kept).iterdir())
    assert (entry["state"], packs["state"], packs["processor"]) == ("in use", "finished", "pack(200)")
    assert folder_of(kept).name in command("ls") and "LAST USE" in command("ls")


def test_verify_finds_damage_that_left_no_trace_and_the_next_call_fixes_it(bert, command, text_dataset):
    processed = map_with_processor(text_dataset(400), bert)
    expected, path = processed.to_dict(), processed.cache_files[0]["filename"]
    assert "No shard is damaged" in command("verify")
    before = os.stat(path)
    with open(path, "r+b") as file:
        file.seek(20_000)
        file.write(b"\x01" * 8)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert f"Damaged: {path}" in command("verify", status=1)
    assert map_with_processor(text_dataset(400), bert).to_dict() == expected
    assert "No shard is damaged" in command("verify")


def test_prune_by_age_size_and_name(bert, command, monkeypatch, text_dataset):
    folders = [folder_of(map_with_processor(text_dataset(seed=seed), bert)) for seed in range(4)]
    for days, folder in enumerate(folders):
        os.utime(folder / "manifest.json", (time.time() - days * 86400,) * 2)

    def left():
        return [folder.exists() for folder in folders]

    assert "Would remove: 4 entries" in command("prune", "--max-size", "0", "--dry-run")
    monkeypatch.setattr("builtins.input", lambda _: "n")
    command("prune", "--max-size", "0", status=1)
    assert all(left())
    command("prune", "--older-than", "60h", "--yes")
    assert left() == [True, True, True, False]
    total = sum(entry["size"] for entry in json.loads(command("ls", "--format", "json")))
    command("prune", "--max-size", str(total - 1), "-y")
    assert left() == [True, True, False, False]
    command("prune", folders[0].name[:8], "-y")
    assert left() == [False, True, False, False]
    command("prune", "nothing", "-y", status=2)


def test_prune_spares_what_is_read_or_written(bert, command, text_dataset):
    joined = concatenate_datasets([map_with_processor(text_dataset(), bert)] * 2)

    def function(batch, tokenizer):
        cli.main(["cache", "prune", "--max-size", "0", "--yes"])
        return tokenizer(batch["text"])

    assert len(map_with_processor(text_dataset(), bert, function=function, batch_size=10)) == 40
    command("prune", "--max-size", "0", "--yes")
    assert command("ls", "-q").split() == [folder_of(joined).name]
    del joined
    command("prune", "--max-size", "0", "--yes")
    assert command("ls", "-q") == ""


def test_prune_spares_what_a_stock_map_or_a_pickle_made_of_a_result(bert, command, text_dataset):
    mapped = concatenate_datasets([map_with_processor(text_dataset(), bert)] * 2).map(lambda _: {"x": 1})
    unpickled = pickle.loads(pickle.dumps(map_with_processor(text_dataset(seed=1), bert)))
    command("prune", "--max-size", "0", "--yes")
    assert [len(pickle.loads(pickle.dumps(each))) for each in (mapped, unpickled)] == [80, 40]


def test_verify_reports_an_unreadable_manifest(bert, command, text_dataset):
    (folder_of(map_with_processor(text_dataset(), bert)) / "manifest.json").write_text("{")
    assert "manifest.json" in command("verify", status=1)


def test_prune_clears_leftovers_and_nothing_else(bert, command, cache, text_dataset):
    folder = folder_of(map_with_processor(text_dataset(), bert))
    files = [
        folder / "a.partial",
        *(folder.parent / name / "rows-0.arrow" for name in ("0" * 32, "procfeatures-x", "mine")),
    ]
    for path in files:
        path.parent.mkdir(exist_ok=True)
        path.touch()
    command("prune", "--yes")
    assert [path.exists() for path in files] == [False, False, False, True]
    assert "No shard is damaged" in command("verify", folder.name)


@pytest.mark.slow
def test_prune_clears_the_uncached_result_of_a_killed_job(command, tmp_path, run_python, script):
    code = """
        import os, datasets, transformers
        from procfeatures import map_with_processor

        datasets.disable_caching()
        map_with_processor(datasets.Dataset.from_dict({"image": [[[0, 1] * 4] * 8]}), transformers.ViTImageProcessor())
        os._exit(0)
    """
    run_python(script(tmp_path, code), TMPDIR=str(tmp_path))
    (tmp_path / "procfeatures-main").mkdir()
    assert len(list(tmp_path.glob("procfeatures-*/*.arrow"))) == 1
    command("prune", "--yes")
    assert [path.name for path in tmp_path.glob("procfeatures-*")] == ["procfeatures-main"]


def test_entries_that_share_files_count_them_once(vit, command, image_dataset):
    source = image_dataset(20)
    older, _ = (folder_of(map_with_processor(source.take(rows), vit)) for rows in (19, 20))
    assert re.search(r", 1\d(\.\d+)? MB\.$", command("ls"))
    assert "nothing to prune" in command("prune", "--max-size", "15MB", "--yes")
    assert re.search(r"stray files, [\d.]+ k?B\.", command("prune", older.name, "--yes"))
    assert "No shard is damaged" in command("verify")


def test_the_command_runs_as_a_module(bert, tmp_path, environment, text_dataset):
    folder = folder_of(map_with_processor(text_dataset(), bert, cache_dir=tmp_path))
    words = [sys.executable, "-m", "procfeatures", "cache", "ls", "-q", "--cache-dir", tmp_path]
    assert subprocess.run(words, env=environment(), capture_output=True, text=True).stdout.split() == [folder.name]


def test_cleanup_cache_files_deletes_the_other_results_of_a_source(bert, text_dataset):
    other_source = folder_of(map_with_processor(text_dataset(seed=1), bert))
    dropped = folder_of(map_with_processor(text_dataset(), bert, prefix="a_"))
    in_use, replaced = (map_with_processor(text_dataset(), bert, prefix=prefix) for prefix in ("b_", None))
    processed = map_with_processor(text_dataset(), bert, load_from_cache_file=False)
    del replaced
    gc.collect()
    assert processed.cleanup_cache_files() == 2
    assert (dropped.exists(), folder_of(in_use).exists(), other_source.exists()) == (False, True, True)
    assert [str(path) for path in folder_of(processed).glob("*.arrow")] == [processed.cache_files[0]["filename"]]


@pytest.fixture
def shared():
    """A folder that other users can reach, and a way to lose the right to write in it."""
    folder, user = Path(tempfile.mkdtemp()), os.geteuid()

    def lose_rights():
        for path in (folder, *folder.rglob("*")):
            path.chmod(0o555 if path.is_dir() else 0o444)
        os.seteuid(user if user else 65534)  # Root may write anywhere.

    yield folder, lose_rights
    os.seteuid(user)
    for path in (folder, *folder.rglob("*")):
        path.chmod(0o755)
    shutil.rmtree(folder)


def test_a_finished_cache_opens_read_only(bert, shared, monkeypatch, assert_same, text_dataset):
    monkeypatch.setattr("procfeatures.hashing.code.content", len)  # Another user may not read root's libraries.
    (folder, lose_rights), sources = shared, [text_dataset(), text_dataset(seed=1)]
    for _ in range(2):
        expected, unfinished = (map_with_processor(source, bert, cache_dir=folder) for source in sources)
    os.unlink(unfinished.cache_files[0]["filename"])
    lose_rights()
    assert_same(map_with_processor(sources[0], bert, cache_dir=folder)[:], expected[:])
    with pytest.raises(ProcFeaturesError, match="cannot be written to"):
        map_with_processor(sources[1], bert, cache_dir=folder)


@pytest.mark.parametrize("place", ["memory://bucket", Path("s3://bucket/cache"), "simplecache::gs://bucket"])
def test_a_url_is_no_cache_dir(bert, place, text_dataset):
    with pytest.raises(ProcFeaturesError, match="local or mounted folder"):
        map_with_processor(text_dataset(), bert, cache_dir=place)


@pytest.mark.parametrize("text", ["url: /v1/x?api_key=hunter2 failed", "s3://AK:hun/ter2@b/k", "Bearer hunter2"])
def test_secrets_in_an_errors_text(text):
    assert "ter2" not in cause(ValueError(text))


def test_no_secret_reaches_the_cache_or_a_log(vit, tmp_path, caplog, make_image):
    make_image(9, 9).save(tmp_path / "a.png")
    source = Dataset.from_dict({"image": [str(tmp_path / "a.png"), "memory://me:hunter2@host/a.png?key=hunter2"]})
    with caplog.at_level(logging.INFO), pytest.warns(UserWarning) as warned:
        processed = map_with_processor(source, vit, on_error="skip", cache_dir=tmp_path / "cache")
    stored = b"".join(path.read_bytes() for path in (tmp_path / "cache").rglob("*") if path.is_file())
    assert "not cached" in caplog.text and len(processed.skipped) == 1
    assert "hunter2" not in f"{caplog.text} {[str(each.message) for each in warned]} {stored}"


def test_spawned_workers_get_their_function_through_no_file(tmp_path, run_python, script):
    code = """
        import multiprocessing, pathlib, pyarrow as pa, transformers
        from datasets import Dataset
        from procfeatures import map_with_processor

        if __name__ == "__main__":
            multiprocessing.set_start_method("spawn")
            key = b"hunter2"
            def function(batch, _):
                files = [path for path in pathlib.Path("cache").rglob("*") if path.is_file()]
                return {"x": [sum(path.exists() and key in pa.OSFile(str(path)).read() for path in files)]}
            source, processor = Dataset.from_dict({"row": [0]}), transformers.Wav2Vec2FeatureExtractor()
            processed = map_with_processor(source, processor, function=function, num_proc=2, cache_dir="cache")
            print(processed[0]["x"].item())
    """
    assert run_python(script(tmp_path, code)).stdout == "0\n"
