"""A function may keep memos, counters and tables, and the check leaves them whole."""

import array
import bisect
import functools
import itertools
import tempfile
import threading
import time
from collections import Counter, OrderedDict, defaultdict, deque
from concurrent.futures import ThreadPoolExecutor
from operator import attrgetter, itemgetter
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from datasets import Dataset

from procfeatures import Preprocessor, map_with_processor

pytestmark = pytest.mark.slow
ANY = transformers.ViTImageProcessor(do_resize=False)
# Neither the probe nor a hit processes these rows.
RARE, ALSO_RARE = 41, 71
# Each of two workers meets only one of the new names, so that neither sees a clash.
NAMES = Dataset.from_dict({"name": [{71: "owl", 170: "eel"}.get(row, "cat") for row in range(200)]})


@pytest.mark.parametrize("num_proc", [None, 2])
def test_a_function_may_count_memoize_and_load_on_first_use(num_proc, numbers):
    squares, counts, loads, model = {}, Counter(), [], None

    def function(batch, _):
        nonlocal model
        if model is None:
            loads.append(1)
            model = {"bias": 1}
        (row,) = batch["row"]
        counts["rows"] += 1
        return {"x": [squares.setdefault(row, row**2) + model["bias"]]}

    processed = map_with_processor(numbers(), ANY, function=function, num_proc=num_proc)
    assert processed[:]["x"].tolist() == [row**2 + 1 for row in range(100)]
    assert len(loads) == 1 and counts["rows"] >= len(squares) >= (100 if num_proc is None else 4)


def test_a_check_leaves_the_random_draws_and_loads_no_model_again(mapped, numbers):
    def draws(keeps_notes):
        squares, models, loads = {}, {}, itertools.count()

        def function(batch, _):
            (row,) = batch["row"]
            if keeps_notes:
                squares.setdefault(row, row**2)
            if row == RARE and not models:
                models["rare"] = torch.nn.Dropout(next(loads))
            return {"x": torch.rand(1)}

        lazy = mapped("lazy", numbers(), function)
        torch.manual_seed(0)
        return [row["x"].item() for row in lazy], next(loads)

    assert draws(True) == draws(False) and draws(True)[1] == 1


def test_the_training_loop_may_change_what_the_function_reads(mapped, numbers):
    settings = SimpleNamespace(size=0, calls=0)

    def function(batch, _):
        settings.calls += 1
        return {"x": [settings.size]}

    lazy = mapped("lazy", numbers(150), function)
    for row in range(150):
        settings.size = row
        assert lazy[row]["x"] == row


@pytest.mark.parametrize("is_another_dataset", [False, True])
def test_a_check_waits_for_the_calls_of_other_threads(is_another_dataset, mapped, numbers):
    squares, started, seen = {}, threading.Event(), []

    def function(batch, _):
        (row,) = batch["row"]
        if row == RARE:
            started.set()
            time.sleep(0.3)
        elif row == ALSO_RARE:
            squares[row] = row**2
        if row in (RARE, ALSO_RARE):
            seen.append(row)
        return {"x": [row]}

    lazy = mapped("lazy", numbers(), function)
    other = mapped("lazy", numbers(), function) if is_another_dataset else lazy
    with ThreadPoolExecutor(1) as pool:
        slow = pool.submit(other.__getitem__, RARE)
        started.wait()
        assert lazy[ALSO_RARE]["x"] == ALSO_RARE and slow.result()["x"] == RARE
    assert seen[:3] == [ALSO_RARE, RARE, ALSO_RARE]


@pytest.mark.parametrize("most", [None, 8])
def test_what_a_memo_has_loaded_is_not_loaded_again(way, most, values, for_each_name):
    loads = itertools.count()

    @functools.lru_cache(most)
    def model(name):
        return torch.nn.Linear(1, 1 + next(loads))

    assert values(way, NAMES, for_each_name(lambda name: model(name).in_features), 4) == [1] * 200
    assert next(loads) == 3


@pytest.mark.parametrize("size", [20, 32, 40])
def test_a_log_that_is_flushed_holds_only_what_the_function_put_in(way, size, values, numbers):
    pending, flushed = [], []

    def function(batch, _):
        pending.extend([*batch["row"], *({"row": row} for row in batch["row"])])
        if len(pending) >= 3 * size:
            flushed.extend(pending)
            pending.clear()
        return {"x": batch["row"]}

    assert values(way, numbers(200), function, 16) == list(range(200))
    assert set(map(type, flushed)) == {int, dict}


