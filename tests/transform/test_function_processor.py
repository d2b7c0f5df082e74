"""The processor that a user's function gets."""

import copy
import inspect
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import transformers
from datasets import Dataset
from datasets.fingerprint import Hasher

from procfeatures import ProcFeaturesError, map_with_processor
from procfeatures.hashing.objects import digest
from procfeatures.transform.user_code import UserCode


@pytest.fixture(params=["vit", "extractor", "whisper"])
def case(request, image_dataset, speech_dataset):
    """A processor, a source for it, and a function."""
    if request.param == "vit":
        return request.getfixturevalue("vit"), image_dataset(4), lambda b, p: p(b["image"], return_tensors="pt")
    source = speech_dataset([0.2] * 4)
    if request.param == "whisper":
        whisper = request.getfixturevalue("whisper")
        return whisper, source, lambda b, p: p(audio=b["audio"], sampling_rate=16000, return_tensors="pt")
    extractor = transformers.Wav2Vec2FeatureExtractor()
    return extractor, source, lambda b, p: p(b["audio"], sampling_rate=16000, return_tensors="pt")


def part_of(processor):
    return getattr(processor, "feature_extractor", processor)


def test_it_behaves_as_its_class_does_and_leaves_that_alone(case, tmp_path):
    processor, source, call = case
    cls = type(part_of(processor))
    before = vars(cls).get("__call__")
    seen = []

    def function(batch, handed):
        seen.append((handed, vars(cls).get("__call__")))
        return call(batch, handed)

    map_with_processor(source, processor, function=function, lazy=True)[0]
    handed, meanwhile = seen[-1]
    assert meanwhile is before
    assert isinstance(handed, type(processor))
    assert part_of(handed).__class__ is cls
    assert repr(part_of(handed)) == repr(part_of(processor))
    assert inspect.signature(handed.__call__) == inspect.signature(processor.__call__)
    assert handed in {handed}
    assert type(part_of(pickle.loads(pickle.dumps(handed)))) is cls
    assert digest(copy.copy(handed)) == digest(handed)
    assert Hasher.hash(part_of(handed)) == Hasher.hash(part_of(copy.deepcopy(processor)))
    saved = []
    for each, folder in ((handed, tmp_path / "handed"), (processor, tmp_path / "own")):
        each.save_pretrained(folder)
        saved.append({path.name: path.read_bytes() for path in folder.iterdir()})
    assert saved[0] == saved[1]


def test_four_threads_are_inside_the_function_at_once(case, assert_same):
    processor, source, call = case
    barriers = []

    def function(batch, handed):
        for barrier in barriers:
            barrier.wait(timeout=10)
        return call(batch, handed)

    lazy = map_with_processor(source, processor, function=function, lazy=True)
    expected = list(lazy)
    barriers.append(threading.Barrier(4))
    with ThreadPoolExecutor(4) as pool:
        assert_same(list(pool.map(lazy.__getitem__, range(4))), expected)


@pytest.mark.parametrize("way", ["given", "copied", "held", "pickled dataset", "stream"])
def test_a_long_clip_is_not_cut_in_silence(way, speech_dataset):
    extractor = transformers.WhisperFeatureExtractor(chunk_length=1)

    def function(batch, given):
        chosen = {"copied": copy.deepcopy(given), "held": extractor}.get(way, given)
        return chosen(batch["audio"], sampling_rate=16000, return_tensors="pt")

    def read(source):
        if way == "stream":
            return list(map_with_processor(source.to_iterable_dataset(), extractor, function=function))
        lazy = map_with_processor(source, extractor, function=function, lazy=True)
        return list(pickle.loads(pickle.dumps(lazy)) if way == "pickled dataset" else lazy)

    with pytest.raises(ProcFeaturesError, match=r"Row 41.*2\.00 s long.*would cut it"):
        read(speech_dataset([0.05] * 41 + [2] + [0.05] * 58))


def test_a_function_that_only_measures_long_clips_is_not_refused(speech_dataset):
    extractor = transformers.WhisperFeatureExtractor(chunk_length=1)
    measured = map_with_processor(speech_dataset([2]), extractor, function=lambda b, _: {"n": [len(b["audio"][0])]})
    assert measured[0]["n"] == 32000


def test_a_lazy_read_does_not_share_a_tensor_that_the_function_reuses(vit, image_dataset):
    buffer = torch.zeros(1, 2)

    def function(batch, _):
        return {"x": buffer.fill_(batch["label"][0])}

    lazy = map_with_processor(image_dataset(2), vit, function=function, lazy=True)
    assert [row["x"].tolist() for row in lazy.__getitems__([0, 1])] == [[0, 0], [1, 1]]


def test_a_function_gets_few_rows_besides_those_of_the_job(bert, monkeypatch, texts):
    sizes = []
    run = UserCode.run
    monkeypatch.setattr(UserCode, "run", lambda code, *args: sizes.append(len(args[0]["text"])) or run(code, *args))
    source = Dataset.from_dict({"text": texts(2000)})
    bert.model_max_length = 5  # The tokenizer then warns, and remembers that it has.
    for expected in (2000, 0):  # a first run, and a hit
        sizes.clear()
        map_with_processor(source, bert, function=lambda batch, own: own(batch["text"]))
        assert expected < sum(sizes) < expected + 100


def test_the_features_are_those_of_whole_batches(bert, texts):
    def square(batch, _):
        return {"square": np.zeros((len(batch["text"]), 2, len(batch["text"])))}

    processed = map_with_processor(Dataset.from_dict({"text": texts(80)}), bert, function=square, batch_size=40)
    assert processed.features["square"].shape == (2, 40)
