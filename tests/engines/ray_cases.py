"""engine="ray" on a real two-node cluster. test_ray.py runs this file where only loopback can be reached."""

import os
import signal
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import ray
import tokenizers
import transformers
from datasets import Dataset, load_from_disk
from ray.cluster_utils import Cluster

from procfeatures import ProcFeaturesError, map_with_processor

assert os.environ["RAY_USAGE_STATS_ENABLED"] == "0", "Run these through test_ray.py."


@pytest.fixture(scope="module")
def cluster():
    memory = {"object_store_memory": 100_000_000}
    cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 1, "include_dashboard": False, **memory})
    cluster.second = cluster.add_node(num_cpus=1, **memory)
    ray.init(address=cluster.address)
    yield cluster
    ray.shutdown()
    cluster.shutdown()


@pytest.fixture
def processor():
    return transformers.ViTImageProcessor(do_resize=False)


def numbers(count=60):
    return Dataset.from_dict({"row": range(count)})


def logging_function(folder, pause=0.0, bad=None, kill=None):
    """Leaves a line with the row and the node for each row that a Ray worker processes."""
    log, driver = str(folder / "log"), os.getpid()

    def function(batch, _):
        (row,) = batch["row"]
        if os.getpid() != driver:
            with open(log, "a") as file:
                file.write(f"{row} {ray.get_runtime_context().get_node_id()}\n")
            time.sleep(pause)
        if row == bad:
            raise ValueError("bad")
        if row == kill and os.getpid() != driver and not os.path.exists(log + ".killed"):
            Path(log + ".killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return {"x": [np.full((2, 2), row)]}

    return function


def logged(folder):
    return [line.split() for line in (folder / "log").read_text().splitlines()] if (folder / "log").exists() else []


def assert_complete(processed, count=60, without=None):
    assert processed[:]["x"][:, 0, 0].tolist() == [row for row in range(count) if row != without]


@pytest.mark.filterwarnings("ignore:Skipped")
@pytest.mark.parametrize("compact", [False, True])
def test_the_result_and_the_cache_entry_are_those_of_a_local_run(
    cluster, processor, tmp_path, compact, assert_same, image_dataset
):
    sizes = [(12, 8) if row == 41 else (8, 12) for row in range(100)]
    source = image_dataset(sizes).add_item({"image": None, "label": 0}).shuffle(seed=0)
    source.save_to_disk(tmp_path / "source")
    source, options = load_from_disk(tmp_path / "source"), {"on_error": "skip", "compact": compact}
    local = map_with_processor(source, processor, cache_dir=tmp_path / "local", **options)
    spread = map_with_processor(source, processor, cache_dir=tmp_path / "shared", engine="ray", **options)
    assert (spread.features, spread.skipped) == (local.features, local.skipped)
    assert_same(list(spread), list(local))
    assert (
        map_with_processor(source, processor, cache_dir=tmp_path / "shared", **options).cache_files
        == spread.cache_files
    )


def test_workers_get_every_digit_of_a_tokenizers_scores(cluster):
    scores = np.random.default_rng(0).uniform(-14, -2, 200).astype(np.float32).tolist()
    model = tokenizers.models.Unigram([(str(number), score) for number, score in enumerate(scores)], 0, False)
    own = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(model))
    own.backend_tokenizer.model = model  # transformers has made a copy, whose scores are rounded.

    def function(batch, given):
        return {"given": [given.backend_tokenizer.to_str()], "held": [own.backend_tokenizer.to_str()]}

    processed = map_with_processor(numbers(4), own, function=function, batch_size=1, engine="ray")
    assert {*processed["given"], *processed["held"]} == {own.backend_tokenizer.to_str()}


def test_a_killed_worker_is_retried(cluster, processor, tmp_path):
    function = logging_function(tmp_path, pause=0.05, kill=23)
    assert_complete(map_with_processor(numbers(), processor, function=function, engine="ray"))
    assert [row for row, _ in logged(tmp_path)].count("23") == 2
    assert len({node for _, node in logged(tmp_path)}) == 2


