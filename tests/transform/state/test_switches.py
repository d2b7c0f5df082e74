"""A function may set something up only when it needs to, and note in a variable of its own that it has."""

import itertools
import json
import os
import random
import threading
from collections import Counter
from functools import cache, partial
from types import SimpleNamespace

import numpy as np
import pytest
from datasets import Dataset
from tokenizers import normalizers

from procfeatures import ProcFeaturesError, map_with_processor

pytestmark = pytest.mark.slow
SETTING = "PROCFEATURES_TEST_LANGUAGE"
CODES = ["en", "fr", "de", "it"]


@pytest.fixture(autouse=True)
def outside_setting(monkeypatch):
    """The environment stands for any setting that the check can neither see nor put back."""
    monkeypatch.setenv(SETTING, "1")


@pytest.fixture(autouse=True)
def no_earlier_refusals(monkeypatch):
    monkeypatch.setattr("procfeatures.planning.set_up_check._REFUSED", {})


def in_an_attribute(first):
    held = SimpleNamespace(language=first)
    return lambda: held.language, lambda language: setattr(held, "language", language)


def in_a_new_attribute(first):
    class Held:
        language = first

    held = Held()
    return lambda: held.language, lambda language: setattr(held, "language", language)


def in_a_closure(present):
    def note(language):
        nonlocal present
        present = language

    return lambda: present, note


def in_a_dict(first):
    held = {"language": first}
    return lambda: held["language"], lambda language: held.update(language=language)


def in_a_new_key(_):
    held = {}
    return lambda: held.get("language"), lambda language: held.update(language=language)


def in_a_list(_):
    held = [None]
    return lambda: held[0], lambda language: held.__setitem__(0, language)


def at_the_end_of_a_list(_):
    held = [None]
    return lambda: held[-1], held.append


KEEPERS = [in_an_attribute, in_a_new_attribute, in_a_closure, in_a_dict, in_a_new_key, in_a_list, at_the_end_of_a_list]


def translator(present, note, as_noted, has_a_memo):
    memo, calls = {}, Counter()

    def translate(language, word):
        calls[word] += 1
        if not has_a_memo or (language, word) not in memo:
            if as_noted(language) != present():
                os.environb[SETTING.encode()] = b"%d" % language
                note(as_noted(language))
            memo[language, word] = 1000 * int(os.environb[SETTING.encode()]) + word
        return memo[language, word]

    return for_each_word(translate)


def for_each_word(translate):
    return lambda batch, _: {"x": list(map(translate, batch["language"], batch["word"]))}


NOTES = {
    "no id yet": (int, None),
    "the first id": (int, 1),
    "an empty code": (CODES.__getitem__, ""),
    "the first code": (CODES.__getitem__, "fr"),
}


@pytest.mark.parametrize(("way", "size"), [("stored", 16), ("lazy", 1), ("stream", 4)])
@pytest.mark.parametrize(("as_noted", "first"), NOTES.values(), ids=NOTES)
@pytest.mark.parametrize("keep", KEEPERS)
def test_a_switch_beside_a_memo_stays_in_step_with_what_it_has_set(way, size, as_noted, first, keep, values):
    for seed in range(6):
        os.environ[SETTING] = "1"
        generator = np.random.default_rng(seed)
        languages, words = generator.integers(1, 3 + seed % 2, 200), generator.integers(30, size=200)
        if seed >= 4:
            languages[size - 1 :: size] = 1  # Most batches then end with the language that the switch began with.
        function = translator(*keep(first), as_noted, has_a_memo=seed != 5)
        found = values(way, Dataset.from_dict({"language": languages, "word": words}), function, size)
        assert found == (1000 * languages + words).tolist()


@pytest.mark.parametrize("size", [1, 16])
@pytest.mark.parametrize("make_table", [dict, partial(np.zeros, 30, int), partial(list, range(30))])
def test_a_switch_stays_in_step_with_a_table_that_it_fills(way, size, make_table, values):
    for seed in range(4):
        memo, table, held = {}, make_table(), SimpleNamespace(language=None)

        def translate(language, word, memo=memo, table=table, held=held):
            if (language, word) not in memo:
                for each in range(30 * (language != held.language)):
                    table[each] = 1000 * language + each
                held.language = language
                memo[language, word] = int(table[word])
            return memo[language, word]

        generator = np.random.default_rng(seed)
        languages, words = generator.integers(1, 4, 200), generator.integers(30, size=200)
        source = Dataset.from_dict({"language": languages, "word": words})
        found = values(way, source, for_each_word(translate), size)
        assert found == (1000 * languages + words).tolist()


