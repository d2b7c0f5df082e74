"""A dict of first occurrences is refused. A memo, or a table that loads on first use, is not."""

import functools
import itertools
from collections import defaultdict
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from datasets import Dataset
from support.stateful_functions import ANY, NAMES, WAYS, error_in_epoch, for_each_name, mapped, numbers, values

from procfeatures import Preprocessor, ProcFeaturesError

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("most", [None, 8])
def test_what_a_memo_has_loaded_is_not_loaded_again(way, most):
    loads = itertools.count()

    @functools.lru_cache(most)
    def model(name):
        return torch.nn.Linear(1, 1 + next(loads))

    assert values(way, NAMES, for_each_name(lambda name: model(name).in_features), 4) == [1] * 200
    assert next(loads) == 3


@pytest.mark.parametrize("way", WAYS)
def test_a_cache_that_drops_its_oldest_entries(way):
    squares = {}

    def square(row):
        if row not in squares and len(squares) == 20:
            del squares[next(iter(squares))]
        return squares.setdefault(row, row**2)

    found = values(way, numbers(200), lambda batch, _: {"x": list(map(square, batch["row"]))}, 32)
    assert found == [row**2 for row in range(200)]


def flags_by_id():
    first = {}
    return lambda text, row, path: first.setdefault(text, row) != row


def flags_by_path():
    first = {}
    return lambda text, row, path: first.setdefault(hash(text.lower()), (path, 0)) == (path, 0)


def flags_by_groups():
    groups = defaultdict(list)
    return lambda text, row, path: groups[text].append(row) or groups[text][0] < row


def flags_and_kept_rows():
    first, kept = {}, []

    def is_duplicate(text, row, path):
        if text not in first:
            first[text] = row
            kept.append(row)
        return first[text] != row

    return is_duplicate


def for_each_text(value):
    return lambda batch, _: {"x": list(map(value, batch["text"], batch["row"], batch["path"]))}


def texts(distinct):
    rows = range(400)
    return Dataset.from_dict(
        {"text": [f"text {row % distinct}" for row in rows], "row": rows, "path": [f"{row}.txt" for row in rows]}
    )


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("size", [1, 16])
@pytest.mark.parametrize("make", [flags_by_id, flags_by_path, flags_by_groups, flags_and_kept_rows])
def test_flagging_duplicates_is_refused_even_if_there_is_only_one(way, size, make):
    source = texts(400).map(lambda row: {"text": "text 99" if row["row"] == 333 else row["text"]})
    with pytest.raises(ProcFeaturesError, match="remembers earlier batches"):
        values(way, source, for_each_text(make()), size)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("size", [1, 16])
def test_a_memo_whose_keys_leave_out_an_input_is_refused(way, size):
    first = {}
    function = for_each_text(lambda text, row, path: first.setdefault(text, row + 1000))
    with pytest.raises(ProcFeaturesError, match="remembers earlier batches"):
        values(way, texts(300), function, size)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("size", [1, 16])
def test_a_memo_may_give_values_that_are_also_in_the_row(way, size):
    cleaned = {}
    predict = functools.cache(lambda text: int(text[5:]))

    def value(text, row, path):
        return (predict(text) == row) + len(cleaned.setdefault(path, text.strip()))

    wanted = [(row < 50) + len(f"text {row % 50}") for row in range(400)]
    assert values(way, texts(50), for_each_text(value), size) == wanted


@pytest.mark.parametrize("way", WAYS)
def test_a_memo_of_floats_may_round_differently_in_another_batch(way):
    scores = {}

    def function(batch, _):
        missing = [text for text in batch["text"] if text not in scores]
        scores.update(dict.fromkeys(missing, 1 + 1e-12 * len(missing)))
        return {"x": [scores[text] for text in batch["text"]]}

    assert values(way, texts(50), function, 16) == pytest.approx([1] * 400)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("size", [1, 16])
