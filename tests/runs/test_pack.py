"""`pack`, and batches of packs."""

import itertools
import pickle

import numpy as np
import PIL.Image
import pytest
import torch
import transformers
from conformance import tiny
from datasets import Dataset, DatasetDict, load_from_disk
from hypothesis import given
from hypothesis import strategies as st

from procfeatures import Collator, ProcFeaturesError, check, loader, map_with_processor, pack, with_format
from procfeatures.runs import pack as pack_run
from procfeatures.runs.best_fit import best_fit

pytestmark = pytest.mark.slow


def numbered(lengths):
    """Rows in which every token is another number."""
    ids = np.split(np.arange(1000, 1000 + sum(lengths)), np.cumsum(lengths)[:-1])
    return with_format(Dataset.from_dict({"input_ids": ids, "labels": ids, "weights": [row / 2 for row in ids]}))


def documents(packs, column="input_ids"):
    return [part.tolist() for row in packs for part in row[column].split(row["seq_lengths"].tolist())]


@pytest.fixture
def chats(texts):
    def chats(count):
        pairs = zip(texts(count, longest=6), texts(count, 1, longest=12), strict=True)
        turns = [[{"role": "user", "content": a}, {"role": "assistant", "content": b}] for a, b in pairs]
        return Dataset.from_dict({"messages": turns})

    return chats


@given(st.lists(st.integers(1, 12), max_size=40), st.integers(12, 20))
def test_best_fit_is_that_of_placing_items_one_by_one(lengths, capacity):
    fills = []
    for length in sorted(lengths, reverse=True):
        fitting = [fill for fill in fills if fill + length <= capacity]
        if fitting:
            fills[fills.index(max(fitting))] += length
        else:
            fills.append(length)
    packs = best_fit(np.array(lengths, np.int64), capacity)
    assert sorted(np.bincount(packs, lengths).tolist()) == sorted(fills)


@given(
    st.lists(st.integers(0, 25), min_size=1, max_size=30).filter(any), st.sampled_from(["stored", "shuffled", "stream"])
)
def test_no_token_is_lost_and_every_column_follows(assert_same, lengths, how):
    rows = numbered(lengths)
    source = {"stored": rows, "shuffled": rows.shuffle(seed=0), "stream": rows.to_iterable_dataset()}[how]
    packs = list(pack(source, 10, overlong="split"))
    assert sorted(documents(packs)) == [
        part.tolist() for row in rows["input_ids"] for part in row.split(10) if len(part)
    ]
    for row in packs:
        assert len(row["input_ids"]) <= 10
        assert_same(row["position_ids"], torch.cat([torch.arange(length) for length in row["seq_lengths"]]))
        assert_same(row["labels"], row["input_ids"].masked_fill(row["position_ids"] == 0, -100))
        assert_same(row["weights"], row["input_ids"].double() / 2)


def test_many_windows_of_a_shuffled_dataset(monkeypatch):
    monkeypatch.setattr("procfeatures.runs.pack._WINDOW_TOKENS", 4000)
    rows = numbered(np.random.default_rng(0).integers(1, 9, 3500)).shuffle(seed=0).select(range(3400))
    assert sorted(documents(pack(rows, 16))) == sorted(row.tolist() for row in rows["input_ids"])
    at = next(at for at in range(2500, 3400) if len(rows[at]["input_ids"]) == 8)
    with pytest.raises(ProcFeaturesError, match=r"Row 2000: column 'input_ids' has 8 tokens.*overlong"):
        pack(rows.select([*[row for row in range(3400) if len(rows[row]["input_ids"]) < 8][:2000], at]), 7)


def test_packs_are_an_ordinary_dataset(tmp_path, assert_same):
    packs = pack(DatasetDict(train=numbered([3, 4, 2, 5]).add_column("url", list("abcd"))), 7)["train"]
    assert packs.column_names == ["input_ids", "labels", "weights", "position_ids", "seq_lengths"]
    packs.save_to_disk(tmp_path / "saved")
    for twin in (with_format(load_from_disk(tmp_path / "saved")), pickle.loads(pickle.dumps(packs))):
        assert_same(list(twin), list(packs))
    assert sorted(documents(pack(packs.shuffle(seed=1), 14))) == sorted(documents(packs))


def test_stored_padding_is_not_packed(smollm, assert_same, chats):
    options = {"padding": "max_length", "max_length": 300}
    padded, plain = (
        map_with_processor(chats(6), smollm, labels="assistant", processor_kwargs=o) for o in (options, {})
    )
    assert_same(list(pack(padded, 200)), list(pack(plain, 200)))


