"""The cache never returns stale data, and does not work twice."""

import functools
import importlib
import inspect
import logging
import os
import re
import shutil
import sys
import threading
from collections import namedtuple
from importlib import metadata
from pathlib import Path

import datasets
import numpy as np
import PIL.Image
import pytest
import torch
from datasets import Dataset, Image, Value

import procfeatures
from procfeatures import ProcFeaturesError, map_with_processor, with_format
from procfeatures.cache import key
from procfeatures.cache.locks import Lease
from procfeatures.hashing.code import _release
from procfeatures.hashing.objects import digest

pytestmark = pytest.mark.slow


def folder_of(processed):
    return os.path.dirname(processed.cache_files[0]["filename"])


def test_a_second_call_writes_nothing(bert, cache, text_dataset):
    first = map_with_processor(text_dataset(), bert)
    bert(["a"], truncation=True, max_length=4, padding="max_length")
    second = map_with_processor(text_dataset(), bert, batch_size=3, num_proc=2, desc="again")
    assert second.cache_files == first.cache_files
    assert folder_of(second).startswith(str(cache))


def test_what_makes_no_difference_causes_no_work(bert, tmp_path, text_dataset):
    text_dataset().cast_column("label", Value("int8")).save_to_disk(tmp_path / "a")
    options = {"truncation": True, "max_length": 8}
    first = map_with_processor(datasets.load_from_disk(tmp_path / "a"), bert, processor_kwargs=options)
    source = datasets.load_from_disk(shutil.move(tmp_path / "a", tmp_path / "b"))
    os.chmod(source.cache_files[0]["filename"], 0o400)
    for formatted in (source.with_format("numpy"), with_format(source)):
        again = map_with_processor(formatted, bert, processor_kwargs=dict(reversed(options.items())))
        assert again.cache_files == first.cache_files


@pytest.mark.newest
def test_a_new_process_finds_the_same_entries(tmp_path, run_python, script):
    code = """
        import os, re, transformers as t
        from support.data import *
        from procfeatures import map_with_processor
        STOP, PATTERN = {"the", "a", "fox"}, re.compile("o+")
        class Clean:
            def __call__(self, text):
                return PATTERN.sub("o", " ".join(word for word in text.split() if word not in STOP))
        clean = Clean()
        calls = [
            (text_dataset(), "openai-community/gpt2", lambda batch, p: p([clean(text) for text in batch["text"]])),
            (text_dataset().shuffle(seed=0), "google-t5/t5-small", None),
            (image_dataset(2), "google/vit-base-patch16-224", None),
            (speech_dataset([0.2]).add_column("language", ["en"]), "openai/whisper-tiny", None),
            (speech_dataset([0.2]), "facebook/wav2vec2-base-960h", None),
        ]
        for source, name, function in calls:
            processed = map_with_processor(source, t.AutoProcessor.from_pretrained(name), function=function)
            path = processed.cache_files[0]["filename"]
            print(path, os.stat(path).st_mtime_ns)
    """
    first, second = (run_python(script(tmp_path, code), PYTHONHASHSEED=seed).stdout for seed in "12")
    assert (first, len(first.splitlines())) == (second, 5)


def test_the_key_covers_the_source_and_the_processor(bert, vit, image_dataset, text_dataset):
    source, folders = text_dataset(), []

    def note(*args, **options):
        folders.append(folder_of(map_with_processor(*args, **options)))

    for data in (
        source,
        text_dataset(seed=1),
        source.shuffle(seed=0),
        source.select(range(5)),
        source.select(range(1, 6)),
    ):
        note(data, bert)
    bert.add_tokens(["antidisestablishment"])
    note(source, bert)
    bert.truncation_side = "left"
    note(source, bert)
    note(image_dataset(1), vit)
    vit.size = {"height": 8, "width": 8}
    note(image_dataset(1), vit)
    assert len(set(folders)) == len(folders)


# The options that change no stored value, or that store nothing.
WITHOUT_EFFECT = {
    "storage_options",
    "on_error",
    "lazy",
    "engine",
    "num_proc",
    "cache_dir",
    "load_from_cache_file",
    "desc",
}


