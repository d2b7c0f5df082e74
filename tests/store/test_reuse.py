"""The processor sees only inputs that it has not seen, and the result is a fresh run's."""

import contextlib
import os
import pickle
import random
import shutil
import warnings
from unittest import mock

import pytest
import transformers
from datasets import Dataset

from procfeatures import cli, map_with_processor
from procfeatures.store import loans, reuse, shards

pytestmark = pytest.mark.slow


@pytest.fixture(params=["borrowing", "as it pays", "without links"])
def compare(request, tmp_path_factory, monkeypatch, assert_same):
    """Makes a call, checks it against one with an empty cache, and returns how many rows it had to process."""
    monkeypatch.setattr(loans, "_LEAST_ROW_BYTES", 0)
    if request.param == "borrowing":
        monkeypatch.setattr(loans, "_LEAST_SHARE_USED", 0)
    elif request.param == "without links":
        monkeypatch.setattr(os, "link", mock.Mock(side_effect=PermissionError))
    counts, process = [], reuse._process
    monkeypatch.setattr(reuse, "_FIRST_CHECKED", 0)
    monkeypatch.setattr(reuse, "_process", lambda *args: counts.append(len(args[2])) or process(*args))

    def compare(source, processor, **options):
        counts.clear()
        found, count = map_with_processor(source, processor, **options), sum(counts)
        fresh = map_with_processor(source, processor, **options, cache_dir=tmp_path_factory.mktemp("empty"))
        assert (found.features, found.skipped) == (fresh.features, fresh.skipped)
        assert_same(list(found), list(fresh))
        return count

    return compare


@pytest.mark.parametrize("options", [{}, {"compact": True}, {"dtypes": {"pixel_values": "float16"}}, {"prefix": "a_"}])
def test_rows_added_removed_reordered_and_relabelled(compare, options, image_dataset):
    processor, source = transformers.ViTImageProcessor(do_resize=False), image_dataset([(8, 8)] * 20 + [(9, 12)])
    assert compare(source.select(range(3, 21)), processor, **options) == 18
    assert compare(source.select([0, 9, 4, 1, 4, 19]), processor, **options) == 2  # and of one shape again
    assert compare(source.map(lambda row: {"label": 1 - row["label"]}).shuffle(seed=0), processor, **options) == 1


def test_rows_that_are_copied_pass_their_own_check(caplog, image_dataset):
    processor, source = transformers.ViTImageProcessor(), image_dataset(6)
    for count in (5, 6):
        map_with_processor(source.select(range(count)), processor, dtypes={"pixel_values": "float16"})
    assert "other values" not in caplog.text


def test_detection_speech_and_text_beside_pictures(
    compare, whisper, wav2vec2, smolvlm, boxes_dataset, picture, small_detr, speech_dataset
):
    smolvlm.image_processor.do_image_splitting = False
    messages = [{"role": "user", "content": "Which?"}, {"role": "assistant", "content": "That."}]
    chats = Dataset.from_dict({"messages": [messages] * 3, "images": [[picture(9, 9)], [], [picture(9, 9, 1)] * 2]})
    clips = speech_dataset([0.2, 0.3, 0.4])
    for source, processor in (boxes_dataset(), small_detr()), (clips, whisper), (clips, wav2vec2), (chats, smolvlm):
        assert [compare(source.select(rows), processor) for rows in ([0, 1], [2, 1, 0], [0], [1])] == [2, 1, 0, 0]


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
    shutil.move(tmp_path / "a", tmp_path / "b")
    assert compare(videos("b"), processor) == 0


def test_a_function_of_one_row_is_spared_unless_it_draws(compare, bert):
    def windows(batch, _):
        (row,) = batch["row"]
        values = [row / 2 if row == 3 else row] * (1 + row % 2)
        return {"x": values, "y": [{"a": str(row)}] * len(values), "overflow_to_sample_mapping": [0] * len(values)}

    def rarely_draws(batch, _):
        return {"x": [random.random() if batch["row"] == [41] else 0.0]}

    source = Dataset.from_dict({"row": range(100), "note": ["a"] * 100})
    edited = Dataset.from_dict({"row": [*range(4, 102)], "other": ["b"] * 98})
    assert [compare(each, bert, function=windows, batch_size=1) for each in (source, edited)] == [100, 2]
    assert [compare(each, bert, function=rarely_draws, batch_size=1) for each in (source, edited)] == [100, 3]


class Killed(BaseException):
    pass


@pytest.mark.parametrize("seed", range(4))
def test_after_any_history_the_result_is_that_of_an_empty_cache(
    compare, tmp_path, monkeypatch, cache, seed, assert_same, encoded, picture
):
    choose, processor = random.Random(seed), transformers.ViTImageProcessor(do_resize=False)
    rows, options, lookup, held = [], {"on_error": "skip"}, tmp_path / "lookup", []
    monkeypatch.setattr("procfeatures.engines.base.COMMIT_SECONDS", 0)
    warnings.simplefilter("ignore")

    def draw(path):
        is_bad = choose.random() < 0.1 and rows and path != rows[0]["image"]
        with open(path, "wb") as file:
            file.write(b"bad" if is_bad else encoded(picture(8, choose.choice([8, 8, 8, 10]), choose.randrange(9))))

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
