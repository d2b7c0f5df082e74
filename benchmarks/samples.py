"""Seeded source data, made from what is installed, and the processors for it."""

import io
import sys
import sysconfig
import wave
from collections.abc import Callable, Iterator
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import texts
from datasets import Audio, ClassLabel, Dataset, Features, List, Value, load_from_disk
from datasets import Image as ImageFeature
from PIL import Image
from transformers import AutoFeatureExtractor, AutoImageProcessor, AutoTokenizer


def vit() -> Any:
    return load(AutoImageProcessor, "google/vit-base-patch16-224")


def bert() -> Any:
    return load(AutoTokenizer, "google-bert/bert-base-uncased")


def gpt2() -> Any:
    return load(AutoTokenizer, "openai-community/gpt2")


def smollm() -> Any:
    return load(AutoTokenizer, "HuggingFaceTB/SmolLM2-135M-Instruct")


def whisper() -> Any:
    return load(AutoFeatureExtractor, "openai/whisper-tiny")


def load(kind: Any, name: str, **options: Any) -> Any:
    try:
        return kind.from_pretrained(name, local_files_only=True, **options)
    except (OSError, ValueError):
        return kind.from_pretrained(name, **options)


def photos(folder: Path, rows: int) -> Dataset:
    """JPEGs of about 450x350, cropped from scikit-learn's two photos."""
    return _stored(folder, "image", ImageFeature(), _jpegs, rows)


def jpegs(rows: int) -> list[dict[str, Any]]:
    return list(islice(_jpegs(np.random.default_rng(0)), rows))


def paragraphs(folder: Path, rows: int) -> Dataset:
    """Passages of English, which repeat after about 30,000."""
    return _stored(folder, "text", Value("string"), _passages, rows)


def documents(folder: Path, rows: int) -> Dataset:
    """Texts of 2,500 characters from the source files of Python and of the installed packages. None repeats."""
    return _stored(folder, "document", Value("string"), _pieces_of_files, rows).rename_column("document", "text")


def conversations(folder: Path, rows: int) -> Dataset:
    """One to three questions and answers, each a passage."""
    return _stored(folder, "messages", List({"role": Value("string"), "content": Value("string")}), _dialogues, rows)


def clips(folder: Path, rows: int) -> Dataset:
    """Audio clips as mono WAV files of 2 to 10 seconds at 44.1 kHz: a tone in noise."""
    return _stored(folder, "audio", Audio(), _wavs, rows)


def _stored(folder: Path, column: str, feature: Any, make: Callable[[Any], Iterator[Any]], rows: int) -> Dataset:
    """A memory-mapped dataset of one column and a label. It is made once in each folder."""
    path = folder / f"{column}-{rows}"
    if not path.exists():
        features = Features({column: feature, "label": ClassLabel(names=["even", "odd"])})
        columns = {column: list(islice(make(np.random.default_rng(0)), rows)), "label": np.arange(rows) % 2}
        Dataset(pa.table(columns, features.arrow_schema), fingerprint=path.name).save_to_disk(path)
    return load_from_disk(path)


def _jpegs(random: np.random.Generator) -> Iterator[dict[str, Any]]:
    from sklearn.datasets import load_sample_images

    originals = load_sample_images().images
    while True:
        for photo in originals:
            height = random.integers(300, 401)
            width = random.integers(400, 501)
            top = random.integers(photo.shape[0] - height)
            left = random.integers(photo.shape[1] - width)
            file = io.BytesIO()
            Image.fromarray(photo[top : top + height, left : left + width]).save(file, "JPEG", quality=90)
            yield {"bytes": file.getvalue(), "path": None}


def _passages(random: np.random.Generator) -> Iterator[str]:
    return cycle(texts.english(sys.maxsize))


def _pieces_of_files(random: np.random.Generator) -> Iterator[str]:
    libraries = Path(np.__file__).parents[1], Path(sysconfig.get_path("stdlib"))
    for path in (path for folder in libraries for path in sorted(folder.rglob("*.py"))):
        text = path.read_text("utf-8", errors="replace")
        yield from (text[start : start + 2500] for start in range(0, len(text) - 2500, 2500))


def _dialogues(random: np.random.Generator) -> Iterator[list[dict[str, str]]]:
    passages = _passages(random)
    while True:
        yield [{"role": role, "content": next(passages)} for role in ("user", "assistant") * int(random.integers(1, 4))]


def _wavs(random: np.random.Generator) -> Iterator[dict[str, Any]]:
    while True:
        times = np.arange(0, random.uniform(2, 10), 1 / 44100)
        signal = 0.3 * np.sin(2 * np.pi * random.uniform(100, 2000) * times) + random.normal(0, 0.05, len(times))
        file = io.BytesIO()
        with wave.open(file, "wb") as wav:
            wav.setparams((1, 2, 44100, 0, "NONE", ""))
            wav.writeframes((signal * 32767).astype("<i2").tobytes())
        yield {"bytes": file.getvalue(), "path": None}
