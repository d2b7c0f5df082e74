"""MIGRATION.md runs and its tables are true, as is the table of dtype errors that it points to."""

import ast
import re
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import torch
import transformers
from datasets import Dataset, concatenate_datasets, load_from_disk

from procfeatures import map_with_processor, with_format

pytestmark = [pytest.mark.newest, pytest.mark.slow]

PATH = Path(__file__).parents[1] / "MIGRATION.md"
GUIDE = PATH.read_text(encoding="utf-8")
TROUBLESHOOTING = (PATH.parent / "docs/troubleshooting.md").read_text(encoding="utf-8")
TINY = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}


def cells(table):
    return [[cell.strip(" `*") for cell in line.strip("|").split("|")] for line in table.splitlines()[2:]]


def stored_dtype(dataset, column):
    kind = dataset.data.schema.field(column).type
    kind = getattr(kind, "storage_type", kind)
    while pa.types.is_nested(kind):
        kind = kind.value_type
    return {"halffloat": "float16", "float": "float32", "double": "float64"}.get(str(kind), str(kind))


def read_dtype(dataset, column):
    return str(dataset[0][column].dtype).removeprefix("torch.")


def check_section(table, before, after, old_collator, collator, **others):
    """The table describes `before` and `after`, and the two make the same batch."""
    found = {
        column: [dtype(dataset, column) for dataset in (before, after) for dtype in (stored_dtype, read_dtype)]
        for column in {*before.column_names, *after.column_names}
    }
    assert found == {column: dtypes for column, *dtypes in cells(table)}
    old, new = dict(old_collator(list(before))), collator(list(after))
    if "weight" in old:  # the one difference, which the guide points out
        new["weight"] = new["weight"].float()
    torch.testing.assert_close(new, old, rtol=0, atol=0)


def test_code_runs_and_matches_the_dtype_tables(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    names, blocks, tables = {"__name__": "migration"}, 0, 0
    for part in re.finditer(r"^```python\n(?P<code>(?s:.*?))^```|^(?P<table>\| Column .*\n(?:\|.*\n)+)", GUIDE, re.M):
        if part["code"]:
            exec(compile("\n" * GUIDE.count("\n", 0, part.start("code")) + part["code"], PATH, "exec"), names)
            blocks += 1
        else:
            check_section(part["table"], **names)
            tables += 1
    assert (2 * blocks, tables) == (GUIDE.count("```"), GUIDE.count("\nAfter:\n"))


def test_the_options_that_the_guide_suggests(bert, whisper, vit, speech_dataset, image_dataset):
    reviews = Dataset.from_dict({"text": ["Superb."], "weight": [0.1]})
    kept = map_with_processor(reviews, bert, casts={"weight": "float32"}, remove_columns=[])
    assert (read_dtype(kept, "weight"), kept[0]["text"]) == ("float32", "Superb.")

    speech = map_with_processor(speech_dataset([0.5]), whisper, dtypes={"input_features": "float16"})
    assert (stored_dtype(speech, "input_features"), read_dtype(speech, "input_features")) == ("float16", "float32")

    images = map_with_processor(image_dataset(2), vit, dtypes={"pixel_values": "float16"})
    assert read_dtype(images, "pixel_values") == "float16"


def model_and_inputs(name):
    ids = np.ones((4, 3), np.int64)
    if name == "BERT":
        model = transformers.BertForSequenceClassification(transformers.BertConfig(**TINY))
        return model, {"input_ids": ids, "token_type_ids": ids, "labels": ids[:, 0]}
    if name == "Wav2Vec2":
        model = transformers.Wav2Vec2ForCTC(transformers.Wav2Vec2Config(**TINY, conv_dim=[8] * 7))
        return model, {"input_values": np.ones((4, 8000)), "labels": ids}
    if name == "Whisper":
        config = transformers.WhisperConfig(d_model=12, encoder_layers=1, decoder_layers=1, max_source_positions=10)
        return transformers.WhisperForConditionalGeneration(config), {
            "input_features": np.ones((4, 80, 20)),
            "labels": ids,
        }
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1])
    return transformers.ResNetForImageClassification(config), {
        "pixel_values": np.ones((4, 3, 8, 8)),
        "labels": ids[:, 0],
    }


@pytest.mark.parametrize(
    "row", cells(re.search(r"^\| Model .*\n(?:\|.*\n)+", TROUBLESHOOTING, re.M)[0]), ids=lambda row: "-".join(row[:3])
)
def test_a_missing_cast_gives_the_quoted_message_and_the_fix_works(row):
    name, column, dtype, message, fix = row
    model, inputs = model_and_inputs(name)
    dataset = Dataset.from_dict({**inputs, column: inputs[column].astype(dtype)})
    with pytest.raises((RuntimeError, ValueError), match=re.escape(message)):
        model(**with_format(dataset, casts={column: None})[:])

    model, _ = model_and_inputs(name)  # the first has remembered what it took its labels for
    assert model(**with_format(dataset, casts=ast.literal_eval(fix.removeprefix("casts=")))[:]).loss.isfinite()


def test_a_plain_dataset_loses_the_casts_and_with_format_brings_them_back(tmp_path):
    original = Dataset.from_dict({"token_type_ids": np.ones((2, 3), np.int8), "weight": [0.1, 0.9]})
    with_format(original).save_to_disk(tmp_path / "saved")
    for plain in (load_from_disk(tmp_path / "saved"), concatenate_datasets([with_format(original)] * 2)):
        assert read_dtype(plain, "token_type_ids") == "int8"
        assert read_dtype(with_format(plain), "token_type_ids") == "int64"
    with pytest.raises(ValueError, match="can't be aligned"):
        concatenate_datasets([original, with_format(original)])