TEXTS = Dataset.from_dict(
    {"text": [f"{'one two ' * (row % 3)}row {row % 40}" for row in range(200)], "side": ["left", "right"] * 100}
)
PADDED = {"padding": "max_length", "max_length": 10}


def under_a_flag():
    held = SimpleNamespace(is_ready=False)

    def set_up(tokenizer, _):
        if not held.is_ready:
            tokenizer.padding_side, held.is_ready = "left", True

    return set_up


def under_a_note_in_a_set():
    done = set()

    def set_up(tokenizer, _):
        tokenizer.model_max_length = 77
        if "side" not in done:
            tokenizer.padding_side = "left"
            done.add("side")

    return set_up


def with_a_model():
    models = {}

    def set_up(tokenizer, _):
        if "main" not in models:
            tokenizer.padding_side, models["main"] = "left", np.zeros(3)

    return set_up


def under_a_flag_of_its_class():
    class Flags:
        is_ready = False

    def set_up(tokenizer, _):
        if not Flags.is_ready:
            tokenizer.padding_side, Flags.is_ready = "left", True

    return set_up


def with_a_new_token():
    done = []

    def set_up(tokenizer, _):
        if not done:
            done.append(tokenizer.add_tokens(["row 0"]))

    return set_up


def with_a_new_normalizer():
    held = SimpleNamespace(is_ready=False)

    def set_up(tokenizer, _):
        if not held.is_ready:
            tokenizer.backend_tokenizer.normalizer, held.is_ready = normalizers.Replace("row", "line"), True

    return set_up


def when_the_side_changes(first=None):
    held = SimpleNamespace(side=first)

    def set_up(tokenizer, side):
        if side != held.side:
            tokenizer.padding_side = held.side = side

    return set_up


def tokenizing(set_up):
    def function(batch, tokenizer):
        rows = []
        for text, side in zip(batch["text"], batch["side"], strict=True):
            set_up(tokenizer, side)
            rows.append(tokenizer(text, **PADDED)["input_ids"])
        return {"ids": rows}

    return function


def read(way, source, tokenizer, function, size):
    source = source.to_iterable_dataset() if way == "stream" else source
    processed = map_with_processor(source, tokenizer, function=function, lazy=way == "lazy", batch_size=size)
    return [row for batch in processed.iter(size) for row in batch["ids"].tolist()]


SET_UPS = [under_a_flag, under_a_note_in_a_set, under_a_flag_of_its_class, when_the_side_changes]
SET_UPS += [with_a_model, with_a_new_token, with_a_new_normalizer]


@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize("make", SET_UPS)
def test_trusting_a_note_of_how_the_processor_is_set_is_refused(way, size, make, bert):
    with pytest.raises(ProcFeaturesError, match="changes the processor only in some calls"):
        read(way, TEXTS, bert, tokenizing(make()), size)
    assert bert.padding_side == "right"


def test_a_switch_that_only_a_rare_row_moves_is_refused(bert):
    source = TEXTS.map(lambda _, row: {"side": "left" if row == 170 else "right"}, with_indices=True)
    function = tokenizing(when_the_side_changes("right"))
    stream = map_with_processor(source.to_iterable_dataset(4), bert, function=function, batch_size=1)
    with pytest.raises(ProcFeaturesError, match="changes the processor only in some calls"):
        list(stream)


def in_every_call():
    held = SimpleNamespace(calls=0, last=None)

    def set_up(tokenizer, side):
        held.calls += 1
        tokenizer.padding_side = held.last = side

    return set_up


def by_the_processor_s_own_attribute():
    sides = []

    def set_up(tokenizer, side):
        if tokenizer.padding_side != side:
            tokenizer.padding_side = side
            sides.append(side)

    return set_up


