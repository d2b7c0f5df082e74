import functools
import re

import datasets
import pytest
import transformers
from hypothesis import HealthCheck, settings
from support import data, oracle, programs

from procfeatures.compat.tokenizer_copies import exact_copy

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
def _load(loader, name, **options):
    processor = getattr(transformers, loader).from_pretrained(name, **options)
    if "language" in options:  # Before transformers 5, Whisper's fast tokenizer applies its language only when told to.
        processor.tokenizer.set_prefix_tokens()
    return processor


def _fixture(loader, name, **options):
    return pytest.fixture(lambda: exact_copy(_load(loader, name, **options), _load(loader, name, **options)))


bert = _fixture("AutoTokenizer", "google-bert/bert-base-uncased")
gpt2 = _fixture("AutoTokenizer", "openai-community/gpt2")
t5 = _fixture("AutoTokenizer", "google-t5/t5-small")
smollm = _fixture("AutoTokenizer", "HuggingFaceTB/SmolLM2-135M-Instruct")
vit = _fixture("AutoImageProcessor", "google/vit-base-patch16-224")
resnet = _fixture("AutoImageProcessor", "microsoft/resnet-50")
whisper = _fixture("AutoProcessor", "openai/whisper-tiny", language="en", task="transcribe")
wav2vec2 = _fixture("AutoProcessor", "facebook/wav2vec2-base-960h")
smolvlm = _fixture("AutoProcessor", "HuggingFaceTB/SmolVLM-256M-Instruct")


@pytest.fixture
def albumentations(monkeypatch):
    monkeypatch.setenv("NO_ALBUMENTATIONS_UPDATE", "1")  # Importing it would ask PyPI for a newer version.
    return pytest.importorskip("albumentations")


def _shared(value):
    return pytest.fixture(lambda: value, scope="session")


# Most of these are functions, which a test calls to make or compare what it needs.
texts = _shared(data.texts)
strange_texts = _shared(data.strange_texts)
make_image = _shared(data.make_image)
encoded = _shared(data.encoded)
clip = _shared(data.clip)
video_file = _shared(data.video_file)
text_dataset = _shared(data.text_dataset)
image_dataset = _shared(data.image_dataset)
speech_dataset = _shared(data.speech_dataset)
boxes_dataset = _shared(data.boxes_dataset)
small_detr = _shared(data.small_detr)
unprobed = _shared(data.UNPROBED)
late = _shared(data.late)
by_function = _shared(data.by_function)
pack = _shared(data.pack)
mixed = _shared(data.mixed)
read_as = _shared(data.READ_AS)
same = _shared(oracle.same)
assert_same = _shared(oracle.assert_same)
assert_rows = _shared(oracle.assert_rows)
unbatched = _shared(oracle.unbatched)
dtypes_of = _shared(oracle.dtypes_of)
examples = _shared(programs.examples)
script = _shared(programs.script)
environment = _shared(programs.environment)
run_python = _shared(programs.run_python)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """These take long to load or to copy. A test may also ask for one by a parameter."""
    for item in items:
        words = {*item.fixturenames, *re.split(r"[\[\]-]", item.name)}
        if {"whisper", "wav2vec2", "smolvlm", "resnet", "smollm", "gpt2", "t5", "roberta"} & words:
            item.add_marker(pytest.mark.slow)