def test_every_option_that_changes_an_output_changes_the_folder(
    bert, smollm, monkeypatch, image_dataset, small_detr, text_dataset
):
    def folder(source, processor, options):
        result = map_with_processor(source, processor, **options)
        return opened[-1] if options.get("augment") else folder_of(result)

    opened, start = [], Lease.__init__
    monkeypatch.setattr(Lease, "__init__", lambda lease, path: opened.append(str(path)) or start(lease, path))
    texts = text_dataset(4).add_column("title", list("abcd"))
    messages = [{"role": "user", "content": "Which?"}, {"role": "assistant", "content": "That."}] * 2
    chats = Dataset.from_dict({"messages": [messages]})
    flagged = [{**message, "weight": int(at != 1)} for at, message in enumerate(messages)]
    named = Dataset.from_dict({"messages": [flagged], "system": ["Be brief."]})
    scenes = image_dataset(1).add_column("objects", [{"bbox": [[12, 12, 20, 20]], "category": [1]}])
    cases = {
        "inputs": (texts, bert, {"remove_columns": []}, ["text", "title", ["text", "title"], ["title", "text"]]),
        "processor_kwargs": (texts, bert, {}, [None, {"add_special_tokens": False}, {"return_length": True}]),
        "function": (texts, bert, {}, [None, lambda b, p: p(b["text"]), lambda b, p: p(b["title"])]),
        "batch_size": (texts, bert, {"function": lambda b, p: p(b["text"], padding=True)}, [2, 3]),
        "labels": (chats, smollm, {}, [None, "assistant", "completion", "all"]),
        "ignore": (named, smollm, {"labels": "assistant"}, [(), "weight", "system", ["weight", "system"]]),
        "prefix": (texts, bert, {}, [None, "a_", "b_"]),
        "augment": (image_dataset(1), small_detr(), {}, [None, lambda image: image]),
        "box_format": (scenes, small_detr(), {}, [None, "xywh", "xyxy", "cxcywh"]),
        "remove_columns": (texts, bert, {}, [None, [], ["title"]]),
        "dtypes": (texts, bert, {}, [None, {"input_ids": "uint16"}]),
        "casts": (texts, bert, {}, [None, {"input_ids": None}]),
        "compact": (image_dataset(1), small_detr(), {}, [False, True]),
    }
    parameters = inspect.signature(map_with_processor).parameters.values()
    assert {*cases, *WITHOUT_EFFECT} == {each.name for each in parameters if each.kind == each.KEYWORD_ONLY}
    for option, (source, processor, always, values) in cases.items():
        always = {"inputs": "text", **always} if source is texts and "function" not in (option, *always) else always
        folders = {folder(source, processor, {**always, option: value}) for value in values}
        assert len(folders) == len(values), option


def test_a_source_with_a_stale_fingerprint(bert, text_dataset):
    one, two = (text_dataset().map(lambda _, word=word: {"text": word}, new_fingerprint="same") for word in "ab")
    assert map_with_processor(one, bert)[0]["input_ids"][1] != map_with_processor(two, bert)[0]["input_ids"][1]


@pytest.fixture
def folder_now(bert, text_dataset):
    """The folder of one call, with the versions read afresh."""

    def find():
        key.library_versions.cache_clear()
        return folder_of(map_with_processor(text_dataset(), bert))

    yield find
    key.library_versions.cache_clear()


@pytest.mark.parametrize("library", ["transformers", "tokenizers", "datasets", "torch", "numpy", "pillow"])
def test_library_versions(folder_now, monkeypatch, library):
    before, version = folder_now(), metadata.version
    monkeypatch.setattr(metadata, "version", lambda name: "99" if name == library else version(name))
    assert folder_now() != before