def test_a_bad_row_is_not_retried_and_the_job_resumes_on_the_other_engine(cluster, processor, tmp_path, cache):
    function = logging_function(tmp_path, bad=41)
    with pytest.raises(ProcFeaturesError, match=r"^Row 41, the function failed: ValueError: bad"):
        map_with_processor(numbers(100), processor, function=function, engine="ray")
    assert [row for row, _ in logged(tmp_path)].count("41") == 1
    finished = {str(path) for path in cache.rglob("rows-*.arrow")}
    with pytest.warns(match="Skipped 1 of 100"):
        processed = map_with_processor(numbers(100), processor, function=function, on_error="skip")
    assert_complete(processed, 100, without=41)
    assert set() < finished < {file["filename"] for file in processed.cache_files}


def test_a_local_job_resumes_on_ray(cluster, processor, tmp_path):
    function = logging_function(tmp_path, bad=41)
    with pytest.raises(ProcFeaturesError, match="Row 41"):
        map_with_processor(numbers(100), processor, function=function)
    with pytest.warns(match="Skipped 1 of 100"):
        processed = map_with_processor(numbers(100), processor, function=function, engine="ray", on_error="skip")
    assert_complete(processed, 100, without=41)
    work = logged(tmp_path)[4:]  # A worker tries the probe's rows first.
    assert sorted(int(row) for row, _ in work) == list(range(41, 100))


def test_storage_that_workers_cannot_see(cluster, processor, tmp_path, monkeypatch, image_dataset):
    monkeypatch.chdir(tmp_path)  # The workers' working directory is another.
    image_dataset(1)[0]["image"].save("a.png")
    with pytest.raises(ProcFeaturesError, match=r"cannot see a\.png\. The source"):
        map_with_processor(Dataset.from_dict({"image": ["a.png"]}), processor, engine="ray", on_error="skip")
    with pytest.raises(ProcFeaturesError, match=r"cannot see or write.*cache_dir"):
        map_with_processor(image_dataset(1), processor, engine="ray", cache_dir="/proc/self/cwd/private")


@pytest.mark.filterwarnings("ignore:Skipped")
def test_a_row_that_always_kills_its_worker_is_skipped_on_request(cluster, processor, monkeypatch):
    driver = os.getpid()

    def function(batch, _):
        if batch["row"] == [22] and os.getpid() != driver:
            os.kill(os.getpid(), signal.SIGKILL)
        return {"x": batch["row"]}

    monkeypatch.setattr("procfeatures.engines.ray._RETRIES", 0)
    processed = map_with_processor(numbers(24), processor, function=function, engine="ray", on_error="skip")
    assert ([row for row, _ in processed.skipped], len(processed)) == ([22], 23)


def test_lack_of_memory_is_tried_a_few_times_and_never_skipped(cluster, processor, monkeypatch):
    get, kills = ray.get, []

    def get_or_kill(reference, **options):
        if isinstance(reference, ray.ObjectRef) and get(reference) is None:
            kills.append(reference)
            raise ray.exceptions.OutOfMemoryError("as Ray's memory monitor reports it")
        return get(reference, **options)

    monkeypatch.setattr(ray, "get", get_or_kill)
    with pytest.raises(ProcFeaturesError, match="Ray stopped rows 0 to 0 for lack of memory"):
        map_with_processor(numbers(1), processor, function=lambda b, _: {"x": b["row"]}, engine="ray", on_error="skip")
    assert len(kills) == 1 + 6  # the trial of the probe's rows, and then the work


def test_a_node_that_was_not_there_at_the_start_is_checked_too(
    cluster, processor, tmp_path, monkeypatch, image_dataset
):
    monkeypatch.chdir(tmp_path)
    image_dataset(1)[0]["image"].save("a.png")
    monkeypatch.setattr(ray, "nodes", list)
    with pytest.raises(ProcFeaturesError, match=r"cannot see a\.png"):
        map_with_processor(Dataset.from_dict({"image": ["a.png"]}), processor, engine="ray", on_error="skip")


def test_a_lost_node_is_retried(cluster, processor, tmp_path):
    def remove_the_second_node_while_it_works():
        deadline = time.monotonic() + 120
        while cluster.second.node_id not in [node for _, node in logged(tmp_path)] and time.monotonic() < deadline:
            time.sleep(0.01)
        cluster.remove_node(cluster.second, allow_graceful=False)

    remover = threading.Thread(target=remove_the_second_node_while_it_works)
    remover.start()
    function = logging_function(tmp_path, pause=0.2)
    assert_complete(map_with_processor(numbers(), processor, function=function, engine="ray"))
    remover.join()
    assert len(logged(tmp_path)) > 60
