"""A function whose outputs depend on earlier batches is refused in every kind of run."""

import bisect
import itertools
import random
import re
import time
from collections import Counter, UserDict, defaultdict
from dataclasses import dataclass, field
from functools import cache, partial
from operator import attrgetter
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from datasets import Dataset

from procfeatures import Preprocessor, ProcFeaturesError, map_with_processor

pytestmark = pytest.mark.slow
ANY = transformers.ViTImageProcessor(do_resize=False)
# Neither the probe nor a hit processes these rows.
RARE, ALSO_RARE = 41, 71


def by_setdefault(known):
    ids = {name: number for number, name in enumerate(known)}
    return lambda name: ids.setdefault(name, len(ids))


def by_defaultdict(known):
    ids = defaultdict(lambda: len(ids), {name: number for number, name in enumerate(known)})
    return lambda name: ids[name]


class Numbering:
    def __init__(self, known):
        self.names, self.calls = list(known), 0

    def __call__(self, name):
        self.calls += 1
        if name not in self.names:
            self.names.append(name)
        return self.names.index(name)


def by_a_counter(known):
    count = 0

    def number(name):
        nonlocal count
        count += name not in known
        return count * (name not in known)

    return number


def by_a_memo(known):
    counter = itertools.count()

    @cache
    def number(name):
        return next(counter)

    return number


def by_sorting(known):
    names = set(known)

    def number(name):
        names.add(name)
        return sorted(names).index(name)

    return number


def by_a_large_vocabulary(known):
    return by_setdefault([*known, *map(str, range(1000))])


def by_a_global(known):
    def number(name):
        global COUNT
        if name not in known:
            COUNT += 1
        return COUNT * (name not in known)

    return number


def by_a_running_maximum(known):
    state = SimpleNamespace(most=1.0)

    def share(name):
        state.most = max(state.most, 1.0 if name in known else 2.0)
        return 1 / state.most

    return share


def by_tensors(known):
    ids = {name: torch.tensor(number) for number, name in enumerate(known)}
    return lambda name: int(ids.setdefault(name, torch.tensor(len(ids))))


def by_records(known):
    records = {name: SimpleNamespace(id=number) for number, name in enumerate(known)}
    return lambda name: records.setdefault(name, SimpleNamespace(id=len(records))).id


def by_a_maximum_beside_a_counter(known):
    state = SimpleNamespace(most=1.0, calls=0)

    def share(name):
        state.calls += 1
        state.most = max(state.most, 1.0 if name in known else 2.0)
        return 1 / state.most

    return share


def by_paths(known):
    number = by_setdefault(map(Path, known))
    return lambda name: number(Path(name))


@dataclass(slots=True)
class InASlot:
    known: list
    ids: UserDict = field(default_factory=UserDict)

    def __call__(self, name):
        return 0 if name in self.known else self.ids.setdefault(name, len(self.ids) + 1)


class Rebound:
    """Gives its variable a new collection for each new name, which `add` makes."""

    def __init__(self, make, add, find, known):
        self.names, self.add, self.find = make(known), add, find

    def __call__(self, name):
        if name not in self.names:
            self.names = self.add(self.names, name)
        return int(self.find(self.names, name))


def place_in(names, name):
    return list(names).index(name)


def by_a_list_made_on_every_call(known):
    names = list(known)

    def number(name):
        nonlocal names
        names = list(dict.fromkeys([*names, name]))
        return names.index(name)

    return number


def by_a_sorted_array_of_codes(known):
    codes = np.array([ord(name[0]) for name in known])

    def number(name):
        nonlocal codes
        codes = np.union1d(codes, [ord(name[0])])
        return int(np.searchsorted(codes, ord(name[0])))

    return number


def by_id2label(known):
    id2label = dict(enumerate(known))

    def number(name):
        if name not in id2label.values():
            id2label[len(id2label)] = name
        return next(number for number, label in id2label.items() if label == name)

    return number


@dataclass
class Category:
    id: int
    name: str


def by_a_list_of_records(make, fields, known):
    categories = [make(id=number, name=name) for number, name in enumerate(known, 1)]

    def number(name):
        if all(label != name for _, label in map(fields, categories)):
            categories.append(make(id=len(categories) + 1, name=name))
        return next(number for number, label in map(fields, categories) if label == name)

    return number


def by_the_place_of_a_key(known):
    names = dict.fromkeys(known)
    return lambda name: names.setdefault(name) or place_in(names, name)


def by_a_sorted_list(known):
    names = sorted(known, reverse=True)

    def number(name):
        if name not in names:
            bisect.insort(names, name, key=lambda each: -ord(each[0]))
        return names.index(name) + 10 * len(names) * (name not in known)

    return number