def once_for_each_processor():
    @cache
    def widen(tokenizer):
        tokenizer.model_max_length = 77

    def set_up(tokenizer, side):
        widen(tokenizer)
        tokenizer.padding_side = side

    return set_up


def at_random():
    calls = Counter()

    def set_up(tokenizer, side):
        calls["all"] += 1
        tokenizer.truncation_side = random.SystemRandom().choice(["left", "right"])
        tokenizer.padding_side = side

    return set_up


def under_a_flag_on_the_processor():
    lengths = []

    def set_up(tokenizer, side):
        if not getattr(tokenizer, "is_ready", False):
            tokenizer.model_max_length, tokenizer.is_ready = 77, True
        lengths.append(len(side))
        tokenizer.padding_side = side

    return set_up


def beside_notes_that_equal_its_settings():
    held = SimpleNamespace(is_first=True, length=None)

    def set_up(tokenizer, side):
        if tokenizer.truncation_side != "left":
            tokenizer.truncation_side, tokenizer.model_max_length, tokenizer.verbose = "left", 77, False
        held.is_first, held.length = False, tokenizer.model_max_length
        tokenizer.padding_side = side

    return set_up


SAFE_SET_UPS = [in_every_call, by_the_processor_s_own_attribute, once_for_each_processor, at_random]
SAFE_SET_UPS += [under_a_flag_on_the_processor, beside_notes_that_equal_its_settings]


def expected_of(tokenizer):
    return [tokenizer(row["text"], padding_side=row["side"], **PADDED)["input_ids"] for row in TEXTS]


@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize("make", SAFE_SET_UPS)
def test_a_function_may_set_the_processor_in_any_way_that_works_on_a_new_copy(way, size, make, bert):
    function = tokenizing(make())
    for _ in range(2):
        assert read(way, TEXTS, bert, function, size) == expected_of(bert)


def with_a_memo(set_up, most):
    memo, held = {}, SimpleNamespace(model=None)

    def tokenize(tokenizer, text, side):
        if held.model is None:
            held.model = np.zeros(3)
        if (text, side) not in memo:
            if len(memo) == most:
                del memo[next(iter(memo))]
            set_up(tokenizer, side)
            memo[text, side] = tokenizer(text, **PADDED)["input_ids"]
        return memo[text, side]

    return lambda batch, tokenizer: {"ids": list(map(partial(tokenize, tokenizer), batch["text"], batch["side"]))}


@pytest.mark.parametrize(("size", "most"), [(1, 5), (3, 5), (3, 1000)])
def test_a_memo_need_not_set_the_processor_for_a_row_that_it_has(way, size, most, bert):
    function = with_a_memo(lambda tokenizer, side: setattr(tokenizer, "padding_side", side), most)
    assert read(way, TEXTS, bert, function, size) == expected_of(bert)


def test_a_memo_does_not_hide_a_switch_of_the_processor(way, bert):
    with pytest.raises(ProcFeaturesError, match="changes the processor only in some calls"):
        read(way, TEXTS, bert, with_a_memo(when_the_side_changes(), most=1000), 3)


def by_a_flag():
    held = SimpleNamespace(is_ready=False)

    def is_first():
        was_ready, held.is_ready = held.is_ready, True
        return not was_ready

    return is_first


def by_a_flag_of_a_class():
    class Flags:
        is_ready = False

    def is_first():
        was_ready, Flags.is_ready = Flags.is_ready, True
        return not was_ready

    return is_first


def by_a_note_in_a_set():
    done = set()
    return lambda: "set-up" not in done and not done.add("set-up")


def by_an_item_in_a_list():
    done = []
    return lambda: not done and not done.append(True)


def by_an_empty_table():
    table = {}
    return lambda: not table and not table.update(dict.fromkeys(range(10), 1))


def by_a_count_of_calls():
    calls = itertools.count()
    return lambda: next(calls) == 0


