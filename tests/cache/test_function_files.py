"""A function's result depends, as a whole, on every file that it may have read."""

import functools
import glob
import json
import os
import random
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import PIL.ImageFile
import pyarrow as pa
import pytest
import transformers
from datasets import Dataset, DatasetDict

from procfeatures import ProcFeaturesError, map_with_processor
from procfeatures.cache import function_files

pytestmark = pytest.mark.slow

ANY = transformers.ViTImageProcessor(do_resize=False)
# Neither the probe nor a hit processes these rows.
RARE, ALSO_RARE = 41, 71


@pytest.fixture
def data(tmp_path, monkeypatch):
    """An empty folder, beside the working directory."""
    for name in ("data", "work"):
        (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path / "work")
    return tmp_path / "data"


def numbers(count=100):
    return Dataset.from_dict({"row": range(count)})


def mapped(read, source=None, **options):
    """`read(batch)` gives the value of the rare row."""

    def function(batch, _):
        return {"x": [read(batch) if batch["row"] == [RARE] else 0]}

    return map_with_processor(numbers() if source is None else source, ANY, function=function, **options)


def rare(*arguments, **options):
    return mapped(*arguments, **options)[RARE]["x"].item()


def natively(path):
    """Python's audit events do not see this."""
    return pa.OSFile(str(path)).size()


def hidden(path):
    """A function that gives a path, and holds no string that is one."""
    return os.fsencode(path).decode


@pytest.mark.parametrize("num_proc", [None, 2])
@pytest.mark.parametrize("in_probe", [False, True])
def test_annotations_behind_an_lru_cache(data, num_proc, in_probe):
    path = hidden(data / "labels.json")

    @functools.lru_cache
    def labels():
        return json.loads(Path(path()).read_text())

    def function(batch, _):
        (row,) = batch["row"]
        return {"x": [labels()[row] if in_probe or row in (RARE, ALSO_RARE) else 0]}

    for value in (1, 2):
        expected = [value * (row in (RARE, ALSO_RARE)) for row in range(100)]
        Path(path()).write_text(json.dumps(expected))
        labels.cache_clear()  # as in a new process
        first = map_with_processor(numbers(), ANY, function=function, num_proc=num_proc)
        assert first[:]["x"].tolist() == expected
        assert map_with_processor(numbers(), ANY, function=function).cache_files == first.cache_files


def test_a_result_of_what_an_lru_cache_still_held_is_not_given_to_a_new_process(data):
    path = hidden(data / "label")

    @functools.lru_cache(8)
    def label():
        return int(Path(path()).read_text())

    Path(path()).write_text("1")
    assert rare(lambda _: label()) == 1
    Path(path()).write_text("2")
    rare(lambda _: label())
    label.cache_clear()
    assert rare(lambda _: label()) == 2


def test_a_file_that_was_loaded_for_one_split_counts_for_the_next(data):
    path, tables = hidden(data / "label"), {}

    def read(_):
        if not tables:
            tables["label"] = int(Path(path()).read_text())
        return tables["label"]

    for value in (1, 2):
        Path(path()).write_text(str(value))
        tables.clear()
        splits = mapped(read, DatasetDict(train=numbers(), test=numbers().add_column("other", range(100))))
        assert [split[RARE]["x"] for split in splits.values()] == [value, value]


@pytest.mark.parametrize("way", ["exists", "glob", "in a folder", "open", "listdir", "in the working directory"])
def test_a_file_that_appears_later(data, way):
    name, pattern, unseen = str(data / "a.fix"), str(data / "*.fix"), hidden(data)

    def opens(_):
        try:
            return len(Path(unseen(), "a.fix").read_text())
        except FileNotFoundError:
            return 0

    read = {
        "exists": lambda _: int(os.path.exists(name)),
        "glob": lambda _: len(glob.glob(pattern)),
        "in a folder": lambda _: int((data / "a.fix").exists()),
        "open": opens,
        "listdir": lambda _: len(os.listdir(unseen())),
        "in the working directory": lambda _: int(os.path.exists("b.fix")),
    }[way]
    assert rare(read) == 0
    for path in (name, "b.fix"):
        Path(path).write_text("x")
    assert rare(read) == 1
    for path in (name, "b.fix"):
        os.unlink(path)
    assert rare(read) == 0


