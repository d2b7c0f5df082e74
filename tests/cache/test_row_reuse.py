"""The processor sees only inputs that it has not seen, and the result and its files are a fresh run's."""

import contextlib
import gc
import os
import pickle
import random
import shutil
import warnings
from pathlib import Path
from unittest import mock

import pyarrow as pa
import pytest
import transformers
from datasets import ClassLabel, Dataset, DatasetDict, Value

from procfeatures import ProcFeaturesError, cli, map_with_processor, with_format
from procfeatures.cache import paths, row_reuse, shards
from procfeatures.transform.pipeline import Pipeline

pytestmark = pytest.mark.slow

UNRESIZED = transformers.ViTImageProcessor(do_resize=False)


def files(processed):
    return [Path(file["filename"]) for file in processed.cache_files]


def linked(processed):
    return [path.stat().st_nlink > 1 for path in files(processed)]


@pytest.fixture
def compare(tmp_path_factory, monkeypatch, assert_same):
    """Makes a call, checks it against one with an empty cache, and returns how many rows it had to process."""
    counts, call = [], Pipeline._call

    def counting(pipeline, table, positions):
        counts.append(len(table) if pipeline.can_start_again else 0)  # The probe does not count.
        return call(pipeline, table, positions)

    monkeypatch.setattr(Pipeline, "_call", counting)
    monkeypatch.setattr(row_reuse, "_seconds_to_read", lambda _: 0)

    def compare(source, processor, **options):
        counts.clear()
        found = map_with_processor(source, processor, **options)
        count = sum(counts)
        fresh = map_with_processor(source, processor, **options, cache_dir=tmp_path_factory.mktemp("empty"))
        assert (found.features, found.skipped) == (fresh.features, fresh.skipped)
        assert_same(list(found), list(fresh))
        alone = [with_format(Dataset.from_file(str(path))) for path in files(found)]
        assert_same([row for each in alone for row in each], list(fresh))
        return count

    return compare


@pytest.mark.parametrize("has_links", [True, False])
@pytest.mark.parametrize("options", [{}, {"compact": True}, {"dtypes": {"pixel_values": "float16"}}, {"prefix": "a_"}])
def test_rows_added_removed_reordered_and_relabelled(compare, options, has_links, monkeypatch, image_dataset):
    if not has_links:
        monkeypatch.setattr(os, "link", mock.Mock(side_effect=PermissionError))
    source = image_dataset([(8, 8)] * 21)
    assert compare(source.select(range(3, 18)), UNRESIZED, **options) == 15
    assert compare(source.select(range(3, 20)), UNRESIZED, **options) == 2
    assert compare(source.select([0, 9, 4, 1, 4, 19]), UNRESIZED, **options) == 2
    assert compare(source.map(lambda row: {"label": 1 - row["label"]}).shuffle(seed=0), UNRESIZED, **options) == 2


def test_shards_are_linked_wherever_their_rows_now_stand_and_outlive_the_first_result(vit, image_dataset, assert_same):
    source = image_dataset(24)
    first = files(map_with_processor(source.select(range(2, 22)), vit, num_proc=1))[0].parent
    grown = map_with_processor(source, vit)
    assert linked(grown) == [False, True, False]
    gc.collect()
    assert cli.main(["cache", "prune", first.name, "--yes"]) == 0
    expected = vit(source[:]["image"], return_tensors="pt").pixel_values
    assert_same(pickle.loads(pickle.dumps(grown))[:]["pixel_values"], expected)


@pytest.mark.parametrize(
    "change",
    [
        lambda source: source.map(lambda row, at: {"score": -0.0 if at == 5 else 0.0}, with_indices=True),
        lambda source: source.cast_column("label", ClassLabel(names=["dog", "cat"])),
        lambda source: source.rename_column("score", "weight"),
        lambda source: source.remove_columns("score"),
        lambda source: source.add_column("note", ["a"] * len(source)),
        lambda source: source.select([row for row in range(len(source)) if row != 5]),
    ],
)
def test_a_shard_with_any_other_row_or_column_is_copied_and_not_linked(compare, change, image_dataset):
    source = image_dataset([(8, 8)] * 12).add_column("score", [0.0] * 12)
    compare(source, UNRESIZED)
    assert compare(change(source), UNRESIZED) == 0
    assert not any(linked(map_with_processor(change(source), UNRESIZED)))


@pytest.mark.parametrize("dtype", ["string", "string_view"])
def test_no_file_holds_a_removed_column_or_row(vit, cache, dtype, image_dataset):
    def found_in(processed):
        stored = b"".join(path.read_bytes() for path in files(processed)[0].parent.iterdir())
        return [name for name in names if name.encode() in stored]

    names = [f"the patient of room {row:02}" for row in range(20)]
    source = image_dataset(20).add_column("patient", names).cast_column("patient", Value(dtype))
    assert found_in(map_with_processor(source, vit)) == names
    assert found_in(map_with_processor(source.remove_columns("patient"), vit)) == []
    assert found_in(map_with_processor(source, vit, remove_columns=["image", "patient"])) == []
    assert found_in(map_with_processor(source.select(range(3, 9)), vit)) == names[3:9]


