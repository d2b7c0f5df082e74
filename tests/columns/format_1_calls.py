"""The calls that made `format_1/`. Run with a release of that format, this file writes what the folder lacks."""

import json
from functools import partial
from pathlib import Path

import numpy as np
import PIL.Image
import transformers
from datasets import ClassLabel, Dataset, Image
from support.data import encoded, image_dataset, speech_dataset

from procfeatures import Collator, map_with_processor, pack

FOLDER = Path(__file__).parent / "format_1"
TEXTS = ["A fine film.", "Dull, and far too long for me.", "Yes."]


def _load(name):
    return transformers.AutoProcessor.from_pretrained(name)


def _gpt2():
    return transformers.AutoTokenizer.from_pretrained("openai-community/gpt2", pad_token="<|endoftext|>")


def _pairs():
    return Dataset.from_dict({"text": TEXTS, "text_target": ["Gut.", "Viel zu lang.", "Ja, sehr gern."]})


def _copy(batch, tokenizer):
    encoded = tokenizer(batch["text"])
    return {**encoded, "labels": encoded["input_ids"]}


def _blocks(batch, tokenizer):
    ids = [token for row in tokenizer(batch["text"]).input_ids for token in (*row, tokenizer.eos_token_id)]
    blocks = np.reshape(ids[: len(ids) // 5 * 5], (-1, 5))
    return {"input_ids": blocks, "labels": blocks}


def _segmented():
    masks = [encoded(PIL.Image.fromarray(np.uint8(np.indices((8, 8)).sum(0) // step))) for step in (5, 9)]
    images = image_dataset([(8, 8)] * 2).remove_columns("label")
    return images.add_column("mask", [{"bytes": mask, "path": None} for mask in masks]).cast_column("mask", Image())


def _packs(source, tokenizer):
    return pack(map_with_processor(source, tokenizer, labels="all"), 14)


def calls():
    """For each saved dataset: its source, its processor, and the function that makes it of those."""
    texts, t5 = Dataset.from_dict({"text": TEXTS}), _load("google-t5/t5-small")
    classes = texts.add_column("label", [1, 0, 1]).cast_column("label", ClassLabel(names=["no", "yes"]))
    bert, size = _load("google-bert/bert-base-uncased"), {"height": 4, "width": 4}
    padded = {"padding": "max_length", "max_length": 16}
    compact = partial(map_with_processor, compact=True)
    return {
        "classes": (classes, bert, map_with_processor),
        "translation": (_pairs(), t5, map_with_processor),
        "padded_translation": (_pairs(), t5, partial(map_with_processor, processor_kwargs=padded)),
        "causal": (texts, _gpt2(), partial(map_with_processor, function=_copy)),
        "blocks": (texts, _gpt2(), partial(map_with_processor, function=_blocks)),
        "speech": (speech_dataset([0.002, 0.003]), _load("facebook/wav2vec2-base-960h"), map_with_processor),
        "compact": (image_dataset(2), transformers.ViTImageProcessor(size=size), compact),
        "packs": (texts, _gpt2(), _packs),
        "narrowed_masks": (_segmented(), transformers.SegformerImageProcessor(size=size), compact),
        "prefixed": (texts, bert, partial(map_with_processor, prefix="anchor_")),
    }


def as_json(row):
    row = {name: value for name, value in row.items() if name != "seq_idx"}  # It follows from `position_ids`.
    return {name: [str(v.dtype), v.tolist()] if hasattr(v, "dtype") else v for name, v in row.items()}


def read(dataset, processor):
    return {"rows": [as_json(row) for row in dataset], "batch": as_json(Collator(dataset, processor)(list(dataset)))}


if __name__ == "__main__":
    found = json.loads((FOLDER / "read.json").read_text())
    for name, (source, processor, make) in calls().items():
        if name not in found:
            processed = make(source, processor)
            processed.save_to_disk(FOLDER / name)
            found[name] = read(processed, processor)
    (FOLDER / "read.json").write_text(json.dumps(found, separators=(",", ":")) + "\n")