@pytest.mark.parametrize("keeps_a_log", [False, True])
def test_a_coin_that_cannot_be_seeded_is_not_taken_for_state(way, keeps_a_log, values, numbers):
    for _ in range(8):
        log = []

        def function(batch, _, log=log):
            log.extend(row for row in batch["row"] if keeps_a_log and row % 7 == 0)
            return {"x": [int(np.random.default_rng().random() < 0.5) for _ in batch["row"]]}

        assert set(values(way, numbers(30), function, 1)) == {0, 1}


def test_a_cache_that_drops_its_oldest_entries(way, values, numbers):
    squares = {}

    def square(row):
        if row not in squares and len(squares) == 20:
            del squares[next(iter(squares))]
        return squares.setdefault(row, row**2)

    found = values(way, numbers(200), lambda batch, _: {"x": list(map(square, batch["row"]))}, 32)
    assert found == [row**2 for row in range(200)]


def mapped_zeros(length):
    with tempfile.TemporaryFile() as file:
        return np.memmap(file, np.int64, "w+", shape=length)


@pytest.mark.parametrize("zeros", [np.zeros, torch.zeros, mapped_zeros])
@pytest.mark.parametrize(("size", "length"), [(1, 8), (5, 8), (5, 500_000)])
def test_a_cache_whose_values_are_in_an_array(way, zeros, size, length, values):
    slots, cache = {}, zeros(length)

    def cached(number):
        if number not in slots:
            slots[number] = len(slots) if len(slots) < 8 else slots.pop(next(iter(slots)))
            cache[slots[number]] = number
        return int(cache[slots[number]])

    given = np.random.default_rng(0).integers(1, 13, 600).tolist()
    source = Dataset.from_dict({"row": given})
    assert values(way, source, lambda batch, _: {"x": list(map(cached, batch["row"]))}, size) == given


class Switcher:
    """Switches a model that we cannot watch, but only when it needs to."""

    def __init__(self):
        self.language, self.model = None, np.zeros(1, np.int64)

    def __call__(self, batch, _):
        return {"x": list(map(self.value, batch["language"]))}

    def value(self, language):
        if language != self.language:
            self.model[0] = self.language = language
        return int(self.model[0])


@pytest.mark.parametrize("size", [1, 32])
def test_switching_a_model_only_when_needed(way, size, values):
    for seed in range(4):
        languages = np.random.default_rng(seed).integers(3, size=200).tolist()
        assert values(way, Dataset.from_dict({"language": languages}), Switcher(), size) == languages


def test_a_cache_that_is_all_in_shared_memory_may_be_counted(way, values, numbers):
    cache, calls = torch.zeros(100, dtype=torch.int64).share_memory_(), Counter()

    def function(batch, _):
        (row,) = batch["row"]
        calls["all"] += 1
        if not cache[row]:
            cache[row] = row + 1
        return {"x": [int(cache[row])]}

    assert values(way, numbers(), function, 1) == list(range(1, 101))


def for_each_text(value):
    return lambda batch, _: {"x": list(map(value, batch["text"], batch["row"], batch["path"]))}


def texts(distinct):
    rows = range(400)
    return Dataset.from_dict(
        {"text": [f"text {row % distinct}" for row in rows], "row": rows, "path": [f"{row}.txt" for row in rows]}
    )


@pytest.mark.parametrize("size", [1, 16])
def test_a_memo_may_give_values_that_are_also_in_the_row(way, size, values):
    cleaned = {}
    predict = functools.cache(lambda text: int(text[5:]))

    def value(text, row, path):
        return (predict(text) == row) + len(cleaned.setdefault(path, text.strip()))

    wanted = [(row < 50) + len(f"text {row % 50}") for row in range(400)]
    assert values(way, texts(50), for_each_text(value), size) == wanted


def test_a_memo_of_floats_may_round_differently_in_another_batch(way, values):
    scores = {}

    def function(batch, _):
        missing = [text for text in batch["text"] if text not in scores]
        scores.update(dict.fromkeys(missing, 1 + 1e-12 * len(missing)))
        return {"x": [scores[text] for text in batch["text"]]}

    assert values(way, texts(50), function, 16) == pytest.approx([1] * 400)