FIRST_CALLS = [by_a_flag, by_a_flag_of_a_class, by_a_note_in_a_set, by_an_item_in_a_list, by_an_empty_table]
FIRST_CALLS += [by_a_count_of_calls]
FOR_LATER_ROWS = {
    "a length": lambda tokenizer: setattr(tokenizer, "model_max_length", 64),
    "a side": lambda tokenizer: setattr(tokenizer, "truncation_side", "left"),
    "a token": lambda tokenizer: tokenizer.add_tokens(["<rare>"]),
    "a normalizer": lambda tokenizer: setattr(tokenizer.backend_tokenizer.normalizer, "lowercase", False),
}


def once(is_first, change):
    return lambda tokenizer, _: is_first() and change(tokenizer)


@pytest.mark.parametrize("change", FOR_LATER_ROWS.values(), ids=FOR_LATER_ROWS)
@pytest.mark.parametrize("make", FIRST_CALLS)
def test_a_set_up_is_refused_even_if_it_changes_none_of_the_probe_s_rows(way, make, change, bert):
    with pytest.raises(ProcFeaturesError, match="changes the processor only in some calls"):
        read(way, TEXTS, bert, tokenizing(once(make(), change)), 3)


@pytest.mark.parametrize("change", FOR_LATER_ROWS.values(), ids=FOR_LATER_ROWS)
def test_a_memo_does_not_hide_a_set_up(way, change, bert):
    with pytest.raises(ProcFeaturesError, match="changes the processor only in some calls"):
        read(way, TEXTS, bert, with_a_memo(once(by_a_flag(), change), most=1000), 3)


@pytest.mark.parametrize("setting", ["a length", "a side", "a normalizer"])
def test_a_set_up_may_be_made_for_each_row_that_a_memo_lacks(way, setting, bert):
    function = with_a_memo(lambda tokenizer, _: FOR_LATER_ROWS[setting](tokenizer), most=1000)
    assert read(way, TEXTS, bert, function, 3) == bert(list(TEXTS["text"]), **PADDED)["input_ids"]


def test_a_memo_may_set_a_language_that_only_the_last_rows_need(bert):
    source = Dataset.from_dict({"text": [f"row {row}" for row in range(900)], "side": ["right"] * 800 + ["left"] * 100})
    function = with_a_memo(lambda tokenizer, side: setattr(tokenizer, "padding_side", side), most=1000)
    expected = [bert(row["text"], padding_side=row["side"], **PADDED)["input_ids"] for row in source]
    assert read("lazy", source, bert, function, 1) == expected


def test_a_function_may_keep_and_set_up_the_first_processor_that_it_gets(way, bert):
    held = SimpleNamespace(tokenizer=None)

    def function(batch, tokenizer):
        if held.tokenizer is None:
            held.tokenizer, tokenizer.padding_side = tokenizer, "left"
        return {"ids": held.tokenizer(batch["text"], **PADDED)["input_ids"]}

    assert read(way, TEXTS, bert, function, 3) == bert(list(TEXTS["text"]), padding_side="left", **PADDED)["input_ids"]


@pytest.mark.parametrize("way", ["lazy", "stream"])
def test_a_set_up_that_only_a_rare_row_makes_is_refused(way, bert):
    source = TEXTS.map(lambda _, row: {"side": "left" if row == 170 else "right"}, with_indices=True)
    set_up = once(by_a_flag(), FOR_LATER_ROWS["a length"])
    with pytest.raises(ProcFeaturesError, match="Row 170: The function changes the processor only in some calls"):
        read(way, source, bert, tokenizing(lambda tokenizer, side: side == "left" and set_up(tokenizer, side)), 1)


def test_a_refused_function_is_refused_again_until_the_processor_is_set_up(way, bert):
    function = tokenizing(once(by_a_flag(), FOR_LATER_ROWS["a side"]))
    for _ in range(2):
        with pytest.raises(ProcFeaturesError, match=r"It has changed: truncation_side\.$"):
            read(way, TEXTS, bert, function, 3)
    bert.truncation_side = "left"
    assert read(way, TEXTS, bert, function, 3) == bert(list(TEXTS["text"]), **PADDED)["input_ids"]