def test_a_column_that_a_function_consumes_only_late_is_in_no_file(bert, monkeypatch):
    def function(batch, _):
        return {"x": [len(batch["name"][0]) if batch["row"] == [41] else 0]}

    monkeypatch.setattr("procfeatures.engines.base.COMMIT_SECONDS", 0)
    processed = map_with_processor(
        Dataset.from_dict({"row": range(100), "name": ["a"] * 100}), bert, function=function, batch_size=1
    )
    assert {tuple(Dataset.from_file(str(path)).column_names) for path in files(processed)} == {("x",)}


def test_a_shard_is_a_plain_arrow_stream_to_its_last_byte(vit, image_dataset):
    (path,) = files(map_with_processor(image_dataset(3), vit))
    with pa.OSFile(str(path)) as file:
        assert len(pa.ipc.open_stream(file).read_all()) == 3
        assert file.tell() == file.size()


def test_features_follow_the_rows_that_remain(compare, tmp_path, monkeypatch, make_image):
    monkeypatch.setattr("procfeatures.engines.base._SHARD_BYTES", 4000)
    paths = [str(tmp_path / f"{row}.png") for row in range(42)]
    for row, path in enumerate(paths):
        make_image(8, 12 if row == 17 else 8, row).save(path)
    source = Dataset.from_dict({"image": paths})
    compare(source.take(40), UNRESIZED, batch_size=4)
    assert compare(source, UNRESIZED, batch_size=4) == 2
    compare(source.skip(20), UNRESIZED, batch_size=4)
    make_image(8, 8, 17).save(paths[17])
    compare(source, UNRESIZED, batch_size=4)


@pytest.mark.filterwarnings("ignore:Skipped")
def test_a_shard_with_skipped_rows_is_linked_too(compare, encoded, make_image):
    images = [b"bad" if row == 7 else encoded(make_image(8, 8, row)) for row in range(30)]
    source = Dataset.from_dict({"image": images, "label": range(30)})
    compare(source.skip(2), UNRESIZED, on_error="skip")
    assert compare(source, UNRESIZED, on_error="skip") == 2
    with pytest.raises(ProcFeaturesError, match="Row 6"):
        map_with_processor(source.skip(1), UNRESIZED)


def test_rows_are_processed_where_copying_is_no_quicker(compare, monkeypatch, image_dataset):
    source = image_dataset([(8, 8)] * 10)
    compare(source, UNRESIZED)
    monkeypatch.setattr(row_reuse, "_seconds_to_read", lambda _: 1)
    assert compare(source.shuffle(seed=0), UNRESIZED) == 10


def test_a_damaged_shard_gives_no_rows(compare, image_dataset):
    source = image_dataset([(8, 8)] * 40)
    with open(files(map_with_processor(source.take(38), UNRESIZED))[0], "r+b") as file:
        file.seek(14_000)
        file.write(b"\x01" * 16)
    assert compare(source, UNRESIZED) == 40


def test_a_result_that_can_link_needs_little_free_disk(vit, cache, monkeypatch, image_dataset):
    source = image_dataset(22)
    map_with_processor(source.take(20), vit)
    usage = shutil.disk_usage(cache)._replace(free=4e6)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    assert len(map_with_processor(source.take(21), vit)) == 21
    with pytest.raises(ProcFeaturesError, match="needs about"):
        map_with_processor(source, vit, load_from_cache_file=False)


def test_a_call_costs_the_same_however_many_entries_there_are(monkeypatch, image_dataset):
    source = image_dataset([(8, 8)] * 44)
    before = len(os.listdir("/proc/self/fd"))
    splits = map_with_processor(DatasetDict({f"s{n}": source.select([n, n + 1]) for n in range(40)}), UNRESIZED)
    assert len(splits) == 40 and len(os.listdir("/proc/self/fd")) < before + 5
    reads, checksums = mock.Mock(wraps=shards.Shard.read), mock.Mock(wraps=paths.checksum)
    monkeypatch.setattr(shards.Shard, "read", reads)
    monkeypatch.setattr(paths, "checksum", checksums)
    assert linked(map_with_processor(source.select([3, 4, 43]), UNRESIZED)) == [True, False]
    assert files(map_with_processor(source.select([3, 4]), UNRESIZED)) == files(splits["s3"])
    assert reads.call_count < 12 and checksums.call_count == 0


