"""The fast paths for tokenizers give the tokenizer's own rows, under every option that they take."""

import functools
from itertools import chain, pairwise

import pytest
import tokenizers
import transformers
from datasets import Dataset

from procfeatures import map_with_processor
from procfeatures.compat.tokenizer_copies import exact_copy
from procfeatures.fastpath import distinct_words, token_layout
from procfeatures.fastpath.distinct_words import DistinctWordsPath
from procfeatures.fastpath.gigatoken import GigatokenPath
from procfeatures.fastpath.tokenizer_base import TextBatch
from procfeatures.processor import Processor
from procfeatures.transform import build

pytestmark = pytest.mark.slow

BERT = "google-bert/bert-base-uncased"
T5 = "google-t5/t5-small"
GPT2 = "openai-community/gpt2"
ROBERTA = "FacebookAI/roberta-base"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
MODERN_BERT = "answerdotai/ModernBERT-base"

CUT = {"truncation": True, "max_length": 11}
OPTIONS = [
    {},
    {"add_special_tokens": False, "return_token_type_ids": True},
    CUT,
    {"truncation": True, "max_length": 12, "add_special_tokens": False},
    {**CUT, "padding": "max_length", "return_special_tokens_mask": True, "return_token_type_ids": True},
    {"padding": "max_length", "max_length": 20, "pad_to_multiple_of": 8, "padding_side": "left"},
]


@functools.cache
def _load(name):
    return transformers.AutoTokenizer.from_pretrained(name)


def load(name):
    tokenizer = exact_copy(_load(name), _load(name), share_models=True)
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    return tokenizer


def assert_takes(path, processor, batch):
    found = path(processor, batch)
    assert found is not None
    assert path.are_equal(found, path.reference(processor, batch))


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        (DistinctWordsPath, BERT),
        (DistinctWordsPath, T5),
        pytest.param(GigatokenPath, GPT2, marks=pytest.mark.newest),
        pytest.param(GigatokenPath, ROBERTA, marks=pytest.mark.newest),
    ],
)
def test_texts_and_pairs_under_each_option(kind, name, strange_texts):
    tokenizer = load(name)
    texts = strange_texts(tokenizer, 400, 0)
    for side in ("right", "left"):
        tokenizer.truncation_side = side
        path = kind()
        for options in OPTIONS:
            processor = Processor(tokenizer, options)
            assert_takes(path, processor, TextBatch({"text": texts}))
            assert_takes(path, processor, TextBatch({"text": texts[:1]}))
            assert_takes(path, processor, TextBatch({"text_pair": texts[:200], "text": texts[200:]}))


@pytest.mark.parametrize("strategy", ["only_first", "only_second"])
def test_a_pair_that_cannot_be_truncated_is_left_to_the_tokenizer(strategy):
    processor = Processor(load(BERT), {"truncation": strategy, "max_length": 8})
    path = DistinctWordsPath()
    for first in range(8):
        for second in range(8):
            batch = TextBatch({"text": ["a " * first], "text_pair": ["b " * second]})
            try:
                path.reference(processor, batch)
            except Exception:
                assert path(processor, batch) is None
            else:
                assert_takes(path, processor, batch)


def test_a_rule_of_truncation_that_is_not_the_tokenizers_is_found_before_any_row(monkeypatch):
    kept = token_layout.Layout.kept
    monkeypatch.setattr(token_layout.Layout, "kept", lambda layout, lengths: kept(layout, lengths[::-1])[::-1])
    assert DistinctWordsPath()(Processor(load(BERT), CUT), TextBatch({"text": ["a"], "text_pair": ["b"]})) is None


@pytest.mark.newest
@pytest.mark.parametrize("name", [GPT2, SMOLLM, MODERN_BERT])
def test_offsets_of_byte_level_bpe(name, strange_texts):
    tokenizer = load(name)
    tokenizer.add_tokens(["<né>", tokenizers.AddedToken("<strips>", lstrip=True)])
    texts = [*strange_texts(tokenizer, 1500, 1), "a byte that SmolLM2 lacks: x\x04y"]
    path = GigatokenPath()
    for options in OPTIONS[::2]:
        assert_takes(path, Processor(tokenizer, options), TextBatch({"text": texts}, needs_offsets=True))