@pytest.mark.parametrize("change", FOR_LATER_ROWS.values(), ids=FOR_LATER_ROWS)
def test_a_memo_that_the_probe_has_filled_needs_no_set_up(way, change, bert):
    source = TEXTS.map(lambda row: {"text": row["side"]})
    function = with_a_memo(lambda tokenizer, _: change(tokenizer), most=1000)
    assert read(way, source, bert, function, 3) == bert(list(source["text"]), **PADDED)["input_ids"]


@pytest.mark.parametrize("is_put_back", [False, True])
def test_a_memo_of_prompts_must_put_back_what_it_sets_if_texts_are_tokenized_too(way, is_put_back, bert):
    prompts = {}

    def function(batch, tokenizer):
        for side in set(batch["side"]) - set(prompts):
            tokenizer.truncation_side = "left"
            prompts[side] = tokenizer(f"turn {side}", truncation=True, max_length=3)["input_ids"]
            if is_put_back:
                tokenizer.truncation_side = "right"
        texts = tokenizer(batch["text"], truncation=True, **PADDED)["input_ids"]
        return {"ids": texts, "prompt": [prompts[side] for side in batch["side"]]}

    if is_put_back:
        assert read(way, TEXTS, bert, function, 3) == bert(list(TEXTS["text"]), **PADDED)["input_ids"]
    else:
        with pytest.raises(ProcFeaturesError, match="It has changed: truncation_side"):
            read(way, TEXTS, bert, function, 3)


def memo_of_texts(set_up, key=lambda text: text):
    """`set_up` gets the memo, the tokenizer and the side, for each text that the memo lacks."""
    memo = {}

    def function(batch, tokenizer):
        for text, side in zip(batch["text"], batch["side"], strict=True):
            if key(text) not in memo:
                set_up(memo, tokenizer, side)
                memo[key(text)] = tokenizer(text, truncation=True, **PADDED)["input_ids"]
        return {"ids": [memo[key(text)] for text in batch["text"]]}

    return function


def sided(rows):
    sides = ["right", "left", "left"]
    return Dataset.from_list([{"text": f"row {row}", "side": sides[row % 3]} for row in range(rows)])


def while_the_memo_is_empty():
    return lambda memo, tokenizer, _: memo or setattr(tokenizer, "truncation_side", "left")


def for_a_first_miss(is_first):
    return lambda _, tokenizer, __: is_first() and setattr(tokenizer, "truncation_side", "left")


def for_each_new_side():
    seen = {}

    def set_up(_, tokenizer, side):
        if side not in seen:
            seen[side], tokenizer.truncation_side = True, "left"

    return set_up


def by_a_note_of_the_side():
    held = SimpleNamespace(is_left=None)

    def set_up(_, tokenizer, side):
        if held.is_left != (side == "left"):
            held.is_left, tokenizer.truncation_side = side == "left", side

    return set_up


ONCE_IN_A_MISS = [while_the_memo_is_empty, for_each_new_side, by_a_note_of_the_side]
ONCE_IN_A_MISS += [pytest.param(lambda make=make: for_a_first_miss(make()), id=make.__name__) for make in FIRST_CALLS]
# The probe sees all rows of the small source, and only a few of the large one.
SMALL_AND_LARGE = pytest.mark.parametrize(("rows", "size"), [(3, 1000), (900, 3)])


@SMALL_AND_LARGE
@pytest.mark.parametrize("make", ONCE_IN_A_MISS)
def test_a_set_up_that_only_some_misses_make_is_refused(way, rows, size, make, bert):
    with pytest.raises(ProcFeaturesError, match="changes the processor only in some calls"):
        read(way, sided(rows), bert, memo_of_texts(make()), size)


@pytest.mark.parametrize("size", [1, 3, 1000])
@pytest.mark.parametrize("first", [0, 1])
def test_a_switch_is_refused_even_if_it_changes_none_of_the_probe_s_rows(way, size, first, bert):
    held = SimpleNamespace(side=None)

    def set_up(tokenizer, side):
        if held.side != len(side):
            held.side, tokenizer.truncation_side = len(side), side

    with pytest.raises(ProcFeaturesError, match="changes the processor only in some calls"):
        read(way, TEXTS.select(range(first, first + 60)), bert, tokenizing(set_up), size)


def for_each_miss(_, tokenizer, side):
    tokenizer.truncation_side = side