@pytest.mark.parametrize("module", ["api.py", "modalities/image.py"])
def test_an_edit_to_our_own_code(folder_now, monkeypatch, tmp_path, module):
    before = folder_now()
    package = shutil.copytree(Path(procfeatures.__file__).parent, tmp_path / "procfeatures")
    monkeypatch.setattr(procfeatures, "__file__", str(package / "__init__.py"))
    with open(package / module, "a") as file:
        file.write("\n# a comment\n")
    assert folder_now() == before
    with open(package / module, "a") as file:
        file.write("EDITED = True\n")
    assert folder_now() != before


@pytest.mark.parametrize(
    "code",
    [
        "def function(b, p): return {'x': [VALUE]}",
        "X = VALUE\ndef function(b, p): return {'x': [X]}",
        "def function(b, p, x=VALUE): return {'x': [x]}",
        "import inner\ndef function(b, p): return {'x': [inner.value()]}",
        "from inner import value\ndef function(b, p): return {'x': [value()]}",
        "def function(b, p):\n from inner import value\n return {'x': [value()]}",
        "import inner\ndef function(b, p): return {'x': [getattr(inner, 'value')()]}",
        "import torch\n@torch.no_grad()\ndef function(b, p): return {'x': [VALUE]}",
        "import functools\n@functools.cache\ndef f(): return VALUE\ndef function(b, p): return {'x': [f()]}",
        "import dataclasses\n@dataclasses.dataclass\nclass F:\n y: int = 0\n"
        " def __call__(self, b, p): return {'x': [self.x]}\n @property\n def x(self): return VALUE\nfunction = F()",
    ],
)
def test_an_edit_to_an_imported_function(bert, code, tmp_path, monkeypatch, script, text_dataset):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    folders = []
    for value in (1, 2, 2):
        script(tmp_path, code.replace("VALUE", str(value)), "outer.py")
        script(tmp_path, f"def value(): return {value}", "inner.py")
        importlib.invalidate_caches()
        try:
            function = importlib.import_module("outer").function
            processed = map_with_processor(text_dataset(1), bert, function=function)
        finally:
            sys.modules.pop("outer", None), sys.modules.pop("inner", None)
        assert processed[0]["x"] == value
        folders.append(folder_of(processed))
    assert folders[1] == folders[2]


def test_values_that_a_function_captures_are_told_apart(text_dataset):
    def closure(value):
        return lambda: value

    point = namedtuple("point", "x")
    values = [
        1,
        1.0,
        True,
        "1",
        b"1",
        [1],
        (1,),
        {1},
        {1: 2},
        [[1], 2],
        [[1, 2]],
        np.ones(2),
        np.ones(2, "f4"),
        point(1),
    ]
    values += [torch.no_grad()(functools.partial(max, n)) for n in (1, 2)]
    values += [re.compile("a"), re.compile("b"), functools.partial(max, 1), functools.partial(max, 2), text_dataset(2)]
    assert len({digest(closure(value)) for value in values}) == len(values)


@pytest.mark.parametrize("form", ["strings", "feature", "function"])
def test_files_behind_a_path_column(vit, form, tmp_path, assert_same, make_image):
    path = tmp_path / "a.png"
    source = Dataset.from_dict({"file": [str(path)]})
    source = source.cast_column("file", Image()) if form == "feature" else source
    function = (
        (lambda batch, p: p([PIL.Image.open(file) for file in batch["file"]], return_tensors="pt"))
        if form == "function"
        else None
    )
    for seed in (0, 1):
        make_image(9, 9, seed).save(path, compress_level=0)
        os.utime(path, ns=(0, 0))
        expected = vit(make_image(9, 9, seed), return_tensors="pt").pixel_values[0]
        assert_same(map_with_processor(source, vit, function=function)[0]["pixel_values"], expected)


def test_what_cannot_be_hashed_is_not_cached(bert, caplog, cache, text_dataset):
    lock = threading.Lock()

    def function(batch, tokenizer):
        with lock:
            return tokenizer(batch["text"])

    with caplog.at_level(logging.WARNING, "procfeatures"):
        first, second = (map_with_processor(text_dataset(), bert, function=function) for _ in range(2))
    assert "not cached" in caplog.text
    assert (folder_of(first) != folder_of(second), cache.exists()) == (True, False)