class ClassesAndTheirIndex:
    def __init__(self, known):
        self.classes = list(known)
        self.class_to_idx = {name: number for number, name in enumerate(known)}

    def __call__(self, name):
        if name not in self.class_to_idx:
            self.classes = sorted([*self.classes, name])
            self.class_to_idx = {name: number for number, name in enumerate(self.classes)}
        return self.class_to_idx[name]


class PlainCategory:
    def __init__(self, id, name):
        self.id, self.name = id, name


def by_numbers_with_counts(known):
    ids, counts, id2label = {}, [], {}

    def number(name):
        if name not in ids:
            ids[name] = len(ids)
            id2label[ids[name]] = name
            counts.append(0)
        counts[ids[name]] += 0
        return ids[name] + len(id2label[ids[name]])

    return number


BY_PLACE = {
    "numbers that are places too": by_numbers_with_counts,
    "a list of plain objects": partial(by_a_list_of_records, PlainCategory, attrgetter("id", "name")),
    "a new list": partial(Rebound, list, lambda names, name: [*names, name], place_in),
    "a new tuple": partial(Rebound, tuple, lambda names, name: (*names, name), place_in),
    "a new sorted list": partial(Rebound, list, lambda names, name: sorted({*names, name}), place_in),
    "a new set": partial(Rebound, set, lambda names, name: names | {name}, lambda all, name: sorted(all).index(name)),
    "a new dict": partial(
        Rebound, lambda known: dict.fromkeys(known, 0), lambda ids, name: ids | {name: len(ids)}, dict.get
    ),
    "a new array": partial(Rebound, np.array, np.append, place_in),
    "a sorted array": by_a_sorted_array_of_codes,
    "a list made on every call": by_a_list_made_on_every_call,
    "id2label": by_id2label,
    "a list of dicts": partial(by_a_list_of_records, dict, dict.values),
    "a list of tuples": partial(by_a_list_of_records, lambda id, name: (id, name), tuple),
    "a list of objects": partial(by_a_list_of_records, Category, attrgetter("id", "name")),
    "the place of a key": by_the_place_of_a_key,
    "a sorted list": by_a_sorted_list,
    "classes and their index": ClassesAndTheirIndex,
}
COUNT = 0
REMEMBERING = [by_setdefault, by_defaultdict, Numbering, by_a_counter, by_a_memo, by_sorting, by_a_global]
REMEMBERING += [by_a_large_vocabulary, by_a_running_maximum]
REMEMBERING += [by_tensors, by_records, by_a_maximum_beside_a_counter, by_paths, InASlot]
# Each of two workers meets only one of the new names, so that neither sees a clash.
NAMES = Dataset.from_dict({"name": [{71: "owl", 170: "eel"}.get(row, "cat") for row in range(200)]})


@pytest.mark.parametrize("make", REMEMBERING)
@pytest.mark.parametrize("num_proc", [None, 2])
def test_state_that_changes_only_on_rare_rows_is_found(make, num_proc):
    names = [{RARE: "owl", ALSO_RARE: "eel"}.get(row, "cat") for row in range(100)]
    for _ in range(2):  # The first call leaves nothing for the second to take.
        number = make(["cat"])
        with pytest.raises(ProcFeaturesError, match="remembers earlier batches"):
            map_with_processor(
                Dataset.from_dict({"name": names}),
                ANY,
                function=lambda batch, _, number=number: {"x": list(map(number, batch["name"]))},
                num_proc=num_proc,
            )


@pytest.mark.parametrize("options", [{}, {"lazy": True}])
def test_the_probe_finds_classes_that_are_numbered_as_they_come(options):
    number, source = by_setdefault([]), Dataset.from_dict({"name": [f"class {row // 20}" for row in range(100)]})
    with pytest.raises(ProcFeaturesError, match="cast to ClassLabel"):
        map_with_processor(source, ANY, function=lambda batch, _: {"x": list(map(number, batch["name"]))}, **options)


@pytest.mark.parametrize("make", REMEMBERING)
@pytest.mark.parametrize(("way", "workers"), [("lazy", 0), ("lazy", 2), ("stream", 0), ("stream", 2)])
def test_rare_state_is_found_while_rows_are_read(make, way, workers, mapped, for_each_name, error_in_epoch):
    source = NAMES if way == "lazy" else Dataset.from_dict({"name": [*["cat"] * 120, *NAMES["name"]]})
    processed = mapped(way, source, for_each_name(make(["cat"])))
    assert re.search(r"Row \d+: The function remembers earlier batches", error_in_epoch(processed, workers))


@pytest.mark.parametrize("make", BY_PLACE.values(), ids=BY_PLACE)
@pytest.mark.parametrize(("way", "size"), [("lazy", 1), ("stream", 16)])
def test_one_worker_finds_numbering_by_place_in_any_growing_collection(make, way, size, values, for_each_name):
    source = Dataset.from_dict({"name": [*["cat"] * 300, "owl", *["cat"] * 19]})
    with pytest.raises(ProcFeaturesError, match="remembers earlier batches"):
        values(way, source, for_each_name(make(["cat"])), size)