def for_a_miss_that_needs_it(_, tokenizer, side):
    if tokenizer.truncation_side != side:
        tokenizer.truncation_side = side


@SMALL_AND_LARGE
@pytest.mark.parametrize("set_up", [for_each_miss, for_a_miss_that_needs_it])
@pytest.mark.parametrize("key", [str, hash])
def test_a_memo_that_sets_the_processor_for_each_miss_is_right_in_a_second_call(way, rows, size, set_up, key, bert):
    function = memo_of_texts(set_up, key)
    assert read(way, sided(rows), bert, function, size) == bert(list(sided(rows)["text"]), **PADDED)["input_ids"]
    longer = sided(30).map(lambda row: {"text": "a b c d e f g h " + row["text"]})
    found = read(way, longer, bert, function, size)
    for row, ids in zip(longer, found, strict=True):
        bert.truncation_side = row["side"]
        assert ids == bert(row["text"], truncation=True, **PADDED)["input_ids"]


@pytest.mark.parametrize(("source", "counts_misses"), [(sided(3), False), (sided(300), True)])
def test_a_cache_of_files_may_set_the_processor_for_each_miss(way, source, counts_misses, tmp_path, bert):
    counts = Counter()

    def function(batch, tokenizer):
        for text in batch["text"]:
            if not (tmp_path / text).exists():
                if counts_misses:
                    counts["misses"] += 1
                tokenizer.truncation_side = "left"
                (tmp_path / text).write_text(json.dumps(tokenizer(text, **PADDED)["input_ids"]))
        return {"ids": [json.loads((tmp_path / text).read_text()) for text in batch["text"]]}

    size = 1000 if way == "stored" else 3
    assert read(way, source, bert, function, size) == bert(list(source["text"]), **PADDED)["input_ids"]


OF_THE_BACKEND = {
    "truncation": lambda backend: backend.enable_truncation(64),
    "padding": lambda backend: backend.enable_padding(length=2),
    "encode_special_tokens": lambda backend: setattr(backend, "encode_special_tokens", True),
    "model.max_input_chars_per_word": lambda backend: setattr(backend.model, "max_input_chars_per_word", 50),
}


def through_the_backend(is_due, change):
    def function(batch, tokenizer):
        if is_due():
            change(tokenizer.backend_tokenizer)
        return {"ids": [tokenizer.backend_tokenizer.encode(text).ids[:3] for text in batch["text"]]}

    return function


@pytest.mark.parametrize("name", OF_THE_BACKEND)
def test_the_rust_tokenizer_must_be_set_in_every_call_too(way, name, bert):
    expected = [ids[:3] for ids in bert(list(TEXTS["text"]))["input_ids"]]
    assert read(way, TEXTS, bert, through_the_backend(lambda: True, OF_THE_BACKEND[name]), 3) == expected
    with pytest.raises(ProcFeaturesError, match=f"It has changed: {name}"):
        read(way, TEXTS, bert, through_the_backend(by_a_flag(), OF_THE_BACKEND[name]), 3)


def beside_a_lock(set_up):
    """A lock may guard a store, so the memo's entries cannot be hidden."""
    lock, totals = threading.Lock(), Counter()

    def locked(memo, tokenizer, side):
        with lock:
            totals["letters"] += len(side)
            set_up(memo, tokenizer, side)

    return locked


@pytest.mark.parametrize("set_up", [for_each_miss, for_a_miss_that_needs_it])
def test_a_memo_that_cannot_be_hidden_is_tried_on_further_rows(way, set_up, bert):
    found = read(way, sided(900), bert, memo_of_texts(beside_a_lock(set_up)), 3)
    assert found == bert(list(sided(900)["text"]), **PADDED)["input_ids"]


@SMALL_AND_LARGE
@pytest.mark.parametrize("make", ONCE_IN_A_MISS[:3])
def test_a_memo_that_cannot_be_hidden_hides_no_set_up(way, rows, size, make, bert):
    with pytest.raises(ProcFeaturesError, match="changes the processor only in some calls"):
        read(way, sided(rows), bert, memo_of_texts(beside_a_lock(make())), size)