def test_caching_can_be_switched_off(bert, cache, text_dataset):
    datasets.disable_caching()
    try:
        assert len(map_with_processor(text_dataset(), bert)) == 40
    finally:
        datasets.enable_caching()
    assert not cache.exists()


def test_processing_again_also_renews_the_maps_that_follow(bert, tmp_path, text_dataset):
    def function(batch, _):
        return {"x": [int((tmp_path / "setting").read_text())]}

    for value in (1, 2):
        (tmp_path / "setting").write_text(str(value))
        processed = map_with_processor(text_dataset(1), bert, function=function, load_from_cache_file=False)
        assert processed.map(lambda row: {"y": row["x"]})[0]["y"] == value


def test_nothing_is_written_beside_the_source_and_deleting_the_folder_frees_it(
    bert, tmp_path, assert_same, text_dataset
):
    text_dataset().save_to_disk(tmp_path / "source")
    before, source = sorted(os.listdir(tmp_path / "source")), datasets.load_from_disk(tmp_path / "source")
    processed = map_with_processor(source, bert, cache_dir=tmp_path / "elsewhere")
    assert sorted(os.listdir(tmp_path / "source")) == before
    assert processed.cleanup_cache_files() == 0
    shutil.rmtree(tmp_path / "elsewhere" / "procfeatures")
    assert_same(map_with_processor(source, bert, cache_dir=tmp_path / "elsewhere")[:], processed[:])
    with pytest.raises(ProcFeaturesError, match="cache_dir that is writable"):
        map_with_processor(source, bert, cache_dir=tmp_path / "source" / "state.json")


@pytest.mark.parametrize("folder", [str, Path])
def test_files_under_a_folder_that_the_function_captures(bert, folder, tmp_path):
    root = folder(tmp_path)

    def function(batch, _):
        return {"x": [int(Path(root, name).read_text()) for name in batch["file_name"]]}

    for value in (1, 2):
        (tmp_path / "a.txt").write_text(str(value))
        assert map_with_processor(Dataset.from_dict({"file_name": ["a.txt"]}), bert, function=function)[0]["x"] == value


def test_a_library_outside_site_packages_is_hashed_by_its_files(tmp_path, monkeypatch, script):
    script(tmp_path, "import threading\nLOCK = threading.Lock()\ndef helper(): return LOCK", "vendored.py")
    (tmp_path / "vendored-1.dist-info").mkdir()
    (tmp_path / "vendored-1.dist-info/RECORD").write_text("vendored.py,,\n")
    monkeypatch.syspath_prepend(tmp_path)
    helper = importlib.import_module("vendored").helper
    before = digest(helper)
    script(tmp_path, "def helper(): return 1", "vendored.py")
    assert digest(helper) != before


def test_a_package_without_a_version_is_hashed_by_all_its_files(tmp_path, monkeypatch, script):
    package = tmp_path / "site-packages" / "tidy"
    package.mkdir(parents=True)
    script(package, "from tidy import rules\ndef clean(): return rules.VALUE", "__init__.py")
    monkeypatch.syspath_prepend(package.parent)
    digests = set()
    for value in (1, 2):
        script(package, f"VALUE = {value}", "rules.py")
        _release.cache_clear()  # as in a new process
        digests.add(digest(importlib.import_module("tidy").clean))
    assert len(digests) == 2


def test_shared_sublists_are_visited_once():
    def doubled(value):
        for _ in range(100):
            value = [value, value]
        return value

    assert digest(doubled(1)) == digest(doubled(1)) != digest(doubled(2))


def test_what_a_function_holds_is_walked_once_in_a_call(bert, text_dataset):
    class Held:
        def __reduce__(self):
            walks.append(1)
            return str, ()

    walks, held = [], Held()
    splits = datasets.DatasetDict(train=text_dataset(3), test=text_dataset(2))
    map_with_processor(splits, bert, function=lambda batch, p: held and p(batch["text"]))
    assert walks == [1]
