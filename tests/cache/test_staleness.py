"""A cached result is the one that a fresh run would give, and never changes afterwards."""

import functools
import itertools
import os
import pickle
import random
import sqlite3
import time
import types
import urllib.error
import uuid
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pytest
import torch
import transformers
from datasets import Dataset, DatasetDict, load_from_disk

from procfeatures import ProcFeaturesError, map_with_processor
from procfeatures.cache import source_hash
from procfeatures.compat.global_state import keep_random_state
from procfeatures.hashing.objects import digest

pytestmark = pytest.mark.slow

ANY = transformers.ViTImageProcessor(do_resize=False)


def numbers(count=100):
    return Dataset.from_dict({"row": range(count)})


def column(function, source=None, **options):
    return map_with_processor(numbers() if source is None else source, ANY, function=function, **options)[:][
        "x"
    ].tolist()


@pytest.mark.parametrize("num_proc", [None, 2])
@pytest.mark.parametrize("noted", [False, True])
def test_a_source_is_known_by_the_rows_that_are_mapped(tmp_path, monkeypatch, cache, noted, num_proc):
    monkeypatch.setattr(source_hash, "_WORTH_A_NOTE", 0 if noted else 10**9)
    numbers().save_to_disk(tmp_path / "source")

    def drawn():
        return load_from_disk(tmp_path / "source").map(lambda _: {"row": random.random()}, load_from_cache_file=False)

    first, second = drawn(), drawn()
    assert first.cache_files == second.cache_files
    assert (source_hash.reopens_alike(first), source_hash.reopens_alike(second)) == (False, True)
    for source in (second, first, second):
        assert column(lambda batch, _: {"x": batch["row"]}, source, num_proc=num_proc) == source["row"][:]
    assert len(list(cache.glob("procfeatures/hashes/*"))) == noted


@pytest.mark.parametrize("reuse", [True, False])
def test_an_earlier_result_keeps_its_values_in_a_new_process(tmp_path, reuse, assert_same, make_image):
    source, results = Dataset.from_dict({"image": [str(tmp_path / "a.png")]}), []
    for seed in (0, 1):
        make_image(9, 9, seed).save(tmp_path / "a.png")
        results.append(map_with_processor(source, ANY, load_from_cache_file=reuse))
    for seed, result in enumerate(results):
        expected = ANY(make_image(9, 9, seed), return_tensors="pt").pixel_values[0]
        assert_same(pickle.loads(pickle.dumps(result))[0]["pixel_values"], expected)


def test_threads_that_share_a_tokenizer(bert):
    source = Dataset.from_dict({"text": ["word " * 40] * 3000})

    def lengths(most):
        options = {"processor_kwargs": {"truncation": True, "max_length": most}, "batch_size": 10}
        return set(map(len, map_with_processor(source, bert, **options).with_format(None)["input_ids"][:]))

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(lengths, (8, 16))) == [{8}, {16}]


def test_a_function_changes_only_a_copy_of_the_processor(bert, text_dataset):
    def function(batch, tokenizer):
        tokenizer.padding_side = "left"
        return tokenizer(batch["text"])

    map_with_processor(text_dataset(), bert, function=function)
    assert bert.padding_side == "right"


def test_what_no_hash_sees_is_found_by_processing_a_few_rows_again(monkeypatch, tmp_path):
    def function(batch, _):
        return {"x": [row * len(os.listdir(tmp_path / "folder")) for row in batch["row"]]}

    (tmp_path / "folder").mkdir()
    for factor in (1, 2, 3):
        (tmp_path / "folder" / str(factor)).touch()
        for batch_size in (1, 30):
            assert column(function, batch_size=batch_size) == [row * factor for row in range(100)]
    (tmp_path / "folder" / "4").touch()
    assert column(function, numbers(101)) == [row * 4 for row in range(101)]  # and not from an earlier result


def test_outputs_that_differ_each_time_are_kept():
    def function(batch, _):
        return {"x": [uuid.uuid4().int % 2**60 for _ in batch["row"]]}

    assert column(function) == column(function)


def for_one_row(value):
    """Row 41 is neither probed nor processed again."""
    return lambda batch, _: {"x": [value() if batch["row"] == [41] else 0]}


def test_an_environment_variable(monkeypatch):
    for value in (1, 2):
        monkeypatch.setenv("SCALE", str(value))
        assert column(for_one_row(lambda: int(os.environ["SCALE"])))[41] == value
        assert column(for_one_row(lambda name="SCALE": int(os.getenv(name))))[41] == value


@pytest.mark.parametrize("way", ["partial", "default", "getattr"])
def test_a_module_of_settings(way):
    config = types.ModuleType("config")
    read = {
        "partial": functools.partial(lambda module: module.SCALE, config),
        "default": lambda module=config: module.SCALE,
        "getattr": lambda: getattr(config, "scale".upper()),
    }[way]
    for config.SCALE in (1, 2):
        assert column(for_one_row(read))[41] == config.SCALE