@pytest.mark.parametrize("way", ["folder", "link", "start", "template", "many paths", "set", "variable", "relative"])
def test_a_file_that_native_code_reads(data, tmp_path, monkeypatch, way):
    (data / "deep").mkdir()
    (tmp_path / "links").mkdir()
    (tmp_path / "links" / "to").symlink_to(data)
    (data / "deep" / "circle").symlink_to(data)
    monkeypatch.setenv("IMAGES", str(data))
    root, links, start, template = str(data), str(tmp_path / "links"), f"{data}/deep/image_", f"{data}/deep/image_{{}}"
    by_row = {row: template.format(row) for row in range(1000)}
    paths = {by_row[RARE]}
    read = {
        "folder": lambda batch: natively(f"{root}/deep/image_{batch['row'][0]}"),
        "link": lambda batch: natively(f"{links}/to/deep/image_{batch['row'][0]}"),
        "start": lambda batch: natively(f"{start}{batch['row'][0]}"),
        "template": lambda batch: natively(template.format(batch["row"][0])),
        "many paths": lambda batch: natively(by_row[batch["row"][0]]),
        "set": lambda batch: natively(min(paths)),
        "variable": lambda batch: natively(f"{os.environ['IMAGES']}/deep/image_{batch['row'][0]}"),
        "relative": lambda batch: natively(f"../data/deep/image_{batch['row'][0]}"),
    }[way]
    for size in (1, 2):
        Path(by_row[RARE]).write_bytes(bytes(size))
        assert rare(read) == size


def test_the_files_and_folders_that_rows_name_and_what_lies_beside_them(data):
    (data / "frames").mkdir()
    (data / "a.png").touch()
    source = numbers().add_column("file", [str(data / "a.png")] * 100).add_column("clip", [str(data / "frames")] * 100)

    def read(batch):
        file, clip = batch["file"][0], batch["clip"][0]
        return natively(file) + os.path.exists(file.replace("png", "txt")) + os.path.exists(os.path.join(clip, "0"))

    assert rare(read, source) == 0
    for count, path in enumerate(["a.png", "a.txt", "frames/0"], 1):
        (data / path).write_text("x")
        assert rare(read, source) == count


def test_what_is_no_dependency(data, tmp_path, cache):
    assert cache.parent == tmp_path
    options = SimpleNamespace(results=0)

    def read(batch):
        outputs = "/".join([".", "..", "~"]) * options.results
        (tmp_path / "written").mkdir(exist_ok=True)
        (tmp_path / "written" / "a.tmp").write_text(outputs)
        os.replace(tmp_path / "written" / "a.tmp", tmp_path / "written" / "a")
        return 1

    def with_names_alone(batch):
        outputs = "/".join([".", "..", "~"]) * options.results
        return len(outputs)

    assert mapped(read).cache_files == mapped(read).cache_files
    before = mapped(with_names_alone).cache_files
    for name in ("outputs", "results", "with_names_alone"):
        os.mkdir(name)
    assert mapped(with_names_alone).cache_files == before


def test_too_much_to_stamp_is_not_reused(data, monkeypatch, caplog):
    monkeypatch.setattr(function_files, "_MOST_FILES", 5)
    for name in range(6):
        (data / str(name)).touch()

    def read(_):
        return natively(data / "0")

    assert mapped(read).cache_files != mapped(read).cache_files
    assert f"not reused or resumed, because the function may read any file in {data}" in caplog.text


def test_a_killed_job_does_not_resume_after_a_file_has_changed(data):
    stops = hidden(data.parent / "stop")

    def function(batch, _):
        if batch["row"] == [ALSO_RARE] and os.path.exists(stops()):
            raise KeyboardInterrupt
        return {"x": [natively(data / "a") * (batch["row"] == [RARE])]}

    (data / "a").write_text("x")
    Path(stops()).touch()
    with pytest.raises(KeyboardInterrupt):
        map_with_processor(numbers(), ANY, function=function)
    os.unlink(stops())
    (data / "a").write_text("xx")
    assert map_with_processor(numbers(), ANY, function=function)[RARE]["x"] == 2


@pytest.mark.parametrize("module", [random, np.random])
def test_stored_draws_follow_the_seed_of_each_generator(module):
    def draws(seed, **options):
        module.seed(seed)
        processed = map_with_processor(numbers(5), ANY, function=lambda *_: {"x": [module.random()]}, **options)
        return processed[:]["x"].tolist()

    assert draws(1) == draws(1, load_from_cache_file=False) != draws(2)