@pytest.mark.parametrize("notes_each_file", [False, True])
def test_annotations_may_be_loaded_into_a_defaultdict_file_by_file(way, size, notes_each_file):
    labels, loaded, last = defaultdict(list), set(), SimpleNamespace(file=-1)

    def load(file):
        for row in range(file * 50, file * 50 + 50):
            labels[row].append(row % 3 + 1)

    def total(row):
        if notes_each_file and row // 50 not in loaded:
            load(row // 50)
            loaded.add(row // 50)
        while not notes_each_file and last.file < row // 50:
            last.file += 1
            load(last.file)
        return sum(labels[row])

    found = values(way, numbers(300), lambda batch, _: {"x": list(map(total, batch["row"]))}, size)
    assert found == [row % 3 + 1 for row in range(300)]


def test_a_memo_keeps_its_order():
    squares, given = {}, np.random.default_rng(0).integers(100, size=300).tolist()
    prepare = Preprocessor(ANY, function=lambda batch, _: {"x": [squares.setdefault(*batch["row"] * 2)]})
    for row in given:
        prepare({"row": row})
    assert list(squares) == list(dict.fromkeys(given))


class Annotations:
    """Loads each file's boxes when one of its rows is first seen. Loading a file twice would double them."""

    def __init__(self, boxes, make_box):
        self.boxes, self.make_box, self.loaded = boxes, make_box, {}

    def __call__(self, batch, _):
        for file in {row // 300 for row in batch["row"]} - self.loaded.keys():
            for row in range(file * 300, file * 300 + 300):
                self.boxes[row].append(self.make_box())
            self.loaded[file] = True
        return {"x": [len(self.boxes[row]) for row in batch["row"]]}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("make_box", [int, float, object])
def test_annotations_are_not_loaded_twice(way, make_box):
    assert values(way, numbers(1200), Annotations(defaultdict(list), make_box), 16) == [1] * 1200


@pytest.mark.parametrize("way", WAYS)
def test_annotations_are_not_loaded_twice_into_lists_that_were_made_beforehand(way):
    function = Annotations({row: [] for row in range(1200)}, float)
    assert values(way, numbers(1200), function, 16) == [1] * 1200


def test_a_worker_finds_duplicates_of_the_rows_that_the_probe_has_seen():
    processed = mapped("stream", texts(390), for_each_text(flags_by_id()), batch_size=16)
    assert "remembers earlier batches" in error_in_epoch(processed, workers=2)


@pytest.mark.parametrize("way", WAYS)
def test_a_lexicon_may_load_on_first_use_and_take_in_unknown_words(way):
    lexicon, languages = {}, SimpleNamespace(last=-1)

    def look_up(row):
        while languages.last < row // 100:
            languages.last += 1
            lexicon.update({languages.last * 100 + word: 1 for word in range(0, 100, 2)})
        return lexicon.setdefault(row, 0)

    found = values(way, numbers(300), lambda batch, _: {"x": list(map(look_up, batch["row"]))}, 4)
    assert found == [1, 0] * 150


@pytest.mark.parametrize("way", WAYS)
def test_removing_duplicate_lines_is_refused(way):
    first = {}

    def count_new_lines(text, row, path):
        return sum(first.setdefault(line, row) == row for line in (text, path, path.upper(), path.title()))

    with pytest.raises(ProcFeaturesError, match="remembers earlier batches"):
        values(way, texts(50), for_each_text(count_new_lines), 8)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("notes_languages", [False, True])
def test_a_lexicon_may_load_without_a_variable_to_say_so(way, notes_languages):
    lexicon, languages = {}, set()

    def look_up(row):
        if notes_languages and row // 100 not in languages:
            languages.add(row // 100)
            lexicon.update({row // 100 * 100 + word: 1 for word in range(0, 100, 2)})
        if not lexicon:
            lexicon.update(dict.fromkeys(range(0, 300, 2), 1))
        return lexicon.setdefault(row, 0)

    found = values(way, numbers(300), lambda batch, _: {"x": list(map(look_up, batch["row"]))}, 4)
    assert found == [1, 0] * 150