def test_a_stream_resumes(assert_same):
    def stream():
        return pack(numbered([1, 2, 3] * 900).to_iterable_dataset(), 64)

    first, second = stream(), stream()
    rows = iter(first)
    seen = list(itertools.islice(rows, 40))
    second.load_state_dict(first.state_dict())
    assert_same([*seen, *second], list(stream()))


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"label": [0, 1]}, "'label' belongs to a whole row"),
        ({"image": [PIL.Image.new("RGB", (8, 8))] * 2}, "'image' belongs to a whole row"),
        ({"labels": [[1, 2, 3], [1]]}, "Row 1: column 'labels' has 1 values for 2 tokens"),
        ({"input_ids": [[1], None]}, "Row 1: column 'input_ids' is None"),
        ({"input_ids": ["a", "b"]}, "needs a column 'input_ids'"),
    ],
)
def test_what_cannot_be_packed(columns, message, cache):
    with pytest.raises(ProcFeaturesError, match=message):
        pack(Dataset.from_dict({"input_ids": [[1, 2, 3], [4, 5]], **columns}), 8)
    assert not list(cache.rglob("*.partial"))


@pytest.mark.newest
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@torch.no_grad()
def test_every_kind_of_batch_has_the_loss_of_the_rows_alone(smollm, attention, chats):
    model = tiny.model("LlamaForCausalLM", smollm, attn_implementation=attention)
    data = map_with_processor(chats(7), smollm, labels="assistant")

    def summed(batches):
        return sum(float(model(**batch).loss * (batch["labels"][:, 1:] != -100).sum()) for batch in batches)

    expected = summed({name: value[None] for name, value in row.items()} for row in data)
    packs = pack(data, 200)
    assert 1 < len(packs) < len(data)
    for rows in (data, packs, packs.remove_columns("position_ids")):
        assert check(rows, smollm, model).problems == []
        for free, multiple in itertools.product((False, True), (None, 8)):
            collator = Collator(rows, smollm, padding_free=free, pad_to_multiple_of=multiple)
            assert summed(loader(rows, batch_size=3, collate_fn=collator)) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("options", [{}, {"padding": "max_length", "max_length": 200}])
def test_padding_free_is_what_transformers_flattens(gpt2, options, assert_same, texts):
    gpt2.pad_token, gpt2.padding_side = "!", "left"
    source = Dataset.from_dict({"text": texts(3)})
    data = map_with_processor(source, gpt2, processor_kwargs=options)
    flatten = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True, return_seq_idx=True)
    expected = flatten([{"input_ids": gpt2(text).input_ids} for text in source["text"]])
    assert_same(Collator(data, gpt2, padding_free=True)(list(data)), {**expected, "use_cache": False})


def test_packs_need_no_pad_token(gpt2):
    packs = pack(numbered([3, 4, 5]), 7)
    assert Collator(packs, gpt2)(list(packs))["labels"][1].tolist() == [-100, *range(1008, 1012), -100, -100]


def test_packs_that_lost_their_positions_are_refused(gpt2):
    packs = pack(numbered([3, 4]), 7)
    with pytest.raises(ProcFeaturesError, match="lack the column 'position_ids'"):
        Collator(packs, gpt2)(list(packs.select_columns(["input_ids", "labels"])))


def test_what_cannot_be_joined_into_one_row(gpt2):
    with pytest.raises(ProcFeaturesError, match="'label' belongs to a whole row"):
        Collator(Dataset.from_dict({"input_ids": [[5]], "label": [0]}), gpt2, padding_free=True)
    with pytest.raises(ProcFeaturesError, match=r"padding_free=True.*BloomForCausalLM was tried"):
        Collator(numbered([3, 4]), gpt2, model=tiny.model("BloomForCausalLM", gpt2), padding_free=True)


def test_labels_that_cannot_hold_minus_100_are_widened():
    ids = np.array([[5, 6]], np.uint16)
    assert pack(Dataset.from_dict({"input_ids": ids, "labels": ids}), 4)[0]["labels"].tolist() == [-100, 6]


@pytest.mark.parametrize("is_stream", [False, True])
def test_a_window_is_bounded_in_tokens(monkeypatch, is_stream):
    monkeypatch.setattr(pack_run, "_WINDOW_TOKENS", 20_000)
    windows, pack_table = [], pack_run.pack_table
    monkeypatch.setattr(
        pack_run, "pack_table", lambda table, *args: windows.append(len(table)) or pack_table(table, *args)
    )
    source = Dataset.from_dict({"input_ids": [[row] * 200 for row in range(600)]})
    packs = list(pack(source.to_iterable_dataset() if is_stream else source, 1000))
    assert torch.cat([each["input_ids"] for each in packs]).tolist() == [row for row in range(600) for _ in range(200)]
    assert (len(packs), windows) == (120, [100] * 6)