def test_unseeded_draws_are_found_again_by_a_new_process(tmp_path, run_python, script):
    code = """
        import random, numpy as np, datasets, transformers
        from procfeatures import map_with_processor

        source, processor = datasets.Dataset.from_dict({"row": [0]}), transformers.Wav2Vec2FeatureExtractor()
        random.seed()  # Importing rich, as some versions of datasets do, draws from it, and it then counts as seeded.
        print(map_with_processor(source, processor, function=lambda *_: {"x": [random.random() + np.random.rand()]})[0])
    """
    assert run_python(script(tmp_path, code)).stdout == run_python(script(tmp_path, code)).stdout


@pytest.mark.filterwarnings("ignore:Skipped")
def test_pillows_settings_are_in_the_key(monkeypatch, encoded, make_image):
    images = [encoded(make_image(32, 32, row), "JPEG") for row in range(100)]
    images[RARE] = images[RARE][:-40]
    for is_loaded in (True, False, True):
        monkeypatch.setattr(PIL.ImageFile, "LOAD_TRUNCATED_IMAGES", is_loaded)
        assert len(map_with_processor(Dataset.from_dict({"image": images}), ANY, on_error="skip")) == 99 + is_loaded


def test_spawned_workers_get_the_settings_of_pillow_and_torch(tmp_path, run_python, script):
    code = """
        import multiprocessing, PIL.ImageFile, datasets, torch, transformers
        from procfeatures import map_with_processor

        def function(batch, _):
            return {"x": [PIL.ImageFile.LOAD_TRUNCATED_IMAGES and torch.ones(1).dtype == torch.float64]}

        if __name__ == "__main__":
            multiprocessing.set_start_method("spawn")
            PIL.ImageFile.LOAD_TRUNCATED_IMAGES = True
            torch.set_default_dtype(torch.float64)
            source, processor = datasets.Dataset.from_dict({"row": [0]}), transformers.Wav2Vec2FeatureExtractor()
            print(map_with_processor(source, processor, function=function, num_proc=2)[0]["x"].item())
    """
    assert run_python(script(tmp_path, code)).stdout == "True\n"


def test_a_function_may_add_tokens_only_once(bert):
    def adding(batch, tokenizer):
        tokenizer.add_tokens(batch["name"])
        return {"x": tokenizer.convert_tokens_to_ids(batch["name"])}

    source = Dataset.from_dict({"name": [f"zzq{row // 50}" for row in range(100)]})
    assert set(map_with_processor(source.take(50), bert, function=adding, batch_size=5)[:]["x"].tolist()) == {len(bert)}
    with pytest.raises(ProcFeaturesError, match="Add them before the call"):
        map_with_processor(source, bert, function=adding, batch_size=5, num_proc=2)


def test_a_label_file_appears_among_those_that_were_opened(data):
    folder = hidden(data)

    def function(batch, _):
        path = Path(folder(), f"{batch['row'][0]}.txt")
        return {"x": [int(path.read_text()) if path.exists() else -1]}

    for row in (0, 1):
        (data / f"{row}.txt").write_text("1")
    assert map_with_processor(numbers(), ANY, function=function)[RARE]["x"] == -1
    (data / f"{RARE}.txt").write_text("5")
    assert map_with_processor(numbers(), ANY, function=function)[RARE]["x"] == 5


@pytest.mark.parametrize("way", ["DataFrame", "Dataset", "./", "after the working folder", "beside the row's file"])
def test_other_ways_to_name_a_file_for_native_code(data, way):
    Path("pics").mkdir()
    path = Path("pic41.bin" if way == "./" else "pics/41_mask.bin")
    Path("pics/41.png").touch()
    frame = pd.DataFrame({"file": [str(path.absolute())]})
    table = Dataset.from_dict({"file": [[str(path.absolute())]]})
    read = {
        "DataFrame": lambda _: natively(frame.file[0]),
        "Dataset": lambda _: natively(table[0]["file"][0]),
        "./": lambda batch: natively(f"./pic{batch['row'][0]}.bin"),
        "after the working folder": lambda batch: natively(f"{os.getcwd()}/pics/{batch['row'][0]}_mask.bin"),
        "beside the row's file": lambda batch: natively(batch["file"][0].replace(".png", "_mask.bin")),
    }[way]
    source = numbers().add_column("file", ["pics/41.png"] * 100) if "beside" in way else numbers()
    for size in (1, 2):
        path.write_bytes(bytes(size))
        assert rare(read, source) == size