@pytest.mark.newest
def test_offsets_that_are_trimmed_are_left_to_the_tokenizer():
    path = GigatokenPath()
    processor = Processor(load(ROBERTA))
    assert path(processor, TextBatch({"text": ["a"]}, needs_offsets=True)) is None
    assert_takes(path, processor, TextBatch({"text": ["a"]}))


@pytest.mark.parametrize("name", [BERT, T5, pytest.param(SMOLLM, marks=pytest.mark.newest)])
def test_word_starts(name, strange_texts):
    tokenizer = load(name)
    rows = [["a", *text.split(" ")] for text in strange_texts(tokenizer, 300, 2)] + [[]]
    path = DistinctWordsPath()
    for options in OPTIONS:
        processor = Processor(tokenizer, {**options, "is_split_into_words": True})
        assert_takes(path, processor, TextBatch({"text": rows}, needs_word_starts=True))


@pytest.mark.parametrize("name", [BERT, T5])
def test_words_that_hold_the_mark_that_joins_them(name):
    tokenizer = load(name)
    for word in ("§", "5€", "¶ £", "", " ", "\u200c\u0301", "a\u0600"):
        rows = [["rain", word, f"fell{word}"], [f"{word}{number}" for number in range(20)]]
        processor = Processor(tokenizer, {"is_split_into_words": True})
        assert_takes(DistinctWordsPath(), processor, TextBatch({"text": rows}))


def test_only_the_start_of_a_truncated_text_is_tokenized():
    path = DistinctWordsPath()
    texts = ["a word " * 20 + "unseen", " " * 200 + "late words", "understanding " * 20]
    assert_takes(path, Processor(load(BERT), CUT), TextBatch({"text": texts}))
    assert "unseen" not in path._state.encoder._known


def test_words_are_forgotten_and_new_ones_are_not_split(monkeypatch):
    monkeypatch.setattr(distinct_words, "_WARM_CHARACTERS", 200)
    monkeypatch.setattr(distinct_words, "_MOST_CHARACTERS", 300)
    processor = Processor(load(BERT))
    path = DistinctWordsPath()
    for first, last in pairwise(range(0, 2000, 20)):
        filler = " the" * (first % 60)
        assert_takes(path, processor, TextBatch({"text": [" ".join(map(str, range(first, last))) + filler]}))
        assert sum(map(len, path._state.encoder._known)) < 400


@pytest.mark.parametrize("change", ["added token", "replacement", "first word"])
def test_a_tokenizer_that_looks_across_spaces_gets_whole_texts(change, monkeypatch):
    monkeypatch.setattr(build, "_LARGE_BYTES", 0)
    tokenizer = load(T5)
    backend = tokenizer.backend_tokenizer
    if change == "added token":
        tokenizer.add_tokens(["New York"])
    elif change == "replacement":
        backend.normalizer = tokenizers.normalizers.Replace("New York", "NYC")
    else:
        metaspace = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first")
        backend.pre_tokenizer = tokenizers.pre_tokenizers.Sequence([backend.pre_tokenizer[0], metaspace])
    texts = ["in New York" if row == 41 else "word" for row in range(100)]
    assert map_with_processor(Dataset.from_dict({"text": texts}), tokenizer).to_dict() == dict(tokenizer(texts))


@pytest.mark.parametrize("text", ["a \u200c\u0301 b", "<strips> \xa0\u0301"], ids=["grapheme", "stripping token"])
def test_a_text_that_is_not_the_sum_of_its_words_stays_whole(text):
    tokenizer = load(T5)
    tokenizer.add_tokens([tokenizers.AddedToken("<strips>", lstrip=True, rstrip=True, normalized=False)])
    words = tokenizer(text.split(" "), add_special_tokens=False).input_ids
    assert list(chain(*words)) != tokenizer(text, add_special_tokens=False).input_ids
    assert_takes(DistinctWordsPath(), Processor(tokenizer), TextBatch({"text": [text]}))
