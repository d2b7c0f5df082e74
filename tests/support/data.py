"""Made-up texts, images, clips and datasets."""

import io
import random
import string

import numpy as np
import PIL.Image
import torch
import transformers
from datasets import Array2D, Audio, ClassLabel, Dataset, Features, Image, List, Value

from procfeatures import map_with_processor

WORDS = ["the", "quick", "brown", "fox", "jumps", "over", "a", "unbelievable", "antidisestablishment", "naïve", "東京"]


def texts(count, seed=0, longest=30):
    random = np.random.default_rng(seed)
    return [" ".join(random.choice(WORDS, random.integers(1, longest))) for _ in range(count)]


def make_image(height, width, seed=0):
    coarse = np.random.default_rng(seed).integers(0, 256, (height // 8 + 2, width // 8 + 2, 3), np.uint8)
    return PIL.Image.fromarray(coarse).resize((width, height), PIL.Image.Resampling.BICUBIC)


def encoded(image, format="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, format, **options)
    return buffer.getvalue()


def clip(seconds, rate=16000, seed=0):
    time = np.arange(int(seconds * rate)) / rate
    noise = np.random.default_rng(seed).standard_normal(len(time))
    return (0.3 * np.sin(2 * np.pi * (200 + 40 * seed) * time) + 0.05 * noise).astype(np.float32)


def video_file(path, frames, height, width, seed=0):
    from torchcodec.encoders import VideoEncoder

    pixels = np.stack([make_image(height, width, seed + frame) for frame in range(frames)])
    VideoEncoder(torch.from_numpy(pixels).permute(0, 3, 1, 2), frame_rate=4).to_file(path)
    return str(path)


def text_dataset(count=40, seed=0):
    data = Dataset.from_dict({"text": texts(count, seed), "label": [row % 2 for row in range(count)]})
    return data.cast_column("label", ClassLabel(names=["no", "yes"]))


def image_dataset(sizes, format="PNG"):
    """Images of the given (height, width), or that many images of slightly different sizes."""
    sizes = [(40 + row % 7, 56 + row % 5) for row in range(sizes)] if isinstance(sizes, int) else sizes
    images = [encoded(make_image(*size, seed=row), format) for row, size in enumerate(sizes)]
    features = Features(image=Image(), label=ClassLabel(names=["cat", "dog"]))
    return Dataset.from_dict({"image": images, "label": [row % 2 for row in range(len(sizes))]}, features=features)


def speech_dataset(durations, rate=16000):
    audio = [{"array": clip(seconds, rate, row), "sampling_rate": rate} for row, seconds in enumerate(durations)]
    sentences = [" ".join(["HELLO", "WORLD", "AGAIN"][: 1 + row % 3]) for row in range(len(audio))]
    data = Dataset.from_dict({"sentence": sentences})
    return data.add_column("audio", [Audio().encode_example(each) for each in audio]).cast_column("audio", Audio())


UNPROBED = 41  # of 100 rows


def late(usual, odd):
    return [odd if row == UNPROBED else usual for row in range(100)]


def by_function(bert, values, **options):
    source = Dataset.from_dict({"row": range(len(values))})
    return map_with_processor(source, bert, function=lambda b, _: {"x": [values[i] for i in b["row"]]}, **options)


def boxes_dataset(counts=(0, 2, 1)):
    def objects(count):
        return [{"bbox": [2.0 + n, 3.0, 20.0, 15.0], "category_id": n, "area": 300.0} for n in range(count)]

    annotations = [{"image_id": row, "annotations": objects(count)} for row, count in enumerate(counts)]
    sizes = [(48, 64), (80, 40), (50, 50)][: len(counts)]
    return image_dataset(sizes).remove_columns("label").add_column("annotations", annotations)


def small_detr(name="DetrImageProcessor"):
    return getattr(transformers, name)(size={"shortest_edge": 64, "longest_edge": 100})


def pack(batch, tokenizer):
    ids = [token for row in tokenizer(batch["text"]).input_ids for token in row]
    return {"input_ids": [ids[start : start + 16] for start in range(0, len(ids) - 15, 16)]}


READ_AS = {
    "precise": "float64",
    "half": "float16",
    "bytes": "uint8",
    "input_ids": "int64",
    "token_type_ids": "int64",
    "input_values": "float32",
    "label": "int64",
}


def mixed(rows=6):
    features = Features(
        precise=Value("float64"),
        half=List(Value("float16")),
        bytes=Array2D((2, 2), "uint8"),
        input_ids=List(Value("int32")),
        token_type_ids=List(Value("int8")),
        input_values=List(Value("float64")),
        label=Value("uint8"),
    )
    columns = {
        "precise": [0.1 + row for row in range(rows)],
        "half": [np.float16([0.5, row]) for row in range(rows)],
        "bytes": [[[255, row], [0, 1]] for row in range(rows)],
        "input_ids": [[30001, row] for row in range(rows)],
        "token_type_ids": [[0, 1]] * rows,
        "input_values": [[0.25, -0.5]] * rows,
        "label": list(range(rows)),
    }
    return Dataset.from_dict(columns, features=features)


def strange_texts(tokenizer, count, seed):
    """Texts on which tokenizers tend to disagree."""
    choose = random.Random(seed)
    code_points = [*range(0xD800), *range(0xE000, 0x20000)]
    added = sorted(tokenizer.get_added_vocab())
    kinds = [
        lambda: choose.choice(string.printable),
        lambda: choose.choice([" ", " ", " ", "\n", "  ", "'s", "the", " The", "123", "é", "東京", "नमस्ते", "🦊"]),
        lambda: choose.choice("\u0301\u0308\u0600\u0d4e\u0e33\u200d\uff9e\xa8\xb4\x85\xa0\u3000\u2581\ufb01"),
        lambda: chr(choose.choice(code_points)),
        lambda: choose.choice(added)[: choose.choice([3, 99])],
    ]
    weights = [[4, 8, 0, 0, 1], [4, 8, 3, 1, 1]]
    return [
        "".join(kind() for kind in choose.choices(kinds, weights[row % 2], k=choose.randrange(30)))
        for row in range(count)
    ]
