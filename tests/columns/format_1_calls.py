"""The calls that made `format_1/`. Run with the release that introduced that format, this file writes the folder."""

import json
from pathlib import Path

import numpy as np
import transformers
from datasets import ClassLabel, Dataset
from support.data import image_dataset, speech_dataset

from procfeatures import Collator, map_with_processor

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


def calls():
    """For each saved dataset: its source, its processor and its options."""
    texts, t5 = Dataset.from_dict({"text": TEXTS}), _load("google-t5/t5-small")
    classes = texts.add_column("label", [1, 0, 1]).cast_column("label", ClassLabel(names=["no", "yes"]))
    small = transformers.ViTImageProcessor(size={"height": 4, "width": 4})
    return {
        "classes": (classes, _load("google-bert/bert-base-uncased"), {}),
        "translation": (_pairs(), t5, {}),
        "padded_translation": (_pairs(), t5, {"processor_kwargs": {"padding": "max_length", "max_length": 16}}),
        "causal": (texts, _gpt2(), {"function": _copy}),
        "blocks": (texts, _gpt2(), {"function": _blocks}),
        "speech": (speech_dataset([0.002, 0.003]), _load("facebook/wav2vec2-base-960h"), {}),
        "compact": (image_dataset(2), small, {"compact": True}),
    }


def as_json(row):
    return {name: [str(value.dtype), value.tolist()] for name, value in row.items()}


def read(dataset, processor):
    return {"rows": [as_json(row) for row in dataset], "batch": as_json(Collator(dataset, processor)(list(dataset)))}


if __name__ == "__main__":
    found = {}
    for name, (source, processor, options) in calls().items():
        processed = map_with_processor(source, processor, **options)
        processed.save_to_disk(FOLDER / name)
        found[name] = read(processed, processor)
    (FOLDER / "read.json").write_text(json.dumps(found, separators=(",", ":")) + "\n")