@pytest.mark.parametrize("size", [1, 16])
@pytest.mark.parametrize("notes_each_file", [False, True])
def test_annotations_may_be_loaded_into_a_defaultdict_file_by_file(way, size, notes_each_file, values, numbers):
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


@pytest.mark.parametrize("make_box", [int, float, object])
def test_annotations_are_not_loaded_twice(way, make_box, values, numbers):
    assert values(way, numbers(1200), Annotations(defaultdict(list), make_box), 16) == [1] * 1200


def test_annotations_are_not_loaded_twice_into_lists_that_were_made_beforehand(way, values, numbers):
    function = Annotations({row: [] for row in range(1200)}, float)
    assert values(way, numbers(1200), function, 16) == [1] * 1200


def test_a_lexicon_may_load_on_first_use_and_take_in_unknown_words(way, values, numbers):
    lexicon, languages = {}, SimpleNamespace(last=-1)

    def look_up(row):
        while languages.last < row // 100:
            languages.last += 1
            lexicon.update({languages.last * 100 + word: 1 for word in range(0, 100, 2)})
        return lexicon.setdefault(row, 0)

    found = values(way, numbers(300), lambda batch, _: {"x": list(map(look_up, batch["row"]))}, 4)
    assert found == [1, 0] * 150


@pytest.mark.parametrize("notes_languages", [False, True])
def test_a_lexicon_may_load_without_a_variable_to_say_so(way, notes_languages, values, numbers):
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


@pytest.mark.parametrize("size", [1, 5])
def test_classes_may_be_numbered_on_the_side(way, size, values, for_each_name):
    ids = {}
    function = for_each_name(lambda name: ids.setdefault(name, len(ids)) * 0 + len(name))
    assert values(way, NAMES, function, size) == [3] * 200 and ids == {"cat": 0, "owl": 1, "eel": 2}


@pytest.mark.parametrize("size", [1, 5])
def test_a_cache_may_need_every_place_of_its_array(way, size, values, numbers):
    slots, cache = {}, np.zeros(150, np.int64)

    def cached(row):
        if row not in slots:
            slots[row] = len(slots)
            cache[slots[row]] = row
        return int(cache[slots[row]])

    assert values(way, numbers(150), lambda batch, _: {"x": list(map(cached, batch["row"]))}, size) == list(range(150))