@pytest.mark.parametrize("is_remembered", [False, True])
def test_a_lookup_file(tmp_path, is_remembered):
    path = tmp_path / "lookup"

    @functools.lru_cache(int(is_remembered))
    def lookup():
        return int(path.read_text())

    def function(batch, _):
        return {"x": [lookup() * (batch["row"] == [41])]}

    for value in (1, 2):
        path.write_text(str(value))
        lookup.cache_clear()  # as in a new process
        assert column(function)[41] == value


def test_a_file_that_is_only_written_is_no_input(tmp_path):
    def function(batch, _):
        with open(tmp_path / "log", "a") as log:
            log.write("x")
        return {"x": batch["row"]}

    first, second = (map_with_processor(numbers(), ANY, function=function) for _ in range(2))
    assert first.cache_files == second.cache_files


def test_a_rare_path_that_is_opened_out_of_sight(tmp_path):
    names = [str(tmp_path / "a.bin") if row == 41 else "" for row in range(300)]

    def function(batch, _):
        return {"x": [len(pa.OSFile(name).read()) if name else 0 for name in batch["name"]]}

    for size in (1, 2):
        (tmp_path / "a.bin").write_bytes(bytes(size))
        assert column(function, Dataset.from_dict({"name": names}), batch_size=10)[41] == size


def test_an_image_in_an_image_url_block(smolvlm, tmp_path, make_image, same):
    smolvlm.image_processor.do_image_splitting = False
    content = [{"type": "image_url", "image_url": {"url": str(tmp_path / "a.png")}}]
    source, found = Dataset.from_dict({"messages": [[{"role": "user", "content": content}]]}), []
    for seed in (0, 1):
        make_image(9, 9, seed).save(tmp_path / "a.png")
        found.append(map_with_processor(source, smolvlm))
    assert not same(found[0][0], found[1][0])


@pytest.mark.parametrize("num_proc", [None, 2])
def test_autocast(num_proc):
    function = for_one_row(lambda: (torch.full((1, 1), 1.001) @ torch.ones(1, 1)).item())
    assert column(function, num_proc=num_proc)[41] == pytest.approx(1.001)
    with torch.autocast("cpu", torch.bfloat16):
        assert column(function, num_proc=num_proc)[41] == 1


def busy_server():
    return urllib.error.HTTPError("http://host/a", 503, "busy", {}, None)


def wrapped():
    try:
        raise TimeoutError
    except TimeoutError:
        raise RuntimeError("the fetch failed")  # noqa: B904


def unreachable():
    error = FileNotFoundError("http://host/a")
    error.__cause__ = ConnectionResetError()
    return error


@pytest.mark.parametrize("fault", [TimeoutError, ConnectionResetError, MemoryError, busy_server, unreachable, wrapped])
def test_a_fault_that_may_pass_is_tried_again_and_never_skipped(fault, monkeypatch, tmp_path):
    def value():
        if (tmp_path / "down").exists():
            raise fault()
        return 1

    (tmp_path / "down").touch()
    monkeypatch.setattr(time, "sleep", lambda _: None)
    with pytest.raises(ProcFeaturesError, match=r"Row 41: .* in 4 tries"):
        column(for_one_row(value), on_error="skip")
    monkeypatch.setattr(time, "sleep", lambda _: (tmp_path / "down").unlink())
    assert column(for_one_row(value), on_error="skip")[41] == 1


