"""A result that borrows rows from an earlier one takes little space, and is in every other way a fresh one."""

import copy
import gc
import os
import pickle
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from datasets import Array3D, Dataset, concatenate_datasets, load_from_disk
from torch.utils.data import DataLoader

from procfeatures import Collator, ProcFeaturesError, cli, loader, map_with_processor, with_format
from procfeatures.store import writing
from procfeatures.store.cache import CacheEntry

pytestmark = pytest.mark.slow

ROWS = [21, *range(9), 20, *range(19, 9, -1), 5]  # two new ones, some reversed, and one twice


def files(processed):
    return [Path(file["filename"]) for file in processed.cache_files]


def own_bytes(processed):
    return sum(path.stat().st_size for path in files(processed) if not path.name.startswith("lent-"))


@pytest.fixture
def source(image_dataset):
    return image_dataset(24)


@pytest.fixture
def edited(source):
    return source.select(ROWS).map(lambda row: {"label": 1 - row["label"]})


@pytest.fixture
def earlier(source, vit):
    return files(map_with_processor(source.take(20), vit))[0]


@pytest.fixture
def borrowing(earlier, edited, vit):
    processed = map_with_processor(edited, vit)
    assert own_bytes(processed) < earlier.stat().st_size / 4
    return processed


@pytest.fixture
def fresh(edited, vit, tmp_path):
    return map_with_processor(edited, vit, cache_dir=tmp_path / "empty")


def test_every_way_of_reading_gives_a_fresh_runs_rows(borrowing, fresh, vit, tmp_path, assert_same):
    assert borrowing.data.table.equals(fresh.data.table)
    borrowing.save_to_disk(tmp_path / "saved")
    assert load_from_disk(tmp_path / "saved").data.table.equals(fresh.data.table)
    steps = [
        copy.deepcopy,
        lambda d: d.cast_column("pixel_values", Array3D((3, 224, 224), "float16")),
        lambda d: d.select(range(3, 15)).rename_column("pixel_values", "x").remove_columns("label"),
        lambda d: d.shuffle(seed=0).flatten_indices(),
        lambda d: with_format(concatenate_datasets([d, d])),
        lambda d: d.map(lambda row: {"mean": row["pixel_values"].mean()}, num_proc=2),
    ]
    for step in steps:
        assert_same(list(pickle.loads(pickle.dumps(step(borrowing)))), list(step(fresh)))
    assert len(pickle.dumps(borrowing)) < 20_000
    for batches in (loader(borrowing, vit, batch_size=22), DataLoader(borrowing, 22, collate_fn=Collator(fresh, vit))):
        assert_same(next(iter(batches))["pixel_values"], fresh[:]["pixel_values"])


def test_a_write_to_a_view_shows_in_its_own_row_alone(borrowing, fresh, assert_same):
    viewed = with_format(concatenate_datasets([borrowing, borrowing]), "torch", copy=False)
    for row, expected in zip(viewed, [*fresh, *fresh], strict=True):
        assert_same(row, expected)
        row["pixel_values"].fill_(7)
    assert torch.equal(viewed[:]["pixel_values"].unique(), torch.tensor([7.0]))
    assert_same(list(borrowing), list(fresh))


def test_it_outlives_the_lender_and_lends_in_turn(borrowing, earlier, fresh, source, edited, vit, assert_same):
    gc.collect()
    assert cli.main(["cache", "prune", earlier.parent.name, "--yes"]) == 0 and not earlier.exists()
    borrowing.cleanup_cache_files()
    assert_same(list(pickle.loads(pickle.dumps(borrowing))), list(fresh))
    assert files(map_with_processor(edited, vit)) == files(borrowing)
    assert own_bytes(map_with_processor(source, vit)) < own_bytes(fresh) / 4


@pytest.mark.parametrize("harm", ["overwritten", "deleted"])
def test_a_lent_file_that_is_damaged_is_found_and_not_used(borrowing, fresh, edited, vit, harm, assert_same):
    (lent,) = (path for path in files(borrowing) if path.name.startswith("lent-"))
    with open(lent, "r+b") as file:
        file.seek(4_000_000)
        file.write(b"\x01" * 4096) if harm == "overwritten" else lent.unlink()
    assert cli.main(["cache", "verify", lent.parent.name]) == 1
    assert_same(list(map_with_processor(edited, vit)), list(fresh))


def test_a_few_rows_do_not_keep_a_large_file(earlier, source, vit):
    assert [os.stat(path).st_nlink for path in files(map_with_processor(source.take(6), vit))] == [1]
    assert earlier.stat().st_nlink == 1


def test_after_one_file_is_edited_its_shard_lends_the_rest(source, vit, tmp_path, picture, assert_same):
    paths = [str(tmp_path / f"{row}.png") for row in range(20)]
    for row, path in enumerate(paths):
        picture(30, 30, row).save(path)
    source = source.from_dict({"image": paths})
    size = own_bytes(map_with_processor(source, vit))
    for row in (7, 9):
        picture(30, 30, 99 + row).save(paths[row])
        found = map_with_processor(source, vit, num_proc=2)
        assert own_bytes(found) < 0.7 * size
        assert_same(list(found), list(map_with_processor(source, vit, cache_dir=tmp_path / str(row))))


def test_a_file_that_is_touched_meanwhile_costs_no_borrowed_row(vit, tmp_path, monkeypatch, picture, assert_rows):
    paths, borrowed = [str(tmp_path / f"{row}.png") for row in range(30)], writing.borrowed
    for row, path in enumerate(paths):
        picture(30, 30, row).save(path)
    map_with_processor(Dataset.from_dict({"image": paths[:28]}), vit)
    monkeypatch.setattr(writing, "borrowed", lambda *args: os.utime(paths[5]) or borrowed(*args))
    found = map_with_processor(Dataset.from_dict({"image": paths}), vit)
    assert any(path.name.startswith("lent-") for path in files(found))
    assert_rows(found, [vit(picture(30, 30, row), return_tensors="pt") for row in range(30)])


def test_fields_in_another_order(vit):
    def function(batch, _):
        (row,) = batch["row"]
        return {"x": np.full((1, 200, 200), row), "y": [{"a": row, "b": 0} if row < 20 else {"b": 0, "a": row}]}

    for rows in (list(range(30)), [*range(20, 30), *range(20)]):
        found = map_with_processor(Dataset.from_dict({"row": rows}), vit, function=function)
        assert [(row["x"][0, 0], row["y"]["a"]) for row in found] == [(row, row) for row in rows]


def test_a_result_that_can_borrow_needs_little_free_disk(earlier, source, vit, monkeypatch):
    usage = shutil.disk_usage(earlier)._replace(free=4e6)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    assert len(map_with_processor(source.take(21), vit)) == 21
    with pytest.raises(ProcFeaturesError, match="needs about"):
        map_with_processor(source.take(22), vit, load_from_cache_file=False)


def test_a_job_that_is_killed_at_its_end_keeps_no_large_file_either(earlier, source, vit):
    with mock.patch.object(CacheEntry, "finish", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        map_with_processor(source.take(6), vit)
    assert [path.name[:5] for path in files(map_with_processor(source.take(6), vit))] == ["rows-"]


def test_small_rows_are_copied(source, vit):
    for rows in (20, 24):
        found = map_with_processor(source.take(rows), vit, processor_kwargs={"do_resize": False})
    assert [path.name[:5] for path in files(found)] == ["rows-"]