@pytest.mark.parametrize(("size", "most"), [(1, 2), (1, 101), (5, 10), (5, 40), (16, 32)])
def test_a_cache_with_a_queue_of_its_keys(way, size, most, values):
    squares, queue = {}, deque()

    def square(row):
        if row not in squares:
            if len(queue) == most:
                del squares[queue.popleft()]
            squares[row] = row**2
            queue.append(row)
        return squares[row]

    given = [row - row % 3 // 2 * 4 for row in range(400)]
    found = values(
        way, Dataset.from_dict({"row": given}), lambda batch, _: {"x": list(map(square, batch["row"]))}, size
    )
    assert found == [row**2 for row in given] and list(queue) == list(squares) and set(map(type, queue)) == {int}


@pytest.mark.parametrize("note", [True, None, 300])
def test_a_file_that_is_noted_as_loaded_is_not_added_up_twice(way, note, values, numbers):
    totals, names, loaded = np.zeros(1200, np.int64), {}, {}

    def total(row):
        if (file := row // 300) not in loaded:
            totals[file * 300 : file * 300 + 300] += 1
            names.update((each, f"row {each}") for each in range(file * 300, file * 300 + 300))
            loaded[file] = note
        return int(totals[row])

    assert values(way, numbers(1200), lambda batch, _: {"x": list(map(total, batch["row"]))}, 16) == [1] * 1200


class ListedCache:
    """Keeps the order of use in a list. Each call makes its key anew, so equal keys are different objects."""

    def __init__(self, most):
        self.most, self.values, self.order = most, {}, []

    def __call__(self, row):
        if (key := f"row {row}") in self.values:
            self.order.remove(key)
        else:
            if len(self.values) == self.most:
                del self.values[self.order.pop(0)]
            self.values[key] = row
        self.order.append(key)
        return self.values[key]

    def is_whole(self):
        return sorted(self.order) == sorted(self.values)


class CacheOfBytes:
    def __init__(self, most):
        self.most, self.values, self.used = 8 * most, OrderedDict(), 0

    def __call__(self, row):
        if row not in self.values:
            while self.used + 8 > self.most:
                self.used -= self.values.popitem(last=False)[1].nbytes
            self.values[row] = np.array([row])
            self.used += 8
        return int(self.values[row][0])

    def is_whole(self):
        """A check that happens to fill the cache may leave a few entries counted twice."""
        return 0 <= self.used // 8 - len(self.values) <= 4


class CacheWithFreePlaces:
    def __init__(self, most):
        self.places, self.free, self.values = OrderedDict(), list(range(most)), np.zeros(most, np.int64)

    def __call__(self, row):
        if row not in self.places:
            self.places[row] = self.free.pop() if self.free else self.places.popitem(last=False)[1]
            self.values[self.places[row]] = row
        self.places.move_to_end(row)
        return int(self.values[self.places[row]])

    def is_whole(self):
        return sorted([*self.places.values(), *self.free]) == list(range(len(self.values)))


@pytest.mark.parametrize("kind", [ListedCache, CacheOfBytes, CacheWithFreePlaces])
@pytest.mark.parametrize(("size", "most"), [(1, 20), (16, 8), (16, 20), (16, 64), (16, 1000)])
def test_a_cache_that_keeps_its_own_accounts(way, kind, size, most, values):
    cache, given = kind(most), np.random.default_rng(0).integers(150, size=400).tolist()
    found = values(way, Dataset.from_dict({"row": given}), lambda batch, _: {"x": list(map(cache, batch["row"]))}, size)
    assert found == given and cache.is_whole()


@pytest.mark.parametrize("make", [lambda row: np.ones(10 + row % 3 * 5000), lambda row: torch.eye(3).to_sparse()])
def test_a_memo_of_large_or_sparse_arrays(way, make, values):
    memo, given = {}, [row % 100 - row % 7 for row in range(300)]

    def function(batch, _):
        return {"x": [len(memo.setdefault(row, make(row))) for row in batch["row"]]}

    assert values(way, Dataset.from_dict({"row": given}), function, 16) == [len(make(row)) for row in given]


class Ring:
    def __init__(self):
        self.slots, self.owners, self.table, self.misses = {}, [None] * 8, np.zeros(8, int), 0

    def __call__(self, row):
        if row not in self.slots:
            slot = self.misses % 8
            self.misses += 1
            self.slots.pop(self.owners[slot], None)
            self.owners[slot], self.slots[row], self.table[slot] = row, slot, row
        return int(self.table[self.slots[row]])

    def is_whole(self):
        return sorted(self.owners) == sorted(self.slots)


class WithABudget:
    def __init__(self):
        self.values, self.used = OrderedDict(), 0

    def __call__(self, row):
        if row not in self.values:
            while self.used + row > 150:
                self.used -= self.values.popitem(last=False)[0]
            self.values[row] = row
            self.used += row
        self.values.move_to_end(row)
        return self.values[row]

    def is_whole(self):
        return self.used == sum(self.values)


@pytest.mark.parametrize("size", [1, 8])
@pytest.mark.parametrize("kind", [Ring, WithABudget])
def test_a_small_cache_that_is_soon_full(kind, size, values):
    for seed in range(8):
        cache, counts, given = kind(), Counter(), np.random.default_rng(seed).integers(1, 60, size=640).tolist()
        source = Dataset.from_dict({"row": given})

        def function(batch, _, cache=cache, counts=counts):
            counts.update(batch["row"])
            return {"x": list(map(cache, batch["row"]))}

        assert values("lazy", source, function, size) == given and cache.is_whole()


def test_a_counter_that_paces_requests_holds_only_real_counts(way, values, numbers):
    state, counts = SimpleNamespace(requests=0), []

    def function(batch, _):
        state.requests += 1
        counts.append(state.requests)
        return {"x": batch["row"]}

    assert values(way, numbers(200), function, 1) == list(range(200)) and counts == list(range(1, len(counts) + 1))


class KeysAndValues:
    """A cache in two collections, which it replaces for each new key."""

    def __init__(self, make):
        self.make, self.keys, self.values = make, make([-1]), make([1])

    def __call__(self, row):
        if row not in self.keys:
            self.keys = self.make([*map(int, self.keys), row])
            self.values = self.make([*map(int, self.values), row**2])
        return int(self.values[list(self.keys).index(row)])


class KeysOfAnArray:
    def __init__(self):
        self.keys, self.values = [], np.zeros(60, np.int64)

    def __call__(self, row):
        if row not in self.keys:
            self.values[len(self.keys)] = row**2
            self.keys = [*self.keys, row]
        return int(self.values[self.keys.index(row)])


class ListOfRecords:
    def __init__(self, most):
        self.most, self.records = most, []

    def __call__(self, row):
        if all(record["row"] != row for record in self.records):
            if len(self.records) == self.most:
                del self.records[0]
            self.records.append({"row": row, "square": row**2})
        return next(record["square"] for record in self.records if record["row"] == row)


class ReplacedMemo:
    def __init__(self, most):
        self.most, self.squares = most, {}

    def __call__(self, row):
        if row not in self.squares:
            self.squares = {**(self.squares if len(self.squares) < self.most else {}), row: row**2}
        return self.squares[row]


GROWING = {
    "lists": lambda: KeysAndValues(list),
    "arrays": lambda: KeysAndValues(np.array),
    "tensors": lambda: KeysAndValues(torch.tensor),
    "keys of an array": KeysOfAnArray,
    "records": lambda: ListOfRecords(1000),
    "the last records": lambda: ListOfRecords(20),
    "a dict": lambda: ReplacedMemo(1000),
    "a dict that is emptied": lambda: ReplacedMemo(20),
}


@pytest.mark.parametrize("size", [1, 16])
@pytest.mark.parametrize("make", GROWING.values(), ids=GROWING)
def test_a_cache_may_find_its_values_by_their_place(way, size, make, values):
    cache, given = make(), [*range(60), *np.random.default_rng(0).integers(60, size=240).tolist()]
    given.sort(key=lambda row: row // 10)
    found = values(way, Dataset.from_dict({"row": given}), lambda batch, _: {"x": list(map(cache, batch["row"]))}, size)
    assert found == [row**2 for row in given]


@pytest.mark.parametrize("size", [1, 5])
def test_classes_may_be_collected_on_the_side_in_any_collection(way, size, values, for_each_name):
    found = SimpleNamespace(names=("cat",), array=np.array(["cat"]), id2label={0: "cat"}, categories=[(0, "cat")])

    def length(name):
        if name not in found.names:
            found.id2label[len(found.names)] = name
            found.categories.append((len(found.names), name))
            found.names = (*found.names, name)
            found.array = np.append(found.array, name)
        return len(name)

    assert values(way, NAMES, for_each_name(length), size) == [3] * 200
    wanted = ["cat", "owl", "eel"]
    assert list(found.names) == found.array.tolist() == wanted and set(map(type, found.names)) == {str}
    assert list(found.id2label.items()) == found.categories == list(enumerate(wanted))


def test_a_variable_may_switch_to_a_longer_table(way, values, for_each_name):
    tables = {"cat": ["cat"], "owl": ["cat", "owl"], "eel": ["cat", "owl", "eel"]}
    state = SimpleNamespace(name="cat", table=tables["cat"])

    def place(name):
        if name != state.name:
            state.name, state.table = name, tables[name]
        assert state.table is tables[name] or name in state.table
        return state.table.index(name)

    assert values(way, NAMES, for_each_name(place), 1) == [list(tables).index(name) for name in NAMES["name"]]
    assert list(map(len, tables.values())) == [1, 2, 3]


# The new classes come in no order, and some twice in a batch.
ANIMALS = ["cat"] * 140 + ["horse", "cat", "ox", "zebras", "ox", "elephant", "bird", "horse"] * 8


def code_of(name):
    return sum(map(ord, name)) * 7 % 1009


class CountsInAnArray:
    def __init__(self, make, add):
        self.names, self.add, self.counts = make([]), add, np.zeros(0, int)

    def __call__(self, name):
        if name not in list(self.names):
            self.names = self.add(self.names, name)
            self.counts = np.append(self.counts, 0)
        self.counts[list(self.names).index(name)] += 1
        return len(name)

    def kept(self):
        return sorted(self.names), set(map(type, self.names)), len(self.counts)


class RowsOfATable:
    def __init__(self, stack):
        self.stack, self.slots, self.table = stack, {}, stack([torch.zeros(0, 2)])

    def __call__(self, name):
        if name not in self.slots:
            self.slots[name] = len(self.slots)
            self.table = self.stack([self.table, torch.tensor([[len(name), 1.0]])])
        return int(self.table[self.slots[name], 0])

    def kept(self):
        return {name: self.table[slot].tolist() for name, slot in self.slots.items()}, len(self.table)


class SortedCodes:
    def __init__(self):
        self.codes, self.lengths = np.zeros(0, np.int32), np.zeros(0)

    def __call__(self, name):
        at = np.searchsorted(self.codes, code_of(name))
        if at == len(self.codes) or self.codes[at] != code_of(name):
            self.codes = np.insert(self.codes, at, code_of(name))
            self.lengths = np.insert(self.lengths, at, len(name))
        return int(self.lengths[at])

    def kept(self):
        return self.codes.dtype, self.codes.tolist(), self.lengths.tolist()


class Positions:
    def __init__(self):
        self.positions = np.arange(1, 3)

    def __call__(self, name):
        while self.positions[-1] < len(name):
            assert self.positions[-1] > 0
            self.positions = np.append(self.positions, self.positions[-1] + 1)
        return int(self.positions[len(name) - 1])

    def kept(self):
        return self.positions.dtype, self.positions.tolist()


class CountsOfAMemo:
    def __init__(self):
        self.upper, self.counts = {}, Counter(total=0)

    def __call__(self, name):
        number = list(dict.fromkeys(ANIMALS)).index(name)
        if number not in self.upper:
            self.upper[number] = name.upper()
        self.counts[self.upper[number]] += 1
        return len(self.upper[number])

    def kept(self):
        return self.upper, sorted(self.counts)


class WrittenOnEveryCall:
    def __init__(self):
        self.slots, self.table = {}, np.zeros(len(set(ANIMALS)), int)

    def __call__(self, name):
        self.table[self.slots.setdefault(name, len(self.slots))] = code_of(name)
        return len(name)

    def kept(self):
        return sorted((name, self.table[slot]) for name, slot in self.slots.items())


SIDE_BY_SIDE = {
    "a table that every call writes to": WrittenOnEveryCall,
    "counts by a list": lambda: CountsInAnArray(list, lambda names, name: names.append(name) or names),
    "counts by a new list": lambda: CountsInAnArray(list, lambda names, name: [*names, name]),
    "counts by an array": lambda: CountsInAnArray(lambda none: np.array(none, str), np.append),
    "counts by an array made anew": lambda: CountsInAnArray(np.array, lambda names, name: np.array([*names, name])),
    "rows of an array": lambda: RowsOfATable(np.vstack),
    "rows of a tensor": lambda: RowsOfATable(torch.cat),
    "sorted codes": SortedCodes,
    "positions": Positions,
    "counts of a memo": CountsOfAMemo,
}


@pytest.mark.parametrize("size", [1, 16])
@pytest.mark.parametrize("make", SIDE_BY_SIDE.values(), ids=SIDE_BY_SIDE)
def test_collections_that_grow_side_by_side_end_as_in_a_plain_loop(way, size, make, values, for_each_name):
    checked, plain = make(), make()
    assert values(way, Dataset.from_dict({"name": ANIMALS}), for_each_name(checked), size) == list(map(plain, ANIMALS))
    assert checked.kept() == plain.kept()


class Store:
    """A file to which records are appended. Nothing that watches variables can take one back."""

    def __init__(self, folder):
        self.path = folder / "store"
        self.path.touch()

    def __len__(self):
        return self.path.stat().st_size // 8

    def append(self, name):
        with self.path.open("ab") as file:
            file.write(np.int64(code_of(name)).tobytes())

    def __getitem__(self, place):
        return int(np.fromfile(self.path, np.int64)[place])

    def read(self, start, stop):
        """This gives 0 past the end of the file."""
        return int.from_bytes(self.path.read_bytes()[start:stop], "little")


class Row:
    def __init__(self, number):
        self.number = number


def by_a_record(make, place, store):
    records = {}

    def code(name):
        if name not in records:
            store.append(name)
            records[name] = make(len(records))
        return store[place(records[name])]

    return code


def by_a_byte_offset(store):
    starts = {}

    def code(name):
        if name not in starts:
            store.append(name)
            starts[name] = 8 * len(starts)
        return store.read(starts[name], starts[name] + 8)

    return code


def by_a_list_of_ends(store):
    slots, ends = {}, [0]

    def code(name):
        if name not in slots:
            store.append(name)
            slots[name] = len(slots)
            ends.append(ends[-1] + 8)
        return store.read(ends[slots[name]], ends[slots[name] + 1])

    return code


def beside_an_array_and_a_memo(store):
    held = SimpleNamespace(slots={}, upper={}, lengths=np.zeros(0))

    def code(name):
        if name not in held.upper:
            store.append(name)
            held.slots[name], held.upper[name] = len(held.slots), name.upper()
            held.lengths = np.append(held.lengths, len(name))
        return store[held.slots[name]] + int(held.lengths[held.slots[name]]) - len(held.upper[name])

    return code


def by_an_array_of_codes(store):
    held = SimpleNamespace(codes=np.zeros(0, int))

    def code(name):
        if code_of(name) not in held.codes:
            store.append(name)
            held.codes = np.append(held.codes, code_of(name))
        return store[torch.from_numpy(held.codes).tolist().index(code_of(name))]

    return code


def filled_when_the_slot_is_new(store):
    slots = {}

    def code(name):
        slot = slots.setdefault(name, len(slots))
        if slot == len(store):
            store.append(name)
        return store[slot]

    return code


def in_files_named_by_their_slot(store):
    slots = {}

    def code(name):
        path = store.path.with_name(f"{slots.setdefault(name, len(slots))}.txt")
        if not path.exists():
            path.write_text(str(code_of(name)))
        return int(path.read_text())

    return code


def by_sorted_names(make, _):
    held = SimpleNamespace(names=[], codes=make())

    def code(name):
        at = bisect.bisect_left(held.names, name)
        if held.names[at : at + 1] != [name]:
            held.names = [*held.names[:at], name, *held.names[at:]]
            held.codes.insert(at, code_of(name))
        return held.codes[at]

    return code


def with_a_set_of_saved_names(store):
    saved = set()

    def code(name):
        path = store.path.with_name(f"{name}.npy")
        if name in saved:
            return np.load(path)[0]
        np.save(path, np.array([code_of(name)], np.int32))
        saved.add(name)
        return np.int64(code_of(name))

    return code


def with_files_of_the_last_names(store):
    paths = {}

    def code(name):
        for old in [old for old in paths if old not in ("cat", "horse", name)]:
            paths.pop(old).unlink()
        if name not in paths:
            paths[name] = store.path.with_name(name)
            paths[name].write_text(str(code_of(name)))
        return int(paths[name].read_text())

    return code


def loaded_once(_):
    held = SimpleNamespace(loaded=[], codes={})

    def code(name):
        if name not in held.loaded:
            held.codes.setdefault(name, []).append(code_of(name))
            held.loaded = [*held.loaded, name]
        return sum(held.codes[name])

    return code


IN_A_STORE = {
    "loaded once": loaded_once,
    "a tuple": functools.partial(by_a_record, lambda row: (row, 1), itemgetter(0)),
    "a dict": functools.partial(by_a_record, lambda row: {"row": row}, itemgetter("row")),
    "an object": functools.partial(by_a_record, Row, attrgetter("number")),
    "a byte offset": by_a_byte_offset,
    "a list of ends": by_a_list_of_ends,
    "beside an array and a memo": beside_an_array_and_a_memo,
    "an array of codes": by_an_array_of_codes,
    "files named by their slot": in_files_named_by_their_slot,
    "filled when new": filled_when_the_slot_is_new,
    "sorted beside a list": functools.partial(by_sorted_names, list),
    "sorted beside an array": functools.partial(by_sorted_names, lambda: array.array("q")),
    "saved in another dtype": with_a_set_of_saved_names,
    "files that are removed": with_files_of_the_last_names,
}


@pytest.mark.parametrize("size", [1, 16])
@pytest.mark.parametrize("make", IN_A_STORE.values(), ids=IN_A_STORE)
def test_a_cache_stays_in_step_with_a_store_that_cannot_be_put_back(way, size, make, values, for_each_name, tmp_path):
    names = [*ANIMALS, *(f"animal {number * 7 % 20}" for number in range(60))]
    function = for_each_name(make(Store(tmp_path)))
    assert values(way, Dataset.from_dict({"name": names}), function, size) == list(map(code_of, names))