@pytest.mark.parametrize("on_error", ["skip", "raise"])
def test_rows_that_were_skipped_get_another_try(tmp_path, on_error):
    function = for_one_row(lambda: 1 // (tmp_path / "fixed").exists())
    with pytest.warns(UserWarning, match="Skipped 1"):
        assert len(column(function, on_error="skip")) == 99
    (tmp_path / "fixed").touch()
    assert column(function, on_error=on_error)[41] == 1


def removing_duplicates():
    seen, generator = set(), np.random.default_rng(0)

    def function(batch, _):
        new = [row for row in batch["row"] if row not in seen]
        seen.update(new)
        return {"x": [row + generator.random() for row in new]}

    return function


def counting(numbers):
    return lambda batch, _: {"x": [next(numbers) for _ in batch["row"]]}


@pytest.mark.parametrize(
    "make", [removing_duplicates, lambda: counting(n for n in range(10**9)), lambda: counting(itertools.count())]
)
def test_a_function_that_remembers_is_refused_every_time(make):
    function = make()
    for _ in range(2):
        with pytest.raises(ProcFeaturesError, match="remembers earlier batches"):
            column(function, batch_size=10)


def test_stored_draws_follow_the_seed_and_differ_between_splits():
    def draws(seed, **options):
        transformers.set_seed(seed)
        splits = DatasetDict(train=numbers(5), test=numbers(5))
        processed = map_with_processor(splits, ANY, function=lambda b, _: {"x": [random.random()]}, **options)
        return [draw for split in processed.values() for draw in split[:]["x"].tolist()]

    assert len({*draws(1), *draws(2)}) == 20
    assert draws(1) == draws(1, load_from_cache_file=False)


@pytest.mark.parametrize("make", [np.random.default_rng, random.Random, np.random.RandomState])
def test_a_functions_own_generator_repeats_in_no_worker(make):
    generator = make(0)
    before = digest(generator)

    def function(batch, _):
        return {"x": [generator.random() for _ in batch["row"]]}

    drawn = column(function, batch_size=5, num_proc=2)
    assert len(set(drawn)) == 100 and digest(generator) == before
    assert column(function, batch_size=5, load_from_cache_file=False) == drawn


def test_bpe_dropout_counts_as_random(gpt2, caplog, text_dataset):
    gpt2.backend_tokenizer.model.dropout = 0.3
    first, second = (map_with_processor(text_dataset(), gpt2) for _ in range(2))
    assert "The outputs are random" in caplog.text and first.cache_files == second.cache_files


@pytest.mark.parametrize("is_finished", [True, False])
def test_a_damaged_shard_is_made_again(cache, tmp_path, is_finished):
    def function(batch, _):
        if batch["row"] == [41] and not (tmp_path / "ready").exists():
            raise KeyboardInterrupt
        return {"x": [np.full(1000, batch["row"][0])]}

    if not is_finished:
        with pytest.raises(KeyboardInterrupt):
            column(function)
    (tmp_path / "ready").touch()
    if is_finished:
        column(function)
    with open(next(cache.rglob("rows-*")), "r+b") as file:
        file.seek(60_000)
        file.write(bytes(4096))
    assert column(function) == [[row] * 1000 for row in range(100)]


def test_a_stream_has_no_mapping_to_rows_that_it_cannot_know(bert, assert_same, text_dataset):
    source = text_dataset(6).add_column("id", range(6))
    options = {"processor_kwargs": {"truncation": True, "max_length": 8, "return_overflowing_tokens": True}}
    streamed = list(map_with_processor(source.to_iterable_dataset(), bert, **options))
    stored = map_with_processor(source, bert, **options)
    assert_same(streamed, list(stored.remove_columns("overflow_to_sample_mapping")))


def test_two_files_that_change_places(tmp_path, assert_same, make_image):
    paths = [str(tmp_path / f"{row}.png") for row in range(40)]
    for order in (range(40), [*range(5), 6, 5, *range(7, 40)]):
        for path, seed in zip(paths, order, strict=True):
            make_image(9, 9, seed).save(path)
        found = map_with_processor(Dataset.from_dict({"image": paths}), ANY)[:]["pixel_values"]
        assert_same(found, ANY([make_image(9, 9, seed) for seed in order], return_tensors="pt").pixel_values)


@pytest.mark.parametrize("count", [100, 101])
def test_a_hidden_change_to_later_rows_is_not_undone_by_copying(tmp_path, count):
    def function(batch, _):
        return {"x": [batch["row"][0] >= 10 and (tmp_path / "switch").exists()]}

    column(function, numbers(99)), column(function, numbers(100))
    (tmp_path / "switch").touch()
    assert column(function, numbers(count)) == [row >= 10 for row in range(count)]


@pytest.mark.parametrize("way", ["arrow", "sqlite"])
def test_a_lookup_file_that_python_does_not_open(tmp_path, way):
    path = str(tmp_path / "lookup.db")

    def lookup():
        if way == "arrow":
            return len(pa.OSFile(path).read()) // 4096
        return sqlite3.connect(f"file:{path[:-1]}b?mode=ro", uri=True).execute("pragma page_count").fetchone()[0]

    for pages in (2, 3):
        sqlite3.connect(path).execute(f"create table t{pages} (a)").connection.commit()
        assert column(for_one_row(lookup))[41] == pages


def test_outputs_named_after_a_row_are_no_inputs(tmp_path):
    def function(batch, _):
        (tmp_path / batch["name"][0]).write_text(str(time.time()))
        return {"x": [1]}

    source = Dataset.from_dict({"name": [f"{row}.txt" for row in range(50)]})
    first, second = (map_with_processor(source, ANY, function=function) for _ in range(2))
    assert first.cache_files == second.cache_files


def test_a_rare_draw_follows_the_seed():
    drawn = []
    for seed in (1, 2, 1):
        transformers.set_seed(seed)
        drawn.append(column(for_one_row(lambda: random.random()))[41])
    assert drawn[0] == drawn[2] != drawn[1]


def test_a_count_that_is_kept_on_the_processor():
    def function(batch, processor):
        processor.seen = getattr(processor, "seen", 0) + 1
        return {"x": [processor.seen]}

    with pytest.raises(ProcFeaturesError, match="remembers earlier batches"):
        column(function)


def test_overlapping_calls_leave_the_random_state():
    transformers.set_seed(5)
    before = torch.get_rng_state()
    first, second = keep_random_state(), keep_random_state()
    first.__enter__(), torch.manual_seed(1), second.__enter__()
    first.__exit__(None, None, None), second.__exit__(None, None, None)
    assert torch.equal(torch.get_rng_state(), before)