def test_a_function_that_keeps_its_first_processor_must_not_use_another(way, bert):
    held = SimpleNamespace(tokenizer=None)

    def set_up(_, tokenizer, __):
        if held.tokenizer is None:
            held.tokenizer, tokenizer.truncation_side = tokenizer, "left"

    with pytest.raises(ProcFeaturesError, match="It has changed: truncation_side"):
        read(way, TEXTS, bert, memo_of_texts(set_up), 3)


def test_a_new_attribute_is_a_set_up_too(way, bert):
    function = tokenizing(once(by_a_flag(), lambda tokenizer: setattr(tokenizer, "longest", 6)))
    with pytest.raises(ProcFeaturesError, match="It has changed: longest"):
        read(way, TEXTS, bert, function, 3)


@pytest.mark.filterwarnings("ignore:Skipped 20 of 60 rows")
@pytest.mark.parametrize("way", ["stored", "stream"])
def test_a_function_may_fail_on_bad_rows_before_its_set_up(way, bert):
    calls = Counter()

    def function(batch, tokenizer):
        calls["all"] += 1
        texts = [text.strip() for text in batch["text"]]
        tokenizer.truncation_side = "left"
        return {"ids": tokenizer(texts, truncation=True, max_length=3)["input_ids"]}

    source = Dataset.from_dict({"text": [None, "one two", "two one"] * 20})
    source = source.to_iterable_dataset() if way == "stream" else source
    processed = map_with_processor(source, bert, function=function, on_error="skip")
    assert [row["ids"].tolist() for row in processed] == bert(["two", "one"] * 20)["input_ids"]


def test_a_setting_may_get_its_first_value_back_in_another_type(way, mapped):
    calls = Counter()

    def function(batch, processor):
        calls["all"] += 1
        (size,) = batch["size"]
        if processor.size["height"] != size:
            processor.size, processor.image_mean = {"width": size, "height": size}, [0.5, 0.5, 0.5]
        return {"x": [processor(np.zeros((8, 8, 3), np.uint8), do_resize=True)["pixel_values"][0].shape[-1]]}

    source = Dataset.from_dict({"size": [224, 32, 32] * 10})
    assert [row["x"].item() for row in mapped(way, source, function)] == list(source["size"])


def test_a_memo_is_hidden_even_if_the_working_folder_has_just_changed(way, tmp_path, monkeypatch, bert):
    monkeypatch.chdir(tmp_path)
    source = Dataset.from_dict({"text": ["cat", "dog"] * 20, "side": ["left"] * 40})
    found = read(way, source, bert, memo_of_texts(for_each_miss), 1)
    assert found == bert(list(source["text"]), **PADDED)["input_ids"]


def test_adding_a_token_in_every_call_does_not_hide_one_that_is_added_once(way, bert):
    add_once = once(by_a_flag(), FOR_LATER_ROWS["a token"])
    function = tokenizing(lambda tokenizer, side: (tokenizer.add_tokens(["<pad>"]), add_once(tokenizer, side)))
    with pytest.raises(ProcFeaturesError, match="It has changed: added_tokens"):
        read(way, TEXTS, bert, function, 3)


def test_setting_one_side_in_every_call_does_not_hide_that_the_other_is_set_once(way, mapped, numbers):
    is_first = by_a_flag()

    def function(batch, processor):
        processor.size["height"] = 32
        if is_first():
            processor.size["width"] = 32
        return {"x": processor(np.zeros((8, 8, 3), np.uint8))["pixel_values"]}

    with pytest.raises(ProcFeaturesError, match="It has changed: size"):
        mapped(way, numbers(), function)


@pytest.mark.parametrize("flag", [True, [101]])
def test_a_flag_among_a_memo_s_entries_is_not_hidden_with_them(way, flag, bert):
    memo = {}

    def function(batch, tokenizer):
        (text,) = batch["text"]
        if text not in memo:
            if "prefix" not in memo:
                tokenizer.truncation_side = "left"
                memo["prefix"] = flag
            memo[text] = tokenizer(text)["input_ids"]
        return {"ids": [memo[text]]}

    with pytest.raises(ProcFeaturesError, match="It has changed: truncation_side"):
        read(way, TEXTS, bert, function, 1)