@pytest.mark.parametrize("size", [1, 16])
@pytest.mark.parametrize("kind", ["set", "new set", "list", "dict"])
def test_one_worker_finds_a_flag_for_the_first_occurrence_of_a_rare_name(way, size, kind, values, for_each_name):
    seen = {"list": ["cat"], "dict": {"cat": True}}.get(kind, {"cat"})

    def is_new(name):
        nonlocal seen
        if name in seen:
            return False
        if kind == "new set":
            seen = seen | {name}
        elif kind == "list":
            seen.append(name)
        else:
            seen.update({name: True})
        return True

    source = Dataset.from_dict({"name": [*["cat"] * 300, "owl", *["cat"] * 99]})
    with pytest.raises(ProcFeaturesError, match="remembers earlier batches"):
        values(way, source, for_each_name(is_new), size)


@pytest.mark.parametrize("size", [1, 16])
def test_one_worker_finds_a_flag_for_a_count_of_one(way, size, values, for_each_name):
    counts = Counter()

    def is_new(name):
        counts[name] += 1
        return name != "cat" and counts[name] == 1

    source = Dataset.from_dict({"name": [*["cat"] * 300, "owl", *["cat"] * 99]})
    with pytest.raises(ProcFeaturesError, match="remembers earlier batches"):
        values(way, source, for_each_name(is_new), size)


def test_the_threads_of_a_shuffled_stream_are_checked_in_a_worker(mapped, for_each_name, error_in_epoch):
    processed = mapped("shuffled stream", NAMES, for_each_name(by_setdefault(["cat"])))
    assert "remembers earlier batches" in error_in_epoch(processed, workers=1)


def test_a_refused_row_is_not_given_on_a_second_try(mapped, for_each_name):
    lazy = mapped("lazy", NAMES, for_each_name(by_setdefault(["cat"])))
    for _ in range(2):
        with pytest.raises(ProcFeaturesError, match="Row 71: The function remembers"):
            lazy[71]


def test_state_is_found_beside_random_outputs_and_the_time(mapped):
    number = by_setdefault(["cat"])

    def function(batch, _):
        return {"x": [number(batch["name"][0]) + random.random() / 2], "time": [time.perf_counter()]}

    with pytest.raises(ProcFeaturesError, match="Row 71: The function remembers"):
        list(mapped("lazy", NAMES, function))


def test_a_setting_that_a_rare_row_leaves_on_the_processor(bert):
    def function(batch, tokenizer):
        if "owl" in batch["name"]:
            tokenizer.padding_side = "left"
        return tokenizer(batch["name"], padding="max_length", max_length=5)

    with pytest.raises(ProcFeaturesError, match="Row 71: The function remembers"):
        list(map_with_processor(NAMES, bert, function=function, lazy=True, batch_size=1))


def test_spawned_workers_that_import_the_function_start_without_its_state(tmp_path, run_python, script):
    (tmp_path / "classes.py").write_text(
        "IDS = {}\ndef number(batch, _): return {'x': [IDS.setdefault(name, len(IDS)) for name in batch['name']]}"
    )
    code = """
        import classes, datasets, torch, transformers
        from procfeatures import ProcFeaturesError, map_with_processor

        if __name__ == "__main__":
            source = datasets.Dataset.from_dict({"name": ["cat", "dog", "dog", "cat"]})
            lazy = map_with_processor(
                source, transformers.Wav2Vec2FeatureExtractor(), function=classes.number, lazy=True, batch_size=4
            )
            torch.multiprocessing.set_start_method("spawn")
            loader = torch.utils.data.DataLoader(lazy, 2, sampler=[2, 3], num_workers=1)
            try:
                print(next(iter(loader)))
            except ProcFeaturesError as error:
                print(error)
    """
    assert "remembers earlier batches" in run_python(script(tmp_path, code)).stdout


def test_a_preprocessor_refuses_to_number_a_new_class(for_each_name):
    prepare = Preprocessor(ANY, function=for_each_name(by_setdefault(["cat"])))
    assert prepare({"name": "cat"})["x"].tolist() == [0]
    with pytest.raises(ProcFeaturesError, match="remembers earlier batches"):
        prepare({"name": "owl"})


def test_a_cap_on_the_rows_of_each_class_is_refused_before_it_is_reached(way, values, for_each_name):
    counts = Counter()

    def is_kept(name):
        counts[name] += 1
        return counts[name] <= 5000

    with pytest.raises(ProcFeaturesError, match="remembers earlier batches"):
        values(way, NAMES, for_each_name(is_kept), 16)


