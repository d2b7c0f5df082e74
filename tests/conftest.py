import functools
import re

import datasets
import pytest
import transformers
from hypothesis import HealthCheck, settings

from procfeatures.compat.hf_processor import copy_sharing_vocabulary

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
datasets.disable_progress_bars()


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """Every test has a datasets cache of its own, in its subprocesses too."""
    folder = tmp_path / "datasets-cache"
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", folder)
    monkeypatch.setenv("HF_DATASETS_CACHE", str(folder))
    return folder


@functools.cache
def _load(loader, name):
    return getattr(transformers, loader).from_pretrained(name)


def _fixture(loader, name):
    return pytest.fixture(lambda: copy_sharing_vocabulary(_load(loader, name), _load(loader, name)))


bert = _fixture("AutoTokenizer", "google-bert/bert-base-uncased")
gpt2 = _fixture("AutoTokenizer", "openai-community/gpt2")
t5 = _fixture("AutoTokenizer", "google-t5/t5-small")
smollm = _fixture("AutoTokenizer", "HuggingFaceTB/SmolLM2-135M-Instruct")
vit = _fixture("AutoImageProcessor", "google/vit-base-patch16-224")
resnet = _fixture("AutoImageProcessor", "microsoft/resnet-50")
whisper = _fixture("AutoProcessor", "openai/whisper-tiny")
wav2vec2 = _fixture("AutoProcessor", "facebook/wav2vec2-base-960h")
smolvlm = _fixture("AutoProcessor", "HuggingFaceTB/SmolVLM-256M-Instruct")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """These take long to load or to copy. A test may also ask for one by a parameter."""
    for item in items:
        words = {*item.fixturenames, *re.split(r"[\[\]-]", item.name)}
        if {"whisper", "wav2vec2", "smolvlm", "resnet", "smollm", "gpt2", "t5", "roberta"} & words:
            item.add_marker(pytest.mark.slow)
