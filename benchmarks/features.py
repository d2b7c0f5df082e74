"""The features that the short suite times: for each, its data, its processor, our options and its plain recipe."""

import io
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import samples
import texts
import torch
import transformers
import trl
from datasets import Audio, Dataset, Image
from PIL import Image as PILImage
from torchcodec.encoders import AudioEncoder

Columns = Mapping[str, list]
#: The function that a user of datasets would write. It takes a batch and the processor.
Recipe = Callable[[Any, Any], Any]

_RATE = 16000


@dataclass(frozen=True)
class Feature:
    name: str
    source: Callable[[int], Dataset]
    processor: Callable[[], Any]
    recipe: Recipe
    #: The rows of the small input and of the large one.
    rows: tuple[int, int]
    options: Mapping[str, Any] = field(default_factory=dict)


def _tokenizer(name: str, **options: Any) -> Callable[[], Any]:
    return partial(samples.load, transformers.AutoTokenizer, name, **options)


def _dataset(columns: Callable[[int], Columns]) -> Callable[[int], Dataset]:
    return lambda rows: Dataset.from_dict(columns(rows), on_mixed_types="use_json")


def _english(rows: int) -> Columns:
    return {"text": texts.english(rows)}


def _translated(language: str) -> Callable[[int], Columns]:
    return lambda rows: {"text": texts.translated(language, rows)}