def test_detection_speech_and_text_beside_images(
    compare, whisper, wav2vec2, smolvlm, boxes_dataset, make_image, small_detr, speech_dataset
):
    smolvlm.image_processor.do_image_splitting = False
    messages = [{"role": "user", "content": "Which?"}, {"role": "assistant", "content": "That."}]
    chats = Dataset.from_dict(
        {"messages": [messages] * 3, "images": [[make_image(9, 9)], [], [make_image(9, 9, 1)] * 2]}
    )
    clips = speech_dataset([0.2, 0.3, 0.4])
    for source, processor in (boxes_dataset(), small_detr()), (clips, whisper), (clips, wav2vec2), (chats, smolvlm):
        assert [compare(source.select(rows), processor) for rows in ([0, 1], [0, 1, 2], [2, 1, 0])] == [2, 1, 0]
        compare(source.select([1]), processor)


@pytest.mark.newest
def test_files_are_known_by_their_content(compare, tmp_path, video_file):
    processor = transformers.VideoMAEVideoProcessor(do_resize=False, do_center_crop=False)

    def videos(folder):
        return Dataset.from_dict({"video": sorted(map(str, (tmp_path / folder).iterdir()))})

    (tmp_path / "a").mkdir()
    for seed in range(3):
        video_file(tmp_path / "a" / f"{seed}.mp4", 2, 32, 32, seed)
    assert compare(videos("a"), processor) == 3
    os.chmod(tmp_path / "a" / "0.mp4", 0o400)
    assert compare(videos("a"), processor) == 0
    video_file(tmp_path / "a" / "1.mp4", 2, 32, 32, 9)
    assert compare(videos("a"), processor) == 1


def test_a_functions_rows_are_never_reused_one_by_one(compare, vit, image_dataset):
    def function(batch, processor):
        return processor(batch["image"], return_tensors="np")

    assert [compare(image_dataset(rows), vit, function=function) for rows in (3, 4)] == [3, 4]


class Killed(BaseException):
    pass


@pytest.mark.parametrize("seed", range(4))
def test_after_any_history_the_result_is_that_of_an_empty_cache(
    compare, tmp_path, monkeypatch, cache, seed, assert_same, encoded, make_image
):
    choose, processor = random.Random(seed), transformers.ViTImageProcessor(do_resize=False)
    rows, options, lookup, held = [], {"on_error": "skip"}, tmp_path / "lookup", []
    monkeypatch.setattr("procfeatures.engines.base.COMMIT_SECONDS", 0)
    warnings.simplefilter("ignore")

    def draw(path):
        is_bad = choose.random() < 0.1 and rows and path != rows[0]["image"]
        with open(path, "wb") as file:
            file.write(b"bad" if is_bad else encoded(make_image(8, choose.choice([8, 8, 8, 10]), choose.randrange(9))))

    def add():
        draw(path := str(tmp_path / f"{choose.random()}.png"))
        rows.insert(choose.randint(min(len(rows), 1), len(rows)), {"image": path, "label": choose.randrange(3)})

    def shuffle():
        rows[1:] = choose.sample(rows[1:], len(rows) - 1)

    def change_function():
        scale = choose.choice([None, 1, 2])

        def function(batch, processor):
            factor = int(lookup.read_text()) * scale if batch["label"] == [0] else 1
            return {"pixel_values": processor(batch["image"], return_tensors="np").pixel_values * factor}

        options["function"] = function if scale else None

    def kill():
        commits, finish = iter(range(choose.randrange(4))), shards.ShardWriter.finish

        def finish_or_die(*args):
            if next(commits, None) is None:
                raise Killed
            return finish(*args)

        with monkeypatch.context() as patch, contextlib.suppress(Killed):
            patch.setattr(shards.ShardWriter, "finish", finish_or_die)
            map_with_processor(Dataset.from_list(rows), processor, **options, batch_size=1)

    def hold():
        result = map_with_processor(Dataset.from_list(rows), processor, **options)
        held.append((result, list(result)))

    steps = [
        add,
        shuffle,
        change_function,
        kill,
        hold,
        lambda: rows.pop() if len(rows) > 2 else None,
        lambda: choose.choice(rows).update(label=choose.randrange(3)),
        lambda: draw(choose.choice(rows)["image"]),
        lambda: lookup.write_text(str(choose.randrange(1, 5))),
        lambda: options.update(compact=choose.random() < 0.5),
        lambda: options.update(dtypes=choose.choice([None, {"pixel_values": "float16"}])),
        lambda: cli.main(["cache", "prune", "--yes", "--max-size", str(choose.randrange(60_000))]),
    ]
    lookup.write_text("1")
    for _ in range(6):
        add()
    for _ in range(12):
        for step in choose.choices(steps, k=3):
            step()
        compare(Dataset.from_list(rows), processor, **options)
    for result, values in held:
        assert_same(list(pickle.loads(pickle.dumps(result))), values)