@pytest.mark.parametrize("zeros", [np.zeros, torch.zeros])
def test_rare_state_is_found_in_a_function_that_fills_a_large_array(zeros, mapped, for_each_name):
    counts, number = zeros(20_000_000), by_setdefault(["cat"])

    def counted(name):
        counts[number(name)] += 1
        return number(name)

    with pytest.raises(ProcFeaturesError, match="Row 71: The function remembers"):
        list(mapped("lazy", NAMES, for_each_name(counted)))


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


@pytest.mark.parametrize("size", [1, 16])
@pytest.mark.parametrize("make", [flags_by_id, flags_by_path, flags_by_groups, flags_and_kept_rows])
def test_flagging_duplicates_is_refused_even_if_there_is_only_one(way, size, make, values):
    source = texts(400).map(lambda row: {"text": "text 99" if row["row"] == 333 else row["text"]})
    with pytest.raises(ProcFeaturesError, match="remembers earlier batches"):
        values(way, source, for_each_text(make()), size)


@pytest.mark.parametrize("size", [1, 16])
def test_a_memo_whose_keys_leave_out_an_input_is_refused(way, size, values):
    first = {}
    function = for_each_text(lambda text, row, path: first.setdefault(text, row + 1000))
    with pytest.raises(ProcFeaturesError, match="remembers earlier batches"):
        values(way, texts(300), function, size)


def test_a_worker_finds_duplicates_of_the_rows_that_the_probe_has_seen(mapped, error_in_epoch):
    source = texts(400).map(lambda row: {"text": f"text {row['row'] - 350}" if row["row"] >= 390 else row["text"]})
    processed = mapped("stream", source, for_each_text(flags_by_id()), batch_size=16)
    assert "remembers earlier batches" in error_in_epoch(processed, workers=2)


def test_removing_duplicate_lines_is_refused(way, values):
    first = {}

    def count_new_lines(text, row, path):
        return sum(first.setdefault(line, row) == row for line in (text, path, path.upper(), path.title()))

    with pytest.raises(ProcFeaturesError, match="remembers earlier batches"):
        values(way, texts(50), for_each_text(count_new_lines), 8)


@pytest.mark.parametrize("size", [1, 16])
@pytest.mark.parametrize("start", [0.0, 1.8e9])
def test_the_time_since_a_first_occurrence_is_refused(way, size, start, values):
    first = {}
    function = for_each_text(lambda text, row, path: start + row / 2 - first.setdefault(row // 50, start + row / 2))
    with pytest.raises(ProcFeaturesError, match="remembers earlier batches"):
        values(way, texts(400), function, size)


@pytest.mark.parametrize("num_proc", [None, 2])
@pytest.mark.parametrize("second", [RARE + 1, ALSO_RARE], ids=["in one worker", "in any worker"])
def test_a_set_of_seen_names_is_refused_beside_random_draws(num_proc, second, mapped, for_each_name):
    names = ["owl" if row in (RARE, second) else "cat" for row in range(100)]
    seen = {"cat"}
    function = for_each_name(lambda name: (name in seen or bool(seen.add(name))) + random.random() / 2)
    with pytest.raises(ProcFeaturesError, match="remembers earlier batches"):
        mapped("stored", Dataset.from_dict({"name": names}), function, num_proc=num_proc)


def test_a_resumed_run_has_the_state_of_the_rows_that_were_finished(mapped, monkeypatch):
    monkeypatch.setattr("procfeatures.engines.base.COMMIT_SECONDS", 0)
    source = Dataset.from_dict({"row": range(100), "name": ["owl" if row == RARE else "cat" for row in range(100)]})

    def run():
        transformers.set_seed(0)
        seen = {"cat"}

        def function(batch, _):
            torch.note_rows(batch["row"])  # A library's function is no part of the cache key.
            return {"x": [(name in seen or bool(seen.add(name))) + random.random() / 2 for name in batch["name"]]}

        mapped("stored", source, function)

    def interrupt(rows):
        if ALSO_RARE in rows:
            raise KeyboardInterrupt

    monkeypatch.setattr(torch, "note_rows", interrupt, raising=False)
    with pytest.raises(KeyboardInterrupt):
        run()
    processed = []
    monkeypatch.setattr(torch, "note_rows", processed.extend)
    with pytest.raises(ProcFeaturesError, match="remembers earlier batches"):
        run()
    assert RARE + 1 not in processed


def test_numbering_is_found_beside_a_memo_and_a_list_of_its_names(values):
    names, ids, lengths = ["cat"], {"cat": 0}, {}

    def number(name, row):
        lengths.setdefault(row, len(name))
        if name not in names:
            ids[name] = len(names)
            names.append(name)
        return ids[name]

    source = NAMES.add_column("row", range(200))
    with pytest.raises(ProcFeaturesError, match="remembers earlier batches"):
        values("lazy", source, lambda batch, _: {"x": list(map(number, batch["name"], batch["row"]))}, 16)