def _text(name: str, columns: Callable[[int], Columns], load: Callable, rows: int, **options: Any) -> Feature:
    def recipe(batch: Any, tokenizer: Any) -> Any:
        return tokenizer(*(batch[column] for column in batch), **options)

    return Feature(name, _dataset(columns), load, recipe, (rows // 40, rows), {"processor_kwargs": options})


def _label_completions(batch: Any, tokenizer: Any) -> dict[str, list]:
    prompts = tokenizer(batch["prompt"])["input_ids"]
    whole = tokenizer([prompt + answer + tokenizer.eos_token for prompt, answer in zip(*batch.values(), strict=True)])
    labels = [[-100] * len(own) + ids[len(own) :] for own, ids in zip(prompts, whole["input_ids"], strict=True)]
    return {**whole, "labels": labels}


def _label_words(batch: Any, tokenizer: Any) -> dict[str, list]:
    encoded = tokenizer(batch["tokens"], is_split_into_words=True)
    labels = []
    for row, tags in enumerate(batch["ner_tags"]):
        words = encoded.word_ids(row)
        pairs = zip(words, [None, *words], strict=False)
        labels.append([-100 if word is None or word == previous else tags[word] for word, previous in pairs])
    return {**encoded, "labels": labels}


def _chat_tokenizer(template: str) -> Any:
    """SmolLM2's tokenizer with one of TRL's templates, which mark the answers for `return_assistant_tokens_mask`."""
    path = Path(trl.__file__).parent / "chat_templates" / f"{template}_training.jinja"
    tokenizer = samples.smollm()
    tokenizer.chat_template = path.read_text("utf-8")
    return tokenizer


def _label_chats(batch: Any, tokenizer: Any) -> dict[str, list]:
    encoded = tokenizer.apply_chat_template(batch["messages"], return_dict=True, return_assistant_tokens_mask=True)
    rows = zip(encoded["input_ids"], encoded.pop("assistant_masks"), strict=True)
    return {**encoded, "labels": [np.where(mask, ids, -100) for ids, mask in rows]}


def _photos(rows: int) -> Dataset:
    return Dataset.from_dict({"image": samples.jpegs(rows)}).cast_column("image", Image())


def _thumbnails(rows: int) -> Dataset:
    def shrunk(jpeg: dict[str, Any], row: int) -> bytes:
        file = io.BytesIO()
        left = row // 50 % 200
        PILImage.open(io.BytesIO(jpeg["bytes"])).resize((32, 32), box=(left, 0, left + 200, 200)).save(file, "PNG")
        return file.getvalue()

    jpegs = samples.jpegs(50)
    return Dataset.from_dict({"image": [shrunk(jpegs[row % 50], row) for row in range(rows)]}).cast_column(
        "image", Image()
    )


def _process_images(batch: Any, processor: Any) -> Any:
    return processor(batch["image"], return_tensors="pt")


def _clips(format: str, rows: int) -> Dataset:
    """Clips of 2 to 5 seconds at 16 kHz: a tone in noise."""
    random = np.random.default_rng(0)
    files = []
    for _ in range(rows):
        times = np.arange(0, random.uniform(2, 5), 1 / _RATE)
        signal = 0.3 * np.sin(2 * np.pi * random.uniform(100, 2000) * times) + random.normal(0, 0.05, len(times))
        encoder = AudioEncoder(torch.tensor(signal, dtype=torch.float32)[None], sample_rate=_RATE)
        files.append(encoder.to_tensor(format).numpy().tobytes())
    return Dataset.from_dict({"audio": files}).cast_column("audio", Audio(sampling_rate=_RATE))


def _process_audio(batch: Any, extractor: Any) -> Any:
    clips = [
        clip if isinstance(clip, np.ndarray) else clip["array"] for clip in batch["audio"]
    ]  # function= gets arrays
    return extractor(clips, sampling_rate=_RATE)


def _audio(name: str, format: str, load: Callable[[], Any], rows: int) -> Feature:
    return Feature(name, partial(_clips, format), load, _process_audio, (20, rows))


_MBERT = _tokenizer("google-bert/bert-base-multilingual-cased")
_PADDED_GPT2 = _tokenizer("openai-community/gpt2", pad_token="<|endoftext|>")
_WAV2VEC2 = partial(samples.load, transformers.AutoFeatureExtractor, "facebook/wav2vec2-base-960h")
_SMALL_VIT = partial(transformers.ViTImageProcessor, size={"height": 32, "width": 32})
_WORDS = {"inputs": {"text": "tokens", "word_labels": "ner_tags"}, "processor_kwargs": {"is_split_into_words": True}}
_CHAT = {"labels": "assistant"}
_CUT = {"truncation": True, "max_length": 128}

FEATURES = (
    _text("BERT, English", _english, samples.bert, 24_000),
    _text("T5, English", _english, _tokenizer("google-t5/t5-small"), 24_000),
    _text("XLM-R, English", _english, _tokenizer("FacebookAI/xlm-roberta-base"), 24_000),
    _text("mBERT, Russian", _translated("ru"), _MBERT, 4800),
    _text("mBERT, Chinese", _translated("zh_CN"), _MBERT, 1600),
    _text("GPT-2, English", _english, samples.gpt2, 24_000),
    _text("GPT-2, Russian", _translated("ru"), samples.gpt2, 4800),
    _text(
        "GPT-2, padded to 256", _english, _PADDED_GPT2, 24_000, truncation=True, max_length=256, padding="max_length"
    ),
    _text("RoBERTa, pairs", texts.pairs, _tokenizer("FacebookAI/roberta-base"), 15_000, truncation=True),
    _text("BERT, long texts cut to 128", texts.long_texts, samples.bert, 3000, **_CUT),
    Feature("BERT, labels for words", _dataset(texts.tagged_words), samples.bert, _label_words, (400, 16_000), _WORDS),
    Feature(
        "GPT-2, prompt and completion",
        _dataset(texts.completions),
        samples.gpt2,
        _label_completions,
        (300, 12_000),
        {"labels": "completion"},
    ),
    Feature(
        "short chats",
        _dataset(texts.short_chats),
        partial(_chat_tokenizer, "smollm2"),
        _label_chats,
        (150, 6000),
        _CHAT,
    ),
    Feature(
        "agent chats", _dataset(texts.agent_chats), partial(_chat_tokenizer, "qwen2_5"), _label_chats, (10, 200), _CHAT
    ),
    Feature("ViT, JPEGs", _photos, samples.vit, _process_images, (20, 300)),
    Feature("ViT, 32x32 PNGs", _thumbnails, _SMALL_VIT, _process_images, (200, 5000)),
    _audio("Whisper, WAV", "wav", samples.whisper, 200),
    _audio("wav2vec2, FLAC", "flac", _WAV2VEC2, 1000),
    _audio("wav2vec2, MP3", "mp3", _WAV2VEC2, 1000),
)
